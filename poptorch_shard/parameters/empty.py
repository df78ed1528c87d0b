"""Memory that has no values yet, as after `to_empty`. It holds a *mark* until something writes to it.

The mark is NaN, or in other dtypes a fixed byte. Nothing less would do: initialisers write through `.data`, which
torch does not count as a change, and may fill only a part of a tensor.
"""

from __future__ import annotations

import math
from contextlib import contextmanager
from typing import Any, Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from ..collectives.errors import ShardValueError
from ..compat.torch import own_tensors, unsaved_buffers
from ..compat.torch_patches import around_to_empty
from .edits import replace_tensors
from .fsdp import local_part, reshard
from .notes import note_of
from .split import users_attributes

_UNSET_BYTE = 0xA5  # fills what is not a float, which gets NaN
_MARKS = "_poptorch_shard_marks"  # the attribute of a module that says which of its tensors were marked
_ALL, _UNSAVED = "all", "unsaved buffers"  # its values: in a sharded model, and in any other
LEAVE_IT_OUT = "leave that call out: shard the model on the meta device, then call ps.load or ps.materialize"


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


# What a model has been left with


def left_empty(model: nn.Module) -> set[Tensor]:
    """The tensors that `to_empty` has marked, and that nothing has filled on this replica since."""
    return {x for module in model.modules() for x in _marked(module) if is_unset(x)}


def note_empty(model: nn.Module, tensors: Collection[Tensor]) -> None:
    """Have `left_empty` look at the modules that hold these tensors, and at no others."""
    for module in model.modules():
        if any(x in tensors for x in _markable(module)):
            vars(module)[_MARKS] = _ALL
        else:
            vars(module).pop(_MARKS, None)


def was_emptied_early(model: nn.Module) -> bool:
    """Whether `to_empty` has run before `parallelize` or without it, so that weights without values have no mark."""
    return any(vars(module).get(_MARKS) == _UNSAVED for module in model.modules())


def refuse_emptied_buffers(model: nn.Module) -> None:
    """Raise if such a call has left a buffer without values that no state dict would fill."""
    empty = left_empty(model) if was_emptied_early(model) else ()
    for name in (name for name, x in model.named_buffers() if x in empty):
        raise ShardValueError(f"{name} has had no values since to_empty; {LEAVE_IT_OUT}")


def _marked(module: nn.Module) -> list[Tensor]:
    if (marks := vars(module).get(_MARKS)) == _UNSAVED:
        unsaved = set(unsaved_buffers(module))
        return [x for x in _markable(module) if x in unsaved and type(x) is Tensor]
    return _markable(module) if marks else []


def _markable(module: nn.Module) -> list[Tensor]:
    own = (x for table in own_tensors(module) for x in table.values() if x is not None)
    return [x for x in own if not (x.is_meta or nn.parameter.is_lazy(x)) and x.layout is torch.strided]


# `to_empty`


def _to_empty(to_empty: Callable[..., nn.Module], model: nn.Module, /, **options: Any) -> nn.Module:
    """Marks all memory of a sharded model. Of any other it marks only what no file would fill."""
    modules = list(model.modules()) if options.get("recurse", True) else [model]
    if any(note_of(module).specs or note_of(module).mesh for module in model.modules()):
        reshard(model)
        with _keeping_ties(model, modules):
            to_empty(model, **options)
        _mark(modules, _ALL)
    else:
        was_meta = any(x.is_meta for x in (*model.parameters(), *model.buffers()))
        to_empty(model, **options)
        _mark(modules if was_meta else [], _UNSAVED)
    return model


@contextmanager
def _keeping_ties(model: nn.Module, modules: list[nn.Module]) -> Iterator[None]:
    """torch gives each holder of a tied tensor a new one of its own, and drops its attributes."""
    tables = [table for module in modules for table in own_tensors(module)]
    places = [
        (table, name, old, users_attributes(old)) for table in tables for name, old in table.items() if old is not None
    ]
    yield
    firsts: dict[Tensor, Tensor] = {}
    ties = {table[name]: firsts.setdefault(old, table[name]) for table, name, old, _ in places}
    replace_tensors(model, {new: first for new, first in ties.items() if new is not first})
    for table, name, _, attributes in places:
        vars(table[name]).update({**attributes, **vars(table[name])})


def _mark(modules: list[nn.Module], marks: str) -> None:
    for module in modules:
        vars(module)[_MARKS] = marks
        for x in _marked(module):
            mark_unset(x)


around_to_empty(_to_empty)
