"""Models on the meta device: they can be sharded and sized, but not used until they have values."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

from ..collectives.errors import ShardValueError
from ..compat.torch import plain_attributes, shallow_copy
from ..layout.mesh import Mesh, is_running
from ..layout.parameter_spec import holds_every_shard
from ..parameters.edits import around_calls, override
from ..parameters.empty import left_empty, note_empty
from ..parameters.notes import add_to_note, note_of
from ..parameters.record import named_tensors
from .transformers.pretrained import is_pretrained


def has_meta(model: nn.Module) -> bool:
    """Whether any tensor has no values yet."""
    return any(tensor.is_meta for tensor in named_tensors(model).values())


def dense_form(module: nn.Module) -> nn.Module | None:
    """If `module` may yet need its initialiser, its class and attributes, which a style is about to change."""
    return shallow_copy(module, {}, {}, {}) if has_meta(module) else None


def note_dense_form(module: nn.Module, dense: nn.Module) -> None:
    """Keep the class of `dense`, and those of its attributes that a style has changed to make `module`."""
    for name, value in plain_attributes(dense).items():
        if name in vars(module) and vars(module)[name] is value:
            del vars(dense)[name]
    add_to_note(module, dense=dense)


def refuse_meta(model: nn.Module) -> None:
    """Raise if a tensor has no values yet."""
    empty = left_empty(model)
    for name, tensor in named_tensors(model).items():
        if tensor.is_meta:
            raise ShardValueError(
                f"{name} is on the meta device and holds no values; call ps.load or ps.materialize first"
            )
        if tensor in empty:
            raise ShardValueError(f"{name} has had no values since to_empty; call ps.load or ps.materialize first")
    note_empty(model, ())


def is_for_sizing(model: nn.Module, mesh: Mesh) -> bool:
    """Whether `model` is sharded for replicas that are not there, just to see what they would hold."""
    return not is_running(mesh) and not holds_every_shard(mesh) and has_meta(model)


def refuse_sizing_only(model: nn.Module) -> None:
    """Raise for a model that was sharded while no replicas ran, and so has the first one's shapes on all."""
    if any(note_of(module).is_for_sizing for module in model.modules()):
        raise ShardValueError(
            "this model was sharded while no replicas were running, which serves only ps.describe; "
            "build and shard it inside the replicas"
        )


def refuse_use_while_meta(model: nn.Module) -> None:
    """Have calls name a tensor that has no values. torch would raise far from it, or return a meta tensor."""
    for module in (each for each in model.modules() if each is model or is_pretrained(each)):
        around_calls(module, before=(check := UntilFilled()))
        if hasattr(type(module), "generate"):
            override(module, "generate", partial(_generate, check, module))


class UntilFilled:
    """Checks a model each time, until it passes once."""

    is_filled = False

    def __call__(self, module: nn.Module, *_: object) -> None:
        if not self.is_filled:
            refuse_meta(module)
            refuse_sizing_only(module)
            self.is_filled = True


def _generate(check: UntilFilled, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    check(module)
    return type(module).generate(module, *args, **kwargs)
