"""What the reader and the writer both know of a safetensors file.

    header's length, 8 bytes | header, JSON | the tensors' bytes, row-major, with no gaps

Our headers begin with a checksum of all the rest, in which each tensor has one too:

    {"__metadata__":{"poptorch_shard.header":"5d1c07aa","poptorch_shard.tensors":"{\\"weight\\":\\"0b96f3e2\\"}", ...

Either key shows that a file has checksums, so damage to one cannot make it pass for a file without.
"""

from __future__ import annotations

import math
import zlib
from typing import Iterator, Sequence

import torch
from torch import Tensor

from ...collectives.cuts import Box, extents, itemsize

PIECE_BYTES = 4 << 20  # the most that is read, sent or written at once
MAX_HEADER_BYTES = 100_000_000  # the safetensors library reads no more
METADATA, HEADER_SUM, TENSOR_SUMS = "__metadata__", "poptorch_shard.header", "poptorch_shard.tensors"
_START = f'{{"{METADATA}":{{"{HEADER_SUM}":"'.encode()

_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
DTYPES: dict[str, torch.dtype] = {code: getattr(torch, name) for code, name in _NAMES.items() if hasattr(torch, name)}


def sealed(header: bytes) -> bytes:
    """`header` with its start and checksum as they should be."""
    rest = header[len(_START) + 8 :]
    return b"%s%08x%s" % (_START, zlib.crc32(rest), rest)


def box_of(shape: Sequence[int]) -> Box:
    """The box of a whole tensor."""
    return tuple((0, extent) for extent in shape)


def volume(box: Box) -> int:
    """The number of elements in `box`."""
    return math.prod(extents(box))


def overlap(box: Box, other: Box) -> Box:
    """The part of `box` that lies in `other`. It may be empty."""
    return tuple((max(a, c), max(a, c, min(b, d))) for (a, b), (c, d) in zip(box, other))


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """The index of `box` in a tensor that holds `outer`."""
    return tuple(slice(start - corner, stop - corner) for (start, stop), (corner, _) in zip(box, outer))


def pieces(box: Box, dtype: torch.dtype) -> Iterator[Box]:
    """Boxes of at most `PIECE_BYTES`, none empty, that cover `box` in row-major order."""
    count, limit = volume(box), PIECE_BYTES // itemsize(dtype)
    if count <= limit:
        yield from [box] if count else []
        return
    (start, stop), rows = box[0], max(1, limit // volume(box[1:]))
    for first in range(start, stop, rows):
        for inner in pieces(box[1:], dtype):
            yield ((first, min(first + rows, stop)), *inner)


def as_tensor(memory: memoryview, box: Box, dtype: torch.dtype) -> Tensor:
    """A view of the start of `memory` in the shape of `box`, which is not empty."""
    return torch.frombuffer(memory, dtype=dtype, count=volume(box)).view(extents(box))
