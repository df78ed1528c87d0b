"""What a tape shows by itself, where there can be no trial: under `Trainer`, and for a model that only runs as it is.

Rows are then taken to be independent. A mean is right whether or not it is over the rows, so only means are accepted.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..settings import Setting
from .errors import CannotCombine
from .formula import Amounts, Formula, Pattern
from .results import Kinds, Result, Rows, is_scalar
from .tape import MEAN, SUM, Node


def assumed_kinds(result: Result, rows: int, setting: Setting) -> Kinds:
    """The floats must be means, and the other tensors have their `rows` on dim 0."""

    def kind_of(path: str, x: object) -> Pattern | Rows | None:
        if is_scalar(x) and setting.loss_weight is None:
            pattern = _assumed_pattern(root := result.tape.node_of(x))
            if not _is_mean(Formula(pattern, root)):
                raise CannotCombine(f"{path} is not written as a mean")
            return pattern
        if isinstance(x, Tensor) and x.shape[:1] == (rows,):
            return Rows(0, x.ndim)
        if isinstance(x, Tensor) and not is_scalar(x) and not setting.is_local:
            raise CannotCombine(f"{path} has the shape {tuple(x.shape)} for {rows} rows")
        return None

    return {path: kind_of(path, x) for path, x in result.leaves({}).items()}


def divisor_of(root: Node) -> float | None:
    """If the value is one sum times other things, what it is divided by. That is 0 for a mean over nothing."""
    formula = Formula(_assumed_pattern(root), root).read()

    def value(amounts: Amounts, place: int, amount: float) -> float:
        return float(formula.evaluate([*amounts[:place], amount, *amounts[place + 1 :]]))

    sums, rough = [place for place, each in enumerate(formula.variables) if each.is_sum], formula.rough_amounts(1)
    if any(isinstance(formula.amounts[place], list) for place in sums):
        return None
    found = [place for place in sums if math.isclose(value(rough, place, 2), 2 * value(rough, place, 1))]
    if len(found) != 1:
        return None
    is_empty = not all(formula.amounts[place] for place in sums if place != found[0])
    return 0.0 if is_empty else 1 / (abs(value(formula.amounts, found[0], 1)) or math.inf)


def _assumed_pattern(root: Node) -> Pattern:
    """Each first reduction is taken to be over the rows."""
    found: dict[Node, Pattern] = {}

    def pattern_of(node: Node, is_divisor: bool = False) -> Pattern:
        if (node := node.uncast) not in found:
            is_learned = isinstance(node.value, Tensor) and node.value.is_floating_point() and not is_divisor
            if node.kind in (SUM, MEAN) and any(getattr(each.value, "ndim", 0) for each in node.operands):
                found[node] = Pattern.of_reduction(node, is_learned)
            elif node.operands and all(each.is_small for each in node.operands):
                divides = [is_divisor or (node.name == "div" and place == 1) for place in range(len(node.operands))]
                found[node] = Pattern.of_call(node, tuple(map(pattern_of, node.operands, divides)), is_learned)
            else:
                found[node] = Pattern.of_constant(node, is_learned)
        return found[node]

    return pattern_of(root)


def _is_mean(formula: Formula) -> bool:
    """Whether more of the same rows would leave the value as it is."""
    once, twice = (formula.evaluate(formula.rough_amounts(factor)) for factor in (1, 2))
    return torch.allclose(once, twice, rtol=1e-3)
