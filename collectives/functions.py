"""The public collectives. They return new tensors and never change their inputs."""

from __future__ import annotations

from typing import NoReturn, Sequence

import torch
from torch import Tensor

from .compat import eager
from .cuts import Cut
from .errors import ShardError, ShardTypeError, ShardValueError, check_count, check_int, check_sizes
from .group import ActiveGroup
from .membership import Replicas, resolve
from .pairs import ALL_REDUCE, FAN_OUT, MAXIMUM, Collective


def check_tensor(x: object, name: str = "x") -> None:
    """Raise unless `x` is an ordinary dense tensor."""
    if type(x) is not Tensor and (not isinstance(x, Tensor) or hasattr(x, "to_local")):
        hint = "pass its to_local()" if hasattr(x, "to_local") else "make it one with torch.as_tensor"
        raise ShardTypeError(f"{name} must be a plain torch.Tensor, got {type(x).__name__}; {hint}")
    if x.layout is not torch.strided or x.is_quantized:
        raise ShardTypeError(f"{name} is sparse or quantized; pass its to_dense() or dequantize()")


def check_tensors(group: ActiveGroup, what: str, **tensors: object) -> None:
    """As `check_tensor`, for the arguments of `what`, in such a way that no other member is left waiting."""
    for name, x in tensors.items():
        try:
            check_tensor(x, name)
        except ShardError as error:
            group.refuse(x, what, error)


def group_to_tell(replication_factor: Replicas, error: ShardError) -> ActiveGroup:
    """The group that must hear of `error`, which only this member may have found. With none, raises it."""
    try:
        return resolve(replication_factor)
    except ShardError:
        raise error from None


def _refuse(name: str, x: object, replication_factor: Replicas, error: ShardError) -> NoReturn:
    group_to_tell(replication_factor, error).refuse_call(name, x, error)


def _run(collective: Collective, x: Tensor, replication_factor: Replicas) -> Tensor:
    try:
        check_tensor(x)
    except ShardError as error:
        _refuse(collective.name, x, replication_factor, error)
    return resolve(replication_factor).run(collective, x)


apply = eager(_run)  # any row of the table, for the layers above
_STACKED = Cut(None, None)


def _cut(name: str, x: Tensor, replication_factor: Replicas, dim: int | None, sizes: Sequence[int] | None) -> Cut:
    if dim is None and sizes is None:
        return _STACKED
    try:
        return Cut(None if dim is None else check_int("dim", dim), check_sizes("sizes", sizes))
    except ShardError as error:
        _refuse(name, x, replication_factor, error)


@eager
def all_gather_cross_replica(
    x: Tensor, replication_factor: Replicas, *, dim: int | None = None, sizes: Sequence[int] | None = None
) -> Tensor:
    """Every replica's `x`, stacked as `(n, *x.shape)` or joined along `dim`. Backward: reduce-scatter.

    For a result that goes on into work that differs between replicas. `sizes` gives each replica's extent
    along `dim` if they differ.

    >>> ps.run_replicas(lambda g: ps.collectives.all_gather_cross_replica(torch.tensor(g.rank), g), 2)
    [tensor([0, 1]), tensor([0, 1])]
    """
    cut = _cut("all_gather", x, replication_factor, dim, sizes)
    return _run(Collective("all_gather", None, cut), x, replication_factor)


@eager
def reduce_scatter_cross_replica_sum(
    x: Tensor, replication_factor: Replicas, *, dim: int | None = None, sizes: Sequence[int] | None = None
) -> Tensor:
    """This replica's part of the sum: row `rank` of `(n, *s)`, or its part of `dim`. Backward: all-gather.

    >>> x = torch.tensor([1, 10])
    >>> ps.run_replicas(lambda g: ps.collectives.reduce_scatter_cross_replica_sum(x * (g.rank + 1), g), 2)
    [tensor(3), tensor(30)]
    """
    cut = _cut("reduce_scatter", x, replication_factor, dim, sizes)
    return _run(Collective("reduce_scatter", cut), x, replication_factor)


@eager
def all_gather_cross_replica_identical_grads_in(
    x: Tensor, replication_factor: Replicas, *, dim: int | None = None, sizes: Sequence[int] | None = None
) -> Tensor:
    """As `all_gather_cross_replica`, for a result that stays replicated. Backward: this replica's slice."""
    cut = _cut("unshard", x, replication_factor, dim, sizes)
    return _run(Collective("unshard", None, cut), x, replication_factor)


@eager
def slice_cross_replica(
    x: Tensor, replication_factor: Replicas, *, dim: int | None = None, sizes: Sequence[int] | None = None
) -> Tensor:
    """This replica's part of a replicated `x`, shaped as in the reduce-scatter. Backward: all-gather.

    >>> ps.run_replicas(lambda g: ps.collectives.slice_cross_replica(torch.arange(3), g, dim=0, sizes=(2, 1)), 2)
    [tensor([0, 1]), tensor([2])]
    """
    cut = _cut("slice", x, replication_factor, dim, sizes)
    return _run(Collective("slice", cut), x, replication_factor)


@eager
def all_reduce_cross_replica_sum(x: Tensor, replication_factor: Replicas, insert_in_grad_graph: bool = False) -> Tensor:
    """The sum of every replica's `x`. Backward: the gradient as it is, since the sum is replicated.

    With `insert_in_grad_graph`, the value is `x` and the backward pass sums. Pass a replicated tensor
    through that before it enters work that differs between replicas.

    >>> ps.run_replicas(lambda g: ps.collectives.all_reduce_cross_replica_sum(torch.tensor(g.rank + 1), g), 2)
    [tensor(3), tensor(3)]
    """
    if insert_in_grad_graph:
        return _run(FAN_OUT, x, replication_factor).clone()
    return _run(ALL_REDUCE, x, replication_factor)


@eager
def all_to_all_single_cross_replica(
    x: Tensor, replication_factor: Replicas, *, split_dim: int = 0, concat_dim: int = 0
) -> Tensor:
    """Send part `i` of `split_dim` to replica `i`, and join what arrives along `concat_dim`.

    Backward: the same with the dims swapped.

    >>> x = torch.tensor([0, 1])
    >>> ps.run_replicas(lambda g: ps.collectives.all_to_all_single_cross_replica(x + 10 * g.rank, g), 2)
    [tensor([ 0, 10]), tensor([ 1, 11])]
    """
    try:
        cuts = Cut(check_int("split_dim", split_dim)), Cut(check_int("concat_dim", concat_dim))
    except ShardError as error:
        _refuse("all_to_all", x, replication_factor, error)
    return _run(Collective("all_to_all", *cuts), x, replication_factor)


@eager
def broadcast_cross_replica(x: Tensor, replication_factor: Replicas, *, src: int = 0) -> Tensor:
    """The `x` of the member at position `src`. Backward: the gradient on that member, zeros elsewhere."""
    group = resolve(replication_factor)
    try:
        src = check_count("src", src, 0)
        if src >= group.size:
            raise ShardValueError(f"src={src} is no position in a group of {group.size}; use 0 to {group.size - 1}")
    except ShardError as error:
        group.refuse_call("broadcast", x, error)
    return _run(Collective("broadcast", src=src), x, group)


@eager
def all_reduce_cross_replica_max(x: Tensor, replication_factor: Replicas) -> Tensor:
    """The elementwise maximum of every replica's `x`, detached."""
    return _run(MAXIMUM, x.detach() if isinstance(x, Tensor) else x, replication_factor)


@eager
def replica_index(x: Tensor, replication_factor: Replicas) -> Tensor:
    """This replica's position in the group, as an int32 scalar on `x`'s device.

    Unlike `group.rank` this works on the IPU, where `x` must depend on a model input or a parameter.
    """
    check_tensor(x)
    return resolve(replication_factor).index(x)
