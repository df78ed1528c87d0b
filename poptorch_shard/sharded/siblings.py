"""Linear layers that read one input and split their outputs, such as q, k and v, with the transfers of one.

    forward    x -> enter -> whole -+-> @ Wq      backward   the three terms of d whole are added locally,
                                    +-> @ Wk                 and `enter` sums them over the replicas
                                    +-> @ Wv

`whole` is `x` itself, or `x` gathered if the replicas share its sequence. Only the shard is saved for backward,
which gathers it once more for all the layers. The nodes of the graph meet in that of `enter`.

In chunks, the gather goes on behind the first layer's product. In backward the layers then leave their products to
`enter`, which sums each chunk of rows behind those of the next. See `overlap.py`.
"""

from __future__ import annotations

from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from ..collectives.compat import backward_pass_id, eager, is_compiling
from ..collectives.compile.graphs import in_graph
from ..collectives.cuts import Cut, Shape, with_extent
from ..collectives.group import ActiveGroup, Pending, check_graph_thread, forward_thread, note_crossing, note_node
from ..collectives.pairs import entering, summing
from ..compat.torch import not_a_view
from .chunks import Chunk, plan_chunks, put, take
from .kernel import linear, matmul, weight_gradient
from .overlap import Later
from .product import has_wide_terms, is_slight, wide_term

Pair = Tuple[Tensor, Tensor]


class Overlap(NamedTuple):
    """How one layer hides transfers. Only the first of the siblings needs more than `weight`."""

    num_chunks: int = 1
    input: Later | None = None  # where the sum of the input's gradient is awaited
    weight: Later | None = None  # where the weight's gradient is made


def sibling_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    whole: Tensor | None,
    group: ActiveGroup,
    cut: Cut | None,
    overlap: Overlap | None = None,
) -> Pair:
    """This replica's features of a linear layer, and the `whole` to pass for the next one. The first passes None."""
    if is_compiling():
        return in_graph(sibling_linear, x, weight, bias, whole, group, cut)
    if group.is_traced or (cut is None and is_slight(x.numel(), x, group)):
        whole = group.run(entering(cut), x) if whole is None else whole
        return linear(whole, weight, bias), whole
    overlap, product = overlap or Overlap(), None
    if whole is None:
        whole, product = _enter(x, weight.detach(), group, cut, overlap)
    return _sibling(whole, weight, bias, x, product, group, cut, overlap.weight), whole


def fan_out(x: Tensor, group: ActiveGroup, later: Later) -> Tensor:
    """As the collective of that name, for an alias of `later`, which waits for the sum of its gradient."""
    return _enter(x, None, group, None, Overlap(input=later))[0].to(x.dtype)  # type: ignore[no-any-return]


def whole_shape(x: Tensor, cut: Cut | None) -> Shape:
    """That of a tensor which the replicas hold as `cut` says."""
    if cut is None:
        return tuple(x.shape)
    assert cut.dim is not None and cut.sizes is not None
    return with_extent(x.shape, cut.dim, sum(cut.sizes))


class _Enter(torch.autograd.Function):
    """Gives `whole`, and if that arrives in chunks, its product with the first layer's `weight`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, group: ActiveGroup, cut: Cut | None, overlap: Overlap
    ) -> tuple[Tensor, Tensor | None]:
        ctx.cut, ctx.thread, ctx.later, ctx.chunks = cut, forward_thread(x, group), overlap.input, []
        note_node(ctx, group, (0,) if cut is None else ())
        ctx.gathered, ctx.factors = None, {}  # the layers fill these; the second by backward pass
        ctx.set_materialize_grads(False)
        if overlap.num_chunks > 1:
            ctx.chunks = plan_chunks(-2, whole_shape(x, cut)[-2], cut, group.size, group.rank, overlap.num_chunks)
        if cut is not None and ctx.chunks:
            whole, product = _gather_and_multiply(x, weight, group, cut, ctx.chunks)
            ctx.mark_non_differentiable(product)
        else:
            whole, product = x.detach() if cut is None else group.move(entering(cut), x), None
        ctx.is_wide = ctx.needs_input_grad[0] and has_wide_terms(x, group)  # so that autograd adds the terms in float32
        return whole.float() if ctx.is_wide else whole, product

    @staticmethod
    @eager
    def backward(ctx: Any, d_whole: Tensor | None, _: None) -> Any:
        factors, ctx.factors, ctx.gathered = ctx.factors.get(backward_pass_id()), {}, None
        others = (None,) * 4
        if torch.is_grad_enabled():
            check_graph_thread(ctx.thread, ctx.group)
        if d_whole is None and factors is None:
            return None, *others
        note_crossing(ctx, ctx.group)
        if torch.is_grad_enabled():  # create_graph
            return ctx.group.run(summing(ctx.cut), d_whole), *others
        if factors is None:
            d_x = ctx.group.start(summing(ctx.cut), d_whole, is_spare=True)
        else:
            d_x = _multiply_and_sum(factors, ctx.group, ctx.chunks, ctx.is_wide)
        if ctx.later is None:
            return d_x(), *others
        ctx.later.leave(d_x)
        return None, *others


def _gather_and_multiply(x: Tensor, weight: Tensor, group: ActiveGroup, cut: Cut, chunks: Sequence[Chunk]) -> Pair:
    arriving = [group.start(entering(chunk.cut), take(x, -2, [chunk.held])) for chunk in chunks]
    whole = x.new_empty(whole_shape(x, cut))
    product = x.new_empty(*whole.shape[:-1], len(weight))
    for chunk in chunks:
        piece = arriving.pop(0)()
        put(whole, -2, chunk.spans, piece)
        put(product, -2, chunk.spans, linear(piece, weight))
    return whole, product


def _multiply_and_sum(factors: Sequence[Pair], group: ActiveGroup, chunks: Sequence[Chunk], is_wide: bool) -> Pending:
    """Begin the sum of the input's gradient, from each layer's output gradient and weight."""
    leaving = []
    for chunk in chunks:
        terms = (_term(take(grad, -2, chunk.spans), weight, is_wide) for grad, weight in factors)
        leaving.append(group.start(summing(chunk.cut), reduce(Tensor.add_, terms), is_spare=True))
    return lambda: torch.cat([pending() for pending in leaving], -2)


def _term(grad: Tensor, weight: Tensor, is_wide: bool) -> Tensor:
    return (wide_term if is_wide else matmul)(grad, weight.conj())  # [..., own out] @ [own out, in]


class _Sibling(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        whole: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        x: Tensor,
        product: Tensor | None,
        group: ActiveGroup,
        cut: Cut | None,
        later: Later | None,
    ) -> Tensor:
        ctx.cut, ctx.entry, ctx.later, ctx.thread = cut, whole.grad_fn, later, forward_thread(x, group)
        note_node(ctx, group, (2 if bias is None else 3,))  # `x` gets no gradient from here
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        if product is not None:
            return product.detach() if bias is None else product + bias
        return not_a_view(linear(whole.to(x.dtype), weight, bias))

    @staticmethod
    @eager
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), wanted, entry = ctx.saved_tensors, ctx.needs_input_grad, ctx.entry
        makes_graph, d_whole, d_weight = torch.is_grad_enabled(), None, None
        whole = _whole_again(ctx, x) if wanted[1] else None
        if wanted[0] and entry.chunks and not makes_graph:
            entry.factors.setdefault(backward_pass_id(), []).append((grad.detach(), weight.detach()))
        elif wanted[0]:
            d_whole = _term(grad, weight, entry.is_wide)
        if whole is not None and ctx.later is not None and not makes_graph:
            ctx.later.leave(partial(_weight_gradient, grad.detach(), whole, weight.detach()))
        elif whole is not None:
            d_weight = _weight_gradient(grad, whole, weight)
        return d_whole, d_weight, grad.sum_to_size(len(weight)) if wanted[2] else None, *[None] * 5


def _whole_again(ctx: Any, x: Tensor) -> Pending:
    """The first of the siblings to need it begins the gather, for all of them."""
    group, cut, entry = ctx.group, ctx.cut, ctx.entry
    if torch.is_grad_enabled():  # create_graph
        check_graph_thread(ctx.thread, group)
        return partial(group.run, entering(cut), x)
    x = x.detach()
    if cut is None:
        return lambda: x
    if entry is None:
        return group.start(entering(cut), x)  # type: ignore[no-any-return]
    entry.gathered = entry.gathered or lru_cache(group.start(entering(cut), x))
    return entry.gathered  # type: ignore[no-any-return]


def _weight_gradient(grad: Tensor, whole: Pending, weight: Tensor) -> Tensor:
    return weight_gradient(grad, whole(), weight)


_enter: Any = _Enter.apply
_sibling: Any = _Sibling.apply
