"""Refuses torch's data parallelism among replicas that hold different shards, which it would take for copies."""

from __future__ import annotations

import warnings
from typing import Iterable

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ..collectives.compat import is_compiling
from ..collectives.errors import ShardValueError, name_replicas
from ..collectives.membership import as_planned
from ..layout.mesh import Mesh, lines, whole_mesh
from .adapters import is_peft
from .patches import around_calls, note_of
from .record import full_name


def check_copies(tool: str, ranks: Iterable[int], line: Mesh, what: str, argument: str) -> None:
    """Raise unless all `ranks` have the same position on the axis of `line`. Each comes to the same verdict."""
    whole, ranks = whole_mesh(line), list(ranks)
    axis = next((each for each in (lines(whole, i) for i in range(whole.ndim)) if line.ranks in each), ())
    parallel = (*axis, *as_planned(line.get_group()).partition)
    if len({members.index(rank) for members in parallel for rank in set(ranks).intersection(members)}) > 1:
        raise ShardValueError(
            f"{tool} spans {name_replicas(ranks)}, which hold different shards of {what}, and would mix them up. "
            "Trainer, accelerate and Lightning do this by themselves under torchrun. Train with ps.hf.Trainer or "
            f"ps.training_model, or give it only the data axis of your mesh, as in {argument}"
        )


def _shards(model: nn.Module) -> dict[str, Mesh]:
    return {
        full_name(path, name): spec.mesh
        for path, module in model.named_modules()
        for name, spec in note_of(module).specs.items()
    }


def check_wrapper(wrapper: nn.Module, _: str, model: nn.Module | None) -> None:
    """Runs as `wrapper` takes its child: in DDP's constructor, that is before it communicates or changes a weight."""
    if is_compiling():  # a slice of a ModuleList comes here, and a graph would depend on all of `sys.modules`
        return
    if isinstance(wrapper, DistributedDataParallel) and model is not None:
        ranks = dist.get_process_group_ranks(wrapper.process_group)
        shards = reversed(_shards(model).items())
        argument = 'process_group=mesh.to_device_mesh().get_group("data")'
        for line, name in {line: name for name, line in shards if name not in wrapper.parameters_to_ignore}.items():
            check_copies("DistributedDataParallel", ranks, line, name, argument)
    elif isinstance(wrapper, DataParallel) and model is not None and any(m.size() > 1 for m in _shards(model).values()):
        around_calls(wrapper, before=_check_devices)  # it has not chosen them yet
    elif is_peft(wrapper, "tuner") and model is not None and _shards(model):
        warnings.warn(
            "peft cannot add adapters to layers that are sharded already: it refuses them by name, and passes over "
            'them for "all-linear". Apply peft before ps.parallelize, or use ps.hf.from_pretrained(..., adapter=)',
            stacklevel=2,
        )


def _check_devices(wrapper: DataParallel[nn.Module], *_: object) -> None:
    if len(wrapper.device_ids) > 1:
        raise ShardValueError(
            f"DataParallel would run this replica's shards on the devices {wrapper.device_ids} at once, and mix up "
            "their collectives. Give each replica one device, and use a data axis with ps.training_model"
        )


def warn_of_trainer(model: nn.Module, *_: object) -> None:
    """Runs before a sharded model. Where accelerate sees no other replica it adds no DDP, and so gets no error."""
    if model.training and "_is_accelerate_prepared" in model.__dict__:
        warnings.warn(
            "accelerate or Trainer has prepared this sharded model. They clip by the norm of one replica's shards, "
            "which gives a wrong update. Train with ps.hf.Trainer or ps.training_model, or clip only with "
            "ps.clip_grad_norm_",
            stacklevel=1,
        )


def refuse_early_wrappers(model: nn.Module) -> None:
    """Raise if DDP wraps a part of `model` that has just been sharded."""
    for path, module in model.named_modules():
        if isinstance(module, DistributedDataParallel) and _shards(module):
            raise ShardValueError(
                f"{path or 'the model'} is a DistributedDataParallel, which holds the dense parameters and would not "
                "average their shards' gradients; call ps.parallelize first, then wrap the model over the data axis"
            )
