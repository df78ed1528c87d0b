"""Copies of key heads, for replicas whose query heads are only a part of a group that shares one.

Over two replicas, 9 query heads in 3 groups are dealt out 5 and 4, so both need the second key head:

    query heads    0 1 2   3 4 | 5   6 7 8
    key heads      aaaaaa  bbb | bbb  cccccc        each replica makes half of the keys' features
    replica 0      aaaaaa  bbb   bbb                and then gets the rest of its window from the others
    replica 1              bbb   bbb  cccccc

Only activations are copied, and backward sums their gradients. The weights are split as any column layer's are.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ..collectives.compat import starts_no_graph
from ..collectives.cuts import Cut, Range
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.pairs import FAN_OUT, Collective, entering
from ..collectives.windows import starts_of
from ..layout.mesh import Mesh
from ..layout.parameter_spec import holds_every_shard
from ..layout.placements import even_sizes
from ..layout.sections import Sections

_FEW_ELEMENTS = 1 << 12  # of keys. So few are gathered whole, which takes a fifth of the time of sending the halos.


class Deal(NamedTuple):
    """Query heads, dealt out evenly and in order. Equal groups of them share each of the key heads."""

    heads: int
    key_heads: int
    members: int

    def queries(self, position: int) -> Range:
        """A member's first query head, and how many it has."""
        counts = even_sizes(self.heads, self.members)
        return sum(counts[:position]), counts[position]

    def keys(self, position: int) -> Range:
        """The same for the key heads that those read."""
        return self.queries(position)[0] * self.key_heads // self.heads, len(self.group_sizes(position))

    def group_sizes(self, position: int) -> tuple[int, ...]:
        """For each of a member's key heads, how many of its own query heads read that."""
        first, count = self.queries(position)
        read = [head * self.key_heads // self.heads for head in range(first, first + count)]
        return tuple(map(read.count, dict.fromkeys(read)))

    @property
    def is_even(self) -> bool:
        """Whether all members have as many query heads, in groups of one size."""
        heads, key_heads, members = self
        return not (heads % members or (key_heads % members and members % key_heads))


class Windows:
    """The features that each member gives of a layer's output, where those overlap. It answers as `Sections` does."""

    def __init__(self, shares: Sections, windows: Sequence[Sequence[Range]]) -> None:
        """`windows` has each member's for each section, counted from the start of the section."""
        self._shares, self._windows = shares, windows
        self.sizes = tuple(sum(length for _, length in own) for own in zip(*windows))

    def spans(self, position: int) -> list[Range]:
        """Where in the dense dim a member's windows lie."""
        starts = starts_of([sum(sizes) for sizes in self._shares.sections])
        return [(start + each[position][0], each[position][1]) for start, each in zip(starts, self._windows)]

    def gather(self, local: Tensor, dim: int, group: ActiveGroup) -> Tensor:
        """The dense tensor, replicated and differentiable. Each feature comes from the first member that has it."""
        firsts = Sections(0, [_first_held(each) for each in self._windows])
        own = local.split([length for _, length in self.spans(group.rank)], dim)
        counts = (sizes[group.rank] for sizes in firsts.sections)
        ends = [x.narrow(dim, x.shape[dim] - count, count) for x, count in zip(own, counts)]
        return firsts.gather(torch.cat(ends, dim), dim, group)

    def slice(self, dense: Tensor, dim: int, group: ActiveGroup) -> Tensor:
        """This replica's windows of a replicated tensor, differentiably."""
        dense = apply(FAN_OUT, dense, group)
        return torch.cat([dense.narrow(dim, *span) for span in self.spans(group.rank)], dim)


def _first_held(windows: Sequence[Range]) -> tuple[int, ...]:
    stops = [start + length for start, length in windows]
    return tuple(stop - before for before, stop in zip([0, *stops], stops))


def output_shares(layer: Any) -> Any:
    """Which features of a split layer's output each member gets: its `shares`, or their `Windows`."""
    return getattr(layer, "windows", layer.shares)


def copy_key_heads(layer: Any, mesh: Mesh, position: int, deal: Deal) -> int:
    """Have a split layer give the key heads that this replica reads. Returns the width of one head of all sections.

    Each of its sections has keys or values, except that the first of several has queries.
    """
    sections, windows, width = layer.shares.sections, [], 0
    for index, sizes in enumerate(sections):
        count, own = (deal.heads, deal.queries) if index == 0 < len(sections) - 1 else (deal.key_heads, deal.keys)
        unit = sum(sizes) // count
        windows.append([(first * unit, held * unit) for first, held in map(own, range(deal.members))])
        width += unit
    copies = [_Copy(sizes, each, mesh, position) for sizes, each in zip(sections, windows)]
    if any(copy.is_needed for copy in copies):
        layer.windows = Windows(layer.shares, windows)
        layer.register_forward_hook(starts_no_graph(partial(_to_windows, copies)), prepend=True)
    return width


class _Copy:
    """Takes a member from its share of one section to its window."""

    def __init__(self, sizes: tuple[int, ...], windows: Sequence[Range], mesh: Mesh, position: int) -> None:
        starts, lengths = zip(*windows)
        self.is_needed, self.held = lengths != sizes, sizes[position]
        self._mesh, self._window = mesh, windows[position]
        self._gather = entering(Cut(-1, sizes))
        self._halo = Collective("halo", Cut(-1, lengths, (), starts), Cut(-1, sizes, (), starts_of(sizes)))
        self._all_read_all = set(lengths) == {sum(sizes)}
        # IPUs run one program, which cannot cut each one's own window from the whole.
        self._few_tokens = 0 if holds_every_shard(mesh) else _FEW_ELEMENTS // sum(sizes)

    def __call__(self, x: Tensor) -> Tensor:
        if not self.is_needed:
            return x
        if self._all_read_all:
            return apply(self._gather, x, self._mesh)
        if math.prod(x.shape[:-1]) < self._few_tokens:
            return apply(self._gather, x, self._mesh).narrow(-1, *self._window).contiguous()
        return apply(self._halo, x, self._mesh)


def _to_windows(copies: Sequence[_Copy], layer: nn.Module, _: object, output: Tensor) -> Any:
    if len(copies) == 1:
        return copies[0](output)
    return torch.cat([copy(x) for copy, x in zip(copies, output.split([each.held for each in copies], -1))], -1)
