"""The styles that the tables need beyond the public ones, for what transformers' attention holds for each head."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ...collectives.errors import ShardValueError
from ...collectives.functions import apply
from ...collectives.membership import resolve
from ...collectives.pairs import FAN_OUT
from ...layout.mesh import Mesh
from ...layout.parameter_spec import ParameterSpec, holds_every_shard
from ...layout.placements import even_sizes
from ...layout.sections import Sections
from ...nn.experts import Experts
from ...nn.forwards import wrap_forward
from ...nn.heads import Heads, add_blank_head, blank_head, drop_blank_head, own_position, set_count
from ...nn.key_heads import Deal, copy_key_heads
from ...nn.styles import BriefStyle
from ...parameters.classes import forward_with
from ...parameters.edits import around_calls
from ...parameters.notes import add_to_note
from ...parameters.shards import own_shard, set_shard, shard_of
from ...parameters.split import to_local
from ..splittable import forward_name
from . import families
from .unequal_groups import set_group_sizes


def _own_units(units: int, mesh: Mesh) -> int:
    return even_sizes(units, mesh.size())[own_position(mesh)]


def experts_style(module: nn.Module) -> Experts | None:
    """The style, if `module` holds stacked experts and says in which form."""
    form, names = families.EXPERTS_FORMS.get(forward_name(module)), [field.name for field in fields(Experts)]
    if form is None and vars(module).keys() >= set(names):
        form = {name: vars(module)[name] for name in names}
    return None if form is None else Experts(**form)


@dataclass(frozen=True)
class LatentKey:
    """A whole layer that makes `[latent | rotary key]`. The second part goes straight to every replica's heads."""

    latent: int

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        around_calls(module, after=partial(_share_key, mesh, self.latent))
        return module


def _share_key(mesh: Mesh, latent: int, layer: nn.Module, _: object, output: Tensor) -> Any:
    return torch.cat([output[..., :latent], apply(FAN_OUT, output[..., latent:], mesh)], -1)


@dataclass(frozen=True)
class HeadTable:
    """An embedding with one column for each head, such as T5's relative position bias."""

    units: int

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        if blank := _split_last_dim(module, "weight", self.units, mesh):
            add_blank_head(module, blank)
        return module


def _split_last_dim(module: nn.Module, name: str, units: int, mesh: Mesh) -> int:
    """Keep a parameter's entries for this replica's heads. Returns how many a blank head needs, if it has none."""
    dense = getattr(module, name)
    heads = dense.shape[-1]
    spec = ParameterSpec(mesh, dense.shape, dense.ndim - 1, [even_sizes(heads, mesh.size(), heads // units)])
    set_shard(module, name, shard_of(dense, name, spec), spec)
    return 0 if _own_units(units, mesh) else int(heads // units)


@dataclass(frozen=True, repr=False)
class Attention(BriefStyle):
    """`Heads`, which also shares out the masks and the parameters that have an entry for each head."""

    units: int  # that are shared out: groups of heads with one key, or else query heads
    heads: int  # of queries
    attributes: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    bias: str | None = None  # an argument of `forward` that is like a mask, though its batch and heads may be one dim
    learned: str | None = None  # an argument that needs a gradient, to which each replica's heads add
    key_heads: int | None = None  # if the units are query heads, so that replicas need copies of these
    keys: tuple[str, ...] = ()  # the split members that then give keys and values, after any section of queries

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        Heads(*self.attributes, input_width=False, count=self.units)(module, mesh)
        add_to_note(module, splits_heads=True)
        shares = Sections(1, [even_sizes(self.heads, mesh.size(), self.heads // self.units)], holds_every_shard(mesh))
        for name in filter(None, (*families.MASKS, self.bias)):
            _pass_through(module, name, partial(_own_biases, mesh, shares, name == self.bias))
        if self.learned is not None:
            _pass_through(module, self.learned, partial(_for_all_heads, mesh))
        blanks = {name: _split_last_dim(module, name, self.units, mesh) for name in self.parameters}
        if any(blanks.values()):
            wrap_forward(module, _with_blank_heads, blanks)
        if not _own_units(self.units, mesh):
            _skip_empty_norms(module, mesh)
        if self.key_heads is not None:
            self._copy_key_heads(module, mesh, Deal(self.heads, self.key_heads, mesh.size()))
        return module

    def _copy_key_heads(self, module: nn.Module, mesh: Mesh, deal: Deal) -> None:
        position = own_position(mesh)
        sizes = deal.group_sizes(position)
        for name in self.keys:
            layer: Any = module.get_submodule(name)
            layer = getattr(layer, families.WRAPPED, layer)
            if not hasattr(layer, "shares") or getattr(layer, "gather_output", False):
                raise ShardValueError(f"its {name} must give a share of the keys; use the style from ps.find_plan")
            if holds_every_shard(mesh) and (layer.shares.padded or not deal.is_even):
                raise ShardValueError(
                    f"on the IPU, attention whose heads share keys must be split evenly, and {deal.members} replicas "
                    f"cannot do that with {deal.heads} query heads and {deal.key_heads} key heads, whose features are "
                    f"split in {layer.shares.sections}; use another number of replicas, or pass no plan"
                )
            width = copy_key_heads(layer, mesh, position, deal)
            if not sizes:
                add_blank_head(layer, width)
        for name in families.KEY_HEADS:
            if name in vars(module):
                set_count(module, name, len(sizes) or 1)
        if families.GROUP_SIZE in vars(module):
            set_group_sizes(module, sizes or (1,))


def _skip_empty_norms(module: nn.Module, mesh: Mesh) -> None:
    """Let a blank head pass the `WideNorm`s of which this replica has no share."""
    for norm in (getattr(module, name, None) for name in families.WIDE_NORMS):
        if norm is not None and hasattr(norm, "shares") and not norm.shares.sizes[own_position(mesh)]:
            drop_blank_head(norm)
            add_blank_head(norm, max(norm.shares.sizes))


def _with_blank_heads(module: nn.Module, widths: dict[str, int], /, *args: Any, **kwargs: Any) -> Any:
    return forward_with(
        module, {name: blank_head(own_shard(module, name), n) for name, n in widths.items()}, args, kwargs
    )


def _pass_through(module: nn.Module, name: str, change: Callable[[nn.Module, Any], Any]) -> None:
    """Give `forward` the result of `change` in the place of the argument `name`, if it has one."""
    names = list(inspect.signature(module.forward).parameters)
    if name in names:
        module.register_forward_pre_hook(partial(_change_argument, name, names.index(name), change), with_kwargs=True)


def _change_argument(
    name: str, place: int, change: Callable[[nn.Module, Any], Any], module: nn.Module, args: Any, kwargs: Any
) -> Any:
    if place < len(args):
        return (*args[:place], change(module, args[place]), *args[place + 1 :]), kwargs
    return args, {**kwargs, name: change(module, kwargs[name])} if name in kwargs else kwargs


def _for_all_heads(mesh: Mesh, module: nn.Module, x: Any) -> Any:
    if isinstance(x, (tuple, list)):
        return type(x)(_for_all_heads(mesh, module, each) for each in x)
    return apply(FAN_OUT, x, mesh) if isinstance(x, Tensor) and x.requires_grad else x


def _own_biases(mesh: Mesh, shares: Sections, may_be_merged: bool, module: nn.Module, bias: Any) -> Any:
    """This replica's part of `(batch, heads, queries, keys)`, or of that with its first two dims merged."""
    heads, ndim = sum(shares.sections[0]), bias.ndim if isinstance(bias, Tensor) else 0
    if may_be_merged and ndim == 3:
        return _own_biases(mesh, shares, False, module, bias.unflatten(0, (-1, heads))).flatten(0, 1)
    if ndim != 4 or bias.shape[1] != heads or heads == 1:
        return _for_all_heads(mesh, module, bias)
    own = shares.slice_constant(bias, 1, to_local(next(module.parameters())), resolve(mesh))
    return own if own.shape[1] else blank_head(own.movedim(1, -1), max(shares.sizes)).movedim(-1, 1).to(own.dtype)
