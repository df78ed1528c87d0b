"""Meshes, placements and specs: where each part of a tensor lies. `poptorch_shard` exports the public names."""
