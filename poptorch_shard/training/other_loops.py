"""What a sharded model needs in the training loop of another library, where a dense one would get DDP.

A tensor group takes the place of one process. So the data replicas' gradients are averaged, and their buffers follow
the first one's.
"""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..collectives.errors import ShardValueError
from ..collectives.functions import apply
from ..collectives.pairs import Collective
from ..compat.torch import unsaved_buffers
from ..layout.mesh import Axis, Mesh
from ..nn.streams import DataStreams
from ..nn.styles import Style
from ..parameters import fsdp
from ..parameters.notes import note_of
from ..parameters.optimizers import watch_steps
from ..parameters.record import known_models, record_of
from ..plans.meta import refuse_meta
from ..plans.parallelize import parallelize
from .averaging import average
from .gradients import clip_grad_norm_
from .runner import start_alike
from .settings import Setting, data_mesh

Optimizer = torch.optim.Optimizer


def line_of(mesh: Mesh, axis: Axis | None) -> Mesh | None:
    """The replicas along `axis`, if the mesh has it and there are several."""
    has_axis = isinstance(axis, int) or axis in (mesh.names or ())
    return mesh[axis] if axis is not None and has_axis and mesh.size(axis) > 1 else None


def shard_if_dense(
    model: nn.Module,
    mesh: Mesh,
    optimizers: Iterable[Optimizer] = (),
    plan: Mapping[str, Style] | None = None,
    example_inputs: Any = None,
) -> None:
    """Shard `model` over the mesh's tensor axis, unless it is already. The optimizers then hold its new parameters."""
    refuse_meta(model)
    axis = 0 if mesh.ndim == 1 and mesh.names not in (("data",), ("context",)) else "tensor"
    if record_of(model).axes or line_of(mesh, axis) is None:
        return
    names = {parameter: name for name, parameter in model.named_parameters()}
    parallelize(model, mesh, plan, example_inputs=example_inputs)
    now = dict(model.named_parameters(remove_duplicate=False))
    for optimizer in optimizers:
        state = optimizer.state_dict()
        for group in optimizer.param_groups:
            group["params"][:] = [now.get(names[old], old) if old in names else old for old in group["params"]]
        optimizer.load_state_dict(state)  # which cuts it


def start_together(model: nn.Module, mesh: Mesh, context_axis: Axis | None = None) -> None:
    """Check that `model` fits the mesh, and give its copies on the data and context axes the first one's weights."""
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ShardValueError(
            "the gradients are averaged over the mesh's data axis already; pass the model without DDP"
        )
    data, context = data_mesh(model, mesh, "data", context_axis), line_of(mesh, context_axis)
    is_known = any(note_of(module).mesh == mesh for module in model.modules())
    start_alike(Setting(model, mesh, data, context, is_local=True, loss_weight=None, options=None))
    if not is_known:  # else `parallelize` has arranged this
        if data is not None:
            DataStreams(data).attach(model)
        known_models.add(model)
        watch_steps()


@torch.no_grad()
def average_copies(model: nn.Module, line: Mesh | None) -> None:
    """After backward: average the gradients along `line`, and take its first replica's buffers."""
    if line is None or not any(parameter.requires_grad for parameter in model.parameters()):
        return
    fsdp.reshard(model)
    average(model, line, 1 / line.size())
    unsaved = {id(buffer) for module in model.modules() for buffer in unsaved_buffers(module)}
    for buffer in model.buffers():
        if id(buffer) not in unsaved:
            own = fsdp.local_part(buffer).data  # a graph that was retained may hold it
            own.copy_(apply(Collective("broadcast", src=0), own, line))


def clip_by_norm(
    models: Sequence[nn.Module], parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
) -> Tensor:
    """As torch's `clip_grad_norm_`. For all gradients of one of `models` it uses ours, which `fully_shard` needs."""
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    trained = {parameter for parameter in listed if parameter.grad is not None}
    for model in models if norm_type == 2 and max_norm > 0 else ():
        if trained == {parameter for parameter in model.parameters() if parameter.grad is not None}:
            return clip_grad_norm_(model, float(max_norm))
    return nn.utils.clip_grad_norm_(listed, max_norm, norm_type)
