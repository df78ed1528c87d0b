"""Why the parts of a batch may not give its result, and how all replicas come to raise that together."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from ...collectives.errors import ShardValueError

Exchange = Callable[[Any], Sequence[Any]]  # gives every data replica's value

BRANCHES = "is computed in different ways in different parts. If a count may be 0, keep it a tensor, and clamp it"
WEIGH_IT = (
    "For the weighted mean of the parts, as DistributedDataParallel gives, pass loss_weight=, a function of one part's "
    "arguments that gives its weight"
)


class CannotCombine(Exception):
    """One replica has found that a value of the whole batch cannot be had from its parts. The text says why."""


class MixesRows(CannotCombine):
    """That is because rows depend on each other."""


class OtherBranch(Exception):
    """A call has not computed its result in the way that a trial did."""


class Refusal(ShardValueError):
    """What the user gets for `CannotCombine`. All replicas of the step raise it together."""

    @classmethod
    def of(cls, problem: object, way_out: str = WEIGH_IT) -> Refusal:
        """With the whole message."""
        return cls(f"the parts of this batch cannot give the whole batch's result: {problem}. {way_out}")


def exchange_or_refuse(exchange: Exchange, compute: Callable[[], Any], way_out: str = WEIGH_IT) -> list[Any]:
    """Every data replica's `compute()`. If that raises `CannotCombine` on one, all raise a `Refusal`."""
    try:
        mine = [None, compute()]
    except CannotCombine as error:
        mine = [str(error), None]
    problems, values = zip(*exchange(mine))
    if problem := next(filter(None, problems), None):
        raise Refusal.of(problem, way_out)
    return list(values)
