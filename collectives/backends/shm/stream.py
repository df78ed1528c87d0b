"""Transfers of any size and strides, which torch copies through the slots, one tile of each part in a round.

With room for 6 elements, a part of shape (5, 3) goes in three rounds, as tiles of 2, 2 and 1 rows.
"""

from __future__ import annotations

import math
from typing import Sequence

from torch import Tensor

from ...cuts import Shape
from ..transfer import Transfer
from .arena import SLOT_BYTES
from .rounds import Rounds


class Stream:
    """Where the tiles of `transfer` lie in the slots. If parts differ by receiver, a slot has a cell for each peer."""

    def __init__(self, transfer: Transfer, rounds: Rounds) -> None:
        self.transfer, self._rounds = transfer, rounds
        me, members, split = transfer.rank, transfer.members, transfer.split is not None
        self._cell = cell = SLOT_BYTES // transfer.itemsize // (max(1, members - 1) if split else 1)

        def places(sender: int, reader: int) -> list[Sequence[Tensor]]:
            start = cell * ((reader - sender - 1) % members) if split else 0
            shapes = _tile_shapes(transfer.part(sender, reader), cell)
            return [rounds.views(sender, transfer.dtype, start, shape) for shape in shapes]

        self._readers = rounds.barrier.peers[: None if split else 1] if me in transfer.senders else []
        writes = [places(me, reader) for reader in self._readers]
        reads = [[] if sender == me else places(sender, me) for sender in transfer.senders]
        parts = {transfer.part(i, j) for i in transfer.senders for j in range(members if split else 1)}
        count = max(1, *(len(_tile_shapes(shape, cell)) for shape in parts))
        # By round: for each reader where to write, and for each sender where to read. Empty if that part has ended.
        self._plan = [(_at(index, writes), _at(index, reads)) for index in range(count)]

    def run(self, x: Tensor, out: Tensor, header: bytes | None) -> None:
        """Fill `out`, if each part is one view of it, or all are reduced."""
        transfer = self.transfer
        self.move(transfer.outgoing(x, transfer.rank), [out] if transfer.reduce else transfer.incoming(out), header)

    def move(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], header: bytes | None) -> None:
        """Send each member its part, and fill each sender's, or the one that they are reduced to."""
        transfer, rounds, cell, me = self.transfer, self._rounds, self._cell, self.transfer.rank
        sent = [_tiles(outgoing[reader], cell) for reader in self._readers]
        own = sent[0] if sent and transfer.split is None else _tiles(outgoing[me], cell)
        targets = [_tiles(part, cell) for part in incoming]
        kept = targets[transfer.senders.index(me)] if me in transfer.senders and not transfer.reduce else ()
        for index, (writes, reads) in enumerate(self._plan):
            phase = rounds.next_phase()
            for place, tiles in zip(writes, sent):
                if place:
                    place[phase].copy_(tiles[index])
            rounds.arrive(phase, header)
            if index < len(kept):  # while it would otherwise wait
                kept[index].copy_(own[index])
            rounds.wait(phase, transfer, header)
            header = None
            if not transfer.reduce:
                for place, tiles in zip(reads, targets):
                    if place:
                        tiles[index].copy_(place[phase])
            elif index < len(own):
                transfer.combine([place[phase] if place else own[index] for place in reads], targets[0][index])


def _at(index: int, parts: list[list[Sequence[Tensor]]]) -> list[Sequence[Tensor]]:
    return [tiles[index] if index < len(tiles) else () for tiles in parts]


def _tiles(x: Tensor, limit: int) -> Sequence[Tensor]:
    """Views that cover `x`, of at most `limit` elements each. They depend on its shape alone."""
    count = x.numel()
    if count <= limit:
        return [x] if count else []
    row = count // x.shape[0]
    if row <= limit:
        return x.split_with_sizes(_lengths(x.shape[0], limit // row))
    return [tile for each in x.unbind(0) for tile in _tiles(each, limit)]


def _tile_shapes(shape: Shape, limit: int) -> list[Shape]:
    """Those of `_tiles`."""
    count = math.prod(shape)
    if count <= limit:
        return [shape] if count else []
    row = count // shape[0]
    if row <= limit:
        return [(rows, *shape[1:]) for rows in _lengths(shape[0], limit // row)]
    return shape[0] * _tile_shapes(shape[1:], limit)


def _lengths(total: int, most: int) -> list[int]:
    whole, rest = divmod(total, most)
    return [most] * whole + [rest] * (rest > 0)
