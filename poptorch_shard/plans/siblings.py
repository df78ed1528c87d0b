"""Finds the linear layers of one block, such as q, k, v and o, so that they share their transfers and hide them."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor, nn

from ..collectives.compat import is_compiling
from ..collectives.compile.graphs import stamp_of
from ..compat.torch import own_parameters
from ..nn.layers import ColumnParallelLinear, Entered, ParallelLayer, RowParallelLinear, give_siblings
from ..parameters.edits import around_calls
from ..parameters.fsdp import fully_sharded_modules
from ..parameters.shards import own_shard
from ..parameters.split import SplitTensor
from ..sharded.overlap import Later


def link_siblings(parent: nn.Module) -> None:
    """Let the column layers among `parent`'s children share their input, and put off their block's weight gradients."""
    layers = _layers_in(parent)
    count = sum(isinstance(layer, ColumnParallelLinear) for layer in layers)
    if count and len(layers) > 1 and len({layer.mesh for layer in layers}) == 1:
        siblings = Siblings(count)
        # Not `after_errors`: Dynamo would guard on that hook's key, and compile each of the model's blocks anew.
        around_calls(parent, before=siblings.begin, after=siblings.forget)
        for layer in layers:
            give_siblings(layer, siblings)


def _layers_in(parent: nn.Module) -> list[ParallelLayer]:
    return [child for child in parent.children() if isinstance(child, (ColumnParallelLinear, RowParallelLinear))]


def _block_of(first: ParallelLayer, layers: Sequence[ParallelLayer]) -> list[ParallelLayer]:
    """A block is the column layers before a row layer, and that. Those after the last one count to the first block."""
    is_row = [isinstance(layer, RowParallelLinear) for layer in layers]
    numbers = {layer: sum(is_row[:place]) % max(1, sum(is_row)) for place, layer in enumerate(layers)}
    return [layer for layer in layers if numbers[layer] == numbers.get(first)]


class Siblings:
    """For one call of the parent: the last input, until `count` layers have read it, and aliases of weights."""

    def __init__(self, count: int) -> None:
        self._count, self._uses = count, 0
        self._parent: nn.Module | None = None
        self._last: tuple[Tensor, object, Entered] | None = None
        self._weights: dict[ParallelLayer, tuple[Tensor, Tensor, Later]] = {}  # with the parameter of each

    def begin(self, parent: nn.Module, *_: object) -> None:
        """Note that its call begins. The last one may have ended in an error."""
        self.forget()
        if not is_compiling():
            self._parent = parent

    def recall(self, x: Tensor, kind: object) -> Entered | None:
        """What an earlier layer of this `kind` made of `x`, if that has not changed since."""
        if self._last is None or self._last[0] is not x or self._last[1] != (kind, stamp_of(x)):
            return None
        entered = self._last[2]
        self._uses += 1
        if self._uses == self._count:
            self._last = None
        return entered

    def keep(self, x: Tensor, kind: object, entered: Entered) -> None:
        """Note what the first layer made of `x`. A tensor of inference mode would not show a change."""
        if self._count > 1 and (is_compiling() or not x.is_inference()):
            self._last, self._uses = (x, (kind, stamp_of(x)), entered), 1

    def put_off_weights(self, first: ParallelLayer) -> None:
        """Have the weight gradients of the block that `first` begins made while its input's gradient is summed.

        A unit of `fully_shard` needs its gradients as soon as its own backward pass ends.
        """
        self._weights = {}
        for layer in () if self._parent is None else _block_of(first, _layers_in(self._parent)):
            weight = own_parameters(layer).get("weight")
            if layer is first or not isinstance(weight, SplitTensor) or fully_sharded_modules(layer):
                continue
            if weight.requires_grad:
                later, shard = Later(), own_shard(layer, "weight", gets_new_gradient=True)
                self._weights[layer] = weight, later.alias(shard), later

    def take_weight(self, layer: ParallelLayer, shard: Tensor) -> tuple[Tensor, Later | None]:
        """The alias of `shard` and its `Later`, unless there is none or the weight has been replaced since."""
        if is_compiling() or layer not in self._weights:
            return shard, None
        weight, alias, later = self._weights.pop(layer)
        is_same = weight is layer.weight and shard.requires_grad and alias.data_ptr() == shard.data_ptr()
        return (alias, later) if is_same else (shard, None)

    def forget(self, *_: object) -> None:
        """Let go of all that the call has left."""
        self._last = None
        if not is_compiling():
            self._parent, self._weights = None, {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Siblings, (self._count,)
