"""Derives a plan from a transformers model's own description of itself, without importing transformers."""

from __future__ import annotations

import copy
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from ..collectives.compat import own_parameters
from ..collectives.errors import ShardValueError
from ..layout.mesh import Mesh, is_running
from ..layout.placements import even_sizes
from ..nn.dense import can_split, check_methods, features, is_plain
from ..nn.patches import override
from ..nn.record import full_name
from ..nn.styles import Column, Row, Style, Vocab, sum_gradients
from . import families
from .causal_loss import split_causal_loss
from .paths import Paths, ancestors, naming


def default_plan(model: nn.Module) -> dict[str, Style]:
    """A style for each module to shard, by its exact path."""
    plan: dict[str, Style] = {}
    for prefix, part in _pretrained_parts(model, ""):
        plan.update({full_name(prefix, path).rstrip("."): style for path, style in _plan_of(part).items()})
    if not plan:
        raise ShardValueError(
            f"no plan is known for {type(model).__name__}: it is none of {', '.join(families.PLANS)} and has no "
            'tp_plan. Pass one, as in plan={"*.up": ps.nn.Column(), "*.down": ps.nn.Row()}'
        )
    return plan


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


def _plan_of(model: nn.Module) -> dict[str, Style]:
    styles, modules = _styles_of(model), dict(model.named_modules())
    plan: dict[str, Style] = {}
    attention: dict[str, Style] = {}
    paths = [*modules, *dict(model.named_parameters())]
    index = Paths(paths)
    names = {path: styles[pattern] for pattern in reversed(styles) for path in index.matching(pattern)}  # first wins
    for path in filter(names.__contains__, paths):
        name = names[path]
        if name not in families.STYLES or path not in modules:
            raise ShardValueError(
                f"the model's tp_plan gives {path} the style {name!r}, which is not supported for it; pass your "
                f"own plan. Modules may have: {', '.join(families.STYLES)}"
            )
        kind, options = families.STYLES[name]
        if kind == "sum gradients":
            plan[path] = sum_gradients
        elif kind != "vocabulary":
            # If attention gathers its inputs, it runs replicated and heads do not matter.
            owners = [] if set(options) - {"fused"} else _attention_around(path, modules)
            config = getattr(modules[owners[-1]], "config", None) if owners else None
            heads = _head_count(path, config, getattr(model, "config", None)) if owners else None
            plan[path] = _Linear(kind, dict(options), heads)
            attention.update({owner: partial(_shrink_attention, heads) for owner in owners if heads})
    _settle_bystanders(modules, plan, attention)
    vocabulary = _vocabulary(model, modules, plan)
    loss: dict[str, Style] = {"": split_causal_loss} if vocabulary and hasattr(model, "get_output_embeddings") else {}
    return {**plan, **attention, **vocabulary, **loss}


def _settle_bystanders(modules: dict[str, nn.Module], plan: dict[str, Style], attention: dict[str, Style]) -> None:
    """Deal with the parameters that the plan leaves out, in blocks where they may act on split features."""
    units: dict[str, int] = {}  # by block, the fewest features that stay together
    for path, style in plan.items():
        if isinstance(style, _Linear) and style.kind == "column" and "gather_output" not in style.options:
            with naming(path):
                block, unit = path.rpartition(".")[0], style.unit(modules[path])
            units[block] = min(units.get(block, unit), unit)
    index = Paths(modules)
    for block, unit in units.items():
        below = index.starting(f"{block}.")
        inside = {path for path in below if path in plan}
        unknown = []
        for name, parameter in modules[block].named_parameters(prefix=block):
            child = name[len(block) + 1 :].partition(".")[0]
            if not inside.isdisjoint(ancestors(name)):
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
        warnings.warn(f"{problem}, so {block} stays whole on every replica", stacklevel=5)
        for path in (block, *below):
            plan.pop(path, None)
            attention.pop(path, None)


def _attention_around(path: str, modules: dict[str, nn.Module]) -> list[str]:
    return [
        ancestor
        for ancestor in ancestors(path)
        if any(families.ATTENTION_WORD in kind.__name__ for kind in type(modules[ancestor]).__mro__)
    ]


def _head_count(path: str, *configs: Any) -> int:
    for config in configs:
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
    return _scaled_embedding if isinstance(module, nn.Embedding) and hasattr(module, families.EMBEDDING_SCALE) else None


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


def _own_heads(heads: int, mesh: Mesh) -> int:
    return even_sizes(heads, mesh.size())[mesh.rank if is_running(mesh) else 0]


@dataclass(frozen=True)
class _Linear:
    """`Column` or `Row`, in units of one head or KV group if the layer belongs to attention."""

    kind: str
    options: dict[str, Any]
    heads: int | None

    def unit(self, module: nn.Module) -> int:
        width = features(module)[self.kind == "column"]
        return int(width // self.options.get("fused", 1) // self.heads) if self.heads else 1

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        options = dict(self.options)
        fused, width = options.pop("fused", 1), features(module)[self.kind == "column"]
        if self.heads and width % (fused * self.heads):
            raise ShardValueError(f"{width} features do not make {self.heads} equal heads; pass your own plan")
        unit = self.unit(module)
        if self.kind == "column":
            layer = Column(unit, [width // fused] * fused, **options)(module, mesh)
        else:
            layer = Row(unit, **options)(module, mesh)
        if self.heads and not _own_heads(self.heads, mesh):
            # Attention code cannot count on zero heads: its cache would think that it is empty.
            # So a replica without any runs one head of zeros, and drops the result.
            if self.kind == "column":
                layer.register_forward_hook(partial(_blank_head, unit * fused))
            else:
                layer.register_forward_pre_hook(_drop_blank_head)
        return layer


def _blank_head(width: int, layer: nn.Module, _: object, output: Tensor) -> Tensor:
    return output.sum(-1, keepdim=True) + output.new_zeros(width)


def _drop_blank_head(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0][..., :0]


def _shrink_attention(heads: int, module: nn.Module, mesh: Mesh) -> nn.Module:
    """Tell an attention module how many heads it has left. The config stays dense."""
    for name in families.HEAD_ATTRIBUTES:
        if isinstance(value := module.__dict__.get(name), int):
            override(module, name, value * max(1, _own_heads(heads, mesh)) // heads)
    return module
