"""Finds the column layers that read one input, such as q, k and v, so that they share its transfers."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..collectives.compat import is_compiling
from ..collectives.compile.graphs import stamp_of
from ..nn.layers import ColumnParallelLinear, Entered
from ..parameters.edits import around_calls


def link_siblings(parent: nn.Module) -> None:
    """Let the column layers among `parent`'s children share their input."""
    columns = [child for child in parent.children() if isinstance(child, ColumnParallelLinear)]
    if len(columns) > 1 and len({column.mesh for column in columns}) == 1:
        siblings = Siblings(len(columns))
        around_calls(parent, after=siblings.forget)
        for column in columns:
            column.siblings = siblings


class Siblings:
    """Remembers the last input until `count` layers have read it."""

    def __init__(self, count: int) -> None:
        self._count, self._uses = count, 0
        self._last: tuple[Tensor, object, Entered] | None = None

    def recall(self, x: Tensor, kind: object) -> Entered | None:
        """What an earlier layer of this `kind` made of `x`, if that has not changed since."""
        if self._last is None or self._last[0] is not x or self._last[1] != (kind, stamp_of(x)):
            return None
        entered = self._last[2]
        self._uses += 1
        if self._uses == self._count:
            self.forget()
        return entered

    def keep(self, x: Tensor, kind: object, entered: Entered) -> None:
        """Note what the first layer made of `x`. A tensor of inference mode would not show a change."""
        if is_compiling() or not x.is_inference():
            self._last, self._uses = (x, (kind, stamp_of(x)), entered), 1

    def forget(self, *_: object) -> None:
        """Let go of the last input."""
        self._last = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Siblings, (self._count,)
