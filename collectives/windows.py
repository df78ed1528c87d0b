"""Collectives in which each member reads a window of a tensor that is split along one dim.

Blocks of 3, 1 and 2 rows, with one row of halo before and two after, and no wrap:

    the whole     . a b c d e f . .      what lies beyond the ends is zeros
    member 0      . a b c d e            d comes from member 1, and e from member 2
    member 1            c d e f
    member 2              d e f . .

Windows may overlap, so the backward pass adds each one's gradient to the blocks that it read.
"""

from __future__ import annotations

from itertools import accumulate
from typing import Iterator, NamedTuple, Sequence

from .cuts import Cut, Shape
from .pairs import Collective


class Piece(NamedTuple):
    """Rows that a window reads from a block, and where they begin in each."""

    in_block: int
    in_window: int
    length: int


def starts_of(sizes: Sequence[int]) -> Shape:
    """Where each block begins, if they lie in order."""
    return (0, *accumulate(sizes))[:-1]


def halo(dim: int, sizes: Shape, before: int, after: int, wrap: bool) -> Collective:
    """Gives each member its block, between the `before` and `after` rows around it."""
    starts = starts_of(sizes)
    wanted = Cut(dim, tuple(before + size + after for size in sizes), (), tuple(at - before for at in starts), wrap)
    return Collective("halo", wanted, Cut(dim, sizes, (), starts))


def shift(dim: int | None, sizes: Shape, offset: int, wrap: bool) -> Collective:
    """Gives each member the block of the one `offset` before it. Without `dim`, a whole tensor counts as one row.

    Without `wrap`, a member that has no such neighbour gets zeros of its own size.
    """
    starts, members = starts_of(sizes), len(sizes)
    sources = [(member - offset) % members if wrap else member - offset for member in range(members)]
    windows = [(sizes[s], starts[s]) if 0 <= s < members else (own, -own) for own, s in zip(sizes, sources)]
    wanted = Cut(dim, tuple(length for length, _ in windows), (), tuple(start for _, start in windows))
    return Collective("shift", wanted, Cut(dim, sizes, (), starts))


def rows_read(blocks: Cut, windows: Cut, holder: int, reader: int) -> Iterator[Piece]:
    """What the window of `reader` has of the block of `holder`: with `wrap`, a piece for each turn."""
    assert blocks.sizes is not None and windows.sizes is not None
    start, size, whole = blocks.starts[holder], blocks.sizes[holder], sum(blocks.sizes)
    low, high = windows.starts[reader], windows.starts[reader] + windows.sizes[reader]
    for turn in range(low // whole * whole, high, whole) if windows.wrap and whole else (0,):
        first, last = max(low, turn + start), min(high, turn + start + size)
        if first < last:
            yield Piece(first - turn - start, first - low, last - first)
