"""How the equal parts of a batch make its result on the IPU, where PopTorch gives their gradients equal weights.

The trial runs on the host, before PopTorch compiles. The sums of each part then leave the IPU beside its result. The
host adds them up, and raises if they call for unequal weights.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from ..training.accumulation import LOSS
from ..training.batch_norm import SharedStatistics
from ..training.batches import Batch
from ..training.findings import Reading, Run, Wanted, formulas_in, match, weighted
from ..training.formula import Amounts, Formula, Mismatch, unpacked
from ..training.pattern import Unclear
from ..training.settings import Setting
from ..training.trials import Outcome, Task, Trials
from ..training.weighting import Refusal, Told, add_up, check_weight, ratio_of, slopes_at

_WAY_OUT = "For the plain mean of the parts, as PopTorch gives by itself, pass loss_weight=lambda *_, **__: 1"
_UNEQUAL = (
    "PopTorch gives the parts equal weights, but the loss needs others, as a mean over different counts does. Divide "
    "a sum by the whole batch's count instead, passed as a 0-d tensor"
)


class EqualParts:
    """The `count` parts of one batch. `call(part, loss_fn)` gives the result of that `name`.

    Attributes:
        reading: of the traced part, without its values.
        scale: turns the mean of the parts' gradients into the whole batch's.
    """

    def __init__(self, setting: Setting, count: int, name: str, call: Any, loss_fn: Any = None) -> None:
        self._count, self._name, self._loss_weight, self._trains = count, name, setting.loss_weight, name == LOSS
        task = Task(
            call,
            loss_fn,
            name,
            Wanted(True, self._loss_weight is not None),
            is_cut=True,
            is_side_by_side=count == (setting.data.size() if setting.data else 1),
        )
        self._trials = Trials(setting.model, task, SharedStatistics(setting.model, None))
        self._outcome: Outcome | None = None
        self._may_communicate = setting.data is not None
        self.reading: Reading = {}
        self.scale = 1.0

    def check_weights(self, parts: Sequence[Batch]) -> None:
        """Raise unless the user's `loss_weight` is the same for all."""
        if self._loss_weight is not None:
            weights = [check_weight("loss_weight's result", self._loss_weight(*x.args, **x.kwargs)) for x in parts]
            if len(set(weights)) > 1:
                raise Refusal.of(f"PopTorch gives them equal weights, but loss_weight gives {weights}", _WAY_OUT)

    def prepare(self, part: Batch, batch: Batch) -> None:
        """On the host, before the trace."""
        try:
            if not self._trains or self._loss_weight is None:
                self._outcome = self._trials.learn(part, batch, None, self._may_communicate)
            if self._trains and self._outcome is not None:
                formula = self._outcome.reading[self._name]
                # Any parts with equal counts and unequal losses show what weight each needs.
                rough, leaves = formula.scaled(1), formula.leaves
                other = [b if x.pattern.is_learned else a for x, a, b in zip(leaves, rough, formula.scaled(1.5))]
                weight = self._weight_of_each(formula, [other, *[rough] * (self._count - 1)])
                self.scale = round(self._count * weight, 9)
        except Unclear as error:
            raise Refusal.of(error, _WAY_OUT) from None

    def report(self, part: Batch, run: Run, final: Tensor | None = None) -> list[Tensor]:
        """In the trace: for each scalar, the values that its formula needs, as an output of the executor.

        The scalar itself comes first, or the `final` loss, so that PopTorch does not fold the counts to a constant.
        """
        try:
            self.reading = reading = self._read(part, run)
        except (Unclear, Mismatch) as error:
            raise Refusal.of(error, _WAY_OUT) from None
        # In training PopTorch would take each learned value for another loss.
        inputs = (each.inputs(with_learned=not self._trains) for each in formulas_in(reading).values())
        rows = [[first if final is None else final, *filter(torch.is_tensor, rest)] for first, *rest in inputs]
        return [torch.cat([x.detach().float().reshape(-1) for x in row]).unsqueeze(0) for row in rows]

    def _read(self, part: Batch, run: Run) -> Reading:
        try:
            reading = match((self._outcome or self._trials.assume(part, run)).findings, run)
        except Mismatch:
            if not (self._outcome and self._outcome.calls_collectives and self.scale == 1):
                raise
            reading = match(self._trials.assume(part, run).findings, run)
        if self._loss_weight is not None:
            reading.update(weighted(run, reading, 1))
        for path, formula in formulas_in(reading).items():
            if not isinstance(formula.root.value, Tensor):  # it is a constant of the trace
                if any(leaf.pattern.is_number and leaf.is_sum for leaf in formula.leaves):
                    raise Unclear(f"{path} is a plain {type(formula.root.value).__name__} that depends on the rows")
                reading[path] = None
        return reading

    def scalars(self, reports: Sequence[Tensor]) -> dict[str, Any]:
        """On the host: the whole batch's, from the `report` of each of its parts. Training only checks the counts."""
        found = {}
        try:
            for (path, formula), report in zip(formulas_in(self.reading).items(), reports):
                told = [Told.of(formula.read(unpacked(formula.inputs(not self._trains), row))) for row in report]
                whole = add_up(told, [formula], path)
                assert whole is not None
                found[path] = formula.evaluate(whole[1])[0].tolist()
                if self._trains:
                    self._check_counts(formula, [each.amounts for each in told])
        except Unclear as error:
            raise Refusal.of(
                error, _WAY_OUT + ". The IPU has made this batch's update already" * self._trains
            ) from None
        return found

    def _check_counts(self, formula: Formula, parts: list[Amounts]) -> None:
        counts = {repr([x for x, leaf in zip(each, formula.leaves) if not leaf.pattern.is_learned]) for each in parts}
        if len(counts) > 1 and not math.isclose(self.scale, self._count * self._weight_of_each(formula, parts)):
            raise Unclear(_UNEQUAL)

    def _weight_of_each(self, formula: Formula, parts: list[Amounts]) -> float:
        """What each part's loss must be multiplied by, for their gradients to add up to the whole batch's."""
        whole = add_up([Told(formula.key, amounts, False) for amounts in parts], [formula], self._name)
        assert whole is not None
        wanted, own = slopes_at(*whole)[1], [slopes_at(formula, x)[1] for x in parts]
        shared = {place: sum(each[place] for each in own) for place in wanted if not formula.leaves[place].is_sum}
        ratios = [ratio_of(wanted, {**each, **shared}) for each in own]  # type: ignore[dict-item]
        if ratios[0] is None or not all(each is not None and math.isclose(each, ratios[0]) for each in ratios):
            raise Unclear(_UNEQUAL)
        return ratios[0]
