"""`autograd_proxy`: one tensor's value with another's gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .collectives.compat import is_compiling
from .collectives.errors import ShardTypeError, ShardValueError
from .collectives.runtime import is_tracing


def check_plain(**tensors: object) -> None:
    """Raise unless each argument is an ordinary tensor."""
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            advice = "pass its to_local() or full_tensor()" if hasattr(x, "to_local") else "pass a tensor"
            raise ShardTypeError(f"{name} is a {type(x).__name__}; {advice}")


class _Proxy(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(fwd: Tensor, proxy: Tensor) -> Tensor:
        return fwd.clone()  # an alias could not be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.dtype = output.dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


class _ProxyWithTangent(_Proxy):
    """Dynamo does not follow a Function that has a `jvp`."""

    @staticmethod
    def jvp(ctx: Any, _: Tensor, tangent: Tensor) -> Tensor:
        return tangent.to(ctx.dtype)


def autograd_proxy(fwd: Tensor, proxy: Tensor) -> Tensor:
    """The value of `fwd`, whose whole gradient goes to `proxy`, a tensor of the same shape.

    In a training model on the IPU, `proxy` must be finite: the result is NaN where it is not.

    >>> x = torch.tensor([0.4, 1.7], requires_grad=True)
    >>> y = ps.autograd_proxy(x.round(), 3 * x)
    >>> y.detach(), torch.autograd.grad(y.sum(), x)[0]
    (tensor([0., 2.]), tensor([3., 3.]))
    """
    check_plain(fwd=fwd, proxy=proxy)
    if fwd.shape != proxy.shape:
        raise ShardValueError(
            f"fwd has shape {tuple(fwd.shape)} and proxy {tuple(proxy.shape)}; expand or reshape one to match"
        )
    if not is_compiling() and is_tracing():  # PopTorch ignores a Function's backward
        from .collectives.ipu import graft, is_differentiable

        return graft(fwd, proxy) if is_differentiable(fwd) and is_differentiable(proxy) else fwd.detach()
    function: Any = _Proxy if is_compiling() else _ProxyWithTangent
    out: Tensor = function.apply(fwd.detach(), proxy.to(fwd.device))
    return out
