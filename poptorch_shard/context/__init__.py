"""The context axis: a step splits the sequence of a transformers model over its replicas."""
