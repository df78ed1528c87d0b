"""Who can see a change in place: the tensors over one memory, and those that in torch would be.

In torch, `t.view(-1)` and `t[0]` share `t`'s memory. Here they are copies if data had to move, and neither would see a
change to the other. Such memories are twins, and one cannot change while another is in use.
"""

from __future__ import annotations

import weakref
from typing import Any


class Memory:
    """What the ShardTensors over one local tensor's memory have in common."""

    __slots__ = ("holders", "is_lent", "twins")

    def __init__(self, holder: object, twin_of: Memory | None = None) -> None:
        self.holders: weakref.WeakSet[Any] = weakref.WeakSet([holder])
        self.is_lent = False  # whether a plain tensor, which we cannot follow, may share it too
        self.twins: list[Memory] | None = None  # one list for them all
        if twin_of is not None:
            self.twins = twin_of.twins = twin_of.twins or [twin_of]
            if not len(self.twins) % 64:
                self._forget_unused()
            self.twins.append(self)

    @property
    def is_private(self) -> bool:
        """Whether only one tensor can see it."""
        return not self.is_lent and len(self.holders) <= 1

    @property
    def has_twin(self) -> bool:
        """Whether a twin may be in use."""
        return any(twin is not self and (twin.is_lent or len(twin.holders)) for twin in self.twins or ())

    def _forget_unused(self) -> None:
        assert self.twins is not None
        lent = [twin for twin in self.twins if twin.is_lent and not twin.holders]  # one of these says it all
        self.twins[:] = [twin for twin in self.twins if twin.holders] + lent[:1]
