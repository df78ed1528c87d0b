"""How the equal parts of a batch make its result on the IPU, where PopTorch gives their gradients equal weights.

The trial runs on the host, before PopTorch compiles. The sums of each part then leave the IPU beside its result. The
host adds them up, and raises if they call for unequal weights.
"""

from __future__ import annotations

import math
from contextlib import contextmanager
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from ..training.batch_norm import SharedStatistics
from ..training.batches import Batch
from ..training.settings import Setting
from ..training.weighting.errors import CannotCombine, OtherBranch, Refusal
from ..training.weighting.formula import Amounts, Formula, unpacked
from ..training.weighting.results import LOSS, Kinds, Result
from ..training.weighting.totals import ratio_of, total_of, weight_of
from ..training.weighting.trials import Trials

_WAY_OUT = "For the plain mean of the parts, as PopTorch gives by itself, pass loss_weight=lambda *_, **__: 1"
_UNEQUAL = (
    "PopTorch gives the parts equal weights, but the loss needs others, as a mean over different counts does. Divide "
    "a sum by the whole batch's count instead, passed as a 0-d tensor"
)


class EqualParts:
    """The `count` parts of one batch. `call(part, loss_fn)` gives the result of that `name`.

    Attributes:
        kinds, formulas: of the traced part's result.
        scale: turns the mean of the parts' gradients into the whole batch's.
    """

    def __init__(self, setting: Setting, count: int, name: str, call: Any, loss_fn: Any = None) -> None:
        self._setting = setting._replace(accumulation_steps=count // (setting.data.size() if setting.data else 1))
        self._count, self._trains = count, name == LOSS
        self._trials = Trials(self._setting, name, call, loss_fn, SharedStatistics(setting.model, None))
        self._tried: Kinds | None = None
        self._calls_collectives = False
        self.kinds: Kinds = {}
        self.formulas: dict[str, Formula] = {}
        self.scale = 1.0

    def check_weights(self, parts: Sequence[Batch]) -> None:
        """Raise unless the user's `loss_weight` is the same for all."""
        if self._setting.loss_weight is not None:
            weights = [weight_of(part, self._setting) for part in parts]
            if len(set(weights)) > 1:
                raise Refusal.of(f"PopTorch gives them equal weights, but loss_weight gives {weights}", _WAY_OUT)

    def prepare(self, part: Batch, batch: Batch) -> None:
        """On the host, before the trace."""
        if self._trains and self._setting.loss_weight is not None:
            return
        with _refusing(_WAY_OUT):
            tried = self._trials.run(part, batch, None, communicates=self._setting.data is not None)
            self._tried, self._calls_collectives = (tried.kinds, tried.calls_collectives) if tried else (None, False)
            if tried and self._trains:
                # Any parts with equal counts and unequal losses show what weight each needs.
                formula = tried.formulas[LOSS]
                rough, larger = formula.rough_amounts(1), formula.rough_amounts(1.5)
                other = [b if x.pattern.is_learned else a for x, a, b in zip(formula.variables, rough, larger)]
                self.scale = round(self._count * _weight_of_each(formula, [other, *[rough] * (self._count - 1)]), 9)

    def report(self, part: Batch, result: Result, final: Tensor | None = None) -> list[Tensor]:
        """In the trace: for each scalar, the values that its formula needs, as an output of the executor.

        The scalar itself comes first, or the `final` loss, so that PopTorch does not fold the counts to a constant.
        """
        with _refusing(_WAY_OUT):
            result = self._explained(result, part)
            formulas = {path: each for path, each in result.formulas.items() if not _is_constant(path, each)}
        self.kinds, self.formulas = result.kinds, formulas
        # In training PopTorch would take each learned value for another loss.
        inputs = (each.inputs(with_learned=not self._trains) for each in formulas.values())
        rows = [[first if final is None else final, *filter(torch.is_tensor, rest)] for first, *rest in inputs]
        return [torch.cat([x.detach().float().reshape(-1) for x in row]).unsqueeze(0) for row in rows]

    def _explained(self, result: Result, part: Batch) -> Result:
        try:
            result = self._trials.assume(result, part) if self._tried is None else result.explained_by(self._tried)
        except OtherBranch:
            if not (self._calls_collectives and self.scale == 1):
                raise
            result = self._trials.assume(result, part)
        return result if self._setting.loss_weight is None else result.weighted(1)

    def scalars(self, reports: Sequence[Tensor]) -> dict[str, Any]:
        """On the host: the whole batch's, from the `report` of each of its parts. Training only checks the counts."""
        found = {}
        with _refusing(f"{_WAY_OUT}. The IPU has made this batch's update already" if self._trains else _WAY_OUT):
            for (path, formula), report in zip(self.formulas.items(), reports):
                parts = [formula.read(unpacked(formula.inputs(not self._trains), row)).amounts for row in report]
                found[path] = formula.evaluate(total_of(formula, parts, path)).tolist()
                if self._trains:
                    self._check_counts(formula, parts)
        return found

    def _check_counts(self, formula: Formula, parts: list[Amounts]) -> None:
        places = [place for place, each in enumerate(formula.variables) if not each.pattern.is_learned]
        counts = {repr([amounts[place] for place in places]) for amounts in parts}
        if len(counts) > 1 and not math.isclose(self.scale, self._count * _weight_of_each(formula, parts)):
            raise CannotCombine(_UNEQUAL)


@contextmanager
def _refusing(way_out: str) -> Iterator[None]:
    """One process drives all IPUs, so there are no others to tell."""
    try:
        yield
    except (CannotCombine, OtherBranch) as error:
        raise Refusal.of(error, way_out) from None


def _is_constant(path: str, formula: Formula) -> bool:
    """Whether the scalar is a plain number, which the trace compiles in. Raises if that would be wrong."""
    if isinstance(formula.root.value, Tensor):
        return False
    if any(each.pattern.is_number and each.is_sum for each in formula.variables):
        raise CannotCombine(f"{path} is a plain {type(formula.root.value).__name__} that depends on the rows")
    return True


def _weight_of_each(formula: Formula, parts: list[Amounts]) -> float:
    """What each part's loss must be multiplied by, for their gradients to add up to the whole batch's."""
    wanted, *own = (formula.differentiate(amounts)[1] for amounts in (total_of(formula, parts, LOSS), *parts))
    shared = {place: sum(each[place] for each in own) for place in wanted if not formula.variables[place].is_sum}
    ratios = [ratio_of(wanted, {**each, **shared}) for each in own]  # type: ignore[dict-item]
    if ratios[0] is None or not all(each is not None and math.isclose(each, ratios[0]) for each in ratios):
        raise CannotCombine(_UNEQUAL)
    return ratios[0]
