"""A plain tensor beside a `ShardTensor` counts as the whole, and so must be equal on all members.

That is checked at its first use, and again once it has changed in place. A parameter, which changes at every step, is
checked once, also for its views. A 0-d tensor counts as a number, and is not checked.
"""

from __future__ import annotations

import hashlib

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..collectives.cuts import host_bytes
from ..collectives.errors import ReplicaMismatchError, ShardTypeError
from ..collectives.runtime import current, is_tracing
from ..compat.torch import base_of, count_changes
from ..layout.mesh import Mesh, exchange_over

_IF_BLOCKS = "if these are blocks, say so with ShardTensor.from_local"


def check_replicated(x: Tensor, mesh: Mesh) -> None:
    """Raise on all members unless they have the same bits in `x`."""
    if hasattr(x, "device_mesh"):
        raise ShardTypeError("cannot combine a ShardTensor with a DTensor; convert it with ShardTensor.from_dtensor")
    if hasattr(x, "to_local"):
        raise ShardTypeError("cannot combine a ShardTensor with a split weight; pass the weight's full_tensor()")
    is_parameter = isinstance(base_of(x), nn.Parameter)
    if mesh.size() == 1 or x.is_meta or (is_tracing() if is_parameter else not x.ndim):
        return
    if is_tracing():
        raise ShardTypeError(
            f"the IPU cannot check that a plain tensor of shape {tuple(x.shape)} is the whole, and no block; say which "
            "with ShardTensor.from_local(x, mesh, placements), giving Replicate() for the whole"
        )
    x, changes = (base_of(x), 0) if is_parameter else (x, count_changes(x))
    checked = current().state.setdefault("replicated tensors", WeakIdKeyDictionary()).setdefault(x, {})
    if changes is None or checked.get(mesh) != changes:
        told = exchange_over(mesh, f"{hashlib.sha256(host_bytes(x)).hexdigest()[:16]} {tuple(x.shape)}")
        for rank in (rank for rank, theirs in zip(mesh.ranks, told) if theirs != told[0]):
            way_out = "make the model from one seed on all replicas, or " * is_parameter + _IF_BLOCKS
            raise ReplicaMismatchError(
                f"a {'parameter' if is_parameter else 'plain tensor'} of shape {tuple(x.shape)} counts as the whole "
                f"beside a ShardTensor, and so must be equal on all replicas, but {mesh.ranks[0]} and {rank} differ; "
                + way_out
            )
        checked[mesh] = changes
