"""What a tape shows by itself, where there can be no trial: under `Trainer`, and for a model that only runs as it is.

Rows are then taken to be independent. A mean is right whether or not it is over the rows, so a step accepts only means.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..settings import Setting
from .errors import CannotCombine
from .formula import Formula, Pattern
from .results import Kinds, Result, Rows, is_scalar
from .tape import MEAN, SUM, Node


def assumed_kinds(result: Result, rows: int, setting: Setting) -> Kinds:
    """The floats must be means, and the other tensors have their `rows` on dim 0."""

    def kind_of(path: str, x: object) -> Pattern | Rows | None:
        if is_scalar(x) and setting.loss_weight is None:
            pattern = assumed_pattern(root := result.tape.node_of(x))
            if not _is_mean(Formula(pattern, root)):
                raise CannotCombine(f"{path} is not written as a mean")
            return pattern
        if isinstance(x, Tensor) and x.shape[:1] == (rows,):
            return Rows(0, x.ndim)
        if isinstance(x, Tensor) and not is_scalar(x) and not setting.is_local:
            raise CannotCombine(f"{path} has the shape {tuple(x.shape)} for {rows} rows")
        return None

    return {path: kind_of(path, x) for path, x in result.leaves({}).items()}


def is_reduction(node: Node) -> bool:
    """Whether it is a sum or a mean of more than a scalar."""
    return node.kind in (SUM, MEAN) and any(getattr(each.value, "ndim", 0) for each in node.operands)


def assumed_pattern(root: Node) -> Pattern:
    """Each first reduction is taken to be over the rows."""
    found: dict[Node, Pattern] = {}

    def pattern_of(node: Node, is_divisor: bool = False) -> Pattern:
        if (node := node.uncast) not in found:
            is_learned = isinstance(node.value, Tensor) and node.value.is_floating_point() and not is_divisor
            if is_reduction(node):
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
