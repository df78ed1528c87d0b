"""Groups of replicas, and the forms that `replication_factor` may take."""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING, Any, Iterable, NoReturn, Protocol, Tuple, Union

import torch.distributed as dist
from torch import Tensor

from .backends.channel import Channel, exchange_values
from .backends.connect import Connector
from .errors import ShardError, ShardTypeError, ShardValueError, check_count, mismatch
from .runtime import ALONE, HOW_TO_START, Channels, Ranks, Runtime, current, is_tracing

Partition = Tuple[Ranks, ...]

MAX_PLANNED_REPLICAS = 1 << 16


class Group:
    """Replicas that call collectives together. Get one from `world()`, `new_group()` or a mesh.

    Attributes:
        rank: this replica's position in the group, from 0.
        size: the number of members.
        ranks: the members' numbers in the world, in the group's order.
        backend: "simulator", "shm", "gloo", "nccl", "ipu", or "local" for a replica by itself.
    """

    rank: int
    size: int
    ranks: Ranks
    backend: str
    _planned = False

    def __init__(self, runtime: Runtime, partition: Partition, channels: Channels) -> None:
        self._runtime, self._partition = runtime, partition
        self._host, self._device = channels
        self.ranks, self.rank, self.size = self._host.ranks, self._host.rank, self._host.size
        self.backend = self._device.name if self._device.name == "nccl" else self._host.name

    def _channel(self, x: Tensor) -> Channel:
        return self._host if x.is_cpu else self._device

    def __repr__(self) -> str:
        return f"Group(ranks={list(self.ranks)}, rank={self.rank}, backend={self.backend!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return PlannedGroup, (self._partition,)

    def __deepcopy__(self, memo: object) -> Group:
        return self if self._planned or self._runtime is current() else PlannedGroup(self._partition)


class PlannedGroup(Group):
    """A group as a plain value: in a PopTorch trace, unpickled, or made while no replicas run.

    Used inside a replica, it stands for that replica's group of the partition.
    """

    _planned = True

    def __init__(self, partition: Partition) -> None:
        self._partition = partition  # empty for the IPU's world, whose size a trace cannot know
        if len(set(map(len, partition))) == 1:
            self.size = len(partition[0])

    def __repr__(self) -> str:
        return f"Group({', '.join(str(list(ranks)) for ranks in self._partition)})"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in ("rank", "size", "ranks", "backend"):
                raise AttributeError(name)
            if not is_tracing():
                return getattr(resolve(self), name)
            if name == "backend":
                return "ipu"
            if name == "size":
                raise ShardError(
                    "PopTorch does not tell a trace its replication factor, and needs groups of one size; "
                    "pass the number of replicas as an int"
                )
            raise ShardError(
                f"group.{name} has no value on the IPU, where one trace serves all replicas; "
                "use ps.collectives.replica_index(x, group), which is a tensor"
            )


class HasGroup(Protocol):
    """A 1-D `Mesh` or `DeviceMesh`."""

    def get_group(self) -> Any: ...


Replicas = Union[int, Group, "dist.ProcessGroup", HasGroup]


def world() -> Group:
    """The group of all replicas; a group of one if none are running.

    Under torchrun the first call connects the replicas, so all of them must make it.

    >>> ps.run_replicas(lambda _: ps.collectives.world().rank, 3)
    [0, 1, 2]
    """
    return PlannedGroup(()) if is_tracing() else resolve(current().size)


def new_group(*members: Iterable[int]) -> Group | None:
    """Make one or more disjoint groups. Returns this replica's, or None if it is in none of them.

    Every replica must make the same call, member or not. Members keep the order given. On the IPU the groups
    must cover all replicas.

    >>> ps.run_replicas(lambda _: ps.collectives.new_group([2, 0], [1]).rank, 3)
    [1, 0, 0]
    """
    try:
        partition = tuple(tuple(check_count("a rank", rank, 0) for rank in ranks) for ranks in members)
    except TypeError as error:
        raise ShardTypeError(f"new_group takes lists of ranks, as in new_group([0, 1]); got {members}") from error
    everyone = [rank for ranks in partition for rank in ranks]
    if not all(partition) or not everyone or len(set(everyone)) != len(everyone):
        raise ShardValueError(f"groups must not be empty or repeat a rank, got {[list(g) for g in partition]}")
    if is_tracing() or (current() is ALONE and everyone != [0]):
        return PlannedGroup(partition)
    runtime = current()
    if partition not in runtime.groups and max(map(len, partition)) > 1:
        summary = f"{[list(ranks) for ranks in partition]!s:.40}"
        asked = exchange(resolve(runtime.size), f"{summary} ({zlib.crc32(repr(partition).encode()):x})")
        if len(set(asked)) > 1:
            raise mismatch(range(runtime.size), [f"a group or mesh axis of {groups}" for groups in asked])
    return bind(runtime, partition)


def bind(runtime: Runtime, partition: Partition) -> Group | None:
    """This replica's group of `partition`."""
    if partition not in runtime.groups:
        needed = max(map(max, partition)) + 1
        if needed > runtime.size:
            _refuse_count(runtime, needed, f"a group with rank {needed - 1}")
        mine = [channels for channels in map(runtime.open, partition) if channels is not None]
        runtime.groups[partition] = Group(runtime, partition, mine[0]) if mine else None
    group: Group | None = runtime.groups[partition]
    return group


def find(group: Group) -> Group | None:
    """The live group that `group` stands for, or None if this replica is not in it."""
    if not group._planned:
        return group
    runtime = current()
    # A torch ProcessGroup was made by its members' own code, and cannot be opened again by them alone.
    adopted: Group | None = runtime.groups.get(("adopted", group._partition))
    return adopted or bind(runtime, group._partition or (tuple(range(runtime.size)),))


def resolve(replication_factor: Replicas) -> Group:
    """The group that a `replication_factor` names. It is a `PlannedGroup` exactly when PopTorch traces."""
    if is_tracing():
        return _resolve_traced(replication_factor)
    if isinstance(replication_factor, Group):
        group = find(replication_factor) if replication_factor._planned else replication_factor
        if group is None:
            raise ShardValueError(f"replica {current().rank} is no member of {replication_factor}; skip it here")
        return group
    runtime = current()
    if type(replication_factor) is int and replication_factor in runtime.groups:
        known: Group = runtime.groups[replication_factor]
        return known
    if hasattr(replication_factor, "get_group"):
        return resolve(group_of_mesh(replication_factor))
    if dist.is_available() and isinstance(replication_factor, dist.ProcessGroup):
        return adopt(replication_factor)
    count = _count(replication_factor)
    if count != runtime.size:
        _refuse_count(runtime, count, f"replication_factor={count}")
    runtime.groups[count] = everyone = resolve(PlannedGroup(()))
    return everyone


def exchange(group: Group, value: Any) -> list[Any]:
    """Every member's small JSON `value`, through the host. `record()` does not list it."""
    return exchange_values(group._host, value)


def refuse(group: Group, x: Tensor, what: str, error: ShardError) -> NoReturn:
    """Raise `error`, which perhaps only this member has found, in such a way that no member is left waiting.

    If the others went ahead, or found something else, all raise a `ReplicaMismatchError` instead.
    """
    error.args = (f"{what}: {error}",)
    if not group._planned:
        try:
            group._channel(x).compare(str(error))
        except ShardValueError as disagreement:
            raise disagreement from error
        except ShardError:
            pass  # the others have left, which says less than `error` does
    raise error


def _resolve_traced(replication_factor: Replicas) -> Group:
    if hasattr(replication_factor, "get_group"):
        replication_factor = group_of_mesh(replication_factor)
    if isinstance(replication_factor, Group):
        group = PlannedGroup(replication_factor._partition)
        _ = group.size  # raises if unknown
        return group
    if dist.is_available() and isinstance(replication_factor, dist.ProcessGroup):
        raise ShardTypeError("PopTorch cannot trace a torch ProcessGroup; pass an int, or a Mesh axis")
    count = _count(replication_factor)
    if count > MAX_PLANNED_REPLICAS:
        raise ShardValueError(f"replication_factor={count} is above the limit of {MAX_PLANNED_REPLICAS}")
    return PlannedGroup((tuple(range(count)),))


def _count(replication_factor: object) -> int:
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


def adopt(process_group: dist.ProcessGroup, order: Ranks | None = None) -> Group:
    """The group over a torch process group, in its own order unless given one. Its members call this."""
    runtime = current()
    if not isinstance(runtime.connect, Connector):
        raise ShardValueError("a torch ProcessGroup cannot be used in the simulator; pass a Group or a Mesh")
    if (process_group, order) not in runtime.groups:
        ranks = order or tuple(dist.get_global_rank(process_group, i) for i in range(process_group.size()))
        channels = runtime.connect.over(process_group, ranks)
        runtime.keep(channels)
        group = runtime.groups[process_group, order] = Group(runtime, (ranks,), channels)
        runtime.groups["adopted", (ranks,)] = group
    adopted: Group = runtime.groups[process_group, order]
    return adopted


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
