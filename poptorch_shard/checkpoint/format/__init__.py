"""The checkpoint file: safetensors with our metadata, read and written a piece at a time."""
