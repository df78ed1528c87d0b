"""Gives torch.distributed the back end "shm", for `init_process_group` and `new_group`."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.distributed as dist

from .backends.connect import Connector
from .compat_distributed import options_with
from .errors import ShardValueError
from .runtime import process_runtime

NAME = "shm"
# Whether DTensor's and FSDP2's calls all reach a process group that is written in Python. Checked on torch 2.13.
SERVES_DEVICE_MESH = torch.__version__ >= "2.13.0.dev"


def register() -> None:
    """Tell torch of the back end, unless it has one of this name."""
    if dist.is_available() and not hasattr(dist.Backend, NAME.upper()):
        devices: dict[str, Any] = {} if torch.__version__ < "2.1" else {"devices": ["cpu", "cuda"]}
        dist.Backend.register_backend(NAME, _create, extended_api=True, **devices)


def for_device_mesh() -> tuple[str, Any]:
    """The back end and its options for one axis of a `DeviceMesh`, with the timeout of this replica's groups."""
    runtime = process_runtime()
    assert runtime is not None and isinstance(runtime.connect, Connector)
    return NAME, options_with(runtime.connect.timeout)


def _create(place: Any, _options: Any) -> Any:
    if sys.platform != "linux":
        raise ShardValueError(f'the back end "shm" needs Linux, and this is {sys.platform}; use "gloo"')
    from .backends.shm.process_group import ShmProcessGroup  # which loads Linux's semaphores

    runtime = process_runtime()
    departures = runtime.connect.departures if runtime and isinstance(runtime.connect, Connector) else None
    ranks = tuple(place.global_ranks_in_group or range(place.group_size))
    timeout = place.timeout.total_seconds()
    process_group = ShmProcessGroup(place.store, ranks, place.group_rank, place.group_id, timeout, departures)
    if runtime is not None:
        runtime.process_groups.add(process_group)
    return process_group
