"""The plan that the tables give a model, with no inputs: styles for its blocks, its experts and its vocabulary."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Container, Iterator, NamedTuple

from torch import nn

from ...collectives.errors import ShardError, ShardTypeError
from ...nn.dense import can_split, features
from ...nn.experts import DOWN_BIAS, Experts
from ...nn.heads import Heads
from ...nn.styles import Style, sum_gradients
from ...parameters.record import full_name
from ..paths import ancestors, relative_to
from ..splittable import check_parameters
from . import families
from .blocks import Block, Modules, declared_blocks, declared_names, declared_styles, form_of, known_block, lone_style
from .causal_loss import split_causal_loss
from .code import check_activations, family_of, has_foreign_forward
from .models import vocabulary_styles
from .pretrained import is_pretrained
from .styles import Attention, HeadTable, LatentKey, MultiQuery, experts_style


class TablePlan(NamedTuple):
    """By exact path: the styles, why blocks stay whole, and why others gather their features."""

    styles: dict[str, Style]
    whole: dict[str, str]
    gathered: dict[str, str]


def table_plan(model: nn.Module) -> TablePlan:
    """Raises if the model's own plan asks for what we cannot do."""
    modules, plan = dict(model.named_modules()), TablePlan({}, {}, {})
    parts, blocks = dict(_declaring_parts(model, "")), []
    named: set[str] = set()
    for prefix, part in parts.items():
        names = declared_names(part, prefix)
        named.update(names)
        ends = vocabulary_styles(part, modules)
        names = {path: name for path, name in names.items() if path not in ends}
        plan.styles.update({path: style for path in names if (style := lone_style(names[path], path, modules))})
        # The author of another model has written its plan for this very code.
        blocks += [(block, family_of(part) is None) for block in declared_blocks(part, names, modules)]
    for path, module in modules.items():
        try:
            if experts := experts_style(module):
                _check_experts(path, module, experts)
                plan.styles[path] = experts
            elif (form := form_of(module)) and named.isdisjoint(full_name(path, n) for n in (*form.columns, form.row)):
                blocks.append((known_block(path, module, form), False))
        except ShardError as error:
            plan.whole[path] = str(error)
    _add_blocks(plan, blocks, modules)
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


def _add_blocks(plan: TablePlan, blocks: list[tuple[Block, bool]], modules: Modules) -> None:
    """Each block comes with whether its code is trusted."""
    settled = {*plan.styles, *(path for block, _ in blocks for path in (*block.columns, *block.rows))}
    latents = {path.rpartition(".")[0] for path, style in plan.styles.items() if isinstance(style, LatentKey)}
    settled.update(full_name(path, name) for path in latents for name in families.LATENT_MODULES)
    split: dict[str, dict[str, Style]] = {}
    for block, is_trusted in blocks:
        try:
            styles = _block_styles(block, modules, settled)
            if problem := None if is_trusted else _foreign_code(block, modules):
                if not block.is_declared:
                    raise ShardTypeError(problem)
                # The weights are split as in any other block, so the memory and the state dict stay the same.
                styles = {path: replace(style, gather_output=True) for path, style in block.columns.items()}
                styles.update({path: replace(style, input_is_sharded=False) for path, style in block.rows.items()})
                plan.gathered[block.path] = problem
            split[block.path] = styles
        except ShardError as error:
            plan.whole[block.path] = str(error)
    # T5's first layer makes the position bias for all the others, so they must have the same heads.
    tables = {_kind(modules[p.rpartition(".")[0]]) for p in modules if p.endswith(families.PER_HEAD_TENSORS)}
    stuck = tables & {_kind(modules[path]) for path in plan.whole}
    for path in [path for path in split if _kind(modules[path]) in stuck]:
        del split[path]
        plan.whole[path] = "it shares its position bias with attention that stays whole"
    # What a model's plan says of a block's other members is true only while its features are split.
    for path, style in list(plan.styles.items()):
        home = next((each for each in ancestors(path)[::-1] if each in split or each in plan.whole), None)
        if (style is sum_gradients or isinstance(style, LatentKey)) and (home in plan.whole or home in plan.gathered):
            del plan.styles[path]
    for styles in split.values():
        plan.styles.update(styles)


def _kind(module: nn.Module) -> type:
    """The class of transformers that it is, or derives from."""
    return next((kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers.")), type(module))


def _foreign_code(block: Block, modules: Modules) -> str | None:
    """What runs between the block's layers that the tables were not written for."""
    layers = relative_to(block.path, (*block.columns, *block.rows)).values()
    for name in sorted({"", *(each for path in layers for each in ancestors(path))}):
        module = modules[block.path].get_submodule(name)
        if has_foreign_forward(module) and not isinstance(module, (nn.ModuleList, nn.Sequential)):
            return f"{f'the forward of its {name}' if name else 'its forward'} is not transformers' own"
        try:
            if not block.groups:
                check_activations(module)
        except ShardError as error:
            return str(error)
    return None


def _block_styles(block: Block, modules: Modules, settled: Container[str]) -> dict[str, Style]:
    """For its layers, and for what goes along with them. Raises if another parameter may act on split features."""
    if not block.columns or not block.rows:
        raise ShardTypeError(f"the model's plan names no {'row' if block.columns else 'column'} layer for it")
    styles: dict[str, Style] = {**block.columns, **block.rows}
    if block.groups:
        styles[block.path] = Heads(input_width=False, count=block.groups)
    width, outside, _ = features(modules[next(iter(block.rows))])
    for home, first in {path.rpartition(".")[0]: path for path in reversed(block.columns)}.items():
        module, per_head = modules[home], []
        unit = min(style.unit for style in block.columns.values())
        is_own_width = width not in (outside, features(modules[first])[0])
        beside = families.BESIDE_ATTENTION if block.groups else families.BESIDE_MLP
        for name, parameter in module.named_parameters():
            path = full_name(home, member := name.partition(".")[0])
            if any(full_name(home, each) in settled for each in ancestors(name)):
                continue
            has_heads = block.groups and member in families.PER_HEAD_TENSORS and not parameter.shape[-1] % block.groups
            is_beside = family_of(module) in families.LISTED and re.fullmatch(beside, member)
            if (
                member in families.PER_HEAD_MODULES
                and member != name
                and parameter.ndim <= 1
                and parameter.numel() <= unit
            ):
                styles[path] = sum_gradients
            elif has_heads and member == name:
                check_parameters(module)
                per_head.append(name)
            elif has_heads and isinstance(table := modules[path], nn.Embedding) and can_split(table):
                check_parameters(table)
                styles[path] = HeadTable(block.groups or 1)
            elif not is_beside or (is_own_width and parameter.shape == (width,)):
                raise ShardTypeError(f"its {relative_to(block.path, [path])[path]} may act on split features")
        if block.groups:
            styles[home] = _attention(module, block, block.groups, width, per_head)
    return styles


def _attention(module: nn.Module, block: Block, groups: int, width: int, per_head: list[str]) -> Attention:
    ints, family = {name: value for name, value in vars(module).items() if type(value) is int}, family_of(module) or ""
    is_multi_query = any(isinstance(style, MultiQuery) for style in block.columns.values())
    counts = (*families.COUNT_ATTRIBUTES, *[families.GROUP_SIZE] * is_multi_query)
    counts += tuple(name for name in families.WIDTH_ATTRIBUTES if ints.get(name) == width)
    names = [
        n for n in (families.HEAD_ATTRIBUTES if block.is_declared else counts) if n in ints and not ints[n] % groups
    ]
    heads = groups if is_multi_query else groups * ints.get(families.GROUP_SIZE, 1)
    heads = ints["num_attention_heads"] if families.FUSED_GROUPS in ints else heads
    bias, learned = families.PER_HEAD_ARGUMENTS.get(family), families.LEARNED_ARGUMENTS.get(family)
    return Attention(groups, heads, tuple(names), tuple(per_head), bias, learned)
