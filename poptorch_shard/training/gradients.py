"""Averaging gradients over the data axis, and clipping them by the whole model's norm."""

from __future__ import annotations

import warnings
from typing import Iterator

import torch
from torch import Tensor, nn

from ..collectives.cuts import WIDER
from ..collectives.errors import ShardValueError
from ..collectives.functions import apply
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE
from ..layout.mesh import Axis, Mesh, as_mesh, axis_index
from ..nn.record import device_of, record_of

BUCKET_BYTES = 16 << 20
_NOT_ELEMENTWISE = ("adafactor", "lamb", "lars", "lbfgs", "muon", "novograd", "shampoo", "soap", "galore")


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
    return data if data is not None and data.size() > 1 else None


def reduce_gradients(model: nn.Module, mesh: Mesh | None = None, *, data_axis: Axis | None = "data") -> None:
    """Average the gradients over the data axis. Call it after `backward`, and before clipping.

    `mesh` is by default the one that the model was sharded on.
    """
    mesh = record_of(model).mesh if mesh is None else as_mesh(mesh)
    if mesh is None:
        raise ShardValueError(f"this {type(model).__name__} is not sharded, so its mesh is unknown; pass mesh=")
    data = data_mesh(model, mesh, data_axis)
    if data is not None:
        average(model, data)


def average(model: nn.Module, data: Mesh) -> None:
    """Average over the 1-D mesh `data`, a bucket at a time. A gradient that only others have counts as 0."""
    group, parameters = resolve(data), [p for p in model.parameters() if p.requires_grad]
    missing = group.exchange([i for i, parameter in enumerate(parameters) if parameter.grad is None])
    unused = set.intersection(*map(set, missing))
    grads = []
    for parameter in (parameter for i, parameter in enumerate(parameters) if i not in unused):
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        grads.append(parameter.grad)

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
            if previous is not None:
                finish(previous[0], previous[1]())
            previous = bucket, group.start(ALL_REDUCE, flat)
        if previous is not None:
            finish(previous[0], previous[1]())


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
    specs, device = record_of(model).specs, device_of(model)
    wide = torch.float64 if {p.dtype for p in model.parameters()} & {torch.float64, torch.complex128} else torch.float32
    meshes = [None, *dict.fromkeys(spec.mesh for spec in specs.values())]
    squares = {mesh: torch.zeros((), dtype=wide, device=device) for mesh in meshes}
    grads = {parameter: parameter.grad for parameter in model.parameters() if parameter.grad is not None}
    for parameter, grad in grads.items():
        values = grad.coalesce().values() if grad.is_sparse else grad
        # By rows first: one long float32 sum loses several digits on the CPU.
        rows = torch.linalg.vector_norm(values, dim=-1 if values.ndim else None, dtype=WIDER.get(values.dtype))
        squares[specs[parameter].mesh if parameter in specs else None] += rows.to(device, wide).square().sum()
    norm = torch.stack([x if mesh is None else apply(ALL_REDUCE, x, mesh) for mesh, x in squares.items()]).sum().sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if not scale.is_cpu or scale != 1:
        for grad in grads.values():
            grad.mul_(scale.to(grad.device))
    return norm


def warn_unless_elementwise(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Warn about an optimizer that would treat a shard as a whole weight."""
    names = [kind.__name__.lower() for kind in type(optimizer).__mro__]
    if record_of(model).specs and any(word in name for word in _NOT_ELEMENTWISE for name in names):
        warnings.warn(
            f"{type(optimizer).__name__} is not elementwise: it takes norms or factors of each shard, so its "
            "updates will differ from the dense model's. SGD, Adam, AdamW, RMSprop and Adagrad are exact.",
            stacklevel=3,
        )
