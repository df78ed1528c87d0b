"""A product whose work is split between replicas, with the one transfer that this takes.

However the work is split, two of X, Y and the output are local, and each replica touches all of the third.
As an operand that one is gathered; as a result it is summed over the replicas.

With G in the output's place, each of the three is a product of the other two:

    out = X Y        dX = G Yᴴ        dY = Xᴴ G

So one routine computes the forward pass, the backward pass and every higher derivative.

For "rowcolrow" on R replicas, Y is the one that is transferred:

    forward    gather Y         [k, n/R] -> [k, n]      out = X Y     [m/R, k] @ [k, n]     -> [m/R, n]
    backward   gather Y again                           dX = G Yᴴ     [m/R, n] @ [n, k]     -> [m/R, k]
               reduce-scatter   [k, n] -> [k, n/R]      dY = Xᴴ G     [k, m/R] @ [m/R, n]   -> a term of [k, n]
"""

from __future__ import annotations

import math
from contextlib import nullcontext, suppress
from functools import lru_cache
from typing import Any, Callable, ContextManager, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from ..collectives.compat import eager, has_tangent, is_compiling
from ..collectives.compile.graphs import in_graph
from ..collectives.cuts import WIDER, Cut, with_extent
from ..collectives.errors import ShardTypeError
from ..collectives.functions import apply
from ..collectives.group import (
    NO_FORWARD_MODE,
    ActiveGroup,
    Pending,
    check_graph_thread,
    forward_thread,
    note_crossing,
    note_node,
    note_recomputation,
)
from ..collectives.pairs import ALL_REDUCE, FAN_OUT, MOVE_IN_BACKWARD, Collective, entering, summing
from ..compat.torch import autocast_dtype, is_any_autocast_enabled, is_in_graph, not_a_view
from .chunks import AXES, OUT, Chunk, X, Y, plan_chunks, put, take
from .kernel import add_product, linear, matmul, may_need_function
from .overlap import Later

_SLIGHT_ELEMENTS = 1 << 15
Tensors = Sequence[Optional[Tensor]]  # X, Y and G; a result's place may be empty


class Schedule(NamedTuple):
    """What a product moves, and in how many chunks."""

    group: ActiveGroup
    transferred: int  # X, Y or OUT: the tensor that each replica needs, or adds to, all of
    cut: Cut | None = None  # how the replicas hold it, with the dim counted from the end; None if replicated
    num_chunks: int = 1
    output_move: Collective | None = None  # as a Function of its own, it would cost a small product a tenth more

    def chunks(self, tensors: Tensors, most: int) -> tuple[list[Chunk], int]:
        """The chunks, and the full extent of the dim that they cut."""
        axes, rank = AXES[self.transferred], self.group.position()
        role = Y if self.transferred == X else X  # a local tensor that has the chunked dim
        axis, local_axis, local = axes[self.transferred], axes[role], tensors[role]
        assert axis is not None and local_axis is not None
        if local is not None:
            extent = local.shape[local_axis]
        else:
            extent = _given(tensors, self.transferred).shape[axis]
            if self.cut is not None and self.cut.dim == axis:
                extent = sum(self.cut.sizes) if self.cut.sizes else extent * self.group.size
        return plan_chunks(axis, extent, self.cut, self.group.size, rank, most), extent


def product(x: Tensor, y: Tensor, schedule: Schedule, later: Later | None = None) -> Tensor:
    """`x @ y`, differentiable. The operands have one dtype; see `autocast`.

    If `y` is a transposed weight whose gradient needs no transfer, that weight's `later` may make it.
    """
    if is_compiling():
        return in_graph(product, x, y, schedule)
    if schedule.group.is_traced:
        return _finish(compose(x, y, schedule), schedule)
    if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
        group, transferred, cut, num_chunks, _ = schedule
        if cut is None and num_chunks == 1 and transferred != Y:
            width = (x if transferred == X else y).shape[-1]  # of the replicated tensor, so equal on all members
            elements = math.prod(x.shape[:-1]) * width
            if not may_need_function(elements * width) and is_slight(elements, x, group):
                out = matmul(group.run(FAN_OUT, x), y) if transferred == X else group.run(ALL_REDUCE, matmul(x, y))
                return _finish(out, schedule)
        return _differentiable(x, y, None, schedule, OUT, later)
    if has_tangent(x) or has_tangent(y):  # a back end would drop it
        schedule.group.refuse("a sharded product", ShardTypeError(NO_FORWARD_MODE))
    note_recomputation(schedule.group)
    return _finish(_contract((x, y, None), schedule, (OUT,))[OUT], schedule)


def is_slight(elements: int, like: Tensor, group: ActiveGroup) -> bool:
    """Whether a replicated tensor's sum gains less from a Function of ours than its Python costs.

    The answer is the same on all members, whose second derivatives would else make different calls.
    """
    return not group.can_overlap(like) and elements <= _SLIGHT_ELEMENTS and not has_wide_terms(like, group)


def has_wide_terms(like: Tensor, group: ActiveGroup) -> bool:
    """Whether the replicas' terms of a product are float32. In float16 one may overflow where their sum would not."""
    return like.dtype is torch.float16 and group.size > 1


def wide_term(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` of float16 operands, as float32 and without an overflow. `b` is a matrix."""
    needs_grad = a.requires_grad or b.requires_grad
    with without_autocast(a):
        if a.is_cpu and not is_in_graph(a):  # where looking costs less than converting the operands
            if (term := (a @ b).float()).sum().isfinite():
                return term
        elif a.is_cuda and not is_in_graph(a) and not (torch.is_grad_enabled() and needs_grad) and _has_out_dtype():
            flat = a.reshape(math.prod(a.shape[:-1]), len(b))
            return torch.mm(flat, b, out_dtype=torch.float32).view(*a.shape[:-1], b.shape[1])
        return a.float() @ b.float()


@lru_cache(maxsize=None)
def _has_out_dtype() -> bool:
    """Whether a GPU's product of float16 can give float32, as from torch 2.8."""
    with suppress(TypeError, RuntimeError):
        one = torch.ones(1, 1, dtype=torch.float16, device="cuda")
        return torch.mm(one, one, out_dtype=torch.float32).dtype is torch.float32
    return False


def _finish(out: Tensor, schedule: Schedule) -> Tensor:
    return out if schedule.output_move is None else schedule.group.run(schedule.output_move, out)


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Cast a product's operands as autocast would. Inside a Function that would break the backward pass."""
    if not is_any_autocast_enabled():
        return tensors
    dtype = autocast_dtype(tensors[0].device.type)
    eligible = [dtype is not None and t.is_floating_point() and t.dtype != torch.float64 for t in tensors]
    return tuple(t.to(dtype) if cast else t for t, cast in zip(tensors, eligible))


def without_autocast(x: Tensor) -> ContextManager[Any]:
    """Turns autocast off on the device of `x`. torch's own switch refuses a device that has none."""
    return nullcontext() if autocast_dtype(x.device.type) is None else torch.autocast(x.device.type, enabled=False)


def compose(x: Tensor, y: Tensor, schedule: Schedule) -> Tensor:
    """The product as a plain composition of collectives: what `_Product` means, and what the IPU runs."""
    group, transferred, axes = schedule.group, schedule.transferred, AXES[schedule.transferred]
    terms = []
    for chunk in schedule.chunks((x, y, None), schedule.num_chunks)[0]:
        operands = [take(t, axes[r], [chunk.held] if r == transferred else chunk.spans) for r, t in enumerate((x, y))]
        if transferred != OUT:
            operands[transferred] = apply(entering(chunk.cut), operands[transferred], group)
        term = operands[X] @ operands[Y]
        terms.append(apply(summing(chunk.cut), term, group) if transferred == OUT else term)
    if len(terms) == 1:
        return terms[0]
    if transferred == OUT:
        return torch.cat(terms, -2)
    wide = [term.to(WIDER.get(x.dtype, x.dtype)) for term in terms]
    return sum(wide[1:], wide[0]).to(x.dtype)


class _Product(torch.autograd.Function):
    """Computes tensor `role` from the other two, and saves just those shards."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor | None,
        y: Tensor | None,
        g: Tensor | None,
        schedule: Schedule,
        role: int,
        later: Later | None,
    ) -> Tensor:
        ctx.schedule, ctx.role, ctx.later = schedule, role, later
        ctx.thread = forward_thread(_given((x, y), X if role != X else Y), schedule.group)
        given = [each for each in (X, Y, OUT) if each != role]
        is_replicated = schedule.cut is None and schedule.transferred != role
        note_node(ctx, schedule.group, (given.index(schedule.transferred),) if is_replicated else ())
        ctx.save_for_backward(x, y, g)
        return not_a_view(_finish(_contract((x, y, g), schedule, (role,))[role], schedule))

    @staticmethod
    @eager
    def backward(ctx: Any, grad: Tensor) -> Any:
        tensors, schedule, needed = list(ctx.saved_tensors), ctx.schedule, ctx.needs_input_grad
        group, transferred, cut, _, move = schedule
        gathers_grad = transferred == ctx.role and cut is not None
        if needed[transferred] or gathers_grad or (move is not None and move.name in MOVE_IN_BACKWARD):
            note_crossing(ctx, group)
        tensors[ctx.role] = grad if move is None else group.run(move.partner(), grad)
        wanted = [role for role in (X, Y, OUT) if needed[role]]
        if torch.is_grad_enabled():  # create_graph
            check_graph_thread(ctx.thread, group)
            schedule = schedule._replace(output_move=None)
            grads = {r: _differentiable(*tensors[:r], None, *tensors[r + 1 :], schedule, r, None) for r in wanted}
        else:
            if ctx.later is not None and Y in wanted:
                wanted.remove(Y)
                detached = [t.detach() for t in tensors]
                ctx.later.leave(lambda: _multiply(detached, Y).mT)
            grads = _contract(tensors, schedule, wanted)
        return grads.get(X), grads.get(Y), grads.get(OUT), None, None, None


_differentiable: Callable[..., Tensor] = _Product.apply


def _given(tensors: Tensors, role: int) -> Tensor:
    tensor = tensors[role]
    assert tensor is not None
    return tensor


def _factors(tensors: Tensors, role: int) -> tuple[Tensor, Tensor]:
    if role == OUT:
        return _given(tensors, X), _given(tensors, Y)
    if role == X:
        return _given(tensors, OUT), _given(tensors, Y).mH
    x, g = _given(tensors, X), _given(tensors, OUT)
    return (x.mH, g) if x.ndim == 2 else (x.flatten(0, -2).mH, g.flatten(0, -2))


def _multiply(tensors: Tensors, role: int, total: Tensor | None = None) -> Tensor:
    """Tensor `role` from the other two; with `total`, added to that."""
    if role == X and total is None:  # which saves transposing Y twice
        return linear(_given(tensors, OUT), _given(tensors, Y).conj())
    a, b = _factors(tensors, role)
    if total is None:
        y = tensors[Y]
        # Give a transposed weight's gradient that weight's layout, or autograd copies it.
        return matmul(b.mT, a.mT).mT if role == Y and y is not None and y.stride(0) < y.stride(1) else matmul(a, b)
    if total.dtype != a.dtype and not a.is_cpu:  # there, a float32 product would be several times slower
        return total.add_(a @ b)
    add_product(total.flatten(0, -2), a.flatten(0, -2).to(total.dtype), b.to(total.dtype))
    return total


def _contract(tensors: Tensors, schedule: Schedule, wanted: Sequence[int]) -> dict[int, Tensor]:
    """The `wanted` tensors, each from the other two. A transfer starts before the product that hides it."""
    group, transferred, cut, most, _ = schedule
    local = [role for role in wanted if role != transferred]
    gathering, reducing = bool(local) and cut is not None, transferred in wanted
    if most > 1 and (gathering or reducing):
        chunks, extent = schedule.chunks(tensors, most)
        if len(chunks) > 1:
            # Chunks must add up in the operands' own dtype, also if backward is called under autocast.
            with without_autocast(_given(tensors, (wanted[0] + 1) % 3)):
                return _contract_in_chunks(tensors, schedule, wanted, chunks, extent)

    operands, results, gathered, reduced = list(tensors), {}, None, None
    if gathering:
        gathered = group.start(entering(cut), held := _given(tensors, transferred))  # [part] -> [all]
    # Where the term's product would hide no gather, it comes last, when the gathered tensor's memory is free again.
    if reducing and (not gathering or group.can_overlap(held)):
        reduced = _start_sum(tensors, schedule)
    if gathered is not None:
        operands[transferred] = gathered()
    for role in local:
        results[role] = _multiply(operands, role)
    del operands, gathered
    if reducing:
        results[transferred] = (reduced or _start_sum(tensors, schedule))()
    return results


def _start_sum(tensors: Tensors, schedule: Schedule) -> Pending:
    """Make this replica's term of the transferred tensor, and begin to sum it: [all] -> [part]."""
    dtype = _given(tensors, (schedule.transferred + 1) % 3).dtype
    pending = schedule.group.start(summing(schedule.cut), term := _term(tensors, schedule), is_spare=True)
    return (lambda: pending().to(dtype)) if dtype is torch.float16 and term.dtype is torch.float32 else pending


def _term(tensors: Tensors, schedule: Schedule) -> Tensor:
    role = schedule.transferred
    is_wide = has_wide_terms(_given(tensors, (role + 1) % 3), schedule.group)
    return wide_term(*_factors(tensors, role)) if is_wide else _multiply(tensors, role)


def _contract_in_chunks(
    tensors: Tensors, schedule: Schedule, wanted: Sequence[int], chunks: list[Chunk], extent: int
) -> dict[int, Tensor]:
    """As `_contract`, with at most two gathered chunks and two unreduced ones alive."""
    group, transferred, axes = schedule.group, schedule.transferred, AXES[schedule.transferred]
    local = [role for role in wanted if role != transferred]
    results: dict[int, Tensor] = {}

    def fetch(chunk: Chunk) -> Pending:
        held = take(_given(tensors, transferred), axes[transferred], [chunk.held])
        return (lambda: held) if chunk.cut is None else group.start(entering(chunk.cut), held)

    def store(role: int, chunk: Chunk, piece: Tensor) -> None:
        axis = axes[role]
        assert axis is not None
        if role not in results:
            length = sum(c.held[1] for c in chunks) if role == transferred else extent
            results[role] = piece.new_empty(with_extent(piece.shape, axis, length))
        put(results[role], axis, [chunk.held] if role == transferred else chunk.spans, piece)

    def accumulate(role: int, pieces: Tensors) -> None:
        if role not in results:
            a, b = _factors(pieces, role)
            results[role] = a.new_zeros(*a.shape[:-1], b.shape[-1], dtype=WIDER.get(a.dtype, a.dtype))
        _multiply(pieces, role, results[role])

    arriving = fetch(chunks[0]) if local else None
    leaving: Pending | None = None
    for index, chunk in enumerate(chunks):
        pieces = [
            None if t is None or r == transferred else take(t, axes[r], chunk.spans) for r, t in enumerate(tensors)
        ]
        if transferred in wanted:
            term = _term(pieces, schedule)
            if leaving is not None:
                store(transferred, chunks[index - 1], leaving())
            leaving = group.start(summing(chunk.cut), term, is_spare=True)
            del term
        if arriving is not None:
            pieces[transferred] = arriving()
            arriving = fetch(chunks[index + 1]) if index + 1 < len(chunks) else None
        for role in local:
            if axes[role] is None:
                accumulate(role, pieces)
            else:
                store(role, chunk, _multiply(pieces, role))
        del pieces
    if leaving is not None:
        store(transferred, chunks[-1], leaving())
    dtype = _given(tensors, (wanted[0] + 1) % 3).dtype
    return {role: result.to(dtype) for role, result in results.items()}
