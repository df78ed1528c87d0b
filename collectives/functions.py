"""The public collectives. They return new tensors and never change their inputs.

Those that move data take `out`, for a call that needs no gradient. It gets the result, and may be `x` itself.
"""

from __future__ import annotations

from typing import NoReturn, Sequence

import torch
from torch import Tensor

from . import windows
from .backends.channel import NO_SHORTCUT
from .compat import compilable, count_dispatch_modes, current_node, eager, is_compiling, is_forward_mode, is_profiling
from .cuts import Cut, check_dim
from .errors import ShardError, ShardTypeError, ShardValueError, check_count, check_int, check_sizes
from .group import ActiveGroup
from .membership import Replicas, resolve
from .pairs import ALL_REDUCE, FAN_OUT, MAXIMUM, Collective


def check_tensor(x: object, name: str = "x") -> None:
    """Raise unless `x` is an ordinary dense tensor."""
    if type(x) is not Tensor and (not isinstance(x, Tensor) or hasattr(x, "to_local")):
        sharded = "pass its to_local() where this replica's block is meant, and otherwise its full_tensor()"
        hint = sharded if hasattr(x, "to_local") else "make it one with torch.as_tensor"
        raise ShardTypeError(f"{name} must be a plain torch.Tensor, got {type(x).__name__}; {hint}")
    if not is_compiling() and (x.layout is not torch.strided or x.is_quantized):  # Dynamo takes neither
        raise ShardTypeError(f"{name} is sparse or quantized; pass its to_dense() or dequantize()")


def check_tensors(group: ActiveGroup, what: str, **tensors: object) -> None:
    """As `check_tensor`, for the arguments of `what`, in such a way that no other member is left waiting."""
    for name, x in tensors.items():
        try:
            check_tensor(x, name)
        except ShardError as error:
            group.refuse(what, error)


def group_to_tell(replication_factor: Replicas, error: ShardError) -> ActiveGroup:
    """The group that must hear of `error`, which only this member may have found. With none, raises it."""
    try:
        return resolve(replication_factor)
    except ShardError:
        raise error from None


@eager
def _refuse(name: str, replication_factor: Replicas, error: ShardError) -> NoReturn:
    group_to_tell(replication_factor, error).refuse_call(name, error)


def _run(collective: Collective, x: Tensor, replication_factor: Replicas, out: Tensor | None = None) -> Tensor:
    if not is_compiling() and type(x) is Tensor and not (x.requires_grad or is_profiling() or is_forward_mode()):
        group = replication_factor if type(replication_factor) is ActiveGroup else resolve(replication_factor)
        if type(group) is ActiveGroup and not group._runtime.recorders and current_node() is None:
            channel = group._host  # the next lines are the start of `run_again`, whose call would add a tenth
            recognises, run = channel.latest.get(collective, NO_SHORTCUT)
            is_same = recognises(x) and not count_dispatch_modes()
            result = run(channel, x, out) if is_same else channel.run_again(collective, x, out)
            if result is not None:
                return result
    try:
        check_tensor(x)
        if out is not None:
            check_tensor(out, "out")
    except ShardError as error:
        _refuse(collective.name, replication_factor, error)
    group = resolve(replication_factor)
    return group.run(collective, x) if out is None else group.run_into(collective, x, out)


apply = compilable(_run)  # any row of the table, for the layers above

# With the default arguments. Making one takes a tenth of a small call's time.
_ALL_GATHER, _UNSHARD = Collective("all_gather", join=Cut()), Collective("unshard", join=Cut())
_REDUCE_SCATTER = Collective("reduce_scatter", split=Cut())
_ALL_TO_ALL = Collective("all_to_all", Cut(0), Cut(0))


def _run_cut(
    name: str, x: Tensor, replication_factor: Replicas, dim: int | None, sizes: Sequence[int] | None, out: Tensor | None
) -> Tensor:
    """Run the collective `name`, which splits or joins as `dim` and `sizes` say."""
    try:
        cut = Cut(None if dim is None else check_int("dim", dim), check_sizes("sizes", sizes))
    except ShardError as error:
        _refuse(name, replication_factor, error)
    collective = Collective(name, join=cut) if name in ("all_gather", "unshard") else Collective(name, split=cut)
    return _run(collective, x, replication_factor, out)


@compilable
def all_gather_cross_replica(
    x: Tensor,
    replication_factor: Replicas,
    *,
    dim: int | None = None,
    sizes: Sequence[int] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Every replica's `x`, stacked as `(n, *x.shape)` or joined along `dim`. Backward: reduce-scatter.

    For a result that goes on into work that differs between replicas. `sizes` gives each replica's extent
    along `dim` if they differ.

    >>> ps.run_replicas(lambda g: ps.collectives.all_gather_cross_replica(torch.tensor(g.rank), g), 2)
    [tensor([0, 1]), tensor([0, 1])]
    """
    if dim is None and sizes is None:
        return _run(_ALL_GATHER, x, replication_factor, out)
    return _run_cut("all_gather", x, replication_factor, dim, sizes, out)


@compilable
def reduce_scatter_cross_replica_sum(
    x: Tensor,
    replication_factor: Replicas,
    *,
    dim: int | None = None,
    sizes: Sequence[int] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """This replica's part of the sum: row `rank` of `(n, *s)`, or its part of `dim`. Backward: all-gather.

    >>> x = torch.tensor([1, 10])
    >>> ps.run_replicas(lambda g: ps.collectives.reduce_scatter_cross_replica_sum(x * (g.rank + 1), g), 2)
    [tensor(3), tensor(30)]
    """
    if dim is None and sizes is None:
        return _run(_REDUCE_SCATTER, x, replication_factor, out)
    return _run_cut("reduce_scatter", x, replication_factor, dim, sizes, out)


@compilable
def all_gather_cross_replica_identical_grads_in(
    x: Tensor,
    replication_factor: Replicas,
    *,
    dim: int | None = None,
    sizes: Sequence[int] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As `all_gather_cross_replica`, for a result that stays replicated. Backward: this replica's slice."""
    if dim is None and sizes is None:
        return _run(_UNSHARD, x, replication_factor, out)
    return _run_cut("unshard", x, replication_factor, dim, sizes, out)


@compilable
def slice_cross_replica(
    x: Tensor, replication_factor: Replicas, *, dim: int | None = None, sizes: Sequence[int] | None = None
) -> Tensor:
    """This replica's part of a replicated `x`, shaped as in the reduce-scatter. Backward: all-gather.

    >>> ps.run_replicas(lambda g: ps.collectives.slice_cross_replica(torch.arange(3), g, dim=0, sizes=(2, 1)), 2)
    [tensor([0, 1]), tensor([2])]
    """
    return _run_cut("slice", x, replication_factor, dim, sizes, None)


@compilable
def all_reduce_cross_replica_sum(
    x: Tensor, replication_factor: Replicas, insert_in_grad_graph: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The sum of every replica's `x`. Backward: the gradient as it is, since the sum is replicated.

    With `insert_in_grad_graph`, the value is `x` and the backward pass sums. Pass a replicated tensor
    through that before it enters work that differs between replicas.

    >>> ps.run_replicas(lambda g: ps.collectives.all_reduce_cross_replica_sum(torch.tensor(g.rank + 1), g), 2)
    [tensor(3), tensor(3)]
    """
    if insert_in_grad_graph:
        if out is not None:
            raise ShardValueError("insert_in_grad_graph=True is for a gradient, which out= would lose; pass no out")
        return _run(FAN_OUT, x, replication_factor).clone()
    return _run(ALL_REDUCE, x, replication_factor, out)


@compilable
def all_to_all_single_cross_replica(
    x: Tensor, replication_factor: Replicas, *, split_dim: int = 0, concat_dim: int = 0, out: Tensor | None = None
) -> Tensor:
    """Send part `i` of `split_dim` to replica `i`, and join what arrives along `concat_dim`.

    Backward: the same with the dims swapped.

    >>> x = torch.tensor([0, 1])
    >>> ps.run_replicas(lambda g: ps.collectives.all_to_all_single_cross_replica(x + 10 * g.rank, g), 2)
    [tensor([ 0, 10]), tensor([ 1, 11])]
    """
    if type(split_dim) is type(concat_dim) is int and split_dim == concat_dim == 0:
        return _run(_ALL_TO_ALL, x, replication_factor, out)
    try:
        cuts = Cut(check_int("split_dim", split_dim)), Cut(check_int("concat_dim", concat_dim))
    except ShardError as error:
        _refuse("all_to_all", replication_factor, error)
    return _run(Collective("all_to_all", *cuts), x, replication_factor, out)


@compilable
def shift_cross_replica(
    x: Tensor, replication_factor: Replicas, *, offset: int = 1, wrap: bool = True, out: Tensor | None = None
) -> Tensor:
    """The `x` of the member at position `rank - offset`. Backward: the opposite shift.

    Without `wrap`, a member that has no such neighbour gets zeros.

    >>> ps.run_replicas(lambda g: ps.collectives.shift_cross_replica(torch.tensor(g.rank + 1), g), 3)
    [tensor(3), tensor(1), tensor(2)]
    """
    group = resolve(replication_factor)
    try:
        collective = windows.shift(None, (1,) * group.size, check_int("offset", offset), bool(wrap))
    except ShardError as error:
        group.refuse_call("shift", error)
    return _run(collective, x, group, out)


@compilable
def halo_exchange_cross_replica(
    x: Tensor,
    replication_factor: Replicas,
    *,
    dim: int,
    before: int,
    after: int,
    wrap: bool = False,
    sizes: Sequence[int] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x`, between the `before` and `after` rows that lie around it in the tensor that is split along `dim`.

    They may come from several members. Beyond the ends are zeros, or with `wrap` the other end. `sizes` gives each
    replica's extent along `dim` if they differ. Backward: each row's gradient is added to that of its owner.

    >>> def widen(g):
    ...     return ps.collectives.halo_exchange_cross_replica(torch.tensor([g.rank + 1]), g, dim=0, before=1, after=2)
    >>> ps.run_replicas(widen, 3)
    [tensor([0, 1, 2, 3]), tensor([1, 2, 3, 0]), tensor([2, 3, 0, 0])]
    """
    group = resolve(replication_factor)
    try:
        check_tensor(x)
        dim, before, after = check_dim(dim, x.shape), check_count("before", before, 0), check_count("after", after, 0)
        listed = (x.shape[dim],) * group.size if sizes is None else check_sizes("sizes", sizes) or ()
        if len(listed) != group.size:
            raise ShardValueError(f"sizes={listed} must give each of the {group.size} replicas a size, 0 or more")
        if wrap and before + after and not sum(listed):
            raise ShardValueError(f"dim {dim} is empty on all replicas, so there is nothing to wrap; pass wrap=False")
    except ShardError as error:
        group.refuse_call("halo", error)
    return _run(windows.halo(dim, listed, before, after, bool(wrap)), x, group, out)


@compilable
def broadcast_cross_replica(
    x: Tensor, replication_factor: Replicas, *, src: int = 0, out: Tensor | None = None
) -> Tensor:
    """The `x` of the member at position `src`. Backward: the gradient on that member, zeros elsewhere."""
    group = resolve(replication_factor)
    try:
        src = check_count("src", src, 0)
        if src >= group.size:
            raise ShardValueError(f"src={src} is no position in a group of {group.size}; use 0 to {group.size - 1}")
    except ShardError as error:
        group.refuse_call("broadcast", error)
    return _run(Collective("broadcast", src=src), x, group, out)


@compilable
def all_reduce_cross_replica_max(x: Tensor, replication_factor: Replicas, *, out: Tensor | None = None) -> Tensor:
    """The elementwise maximum of every replica's `x`, detached."""
    return _run(MAXIMUM, x.detach() if isinstance(x, Tensor) and x is not out else x, replication_factor, out)


@compilable
def replica_index(x: Tensor, replication_factor: Replicas) -> Tensor:
    """This replica's position in the group, as an int32 scalar on `x`'s device.

    Unlike `group.rank` this works on the IPU, where `x` must depend on a model input or a parameter.
    """
    check_tensor(x)
    return resolve(replication_factor).index(x)
