"""Transfers whose parts are contiguous and only move, as plain copies of bytes.

A small copy by address costs a fifth of one by torch, and needs no views. For a gather of 1.25 slots from member 1:

    round 0   write x[0 : slot] to the own slot          read member 0's slot into out[0 : slot]
    round 1   write the last quarter                     read the last quarter

The member's own part goes straight from `x` to `out`, while it would otherwise wait for the others.
"""

from __future__ import annotations

import ctypes
import math
import sys
from itertools import accumulate
from typing import List, NamedTuple, Tuple

import torch
from torch import Tensor

from ...compat import has_memory
from ...errors import ShardTypeError
from ..transfer import Transfer
from .arena import SLOT_BYTES

# All of this process's memory, by address. Assigning a slice of it copies 4 KiB in 0.16 µs, where `ctypes.memmove`
# takes 0.36 and torch 0.84, and a gather of 2.6 µs makes three such copies.
MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")

Copies = List[Tuple[int, int, int, int]]  # an offset in a tensor, a member, an offset in its slot, and a length


class Round(NamedTuple):
    """What a member copies before a barrier, while it waits there, and after it."""

    writes: Copies
    own: tuple[int, int, int]  # an offset in the output, one in the input, and a length
    reads: Copies


def copy(target: int, source: int, length: int) -> None:
    """Copy bytes, by address."""
    MEMORY[target : target + length] = MEMORY[source : source + length]


def is_bytes(x: Tensor) -> bool:
    """Whether the bytes of `x`, if it has any, are its values in order."""
    return x.is_cpu and x.layout is torch.strided and x.is_contiguous() and not x.is_neg() and has_memory(x)


def address_of_new(x: Tensor) -> int:
    """That of a tensor which torch has just made. A dispatch mode could have made anything."""
    if not has_memory(x):
        raise ShardTypeError(
            f"shared memory cannot fill the {type(x).__name__} that a dispatch mode makes; leave that mode"
        )
    return x.data_ptr()


def is_plain(transfer: Transfer) -> bool:
    """Whether `rounds` can serve. The answer is the same on all members."""
    if transfer.reduce or transfer.dtype.is_complex or type(transfer) is not Transfer:
        return False
    if transfer.split is not None:
        return not transfer.split.dim and (transfer.join is None or not transfer.join.dim)
    return transfer.join is None or math.prod(transfer.shape[: transfer.join.dim or 0]) == 1


def rounds(transfer: Transfer) -> list[Round]:
    """If parts differ by receiver, a slot has one cell for each peer."""
    me, members, split = transfer.rank, transfer.members, transfer.split is not None
    cell = SLOT_BYTES // max(1, members - 1) // 64 * 64 if split else SLOT_BYTES

    def length(sender: int, reader: int) -> int:
        return math.prod(transfer.part(sender, reader)) * transfer.itemsize

    def place(sender: int, reader: int) -> tuple[int, int]:
        return sender, cell * ((reader - sender - 1) % members) if split else 0

    peers = [peer for peer in range(members) if peer != me]
    sources = [0, *accumulate(length(me, reader) if split else 0 for reader in range(members))]
    targets = [0, *accumulate(length(sender, me) for sender in range(members))]
    writes = [(sources[peer], *place(me, peer), length(me, peer)) for peer in peers[: None if split else 1]]
    reads = [(targets[peer], *place(peer, me), length(peer, me)) for peer in peers]
    longest = max(length(sender, reader) for sender in range(members) for reader in range(members if split else 1))

    def piece(copies: Copies, done: int) -> Copies:
        return [(start + done, who, at, min(cell, size - done)) for start, who, at, size in copies if size > done]

    def own(done: int) -> tuple[int, int, int]:
        return targets[me] + done, sources[me] + done, min(cell, max(0, length(me, me) - done))

    return [Round(piece(writes, done), own(done), piece(reads, done)) for done in range(0, longest or 1, cell)]
