"""Hugging Face models that no replica holds whole. Nothing here imports transformers until it is called."""

from .pretrained import from_pretrained
from .saving import save_pretrained

__all__ = ["from_pretrained", "save_pretrained"]
