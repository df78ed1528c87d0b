"""Moves a tensor between layouts, by the cheapest collectives."""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple, Sequence, TypeVar

import torch
from torch import Tensor

from ..collectives import pairs
from ..collectives.backends.transfer import Blocks, Box, Cut, with_extent
from ..collectives.group import Group, resolve
from ..collectives.runtime import is_tracing
from .mesh import Coordinate, Mesh
from .placements import Placement, Replicate, Shard, chunk_sizes
from .spec import ShardSpec

T = TypeVar("T")

# From one kind of placement to another. They run in this order, so that transfers find the block small.
MOVES = {
    "RS": "slice",
    "PS": "reduce_scatter",
    "SS": "all_to_all",
    "PR": "all_reduce",
    "RP": "to_partial",
    "SR": "unshard",
    "SP": "pad",
}
_PLANS_PER_MESH = 1024


class Move(NamedTuple):
    """A row of the table of collectives, or "pad", on one mesh axis or over a group."""

    axis: int | Group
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
        group = groups[axis] if isinstance(axis, int) else axis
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
    route = list(_route(source, target))
    detours = len(route) > len({axis for axis, _, _ in route})
    if detours or sum(_kind(old, new) == "SS" for _, old, new in route) > 1:
        everyone = source.mesh._everyone
        if everyone is not None and not is_tracing():  # an IPU's replicas cannot each send different parts
            return _moves_across_axes(at, source, target, everyone)
    moves = []
    for axis, old, new in route:
        name = MOVES[_kind(old, new)]
        cuts = tuple(cut_of(spec, axis, at) for spec, p in ((target, new), (source, old)) if p.is_shard())
        if name == "pad" and is_tracing():  # padding depends on the rank
            moves += [Move(axis, "unshard", cuts), Move(axis, "to_partial", 0)]
        else:
            moves.append(Move(axis, name, cuts or (0 if name == "to_partial" else "sum")))
    return moves


def _kind(old: Placement, new: Placement) -> str:
    return str(old)[0] + str(new)[0]


def _moves_across_axes(at: Coordinate, source: ShardSpec, target: ShardSpec, everyone: Group) -> list[Move]:
    """The moves around one all-to-all over the whole mesh.

    Axes that begin to split the tensor do so first, inside the source's blocks, and those that cease to do so
    last, inside the target's. In between, the same axes split it before and after, so blocks only trade parts.
    """
    mesh = source.mesh
    kinds = [_kind(old, new) for old, new in zip(source.placements, target.placements)]

    def axes(*wanted: str) -> list[int]:
        return [axis for kind in wanted for axis in range(mesh.ndim) if kinds[axis] == kind]

    entering, leaving, unsplit = axes("RS", "PS"), axes("SP", "SR"), axes("RR", "RP", "PR", "PP")
    members = [coordinate for _, coordinate in sorted(zip(mesh.ranks, mesh._coordinates()))]

    def blocks(spec: ShardSpec, other: ShardSpec, inner: list[int]) -> Blocks:
        boxes = []
        for member in members:
            (start, stop), *rest = _split_further(spec, other, inner, member)[0]
            # Copies and terms of the tensor lie end to end, so that parts stay within their own.
            shift = spec._block(unsplit, member) * spec.shape[0]
            boxes.append(((start + shift, stop + shift), *rest))
        return Blocks(tuple(boxes))

    def local(spec: ShardSpec, other: ShardSpec, inner: list[int]) -> list[Move]:
        cuts = _split_further(spec, other, inner, at)[1]
        return [Move(axis, MOVES[kinds[axis]], (cut,)) for axis, cut in zip(inner, cuts)]

    old, new = blocks(source, target, entering), blocks(target, source, leaving)
    return [
        *local(source, target, entering),
        *([] if old == new else [Move(everyone, "all_to_all", (new, old))]),
        *(Move(axis, "all_reduce") for axis in axes("PR")),
        *(Move(axis, "to_partial", 0) for axis in axes("RP")),
        *reversed(local(target, source, leaving)),
    ]


def _split_further(spec: ShardSpec, other: ShardSpec, axes: list[int], at: Coordinate) -> tuple[Box, list[Cut]]:
    """The block of the member `at` once `axes` have each split it along their dim in `other`, and their cuts."""
    box, cuts = list(spec._box_at(at)), []
    for axis in axes:
        placement = other.placements[axis]
        assert isinstance(placement, Shard)
        start, stop = box[placement.dim]
        sizes = chunk_sizes(stop - start, spec.mesh.shape[axis])
        box[placement.dim] = start + sum(sizes[: at[axis]]), start + sum(sizes[: at[axis] + 1])
        cuts.append(Cut(placement.dim - spec.ndim, sizes))
    return tuple(box), cuts


def _route(source: ShardSpec, target: ShardSpec) -> Iterator[tuple[int, Placement, Placement]]:
    """A way by one axis at a time, with a detour through Replicate where no axis can go straight.

    Axes that split one dim nest, so only the innermost can leave it, and they must enter it in order.
    """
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
            axis = min(ready, key=lambda a: list(MOVES).index(_kind(state[a], goal[a])))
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
