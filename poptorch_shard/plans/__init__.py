"""`parallelize`, and all that recognises a model of someone else. `poptorch_shard` exports the public names."""
