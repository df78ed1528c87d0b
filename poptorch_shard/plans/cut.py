"""Applies styles to a model's modules and tensors."""

from __future__ import annotations

from typing import Mapping

from torch import nn

from ..collectives.errors import ShardTypeError, ShardValueError
from ..compat.torch import own_parameters
from ..layout.mesh import Mesh
from ..nn.layers import ParallelLayer
from ..nn.styles import Split, Style
from ..parameters.notes import note_of
from ..parameters.record import conflict, full_name, holders
from ..parameters.shards import set_shard
from ..parameters.summing import sum_own_gradients
from .meta import (
    dense_form,
    note_dense_form,
)
from .paths import ancestors, naming
from .plain_torch import check_parent
from .wrappers import is_compiled


def apply_styles(model: nn.Module, styles: Mapping[str, Style], mesh: Mesh) -> None:
    """Children come before their parents, and single tensors last."""
    modules = dict(model.named_modules(remove_duplicate=False))
    places: dict[nn.Module, list[str]] = {}
    for path, module in modules.items():
        places.setdefault(module, []).append(path)
    chosen: dict[nn.Module, Style] = {}
    for path in sorted(filter(modules.__contains__, styles), key=lambda path: -len(path.split(".")) * bool(path)):
        module, style = modules[path], styles[path]
        with naming(path):
            if module in chosen:
                if chosen[module] != style:
                    raise ShardValueError(f"it is used in two places, and the other has the style {chosen[module]}")
                continue
            chosen[module] = style
            if path:
                check_parent(modules[path.rpartition(".")[0]])
            dense, replacement = dense_form(module), style(module, mesh)
            if not isinstance(replacement, nn.Module):
                raise ShardTypeError(f"the plan's function must return a module, got {replacement!r}")
            if replacement is not module and not path:
                raise ShardValueError("the model itself cannot be replaced in place; wrap it in nn.Sequential")
            if replacement is not module and any(is_compiled(modules[p.rpartition(".")[0]]) for p in places[module]):
                raise ShardValueError("torch.compile wraps this very layer, and would go on calling it; compile later")
        if dense is not None and (replacement is module or isinstance(replacement, ParallelLayer)):
            note_dense_form(replacement, dense)
        if replacement is not module:
            replacement.training = module.training
            for place in places[module]:
                parent, _, name = place.rpartition(".")
                modules[parent].register_module(name, replacement)
    for name, style in styles.items():
        if name not in modules:
            with naming(name):
                _apply_to_tensor(model, name, style, mesh)


def _apply_to_tensor(model: nn.Module, name: str, style: Style, mesh: Mesh) -> None:
    path, _, member = name.rpartition(".")
    owner = model.get_submodule(path)
    if isinstance(style, Split):
        style.apply(model, name, mesh)
    elif member in own_parameters(owner) and not isinstance(owner, ParallelLayer):
        sum_own_gradients(owner, mesh, member)
    else:
        raise ShardValueError("sum_gradients is for a module, or for a parameter of one that stays whole")


def retie(model: nn.Module, before: list[tuple[str, nn.Module, str, nn.Parameter]]) -> None:
    """Make the places that held one parameter hold one again."""
    now = {(path, name): (module, parameter) for path, module, name, parameter in holders(model)}
    places: dict[nn.Parameter, list[tuple[str, str]]] = {}
    for path, _, name, parameter in before:
        if (path, name) in now:
            places.setdefault(parameter, []).append((path, name))
    for tied in places.values():
        specs = {place: note_of(now[place][0]).specs.get(place[1]) for place in tied}
        first, spec = next(((place, spec) for place, spec in specs.items() if spec), (tied[0], None))
        if spec is None:
            continue
        for place in tied:
            # A module that keeps a second name for the parameter of a layer inside it, as BERT's head does.
            alias = specs[place] is None and place[0] in ancestors(first[0])
            if specs[place] != spec and not alias:
                raise conflict(full_name(*first), spec, full_name(*place), specs[place])
            set_shard(now[place][0], place[1], now[first][1], spec)
