"""The entries of a plan. Each is called as `style(module, mesh)` and returns the module to use instead."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence

from torch import nn

from ..collectives.membership import Replicas
from ..layout.mesh import Mesh, as_line
from ..layout.placements import chunk_sizes
from ..parameters.adapters import is_peft
from ..parameters.record import holders
from ..parameters.summing import sum_own_gradients
from .dense import features
from .layers import ColumnParallelLinear, ParallelLayer, RowParallelLinear, VocabParallelEmbedding
from .lora import check_layer, follow_base

Style = Callable[[Any, Mesh], nn.Module]


@dataclass(frozen=True)
class Column:
    """Split a linear layer's output features. The fields are those of `ColumnParallelLinear`."""

    unit: int | Sequence[int] = 1
    sections: Sequence[int] | None = None
    gather_output: bool = False
    sequence_dim: int | None = None
    num_chunks: int = 1

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        if is_peft(module, "layer"):
            return _with_adapters(self, module, mesh)
        return ColumnParallelLinear.from_dense(module, replication_factor=mesh, **_options(self, Column))


@dataclass(frozen=True)
class Row:
    """Split a linear layer's input features. The fields are those of `RowParallelLinear`."""

    unit: int = 1
    input_is_sharded: bool = True
    sequence_dim: int | None = None
    num_chunks: int = 1

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        if is_peft(module, "layer"):
            return _with_adapters(self, module, mesh)
        return RowParallelLinear.from_dense(module, replication_factor=mesh, **_options(self, Row))


@dataclass(frozen=True)
class Vocab:
    """Split the vocabulary of an embedding, or of the linear layer that makes the logits.

    The logits are gathered, unless `gather_output` is false, as for `ps.nn.cross_entropy`.
    """

    gather_output: bool = True
    sequence_dim: int | None = None

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        if is_peft(module, "layer"):
            return _with_adapters(self, module, mesh)
        if isinstance(module, nn.Embedding):
            return VocabParallelEmbedding.from_dense(module, replication_factor=mesh, sequence_dim=self.sequence_dim)
        sizes = chunk_sizes(features(module)[1], as_line(mesh).size())
        return ColumnParallelLinear.from_dense(module, replication_factor=mesh, _sizes=sizes, **_options(self, Vocab))


def _with_adapters(style: Style, layer: Any, mesh: Mesh) -> nn.Module:
    check_layer(layer)
    return follow_base(layer, style(layer.base_layer, mesh))


def _options(style: object, kind: type) -> dict[str, Any]:
    return {name: getattr(style, name) for name in kind.__annotations__}  # not the fields that a subclass adds


def sum_gradients(module: nn.Module, mesh: Replicas) -> nn.Module:
    """Keep `module`'s parameters whole, but sum their gradients over the replicas. Returns `module`.

    For layers whose input differs between the replicas, such as a norm over local heads or over a share of
    the sequence. It also serves as a plan's entry. The module need not be called: it may be a `ParameterList`, or a
    child whose weight its parent reads.
    """
    line = as_line(mesh)
    for owner in {owner: None for _, owner, _, _ in holders(module) if not isinstance(owner, ParallelLayer)}:
        sum_own_gradients(owner, line)
    return module
