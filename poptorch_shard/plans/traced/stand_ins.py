"""What takes the place of a model's layers in a rehearsal, and the calls that are rehearsed."""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from ...analysis.rehearsal import Rehearsal
from ...analysis.values import made_up
from ...collectives.cuts import Shape, with_extent
from ...collectives.errors import ShardError, ShardTypeError
from ...compat.torch import autocast_dtype, convolve, own_parameters, without_modes
from ...nn.dense import CONVOLUTIONS, channels, features
from ...nn.layers import ParallelLayer, VocabParallelEmbedding
from ...parameters.operations import tensors_in
from ...parameters.record import record_of
from ..plain_torch import leave_fused_path
from ..splittable import check_parameters
from ..transformers import families
from ..transformers.code import without_kernels
from ..transformers.styles import experts_style

_COMPUTED: tuple[Any, ...] = (nn.Embedding, *CONVOLUTIONS)  # sharded layers of these classes run as dense ones


class Layer(NamedTuple):
    """A linear layer or a convolution: its dense features, and the dim of an activation that has them."""

    module: Any
    inputs: int
    outputs: int
    dim: int

    def output_shape(self, x: Tensor) -> Shape:
        """For the dense input `x`."""
        if x.ndim < -self.dim or x.shape[self.dim] != self.inputs:
            raise ValueError(f"a layer of {self.inputs} input features got the shape {tuple(x.shape)}")
        if self.dim == -1:
            return with_extent(x.shape, x.ndim - 1, self.outputs)
        image, kernel = (
            torch.zeros(s, device="cpu") for s in ((0, 1, *x.shape[self.dim + 1 :]), (1, 1, *self.module.kernel_size))
        )
        return (*x.shape[: self.dim], self.outputs, *convolve(self.module, image, kernel, None).shape[2:])


def layers_of(model: nn.Module) -> dict[str, Layer]:
    """By path, those that are sharded or could be."""
    layers, inner = {}, sealed_parts(model)
    for path, module in model.named_modules():
        if module not in inner and getattr(own_parameters(module).get("weight"), "ndim", 0) > 1:
            with suppress(ShardError):
                layers[path] = _layer_of(module)
    return layers


def _layer_of(module: Any) -> Layer:
    is_sharded = isinstance(module, ParallelLayer) and not isinstance(module, VocabParallelEmbedding)
    if not is_sharded:
        check_parameters(module)
    if isinstance(module, CONVOLUTIONS):
        inputs, outputs = (module.in_channels, module.out_channels) if is_sharded else channels(module)
        return Layer(module, inputs, outputs, -1 - len(module.kernel_size))
    inputs, outputs = (module.in_features, module.out_features) if is_sharded else features(module)[:2]
    return Layer(module, inputs, outputs, -1)


def sealed_parts(model: nn.Module) -> set[nn.Module]:
    """The modules that are split only as a whole, such as torch's attention, and all inside them."""
    return {part for module in model.modules() if _is_sealed(module) for part in module.modules()}


def _is_sealed(module: nn.Module) -> bool:
    """Whether the module is split as a whole, if at all, and takes and gives replicated tensors."""
    is_torchs = isinstance(module, nn.MultiheadAttention) and isinstance(module, ParallelLayer)
    return is_torchs or type(module).forward is nn.MultiheadAttention.forward or experts_style(module) is not None


class Call(NamedTuple):
    """A call of a model. If `decodes`, a second one follows it for one more token, with the first one's cache."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    training: bool | None = None  # None leaves the mode as it is
    decodes: bool = False

    @classmethod
    def of(cls, inputs: Any) -> Call:
        """From a tensor, a tuple of arguments or a dict of keyword arguments."""
        if not isinstance(inputs, (Tensor, tuple, list, Mapping)):
            raise ShardTypeError(
                f"example_inputs is a tuple of arguments or a dict of keyword arguments, got {inputs!r:.60}"
            )
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        return cls((inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {})

    @property
    def device(self) -> torch.device:
        """Where to rehearse it."""
        return next((x.device for x in tensors_of((self.args, self.kwargs)) if not x.is_meta), torch.device("cpu"))

    def __call__(self, model: nn.Module) -> Any:
        """The output, or both."""
        if self.training is not None:
            model.train(self.training)
        out = model(*self.args, **self.kwargs)
        if not self.decodes:
            return out
        name = "decoder_input_ids" if "decoder_input_ids" in self.kwargs else "input_ids"
        others = self.kwargs if name != "input_ids" else {}
        cache = next(key for key in out if key in families.CACHE_NAMES)
        token = {name: self.kwargs[name][:, -1:], cache: out[cache]}
        return out, model(**{**others, **token})


def tensors_of(value: Any, in_objects: bool = False, depth: int = 6) -> list[Tensor]:
    """Those in nested containers and dataclasses, and perhaps in other objects.

    transformers' caches are meant to hold a replica's own heads, and its attention weights are gathered after a call.
    """
    if isinstance(value, Tensor):
        return [value]
    is_transformers = type(value).__module__.startswith("transformers.")
    if isinstance(value, Mapping):
        value = [x for key, x in value.items() if not (is_transformers and str(key).endswith("attentions"))]
    elif not is_transformers and not callable(value) and (in_objects or dataclasses.is_dataclass(value)):
        value = list(vars(value).values()) if hasattr(value, "__dict__") and not isinstance(value, tuple) else value
    members = value if depth and isinstance(value, (tuple, list, deque)) else ()
    return [x for each in members for x in tensors_of(each, in_objects, depth - 1)]


def output_of(name: object, shape: Shape, x: Tensor) -> Tensor:
    """Made-up values for a layer that got `x`. They are large enough for a wrong scale to show after a softmax."""
    return made_up(name, shape, autocast_dtype(x.device.type) or x.dtype, x.device).mul_(2)


@contextmanager
def staged(
    rehearsal: Rehearsal, call: Call, stand_ins: Mapping[str, Callable[[Tensor], Tensor]], on_sealed: Any = None
) -> Iterator[Call]:
    """Stage a rehearsal in which these functions run in the place of the layers at those paths. Gives its call."""
    sealed = [(path, module) for path, module in rehearsal.model.named_modules() if _is_sealed(module)]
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
    with without_modes():
        return function(tensors_in((args, kwargs))[0])


def _sealed(path: str, is_attention: bool, on_call: Any, *args: Any, **kwargs: Any) -> Any:
    with without_modes():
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
