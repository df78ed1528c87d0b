"""Starts torch.distributed, in a pool's replica or from the variables of torchrun or srun."""

from __future__ import annotations

import atexit
import os
import threading
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import ShardValueError
from .gpus import drain_at_exit, take_gpu
from .meeting import Meeting

DEFAULT_TIMEOUT, NOTICE_SECONDS = 600.0, 30.0

# Not SLURM_NTASKS, which a batch script has too, although it is one process.
_TORCHRUN, _SRUN = ("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
_ADDRESS = ("MASTER_ADDR", "MASTER_PORT")


def init_process_group(nccl: bool, timeout: float, **options: Any) -> None:
    """Start torch.distributed with gloo and, if asked, NCCL for CUDA tensors. Without NCCL, it is ended at exit."""
    if nccl and torch.__version__ < "2.2":  # or NCCL may ignore the timeout. torchrun sets this too.
        os.environ.setdefault("NCCL_ASYNC_ERROR_HANDLING", "1")
    both = None if torch.__version__.startswith("2.0.") else "cpu:gloo,cuda:nccl"
    dist.init_process_group(both if nccl else "gloo", timeout=timedelta(seconds=timeout), **options)
    if not nccl:
        atexit.register(_destroy, id(dist.group.WORLD))


def wished_backend() -> str:
    """What POPTORCH_SHARD_BACKEND says, or ""."""
    value = os.environ.get("POPTORCH_SHARD_BACKEND", "")
    if value not in ("", "shm", "nccl", "gloo"):
        raise ShardValueError(f"POPTORCH_SHARD_BACKEND={value} is unknown; set it to nccl, shm or gloo, or unset it")
    return value


def launched_as() -> tuple[int, int] | None:
    """This replica's rank and their number, if the environment says how to join the others."""
    names = _TORCHRUN if "RANK" in os.environ and "WORLD_SIZE" in os.environ else _SRUN
    missing = [name for name in (*names, *_ADDRESS) if not os.environ.get(name, "").strip()]
    if names is _SRUN and (names[1] in missing or os.environ[names[1]].strip() == "1"):
        if os.environ.get("RANK", "0") != "0" or os.environ.get("WORLD_SIZE", "1") != "1":
            raise _incomplete("RANK and WORLD_SIZE must be set together")
        return None
    if missing:
        if os.environ[names[1]].strip() != "1":
            raise _incomplete(f"{names[1]} is {os.environ[names[1]]}, but {' and '.join(missing)} must be set too")
        return None
    rank, size, port = (os.environ[name].strip() for name in (*names, "MASTER_PORT"))
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise ShardValueError(f"{names[0]}={rank} must be a number from 0 to below {names[1]}={size}; correct them")
    if not (port.isdecimal() and int(port) < 1 << 16):
        raise ShardValueError(f"MASTER_PORT={port} must be a number below 65536, such as 29500; correct it")
    return int(rank), int(size)


def _incomplete(why: str) -> ShardValueError:
    return ShardValueError(
        f"a launcher has started several processes, which cannot meet: {why}. MASTER_ADDR is the first node's name, "
        "and MASTER_PORT any free port. To run each process by itself instead, set RANK=0 and WORLD_SIZE=1"
    )


def join(rank: int, size: int) -> None:
    """Meet the other replicas at MASTER_ADDR, and start torch.distributed: with NCCL if each can have its own GPU."""
    wish, timeout = wished_backend(), timedelta(seconds=DEFAULT_TIMEOUT)
    notice = threading.Timer(NOTICE_SECONDS, _warn_of_waiting, (rank, size))
    notice.start()
    try:
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))  # type: ignore[attr-defined]
        meeting = Meeting(store, rank, size, DEFAULT_TIMEOUT)
        nccl = take_gpu(meeting, wish)
    finally:
        notice.cancel()
    init_process_group(nccl, DEFAULT_TIMEOUT, store=meeting.store, rank=rank, world_size=size)
    if nccl:
        atexit.register(drain_at_exit, DEFAULT_TIMEOUT)


def _warn_of_waiting(rank: int, size: int) -> None:
    """Until they have met, a replica cannot tell a peer that has ended from one that is slow."""
    address = ":".join(os.environ[name] for name in _ADDRESS)
    warnings.warn(
        f"replica {rank} of {size} is still waiting for the others at {address}, and will for {DEFAULT_TIMEOUT:g} s in "
        "all. Check that none has ended, that each has its own rank, and that all agree on their number.",
        RuntimeWarning,
        stacklevel=1,
    )


def _destroy(ours: int) -> None:
    if dist.is_initialized() and id(dist.group.WORLD) == ours:  # the user may have replaced it with one of NCCL
        dist.destroy_process_group()
