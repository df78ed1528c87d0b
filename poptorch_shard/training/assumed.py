"""What a tape shows by itself, where there can be no trial: under `Trainer`, and for a model that only runs as it is.

Rows are then taken to be independent. A mean is right whether or not it is over the rows, so only means are accepted.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .findings import Findings, Rows, Run, Wanted, is_scalar
from .formula import Amounts, Formula
from .pattern import Pattern, Unclear, call_on, is_small, same, sum_over_rows
from .tape import MEAN, SUM, Node


def assumed_pattern(root: Node) -> Pattern:
    """Each first reduction is taken to be over the rows."""
    found: dict[Node, Pattern] = {}

    def pattern_of(node: Node, is_divisor: bool = False) -> Pattern:
        if (node := node.uncast) not in found:
            is_learned = isinstance(node.value, Tensor) and node.value.is_floating_point() and not is_divisor
            if node.kind in (SUM, MEAN) and any(getattr(each.value, "ndim", 0) for each in node.operands):
                found[node] = sum_over_rows(node, is_learned)
            elif node.operands and all(map(is_small, node.operands)):
                divides = [is_divisor or (node.name == "div" and place == 1) for place in range(len(node.operands))]
                found[node] = call_on(node, tuple(map(pattern_of, node.operands, divides)), is_learned)
            else:
                found[node] = same(node, is_learned)
        return found[node]

    return pattern_of(root)


def assumed_findings(run: Run, rows: int, wanted: Wanted) -> Findings:
    """The floats must be means, and the other tensors have rows on dim 0."""
    found: Findings = {}
    for path, x in run.leaves({}).items():
        if is_scalar(x) and not wanted.is_weighted:
            found[path] = assumed_pattern(run.tape.node_of(x))
            if not _is_mean(Formula(found[path], run.tape.node_of(x))):
                raise Unclear(f"{path} is not written as a mean")
        elif isinstance(x, Tensor) and x.shape[:1] == (rows,):
            found[path] = Rows(0, x.ndim)
        elif isinstance(x, Tensor) and not is_scalar(x) and wanted.joins_rows:
            raise Unclear(f"{path} has the shape {tuple(x.shape)} for {rows} rows")
        else:
            found[path] = None
    return found


def _is_mean(formula: Formula) -> bool:
    """Whether more of the same rows would leave the value as it is."""
    once, twice = (formula.evaluate(formula.scaled(factor))[0] for factor in (1, 2))
    return torch.allclose(once, twice, rtol=1e-3)


def divisor_of(root: Node) -> float | None:
    """If the value is one sum times other things, what it is divided by. That is 0 for a mean over nothing."""
    formula = Formula(assumed_pattern(root), root).read()

    def value(amounts: Amounts, place: int, amount: float) -> float:
        return float(formula.evaluate([*amounts[:place], amount, *amounts[place + 1 :]])[0])

    sums, rough = [place for place, leaf in enumerate(formula.leaves) if leaf.is_sum], formula.scaled(1)
    if any(isinstance(formula.amounts[place], list) for place in sums):
        return None
    found = [place for place in sums if math.isclose(value(rough, place, 2), 2 * value(rough, place, 1))]
    if len(found) != 1:
        return None
    is_empty = not all(formula.amounts[place] for place in sums if place != found[0])
    return 0.0 if is_empty else 1 / (abs(value(formula.amounts, found[0], 1)) or math.inf)
