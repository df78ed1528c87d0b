"""`training_model` and `inference_model`, on any back end."""

from __future__ import annotations

from typing import Any, Callable, Protocol

import torch
from torch import Tensor, nn

from ..collectives.errors import ShardTypeError, ShardValueError, check_count
from ..layout.mesh import Axis, Mesh, as_mesh
from ..nn.fsdp import reshard
from ..nn.parameters import check_optimizer
from . import host, ipu
from .gradients import check_max_norm, data_mesh
from .optimizers import check_fit
from .settings import Setting, Update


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
) -> TrainingStep:
    """A function `step(*args, **kwargs)` that trains `model` on one batch and returns that batch's mean loss.

    Dim 0 of the tensors is split over the data axis, and then into `accumulation_steps` micro-batches. The
    parts' gradients are weighted, added and clipped, and the optimizer steps. `step.grad_norm` is then the
    norm before clipping, or None without `max_grad_norm`.

    Args:
        loss_fn: makes the loss from the model's output. By default it is the output, its `loss` or its
            last item.
        max_grad_norm: clip as `ps.clip_grad_norm_` does.
        options: a `poptorch.Options`, for an IPU mesh. Other meshes ignore it.
        batch: "global" if every replica passes the whole batch; "local" if each data replica passes its own.
        loss_weight: given one part's arguments, returns the count that its loss is a mean over. By default
            that is the labels that its cross-entropy counts, or else its rows.
    """
    steps = check_count("accumulation_steps", accumulation_steps)
    if max_grad_norm is not None:
        check_max_norm("max_grad_norm", max_grad_norm)
    reshard(model)
    check_optimizer(model, optimizer)
    check_fit(model, optimizer)
    kind, setting = _set_up(model, mesh, data_axis, batch, loss_weight, options)
    step: TrainingStep = kind.Training(setting, Update(optimizer, loss_fn, max_grad_norm, steps))
    return step


def inference_model(
    model: nn.Module,
    mesh: Mesh,
    *,
    options: Any = None,
    data_axis: Axis | None = "data",
    batch: str = "global",
    loss_weight: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """A function that calls `model` in eval mode, without gradients, on one batch.

    Dim 0 of the arguments is split over the data axis. Every replica gets the whole batch's outputs: tensors
    are joined along dim 0, and scalars are weighted as `training_model` weights its loss. With
    `batch="local"`, each data replica passes its own samples and gets their rows, with the whole batch's scalars.
    """
    kind, setting = _set_up(model, mesh, data_axis, batch, loss_weight, options)
    run = kind.Inference(setting)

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


def _set_up(
    model: nn.Module, mesh: Mesh, data_axis: Axis | None, batch: str, loss_weight: Any, options: Any
) -> tuple[Any, Setting]:
    """The module whose `Training` and `Inference` run on this mesh, and their setting."""
    if batch not in ("global", "local"):
        raise ShardValueError(f'batch must be "global" or "local", got {batch!r:.60}')
    if loss_weight is not None and not callable(loss_weight):
        raise ShardTypeError(f"loss_weight must be a function of one part's arguments, got {loss_weight!r:.60}")
    mesh = as_mesh(mesh)
    setting = Setting(model, mesh, data_mesh(model, mesh, data_axis), batch == "local", loss_weight, options)
    return ipu if mesh.device_type == "ipu" else host, setting
