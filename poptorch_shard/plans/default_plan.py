"""Finds a plan, without importing transformers: first a model's own `tp_plan`, then the blocks that we know."""

from __future__ import annotations

import copy
import warnings
from contextlib import suppress
from functools import partial
from typing import Any, Iterator, NoReturn

import torch
from torch import Tensor, nn

from ..collectives.compat import own_modules, own_parameters
from ..collectives.errors import ShardError, ShardTypeError, ShardValueError
from ..layout.mesh import Mesh
from ..nn.dense import can_split, check_methods, features, is_plain
from ..nn.styles import Style, Vocab, sum_gradients
from ..parameters.patches import override
from ..parameters.record import full_name
from .checks import check_activations, has_foreign_forward, qualified_name
from .paths import Paths, ancestors, naming, under
from .plain_torch import torch_block
from .transformers import families
from .transformers.by_heads import Attention, LatentKey, Linear
from .transformers.causal_loss import split_causal_loss
from .transformers.known_blocks import block_form, experts_block, experts_style, family_block, origin
from .transformers.pretrained import is_pretrained


def default_plan(model: nn.Module) -> tuple[dict[str, Style], dict[str, str]]:
    """By exact path, a style for each module to shard, and why the other blocks that we recognise stay whole."""
    plan: dict[str, Style] = {}
    whole: dict[str, str] = {}
    named: set[str] = set()  # the layers that a model's own plan has decided on, even if that was to leave them whole
    for prefix, part in _pretrained_parts(model, ""):
        names = _names_of(part)
        left: dict[str, str] = {}
        plan.update(_under(prefix, _plan_of(part, names, left)))
        whole.update(_under(prefix, left))
        named.update(full_name(prefix, path) for path in names)
    modules = dict(model.named_modules())
    blocks, others = _known_blocks(modules, named)
    plan.update(blocks)
    for prefix, part in _listed_models(model, "") if plan else ():
        plan = {**_vocabulary(part, modules, {}), prefix: _finish_listed, **plan}
    return plan, {**whole, **others}


def _under(prefix: str, plan: dict[str, Any]) -> dict[str, Any]:
    return {under(prefix, path): style for path, style in plan.items()}


def _known_blocks(modules: dict[str, nn.Module], named: set[str]) -> tuple[dict[str, Style], dict[str, str]]:
    """The styles for the blocks that have no `named` layer, and by path, why others of them stay whole."""
    blocks: dict[str, dict[str, Style]] = {}
    whole: dict[str, str] = {}
    for path, module in modules.items():
        form = block_form(module)
        if form is not None and any(full_name(path, layer) in named for layer in (*form.columns, form.row)):
            continue
        try:
            block = torch_block(module) or experts_block(module) or family_block(module)
            if "" in block and path.rpartition(".")[2] == families.WRAPPED:
                raise ShardTypeError("the adapter around it reads its weights")
            if isinstance(module, nn.MultiheadAttention) and not path:
                raise ShardTypeError("the model itself cannot be replaced in place; make it the child of a module")
            blocks[path] = block
        except ShardError as error:
            whole[path] = str(error)
    # T5's first layer makes the position bias for all the others, so they must have the same heads.
    tables = (m for m in modules.values() if any(name in own_modules(m) for name in families.PER_HEAD_TENSORS))
    stuck = {origin(module)[1] for module in tables} & {origin(modules[path])[1] for path in whole} - {None}
    for path in [path for path, block in blocks.items() if block and origin(modules[path])[1] in stuck]:
        del blocks[path]
        whole[path] = "it shares its position bias with attention that stays whole"
    return {path: style for prefix, block in blocks.items() for path, style in _under(prefix, block).items()}, whole


def why_whole(whole: dict[str, str], modules: dict[str, nn.Module]) -> str:
    """One sentence for each class and reason."""
    by_reason: dict[tuple[str, str], list[str]] = {}
    for path, reason in whole.items():
        by_reason.setdefault((qualified_name(type(modules[path])), reason), []).append(path or "the model")
    return ". ".join(
        f"{_first_of(paths, kind)} stays whole on every replica: {reason}"
        for (kind, reason), paths in by_reason.items()
    )


def _first_of(paths: list[str], kind: str) -> str:
    """Such as "layers.0.mlp (its class), like 3 more,"."""
    return f"{paths[0]} ({kind})" + f", like {len(paths) - 1} more," * (len(paths) > 1)


def _listed_models(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The models of listed families, except inside one of another family, which may read their embeddings."""
    family = origin(module)[0] if is_pretrained(module) else None
    if family in families.LISTED and family not in families.WHOLE_VOCABULARY:
        yield path, module
    if family is None or family in families.LISTED:
        for name, child in module.named_children():
            yield from _listed_models(child, full_name(path, name))


def _finish_listed(model: Any, mesh: Mesh) -> nn.Module:
    for method, option in families.NEED_ALL_HEADS.items():
        if hasattr(model, method) and mesh.size() > 1:
            override(model, method, partial(_refuse_all_heads, option))
    return split_causal_loss(model, mesh)  # type: ignore[no-any-return]


def _refuse_all_heads(option: str, *args: object, **kwargs: object) -> NoReturn:
    raise ShardValueError(
        f"{option} needs the attention weights of all heads, and a replica has only its own; use the dense model"
    )


def _pretrained_parts(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that have a plan, which may be wrapped in the user's own."""
    if _styles_of(module):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _pretrained_parts(child, full_name(path, name))


def _styles_of(model: nn.Module) -> dict[str, str]:
    config = getattr(model, "config", None)
    styles = families.PLANS.get(getattr(config, "model_type", "")) or getattr(model, "_tp_plan", None)
    styles = styles or getattr(model, "tp_plan", None)
    base = getattr(config, "base_model_tp_plan", None) or {}
    return dict(styles or {f"*{pattern}": style for pattern, style in base.items()})


def _names_of(model: nn.Module) -> dict[str, str]:
    """The style that the model's own plan names for each path. We know better for experts and attention sinks."""
    styles, modules = _styles_of(model), dict(model.named_modules())
    paths = [*modules, *dict(model.named_parameters())]
    index = Paths(paths)
    names = {path: styles[pattern] for pattern in reversed(styles) for path in index.matching(pattern)}  # first wins
    experts = {path for path, module in modules.items() if experts_style(module)}
    named = (path for path in paths if path in names and path.rpartition(".")[2] not in families.PER_HEAD_TENSORS)
    return {path: names[path] for path in named if experts.isdisjoint([path, *ancestors(path)])}


def _without_lone_rows(names: dict[str, str], modules: dict[str, nn.Module], whole: dict[str, str]) -> dict[str, str]:
    """Leave out the attention modules in which the plan names only a row layer, as it may in a hybrid model."""
    by_owner: dict[str, list[str]] = {}
    for path in filter(modules.__contains__, names):
        for owner in _attention_around(path, modules)[:1]:
            by_owner.setdefault(owner, []).append(path)
    lone = [owner for owner, paths in by_owner.items() if {names[path] for path in paths} == {"rowwise"}]
    whole.update(dict.fromkeys(lone, "the model's plan names its row layer, but no column layer"))
    left_out = {path for owner in lone for path in by_owner[owner]}
    return {path: name for path, name in names.items() if path not in left_out}


def _plan_of(model: nn.Module, names: dict[str, str], whole: dict[str, str]) -> dict[str, Style]:
    modules = dict(model.named_modules())
    plan: dict[str, Style] = {}
    attention: dict[str, Style] = {}
    for path, name in _without_lone_rows(names, modules, whole).items():
        if name not in families.STYLES or path not in modules:
            raise ShardValueError(
                f"the tp_plan of {qualified_name(type(model))} gives {path} the style {name!r}, which is not supported "
                f"for it; pass your own plan. Modules may have: {', '.join(families.STYLES)}"
            )
        kind, options = families.STYLES[name]
        if kind == "sum gradients":
            plan[path] = sum_gradients
        elif kind == "latent key":
            with naming(path):
                reader = modules[full_name(path.rpartition(".")[0], families.LATENT_READER)]
                plan[path] = LatentKey(features(reader)[0])
        elif kind in ("column", "row"):
            # If attention gathers its inputs, it runs replicated and heads do not matter.
            owners = [] if Linear(kind, options, None).is_gathered else _attention_around(path, modules)
            heads = _head_count(path, modules[owners[-1]], model) if owners else None
            plan[path] = Linear(kind, dict(options), heads)
            for owner in owners if heads else ():
                takes_masks = kind == "column" and owner == owners[-1]
                if takes_masks or owner not in attention:
                    attention[owner] = _attention_style(modules[owner], heads or 0, takes_masks)
    _settle_bystanders(modules, plan, attention, whole)
    if origin(model)[1] is not None:  # else its author wrote the plan for this very code
        _gather_around_foreign_code(modules, plan, attention)
    vocabulary = _vocabulary(model, modules, plan)
    loss: dict[str, Style] = {"": split_causal_loss} if vocabulary and hasattr(model, "get_output_embeddings") else {}
    return {**plan, **attention, **vocabulary, **loss}


def _settle_bystanders(
    modules: dict[str, nn.Module], plan: dict[str, Style], attention: dict[str, Style], whole: dict[str, str]
) -> None:
    """Deal with the parameters that the plan leaves out, in blocks where they may act on split features."""
    units: dict[str, int] = {}  # by block, the fewest features that stay together
    for path, style in plan.items():
        if isinstance(style, Linear) and style.kind == "column" and "gather_output" not in style.options:
            with naming(path):
                block, unit = path.rpartition(".")[0], style.unit(modules[path])
            units[block] = min(units.get(block, unit), unit)
    index = Paths(modules)
    for block, unit in units.items():
        below = index.starting(f"{block}.")
        inside = {path for path in below if path in plan}
        settled: tuple[str, ...] = (
            families.LATENT_MODULES if any(isinstance(plan[path], LatentKey) for path in inside) else ()
        )
        settled += getattr(attention.get(block), "parameters", ())
        unknown = []
        for name, parameter in modules[block].named_parameters(prefix=block):
            child = name[len(block) + 1 :].partition(".")[0]
            if child in settled or not inside.isdisjoint(ancestors(name)):
                continue
            small = parameter.ndim <= 1 and parameter.numel() <= unit
            if small and child in families.PER_HEAD_MODULES and f"{block}.{child}" in modules:
                plan[f"{block}.{child}"] = sum_gradients
            else:
                unknown.append(name)
        if not unknown:
            continue
        problem = f"the model's plan does not say whether {unknown[0]} acts on split features"
        if not any(getattr(plan[path], "kind", None) == "row" for path in inside):
            raise ShardValueError(f"{problem}; pass your own plan")
        whole[block] = problem
        for path in (block, *below):
            plan.pop(path, None)
            attention.pop(path, None)


def _gather_around_foreign_code(
    modules: dict[str, nn.Module], plan: dict[str, Style], attention: dict[str, Style]
) -> None:
    """Give all features to code between a column and a row layer that the plan was not written for.

    The weights are split as in any other block, so the memory and the state dict stay the same.
    """
    layers = {path: style for path, style in plan.items() if isinstance(style, Linear) and not style.is_gathered}
    have_rows = {each for path, style in layers.items() if style.kind == "row" for each in ancestors(path)}
    blocks = {next((a for a in ancestors(path)[::-1] if a in have_rows), "") for path in layers}
    index, reasons = Paths(modules), {}
    for block in sorted(blocks - {""}):
        below = index.starting(f"{block}.")
        holders = {each for path in below if path in layers for each in ancestors(path) if len(each) >= len(block)}
        if not any(getattr(layers.get(path), "kind", "") == "column" for path in below):  # only a part of a block
            continue
        try:
            for path in sorted(holders):
                if has_foreign_forward(modules[path]) and not isinstance(modules[path], (nn.ModuleList, nn.Sequential)):
                    raise ShardTypeError(f"the forward of {path} is not transformers' own")
                if path not in attention:
                    check_activations(modules[path])
        except ShardError as error:
            reasons[block] = str(error)
            for path in (block, *below):
                attention.pop(path, None)
                if path in layers:
                    plan[path] = layers[path].gathered()
                elif not isinstance(plan.get(path), Linear):
                    plan.pop(path, None)
    if reasons:
        first, reason = next(iter(reasons.items()))
        which = _first_of(list(reasons), qualified_name(type(modules[first])))
        warnings.warn(
            f"{which} gathers its features on every replica, which is slower: {reason}. If that code treats each head "
            "or feature by itself, pass your own plan",
            stacklevel=5,
        )


def _attention_around(path: str, modules: dict[str, nn.Module]) -> list[str]:
    return [
        ancestor
        for ancestor in ancestors(path)
        if families.GROUP_SIZE in vars(modules[ancestor])
        or any(families.ATTENTION_WORD in kind.__name__ for kind in type(modules[ancestor]).__mro__)
    ]


def _attention_style(module: nn.Module, groups: int, takes_masks: bool) -> Attention:
    own = own_parameters(module)
    per_head = tuple(name for name in families.PER_HEAD_TENSORS if name in own and own[name].shape[-1] % groups == 0)
    learned = families.LEARNED_ARGUMENTS.get(origin(module)[0] or "")
    heads = groups * vars(module).get(families.GROUP_SIZE, 1) if takes_masks else 0
    return Attention(groups, families.HEAD_ATTRIBUTES, per_head, heads, learned=learned)


def _head_count(path: str, attention: Any, model: nn.Module) -> int:
    config: Any
    for config in (getattr(attention, "config", None), getattr(model, "config", None)):
        if getattr(config, "is_heterogeneous", False) and getattr(attention, "layer_idx", None) is not None:
            config = config.per_layer_config[attention.layer_idx]
        for field in families.HEAD_COUNTS:
            if isinstance(getattr(config, field, None), int):
                return int(getattr(config, field))
    raise ShardValueError(f"the config does not say how many heads {path} has; pass your own plan, with unit=")


def _vocabulary(model: Any, modules: dict[str, nn.Module], plan: dict[str, Style]) -> dict[str, Style]:
    """Styles for the embedding and the output layer, unless a weight's holders cannot all be split."""
    ends = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            ends.append(getattr(model, getter)())
    styles: dict[str, Style] = {}
    for weight in (getattr(end, "weight", None) for end in ends):
        tied = {
            path: m for path, m in modules.items() if weight is not None and own_parameters(m).get("weight") is weight
        }
        chosen = {path: _vocabulary_style(module) for path, module in tied.items()}
        for path, style in chosen.items():
            plan.pop(path, None)
            if style is not None and all(chosen.values()):
                styles[path] = style
    return styles


def _vocabulary_style(module: nn.Module) -> Style | None:
    if is_plain(module, nn.Linear) or (isinstance(module, nn.Embedding) and can_split(module)):
        return Vocab()
    is_scaled = isinstance(module, nn.Embedding) and hasattr(module, families.EMBEDDING_SCALE)
    does_more = origin(module)[0] is not None and len(list(module.parameters())) > 1  # it replaces some tokens' rows
    return _scaled_embedding if is_scaled and not does_more else None


def _scaled_embedding(module: nn.Embedding, mesh: Mesh) -> nn.Module:
    check_methods(module)
    plain = copy.copy(module)  # with all its attributes and hooks, but not its forward
    plain.__class__ = nn.Embedding
    layer = Vocab()(plain, mesh)
    if not hasattr(layer, families.EMBEDDING_SCALE):  # it was the class's
        setattr(layer, families.EMBEDDING_SCALE, getattr(module, families.EMBEDDING_SCALE))
    layer.register_forward_hook(_scale, prepend=True)
    return layer


def _scale(layer: nn.Module, _: object, output: Tensor) -> Tensor:
    scale = getattr(layer, families.EMBEDDING_SCALE)
    return torch.mul(output, scale.to(output.dtype) if isinstance(scale, Tensor) else scale)
