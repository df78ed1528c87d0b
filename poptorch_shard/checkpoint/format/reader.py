"""Reading parts of a safetensors file, through one descriptor and in little memory.

The safetensors library opens a path more than once, so it can mix two files, and it maps all that it reads.
"""

from __future__ import annotations

import io
import itertools
import json
import math
import os
import re
import zlib
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor

from ...collectives.cuts import Box, Shape, itemsize
from ...collectives.errors import MAX_DIMS, ShardError, ShardValueError
from . import container
from .container import DTYPES, HEADER_SUM, METADATA, TENSOR_SUMS, as_tensor, box_of, overlap, pieces, volume, within

_SHORT_ROW_BYTES = 8192  # reading such rows whole is faster than a system call for a part of each
_USE_TORCH = "nothing is unpickled here, so read it with torch.load and pass that to model.load_state_dict"
_OTHER_FORMATS = {  # by how they begin
    rb"\Z": "it is empty; whatever wrote or copied it did not finish",
    rb"version https://git-lfs": "it is a Git LFS pointer; fetch the file itself with git lfs pull",
    rb"PK\x03\x04": f"it is a zip archive, as torch.save writes (.pt, .bin); {_USE_TORCH}",
    rb"\x80[\x02-\x05]": f"it is a pickle, as an older torch.save writes (.pt, .bin); {_USE_TORCH}",
    rb'\s*\{.*"weight_map"': "it is the index of a model in several files; give it a name that ends in .json",
    rb'\s*\{\s*"': "it is JSON text; pass the .safetensors file",
    rb"\s*<(!doctype|html)": "it is a web page; download the file itself",
    rb"GGUF": "it is a GGUF file; convert it first",
    rb"\x89HDF": "it is an HDF5 file; convert it first",
    rb"\x1f\x8b": "it is compressed with gzip; unpack it first",
}


class Stored(NamedTuple):
    """A tensor of the file. Its bytes are `start` to `stop`, counted from the header's end."""

    shape: Shape
    dtype: torch.dtype
    start: int
    stop: int


def damaged(what: str) -> ShardValueError:
    """The error for a file that is not as it was written."""
    return ShardValueError(f"it is damaged: {what}; use an earlier checkpoint or another copy")


def open_file(path: str) -> io.FileIO:
    """The regular file at `path`, for a `Reader`."""
    if os.path.isdir(path):
        raise ShardValueError("it is a folder; pass a safetensors file")
    if not os.path.isfile(path):  # opening a pipe would wait for its writer
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    return io.FileIO(path)


def stamp(file: io.FileIO) -> list[int]:
    """What tells an open file from its copies, its replacements and its own earlier contents."""
    status = os.fstat(file.fileno())
    return [status.st_ino, status.st_size, status.st_mtime_ns]


class Reader:
    """An open safetensors file, whose header has been checked. Its errors call the file "it".

    The readers of several files can share their `memory` for one piece.

    Attributes:
        tensors: the shape and dtype of each, by name.
        metadata: the header's strings.
        checksums: each tensor's CRC-32, or None if the file has none.
        header_sum: the header's, as it was read.
    """

    def __init__(self, file: io.FileIO, memory: memoryview | None = None) -> None:
        self._file, self.stamp = file, stamp(file)
        header = self._read_header()
        self._start, self.header_sum = 8 + len(header), zlib.crc32(header)
        self.checksums: dict[str, int] | None = None
        try:
            entries = json.loads(header.decode())
            self.metadata: dict[str, str] = {**(entries.pop(METADATA, None) or {})}
            if HEADER_SUM in self.metadata or TENSOR_SUMS in self.metadata:
                if header != container.sealed(header):
                    raise ShardValueError(
                        "it is damaged, or another tool has rewritten it: its header does not match its checksum; use "
                        f"an earlier checkpoint, or leave {HEADER_SUM} and {TENSOR_SUMS} out of a file that you edit"
                    )
                sums = json.loads(self.metadata[TENSOR_SUMS])
                self.checksums = {name: int(sums[name], 16) for name in entries}
            self.tensors = {name: _stored(name, entry) for name, entry in entries.items()}
        except ShardError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise damaged(f"its header cannot be read ({type(error).__name__}: {error})") from error
        spans = sorted((stored.start, stored.stop) for stored in self.tensors.values())
        ends = [0, *(stop for _, stop in spans)]
        if [start for start, _ in spans] != ends[:-1]:
            raise damaged("its tensors overlap or leave gaps")
        if self._start + ends[-1] != self.stamp[1]:
            raise _no_safetensors(f"it has {self.stamp[1]} bytes, and its header describes {self._start + ends[-1]}")
        self._memory = memory or memoryview(bytearray(min(ends[-1], container.PIECE_BYTES)))

    def read_into(self, out: Tensor, name: str, box: Box) -> Iterator[int]:
        """Copy `box` of a tensor into `out`, of any dtype, device and strides. Yields the bytes of each piece."""
        shape, dtype, _, _ = self.tensors[name]
        is_short = [dim > 0 and math.prod(shape[dim:]) * itemsize(dtype) <= _SHORT_ROW_BYTES for dim in range(len(box))]
        wider = tuple((0, extent) if short else span for span, extent, short in zip(box, shape, is_short))
        for piece in pieces(wider, dtype) if volume(box) else ():
            wanted = overlap(piece, box)
            out[within(wanted, box)].copy_(self._read_piece(name, piece)[within(wanted, piece)])
            yield volume(wanted) * itemsize(dtype)

    def read(self, name: str, box: Box | None = None) -> Tensor:
        """A tensor, or `box` of it, in new memory on the CPU."""
        shape, dtype, _, _ = self.tensors[name]
        box = box_of(shape) if box is None else box
        out = torch.empty([stop - start for start, stop in box], dtype=dtype, device="cpu")
        sum(self.read_into(out, name, box))
        return out

    def chunks(self, name: str) -> Iterator[memoryview]:
        """A tensor's bytes, in order. Each chunk lasts until the next read."""
        _, _, start, stop = self.tensors[name]
        for offset in range(start, stop, container.PIECE_BYTES):
            chunk = self._memory[: stop - offset]
            self._fill(chunk, self._start + offset)
            yield chunk

    def check_unchanged(self) -> None:
        """Raise if the file has been written to since it was opened. Replacing it does no harm."""
        if stamp(self._file) != self.stamp:
            raise _changed()

    def _read_header(self) -> bytes:
        head = self._file.read(4096)
        length, size = int.from_bytes(head[:8], "little"), self.stamp[1]
        if length > container.MAX_HEADER_BYTES or head[8:9] != b"{":
            for start, what in _OTHER_FORMATS.items():
                if re.match(start, head, re.DOTALL | re.IGNORECASE) and head[3:8] != bytes(5):  # else it is a length
                    raise ShardValueError(f"it is no safetensors file: {what}")
        if length > min(size - 8, container.MAX_HEADER_BYTES):
            raise _no_safetensors(f"it has {size} bytes, and its header would have {length}")
        header = bytearray(length)
        self._fill(memoryview(header), 8)
        return bytes(header)

    def _read_piece(self, name: str, piece: Box) -> Tensor:
        shape, dtype, start, _ = self.tensors[name]
        strides = [math.prod(shape[dim + 1 :]) * itemsize(dtype) for dim in range(len(shape))]
        # From the last dim that is cut, the bytes lie in a row. Each index of the dims before it starts one such run.
        cut = max((dim for dim, span in enumerate(piece) if span != (0, shape[dim])), default=0)
        length = volume(piece[cut:]) * itemsize(dtype)
        first = self._start + start + (piece[cut][0] * strides[cut] if piece else 0)
        steps = [range(low * stride, high * stride, stride) for (low, high), stride in zip(piece[:cut], strides)]
        for index, offsets in enumerate(itertools.product(*steps)):
            self._fill(self._memory[index * length : (index + 1) * length], first + sum(offsets))
        return as_tensor(self._memory, piece, dtype)

    def _fill(self, memory: memoryview, offset: int) -> None:
        try:
            self._file.seek(offset)
            while memory and (count := self._file.readinto(memory)):
                memory = memory[count:]
        except OSError as error:
            raise ShardError(f"reading it failed with {error}; try again, or use another copy") from error
        if memory:
            raise _changed()


def _stored(name: str, entry: dict[str, Any]) -> Stored:
    shape, code, (start, stop) = tuple(entry["shape"]), entry["dtype"], entry["data_offsets"]
    if code not in DTYPES:
        raise ShardValueError(f"{name} has dtype {code}, so it is damaged, quantised or in need of a newer torch")
    if len(shape) > MAX_DIMS:
        raise ShardValueError(f"{name} has {len(shape)} dims, above the limit of {MAX_DIMS}; use another copy")
    counts = all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, stop))
    if not counts or stop - start != math.prod(shape) * itemsize(DTYPES[code]):
        raise damaged(f"{name} of {code} {shape} does not fit its bytes {start} to {stop}")
    return Stored(shape, DTYPES[code], start, stop)


def _no_safetensors(why: str) -> ShardValueError:
    return ShardValueError(f"it is truncated, damaged or no safetensors file: {why}; use an earlier checkpoint")


def _changed() -> ShardError:
    return ShardError("it was overwritten in place while it was read; load it again, and replace files by renaming")
