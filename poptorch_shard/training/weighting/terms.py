"""Splits a loss into terms that each need one weight, for `Trainer`, which runs the backward passes itself.

As in `assumed.py` there is no trial, so a sum that is divided by a number is taken to be a mean over that many.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .assumed import assumed_pattern, is_reduction
from .formula import Formula
from .tape import SUM, Node


class Terms(NamedTuple):
    """The sums in which a loss is linear. There are none if the tape does not show them."""

    values: tuple[Tensor, ...] = ()  # what each adds to the loss
    divisors: tuple[float, ...] = ()  # 0 for a mean over nothing
    rest: float = math.nan  # the loss without them
    add_up: bool = False  # whether nothing divides them


def terms_of(root: Node, computed: Node) -> Terms:
    """Those of the loss at `root`, which is the `computed` one, perhaps over the number of micro-batches."""
    if not _seal_functions(root := _attached(root)):
        return Terms()
    formula = Formula(assumed_pattern(root), root).read()
    if not (places := _linear_places(formula)):
        return Terms()
    slopes, is_bare = formula.differentiate(formula.amounts)[1], _has_only_sums(_attached(computed))
    values, divisors, add_up = [], [], is_bare
    for place in places:
        node, slope = formula.variables[place].node, float(slopes[place].nan_to_num(0, 0, 0))
        values.append(node.value * (slope * formula.factors[place]))
        divisors.append(1 / (abs(slope) or math.inf))
        if is_bare and node.uncast.name == "sum" and node.uncast.divisor is not None:  # as in `(x / count).sum()`
            divisors[-1], add_up = divisors[-1] * abs(float(node.uncast.divisor.value)), False
    rest = formula.evaluate([0 if place in places else x for place, x in enumerate(formula.amounts)])
    return Terms(tuple(values), tuple(divisors), float(rest), add_up)


def _attached(node: Node) -> Node:
    """The loss before the `detach().mean()` of an evaluation."""
    is_idle = node.name in ("cast", "detach", "mean") and not getattr(node.operands[0].value, "ndim", 0)
    return _attached(node.operands[0]) if is_idle and not node.is_hidden else node


def _seal_functions(node: Node) -> bool:
    """Make a sum of each result of a collective or a fused kernel that a count divides. False if there is another."""
    if node.name == "div" and node.operands[0].is_hidden and isinstance(node.operands[-1].value, Tensor):
        node.operands[0] = Node(node.operands[0].value, "sum", [Node(torch.empty(1))], kind=SUM)
    return not node.is_hidden and (is_reduction(node) or all(map(_seal_functions, node.operands)))


def _linear_places(formula: Formula) -> list[int]:
    rough = formula.rough_amounts(1)
    sums = [place for place, each in enumerate(formula.variables) if each.is_sum]
    if any(isinstance(rough[place], list) for place in sums):
        return []
    slopes = formula.differentiate(rough)[1]

    def is_linear(places: list[int]) -> bool:
        doubled = formula.differentiate([2 * x if place in places else x for place, x in enumerate(rough)])[1]
        return all(slopes[place] and math.isclose(doubled[place], slopes[place]) for place in places)

    learned = [place for place in sums if formula.variables[place].pattern.is_learned]
    places = learned if is_linear(learned) else [place for place in learned if is_linear([place])]
    return places if places is learned or is_linear(places) else []


def _has_only_sums(node: Node) -> bool:
    if is_reduction(node := node.uncast):
        return node.kind == SUM and (node.name == "sum" or hasattr(F, node.name))
    operands = [each for each in node.operands if not isinstance(each.value, int)]  # Python's `sum` starts with 0
    return node.name == "add" and all(map(_has_only_sums, operands))
