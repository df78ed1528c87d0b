"""One training step or inference call, on any back end."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from ..collectives.cuts import WIDER, Cut
from ..collectives.errors import ReplicaMismatchError, ShardValueError, check_count
from ..collectives.functions import apply
from ..collectives.pairs import ALL_REDUCE, Collective
from ..collectives.runtime import note_failed_step
from ..layout.mesh import Axis, Mesh, as_mesh
from ..nn.parameters import check_optimizer
from ..nn.patches import add_to_note, note_of
from ..nn.record import device_of
from ..nn.streams import leave, private_random
from ..plans.pretrained import loss_weights
from ..plans.start import attach_streams, broadcast_weights
from . import ipu
from .batches import batch_size, loss_of, map_tensors, part_of
from .gradients import average, check_max_norm, clip_grad_norm_, data_mesh, warn_unless_elementwise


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
) -> Callable[..., Tensor]:
    """A function `step(*args, **kwargs)` that trains `model` on one global batch and returns its mean loss.

    Every replica passes the same batch. Dim 0 of its tensors is split over the data axis, and then into
    `accumulation_steps` micro-batches. The gradients are averaged and clipped, and the optimizer steps.

    Args:
        loss_fn: makes the loss from the model's output. By default it is the output, its `loss` or its
            last item.
        max_grad_norm: clip as `ps.clip_grad_norm_` does.
        options: a `poptorch.Options`, for an IPU mesh. Other meshes ignore it.
    """
    mesh, steps = as_mesh(mesh), check_count("accumulation_steps", accumulation_steps)
    if max_grad_norm is not None:
        check_max_norm("max_grad_norm", max_grad_norm)
    check_optimizer(model, optimizer)
    warn_unless_elementwise(model, optimizer)
    data = data_mesh(model, mesh, data_axis)
    if mesh.device_type == "ipu":
        return ipu.Training(model, optimizer, mesh, data, loss_fn, max_grad_norm, steps, options)
    _start_on(model, mesh, data)
    first, parts = (data.rank * steps, data.size() * steps) if data else (0, steps)

    def step(*args: Any, **kwargs: Any) -> Tensor:
        if parts > 1:
            batch_size(args, kwargs, parts, f"{parts // steps} data replica(s) x {steps} accumulation step(s)")
        weights = loss_weights(model if loss_fn is None else None, kwargs, parts)
        device, losses = device_of(model), []
        with _noting_failure(mesh), torch.enable_grad():
            model.zero_grad(set_to_none=True)
            # Different examples get different masks, while the stream that makes batches stays shared.
            with private_random(data.rank, device) if data else nullcontext():
                for index in range(first, first + steps):
                    own_args, own_kwargs = _on(device, part_of((args, kwargs), index, parts))
                    loss = loss_of(model(*own_args, **own_kwargs), loss_fn)
                    loss = loss.to(WIDER.get(loss.dtype, loss.dtype)) * (weights[index] / steps)
                    loss.backward()
                    losses.append(loss.detach() if weights[index] else torch.zeros_like(loss))  # else NaN
            mean = torch.stack(losses).sum()
            if data is not None:
                average(model, data)
                mean = apply(ALL_REDUCE, mean, data) / data.size()
            if max_grad_norm is not None:
                clip_grad_norm_(model, max_grad_norm)
            optimizer.step()
        return mean

    return step


def inference_model(
    model: nn.Module, mesh: Mesh, *, options: Any = None, data_axis: Axis | None = "data"
) -> Callable[..., Any]:
    """A function that calls `model` in eval mode, without gradients, on one global batch.

    Dim 0 of the arguments is split over the data axis. Every replica gets the whole batch's outputs:
    tensors are joined along dim 0, and scalars averaged.
    """
    mesh = as_mesh(mesh)
    data = data_mesh(model, mesh, data_axis)
    run: Callable[..., Any]
    if mesh.device_type == "ipu":
        run = ipu.Inference(model, mesh, data, options)
    else:
        _start_on(model, mesh, data)

        def run(*args: Any, **kwargs: Any) -> Any:
            index, parts = (data.rank, data.size()) if data else (0, 1)
            rows = batch_size(args, kwargs, parts, f"{parts} data replicas") // parts if data else 0
            own_args, own_kwargs = _on(device_of(model), part_of((args, kwargs), index, parts))
            output = model(*own_args, **own_kwargs)
            return output if data is None else map_tensors(lambda x, path: _join(x, path, rows, data), output, "output")

    def forward(*args: Any, **kwargs: Any) -> Any:
        modes = [(module, module.training) for module in model.modules()]
        try:
            model.eval()
            with torch.no_grad():
                return run(*args, **kwargs)
        finally:
            for module, training in modes:
                module.training = training

    return forward


def _join(x: Tensor, path: str, rows: int, data: Mesh) -> Tensor:
    if not x.ndim:
        return apply(ALL_REDUCE, x, data) / data.size()
    if len(x) % rows:
        raise ShardValueError(
            f"{path} has shape {tuple(x.shape)}, so dim 0 is not this replica's {rows} of the batch and cannot "
            "be joined; leave it out of the output, or pass data_axis=None"
        )
    return apply(Collective("unshard", join=Cut(0)), x, data)


def _start_on(model: nn.Module, mesh: Mesh, data: Mesh | None) -> None:
    """Arrange the first weights and the random streams, unless `parallelize` has."""
    if note_of(model).mesh != mesh:
        # Not along a tensor axis, where a layer that calls the matmuls itself may hold undeclared shards.
        if data is not None:
            broadcast_weights(model, data)
        attach_streams(model)
        add_to_note(model, mesh=mesh)


def _on(device: torch.device, batch: Any) -> Any:
    return batch if device.type == "cpu" else map_tensors(lambda x, _: x.to(device), batch)


@contextmanager
def _noting_failure(mesh: Mesh) -> Iterator[None]:
    """A replica that catches a step's error and goes on would otherwise add the wrong tensors, silently."""
    try:
        yield
    except ReplicaMismatchError:
        raise  # all members of the group have seen it
    except BaseException:
        note_failed_step(mesh.ranks)
        raise
    finally:
        leave()  # an error between a column and a row layer leaves a private stream on
