"""What sharded tensors use of the insides of torch and einops. Each was checked on torch 2.0, 2.13 and 2.14."""

from __future__ import annotations

import inspect
import types
from functools import lru_cache
from typing import Any, Callable, Iterator, NamedTuple

import torch
from einops._backends import TorchBackend
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

_is_tangent_mode_on = torch._C._is_fwd_grad_enabled  # only a Function's forward and inference mode turn it off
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


def _callers() -> Iterator[types.FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def argument_of(func: Any, name: str) -> Any:
    """An argument of the running call of `func`. `F.l1_loss` hands over without its `weight`."""
    return next((frame.f_locals.get(name) for frame in _callers() if frame.f_code is func.__code__), None)


def function_being_applied() -> tuple[str, tuple[Any, ...]] | None:
    """The name and arguments of the `autograd.Function` whose forward is running, if any."""
    if _is_tangent_mode_on() or torch.is_inference_mode_enabled():
        return None
    for frame in _callers():  # `apply` itself has no frame from torch 2.14
        names, rest, _, values = inspect.getargvalues(frame)
        more = values.get(rest or "")
        args = (*map(values.get, names), *(more if isinstance(more, tuple) else ()))
        if args and isinstance(args[0], FunctionCtx):
            return type(args[0]).__name__[: -len("Backward")], args[1:]
        if args and frame.f_code.co_name == "forward" and names[:1] != ["self"]:  # with `setup_context`, it has no ctx
            return "this Function", args
    return None


class ModuleCall(NamedTuple):
    """A method of a module that is running."""

    module: nn.Module
    is_torchs: bool  # whether the method is
    arguments: list[Any]  # as the module was called, if this is that call


def module_calls() -> list[ModuleCall]:
    """The methods that led here, innermost first."""
    calls = []
    for frame in _callers():
        code = frame.f_code
        if code.co_argcount and code.co_varnames[0] == "self" and isinstance(frame.f_locals.get("self"), nn.Module):
            names, is_torchs = frame.f_locals, frame.f_globals.get("__name__", "").startswith("torch.nn.modules.")
            given = [*names.get("args", ()), *names.get("kwargs", {}).values()] if is_torchs else []
            calls.append(ModuleCall(names["self"], is_torchs, given))
    return calls


class _EinopsBackend(TorchBackend):
    """einops finds this among its back end's subclasses, and then takes ShardTensors."""

    framework_name = __name__

    def is_appropriate_type(self, tensor: object) -> bool:
        return hasattr(type(tensor), "_block") and type(tensor).__module__.startswith(__package__)
