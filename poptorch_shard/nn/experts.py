"""Splits the stacked experts of a mixture. Each replica holds a share of every expert's hidden features.

So each expert is a column and a row layer. The router and its auxiliary loss stay replicated, no token moves, and
the replicas have equal work however the tokens are routed.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..collectives.errors import ShardValueError
from ..collectives.functions import apply
from ..collectives.pairs import ALL_REDUCE, FAN_OUT, Collective
from ..layout.mesh import Mesh
from ..layout.parameter_spec import ParameterSpec, holds_every_shard
from ..layout.placements import even_sizes
from ..parameters.classes import forward_with
from ..parameters.shards import own_shard, set_shard, shard_of
from .forwards import wrap_forward

DOWN, DOWN_BIAS = "down_proj", "down_proj_bias"
_ALIGNMENT = 8  # features. torch's grouped product needs rows of a multiple of 16 bytes.
_FEWEST_UNITS = 4  # for each replica. Narrower experts are split by single features, and padded for the product.


class _Hidden(NamedTuple):
    """Where a parameter has the hidden features: along `dim`, in `sections`, and `step` elements for each."""

    name: str
    dim: int
    sections: int = 1
    step: int = 1


@dataclass(frozen=True)
class Experts:
    """A style for a module whose weights are `(experts, out, in)`. The fields are transformers' names for its form."""

    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = False  # the weights are (experts, in, out)
    is_concatenated: bool = True  # the gate's features come before the others, rather than alternate with them

    def split_parameters(self) -> list[_Hidden]:
        """All but the output's bias, which stays whole."""
        up, count = ("gate_up_proj", 2) if self.has_gate else ("up_proj", 1)
        layout = (count, 1) if self.is_concatenated else (1, count)
        weights = [_Hidden(DOWN, 2 - self.is_transposed), _Hidden(up, 1 + self.is_transposed, *layout)]
        return weights + [_Hidden(f"{up}_bias", 1, *layout)] * self.has_bias

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        parts = self.split_parameters()
        width, members = getattr(module, DOWN).shape[parts[0].dim], mesh.size()
        aligned = width % _ALIGNMENT == 0 and width >= _ALIGNMENT * _FEWEST_UNITS * members
        sizes = even_sizes(width, members, _ALIGNMENT if aligned else 1)
        if holds_every_shard(mesh) and len(set(sizes)) > 1:
            raise ShardValueError(
                f"on the IPU, experts must be split evenly, and {width} hidden features make {sizes}; "
                "use another number of replicas, or pass a plan that leaves the experts out"
            )
        for part in parts:
            dense, shares = getattr(module, part.name), tuple(size * part.step for size in sizes)
            spec = ParameterSpec(mesh, dense.shape, part.dim, [shares] * part.sections)
            set_shard(module, part.name, shard_of(dense, part.name, spec), spec)
        alignment = _ALIGNMENT if width % (_ALIGNMENT // 2) == 0 else 1  # or the dense model cannot use that product
        wrap_forward(module, _forward, mesh, parts, self.has_bias, alignment)
        return module


def _forward(
    module: Any, mesh: Mesh, parts: list[_Hidden], has_bias: bool, alignment: int, /, *args: Any, **kwargs: Any
) -> Tensor:
    tensors = {part.name: own_shard(module, part.name, gets_new_gradient=True) for part in parts}
    width = tensors[DOWN].shape[parts[0].dim]
    if missing := -width % alignment if width else alignment:
        tensors = {part.name: _padded(tensors[part.name], part, missing) for part in parts}
    if has_bias:  # one replica adds it, and all get its gradient
        tensors[DOWN_BIAS] = apply(Collective("to_partial", src=0), getattr(module, DOWN_BIAS), mesh)
    args, kwargs = tuple(_entering(x, mesh) for x in args), {name: _entering(x, mesh) for name, x in kwargs.items()}
    return apply(ALL_REDUCE, forward_with(module, tensors, args, kwargs), mesh)


def _entering(x: Any, mesh: Mesh) -> Any:
    """The tokens and the router's weights get a part of their gradient from each replica."""
    return apply(FAN_OUT, x, mesh) if isinstance(x, Tensor) and x.is_floating_point() else x


def _padded(x: Tensor, part: _Hidden, features: int) -> Tensor:
    padding = [0, 0] * (x.ndim - 1 - part.dim) + [0, features * part.step]
    return torch.cat([F.pad(section, padding) for section in x.tensor_split(part.sections, part.dim)], part.dim)
