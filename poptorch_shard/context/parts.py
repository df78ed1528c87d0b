"""Tensors that stand between whole work and work on a replica's own positions."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor

from ..collectives.cuts import Cut
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.pairs import Collective
from ..plans.transformers.unmade_logits import UnmadeLogits


def own_part(x: Tensor, dim: int, sizes: tuple[int, ...], group: ActiveGroup) -> Tensor:
    """A copy of this member's positions, since a view would keep the whole alive until backward.

    Backward gives `x` the members' mean gradient at once. So whole work sees the dense model's, as a wrapper may need.
    """
    part: Tensor = _OwnPart.apply(x, Cut(dim, sizes), group)  # type: ignore[no-untyped-call]
    return part


class _OwnPart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cut: Cut, group: ActiveGroup) -> Tensor:
        ctx.cut, ctx.group = cut, group
        return group.move(Collective("slice", cut), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return apply(Collective("all_gather", join=ctx.cut), grad / ctx.group.size, ctx.group), None, None


class UngatheredLogits(UnmadeLogits):
    """Stands for all positions' logits in inference, and gathers them when they are first read."""

    maker: Callable[[], Tensor]

    @classmethod
    def of(cls, part: Tensor, length: int, gather: Callable[[], Tensor]) -> UngatheredLogits:
        """The stand-in for `gather()`, which joins the members' `part`s to `length` positions."""
        logits = part.new_full((), math.nan).expand(len(part), length, *part.shape[2:]).as_subclass(cls)
        logits.maker, logits.made = gather, None
        return logits

    def make(self) -> Tensor:
        """The real logits."""
        if self.made is None:
            self.made = self.maker()
        return self.made
