"""Groups of replicas and the differentiable collectives between them."""

from . import shm_backend
from .functions import (
    all_gather_cross_replica,
    all_gather_cross_replica_identical_grads_in,
    all_reduce_cross_replica_max,
    all_reduce_cross_replica_sum,
    all_to_all_single_cross_replica,
    broadcast_cross_replica,
    halo_exchange_cross_replica,
    reduce_scatter_cross_replica_sum,
    replica_index,
    shift_cross_replica,
    slice_cross_replica,
)
from .group import Group
from .membership import new_group, world
from .recording import record

shm_backend.register()

__all__ = [
    "Group",
    "all_gather_cross_replica",
    "all_gather_cross_replica_identical_grads_in",
    "all_reduce_cross_replica_max",
    "all_reduce_cross_replica_sum",
    "all_to_all_single_cross_replica",
    "broadcast_cross_replica",
    "halo_exchange_cross_replica",
    "new_group",
    "record",
    "reduce_scatter_cross_replica_sum",
    "replica_index",
    "shift_cross_replica",
    "slice_cross_replica",
    "world",
]
