"""The barrier between the rounds of a shared-memory group, which notices peers that will never come.

Members count their arrivals. One may go on when it knows that every peer's count has reached its own.
"""

from __future__ import annotations

import ctypes
import math
import os
import platform
import time
from typing import Any, Callable

from ...errors import ReplicaLostError, ReplicaTimeoutError, ShardError
from ..channel import POLL_SECONDS, lost, timed_out
from .arena import REASON, Arena, libc

_GLANCES = 100  # a few microseconds
_SPINS = 1000  # between offers of the core to others
_SPIN_SECONDS = 0.004  # a virtual core that has gone idle can take a millisecond to wake
_LONGEST_REST = 64


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


def _next_poll(now_ns: int) -> Any:
    return ctypes.byref(_Timespec(*divmod(now_ns + int(POLL_SECONDS * 1e9), 10**9)))


def doze_on(semaphore: ctypes.c_void_p) -> bool:
    """Take a post of `semaphore`, if one comes within `POLL_SECONDS`."""
    return not libc.sem_timedwait(semaphore, _next_poll(time.time_ns()))


class Barrier:
    """How a member waits. A subclass says how the counts travel.

    Attributes:
        round: how often this member has arrived.
        counts: by member, how often it is known to have arrived.
        wanted: for even and for odd rounds, the last one in which a peer asked this member to `wake` it.
        glances: how often to look at `counts` before calling `wait`, which takes longer than a prompt peer does.
    """

    counts: Any
    wanted: Any
    glances = range(0)
    check_peers: Callable[[list[int], str], None]  # of ranks and a header; raises if one is known to have left

    def __init__(self, arena: Arena, ranks: tuple[int, ...], rank: int, timeout: float, spin: bool) -> None:
        self.arena, self.ranks, self.rank, self._timeout = arena, ranks, rank, timeout
        self.peers = [peer for peer in range(len(ranks)) if peer != rank]
        self.round = 0
        self._spins = range(_SPINS if spin else 0)
        self._rest, self._next_rest = 0, 0

    def wake(self) -> None:
        """Tell the peers that sleep of this member's count."""
        raise NotImplementedError

    def _has_come(self, peer: int) -> bool:
        raise NotImplementedError

    def _doze(self, peer: int) -> None:
        """Sleep until `peer` comes, for at most `POLL_SECONDS`."""
        raise NotImplementedError

    def arrive(self) -> None:
        """Tell the others that this member has written its round."""
        self.counts[self.rank] = self.round = count = self.round + 1
        if self.wanted[count & 1] >= count:
            self.wake()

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
            try:
                self.check_peers([self.ranks[member] for member in missing], header)
            except ReplicaLostError:
                if any(map(self._has_come, missing)):  # it came, and has let go of the group since
                    continue
                raise
            for member in missing:
                if member in dead:
                    raise lost(self.ranks[member], "exited or was killed", header)
            if time.monotonic() > deadline:
                raise timed_out([self.ranks[member] for member in missing], self._timeout, header)
            if peer not in missing:
                return


class SemaphoreBarrier(Barrier):
    """Each arrival posts one semaphore for each peer, which orders memory on any CPU."""

    # These never block, so they keep the GIL, which makes them cheaper to call.
    _post, _try_wait = ctypes.PyDLL(None).sem_post, ctypes.PyDLL(None).sem_trywait

    def __init__(self, arena: Arena, ranks: tuple[int, ...], rank: int, timeout: float, spin: bool) -> None:
        super().__init__(arena, ranks, rank, timeout, spin)
        self.counts, self.wanted = [0] * len(ranks), (math.inf, math.inf)
        self._outbox = [arena.semaphore(rank, peer) for peer in self.peers]
        self._inbox = {peer: arena.semaphore(peer, rank) for peer in self.peers}

    def wake(self) -> None:
        for semaphore in self._outbox:
            self._post(semaphore)

    def _has_come(self, peer: int) -> bool:
        if self.counts[peer] < self.round and not self._try_wait(self._inbox[peer]):
            self.counts[peer] += 1
        return bool(self.counts[peer] == self.round)

    def _doze(self, peer: int) -> None:
        if doze_on(self._inbox[peer]):
            self.counts[peer] += 1


class StoreBarrier(Barrier):
    """The counts lie in the arena, an arrival is one plain store, and a sleeper waits on the count with a futex.

    With semaphores, a gather of 4 KiB takes 3.8 µs in place of 2.6. This is only for x86-64, where a core that sees a
    store also sees those that came before it.
    """

    _FUTEX, _WAIT, _WAKE, _ALL = 202, 0, 1, 2**31 - 1  # Linux's number of that system call here, and its arguments

    def __init__(self, arena: Arena, ranks: tuple[int, ...], rank: int, timeout: float, spin: bool) -> None:
        super().__init__(arena, ranks, rank, timeout, spin)
        self.counts, self.wanted = arena.counts(), arena.wanted(rank)
        self.glances = range(_GLANCES if spin else 0)

    def wake(self) -> None:
        libc.syscall(self._FUTEX, self.arena.count_address(self.rank), self._WAKE, self._ALL)

    def _has_come(self, peer: int) -> bool:
        return bool(self.counts[peer] >= self.round)

    def _doze(self, peer: int) -> None:
        # A peer that has just missed this wish has stored its count. The kernel then sees that and does not sleep,
        # unless the store takes longer than this whole call. Even that would only delay us until the next poll.
        self.arena.wanted(peer)[self.round & 1] = self.round
        before = ctypes.c_uint32(self.round - 1)
        libc.syscall(self._FUTEX, self.arena.count_address(peer), self._WAIT, before, _next_poll(0))


BarrierOfThisCpu = StoreBarrier if platform.machine() == "x86_64" else SemaphoreBarrier
