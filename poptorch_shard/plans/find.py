"""The first stage of `parallelize`: the user's plan, or else the tables' styles and what a rehearsal proves."""

from __future__ import annotations

import warnings
import zlib
from contextlib import suppress
from typing import Any, Collection, Literal, Mapping, NamedTuple

from torch import nn

from ..collectives.errors import ShardError, ShardTypeError, ShardValueError
from ..layout.mesh import Mesh, is_running
from ..layout.parameter_spec import holds_every_shard
from ..nn.lora import check_layer
from ..nn.styles import Style
from ..parameters.adapters import is_peft
from ..parameters.empty import refuse_emptied_buffers
from ..parameters.notes import note_of
from ..parameters.quantised import QUANTISE_ON_LOAD, is_quantised
from . import adapted
from .coverage import is_mostly_whole
from .matching import PrintedPlan, as_globs, in_places, is_known_style, match_globs
from .paths import ancestors
from .plain_torch import torch_plan
from .splittable import qualified_name
from .start import require_same
from .traced.calls import ModelCall
from .traced.layers import layers_of
from .traced.search import Limits, Pair, Traced, traced_plan
from .transformers.models import dummy_inputs
from .transformers.pretrained import is_pretrained, refuse_quantised
from .transformers.tables import TablePlan, table_plan
from .wrappers import bare, places_of


class Found(NamedTuple):
    """What is to be done to a model. All paths are real ones, inside any wrappers."""

    mesh: Mesh
    line: Mesh  # the replicas that share the model
    styles: dict[str, Style]
    reasons: dict[str, str]  # why layers stay whole
    source: Literal["user", "tables", "rehearsal"]  # the last if any style comes from one
    example_inputs: Any
    pairs: dict[str, Pair]  # for the layers that a rehearsal has paired, by bare name
    unseen_modes: Collection[bool] = ()  # the values of `training` with which no rehearsal has proved the styles

    @property
    def has_functions(self) -> bool:
        """Whether any style is a function of the user's."""
        return not all(map(is_known_style, self.styles.values()))


def find_styles(
    model: nn.Module, mesh: Mesh, line: Mesh, plan: Mapping[str, Style] | None, example_inputs: Any
) -> Found:
    """The style of each module and tensor that is to be split. The model is not changed."""
    _check_dense(model, "parallelize")
    refuse_emptied_buffers(model)
    if plan is not None:
        return Found(mesh, line, match_globs(model, plan), {}, "user", example_inputs, {})
    limits = Limits(replicas=line.size(), is_on_ipu=holds_every_shard(mesh))
    known, traced = _search(model, example_inputs, limits, stacklevel=4)
    styles = {**known, **traced.styles}
    if example_inputs is not None and is_running(mesh):
        digest = zlib.crc32(repr(PrintedPlan(styles)).encode())
        require_same(line, f"example_inputs whose plan of {len(styles)} styles hashes to {digest:08x}")
    source: Literal["tables", "rehearsal"] = "rehearsal" if traced.styles else "tables"
    reasons = in_places(model, traced.reasons)
    return Found(
        mesh, line, in_places(model, styles), reasons, source, example_inputs, traced.pairs, traced.unseen_modes
    )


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
    _check_dense(model, "find_plan")
    known, traced = _search(model, example_inputs, Limits(), stacklevel=3)
    return as_globs(bare(model), {**known, **traced.styles})


def _check_dense(model: nn.Module, caller: str) -> None:
    """Raise unless `model` is a module that has been neither parallelized nor quantised."""
    if not isinstance(model, nn.Module):
        raise ShardTypeError(f"{caller} takes an nn.Module, got {type(model).__name__}")
    for path, module in model.named_modules():
        if note_of(module).axis is not None:
            raise ShardValueError(f"{path or type(model).__name__} is already parallelized; start from a dense model")
    for name, parameter in model.named_parameters():
        if is_quantised(parameter):
            raise ShardTypeError(f"{name} is quantised, and shards are cut from plain weights; {QUANTISE_ON_LOAD}")


def _search(model: nn.Module, example_inputs: Any, limits: Limits, stacklevel: int) -> tuple[dict[str, Style], Traced]:
    """By bare names: the styles of the blocks that the tables know, and what a rehearsal finds for the rest.

    Raises if nothing can be split, and warns of known blocks that stay whole.
    """
    adapted.refuse_other_peft_methods(model)
    refuse_quantised(model)
    core, refusal = bare(model), None
    try:
        tables = table_plan(core, limits.replicas if limits.is_on_ipu else None)
    except ShardValueError as error:  # the model's own plan asks for what we cannot do
        tables, refusal = TablePlan({}, {}, {}), error
    styles, whole = torch_plan(core)
    styles, whole = {**styles, **tables.styles}, {**whole, **tables.whole}
    limits, traced = limits._replace(taken={*styles, *_unsplittable_adapters(model)}), Traced({}, {}, {})
    if example_inputs is not None:
        traced = traced_plan(core, ModelCall.of(example_inputs), limits)
    elif is_pretrained(core) and (whole or is_mostly_whole(core, styles)):
        with suppress(ShardValueError):  # those inputs may be of another kind than the model takes
            traced = traced_plan(core, ModelCall.of(dummy_inputs(core)), limits)
    split = {each for path in traced.styles for each in ("", *ancestors(path))}
    words = _sentences(core, "stays whole on every replica", {p: why for p, why in whole.items() if p not in split})
    if not styles and not traced.styles:
        raise refusal or ShardValueError(_no_plan(core, example_inputs is not None, words, traced.reasons))
    if words:
        warnings.warn(words, stacklevel=stacklevel)
    if words := _sentences(core, "gathers its features on every replica, which is slower", tables.gathered):
        way_out = "If that code treats each head or feature by itself, pass your own plan"
        warnings.warn(f"{words}. {way_out}", stacklevel=stacklevel)
    return styles, traced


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
    lone = ". To save a plain layer's memory all the same, give it ps.nn.Column(gather_output=True) in a plan"
    return f"{start}: no pair of its linear layers or convolutions can be split ({why}){lone * bool(layers_of(model))}"
