"""Keeps the shares of a found plan inside the calls that it was found for.

A found plan may pair an encoder's last layer with a decoder's first, and nobody has asked for the encoder to return a
share. So the model and each *block*, the innermost module that holds a pair, note when they are called. At other
times the pair's layers take and give all features, or raise if the code between them works only on a share.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Mapping

from torch import nn

from ..collectives.compat import is_compiling, starts_no_graph
from ..collectives.errors import ShardValueError
from ..compat.torch import is_in_backward
from ..nn.forwards import around_forward, inner_forward
from ..nn.layers import give_pairing
from ..nn.lora import AdaptedColumn, AdaptedRow
from ..parameters.edits import around_calls
from .traced.search import Pair
from .wrappers import places_of


def keep_shares_inside(model: nn.Module, pairs: Mapping[str, Pair]) -> None:
    """For the layers that have these bare names, and are sharded already."""
    places: dict[str, list[Any]] = {name: [*map(model.get_submodule, at)] for name, at in places_of(model).items()}
    around_forward(places[""][0], _run_model, model_calls := _ModelCalls())
    calls = {pair.block: _BlockCalls(model_calls) for pair in pairs.values()}
    for block, own in calls.items():
        for module in places[block] if block else ():  # with a `forward` of its own, each would be compiled anew
            around_calls(module, before=own.begin, after=own.end)
    for name, pair in pairs.items():
        for layer in (getattr(module, "base_layer", module) for module in places[name]):
            give_pairing(layer, _Pairing(name, pair, calls[pair.block]))


class _ModelCalls:
    running = 0


class _BlockCalls:
    """Notes only the calls outside the model's, so that an error in one of the model's leaves nothing behind.

    After an error in its own call, the block counts as running until its next one.
    """

    def __init__(self, model: _ModelCalls) -> None:
        self.model, self.is_running = model, False

    def begin(self, *_: object) -> None:
        if not is_compiling():
            self.is_running = not self.model.running

    def end(self, *_: object) -> None:
        if not is_compiling():
            self.is_running = False


@partial(starts_no_graph, callees_may=True)
def _run_model(model: nn.Module, forward: Any, calls: _ModelCalls, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo reads this only together with all of the model, whose layers then know that they are inside."""
    if is_compiling():
        return inner_forward(model, forward, args, kwargs)
    calls.running += 1
    try:
        return inner_forward(model, forward, args, kwargs)
    finally:
        calls.running -= 1


class _Pairing:
    """What one layer knows of its pair, and of the calls around it."""

    def __init__(self, name: str, pair: Pair, calls: _BlockCalls) -> None:
        self._name, self._pair, self._calls, self._was_outside = name, pair, calls, False

    def is_called_outside(self) -> bool:
        """Whether neither the model nor the block is running. That is noted, for a checkpoint's recomputation."""
        if is_compiling():
            return False
        is_outside = not (self._calls.model.running or self._calls.is_running)
        if not is_in_backward():
            self._was_outside = is_outside
        return self._was_outside and is_outside

    def check_whole(self, layer: nn.Module) -> None:
        """Raise unless the layer and the code beside it can work on all features."""
        if not self._pair.works_whole or isinstance(layer, (AdaptedColumn, AdaptedRow)):
            raise ShardValueError(
                f"{self._name} was called outside the forward of {self._pair.block or 'the model'}, for which its plan "
                "was found, and works on only this replica's share of the features. Pass plan=ps.find_plan(...) "
                "without the styles of this layer and its partners, or with them if your code takes the share from a "
                "column layer to its row layer"
            )
