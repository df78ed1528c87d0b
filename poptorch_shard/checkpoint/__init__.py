"""Saving, loading and first values. `poptorch_shard` exports the public names.

files.py                                   `save`, `load_file` and `full_state_dict`, from top to bottom
participants.py, shares.py                 the replicas that take part, and what each holds of a dense tensor
state.py, optimizers.py, generators.py     what is stored of a model, an optimizer and the random state
frozen.py                                  what is stored in the place of frozen weights
collect.py                                 saving: the shares come to the first replica, a piece at a time
verify.py, restore.py, pages.py            loading: the file is checked, and each replica reads its share
meta.py, initialise.py, dense_view.py      `materialize`: memory and first values for a model on the meta device
torch_file.py                              the files that other libraries' trainers write
format/                                    the safetensors file itself, which knows nothing of replicas
"""
