"""Cross-entropy over logits whose classes are split, without gathering them."""

from __future__ import annotations

import math
from typing import Callable, Sequence

import torch
from torch import Tensor

from ..collectives.compat import compilable
from ..collectives.compat_poptorch import tracing_executor
from ..collectives.cuts import WIDER
from ..collectives.errors import ShardTypeError, ShardValueError
from ..collectives.functions import check_tensors
from ..collectives.group import ActiveGroup
from ..collectives.membership import Replicas, resolve
from ..collectives.pairs import ALL_REDUCE, MAXIMUM
from ..compat.torch import is_any_autocast_enabled
from ..layout.placements import chunk_sizes
from ..layout.sections import Sections
from .layers import ColumnParallelLinear, check_range, own_indices


@compilable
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
    group = resolve(replication_factor)
    check_tensors(group, "cross_entropy", logits=logits, target=target)
    if not logits.ndim or logits.shape[:-1] != target.shape:
        problem = ShardValueError(
            f"logits of shape {tuple(logits.shape)} need their classes on dim -1 and a target of shape "
            f"{tuple(logits.shape[:-1])}, got {tuple(target.shape)}"
        )
        group.refuse("cross_entropy", problem)
    x = logits.to(WIDER.get(logits.dtype, logits.dtype))
    targets = Targets(target, x.shape[-1], logits, group, vocab_size, ignore_index, reduction, label_smoothing, sizes)
    return targets.loss(
        targets.mask(x, -math.inf),
        x.gather(-1, targets.index.unsqueeze(-1)).squeeze(-1) if x.shape[-1] else x.sum(-1),
        lambda top: targets.mask(x - top.unsqueeze(-1)).sum(-1),
        x.dtype if is_any_autocast_enabled() else logits.dtype,
    )


class Targets:
    """The targets as a replica with `classes` of the vocabulary sees them, and the loss from its few numbers."""

    def __init__(
        self,
        target: Tensor,
        classes: int,
        anchor: Tensor,
        group: ActiveGroup,
        vocab_size: int,
        ignore_index: int,
        reduction: str,
        label_smoothing: float,
        sizes: Sequence[int] | None = None,
    ) -> None:
        if reduction not in ("mean", "sum", "none") or not 0 <= label_smoothing <= 1:
            raise ShardValueError(
                "reduction must be 'mean', 'sum' or 'none', and label_smoothing from 0 to 1; "
                f"got {reduction!r} and {label_smoothing}"
            )
        if target.is_floating_point():
            raise ShardTypeError(f"target must hold class indices, got {target.dtype}; cast it with .long()")
        self._group, self._vocab_size, self._reduction, self._smoothing = group, vocab_size, reduction, label_smoothing
        self._counted, self._anchor, target = target != ignore_index, anchor, target.long()
        self.padding: Sections | None = None
        if group.is_traced:  # all replicas have one shape, so some may hold padding
            shares = Sections(-1, [tuple(sizes or _usual_sizes(vocab_size, group.size))], one_shape=True)
            _check_shares((classes,) * group.size, shares.sizes, shares.sections[0], vocab_size, sizes)
            self.index, self._mine = own_indices(target, shares.sections[0], anchor, group)
            self.padding = shares if shares.padded else None
        else:
            known = target.masked_fill(~self._counted, 0)
            local = target - group.on_host(_first_class, known, classes, vocab_size, *(sizes or ()))
            self._mine = (local >= 0) & (local < classes)
            self.index = local.masked_fill(~self._mine, 0)

    def mask(self, x: Tensor, fill: float = 0.0) -> Tensor:
        """`x`, which has this replica's classes last, with `fill` in any padding."""
        return x if self.padding is None else self.padding.mask(x, self._anchor, self._group, fill)

    def loss(self, scores: Tensor, picked: Tensor, summed: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
        """The loss. The local logits have the logsumexp of `scores`, and `picked` at `index`.

        `summed(top)` is their sum, once `top` is subtracted from each.
        """
        group, counted, smoothing = self._group, self._counted, self._smoothing
        own_top = scores.detach().max(-1).values if scores.shape[-1] else torch.full_like(picked.detach(), -math.inf)
        top = group.run(MAXIMUM, own_top)
        terms = [(scores - top.unsqueeze(-1)).exp_().sum(-1), (picked - top).masked_fill(~(self._mine & counted), 0)]
        totals = group.run(ALL_REDUCE, torch.stack([*terms, summed(top)] if smoothing else terms))

        loss = totals[0].log() - (1 - smoothing) * totals[1]
        if smoothing:
            loss = loss - smoothing / self._vocab_size * totals[2]
        loss = loss.masked_fill(~counted, 0)
        if self._reduction != "none":
            loss = loss.sum() / counted.sum() if self._reduction == "mean" else loss.sum()
        return loss.to(dtype)


def _usual_sizes(vocab_size: int, members: int) -> tuple[int, ...]:
    """How `Vocab` splits the classes, unless a layer of the traced model may have split them otherwise."""
    usual, executor = tuple(chunk_sizes(vocab_size, members)), tracing_executor()
    for layer in executor.model.modules() if executor is not None else ():
        is_split = isinstance(layer, ColumnParallelLinear) and not layer.gather_output
        if is_split and layer.out_features == vocab_size and layer.shares.sections != (usual,):
            raise ShardValueError(
                f"a column layer splits {vocab_size} features as {layer.shares.sections[0]}, where Vocab has {usual}, "
                "and the IPU cannot see which the padded logits have; pass sizes=, or split the layer with Vocab"
            )
    return usual


def _first_class(group: ActiveGroup, target: Tensor, classes: int, vocab_size: int, *sizes: int) -> int:
    widths = tuple(group.exchange(classes))
    _check_shares(widths, sizes or widths, sizes or widths, vocab_size, sizes)
    check_range(target, vocab_size, "cross_entropy got target", group)
    return sum(widths[: group.rank])


def _check_shares(
    widths: Sequence[int], expected: Sequence[int], real: Sequence[int], vocab_size: int, sizes: Sequence[int] | None
) -> None:
    if widths != expected or sum(real) != vocab_size:
        raise ShardValueError(
            f"the replicas' logits have {widths} classes, which does not fit vocab_size={vocab_size}"
            f"{f' in sizes {sizes}' if sizes else ''}; pass local logits, not gathered ones, and the whole size"
        )
