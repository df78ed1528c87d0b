"""Moves a tensor between layouts, one mesh axis at a time, by the cheapest collectives."""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple, Sequence, TypeVar

import torch
from torch import Tensor

from ..collectives import pairs
from ..collectives.backends.transfer import Cut, with_extent
from ..collectives.group import Group, resolve
from ..collectives.runtime import is_tracing
from .mesh import Coordinate, Mesh
from .placements import Placement, Replicate, Shard
from .spec import ShardSpec

T = TypeVar("T")

# From one kind of placement to another. Moves that shrink the local block come first, and run first.
MOVES = {
    "RS": "slice",
    "PS": "reduce_scatter",
    "SS": "all_to_all",
    "PR": "all_reduce",
    "RP": "to_partial",
    "SP": "pad",
    "SR": "unshard",
}
_PLANS_PER_MESH = 1024


class Move(NamedTuple):
    """A row of the table of collectives, or "pad", on one mesh axis."""

    axis: int
    name: str
    args: Any = "sum"


def planned(mesh: Mesh, make: Callable[..., T], *key: Any) -> tuple[T, list[Group]]:
    """`make(coordinate, *key)`, which is worked out once, and this replica's group on each axis."""
    groups = mesh._own_groups() or [resolve(mesh.get_group(axis)) for axis in range(mesh.ndim)]
    traced = groups[0]._planned  # all IPU replicas follow the first one's plan; uneven sizes raise when run
    at = tuple(0 if traced else group.rank for group in groups)
    plans = mesh._memo.setdefault("plans", {})
    plan: T | None = plans.get((make, at, traced, key))
    if plan is None:
        if len(plans) >= _PLANS_PER_MESH:
            plans.clear()
        plan = plans[make, at, traced, key] = make(at, *key)
    return plan, groups


def run(local: Tensor, moves: Sequence[Move], groups: Sequence[Group]) -> Tensor:
    """Apply `moves` differentiably."""
    for axis, name, args in moves:
        group = groups[axis]
        local = _pad(local, args[0], group.rank) if name == "pad" else pairs.apply(name, local, group, args)
    return local


def _pad(local: Tensor, cut: Cut, rank: int) -> Tensor:
    dim, sizes = cut
    assert dim is not None and sizes is not None
    zeros = local.new_zeros(with_extent(local.shape, dim, sum(sizes)))
    return torch.slice_scatter(zeros, local, dim, sum(sizes[:rank]), sum(sizes[: rank + 1]))


def cut_of(spec: ShardSpec, axis: int, at: Coordinate) -> Cut:
    """How `axis` splits the block of the member `at`, with the dim counted from the end."""
    placement = spec.placements[axis]
    assert isinstance(placement, Shard)
    return Cut(placement.dim - spec.ndim, spec._sizes(axis, at))


def plan_moves(at: Coordinate, source: ShardSpec, target: ShardSpec) -> list[Move]:
    """The moves from `source` to `target` for the member `at`."""
    moves = []
    for axis, old, new in _route(source, target):
        name = MOVES[str(old)[0] + str(new)[0]]
        cuts = tuple(cut_of(spec, axis, at) for spec, p in ((target, new), (source, old)) if p.is_shard())
        if name == "pad" and is_tracing():  # padding depends on the rank
            moves += [Move(axis, "unshard", cuts), Move(axis, "to_partial", 0)]
        else:
            moves.append(Move(axis, name, cuts or (0 if name == "to_partial" else "sum")))
    return moves


def _route(source: ShardSpec, target: ShardSpec) -> Iterator[tuple[int, Placement, Placement]]:
    """Axes that split one dim nest, so only the innermost can leave it, and they must enter it in order."""
    state, goal = list(source.placements), target.placements

    def on(placements: Sequence[Placement], like: Placement) -> list[int]:
        return [a for a, p in enumerate(placements) if isinstance(like, Shard) and p.is_shard(like.dim)]

    def outer(placements: Sequence[Placement], axis: int) -> list[int]:
        return [a for a in on(placements, goal[axis]) if a < axis]

    done: set[int] = set()
    for axis in range(len(goal)):
        if state[axis] == goal[axis] and outer(state, axis) == outer(goal, axis) and done >= set(outer(goal, axis)):
            done.add(axis)

    def can_finish(axis: int) -> bool:
        others = [a for a in on(state, goal[axis]) if a != axis]
        innermost = on(state, state[axis])[-1:] in ([], [axis])
        return innermost and others == outer(goal, axis) and done >= set(others)

    while len(done) < len(goal):
        left = [axis for axis in range(len(goal)) if axis not in done]
        ready = [axis for axis in left if can_finish(axis)]
        if ready:
            axis = min(ready, key=lambda a: list(MOVES).index(str(state[a])[0] + str(goal[a])[0]))
            new = goal[axis]
            done.add(axis)
        else:
            axis, new = max(a for a in left if state[a].is_shard()), Replicate()
        yield axis, state[axis], new
        state[axis] = new


def redistribute(local: Tensor, source: ShardSpec, target: ShardSpec) -> Tensor:
    """This replica's block under `target`. Replicas outside the mesh keep their empty one."""
    if source is target or source.mesh._is_outside():
        return local
    return run(local, *planned(source.mesh, plan_moves, source, target))
