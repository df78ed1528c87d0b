"""The styles that a found plan is made of. They split in whole heads, and take along what is held for each head."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ...collectives.cuts import Cut
from ...collectives.errors import ShardValueError
from ...collectives.functions import apply
from ...collectives.membership import resolve
from ...collectives.pairs import FAN_OUT, entering
from ...layout.mesh import Mesh
from ...layout.parameter_spec import ParameterSpec, holds_every_shard
from ...layout.placements import even_sizes
from ...layout.sections import Sections
from ...nn.dense import features
from ...nn.forwards import wrap_forward
from ...nn.heads import add_blank_head, blank_head, drop_blank_head, own_position
from ...nn.styles import BriefStyle, Column, Row
from ...parameters.classes import call_with
from ...parameters.patches import add_to_note, around_calls, override
from ...parameters.shards import own_shard, set_shard, shard_of
from ...parameters.split import to_local
from ..checks import as_linear
from . import families


def _own_groups(groups: int, mesh: Mesh) -> int:
    return even_sizes(groups, mesh.size())[own_position(mesh)]


@dataclass(frozen=True, repr=False)
class Linear(BriefStyle):
    """`Column` or `Row`. In attention its units are `groups` of heads that share keys and values."""

    kind: str
    options: dict[str, Any]
    groups: int | None

    @property
    def is_gathered(self) -> bool:
        """Whether the code around the layer has all features."""
        return bool(set(self.options) - {"fused"})

    def gathered(self) -> Linear:
        """The same shards, with a replicated input and output."""
        option = {"gather_output": True} if self.kind == "column" else {"input_is_sharded": False}
        return Linear(self.kind, {**self.options, **option}, self.groups)

    def unit(self, module: nn.Module) -> int:
        """The features that stay together."""
        width = features(as_linear(module))[self.kind == "column"]
        return int(width // self.options.get("fused", 1) // self.groups) if self.groups else 1

    def plain(self, module: nn.Module) -> Column | Row:
        """The public style that splits `module` in the same way, though it makes no blank head."""
        options = dict(self.options)
        fused, width = options.pop("fused", 1), features(as_linear(module))[self.kind == "column"]
        if self.groups and width % (fused * self.groups):
            raise ShardValueError(f"{width} features do not make {self.groups} equal heads; pass your own plan")
        if self.kind == "row":
            return Row(self.unit(module), **options)
        return Column(self.unit(module), (width // fused,) * fused if fused > 1 else None, **options)

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        width = self.unit(module) * self.options.get("fused", 1)
        layer = self.plain(module)(as_linear(module), mesh)
        if self.groups and not _own_groups(self.groups, mesh) and not self.is_gathered:
            add_blank_head(layer, width) if self.kind == "column" else drop_blank_head(layer)
        return layer


@dataclass(frozen=True)
class MultiQuery:
    """A layer that makes `[all queries | one key | one value]`.

    Each replica makes its own heads' queries and a part of the key and value, which all of them then gather.
    """

    heads: int
    head_size: int

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        size, shared = self.head_size, even_sizes(2 * self.head_size, mesh.size())
        if holds_every_shard(mesh) and (self.heads % mesh.size() or len(set(shared)) > 1):
            raise ShardValueError(
                f"on the IPU, multi-query attention must be split evenly, and {mesh.size()} replicas cannot do that "
                f"with {self.heads} heads of size {size}; use another number of replicas"
            )
        layer = Column((size, 1), (self.heads * size, 2 * size))(as_linear(module), mesh)
        queries = _own_groups(self.heads, mesh) * size
        around_calls(layer, after=partial(_gather_key_and_value, mesh, queries, size, shared))
        return layer


def _gather_key_and_value(
    mesh: Mesh, queries: int, head_size: int, shared: tuple[int, ...], layer: nn.Module, _: object, output: Tensor
) -> Any:
    own = output[..., :queries] if queries else blank_head(output[..., :0], head_size)
    return torch.cat([own, apply(entering(Cut(-1, shared)), output[..., queries:], mesh)], -1)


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

    groups: int

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        if blank := _split_last_dim(module, "weight", self.groups, mesh):
            add_blank_head(module, blank)
        return module


def _split_last_dim(module: nn.Module, name: str, groups: int, mesh: Mesh) -> int:
    """Keep a parameter's entries for this replica's heads. Returns how many a blank head needs, if it has none."""
    dense = getattr(module, name)
    heads = dense.shape[-1]
    spec = ParameterSpec(mesh, dense.shape, dense.ndim - 1, [even_sizes(heads, mesh.size(), heads // groups)])
    set_shard(module, name, shard_of(dense, name, spec), spec)
    return 0 if _own_groups(groups, mesh) else int(heads // groups)


@dataclass(frozen=True, repr=False)
class Attention(BriefStyle):
    """Tells an attention module how many heads it has left. The config stays dense."""

    groups: int
    attributes: tuple[str, ...]  # ints that shrink with the heads
    parameters: tuple[str, ...] = ()  # with one entry for each head
    heads: int = 0  # of queries, for each of which a mask may have an entry; 0 if an inner module gets the masks
    bias: str | None = None  # one more such argument of `forward`, whose batch and heads may be one dim
    learned: str | None = None  # an argument that needs a gradient, to which each replica's heads add

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        for name in self.attributes:
            if isinstance(value := vars(module).get(name), int):
                override(module, name, value * max(1, _own_groups(self.groups, mesh)) // self.groups)
        if self.heads:
            add_to_note(module, splits_heads=True)
            sizes = even_sizes(self.heads, mesh.size(), self.heads // self.groups)
            shares = Sections(1, [sizes], holds_every_shard(mesh))
            for name in filter(None, (*families.MASKS, self.bias)):
                _pass_through(module, name, partial(_own_biases, mesh, shares, name == self.bias))
        if self.learned is not None:
            _pass_through(module, self.learned, partial(_for_all_heads, mesh))
        blanks = {name: _split_last_dim(module, name, self.groups, mesh) for name in self.parameters}
        if any(blanks.values()):
            wrap_forward(module, _with_blank_heads, blanks)
        return module


def _with_blank_heads(module: nn.Module, _: None, widths: dict[str, int], /, *args: Any, **kwargs: Any) -> Any:
    return call_with(module, {name: blank_head(own_shard(module, name), n) for name, n in widths.items()}, args, kwargs)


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
