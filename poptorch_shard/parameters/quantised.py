"""`QuantisedTensor`: a weight or its shard that is stored in a few bits. It reads as floats, and cannot be changed.

| The operator                      | Its rule                                                            |
| --------------------------------- | ------------------------------------------------------------------- |
| is the product of a linear layer  | the quantising library's own product                                |
| makes a view, converts or moves   | stays quantised, so autograd never saves the floats                 |
| writes to it                      | is refused, unless it copies the values that are there already      |
| is any other                      | runs on a dequantised copy                                          |

So layers, adapters and checkpoints treat it as any frozen weight. A shard is cut from the quantised dense weight,
and has that one's values at any replica count.
"""

from __future__ import annotations

import copy
import functools
import math
import sys
from dataclasses import dataclass, replace
from typing import Any, Dict, NoReturn, Protocol, Sequence, cast

import torch
from torch import Tensor, nn

from ..collectives.compat import compilable
from ..collectives.errors import ShardTypeError, ShardValueError
from ..compat import torch as compat

Parts = Dict[str, Tensor]
QUANTISE_ON_LOAD = "load its plain weights with ps.hf.from_pretrained(..., quantization_config=...)"
_LIBRARIES_TENSORS = {"torchao.utils": ("TorchAOBaseTensor",), "bitsandbytes.nn": ("Params4bit", "Int8Params")}
_PLACES = ("rows", "columns")  # parts that say where a shard's features lie in the blocks that were kept for it


class Scheme(Protocol):
    """A library's way to store an `(out, in)` matrix of floats in plain tensors, its parts."""

    def blocks(self, parts: Parts, shape: Sequence[int]) -> list[int]:
        """For each dim, the multiple at which it can be cut. All parts can then be cut in proportion."""

    def dequantise(self, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The matrix."""

    def linear(self, x: Tensor, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """`x @ matrix.T`. It may reorder the parts for its kernel, in their dict."""

    def rest(self, parts: Parts, shape: Sequence[int]) -> None:
        """Undo such a reordering."""


@dataclass(frozen=True)
class Matrix:
    """The quantised values that a tensor shares with its views."""

    name: str
    scheme: Scheme
    parts: Parts
    stored_shape: tuple[int, ...]  # that of all blocks
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.parts[key]) if key in self.parts else n for key, n in zip(_PLACES, self.stored_shape))

    def cut(self, dim: int, features: Tensor) -> Matrix:
        """These rows or columns of a whole matrix. It keeps each block that one of them lies in, and at least one."""
        extent, step = self.stored_shape[dim], self.scheme.blocks(self.parts, self.stored_shape)[dim]
        blocks = (features // step).unique() if len(features) else features.new_zeros(1)
        kept = (blocks[:, None] * step + torch.arange(step, device=features.device)).flatten()
        parts = dict(self.parts)
        for key, part in self.parts.items() if len(kept) < extent else ():
            if part.shape[dim] > 1:
                ratio = extent // part.shape[dim]
                parts[key] = part.index_select(dim, kept[::ratio] // ratio)
        if not torch.equal(kept, features):
            parts[_PLACES[dim]] = torch.searchsorted(kept, features)
        shape = tuple(len(kept) if each == dim else n for each, n in enumerate(self.stored_shape))
        return replace(self, parts=parts, stored_shape=shape)

    def to(self, device: torch.device) -> Matrix:
        """The same values on another device."""
        self.scheme.rest(self.parts, self.stored_shape)
        return replace(self, parts={key: part.to(device) for key, part in self.parts.items()})

    def values(self) -> Tensor:
        """The floats, in new contiguous memory."""
        out = self.scheme.dequantise(self.parts, self.stored_shape, self.dtype)
        for dim, key in enumerate(_PLACES):
            out = out.index_select(dim, self.parts[key]) if key in self.parts else out
        return out.contiguous()

    def linear(self, x: Tensor) -> Tensor:
        """`x @ values().T`. The columns of a block that belong to another replica get zeros."""
        if "columns" in self.parts:
            x = x.new_zeros(len(x), self.stored_shape[1]).index_copy(1, self.parts["columns"], x)
        out = self.scheme.linear(x, self.parts, self.stored_shape, self.dtype)
        return out.index_select(1, self.parts["rows"]) if "rows" in self.parts else out


class QuantisedTensor(Tensor):
    """A `Matrix`, or a view of it: its sizes, strides and offset say where it lies in the matrix's values."""

    _matrix: Matrix
    __torch_function__ = compat.NO_TORCH_FUNCTION

    def __new__(cls, matrix: Matrix, shape: Any, strides: Any, offset: Any, dtype: torch.dtype) -> QuantisedTensor:
        self = compat.tensor_without_memory(cls, matrix.parts["codes"].device, dtype, shape, strides, offset)
        self._matrix = matrix
        return cast(QuantisedTensor, self)

    @classmethod
    def of(cls, matrix: Matrix) -> QuantisedTensor:
        """All of `matrix`."""
        return cls(matrix, matrix.shape, (max(matrix.shape[1], 1), 1), 0, matrix.dtype)

    @classmethod
    @compilable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _rule_for(func)(func, *args, **(kwargs or {}))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it takes."""
        return sum(part.numel() * part.element_size() for part in self._matrix.parts.values())

    @property
    def data(self) -> Tensor:
        """Only a conversion of this tensor can be assigned."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, QuantisedTensor):
            _refuse_change(self)
        compat.TENSOR_DATA.__set__(self, value)
        self._matrix = value._matrix

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantisedTensor({self._matrix.name}, shape={tuple(self.shape)}, {self._matrix.scheme})"

    # What torch does without an operator

    def tolist(self) -> Any:
        return dequantised(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy of the values, which is read-only since a change would be lost."""
        array = dequantised(self).numpy(force=force)
        array.flags.writeable = False
        return array

    def share_memory_(self) -> QuantisedTensor:
        for part in self._matrix.parts.values():
            part.share_memory_()
        return self

    def storage(self, *_: object, **__: object) -> NoReturn:
        """Refused, since no memory holds the floats."""
        raise ShardTypeError(f"{self._matrix.name} is quantised, so no memory holds its floats; use its clone()")

    data_ptr = __dlpack__ = storage

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        new = memo[id(self)] = _like(self, self._matrix, self.dtype)
        vars(new).update(copy.deepcopy(vars(self), memo))
        return new.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets the floats, so that it depends on no library's format."""
        plain = dequantised(self)
        plain = nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain
        vars(plain).update({key: x for key, x in vars(self).items() if key not in ("_matrix", compat.IS_PARAMETER)})
        return plain.__reduce_ex__(protocol)

    # For torch.compile, which reads the parts as attributes

    def __getattr__(self, name: str) -> Tensor:
        if name == "_matrix" or name not in self._matrix.parts:
            raise AttributeError(f"a QuantisedTensor has no attribute {name!r}")
        return self._matrix.parts[name]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        matrix = self._matrix
        return list(matrix.parts), (replace(matrix, name="a weight", parts={}), self.storage_offset(), self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: Parts, notes: Any, shape: Any, strides: Any) -> QuantisedTensor:
        matrix, offset, dtype = notes
        return QuantisedTensor(replace(matrix, parts=dict(parts)), shape, strides, offset, dtype)


def dequantised(x: Any) -> Any:
    """A plain copy of a `QuantisedTensor`, outside autograd's graph. Anything else as it is."""
    if not isinstance(x, QuantisedTensor):
        return x
    return x._matrix.values().to(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def is_quantised(x: object) -> bool:
    """Whether `x` is a `QuantisedTensor`, or a tensor of one of the quantising libraries."""
    theirs = (getattr(sys.modules.get(home), name, ()) for home, names in _LIBRARIES_TENSORS.items() for name in names)
    return isinstance(x, (QuantisedTensor, *theirs))


def _like(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> QuantisedTensor:
    return QuantisedTensor(matrix, x.shape, x.stride(), x.storage_offset(), dtype)


def _refuse_change(x: QuantisedTensor) -> NoReturn:
    raise ShardValueError(
        f"{x._matrix.name} is quantised, and cannot take other values. Train a LoRA adapter in its place. To merge "
        "one, or to train or load the weight itself, first call model.dequantize() on all replicas"
    )


# The rules


@functools.lru_cache(maxsize=None)
def _rule_for(op: Any) -> Any:
    if str(op) in _RULES:
        return _RULES[str(op)]
    if compat.is_composite(op):
        return lambda _, *args, **kwargs: op.decompose(*args, **kwargs)
    return _view if op.is_view else _on_values


def _on_values(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    named = compat.named_arguments(op, args, kwargs)
    for _, name in compat.written_arguments(op):
        compat.map_nested(lambda x: isinstance(x, QuantisedTensor) and _refuse_change(x), named.get(name))
    args, kwargs = compat.map_nested(dequantised, (args, kwargs))
    return op(*args, **kwargs)


def _copy(op: Any, target: Tensor, source: Tensor, *args: Any) -> Any:
    """A model can load its own state dict or checkpoint."""
    if not isinstance(target, QuantisedTensor):
        return op(target, dequantised(source), *args)
    if not torch.equal(own := dequantised(target), dequantised(source).to(own).expand_as(own)):
        _refuse_change(target)
    return target


def _as_view(x: QuantisedTensor, shape: Any, strides: Any, offset: Any) -> Tensor:
    """A view shares its base's count of changes, which a tensor that is made in inference mode cannot."""
    if not torch.is_inference_mode_enabled() or x.is_inference():
        return QuantisedTensor(x._matrix, shape, strides, offset, x.dtype)
    with torch.inference_mode(False):
        return QuantisedTensor(x._matrix, shape, strides, offset, x.dtype)


def _view(op: Any, x: QuantisedTensor, /, *args: Any, **kwargs: Any) -> Any:
    stand_in = torch.empty(math.prod(x._matrix.shape), dtype=x.dtype, device="meta")
    views = op(stand_in.as_strided(x.shape, x.stride(), x.storage_offset()), *args, **kwargs)
    return compat.map_nested(lambda view: _as_view(x, view.shape, view.stride(), view.storage_offset()), views)


def _convert(op: Any, x: QuantisedTensor, /, **options: Any) -> Any:
    """Another float dtype or device stays quantised. A mere copy is plain, and can be changed."""
    dtype, device = options.get("dtype") or x.dtype, options.get("device") or x.device
    if not dtype.is_floating_point or device.type == "meta" or (dtype, device) == (x.dtype, x.device):
        return op(dequantised(x), **options)
    return _like(x, x._matrix if device == x.device else x._matrix.to(device), dtype)


def _product(op: Any, /, *args: Any, **factors: Any) -> Any:
    """`mm` or `addmm`. The library computes it if the last operand is the whole matrix, transposed."""
    *bias, x, weight = args
    if isinstance(weight, QuantisedTensor) and not factors and x.dtype == weight.dtype:
        rows, columns = weight._matrix.shape
        if weight.shape == (x.shape[1], rows) == (columns, rows) and weight.stride() == (1, columns):
            out = weight._matrix.linear(dequantised(x))
            return out + dequantised(bias[0]) if bias else out
    return _on_values(op, *args, **factors)


def _new(op: Any, x: QuantisedTensor, /, *args: Any, **kwargs: Any) -> Any:
    """Such as `new_zeros`, which needs no values."""
    return op(x._matrix.parts["codes"].new_empty((), dtype=x.dtype).expand(x.shape), *args, **kwargs)


_RULES: dict[str, Any] = {
    # These two views are made at every call of a layer.
    "aten.detach.default": lambda _, x: _as_view(x, x.shape, x.stride(), x.storage_offset()),
    "aten.t.default": lambda _, x: _as_view(x, x.shape[::-1], x.stride()[::-1], x.storage_offset()),
    "aten.view.dtype": _on_values,  # which reads the bits of the floats
    **dict.fromkeys(("aten.mm.default", "aten.addmm.default"), _product),
    **dict.fromkeys(("aten.new_empty.default", "aten.new_zeros.default", "aten.new_ones.default"), _new),
    "aten.copy_.default": _copy,
    "aten._to_copy.default": _convert,
}
