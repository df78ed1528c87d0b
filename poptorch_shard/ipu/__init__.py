"""The steps on the IPU, and the other names of Graphcore's add-on. `poptorch_shard` exports the public names.

step.py                              sets up PopTorch's executors
feed.py, parts.py                    arguments and outputs on their way in and out; the whole batch's result
weights.py                           where the newest weights are
optimizers.py, random.py             which optimizers and random functions PopTorch can run rightly
distances.py, traced_distances.py    `distance_matrix`
"""
