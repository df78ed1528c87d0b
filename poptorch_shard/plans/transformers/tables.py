"""The plan that the tables give a model, with no inputs: styles for its sublayers, its experts and its vocabulary."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Container, Iterator, NamedTuple, Sequence

from torch import nn

from ...collectives.errors import ShardError, ShardTypeError
from ...compat.torch import has_forward_hooks
from ...nn.dense import can_split, features
from ...nn.experts import DOWN_BIAS, Experts
from ...nn.heads import Heads
from ...nn.styles import Style, sum_gradients
from ...parameters.record import full_name
from ..paths import ancestors, relative_to
from ..splittable import check_parameters
from . import families
from .causal_loss import split_causal_loss
from .code import check_activations, family_of, has_foreign_forward
from .dealing import deal_query_heads
from .models import vocabulary_styles
from .pretrained import is_pretrained
from .styles import Attention, HeadTable, LatentKey, experts_style
from .sublayers import (
    Modules,
    Sublayer,
    declared_names,
    declared_styles,
    declared_sublayers,
    known_names,
    known_sublayer,
    lone_style,
)
from .wide_norms import WideNorm


class TablePlan(NamedTuple):
    """By exact path: the styles, why sublayers stay whole, and why others gather their features."""

    styles: dict[str, Style]
    whole: dict[str, str]
    gathered: dict[str, str]


def table_plan(model: nn.Module, ipus: int | None = None) -> TablePlan:
    """For any mesh, or for a tensor axis of so many IPUs. Raises if the model's own plan asks for what we cannot do."""
    modules, plan = dict(model.named_modules()), TablePlan({}, {}, {})
    parts, sublayers = dict(_declaring_parts(model, "")), []
    named: set[str] = set()
    for prefix, part in parts.items():
        names = declared_names(part, prefix)
        named.update(names)
        ends = vocabulary_styles(part, modules)
        names = {path: name for path, name in names.items() if path not in ends}
        plan.styles.update({path: style for path in names if (style := lone_style(names[path], path, modules))})
        sublayers += declared_sublayers(part, names, modules)
    for path, module in modules.items():
        try:
            if experts := experts_style(module):
                _check_experts(path, module, experts)
                plan.styles[path] = experts
            elif (known := known_names(module)) and named.isdisjoint(
                full_name(path, n) for n in (*known.columns, known.row)
            ):
                sublayers.append(known_sublayer(path, module, known))
        except ShardError as error:
            plan.whole[path] = str(error)
    _add_sublayers(plan, [deal_query_heads(each, modules, ipus) for each in sublayers], modules)
    for prefix, part in {**dict(_listed_models(model, "")), **parts}.items() if plan.styles or parts else ():
        plan.styles.update({path: style for path, style in vocabulary_styles(part, modules).items() if style})
        if plan.styles and hasattr(part, "get_output_embeddings"):
            plan.styles[prefix] = split_causal_loss
    return plan


def _declaring_parts(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that have a plan, which may be wrapped in the user's own."""
    if declared_styles(module):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _declaring_parts(child, full_name(path, name))


def _listed_models(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The models of listed families, except inside one of another family, which may read their embeddings."""
    family = family_of(module) if is_pretrained(module) else None
    if family in families.LISTED and family not in families.WHOLE_VOCABULARY:
        yield path, module
    if family is None or family in families.LISTED:
        for name, child in module.named_children():
            yield from _listed_models(child, full_name(path, name))


def _check_experts(path: str, module: nn.Module, style: Experts) -> None:
    if has_foreign_forward(module):
        raise ShardTypeError("the forward of these experts is not transformers' own")
    if path.rpartition(".")[2] == families.WRAPPED:
        raise ShardTypeError("the adapter around it reads its weights")
    if getattr(module, "has_post_expert_norm", False):
        raise ShardTypeError("each expert's output is normalised before the replicas could sum it")
    check_activations(module)
    check_parameters(module)
    expected = {part.name for part in style.split_parameters()} | ({DOWN_BIAS} if style.has_bias else set())
    found = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if found != expected:
        raise ShardTypeError(f"it holds {sorted(found)}, where experts of its form hold {sorted(expected)}")


def _add_sublayers(plan: TablePlan, sublayers: list[Sublayer], modules: Modules) -> None:
    """Give each its styles, or note why it stays whole."""
    settled = {*plan.styles, *(path for sublayer in sublayers for path in (*sublayer.columns, *sublayer.rows))}
    latents = {path.rpartition(".")[0] for path, style in plan.styles.items() if isinstance(style, LatentKey)}
    settled.update(full_name(path, name) for path in latents for name in families.LATENT_MODULES)
    split: dict[str, dict[str, Style]] = {}
    for sublayer in sublayers:
        try:
            styles = _sublayer_styles(sublayer, modules, settled)
            if problem := None if sublayer.is_trusted else _foreign_code(sublayer, modules):
                if not sublayer.is_declared:
                    raise ShardTypeError(problem)
                # The weights are split as in any other sublayer, so the memory and the state dict stay the same.
                styles = {path: replace(style, gather_output=True) for path, style in sublayer.columns.items()}
                styles.update({path: replace(style, input_is_sharded=False) for path, style in sublayer.rows.items()})
                plan.gathered[sublayer.path] = problem
            split[sublayer.path] = styles
        except ShardError as error:
            plan.whole[sublayer.path] = str(error)
    # T5's first layer makes the position bias for all the others, so they must have the same heads.
    tables = {_kind(modules[p.rpartition(".")[0]]) for p in modules if p.endswith(families.PER_HEAD_TENSORS)}
    stuck = tables & {_kind(modules[path]) for path in plan.whole}
    for path in [path for path in split if _kind(modules[path]) in stuck]:
        del split[path]
        plan.whole[path] = "it shares its position bias with attention that stays whole"
    # What a model's plan says of a sublayer's other members is true only while its features are split.
    for path, style in list(plan.styles.items()):
        home = next((each for each in ancestors(path)[::-1] if each in split or each in plan.whole), None)
        if (style is sum_gradients or isinstance(style, LatentKey)) and (home in plan.whole or home in plan.gathered):
            del plan.styles[path]
    for styles in split.values():
        plan.styles.update(styles)


def _kind(module: nn.Module) -> type:
    """The class of transformers that it is, or derives from."""
    return next((kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers.")), type(module))


def _foreign_code(sublayer: Sublayer, modules: Modules) -> str | None:
    """What runs between the sublayer's layers that the tables were not written for."""
    layers = relative_to(sublayer.path, (*sublayer.columns, *sublayer.rows)).values()
    for name in sorted({"", *(each for path in layers for each in ancestors(path))}):
        module = modules[sublayer.path].get_submodule(name)
        if has_foreign_forward(module) and not isinstance(module, (nn.ModuleList, nn.Sequential)):
            return f"{f'the forward of its {name}' if name else 'its forward'} is not transformers' own"
        try:
            if not sublayer.units:
                check_activations(module)
        except ShardError as error:
            return str(error)
    for name, norm in _wide_norms(modules[sublayer.path]).items():
        if has_foreign_forward(norm) or "forward" in vars(norm) or has_forward_hooks(norm):
            return f"its {name} runs a hook, a kernel or a forward that may need all features"
    return None


def _wide_norms(module: nn.Module) -> dict[str, nn.Module]:
    is_known = family_of(module) in families.HAS_WIDE_NORMS
    return {name: norm for name, norm in module.named_children() if is_known and name in families.WIDE_NORMS}


def _sublayer_styles(sublayer: Sublayer, modules: Modules, settled: Container[str]) -> dict[str, Style]:
    """For its layers, and for what goes along with them. Raises if another parameter may act on split features."""
    if not sublayer.columns or not sublayer.rows:
        raise ShardTypeError(f"the model's plan names no {'row' if sublayer.columns else 'column'} layer for it")
    styles: dict[str, Style] = {**sublayer.columns, **sublayer.rows}
    if sublayer.units:
        styles[sublayer.path] = Heads(input_width=False, count=sublayer.units)
    for home in dict.fromkeys(path.rpartition(".")[0] for path in reversed(sublayer.columns)):
        members, per_head = _member_styles(sublayer, home, modules, settled)
        styles.update(members)
        if sublayer.units:
            styles[home] = _attention(sublayer, sublayer.units, home, modules, per_head)
    return styles


def _member_styles(
    sublayer: Sublayer, home: str, modules: Modules, settled: Container[str]
) -> tuple[dict[str, Style], tuple[str, ...]]:
    """For the modules beside the column layers at `home`; and its own parameters that have an entry for each head."""
    module, units = modules[home], sublayer.units
    first = next(path for path in sublayer.columns if path.rpartition(".")[0] == home)
    width, outside, _ = features(modules[next(iter(sublayer.rows))])
    is_own_width = width not in (outside, features(modules[first])[0])
    beside = families.BESIDE_ATTENTION if units else families.BESIDE_MLP
    styles: dict[str, Style] = {}
    per_head = []
    for name, parameter in module.named_parameters():
        path = full_name(home, member := name.partition(".")[0])
        if any(full_name(home, each) in settled for each in ancestors(name)):
            continue
        has_heads = units and member in families.PER_HEAD_TENSORS and not parameter.shape[-1] % units
        is_small = parameter.ndim <= 1 and parameter.numel() <= _smallest_unit(sublayer)
        is_beside = family_of(module) in families.LISTED and re.fullmatch(beside, member)
        if member in _wide_norms(module):
            check_parameters(modules[path])
            styles[path] = WideNorm(sublayer.columns[full_name(home, families.WIDE_NORMS[member])].unit)
        elif member in families.PER_HEAD_MODULES and member != name and is_small:
            styles[path] = sum_gradients
        elif has_heads and member == name:
            check_parameters(module)
            per_head.append(name)
        elif has_heads and isinstance(table := modules[path], nn.Embedding) and can_split(table):
            check_parameters(table)
            styles[path] = HeadTable(units or 1)
        elif not is_beside or (is_own_width and parameter.shape == (width,)):
            raise ShardTypeError(f"its {relative_to(sublayer.path, [path])[path]} may act on split features")
    return styles, tuple(per_head)


def _smallest_unit(sublayer: Sublayer) -> int:
    """The fewest features that stay together on their way to the row layer: a head of attention, or else one."""
    styles = sublayer.rows if sublayer.key_heads else sublayer.columns  # keys are whole heads only once copied
    units = (style.unit for style in styles.values())
    return min(min(unit) if isinstance(unit, Sequence) else unit for unit in units)


def _attention(sublayer: Sublayer, units: int, home: str, modules: Modules, per_head: tuple[str, ...]) -> Attention:
    module, width = modules[home], features(modules[next(iter(sublayer.rows))])[0]
    ints, family = {name: value for name, value in vars(module).items() if type(value) is int}, family_of(module) or ""
    widths = [name for name in families.WIDTH_ATTRIBUTES if ints.get(name) == width]
    counts = families.HEAD_ATTRIBUTES if sublayer.is_declared else (*families.COUNT_ATTRIBUTES, *widths)
    names = (
        *(name for name in counts if name in ints and not ints[name] % units),
        *families.CONFIG_COUNTS.get(family, ()),
    )
    heads = units if sublayer.key_heads else units * ints.get(families.GROUP_SIZE, 1)
    heads = ints["num_attention_heads"] if families.FUSED_GROUPS in ints else heads
    bias, learned = families.PER_HEAD_ARGUMENTS.get(family), families.LEARNED_ARGUMENTS.get(family)
    style = Attention(units, heads, names, per_head, bias, learned)
    if not sublayer.key_heads:
        return style
    norms = {families.WIDE_NORMS[name]: name for name in _wide_norms(module)}  # keys are copied after these
    layers = (name for name in relative_to(home, sublayer.columns).values() if name != families.QUERY_LAYER)
    return replace(style, key_heads=sublayer.key_heads, keys=tuple(norms.get(name, name) for name in layers))
