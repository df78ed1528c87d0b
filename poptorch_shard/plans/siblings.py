"""One all-reduce of the input's gradient for all column layers that read it, such as q, k and v."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..collectives.compat import version_of
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.pairs import FAN_OUT
from ..nn.layers import ColumnParallelLinear
from ..nn.patches import around_calls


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
        self._last: tuple[Tensor, int, Tensor] | None = None

    def __call__(self, x: Tensor, group: ActiveGroup) -> Tensor:
        """`x`, marked as entering split work."""
        if self._last is None or self._last[0] is not x or self._last[1] != version_of(x):
            self._last, self._uses = (x, version_of(x), apply(FAN_OUT, x, group)), 0
        entered = self._last[2]
        self._uses += 1
        if self._uses == self._count:
            self.forget()
        return entered

    def forget(self, *_: object) -> None:
        """Let go of the last input."""
        self._last = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Siblings, (self._count,)
