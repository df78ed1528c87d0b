"""Cross-entropy over logits whose classes are split, without gathering them."""

from __future__ import annotations

import math
from contextvars import ContextVar
from typing import Callable, Sequence

import torch
from torch import Tensor

from ..collectives.compat import eager, is_any_autocast_enabled
from ..collectives.cuts import WIDER
from ..collectives.errors import ShardTypeError, ShardValueError
from ..collectives.functions import apply, check_tensor
from ..collectives.group import ActiveGroup
from ..collectives.membership import Replicas, resolve
from ..collectives.pairs import ALL_REDUCE, MAXIMUM
from ..layout.placements import chunk_sizes
from ..layout.sections import Sections
from .layers import check_range, own_indices

# Is told each loss and, for a mean, its count. A step weights the parts of a batch by that.
on_loss: ContextVar[Callable[[Tensor, Tensor | None], None] | None] = ContextVar("on_loss", default=None)


@eager
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    replication_factor: Replicas,
    *,
    vocab_size: int,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """`F.cross_entropy` of this replica's `logits`, `(..., its classes)`, and the replicated `target`, `(...)`.

    The loss is replicated. Replicas hold consecutive classes, in shares of any size. The IPU pads these and
    so cannot see their `sizes`: pass them there if they are not those of `Shard`.

    >>> def loss(group):
    ...     logits = torch.tensor([[0.0, 1.0]]) + 2 * group.rank
    ...     return round(ps.nn.cross_entropy(logits, torch.tensor([3]), group, vocab_size=4).item(), 4)
    >>> ps.run_replicas(loss, 2)
    [0.4402, 0.4402]
    """
    check_tensor(logits, "logits")
    check_tensor(target, "target")
    group = resolve(replication_factor)
    if reduction not in ("mean", "sum", "none") or not 0 <= label_smoothing <= 1:
        raise ShardValueError(
            "reduction must be 'mean', 'sum' or 'none', and label_smoothing from 0 to 1; "
            f"got {reduction!r} and {label_smoothing}"
        )
    if target.is_floating_point():
        raise ShardTypeError(f"target must hold class indices, got {target.dtype}; cast it with .long()")
    if not logits.ndim or logits.shape[:-1] != target.shape:
        raise ShardValueError(
            f"logits of shape {tuple(logits.shape)} need their classes on dim -1 and a target of shape "
            f"{tuple(logits.shape[:-1])}, got {tuple(target.shape)}"
        )
    shares, counted = _shares(logits.shape[-1], group, vocab_size, sizes), target != ignore_index
    target = target.long()
    check_range(target.masked_fill(~counted, 0), vocab_size, "cross_entropy got target", group)

    x = logits.to(WIDER.get(logits.dtype, logits.dtype))
    classes = shares.mask(x, logits, group, -math.inf)
    index, mine = own_indices(target, shares.sections[0], logits, group)
    if x.shape[-1]:
        top = group.run(MAXIMUM, classes.detach().max(-1).values)
        picked = x.gather(-1, index.unsqueeze(-1)).squeeze(-1)
    else:
        top, picked = group.run(MAXIMUM, x.new_full(target.shape, -math.inf)), x.sum(-1)
    terms = [(classes - top.unsqueeze(-1)).exp_().sum(-1), (picked - top).masked_fill(~(mine & counted), 0)]
    if label_smoothing:
        terms.append(shares.mask(x - top.unsqueeze(-1), logits, group).sum(-1))
    totals = apply(ALL_REDUCE, torch.stack(terms), group)

    loss = totals[0].log() - (1 - label_smoothing) * totals[1]
    if label_smoothing:
        loss = loss - label_smoothing / vocab_size * totals[2]
    loss = loss.masked_fill(~counted, 0)
    if reduction != "none":
        loss = loss.sum() / counted.sum() if reduction == "mean" else loss.sum()
    loss = loss if is_any_autocast_enabled() else loss.to(logits.dtype)
    if (listener := on_loss.get()) is not None:
        listener(loss, counted.sum() if reduction == "mean" else None)
    return loss


def _shares(width: int, group: ActiveGroup, vocab_size: int, sizes: Sequence[int] | None) -> Sections:
    widths, padded = tuple(group.exchange(width)), group.is_traced
    real = tuple(sizes or (chunk_sizes(vocab_size, group.size) if padded else widths))
    shares = Sections(-1, [real], one_shape=padded)
    if shares.sizes != widths or sum(real) != vocab_size:
        raise ShardValueError(
            f"the replicas' logits have {widths} classes, which does not fit vocab_size={vocab_size}"
            f"{f' in sizes {sizes}' if sizes else ''}; pass local logits, not gathered ones, and the whole size"
        )
    return shares
