"""`shard_tensor`: from whole data to a ShardTensor."""

from __future__ import annotations

from typing import Any, Sequence

import numpy
import torch
from torch import Tensor

from ..collectives.compat import eager
from ..collectives.cuts import Cut, dtype_name
from ..collectives.errors import ShardError, ShardTypeError, ShardValueError, check_count, mismatch
from ..collectives.functions import apply, check_tensor
from ..collectives.pairs import Collective
from ..layout.mesh import Mesh, as_mesh, coordinates, exchange_over, is_outside, is_running, refuse_over, torch_device
from ..layout.placements import Partial, Placement, Replicate, Shard, move
from ..layout.spec import ShardSpec, as_placements, dtype_of, meta_of, sizes_at, with_placements
from .ops import is_inexact
from .redistribute import redistribute
from .shard_tensor import ShardTensor, fresh


@eager
def shard_tensor(
    data: Any,
    mesh: Mesh,
    placements: Sequence[Placement],
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool | None = None,
    *,
    src: int | None = 0,
) -> ShardTensor:
    """Spread whole `data` over `mesh`, as a new leaf. A Partial axis gets it at position 0, zeros elsewhere.

    Args:
        data: a scalar, tuple, list, ndarray, Tensor, ShardTensor or DTensor.
        dtype: a torch or NumPy dtype, or its name. By default the data's.
        device: a torch device, "gpu:0" or "gpu_pinned". By default the mesh's type, else the data's device.
        requires_grad: by default the data's.
        src: the member whose data counts, by its place in `mesh.ranks`; the other members may pass None.
            With `src=None` each replica takes its block from its own data, without communication.

    >>> ps.run_replicas(lambda _: ps.shard_tensor([1, 2, 3], ps.Mesh([1, 0]), [ps.Shard(0)]).to_local(), 2)
    [tensor([3]), tensor([1, 2])]
    """
    mesh = as_mesh(mesh)
    try:
        listed, wanted = as_placements(placements, mesh), _dtype(dtype)
        if src is not None and check_count("src", src, 0) >= mesh.size():
            raise ShardValueError(f"src={src} is no place in {mesh}; use 0 to {mesh.size() - 1}, or None")
        place, pinned = _device(device, mesh)
    except ShardError as error:
        if src is None:
            raise
        refuse_over(mesh, "shard_tensor", error)
    inherited = getattr(data, "requires_grad", False)
    if isinstance(data, ShardTensor):
        src, whole = _holder(data, mesh, src), data.detach().full_tensor()
        data = whole.new_zeros(()).expand(data.shape) if is_outside(data.mesh) else whole
    elif hasattr(data, "full_tensor"):  # a DTensor
        data = data.detach().full_tensor()
    if data is None and is_outside(mesh):
        raise ShardValueError(f"a replica outside {mesh} is sent nothing, so it must pass data of the whole shape")

    if src is None or not is_running(mesh) or is_outside(mesh):
        whole = _tensor(data, wanted, place)
        spec = ShardSpec(mesh, listed, meta_of(whole.shape, whole.dtype))
        local = redistribute(whole, with_placements(spec, [Replicate()] * mesh.ndim), spec)
        local = local.new_empty(0) if is_outside(spec.mesh) else local
    else:
        local, spec, inherited = _scatter(data, mesh, listed, wanted, place, src, inherited)

    if requires_grad is None:
        requires_grad = inherited and is_inexact(local)
    elif requires_grad and not is_inexact(local):
        raise ShardTypeError(f"a {local.dtype} tensor cannot require grad; pass dtype=torch.float32")
    local = local.clone(memory_format=torch.contiguous_format)
    return fresh(local.pin_memory() if pinned else local, spec).requires_grad_(bool(requires_grad))


def _scatter(
    data: Any, mesh: Mesh, placements: Any, dtype: Any, device: torch.device | None, src: int, requires_grad: bool
) -> tuple[Tensor, ShardSpec, bool]:
    """Send each member just its block of member `src`'s data."""
    source, at = coordinates(mesh)[src], tuple(map(mesh.get_local_rank, range(mesh.ndim)))
    local, facts = torch.empty(0), None
    if at == source:
        try:
            local = _tensor(data, dtype, device)
            facts = [list(local.shape), dtype_name(local.dtype), local.device.type, requires_grad]
        except Exception as error:
            facts = [str(error)]
    told = exchange_over(mesh, [f"shard_tensor as {list(placements)} from member {src}", facts])
    if len({call for call, _ in told}) > 1:
        raise mismatch(mesh.ranks, [call for call, _ in told])
    if len(told[src][1]) == 1:
        raise ShardTypeError(told[src][1][0])
    shape, name, device_type, requires_grad = told[src][1]
    spec = ShardSpec(mesh, placements, meta_of(shape, getattr(torch, name)))
    if at != source:
        own = data.device if isinstance(data, Tensor) and data.device.type == device_type else device_type
        local = torch.zeros((), dtype=dtype_of(spec), device=device or own).expand(shape)

    for axis, placement in enumerate(spec.placements):
        group, sender = mesh.get_group(axis), source[axis]
        if isinstance(placement, Shard):  # an all-to-all along a new dim, in which only the sender has anything
            senders = Cut(0, tuple(int(member == sender) for member in range(group.size)))
            blocks = Cut(placement.dim - spec.ndim, sizes_at(spec, axis, at))
            part = local.unsqueeze(0)[: int(at[axis] == sender)]
            local = apply(Collective("all_to_all", blocks, senders), part, group)[0]
        else:
            local = apply(Collective("broadcast", src=sender), local, group)
    for axis in spec.sums:
        local = apply(move(Replicate(), Partial()), local, mesh.get_group(axis))
    return local, spec, requires_grad


def _holder(data: ShardTensor, mesh: Mesh, src: int | None) -> int | None:
    """`src`, or another member of `mesh` if that one does not hold `data`."""
    holders = [place for place, rank in enumerate(mesh.ranks) if rank in data.mesh]
    if not holders or (src is None and len(holders) < mesh.size()):
        raise ShardValueError(
            f"{'not every' if holders else 'no'} member of {mesh} is in the tensor's {data.mesh}; "
            f"{'leave out src=None' if holders else 'go by way of a mesh that has members of both'}"
        )
    return src if src is None or src in holders else holders[0]


def _tensor(data: Any, dtype: torch.dtype | None, device: torch.device | None) -> Tensor:
    if isinstance(data, Tensor):
        check_tensor(data, "data")
        return data.detach().to(device, dtype)
    try:
        # torch takes neither the negative strides nor the read-only memory of some arrays.
        return torch.as_tensor(data.copy() if isinstance(data, numpy.ndarray) else data, dtype=dtype, device=device)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ShardTypeError(
            f"data must be a number, a rectangular nest of numbers, an ndarray or a tensor, got {data!r:.80} ({error})"
        ) from error


def _dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    found = getattr(torch, dtype.rpartition(".")[2], None) if isinstance(dtype, str) else None
    if not isinstance(found, torch.dtype):
        try:
            found = getattr(torch, numpy.dtype(dtype).name, None)
        except TypeError:
            found = None
    if not isinstance(found, torch.dtype):
        raise ShardTypeError(f"unknown dtype {dtype!r}; use a torch or NumPy dtype, or a name such as 'float32'")
    return found


def _device(device: Any, mesh: Mesh) -> tuple[torch.device | None, bool]:
    """The device, or None for the data's own, and whether to pin the memory."""
    device = torch_device(mesh) if device is None else device
    if device is None:
        return None, False
    pinned = device == "gpu_pinned"
    try:
        place = torch.device("cpu" if pinned else device.replace("gpu", "cuda") if isinstance(device, str) else device)
    except (RuntimeError, TypeError) as error:
        raise ShardValueError(f"unknown device {device!r}; use 'cpu', 'cuda:0', 'gpu:0' or 'gpu_pinned'") from error
    if (pinned or place.type == "cuda") and not torch.cuda.is_available():
        raise ShardValueError(f"device={device!r} needs CUDA, which is not available here; use 'cpu'")
    return place, pinned
