"""Convolutions whose channels are split over a group. `Column` and `Row` make them from dense ones."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor, nn

from ..collectives.functions import check_tensors
from ..collectives.group import ActiveGroup
from ..collectives.membership import Replicas, resolve
from ..collectives.pairs import ALL_REDUCE, FAN_OUT
from ..compat.torch import convolve
from ..parameters.shards import own_shard
from .dense import carry_members, channels
from .layers import ParallelLayer, in_units


class ParallelConvolution(ParallelLayer):
    """Its channels are split along `dim` of the weight: 0 for those of the output, 1 for those of the input."""

    bias: nn.Parameter | None

    def __init__(
        self, dense: Any, replicas: Replicas, dim: int, unit: int | Sequence[int], sections: Sequence[int] | None
    ) -> None:
        super().__init__(replicas, None)
        sizes = in_units(channels(dense)[1 - dim], self.mesh.size(), unit, sections)
        self.channel_dim = 1 - dense.weight.ndim
        self._hold(dense, "weight", dim, sizes)
        self.register_parameter("bias", dense.bias)
        if dense.bias is not None and dim == 0:
            self._hold(dense, "bias", 0, sizes)
        carry_members(dense, self)

    def _group_for(self, x: Tensor) -> ActiveGroup:
        check_tensors(group := resolve(self.mesh), type(self).__name__, input=x)
        return group

    def _convolve(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """torch takes no weight without channels, so an empty shard runs as one channel of zeros."""
        weight, dim = own_shard(self, "weight"), self.shares.dim
        if weight.numel():
            return convolve(self, x, weight, bias)
        if dim == 1:
            return convolve(self, x.sum(self.channel_dim, keepdim=True), weight.sum(1, keepdim=True), None)
        blank = convolve(self, x, weight.sum(0, keepdim=True), None if bias is None else bias.sum(0, keepdim=True))
        return blank.narrow(self.channel_dim, 0, 0)

    def _without_padding(self, x: Tensor, group: ActiveGroup) -> Tensor:
        if not self.shares.padded:
            return x
        return self.shares.mask(x.movedim(self.channel_dim, -1), self.weight, group).movedim(-1, self.channel_dim)

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, with dim {self.shares.dim} as {self.shares.sizes}"


class ColumnParallelConv(ParallelConvolution):
    """A convolution with its output channels split. The input is replicated; backward sums its gradient."""

    gather_output = False

    @property
    def output_is_split(self) -> bool:
        return not self.gather_output

    def _forward(self, x: Tensor) -> Tensor:
        group = self._group_for(x)
        y = self._convolve(group.run(FAN_OUT, x), own_shard(self, "bias"))
        return self.shares.gather(y, self.channel_dim, group) if self.gather_output else self._without_padding(y, group)


class RowParallelConv(ParallelConvolution):
    """A convolution with its input channels split. The replicas' terms are summed, and the bias added once."""

    input_is_sharded = True

    def _forward(self, x: Tensor) -> Tensor:
        group = self._group_for(x)
        x = self._without_padding(x, group) if self.input_is_sharded else self.shares.slice(x, self.channel_dim, group)
        y = group.run(ALL_REDUCE, self._convolve(x, None))
        return y if self.bias is None else y + self.bias.to(y.dtype).view(-1, *[1] * (-1 - self.channel_dim))
