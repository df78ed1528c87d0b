"""The backward passes of one training step, over the parts of its batch.

A part's gradient should be scaled by the loss's slopes at the whole batch's sums, which are known only after the last
forward pass. So earlier passes use a guess at those slopes, and one factor, the *share*, mends them all at the end.
The last pass waits for the true slopes. With one part on each replica, any formula is therefore exact.

If gradients pass between data replicas in backward, those are *tied*: all use one guess, and all run every pass.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from torch import Tensor

from .backward import run_backward, seeds_of
from .formula import Formula, as_double
from .pattern import Unclear
from .weighting import Refusal, Slopes, Told, add_up, ratio_of, slopes_at

LOSS = "the loss"
_UNEQUAL = (
    "the loss has several terms, whose weights are known only after the last micro-batch. Use accumulation_steps=1, "
    "or, for means over different counts, divide each sum by the whole batch's count, passed as a 0-d tensor"
)


class Part(NamedTuple):
    """One forward pass."""

    loss: Tensor
    formula: Formula | None
    told: Told | None  # None if it has no rows of the batch
    is_tied: bool
    fraction: float  # of the batch's rows


class Accumulation:
    """One step's.

    Args:
        exchange: gives every data replica's value.
        rescale: multiplies the gradients so far.
    """

    def __init__(
        self, exchange: Callable[[Any], list[Any]], size: int, steps: int, is_wrapped: bool, rescale: Callable[..., Any]
    ) -> None:
        self._exchange, self._size, self._steps = exchange, size, steps
        self._is_wrapped, self._rescale = is_wrapped, rescale
        self.last: Part | None = None  # whose backward pass has yet to run
        self._told: list[Told] = []
        self._formulas: dict[int, Formula] = {}
        self._guesses: dict[int, Slopes] = {}  # by a formula's key
        self._used: set[tuple[int, int]] = set()  # the keys and places of those that a pass has used
        self._slopes: Slopes | None = None  # for the last pass, once they are settled
        self._problem: str | None = None

    def add(self, part: Part) -> None:
        """After a forward pass."""
        self.last = part
        self._told += [part.told] if part.told else []
        if (formula := part.formula) is not None:
            self._formulas.setdefault(formula.key, formula)
            if self._steps > 1 and part.told and formula.key not in self._guesses:
                self._guesses[formula.key] = self._guess(formula, part.fraction)
        if part.is_tied and self._steps > 1:
            self._agree()

    def _guess(self, formula: Formula, fraction: float) -> Slopes:
        """As if all rows were like this part's."""
        slopes = slopes_at(formula, formula.scaled(1 / fraction, formula.amounts))[1]
        return {
            place: (x * self._size).nan_to_num(1, 1, 1) for place, x in slopes.items() if formula.leaves[place].is_sum
        }

    def _agree(self) -> None:
        """Take the first replica's guesses, and scale what earlier passes have done with others."""
        mine = [[key, [[place, x.tolist()] for place, x in each.items()]] for key, each in self._guesses.items()]
        own, told = self._guesses, [each for theirs in self._exchange(mine)[::-1] for each in theirs]
        self._guesses = {key: {place: as_double(x) for place, x in slopes} for key, slopes in told}
        for key in {key for key, _ in self._used}:
            ratio = ratio_of(self._guesses[key], {place: own[key][place] for each, place in self._used if each == key})
            self._problem = self._problem or (_UNEQUAL if ratio is None else None)
            self._rescale(ratio or 1)

    def backward(self) -> None:
        """Run the last part's backward pass, if it has not run."""
        part, self.last = self.last, None
        if part is not None:
            formula, slopes = part.formula, self._slopes
            if slopes is None and formula is not None and part.told:
                slopes = self._guesses[formula.key]
                self._used.update((formula.key, place) for place, x in seeds_of(formula, slopes).items() if x.any())
            run_backward(part.loss, formula, slopes or {}, part.is_tied, self._is_wrapped)

    def settle(self, extra: Any) -> tuple[float, float, list[Any]]:
        """After the last forward pass: the whole batch's loss, the share, and every data replica's `extra`."""
        last_key = self.last.formula.key if self.last and self.last.formula else None
        told, used, last_keys, extras = zip(*self._exchange([self._told, sorted(self._used), last_key, extra]))
        mine: Any = None
        self._slopes = {}
        try:
            if self._problem:
                raise Unclear(self._problem)
            if whole := add_up([Told(*each) for theirs in told for each in theirs], self._formulas.values(), LOSS):
                places = {place for theirs in used for key, place in theirs if key == whole[0].key}
                mine = self._settle(*whole, places, last_keys.count(whole[0].key))
        except Unclear as error:
            mine = str(error)
        results = [each for each in self._exchange(mine) if each is not None] if self._size > 1 else [mine]
        if problem := next((each for each in results if isinstance(each, str)), None):
            raise Refusal.of(problem)
        loss, share = results[0] if results and results[0] else (float("nan"), 0.0)
        return loss, mine[1] if mine else share, list(extras)

    def _settle(self, formula: Formula, amounts: Any, used: set[int], holders: int) -> tuple[float, float]:
        """`holders` replicas have a last part with this formula. They share out what the parts have in common."""
        loss, slopes = slopes_at(formula, amounts)
        slopes = {place: x.nan_to_num(0, 0, 0) for place, x in slopes.items()}  # of a mean over nothing
        guess = {place: x for place, x in self._guesses.get(formula.key, {}).items() if place in used}
        share = ratio_of(slopes, guess) if guess else 1 / self._size
        waiting = {place for place, x in slopes.items() if formula.leaves[place].is_trained and x.any()}
        if share is None or (waiting and not share) or not (holders or all(formula.leaves[p].is_sum for p in waiting)):
            raise Unclear(_UNEQUAL)
        if share and self.last and self.last.formula and self.last.formula.key == formula.key:
            counts = bool(self.last.told)
            self._slopes = {
                place: x / share * (counts if formula.leaves[place].is_sum else 1 / holders)
                for place, x in slopes.items()
            }
        return loss, share
