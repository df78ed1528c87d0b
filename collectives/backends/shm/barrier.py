"""The barrier between the rounds of a shared-memory group, which notices peers that will never come."""

from __future__ import annotations

import ctypes
import os
import time
from typing import Callable

from ...errors import ReplicaLostError, ReplicaTimeoutError, ShardError
from ..channel import POLL_SECONDS, lost, timed_out
from .arena import REASON, Arena, libc

# These never block, so they keep the GIL, which makes them cheaper to call.
post, try_wait = ctypes.PyDLL(None).sem_post, ctypes.PyDLL(None).sem_trywait

_SPINS = 500  # between offers of the core to others
_SPIN_SECONDS = 0.004  # a virtual core that has gone idle can take a millisecond to wake
_LONGEST_REST = 64


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class Barrier:
    """One semaphore per ordered pair of members: it orders memory on any CPU, and shows who is missing."""

    check_peers: Callable[[list[int], str], None]  # of ranks and a header; raises if one is known to have left

    def __init__(self, arena: Arena, ranks: tuple[int, ...], rank: int, timeout: float, spin: bool) -> None:
        self.arena, self.ranks, self.rank, self._timeout = arena, ranks, rank, timeout
        peers = [peer for peer in range(len(ranks)) if peer != rank]
        self._outbox = [arena.semaphore(rank, peer) for peer in peers]
        self._inbox = [(peer, arena.semaphore(peer, rank)) for peer in peers]
        self._spins = range(_SPINS if spin else 0)
        self._rest, self._next_rest = 0, 0

    def arrive(self) -> None:
        """Tell the others that this member has written its round."""
        for semaphore in self._outbox:
            post(semaphore)

    def wait(self, header: str) -> None:
        """Return once every member has arrived as often as we have."""
        for peer, semaphore in self._inbox:
            if try_wait(semaphore):
                self.wait_for(peer, semaphore, header)

    def wait_for(self, peer: int, semaphore: ctypes.c_void_p, header: str) -> None:
        """The part of `wait` for a peer that was not there at once."""
        if not self._spin(semaphore):
            self._sleep(peer, semaphore, header)

    def publish(self, error: ShardError) -> None:
        """Make waiting peers raise `error` too."""
        memory = self.arena.memory
        if not memory[REASON.start]:
            text = str(error).encode()[: REASON.stop - REASON.start - 1]
            memory[REASON.start + 1 : REASON.start + 1 + len(text)] = text
            memory[REASON.start] = 1 + isinstance(error, ReplicaTimeoutError)

    def _spin(self, semaphore: ctypes.c_void_p) -> bool:
        # Spinning saves a wake-up, but on a busy host it takes the core that the peer needs.
        # So each failure in a row doubles the number of waits that go straight to sleep.
        if self._rest:
            self._rest -= 1
            return False
        until = 0.0
        while self._spins:
            for _ in self._spins:
                if not try_wait(semaphore):
                    self._next_rest = 0
                    return True
            until = until or time.monotonic() + _SPIN_SECONDS
            if time.monotonic() > until:
                break
            os.sched_yield()
        self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest + 1, _LONGEST_REST)
        return False

    def _sleep(self, peer: int, semaphore: ctypes.c_void_p, header: str) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            until = _Timespec(*divmod(time.time_ns() + int(POLL_SECONDS * 1e9), 10**9))
            if not libc.sem_timedwait(semaphore, ctypes.byref(until)):
                return
            # Look for the dead first: a peer that posted and then exited is not missing.
            awaited = [(member, inbox) for member, inbox in self._inbox if member >= peer]
            dead = [member for member, _ in awaited if not self.arena.is_alive(member)]
            missing = [member for member, inbox in awaited if not _is_posted(inbox)]
            if not missing:
                continue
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


def _is_posted(semaphore: ctypes.c_void_p) -> bool:
    count = ctypes.c_int()
    libc.sem_getvalue(semaphore, ctypes.byref(count))
    return count.value > 0
