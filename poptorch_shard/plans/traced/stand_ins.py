"""What takes the place of a model's layers in a rehearsal."""

from __future__ import annotations

import math
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ...analysis.rehearsal import Rehearsal
from ...analysis.values import made_up
from ...collectives.cuts import Shape
from ...compat.torch import autocast_dtype, without_dispatch_modes
from ...nn.dense import CONVOLUTIONS
from ...nn.layers import ParallelLayer
from ...parameters.record import record_of
from ...trees import tensors_in
from ..plain_torch import leave_fused_path
from ..transformers.code import without_kernels
from .calls import ModelCall
from .layers import Layer, is_sealed

_COMPUTED: tuple[Any, ...] = (nn.Embedding, *CONVOLUTIONS)  # sharded layers of these classes run as dense ones


def output_of(name: object, shape: Shape, x: Tensor) -> Tensor:
    """Made-up values for a layer that got `x`. They are large enough for a wrong scale to show after a softmax."""
    return made_up(name, shape, autocast_dtype(x.device.type) or x.dtype, x.device).mul_(2)


@contextmanager
def staged(
    rehearsal: Rehearsal, call: ModelCall, stand_ins: Mapping[str, Callable[[Tensor], Tensor]], on_sealed: Any = None
) -> Iterator[ModelCall]:
    """Stage a rehearsal in which these functions run in the place of the layers at those paths. Gives its call."""
    sealed = [(path, module) for path, module in rehearsal.model.named_modules() if is_sealed(module)]
    for parameter, spec in record_of(rehearsal.model).specs.items():
        if spec.stacked:  # on the IPU, where it lacks the dense shape
            dense = nn.Parameter(torch.empty(spec.shape, dtype=parameter.dtype, device="meta"), requires_grad=False)
            rehearsal.copy.give(parameter, rehearsal.copy(dense))
    with rehearsal.staged(call) as own:
        for module in rehearsal.model.modules():
            leave_fused_path(module, always=True)
            without_kernels(module)
            for kind in _COMPUTED if isinstance(module, ParallelLayer) else ():
                if isinstance(module, kind):
                    vars(module)["forward"] = partial(kind.forward, module)
        for path, function in stand_ins.items():
            vars(rehearsal.model.get_submodule(path))["forward"] = partial(_unseen, function)
        for path, module in sealed:
            vars(module)["forward"] = partial(_sealed, path, isinstance(module, nn.MultiheadAttention), on_sealed)
        yield own


def _unseen(function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with without_dispatch_modes():
        return function(tensors_in((args, kwargs))[0])


def _sealed(path: str, is_attention: bool, on_call: Any, *args: Any, **kwargs: Any) -> Any:
    with without_dispatch_modes():
        inputs = tensors_in((args, kwargs))
        out = _mixed(path, inputs[0].shape[-1], inputs[0])
        if on_call is not None:
            on_call(path, inputs, out)
    return (out, None) if is_attention else out


def whole_layers(layers: Mapping[str, Layer]) -> dict[str, Callable[[Tensor], Tensor]]:
    """Stand-ins for the linear layers among these."""
    return {path: partial(_mixed, path, each.outputs) for path, each in layers.items() if each.dim == -1}


def _mixed(name: str, width: int, x: Tensor) -> Tensor:
    """A cheap stand-in for a whole linear layer, each of whose `width` outputs depends on all features of `x`."""
    down, up = made_up(name, (x.shape[-1], 8), x.dtype, x.device), made_up(width, (8, width), x.dtype, x.device)
    return x @ (down / math.sqrt(8 * x.shape[-1] or 1)) @ up
