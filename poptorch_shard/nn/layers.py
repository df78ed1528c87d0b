"""Linear layers and an embedding whose weights are split over a group."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..collectives import pairs
from ..collectives.backends.transfer import Cut, check_dim
from ..collectives.eager import eager
from ..collectives.errors import ShardIndexError, ShardValueError
from ..collectives.group import Group, Replicas, exchange, refuse, resolve
from ..sharded.chunks import OUT, X
from ..sharded.product import Split, autocast, product
from ..tensor.mesh import Mesh, as_line
from ..tensor.placements import chunk_sizes
from .parameters import Layout, set_shard
from .shares import Shares, own_value


class ParallelLayer(nn.Module):
    """What the layers share. `_setup` builds one from dense parameters, for a constructor or a plan."""

    weight: nn.Parameter
    on_output: Callable[[ParallelLayer], None] | None = None  # a forward hook would cost far more

    def __init__(self, mesh: Mesh, shares: Shares, sequence_dim: int | None) -> None:
        super().__init__()
        self.mesh, self.shares, self.sequence_dim = mesh, shares, sequence_dim

    @property
    def output_is_split(self) -> bool:
        """Whether the replicas' outputs differ."""
        return self.sequence_dim is not None

    @eager
    def forward(self, input: Tensor) -> Tensor:
        out = self._forward(input)
        if self.on_output is not None:
            self.on_output(self)
        return out

    def _forward(self, input: Tensor, /) -> Tensor:
        raise NotImplementedError

    def _hold(self, name: str, dense: Tensor, dim: int, transposed: bool = False) -> None:
        layout = Layout(self.mesh, tuple(dense.shape), dim, self.shares, transposed)
        set_shard(self, name, layout.shard(dense), layout)

    def _group(self, x: Tensor, width: int | None = None) -> Group:
        """The group, after checking the input, whose last dim must have `width` (-1: this replica's share)."""
        pairs.check_tensor(x, "the input")
        group = resolve(self.mesh)
        if self.mesh.device_type == "ipu" and self.weight.ndim != 2:
            raise ShardValueError(
                f"this {type(self).__name__} holds the stacked shards of an IPU mesh; "
                "call the model through ps.training_model or ps.inference_model"
            )
        width = self.weight.shape[1] if width == -1 else width
        if width is not None and x.shape[-1:] != (width,):
            problem = ShardValueError(
                f"the input has shape {tuple(x.shape)}, but this replica needs a last dim of {width}; a row "
                "layer must follow a column layer with the same unit, or have input_is_sharded=False"
            )
            refuse(group, x, f"{type(self).__name__}({self.extra_repr()})", problem)
        return group

    def _sequence_cut(self, shape: Sequence[int], group: Group, *, held: bool) -> Cut | None:
        """How the sequence is split, given the shape of an activation that has a share of it or all of it."""
        if self.sequence_dim is None:
            return None
        dim = check_dim(self.sequence_dim, shape) - len(shape)
        if dim == -1:
            raise ShardValueError(f"sequence_dim={self.sequence_dim} is the feature dim of shape {tuple(shape)}")
        if not held:
            return Cut(dim, chunk_sizes(shape[dim], group.size))
        return Cut(dim, None if group._planned else tuple(exchange(group, shape[dim])))

    def _product(self, x: Tensor, split: Split) -> Tensor:
        x, weight = autocast(x, self.weight)
        return product(x, weight.T, split) if x.ndim > 1 else product(x[None], weight.T, split)[0]


class Siblings:
    """Lets column layers that read the same tensor share one all-reduce of its gradient."""

    def __init__(self, count: int) -> None:
        self._count, self._uses = count, 0
        self._last: tuple[Tensor, int, Tensor] | None = None

    def spread(self, x: Tensor, group: Group) -> Tensor:
        """`x`, marked as entering split work."""
        if self._last is None or self._last[0] is not x or self._last[1] != x._version:
            self._last, self._uses = (x, x._version, pairs.spread(x, group)), 0
        entered = self._last[2]
        self._uses += 1
        if self._uses == self._count:
            self.forget()
        return entered

    def forget(self, *_: object) -> None:
        """Let go of the last input."""
        self._last = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Siblings, (self._count,)


class ColumnParallelLinear(ParallelLayer):
    """`nn.Linear` with its output features split. The input is replicated; backward sums its gradient.

    For one seed, the shards are those of the `nn.Linear` that it would make, at any replica count.

    Args:
        unit: features are split in whole units, such as a head. With `sections`, it may be one for each.
        sections: the widths of a fused weight's parts, each of which is split by itself.
        gather_output: return all features, replicated.
        sequence_dim: the input is split along this dim, and is gathered for the product.

    >>> def widths(group):
    ...     return ps.nn.ColumnParallelLinear(8, 12, replication_factor=group, unit=4)(torch.ones(8)).shape
    >>> ps.run_replicas(widths, 2)
    [torch.Size([8]), torch.Size([4])]
    """

    bias: nn.Parameter | None
    siblings: Siblings | None = None
    on_gather: Callable[[Tensor, Tensor], None] | None = None  # is told the whole output, and the local one

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        replication_factor: Replicas,
        unit: int | Sequence[int] = 1,
        sections: Sequence[int] | None = None,
        gather_output: bool = False,
        sequence_dim: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        mesh = as_line(replication_factor)
        shares = Shares.in_units(mesh, out_features, unit, sections)
        dense = nn.Linear(in_features, out_features, bias, device, dtype)
        self._setup(dense, False, mesh, shares, gather_output, sequence_dim)

    def _setup(
        self,
        dense: Any,
        transposed: bool,
        mesh: Mesh,
        shares: Shares,
        gather_output: bool,
        sequence_dim: int | None,
    ) -> ColumnParallelLinear:
        super().__init__(mesh, shares, sequence_dim)
        self.gather_output = gather_output
        self.out_features, self.in_features = (dense.weight.T if transposed else dense.weight).shape
        self._hold("weight", dense.weight, int(transposed), transposed)
        if dense.bias is None:
            self.register_parameter("bias", None)
        else:
            self._hold("bias", dense.bias, 0)
        return self

    @property
    def output_is_split(self) -> bool:
        return not self.gather_output

    def _forward(self, x: Tensor) -> Tensor:
        group = self._group(x, self.in_features)
        cut = self._sequence_cut(x.shape, group, held=True)
        if cut is None and not pairs.needs_gradient(x, group):
            y = F.linear(x, self.weight, self.bias)
        elif cut is None and self.siblings is not None:
            y = F.linear(self.siblings.spread(x, group), self.weight, self.bias)
        else:
            y = self._product(x, Split(group, X, cut))
            y = y if self.bias is None else y + self.bias.to(y.dtype)
        if not self.gather_output:
            return self.shares.mask(y, self.weight, group)
        whole = self.shares.gather(y, -1, group)
        if self.on_gather is not None:
            self.on_gather(whole, y)
        return whole

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features} as {self.shares.sizes}, gather_output={self.gather_output}"


class RowParallelLinear(ParallelLayer):
    """`nn.Linear` with its input features split. The replicas' terms are summed, and the bias added once.

    Args:
        unit: as in the column layer before it.
        input_is_sharded: if false, the input is replicated and each replica takes its features.
        sequence_dim: leave the output split along this dim, as `Shard` would.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        replication_factor: Replicas,
        unit: int = 1,
        input_is_sharded: bool = True,
        sequence_dim: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        mesh = as_line(replication_factor)
        shares = Shares.in_units(mesh, in_features, unit)
        dense = nn.Linear(in_features, out_features, bias, device, dtype)
        self._setup(dense, False, mesh, shares, input_is_sharded, sequence_dim)

    def _setup(
        self,
        dense: Any,
        transposed: bool,
        mesh: Mesh,
        shares: Shares,
        input_is_sharded: bool,
        sequence_dim: int | None,
    ) -> RowParallelLinear:
        super().__init__(mesh, shares, sequence_dim)
        self.input_is_sharded = input_is_sharded
        self.out_features, self.in_features = (dense.weight.T if transposed else dense.weight).shape
        self._hold("weight", dense.weight, int(not transposed), transposed)
        self.register_parameter("bias", dense.bias)
        return self

    def _forward(self, input: Tensor) -> Tensor:
        group = self._group(input, -1 if self.input_is_sharded else self.in_features)
        x = (
            self.shares.mask(input, self.weight, group)
            if self.input_is_sharded
            else self.shares.slice(input, -1, group)
        )
        cut = self._sequence_cut(x.shape, group, held=False)
        if torch.is_grad_enabled():
            y = self._product(x, Split(group, OUT, cut))
        else:
            y = pairs.total(F.linear(x, self.weight), group, cut)
        if self.bias is None:
            return y
        return y + (self.bias if cut is None else pairs.spread(self.bias, group)).to(y.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features} as {self.shares.sizes}, {self.out_features}"


class VocabParallelEmbedding(ParallelLayer):
    """`nn.Embedding` with its rows split as `Shard(0)` does. The ids and the output are replicated.

    With `sequence_dim`, the output is left split along that dim.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        replication_factor: Replicas,
        sequence_dim: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        mesh = as_line(replication_factor)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ShardIndexError(f"padding_idx={padding_idx} is outside the {num_embeddings} embeddings")
        self._setup(
            nn.Embedding(num_embeddings, embedding_dim, padding_idx, device=device, dtype=dtype),
            mesh,
            sequence_dim,
        )

    def _setup(self, dense: nn.Embedding, mesh: Mesh, sequence_dim: int | None) -> VocabParallelEmbedding:
        super().__init__(mesh, vocabulary_shares(mesh, len(dense.weight)), sequence_dim)
        self.num_embeddings, self.embedding_dim = dense.weight.shape
        self.padding_idx = dense.padding_idx
        self._hold("weight", dense.weight, 0)
        return self

    def _forward(self, input: Tensor) -> Tensor:
        group = self._group(input)
        if not group._planned:  # a masked lookup would give zeros
            check_range(input, self.num_embeddings, "token id", "VocabParallelEmbedding")
        rows, mine = own_indices(input, self.shares.sections[0], self.weight, group)
        # An empty shard sums to a row of zeros, through which backward still reaches it.
        found = F.embedding(rows, self.weight if len(self.weight) else self.weight.sum(0, keepdim=True))
        if self.padding_idx is not None:
            found = torch.where((input == self.padding_idx).unsqueeze(-1), found.detach(), found)
        found = found.masked_fill(~mine.unsqueeze(-1), 0)
        return pairs.total(found, group, self._sequence_cut(found.shape, group, held=False))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings} as {self.shares.sizes}, {self.embedding_dim}"


def vocabulary_shares(mesh: Mesh, size: int) -> Shares:
    """A vocabulary, split as `Shard` does."""
    return Shares.over(mesh, chunk_sizes(size, mesh.size()))


def own_indices(ids: Tensor, sizes: Sequence[int], live: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """`ids` counted from the start of this replica's share (0 for the others'), and which are its own."""
    local = ids - own_value([0, *accumulate(sizes)][:-1], live, group)
    mine = (local >= 0) & (local < own_value(sizes, live, group))
    return local.masked_fill(~mine, 0), mine


def check_range(ids: Tensor, size: int, what: str, where: str) -> None:
    """Raise unless all `ids` are from 0 to `size - 1`."""
    if ids.numel() and not ids.is_meta:
        for value in torch.stack(torch.aminmax(ids)).tolist():
            if not 0 <= value < size:
                raise ShardIndexError(f"{where} got {what} {value}, which is out of range; use 0 to {size - 1}")
