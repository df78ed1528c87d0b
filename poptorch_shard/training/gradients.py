"""Averaging gradients over the data axis, and clipping them by the whole model's norm."""

from __future__ import annotations

import math
import zlib
from typing import Any, Iterable, Iterator

import torch
from torch import Tensor, nn

from ..collectives.cuts import WIDER, Cut
from ..collectives.errors import ReplicaMismatchError, ShardError, ShardValueError, name_replicas
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE, Collective
from ..layout.mesh import Axis, Mesh, as_mesh, axis_index
from ..nn import fsdp
from ..nn.record import device_of, record_of
from .weighting import check_weight

BUCKET_BYTES = 16 << 20


def data_mesh(model: nn.Module, mesh: Mesh, data_axis: Axis | None) -> Mesh | None:
    """The 1-D mesh over which the batch is split, if any. Every other axis must shard the model."""
    lines = {axis: mesh[axis] for axis in range(mesh.ndim)}
    named = isinstance(data_axis, int) or data_axis in (mesh.names or ())
    data = lines.pop(axis_index(mesh, data_axis)) if named else None
    sharding = [set(line.ranks) for line in record_of(model).axes if line.size() > 1]
    if data is not None and set(data.ranks) in sharding:
        raise ShardValueError(
            f"the model is sharded over the data axis {data_axis!r} of {mesh}; rename the axis, or pass data_axis=None"
        )
    for ranks in sharding:
        if not any(set(line.ranks) == ranks for line in lines.values()):
            raise ShardValueError(f"the model is sharded over ranks {sorted(ranks)}, which are no axis of {mesh}")
    idle = [axis for axis, line in lines.items() if line.size() > 1 and set(line.ranks) not in sharding]
    # One such axis may be for layers that call the matmuls themselves; it is "tensor", or all that there is.
    if data is None and data_axis is not None and idle and (sharding or len(idle) > 1 or data_axis != "data"):
        raise ShardValueError(
            f"{mesh} has no axis {data_axis!r}, and nothing is sharded over its axis {idle[0]}; "
            "pass that axis as data_axis=, or data_axis=None to repeat the batch along it"
        )
    fsdp.reshard(model)
    for theirs in {p.device_mesh for p in model.parameters() if fsdp.is_fully_sharded(p)}:  # type: ignore[attr-defined]
        ranks = theirs.mesh.flatten().tolist()
        if len(ranks) > 1 and (data is None or set(ranks) != set(data.ranks)):
            raise ShardValueError(
                f"fully_shard has split the model over ranks {ranks}, which are not the data axis {data_axis!r} of "
                f'{mesh}; give it mesh.to_device_mesh()["data"]'
            )
    return data if data is not None and data.size() > 1 else None


def reduce_gradients(
    model: nn.Module, mesh: Mesh | None = None, *, data_axis: Axis | None = "data", weight: float | Tensor | None = None
) -> None:
    """Average the gradients over the data axis. Call it after `backward`, and before clipping.

    Args:
        mesh: by default the one that the model was sharded on.
        weight: the count that this replica's loss is a mean over, such as its labels or its rows, if that
            differs between the data replicas. It may be 0.
    """
    mesh = record_of(model).mesh if mesh is None else as_mesh(mesh)
    if mesh is None:
        raise ShardValueError(f"this {type(model).__name__} is not sharded, so its mesh is unknown; pass mesh=")
    data = data_mesh(model, mesh, data_axis)
    try:
        mine: Any = None if weight is None else check_weight("weight", weight)
    except ShardError as error:
        mine = str(error)
    weights = resolve(data).exchange(mine) if data else [mine]
    if any(isinstance(each, str) for each in weights):
        raise ShardValueError(next(each for each in weights if isinstance(each, str)))
    if 0 < weights.count(None) < len(weights):
        raise ReplicaMismatchError(f"the data replicas passed the weights {weights}; pass one on all, or on none")
    if len(set(weights)) > 1 and reduces_in_backward(model):
        raise ShardValueError(
            f"fully_shard or DDP has averaged the gradients already, so the weights {weights} come too late; multiply "
            "the loss by its weight over the mean weight before backward, or use ps.training_model"
        )
    if data is not None:
        average(model, data, 1 / len(weights) if mine is None else mine / (sum(weights) or 1))


def reduces_in_backward(model: nn.Module) -> bool:
    """Whether a wrapper of torch's averages gradients of `model` by itself."""
    wrapped = any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules())
    return wrapped or bool(fsdp.fully_sharded_modules(model))


@torch.no_grad()
def rescale(parameters: Iterable[Tensor], factor: float) -> None:
    """Multiply the gradients."""
    for parameter in () if math.isclose(factor, 1, rel_tol=1e-15) else parameters:
        if parameter.grad is not None:
            fsdp.local_part(parameter.grad).mul_(factor)


def average(model: nn.Module, data: Mesh, share: float) -> None:
    """Add up each member's gradients times its `share`, a bucket at a time. One that only others have counts as 0."""
    group, named = resolve(data), {name: p for name, p in model.named_parameters() if p.requires_grad}
    missing = [i for i, p in enumerate(named.values()) if p.grad is None]
    sparse = [i for i, p in enumerate(named.values()) if p.grad is not None and p.grad.is_sparse]
    told = group.exchange([zlib.crc32(" ".join(named).encode()), missing, sparse])
    if len({names for names, _, _ in told}) > 1:
        trained = list(map(set, group.exchange(list(named))))
        raise ReplicaMismatchError(
            f"{min(set.union(*trained) - set.intersection(*trained), default='the same parameters in another order')} "
            f"trains on only some of {name_replicas(data.ranks)}; freeze the same parameters on all data replicas"
        )
    unused = set.intersection(*(set(missing) for _, missing, _ in told))
    never_dense = set.intersection(*({*missing, *sparse} for _, missing, sparse in told))
    grads = []
    for index, parameter in enumerate(named.values()):
        own = parameter.grad if share else None  # which may be NaN, if this replica's loss counted nothing
        if fsdp.is_fully_sharded(parameter):  # it holds its part of the plain mean
            rescale([parameter], share * group.size)
        elif index not in never_dense:
            parameter.grad = torch.zeros_like(parameter) if own is None else own.to_dense()
            grads.append(parameter.grad)
        elif index not in unused:
            parameter.grad = _sum_sparse(parameter, None if own is None else own * share, group)

    def finish(bucket: list[Tensor], total: Tensor) -> None:
        for grad, mean in zip(bucket, total.div_(group.size).split([grad.numel() for grad in bucket])):
            grad.copy_(mean.view(grad.shape))

    with torch.no_grad():
        previous = None
        for bucket in _buckets(grads):  # the next is packed while the last is on its way
            wide = (
                torch.float32 if bucket[0].dtype == torch.float16 else None
            )  # its sum could overflow, unlike its mean
            flat = bucket[0].new_empty(sum(g.numel() for g in bucket), dtype=wide)
            for grad, place in zip(bucket, flat.split([grad.numel() for grad in bucket])):
                place.view(grad.shape).copy_(grad)
            if not math.isclose(share * group.size, 1, rel_tol=1e-15):
                flat.mul_(share * group.size)
            if previous is not None:
                finish(previous[0], previous[1]())
            previous = bucket, group.start(ALL_REDUCE, flat)
        if previous is not None:
            finish(previous[0], previous[1]())


def _sum_sparse(parameter: Tensor, grad: Tensor | None, group: ActiveGroup) -> Tensor:
    """The sum of sparse gradients, which is all their entries together."""
    own = None if grad is None else grad.detach().coalesce()
    told = group.exchange([0, 0] if own is None else [own.indices().shape[1], own.sparse_dim()])
    counts, dims = tuple(count for count, _ in told), max(1, *(dims for _, dims in told))
    indices = parameter.new_empty(0, dims, dtype=torch.long) if own is None else own.indices().T
    values = parameter.new_empty(0, *parameter.shape[dims:]) if own is None else own.values()
    indices, values = (apply(Collective("unshard", join=Cut(0, counts)), x, group) for x in (indices, values))
    return torch.sparse_coo_tensor(indices.T, values, parameter.shape, check_invariants=False).coalesce()


def _buckets(grads: list[Tensor]) -> Iterator[list[Tensor]]:
    for kind in dict.fromkeys((grad.dtype, grad.device) for grad in grads):
        bucket: list[Tensor] = []
        size = 0
        for grad in (grad for grad in grads if (grad.dtype, grad.device) == kind):
            if bucket and size + grad.numel() * grad.element_size() > BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(grad)
            size += grad.numel() * grad.element_size()
        yield bucket


def check_max_norm(name: str, value: float) -> None:
    """Raise unless `value` can bound a norm."""
    if not isinstance(value, (int, float)) or not value > 0:
        raise ShardValueError(f"{name} must be a positive number, got {value!r}")


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients so that the dense model's would have a 2-norm of at most `max_norm`.

    Returns the norm before that, equal on all replicas. Replicated and tied parameters count once.
    torch's function of this name would use each replica's own norm, and make replicated weights drift.
    """
    if not isinstance(model, nn.Module):
        raise ShardValueError("clip_grad_norm_ takes the model, which knows the layouts, not its parameters")
    check_max_norm("max_norm", max_norm)
    fsdp.reshard(model)
    specs, device = record_of(model).specs, device_of(model)
    wide = torch.float64 if {p.dtype for p in model.parameters()} & {torch.float64, torch.complex128} else torch.float32
    splits = {p: (*([specs[p].mesh] if p in specs else ()), *fsdp.splitting_groups(p)) for p in model.parameters()}
    squares = {groups: torch.zeros((), dtype=wide, device=device) for groups in [(), *splits.values()]}
    grads = {parameter: fsdp.local_part(parameter.grad) for parameter in splits if parameter.grad is not None}
    for parameter, grad in grads.items():
        values = grad.coalesce().values() if grad.is_sparse else grad
        # By rows first: one long float32 sum loses several digits on the CPU.
        rows = torch.linalg.vector_norm(values, dim=-1 if values.ndim else None, dtype=WIDER.get(values.dtype))
        squares[splits[parameter]] += rows.to(device, wide).square().sum()
    for groups in squares:
        for group in groups:
            squares[groups] = apply(ALL_REDUCE, squares[groups], group)
    norm = torch.stack(list(squares.values())).sum().sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if not scale.is_cpu or scale != 1:
        for grad in grads.values():
            grad.mul_(scale.to(grad.device))
    return norm
