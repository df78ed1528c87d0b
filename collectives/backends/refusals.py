"""How members that compare no headers learn that one of them has left out a call.

A member whose arguments are wrong writes that in a log in torch.distributed's store. Before its next call it waits
until the others have left out the same one. A member that went ahead finds the entry while it waits for the transfer,
and answers with one of its own. So calls that go well never touch the store.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any, Iterator

from ..compat import default_store
from ..errors import ReplicaLostError


class StoreLostError(ReplicaLostError):
    """The process that holds the store has ended."""


@contextlib.contextmanager
def _store() -> Iterator[Any]:
    try:
        yield default_store()
    except RuntimeError as error:
        raise StoreLostError("lost the connection to the replica that holds torch.distributed's store") from error


class Refusals:
    """One channel's log, as replica `rank` of its `size` members sees it. `name` must be equal on all of them."""

    def __init__(self, name: str, rank: int, size: int) -> None:
        self._name, self._rank, self._size = f"poptorch_shard/refusals/{name}", rank, size
        self._read = 0
        self._reasons: dict[int, dict[int, str | None]] = {}  # by call and rank; None for one that went ahead

    def write(self, call: int, reason: str | None) -> None:
        """Say why this member leaves out call number `call`; with None, that it has made it."""
        with _store() as store:
            store.set(f"{self._name}/{store.add(self._name, 1)}", json.dumps([call, self._rank, reason]))

    def check(self, calls: int) -> None:
        """Raise if one of this member's first `calls` calls was made by some members and left out by others."""
        with _store() as store:
            for entry in range(self._read + 1, store.add(self._name, 0) + 1):
                call, rank, reason = json.loads(store.get(f"{self._name}/{entry}"))
                self._reasons.setdefault(call, {})[rank], self._read = reason, entry
        for call, reasons in list(self._reasons.items()):
            if call <= calls and self._rank not in reasons:
                self.write(call, None)
                reasons[self._rank] = None
            if None in reasons.values():
                rank = min(rank for rank in reasons if reasons[rank] is not None)
                raise ReplicaLostError(
                    f"replica {rank} left out a call that others made, so the replicas are out of step. Correct "
                    f"its arguments, or check them on all replicas before the call. Its error was: {reasons[rank]}"
                )
            if len(reasons) == self._size:
                del self._reasons[call]

    def unanswered(self) -> dict[int, str | None]:
        """After `check`, who has left out the first call that this member has and another has not yet."""
        return next((reasons for reasons in self._reasons.values() if self._rank in reasons), {})
