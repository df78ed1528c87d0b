"""Weighs the data replicas' batches of one round, as parts of the batch that one process would get."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, NamedTuple, Sequence

from torch import Tensor

from ..collectives.errors import ShardValueError
from ..training.weighting import Tape, check_weight, divisor_of

Exchange = Callable[[Any], Sequence[Any]]  # gives every data replica's value


class Rule(NamedTuple):
    """How a trainer weighs its parts."""

    exchange: Exchange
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

        self.rows, self.share, self._exchange = rows, share, rule.exchange
        self._is_settled, self._rows = share is not None and rule.follows_labels, find_batch_size(batch) or 1
        self._weight = None if rule.loss_weight is None or rows == 0 else rule.loss_weight(**batch)
        self.watching: Any = nullcontext() if self._is_settled or rule.loss_weight else Tape()

    def weigh(self, loss: Tensor) -> float:
        """The share: by `loss_weight`, the loss's own divisor, the labels or the rows. All data replicas call this."""
        if not self._is_settled:
            if isinstance(self.watching, Tape):
                own = divisor_of(self.watching.node_of(loss))
            else:
                own = None if self._weight is None else check_weight("loss_weight's result", self._weight)
            mine = [0, 0, 0] if self.rows == 0 else [own, self.share, self.rows or self._rows]
            amount, amounts = next(each for each in zip(mine, zip(*self._exchange(mine))) if None not in each[1])
            self.share, self._is_settled, self.watching = (amount or 0) / (sum(amounts) or 1), True, nullcontext()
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
