"""The second stage of `parallelize`: applies the styles to a model's modules and tensors."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from torch import Tensor, nn

from ..collectives.errors import ShardTypeError, ShardValueError
from ..compat.torch import count_hooks, own_parameters, own_tensors, plain_attributes
from ..layout.mesh import Mesh
from ..layout.parameter_spec import holds_every_shard
from ..nn.forwards import is_wrapped
from ..nn.layers import ParallelLayer
from ..nn.styles import Split, Style, sum_gradients
from ..parameters.classes import own_class
from ..parameters.data_parallel import refuse_early_wrappers
from ..parameters.edits import is_our_attribute
from ..parameters.notes import add_to_note, note_of
from ..parameters.record import conflict, full_name, holders, record_of
from ..parameters.shards import set_shard
from ..parameters.summing import sum_own_gradients
from . import adapted
from .find import Found
from .matching import is_known_style
from .meta import dense_form, note_dense_form
from .paths import ancestors, naming
from .plain_torch import refuse_attention_parent
from .start import broadcast_weights, other_axes
from .traced.sharded import Ints, int_attributes
from .transformers.styles import LatentKey
from .wrappers import is_compiled


class Changes(NamedTuple):
    """What the cut has replaced and added, as far as the later stages need to know."""

    dense_ints: Ints | None  # the int attributes from before. None if some layers were sharded by hand already.
    old_parameters: list[tuple[str, nn.Module, str, nn.Parameter]]  # as `holders` gives them
    adapted_layers: Mapping[str, Any]  # peft's layers that follow their base layers, by path
    plans_hooks: range  # the keys of the hooks that styles have added


def cut_model(model: nn.Module, found: Found, old_values: list[tuple[Tensor, Tensor]]) -> Changes:
    """Give each replica its shards of the first one's weights. Adds what it overwrites to `old_values`."""
    mesh, line = found.mesh, found.line
    layers = _adapters_to_follow(model, found.styles, is_users=found.source == "user")
    dense_ints = None if record_of(model).specs else int_attributes(model)
    old_parameters, first_hook = list(holders(model)), count_hooks()
    old_modules = {module: (_code_of(module), plain_attributes(module)) for module in model.modules()}
    for copies in _copies_of(mesh, line):
        broadcast_weights(model, copies, old_values)
    with adapted.set_aside(model, layers) as bases:
        _apply_styles(model, found.styles, line)
    adapted.follow(layers, bases, line)
    adapted.finish(model, mesh, line)
    _retie(model, old_parameters)
    _note_dense_attributes(model, old_modules, found.has_functions)
    refuse_early_wrappers(model)
    return Changes(dense_ints, old_parameters, layers, range(first_hook, count_hooks()))


def _apply_styles(model: nn.Module, styles: Mapping[str, Style], mesh: Mesh) -> None:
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
                refuse_attention_parent(modules[path.rpartition(".")[0]])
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


def _retie(model: nn.Module, before: list[tuple[str, nn.Module, str, nn.Parameter]]) -> None:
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


def _note_dense_attributes(
    model: nn.Module, before: Mapping[nn.Module, tuple[Any, dict[str, Any]]], has_functions: bool
) -> None:
    """Note what the plan has done to modules beside sharding them, so that rehearsals can undo it."""
    for module in (each for each in model.modules() if not isinstance(each, ParallelLayer)):
        code, attributes = before.get(module, (None, {}))
        old = {name: x for name, x in attributes.items() if not is_our_attribute(name) and not isinstance(x, Tensor)}
        if changed := {name: x for name, x in old.items() if vars(module).get(name) is not x}:
            add_to_note(module, dense_attributes={**changed, **note_of(module).dense_attributes})
        if has_functions and code != _code_of(module):
            add_to_note(module, is_written_for_shares=True)


def _code_of(module: nn.Module) -> tuple[Any, ...]:
    """What the module runs, and the shapes of its tensors. Our styles change neither."""
    tables = (*own_tensors(module), vars(module))
    shapes = {name: x.shape for table in tables for name, x in table.items() if isinstance(x, Tensor)}
    return own_class(module), None if is_wrapped(module) else vars(module).get("forward"), shapes


def _copies_of(mesh: Mesh, line: Mesh) -> list[Mesh]:
    """The whole mesh, or those of its axes along which the replicas hold one model."""
    others = other_axes(mesh, line)
    if not others or holds_every_shard(mesh):
        return [mesh]
    return [mesh[axis] for axis in range(mesh.ndim) if mesh[axis] not in others]


def _adapters_to_follow(model: nn.Module, styles: Mapping[str, Style], is_users: bool) -> dict[str, Any]:
    """A function in a user's plan is given peft's layer itself, and decides what becomes of the adapters."""
    modules = dict(model.named_modules(remove_duplicate=False))
    own = [
        path
        for path, style in styles.items()
        if is_known_style(style) and style is not sum_gradients and path in modules
    ]
    layers = adapted.layers_to_follow(model, styles, own if is_users else None)
    # That style changes a whole layer's output, which must hold the adapters' update by then.
    return {path: layer for path, layer in layers.items() if not isinstance(styles.get(path), LatentKey)}
