"""Who can see a change in place: the tensors over one memory, and those that in torch would be.

In torch, `t.view(-1)` and `t[0]` share `t`'s memory. Here they are copies if data had to move, and neither would see a
change to the other. Such memories are twins, and one cannot change while another is in use.
"""

from __future__ import annotations

import weakref
from typing import Any


class Memory:
    """What the ShardTensors over one local tensor's memory have in common."""

    __slots__ = ("_aliases", "_first", "_twins", "is_lent")

    def __init__(self, holder: object) -> None:
        self._first = weakref.ref(holder)
        self._aliases: weakref.WeakSet[Any] | None = None  # most have none, and a set is slow to make
        self._twins: list[Memory] = []  # one list for them all
        self.is_lent = True  # whether a plain tensor, which we cannot follow, may share it too

    def add_alias(self, holder: object) -> None:
        """Note one more ShardTensor over it."""
        self._aliases = self._aliases or weakref.WeakSet()
        self._aliases.add(holder)

    def add_twin(self, twin: Memory) -> None:
        """Note a new memory that in torch would be this one."""
        twin._twins = self._twins = self._twins or [self]
        if not len(self._twins) % 64:
            self._forget_unused()
        self._twins.append(twin)

    @property
    def is_private(self) -> bool:
        """Whether only one tensor can see it."""
        return not self.is_lent and self._count_holders() <= 1

    @property
    def has_twin(self) -> bool:
        """Whether a twin may be in use."""
        return any(twin is not self and (twin.is_lent or twin._count_holders()) for twin in self._twins)

    def _count_holders(self) -> int:
        return (self._first() is not None) + len(self._aliases or ())

    def _forget_unused(self) -> None:
        held = [twin for twin in self._twins if twin._count_holders()]
        lent = [twin for twin in self._twins if twin.is_lent and not twin._count_holders()]
        self._twins[:] = held + lent[:1]  # one of those says it all
