"""torchao's int8 weights, as a `Scheme` of `parameters/quantised.py`. Checked on torchao 0.18."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Dict, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .torch import is_in_graph

Parts = Dict[str, Tensor]
_FEW_ROWS = 8  # up to which reading the integers directly beats converting the weight first


@dataclass(frozen=True)
class Int8:
    """The parts are `codes`, an integer for each element, and `scales`, one for each row, each group or all."""

    @staticmethod
    def quantise(weight: Tensor, config: Any) -> Parts:
        """As torchao does with an `Int8WeightOnlyConfig`, which is symmetric."""
        from torchao.quantization import quantize_  # type: ignore[import-untyped, unused-ignore]

        layer: Any = nn.Linear(1, 1, bias=False, device="meta")
        layer.weight = nn.Parameter(weight, requires_grad=False)
        quantize_(layer, config)
        parts = {"codes": layer.weight.qdata, "scales": layer.weight.scale}
        del layer.weight  # torchao has made the layer refer to itself, so it lingers
        return parts

    def blocks(self, parts: Parts, shape: Sequence[int]) -> list[int]:
        """A scale that serves a whole dim serves any piece of it too."""
        return [1 if count == 1 else extent // count for extent, count in zip(shape, parts["scales"].shape)]

    def dequantise(self, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return _as_torchaos(parts, dtype).dequantize()  # type: ignore[no-any-return]

    def linear(self, x: Tensor, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A few rows on the CPU get the kernel that torchao reaches only through torch.compile."""
        codes, scales = parts["codes"], parts["scales"]
        suits_kernel = x.is_cpu and x.dtype is torch.bfloat16 and scales.shape == (shape[0], 1) and shape[1] % 64 == 0
        if suits_kernel and not is_in_graph(x) and len(x) <= _FEW_ROWS:
            aligned = x.clone(memory_format=torch.contiguous_format)
            return torch._weight_int8pack_mm(aligned, codes, scales.view(-1).to(x.dtype))
        return F.linear(x, _as_torchaos(parts, dtype))

    def rest(self, parts: Parts, shape: Sequence[int]) -> None:
        """There is only one order."""


def _as_torchaos(parts: Parts, dtype: torch.dtype) -> Any:
    from torchao.quantization import Int8Tensor

    codes, scales = parts["codes"], parts["scales"]
    return Int8Tensor(codes, scales, [extent // count for extent, count in zip(codes.shape, scales.shape)], dtype)
