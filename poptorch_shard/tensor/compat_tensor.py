"""What sharded tensors use of the insides of torch and einops. Each was checked on torch 2.0, 2.13 and 2.14."""

from __future__ import annotations

import traceback
import types
from functools import lru_cache
from typing import Any, Callable

import torch
from einops._backends import TorchBackend
from torch import Tensor

can_be_nested = torch._nested_tensor_from_mask_left_aligned  # `nn.TransformerEncoder` asks before its fast path


def base_of(x: Tensor) -> Tensor:
    """The tensor of which `x` is a view, else `x`."""
    return x if x._base is None else x._base


@lru_cache(maxsize=None)
def own_body(func: Any) -> Callable[..., Any]:
    """A function that torch writes in Python, without its first step of handing over to `__torch_function__`."""
    changed: dict[str, Any] = {name: lambda *_: False for name in func.__globals__ if "has_torch_function" in name}
    changed["_none_or_dtype"] = lambda mask: getattr(mask, "dtype", None)  # torch's insists on a Tensor
    return types.FunctionType(func.__code__, {**func.__globals__, **changed}, func.__name__, func.__defaults__)


def argument_of(func: Any, name: str) -> Any:
    """An argument of the running call of `func`. `F.l1_loss` hands over without its `weight`, which would be lost."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is func.__code__)
    return next((frame.f_locals.get(name) for frame in frames), None)


def count_changes(x: Tensor) -> int | None:
    """How often `x` was changed in place, or None if it keeps no count."""
    return None if x.is_inference() else x._version


@lru_cache(maxsize=None)
def has_autocast_rule(name: str, device_type: str) -> bool:
    """Whether autocast on that device changes the dtype in which the operator `name` runs."""
    names = (f"aten::{name}.{overload}" for overload in getattr(torch.ops.aten, name).overloads())
    key = f"Autocast{device_type.upper()}"
    operators = filter(torch._C._dispatch_has_kernel, (each.replace(".default", "") for each in names))
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(each, key) for each in operators)


def before_autograd_looks(check: Callable[[str, Any], None]) -> None:
    """Run `check(what, values)` where autograd picks the tensors out of some values, and passes over all else."""
    base: Any = torch.autograd.function._SingleLevelFunction  # below `Function`, whose `apply` users may have bound
    hooks: Any = torch.utils.hooks.BackwardHook
    on_tensors = hooks._apply_on_tensors

    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        check(kind.__name__, args)
        return super(base, kind).apply(*args, **kwargs)

    def follow(self: Any, fn: Any, args: Any) -> Any:
        check(f"a backward hook of {type(self.module).__name__}", args)
        return on_tensors(self, fn, args)

    base.apply, hooks._apply_on_tensors = classmethod(apply), follow


class _EinopsBackend(TorchBackend):
    """einops finds this among its back end's subclasses, and then takes ShardTensors."""

    framework_name = __name__

    def is_appropriate_type(self, tensor: object) -> bool:
        return hasattr(type(tensor), "_block") and type(tensor).__module__.startswith(__package__)
