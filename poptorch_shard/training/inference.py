"""The inference step on replicas that are running. It joins the data replicas' outputs into the whole batch's."""

from __future__ import annotations

import json
from typing import Any, Sequence

from torch import Tensor

from ..collectives.cuts import Cut, with_extent
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..collectives.pairs import Collective
from ..trees import map_leaves
from .batches import Batch
from .runner import Runner
from .settings import Setting
from .weighting.errors import WEIGH_IT, CannotCombine, exchange_or_refuse
from .weighting.results import OUTPUT, Constant, Result, Rows, in_form_of
from .weighting.totals import Sums, add_up, weight_of

_WAY_OUT = "Return tensors that have the rows, and sums or means of them, or pass data_axis=None. " + WEIGH_IT.replace(
    "the parts", "the parts' floats"
)
_NEEDS_A_ROW = "the model calls collectives between data replicas, so each needs a row at the step's first call"
_SCALAR = "scalar"


class EagerInference:
    """Calls the model on this replica's part of a batch, and returns the whole batch's output."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._runner = setting, Runner(setting, OUTPUT)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        setting, runner, batch = self._setting, self._runner, Batch(args, kwargs)
        runner.check(batch)
        ((part, rows),) = runner.parts_of(batch)
        is_stand_in = not rows and not runner.sees_rows_of_others()
        part = runner.arguments_for(part, rows, batch)
        if setting.data is None and setting.context is None:
            return self._call(part)
        with runner.noting_failure(), runner.splitting(batch):
            if setting.data is None:
                return self._call(part)
            weight = weight_of(part, setting) if rows and setting.loss_weight is not None else 0.0
            result, problem = runner.run(self._call, part, batch), None
            try:
                result = runner.trials.explain(result, part, batch)
            except CannotCombine as error:
                problem = str(error)
        if is_stand_in and runner.sees_rows_of_others():
            problem = _NEEDS_A_ROW
        if setting.loss_weight is not None:
            result = result.weighted(weight).read()
        return _joined(result, problem, bool(rows), resolve(setting.data), joins_rows=not setting.is_local)

    def _call(self, part: Batch) -> Any:
        context = self._runner.context
        return self._setting.model(*part.args, **part.kwargs) if context is None else context.infer(part)


def _joined(result: Result, problem: str | None, has_rows: bool, group: ActiveGroup, joins_rows: bool) -> Any:
    """The whole batch's output. All replicas raise if one has a `problem`. One without rows has run on a stand-in."""

    def describe() -> Any:
        if problem is not None:
            raise CannotCombine(problem)
        return [has_rows, _descriptions(result, joins_rows)]

    have_rows, told = zip(*exchange_or_refuse(group.exchange, describe, _WAY_OUT))
    counted = [theirs for theirs, counts in zip(told, have_rows) if counts] or list(told)
    # A replica whose own part was empty may lack a formula, and then needs the others' numbers.
    has_scalars = any(kind == _SCALAR for theirs in told for kind, _ in theirs.values())
    exchange = group.exchange if has_scalars else lambda mine: [mine]
    found = exchange_or_refuse(exchange, lambda: _check_and_add_up(result, told, counted), _WAY_OUT)
    scalars = {path: value for theirs in found[::-1] for path, value in theirs.items()}

    def whole(value: Any, path: str) -> Any:
        if path in result.formulas:
            return in_form_of(value, scalars[path])
        if not isinstance(rows := result.kinds[path], Rows):
            return value
        if not joins_rows:
            return value if has_rows else value[:0] if rows.dim is None else value.narrow(rows.dim, 0, 0)
        if rows.dim is None:
            return type(value)(item for theirs in counted for item in theirs[path][1])
        lengths = tuple(theirs[path][1][rows.dim] if counts else 0 for theirs, counts in zip(told, have_rows))
        own = value if has_rows else value.new_empty(with_extent(counted[0][path][1], rows.dim, 0))
        return apply(Collective("unshard", join=Cut(rows.dim, lengths)), own, group)

    return map_leaves(whole, result.value, result.name, lambda _, path: isinstance(result.kinds.get(path), Rows))


def _descriptions(result: Result, joins_rows: bool) -> dict[str, list[Any]]:
    """For each value that is to be joined: its kind in words, and what the other replicas need to know of it."""
    found: dict[str, list[Any]] = {}
    for path, value in result.leaves().items():
        kind = result.kinds[path] if joins_rows else None
        if path in result.formulas:
            found[path] = [_SCALAR, Sums.of(result.formulas[path])]
        elif isinstance(kind, Constant):
            found[path] = ["constant", float(value.double().sum()) if isinstance(value, Tensor) else repr(value)]
        elif isinstance(kind, Rows) and kind.dim is not None:
            found[path] = [f"rows on dim {kind.dim}", list(value.shape)]
        elif isinstance(kind, Rows):
            found[path] = ["items", list(value) if _can_be_sent(list(value)) else None]
    return found


def _can_be_sent(items: list[Any]) -> bool:
    try:
        return bool(json.loads(json.dumps(items)) == items)
    except TypeError:
        return False


def _check_and_add_up(result: Result, told: Sequence[Any], counted: Sequence[Any]) -> dict[str, Any]:
    """The whole batch's scalars, from all replicas' descriptions. Raises unless the other values can be joined."""
    scalars = {}
    for path in {path: None for theirs in told for path in theirs}:
        if len({theirs.get(path, [None])[0] for theirs in told}) > 1:
            raise CannotCombine(f"{path} is not alike on all data replicas")
        facts, kind = [theirs[path][1] for theirs in counted], result.kinds[path]
        if formula := result.formulas.get(path):
            if whole := add_up([Sums(*each) for each in facts], [formula], path):
                scalars[path] = formula.evaluate(whole[1]).tolist()
        elif not isinstance(kind, Rows):
            if len(set(map(repr, facts))) > 1:
                raise CannotCombine(f"{path} has no rows, but is not alike on all data replicas")
        elif kind.dim is None:
            if None in facts:
                raise CannotCombine(f"{path} has an item for each row that is no number or string")
        elif len({with_extent(shape, kind.dim, 0) for shape in facts}) > 1:
            shapes = list(map(tuple, facts))
            raise CannotCombine(f"{path} has the shapes {shapes}, which differ in more than their rows")
    return scalars
