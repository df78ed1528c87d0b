"""Catches a result that was made from one replica's positions, such as a layer's output that a hook has stored.

The trial does not run a user's wrapper or `loss_fn`, so these checks look at the step itself.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..collectives.crossings import nodes_behind
from ..collectives.group import ActiveGroup
from ..trees import leaves
from .attention import refusal

_WAY_OUT = "a hook sees only those, so take a layer's output from output_hidden_states=True"
_ROUNDING = 1e-5  # a GPU may add in another order on each replica


class Borders:
    """The autograd nodes of one call at which work on own positions ends, and some within that work."""

    def __init__(self) -> None:
        self._inside: dict[Any, str] = {}
        self._exits: set[Any] = set()

    def note_part(self, x: Tensor, path: str) -> Tensor:
        """`x` holds own positions, in or after the module at `path`."""
        if x.grad_fn is not None:
            self._inside[x.grad_fn] = path
        return x

    def note_whole(self, x: Tensor) -> Tensor:
        """`x` has just been put together from all members."""
        if not torch.is_grad_enabled():  # a reentrant checkpoint hides this exit
            self._inside.clear()
        self._exits.add(x.grad_fn)
        return x

    def check(self, loss: Tensor) -> None:
        """Raise if backward would get from `loss` to own positions by another way than an exit."""
        for node in nodes_behind(loss.grad_fn, self._exits) if self._inside else ():
            if node in self._inside:
                raise refusal(f"the loss reads one replica's positions, at or after {self._inside[node]}", _WAY_OUT)

    def clear(self) -> None:
        """Let go of the graph."""
        self._inside.clear()
        self._exits.clear()


def compare_results(result: Any, name: str, group: ActiveGroup) -> None:
    """Raise on all members unless the floats in `result` are alike on all. This needs no graph, but reads values."""
    mine = {path: _size_of(x) for path, x in leaves(result, name).items() if _is_float(x)}
    first, *others = group.exchange(mine)
    for rank, theirs in zip(group.ranks[1:], others):
        for path in (path for path in first if path in theirs):
            if not math.isclose(first[path], theirs[path], rel_tol=_ROUNDING):
                raise refusal(
                    f"{path} has the magnitude {first[path]:.7g} on replica {group.ranks[0]} and {theirs[path]:.7g} on "
                    f"replica {rank}, as if it were made from one replica's positions",
                    _WAY_OUT,
                )


def _is_float(x: object) -> bool:
    return x.is_floating_point() and x.layout is torch.strided if isinstance(x, Tensor) else isinstance(x, float)


def _size_of(x: Tensor | float) -> float:
    """The sum of the finite magnitudes. It goes by pieces, since logits may be too large to copy."""
    pieces = torch.as_tensor(x).detach().flatten().split(1 << 16)
    return float(torch.stack([each.float().nan_to_num(0, 0, 0).abs().sum() for each in pieces]).sum())
