"""Picks the channels for each group of torch.distributed."""

from __future__ import annotations

import atexit
import hashlib
import os
import socket
import sys
import warnings
from datetime import timedelta
from typing import Any, Sequence

import torch
import torch.distributed as dist

from ..compat_distributed import backend_for, default_store, timeout_of
from ..errors import ShardValueError
from .channel import Channel, exchange_values
from .companion import CompanionChannel, try_gloo
from .cores import can_spin, usable_cores
from .departures import Departures
from .distributed import DistributedChannel, let_gloo_finish
from .gpus import take_gpu
from .joining import DEFAULT_TIMEOUT, wished_backend
from .meeting import Meeting, prefixed
from .nccl import NcclChannel


class Connector:
    """Makes channels over the default process group. Arguments left out follow it and the environment."""

    def __init__(
        self, shm: bool | None = None, timeout: float | None = None, departures: Departures | None = None
    ) -> None:
        self.world: Any = dist.group.WORLD
        self._wish = wished_backend() if shm is None else ""
        self._shm = self._wish != "gloo" if shm is None else shm
        self.timeout = timeout or timeout_of(self.world) or DEFAULT_TIMEOUT
        self.departures = departures
        self._warned = False
        self._has_own_gpu = None if departures is None else True  # None until the replicas have compared theirs
        self._gloo_fails = False
        atexit.unregister(let_gloo_finish)
        atexit.register(let_gloo_finish)

    def __call__(self, ranks: tuple[int, ...]) -> tuple[Channel, Channel] | None:
        """A member's channels for CPU tensors and for others. Every replica calls this, member or not."""
        if len(ranks) == dist.get_world_size() and ranks == tuple(sorted(ranks)):
            return self.over(self.world, ranks)
        member = dist.get_rank() in ranks
        if len(ranks) == 1:
            return (Channel(ranks, 0),) * 2 if member else None
        # Our own waits end sooner; this one also covers connecting.
        process_group = dist.new_group(sorted(ranks), timeout=timedelta(seconds=self.timeout + 30))
        return self.over(process_group, ranks) if member else None

    def over(self, process_group: Any, ranks: tuple[int, ...]) -> tuple[Channel, Channel]:
        """The channels over an existing process group. Its members call this."""
        name = str(dist.get_backend(process_group))
        options = (process_group, ranks, self.timeout, self.departures)
        lacks_gloo = name == "nccl" or backend_for(process_group, "cpu") is None  # the default on a GPU host
        has_nccl = lacks_gloo or (torch.cuda.is_available() and ("nccl" in name or name == "undefined"))
        if self._wish == "nccl" and not has_nccl and process_group is self.world:
            raise ShardValueError(
                f"POPTORCH_SHARD_BACKEND=nccl, but torch.distributed was started with {name!r}; pass "
                '"cpu:gloo,cuda:nccl" or "nccl" to init_process_group, or unset the variable'
            )
        if has_nccl and self._has_own_gpu is None and len(ranks) == dist.get_world_size() and torch.cuda.is_available():
            bound = getattr(process_group, "bound_device_id", None)
            self._has_own_gpu = take_gpu(self._meet(process_group), "nccl" * (self._wish == "nccl"), bound)
        gloo = self._companion(process_group, ranks) if lacks_gloo else DistributedChannel(*options)
        if gloo is None:
            return (NcclChannel(*options),) * 2
        # Members vote even on what they do not want, since their environments may differ.
        is_linux, host = sys.platform == "linux", [socket.gethostname(), os.environ.get("GROUP_RANK")]
        is_tcp = (
            is_linux
            and (lacks_gloo or "gloo" in name or name == "undefined")
            and os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") == "TCP"
        )
        wishes, tcp, hosts, cores = zip(*exchange_values(gloo, [self._shm and is_linux, is_tcp, host, usable_cores()]))
        if all(tcp):
            gloo.make_room()
        for_cpu = (self._shared_memory(gloo, hosts, cores) if all(wishes) else None) or gloo
        device = NcclChannel(*options) if has_nccl and self._has_own_gpu is not False else gloo
        if device is not for_cpu:
            device.host = for_cpu
        return for_cpu, device

    def _meet(self, process_group: Any) -> Meeting:
        members = [dist.get_global_rank(process_group, i) for i in range(process_group.size())]
        store = prefixed(hashlib.blake2b(repr(members).encode(), digest_size=8).hexdigest(), default_store())
        return Meeting(store, members.index(dist.get_rank()), len(members), self.timeout)

    def _companion(self, process_group: Any, ranks: tuple[int, ...]) -> DistributedChannel | None:
        """gloo for a process group that has none, if that can connect."""
        meeting = self._meet(process_group)
        if any(meeting.gather(self._gloo_fails)):
            return None
        if (failure := try_gloo(meeting)) is None:
            return CompanionChannel(process_group, ranks, self.timeout, self.departures, meeting)
        self._gloo_fails = True
        if meeting.rank == 0:
            warnings.warn(
                f"gloo cannot connect on replica {dist.get_global_rank(process_group, failure[0])} ({failure[1]}), so "
                "CPU tensors go through NCCL, and each collective waits for the GPU. Set GLOO_SOCKET_IFNAME to "
                "the network interface that joins the hosts.",
                RuntimeWarning,
                stacklevel=1,
            )
        return None

    def _shared_memory(self, gloo: DistributedChannel, hosts: Sequence[Any], cores: Sequence[Any]) -> Channel | None:
        from .shm.arena import attach  # these load libc's semaphores, which only Linux has
        from .shm.barrier import BarrierOfThisCpu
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
        return ShmChannel(
            BarrierOfThisCpu(arena, gloo.ranks, gloo.rank, self.timeout, can_spin(cores)), self.departures
        )
