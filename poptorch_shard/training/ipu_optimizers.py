"""The optimizers that PopTorch can run. It calls none of their code, but reads their settings for one of its own."""

from __future__ import annotations

import inspect
import math
import weakref
from typing import Any, Iterator

import torch
from torch.optim import Optimizer

from ..collectives.errors import ShardValueError

# What PopTorch reads of a group. AdamW comes first, since newer torch derives it from Adam.
_SETTINGS = {
    "SGD": ("lr", "momentum", "dampening", "weight_decay", "nesterov"),
    "AdamW": ("lr", "betas", "eps", "weight_decay"),
    "Adam": ("lr", "betas", "eps", "weight_decay"),
    "RMSprop": ("lr", "alpha", "eps", "weight_decay", "momentum", "centered"),
}
_twins: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()


def _family(optimizer: Optimizer) -> str | None:
    return next((name for name in _SETTINGS if isinstance(optimizer, getattr(torch.optim, name))), None)


def _clips(optimizer: Optimizer) -> bool:
    return (getattr(optimizer, "max_grad_norm", None) or math.inf) < math.inf


def check_supported(poptorch: Any, optimizer: Optimizer, max_grad_norm: float | None, has_tensor_axis: bool) -> None:
    """Refuse what PopTorch would reject, ignore or get wrong."""
    name, family = type(optimizer).__name__, _family(optimizer)
    if family is None and not isinstance(optimizer, poptorch.optim.LAMB):
        raise ShardValueError(f"{name} is not supported on the IPU; use SGD, Adam, AdamW or RMSprop")
    if family is None and has_tensor_axis:
        raise ShardValueError(
            f"on the IPU, {name} would take the norm of each shard, and not of the weight; use SGD, Adam, AdamW or "
            "RMSprop with a tensor axis"
        )
    for key in ("maximize", "amsgrad", *("decoupled_weight_decay",) * (family == "Adam")):
        if any(group.get(key) for group in optimizer.param_groups):
            raise ShardValueError(f"{key}=True is not supported on the IPU, whose {name} lacks it; turn it off")
    if max_grad_norm is not None or (_clips(optimizer) and has_tensor_axis):
        raise ShardValueError(
            "max_grad_norm is not supported on the IPU: PopTorch clips by each replica's own norm, so "
            "replicated weights would drift. Without a tensor axis, give it to poptorch.optim.AdamW"
        )
    if getattr(optimizer, "use_combined_accum", False):
        raise ShardValueError(
            "use_combined_accum=True makes PopTorch divide a shard's gradient by all replicas; turn it off"
        )


def inexact_clipping(optimizer: Optimizer) -> Iterator[str]:
    """A warning for each setting that PopART may add to the gradient before it clips. AdamW adds its decay later."""
    if _clips(optimizer) and _family(optimizer) != "AdamW":
        for key in ("momentum", "weight_decay"):
            if any(group.get(key) for group in optimizer.param_groups):
                yield (
                    f"this {type(optimizer).__name__} has max_grad_norm and {key}. PopTorch may add that term before "
                    f"it clips, so the step can differ from one with torch's clipping. Leave {key} out, or use AdamW"
                )


def settings_of(optimizer: Optimizer) -> list[Any]:
    """A value that changes when a scheduler steps."""
    groups = [{key: repr(value) for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    return [getattr(optimizer, "loss_scaling", None), *groups]


def native(poptorch: Any, optimizer: Optimizer) -> Any:
    """`optimizer` as one of `poptorch.optim`, with its present settings. It is the same object each time.

    PopTorch takes torch's optimizers too, but loses their momentum whenever weights are uploaded.
    """
    family = _family(optimizer)
    if family is None or isinstance(optimizer, poptorch.optim.Optimizer):
        return optimizer
    keys, groups = _SETTINGS[family], optimizer.param_groups
    if optimizer not in _twins:
        # PopTorch keeps state for every setting that it is given, such as a velocity for momentum=0.
        usual = inspect.signature(getattr(torch.optim, family)).parameters
        given = [key for key in keys if any(g[key] != usual[key].default for g in (optimizer.defaults, *groups))]
        settings = {key: optimizer.defaults[key] for key in ("lr", *given)}
        _twins[optimizer] = getattr(poptorch.optim, family)(groups[0]["params"], **settings)
    twin = _twins[optimizer]
    twin.param_groups = [{**twin.defaults, **{key: group[key] for key in ("params", *keys)}} for group in groups]
    return twin
