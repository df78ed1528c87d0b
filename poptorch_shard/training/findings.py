"""What each value in a step's result is to the whole batch: rows of it, a scalar with a formula, or a constant."""

from __future__ import annotations

from typing import Any, Dict, Iterator, NamedTuple, Sequence

import numpy
from torch import Tensor

from ..trees import leaves, tensors_in
from . import pattern
from .formula import Formula, Mismatch
from .pattern import Evidence, Mixes, Unclear, magnitude_of
from .tape import Tape


class Rows(NamedTuple):
    """A tensor with the rows along `dim`. With None, a list with an item for each."""

    dim: int | None
    ndim: int = 0


class Constant(NamedTuple):
    """What does not depend on the rows: a tensor, whose `value` is None here, or a plain value."""

    value: Any = None


Findings = Dict[str, Any]  # by path: `Rows`, a `Constant`, a `Pattern`, or None for what is left as it is
Reading = Dict[str, Any]  # the same for one part, with a `Formula` in the place of each pattern


class Run(NamedTuple):
    """One call of the model."""

    result: Any
    tape: Tape
    name: str  # of the result, in messages

    def leaves(self, findings: Findings) -> dict[str, Any]:
        """Its values. A list with an item for each row counts as one."""
        return leaves(self.result, self.name, lambda _, path: isinstance(findings.get(path), Rows))

    def lengths(self) -> dict[str, int]:
        """Those of its lists and tuples."""
        found: dict[str, int] = {}
        leaves(self.result, self.name, lambda x, path: isinstance(x, (list, tuple)) and found.update({path: len(x)}))
        return found


class Wanted(NamedTuple):
    """What a step needs to know."""

    joins_rows: bool  # as opposed to only floats
    is_weighted: bool  # whether the user has said how floats are weighted, and accepts rows that mix


def is_scalar(x: Any) -> bool:
    """Whether `x` is a float, such as a loss."""
    if isinstance(x, Tensor):
        return not x.ndim and (x.is_floating_point() or x.is_complex())
    return isinstance(x, (float, numpy.floating))


def learn(once: Run, twice: Run, evidence: Evidence, wanted: Wanted) -> Findings:
    """From runs on a few rows and on those twice."""
    lengths = once.lengths()
    found: Findings = {path: Rows(None) for path, n in twice.lengths().items() if lengths.get(path, n) != n}
    first, second = once.leaves(found), twice.leaves(found)
    if first.keys() != second.keys():
        raise Unclear(f"{min(first.keys() ^ second.keys())} exists only for some numbers of rows")
    for path, (a, b) in ((path, (first[path], second[path])) for path in first):
        try:
            if is_scalar(b) and wanted.is_weighted:
                found[path] = None
            elif isinstance(b, Tensor) and a.shape != b.shape:
                found[path] = _rows_of(a, b, evidence._replace(may_mix=evidence.may_mix or wanted.is_weighted))
            elif isinstance(b, Tensor) and not b.numel():  # as from a mask that has picked nothing
                found[path] = Rows(list(b.shape).index(0), b.ndim)
            elif is_scalar(b) or (wanted.joins_rows and (twice.tape.node_of(b).operands or _is_size(a, b, evidence))):
                found[path] = pattern.learn(once.tape.node_of(a), twice.tape.node_of(b), evidence)
            elif path not in found:
                found[path] = _constant(a, b, evidence) if wanted.joins_rows else None
            elif tensors_in(b) and wanted.joins_rows:
                raise Unclear("has a tensor for each row")
        except Unclear as error:
            if is_scalar(b) or wanted.joins_rows:
                raise type(error)(f"{path} {error}") from None
            found[path] = None
    return {path: found[path] for path in first}


def check_halves(findings: Findings, whole: Run, halves: Sequence[Run], tolerance: float) -> None:
    """Raise unless the runs on two halves of some rows add up to the `whole` one. Python's values carry no ids."""
    sizes = [dict(_magnitudes(match(findings, run), run)) for run in (whole, *halves)]
    for (path, place), (amount, scale) in sizes[0].items():
        if abs(amount - sum(each[path, place][0] for each in sizes[1:])) > tolerance * scale:
            raise Mixes(f"{path} depends on values that Python reads from a tensor, and that mix the rows")


def _magnitudes(reading: Reading, run: Run) -> Iterator[tuple[Any, tuple[float, float]]]:
    """Of what depends on the weights and adds up over the rows: its total, and a scale for its rounding."""
    for path, x in run.leaves(reading).items():
        if isinstance(found := reading[path], Formula):
            for place, (leaf, amount) in enumerate(zip(found.leaves, found.read().amounts)):
                if leaf.is_sum and leaf.pattern.is_learned:
                    total, call = float(numpy.sum(amount)), leaf.node.uncast
                    terms = call.operands[0].value if call.name in ("sum", "mean") else 0
                    yield (path, place), (total, max(abs(total), magnitude_of(terms)))
        elif isinstance(found, Rows) and isinstance(x, Tensor) and x.is_floating_point():
            yield (path, 0), (magnitude_of(x), magnitude_of(x))


def _is_size(once: Any, twice: Any, evidence: Evidence) -> bool:
    """Whether it is a plain int such as `len(x)`."""
    return type(twice) is int and twice == 2 * once != 0 and twice not in evidence.mixing.numbers


def _rows_of(once: Tensor, twice: Tensor, evidence: Evidence) -> Rows:
    evidence.check_apart(twice)
    dims = [dim for dim, (a, b) in enumerate(zip(once.shape[::-1], twice.shape[::-1]), 1) if a != b]
    if once.ndim != twice.ndim or len(dims) > 1:
        raise Unclear(f"has the shape {tuple(once.shape)}, and {tuple(twice.shape)} for twice the rows")
    ids = evidence.mixing[twice]
    if (ids is None or twice.is_floating_point()) and not evidence.grows(once, twice):  # rounding may flip an argmax
        raise Unclear("has rows that depend on the others, or on how many there are")
    if ids is not None and not evidence.may_mix:
        order = numpy.moveaxis(ids, -dims[0], 0).ravel()
        if (numpy.diff(order[order > 0]) < 0).any():
            raise Unclear("does not have the rows one after the other")
    return Rows(twice.ndim - dims[0], twice.ndim)


def _constant(once: Any, twice: Any, evidence: Evidence) -> Constant | None:
    if isinstance(twice, Tensor):
        evidence.check_apart(twice)
        if evidence.mixing[twice] is not None:
            raise Unclear("holds some of the rows, but does not grow with them")
        return Constant()
    if not isinstance(twice, (int, str, numpy.ndarray, numpy.generic)):
        return None
    if not numpy.array_equal(once, twice):
        raise Unclear(f"is a plain {type(twice).__name__} that depends on the rows")
    return Constant(twice)


def match(findings: Findings, run: Run) -> Reading:
    """Raise `Mismatch` unless the findings hold for this run."""
    values, reading = run.leaves(findings), dict(findings)
    if values.keys() != findings.keys():
        raise Mismatch(f"{min(values.keys() ^ findings.keys())} is not always there")
    for path, found in findings.items():
        if isinstance(found, pattern.Pattern):
            try:
                reading[path] = Formula(found, run.tape.node_of(values[path]))
            except Mismatch:
                raise Mismatch(f"{path} is not computed as it is in a trial") from None
        elif isinstance(found, Rows) and found.ndim != getattr(values[path], "ndim", 0):
            raise Mismatch(f"{path} has other dims for other rows")
        elif getattr(found, "value", None) is not None and not numpy.array_equal(found.value, values[path]):
            raise Mismatch(f"{path} is a plain {type(found.value).__name__} that depends on the rows")
    return reading


def weighted(run: Run, reading: Reading, weight: float) -> Reading:
    """The formulas of the output's floats, if the user has given the part's `weight`."""
    return {path: Formula.of_mean(x, weight) for path, x in run.leaves(reading).items() if is_scalar(x)}


def formulas_in(reading: Reading) -> dict[str, Formula]:
    """Those of its scalars, by path."""
    return {path: each for path, each in reading.items() if isinstance(each, Formula)}
