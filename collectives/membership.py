"""Making groups, and finding the one that a `replication_factor` names.

`resolve` gives it in one of three forms: a `CompiledGroup` under `torch.compile`, a `TracedGroup` while PopTorch
traces, and else the running group of `running_groups.py`.
"""

from __future__ import annotations

import copyreg
import reprlib
import zlib
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Iterable, Iterator, Sequence, cast

import torch.distributed as dist

from .backends.connect import Connector
from .compat import is_compiling
from .errors import MAX_REPLICAS, ShardError, ShardTypeError, ShardValueError, check_count, check_length, mismatch
from .group import ActiveGroup, Group, Partition, PlainGroup
from .running_groups import Replicas as Replicas
from .running_groups import bind, count_of, group_of_mesh, running_group
from .runtime import ALONE, Runtime, current, is_connected, is_tracing, thread


class PlannedGroup(PlainGroup):
    """The plain group that users hold: unpickled, made while no replicas run, or made in a PopTorch trace.

    It reads its `rank` and the like from the group that it stands for.
    """

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in ("rank", "size", "ranks", "backend"):
                raise AttributeError(name)
            return getattr(resolve(self), name)


def _reduce_running(group: ActiveGroup) -> Any:
    """A running group cannot leave its replica, so it is pickled and copied as a plain value."""
    return PlannedGroup, (group._partition,)


copyreg.pickle(ActiveGroup, _reduce_running)


def world() -> Group:
    """The group of all replicas; a group of one if none are running.

    Under torchrun or srun the first call connects the replicas, so all of them must make it.

    >>> ps.run_replicas(lambda _: ps.collectives.world().rank, 3)
    [0, 1, 2]
    """
    return resolve(current().size) if not is_compiling() and are_running((0,)) else PlannedGroup(())


def new_group(*members: Iterable[int]) -> Group | None:
    """Make one or more disjoint groups. Returns this replica's, or None if it is in none of them.

    Every replica must make the same call, member or not. Members keep the order given. On the IPU the groups
    must cover all replicas.

    >>> ps.run_replicas(lambda _: ps.collectives.new_group([2, 0], [1]).rank, 3)
    [1, 0, 0]
    """
    with making("new_group"):
        partition = _check_partition(members)
    if not are_running([rank for ranks in partition for rank in ranks]):
        return PlannedGroup(partition)
    runtime = current()
    if partition not in runtime.groups and max(map(len, partition)) > 1:
        summary = f"{[list(ranks) for ranks in partition]!s:.40}"
        asked = resolve(runtime.size).exchange(f"{summary} ({zlib.crc32(repr(partition).encode()):x})")
        if len(set(asked)) > 1:
            raise mismatch(range(runtime.size), [f"a group or mesh axis of {groups}" for groups in asked])
    return bind(runtime, partition)


@contextmanager
def making(what: str) -> Iterator[None]:
    """Around the checks of a new group or mesh, which only this replica may fail while the others wait for it."""
    try:
        yield
    except ShardError as error:
        if not is_tracing() and is_connected():
            resolve(current().size).refuse(what, error)
        raise


def _check_partition(members: Sequence[Iterable[int]]) -> Partition:
    partition, count = [], 0
    for ranks in members:
        try:
            partition.append(tuple(check_count("a rank", r, 0) for r in check_length("a group", ranks, MAX_REPLICAS)))
        except TypeError as error:
            given = reprlib.repr(members)
            raise ShardTypeError(f"new_group takes lists of ranks, as in new_group([0, 1]); got {given}") from error
        count += len(partition[-1])
        if count > MAX_REPLICAS:
            raise ShardValueError(f"groups may have at most {MAX_REPLICAS} members in all, got {count} or more")
    if not all(partition) or not count or len(set().union(*partition)) != count:
        raise ShardValueError(f"groups must not be empty or repeat a rank, got {[list(g) for g in partition]}")
    return tuple(partition)


def resolve(replication_factor: Replicas) -> ActiveGroup:
    """The group that a `replication_factor` names."""
    if is_compiling():
        from .compile.ops import group_in_graph

        return group_in_graph(replication_factor)
    if is_tracing():
        return _resolve_traced(replication_factor)
    return running_group(replication_factor)


@contextmanager
def alone() -> Iterator[list[ActiveGroup]]:
    """In this block every `replication_factor` names a group of one. The list gets an entry at each use."""
    runtime, uses = Runtime(0, 1, ALONE.connect, []), []

    def use() -> ActiveGroup:
        uses.append(cast(ActiveGroup, bind(runtime, ((0,),))))
        return uses[-1]

    outer, thread.alone = thread.alone, use
    try:
        yield uses
    finally:
        thread.alone = outer


def as_planned(group: Group) -> PlannedGroup:
    """`group` as a plain value."""
    return PlannedGroup(group._partition)


def are_running(ranks: Sequence[int]) -> bool:
    """Whether replicas that `ranks` can name are running, outside a PopTorch trace."""
    return not is_tracing() and (current() is not ALONE or tuple(ranks) == (0,))


def uses_torch_distributed() -> bool:
    """Whether the replicas are processes, and so can use torch's own groups and meshes."""
    return isinstance(current().connect, Connector)


def _resolve_traced(replication_factor: Replicas) -> ActiveGroup:
    from .ipu import TracedGroup  # which imports einops

    if hasattr(replication_factor, "get_group"):
        replication_factor = group_of_mesh(replication_factor)
    if isinstance(replication_factor, Group):
        return TracedGroup(replication_factor._partition)
    if dist.is_available() and isinstance(replication_factor, dist.ProcessGroup):
        raise ShardTypeError("PopTorch cannot trace a torch ProcessGroup; pass an int, or a Mesh axis")
    count = count_of(replication_factor)
    if count > MAX_REPLICAS:
        raise ShardValueError(f"replication_factor={count} is above the limit of {MAX_REPLICAS}")
    return TracedGroup((tuple(range(count)),))
