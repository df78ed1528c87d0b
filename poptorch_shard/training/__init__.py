"""Steps and gradients. `poptorch_shard` exports the public names."""
