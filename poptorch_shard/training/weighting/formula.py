"""One part's scalar as a function of its sums, so that the same function of all parts' sums is the whole batch's.

A tape shows the arithmetic, but not which of its values are sums over the rows. A *pattern* says that:

    F.cross_entropy(logits, labels)                      div(sum, count)
    (x * mask).sum() / len(x) + 0.1 * weight.norm()      add(div(sum, sum), same)

A *formula* is a pattern that is filled in from one part's tape. Its *variables* are the ends of the pattern.
"""

from __future__ import annotations

import zlib
from typing import Any, Dict, List, NamedTuple, Sequence

import torch
from torch import Tensor

from .errors import OtherBranch
from .tape import MEAN, NORM, SUM, Node

Amounts = List[Any]  # a number or a list for each variable. Those of sums add up over the parts.
Slopes = Dict[int, Tensor]  # a formula's derivatives by its amounts, by their places

# What a pattern can be, beside a SUM and a call
SAME = "same"  # in every part
COUNT = "count"  # what a mean divides by
LOOP_SUM = "loop sum"  # a sum that a loop over the rows has made
DIVIDED_TERMS = "divided terms"  # a quotient whose terms were divided before they were summed


class Pattern(NamedTuple):
    """A call with its operands, or a variable. A sum's value to the `power` is what adds up over the parts."""

    name: str
    operands: tuple[Pattern, ...] = ()
    power: int = 1
    is_learned: bool = False  # whether it depends on the weights
    is_number: bool = False  # whether Python holds it, as it does `len(x)` or `mask.sum().item()`
    is_size: bool = False  # whether it counts all rows or elements, so that even an empty part adds to it

    @classmethod
    def of_reduction(cls, node: Node, is_learned: bool, is_size: bool = False) -> Pattern:
        """For one over the rows. A mean is a sum over a count."""
        total = cls(SUM, (), int(node.count) if node.kind == NORM else 1, is_learned)
        return cls("div", (total, cls(COUNT, is_size=is_size))) if node.kind == MEAN else total

    @classmethod
    def of_constant(cls, node: Node, is_learned: bool) -> Pattern:
        """For a value that is the same in every part."""
        return cls(SAME, is_learned=is_learned, is_number=not isinstance(node.value, Tensor))

    @classmethod
    def of_call(cls, node: Node, operands: tuple[Pattern, ...], is_learned: bool) -> Pattern:
        """For any other call."""
        is_same = all(each.name == SAME for each in operands)
        return cls.of_constant(node, is_learned) if is_same else cls(f"{node.name}()", operands)


class Variable(NamedTuple):
    """A value that a formula starts from. A mean counts as its sum, which is its value times `count`."""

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

    def operand(self, amount: Any) -> Any:
        """An amount as `evaluate` computes with it. Plain numbers may be dims, and constant integers may be indices."""
        if self.pattern.is_number:
            return amount
        value = self.node.value
        is_index = not self.is_sum and isinstance(value, Tensor) and not value.is_floating_point()
        return as_double(amount).to(value.dtype if is_index else torch.float64)


class _Line(NamedTuple):
    """A formula is a list of these. Each is the next variable, or a call on the values of earlier lines."""

    call: Node | None
    operands: Sequence[int]


class Formula:
    """A `pattern`, filled in from the tape that ends at `root`. Raises `OtherBranch` if the tape does not have it.

    Attributes:
        key: is equal for parts that have the same formula.
        has_unseen_sum: whether a sum came from code that the tape cannot see, such as a collective.
        value, amounts: this part's own, once they are `read`.
        factors: the derivative of each amount by its variable's value, from then too.
    """

    def __init__(self, pattern: Pattern, root: Node) -> None:
        self.root, self.has_unseen_sum = root, False
        self.variables: list[Variable] = []
        self._lines: list[_Line] = []
        self._names: list[Any] = []
        self._places: dict[Node, int] = {}
        self._fill_in(pattern, root)
        self.key = zlib.crc32(repr(self._names).encode())

    @classmethod
    def of_mean(cls, value: Any, count: float) -> Formula:
        """For a value that is known to be a mean over `count`."""
        node = Node(value, kind=MEAN, count=count)
        return cls(Pattern.of_reduction(node, is_learned=True), node)

    def _fill_in(self, pattern: Pattern, node: Node) -> int:
        """Add the lines that compute `node`, and return the place of the last."""
        if node in self._places:
            return self._places[node]
        call = node.uncast  # a variable keeps its cast, in which a collective may have left another value
        quotient = Node(node.value, replay=lambda values: values[0] / values[1])
        if pattern.name == "div" and call.kind == MEAN:
            total, count = pattern.operands
            above = self._add_variable(Variable(total, node, call.count))
            self._add(_Line(quotient, [above, self._add_variable(Variable(count, Node(call.count)))]), "div")
        elif pattern.name == DIVIDED_TERMS:
            if call.divisor is None:
                raise OtherBranch
            total, count = pattern.operands
            above = self._add_variable(Variable(total, node, call.divisor.value))
            self._add(_Line(quotient, [above, self._fill_in(count, call.divisor)]), "div")
        elif pattern.operands:
            if (pattern.name.rstrip("()"), len(pattern.operands)) != (call.name, len(call.operands)):
                raise OtherBranch
            self._add(_Line(call, list(map(self._fill_in, pattern.operands, call.operands))), call.name)
        elif _fits(pattern, call):
            self.has_unseen_sum |= pattern.name in (SUM, COUNT) and not call.kind
            self._add_variable(Variable(pattern, node))
        else:
            raise OtherBranch
        self._places[node] = len(self._lines) - 1
        return self._places[node]

    def _add_variable(self, variable: Variable) -> int:
        self.variables.append(variable)
        return self._add(_Line(None, ()), (variable.is_sum, variable.pattern.power, variable.node.size))

    def _add(self, line: _Line, name: Any) -> int:
        self._lines.append(line)
        self._names.append((name, *line.operands))
        return len(self._lines) - 1

    def inputs(self, with_learned: bool = True) -> list[Any]:
        """What `read` needs: the scalar, then each variable's value and count. Ones may stand for learned values."""

        def value_of(variable: Variable) -> Any:
            x = variable.node.value
            return x if with_learned or not variable.pattern.is_learned else [1.0] * len(x) if x.ndim else 1.0

        return [self.root.value, *(x for each in self.variables for x in (value_of(each), each.count))]

    def read(self, values: Sequence[Any] | None = None) -> Formula:
        """Take the values of the `inputs` to the host, unless they are given."""
        self.value, *rest = values or _on_host(self.inputs())
        self.amounts: Amounts = []
        self.factors: list[Any] = []
        for variable, value, count in zip(self.variables, rest[::2], rest[1::2]):
            power, factor = variable.pattern.power, count
            if power != 1 or count != 1:
                x = as_double(value) if count else as_double(value).zero_()  # a mean over nothing is NaN
                value, factor = (count * x**power).tolist(), count * power * x ** (power - 1)
            self.amounts.append(value)
            self.factors.append(factor)
        return self

    def evaluate(self, amounts: Amounts) -> Tensor:
        """The value for these amounts, in float64."""
        with torch.no_grad():
            return self._compute([each.operand(amount) for each, amount in zip(self.variables, amounts)])

    def differentiate(self, amounts: Amounts) -> tuple[float, Slopes]:
        """The value, and its derivatives by the amounts through which gradients may pass."""
        with torch.inference_mode(False), torch.enable_grad():
            operands = [each.operand(amount) for each, amount in zip(self.variables, amounts)]
            places = [i for i, each in enumerate(self.variables) if each.is_trained or each.pattern.is_learned]
            inputs = [operands[place].requires_grad_() for place in places]
            value = self._compute(operands)
            grads = torch.autograd.grad(value, inputs, allow_unused=True) if inputs and value.requires_grad else ()
        slopes = {place: torch.zeros_like(x) for place, x in zip(places, inputs)}
        slopes.update({place: grad for place, grad in zip(places, grads) if grad is not None})
        return float(value.detach()), slopes

    def _compute(self, operands: list[Any]) -> Tensor:
        powers = (each.pattern.power for each in self.variables)
        variables = (x if power == 1 else x ** (1 / power) for x, power in zip(operands, powers))
        values: list[Any] = []
        for call, places in self._lines:
            values.append(next(variables) if call is None else _replay(call, [values[each] for each in places]))
        return as_double(values[-1])

    def rough_amounts(self, factor: float, amounts: Amounts | None = None) -> Amounts:
        """Those of `factor` times the rows, with no sum of zero. Without `amounts`, they are made up."""
        if amounts is None:
            values = (each.node.value for each in self.variables)
            amounts = [torch.full(x.shape, 3).tolist() if isinstance(x, Tensor) else x for x in values]
        return [
            (as_double(amount).where(as_double(amount) != 0, 1.0) * factor).tolist() if each.is_sum else amount
            for each, amount in zip(self.variables, amounts)
        ]

    def is_faithful(self) -> bool:
        """Whether it gives about the model's own value, as it does unless something has acted unseen."""
        own, actual = self.evaluate(self.amounts), as_double(self.value)
        additions = (call for call, _ in self._lines if call and call.name in ("add", "sub", "rsub"))
        terms = [each.value for call in additions for each in call.operands]
        scale = max(float(as_double(x).detach().abs().max()) for x in (actual, *terms))
        return not ((own - actual).abs() > scale / 8).any()


def as_double(x: Any) -> Tensor:
    """A number, list or tensor, on the host."""
    return torch.as_tensor(x, dtype=torch.float64, device="cpu")


def unpacked(inputs: list[Any], row: Tensor) -> list[Any]:
    """The values of a formula's inputs, from a `row` that has those of its tensors."""
    values = iter(row.split([x.numel() for x in inputs if isinstance(x, Tensor)]))
    return [next(values).reshape(x.shape).tolist() if isinstance(x, Tensor) else x for x in inputs]


def _on_host(inputs: list[Any]) -> list[Any]:
    """The host waits for a GPU only once."""
    inputs = [x.tolist() if isinstance(x, Tensor) and x.is_cpu else x for x in inputs]
    rest = [x.detach().reshape(-1).double() for x in inputs if isinstance(x, Tensor)]
    return unpacked(inputs, torch.cat(rest).cpu()) if rest else inputs


def _fits(variable: Pattern, node: Node) -> bool:
    if variable.is_number == isinstance(node.value, Tensor):
        return False
    return variable.name in (SAME, LOOP_SUM) or node.kind != MEAN


def _replay(call: Node, values: list[Any]) -> Any:
    """Make the call on other values, in float64. A gradient passes through it if one did in the model."""
    assert call.replay is not None
    for place, each in enumerate(call.operands):
        if isinstance(each.value, Tensor) and each.value.is_floating_point():  # as after a cast of a bool
            values[place] = values[place].double()
    out = call.replay(values)
    out = out.to("cpu", torch.float64 if out.is_floating_point() else out.dtype)
    has_passed = any(getattr(each.value, "requires_grad", False) for each in call.operands)
    return out.detach() if has_passed and not call.value.requires_grad else out
