"""The collectives under `torch.compile`."""
