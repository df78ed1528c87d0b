"""Meshes, placements, specs and sharded tensors. `poptorch_shard` itself exports the public names."""
