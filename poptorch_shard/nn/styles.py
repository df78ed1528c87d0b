"""The entries of a plan. Each is called as `style(module, mesh)` and returns the module to use instead."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, Callable, Iterable, Sequence

from torch import nn

from ..collectives.cuts import check_dim
from ..collectives.errors import ShardTypeError, ShardValueError
from ..collectives.membership import Replicas
from ..layout.mesh import Mesh, as_line
from ..layout.parameter_spec import ParameterSpec
from ..layout.placements import chunk_sizes
from ..parameters.adapters import is_peft
from ..parameters.classes import lend_from
from ..parameters.notes import add_to_note
from ..parameters.record import holders
from ..parameters.shards import set_shard, shard_of
from ..parameters.summing import sum_own_gradients
from .convolutions import ColumnParallelConv, RowParallelConv
from .dense import CONVOLUTIONS, features
from .layers import ColumnParallelLinear, ParallelLayer, RowParallelLinear, VocabParallelEmbedding, in_units
from .lora import check_layer, follow_base

Style = Callable[[Any, Mesh], nn.Module]


class BriefStyle:
    """Prints as the call that makes it, without the fields that have their defaults."""

    def __repr__(self) -> str:
        given = [(field, getattr(self, field.name)) for field in fields(self)]  # type: ignore[arg-type]
        words = (f"{field.name}={value!r}" for field, value in given if value != field.default)
        return f"{type(self).__name__}({', '.join(words)})"


@dataclass(frozen=True, repr=False)
class Column(BriefStyle):
    """Split the output features of a linear layer or a convolution. The fields are those of `ColumnParallelLinear`."""

    unit: int | Sequence[int] = 1
    sections: Sequence[int] | None = None
    gather_output: bool = False
    sequence_dim: int | None = None
    num_chunks: int | None = None

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        if is_peft(module, "layer"):
            return _with_adapters(self, module, mesh)
        if isinstance(module, CONVOLUTIONS):
            _check_for_convolution(self)
            layer = ColumnParallelConv(module, mesh, 0, self.unit, self.sections)
            layer.gather_output = self.gather_output
            return layer
        return ColumnParallelLinear.from_dense(module, replication_factor=mesh, **_options(self, Column))


@dataclass(frozen=True, repr=False)
class Row(BriefStyle):
    """Split the input features of a linear layer or a convolution. The fields are those of `RowParallelLinear`."""

    unit: int | Sequence[int] = 1
    input_is_sharded: bool = True
    sequence_dim: int | None = None
    num_chunks: int | None = None
    sections: Sequence[int] | None = None

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        if is_peft(module, "layer"):
            return _with_adapters(self, module, mesh)
        if isinstance(module, CONVOLUTIONS):
            _check_for_convolution(self)
            layer = RowParallelConv(module, mesh, 1, self.unit, self.sections)
            layer.input_is_sharded = self.input_is_sharded
            return layer
        return RowParallelLinear.from_dense(module, replication_factor=mesh, **_options(self, Row))


@dataclass(frozen=True, repr=False)
class Vocab(BriefStyle):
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


@dataclass(frozen=True, repr=False)
class Split(BriefStyle):
    """For the name of one parameter or buffer: split it along `dim`, in whole units, as a column layer's features are.

    It is this replica's plain shard in its module's `forward`, and in that of the innermost module around it that has
    a row layer. Everywhere else it is a `SplitTensor`.
    """

    dim: int = 0
    unit: int = 1

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        raise ShardTypeError('Split is for a parameter or a buffer; give it a name such as "attn.slopes" in a plan')

    def apply(self, model: nn.Module, full_name: str, mesh: Mesh) -> None:
        """Split the tensor of that name, in a model whose layers are sharded already."""
        path, _, name = full_name.rpartition(".")
        owner = model.get_submodule(path)
        dense = getattr(owner, name)
        dim = check_dim(self.dim, dense.shape)
        spec = ParameterSpec(mesh, dense.shape, dim, in_units(dense.shape[dim], mesh.size(), self.unit))
        set_shard(owner, name, shard_of(dense, name, spec), spec)
        add_to_note(owner, follows_layers=True)
        rows = [path for path, module in model.named_modules() if getattr(module, "input_is_sharded", False)]
        lend_from(model.get_submodule(lender_of(model, full_name, rows)), owner)


def lender_of(model: nn.Module, name: str, rows: Iterable[str]) -> str:
    """The path of the innermost module around a tensor that runs one of these row layers, or else of its own."""
    parts, prefixes = name.split(".")[:-1], [f".{row}." for row in rows]
    for path in (".".join(parts[:count]) for count in range(len(parts), -1, -1)):
        has_row = any(prefix.startswith(f".{path}." if path else ".") for prefix in prefixes)
        if has_row and not isinstance(model.get_submodule(path), (nn.ModuleList, nn.ModuleDict)):
            return path
    return ".".join(parts)


def _check_for_convolution(style: Column | Row) -> None:
    if style.sequence_dim is not None or style.num_chunks not in (None, 1):
        raise ShardValueError(f"a convolution takes neither sequence_dim nor num_chunks, and got {style}")


def _with_adapters(style: Style, layer: Any, mesh: Mesh) -> nn.Module:
    check_layer(layer)
    return follow_base(layer, style(layer.base_layer, mesh))


def _options(style: object, kind: type) -> dict[str, Any]:
    return {name: getattr(style, name) for name in kind.__annotations__}  # not the fields that a subclass adds


def sum_gradients(module: nn.Module, mesh: Replicas) -> nn.Module:
    """Keep `module`'s parameters whole, but sum their gradients over the replicas. Returns `module`.

    For layers whose input differs between the replicas, such as a norm over local heads or over a share of the
    sequence. The module need not be called: it may be a `ParameterList`, or a child whose weight its parent reads.
    It also serves as a plan's entry, for a module or for one parameter.
    """
    line = as_line(mesh)
    for owner in {owner: None for _, owner, _, _ in holders(module) if not isinstance(owner, ParallelLayer)}:
        sum_own_gradients(owner, line)
    return module
