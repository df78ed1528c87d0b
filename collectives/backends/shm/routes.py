"""How a transfer goes through shared memory. It takes the first of these routes that can serve it.

copies.py   contiguous parts that only move
one round   a small input, all of which goes into the slot
stream.py   anything
"""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from ...cuts import Cut
from ...pairs import Collective
from ..transfer import Transfer, WindowTransfer, plan_transfer
from . import copies
from .arena import PHASES, SLOT_BYTES
from .copies import Round
from .rounds import Rounds
from .stream import Stream

# Up to this size, copying a whole input once is cheaper than picking out the parts that peers need.
_SMALL_BYTES = 256 << 10


class Route(NamedTuple):
    """What repeats between equal calls."""

    header: bytes
    blank: Tensor  # has the result's shape and dtype, since `empty_like` is the cheapest way to allocate
    copies: Sequence[Round] = ()  # if plain copies serve
    mine: Sequence[Tensor] = ()  # else, for a transfer of one round, by phase: where to write, and how to read
    read: Sequence[Callable[..., Tensor]] = ()
    streams: Sequence[Stream] = ()  # else; two for an all-reduce that goes in two steps


def choose_route(transfer: Transfer, header: bytes, rounds: Rounds) -> Route:
    """All members choose the same kind."""
    route = Route(header, torch.empty((), dtype=transfer.dtype, device="cpu").expand(transfer.shape))
    if copies.is_plain(transfer):
        return route._replace(copies=copies.rounds(transfer))
    whole_is_needed = transfer.split is None and (transfer.reduce is None or transfer.members == 2)
    limit = SLOT_BYTES if whole_is_needed else _SMALL_BYTES
    # A window sends little of its input, however small that is.
    if isinstance(transfer, WindowTransfer) or max(map(math.prod, transfer.inputs)) * transfer.itemsize > limit:
        steps = _in_two_steps(transfer) if transfer.op == "all_reduce" and transfer.members > 2 else [transfer]
        return route._replace(streams=[Stream(step, rounds) for step in steps])
    inputs = {i: rounds.views(i, transfer.dtype, 0, transfer.inputs[i]) for i in transfer.senders}
    with torch.inference_mode(False):
        parts = [[transfer.outgoing(x[phase], i)[transfer.rank] for i, x in inputs.items()] for phase in PHASES]
    return route._replace(mine=inputs.get(transfer.rank, ()), read=list(map(transfer.combiner, parts)))


def _in_two_steps(all_reduce: Transfer) -> list[Transfer]:
    """Each member reduces one part and shares it: 2m elements to read, not (n - 1)m."""
    count, dtype, members, rank = math.prod(all_reduce.shape), all_reduce.dtype, all_reduce.members, all_reduce.rank
    cut = Cut(0, tuple((count + member) // members for member in range(members)))
    scatter = Transfer(Collective("reduce_scatter", cut), (count,), dtype, members, rank)
    scatter.reduce, scatter.header = all_reduce.reduce, all_reduce.header
    return [scatter, plan_transfer(Collective("all_gather", join=cut), scatter.shape, dtype, members, rank)]
