"""The interface of a back end: a channel carries one group's collectives."""

from __future__ import annotations

import hashlib
import json
import os
import weakref
from functools import lru_cache
from typing import Any, Callable, Iterable, NoReturn, Optional, Tuple

import torch
from torch import Tensor

from ..cuts import Cut
from ..errors import (
    ReplicaLostError,
    ReplicaMismatchError,
    ReplicaTimeoutError,
    ShardError,
    ShardValueError,
    name_replicas,
)
from ..pairs import ALL_REDUCE, Collective
from .transfer import Transfer, plan_transfer

Pending = Callable[[], Tensor]  # call it once, to wait for the result

# Two functions. One tells whether an input is just like an earlier one. The other runs that call again, given the
# channel, a contiguous input and `out`, or returns None where it does not apply.
Shortcut = Tuple[Callable[[Tensor], bool], Callable[[Any, Tensor, Optional[Tensor]], Optional[Tensor]]]
NO_SHORTCUT: Shortcut = (lambda _: False, lambda *_: None)

STACK = Collective("all_gather", join=Cut())
NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")
HEADER_BYTES = 256
NO_VALUES = ", without values (meta or fake)"  # ends the header of a call that only works out its result's shape
POLL_SECONDS = 0.1  # how often a waiting replica checks that its peers are alive


class Channel:
    """Carries collectives between `ranks`, of which this replica is number `rank`.

    A back end implements `_run`. The base class is the channel of a group of one.
    """

    name = "local"
    overlaps = False  # whether a transfer can go on beside work
    room = 0  # the most bytes for each peer that a transfer sends without first waiting for them

    def __init__(self, ranks: tuple[int, ...], rank: int) -> None:
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)
        self.key = f"{self.name}{ranks}"  # names this channel alike on all members
        self.calls = 0
        self.meetings = 0  # those of the calls that only wait
        self.broken: ShardError | None = None
        self.latest: dict[Collective, Shortcut] = {}  # what `run_again` last took
        self.failed_steps = 0
        self._turn = [True]  # a lock that never waits: a call pops this and puts it back, in a third of a Lock's time
        if self.size > 1:
            _shared_channels.add(self)

    def _run(self, transfer: Transfer, x: Tensor, out: Tensor | None) -> Tensor:
        """The collective's result, in `out` or in new contiguous memory. Autograd is not recording.

        It must raise `mismatch(...)` on all members unless they have the same `_header(transfer)`.
        `out` is contiguous. It shares no memory with `x`, except that it may be `x` in an all-reduce. On shared memory,
        torch's process groups also pass `x` itself to a broadcast, and to a gather an `out` that has `x` in its place.
        """
        return transfer.combine(transfer.outgoing(x, 0), x.new_empty(transfer.shape) if out is None else out)

    def run(self, transfer: Transfer, x: Tensor, out: Tensor | None = None, action: Any = None) -> Any:
        """Run a collective and wait for its result. With `action`, run that in place of `_run`."""
        self.check_usable()
        try:
            self._turn.pop()
        except IndexError:
            raise ShardError(
                f"another thread is in a collective on the group of {name_replicas(self.ranks)}; "
                "call a group's collectives from one thread at a time"
            ) from None
        try:
            self.calls += 1
            return (action or self._run)(transfer, x, out)
        except BaseException as error:
            self._interrupted(error)
            raise
        finally:
            self._turn.append(True)

    def run_again(self, collective: Collective, x: Tensor, out: Tensor | None) -> Tensor | None:
        """Run a call that has run before, if the back end has a faster way for it. `out` may be anything."""
        return None

    def start(self, transfer: Transfer, x: Tensor, out: Tensor | None) -> Pending:
        """Begin a collective, on a back end that `overlaps`."""
        raise NotImplementedError

    def meet(self, what: str) -> None:
        """Take a collective's turn without data, and raise unless all members give `what`."""
        self.meetings += 1
        self.run(turn(what, self.size, self.rank), NOTHING, None, self._compare)

    def refuse(self, what: str, error: ShardError) -> NoReturn:
        """Raise `error`, which perhaps only this member has found, in such a way that no member is left waiting.

        If the others went ahead, or found something else, all raise a `ReplicaMismatchError` instead.
        """
        error.args = (f"{what}: {error}",)
        try:
            self.meet(str(error))
        except ShardValueError as disagreement:
            raise disagreement from error
        except ShardError:
            pass  # the others have left, which says less than `error` does
        raise error

    def check_usable(self) -> None:
        """Raise if the channel has been abandoned."""
        if self.broken is not None:
            raise type(self.broken)(f"the group of {name_replicas(self.ranks)} is unusable: {self.broken}")

    def _compare(self, transfer: Transfer, x: Tensor, out: None) -> None:
        self._run(transfer, x, out)

    def step_failed(self) -> None:
        """Note that this replica dropped out of a training step, so its next call may meet the wrong one."""
        self.failed_steps += 1

    def abandon(self, error: ShardError) -> None:
        """Fail all later calls with `error`."""
        self.broken = self.broken or error

    def _header(self, transfer: Transfer) -> str:
        failed = self.failed_steps
        return f"{transfer.header}, after {failed} failed training step(s)" if failed else transfer.header

    def _interrupted(self, error: BaseException) -> None:
        if isinstance(error, ReplicaLostError):
            self.abandon(type(error)(*error.args))
        elif not isinstance(error, ReplicaMismatchError) and self.size > 1:  # all members see a mismatch
            who = self.ranks[self.rank]
            self.abandon(ReplicaLostError(f"replica {who} left a collective unfinished, with {error!r}"))


@lru_cache(maxsize=4096)
def turn(header: str, members: int, rank: int) -> Transfer:
    """A transfer of `NOTHING`."""
    transfer = Transfer(ALL_REDUCE, (0,), torch.uint8, members, rank)
    transfer.header = header
    return transfer


def exchange_values(channel: Channel, value: Any) -> list[Any]:
    """Every member's small JSON `value`. Their lengths may differ."""
    data = json.dumps(value).encode()

    def gather(payload: bytes, length: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(payload[:length].ljust(length)), dtype=torch.uint8)
        transfer = plan_transfer(STACK, (length,), torch.uint8, channel.size, channel.rank)
        return [bytes(row) for row in channel.run(transfer, mine).tolist()]

    rows = gather(len(data).to_bytes(4, "little") + data, 64)
    longest = max(int.from_bytes(row[:4], "little") for row in rows)
    return [json.loads(row) for row in (gather(data, longest) if longest > 60 else [r[4:] for r in rows])]


def lost(rank: int, how: str, header: str) -> ReplicaLostError:
    """The error for a peer that will never arrive."""
    return ReplicaLostError(
        f"replica {rank} {how} while others wait for it in {header}. Every member must make the same "
        "collective calls, those of the backward pass included."
    )


def timed_out(missing: Iterable[int], seconds: float, header: str) -> ReplicaTimeoutError:
    """The error for peers that have not arrived yet."""
    return ReplicaTimeoutError(
        f"timed out after {seconds:g} s waiting for {name_replicas(missing)} in {header}. If that is only "
        "slowness, raise the timeout; otherwise check that all replicas make the same calls in one order."
    )


@lru_cache(maxsize=4096)
def encode_header(header: str) -> bytes:
    """A header of fixed length. The digest tells apart those that are cut short."""
    data = header.encode()
    return data[: HEADER_BYTES - 16].ljust(HEADER_BYTES - 16) + hashlib.blake2b(data, digest_size=16).digest()


def decode_header(data: bytes) -> str:
    """The readable part of an encoded header."""
    text = data[:-16].decode(errors="replace")
    return text.rstrip() if text.endswith(" ") else f"{text}... (digest {data[-4:].hex()})"


FORKED = "this process is a fork of a replica (a DataLoader worker?); call collectives in the replica itself"
_shared_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _disown_channels() -> None:
    # A child's call would pass as its parent's. Not `abandon`, which would tell the parent's peers.
    for channel in _shared_channels:
        channel.broken = ShardError(FORKED)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_channels)
