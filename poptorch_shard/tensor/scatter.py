"""`shard_tensor`: from whole data to a ShardTensor."""

from __future__ import annotations

from typing import Any, Sequence

import numpy
import torch
from torch import Tensor

from ..collectives import pairs
from ..collectives.backends.transfer import Cut, dtype_name
from ..collectives.eager import eager
from ..collectives.errors import ShardTypeError, ShardValueError, check_count, mismatch
from ..collectives.runtime import is_tracing
from .mesh import Mesh, as_mesh, exchange_over
from .ops import is_inexact
from .placements import Placement, Replicate
from .redistribute import cut_of, redistribute
from .shard_tensor import ShardTensor
from .spec import ShardSpec, as_placements, meta_of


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
    listed, wanted = as_placements(placements, mesh), _dtype(dtype)
    if src is not None and check_count("src", src, 0) >= mesh.size():
        raise ShardValueError(f"src={src} is no place in {mesh}; use 0 to {mesh.size() - 1}, or None")
    place, pinned = _device(device, mesh)
    inherited = getattr(data, "requires_grad", False)
    if isinstance(data, ShardTensor):
        src, whole = _holder(data, mesh, src), data.detach().full_tensor()
        data = whole.new_zeros(()).expand(data.shape) if data.mesh._is_outside() else whole
    elif hasattr(data, "full_tensor"):  # a DTensor
        data = data.detach().full_tensor()
    if data is None and mesh._is_outside():
        raise ShardValueError(f"a replica outside {mesh} is sent nothing, so it must pass data of the whole shape")

    if src is None or is_tracing() or mesh._is_outside():
        whole = _tensor(data, wanted, place)
        spec = ShardSpec(mesh, listed, meta_of(whole.shape, whole.dtype))
        local = redistribute(whole, spec._like([Replicate()] * mesh.ndim), spec)
        local = local.new_empty(0) if spec.mesh._is_outside() else local
    else:
        local, spec, inherited = _scatter(data, mesh, listed, wanted, place, src, inherited)

    if requires_grad is None:
        requires_grad = inherited and is_inexact(local)
    elif requires_grad and not is_inexact(local):
        raise ShardTypeError(f"a {local.dtype} tensor cannot require grad; pass dtype=torch.float32")
    local = local.clone(memory_format=torch.contiguous_format)
    return ShardTensor((local.pin_memory() if pinned else local).requires_grad_(bool(requires_grad)), spec)


def _scatter(
    data: Any,
    mesh: Mesh,
    placements: tuple[Placement, ...],
    dtype: torch.dtype | None,
    device: torch.device | None,
    src: int,
    requires_grad: bool,
) -> tuple[Tensor, ShardSpec, bool]:
    """Send each member just its block of member `src`'s data."""
    source, at = mesh._coordinates()[src], tuple(map(mesh.get_local_rank, range(mesh.ndim)))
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
        local = torch.zeros((), dtype=spec._meta.dtype, device=device or own).expand(shape)

    for axis, placement in enumerate(spec.placements):
        group, sender = mesh.get_group(axis), source[axis]
        if placement.is_shard():  # an all-to-all along a new dim, in which only the sender has anything
            senders = Cut(0, tuple(int(member == sender) for member in range(group.size)))
            part = local.unsqueeze(0)[: int(at[axis] == sender)]
            local = pairs.apply("all_to_all", part, group, (cut_of(spec, axis, at), senders))[0]
        else:
            local = pairs.apply("broadcast", local, group, sender)
    for axis in spec.sums:
        local = pairs.apply("to_partial", local, mesh.get_group(axis), 0)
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
        pairs.check_tensor(data, "data")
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
    device = mesh.device_type if device is None and mesh.device_type != "ipu" else device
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
