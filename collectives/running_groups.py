"""The groups of the replicas that are running. Each connects at its first use, and is found again afterwards."""

from __future__ import annotations

from typing import Any, Protocol, Union, cast

import torch.distributed as dist

from .backends.connect import Connector
from .errors import ShardTypeError, ShardValueError, check_count
from .group import ActiveGroup, Group, Partition, PlainGroup
from .runtime import ALONE, HOW_TO_START, Ranks, Runtime, current, thread


class HasGroup(Protocol):
    """A 1-D `Mesh` or `DeviceMesh`."""

    def get_group(self) -> Any: ...


Replicas = Union[int, Group, "dist.ProcessGroup", HasGroup]


def running_group(replication_factor: Replicas) -> ActiveGroup:
    """The group that a `replication_factor` names, for code that runs on real tensors."""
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
        return running_group(group_of_mesh(replication_factor))
    if dist.is_available() and isinstance(replication_factor, dist.ProcessGroup):
        return adopt(replication_factor)
    count = count_of(replication_factor)
    if count != runtime.size:
        way_out = f"pass {runtime.size}, or a Group of some of them"
        raise misfit(runtime, f"replication_factor={count}", count, way_out)
    runtime.groups[count] = everyone = running_group(PlainGroup(()))
    return everyone


def bind(runtime: Runtime, partition: Partition) -> ActiveGroup | None:
    """This replica's group of `partition`."""
    if partition not in runtime.groups:
        needed = max(map(max, partition)) + 1
        if needed > runtime.size:
            raise misfit(runtime, f"a mesh or group with rank {needed - 1}", needed, "start that many, or use fewer")
        mine = [channels for channels in map(runtime.open, partition) if channels is not None]
        runtime.groups[partition] = ActiveGroup(runtime, partition, mine[0]) if mine else None
    return cast("ActiveGroup | None", runtime.groups[partition])


def find(group: Group) -> ActiveGroup | None:
    """The running group that `group` stands for, or None if this replica is not in it."""
    runtime = current()
    if runtime is ALONE and isinstance(group, PlainGroup) and group.is_for_ipu and group.partition != ((0,),):
        raise ShardValueError(
            f"{group} belongs to a mesh with device_type='ipu', and no replicas are running on the host. Call the "
            "model through ps.inference_model or ps.training_model, which also reduces the gradients. For anything "
            "else, such as generate, load ps.full_state_dict(model) into a dense model"
        )
    # A torch ProcessGroup was made by its members' own code, and cannot be opened again by them alone.
    adopted: ActiveGroup | None = runtime.groups.get(("adopted", group._partition))
    return adopted or bind(runtime, group._partition or (tuple(range(runtime.size)),))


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


def misfit(runtime: Runtime, what: str, count: int, way_out: str) -> ShardValueError:
    """The error for `what`, which needs `count` replicas. The `way_out` is for when another number of them run."""
    if runtime is ALONE:
        return ShardValueError(
            f"{what} needs {count} replicas, but no replicas are running; {HOW_TO_START.format(n=count)}. For IPUs, "
            "give the mesh device_type='ipu' and call the model through ps.training_model or ps.inference_model; a "
            "model that holds its own shards can also go through poptorch.trainingModel or poptorch.inferenceModel."
        )
    return ShardValueError(
        f"{what} does not fit the {runtime.size} replicas that are running, since it needs {count}; {way_out}"
    )
