"""Checks what wraps a sharded model. torch's data parallelism would take different shards for copies."""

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
from .edits import around_calls
from .notes import note_of
from .record import full_name, known_models


def check_copies(tool: str, ranks: Iterable[int], line: Mesh, what: str, argument: str) -> None:
    """Raise unless all `ranks` have the same position on the axis of `line`. Each comes to the same verdict."""
    whole, ranks = whole_mesh(line), list(ranks)
    axis = next((each for each in (lines(whole, i) for i in range(whole.ndim)) if line.ranks in each), ())
    parallel = (*axis, *as_planned(line.get_group()).partition)
    if len({members.index(rank) for members in parallel for rank in set(ranks).intersection(members)}) > 1:
        raise ShardValueError(
            f"{tool} spans {name_replicas(ranks)}, which hold different shards of {what}, and would mix them up. "
            "Trainer, accelerate and Lightning do this by themselves under torchrun. Use ps.hf.Trainer, "
            "ps.hf.Accelerator, poptorch_shard.lightning.ShardStrategy or ps.training_model, or give it only the data "
            f"axis of your mesh, as in {argument}"
        )


def _shards(model: nn.Module) -> dict[str, Mesh]:
    """The line over which each split tensor is split, by its name."""
    return {
        full_name(path, name): spec.mesh
        for path, module in model.named_modules()
        for name, spec in note_of(module).specs.items()
    }


def check_parent(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    """Runs as `wrapper` takes its child: in DDP's constructor, that is before it communicates or changes a weight."""
    if is_compiling() or model is None:  # a slice of a ModuleList comes here, and a graph would depend on all we read
        return
    if wrapper not in known_models and (note_of(model).specs or model in known_models):
        known_models.add(wrapper)
    if isinstance(wrapper, DistributedDataParallel):
        _check_ddp(wrapper, model)
    elif isinstance(wrapper, DataParallel) and any(line.size() > 1 for line in _shards(model).values()):
        around_calls(wrapper, before=_check_devices)  # it has not chosen them yet


def _check_ddp(wrapper: DistributedDataParallel, model: nn.Module) -> None:
    ranks = dist.get_process_group_ranks(wrapper.process_group)
    shards = reversed(_shards(model).items())
    argument = 'process_group=mesh.to_device_mesh().get_group("data")'
    for line, path in {line: path for path, line in shards if path not in wrapper.parameters_to_ignore}.items():
        check_copies("DistributedDataParallel", ranks, line, path, argument)
        if line.size() > 1:
            warnings.warn(
                "DistributedDataParallel gathers each split gradient, and keeps a dense copy of it. "
                "ps.reduce_gradients and ps.training_model average the shards, in less time and memory",
                stacklevel=1,
            )


def _check_devices(wrapper: DataParallel[nn.Module], *_: object) -> None:
    if len(wrapper.device_ids) > 1:
        raise ShardValueError(
            f"DataParallel would run this replica's shards on the devices {wrapper.device_ids} at once, and mix up "
            "their collectives. Give each replica one device, and use a data axis with ps.training_model"
        )


def refuse_early_wrappers(model: nn.Module) -> None:
    """Raise if DDP wraps a part of `model` that has just been sharded."""
    for path, module in model.named_modules():
        if isinstance(module, DistributedDataParallel) and _shards(module):
            raise ShardValueError(
                f"{path or 'the model'} is a DistributedDataParallel, which holds the dense parameters and would not "
                "average their shards' gradients; call ps.parallelize first, then wrap the model over the data axis"
            )
