"""Weighs the data replicas' batches of one round, as parts of the batch that one process would get."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, Sequence

from torch import Tensor

from ..collectives.errors import ShardValueError
from ..training.batches import Batch
from ..training.weighting import Scale

Exchange = Callable[[Any], Sequence[Any]]  # gives every data replica's value


class Part:
    """This replica's batch of one round.

    Attributes:
        rows: 0 for a stand-in, and None if its loader does not say.
        share: of the count that the round's loss is a mean over. None until `weigh`, unless the labels tell.
        watching: the block in which the loss must be computed.
    """

    def __init__(self, batch: Any, rows: int | None, share: float | None, exchange: Exchange) -> None:
        from transformers.trainer_pt_utils import find_batch_size

        self.rows, self.share, self._exchange = rows, share, exchange
        self.watching: Any = nullcontext()
        if share is None:
            known = (find_batch_size(batch) or 1) if rows is None else rows
            self._scale = Scale(Batch((), dict(batch)), known, None, is_whole_batch=False)
            self.watching = self._scale.watching

    @property
    def counts(self) -> bool:
        """Whether it may add to the round's loss."""
        return self.rows != 0 and self.share != 0

    def weigh(self, loss: Tensor | None) -> float:
        """The share, from what the loss turns out to be a mean over. All data replicas must call this."""
        if self.share is None:
            amount = self._scale.weigh(loss, None).amount
            self.share = amount / (sum(self._exchange(amount)) or 1)
        return self.share


def shares_of(counts: list[int | None], exchange: Exchange) -> tuple[list[float | None], int | None]:
    """This replica's share of each round's labels, and the count of all. None where Trainer counts none."""
    told = exchange(counts)
    if len(set(map(len, told))) > 1:
        raise ShardValueError("the data replicas' loaders end at different batches; give all the same dataset")
    totals = [None if None in each else sum(each) for each in zip(*told)]
    shares = [count / total if count is not None and total else None for count, total in zip(counts, totals)]
    known = [total for total in totals if total is not None]
    return [1.0] * len(counts) if len(told) == 1 else shares, sum(known) if known and None not in totals else None
