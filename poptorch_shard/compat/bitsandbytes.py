"""bitsandbytes' 4-bit weights, as a `Scheme` of `parameters/quantised.py`. Checked on bitsandbytes 0.51."""

from __future__ import annotations

import functools
import importlib
from dataclasses import dataclass, field
from typing import Any, Dict, Sequence

import torch
from torch import Tensor, nn

Parts = Dict[str, Tensor]
_BLOCK = 64  # elements in a row that share a scale. transformers has no setting for it.
_TILE = 32  # rows that the CPU's kernel takes at a time


@dataclass
class FourBit:
    """The parts are `codes`, a byte for two elements, and `scales`, a float32 for each block.

    Where blocks run on from one row into the next, both are flat. bitsandbytes has a fast kernel for CPUs with
    AVX-512, which wants the codes in tiles and has no backward. As in its own layers, the codes are reordered for
    inference. That adds the part `tiled_scales`, and `rest` undoes it.
    """

    kind: str  # "nf4" or "fp4"
    compute_dtype: torch.dtype
    is_inference: bool = field(default=False, compare=False, repr=False)

    def note_mode(self, model: nn.Module, *_: object) -> None:
        """A hook before the model's calls. A product cannot tell, since autograd's Functions turn gradients off."""
        self.is_inference = not model.training and not torch.is_grad_enabled()

    def quantise(self, weight: Tensor, nested: bool) -> Parts:
        """`nested` scales get bitsandbytes' rounding, but are kept as floats: a cut would break up their groups."""
        functional = _library().functional
        codes, state = functional.quantize_4bit(
            weight, blocksize=_BLOCK, compress_statistics=nested, quant_type=self.kind
        )
        scales = functional.dequantize_blockwise(state.absmax, state.state2) + state.offset if nested else state.absmax
        shape = (-1,) if weight.shape[1] % _BLOCK else (len(weight), -1)
        return {"codes": codes.view(shape), "scales": scales.float().view(shape)}

    def blocks(self, parts: Parts, shape: Sequence[int]) -> list[int]:
        return [1, _BLOCK] if parts["scales"].ndim == 2 else list(shape)

    def dequantise(self, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        parts = self._in_rows(parts, shape)
        state = self._state(parts["scales"], shape, dtype)
        return _library().functional.dequantize_4bit(parts["codes"].view(-1, 1), state)  # type: ignore[no-any-return]

    def linear(self, x: Tensor, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        functional, given, x = _library().functional, x.dtype, x.to(self.compute_dtype)
        if not self.is_inference or not _suits_tiles(x, shape):
            parts = self._in_rows(parts, shape)
        elif "tiled_scales" not in parts:
            state = self._state(parts["scales"], shape, dtype)
            parts["codes"], state = functional._convert_weight_packed_for_cpu(parts["codes"], state)
            parts["tiled_scales"] = state.absmax
        if "tiled_scales" in parts:
            state = self._state(parts["tiled_scales"], shape, dtype)
            out: Tensor = functional.gemv_4bit(x.contiguous(), parts["codes"], state=state)
        else:
            out = _library().matmul_4bit(x, parts["codes"], self._state(parts["scales"], shape, dtype))
        return out.to(given)

    def rest(self, parts: Parts, shape: Sequence[int]) -> None:
        if "tiled_scales" in parts:
            state, codes = self._state(parts.pop("tiled_scales"), shape, torch.bfloat16), parts["codes"]
            state.packing_format_for_cpu, state.original_nested = True, False
            state.original_qshape, state.original_dtype = codes.shape, state.dtype
            parts["codes"], _ = _library().functional._convert_weight_packed_for_cpu_inverse(codes, state)

    def _in_rows(self, parts: Parts, shape: Sequence[int]) -> Parts:
        """The parts at rest. The compiler's stand-ins for them must stay as it has made them."""
        parts = parts if _has_values(parts["codes"]) else dict(parts)
        self.rest(parts, shape)
        return parts

    def _state(self, scales: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Any:
        levels = _levels(self.kind, scales.device) if _has_values(scales) else None
        flat = scales if scales.dtype is torch.bfloat16 else scales.view(-1)
        return _library().functional.QuantState(flat, torch.Size(shape), levels, _BLOCK, self.kind, dtype)


@functools.lru_cache(maxsize=None)
def _library() -> Any:
    return importlib.import_module("bitsandbytes")


def _has_values(x: Tensor) -> bool:
    """Whether `x` is no stand-in of the compiler's."""
    return type(x) is Tensor


def _suits_tiles(x: Tensor, shape: Sequence[int]) -> bool:
    if not x.is_cpu or x.dtype is not torch.bfloat16 or not _has_values(x) or not len(x):
        return False
    return shape[0] % _TILE == 0 and shape[1] % _BLOCK == 0 and _has_tiled_kernel()


@functools.lru_cache(maxsize=None)
def _has_tiled_kernel() -> bool:
    return bool(_library().functional.has_avx512bf16())


@functools.lru_cache(maxsize=None)
def _levels(kind: str, device: torch.device) -> Any:
    """The 16 values that a code stands for."""
    return _library().functional.get_4bit_type(kind, device=device)
