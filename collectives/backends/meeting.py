"""How replicas agree on small values before they have a channel: through torch.distributed's store."""

from __future__ import annotations

import json
import os
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..errors import ReplicaLostError, ReplicaTimeoutError

_ADVICE = "all must make the first call that needs the others, such as world() or building a mesh"


def prefixed(name: str, store: Any) -> Any:
    """The part of `store` whose keys start with `name`."""
    return dist.PrefixStore(name, store)  # type: ignore[attr-defined]


def unused_part(store: Any, rank: int, size: int, timeout: float) -> Any:
    """A part of `store` that all replicas agree on, and that none has used before.

    torchrun keeps its store when it restarts the replicas, with the addresses of the dead ones. Its count of restarts
    may differ between hosts, so each replica draws a ticket, and replica 0 answers all tickets with a new name.
    """
    store = prefixed("poptorch_shard", store)
    if rank:
        name = _read(store, f"ticket {store.add('tickets', 1)}", timeout)
        store.add(name, 1)
        return prefixed(name, store)
    name, answered, start = os.urandom(8).hex(), 0, time.monotonic()
    while (joined := store.add(name, 0) + 1) < size:
        if time.monotonic() - start > timeout:
            raise ReplicaTimeoutError(f"only {joined} of {size} replicas joined in {timeout:g} s; {_ADVICE}")
        for ticket in range(answered + 1, store.add("tickets", 0) + 1):
            store.set(f"ticket {ticket}", name)
            answered = ticket
        time.sleep(0.01)
    return prefixed(name, store)


def _read(store: Any, key: str, timeout: float) -> str:
    start = time.monotonic()
    try:
        store.wait([key], timedelta(seconds=timeout))
        return str(store.get(key).decode())
    except RuntimeError as error:
        if time.monotonic() - start < 0.99 * timeout:
            raise ReplicaLostError("lost the connection to torch.distributed's store while joining") from error
        raise ReplicaTimeoutError(f"the other replicas did not join in {timeout:g} s; {_ADVICE}") from error


class Meeting:
    """`size` replicas in an unused part of `store`, as number `rank` of them sees it."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self.store, self.rank, self.size = unused_part(store, rank, size, timeout), rank, size
        self.timeout, self._rounds = timeout, 0

    def gather(self, value: Any) -> list[Any]:
        """Every replica's JSON `value`. The first collects them, so that the requests do not grow as the square."""
        self._rounds += 1
        key = f"round {self._rounds}"
        self.store.set(f"{key}/{self.rank}", json.dumps(value))
        if self.rank:
            values = _read(self.store, key, self.timeout)
            self.store.set(f"{key}/{self.rank} has read", "1")
        else:
            values = f"[{','.join(_read(self.store, f'{key}/{rank}', self.timeout) for rank in range(self.size))}]"
            self.store.set(key, values)
            for rank in range(1, self.size):  # the store may end with this process, which the values may make raise
                _read(self.store, f"{key}/{rank} has read", self.timeout)
        return list(json.loads(values))
