"""Which replicas the calling code runs among."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import Counter
from typing import Any, Callable, Optional, Tuple

import torch.distributed as dist

from .backends.channel import FORKED, Channel
from .backends.connect import Connector
from .backends.joining import join, launched_as
from .errors import ShardError

Ranks = Tuple[int, ...]
Channels = Tuple[Channel, Channel]  # for CPU tensors, and for others
Connect = Callable[[Ranks], Optional[Channels]]

HOW_TO_START = "start them with ps.run_replicas(fn, {n}) or with torchrun --nproc-per-node {n}"

# Simulated replicas each have their own list. Elsewhere it is shared, since backward may use other threads.
_process_recorders: list[Any] = []


class Runtime:
    """One replica's view of its run: its rank, and the channels that it has opened."""

    def __init__(self, rank: int, size: int, connect: Connect, recorders: list[Any] | None = None) -> None:
        self.rank, self.size, self.connect = rank, size, connect
        self.name = f"{rank} of {size}"
        self.recorders = _process_recorders if recorders is None else recorders
        self.groups: dict[Any, Any] = {}  # by replication_factor or partition
        self.opened: dict[Ranks, Channels | None] = {}
        self.channels: list[Channel] = []
        self.state: dict[str, Any] = {}  # what higher layers keep for each replica, simulated or not
        self.adopted: dict[tuple[Any, Ranks | None], Any] = {}  # by torch process group and order
        self.process_groups: weakref.WeakSet[Any] = weakref.WeakSet()  # those of torch with the back end "shm"
        self._made: Counter[str] = Counter()
        self._pid = os.getpid()

    def open(self, ranks: Ranks) -> Channels | None:
        """The channels of the group `ranks`, or None for other replicas. Connects at the first call."""
        if ranks not in self.opened:
            if self.size > 1 and os.getpid() != self._pid:
                raise ShardError(FORKED)
            self.opened[ranks] = None  # counts as begun while it waits for peers
            try:
                self.opened[ranks] = self.keep(self.connect(ranks))
            except BaseException:
                del self.opened[ranks]
                raise
        return self.opened[ranks]

    def keep(self, channels: Channels | None) -> Channels | None:
        """Count `channels` among this replica's."""
        for channel in dict.fromkeys(channels or ()):
            self._made[channel.key] += 1
            if self._made[channel.key] > 1:
                channel.key += f" number {self._made[channel.key]}"
            self.channels.append(channel)
        return channels

    def calls(self) -> dict[str, int]:
        """How many calls this replica has made on each channel; -1 where that is broken."""
        calls = {c.key: -1 if c.broken else c.calls for c in list(self.channels) if c.size > 1}
        for process_group in list(self.process_groups):
            calls.update(process_group.calls())
        return {**calls, "the making of a group": len(self.opened)}


class _Thread(threading.local):
    runtime: Runtime | None = None
    alone: Callable[[], object] | None = None  # gives the group that stands in for all others, if one does


thread = _Thread()  # set in a simulated replica
simulations: list[object] = []  # those that are running
ALONE = Runtime(0, 1, lambda ranks: (Channel(ranks, 0),) * 2)
_process: Runtime | None = None
_default_group: object = None


def is_tracing() -> bool:
    """Whether PopTorch is tracing a model. Importing poptorch to ask would fail without an enabled SDK."""
    poptorch = sys.modules.get("poptorch")
    return poptorch is not None and bool(poptorch.isRunningOnIpu())


def install(connector: Connector) -> Runtime:
    """Make this process a replica of torch.distributed's default group."""
    global _process, _default_group
    if _process is not None:  # its groups point back at it, so their sockets would wait for a full collection
        for held in (_process.groups, _process.adopted, _process.opened, _process.channels):
            held.clear()
    _process, _default_group = Runtime(dist.get_rank(), dist.get_world_size(), connector), connector.world
    return _process


def current() -> Runtime:
    """The calling replica's runtime; `ALONE` if no replicas are running."""
    runtime = thread.runtime
    if runtime is not None:
        return runtime
    if simulations and threading.current_thread() is not threading.main_thread():
        raise ShardError("a thread that a simulated replica starts belongs to no replica; pass it the Group")
    if _process is not None and dist.group.WORLD is _default_group:
        return _process
    if dist.is_available():
        if _process is None and not dist.is_initialized() and (place := launched_as()) is not None:
            join(*place)
        if dist.is_initialized():
            return install(Connector())
    return ALONE


def process_runtime() -> Runtime | None:
    """This process's runtime, if it has one already. Unlike `current()`, this never waits for other replicas."""
    return _process if _process is not None and dist.group.WORLD is _default_group else None


def is_connected() -> bool:
    """Whether the caller is a replica that has met the others. Unlike `current()`, this never waits for them."""
    runtime = thread.runtime or process_runtime()
    return runtime is not None and runtime.size in runtime.groups


def is_replicas_thread() -> bool:
    """Whether this is the thread on which a replica makes its calls, and not one that it has started."""
    return thread.runtime is not None or threading.current_thread() is threading.main_thread()


def note_failed_step(ranks: Ranks) -> None:
    """Tell the channels among `ranks` that this replica dropped out of a step, so its next call may be wrong."""
    for channel in current().channels:
        if set(channel.ranks) <= set(ranks):
            channel.step_failed()


def recorders() -> list[Any]:
    """The open `record()` lists. Unlike `current()`, this never waits for other replicas."""
    return (thread.runtime or ALONE).recorders
