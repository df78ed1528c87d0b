"""`nn.MultiheadAttention` with its heads split over a group."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..collectives.errors import ShardTypeError, ShardValueError
from ..collectives.functions import apply
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE, FAN_OUT
from ..compat.torch import own_parameters
from ..layout.mesh import Mesh
from ..layout.parameter_spec import ParameterSpec, holds_every_shard
from ..layout.placements import even_sizes
from ..layout.sections import Sections
from ..parameters.shards import set_shard, shard_of
from ..sharded.kernel import linear
from .dense import is_plain
from .layers import ParallelLayer, RowParallelLinear

# The parameters that are split: the dim that holds the heads, and its number of sections.
_SPLIT = {
    **dict.fromkeys(["in_proj_weight", "in_proj_bias"], (0, 3)),
    **dict.fromkeys(["q_proj_weight", "k_proj_weight", "v_proj_weight"], (0, 1)),
    **dict.fromkeys(["bias_k", "bias_v"], (2, 1)),
}


def check_attention(module: nn.Module) -> None:
    """Raise unless `ParallelMultiheadAttention` computes the same as `module`."""
    if not is_plain(module, nn.MultiheadAttention) or "forward" in vars(module):
        raise ShardTypeError(f"this {type(module).__name__} has its own forward")
    if any(name not in own_parameters(module) and getattr(module, name, None) is not None for name in _SPLIT):
        raise ShardTypeError(f"this {type(module).__name__} is pruned or parametrized")


class ParallelMultiheadAttention(ParallelLayer, nn.MultiheadAttention):
    """Takes and returns what the dense module does, replicated. `num_heads` and `embed_dim` stay the dense ones.

    To the random streams it is a column layer, which `out_proj` follows as a row layer.
    """

    heads: Sections  # as dim 1 of `(batch, heads, queries, keys)`

    @classmethod
    def from_dense(cls, dense: Any, *, replication_factor: Any, **options: Any) -> ParallelMultiheadAttention:
        """The module that holds this replica's heads. It keeps the hooks and attributes of `dense`."""
        check_attention(dense)
        mesh: Mesh = replication_factor
        layer = object.__new__(cls)
        vars(layer).update({k: copy.copy(v) if isinstance(v, (dict, set)) else v for k, v in vars(dense).items()})
        layer.mesh, layer.sequence_dim = mesh, None
        layer.heads = Sections(1, [even_sizes(dense.num_heads, mesh.size())], holds_every_shard(mesh))
        if layer.heads.padded:
            raise ShardValueError(
                f"on the IPU, the {dense.num_heads} heads of nn.MultiheadAttention must be split evenly, which "
                f"{mesh.size()} replicas cannot do; use another number, or pass a plan that leaves it out"
            )
        sizes = even_sizes(dense.embed_dim, mesh.size(), dense.head_dim)
        for name, parameter in own_parameters(dense).items():
            if name in _SPLIT:
                spec = ParameterSpec(mesh, parameter.shape, _SPLIT[name][0], [sizes] * _SPLIT[name][1])
                set_shard(layer, name, shard_of(parameter, name, spec), spec)
        layer.register_module(
            "out_proj", RowParallelLinear.from_dense(dense.out_proj, replication_factor=mesh, unit=dense.head_dim)
        )
        return layer

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The first of the input's weights."""
        return self.q_proj_weight if self.in_proj_weight is None else self.in_proj_weight

    @property
    def output_is_split(self) -> bool:
        return True

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
            shapes = [tuple(x.shape) for x in (query, key, value)]
            raise ShardValueError(f"query, key and value must all have 2 dims or all have 3, got {shapes}")
        is_batched = query.ndim == 3
        q, k, v = (self._by_head(x) for x in self._project(query, key, value))
        if is_causal and attn_mask is None:  # as torch 2.0 wants it
            attn_mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = self._mask(None if is_causal else attn_mask, key_padding_mask, q, k.shape[2])
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        if mask is not None and mask.shape[-1] < k.shape[2]:
            mask = F.pad(mask, (0, k.shape[2] - mask.shape[-1]))
        if self.on_output is not None:
            self.on_output(self)
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights or not q.shape[1]:  # the fused kernels cannot count on zero heads
            scores = (q / math.sqrt(self.head_dim)) @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
        out = self.out_proj(mixed.transpose(1, 2).flatten(2))
        out = out[0] if not is_batched else out if self.batch_first else out.transpose(0, 1)
        if weights is None or not need_weights:
            return out, None
        if average_attn_weights:
            weights = apply(ALL_REDUCE, weights.sum(1), self.mesh) / self.num_heads
        else:
            weights = self.heads.gather(weights, 1, resolve(self.mesh))
        return out, weights if is_batched else weights[0]

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """This replica's features. Inputs that are one tensor share one sum of their gradient."""
        q = apply(FAN_OUT, query, self.mesh)
        k = q if key is query else apply(FAN_OUT, key, self.mesh)
        v = k if value is key else apply(FAN_OUT, value, self.mesh)
        if self.in_proj_weight is not None and key is query and value is key:
            return list(linear(q, self.in_proj_weight, self.in_proj_bias).tensor_split(3, -1))
        separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        weights = separate if self.in_proj_weight is None else self.in_proj_weight.tensor_split(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.tensor_split(3)
        return [linear(x, weight, bias) for x, weight, bias in zip((q, k, v), weights, biases)]

    def _by_head(self, x: Tensor) -> Tensor:
        """As `(batch, heads, length, width)`."""
        x = x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return torch.unflatten(x, -1, (x.shape[-1] // self.head_dim, self.head_dim)).transpose(1, 2)

    def _extended(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The keys or values, with the positions that `add_bias_kv` and `add_zero_attn` append."""
        if bias is not None:
            x = torch.cat([x, self._by_head(bias).expand(x.shape[0], -1, -1, -1).to(x.dtype)], 2)
        return F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _mask(self, pairs: Tensor | None, padding: Tensor | None, q: Tensor, keys: int) -> Tensor | None:
        """What to add to the scores of this replica's heads."""
        batch, _, queries, _ = q.shape
        if pairs is not None:
            _check_mask("attn_mask", pairs, (queries, keys), (batch * self.num_heads, queries, keys))
            pairs = _additive(pairs, q.dtype)
            if pairs.ndim == 3:
                pairs = self.heads.slice_constant(pairs.unflatten(0, (batch, self.num_heads)), 1, q, resolve(self.mesh))
            else:
                pairs = apply(FAN_OUT, pairs, self.mesh)
        if padding is None:
            return pairs
        _check_mask("key_padding_mask", padding, (batch, keys), *[(keys,)] * (batch == 1))
        padding = apply(FAN_OUT, _additive(padding, q.dtype), self.mesh).reshape(batch, 1, 1, keys)
        return padding if pairs is None else pairs + padding

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads} heads as {self.heads.sizes}"


def _check_mask(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> None:
    if tuple(mask.shape) not in shapes or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise ShardValueError(
            f"{name} must be bool or float with shape {' or '.join(map(str, shapes))}, "
            f"got {mask.dtype} with shape {tuple(mask.shape)}"
        )


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    return mask.to(dtype)
