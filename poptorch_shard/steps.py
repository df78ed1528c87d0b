"""`training_model` and `inference_model`, on any back end."""

from __future__ import annotations

import inspect
import warnings
from typing import Any, Callable, Protocol

import torch
from torch import Tensor, nn

from .collectives.errors import ShardTypeError, ShardValueError, check_count
from .ipu.step import IpuInference, IpuTraining
from .layout.mesh import Axis, Mesh, as_mesh, is_running
from .parameters.fsdp import reshard
from .parameters.optimizers import check_optimizer
from .parameters.record import record_of
from .plans.transformers.pretrained import has_pretrained
from .training.gradients import check_max_norm
from .training.inference import EagerInference
from .training.settings import Setting, data_mesh
from .training.step import EagerTraining


class TrainingStep(Protocol):
    """What `training_model` returns."""

    grad_norm: Tensor | None

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor: ...


def training_model(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    mesh: Mesh,
    *,
    data_axis: Axis | None = "data",
    loss_fn: Callable[[Any], Tensor] | None = None,
    max_grad_norm: float | None = None,
    accumulation_steps: int = 1,
    options: Any = None,
    batch: str = "global",
    loss_weight: Callable[..., Any] | None = None,
    context_axis: Axis | None = None,
) -> TrainingStep:
    """A function `step(*args, **kwargs)` that trains `model` on one batch and returns that batch's loss.

    Dim 0 of the tensors is split over the data axis, and then into `accumulation_steps` micro-batches. The
    parts' gradients are weighted, added and clipped, and the optimizer steps. `step.grad_norm` is then the
    norm before clipping, or None without `max_grad_norm`.

    Args:
        loss_fn: makes the loss from the model's output. By default it is the output, its `loss` or its
            last item.
        max_grad_norm: clip as `ps.clip_grad_norm_` does.
        options: a `poptorch.Options`, for an IPU mesh. Other meshes ignore it.
        batch: "global" if every replica passes the whole batch; "local" if each data replica passes its own.
        loss_weight: given one part's arguments, returns its weight. The loss is then the weighted mean of the
            parts' losses, as with DDP. By default it is the loss that the whole batch would give.
        context_axis: the mesh axis over which to split the sequence of a transformers model. All replicas along it
            pass the same, whole sequences.
    """
    steps = check_count("accumulation_steps", accumulation_steps)
    if max_grad_norm is not None:
        check_max_norm("max_grad_norm", max_grad_norm)
    reshard(model)
    check_optimizer(model, optimizer)
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ShardValueError(
            f"{type(optimizer).__name__} needs a closure, to evaluate the loss many times in a step; use your own loop"
        )
    setting = _checked_setting(model, mesh, data_axis, batch, loss_weight, options, context_axis)
    kind = IpuTraining if setting.mesh.device_type == "ipu" else EagerTraining
    return kind(setting._replace(accumulation_steps=steps), optimizer, loss_fn, max_grad_norm)


def inference_model(
    model: nn.Module,
    mesh: Mesh,
    *,
    options: Any = None,
    data_axis: Axis | None = "data",
    batch: str = "global",
    loss_weight: Callable[..., Any] | None = None,
    context_axis: Axis | None = None,
) -> Callable[..., Any]:
    """A function that calls `model` in eval mode, without gradients, on one batch.

    Dim 0 of the arguments is split over the data axis. Every replica gets the whole batch's outputs: tensors
    are joined along dim 0, and scalars are weighted as `training_model` weights its loss. With
    `batch="local"`, each data replica passes its own samples and gets their rows, with the whole batch's scalars.
    `context_axis` splits the sequence of a transformers model, whose outputs are whole again, but have no cache.
    """
    setting = _checked_setting(model, mesh, data_axis, batch, loss_weight, options, context_axis)
    run = IpuInference(setting) if setting.mesh.device_type == "ipu" else EagerInference(setting)

    def forward(*args: Any, **kwargs: Any) -> Any:
        modes = [(module, module.training) for module in model.modules()]
        try:
            model.eval()
            with torch.no_grad():
                return run(*args, **kwargs)
        finally:
            reshard(model)
            for module, training in modes:
                module.training = training

    return forward


def _checked_setting(
    model: nn.Module,
    mesh: Mesh,
    data_axis: Axis | None,
    batch: str,
    loss_weight: Any,
    options: Any,
    context_axis: Axis | None,
) -> Setting:
    if batch not in ("global", "local"):
        raise ShardValueError(f'batch must be "global" or "local", got {batch!r:.60}')
    if loss_weight is not None and not callable(loss_weight):
        raise ShardTypeError(f"loss_weight must be a function of one part's arguments, got {loss_weight!r:.60}")
    mesh = as_mesh(mesh)
    if options is not None and mesh.device_type != "ipu" and mesh.size() > 1 and not is_running(mesh):
        raise ShardValueError(
            f"options are for PopTorch, but {mesh} is no mesh of IPUs, and its replicas are not running; "
            "make it with device_type='ipu'"
        )
    data = data_mesh(model, mesh, data_axis, context_axis)
    context = mesh[context_axis] if context_axis is not None and mesh[context_axis].size() > 1 else None
    if context_axis is None and data_axis is not None:
        _warn_of_idle_context(model, mesh, data)
    return Setting(model, mesh, data, context, batch == "local", loss_weight, options)


def _warn_of_idle_context(model: nn.Module, mesh: Mesh, data: Mesh | None) -> None:
    """Only a transformers model can have forgotten the axis. Another may use it by itself."""
    if "context" in (mesh.names or ()) and mesh["context"].size() > 1 and has_pretrained(model):
        used = [set(line.ranks) for line in (data, *record_of(model).axes) if line is not None]
        if set(mesh["context"].ranks) not in used:
            warnings.warn(
                f'nothing is split over the axis "context" of {mesh}, so its replicas repeat the same work. To split '
                'the sequence, pass context_axis="context"; if the axis has another use, rename it',
                stacklevel=4,
            )
