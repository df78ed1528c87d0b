"""Finds what each value in a result is, by comparing two rehearsals: of a few rows, and of those rows twice.

What doubles in length has the rows, what doubles in value is a sum, and what stays is a constant. In the second
rehearsal the rows carry ids, which show any operator that mixes them.
"""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple, Sequence

import numpy
import torch
from torch import Tensor

from ...analysis.mixing import Mixing
from ...trees import leaves, tensors_in
from ..settings import Setting
from .errors import BRANCHES, CannotCombine, MixesRows
from .formula import DIVIDED_TERMS, LOOP_SUM, SAME, Pattern, as_double
from .results import Constant, Kinds, Result, Rows, is_scalar
from .tape import SUM, Node

ROUNDING = 0.03  # between two runs of a model in 16 bits
_OTHER_ROWS = "has terms that depend on the other rows, or on how many there are"


class Evidence(NamedTuple):
    """What the two rehearsals can show.

    Attributes:
        mixing: the ids of the second.
        may_mix: whether mixing is the user's own business, as in a model that communicates between data replicas.
        repeats: whether a row gives the same values in both, as it does unless random numbers differ.
    """

    mixing: Mixing
    may_mix: bool
    repeats: bool

    @property
    def can_compare_values(self) -> bool:
        """Whether a row's values must be the same among any others."""
        return self.repeats and not self.may_mix

    def check_apart(self, x: object) -> None:
        """Raise if `x` depends on several rows."""
        if not self.may_mix and (cause := self.mixing.cause(x)) is not None:
            raise MixesRows(f"depends on {cause}, which mixes the rows")

    def grows(self, once: Any, twice: Any, factor: float = 2) -> bool:
        """Whether the magnitudes of the second add up to `factor` times those of the first, as far as it can tell."""
        if not self.can_compare_values:
            return True
        return math.isclose(_magnitude(once) * factor, _magnitude(twice), rel_tol=ROUNDING)


def _magnitude(x: Any) -> float:
    """The sum of the absolute values that are finite."""
    return float((torch.as_tensor(x).detach() * 1).nan_to_num(0, 0, 0).abs().sum(dtype=torch.float64))


# The kinds of a result's values


def find_kinds(once: Result, twice: Result, evidence: Evidence, setting: Setting) -> Kinds:
    """Raises `CannotCombine` for a value that the step needs, and that has no kind."""
    joins_rows, is_weighted = not setting.is_local, setting.loss_weight is not None
    lengths = _list_lengths(once)
    lists = {path: Rows(None) for path, n in _list_lengths(twice).items() if lengths.get(path, n) != n}
    first, second = once.leaves(lists), twice.leaves(lists)
    if first.keys() != second.keys():
        raise CannotCombine(f"{min(first.keys() ^ second.keys())} exists only for some numbers of rows")

    def kind_of(path: str, a: Any, b: Any) -> Rows | Constant | Pattern | None:
        if is_scalar(b) and is_weighted:
            return None
        if isinstance(b, Tensor) and a.shape != b.shape:
            return _rows_of(a, b, evidence._replace(may_mix=evidence.may_mix or is_weighted))
        if isinstance(b, Tensor) and not b.numel():  # as from a mask that has picked nothing
            return Rows(list(b.shape).index(0), b.ndim)
        if is_scalar(b) or (joins_rows and (twice.tape.node_of(b).operands or _is_size(a, b, evidence))):
            return _Patterns(evidence).of(once.tape.node_of(a), twice.tape.node_of(b))
        if path not in lists:
            return _constant(a, b, evidence) if joins_rows else None
        if tensors_in(b) and joins_rows:
            raise CannotCombine("has a tensor for each row")
        return lists[path]

    kinds = dict.fromkeys(first)
    for path in first:
        try:
            kinds[path] = kind_of(path, first[path], second[path])
        except CannotCombine as error:
            if is_scalar(second[path]) or joins_rows:
                raise type(error)(f"{path} {error}") from None
    return kinds


def _list_lengths(result: Result) -> dict[str, int]:
    found: dict[str, int] = {}
    leaves(result.value, result.name, lambda x, path: isinstance(x, (list, tuple)) and found.update({path: len(x)}))
    return found


def _is_size(once: Any, twice: Any, evidence: Evidence) -> bool:
    """Whether it is a plain int such as `len(x)`."""
    return type(twice) is int and twice == 2 * once != 0 and twice not in evidence.mixing.numbers


def _rows_of(once: Tensor, twice: Tensor, evidence: Evidence) -> Rows:
    evidence.check_apart(twice)
    dims = [dim for dim, (a, b) in enumerate(zip(once.shape[::-1], twice.shape[::-1]), 1) if a != b]
    if once.ndim != twice.ndim or len(dims) > 1:
        raise CannotCombine(f"has the shape {tuple(once.shape)}, and {tuple(twice.shape)} for twice the rows")
    ids = evidence.mixing[twice]
    if (ids is None or twice.is_floating_point()) and not evidence.grows(once, twice):  # rounding may flip an argmax
        raise CannotCombine("has rows that depend on the others, or on how many there are")
    if ids is not None and not evidence.may_mix:
        order = numpy.moveaxis(ids, -dims[0], 0).ravel()
        if (numpy.diff(order[order > 0]) < 0).any():
            raise CannotCombine("does not have the rows one after the other")
    return Rows(twice.ndim - dims[0], twice.ndim)


def _constant(once: Any, twice: Any, evidence: Evidence) -> Constant | None:
    if isinstance(twice, Tensor):
        evidence.check_apart(twice)
        if evidence.mixing[twice] is not None:
            raise CannotCombine("holds some of the rows, but does not grow with them")
        return Constant()
    if not isinstance(twice, (int, str, numpy.ndarray, numpy.generic)):
        return None
    if not numpy.array_equal(once, twice):
        raise CannotCombine(f"is a plain {type(twice).__name__} that depends on the rows")
    return Constant(twice)


# The pattern of a scalar


class _Patterns:
    """Walks back along both tapes to the reductions over the rows. `a` is on the first tape, and `b` on the second."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._mixing = evidence, evidence.mixing
        self._found: dict[tuple[Node, Node], Pattern] = {}

    def of(self, a: Node, b: Node) -> Pattern:
        """The pattern of the value that both nodes stand for."""
        a, b = a.uncast, b.uncast
        if (a, b) not in self._found:
            self._found[a, b] = self._find(a, b, isinstance(b.value, Tensor) and self._mixing.is_learned(b.value))
        return self._found[a, b]

    def _find(self, a: Node, b: Node, is_learned: bool) -> Pattern:
        if b.name == "add" and sum(map(self._has_rows, b.operands)) > 1:
            return self._of_loop(a, b, is_learned)
        if self._has_rows(b):
            raise CannotCombine(f"takes a value of one row, with {b.name or 'an index'}")
        if a.size != b.size:
            self._evidence.check_apart(b.value)
        if (a.name, len(a.operands), a.size) != (b.name, len(b.operands), b.size):
            raise CannotCombine(BRANCHES)
        is_over_nothing = bool(b.kind) and any(not each.size for each in b.operands)
        if is_over_nothing or any(self._has_rows(y) or x.size != y.size for x, y in zip(a.operands, b.operands)):
            return self._of_reduction(a, b, is_learned)
        if not b.operands or not all(each.is_small for each in b.operands):
            return self._of_unseen(a, b, is_learned)
        return Pattern.of_call(b, tuple(map(self.of, a.operands, b.operands)), is_learned)

    def _has_rows(self, node: Node) -> bool:
        return self._mixing[node.value] is not None and self._mixing.cause(node.value) is None

    def _of_loop(self, a: Node, b: Node, is_learned: bool) -> Pattern:
        """A sum that Python has made, a row at a time. It may start from zero."""
        others = [each for each in b.operands if not self._has_rows(each)]
        if any(each.uncast.operands or torch.as_tensor(each.value).any() for each in others):
            raise CannotCombine("adds other terms to those of a loop over the rows, in one sum")
        once, twice = (torch.cat([torch.as_tensor(x.value).cpu().reshape(-1) for x in y.operands]) for y in (a, b))
        if not self._evidence.grows(once, twice):
            raise CannotCombine(_OTHER_ROWS)
        return Pattern(LOOP_SUM, is_learned=is_learned)

    def _of_reduction(self, a: Node, b: Node, is_learned: bool) -> Pattern:
        """A call that takes rows, and gives none."""
        rows = [(x.value, y.value) for x, y in zip(a.operands, b.operands) if x.size != y.size]
        odd = [pair for pair in rows if not self._evidence.grows(*pair)]
        terms = odd or [pair for pair in rows if self._mixing.cause(pair[1])]
        if len(terms) == 1 and a.divisor and b.divisor and self._are_divided(terms[0], a, b):
            return Pattern(DIVIDED_TERMS, (Pattern(SUM, is_learned=is_learned), self.of(a.divisor, b.divisor)))
        for each in b.operands:
            self._evidence.check_apart(each.value)
        if odd or not b.kind:
            raise CannotCombine(_OTHER_ROWS if odd else f"combines the rows with {b.name}, which is no sum or mean")
        is_size = type(b.count) is int and not any(self._mixing.is_picked(each.value) for each in b.operands)
        return Pattern.of_reduction(b, is_learned, is_size)

    def _are_divided(self, terms: tuple[Tensor, Tensor], a: Node, b: Node) -> bool:
        """Whether a sum's `terms` are divided by its `divisor`, a count, and depend on other rows in no other way."""
        assert a.divisor is not None and b.divisor is not None
        mixing, count, doubled = self._mixing, a.divisor.value, b.divisor.value
        causes = {mixing.cause(each.value) for each in b.operands} - {None, mixing.cause(doubled)}
        if causes or (isinstance(doubled, Tensor) and mixing.is_learned(doubled)):
            return False
        # An equal count has counted nothing, and so must the terms.
        factor = 0 if count == doubled else float(2 * count / doubled)
        return all(self._evidence.grows(x, y, factor) for x, y in (terms, (a.value, b.value)))

    def _of_unseen(self, a: Node, b: Node, is_learned: bool) -> Pattern:
        """A value whose making the tape has not seen. It must stay, double or halve."""
        for each in (*b.operands, b):
            self._evidence.check_apart(each.value)
        once, twice = as_double(a.value).detach(), as_double(b.value).detach()
        for factor, name, power in ((1, SAME, 1), (2, SUM, 1), (0.5, SUM, -1)):
            if torch.allclose(once * factor, twice, rtol=1e-5, atol=0, equal_nan=True):
                is_number = not isinstance(b.value, Tensor)
                is_size = is_number and name == SUM and b.value not in self._mixing.numbers
                return Pattern(name, (), power, is_learned, is_number, is_size)
        raise CannotCombine(
            f"depends on a value that goes from {once.tolist()} to {twice.tolist()} when the rows are doubled"
        )


# Values that pass through Python, where they lose their ids


def check_halves(kinds: Kinds, whole: Result, halves: Sequence[Result], tolerance: float) -> None:
    """Raise unless the results of two halves of some rows add up to that of the `whole`."""
    expected, *found = [dict(_additive(each.explained_by(kinds).read())) for each in (whole, *halves)]
    for (path, place), (amount, scale) in expected.items():
        if abs(amount - sum(each[path, place][0] for each in found)) > tolerance * scale:
            raise MixesRows(f"{path} depends on values that Python reads from a tensor, and that mix the rows")


def _additive(result: Result) -> Iterator[tuple[Any, tuple[float, float]]]:
    """Of what depends on the weights and adds up over the rows: its total, and a scale for its rounding."""
    for path, x in result.leaves().items():
        if formula := result.formulas.get(path):
            for place, (variable, amount) in enumerate(zip(formula.variables, formula.amounts)):
                if variable.is_sum and variable.pattern.is_learned:
                    total, call = float(numpy.sum(amount)), variable.node.uncast
                    terms = call.operands[0].value if call.name in ("sum", "mean") else 0
                    yield (path, place), (total, max(abs(total), _magnitude(terms)))
        elif isinstance(result.kinds[path], Rows) and isinstance(x, Tensor) and x.is_floating_point():
            yield (path, 0), (_magnitude(x), _magnitude(x))
