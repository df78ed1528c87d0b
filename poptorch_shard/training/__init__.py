"""Steps, gradients and checkpoints. `poptorch_shard` itself exports the public names."""
