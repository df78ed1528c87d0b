"""The output layer and its cross-entropy together, a few classes at a time, so that the logits never exist whole.

All that the loss needs of a replica's logits are three numbers for each token. Forward keeps just those, and
backward computes each chunk of logits again, unless there is only one:

    logits = hidden @ weight[chunk].T      [tokens, width] @ [width, chunk] -> [tokens, chunk]
    summary                                their logsumexp, the target's logit, and their sum: [tokens] each
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..collectives.compat import compilable, eager, is_compiling
from ..collectives.compile.graphs import in_graph
from ..collectives.cuts import WIDER
from ..collectives.errors import ShardTypeError, ShardValueError
from ..collectives.functions import check_tensors
from ..collectives.membership import Replicas, resolve
from ..collectives.pairs import FAN_OUT
from ..parameters.split import to_local
from ..sharded.kernel import linear, matmul, weight_gradient
from ..sharded.overlap import Later, overlaps
from ..sharded.product import autocast, without_autocast
from ..sharded.siblings import fan_out
from .activations import gathered
from .loss import Targets, cross_entropy

CHUNK_ELEMENTS = 1 << 21  # of logits; a GPU takes 16 times as many, to stay busy
FEWEST_CLASSES = 128  # in a chunk, since a narrower product is slow


@compilable
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    replication_factor: Replicas,
    *,
    vocab_size: int,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.cross_entropy` of `F.linear(hidden, weight, bias)`, without the memory for its logits.

    `hidden`, `(..., width)`, and `target`, `(...)`, are replicated, and so is the loss. `weight` and `bias` are
    this replica's rows: consecutive classes, in shares of any size, or a column layer's own. The loss of 16-bit
    inputs is float32.

    >>> def loss(group):
    ...     weight = torch.tensor([[0.0], [1.0]]) + 2 * group.rank
    ...     return ps.nn.linear_cross_entropy(torch.ones(1, 1), weight, torch.tensor([3]), group, vocab_size=4)
    >>> ps.run_replicas(loss, 2)
    [tensor(0.4402), tensor(0.4402)]
    """
    hidden, weight, bias = gathered(hidden), to_local(weight), None if bias is None else to_local(bias)
    given = {"hidden": hidden, "weight": weight, "target": target, **({} if bias is None else {"bias": bias})}
    check_tensors(group := resolve(replication_factor), "linear_cross_entropy", **given)
    hidden, weight = autocast(hidden, weight)
    problem = None
    if hidden.shape[:-1] != target.shape or not hidden.ndim:  # without the shards' shapes, so that replicas agree
        problem = f"got hidden {tuple(hidden.shape)} and target {tuple(target.shape)}, but needs (..., width) and (...)"
    elif weight.shape[1:] != hidden.shape[-1:] or (bias is not None and bias.shape != weight.shape[:1]):
        shapes = ", ".join(f"{name} {tuple(value.shape)}" for name, value in given.items())
        problem = f"got {shapes}, but needs (..., width), (own classes, width), (...) and any bias (own classes,)"
    if problem is not None:
        group.refuse("linear_cross_entropy", ShardValueError(problem))
    if hidden.dtype != weight.dtype:
        raise ShardTypeError(f"hidden is {hidden.dtype} but weight is {weight.dtype}; cast one of them")
    bias, later = None if bias is None else bias.to(weight.dtype), None
    if overlaps(group, hidden) and group.needs_gradient(hidden) and weight.requires_grad:
        awaited, later = Later(), Later()
        hidden, weight = awaited.alias(hidden), later.alias(weight)
        hidden = fan_out(hidden, group, awaited)
    else:
        hidden = group.run(FAN_OUT, hidden)
    options: Any = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    targets = Targets(target, len(weight), weight, group, vocab_size, **options)
    if group.is_traced:  # there a Function has no backward, and padding must be masked in the logits themselves
        return cross_entropy(F.linear(hidden, weight, bias), target, group, vocab_size=vocab_size, **options)
    flat = hidden.reshape(target.numel(), weight.shape[1])
    summary = _summary(flat, weight, bias, targets.index.flatten(), bool(label_smoothing), later)
    logsumexp, picked, summed = (each.view(target.shape) for each in summary)
    return targets.loss(logsumexp.unsqueeze(-1), picked, lambda top: summed - len(weight) * top, logsumexp.dtype)


def _summary(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor, summing: bool, later: Later | None = None
) -> tuple[Tensor, ...]:
    if is_compiling():
        return in_graph(_summary, hidden, weight, bias, index, summing)
    return _Summary.apply(hidden, weight, bias, index, summing, later)  # type: ignore[no-any-return, no-untyped-call]


def _chunks(hidden: Tensor, classes: int) -> list[slice]:
    step = max(FEWEST_CLASSES, CHUNK_ELEMENTS * (1 if hidden.is_cpu else 16) // max(1, len(hidden)))
    return [slice(start, min(start + step, classes)) for start in range(0, classes, step)]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk: slice) -> Tensor:
    logits = linear(hidden, weight[chunk], None if bias is None else bias[chunk])
    return logits.to(WIDER.get(hidden.dtype, hidden.dtype))


def _places(index: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the chunk, or any other where it lies outside; and whether it lies inside."""
    column = (index - chunk.start).clamp(0, chunk.stop - chunk.start - 1)
    return column.unsqueeze(-1), column + chunk.start == index


class _Summary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor, summing: bool, later: Later | None
    ) -> Any:
        picked = summed = hidden.new_zeros(len(hidden), dtype=WIDER.get(hidden.dtype))
        logsumexp = torch.full_like(picked, torch.finfo(picked.dtype).min)  # not -inf, from which logits are subtracted
        chunks, ctx.summing, ctx.later = _chunks(hidden, len(weight)), summing, later
        for chunk in chunks:
            logits, (column, inside) = _logits(hidden, weight, bias, chunk), _places(index, chunk)
            logsumexp = torch.logaddexp(logsumexp, logits.logsumexp(-1))
            picked = torch.where(inside, logits.gather(-1, column).squeeze(-1), picked)
            summed = summed + logits.sum(-1) if summing else summed
        ctx.save_for_backward(hidden, weight, bias, index, logsumexp, logits if len(chunks) == 1 else None)
        return logsumexp, picked.clone(), summed.clone()

    @staticmethod
    @eager
    def backward(ctx: Any, d_logsumexp: Tensor, d_picked: Tensor, d_summed: Tensor) -> Any:
        hidden, weight, bias, index, logsumexp, kept = ctx.saved_tensors
        wanted, narrow = ctx.needs_input_grad, hidden.dtype
        d_hidden = torch.zeros_like(hidden, dtype=logsumexp.dtype) if wanted[0] else None
        # With no classes, an empty chunk still joins the graph that a second derivative's collectives follow.
        chunks = _chunks(hidden, len(weight)) or [slice(0, 0)]
        d_weight = torch.empty_like(weight) if wanted[1] and len(chunks) > 1 else None
        d_bias = torch.empty_like(bias) if wanted[2] else None
        with without_autocast(hidden):
            for chunk in chunks:
                column, inside = _places(index, chunk)
                if kept is None or torch.is_grad_enabled():  # the kept logits have no graph
                    softmax = _logits(hidden, weight, bias, chunk).sub_(logsumexp.unsqueeze(-1)).exp_()
                else:
                    softmax = (kept - logsumexp.unsqueeze(-1)).exp_()
                # In place, unless a second derivative needs the softmax.
                d_logits = (softmax.clone() if torch.is_grad_enabled() else softmax).mul_(d_logsumexp.unsqueeze(-1))
                d_logits.scatter_add_(-1, column[:, : chunk.stop], (d_picked * inside).unsqueeze(-1)[:, : chunk.stop])
                d_logits = (d_logits.add_(d_summed.unsqueeze(-1)) if ctx.summing else d_logits).to(narrow)
                if d_hidden is not None:
                    d_hidden += matmul(d_logits, weight[chunk])  # [tokens, chunk] @ [chunk, width]
                if wanted[1] and chunk is chunks[-1] and ctx.later is not None and not torch.is_grad_enabled():
                    ctx.later.leave(partial(_fill, d_weight, chunk, d_logits, hidden.detach(), weight.detach()))
                    d_weight = None
                elif wanted[1]:
                    d_weight = _fill(d_weight, chunk, d_logits, hidden, weight)
                if d_bias is not None:
                    d_bias[chunk] = d_logits.sum(0)
        return None if d_hidden is None else d_hidden.to(narrow), d_weight, d_bias, None, None, None


def _fill(d_weight: Tensor | None, chunk: slice, d_logits: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    """The weight's gradient with that of one more chunk. With none to fill, the chunk is all of it."""
    with without_autocast(hidden):
        if d_weight is None:
            return weight_gradient(d_logits, hidden, weight)
        d_weight[chunk] = matmul(d_logits.T, hidden)  # [chunk, tokens] @ [tokens, width]
    return d_weight
