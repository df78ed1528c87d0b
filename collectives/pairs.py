"""Every collective beside its backward, and the one point that sends a call to its back end."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .backends.channel import Pending
from .backends.transfer import Cut, Transfer, dtype_name, plan_transfer, split_shape
from .eager import eager
from .errors import ShardError, ShardTypeError
from .group import Group, Replicas, refuse, resolve
from .recording import log


def _plan(op: str, x: Tensor, group: Group, args: Any) -> Transfer:
    try:
        transfer = plan_transfer(op, x.shape, x.dtype, group.size, group.rank, args)
    except ShardError as error:
        refuse(group, x, f"{op} of {dtype_name(x.dtype)} {tuple(x.shape)}", error)
    if group._runtime.recorders:
        log(op, transfer.bytes)
    return transfer


def _move(op: str, x: Tensor, group: Group, args: Any) -> Tensor:
    return group._channel(x).run(_plan(op, x, group, args), x)


def _slice(x: Tensor, group: Group, cuts: tuple[Cut]) -> Tensor:
    cut, _ = split_shape(tuple(x.shape), cuts[0], group.size)
    return cut.parts(x)[group.rank].clone(memory_format=torch.contiguous_format)


def _keep(x: Tensor, group: Group, src: int) -> Tensor:
    return x.clone() if group.rank == src else torch.zeros_like(x)


def _same(x: Tensor, group: Group, args: Any) -> Tensor:
    return x


class Row(NamedTuple):
    """A collective's forward work, and the name of the collective that is its backward."""

    forward: Callable[[Tensor, Group, Any], Tensor]
    partner: str


_SUM = "sum"
# The arguments are a tuple of cuts or blocks (which the partner gets reversed), a source, or the reduction.
PAIRS = {
    # The gathered tensor goes on into work that differs between replicas.
    "all_gather": Row(partial(_move, "all_gather"), "reduce_scatter"),
    "reduce_scatter": Row(partial(_move, "reduce_scatter"), "all_gather"),
    # The gathered tensor stays replicated.
    "unshard": Row(partial(_move, "all_gather"), "slice"),
    "slice": Row(_slice, "unshard"),
    # `fan_out` marks where a replicated tensor enters work that differs.
    "all_reduce": Row(partial(_move, "all_reduce"), "fan_out"),
    "fan_out": Row(_same, "all_reduce"),
    "all_to_all": Row(partial(_move, "all_to_all"), "all_to_all"),
    "broadcast": Row(partial(_move, "broadcast"), "keep"),
    "keep": Row(_keep, "broadcast"),
    # Like `keep`, but as the terms of a sum, whose gradient is replicated.
    "to_partial": Row(_keep, "from_partial"),
    "from_partial": Row(_same, "to_partial"),
}


def partner_of(name: str, group: Group, args: Any) -> tuple[str, Group, Any]:
    """The call that is the backward of this one."""
    return PAIRS[name].partner, group, args[::-1] if isinstance(args, tuple) else args


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, group: Group, args: Any) -> Tensor:
        # The group goes on ctx because backward may run on a thread that knows no replica.
        ctx.call = partner_of(name, group, args)
        return PAIRS[name].forward(x, group, args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        partner, group, args = ctx.call
        return (
            apply(partner, grad if grad.layout is torch.strided else grad.to_dense(), group, args),
            None,
            None,
            None,
        )


def check_tensor(x: object, name: str = "x") -> None:
    """Raise unless `x` is an ordinary dense tensor."""
    if type(x) is not Tensor and (not isinstance(x, Tensor) or hasattr(x, "to_local")):
        hint = "pass its to_local()" if hasattr(x, "to_local") else "make it one with torch.as_tensor"
        raise ShardTypeError(f"{name} must be a plain torch.Tensor, got {type(x).__name__}; {hint}")
    if x.layout is not torch.strided or x.is_quantized:
        raise ShardTypeError(f"{name} is sparse or quantized; pass its to_dense() or dequantize()")


def call(name: str, x: Tensor, replication_factor: Replicas, args: Any = _SUM) -> Tensor:
    """Run the collective `name` differentiably. `fan_out` returns an alias of `x`. Only for `eager` callers."""
    check_tensor(x)
    group = resolve(replication_factor)
    if group._planned:  # PopTorch would ignore a Function's backward
        return trace(name, x, group, args)
    if x.requires_grad and torch.is_grad_enabled():
        out: Tensor = _Collective.apply(x, name, group, args)  # type: ignore[no-untyped-call]
        return out
    refuse_forward_mode(x)
    return PAIRS[name].forward(x, group, args)


apply = eager(call)


def needs_gradient(x: Tensor, group: Group) -> bool:
    """Whether a backward pass may reach `x` from what is computed now."""
    if group._planned:
        from .backends.ipu import is_differentiable

        return is_differentiable(x)
    return x.requires_grad and torch.is_grad_enabled()


def spread(x: Tensor, group: Replicas, cut: Cut | None = None) -> Tensor:
    """All of a tensor, for work that differs between replicas. It is held as `cut` says, else replicated."""
    return apply("fan_out", x, group) if cut is None else apply("all_gather", x, group, (cut,))


def total(x: Tensor, group: Replicas, cut: Cut | None = None) -> Tensor:
    """The sum of every replica's term, to be held as `cut` says, else replicated."""
    return apply("all_reduce", x, group) if cut is None else apply("reduce_scatter", x, group, (cut,))


def refuse_forward_mode(*tensors: Tensor) -> None:
    """Raise for dual tensors, whose tangents a back end would drop."""
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise ShardTypeError("collectives have no forward-mode derivative; use backward or torch.autograd.grad")


def maximum(x: Tensor, replication_factor: Replicas) -> Tensor:
    """The elementwise maximum over the group, detached."""
    check_tensor(x)
    group = resolve(replication_factor)
    return trace("maximum", x, group) if group._planned else _move("all_reduce", x.detach(), group, "max")


def start(op: str, x: Tensor, group: Group, args: Any = _SUM) -> Pending:
    """Begin a transfer that work may overlap. Not differentiable; `x` must not change until it is done."""
    return group._channel(x).start(_plan(op, x, group, args), x)


def trace(name: str, x: Tensor, group: Group, args: Any = None) -> Tensor:
    """Add the IPU's recipe for `name` to the PopTorch trace."""
    from .backends.ipu import Recipes, grouping_of

    return Recipes(grouping_of(group._partition), log).run(name, x, args)
