"""The optimizers that PopTorch can run. It calls none of their code, but reads their settings for one of its own."""

from __future__ import annotations

import math
import weakref
from typing import Any, cast

import torch
from torch.optim import Optimizer

from ..collectives.errors import ShardValueError
from ..compat.torch import has_gradient_hooks

# What PopTorch reads of a group. AdamW comes first, since newer torch derives it from Adam.
_SETTINGS = {
    "SGD": ("lr", "momentum", "dampening", "weight_decay", "nesterov"),
    "AdamW": ("lr", "betas", "eps", "weight_decay"),
    "Adam": ("lr", "betas", "eps", "weight_decay"),
    "RMSprop": ("lr", "alpha", "eps", "weight_decay", "momentum", "centered"),
}
# If these can change, PopART keeps another tensor of each weight's size. So they are constants while they are 0.
_VELOCITY = ("momentum", "dampening")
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
    if any(has_gradient_hooks(x) for group in optimizer.param_groups for x in group["params"]):
        raise ShardValueError(
            "a parameter has a gradient hook, which PopTorch never runs, since it derives the backward pass itself; "
            "to change a gradient, use ps.autograd_proxy or detach() in forward"
        )


def settings_of(optimizer: Optimizer) -> list[Any]:
    """A value that changes when a scheduler steps."""
    groups = [{key: repr(value) for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    return [getattr(optimizer, "loss_scaling", None), *groups]


def native(poptorch: Any, optimizer: Optimizer, is_compiled: bool = False) -> Any:
    """`optimizer` as one of `poptorch.optim`, with its present settings. It is the same object each time.

    PopTorch takes torch's optimizers too, but loses their momentum whenever weights are uploaded.
    """
    family, groups = _family(optimizer), optimizer.param_groups
    if family is None:
        return optimizer
    keys, twin = _SETTINGS[family], cast(Any, optimizer)
    if not isinstance(optimizer, poptorch.optim.Optimizer):
        if optimizer not in _twins:
            settings = {
                key: value for key, value in optimizer.defaults.items() if key == "lr" or (key in keys and value)
            }
            _twins[optimizer] = getattr(poptorch.optim, family)(groups[0]["params"], **settings)
        twin = _twins[optimizer]
        twin.param_groups = [{**twin.defaults, **{key: group[key] for key in ("params", *keys)}} for group in groups]
    # PopTorch compiles in as a constant every setting that the constructor was not given by name.
    for key in filter(twin.variable_attrs.isConstant, keys):
        if key in ("nesterov", "centered") or (key in _VELOCITY and not any(group[key] for group in groups)):
            continue
        if is_compiled:
            raise ShardValueError(
                f"{key} was 0 when PopTorch compiled this step at its first call, and so cannot change; start with "
                f"a {key} above 0, or make a new optimizer and training_model"
            )
        twin.variable_attrs.markAsVariable(key)
    return twin
