"""The context axis: a step splits the sequence of a transformers model over its replicas.

axis.py                                  `Context`, which is all that a step uses
stages.py, hooks.py                      a model's layout: which modules run on a replica's own positions
trial.py, finder.py, positions.py        finding that layout, before the first step
model.py, attention.py, logits.py        running the model in it, with `sequence.py` to cut and gather positions
"""
