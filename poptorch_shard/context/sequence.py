"""Takes tensors from all positions to a replica's own, and back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..collectives.cuts import Cut
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.pairs import Collective
from ..nn.activations import gathered


class SplitSequence:
    """How the sequence of the model's present call is shared out.

    Attributes:
        sizes: each member's number of positions. It is empty until the first stage has run.
    """

    def __init__(self, group: ActiveGroup) -> None:
        self.group, self.rows = group, 0
        self.sizes: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        """The number of all positions."""
        return sum(self.sizes)

    @property
    def own_length(self) -> int:
        """The number of this member's."""
        return self.sizes[self.group.rank]

    def own_view(self, x: Tensor, dim: int) -> Tensor:
        """This member's positions of a tensor that needs no gradient."""
        return x.narrow(dim, sum(self.sizes[: self.group.rank]), self.own_length)

    def own_copy(self, x: Tensor, dim: int) -> Tensor:
        """The same for any tensor. A view would keep the whole alive until backward.

        Backward gives `x` the members' mean gradient at once, so whole work sees the dense one, as a wrapper may need.
        """
        cut = Cut(dim, self.sizes)
        own: Tensor = _OwnPositions.apply(gathered(x), cut, self.group)  # type: ignore[no-untyped-call]
        return own

    def gather(self, x: Tensor, sizes: tuple[int, ...] | None = None) -> Tensor:
        """All members' positions, which lie on dim 1. Those of an earlier call need its `sizes`."""
        return apply(Collective("all_gather", join=Cut(1, sizes or self.sizes)), gathered(x), self.group)


class _OwnPositions(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cut: Cut, group: ActiveGroup) -> Tensor:
        ctx.cut, ctx.group = cut, group
        return group.move(Collective("slice", cut), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return apply(Collective("all_gather", join=ctx.cut), grad / ctx.group.size, ctx.group), None, None
