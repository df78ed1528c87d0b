"""The layers of a model that a plan could split, and the modules that it splits only as a whole."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from ...collectives.cuts import Shape, with_extent
from ...collectives.errors import ShardError
from ...compat.torch import convolve, own_parameters
from ...nn.dense import CONVOLUTIONS, channels, features, is_plain
from ...nn.layers import ParallelLayer, VocabParallelEmbedding
from ..splittable import check_parameters
from ..transformers.styles import experts_style


class Layer(NamedTuple):
    """A linear layer or a convolution: its dense features, and the dim of an activation that has them."""

    module: Any
    inputs: int
    outputs: int
    dim: int

    @property
    def weight(self) -> Tensor | None:
        """None if it is computed, which for a sharded layer may take a collective."""
        return own_parameters(self.module).get("weight")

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


def layers_of(model: nn.Module, on_refusal: Callable[[str, str], None] = lambda *_: None) -> dict[str, Layer]:
    """By path, those that are sharded or could be. `on_refusal` gets the path of each other, and the reason."""
    layers, inner = {}, sealed_parts(model)
    for path, module in model.named_modules():
        is_layer = isinstance(module, (nn.Linear, ParallelLayer, *CONVOLUTIONS))  # whose weight may be computed
        if module not in inner and getattr(own_parameters(module).get("weight"), "ndim", 2 * is_layer) > 1:
            try:
                layers[path] = _layer_of(module)
            except ShardError as error:
                if is_layer:
                    on_refusal(path, str(error))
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
    return {part for module in model.modules() if is_sealed(module) for part in module.modules()}


def is_sealed(module: nn.Module) -> bool:
    """Whether the module is split as a whole, if at all, and takes and gives replicated tensors."""
    is_torchs = isinstance(module, nn.MultiheadAttention) and isinstance(module, ParallelLayer)
    return is_torchs or is_plain(module, nn.MultiheadAttention) or experts_style(module) is not None
