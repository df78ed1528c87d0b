"""Memory that has no values yet. It is filled with a mark, by which it is known until something writes to it."""

from __future__ import annotations

import math
from typing import Any, Callable, Collection

import torch
from torch import Tensor, nn

from ..collectives.compat import own_tensors
from .fsdp import local_part, reshard
from .patches import add_to_note, around_to_empty, note_of, replace_tensors
from .split import users_attributes

_UNSET_BYTE = 0xA5  # fills what is not a float, which gets NaN


def mark_unset(x: Tensor) -> Tensor:
    """Fill `x` with the mark. Returns `x`."""
    local = local_part(x).detach()
    local.fill_(math.nan) if _has_nan(local) else _bytes(local).fill_(_UNSET_BYTE)
    return x


def is_unset(x: Tensor) -> bool:
    """Whether the mark is still there: in any element of a float tensor, or in all of another."""
    local = local_part(x).detach()
    if not local.numel():
        return False
    if _has_nan(local):  # with no large temporary
        return bool((torch.view_as_real(local) if local.is_complex() else local).max().isnan())
    return bool((_bytes(local) == _UNSET_BYTE).all())


def _has_nan(x: Tensor) -> bool:
    return (x.is_floating_point() or x.is_complex()) and x.element_size() > 1


def _bytes(x: Tensor) -> Tensor:
    return x.unsqueeze(-1).view(torch.uint8)


def follow_to_empty() -> None:
    """From now on, have `to_empty` keep the ties of a sharded model, and mark its memory."""
    around_to_empty(_to_empty)


def left_empty(model: nn.Module) -> set[Tensor]:
    """The tensors that `to_empty` has made, and that nothing has filled on this replica since."""
    emptied = (module for module in model.modules() if note_of(module).is_emptied)
    return {x for module in emptied for x in _markable(module) if is_unset(x)}


def note_empty(model: nn.Module, tensors: Collection[Tensor]) -> None:
    """Have `left_empty` look at the modules that hold these tensors, and at no others."""
    for module in model.modules():
        if (holds := any(x in tensors for x in _markable(module))) != note_of(module).is_emptied:
            add_to_note(module, is_emptied=holds)


def _markable(module: nn.Module) -> list[Tensor]:
    own = (x for table in own_tensors(module) for x in table.values() if x is not None)
    return [x for x in own if not (x.is_meta or nn.parameter.is_lazy(x)) and x.layout is torch.strided]


def _to_empty(to_empty: Callable[..., nn.Module], model: nn.Module, /, **options: Any) -> nn.Module:
    if not any(note_of(module).specs or note_of(module).writes for module in model.modules()):
        return to_empty(model, **options)
    reshard(model)
    modules = list(model.modules()) if options.get("recurse", True) else [model]
    tables = [table for module in modules for table in own_tensors(module)]
    places = [
        (table, name, old, users_attributes(old)) for table in tables for name, old in table.items() if old is not None
    ]
    to_empty(model, **options)
    firsts: dict[Tensor, Tensor] = {}  # torch gives each holder of a tied tensor a new one of its own
    ties = {table[name]: firsts.setdefault(old, table[name]) for table, name, old, _ in places}
    replace_tensors(model, {new: first for new, first in ties.items() if new is not first})
    for table, name, _, attributes in places:
        vars(table[name]).update({**attributes, **vars(table[name])})
    for module in modules:
        if [mark_unset(x) for x in _markable(module)]:
            add_to_note(module, is_emptied=True)
    return model
