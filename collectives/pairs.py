"""The table of collectives: each beside its backward, what it moves, and how much."""

from __future__ import annotations

from typing import Callable, NamedTuple

import torch
from torch import Tensor

from .cuts import Cut, join_shape, split_shape


class Collective(NamedTuple):
    """A row of the table, with its arguments."""

    name: str
    split: Cut | None = None  # how the input is cut into a part for each member
    join: Cut | None = None  # how the output is made of a part from each member
    src: int | None = None  # the position of the one member whose input counts

    def partner(self) -> Collective:
        """The collective that is this one's backward."""
        return Collective(PAIRS[self.name].partner, self.join, self.split, self.src)


ALL_REDUCE, FAN_OUT, MAXIMUM = Collective("all_reduce"), Collective("fan_out"), Collective("maximum")


def entering(cut: Cut | None) -> Collective:
    """Gives all of a tensor to work that differs between replicas. It is held as `cut` says, else replicated."""
    return FAN_OUT if cut is None else Collective("all_gather", None, cut)


def summing(cut: Cut | None) -> Collective:
    """Adds up the replicas' terms, to be held as `cut` says, else replicated."""
    return ALL_REDUCE if cut is None else Collective("reduce_scatter", cut)


def _alias(x: Tensor, *_: object) -> Tensor:
    return x


def _slice(x: Tensor, collective: Collective, members: int, rank: int) -> Tensor:
    assert collective.split is not None
    cut, _ = split_shape(tuple(x.shape), collective.split, members)
    return cut.parts(x)[rank].clone(memory_format=torch.contiguous_format)


def _pad(x: Tensor, collective: Collective, members: int, rank: int) -> Tensor:
    assert collective.join is not None
    cut, _, whole = join_shape(tuple(x.shape), collective.join, members, rank)
    cut.parts(out := x.new_zeros(whole))[rank].copy_(x)
    return out


def _keep(x: Tensor, collective: Collective, members: int, rank: int) -> Tensor:
    return x.clone() if rank == collective.src else torch.zeros_like(x)


class Pair(NamedTuple):
    """A collective's backward, and its forward: the transfer `op`, as `record()` names it, or `local` work.

    `traffic(m, n)` is the elements that one of `n` members receives in a ring, if the unsplit tensor has `m`.
    """

    partner: str
    op: str = ""
    traffic: Callable[[int, int], int] = lambda m, n: 0
    reduce: str | None = None
    local: Callable[[Tensor, Collective, int, int], Tensor] = _alias

    @property
    def is_alias(self) -> bool:
        """Whether the forward pass does nothing."""
        return not self.op and self.local is _alias


PAIRS = {
    # The gathered tensor goes on into work that differs between replicas.
    "all_gather": Pair("reduce_scatter", "all_gather", lambda m, n: (n - 1) * m // n),
    "reduce_scatter": Pair("all_gather", "reduce_scatter", lambda m, n: (n - 1) * m // n, "sum"),
    # The gathered tensor stays replicated.
    "unshard": Pair("slice", "all_gather", lambda m, n: (n - 1) * m // n),
    "slice": Pair("unshard", local=_slice),
    # `fan_out` marks where a replicated tensor enters work that differs. It returns an alias.
    "all_reduce": Pair("fan_out", "all_reduce", lambda m, n: 2 * (n - 1) * m // n, "sum"),
    "fan_out": Pair("all_reduce"),
    "all_to_all": Pair("all_to_all", "all_to_all", lambda m, n: (n - 1) * m // n**2),
    # See `windows.py`. A halo's traffic depends on its width, not on the tensor's size.
    "shift": Pair("unshift", "shift", lambda m, n: m // n),
    "unshift": Pair("shift", "shift", lambda m, n: m // n),
    "halo": Pair("fold", "halo"),
    "fold": Pair("halo", "halo"),
    "broadcast": Pair("keep", "broadcast", lambda m, n: m),
    "keep": Pair("broadcast", local=_keep),
    # A replicated tensor, or a shard among zeros, as the terms of a sum, whose gradient is replicated.
    "to_partial": Pair("from_partial", local=_keep),
    "from_partial": Pair("to_partial"),
    "pad": Pair("crop", local=_pad),
    "crop": Pair("pad", local=_slice),
    "maximum": Pair("", "all_reduce", lambda m, n: 2 * (n - 1) * m // n, "max"),  # it has no gradient
}
MOVE_IN_BACKWARD = {name for name, pair in PAIRS.items() if pair.partner and PAIRS[pair.partner].op}


class Costs:
    """What collectives cost a matmul's planner, in elements. The IPU has its own."""

    repeated: tuple[str, ...] = ("all_gather",)  # what backward runs again, since only shards are saved
    gathers_y = False  # whether "rowcolrow" always does, whatever that costs

    def forward(self, name: str, whole: int, members: int) -> int:
        """What a member receives for the collective `name` of a tensor that has `whole` elements unsplit."""
        return PAIRS[name].traffic(whole, members)

    def backward(self, name: str, whole: int, members: int) -> int:
        """The same for its backward."""
        return self.forward(PAIRS[name].partner, whole, members)

    def temporary(self, name: str, whole: int, members: int) -> int:
        """The largest tensor that it needs beside the caller's."""
        return whole // members if name in ("slice", "unshard", "all_to_all") else whole


HOST_COSTS = Costs()
