"""Linear layers that read one input and split their outputs, such as q, k and v, with the transfers of one.

    forward    x -> enter -> whole -+-> @ Wq      backward   the three terms of d whole are added locally,
                                    +-> @ Wk                 and `enter` sums them over the replicas,
                                    +-> @ Wv                 behind the product that gives d Wq

`whole` is `x` itself, or `x` gathered if the replicas share its sequence. Only the shard is saved for backward,
which gathers it once more for all the layers. The nodes of the graph meet in that of `enter`.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Tuple

import torch
from torch import Tensor

from ..collectives.compat import backward_pass_id, eager, is_compiling
from ..collectives.compile.graphs import in_graph
from ..collectives.cuts import Cut
from ..collectives.group import ActiveGroup, Pending, check_graph_thread, forward_thread, note_crossing, note_node
from ..collectives.pairs import entering, summing
from ..compat.torch import not_a_view
from .kernel import linear, matmul, weight_gradient
from .product import has_wide_terms, is_slight, wide_term

Pair = Tuple[Tensor, Tensor]


def sibling_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, whole: Tensor | None, group: ActiveGroup, cut: Cut | None
) -> Pair:
    """This replica's features of a linear layer, and the `whole` to pass for the next one. The first passes None."""
    if is_compiling():
        return in_graph(sibling_linear, x, weight, bias, whole, group, cut)
    if group.is_traced or (cut is None and is_slight(x.numel(), x, group)):
        whole = group.run(entering(cut), x) if whole is None else whole
        return linear(whole, weight, bias), whole
    if whole is None:
        whole, weight = _Enter.apply(x, weight, group, cut)  # type: ignore[no-untyped-call]
    return _Sibling.apply(whole, weight, bias, x, group, cut), whole  # type: ignore[no-untyped-call]


class _Enter(torch.autograd.Function):
    """Passes the first layer's weight through, so as to compute its gradient while the sum is on its way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: ActiveGroup, cut: Cut | None) -> Pair:
        ctx.cut, ctx.thread = cut, forward_thread(x, group)
        note_node(ctx, group, (0,) if cut is None else ())
        ctx.gathered, ctx.put_off = None, {}  # the layers fill these; the second by backward pass
        whole = x.detach() if cut is None else group.move(entering(cut), x)
        is_wide = ctx.needs_input_grad[0] and has_wide_terms(x, group)  # so that autograd adds the terms in float32
        outputs = whole.float() if is_wide else whole, weight.detach()
        ctx.mark_non_differentiable(*(out for out, wanted in zip(outputs, ctx.needs_input_grad) if not wanted))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @eager
    def backward(ctx: Any, d_whole: Tensor | None, d_weight: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            check_graph_thread(ctx.thread, ctx.group)
        if d_whole is not None:
            note_crossing(ctx, ctx.group)
        put_off, ctx.put_off, ctx.gathered = ctx.put_off.get(backward_pass_id()), {}, None
        if d_whole is None or torch.is_grad_enabled():  # create_graph
            d_x: Pending | None = None if d_whole is None else partial(ctx.group.run, summing(ctx.cut), d_whole)
        else:
            d_x = ctx.group.start(summing(ctx.cut), d_whole, is_spare=True)
        if put_off is not None:
            d_weight = put_off() if d_weight is None else d_weight + put_off()
        return d_x and d_x(), d_weight, None, None


class _Sibling(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, whole: Tensor, weight: Tensor, bias: Tensor | None, x: Tensor, group: ActiveGroup, cut: Cut | None
    ) -> Tensor:
        ctx.cut, ctx.entry, ctx.thread = cut, whole.grad_fn, forward_thread(x, group)
        note_node(ctx, group, (2 if bias is None else 3,))  # `x` gets no gradient from here
        ctx.is_first = whole.grad_fn is not None and weight.grad_fn is whole.grad_fn
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.is_wide = whole.dtype is torch.float32 and x.dtype is torch.float16
        return not_a_view(linear(whole.to(x.dtype), weight, bias))

    @staticmethod
    @eager
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), wanted, entry = ctx.saved_tensors, ctx.needs_input_grad, ctx.entry
        group, cut, whole, arriving = ctx.group, ctx.cut, x, None
        if wanted[1] and torch.is_grad_enabled():  # create_graph
            check_graph_thread(ctx.thread, group)
            whole = group.run(entering(cut), x)
        elif wanted[1] and cut is not None:
            whole = None if entry is None else entry.gathered
            arriving = group.start(entering(cut), x) if whole is None else None
        multiply = wide_term if ctx.is_wide else matmul
        d_whole = multiply(grad, weight.conj()) if wanted[0] else None  # [..., own out] @ [own out, in]
        if arriving is not None:
            whole = arriving()
            if entry is not None:
                entry.gathered = whole
        d_weight = None
        if wanted[1] and ctx.is_first and not torch.is_grad_enabled():
            entry.put_off[backward_pass_id()] = partial(weight_gradient, grad, whole, weight.detach())
        elif wanted[1]:
            d_weight = weight_gradient(grad, whole, weight)
        return d_whole, d_weight, grad.sum_to_size(len(weight)) if wanted[2] else None, None, None, None
