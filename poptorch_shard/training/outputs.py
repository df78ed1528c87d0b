"""Joins the outputs of the data replicas into those of the whole batch."""

from __future__ import annotations

import json
from typing import Any, Sequence

import torch
from torch import Tensor

from ..collectives.cuts import Cut, with_extent
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.pairs import Collective
from ..trees import map_leaves
from .findings import Constant, Reading, Rows, Run
from .formula import Formula
from .pattern import Unclear
from .weighting import WEIGH_IT, Refusal, Told, add_up

WAY_OUT = "Return tensors that have the rows, and sums or means of them, or pass data_axis=None. " + WEIGH_IT.replace(
    "the parts", "the parts' floats"
)


def join(run: Run, reading: Reading | str, has_rows: bool, group: ActiveGroup, joins_rows: bool) -> Any:
    """The whole batch's output, from each replica's `reading` of its own, or its reason for having none.

    A replica that has no rows has run on one stand-in.
    """
    values = {} if isinstance(reading, str) else run.leaves(reading)
    mine: Any = reading if isinstance(reading, str) else {}
    for path, value in values.items():
        if isinstance(found := reading[path], (Formula, Rows, Constant) if joins_rows else Formula):  # type: ignore[index]
            mine[path] = _describe(found, value)
    counts, told = zip(*group.exchange([has_rows, mine]))
    if problem := next((each for each in told if isinstance(each, str)), None):
        raise Refusal.of(problem, WAY_OUT)
    assert not isinstance(reading, str)
    parts = [each for each, count in zip(told, counts) if count] or list(told)
    scalars = _settle(reading, told, parts, group)

    def joined(value: Any, path: str) -> Any:
        found = reading[path]
        if isinstance(found, Formula):
            return like(value, scalars[path])
        if not isinstance(found, Rows):
            return value
        if not joins_rows:
            return value if has_rows else value[:0] if found.dim is None else value.narrow(found.dim, 0, 0)
        if found.dim is None:
            return type(value)(item for each in parts for item in each[path][1])
        lengths = tuple(each[path][1][found.dim] if count else 0 for each, count in zip(told, counts))
        shape = with_extent(parts[0][path][1], found.dim, 0)
        own = value if has_rows else value.new_empty(shape)
        return apply(Collective("unshard", join=Cut(found.dim, lengths)), own, group)

    return map_leaves(joined, run.result, run.name, lambda _, path: isinstance(reading.get(path), Rows))


def like(value: Any, number: Any) -> Any:
    """A number or list, in the form of the output's `value`."""
    return torch.tensor(number, dtype=torch.float64).to(value) if isinstance(value, Tensor) else type(value)(number)


def _describe(found: Any, value: Any) -> list[Any]:
    """The kind of a value, and what the others need to know of it."""
    if isinstance(found, Formula):
        return ["scalar", Told.of(found)]
    if isinstance(found, Constant):
        return ["constant", float(value.double().sum()) if isinstance(value, Tensor) else repr(value)]
    if found.dim is not None:
        return [f"rows on dim {found.dim}", list(value.shape)]
    try:
        return ["items", list(value) if json.loads(json.dumps(list(value))) == list(value) else None]
    except TypeError:
        return ["items", None]


def _settle(reading: Reading, told: Sequence[Any], parts: Sequence[Any], group: ActiveGroup) -> dict[str, Any]:
    """The whole batch's scalars. Raises on every replica unless all values can be joined."""
    mine: Any = {}
    try:
        for path in {path: None for theirs in told for path in theirs}:
            facts = [theirs[path][1] for theirs in parts if path in theirs]
            if len({theirs.get(path, [None])[0] for theirs in told}) > 1:
                raise Unclear(f"{path} is not alike on all data replicas")
            if not isinstance(found := reading[path], Formula):
                _check(path, found, facts)
            elif whole := add_up([Told(*each) for each in facts], [found], path):
                mine[path] = found.evaluate(whole[1])[0].tolist()
    except Unclear as error:
        mine = str(error)
    results = group.exchange(mine) if any(kind == "scalar" for each in told for kind, _ in each.values()) else [mine]
    if problem := next((each for each in results if isinstance(each, str)), None):
        raise Refusal.of(problem, WAY_OUT)
    return {path: value for theirs in results[::-1] for path, value in theirs.items()}


def _check(path: str, found: Rows | Constant, facts: list[Any]) -> None:
    if isinstance(found, Constant):
        if len(set(map(repr, facts))) > 1:
            raise Unclear(f"{path} has no rows, but is not alike on all data replicas")
    elif found.dim is None:
        if None in facts:
            raise Unclear(f"{path} has an item for each row that is no number or string")
    elif len({with_extent(shape, found.dim, 0) for shape in facts}) > 1:
        raise Unclear(f"{path} has the shapes {list(map(tuple, facts))}, which differ in more than their rows")
