"""Making groups, and finding the one that a `replication_factor` names."""

from __future__ import annotations

import reprlib
import zlib
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Iterable, Iterator, NoReturn, Protocol, Sequence, Union, cast

import torch.distributed as dist

from .backends.connect import Connector
from .compat import is_compiling
from .errors import MAX_REPLICAS, ShardError, ShardTypeError, ShardValueError, check_count, check_length, mismatch
from .group import ActiveGroup, Group, Partition, key_of
from .runtime import ALONE, HOW_TO_START, Ranks, Runtime, current, is_connected, is_tracing, thread


class PlannedGroup(Group):
    """A group as a plain value: unpickled, made while no replicas run, or made in a PopTorch trace.

    Wherever it is used, it stands for the caller's group of the partition. An empty one is the world.
    """

    is_for_ipu = False

    def __init__(self, partition: Partition, is_for_ipu: bool = False) -> None:
        self._partition = self.partition = partition
        self.is_for_ipu = is_for_ipu
        self._key = key_of(partition)
        if len(set(map(len, partition))) == 1:
            self.size = len(partition[0])

    def __repr__(self) -> str:
        return f"Group({', '.join(str(list(ranks)) for ranks in self.partition)})"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in ("rank", "size", "ranks", "backend"):
                raise AttributeError(name)
            return getattr(resolve(self), name)


class HasGroup(Protocol):
    """A 1-D `Mesh` or `DeviceMesh`."""

    def get_group(self) -> Any: ...


Replicas = Union[int, Group, "dist.ProcessGroup", HasGroup]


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


def bind(runtime: Runtime, partition: Partition) -> ActiveGroup | None:
    """This replica's group of `partition`."""
    if partition not in runtime.groups:
        needed = max(map(max, partition)) + 1
        if needed > runtime.size:
            _refuse_count(runtime, needed, f"a group with rank {needed - 1}")
        mine = [channels for channels in map(runtime.open, partition) if channels is not None]
        runtime.groups[partition] = ActiveGroup(runtime, partition, mine[0]) if mine else None
    return cast("ActiveGroup | None", runtime.groups[partition])


def find(group: Group) -> ActiveGroup | None:
    """The running group that `group` stands for, or None if this replica is not in it."""
    runtime = current()
    if runtime is ALONE and isinstance(group, PlannedGroup) and group.is_for_ipu and group.partition != ((0,),):
        raise ShardValueError(
            f"{group} belongs to a mesh with device_type='ipu', and no replicas are running on the host. Call the "
            "model through ps.inference_model or ps.training_model, which also reduces the gradients; or, with "
            "PopTorch's own API, through poptorch.trainingModel. For anything else, such as generate, load "
            "ps.full_state_dict(model) into a dense model"
        )
    # A torch ProcessGroup was made by its members' own code, and cannot be opened again by them alone.
    adopted: ActiveGroup | None = runtime.groups.get(("adopted", group._partition))
    return adopted or bind(runtime, group._partition or (tuple(range(runtime.size)),))


def resolve(replication_factor: Replicas) -> ActiveGroup:
    """The group that a `replication_factor` names. It is running, or a `TracedGroup` while PopTorch traces."""
    if is_compiling():
        from .compile.ops import group_in_graph

        return group_in_graph(replication_factor)
    if is_tracing():
        return _resolve_traced(replication_factor)
    if thread.alone is not None:
        return cast(ActiveGroup, thread.alone())
    if isinstance(replication_factor, ActiveGroup):
        return replication_factor
    if isinstance(replication_factor, Group):
        if (group := find(replication_factor)) is None:
            raise ShardValueError(f"replica {current().rank} is no member of {replication_factor}; skip it here")
        return group
    runtime = current()
    if type(replication_factor) is int and replication_factor in runtime.groups:
        return cast(ActiveGroup, runtime.groups[replication_factor])
    if hasattr(replication_factor, "get_group"):
        return resolve(group_of_mesh(replication_factor))
    if dist.is_available() and isinstance(replication_factor, dist.ProcessGroup):
        return adopt(replication_factor)
    count = count_of(replication_factor)
    if count != runtime.size:
        _refuse_count(runtime, count, f"replication_factor={count}")
    runtime.groups[count] = everyone = resolve(PlannedGroup(()))
    return everyone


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


def count_of(replication_factor: object) -> int:
    """The number of replicas that an int stands for."""
    if not hasattr(replication_factor, "__index__"):
        hint = " (new_group gives None to replicas that are not members)" * (replication_factor is None)
        raise ShardTypeError(
            "replication_factor must be an int, a Group, a ProcessGroup or a 1-D mesh, "
            f"got {replication_factor!r}{hint}"
        )
    return check_count("replication_factor", replication_factor)


def group_of_mesh(mesh: Any) -> Any:
    """The group of a 1-D `Mesh`, or the process group of a 1-D `DeviceMesh`."""
    if getattr(mesh, "ndim", 1) != 1:
        raise ShardValueError(f'replication_factor is a mesh with {mesh.ndim} axes; pick one, as in mesh["tensor"]')
    return mesh.get_group()


def adopt(process_group: dist.ProcessGroup, order: Ranks | None = None) -> ActiveGroup:
    """The group over a torch process group, in its own order unless given one. Its members call this."""
    runtime = current()
    if not isinstance(runtime.connect, Connector):
        raise ShardValueError("a torch ProcessGroup cannot be used in the simulator; pass a Group or a Mesh")
    if (process_group, order) not in runtime.adopted:
        _release_destroyed(runtime)
        if _is_destroyed(process_group):
            raise ShardValueError("this torch ProcessGroup has been destroyed; make a new one")
        ranks = order or tuple(dist.get_global_rank(process_group, i) for i in range(process_group.size()))
        channels = runtime.connect.over(process_group, ranks)
        runtime.keep(channels)
        runtime.groups["adopted", (ranks,)] = runtime.adopted[process_group, order] = ActiveGroup(
            runtime, (ranks,), channels
        )
    return cast(ActiveGroup, runtime.adopted[process_group, order])


def _release_destroyed(runtime: Runtime) -> None:
    """Drop the groups over destroyed process groups, whose threads and sockets last for as long as they are held."""
    for key in [key for key in runtime.adopted if _is_destroyed(key[0])]:
        group = runtime.adopted.pop(key)
        runtime.channels[:] = [channel for channel in runtime.channels if channel not in (group._host, group._device)]
        runtime.groups.pop(("adopted", group._partition), None)
    runtime.groups.update({("adopted", group._partition): group for group in runtime.adopted.values()})


def _is_destroyed(process_group: dist.ProcessGroup) -> bool:
    try:
        dist.get_process_group_ranks(process_group)
    except KeyError:
        return True
    return False


def _refuse_count(runtime: Runtime, count: int, what: str) -> NoReturn:
    if runtime is ALONE:
        raise ShardValueError(
            f"{what} needs {count} replicas, but no replicas are running; {HOW_TO_START.format(n=count)}. "
            "A PopTorch model must be called through poptorch.trainingModel or poptorch.inferenceModel."
        )
    raise ShardValueError(
        f"{what} does not fit the {runtime.size} replicas that are running; pass {runtime.size}, "
        "or a Group of some of them"
    )
