"""Moves a tensor between layouts, by the cheapest collectives.

An (8, 6) tensor on a 2 x 3 mesh, from [Partial(), Shard(1)] to [Shard(0), Replicate()]:

    axis 0   Partial -> Shard(0)     reduce_scatter   [8, 2] -> [4, 2]   first, since it shrinks the block
    axis 1   Shard(1) -> Replicate   unshard          [4, 2] -> [4, 6]

From [Shard(0), Shard(1)] to [Shard(1), Shard(0)] no axis can move by itself. One all-to-all over the whole
mesh then gives each member the parts of its new block, [4, 2] -> [3 or 2, 3].
"""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from torch import Tensor

from ..collectives.cuts import Box, Cut
from ..collectives.functions import apply
from ..collectives.group import Group
from ..collectives.pairs import Collective
from ..layout.mesh import Coordinate, cached_plan, coordinates, everyone_in, is_outside
from ..layout.placements import MOVES, Placement, Replicate, Shard, chunk_sizes, kind_of_move, move
from ..layout.spec import ShardSpec, block_index, box_at, placement_at


class Move(NamedTuple):
    """A collective along one mesh axis, or over a group."""

    axis: int | Group
    collective: Collective


def run(local: Tensor, moves: Sequence[Move], groups: Sequence[Group]) -> Tensor:
    """Apply `moves` differentiably."""
    for axis, collective in moves:
        local = apply(collective, local, groups[axis] if isinstance(axis, int) else axis)
    return local


def plan_moves(at: Coordinate, source: ShardSpec, target: ShardSpec) -> list[Move]:
    """The moves from `source` to `target` for the member `at`."""
    route, everyone = list(_route(source, target)), everyone_in(source.mesh)
    detours = len(route) > len({axis for axis, _, _ in route})
    if everyone is not None and (detours or sum(kind_of_move(old, new) == "SS" for _, old, new in route) > 1):
        return _moves_across_axes(at, source, target, everyone)

    def sized(spec: ShardSpec, axis: int, placement: Placement) -> Placement:
        return placement_at(spec, axis, at) if placement.is_shard() else placement

    return [Move(axis, move(sized(source, axis, old), sized(target, axis, new))) for axis, old, new in route]


def _moves_across_axes(at: Coordinate, source: ShardSpec, target: ShardSpec, everyone: Group) -> list[Move]:
    """The moves around one all-to-all over the whole mesh.

    Axes that begin to split the tensor do so first, inside the source's blocks, and those that cease to do so
    last, inside the target's. In between, the same axes split it before and after, so blocks only trade parts.
    """
    mesh = source.mesh
    kinds = [kind_of_move(old, new) for old, new in zip(source.placements, target.placements)]

    def axes(*wanted: str) -> list[int]:
        return [axis for kind in wanted for axis in range(mesh.ndim) if kinds[axis] == kind]

    entering, leaving, unsplit = axes("RS", "PS"), axes("SP", "SR"), axes("RR", "RP", "PR", "PP")
    members = [coordinate for _, coordinate in sorted(zip(mesh.ranks, coordinates(mesh)))]

    def blocks(spec: ShardSpec, other: ShardSpec, inner: list[int]) -> Cut:
        boxes = []
        for member in members:
            (start, stop), *rest = _split_further(spec, other, inner, member)[0]
            # Copies and terms of the tensor lie end to end, so that parts stay within their own.
            shift = block_index(mesh, unsplit, member) * spec.shape[0]
            boxes.append(((start + shift, stop + shift), *rest))
        return Cut(boxes=tuple(boxes))

    old, new = blocks(source, target, entering), blocks(target, source, leaving)
    first = zip(entering, _split_further(source, target, entering, at)[1])
    last = zip(leaving, _split_further(target, source, leaving, at)[1])
    return [
        *(Move(axis, move(source.placements[axis], split)) for axis, split in first),  # [old block] -> [a part of it]
        *([] if old == new else [Move(everyone, Collective("all_to_all", new, old))]),  # -> [a part of the new]
        *(Move(axis, move(source.placements[axis], target.placements[axis])) for axis in axes("PR", "RP")),
        *reversed([Move(axis, move(split, target.placements[axis])) for axis, split in last]),  # -> [new block]
    ]


def _split_further(spec: ShardSpec, other: ShardSpec, axes: list[int], at: Coordinate) -> tuple[Box, list[Shard]]:
    """The block of the member `at` once `axes` have each split it along their dim in `other`, and how."""
    box, splits = list(box_at(spec, at)), []
    for axis in axes:
        placement = other.placements[axis]
        assert isinstance(placement, Shard)
        start, stop = box[placement.dim]
        sizes = chunk_sizes(stop - start, spec.mesh.shape[axis])
        box[placement.dim] = start + sum(sizes[: at[axis]]), start + sum(sizes[: at[axis] + 1])
        splits.append(Shard(placement.dim - spec.ndim, sizes))
    return tuple(box), splits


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
            axis = min(ready, key=lambda a: list(MOVES).index(kind_of_move(state[a], goal[a])))
            new = goal[axis]
            done.add(axis)
        else:
            axis, new = max(a for a in left if state[a].is_shard()), Replicate()
        yield axis, state[axis], new
        state[axis] = new


def redistribute(local: Tensor, source: ShardSpec, target: ShardSpec) -> Tensor:
    """This replica's block under `target`. Replicas outside the mesh keep their empty one."""
    if source is target or is_outside(source.mesh):
        return local
    return run(local, *cached_plan(source.mesh, plan_moves, source, target))
