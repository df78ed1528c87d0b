"""Linear layers and an embedding whose weights are split over a group."""

from __future__ import annotations

import math
import warnings
from itertools import accumulate
from typing import Any, Callable, NamedTuple, Protocol, Sequence, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..collectives.compat import compilable, eager, is_compiling
from ..collectives.cuts import Cut, Shape, check_dim
from ..collectives.errors import ShardIndexError, ShardValueError, check_count
from ..collectives.functions import apply, check_tensors
from ..collectives.group import ActiveGroup, note_recomputation
from ..collectives.membership import Replicas
from ..collectives.pairs import ALL_REDUCE, FAN_OUT, summing
from ..compat.torch import assert_on_device, autocast_dtype, carry_hooks
from ..layout.mesh import as_line, group_of
from ..layout.parameter_spec import ParameterSpec
from ..layout.placements import chunk_sizes, even_sizes
from ..parameters.classes import extend, takes_own_shards
from ..parameters.notes import add_to_note, note_dense_value
from ..parameters.shards import own_shard, set_shard, shard_of
from ..sharded.chunks import OUT, X
from ..sharded.kernel import linear
from ..sharded.overlap import Later, choose_chunks, overlaps
from ..sharded.product import Schedule, autocast, product
from ..sharded.siblings import Overlap, sibling_linear, whole_shape
from .activations import SplitActivation, cut_of_rows, from_rows, gathered, has_rows, own_rows
from .dense import carry_members, check_embedding, dense_class, features

L = TypeVar("L", bound="ParallelLayer")
_Sizes = Sequence[Shape]  # for each section of a dim, each member's share


class Listener(Protocol):
    """What is told of each call of a layer, once its output is made."""

    def __call__(self, layer: ParallelLayer) -> None: ...

    def breaks_graph(self, layer: ParallelLayer) -> bool:
        """For Dynamo: whether the layer must run between compiled graphs."""


class Entered(NamedTuple):
    """An input as the column layers that read it need it. See `sharded/siblings.py`."""

    own: Tensor  # in the product's dtype
    cut: Cut | None
    whole: Tensor | None


class ParallelLayer(nn.Module):
    """What the layers share. They keep nothing between calls; what a model must keep, its listeners do."""

    weight: nn.Parameter
    # Not a forward hook, which a direct call of `forward` would skip, and a subclass's would run before.
    on_output: Listener | None = None
    _siblings: Any = None  # keeps what the linear layers of one block share during its call; see `plans/siblings.py`
    _pairing: Any = None  # under a found plan, knows whether the layer may pass on a share; see `plans/parts.py`
    num_chunks = 0  # 0 where the layer chooses
    _splits_rows = False  # whether an output that is a sum becomes a `SplitActivation`, while the model trains
    __repr__ = nn.Module.__repr__  # and not that of the dense class, of which each is an instance too

    def __init__(self, replication_factor: Replicas, sequence_dim: int | None, num_chunks: int | None = None) -> None:
        nn.Module.__init__(self)
        self.num_chunks = 0 if num_chunks is None else check_count("num_chunks", num_chunks)
        self.mesh, self.sequence_dim = as_line(replication_factor), sequence_dim

    @classmethod
    def from_dense(cls: type[L], dense: Any, *, replication_factor: Replicas, **options: Any) -> L:
        """The layer that holds this replica's shard of an `nn.Linear` or `Conv1D`. `options` are the constructor's."""
        make: Any = cls
        layer: L = make(*features(dense)[:2], replication_factor=replication_factor, _dense=dense, **options)
        return layer

    @property
    def output_is_split(self) -> bool:
        """Whether the replicas' outputs differ."""
        return self.sequence_dim is not None

    @takes_own_shards
    @compilable
    def forward(self, input: Tensor) -> Tensor:
        if is_compiling() and self.on_output is not None and self.on_output.breaks_graph(self):
            return _forward_eagerly(self, input)
        if self._pairing is not None and self._pairing.is_called_outside():
            return self._forward_whole(input)
        out = self._forward(input)
        if self.on_output is not None:
            self.on_output(self)
        return out

    def _forward(self, input: Tensor, /) -> Tensor:
        raise NotImplementedError

    def _forward_whole(self, x: Tensor) -> Tensor:
        """The call of a column or a row layer, on and to all features."""
        self._pairing.check_whole(self)
        group, dim = group_of(self.mesh), getattr(self, "channel_dim", -1)
        if self.output_is_split:
            return self.shares.gather(self._forward(x), dim, group)
        return self._forward(self.shares.slice(gathered(x), dim, group))

    def _hold(self, layer: Any, name: str, dim: int, sections: _Sizes, transposed: bool = False) -> None:
        if (dense := getattr(layer, name)).is_meta:
            add_to_note(self, dense=layer)
        spec = ParameterSpec(self.mesh, dense.shape, dim, sections, transposed)
        set_shard(self, name, shard_of(dense, name, spec), spec)
        extend(self, dense=dense_class(layer))
        self.shares = spec.split

    def _start(self, x: Tensor, width: int | None = None) -> tuple[ActiveGroup, Tensor]:
        """The group and the weight's shard. The input's last dim must have `width` (-1: this replica's share)."""
        group, weight = group_of(self.mesh), own_shard(self, "weight", gets_new_gradient=True)
        if type(x) is not SplitActivation:
            check_tensors(group, type(self).__name__, input=x)
        if weight.is_meta and not x.is_meta:
            raise ShardValueError(
                f"the weight of this {type(self).__name__}({self.extra_repr()}) is on the meta device and holds no "
                "values; call ps.load or ps.materialize first"
            )
        if weight.ndim != 2:
            raise ShardValueError(
                f"this {type(self).__name__} holds the stacked shards of an IPU mesh; "
                "call the model through ps.training_model or ps.inference_model"
            )
        width = weight.shape[1] if width == -1 else width
        if width is not None and x.shape[-1:] != (width,):
            problem = ShardValueError(
                f"the input has shape {tuple(x.shape)}, but this replica needs a last dim of {width}; a row "
                "layer must follow a column layer with the same unit, or have input_is_sharded=False"
            )
            group.refuse(f"{type(self).__name__}({self.extra_repr()})", problem)
        return group, weight

    def _sequence_cut(self, x: Tensor, group: ActiveGroup, *, held: bool) -> Cut | None:
        """How the sequence is split, given an activation that has a share of it or all of it."""
        if self.sequence_dim is None:
            return None
        shape = x.shape
        dim = check_dim(self.sequence_dim, shape) - len(shape)
        if dim == -1:
            raise ShardValueError(f"sequence_dim={self.sequence_dim} is the feature dim of shape {tuple(shape)}")
        return Cut(dim, group.member_lengths(shape[dim], x) if held else chunk_sizes(shape[dim], group.size))

    def _product(self, x: Tensor, weight: Tensor, schedule: Schedule, later: Later | None = None) -> Tensor:
        x, weight = autocast(x, weight)
        return product(x, weight.T, schedule, later) if x.ndim > 1 else product(x[None], weight.T, schedule, later)[0]

    def _cut_of_rows(self, leading: Sequence[int], group: ActiveGroup) -> Cut | None:
        """How an output with these dims before its last is split, if it is to be a `SplitActivation`."""
        if not self._splits_rows or not (self.training or torch.is_grad_enabled()):
            return None
        if is_compiling():
            group.on_host(warn_of_graph, torch.empty(0, device="cpu"))
            return None
        rows = math.prod(leading)
        return cut_of_rows(rows, group.size) if rows >= group.size > 1 else None

    def _sum(self, term: Tensor, group: ActiveGroup, bias: Tensor | None = None) -> Tensor:
        """The output, from this replica's term of it."""
        if not self._splits_rows and self.sequence_dim is None and bias is None:  # as for a token of most models
            return apply(ALL_REDUCE, term, group)
        if (cut := self._cut_of_rows(term.shape[:-1], group)) is None:
            cut = self._sequence_cut(term, group, held=False)
            return _with_bias(apply(summing(cut), term, group), bias, group, cut)
        own = apply(summing(cut), term.flatten(0, -2), group)
        return from_rows(_with_bias(own, bias, group, cut), term.shape[:-1], self.mesh)

    def _weight_put_off(self, weight: Tensor) -> tuple[Tensor, Later | None]:
        """The shard to compute with, and the place of its gradient if the block's first layer has put that off."""
        return (weight, None) if self._siblings is None else self._siblings.take_weight(self, weight)


def give_siblings(layer: ParallelLayer, siblings: object) -> None:
    """Give `layer` what it shares with the other linear layers of its block."""
    layer._siblings = siblings


def give_pairing(layer: ParallelLayer, pairing: object) -> None:
    """Give a layer of a found plan what tells it when to take and give all features."""
    layer._pairing = pairing
    note_dense_value(layer, "_pairing", None)


def runs_whole(layer: ParallelLayer) -> bool:
    """Whether it does so in the present call."""
    return layer._pairing is not None and layer._pairing.is_called_outside()


def leave_rows_split(layer: ParallelLayer, is_split: bool = True) -> None:
    """Set whether a row layer or an embedding returns a `SplitActivation` while the model trains."""
    layer._splits_rows = is_split


def leaves_rows_split(module: nn.Module) -> bool:
    """What `leave_rows_split` has set."""
    return isinstance(module, ParallelLayer) and module._splits_rows


def warn_of_graph(*_: object) -> None:
    """Say that compiled code splits no activations."""
    message = "sequence_parallel=True saves no memory inside torch.compile, whose graphs keep their activations whole"
    warnings.warn(f"{message}; leave out one of the two", stacklevel=1)


def _with_bias(y: Tensor, bias: Tensor | None, group: ActiveGroup, cut: Cut | None) -> Tensor:
    """For a whole `bias`, and an output that is split as `cut` says."""
    return y if bias is None else y + (bias if cut is None else apply(FAN_OUT, bias, group)).to(y.dtype)


_forward_eagerly = eager(ParallelLayer.forward)


class ColumnParallelLinear(ParallelLayer):
    """`nn.Linear` with its output features split. The input is replicated; backward sums its gradient.

    For one seed, the shards are those of the `nn.Linear` that it would make, at any replica count.

    Args:
        unit: features are split in whole units, such as a head. With `sections`, it may be one for each.
        sections: the widths of a fused weight's parts, each of which is split by itself.
        gather_output: return all features, replicated.
        sequence_dim: the input is split along this dim, and is gathered for the product.
        num_chunks: the most pieces in which the input or its gradient moves, as in the named matmuls. By default
            the layer chooses: a few for a large input on gloo and NCCL, to hide the transfer, and otherwise one.

    >>> def widths(group):
    ...     return ps.nn.ColumnParallelLinear(8, 12, replication_factor=group, unit=4)(torch.ones(8)).shape
    >>> ps.run_replicas(widths, 2)
    [torch.Size([8]), torch.Size([4])]
    """

    bias: nn.Parameter | None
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
        num_chunks: int | None = None,
        _dense: Any = None,
        _sizes: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(replication_factor, sequence_dim, num_chunks)
        sizes = [_sizes] if _sizes else in_units(out_features, self.mesh.size(), unit, sections)
        dense = _dense or nn.Linear(in_features, out_features, bias, device, dtype)
        self.in_features, self.out_features, transposed = features(dense)
        self.gather_output = gather_output
        self._hold(dense, "weight", int(transposed), sizes, transposed)
        self.register_parameter("bias", None)
        if dense.bias is not None:
            self._hold(dense, "bias", 0, sizes)
        carry_members(dense, self)

    @property
    def output_is_split(self) -> bool:
        return not self.gather_output

    def _forward(self, x: Tensor) -> Tensor:
        is_split = type(x) is SplitActivation
        if is_split and (self.num_chunks > 1 or not has_rows(x, self.mesh)):
            x, is_split = gathered(x), False
        (group, weight), bias = self._start(x, self.in_features), own_shard(self, "bias")
        if self.sequence_dim is None and not is_split and not group.needs_gradient(x):
            note_recomputation(group)
            y = linear(x, weight, bias)
        elif self.num_chunks > 1:
            y = self._product(x, weight, Schedule(group, X, self._sequence_cut(x, group, held=True), self.num_chunks))
            y = y if bias is None else y + bias.to(y.dtype)
        else:
            y = self._beside_siblings(x, weight, bias, group)
        if not self.gather_output:
            return self.shares.mask(y, weight, group)
        whole = self.shares.gather(y, -1, group)
        if self.on_gather is not None:
            self.on_gather(whole, y)
        return whole

    def _beside_siblings(self, x: Tensor, weight: Tensor, bias: Tensor | None, group: ActiveGroup) -> Tensor:
        kind = autocast_dtype(x.device.type), self.sequence_dim, torch.is_grad_enabled()
        entered = None if self._siblings is None else self._siblings.recall(x, kind)
        if is_first := entered is None:
            entered, weight, overlap = self._enter(x, weight, group)
        else:
            weight, later = self._weight_put_off(weight)
            overlap = None if later is None else Overlap(weight=later)
        (own, cut, whole), (weight,) = entered, autocast(weight)
        bias = None if bias is None else bias.to(weight.dtype)
        y, whole = sibling_linear(own, weight, bias, whole, group, cut, overlap)
        if is_first and self._siblings is not None:
            self._siblings.keep(x, kind, Entered(own, cut, whole))
        return y if own.ndim == x.ndim else y.view(*x.shape[:-1], y.shape[-1])

    def _enter(self, x: Tensor, weight: Tensor, group: ActiveGroup) -> tuple[Entered, Tensor, Overlap | None]:
        """For the first layer to read `x`: how the siblings get it, this one's weight, and how transfers are hidden."""
        cut: Cut | None
        if type(x) is SplitActivation:
            own, cut = own_rows(x, self.mesh), cut_of_rows(math.prod(x.shape[:-1]), group.size)
        else:
            own, cut = x, self._sequence_cut(x, group, held=True)
        (own,) = autocast(own)
        if not overlaps(group, own):
            return Entered(own, cut, None), weight, None
        overlap = Overlap(self.num_chunks or choose_chunks(whole_shape(own, cut), own))
        if overlap.num_chunks > 1 and cut is None:
            own = own.flatten(0, -2)
        if group.needs_gradient(own):
            awaited, later = Later(), Later()
            own, weight, overlap = awaited.alias(own), later.alias(weight), Overlap(overlap.num_chunks, awaited, later)
            if self._siblings is not None:
                self._siblings.put_off_weights(self)
        return Entered(own, cut, None), weight, overlap

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features} as {self.shares.sizes}, gather_output={self.gather_output}"


class RowParallelLinear(ParallelLayer):
    """`nn.Linear` with its input features split. The replicas' terms are summed, and the bias added once.

    Args:
        unit: as in the column layer before it. With `sections`, it may be one for each.
        sections: the widths of the input's parts, if that joins the outputs of several column layers.
        input_is_sharded: if false, the input is replicated and each replica takes its features.
        sequence_dim: leave the output split along this dim, as `Shard` would.
        num_chunks: the most pieces in which the output moves. By default the layer chooses, as a column layer does.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        replication_factor: Replicas,
        unit: int | Sequence[int] = 1,
        sections: Sequence[int] | None = None,
        input_is_sharded: bool = True,
        sequence_dim: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        num_chunks: int | None = None,
        _dense: Any = None,
    ) -> None:
        super().__init__(replication_factor, sequence_dim, num_chunks)
        sizes = in_units(in_features, self.mesh.size(), unit, sections)
        dense = _dense or nn.Linear(in_features, out_features, bias, device, dtype)
        self.in_features, self.out_features, transposed = features(dense)
        self.input_is_sharded = input_is_sharded
        self._hold(dense, "weight", int(not transposed), sizes, transposed)
        self.register_parameter("bias", dense.bias)
        carry_members(dense, self)

    def _forward(self, input: Tensor) -> Tensor:
        sharded, input = self.input_is_sharded, gathered(input)
        group, weight = self._start(input, -1 if sharded else self.in_features)
        x = self.shares.mask(input, weight, group) if sharded else self.shares.slice(input, -1, group)
        (x,), leading = autocast(x), x.shape[:-1]
        count = self.num_chunks or (choose_chunks((*leading, self.out_features), x) if overlaps(group, x) else 1)
        if not torch.is_grad_enabled() and count == 1 and x.dtype is not torch.float16:
            return self._sum(linear(x, weight), group, self.bias)
        if (cut := self._cut_of_rows(leading, group)) is not None:
            own = self._product(x.flatten(0, -2), weight, Schedule(group, OUT, cut, count))
            return from_rows(_with_bias(own, self.bias, group, cut), leading, self.mesh)
        cut = self._sequence_cut(x, group, held=False)
        weight, later = self._weight_put_off(weight) if cut is None else (weight, None)
        if cut is None and count > 1 and not self.num_chunks:  # the rows of all samples make fuller chunks
            y = self._product(x.flatten(0, -2), weight, Schedule(group, OUT, None, count), later).unflatten(0, leading)
        else:
            y = self._product(x, weight, Schedule(group, OUT, cut, count), later)
        return _with_bias(y, self.bias, group, cut)

    def extra_repr(self) -> str:
        return f"{self.in_features} as {self.shares.sizes}, {self.out_features}"


class VocabParallelEmbedding(ParallelLayer):
    """`nn.Embedding` with its rows split as `Shard(0)` does. The ids and the output are replicated.

    With `sequence_dim`, the output is left split along that dim.
    """

    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False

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
        _dense: nn.Embedding | None = None,
    ) -> None:
        super().__init__(replication_factor, sequence_dim)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ShardIndexError(f"padding_idx={padding_idx} is outside the {num_embeddings} embeddings")
        dense = _dense or nn.Embedding(num_embeddings, embedding_dim, padding_idx, device=device, dtype=dtype)
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, dense.padding_idx
        self._hold(dense, "weight", 0, [chunk_sizes(num_embeddings, self.mesh.size())])
        if _dense is not None:
            carry_members(dense, self)

    @classmethod
    def from_dense(cls: type[L], dense: Any, *, replication_factor: Replicas, **options: Any) -> L:
        """The layer that holds this replica's rows of an `nn.Embedding`. `options` are the constructor's."""
        check_embedding(dense, carrying_hooks=options.get("sequence_dim") is None)
        make: Any = cls
        layer: L = make(*dense.weight.shape, replication_factor=replication_factor, _dense=dense, **options)
        carry_hooks(dense, layer)
        return layer

    def _forward(self, input: Tensor) -> Tensor:
        group, weight = self._start(input)
        group.on_host(_check_ids, input, self.num_embeddings)  # else it gives zeros
        rows, mine = own_indices(input, self.shares.sections[0], weight, group)
        # An empty shard sums to a row of zeros, through which backward still reaches it.
        found = F.embedding(rows, weight if len(weight) else weight.sum(0, keepdim=True))
        if self.padding_idx is not None:
            found = torch.where((input == self.padding_idx).unsqueeze(-1), found.detach(), found)
        found = found.masked_fill(~mine.unsqueeze(-1), 0)
        return self._sum(found, group)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings} as {self.shares.sizes}, {self.embedding_dim}"


def in_units(features: int, members: int, unit: int | Sequence[int], sections: Sequence[int] | None = None) -> _Sizes:
    """For each section, each member's share of its features."""
    widths = [features] if sections is None else [check_count("each of sections", w) for w in sections]
    units = list(unit) if isinstance(unit, Sequence) else [unit] * len(widths)
    if sum(widths) != features or len(units) != len(widths):
        raise ShardValueError(
            f"sections={sections} must add up to the {features} features, and unit={unit} must be one int "
            "or one for each section"
        )
    for width, step in zip(widths, units):
        if width % check_count("unit", step):
            raise ShardValueError(f"{width} features are no whole number of units of {step}; correct unit=")
    return [even_sizes(width, members, step) for width, step in zip(widths, units)]


def own_indices(ids: Tensor, sizes: Sequence[int], anchor: Tensor, group: ActiveGroup) -> tuple[Tensor, Tensor]:
    """`ids` counted from the start of this replica's share (0 for the others'), and which are its own."""
    local = ids - group.own_value([0, *accumulate(sizes)][:-1], anchor)
    mine = (local >= 0) & (local < group.own_value(sizes, anchor))
    return local.masked_fill(~mine, 0), mine


def _check_ids(group: ActiveGroup, ids: Tensor, size: int) -> None:
    check_range(ids, size, "VocabParallelEmbedding got token id", group)


def check_range(ids: Tensor, size: int, what: str, group: ActiveGroup) -> None:
    """Raise unless all `ids` are from 0 to `size - 1`, if they have values. A GPU asserts it, so that nothing waits."""
    if not ids.numel() or group.is_traced:
        return
    if not ids.is_cpu:
        assert_on_device(((ids >= 0) & (ids < size)).all(), f"{what} out of range; use 0 to {size - 1}")
        return
    for value in (extreme.item() for extreme in torch.aminmax(ids)):
        if not 0 <= value < size:
            raise ShardIndexError(f"{what} {value}, which is out of range; use 0 to {size - 1}")
