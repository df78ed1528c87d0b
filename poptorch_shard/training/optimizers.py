"""Which optimizers update a shard as they would update that part of the dense weight."""

from __future__ import annotations

import inspect
import warnings

import torch
from torch import nn

from ..collectives.errors import ShardValueError
from ..nn.record import record_of

_NOT_ELEMENTWISE = ("adafactor", "lamb", "lars", "lbfgs", "muon", "novograd", "shampoo", "soap", "galore")
_EXACT = "SGD, Adam, AdamW and RMSprop are exact"  # as is Adagrad, which the IPU lacks


def check_fit(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Refuse an optimizer that cannot run here, and warn about one that treats a shard as a whole weight."""
    name, specs = type(optimizer).__name__, record_of(model).specs
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ShardValueError(f"{name} needs a closure, to evaluate the loss many times in a step. {_EXACT}")
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]} & specs.keys()
    if not held or not any(
        word in kind.__name__.lower() for kind in type(optimizer).__mro__ for word in _NOT_ELEMENTWISE
    ):
        return
    for path, parameter in model.named_parameters():
        if parameter in held and 0 in specs[parameter].split.sizes:
            raise ShardValueError(
                f"{name} takes norms or factors of each shard, and {path} has an empty one: it is "
                f"{specs[parameter]}. Use fewer tensor replicas, or another optimizer: {_EXACT}"
            )
    warnings.warn(
        f"{name} is not elementwise: it takes norms or factors of each shard, so its updates will differ from the "
        f"dense model's. {_EXACT}.",
        stacklevel=3,
    )
