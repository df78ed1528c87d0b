"""Messages from one member of a shared-memory group to another, for torch.distributed's `send` and `recv`.

Each ordered pair of members has a mailbox, far behind the arena in its file. Only the pages in use take memory.

    | how many receives are posted | a ring of envelopes | the messages' bytes |

A sender copies its message there at once, and the receiver copies it out when it waits. So no thread is needed, and
neither has to be ready for the other. The kernel makes the copies, which also keeps their order on any CPU.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Callable, NamedTuple, Sequence

from torch import Tensor

from ...cuts import dtype_name
from ...errors import ReplicaLostError, ShardError, mismatch
from ..channel import lost, timed_out
from ..departures import Departures
from .arena import Arena, libc
from .barrier import doze_on
from .channel import ShmChannel
from .copies import MEMORY

_MAILBOX_BYTES = 1 << 40
_ENVELOPES = 4096  # with that many unread, a sender waits
_ENVELOPE = struct.Struct("qqq64s")  # it follows one byte, which says whether the message is unread
_ENVELOPE_BYTES = 128
_FIRST_MESSAGE = 1 << 20
_AHEAD_BYTES = 16 << 20  # with more unread, a send is not complete until its receive is posted
_KEPT_BYTES = 64 << 20  # pages beyond these go back to the system after each message
_PUNCH_HOLE = 3  # for fallocate, with FALLOC_FL_KEEP_SIZE


class _Envelope(NamedTuple):
    tag: int
    start: int
    length: int
    contents: bytes  # as `_describe` gives them


@dataclass(eq=False)
class Receive:
    """A wish for the next message with `tag` from `sender`. If any sender will do, that is None until one has."""

    target: Tensor  # contiguous, on the CPU
    sender: int | None
    tag: int
    is_done: bool = False
    error: ShardError | None = None


def _describe(x: Tensor) -> bytes:
    return f"{dtype_name(x.dtype)} ({x.numel()},)".encode().ljust(64)


def _bytes_of(x: Tensor) -> memoryview:
    return MEMORY[x.data_ptr() :][: x.numel() * x.element_size()]


class Mailboxes:
    """Those of one member of `channel`. Messages with the same sender, receiver and tag arrive in order."""

    def __init__(self, arena: Arena, channel: ShmChannel, departures: Departures | None) -> None:
        self._arena, self._channel, self._departures = arena, channel, departures
        self._me, size = channel.rank, channel.size
        self._lock = threading.RLock()
        self._sent, self._posted, self._opened = [0] * size, [0] * size, [0] * size  # by peer, how many
        self._unread: list[deque[_Envelope]] = [deque() for _ in range(size)]  # the last ones that were sent
        self._waiting: list[Receive] = []
        self._early: list[tuple[int, _Envelope, bytearray]] = []  # opened to get at a later one with another tag

    def counts(self) -> dict[str, int]:
        """How many messages this member has sent to each peer, and asked for from each, by names that both use."""
        ranks, key = self._channel.ranks, self._channel.key
        counts = {}
        for peer in range(len(ranks)):
            for sender, receiver, count in ((self._me, peer, self._sent[peer]), (peer, self._me, self._posted[peer])):
                counts[f"messages from replica {ranks[sender]} to {ranks[receiver]} in {key}"] = count
        return counts

    def send(self, x: Tensor, receiver: int, tag: int, timeout: float) -> int:
        """Put a copy of `x`, which is contiguous and on the CPU, in the mailbox. Returns the message's number."""
        self.wait(lambda: len(self._still_unread(receiver)) < _ENVELOPES, [receiver], "send", timeout)
        with self._lock:
            data, box, start = _bytes_of(x), self._box(self._me, receiver), _FIRST_MESSAGE
            for used in sorted(self._still_unread(receiver), key=lambda each: each.start):
                if start + len(data) <= used.start:
                    break
                start = max(start, used.start + used.length)
            envelope, place = _Envelope(tag, start, len(data), _describe(x)), _place(box, self._sent[receiver])
            self._copy(os.pwritev, data, box + start)
            os.pwrite(self._arena.fd, _ENVELOPE.pack(*envelope), place + 1)
            os.pwrite(self._arena.fd, b"\1", place)
            self._unread[receiver].append(envelope)
            self._sent[receiver] += 1
            self._ring(receiver)
            return self._sent[receiver]

    def is_sent(self, receiver: int, number: int) -> bool:
        """Whether a sender may go on after this message. One that ran ahead for ever would fill the memory."""
        posted = int.from_bytes(os.pread(self._arena.fd, 8, self._box(self._me, receiver)), "little")
        unread = list(self._still_unread(receiver))
        up_to_it = unread[: max(0, len(unread) - (self._sent[receiver] - number))]
        return posted >= number or sum(each.length for each in up_to_it) <= _AHEAD_BYTES

    def post(self, receive: Receive) -> None:
        """Have `deliver` fill the receive's target."""
        self._channel.check_usable()
        with self._lock:
            if receive.sender is not None:
                self._note_posted(receive.sender)
            for index, (sender, envelope, data) in enumerate(self._early):
                if receive.tag == envelope.tag and receive.sender in (sender, None):
                    del self._early[index]
                    if self._accept(receive, sender, envelope):
                        _bytes_of(receive.target)[:] = data
                    return
            self._waiting.append(receive)

    def deliver(self) -> None:
        """Fill the receives whose messages have come."""
        with self._lock:
            for sender in range(self._channel.size):
                while any(each.sender in (sender, None) for each in self._waiting) and self._open_next(sender):
                    pass

    def wait(self, is_done: Callable[[], bool], peers: Sequence[int], header: str, timeout: float) -> None:
        """Deliver messages until `is_done()`, for which at least one of `peers` must live."""
        self._channel.check_usable()
        deadline, gone = time.monotonic() + timeout, None
        while True:
            with self._lock:
                self.deliver()
                if is_done():
                    return
            if gone is not None or time.monotonic() > deadline:  # known before the last look for what it has left
                error = gone or timed_out([self._channel.ranks[peer] for peer in peers], timeout, header)
                self._channel.abandon(type(error)(*error.args))
                raise error
            if not doze_on(self._arena.bell(self._me)):
                gone = self.all_gone(peers, header)

    def all_gone(self, peers: Sequence[int], header: str) -> ReplicaLostError | None:
        """The error for waiting in `header`, if none of `peers` is left."""
        errors = [self._why_gone(peer, header) for peer in peers]
        return errors[0] if errors and all(errors) else None

    def _why_gone(self, peer: int, header: str) -> ReplicaLostError | None:
        rank = self._channel.ranks[peer]
        if self._departures is not None and (note := self._departures.read(rank)) is not None:
            return lost(rank, note[0], header)
        return None if self._arena.is_alive(peer) else lost(rank, "exited or was killed", header)

    def _open_next(self, sender: int) -> bool:
        """Take the next message from `sender` out of the mailbox, if there is one."""
        box, fd = self._box(sender, self._me), self._arena.fd
        place = _place(box, self._opened[sender])
        if os.pread(fd, 1, place) != b"\1":
            return False
        envelope = _Envelope(*_ENVELOPE.unpack(os.pread(fd, _ENVELOPE.size, place + 1)))
        receive = next((r for r in self._waiting if r.tag == envelope.tag and r.sender in (sender, None)), None)
        if receive is None:
            self._early.append((sender, envelope, data := bytearray(envelope.length)))
            self._copy(os.preadv, memoryview(data), box + envelope.start)
        else:
            self._waiting.remove(receive)
            if self._accept(receive, sender, envelope):
                self._copy(os.preadv, _bytes_of(receive.target), box + envelope.start)
        if (spare := min(envelope.length, envelope.start + envelope.length - _KEPT_BYTES)) > 0:
            stop = box + envelope.start + envelope.length
            libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(stop - spare), ctypes.c_int64(spare))
        os.pwrite(fd, b"\0", place)
        self._opened[sender] += 1
        self._ring(sender)
        return True

    def _accept(self, receive: Receive, sender: int, envelope: _Envelope) -> bool:
        """End `receive` with this message. Returns whether that fits its target."""
        if receive.sender is None:
            self._note_posted(sender)
        receive.sender, receive.is_done = sender, True
        if envelope.contents != (wanted := _describe(receive.target)):
            ranks = [self._channel.ranks[member] for member in (sender, self._me)]
            sides = [f"send of {envelope.contents.decode().strip()}", f"recv of {wanted.decode().strip()}"]
            receive.error = mismatch(ranks, sides)
        return receive.error is None

    def _note_posted(self, sender: int) -> None:
        self._posted[sender] += 1
        os.pwrite(self._arena.fd, self._posted[sender].to_bytes(8, "little"), self._box(sender, self._me))
        self._ring(sender)

    def _still_unread(self, receiver: int) -> deque[_Envelope]:
        with self._lock:
            unread, box = self._unread[receiver], self._box(self._me, receiver)
            while unread and os.pread(self._arena.fd, 1, _place(box, self._sent[receiver] - len(unread))) == b"\0":
                unread.popleft()
            return unread

    def _box(self, sender: int, receiver: int) -> int:
        """Where their mailbox starts in the file."""
        return (1 + sender * self._channel.size + receiver) * _MAILBOX_BYTES

    def _copy(self, move: Callable[[int, list[memoryview], int], int], data: memoryview, start: int) -> None:
        done = 0
        while done < len(data):  # Linux moves at most 2 GiB in a call
            done += move(self._arena.fd, [data[done:]], start + done)

    def _ring(self, member: int) -> None:
        """Wake a member that waits. Rings that it has not heard yet do not add up."""
        libc.sem_trywait(bell := self._arena.bell(member))
        libc.sem_post(bell)


def _place(box: int, number: int) -> int:
    """Where the envelope of that message lies."""
    return box + (1 + number % _ENVELOPES) * _ENVELOPE_BYTES
