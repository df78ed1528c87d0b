"""Hugging Face models that no replica holds whole. Nothing here imports transformers or accelerate until it is used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .pretrained import from_pretrained
from .saving import save_pretrained

if TYPE_CHECKING:
    from .accelerator import Accelerator
    from .trainer import Trainer

__all__ = ["Accelerator", "Trainer", "from_pretrained", "save_pretrained"]


def __getattr__(name: str) -> Any:
    if name not in ("Accelerator", "Trainer"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{name.lower()}", __name__), name)  # which imports its base class
