"""What one's own loop does to gradients, as the step does: reducing them over the data axis, and clipping them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..collectives.cuts import WIDER
from ..collectives.errors import ReplicaMismatchError, ShardError, ShardValueError
from ..collectives.functions import apply
from ..collectives.gradient_routes import watch_crossings
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE, MAXIMUM
from ..collectives.runtime import current
from ..compat.torch import multiply_each, norm_of_each
from ..layout.mesh import Axis, Mesh, as_mesh
from ..parameters import fsdp
from ..parameters.agreement import Shared, local_gradient
from ..parameters.notes import add_to_note, note_of
from ..parameters.operations import local_norm
from ..parameters.record import device_of, record_of
from .averaging import average
from .settings import data_mesh
from .weighting import check_weight


def reduce_gradients(
    model: nn.Module, mesh: Mesh | None = None, *, data_axis: Axis | None = "data", weight: float | Tensor | None = None
) -> None:
    """Average the gradients over the data axis. Call it after `backward`, and before clipping.

    Args:
        mesh: by default the one that the model was sharded on.
        weight: the count that this replica's loss is a mean over, such as its labels or its rows, if that
            differs between the data replicas. It may be 0. Unequal weights are refused if backward has passed
            gradients between the data replicas, as that of `ring_attention` does.
    """
    mesh = record_of(model).mesh if mesh is None else as_mesh(mesh)
    if mesh is None:
        raise ShardValueError(f"this {type(model).__name__} is not sharded, so its mesh is unknown; pass mesh=")
    data = data_mesh(model, mesh, data_axis)
    if data is not None and data_axis != "data" and not note_of(model).has_equal_copies:
        Shared.of(model, data).compare_weights((), is_exact=True)  # `parallelize` knows only that name
        add_to_note(model, has_equal_copies=True)
    mine = problem = None
    try:
        mine = None if weight is None else check_weight("weight", weight)
    except ShardError as error:
        problem = str(error)
    if data is not None:  # a mesh has said so already if it calls the axis "data"
        watch_crossings(current(), data.ranks)
    crossings = resolve(data).crossings() if data else []
    has_crossed = any(id(p) in each.parameters for each in crossings if each.parameters for p in model.parameters())
    own = [problem, mine, has_crossed]
    problems, weights, crossed = map(list, zip(*(resolve(data).exchange(own) if data else [own])))
    if any(problems):
        raise ShardValueError(next(filter(None, problems)))
    if 0 < weights.count(None) < len(weights):
        raise ReplicaMismatchError(f"the data replicas passed the weights {weights}; pass one on all, or on none")
    if len(set(weights)) > 1 and reduces_in_backward(model):
        raise ShardValueError(
            f"fully_shard or DDP has averaged the gradients already, so the weights {weights} come too late; multiply "
            "the loss by its weight over the mean weight before backward, or use ps.training_model"
        )
    if len(set(weights)) > 1 and any(crossed):
        raise ShardValueError(
            "backward has passed gradients between the data replicas, as ring_attention and other collectives do, so "
            f"the weights {weights} come too late; run backward from `sum_loss * {len(weights)} / global_count`, "
            f"where sum_loss is this replica's sum and global_count is {sum(weights):g}, and pass no weight. "
            "Or use ps.training_model"
        )
    for each in crossings:
        each.forget(model.parameters())
    if data is not None:
        average(model, data, 1 / len(weights) if mine is None else mine / (sum(weights) or 1))


def reduces_in_backward(model: nn.Module) -> bool:
    """Whether a wrapper of torch's averages gradients of `model` by itself."""
    wrapped = any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules())
    return wrapped or bool(fsdp.fully_sharded_modules(model))


def check_max_norm(name: str, value: float) -> None:
    """Raise unless `value` can bound a norm."""
    if not isinstance(value, (int, float)) or not value > 0:
        raise ShardValueError(f"{name} must be a positive number, got {value!r}")


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients so that the dense model's would have a 2-norm of at most `max_norm`.

    Returns the norm before that, equal on all replicas. Replicated and tied parameters count once.
    It gives what torch's function of this name does, and also takes sparse gradients and those of `ps.fully_shard`.
    """
    if not isinstance(model, nn.Module):
        raise ShardValueError("clip_grad_norm_ takes the model, which knows the layouts, not its parameters")
    check_max_norm("max_norm", max_norm)
    fsdp.reshard(model)
    specs, device = record_of(model).specs, device_of(model)
    wide = torch.float64 if {p.dtype for p in model.parameters()} & {torch.float64, torch.complex128} else torch.float32
    splits = {p: (*([specs[p].mesh] if p in specs else ()), *fsdp.splitting_groups(p)) for p in model.parameters()}
    grads = {parameter: local_gradient(parameter) for parameter in splits if parameter.grad is not None}
    by_split: dict[Any, list[Tensor]] = {groups: [] for groups in [(), *splits.values()]}
    for parameter, grad in grads.items():
        by_split[splits[parameter]].append(grad)
    squares = {groups: _sum_of_squares(each, wide, device) for groups, each in by_split.items()}
    for groups in squares:
        for group in groups:
            squares[groups] = apply(ALL_REDUCE, squares[groups], group)
    norm = torch.stack(list(squares.values())).sum().sqrt()
    # Equal gradients need not have equal norms: CUDA's order of adding depends on their addresses.
    for line in dict.fromkeys(spec.mesh for spec in specs.values()):
        norm = apply(MAXIMUM, norm, line)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if not scale.is_cpu or scale != 1:
        for place in {grad.device for grad in grads.values()}:
            multiply_each([grad for grad in grads.values() if grad.device == place], scale.to(place))
    return norm


def _sum_of_squares(grads: list[Tensor], wide: torch.dtype, device: torch.device) -> Tensor:
    norms = [local_norm(grad).to(device) for grad in grads if grad.is_cpu]
    for kind in dict.fromkeys((grad.dtype, grad.device) for grad in grads if not grad.is_cpu):  # in one kernel
        alike = [grad for grad in grads if (grad.dtype, grad.device) == kind]
        norms += [norm.to(device) for norm in norm_of_each(alike, WIDER.get(kind[0]))]
    return torch.stack([torch.zeros((), dtype=wide, device=device), *norms]).square().sum()
