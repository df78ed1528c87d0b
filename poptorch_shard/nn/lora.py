"""Makes one of peft's LoRA layers follow its sharded base layer. It computes  W x + B A dropout(x).

| The base layer                  | A                | B                | The update `B A x`                        |
| ------------------------------- | ---------------- | ---------------- | ----------------------------------------- |
| column, with a split output     | whole            | split, as W is   | is added to the local features            |
| row, with a split input         | split, as W is   | whole            | is added to the term, before the one sum  |
| replicated input and output     | whole            | whole            | is added by peft itself                   |

So the forward pass has no more collectives than without LoRA. The layer stays peft's, with its names and methods.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from ..collectives.errors import ShardTypeError, ShardValueError
from ..collectives.functions import apply
from ..collectives.membership import resolve
from ..collectives.pairs import FAN_OUT
from ..compat.torch import own_parameters
from ..layout.parameter_spec import ParameterSpec
from ..parameters.adapters import class_name, is_peft, is_plain_lora
from ..parameters.classes import extend, own_class, takes_own_shards
from ..parameters.edits import override
from ..parameters.notes import add_to_note
from ..parameters.shards import set_shard, shard_of
from ..sharded.kernel import linear
from .layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from .streams import shared_random

Update = Callable[[Tensor, Tensor], Tensor]  # adds the adapters' updates for a local input to the local output

_BY_HAND = "leave it out of the adapter's targets, or give the layers inside it styles of their own"


class AdaptedColumn(ColumnParallelLinear):
    """A column layer that takes its adapters' update, so that its hooks see the output with that."""

    @takes_own_shards
    def forward(self, input: Tensor, update: Update | None = None) -> Tensor:
        y = super().forward(input)
        return y if update is None else _without_padding(self, update(input, y))


class AdaptedRow(RowParallelLinear):
    """A row layer that adds its adapters' update to its term, so that one sum serves both."""

    @takes_own_shards
    def forward(self, input: Tensor, update: Update | None = None) -> Tensor:
        if update is None:
            return super().forward(input)
        group, weight = self._start(input, -1)
        x = _without_padding(self, input)
        y = self._sum(update(x, linear(x, weight)), group, self.bias)
        if self.on_output is not None:
            self.on_output(self)
        return y


def _without_padding(layer: ColumnParallelLinear | RowParallelLinear, x: Tensor) -> Tensor:
    return layer.shares.mask(x, layer.weight, resolve(layer.mesh)) if layer.shares.padded else x


def check_layer(layer: Any) -> None:
    """Raise unless the base of this layer of peft's can be sharded."""
    if not is_plain_lora(layer) or is_peft(layer.base_layer, "layer"):
        experts = '. "all-linear" includes the weights of experts, so name the layers that you want'
        raise ShardTypeError(
            f"a {class_name(layer)} around a {class_name(layer.base_layer)} cannot be sharded. Of peft's layers, only "
            f"LoRA on an unquantised nn.Linear, Conv1D or nn.Embedding can; {_BY_HAND}"
            + (experts if hasattr(layer, "parameter_name") else "")
        )
    for name, variant in layer.lora_variant.items():
        check_variant(name, variant)


def check_variant(adapter: str, variant: object) -> None:
    """Raise unless there is none, as for plain LoRA."""
    if variant is not None:
        raise ShardTypeError(
            f"the adapter {adapter!r} is a {type(variant).__name__}, which cannot be sharded; use plain LoRA"
        )


def follow_base(layer: Any, base: nn.Module) -> nn.Module:
    """Give the LoRA `layer` the sharded form of its base layer, and split its adapters to match. Returns `layer`."""
    known: Any = base
    if own_class(base) not in (ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding):
        raise ShardTypeError(f"LoRA cannot follow the way in which this {class_name(base)} is split; {_BY_HAND}")
    if known.sequence_dim is not None:
        raise ShardValueError(f"a LoRA layer cannot take sequence_dim; {_BY_HAND}")
    if known.num_chunks > 1 and getattr(base, "input_is_sharded", False):
        raise ShardValueError(f"a LoRA row layer sums its term in one piece, so it cannot take num_chunks; {_BY_HAND}")
    layer.base_layer = base
    add_to_note(layer, follows_base=True)
    if known.output_is_split or getattr(base, "input_is_sharded", False):
        extend(base, own=AdaptedColumn if known.output_is_split else AdaptedRow)
        override(layer, "forward", partial(_forward, layer))
    for name in layer.lora_A:
        split_adapter(layer, name)
    return layer  # type: ignore[no-any-return]


def split_adapter(layer: Any, adapter: str) -> None:
    """Split the factor that lies along the base layer's split features, if one does."""
    base = layer.base_layer
    if isinstance(base, (AdaptedColumn, AdaptedRow)):
        factor, dim = (layer.lora_B[adapter], 0) if isinstance(base, AdaptedColumn) else (layer.lora_A[adapter], 1)
        for name, dense in own_parameters(factor).items():
            spec = ParameterSpec(base.mesh, dense.shape, dim, base.shares.sections)
            set_shard(factor, name, shard_of(dense, name, spec), spec)


def _forward(layer: Any, x: Tensor, adapter_names: Sequence[str] | None = None) -> Any:
    """Stands in for the LoRA layer's own. `adapter_names` has one for each row."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    if adapter_names is not None and (layer.merged or len(adapter_names) != len(x)):
        raise ShardValueError(
            f"adapter_names needs one name for each of the {len(x)} rows, got {len(adapter_names)}, and no merged "
            f"adapter, got {layer.merged_adapters}"
        )
    if layer.disable_adapters or layer.merged:
        return layer.base_layer(x)
    return layer.base_layer(x, update=partial(_add_updates, layer, adapter_names))


def _add_updates(layer: Any, adapter_names: Sequence[str] | None, x: Tensor, y: Tensor) -> Tensor:
    total = y
    for name in layer.active_adapters if adapter_names is None else dict.fromkeys(adapter_names):
        if name in layer.lora_A and adapter_names is None:
            total = total + _update(layer, name, x)
        elif name in layer.lora_A and adapter_names is not None:
            rows = [row for row, each in enumerate(adapter_names) if each == name]
            total = total.clone()
            total[rows] += _update(layer, name, x[rows]).to(y.dtype)
    return total.to(y.dtype)


def _update(layer: Any, adapter: str, x: Tensor) -> Any:
    a, b, mesh = layer.lora_A[adapter], layer.lora_B[adapter], layer.base_layer.mesh
    low_rank = a(layer.lora_dropout[adapter](x.to(a.weight.dtype) if layer.cast_input_dtype_enabled else x))
    if isinstance(layer.base_layer, AdaptedColumn):
        return b(apply(FAN_OUT, low_rank, mesh)) * layer.scaling[adapter]
    bias = None if b.bias is None else apply(FAN_OUT, b.bias, mesh) / mesh.size()  # the sum counts it on each replica
    return F.linear(low_rank, apply(FAN_OUT, b.weight, mesh), bias) * layer.scaling[adapter]


def share_masks(dropout: nn.Module) -> None:
    """Give an adapter's dropout one mask on all replicas, even where it runs after a column layer."""
    if isinstance(dropout, nn.Dropout) and "forward" not in vars(dropout):
        override(dropout, "forward", partial(_shared_dropout, dropout))


def _shared_dropout(dropout: nn.Dropout, x: Tensor) -> Tensor:
    if not dropout.training:
        return x
    with shared_random():
        return type(dropout).forward(dropout, x)
