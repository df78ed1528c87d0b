"""Learns how a scalar combines rows, from two tapes: one of a few rows, and one of those rows twice.

What remains, once the rows are gone, is arithmetic on sums over the rows and on values that are the same in any part:

    F.cross_entropy(logits, labels)                      div(sum, sum)        the second counts the labels
    (x * mask).sum() / len(x) + 0.1 * weight.norm()      add(div(sum, sum), same)
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..analysis.mixing import Mixing
from .tape import MEAN, NORM, SUM, Node

SAME = "same"
TERMS = "terms"  # a sum that a loop over the rows has made
COUNT = "count"  # what a mean divides by


class Pattern(NamedTuple):
    """A call with its operands, or a leaf. A sum's value to the `power` is what adds up over the parts."""

    name: str
    operands: tuple[Pattern, ...] = ()
    power: int = 1
    is_learned: bool = False  # whether it depends on the weights
    is_number: bool = False  # whether Python holds it, as it does `len(x)` or `mask.sum().item()`
    is_size: bool = False  # whether it counts all rows or elements, whatever their values


class Unclear(Exception):
    """A value of the whole batch cannot be had from those of its parts. The text says why."""


class Mixes(Unclear):
    """That is because rows depend on each other."""


def check_apart(mixing: Mixing | None, x: object) -> None:
    """Raise if `x` depends on several rows."""
    if mixing is not None and (cause := mixing.cause(x)) is not None:
        raise Mixes(f"depends on {cause}, which mixes the rows")


def learn(once: Node, twice: Node, mixing: Mixing, may_mix: bool) -> Pattern:
    """The pattern of a scalar. `mixing` has the ids of the second run. If the model `may_mix`, that is its business."""
    found: dict[tuple[Node, Node], Pattern] = {}
    strict = None if may_mix else mixing

    def has_rows(node: Node) -> bool:
        return mixing[node.value] is not None and mixing.cause(node.value) is None

    def pattern_of(a: Node, b: Node) -> Pattern:
        a, b = a.uncast, b.uncast
        if (a, b) not in found:
            found[a, b] = find(a, b)
        return found[a, b]

    def find(a: Node, b: Node) -> Pattern:
        is_learned = isinstance(b.value, Tensor) and mixing.is_learned(b.value)
        if b.name == "add" and sum(map(has_rows, b.operands)) > 1:
            if not all(has_rows(each) or _is_zero(each) for each in b.operands):
                raise Unclear("adds other terms to those of a loop over the rows, in one sum")
            return Pattern(TERMS, is_learned=is_learned)
        if has_rows(b):
            raise Unclear(f"takes a value of one row, with {b.name or 'an index'}")
        if (a.name, len(a.operands)) != (b.name, len(b.operands)) or a.size != b.size:
            check_apart(strict, b.value)
            raise Unclear(f"is computed in another way for another number of rows, at {b.name or 'a tensor'}")
        if any(has_rows(y) or x.size != y.size for x, y in zip(a.operands, b.operands)) or _is_over_nothing(b):
            for each in b.operands:
                check_apart(strict, each.value)
            if not b.kind:
                raise Unclear(f"combines the rows with {b.name}, which is no sum or mean")
            is_size = type(b.count) is int and not any(mixing.is_picked(each.value) for each in b.operands)
            return _sum_over_rows(b, is_learned, is_size)
        if not b.operands or not all(map(_is_small, b.operands)):
            for each in (*b.operands, b):
                check_apart(strict, each.value)
            leaf = _by_value(a, b, is_learned)
            return leaf._replace(is_size=leaf.is_number and leaf.name == SUM and b.value not in mixing.numbers)
        return _call(b, tuple(map(pattern_of, a.operands, b.operands)), is_learned)

    return pattern_of(once, twice)


def assume(root: Node) -> Pattern:
    """For a model that could not be tried: each first reduction is taken to be over the rows."""
    found: dict[Node, Pattern] = {}

    def pattern_of(node: Node, is_divisor: bool = False) -> Pattern:
        if (node := node.uncast) not in found:
            is_learned = isinstance(node.value, Tensor) and node.value.is_floating_point() and not is_divisor
            if node.kind in (SUM, MEAN) and any(getattr(each.value, "ndim", 0) for each in node.operands):
                found[node] = _sum_over_rows(node, is_learned)
            elif node.operands and all(map(_is_small, node.operands)):
                divides = [is_divisor or (node.name == "div" and place == 1) for place in range(len(node.operands))]
                found[node] = _call(node, tuple(map(pattern_of, node.operands, divides)), is_learned)
            else:
                found[node] = _same(node, is_learned)
        return found[node]

    return pattern_of(root)


def _sum_over_rows(node: Node, is_learned: bool, is_size: bool = False) -> Pattern:
    total = Pattern(SUM, (), int(node.count) if node.kind == NORM else 1, is_learned)
    return Pattern("div", (total, Pattern(COUNT, is_size=is_size))) if node.kind == MEAN else total


def _same(node: Node, is_learned: bool) -> Pattern:
    return Pattern(SAME, is_learned=is_learned, is_number=not isinstance(node.value, Tensor))


def _call(node: Node, operands: tuple[Pattern, ...], is_learned: bool) -> Pattern:
    is_same = all(each.name == SAME for each in operands)
    return _same(node, is_learned) if is_same else Pattern(f"{node.name}()", operands)


def _by_value(once: Node, twice: Node, is_learned: bool) -> Pattern:
    """A value whose making the tape has not seen."""
    a, b = (torch.as_tensor(x.value, dtype=torch.float64, device="cpu").detach() for x in (once, twice))
    for factor, name, power in ((1, SAME, 1), (2, SUM, 1), (0.5, SUM, -1)):
        if torch.allclose(a * factor, b, rtol=1e-5, atol=0, equal_nan=True):
            return _same(twice, is_learned)._replace(name=name, power=power)
    raise Unclear(f"depends on a value that goes from {a.tolist()} to {b.tolist()} when the rows are doubled")


def _is_small(node: Node) -> bool:
    return node.value.ndim < 2 if isinstance(node.value, Tensor) else isinstance(node.value, (int, float))


def _is_zero(node: Node) -> bool:
    return not node.uncast.operands and not torch.as_tensor(node.value).any()


def _is_over_nothing(node: Node) -> bool:
    return bool(node.kind) and any(not each.size for each in node.operands)
