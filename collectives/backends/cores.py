"""The cores that replicas may run on."""

from __future__ import annotations

import os
from typing import Sequence

import torch.distributed as dist


def usable_cores() -> list[int]:
    """The cores that this process may run on."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def can_spin(cores: Sequence[Sequence[int]]) -> bool:
    """Whether members with these usable `cores` can spin as they wait, without taking a core from another replica."""
    distinct = len(set().union(*cores))
    if len(cores) > 1 and distinct == sum(map(len, cores)):  # each has its own
        return True
    running = dist.get_world_size() if dist.is_initialized() else len(cores)
    return int(os.environ.get("LOCAL_WORLD_SIZE", running)) <= distinct
