"""Gives each block of a split dim the rows that it needs from the others."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence, cast

import torch
from torch import Tensor

from ..collectives.cuts import Cut, with_extent
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..collectives.pairs import Collective
from ..layout.mesh import Mesh, coordinates, everyone_in
from ..layout.spec import block_index
from .blockwise import cat
from .dims import Dim, Span


def holders_along(mesh: Mesh, dim: Dim) -> tuple[ActiveGroup, list[int]]:
    """The members that hold a `grouped` dim between them, and the block of each."""
    if len(dim.axes) == 1:
        return resolve(mesh.get_group(dim.axes[0])), list(range(len(dim.sizes)))
    members = [at for _, at in sorted(zip(mesh.ranks, coordinates(mesh)))]
    return resolve(cast(Any, everyone_in(mesh))), [block_index(mesh, dim.axes, at) for at in members]


def fetch_rows(local: Tensor, mesh: Mesh, index: int, dim: Dim, windows: Sequence[Span], wrap: bool = False) -> Tensor:
    """Rows `windows[block]` of the whole along dim `index`. Beyond its ends are zeros, or with `wrap` the other end."""
    spans, extent = dim.spans, dim.extent
    inside = windows if wrap else [(max(low, 0), min(high, extent)) for low, high in windows]
    if any(low < high and not start <= low < high <= stop for (low, high), (start, stop) in zip(inside, spans)):
        group, blocks = holders_along(mesh, dim)
        wanted, held = (
            Cut(index, tuple(each[b][1] - each[b][0] for b in blocks), (), tuple(each[b][0] for b in blocks))
            for each in (windows, spans)
        )
        return apply(Collective("halo", wanted._replace(wrap=wrap), held), local, group)
    before, start, length, after = _overlap(dim.own(mesh), windows[dim.place(mesh)])
    rows = local if length == local.shape[index] else local.narrow(index, start, length)
    if not before + after:
        return rows
    zeros = [local.new_zeros(with_extent(local.shape, index, count)) for count in (before, after)]
    return cat([zeros[0], rows, zeros[1]], index)


def _overlap(block: Span, window: Span) -> tuple[int, int, int, int]:
    """The window's rows before the block; where it starts in the block, and its rows there; its rows after."""
    first, last = max(block[0], window[0]), min(block[1], window[1])
    if first >= last:
        return window[1] - window[0], 0, 0, 0
    return first - window[0], first - block[0], last - first, window[1] - last


class Widened(NamedTuple):
    """A block with its halos, and what it takes to make it again from the block."""

    wide: Tensor
    block: Tensor
    cores: tuple[tuple[int, int, int], ...] = ()  # for each dim in turn: it, and the start and length of the rows kept
    rims: tuple[Tensor, ...] = ()  # for each of those, the rows before and after

    def along(self, mesh: Mesh, index: int, dim: Dim, windows: Sequence[Span]) -> Widened:
        """Widened along one more dim. Corners come with the second, in the first one's halo."""
        wide = fetch_rows(self.wide, mesh, index, dim, windows)
        if wide is self.wide:
            return self
        before, start, length, after = _overlap(dim.own(mesh), windows[dim.place(mesh)])
        rims = wide.narrow(index, 0, before).clone(), wide.narrow(index, before + length, after).clone()
        return Widened(wide, self.block, (*self.cores, (index, start, length)), self.rims + rims)

    def compute(self, fn: Callable[..., Tensor], gradients: Callable[..., Any], *weights: Tensor | None) -> Tensor:
        """`fn(wide, *weights)`, which keeps the block and its rims for backward, and not the wide copy.

        The layer before has often saved the block too, so the copy would double the memory.
        `gradients(grad, needs, wide, *weights)` gives those of `wide` and the weights.
        """
        if not self.cores:
            return fn(self.wide, *weights)
        plan = fn, gradients, self.cores, len(weights)
        return cast(Tensor, _Lean.apply(plan, self.wide, *weights, self.block, *self.rims))  # type: ignore[no-untyped-call]


class _Lean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, wide: Tensor, *others: Any) -> Tensor:
        fn, ctx.gradients, ctx.cores, ctx.count = plan
        ctx.save_for_backward(*others)
        return cast(Tensor, fn(wide, *others[: ctx.count]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved, count = ctx.saved_tensors, ctx.count
        wide, *rims = saved[count:]
        for (index, start, length), before, after in zip(ctx.cores, rims[::2], rims[1::2]):
            wide = torch.cat([before, wide.narrow(index, start, length), after], index)
        found = ctx.gradients(grad, ctx.needs_input_grad[1 : 2 + count], wide, *saved[:count])
        return None, *found, *[None] * (1 + len(rims))
