"""Which shard of a weight a replica holds, and how that is cut from the dense tensor or gathered into it."""

from __future__ import annotations

from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

from ..collectives.compile.graphs import group_for_graph
from ..collectives.cuts import Shape
from ..collectives.errors import ReplicaLostError, ReplicaMismatchError, ShardError, ShardValueError
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..compat.torch import is_fake, is_in_graph
from ..layout.mesh import Mesh, is_running
from ..layout.parameter_spec import ParameterSpec
from .quantised import dequantised

USE_SAVE = "use ps.save and ps.load, which work at any replica count"


class Holding:
    """What a parameter shares with its gradient, its optimizer state and its copies.

    Attributes:
        position: of the replica whose shard this is. None on an IPU mesh, where the host holds all, stacked.
        name: the parameter's, for messages.
        data_line: the replicas over which `ps.fully_shard` has split the shard again, if any.
    """

    data_line: Mesh | None = None

    def __init__(self, spec: ParameterSpec, position: int | None, name: str) -> None:
        self.spec, self.position, self.name = spec, position, name

    @classmethod
    def here(cls, spec: ParameterSpec, name: str | None = None) -> Holding:
        """This replica's. A meta model may be sharded while none are running, and then has the first one's shapes."""
        position = 0
        with suppress(ShardError):
            position = spec.mesh.rank if is_running(spec.mesh) else 0
        return cls(spec, None if spec.stacked else position, name or f"a weight of shape {tuple(spec.shape)}")

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Holding) and self.position == other.position and self.spec == other.spec
        )

    def __deepcopy__(self, memo: object) -> Holding:
        return Holding(self.spec, self.position, self.name)

    @property
    def is_whole(self) -> bool:
        """Whether this process holds all shards."""
        return self.position is None or self.spec.mesh.size() == 1

    @property
    def local_shape(self) -> Shape:
        """The shard's shape, as it is stored."""
        return self.spec.stored_shape(self.position or 0)

    def check_position(self, position: int) -> None:
        """Raise unless this is the shard of the replica at `position`."""
        if self.position not in (position, None):
            raise ShardValueError(
                f"{self.name} is the shard of position {self.position} on its axis, but this replica is at position "
                f"{position}. Each replica needs its own copy of a sharded model; to pass one on, {USE_SAVE}"
            )

    def meet(self, doing: str, local: Tensor, way_out: str = "do it on all") -> ActiveGroup:
        """The group, once all its members are here to do the same thing."""
        mesh = self.spec.mesh
        what = f"{doing} (which needs all replicas that hold a shard of {self.name}; {way_out})"
        if not is_running(mesh):
            raise ShardValueError(
                f"{doing} needs all shards of {self.name}, but its replicas are not running. Have them return "
                "ps.full_state_dict(model) or the weight's full_tensor(), or use ps.to_local for this one shard"
            )
        group = resolve(mesh)
        if is_in_graph(local):
            return group_for_graph(group)
        self.check_position(group.rank)
        meet(group, what)
        return group

    def gather(self, local: Tensor, doing: str) -> Tensor:
        """The dense tensor, contiguous and in new memory."""
        spec = self.spec
        if local.is_meta or is_fake(local) or 0 in spec.shape:
            return local.new_empty(spec.shape)
        local = dequantised(local)
        if self.is_whole:
            return spec.join(local)
        return spec.split.gather(spec.stored(local.detach()), spec.split.dim, self.meet(doing, local)).contiguous()

    def cut(self, dense: Tensor) -> Tensor:
        """The shard's values in a tensor that broadcasts to the dense shape. It may be a view. Nothing is sent."""
        spec, split = self.spec, self.spec.split
        dense = dense.expand(spec.shape)
        if self.position is None:
            return spec.shard(dense)
        if is_in_graph(dense) and not self.is_whole:  # simulated replicas share a graph, which must hold no position
            return spec.stored(split.slice(dense, split.dim, group_for_graph(resolve(spec.mesh))))
        pieces = [dense.narrow(split.dim, *span) for span in split.spans(self.position)]
        return spec.stored(pieces[0] if len(pieces) == 1 else torch.cat(pieces, split.dim))

    def rows(self, local: Tensor, start: int, stop: int) -> tuple[Holding, Tensor]:
        """The holding of the dense tensor's rows from `start` to `stop`, and the view of `local` that has them."""
        spec, sections = self.spec, self.spec.split.sections
        assert self.position is not None
        first, count = start, stop - start
        if spec.split.dim == 0:
            members = len(sections[0])
            edges = [0, *accumulate(size for sizes in sections for size in sizes)]

            def between(low: int, high: int) -> tuple[tuple[int, ...], ...]:
                sizes = [max(0, min(end, high) - max(begin, low)) for begin, end in zip(edges, edges[1:])]
                return tuple(tuple(sizes[i : i + members]) for i in range(0, len(sizes), members))

            sections = between(start, stop)
            first, count = (sum(sizes[self.position] for sizes in each) for each in (between(0, start), sections))
        part = ParameterSpec(spec.mesh, (stop - start, *spec.shape[1:]), spec.split.dim, sections, spec.transposed)
        return Holding(part, self.position, self.name), local.narrow(int(spec.transposed), first, count)


def holding_of(x: Tensor) -> Holding | None:
    """Which shard on the tensor axis `x` holds, if it is split and knows that. A view holds none."""
    holding = getattr(x, "_holding", None)
    return holding if isinstance(holding, Holding) and not getattr(x, "_is_a_view", False) else None


def meet(group: ActiveGroup, what: str) -> None:
    """Raise unless all members are about to do `what`."""
    try:
        group.meet(what)
    except (ReplicaMismatchError, ReplicaLostError) as error:
        found = str(error).replace(what, "this call")
        raise type(error)(f"only some replicas reached {what}: {found}") from None
