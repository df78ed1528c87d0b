"""One part's scalar as a function of its sums, so that the same function of all parts' sums is the whole batch's."""

from __future__ import annotations

import zlib
from itertools import zip_longest
from typing import Any, List, NamedTuple, Sequence

import torch
from torch import Tensor

from .pattern import COUNT, INSIDE, SAME, TERMS, Pattern
from .tape import MEAN, SUM, Node

Amounts = List[Any]  # a number or a list for each leaf. Those of sums add up over the parts.


class Leaf(NamedTuple):
    """A value that the formula starts from. A mean counts as its sum, which is its value times `count`."""

    pattern: Pattern
    node: Node
    count: Any = 1

    @property
    def is_sum(self) -> bool:
        """Else it is the same in every part."""
        return self.pattern.name != SAME

    @property
    def tensor(self) -> Tensor | None:
        """From which backward can start."""
        return self.node.value if getattr(self.node.value, "requires_grad", False) else None

    @property
    def is_trained(self) -> bool:
        """Whether the loss's gradient passes through it."""
        return self.tensor is not None or (self.node.is_hidden and self.pattern.is_learned)


class _Step(NamedTuple):
    node: Node | None  # None for a leaf
    operands: Sequence[int]  # earlier steps


class Mismatch(Exception):
    """The tape does not have the pattern."""


class Formula:
    """A `pattern`, filled in from the tape that ends at `root`.

    Attributes:
        key: is equal for parts that have the same formula.
        has_gap: whether a sum came from code that the tape cannot see, such as a collective.
        amounts, value: this part's own, once they are `read`.
    """

    def __init__(self, pattern: Pattern, root: Node) -> None:
        self.root, self.has_gap = root, False
        self.leaves: list[Leaf] = []
        self._steps: list[_Step] = []
        self._names: list[Any] = []
        self._places: dict[Node, int] = {}
        self._match(pattern, root)
        self.key = zlib.crc32(repr(self._names).encode())

    @classmethod
    def of_mean(cls, value: Any, count: float) -> Formula:
        """For a value that is known to be a mean over `count`."""
        return cls(Pattern("div", (Pattern(SUM, is_learned=True), Pattern(COUNT))), Node(value, kind=MEAN, count=count))

    def _match(self, pattern: Pattern, node: Node) -> int:
        if node not in self._places:
            call = node.uncast  # a leaf keeps its cast, in which a collective may have left another value
            if pattern.name == "div" and call.kind == MEAN:
                total, count = pattern.operands
                parts = [self._add_leaf(Leaf(total, node, call.count)), self._add_leaf(Leaf(count, Node(call.count)))]
                self._add(_Step(Node(node.value, replay=_quotient), parts), "div")
            elif pattern.name == INSIDE:
                if call.divisor is None:
                    raise Mismatch
                total, count = pattern.operands
                parts = [self._add_leaf(Leaf(total, node, call.divisor.value)), self._match(count, call.divisor)]
                self._add(_Step(Node(node.value, replay=_quotient), parts), "div")
            elif pattern.operands:
                name = pattern.name.rstrip("()")
                if (name, len(pattern.operands)) != (call.name, len(call.operands)):
                    raise Mismatch
                self._add(_Step(call, list(map(self._match, pattern.operands, call.operands))), name)
            elif _fits(pattern, call):
                self.has_gap |= pattern.name in (SUM, COUNT) and not call.kind
                self._add_leaf(Leaf(pattern, node))
            else:
                raise Mismatch
            self._places[node] = len(self._steps) - 1
        return self._places[node]

    def _add_leaf(self, leaf: Leaf) -> int:
        self.leaves.append(leaf)
        return self._add(_Step(None, ()), (leaf.is_sum, leaf.pattern.power, leaf.node.size))

    def _add(self, step: _Step, name: Any) -> int:
        self._steps.append(step)
        self._names.append((name, *step.operands))
        return len(self._steps) - 1

    def inputs(self, with_learned: bool = True) -> list[Any]:
        """The tensors and numbers whose values `read` needs. Ones may stand in for those that depend on weights."""

        def value_of(leaf: Leaf) -> Any:
            x = leaf.node.value
            return x if with_learned or not leaf.pattern.is_learned else [1.0] * len(x) if x.ndim else 1.0

        return [self.root.value, *(x for leaf in self.leaves for x in (value_of(leaf), leaf.count))]

    def read(self, values: Sequence[Any] | None = None) -> Formula:
        """Take the values of the `inputs` to the host, unless they are given."""
        self.value, *rest = values or _on_host(self.inputs())
        self.amounts: Amounts = []
        self.factors: list[Any] = []  # the derivative of each amount by its leaf's value
        for leaf, value, count in zip(self.leaves, rest[::2], rest[1::2]):
            power, factor = leaf.pattern.power, count
            if power != 1 or count != 1:
                x = as_double(value) if count else as_double(value).zero_()  # a mean over nothing is NaN
                value, factor = (count * x**power).tolist(), count * power * x ** (power - 1)
            self.amounts.append(value)
            self.factors.append(factor)
        return self

    def evaluate(self, amounts: Amounts, slopes_of: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """The value for these amounts, in float64, and its derivatives by those at the places `slopes_of`."""
        with torch.inference_mode(False), torch.enable_grad():
            given = [_as_operand(leaf, amount) for leaf, amount in zip(self.leaves, amounts)]
            inputs = [given[place].requires_grad_() for place in slopes_of]
            leaves = (x if (p := leaf.pattern.power) == 1 else x ** (1 / p) for leaf, x in zip(self.leaves, given))
            values: list[Any] = []
            for node, operands in self._steps:
                values.append(next(leaves) if node is None else _replay(node, [values[each] for each in operands]))
            value = as_double(values[-1])
            slopes = torch.autograd.grad(value, inputs, allow_unused=True) if inputs and value.requires_grad else None
        found = zip(inputs, slopes or [None] * len(inputs))
        return value.detach(), [torch.zeros_like(x) if slope is None else slope for x, slope in found]

    def scaled(self, factor: float, amounts: Amounts | None = None) -> Amounts:
        """Rough amounts for `factor` times the rows. None is zero. Without `amounts`, they are made up."""
        if amounts is None:
            values = (leaf.node.value for leaf in self.leaves)
            amounts = [torch.full(x.shape, 3).tolist() if isinstance(x, Tensor) else x for x in values]
        return [
            (as_double(amount).where(as_double(amount) != 0, 1.0) * factor).tolist() if leaf.is_sum else amount
            for leaf, amount in zip(self.leaves, amounts)
        ]

    def is_faithful(self) -> bool:
        """Whether it gives about the model's own value, as it does unless something has acted unseen."""
        own, actual = self.evaluate(self.amounts)[0], as_double(self.value)
        terms = [
            x.value for node, _ in self._steps if node and node.name in ("add", "sub", "rsub") for x in node.operands
        ]
        scale = max(float(as_double(x).detach().abs().max()) for x in (actual, *terms))
        return not ((own - actual).abs() > scale / 8).any()

    def numbers(self) -> list[Any]:
        """The plain numbers that it starts from."""
        return [leaf.node.value for leaf in self.leaves if leaf.pattern.is_number]


def unpacked(inputs: list[Any], row: Tensor) -> list[Any]:
    """The values of a formula's inputs, from a `row` that has those of its tensors."""
    pieces = iter(row.split([x.numel() for x in inputs if isinstance(x, Tensor)]))
    return [next(pieces).reshape(x.shape).tolist() if isinstance(x, Tensor) else x for x in inputs]


def _on_host(inputs: list[Any]) -> list[Any]:
    """The host waits for a GPU only once."""
    inputs = [x.tolist() if isinstance(x, Tensor) and x.is_cpu else x for x in inputs]
    rest = [x.detach().reshape(-1).double() for x in inputs if isinstance(x, Tensor)]
    return unpacked(inputs, torch.cat(rest).cpu()) if rest else inputs


def _fits(pattern: Pattern, node: Node) -> bool:
    if pattern.is_number == isinstance(node.value, Tensor):
        return False
    return pattern.name in (SAME, TERMS) or node.kind != MEAN


def as_double(x: Any) -> Tensor:
    """A number, list or tensor, on the host."""
    return torch.as_tensor(x, dtype=torch.float64, device="cpu")


def _as_operand(leaf: Leaf, amount: Any) -> Any:
    """Plain numbers may be dims, and constant integers may be indices."""
    value = leaf.node.value
    if leaf.pattern.is_number:
        return amount
    is_index = not leaf.is_sum and isinstance(value, Tensor) and not value.is_floating_point()
    return as_double(amount).to(value.dtype if is_index else torch.float64)


def _quotient(values: list[Any]) -> Any:
    return values[0] / values[1]


def _replay(node: Node, values: list[Any]) -> Any:
    assert node.replay is not None
    casts = (getattr(each.value, "is_floating_point", bool)() for each in node.operands)  # as of a bool to a float
    out = node.replay([x.double() if is_float else x for x, is_float in zip_longest(values, casts)])
    out = out.to("cpu", torch.float64 if out.is_floating_point() else out.dtype)
    has_passed = any(getattr(each.value, "requires_grad", False) for each in node.operands)
    return out.detach() if has_passed and not node.value.requires_grad else out
