"""What convolutions and pools share. An output row belongs to the block that holds the centre of its window."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from ...collectives.errors import ShardValueError
from ..blockwise import lengthened
from ..dims import Dim, Span
from ..dispatch import Func
from ..halos import Widened
from ..shard_tensor import ShardTensor


class Stencil(NamedTuple):
    """Along one dim, output row `o` reads `reach` input rows from `o * stride - before`."""

    reach: int
    stride: int
    before: int
    after: int

    def outputs(self, dim: Dim, ceil_mode: bool = False) -> Dim:
        """The output's dim, for an input's."""
        room = dim.extent + self.before + self.after - self.reach
        count = (room + (self.stride - 1) * ceil_mode) // self.stride + 1
        count -= ceil_mode and (count - 1) * self.stride >= dim.extent + self.before  # no window starts in the padding
        if count < 1 or not dim.extent:
            raise ShardValueError(f"a window of {self.reach} does not fit a dim of size {dim.extent} with its padding")
        centre = (self.reach - 1) // 2 - self.before
        return dim.mapped(lambda edge: ceil_div(edge - centre, self.stride), count)

    def inputs(self, rows: Span) -> Span:
        """The input rows that some output `rows` read, padding included."""
        start = rows[0] * self.stride - self.before
        return start, start + ((rows[1] - rows[0] - 1) * self.stride + self.reach if rows[1] > rows[0] else 0)


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def per_dim(name: str, value: Any, count: int, least: int = 1) -> list[int]:
    """An option that is one int, or one for each of `count` dims."""
    listed = list(value) if isinstance(value, Sequence) else [value]
    if len(listed) not in (1, count) or any(each < least for each in listed):
        raise ShardValueError(f"{name}={value} must be one int from {least}, or {count} of them")
    return listed * (count // len(listed))


def spatial_dims(func: Func, x: ShardTensor) -> range:
    """The dims that a function such as `conv2d` slides over. Before them are channels, and perhaps a batch."""
    count = int(next(letter for letter in func.__name__ if letter.isdigit()))
    if x.ndim - count not in (1, 2):
        raise ShardValueError(f"{func.__name__} needs {count + 1} or {count + 2} dims, got shape {tuple(x.shape)}")
    return range(x.ndim - count, x.ndim)


def at_least(wide: Widened, extents: dict[int, int]) -> Widened:
    """A block without outputs has no window, and torch refuses that. So zeros stand in, and the result is cropped."""
    local = wide.wide
    for index, extent in extents.items():
        local = lengthened(local, index, extent)
    return wide if local is wide.wide else Widened(local, local)
