"""`parallelize`: shards a model in place, or leaves it as it was."""

from __future__ import annotations

from functools import partial
from typing import Mapping, TypeVar

from torch import nn

from ..collectives.compat import own_parameters
from ..collectives.errors import ShardTypeError, ShardValueError
from ..layout.mesh import Axis, Mesh, as_mesh, torch_device
from ..nn.heads import Heads
from ..nn.layers import ParallelLayer
from ..nn.styles import Column, Row, Style, Vocab
from ..parameters.adapters import is_peft
from ..parameters.data_parallel import refuse_early_wrappers
from ..parameters.patches import add_to_note, mark_replaced, note_of, override, undone_on_error
from ..parameters.record import conflict, full_name, holders, record_of
from ..parameters.shards import name_shards, set_shard
from ..parameters.state_dicts import check_before_loading
from . import adapted
from .by_heads import LatentKey
from .coverage import warn_if_mostly_whole
from .default_plan import default_plan
from .first_calls import watch_replicas
from .hints import add_hints, check_sequence_dims
from .meta import (
    count_meta_writes,
    dense_form,
    has_meta,
    is_for_sizing,
    note_dense_form,
    note_meta_writes,
    refuse_use_while_meta,
)
from .paths import Paths, ancestors, naming
from .plain_torch import check_parent, leave_fused_path
from .pretrained import is_pretrained, refuse_quantised, save_if_dense
from .siblings import link_siblings
from .start import attach_streams, broadcast_weights
from .wrappers import bare, core_of, inside, is_compiled, places_of

M = TypeVar("M", bound=nn.Module)
_LAYER_STYLES = (Column, Row, Vocab)


def parallelize(model: M, mesh: Mesh, plan: Mapping[str, Style] | None = None, *, axis: Axis = "tensor") -> M:
    """Shard `model` in place over one axis of `mesh`, starting from the first replica's weights.

    A model on the meta device stays there, for `ps.load` or `ps.materialize`.
    Build the optimizer afterwards. Ties are kept, and random numbers are arranged so that replicated
    weights stay equal. On an error the model is left as it was.

    A model inside peft, torch.compile or a module of your own is sharded as if it were bare, and LoRA adapters
    follow their layers.

    Args:
        plan: globs of module names to `ps.nn.Column`, `Row`, `Vocab` or any `f(module, mesh) -> module`,
            which gets the 1-D mesh. By default, the plan for a transformers model, with a warning if that
            misses most of its layers.
        axis: the mesh axis to shard over. A 1-D mesh uses its one axis.

    >>> def shard(group):
    ...     mlp = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.GELU(), torch.nn.Linear(6, 4))
    ...     ps.parallelize(mlp, ps.Mesh([0, 1]), {"0": ps.nn.Column(), "2": ps.nn.Row()})
    ...     return mlp[0].weight.shape, ps.to_local(mlp[0].weight).shape
    >>> ps.run_replicas(shard, 2)[0]
    (torch.Size([6, 4]), torch.Size([3, 4]))
    """
    if not isinstance(model, nn.Module):
        raise ShardTypeError(f"parallelize takes an nn.Module, got {type(model).__name__}")
    mesh = as_mesh(mesh)
    line = mesh if mesh.ndim == 1 else mesh[axis]
    for path, module in model.named_modules():
        if note_of(module).axis is not None:
            raise ShardValueError(f"{path or type(model).__name__} is already parallelized; start from a dense model")
    styles = _default_styles(model) if plan is None else _match(model, plan)
    # Any other style of a user's is given peft's layer itself, and decides what becomes of the adapters.
    followed = None if plan is None else [path for path, style in styles.items() if isinstance(style, _LAYER_STYLES)]
    layers = adapted.layers_to_follow(model, styles, followed)
    # That style changes a whole layer's output, which must hold the adapters' update by then.
    layers = {path: layer for path, layer in layers.items() if not isinstance(styles.get(path), LatentKey)}
    before, writes = list(holders(model)), count_meta_writes(model)
    with undone_on_error(model) as old_values:
        broadcast_weights(model, mesh, old_values)
        with adapted.set_aside(model, layers) as bases:
            _apply(model, styles, line)
        adapted.follow(layers, bases, line)
        adapted.finish(model, mesh, line)
        _retie(model, before)
        refuse_early_wrappers(model)
        if plan is not None and line.size() > 1:
            check_sequence_dims(model, styles)
            add_hints(model)
        if plan is None and line.size() > 1:
            warn_if_mostly_whole(bare(model))
        if torch_device(mesh) is not None and not has_meta(model):
            model.to(torch_device(mesh))
    kept = set(model.parameters())
    for path, _, name, parameter in before:
        if parameter not in kept:
            mark_replaced(parameter, full_name(path, name))
    with adapted.set_aside(model, layers):
        _finish(model)
    core = core_of(model) if is_peft(model, "model") else model  # what `merge_and_unload` leaves
    roots: list[nn.Module] = [model] if core is model else [model, core]
    for each in roots:
        check_before_loading(each)
        add_to_note(each, mesh=mesh, axis=line, is_for_sizing=is_for_sizing(model, mesh))
    if has_meta(model):
        note_meta_writes(model, writes)
        refuse_use_while_meta(model)
    name_shards(model)
    attach_streams(core)
    for each in roots:
        watch_replicas(each, mesh, line)
    return model


def _default_styles(model: nn.Module) -> dict[str, Style]:
    adapted.check_adapters(model)
    refuse_quantised(model)
    places, styles = places_of(model), {}
    for name, style in default_plan(bare(model)).items():
        if name not in places:  # it lies inside a base layer
            layer = places[next(filter(places.__contains__, reversed(ancestors(name))))][0]
            adapted.layers_to_follow(model, {layer: style}, [layer])
        styles.update(dict.fromkeys(places[name], style))
    return styles


def _match(model: nn.Module, plan: Mapping[str, Style]) -> dict[str, Style]:
    if not isinstance(plan, Mapping):
        raise ShardTypeError(f"a plan is a dict of module-name globs to styles, got {plan!r}")
    modules = dict(model.named_modules(remove_duplicate=False))
    places = places_of(model)
    index, bare_index = Paths(modules), Paths(places)
    styles: dict[str, Style] = {}
    for pattern, style in plan.items():
        if not callable(style) or isinstance(style, type):
            raise ShardTypeError(
                f"the plan's {pattern!r} is {style!r}; use ps.nn.Column(), Row(), Vocab() or f(module, mesh)"
            )
        paths = [path for path in index.matching(pattern) if path or not pattern]
        covered = dict.fromkeys(each for path in paths for each in inside(modules[path], path))
        more = [path for name in bare_index.matching(pattern) if name or not pattern for path in places[name]]
        paths = [
            *(covered if isinstance(style, (*_LAYER_STYLES, Heads)) else paths),
            *(p for p in more if p not in covered),
        ]
        if not paths:
            leaves = [path for path, module in modules.items() if path and own_parameters(module)]
            raise ShardValueError(
                f"the plan's pattern {pattern!r} matches no module; it must match whole names, such as "
                f"{', '.join(map(repr, leaves[:6]))}"
            )
        for path in paths:
            if styles.setdefault(path, style) != style:
                raise ShardValueError(f"the plan gives {path} both {styles[path]} and {style}; narrow {pattern!r}")
    _drop_inner_styles(modules, styles)
    # An output layer that is tied to a split embedding must split as that does.
    embeddings = {id(getattr(modules[p], "weight", None)) for p, s in styles.items() if isinstance(s, Vocab)}
    for path, style in styles.items():
        tied = id(getattr(modules[path], "weight", modules)) in embeddings
        if tied and isinstance(style, Column) and (style.unit, style.sections) == (1, None):
            styles[path] = Vocab(style.gather_output, style.sequence_dim)
    return styles


def _drop_inner_styles(modules: Mapping[str, nn.Module], styles: dict[str, Style]) -> None:
    """A glob such as "*proj*" matches the parts of a LoRA layer too, which the layer's own style covers."""
    layers = {p for p, style in styles.items() if isinstance(style, _LAYER_STYLES) and is_peft(modules[p], "layer")}
    for path in list(styles):
        layer = min(layers.intersection(ancestors(path)), default=None)
        if layer is not None and styles.pop(path) != styles[layer]:
            raise ShardValueError(f"the plan gives styles to both {layer} and {path}; the first covers its parts")


def _apply(model: nn.Module, styles: Mapping[str, Style], mesh: Mesh) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    places: dict[nn.Module, list[str]] = {}
    for path, module in modules.items():
        places.setdefault(module, []).append(path)
    chosen: dict[nn.Module, Style] = {}
    for path in sorted(styles, key=lambda path: -len(path.split(".")) * bool(path)):  # children first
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
            # A module that keeps a second name for its own child's parameter, as BERT's head does.
            alias = specs[place] is None and first[0].rpartition(".")[0] == place[0] != ""
            if specs[place] != spec and not alias:
                raise conflict(full_name(*first), spec, full_name(*place), specs[place])
            set_shard(now[place][0], place[1], now[first][1], spec)


def _finish(model: nn.Module) -> None:
    for module in model.modules():
        link_siblings(module)
        leave_fused_path(module)
        if is_pretrained(module) and record_of(module).specs:
            override(module, "save_pretrained", partial(save_if_dense, module))
