"""The backward passes of one training step, over the parts of its batch.

A part's gradient should be scaled by the loss's slopes at the whole batch's sums, which are known only after the last
forward pass. So earlier passes use a guess at those slopes, and one factor, the *share*, mends them all at the end.
The last pass waits for the true slopes. With one part on each replica, any formula is therefore exact.

If gradients pass between data replicas in backward, those are *in lockstep*: all use one guess, and run every pass.
"""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from ...collectives.errors import ShardValueError
from ...collectives.gradient_routes import nodes_behind
from .errors import CannotCombine, Exchange, Refusal, exchange_or_refuse
from .formula import Amounts, Formula, Slopes, as_double
from .results import LOSS
from .totals import Sums, add_up, ratio_of

_UNEQUAL = (
    "the loss has several terms, whose weights are known only after the last micro-batch. Use accumulation_steps=1, "
    "or, for means over different counts, divide each sum by the whole batch's count, passed as a 0-d tensor"
)


class ForwardPass(NamedTuple):
    """That of one part."""

    loss: Tensor
    formula: Formula | None
    sums: Sums | None  # None if the part has no rows of the batch
    is_in_lockstep: bool
    fraction: float  # of the batch's rows


class Accumulation:
    """One step's. Call `add` and `backward` for each part in turn, and `settle` before the last `backward`.

    Args:
        replicas, steps: how many data replicas and micro-batches there are.
        is_wrapped: whether DDP or `fully_shard` is around the model, and waits for the gradient of the loss itself.
        rescale: multiplies the gradients so far.
    """

    def __init__(
        self, exchange: Exchange, replicas: int, steps: int, is_wrapped: bool, rescale: Callable[[float], None]
    ) -> None:
        self._exchange, self._replicas, self._steps = exchange, replicas, steps
        self._is_wrapped, self._rescale = is_wrapped, rescale
        self.waiting: ForwardPass | None = None  # whose backward pass has yet to run
        self._sums: list[Sums] = []
        self._formulas: dict[int, Formula] = {}  # by key
        self._guesses: dict[int, Slopes] = {}  # by a formula's key
        self._used: set[tuple[int, int]] = set()  # the keys and places of the guesses that a pass has used
        self._has_used_unlike_guesses = False
        self._last_slopes: Slopes | None = None  # once they are settled

    def add(self, forward: ForwardPass) -> None:
        """After a forward pass."""
        self.waiting = forward
        if forward.sums:
            self._sums.append(forward.sums)
        if (formula := forward.formula) is not None:
            self._formulas.setdefault(formula.key, formula)
            if self._steps > 1 and forward.sums and formula.key not in self._guesses:
                self._guesses[formula.key] = self._guess(formula, forward.fraction)
        if forward.is_in_lockstep and self._steps > 1:
            self._agree_on_guesses()

    def _guess(self, formula: Formula, fraction: float) -> Slopes:
        """As if all rows were like this part's."""
        _, slopes = formula.differentiate(formula.rough_amounts(1 / fraction, formula.amounts))
        of_sums = {place: x for place, x in slopes.items() if formula.variables[place].is_sum}
        return {place: (x * self._replicas).nan_to_num(1, 1, 1) for place, x in of_sums.items()}

    def _agree_on_guesses(self) -> None:
        """Take the first replica's, and scale what earlier passes have done with others."""
        own = self._guesses
        mine = [[key, [[place, x.tolist()] for place, x in slopes.items()]] for key, slopes in own.items()]
        told = [each for theirs in self._exchange(mine)[::-1] for each in theirs]
        self._guesses = {key: {place: as_double(x) for place, x in slopes} for key, slopes in told}
        for key in {key for key, _ in self._used}:
            ratio = ratio_of(self._guesses[key], {place: own[key][place] for each, place in self._used if each == key})
            self._has_used_unlike_guesses |= ratio is None
            self._rescale(ratio or 1)

    def backward(self) -> None:
        """Run the backward pass that is waiting, if one is."""
        forward, self.waiting = self.waiting, None
        if forward is None:
            return
        formula, slopes = forward.formula, self._last_slopes
        if slopes is None and formula is not None and forward.sums:
            slopes = self._guesses[formula.key]
            self._used.update((formula.key, place) for place, x in _gradients_for(formula, slopes).items() if x.any())
        _run_backward(forward, slopes or {}, self._is_wrapped)

    def settle(self, extra: Any) -> tuple[float, float, list[Any]]:
        """After the last forward pass: the whole batch's loss, the share, and every data replica's `extra`."""
        last_key = self.waiting.formula.key if self.waiting and self.waiting.formula else None
        sums, used, last_keys, extras = zip(*self._exchange([self._sums, sorted(self._used), last_key, extra]))
        self._last_slopes, mine = {}, None

        def loss_and_share() -> tuple[float, float] | None:
            nonlocal mine
            if self._has_used_unlike_guesses:
                raise CannotCombine(_UNEQUAL)
            if whole := add_up([Sums(*each) for theirs in sums for each in theirs], self._formulas.values(), LOSS):
                key = whole[0].key
                places = {place for theirs in used for each, place in theirs if each == key}
                mine = self._find_last_slopes(*whole, places, last_keys.count(key))
            return mine

        # A replica whose own parts were empty may lack the formula, and then needs the others' numbers.
        loss, share = next(filter(None, exchange_or_refuse(self._exchange, loss_and_share)), (math.nan, 0.0))
        return loss, mine[1] if mine else share, list(extras)

    def _find_last_slopes(self, formula: Formula, totals: Amounts, used: set[int], holders: int) -> tuple[float, float]:
        """Returns the loss and the share.

        `holders` replicas have a last part with this formula. They share out what all parts have in common, such as a
        penalty on the weights.
        """
        loss, slopes = formula.differentiate(totals)
        slopes = {place: x.nan_to_num(0, 0, 0) for place, x in slopes.items()}  # of a mean over nothing
        guess = {place: x for place, x in self._guesses.get(formula.key, {}).items() if place in used}
        share = ratio_of(slopes, guess) if guess else 1 / self._replicas
        owed = [formula.variables[place] for place, x in slopes.items() if x.any()]
        owed = [each for each in owed if each.is_trained]
        if share is None or (owed and not share) or not (holders or all(each.is_sum for each in owed)):
            raise CannotCombine(_UNEQUAL)
        if share and (last := self.waiting) and last.formula and last.formula.key == formula.key:
            self._last_slopes = {
                place: x / share * (bool(last.sums) if formula.variables[place].is_sum else 1 / holders)
                for place, x in slopes.items()
            }
        return loss, share


def without_gradient(loss: Tensor) -> Tensor:
    """A zero from which backward passes through `loss`, as `fully_shard` needs. `loss` may be a mean over nothing."""
    if loss.requires_grad and not loss.isfinite():
        _drop_nans_in_backward(loss)
    return loss.nan_to_num(0, 0, 0) * 0


def _run_backward(forward: ForwardPass, slopes: Slopes, is_wrapped: bool) -> None:
    """Give the formula's amounts the gradients `slopes`. In lockstep, it runs even for nothing."""
    loss, formula = forward.loss, forward.formula
    wanted = {} if formula is None else _gradients_for(formula, slopes)
    if formula is not None and (factor := _factor_for(loss, formula, wanted)) is not None:
        return torch.autograd.backward(loss, torch.full_like(loss, factor))
    roots = [(formula.variables[place].tensor, grad) for place, grad in wanted.items()] if formula else []
    if any(x is None and grad.any() for x, grad in roots):
        problem = "the loss has terms inside a custom autograd Function, which need different weights"
        raise ShardValueError(*Refusal.of(problem).args)  # perhaps on this replica alone
    counts = any(grad.any() for grad in wanted.values())
    if counts or forward.is_in_lockstep:
        starts = [(x, grad.to(x).reshape(x.shape)) for x, grad in roots if x is not None]
        if is_wrapped or not starts:
            starts.append((loss, torch.zeros_like(loss)))
        if (is_wrapped or not counts) and not loss.isfinite():
            _drop_nans_in_backward(loss)
        torch.autograd.backward([x for x, _ in starts], [grad for _, grad in starts])


def _gradients_for(formula: Formula, slopes: Slopes) -> Slopes:
    """Those of the trained variables' own values, if their amounts have these. A mean over nothing gets none."""
    factors = {place: formula.factors[place] for place in slopes if formula.variables[place].is_trained}
    return {place: (slopes[place] * x).where(as_double(x) != 0, 0.0) for place, x in factors.items()}


def _factor_for(loss: Tensor, formula: Formula, wanted: Slopes) -> float | None:
    """The gradient of the loss itself that gives the variables these, if one does, as for a loss of one term."""
    if not math.isfinite(formula.value) or not (loss.requires_grad or formula.value):  # it has counted nothing
        return None
    own = _gradients_for(formula, formula.differentiate(formula.amounts)[1])
    return ratio_of({place: wanted.get(place, 0 * x) for place, x in own.items()}, own)


def _drop_nans_in_backward(loss: Tensor) -> None:
    """For a loss that counts nothing: its gradient of 0 may be divided by that count, and then reach other replicas."""

    def cleaned(grads: Any, _: object) -> tuple[Any, ...]:
        return tuple(x.masked_fill(x.isnan(), 0) if x is not None and x.layout is torch.strided else x for x in grads)

    for node in nodes_behind(loss.grad_fn):
        if node.next_functions:  # a parameter's node may outlive the pass
            node.register_hook(cleaned)
