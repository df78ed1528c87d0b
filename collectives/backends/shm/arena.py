"""The nameless shared memory of one group: its layout, and how members come to map it. Linux only.

    | token, reason for breaking | n counts | n wanted counts | n x n semaphores | 4 x n headers | 2 x n slots |

The file of one of torch's process groups also has the messages of `mailboxes.py`, behind all that.

Rounds take the slots in a cycle of four phases. Two members write to these:

    phase      0   1   2   3
    member 0   0   2   1   3
    member 1   1   3   0   2

Two halves that alternate are enough: whoever writes round k + 2 has passed barrier k + 1, which nobody reaches before
reading round k. Trading places means that a member writes where it has last read. Its core's cache then owns that
memory already, which nearly halves the time of a transfer that fits there.

A member holds a lock on its own byte of the file, which the kernel drops when it dies. That shows death
where a process id (zombies, other namespaces) or a socket (forked children) would not.
"""

from __future__ import annotations

import array
import ctypes
import fcntl
import mmap
import os
import socket
import struct
import weakref
from typing import Any, Callable, List

import torch

from ..channel import HEADER_BYTES

SLOT_BYTES = 512 << 10
PHASES = range(4)
REASON = slice(64, 1024)
_TOKEN = slice(0, 16)
_SEMAPHORE_BYTES = 64  # a cache line each
_COUNT_BYTES = 128  # a pair of lines each, since CPUs fetch those together
_HANDSHAKE_SECONDS = 60.0

libc = ctypes.CDLL(None, use_errno=True)

Exchange = Callable[[Any], List[Any]]  # gives every member each member's JSON value


class Arena:
    """Maps the file `fd`, which it owns from here on, as member `rank` of `size`."""

    def __init__(self, fd: int, size: int, rank: int) -> None:
        # Closing any descriptor of the file drops the lock, so none is closed while the arena is in use.
        weakref.finalize(self, os.close, fd).atexit = False
        self.fd, self._size = fd, size
        self._wanted = REASON.stop + size * _COUNT_BYTES
        self._semaphores = self._wanted + size * _COUNT_BYTES
        self._headers = self._semaphores + size * size * _SEMAPHORE_BYTES
        end = self._headers + len(PHASES) * size * HEADER_BYTES
        self._slots = end + -end % mmap.PAGESIZE
        total = self._slots + 2 * size * SLOT_BYTES
        # Claim the pages now: on a full system a later first write would die of SIGBUS.
        os.posix_fallocate(fd, 0, total)
        self.memory = mmap.mmap(fd, total)
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        with torch.inference_mode(False):
            self._data = torch.frombuffer(self.memory, dtype=torch.uint8)

    def counts(self) -> memoryview:
        """By member, how many rounds it has written."""
        return memoryview(self.memory)[REASON.stop : self._wanted].cast("Q")[:: _COUNT_BYTES // 8]

    def count_address(self, member: int) -> ctypes.c_void_p:
        """Where that count lies."""
        return ctypes.c_void_p(self._data.data_ptr() + REASON.stop + member * _COUNT_BYTES)

    def wanted(self, member: int) -> memoryview:
        """The last even and the last odd count of `member` for which a peer went to sleep."""
        return memoryview(self.memory)[self._wanted + member * _COUNT_BYTES :][:16].cast("Q")

    def semaphore(self, sender: int, receiver: int) -> ctypes.c_void_p:
        """What `sender` posts to when it has written a round."""
        offset = self._semaphores + (receiver * self._size + sender) * _SEMAPHORE_BYTES
        return ctypes.c_void_p(self._data.data_ptr() + offset)

    def bell(self, member: int) -> ctypes.c_void_p:
        """What others post to when a mailbox of `member` has changed. No barrier uses this semaphore."""
        return self.semaphore(member, member)

    def header(self, phase: int, member: int) -> slice:
        """Where in `memory` a member's header lies."""
        start = self._headers + (phase * self._size + member) * HEADER_BYTES
        return slice(start, start + HEADER_BYTES)

    def slot(self, phase: int, member: int, dtype: torch.dtype) -> torch.Tensor:
        """The flat memory that a member writes its data to."""
        start = self._slot_start(phase, member)
        return self._data[start : start + SLOT_BYTES].view(dtype)

    def address(self, phase: int, member: int) -> int:
        """Where that memory starts."""
        return self._data.data_ptr() + self._slot_start(phase, member)

    def _slot_start(self, phase: int, member: int) -> int:
        place = member if phase < 2 else self._size - 1 - member
        return self._slots + (phase % 2 * self._size + place) * SLOT_BYTES

    def is_alive(self, member: int) -> bool:
        """Whether a peer still holds its lock."""
        try:
            fcntl.lockf(self.fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, member)
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(self.fd, fcntl.LOCK_UN, 1, member)
        return False


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _is_own_user(link: socket.socket) -> bool:
    _pid, uid, _gid = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


class _Handshake:
    """The first member passes the file to the others over an abstract socket, which crosses namespaces."""

    def __init__(self, size: int, rank: int) -> None:
        self.size, self.rank = size, rank
        self.arena: Arena | None = None
        self.link: socket.socket | None = None

    def close(self) -> None:
        if self.link is not None:
            self.link.close()

    def offer(self, _: None) -> list[str] | None:
        self.link = socket.socket(socket.AF_UNIX)
        self.link.settimeout(_HANDSHAKE_SECONDS)
        if self.rank:
            return None
        fd = _checked(libc.memfd_create(b"poptorch_shard", 1))  # MFD_CLOEXEC
        self.arena = Arena(fd, self.size, 0)
        os.fchmod(fd, 0o600)
        for sender in range(self.size):
            for receiver in range(self.size):
                _checked(libc.sem_init(self.arena.semaphore(sender, receiver), 1, 0))
        self.arena.memory[_TOKEN] = token = os.urandom(16)
        name = f"\0poptorch_shard-{os.urandom(16).hex()}"
        self.link.bind(name)
        self.link.listen(self.size + 16)
        return [name, token.hex()]

    def connect(self, offer: list[str]) -> str:
        assert self.link is not None
        if self.rank:
            self.link.connect(offer[0])
        return offer[1]

    def hand_over(self, token: str) -> None:
        assert self.link is not None
        if self.arena is None:
            _, ancillary, _, _ = self.link.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
            if not ancillary:
                raise OSError("the first member did not pass the arena")
            self.arena = Arena(array.array("i", ancillary[0][2])[0], self.size, self.rank)
            if self.arena.memory[_TOKEN].hex() != token:
                raise OSError("the memory received is not the first member's arena")
            return
        served, rights = 1, [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [self.arena.fd]))]
        while served < self.size:
            with self.link.accept()[0] as peer:
                if _is_own_user(peer):  # abstract sockets have no file permissions
                    peer.sendmsg([b"a"], rights)
                    served += 1


def attach(size: int, rank: int, exchange: Exchange) -> Arena | tuple[int, str]:
    """Map one arena on all members; or return, on all of them, the first member that failed and why."""
    handshake, first = _Handshake(size, rank), None
    steps: list[Callable[[Any], Any]] = [handshake.offer, handshake.connect, handshake.hand_over]
    try:
        for step in steps:
            try:
                vote = [step(first), None]
            except (OSError, AttributeError) as error:  # AttributeError: a libc without memfd_create
                vote = [None, str(error)]
                handshake.close()  # frees peers that wait for the file
            votes = exchange(vote)
            for member, (_, problem) in enumerate(votes):
                if problem is not None:
                    return member, problem
            first = votes[0][0]
    finally:
        handshake.close()
    assert handshake.arena is not None
    return handshake.arena
