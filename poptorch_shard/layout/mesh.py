"""A grid of replicas with named axes."""

from __future__ import annotations

import itertools
import math
import reprlib
import weakref
from typing import Any, Callable, Mapping, NoReturn, Optional, Sequence, Tuple, TypeVar, Union, cast

import torch

from ..collectives import membership, shm_backend
from ..collectives.compat import is_compiling
from ..collectives.errors import (
    MAX_REPLICAS,
    ShardError,
    ShardIndexError,
    ShardTypeError,
    ShardValueError,
    check_count,
    check_length,
    mismatch,
)
from ..collectives.gradient_routes import watch_crossings
from ..collectives.group import ActiveGroup, Group
from ..collectives.membership import PlannedGroup, Replicas, as_planned, resolve
from ..collectives.running_groups import adopt, find, group_of_mesh, misfit
from ..collectives.runtime import HOW_TO_START, current, is_tracing, thread

Axis = Union[int, str]
Coordinate = Tuple[int, ...]
_Names = Optional[Sequence[str]]
T = TypeVar("T")

MAX_AXES = 64
_PLANS_PER_MESH = 1024
_from_torch: weakref.WeakValueDictionary[int, Mesh] = weakref.WeakValueDictionary()  # by the id of their DeviceMesh


class Mesh:
    """Replicas arranged in a grid, in any order. Every replica builds each mesh, in the same order.

    A mesh may leave replicas out; those have no coordinate and no groups. With no replicas running it is
    just a value. `device_type` says where shards go: None leaves them where they are, and "ipu" prepares
    layers for PopTorch.

    >>> mesh = ps.Mesh([[2, 4, 5], [0, 1, 3]], names=("x", "y"))
    >>> mesh.shape, mesh.size("y")
    ((2, 3), 3)
    """

    _groups: tuple[PlannedGroup, ...] = ()  # by axis; none for an outsider of a DeviceMesh
    _everyone: PlannedGroup | None = None  # an N-D mesh's members by rank, for moves that cross axes

    def __init__(self, ranks: Any, names: _Names = None, device_type: str | None = None) -> None:
        with membership.making("Mesh"):
            self._describe(*_flatten(ranks), names, device_type)
        self._connect()

    def _connect(self) -> None:
        self._groups = tuple(PlannedGroup(lines(self, axis), self.device_type == "ipu") for axis in range(self.ndim))
        self._everyone = PlannedGroup((tuple(sorted(self.ranks)),)) if self.ndim > 1 else None
        if is_running(self):
            if (last := max(self.ranks)) >= current().size:
                what = f"a mesh of shape {self.shape} with rank {last}"
                error = misfit(current(), what, last + 1, "start that many, or use a smaller mesh")
                resolve(current().size).refuse("Mesh", error)
            for group in filter(None, (*self._groups, self._everyone)):
                membership.new_group(*group.partition)
            if self.names and "data" in self.names and (data := find(self._groups[self.names.index("data")])):
                watch_crossings(current(), data.ranks)

    def _describe(self, flat: Sequence[int], shape: Sequence[int], names: _Names, device_type: str | None) -> None:
        self.ranks, self.shape, self.ndim = tuple(flat), tuple(shape), len(shape)
        listed = (names,) if isinstance(names, str) else names
        self.names = None if listed is None else check_length("a mesh's names", listed, MAX_AXES)
        different = {name for name in self.names or () if isinstance(name, str)}
        if self.names is not None and not len(self.names) == len(different) == self.ndim:
            raise ShardValueError(f"a mesh of shape {self.shape} needs {self.ndim} different names, got {names!r}")
        if device_type is not None and not _is_device_type(device_type):
            raise ShardValueError(f"device_type must be None, 'cpu', 'cuda', 'ipu' or the like, got {device_type!r}")
        self.device_type = device_type
        self._parent: Mesh | None = None
        self._memo: dict[Any, Any] = {}  # running groups, sub-meshes, plans and the DeviceMesh

    @classmethod
    def from_shape(cls, shape: Sequence[int], names: _Names = None, device_type: str | None = None) -> Mesh:
        """Ranks 0, 1, 2, ... in a grid. One size may be -1, for whatever uses all running replicas.

        >>> ps.run_replicas(lambda _: ps.Mesh.from_shape((-1, 2), ("data", "tensor"))["tensor"].rank, 4)
        [0, 1, 0, 1]
        """
        mesh = cls.__new__(cls)  # a subclass's constructor may take other arguments
        with membership.making("Mesh"):
            sizes = _resolve_shape(shape, device_type)
            mesh._describe(range(math.prod(sizes)), sizes, names, device_type)
        mesh._connect()
        return mesh

    @classmethod
    def from_device_mesh(cls, device_mesh: Any) -> Mesh:
        """The mesh with a torch `DeviceMesh`'s ranks, names and process groups. Its members call this."""
        if not hasattr(device_mesh, "mesh_dim_names"):
            raise ShardTypeError(f"expected a DeviceMesh of torch 2.2 or later, got {device_mesh!r}")
        if (known := _from_torch.get(id(device_mesh))) is not None:
            return known
        mesh, grid = cls.__new__(cls), device_mesh.mesh
        mesh._describe(grid.flatten().tolist(), grid.shape, device_mesh.mesh_dim_names, device_mesh.device_type)
        own = [mesh._line_through(current().rank, axis) for axis in range(mesh.ndim)]
        if device_mesh.get_coordinate() is not None:
            for axis, line in enumerate(own):
                adopt(device_mesh.get_group(axis), line)
            mesh._groups = tuple(PlannedGroup((line,)) for line in own)
            if mesh.ndim > 1 and mesh.size() == current().size:  # a new group would need the other replicas too
                mesh._everyone = as_planned(resolve(mesh.size()))
        mesh._memo["device mesh"], _from_torch[id(device_mesh)] = device_mesh, mesh
        return mesh

    def to_device_mesh(self) -> Any:
        """A torch `DeviceMesh` like this one. Every replica must make the first call.

        On CPUs, its axes that lie within one host have the back end "shm".
        """
        if "device mesh" not in self._memo:
            self._memo["device mesh"] = _make_device_mesh(self)
        return self._memo["device mesh"]

    def size(self, axis: Axis | None = None) -> int:
        """The number of replicas in the mesh, or along one axis."""
        return len(self.ranks) if axis is None else self.shape[axis_index(self, axis)]

    def get_group(self, axis: Axis | None = None) -> Group:
        """The replicas in line with this one along `axis`, which a 1-D mesh may leave out."""
        if is_compiling():
            return self._groups[axis_index(self, axis)]
        index, groups = axis_index(self, axis), self._own_groups()
        if not groups:
            refuse_outsider(self)
        return groups[index] if groups else self._groups[index]

    def get_local_rank(self, axis: Axis | None = None) -> int:
        """This replica's position along `axis`."""
        return self.get_group(axis).rank

    @property
    def rank(self) -> int:
        """This replica's position in a 1-D mesh."""
        return self.get_local_rank()

    def get_coordinate(self) -> Coordinate | None:
        """This replica's position on each axis; None if it is outside the mesh, or none are running."""
        if is_tracing():
            return (self._groups[0].rank,)  # raises, and says why
        return tuple(group.rank for group in self._own_groups() or ()) or None

    def __getitem__(self, axis: Axis) -> Mesh:
        """The 1-D mesh through this replica along `axis`; the first such line if it has no coordinate."""
        index = axis_index(self, axis)
        if self.ndim == 1:
            return self
        line = self._line_through(current().rank if is_running(self) else self.ranks[0], index)
        if (index, line) not in self._memo:
            mesh = self._memo[index, line] = Mesh.__new__(Mesh)
            mesh._describe(line, (len(line),), self.names and self.names[index], self.device_type)
            mesh._groups, mesh._parent = self._groups[index : index + 1], self
        return cast(Mesh, self._memo[index, line])

    def __contains__(self, rank: object) -> bool:
        return rank in self.ranks

    __iter__ = None  # or Python would iterate through __getitem__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and (self.ranks, self.shape, self.names) == (
            other.ranks,
            other.shape,
            other.names,
        )

    def __hash__(self) -> int:
        return hash((self.ranks, self.shape))

    def __repr__(self) -> str:
        nest: Any = list(self.ranks)
        for size in self.shape[:0:-1]:
            nest = [nest[i : i + size] for i in range(0, len(nest), size)]
        options = (("names", self.names), ("device_type", self.device_type))
        return f"Mesh({nest}{''.join(f', {name}={value!r}' for name, value in options if value)})"

    def __deepcopy__(self, memo: object) -> Mesh:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_memo": {}}

    def _own_groups(self) -> list[ActiveGroup] | None:
        """This replica's group on each axis: none outside the mesh, and None if the mesh is not running."""
        if not is_running(self):
            return None
        runtime, groups = self._memo.get("groups", (None, []))
        if runtime is not current():
            groups = [group for group in map(find, self._groups) if group is not None]
            if self._everyone is not None:
                find(self._everyone)  # connects it now, while replicas outside the mesh take part too
            self._memo["groups"] = current(), groups
        return cast("list[ActiveGroup]", groups)

    def _line_through(self, rank: int, axis: int) -> tuple[int, ...]:
        every = lines(self, axis)
        return next((line for line in every if rank in line), every[0])


def _make_device_mesh(mesh: Mesh) -> Any:
    if mesh.device_type == "ipu":
        raise ShardValueError(
            f"a DeviceMesh needs torch.distributed, which does not run on the IPU, and this is {mesh}; shard "
            "with ps.parallelize, and call the model through ps.training_model or ps.inference_model"
        )
    if not membership.uses_torch_distributed():
        raise ShardValueError(
            "a DeviceMesh needs torch.distributed, which the simulator does not use; "
            'start the replicas with backend="shm", "gloo" or "nccl", or with torchrun'
        )
    if torch.__version__ < "2.5":
        raise ShardValueError(f"DTensor interop needs torch 2.5 or later, and this is {torch.__version__}")
    from torch.distributed.device_mesh import DeviceMesh

    everyone, whole = resolve(current().size), whole_mesh(mesh)
    kind = mesh.device_type or ("cuda" if everyone.backend == "nccl" else "cpu")
    if whole is not mesh:
        process_group = whole.to_device_mesh().get_group(whole._groups.index(mesh._groups[0]))
        return DeviceMesh.from_group(process_group, kind, mesh_dim_names=mesh.names)
    known = current().state.setdefault("device meshes", {})  # whose process groups last as the world does
    if (mesh, kind) not in known:
        # This also waits for the others within our timeout, which torch would ignore.
        told = everyone.exchange([group.shares_memory for group in mesh._own_groups() or ()])
        by_axis = zip(*filter(None, told))  # replicas outside the mesh have no say
        options: dict[str, Any] = {}
        if kind == "cpu" and shm_backend.SERVES_DEVICE_MESH:
            ours, default = shm_backend.for_device_mesh(), (None, None)
            options["backend_override"] = tuple(ours if all(members) else default for members in by_axis)
        grid = torch.tensor(mesh.ranks).view(mesh.shape)
        known[mesh, kind] = DeviceMesh(kind, grid, mesh_dim_names=mesh.names, **options)
    return known[mesh, kind]


def _resolve_shape(shape: Sequence[int], device_type: str | None) -> list[int]:
    listed = check_length("a mesh's shape", [shape] if isinstance(shape, int) else shape, MAX_AXES)
    sizes = [check_count("a mesh size", n, -1) for n in listed]
    if not sizes or 0 in sizes or sizes.count(-1) > 1:
        raise ShardValueError(f"a mesh's sizes must be positive, with at most one -1, got {shape}")
    if -1 in sizes:
        if device_type == "ipu" or is_tracing():
            raise ShardValueError(f"the number of IPU replicas is yours to choose; replace the -1 in {shape}")
        known, running = -math.prod(sizes), current().size
        if running % known:
            raise ShardValueError(
                f"{running} running replica(s) do not fill a mesh of shape {shape}; use a multiple of "
                f"{known}: {HOW_TO_START.format(n=known)}"
            )
        sizes[sizes.index(-1)] = running // known
    if math.prod(sizes) > MAX_REPLICAS:
        raise ShardValueError(f"a mesh has at most {MAX_REPLICAS} replicas, got shape {shape}")
    return sizes


def _flatten(nest: Any) -> tuple[list[int], list[int]]:
    """The ranks in a nest of sequences or arrays, and its shape. It goes level by level, and stops at the limits."""

    def entries(value: Any) -> tuple[Any, ...] | None:
        if hasattr(value, "tolist"):  # indexing a torch tensor would be traced
            if math.prod(max(size, 1) for size in getattr(value, "shape", ())) > MAX_REPLICAS:
                raise refusal(f"has at most {MAX_REPLICAS} replicas")
            value = value.tolist()
        if not hasattr(value, "__getitem__") or isinstance(value, (str, bytes, Mapping)):
            return None
        return tuple(itertools.islice(value, MAX_REPLICAS + 1))

    def refusal(rule: str) -> ShardValueError:
        return ShardValueError(f"a mesh {rule}, got {reprlib.repr(nest)}; to give only a shape, use Mesh.from_shape")

    level = [nest]
    shape: list[int] = []
    while first := entries(level[0]):
        shape.append(len(first))
        if len(shape) > MAX_AXES or math.prod(shape) > MAX_REPLICAS:
            raise refusal(f"has at most {MAX_REPLICAS} replicas and {MAX_AXES} axes")
        rows, level = level, []
        for row in map(entries, rows):
            if row is None or len(row) != len(first):
                raise refusal("needs a rectangular nest of ints")
            level += row
    flat = [rank.tolist() if getattr(rank, "ndim", None) == 0 else rank for rank in level]
    if not shape or any(not isinstance(rank, int) or isinstance(rank, bool) or rank < 0 for rank in flat):
        raise refusal("needs a rectangular nest of ints from 0, such as [[0, 1], [2, 3]]")
    if len(set(flat)) != len(flat):
        raise refusal("must not repeat a rank")
    return list(map(int, flat)), shape


def is_running(mesh: Mesh) -> bool:
    """Whether replicas that `mesh` can name are running here, as those of an IPU never are."""
    return mesh.device_type != "ipu" and membership.are_running((mesh._parent or mesh).ranks)


def group_of(line: Mesh) -> ActiveGroup:
    """`resolve` of a 1-D mesh, for a layer's every call: it takes a few Python calls once the group is known."""
    if not (is_compiling() or is_tracing()) and thread.alone is None:
        runtime, groups = line._memo.get("groups", (None, []))
        if groups and runtime is current():
            return cast(ActiveGroup, groups[0])
    return membership.resolve(line)


def is_outside(mesh: Mesh) -> bool:
    """Whether this replica is running, but is no member."""
    return mesh._own_groups() == []


def refuse_outsider(mesh: Mesh) -> None:
    """Raise if this replica is no member."""
    if is_outside(mesh):
        raise ShardValueError(
            f"replica {current().rank} is not in {mesh}; skip this where mesh.get_coordinate() is None"
        )


def whole_mesh(mesh: Mesh) -> Mesh:
    """The mesh of which this one is a line, else itself."""
    return mesh._parent or mesh


def everyone_in(mesh: Mesh) -> Group | None:
    """An N-D mesh's members as one group, by rank, if they are running and have one."""
    return mesh._everyone if is_running(mesh) else None


def torch_device(mesh: Mesh) -> str | None:
    """The kind of device to put shards on, or None to leave them. PopTorch moves them to an IPU itself."""
    return None if mesh.device_type == "ipu" else mesh.device_type


def axis_index(mesh: Mesh, axis: Axis | None) -> int:
    """The number of an axis, which a 1-D mesh may leave out."""
    if axis is None and mesh.ndim == 1:
        return 0
    if mesh.names is not None and axis in mesh.names:
        return mesh.names.index(axis)
    if isinstance(axis, int) and -mesh.ndim <= axis < mesh.ndim:
        return axis % mesh.ndim
    problem = "needs an axis here" if axis is None else f"has no axis {axis!r}"
    raise ShardIndexError(f"{mesh} {problem}; use one of {[*(mesh.names or ()), *range(mesh.ndim)]}")


def coordinates(mesh: Mesh) -> list[Coordinate]:
    """Each member's coordinate, in the order of `ranks`."""
    return list(itertools.product(*map(range, mesh.shape)))


def lines(mesh: Mesh, axis: int) -> tuple[tuple[int, ...], ...]:
    """The ranks of each line along `axis`."""
    stride, size = math.prod(mesh.shape[axis + 1 :]), mesh.shape[axis]
    starts = (i for i in range(len(mesh.ranks)) if i // stride % size == 0)
    return tuple(mesh.ranks[start : start + stride * size : stride] for start in starts)


def cached_plan(mesh: Mesh, make: Callable[..., T], *key: Any) -> tuple[T, list[ActiveGroup]]:
    """`make(coordinate, *key)`, which is worked out once, and this replica's group on each axis."""
    groups = mesh._own_groups() or [resolve(mesh.get_group(axis)) for axis in range(mesh.ndim)]
    at, plans = tuple([group.position() for group in groups]), mesh._memo.setdefault("plans", {})
    plan: T | None = plans.get((make, at, type(groups[0]), key))
    if plan is None:
        if len(plans) >= _PLANS_PER_MESH:
            plans.clear()
        plan = plans[make, at, type(groups[0]), key] = make(at, *key)
    return plan, groups


def _is_device_type(name: str) -> bool:
    try:
        return bool(torch.device(name).type == name)
    except (RuntimeError, TypeError):
        return False


def as_mesh(value: Any) -> Mesh:
    """Our mesh, from ours or torch's."""
    if isinstance(value, Mesh):
        parent = value._parent  # a line that was taken before the replicas started is not this replica's yet
        return value if parent is None or not value._groups else parent[parent._groups.index(value._groups[0])]
    if hasattr(value, "mesh_dim_names"):
        return Mesh.from_device_mesh(value)
    raise ShardTypeError(f"expected a ps.Mesh, got {value!r}; make one with ps.Mesh.from_shape((-1,))")


def as_line(replication_factor: Replicas) -> Mesh:
    """The 1-D mesh that any `replication_factor` stands for."""
    if hasattr(replication_factor, "get_group"):
        group_of_mesh(replication_factor)  # refuses more axes
        return as_mesh(replication_factor)
    group, mesh = resolve(replication_factor), Mesh.__new__(Mesh)
    mesh._describe(group.ranks, (group.size,), None, None)
    mesh._groups = (as_planned(group),)
    return mesh


def line_to_plain(line: Mesh) -> list[Any]:
    """A 1-D mesh as JSON values."""
    return [line.ranks, line.names, line.device_type, line._groups[0].partition]


def line_from_plain(values: Sequence[Any]) -> Mesh:
    """The inverse of `line_to_plain`. It makes no group, and so needs no other replica."""
    (ranks, names, device_type, partition), mesh = values, Mesh.__new__(Mesh)
    mesh._describe(ranks, (len(ranks),), names, device_type)
    mesh._groups = (PlannedGroup(tuple(map(tuple, partition)), device_type == "ipu"),)
    return mesh


def exchange_over(mesh: Mesh, value: Any) -> list[Any]:
    """Every member's small JSON `value`, in the order of `mesh.ranks`."""
    values = [value]
    for axis in reversed(range(mesh.ndim)):
        values = [each for line in resolve(mesh.get_group(axis)).exchange(values) for each in line]
    return values


def refuse_over(mesh: Mesh, call: str, error: ShardError) -> NoReturn:
    """Raise `error` in place of a `call` that begins with `exchange_over(mesh, [description, facts])`.

    If the others went ahead, or found something else, all raise a `ReplicaMismatchError` instead.
    """
    if is_running(mesh) and not is_outside(mesh):
        told = [description for description, _ in exchange_over(mesh, [f"{call}: {error}", None])]
        if len(set(told)) > 1:
            raise mismatch(mesh.ranks, told) from error
    raise error
