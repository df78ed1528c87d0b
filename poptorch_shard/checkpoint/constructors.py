"""Notices that a constructor chose first values, which the meta device has lost and the defaults would not give.

A meta tensor still counts the writes to it. More of them than `reset_parameters` makes came from somewhere else.
"""

from __future__ import annotations

from typing import Mapping

from torch import Tensor, nn

from ..collectives import compat
from ..parameters.patches import note_of
from ..parameters.record import full_name
from ..plans.meta import named_tensors
from .restore import some

_INITIALISERS = ("_init_weights", "init_weights")  # what models call the method that their constructor applies


def writes_so_far(model: nn.Module) -> dict[str, int]:
    """By name, how often each meta tensor was written to while the model was built."""
    return {
        full_name(path, name): note_of(module).writes.get(name, compat.count_writes(x) if x.is_meta else 0)
        for path, module in model.named_modules()
        for table in compat.own_tensors(module)
        for name, x in table.items()
        if x is not None
    }


def lost_values(model: nn.Module, built: Mapping[str, int], reset: Mapping[Tensor, int]) -> str | None:
    """A warning, if the tensors that `reset_parameters` has filled, with so many writes each, were meant otherwise."""
    way_out = "pass init= to ps.materialize"
    names = [name for name, x in named_tensors(model) if x in reset and built.get(name, 0) > reset[x]]
    for path, module in model.named_modules():
        method = next((name for name in _INITIALISERS if callable(getattr(type(module), name, None))), None)
        if method is None or compat.resetter_of(module):  # which may well call it
            continue
        if below := [full_name(path, name) for name, x in named_tensors(module) if x in reset]:
            names, way_out = names or below, f"{way_out}, and have it call {type(module).__name__}.{method}"
            break
    if not names:
        return None
    return (
        f"{some(names)} got the default values of reset_parameters, but the model seems to choose others when it is "
        f"built, and those are lost on the meta device; {way_out}"
    )
