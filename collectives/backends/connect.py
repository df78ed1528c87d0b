"""Joins torch.distributed, and picks the channels for each of its groups."""

from __future__ import annotations

import atexit
import os
import socket
import sys
import time
import warnings
from collections import Counter
from datetime import timedelta
from typing import Any, Sequence

import torch
import torch.distributed as dist

from ..compat import cpu_backend, timeout_of
from ..errors import ReplicaTimeoutError, ShardValueError
from .channel import Channel, exchange_values
from .departures import Departures
from .distributed import DistributedChannel
from .nccl import NcclChannel

DEFAULT_TIMEOUT = 600.0


def init_process_group(nccl: bool, timeout: float, **options: Any) -> None:
    """Start torch.distributed with gloo for CPU tensors and, if asked, NCCL for CUDA ones."""
    both = None if torch.__version__.startswith("2.0.") else "cpu:gloo,cuda:nccl"
    dist.init_process_group(both if nccl else "gloo", timeout=timedelta(seconds=timeout), **options)


def under_torchrun() -> bool:
    """Whether the environment says how to join other replicas."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def join_torchrun() -> None:
    """Start torch.distributed from torchrun's variables, with NCCL if each local replica can have a GPU."""
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    nccl = not _gloo_only() and dist.is_nccl_available() and torch.cuda.device_count() >= local_size
    if nccl:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    meeting = dist.rendezvous("env://", timeout=timedelta(seconds=DEFAULT_TIMEOUT))  # type: ignore[attr-defined]
    store, rank, size = next(meeting)
    init_process_group(nccl, DEFAULT_TIMEOUT, store=unused_part(store, rank, size), rank=rank, world_size=size)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _prefixed(name: str, store: Any) -> Any:
    return dist.PrefixStore(name, store)  # type: ignore[attr-defined]


def unused_part(store: Any, rank: int, size: int, timeout: float = DEFAULT_TIMEOUT) -> Any:
    """A part of `store` that all replicas agree on, and that none has used before.

    torchrun keeps its store when it restarts the replicas, with the addresses of the dead ones. Its count of restarts
    may differ between hosts, so each replica draws a ticket, and replica 0 answers all tickets with a new name.
    """
    store = _prefixed("poptorch_shard", store)
    if rank:
        name = store.get(f"ticket {store.add('tickets', 1)}").decode()
        store.add(name, 1)
        return _prefixed(name, store)
    name, answered, start = os.urandom(8).hex(), 0, time.monotonic()
    while (joined := store.add(name, 0) + 1) < size:
        if time.monotonic() - start > timeout:
            raise ReplicaTimeoutError(
                f"only {joined} of {size} replicas joined in {timeout:g} s; all must make the first call that needs "
                "the others, such as world() or building a mesh"
            )
        for ticket in range(answered + 1, store.add("tickets", 0) + 1):
            store.set(f"ticket {ticket}", name)
            answered = ticket
        time.sleep(0.01)
    return _prefixed(name, store)


def _gloo_only() -> bool:
    value = os.environ.get("POPTORCH_SHARD_BACKEND", "")
    if value not in ("", "shm", "nccl", "gloo"):
        raise ShardValueError(f"POPTORCH_SHARD_BACKEND={value} is unknown; set it to gloo, or unset it")
    return value == "gloo"


def usable_cores() -> list[int]:
    """The cores that this process may run on."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _let_gloo_finish() -> None:
    # gloo's threads free a finished call's tensors a moment later, which takes the GIL. If the
    # interpreter is exiting by then, the process aborts.
    time.sleep(0.05)


class Connector:
    """Makes channels over the default process group. Arguments left out follow it and the environment."""

    def __init__(
        self, shm: bool | None = None, timeout: float | None = None, departures: Departures | None = None
    ) -> None:
        self.world: Any = dist.group.WORLD
        self._shm = not _gloo_only() if shm is None else shm
        self._timeout = timeout or timeout_of(self.world) or DEFAULT_TIMEOUT
        self._departures = departures
        self._warned = False
        self._nccl_groups: Counter[tuple[int, ...]] = Counter()
        if departures is None:  # a pool's replicas skip the interpreter's exit
            atexit.unregister(_let_gloo_finish)
            atexit.register(_let_gloo_finish)

    def __call__(self, ranks: tuple[int, ...]) -> tuple[Channel, Channel] | None:
        """A member's channels for CPU tensors and for others. Every replica calls this, member or not."""
        if len(ranks) == dist.get_world_size() and ranks == tuple(sorted(ranks)):
            return self.over(self.world, ranks)
        member = dist.get_rank() in ranks
        if len(ranks) == 1:
            return (Channel(ranks, 0),) * 2 if member else None
        # Our own waits end sooner; this one also covers connecting.
        process_group = dist.new_group(sorted(ranks), timeout=timedelta(seconds=self._timeout + 30))
        return self.over(process_group, ranks) if member else None

    def over(self, process_group: Any, ranks: tuple[int, ...]) -> tuple[Channel, Channel]:
        """The channels over an existing process group. Its members call this."""
        name = str(dist.get_backend(process_group))
        options = (process_group, ranks, self._timeout, self._departures)
        if name == "nccl" or cpu_backend(process_group) is None:  # the default on a GPU host is NCCL alone
            alone = NcclChannel(*options)
            self._nccl_groups[ranks] += 1
            alone.start_log(str(self._nccl_groups[ranks]))
            return alone, alone
        gloo = DistributedChannel(*options)
        nccl = torch.cuda.is_available() and ("nccl" in name or name == "undefined")
        device = NcclChannel(*options) if nccl else gloo
        # Members vote on shared memory even when they do not want it, since their environments may differ.
        host = [socket.gethostname(), os.environ.get("GROUP_RANK")]
        mine = [self._shm and sys.platform == "linux", host, usable_cores(), os.urandom(8).hex()]
        wishes, hosts, cores, tokens = zip(*exchange_values(gloo, mine))
        for channel in (gloo, device):
            channel.start_log(tokens[0])
        shared = self._shared_memory(gloo, hosts, set().union(*cores)) if all(wishes) else None
        return shared or gloo, device

    def _shared_memory(self, gloo: DistributedChannel, hosts: Sequence[Any], cores: set[int]) -> Channel | None:
        from .shm.arena import attach  # these load libc's semaphores, which only Linux has
        from .shm.barrier import Barrier
        from .shm.channel import ShmChannel

        arena = attach(gloo.size, gloo.rank, lambda value: exchange_values(gloo, value))
        if isinstance(arena, tuple):
            if gloo.rank == 0 and not self._warned and all(host == hosts[0] for host in hosts):
                self._warned = True
                warnings.warn(
                    f"replica {gloo.ranks[arena[0]]} cannot use shared memory ({arena[1]}), so its group "
                    "falls back to the slower gloo. Set POPTORCH_SHARD_BACKEND=gloo to choose that outright.",
                    RuntimeWarning,
                    stacklevel=1,
                )
            return None
        spin = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size())) <= len(cores)
        return ShmChannel(Barrier(arena, gloo.ranks, gloo.rank, self._timeout, spin), self._departures)
