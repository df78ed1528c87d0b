"""The checkpoint file, its reader and its writer. `poptorch_shard` exports the public names."""
