"""Which plain tensors may stand beside a `ShardTensor`. Any other might be meant as a block, or as the whole.

These count as replicated, and all but the first are checked to be equal on all members:

    0-d tensors
    parameters, the buffers of a module that is running, and views of those       checked at the first use
    what a module that has those computes as it runs, and indices                 checked at every use
"""

from __future__ import annotations

import hashlib
from itertools import chain
from typing import Any, Iterable

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..collectives.cuts import host_bytes
from ..collectives.errors import ReplicaMismatchError, ShardTypeError
from ..collectives.runtime import current, is_tracing
from ..layout.mesh import Mesh, exchange_over
from .compat_tensor import base_of, module_calls
from .dispatch import Plain
from .ops import is_inexact

_IF_BLOCKS = "if these are blocks, say so with ShardTensor.from_local"


def check_replicated(x: Tensor, mesh: Mesh, plain: Plain) -> None:
    """Raise unless `x` counts as the whole on every member."""
    if hasattr(x, "to_local"):
        raise ShardTypeError("cannot combine a ShardTensor with a DTensor; convert it with ShardTensor.from_dtensor")
    base = base_of(x)
    if isinstance(base, nn.Parameter):
        return _check_once(base, mesh)
    if not x.ndim:
        return
    if plain == "indices" and not is_inexact(x):
        return check_equal(x, mesh, "plain indices")
    calls = module_calls()
    for buffer in (buffer for call in calls for buffer in call.module.buffers()):
        if base_of(buffer) is base:
            return _check_once(buffer, mesh)
    if calls and (state := [*calls[0].module.parameters(), *calls[0].module.buffers()]):
        if plain == "weights" and calls[0].is_torchs:  # as under `weight_norm`, which keeps it as an attribute
            for each in state:
                _check_once(each, mesh)
            return
        if not _is_among(base, chain(calls[-1].arguments, *(vars(call.module).values() for call in calls))):
            return check_equal(x, mesh, f"a plain tensor in {type(calls[0].module).__name__}")
    raise ShardTypeError(
        f"cannot combine a ShardTensor with a plain tensor of shape {tuple(x.shape)}, which might be a block or the "
        "whole; say which with ShardTensor.from_local(x, mesh, placements), giving Replicate() for the whole"
    )


def _is_among(base: Tensor, values: Iterable[Any]) -> bool:
    return any(isinstance(value, Tensor) and base_of(value) is base for value in values)


def _check_once(x: Tensor, mesh: Mesh) -> None:
    if is_tracing():
        return
    checked = current().state.setdefault("replicated tensors", WeakIdKeyDictionary())
    if mesh not in checked.get(x, ()):
        check_equal(x, mesh, "a parameter or buffer", f"make the model from one seed on all replicas, or {_IF_BLOCKS}")
        checked[x] = (*checked.get(x, ()), mesh)


def check_equal(x: Tensor, mesh: Mesh, what: str, way_out: str = _IF_BLOCKS) -> None:
    """Raise on all members unless they have the same bits in `x`."""
    if mesh.size() == 1 or x.is_meta:
        return
    if is_tracing():
        raise ShardTypeError(f"the IPU cannot compare {what} between replicas; use ShardTensor.from_local")
    digest = hashlib.sha256(host_bytes(x)).hexdigest()[:16]
    told = exchange_over(mesh, f"{digest} {tuple(x.shape)}")
    for rank, theirs in zip(mesh.ranks, told):
        if theirs != told[0]:
            raise ReplicaMismatchError(
                f"{what} of shape {tuple(x.shape)} must be equal on all replicas to be used with a ShardTensor, but "
                f"replicas {mesh.ranks[0]} and {rank} differ; {way_out}"
            )
