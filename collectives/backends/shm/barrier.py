"""The barrier between the rounds of a shared-memory group, which notices peers that will never come.

Each arrival posts one semaphore for each peer, which orders memory on any CPU. A member may go on when it has taken as
many posts from every peer as it has made arrivals.
"""

from __future__ import annotations

import ctypes
import os
import time
from typing import Callable

from ...errors import ReplicaLostError, ReplicaTimeoutError, ShardError
from ..channel import POLL_SECONDS, lost, timed_out
from .arena import REASON, Arena, libc

_SPINS = 200  # between offers of the core to others
_SPIN_SECONDS = 0.004  # a virtual core that has gone idle can take a millisecond to wake
_LONGEST_REST = 64
# These never block, so they keep the GIL, which makes them cheaper to call.
_post, _try_wait = ctypes.PyDLL(None).sem_post, ctypes.PyDLL(None).sem_trywait


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class Barrier:
    """How a member waits. `round` is how often it has arrived."""

    check_peers: Callable[[list[int], str], None]  # of ranks and a header; raises if one is known to have left

    def __init__(self, arena: Arena, ranks: tuple[int, ...], rank: int, timeout: float, spin: bool) -> None:
        self.arena, self.ranks, self.rank, self._timeout = arena, ranks, rank, timeout
        self.peers = [peer for peer in range(len(ranks)) if peer != rank]
        self.round, self._counts = 0, [0] * len(ranks)  # by member, how often it is known to have arrived
        self._outbox = [arena.semaphore(rank, peer) for peer in self.peers]
        self._inbox = {peer: arena.semaphore(peer, rank) for peer in self.peers}
        self._spins = range(_SPINS if spin else 0)
        self._rest, self._next_rest = 0, 0

    def _has_come(self, peer: int) -> bool:
        if self._counts[peer] < self.round and not _try_wait(self._inbox[peer]):
            self._counts[peer] += 1
        return self._counts[peer] == self.round

    def _doze(self, peer: int) -> None:
        """Sleep until `peer` comes, for at most `POLL_SECONDS`."""
        until = _Timespec(*divmod(time.time_ns() + int(POLL_SECONDS * 1e9), 10**9))
        if not libc.sem_timedwait(self._inbox[peer], ctypes.byref(until)):
            self._counts[peer] += 1

    def arrive(self) -> None:
        """Tell the others that this member has written its round."""
        self.round += 1
        for semaphore in self._outbox:
            _post(semaphore)

    def wait(self, header: str) -> None:
        """Return once every member has arrived as often as we have."""
        for peer in self.peers:
            if not self._has_come(peer) and not self._spin(peer):
                self._sleep(peer, header)

    def publish(self, error: ShardError) -> None:
        """Make waiting peers raise `error` too."""
        memory = self.arena.memory
        if not memory[REASON.start]:
            text = str(error).encode()[: REASON.stop - REASON.start - 1]
            memory[REASON.start + 1 : REASON.start + 1 + len(text)] = text
            memory[REASON.start] = 1 + isinstance(error, ReplicaTimeoutError)

    def _spin(self, peer: int) -> bool:
        # Spinning saves a wake-up, but on a busy host it takes the core that the peer needs.
        # So each failure in a row doubles the number of waits that go straight to sleep.
        if self._rest:
            self._rest -= 1
            return False
        until = 0.0
        while self._spins:
            for _ in self._spins:
                if self._has_come(peer):
                    self._next_rest = 0
                    return True
            until = until or time.monotonic() + _SPIN_SECONDS
            if time.monotonic() > until:
                break
            os.sched_yield()
        self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest + 1, _LONGEST_REST)
        return False

    def _sleep(self, peer: int, header: str) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            self._doze(peer)
            if self._has_come(peer):
                return
            # Look for the dead first: a peer that arrived and then exited is not missing.
            dead = [member for member in self.peers if not self.arena.is_alive(member)]
            missing = [member for member in self.peers if not self._has_come(member)]
            if not missing:
                return
            reason = self.arena.memory[REASON]
            if reason[0]:
                kind = ReplicaTimeoutError if reason[0] == 2 else ReplicaLostError
                raise kind(reason[1:].rstrip(b"\0").decode(errors="replace"))
            self.check_peers([self.ranks[member] for member in missing], header)
            for member in missing:
                if member in dead:
                    raise lost(self.ranks[member], "exited or was killed", header)
            if time.monotonic() > deadline:
                raise timed_out([self.ranks[member] for member in missing], self._timeout, header)
            if peer not in missing:
                return
