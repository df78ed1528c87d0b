"""The step on the IPU, and the other names of Graphcore's add-on. `poptorch_shard` exports the public names."""
