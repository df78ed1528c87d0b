"""The entries of a plan. Each is called as `style(module, mesh)` and returns the module to use instead."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence

from torch import nn

from ..collectives import pairs
from ..collectives.errors import ShardTypeError
from ..collectives.group import Replicas
from ..tensor.mesh import Mesh, as_line
from .families import TRANSPOSED_LINEARS
from .layers import (
    ColumnParallelLinear,
    ParallelLayer,
    RowParallelLinear,
    VocabParallelEmbedding,
    vocabulary_shares,
)
from .parameters import holders, own_layouts
from .shares import Shares

Style = Callable[[Any, Mesh], nn.Module]


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `module` computes just what `kind` does, so that a sharded layer can stand in for it."""
    return isinstance(module, kind) and type(module).forward is kind.forward


def is_pretrained(module: nn.Module) -> bool:
    """Whether `module` is a transformers model."""
    return hasattr(type(module), "save_pretrained")


def features(module: nn.Module) -> tuple[int, int, bool]:
    """A linear layer's input and output features, and whether its weight is `(in, out)`."""
    transposed = type(module).__name__ in TRANSPOSED_LINEARS
    if not transposed and not is_plain(module, nn.Linear):
        raise ShardTypeError(
            f"a {type(module).__name__} is no nn.Linear or Conv1D, or has its own forward; "
            "match the layers inside it, or give it a function of (module, mesh)"
        )
    rows, columns = _weight(module).shape
    return (rows, columns, True) if transposed else (columns, rows, False)


def _weight(module: nn.Module, carrying_hooks: bool = False) -> nn.Parameter:
    weight = module._parameters.get("weight")
    if weight is None:
        raise ShardTypeError(f"this {type(module).__name__} is pruned or parametrized; make that permanent first")
    hooks = module._forward_pre_hooks or module._backward_hooks or (module._forward_hooks and not carrying_hooks)
    if hooks or "forward" in module.__dict__:
        raise ShardTypeError(
            f"this {type(module).__name__} has hooks, which its sharded form would lose; add them after ps.parallelize"
        )
    return weight


def carry_hooks(dense: nn.Module, layer: nn.Module) -> None:
    """Give `layer`, whose output is that of `dense`, its forward hooks. Gradient checkpointing adds one."""
    for key, hook in dense._forward_hooks.items():
        layer.register_forward_hook(hook, with_kwargs=key in dense._forward_hooks_with_kwargs)


@dataclass(frozen=True)
class Column:
    """Split a linear layer's output features. The fields are those of `ColumnParallelLinear`."""

    unit: int | Sequence[int] = 1
    sections: Sequence[int] | None = None
    gather_output: bool = False
    sequence_dim: int | None = None

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        mesh, (_, width, transposed) = as_line(mesh), features(module)
        shares = Shares.in_units(mesh, width, self.unit, self.sections)
        layer = ColumnParallelLinear.__new__(ColumnParallelLinear)
        return layer._setup(module, transposed, mesh, shares, self.gather_output, self.sequence_dim)


@dataclass(frozen=True)
class Row:
    """Split a linear layer's input features. The fields are those of `RowParallelLinear`."""

    unit: int = 1
    input_is_sharded: bool = True
    sequence_dim: int | None = None

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        mesh, (width, _, transposed) = as_line(mesh), features(module)
        shares, layer = Shares.in_units(mesh, width, self.unit), RowParallelLinear.__new__(RowParallelLinear)
        return layer._setup(module, transposed, mesh, shares, self.input_is_sharded, self.sequence_dim)


@dataclass(frozen=True)
class Vocab:
    """Split the vocabulary of an embedding, or of the linear layer that makes the logits.

    The logits are gathered, unless `gather_output` is false, as for `ps.nn.cross_entropy`.
    """

    gather_output: bool = True
    sequence_dim: int | None = None

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        mesh = as_line(mesh)
        if not isinstance(module, nn.Embedding):
            _, width, transposed = features(module)
            shares, layer = vocabulary_shares(mesh, width), ColumnParallelLinear.__new__(ColumnParallelLinear)
            return layer._setup(module, transposed, mesh, shares, self.gather_output, self.sequence_dim)
        if not can_split(module):
            raise ShardTypeError(
                f"this {type(module).__name__} has its own forward, max_norm, scale_grad_by_freq or sparse "
                "gradients, which a split embedding lacks; leave it out of the plan"
            )
        _weight(module, carrying_hooks=self.sequence_dim is None)
        embedding = VocabParallelEmbedding.__new__(VocabParallelEmbedding)._setup(module, mesh, self.sequence_dim)
        carry_hooks(module, embedding)
        return embedding


def can_split(embedding: nn.Embedding) -> bool:
    """Whether `VocabParallelEmbedding` computes the same as `embedding`."""
    special = embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse
    return is_plain(embedding, nn.Embedding) and not special


class _SummingForward:
    """A module's forward, in which each of its replicated parameters is marked as entering split work."""

    def __init__(self, module: nn.Module, mesh: Mesh) -> None:
        self.module, self.mesh, self.inner = module, mesh, module.__dict__.get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        names = [name for name, p in module._parameters.items() if p is not None and name not in own_layouts(module)]
        try:
            for name in names:  # an instance attribute hides the parameter, and hooks would not trace
                module.__dict__[name] = pairs.spread(getattr(module, name), self.mesh)
            return self.inner(*args, **kwargs) if self.inner else type(module).forward(module, *args, **kwargs)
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
        if not isinstance(owner.__dict__.get("forward"), _SummingForward):
            owner.__dict__["forward"] = _SummingForward(owner, line)
    return module
