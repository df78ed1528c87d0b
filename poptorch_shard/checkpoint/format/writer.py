"""Streaming tensors into a safetensors file, a piece at a time."""

from __future__ import annotations

import json
import math
import zlib
from typing import BinaryIO, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from ...collectives.cuts import Box, Shape, dtype_name, itemsize
from ...collectives.errors import ShardTypeError, ShardValueError
from . import container
from .container import DTYPES, HEADER_SUM, METADATA, TENSOR_SUMS, as_tensor, box_of, pieces, volume

_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Entry(NamedTuple):
    """A tensor to write. `source(box)` gives the values in one small box of it, of any dtype, device and strides."""

    name: str
    shape: Shape
    dtype: torch.dtype
    source: Callable[[Box], Tensor]

    @property
    def nbytes(self) -> int:
        """Its size in the file."""
        return math.prod(self.shape) * itemsize(self.dtype)


def write(file: BinaryIO, entries: Sequence[Entry], metadata: dict[str, str]) -> None:
    """Fill an empty, seekable `file`, with checksums."""
    entries = sorted(entries, key=lambda entry: -itemsize(entry.dtype))  # so that each is aligned
    sums = {entry.name: 0 for entry in entries}
    file.seek(len(_header(entries, metadata, sums)))  # its length does not depend on the checksums
    memory = memoryview(bytearray(min(container.PIECE_BYTES, sum(entry.nbytes for entry in entries))))
    for name, shape, dtype, source in entries:
        for piece in pieces(box_of(shape), dtype):
            as_tensor(memory, piece, dtype).copy_(source(piece))
            data = memory[: volume(piece) * itemsize(dtype)]
            sums[name] = zlib.crc32(data, sums[name])
            file.write(data)
    file.seek(0)
    file.write(_header(entries, metadata, sums))


def _header(entries: Sequence[Entry], metadata: dict[str, str], sums: dict[str, int]) -> bytes:
    checksums = json.dumps({name: f"{value:08x}" for name, value in sums.items()}, separators=(",", ":"))
    fields: dict[str, object] = {METADATA: {HEADER_SUM: "0" * 8, TENSOR_SUMS: checksums, **metadata}}
    start = 0
    for entry in entries:
        if entry.dtype not in _CODES:
            raise ShardTypeError(f"{entry.name} is {dtype_name(entry.dtype)}, which safetensors lacks; cast it")
        if entry.name in fields:
            raise ShardValueError(f"the name {entry.name} is taken; rename that tensor")
        offsets = [start, start := start + entry.nbytes]
        fields[entry.name] = {"dtype": _CODES[entry.dtype], "shape": list(entry.shape), "data_offsets": offsets}
    header = json.dumps(fields, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > container.MAX_HEADER_BYTES:
        raise ShardValueError(
            f"its header would have {len(header)} bytes, above safetensors' limit of {container.MAX_HEADER_BYTES}; "
            "keep large data in buffers, and not in extra"
        )
    return len(header).to_bytes(8, "little") + container.sealed(header)
