"""Operations on sharded tensors, each a plan of moves followed by a local torch call.

Dims have labels, as in an einsum. For each mesh axis an operation picks the label that it splits. Operands
that have the label are split alike along it, and the others enter whole.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Hashable, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from ..collectives.compat import eager
from ..collectives.cuts import WIDER, Cut, check_dim
from ..collectives.errors import MAX_DIMS, ShardTypeError, ShardValueError, check_length
from ..collectives.membership import resolve
from ..collectives.pairs import FAN_OUT
from ..layout.mesh import Coordinate, Mesh, cached_plan, exchange_over, is_running, refuse_outsider
from ..layout.placements import Partial, Placement, Replicate, Shard, move
from ..layout.spec import ShardSpec, axes_splitting, dtype_of, meta_of, placement_at, with_placements
from ..sharded import kernel
from ..sharded.planner import COL, REP, ROW, STRATEGIES, Problem, fitting_strategy, total_cost
from ..sharded.product import Schedule, autocast, product, without_autocast
from .redistribute import Move, plan_moves, redistribute, run

Labels = Sequence[Optional[Hashable]]  # None for a dim of size 1 that is broadcast
_PARTIAL = "partial"  # in place of a label: the axis stays Partial


class Block(NamedTuple):
    """This replica's part of a tensor, and the layout of the whole."""

    local: Tensor
    spec: ShardSpec


class _Plan(NamedTuple):
    moves: list[list[Move]]  # by operand
    result: ShardSpec
    last: tuple[int, int, Cut | None] | None = None  # the axis, operand and cut that `product` handles


def is_inexact(x: Tensor) -> bool:
    """Whether `x` holds floats or complex numbers."""
    return x.is_floating_point() or x.is_complex()


def replicated(tensor: Tensor, mesh: Mesh) -> Block:
    """A plain tensor, taken as the whole on every member."""
    return Block(tensor, ShardSpec(mesh, [Replicate()] * mesh.ndim, meta_of(tensor.shape, tensor.dtype)))


def typed(local: Tensor, spec: ShardSpec) -> Block:
    """A block, with its own dtype in the spec."""
    if local.dtype != dtype_of(spec):
        spec = spec.shallow_copy_with_tensor_meta(meta_of(spec.shape, local.dtype))
    return Block(local, spec)


@eager
def unless_overflowing(result: Block, compute: Callable[..., Block], *operands: Any) -> Block:
    """A float16 `result`; or if it is a Partial with a term that is not finite, `compute(*operands)` in float32.

    The terms of [300, -300] @ [300, 300] overflow, but their sum is 0. Position 0 then holds that sum.
    """
    local, spec = result
    if not spec.sums or local.is_meta or not is_running(spec.mesh):
        return result
    if all(exchange_over(spec.mesh, bool(local.detach().isfinite().all()))):
        return result
    with without_autocast(local):
        wide = compute(*(typed(o.local.float(), o.spec) if isinstance(o, Block) else o for o in operands))
    total = cast(wide, local.dtype)
    return Block(redistribute(total.local, total.spec, spec), spec)


def _label(spec: ShardSpec, labels: Labels, axis: int) -> Hashable | None:
    placement = spec.placements[axis]
    return labels[placement.dim] if isinstance(placement, Shard) else None


def _layouts(
    specs: Sequence[ShardSpec], labels: Sequence[Labels], choices: Sequence[Hashable | None]
) -> Callable[[Labels, Placement], list[Placement]]:
    """A function that gives the placements of a tensor with some labels, when each axis splits its choice."""
    sizes: dict[int, tuple[int, ...] | None] = {}
    for spec, own in zip(specs, labels):  # an operand that is already split as chosen sets the sizes
        for dim, label in enumerate(own):
            if label is not None and axes_splitting(spec, dim) == [a for a, c in enumerate(choices) if c == label]:
                for axis in axes_splitting(spec, dim):
                    sizes.setdefault(axis, getattr(spec.placements[axis], "sizes", None))

    def placements(own: Labels, lacking: Placement) -> list[Placement]:
        fixed: dict[Hashable, Placement] = {None: Replicate(), _PARTIAL: Partial()}
        return [
            fixed.get(choice) or (Shard(own.index(choice), sizes.get(axis)) if choice in own else lacking)
            for axis, choice in enumerate(choices)
        ]

    return placements


def _prepare(
    at: Coordinate, spec: ShardSpec, placements: list[Placement], choices: Sequence[Hashable | None]
) -> tuple[list[Move], list[Move]]:
    """The moves to `placements`, and then those by which the operand enters other operands' splits whole."""
    entering = []
    for axis, held in enumerate(spec.placements):
        if choices[axis] is not None and placements[axis].is_replicate():
            # Gathering as it enters makes the backward pass a reduce-scatter, half the cost of an all-reduce.
            alone = isinstance(held, Shard) and axes_splitting(spec, held.dim) == [axis]
            if alone and not any(p.is_shard(getattr(held, "dim", None)) for p in placements):
                placements[axis] = held
                entering.append(Move(axis, move(Partial(), placement_at(spec, axis, at)).partner()))
            else:
                entering.append(Move(axis, FAN_OUT))
    return plan_moves(at, spec, with_placements(spec, placements)), entering


def _plan_entering(at: Coordinate, spec: ShardSpec, target: ShardSpec, axes: tuple[int, ...]) -> list[Move]:
    choices = [axis if axis in axes else None for axis in range(spec.mesh.ndim)]
    moves, entering = _prepare(at, spec, list(target.placements), choices)
    return moves + entering


def enter(x: Block, target: ShardSpec, axes: tuple[int, ...]) -> Tensor:
    """The block under `target`, for work that differs along the mesh `axes`."""
    return run(x.local, *cached_plan(x.spec.mesh, _plan_entering, x.spec, target, axes))


def broadcast(shapes: Sequence[Sequence[int]], whole: Sequence[ShardSpec]) -> tuple[list[int], list[list[Any]]]:
    """The broadcast shape, and for each operand its dims' labels: their places, counted from the end."""
    shape = []
    for dim in range(-max(map(len, shapes)), 0):
        extents = {each[dim] for each in shapes if len(each) >= -dim} - {1}
        if len(extents) > 1:
            listed = " and ".join(str(tuple(spec.shape)) for spec in whole)
            raise ShardValueError(f"shapes {listed} do not broadcast; these are the whole tensors' shapes")
        shape.append(extents.pop() if extents else 1)
    return shape, [[d if each[d] == shape[d] else None for d in range(-len(each), 0)] for each in shapes]


def _plan_elementwise(at: Coordinate, linear: bool, *specs: ShardSpec) -> _Plan:
    shape, labels = broadcast([spec.shape for spec in specs], specs)
    largest_first = sorted(zip(specs, labels), key=lambda pair: -math.prod(pair[0].shape))
    choices: list[Hashable | None] = []
    for axis in range(specs[0].mesh.ndim):
        held = [label for spec, own in largest_first if (label := _label(spec, own, axis)) is not None]
        stays = linear and all(spec.placements[axis].is_partial() for spec in specs)
        choices.append(_PARTIAL if stays else held[0] if held else None)
    layout = _layouts(*zip(*largest_first), choices)  # type: ignore[call-arg]
    prepared = [_prepare(at, spec, layout(own, Replicate()), choices) for spec, own in zip(specs, labels)]
    result = ShardSpec(specs[0].mesh, layout(range(-len(shape), 0), Replicate()), meta_of(shape, dtype_of(specs[0])))
    return _Plan([moves + entering for moves, entering in prepared], result)


def elementwise(fn: Callable[..., Tensor], operands: Sequence[Any], linear: bool = False) -> Block:
    """`fn(*operands)`, of blocks and numbers. Unless `fn` is `linear` in the blocks, Partials are summed."""
    blocks = [operand for operand in operands if isinstance(operand, Block)]
    linear = linear and is_inexact(blocks[0].local) and blocks[0].local.dtype == blocks[-1].local.dtype
    plan, groups = cached_plan(blocks[0].spec.mesh, _plan_elementwise, linear, *(block.spec for block in blocks))
    local = (run(block.local, moves, groups) for block, moves in zip(blocks, plan.moves))
    result = typed(fn(*(next(local) if isinstance(o, Block) else o for o in operands)), plan.result)
    if linear and result.local.dtype is torch.float16:
        return unless_overflowing(result, lambda *wide: elementwise(fn, wide, linear), *operands)
    return result


def _matmul_choice(x: Hashable | None, y: Hashable | None, available: Labels, problem: Problem) -> Hashable | None:
    """The label that an axis splits, given those that it splits in X and in Y."""
    if isinstance(y, int) or (x is None and y is None):  # a batch dim of Y, or nothing
        return y
    held = (REP if x is None else COL if x == "k" else ROW, REP if y is None else ROW if y == "k" else COL)
    splits = {"row @ rep": x if held[0] == ROW else "m", "rep @ col": "n", "col @ row": "k"}

    def cost(strategy: str) -> tuple[int, int]:  # a Partial result still owes its all-reduce
        return total_cost((*held, REP if splits[strategy] == "k" else STRATEGIES[strategy][2]), strategy, problem)

    return splits[fitting_strategy(*held) or min((s for s in splits if splits[s] in available), key=cost)]


def _plan_matmul(at: Coordinate, x: ShardSpec, y: ShardSpec) -> _Plan:
    if not x.ndim or not y.ndim or x.shape[-1] != y.shape[-min(2, y.ndim)]:
        raise ShardValueError(
            f"cannot multiply shapes {tuple(x.shape)} and {tuple(y.shape)}: the inner dims must agree"
        )
    batch, (x_labels, y_labels) = broadcast([x.shape[:-2], y.shape[:-2]], (x, y))
    rows, columns = x.shape[-2:-1], y.shape[-1:] if y.ndim > 1 else ()
    x_labels += ["m"] * len(rows) + ["k"]
    y_labels += ["k"] + ["n"] * len(columns)
    labels = [*range(-len(batch), 0), *["m"] * len(rows), *["n"] * len(columns)]
    choices = []
    for axis, members in enumerate(x.mesh.shape):
        costs = resolve(x.mesh.get_group(axis)).costs
        problem = Problem(math.prod(rows), x.shape[-1], math.prod(columns), members, math.prod(batch), costs=costs)
        choices.append(_matmul_choice(_label(x, x_labels, axis), _label(y, y_labels, axis), [*labels, "k"], problem))

    layout = _layouts((x, y), (x_labels, y_labels), choices)
    prepared = [_prepare(at, s, layout(own, Replicate()), choices) for s, own in ((x, x_labels), (y, y_labels))]
    last = None
    for operand, (_, entering) in enumerate(prepared):
        if entering and last is None and x.ndim >= 2 and y.ndim == 2:
            over, collective = entering.pop()
            assert isinstance(over, int)
            last = over, operand, collective.join
    result = ShardSpec(x.mesh, layout(labels, Partial()), meta_of((*batch, *rows, *columns), dtype_of(x)))
    return _Plan([moves + entering for moves, entering in prepared], result, last)


def matmul(x: Block, y: Block) -> Block:
    """`x @ y`. Where k is split, the result is Partial."""
    plan, groups = cached_plan(x.spec.mesh, _plan_matmul, x.spec, y.spec)
    a, b = autocast(x.local, y.local)
    if a.dtype != b.dtype:
        raise ShardTypeError(f"cannot multiply {a.dtype} by {b.dtype}; cast one with .to(dtype)")
    left, right = run(a, plan.moves[0], groups), run(b, plan.moves[1], groups)
    if plan.last is None:
        result = typed(kernel.matmul(left, right), plan.result)
    else:
        axis, operand, cut = plan.last
        result = typed(product(left, right, Schedule(groups[axis], operand, cut)), plan.result)
    if a.dtype is torch.float16:
        return unless_overflowing(result, matmul, Block(a, x.spec), Block(b, y.spec))
    return result


def replicate(x: Block, where: Callable[[Placement], bool]) -> Block:
    """`x`, replicated on the axes whose placement `where` picks."""
    spec = with_placements(x.spec, [Replicate() if where(placement) else placement for placement in x.spec.placements])
    return Block(redistribute(x.local, x.spec, spec), spec)


def cast(x: Block, dtype: torch.dtype) -> Block:
    """`x` in another dtype. A Partial is summed first, since rounding its terms is not rounding their sum."""
    if dtype == x.local.dtype:
        return x
    local, spec = replicate(x, Placement.is_partial)
    return typed(local.to(dtype), spec)


def permute(x: Block, dims: Sequence[int]) -> Block:
    """`x` with its dims in the order `dims`."""
    refuse_outsider(x.spec.mesh)
    order = [check_dim(dim, x.spec.shape) for dim in dims]
    placements = [Shard(order.index(p.dim), p.sizes) if isinstance(p, Shard) else p for p in x.spec.placements]
    meta = meta_of([x.spec.shape[dim] for dim in order], x.local.dtype)
    return Block(x.local.permute(order), ShardSpec(x.spec.mesh, placements, meta))


def listed_dims(dim: Any, shape: Sequence[int]) -> list[int]:
    """The dims that a `dim` argument names: one, several, or for None all."""
    given = check_length("dim", dim, MAX_DIMS) if isinstance(dim, Sequence) else () if dim is None else (dim,)
    dims = [check_dim(each, shape or (1,)) for each in given] or list(range(len(shape)))
    if len(set(dims)) < len(dims):
        raise ShardValueError(f"dim={dim} names a dim twice")
    return sorted(dims[: len(shape)])


def reduce(x: Block, dim: int | Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None, mean: bool) -> Block:
    """The sum or mean over `dim`. Axes that split a reduced dim become Partial."""
    refuse_outsider(x.spec.mesh)
    shape = x.spec.shape
    dims = listed_dims(dim, shape)
    x = x if dtype is None else cast(x, dtype)
    if mean and not is_inexact(x.local):
        raise ShardTypeError(f"the mean of {x.local.dtype} values needs a float dtype; pass dtype=torch.float32")
    if x.local.dtype in WIDER and any(p.is_shard(d) for p in x.spec.placements for d in dims):
        # As terms of a Partial, narrow floats would each round or overflow.
        return cast(reduce(x, dims, keepdim, WIDER[x.local.dtype], mean), x.local.dtype)
    local, spec = x if is_inexact(x.local) else replicate(x, Placement.is_partial)  # their sum widens them
    local = local.sum(dims, keepdim, dtype=WIDER.get(local.dtype) if mean else dtype)
    if mean:  # by the whole count: a local mean would be wrong for uneven blocks, and NaN for empty ones
        local = (local / math.prod(shape[d] for d in dims)).to(x.local.dtype)
    kept = [d for d in range(len(shape)) if keepdim or d not in dims]
    placements = [
        (Partial() if p.dim in dims else Shard(kept.index(p.dim), p.sizes)) if isinstance(p, Shard) else p
        for p in spec.placements
    ]
    meta = meta_of([1 if d in dims else shape[d] for d in kept], local.dtype)
    result = Block(local, ShardSpec(spec.mesh, placements, meta))
    if local.dtype is torch.float16:
        return unless_overflowing(result, reduce, x, dims, keepdim, None, mean)
    return result
