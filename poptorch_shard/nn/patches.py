"""Every change that the package makes to a user's objects, beyond replacing layers and parameters.

| On                               | Patch                           | For                                          |
| -------------------------------- | ------------------------------- | -------------------------------------------- |
| a module                         | a `Note`                        | the model's record (`record.py`)             |
| a parameter that a shard took    | a mark, and an optimizer hook   | refusing an optimizer that was built early   |
| a model, and pretrained parts    | hooks before and after a call   | random streams (`streams.py`)                |
| the parent of column layers      | a hook after a call             | one sum of their input's gradient            |
| a module under `sum_gradients`   | `forward`                       | summing its parameters' gradients            |
| a transformers model             | `save_pretrained`               | refusing to write shards as the model        |
| a causal language model          | `loss_function`, and a hook     | the loss from local logits                   |
| its output layer, in a step      | `forward`                       | not making the logits at all                 |
| an attention module              | its counts of heads             | the replica's share                          |
| `nn.TransformerEncoderLayer`     | `activation_relu_or_gelu`       | leaving the path that reads weights itself   |
"""

from __future__ import annotations

import copy
import functools
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..collectives.errors import ShardValueError
from ..layout.mesh import Mesh
from ..layout.parameter_spec import ParameterSpec

_NOTE, _REPLACED = "_poptorch_shard", "_replaced_by_shard"


class Note(NamedTuple):
    """A module's part of its model's record. It lives there, so that it follows copies and submodules."""

    specs: Mapping[str, ParameterSpec] = {}  # of its own parameters, by name
    mesh: Mesh | None = None  # the whole mesh that it runs on
    axis: Mesh | None = None  # the line that `parallelize` sharded it over
    streams: tuple[Any, ...] = ()
    replicated: Mapping[str, torch.Size] = {}  # its parameters that `parallelize` made equal, with their shapes then


def note_of(module: nn.Module) -> Note:
    """What is known of `module` itself."""
    return module.__dict__.get(_NOTE) or Note()


def add_to_note(module: nn.Module, **fields: Any) -> None:
    """Change fields of the module's `Note`."""
    module.__dict__[_NOTE] = note_of(module)._replace(**fields)


def override(module: nn.Module, name: str, value: object) -> None:
    """Give one module, and not its class, another attribute or method."""
    setattr(module, name, value)


@contextmanager
def overridden(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """As `override`, for one block, of a method that the module has from its class."""
    override(module, name, value)
    try:
        yield
    finally:
        delattr(module, name)


def around_calls(module: nn.Module, after: Callable[..., None], before: Callable[..., None] | None = None) -> None:
    """Run functions of the module, and of more that they ignore, around each of its calls."""
    if before is not None:
        module.register_forward_pre_hook(before)
    module.register_forward_hook(after)


def mark_replaced(parameter: nn.Parameter, name: str) -> None:
    """Make any optimizer that still holds `parameter` raise, rather than update a weight that nothing uses."""
    parameter.__dict__.setdefault(_REPLACED, name)
    _watch_optimizers()


def is_replaced(parameter: nn.Parameter) -> bool:
    """Whether a shard has taken the place of `parameter`."""
    return hasattr(parameter, _REPLACED)


@functools.lru_cache(maxsize=None)
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, *_: refuse_stale(optimizer))


def refuse_stale(optimizer: torch.optim.Optimizer) -> None:
    """Raise if `optimizer` holds a parameter that has since been sharded."""
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if is_replaced(parameter):
            raise ShardValueError(
                f"the optimizer holds {getattr(parameter, _REPLACED)} as it was before it was sharded, and would "
                "not train it; build the optimizer after ps.parallelize"
            )


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Restores every module's attributes, and the tensors that the block lists with their old values."""
    saved = [
        (module, {k: copy.copy(v) if isinstance(v, (dict, set)) else v for k, v in module.__dict__.items()})
        for module in model.modules()
    ]
    old_values: list[tuple[Tensor, Tensor]] = []
    try:
        yield old_values
    except BaseException:
        for module, attributes in saved:
            module.__dict__.clear()
            module.__dict__.update(attributes)
        for tensor, value in reversed(old_values):
            tensor.data = value
        for parameter in model.parameters():
            parameter.__dict__.pop(_REPLACED, None)
        raise
