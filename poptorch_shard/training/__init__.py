"""The steps on replicas that are running: threads, CPU processes or GPUs. `poptorch_shard` exports the public names.

step.py, inference.py   the two steps, of which `runner.py` is what they share
settings.py             a step's checked arguments, and its data axis
batches.py, guards.py   cutting a batch into parts; comparing the replicas' batches and weights
weighting/              the whole batch's loss, gradients and outputs from those of its parts
batch_norm.py           batch norms across the data axis
inputs.py               the gradients of a step's arguments
averaging.py            the sum of the gradients over an axis
gradients.py            reducing and clipping, also for one's own loop
other_loops.py          the same services for the loops of accelerate and Lightning
"""
