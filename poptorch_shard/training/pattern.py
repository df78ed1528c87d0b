"""Learns how a scalar combines rows, from two tapes: one of a few rows, and one of those rows twice.

What remains, once the rows are gone, is arithmetic on sums over the rows and on values that are the same in any part:

    F.cross_entropy(logits, labels)                      div(sum, sum)        the second counts the labels
    (x * mask).sum() / len(x) + 0.1 * weight.norm()      add(div(sum, sum), same)
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..analysis.mixing import Mixing
from .tape import MEAN, NORM, SUM, Node

SAME = "same"
TERMS = "terms"  # a sum that a loop over the rows has made
COUNT = "count"  # what a mean divides by
INSIDE = "inside"  # a quotient whose terms were divided before they were summed
BRANCHES = "is computed in different ways in different parts. If a count may be 0, keep it a tensor, and clamp it"
OTHER_ROWS = "has terms that depend on the other rows, or on how many there are"
ROUNDING = 0.03  # between the two runs of a model in 16 bits


class Pattern(NamedTuple):
    """A call with its operands, or a leaf. A sum's value to the `power` is what adds up over the parts."""

    name: str
    operands: tuple[Pattern, ...] = ()
    power: int = 1
    is_learned: bool = False  # whether it depends on the weights
    is_number: bool = False  # whether Python holds it, as it does `len(x)` or `mask.sum().item()`
    is_size: bool = False  # whether it counts all rows or elements, so that even an empty part adds to it


class Unclear(Exception):
    """A value of the whole batch cannot be had from those of its parts. The text says why."""


class Mixes(Unclear):
    """That is because rows depend on each other."""


class Evidence(NamedTuple):
    """What the two runs can show.

    Attributes:
        mixing: the ids of the second.
        may_mix: whether mixing is the user's own business, as in a model that communicates between data replicas.
        repeats: whether a row gives the same values in both, as it does unless random numbers differ.
    """

    mixing: Mixing
    may_mix: bool
    repeats: bool

    def check_apart(self, x: object) -> None:
        """Raise if `x` depends on several rows."""
        if not self.may_mix and (cause := self.mixing.cause(x)) is not None:
            raise Mixes(f"depends on {cause}, which mixes the rows")

    def grows(self, once: Any, twice: Any, factor: float = 2) -> bool:
        """Whether the magnitudes of the second add up to `factor` times those of the first, as far as it can tell."""
        is_known = self.repeats and not self.may_mix
        return not is_known or math.isclose(magnitude_of(once) * factor, magnitude_of(twice), rel_tol=ROUNDING)


def magnitude_of(x: Any) -> float:
    """The sum of the absolute values that are finite."""
    return float((torch.as_tensor(x).detach() * 1).nan_to_num(0, 0, 0).abs().sum(dtype=torch.float64))


def learn(once: Node, twice: Node, evidence: Evidence) -> Pattern:
    """The pattern of a scalar."""
    found: dict[tuple[Node, Node], Pattern] = {}
    mixing = evidence.mixing

    def has_rows(node: Node) -> bool:
        return mixing[node.value] is not None and mixing.cause(node.value) is None

    def pattern_of(a: Node, b: Node) -> Pattern:
        a, b = a.uncast, b.uncast
        if (a, b) not in found:
            found[a, b] = find(a, b, isinstance(b.value, Tensor) and mixing.is_learned(b.value))
        return found[a, b]

    def find(a: Node, b: Node, is_learned: bool) -> Pattern:
        if b.name == "add" and sum(map(has_rows, b.operands)) > 1:
            if not all(has_rows(each) or _is_zero(each) for each in b.operands):
                raise Unclear("adds other terms to those of a loop over the rows, in one sum")
            if not evidence.grows(_terms_of(a), _terms_of(b)):
                raise Unclear(OTHER_ROWS)
            return Pattern(TERMS, is_learned=is_learned)
        if has_rows(b):
            raise Unclear(f"takes a value of one row, with {b.name or 'an index'}")
        if (a.name, len(a.operands)) != (b.name, len(b.operands)) or a.size != b.size:
            if a.size != b.size:
                evidence.check_apart(b.value)
            raise Unclear(BRANCHES)
        if any(has_rows(y) or x.size != y.size for x, y in zip(a.operands, b.operands)) or _is_over_nothing(b):
            return over_rows(a, b, is_learned)
        if not b.operands or not all(map(is_small, b.operands)):
            for each in (*b.operands, b):
                evidence.check_apart(each.value)
            leaf = _by_value(a, b, is_learned)
            return leaf._replace(is_size=leaf.is_number and leaf.name == SUM and b.value not in mixing.numbers)
        return call_on(b, tuple(map(pattern_of, a.operands, b.operands)), is_learned)

    def over_rows(a: Node, b: Node, is_learned: bool) -> Pattern:
        rows = [(x.value, y.value) for x, y in zip(a.operands, b.operands) if x.size != y.size]
        odd = [pair for pair in rows if not evidence.grows(*pair)]
        terms = odd or [pair for pair in rows if mixing.cause(pair[1])]
        if len(terms) == 1 and a.divisor and b.divisor and _is_divided(a, b, terms[0], evidence):
            return Pattern(INSIDE, (Pattern(SUM, is_learned=is_learned), pattern_of(a.divisor, b.divisor)))
        for each in b.operands:
            evidence.check_apart(each.value)
        if odd or not b.kind:
            raise Unclear(OTHER_ROWS if odd else f"combines the rows with {b.name}, which is no sum or mean")
        is_size = type(b.count) is int and not any(mixing.is_picked(each.value) for each in b.operands)
        return sum_over_rows(b, is_learned, is_size)

    return pattern_of(once, twice)


def _is_divided(once: Node, twice: Node, terms: tuple[Tensor, Tensor], evidence: Evidence) -> bool:
    """Whether the `terms` of a sum are divided by its `divisor`, a count, and depend on other rows in no other way."""
    assert once.divisor is not None and twice.divisor is not None
    mixing, (a, b) = evidence.mixing, (node.divisor.value for node in (once, twice))  # type: ignore[union-attr]
    causes = {mixing.cause(each.value) for each in twice.operands} - {None, mixing.cause(b)}
    if causes or (isinstance(b, Tensor) and mixing.is_learned(b)):
        return False
    factor = 0 if a == b else float(2 * a / b)  # an equal count has counted nothing, and so must the terms
    return all(evidence.grows(x, y, factor) for x, y in (terms, (once.value, twice.value)))


def sum_over_rows(node: Node, is_learned: bool, is_size: bool = False) -> Pattern:
    """That of a reduction. A mean is a sum over a count."""
    total = Pattern(SUM, (), int(node.count) if node.kind == NORM else 1, is_learned)
    return Pattern("div", (total, Pattern(COUNT, is_size=is_size))) if node.kind == MEAN else total


def same(node: Node, is_learned: bool) -> Pattern:
    """That of a value that is the same in any part."""
    return Pattern(SAME, is_learned=is_learned, is_number=not isinstance(node.value, Tensor))


def call_on(node: Node, operands: tuple[Pattern, ...], is_learned: bool) -> Pattern:
    """That of any other call."""
    is_same = all(each.name == SAME for each in operands)
    return same(node, is_learned) if is_same else Pattern(f"{node.name}()", operands)


def _by_value(once: Node, twice: Node, is_learned: bool) -> Pattern:
    """A value whose making the tape has not seen."""
    a, b = (torch.as_tensor(x.value, dtype=torch.float64, device="cpu").detach() for x in (once, twice))
    for factor, name, power in ((1, SAME, 1), (2, SUM, 1), (0.5, SUM, -1)):
        if torch.allclose(a * factor, b, rtol=1e-5, atol=0, equal_nan=True):
            return same(twice, is_learned)._replace(name=name, power=power)
    raise Unclear(f"depends on a value that goes from {a.tolist()} to {b.tolist()} when the rows are doubled")


def is_small(node: Node) -> bool:
    """Whether it is a number or a vector."""
    return node.value.ndim < 2 if isinstance(node.value, Tensor) else isinstance(node.value, (int, float))


def _terms_of(node: Node) -> Tensor:
    return torch.cat([torch.as_tensor(each.value).cpu().reshape(-1) for each in node.operands])


def _is_zero(node: Node) -> bool:
    return not node.uncast.operands and not torch.as_tensor(node.value).any()


def _is_over_nothing(node: Node) -> bool:
    return bool(node.kind) and any(not each.size for each in node.operands)
