"""Weighs the data replicas' batches of one round, as parts of the batch that one process would get."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, NamedTuple, Sequence

from torch import Tensor

from ..collectives.errors import ShardValueError
from ..training.batches import Batch
from ..training.weighting import Scale, Total

Exchange = Callable[[Any], Sequence[Any]]  # gives every data replica's value


class Rule(NamedTuple):
    """How a trainer weighs its parts."""

    exchange: Exchange
    total: Total
    loss_weight: Callable[..., Any] | None
    follows_labels: bool  # whether the loss is known to be a mean over the labels that Trainer counts


class Part:
    """This replica's batch of one round.

    Attributes:
        rows: 0 for a stand-in, and None if its loader does not say.
        share: of the count that the round's loss is a mean over. Until `weigh`, that of the labels, or None.
        watching: the block in which the loss must be computed.
    """

    def __init__(self, batch: Any, rows: int | None, share: float | None, rule: Rule) -> None:
        from transformers.trainer_pt_utils import find_batch_size

        self.rows, self.share, self._rule, self._scale = rows, share, rule, None
        self.watching: Any = nullcontext()
        if share is None or not rule.follows_labels:
            known = (find_batch_size(batch) or 1) if rows is None else rows
            self._scale = Scale(Batch((), dict(batch)), known, rule.loss_weight, is_whole_batch=False)
            self.watching = self._scale.watching

    def weigh(self, loss: Tensor | None) -> float:
        """The share, from what the loss turns out to be a mean over. All data replicas must call this."""
        if self._scale is not None:
            weight, self._scale = self._scale.weigh(loss, None), None
            is_unclear = weight.labels is None or bool(weight.doubt)
            if self.share is not None and is_unclear and self._rule.loss_weight is None:  # so go by the labels
                weight = weight._replace(amount=self.share, labels=self.share, doubt=weight.doubt or "if uneven")
            weights = self._rule.exchange(None if self.rows == 0 else list(weight))
            self.share = weight.amount / (self._rule.total(list(filter(None, weights)), "the loss") or 1)
        return self.share or 0.0


def shares_of(counts: list[int | None], exchange: Exchange) -> tuple[list[float | None], int | None]:
    """This replica's share of each round's labels, and the count of all. None where Trainer counts none."""
    told = exchange(counts)
    if len(set(map(len, told))) > 1:
        raise ShardValueError(
            "the data replicas' loaders end at different batches; give all the same dataset, and let a callback stop "
            "all of them alike"
        )
    totals = [None if None in each else sum(each) for each in zip(*told)]
    shares = [count / total if count is not None and total else None for count, total in zip(counts, totals)]
    known = [total for total in totals if total is not None]
    return [1.0] * len(counts) if len(told) == 1 else shares, sum(known) if known and None not in totals else None
