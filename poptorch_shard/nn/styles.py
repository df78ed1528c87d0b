"""The entries of a plan. Each is called as `style(module, mesh)` and returns the module to use instead."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Sequence

from torch import nn

from ..collectives.compat import own_parameters
from ..collectives.functions import apply
from ..collectives.membership import Replicas
from ..collectives.pairs import FAN_OUT
from ..layout.mesh import Mesh, as_line
from ..layout.placements import chunk_sizes
from .dense import features
from .layers import ColumnParallelLinear, ParallelLayer, RowParallelLinear, VocabParallelEmbedding
from .patches import note_of, override
from .record import holders

Style = Callable[[Any, Mesh], nn.Module]


@dataclass(frozen=True)
class Column:
    """Split a linear layer's output features. The fields are those of `ColumnParallelLinear`."""

    unit: int | Sequence[int] = 1
    sections: Sequence[int] | None = None
    gather_output: bool = False
    sequence_dim: int | None = None

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        return ColumnParallelLinear.from_dense(module, replication_factor=mesh, **_options(self, Column))


@dataclass(frozen=True)
class Row:
    """Split a linear layer's input features. The fields are those of `RowParallelLinear`."""

    unit: int = 1
    input_is_sharded: bool = True
    sequence_dim: int | None = None

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        return RowParallelLinear.from_dense(module, replication_factor=mesh, **_options(self, Row))


@dataclass(frozen=True)
class Vocab:
    """Split the vocabulary of an embedding, or of the linear layer that makes the logits.

    The logits are gathered, unless `gather_output` is false, as for `ps.nn.cross_entropy`.
    """

    gather_output: bool = True
    sequence_dim: int | None = None

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        if isinstance(module, nn.Embedding):
            return VocabParallelEmbedding.from_dense(module, replication_factor=mesh, sequence_dim=self.sequence_dim)
        sizes = chunk_sizes(features(module)[1], as_line(mesh).size())
        return ColumnParallelLinear.from_dense(module, replication_factor=mesh, _sizes=sizes, **_options(self, Vocab))


def _options(style: object, kind: type) -> dict[str, Any]:
    return {name: getattr(style, name) for name in kind.__annotations__}  # not the fields that a subclass adds


def _summing_forward(module: nn.Module, mesh: Mesh, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A module's forward, in which each of its replicated parameters is marked as entering split work."""
    names = [name for name in own_parameters(module) if name not in note_of(module).specs]
    try:
        for name in names:  # an instance attribute hides the parameter, and hooks would not trace
            module.__dict__[name] = apply(FAN_OUT, getattr(module, name), mesh)
        return inner(*args, **kwargs) if inner else type(module).forward(module, *args, **kwargs)
    finally:
        for name in names:
            module.__dict__.pop(name, None)


def sum_gradients(module: nn.Module, mesh: Replicas) -> nn.Module:
    """Keep `module`'s parameters whole, but sum their gradients over the replicas. Returns `module`.

    For layers whose input differs between the replicas, such as a norm over local heads or over a share of
    the sequence. It also serves as a plan's entry.
    """
    line = as_line(mesh)
    for owner in {owner: None for _, owner, _, _ in holders(module) if not isinstance(owner, ParallelLayer)}:
        if getattr(inner := owner.__dict__.get("forward"), "func", None) is not _summing_forward:
            override(owner, "forward", partial(_summing_forward, owner, line, inner))
    return module
