"""The three tensors of a product, and how the one that is transferred is cut into chunks."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from ..collectives.cuts import Cut, Range, by_sizes

X, Y, OUT = 0, 1, 2

# By the tensor that is transferred, the dim that chunks cut in X, Y and the output: k for an operand, else m.
AXES = {X: (-1, -2, None), Y: (-1, -2, None), OUT: (-2, None, -2)}


class Chunk(NamedTuple):
    """One transfer's share of the chunked dim."""

    held: Range  # in this replica's part of the transferred tensor
    spans: tuple[Range, ...]  # in a tensor that has all of that dim
    cut: Cut | None  # how the chunk is spread over the replicas


def count_chunks(extent: int, most: int) -> int:
    """Into how many chunks a dim is cut."""
    return max(1, min(most, extent))


def even_ranges(extent: int, count: int) -> list[Range]:
    """`count` consecutive ranges that cover `extent` and differ in length by at most 1."""
    return [(extent * i // count, extent * (i + 1) // count - extent * i // count) for i in range(count)]


@by_sizes
def plan_chunks(axis: int, extent: int, cut: Cut | None, members: int, rank: int, most: int) -> list[Chunk]:
    """At most `most` chunks along `axis`, whose whole `extent` the replicas may share as `cut` says."""
    if cut is None or cut.dim != axis:
        return [Chunk(span, (span,), cut) for span in even_ranges(extent, count_chunks(extent, most))]
    # The chunked dim is the split one: a chunk is a piece of every replica's part.
    sizes = cut.sizes or (extent // members,) * members
    starts, count = [0, *accumulate(sizes)], count_chunks(max(sizes), most)
    chunks = []
    for pieces in zip(*(even_ranges(size, count) for size in sizes)):
        spans = tuple((start + offset, length) for start, (offset, length) in zip(starts, pieces))
        chunks.append(Chunk(pieces[rank], spans, Cut(axis, tuple(length for _, length in pieces))))
    return chunks


def take(tensor: Tensor, dim: int | None, spans: Sequence[Range]) -> Tensor:
    """The `spans` of `dim`, joined; all of a tensor that lacks the dim."""
    if dim is None or sum(length for _, length in spans) == tensor.shape[dim]:
        return tensor
    pieces = [tensor.narrow(dim, *span) for span in spans]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def put(tensor: Tensor, dim: int, spans: Sequence[Range], values: Tensor) -> None:
    """The reverse of `take`."""
    for span, piece in zip(spans, values.split_with_sizes([length for _, length in spans], dim)):
        tensor.narrow(dim, *span).copy_(piece)
