"""Adds up the sums of a batch's parts, which the data replicas exchange."""

from __future__ import annotations

import math
from typing import Any, Iterable, NamedTuple, Sequence

import torch

from ...collectives.errors import ShardTypeError, ShardValueError
from ..batches import Batch
from ..settings import Setting
from .errors import BRANCHES, CannotCombine
from .formula import Amounts, Formula, Slopes


class Sums(NamedTuple):
    """What the replicas tell each other of one part's scalar: its formula's key and amounts, or why it has none."""

    key: int | None
    amounts: Amounts
    is_empty: bool = False  # whether it is 0, and has counted nothing
    problem: str | None = None

    @classmethod
    def of(cls, formula: Formula) -> Sums:
        """For a part that has a formula."""
        pairs = zip(formula.amounts, formula.variables)
        counts = (x for x, variable in pairs if variable.is_sum and not variable.pattern.is_learned)
        return cls(formula.key, formula.amounts, formula.value == 0 and not any(counts))


def add_up(parts: Sequence[Sums], formulas: Iterable[Formula], name: str) -> tuple[Formula, Amounts] | None:
    """The whole batch's formula and amounts, if that is among this replica's `formulas`.

    An empty part may have another formula, or none, since a model may avoid a mean over nothing.
    """
    counted = [part for part in parts if not part.is_empty] or [part for part in parts if not part.problem][:1]
    if problem := next((part.problem for part in counted or parts if part.problem), None):
        raise CannotCombine(problem)
    formula = next((each for each in formulas if counted and each.key == counted[0].key), None)
    if formula is None:
        return None
    counts_empty_parts = any(each.pattern.is_size for each in formula.variables)
    if any(part.key != formula.key for part in (parts if counts_empty_parts else counted)):
        raise CannotCombine(f"{name} {BRANCHES}")
    return formula, total_of(formula, [part.amounts for part in parts if part.key == formula.key], name)


def total_of(formula: Formula, parts: Sequence[Amounts], name: str) -> Amounts:
    """The amounts of the whole batch, from those of parts that all have this formula."""
    totals = []
    for variable, amounts in zip(formula.variables, zip(*parts)):
        if variable.is_sum:
            totals.append(list(map(sum, zip(*amounts))) if isinstance(amounts[0], list) else sum(amounts))
        elif len(set(map(repr, amounts))) == 1 or (each := torch.tensor(amounts).double()).allclose(each[:1]):
            totals.append(amounts[0])
        else:
            problem = f"uses a value that differs by part, but is not seen to be a sum: {amounts!s:.80}"
            raise CannotCombine(f"{name} {problem}")
    return totals


def ratio_of(wanted: Slopes, given: Slopes) -> float | None:
    """The number that turns the `given` slopes into the `wanted` ones, if one does."""
    a, b = ([x for place in given for x in each[place].reshape(-1).tolist()] for each in (wanted, given))
    ratio = next((x / y for x, y in zip(a, b) if y), 0.0)
    is_exact = all(math.isclose(x, y * ratio, rel_tol=1e-6) for x, y in zip(a, b))
    return ratio if is_exact and math.isfinite(ratio) else None


def weight_of(part: Batch, setting: Setting) -> float:
    """What the user's `loss_weight` gives for it."""
    assert setting.loss_weight is not None
    return check_weight("loss_weight's result", setting.loss_weight(*part.args, **part.kwargs))


def check_weight(name: str, value: Any) -> float:
    """`value` as a float, if it can be a count."""
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise ShardTypeError(f"{name} must be a number or a tensor of one element, got {value!r:.60}")
    if not 0 <= (weight := float(value)) < math.inf:
        raise ShardValueError(f"{name} must be a count, 0 or more, got {weight}")
    return weight
