"""Hugging Face models that no replica holds whole. Nothing here imports transformers until it is used."""

from typing import TYPE_CHECKING, Any

from .pretrained import from_pretrained
from .saving import save_pretrained

if TYPE_CHECKING:
    from .trainer import Trainer

__all__ = ["Trainer", "from_pretrained", "save_pretrained"]


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .trainer import Trainer  # which imports its base class

    return Trainer
