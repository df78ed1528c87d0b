"""`find_plan`: the tables' styles for the blocks that they know, and for the rest, what a rehearsal proves."""

from __future__ import annotations

import re
import warnings
from contextlib import suppress
from typing import Any, Dict, NamedTuple

from torch import nn

from ..collectives.errors import ShardError, ShardTypeError, ShardValueError
from ..nn.lora import check_layer
from ..nn.styles import Style
from ..parameters.adapters import is_peft
from ..parameters.notes import note_of
from . import adapted
from .coverage import is_mostly_whole
from .paths import Paths, ancestors
from .plain_torch import torch_plan
from .splittable import qualified_name
from .traced.regions import named_values
from .traced.search import Limits, Traced, traced_plan
from .traced.stand_ins import Call
from .transformers.models import dummy_inputs
from .transformers.pretrained import is_pretrained, refuse_quantised
from .transformers.tables import TablePlan, table_plan
from .wrappers import bare, places_of


class Plan(Dict[str, Style]):
    """A plan that prints with one entry on each line."""

    def __repr__(self) -> str:
        lines = (f"    {key!r}: {getattr(style, '__name__', None) or repr(style)},\n" for key, style in self.items())
        return f"{{\n{''.join(lines)}}}"


class Found(NamedTuple):
    """By exact path, the styles, and why layers stay whole."""

    styles: dict[str, Style]
    reasons: dict[str, str]
    is_proven: bool  # whether all styles come from the tables, which the sweep of families covers


def find_plan(model: nn.Module, example_inputs: Any = None) -> dict[str, Style]:
    """The plan that `ps.parallelize` would find, as a dict to print, edit and pass back. The model is not changed.

    It needs no replicas, and the model may be on the meta device.

    >>> mlp = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.GELU(), torch.nn.Linear(6, 4))
    >>> ps.find_plan(mlp, torch.ones(2, 4))
    {
        '0': Column(),
        '2': Row(),
    }
    """
    check_dense(model, "find_plan")
    return as_globs(bare(model), find(model, example_inputs, Limits()).styles)


def check_dense(model: nn.Module, caller: str) -> None:
    """Raise unless `model` is a module that has not been parallelized."""
    if not isinstance(model, nn.Module):
        raise ShardTypeError(f"{caller} takes an nn.Module, got {type(model).__name__}")
    for path, module in model.named_modules():
        if note_of(module).axis is not None:
            raise ShardValueError(f"{path or type(model).__name__} is already parallelized; start from a dense model")


def as_globs(model: nn.Module, styles: dict[str, Style]) -> Plan:
    """With `*` for the numbers in a path, wherever all that this matches have one style. In the model's order."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    index, values, plan = Paths(names), Paths(named_values(model)), Plan()
    matches: dict[str, bool] = {}
    order = {name: place for place, name in enumerate(names)}
    for path in sorted(styles, key=lambda path: order.get(path, order.get(path.rpartition(".")[0], 0) + 0.5)):
        ways = [re.sub(r"(?<![^.])\d+(?=\.)", "*", path, count=count) for count in (0, 1)]
        for glob in ways:
            if glob not in matches:
                found = (index if path in order else values).matching(glob)
                matches[glob] = len(found) > 1 and all(styles.get(each) == styles[path] for each in found)
        plan[next(filter(matches.get, ways), path)] = styles[path]
    return plan


def find(model: nn.Module, example_inputs: Any, limits: Limits) -> Found:
    """Raises if nothing can be split, and warns of known blocks that stay whole."""
    adapted.refuse_other_peft_methods(model)
    refuse_quantised(model)
    core, refusal = bare(model), None
    try:
        tables = table_plan(core)
    except ShardValueError as error:  # the model's own plan asks for what we cannot do
        tables, refusal = TablePlan({}, {}, {}), error
    styles, whole = torch_plan(core)
    styles, whole = {**styles, **tables.styles}, {**whole, **tables.whole}
    limits, traced = limits._replace(taken={*styles, *_unsplittable_adapters(model)}), Traced({}, {})
    if example_inputs is not None:
        traced = traced_plan(core, Call.of(example_inputs), limits)
    elif is_pretrained(core) and (whole or is_mostly_whole(core, styles)):
        with suppress(ShardValueError):  # those inputs may be of another kind than the model takes
            traced = traced_plan(core, Call.of(dummy_inputs(core)), limits)
    split = {each for path in traced.styles for each in ("", *ancestors(path))}
    words = _sentences(core, "stays whole on every replica", {p: why for p, why in whole.items() if p not in split})
    if not styles and not traced.styles:
        raise refusal or ShardValueError(_no_plan(core, example_inputs is not None, words, traced.reasons))
    if words:
        warnings.warn(words, stacklevel=3)
    if words := _sentences(core, "gathers its features on every replica, which is slower", tables.gathered):
        warnings.warn(f"{words}. If that code treats each head or feature by itself, pass your own plan", stacklevel=3)
    return Found({**styles, **traced.styles}, traced.reasons, not traced.styles)


def _unsplittable_adapters(model: nn.Module) -> list[str]:
    found = []
    for name, (path, *_) in places_of(model).items():
        try:
            if is_peft(layer := model.get_submodule(path), "layer"):
                check_layer(layer)
        except ShardError:
            found.append(name)
    return found


def _sentences(model: nn.Module, what: str, reasons: dict[str, str]) -> str:
    """One for each class and reason, such as "layers.0.mlp (its class), like 3 more, does what: the reason"."""
    by_reason: dict[tuple[str, str], list[str]] = {}
    for path, reason in reasons.items():
        by_reason.setdefault((qualified_name(type(model.get_submodule(path))), reason), []).append(path or "the model")
    return ". ".join(
        f"{paths[0]} ({kind}){f', like {len(paths) - 1} more,' * (len(paths) > 1)} {what}: {reason}"
        for (kind, reason), paths in by_reason.items()
    )


def _no_plan(model: nn.Module, has_run: bool, whole_blocks: str, reasons: dict[str, str]) -> str:
    start = f"no plan is known for {type(model).__name__} ({qualified_name(type(model))})"
    by_hand = 'a plan, as in plan={"*.up": ps.nn.Column(), "*.down": ps.nn.Row()}'
    if not has_run:
        blocks = f"it has no tp_plan, and {whole_blocks}" if whole_blocks else "it has no tp_plan or known blocks"
        return f"{start}: {blocks}. Pass example_inputs=, the arguments of one call, or {by_hand}"
    firsts = {reason: f"{path or 'the model'}: {reason}" for path, reason in reversed(reasons.items())}
    why = "; ".join(list(firsts.values())[::-1][:4]) or "it has none"
    return (
        f"{start}: no pair of its linear layers or convolutions can be split ({why}). To save a layer's memory all the "
        "same, give it ps.nn.Column(gather_output=True) in a plan"
    )
