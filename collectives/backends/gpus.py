"""Which GPU each replica takes, whether NCCL can serve them, and waiting for a GPU's queue."""

from __future__ import annotations

import os
import socket
import sys
import time
import warnings
from collections import Counter
from typing import NamedTuple, Sequence

import torch
import torch.distributed as dist

from ..compat import gpu_identity
from ..errors import ShardValueError, name_replicas
from .meeting import Meeting


class Seat(NamedTuple):
    """What a replica knows of its own place."""

    host: str
    gpus: Sequence[str]  # the identities of those that it sees, by index
    current: int | None  # its current GPU, if it has used CUDA
    local_rank: int | None  # as its launcher says
    wish: str = ""  # its POPTORCH_SHARD_BACKEND
    has_nccl: bool = True


def take_gpu(meeting: Meeting, wish: str, bound: torch.device | None = None) -> bool:
    """Select this replica's GPU. Returns whether NCCL can serve all replicas, who all call this.

    `bound` is the device that the user gave to `init_process_group`, if any.
    """
    seats = [Seat(*seat) for seat in meeting.gather(_own_seat(wish, bound))]
    indices = choose_gpus(seats)
    problem, wishes = why_no_nccl(seats, indices), {seat.wish for seat in seats}
    if problem is not None and "nccl" in wishes:
        raise ShardValueError(
            f"POPTORCH_SHARD_BACKEND=nccl, but {problem}; give each replica a GPU of its own, or unset the variable"
        )
    is_chosen = wishes != {""} or bool(os.environ.get("POPTORCH_SHARD_BACKEND"))
    if problem is not None and meeting.rank == 0 and not is_chosen and any(seat.gpus for seat in seats):
        warnings.warn(
            f"NCCL cannot be used, because {problem}. CUDA tensors will go through the host, which is much slower. "
            "Give each replica a GPU of its own, or set POPTORCH_SHARD_BACKEND=shm if the job is meant for CPUs.",
            RuntimeWarning,
            stacklevel=1,
        )
    index = indices[meeting.rank]
    if index is not None and (index or problem is None):  # selecting opens a context, which a CPU job does not need
        torch.cuda.set_device(index)
    if index is not None and problem is None:
        os.environ.setdefault("LOCAL_RANK", str(index))  # srun sets none, and transformers would then select GPU 0
    return problem is None


def _own_seat(wish: str, bound: torch.device | None) -> Seat:
    count = torch.cuda.device_count() if wish in ("", "nccl") and torch.cuda.is_available() else 0
    current = torch.cuda.current_device() if count and torch.cuda.is_initialized() else None
    local = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", ""))
    return Seat(
        socket.gethostname(),
        [gpu_identity(index) for index in range(count)],  # this starts CUDA, so it comes after `current`
        current if bound is None else bound.index,
        int(local) if local.isdecimal() else None,
        wish,
        dist.is_nccl_available(),
    )


def choose_gpus(seats: Sequence[Seat]) -> list[int | None]:
    """The index of each replica's GPU among those that it sees: the one that it has set, else that of its local rank.

    A replica is on GPU 0 also if it has set none. So that counts as its choice only where no other wants the same.
    """
    by_host: dict[str, list[int]] = {}
    for rank, seat in enumerate(seats):
        if seat.gpus:
            by_host.setdefault(seat.host, []).append(rank)
    chosen: list[int | None] = [None] * len(seats)
    for ranks in by_host.values():
        here = [seats[rank] for rank in ranks]
        told = [seat.local_rank for seat in here if seat.local_rank is not None]
        local_ranks = told if len(set(told)) == len(here) else range(len(here))
        by_rank = [local % len(seat.gpus) for seat, local in zip(here, local_ranks)]
        wanted = [index if seat.current is None else seat.current for seat, index in zip(here, by_rank)]
        demand = Counter(seat.gpus[index] for seat, index in zip(here, wanted))
        for rank, seat, index, fallback in zip(ranks, here, wanted, by_rank):
            chosen[rank] = fallback if index == 0 and demand[seat.gpus[0]] > 1 else index
    return chosen


def why_no_nccl(seats: Sequence[Seat], indices: Sequence[int | None]) -> str | None:
    """What keeps NCCL from serving the replicas on these GPUs, if anything."""
    users: dict[tuple[str, str], list[int]] = {}
    for rank, (seat, index) in enumerate(zip(seats, indices)):
        if seat.wish not in ("", "nccl"):
            return f"replica {rank} has POPTORCH_SHARD_BACKEND={seat.wish}"
        if index is None:
            return f"replica {rank} on {seat.host} sees no GPU"
        if not seat.has_nccl:
            return f"the torch of replica {rank} was built without it"
        users.setdefault((seat.host, seat.gpus[index]), []).append(rank)
    shared = (
        f"{name_replicas(ranks)} share the GPU {gpu} of {host}" for (host, gpu), ranks in users.items() if ranks[1:]
    )
    return next(shared, None)


def finish_gpu_work() -> None:
    """Wait for the GPUs that this process uses, so that an error in their kernels is raised now."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(index):  # asking any other would open a context on it
            torch.cuda.synchronize(index)


def drain_at_exit(timeout: float) -> None:
    """Let the queued collectives finish, which peers may need. After an uncaught error, the launcher must hear first.

    Destroying the process group would do it too, but that waits for the peers, and they may be waiting for us.
    """
    deadline = time.monotonic() + timeout
    if torch.cuda.is_initialized() and not hasattr(sys, "last_value"):
        while not torch.cuda.current_stream().query() and time.monotonic() < deadline:
            time.sleep(0.01)
