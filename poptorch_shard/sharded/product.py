"""A product whose work is split between replicas, with the one transfer that this takes.

However the work is split, two of X, Y and the output are local, and each replica touches all of the third.
As an operand that one is gathered; as a result it is summed over the replicas.

With G in the output's place, each of the three is a product of the other two:

    out = X Y        dX = G Yᴴ        dY = Xᴴ G

So one routine computes the forward pass, the backward pass and every higher derivative.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from ..collectives import pairs
from ..collectives.backends.channel import Pending
from ..collectives.backends.transfer import WIDER, Cut, with_extent
from ..collectives.eager import eager
from ..collectives.group import Group
from .chunks import AXES, OUT, Chunk, X, Y, plan_chunks, put, take

Tensors = Sequence[Optional[Tensor]]  # X, Y and G; a result's place may be empty


class Split(NamedTuple):
    """How a product's work is split.

    `whole` is the tensor that each replica needs, or adds to, all of. `cut` says how the replicas hold it,
    with its dim counted from the end, or is None if it is replicated. `then` is a collective, with its
    cuts, that the output goes through; as a Function of its own it would cost a small product a tenth more.
    """

    group: Group
    whole: int
    cut: Cut | None = None
    num_chunks: int = 1
    then: tuple[str, tuple[Cut, ...]] | None = None

    def chunks(self, tensors: Tensors, most: int) -> tuple[list[Chunk], int]:
        """The chunks, and the whole extent of the dim that they cut."""
        axes, rank = AXES[self.whole], 0 if self.group._planned else self.group.rank
        role = Y if self.whole == X else X  # a local tensor that has the chunked dim
        axis, local_axis, local = axes[self.whole], axes[role], tensors[role]
        assert axis is not None and local_axis is not None
        if local is not None:
            extent = local.shape[local_axis]
        else:
            extent = _given(tensors, self.whole).shape[axis]
            if self.cut is not None and self.cut.dim == axis:
                extent = sum(self.cut.sizes) if self.cut.sizes else extent * self.group.size
        return plan_chunks(axis, extent, self.cut, self.group.size, rank, most), extent


def product(x: Tensor, y: Tensor, split: Split) -> Tensor:
    """`x @ y`, differentiable. The operands have one dtype; see `autocast`."""
    if split.group._planned:
        return _finish(compose(x, y, split), split)
    if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
        return _differentiable(x, y, None, split, OUT)
    pairs.refuse_forward_mode(x, y)
    return _finish(_contract((x, y, None), split, (OUT,))[OUT], split)


def _finish(out: Tensor, split: Split) -> Tensor:
    return out if split.then is None else pairs.call(split.then[0], out, split.group, split.then[1])


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Cast a product's operands as autocast would. Inside a Function that would break the backward pass."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    kind = tensors[0].device.type
    if hasattr(torch, "get_autocast_dtype"):
        on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if on else None
    elif kind == "cpu":
        dtype = torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    else:
        dtype = torch.get_autocast_gpu_dtype() if kind == "cuda" and torch.is_autocast_enabled() else None
    eligible = [dtype is not None and t.is_floating_point() and t.dtype != torch.float64 for t in tensors]
    return tuple(t.to(dtype) if cast else t for t, cast in zip(tensors, eligible))


def compose(x: Tensor, y: Tensor, split: Split) -> Tensor:
    """The product as a plain composition of collectives: what `_Product` means, and what the IPU runs."""
    group, whole, axes = split.group, split.whole, AXES[split.whole]
    terms = []
    for chunk in split.chunks((x, y, None), split.num_chunks)[0]:
        operands = [take(t, axes[r], [chunk.held] if r == whole else chunk.spans) for r, t in enumerate((x, y))]
        if whole != OUT:
            operands[whole] = pairs.spread(operands[whole], group, chunk.cut)
        term = operands[X] @ operands[Y]
        terms.append(pairs.total(term, group, chunk.cut) if whole == OUT else term)
    if len(terms) == 1:
        return terms[0]
    if whole == OUT:
        return torch.cat(terms, -2)
    wide = [term.to(WIDER.get(x.dtype, x.dtype)) for term in terms]
    return sum(wide[1:], wide[0]).to(x.dtype)


class _Product(torch.autograd.Function):
    """Computes tensor `role` from the other two, and saves just those shards."""

    @staticmethod
    def forward(ctx: Any, x: Tensor | None, y: Tensor | None, g: Tensor | None, split: Split, role: int) -> Tensor:
        ctx.split, ctx.role = split, role
        ctx.save_for_backward(x, y, g)
        return _finish(_contract((x, y, g), split, (role,))[role], split)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _backward(ctx, grad)


_differentiable: Callable[..., Tensor] = _Product.apply


@eager
def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    tensors, split = list(ctx.saved_tensors), ctx.split
    if split.then is not None:
        name, group, cuts = pairs.partner_of(split.then[0], split.group, split.then[1])
        grad, split = pairs.call(name, grad, group, cuts), Split(*split[:-1])
    tensors[ctx.role] = grad
    wanted = [role for role in (X, Y, OUT) if ctx.needs_input_grad[role]]
    if torch.is_grad_enabled():  # create_graph
        grads = {r: _differentiable(*tensors[:r], None, *tensors[r + 1 :], split, r) for r in wanted}
    else:
        grads = _contract(tensors, split, wanted)
    return grads.get(X), grads.get(Y), grads.get(OUT), None, None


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
    a, b = _factors(tensors, role)
    if total is None:
        y = tensors[Y]
        # Give a transposed weight's gradient that weight's layout, or autograd copies it.
        return (b.mT @ a.mT).mT if role == Y and y is not None and y.stride(0) < y.stride(1) else a @ b
    if total.dtype != a.dtype and not a.is_cpu:  # there, a float32 product would be several times slower
        return total.add_(a @ b)
    total.flatten(0, -2).addmm_(a.flatten(0, -2).to(total.dtype), b.to(total.dtype))
    return total


def _contract(tensors: Tensors, split: Split, wanted: Sequence[int]) -> dict[int, Tensor]:
    """The `wanted` tensors, each from the other two. A transfer starts before the product that hides it."""
    group, whole, cut, most, _ = split
    local = [role for role in wanted if role != whole]
    gathering, reducing = bool(local) and cut is not None, whole in wanted
    if most > 1 and (gathering or reducing):
        chunks, extent = split.chunks(tensors, most)
        if len(chunks) > 1:
            kind = _given(tensors, (wanted[0] + 1) % 3).device.type
            # Chunks must add up in the operands' own dtype, also if backward is called under autocast.
            with torch.autocast(kind, enabled=False) if kind in ("cpu", "cuda") else nullcontext():
                return _contract_in_chunks(tensors, split, wanted, chunks, extent)

    gathered = _start_gather(_given(tensors, whole), group, cut) if gathering else None
    reduced = _start_reduce(_multiply(tensors, whole), group, cut) if reducing else None
    if gathered is not None:
        tensors = [gathered() if role == whole else tensor for role, tensor in enumerate(tensors)]
    results = {role: _multiply(tensors, role) for role in local}
    if reduced is not None:
        results[whole] = reduced()
    return results


def _contract_in_chunks(
    tensors: Tensors, split: Split, wanted: Sequence[int], chunks: list[Chunk], extent: int
) -> dict[int, Tensor]:
    """As `_contract`, with at most two gathered chunks and two unreduced ones alive."""
    group, whole, axes = split.group, split.whole, AXES[split.whole]
    local = [role for role in wanted if role != whole]
    results: dict[int, Tensor] = {}

    def fetch(chunk: Chunk) -> Pending:
        held = take(_given(tensors, whole), axes[whole], [chunk.held])
        return (lambda: held) if chunk.cut is None else _start_gather(held, group, chunk.cut)

    def store(role: int, chunk: Chunk, piece: Tensor) -> None:
        axis = axes[role]
        assert axis is not None
        if role not in results:
            length = sum(c.held[1] for c in chunks) if role == whole else extent
            results[role] = piece.new_empty(with_extent(piece.shape, axis, length))
        put(results[role], axis, [chunk.held] if role == whole else chunk.spans, piece)

    def accumulate(role: int, pieces: Tensors) -> None:
        if role not in results:
            a, b = _factors(pieces, role)
            results[role] = a.new_zeros(*a.shape[:-1], b.shape[-1], dtype=WIDER.get(a.dtype, a.dtype))
        _multiply(pieces, role, results[role])

    arriving = fetch(chunks[0]) if local else None
    leaving: Pending | None = None
    for index, chunk in enumerate(chunks):
        pieces = [None if t is None or r == whole else take(t, axes[r], chunk.spans) for r, t in enumerate(tensors)]
        if whole in wanted:
            term = _multiply(pieces, whole)
            if leaving is not None:
                store(whole, chunks[index - 1], leaving())
            leaving = _start_reduce(term, group, chunk.cut)
            del term
        if arriving is not None:
            pieces[whole] = arriving()
            arriving = fetch(chunks[index + 1]) if index + 1 < len(chunks) else None
        for role in local:
            if axes[role] is None:
                accumulate(role, pieces)
            else:
                store(role, chunk, _multiply(pieces, role))
        del pieces
    if leaving is not None:
        store(whole, chunks[-1], leaving())
    dtype = _given(tensors, (wanted[0] + 1) % 3).dtype
    return {role: result.to(dtype) for role, result in results.items()}


def _start_gather(part: Tensor, group: Group, cut: Cut | None) -> Pending:
    return pairs.start("all_gather", part, group, (cut,))


def _start_reduce(term: Tensor, group: Group, cut: Cut | None) -> Pending:
    if cut is None:
        return pairs.start("all_reduce", term, group)
    return pairs.start("reduce_scatter", term, group, (cut,))
