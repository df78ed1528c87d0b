"""The models and the `TrainingArguments` that `ps.hf.Trainer` refuses."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Sequence

from torch import nn

from ..collectives.errors import ReplicaMismatchError, ShardTypeError, ShardValueError
from ..layout.mesh import Mesh
from ..parameters.record import record_of
from ..plans.meta import refuse_meta
from ..training.gradients import data_mesh, reduces_in_backward

# Settings that must be off, and why.
_REFUSED = {
    ("fsdp", "deepspeed", "parallelism_config"): "the model's mesh says how it is split",
    ("fp16",): "this Trainer has no loss scaling; use bf16",
    ("auto_find_batch_size",): "only some replicas may run out of memory",
    ("use_liger_kernel",): "those kernels read a weight's memory, which holds only a shard",
    ("save_on_each_node", "enable_jit_checkpoint"): "all replicas write one checkpoint together",
    ("eval_use_gather_object",): "only tensors are gathered",
    (
        "accelerator_config.split_batches",
        "accelerator_config.dispatch_batches",
    ): "each data replica loads its own batches",
}
_STEP_IN_BACKWARD = ("lomo", "adalomo")


def mesh_of(model: Any) -> Mesh:
    """The mesh to train `model` on."""
    if not isinstance(model, nn.Module):
        raise ShardTypeError(f"ps.hf.Trainer takes a sharded model as model=, and no model_init; got {model!r:.60}")
    mesh = record_of(model).mesh
    if mesh is None:
        raise ShardValueError(
            f"this {type(model).__name__} is not sharded, so its mesh is unknown; use ps.hf.from_pretrained or "
            "ps.parallelize first"
        )
    if mesh.device_type == "ipu":
        raise ShardValueError("ps.hf.Trainer does not run on the IPU; use ps.training_model")
    if reduces_in_backward(model):
        raise ShardValueError(
            "ps.hf.Trainer averages the gradients itself, and takes no model under fully_shard or DDP; pass the model "
            "without, or use ps.training_model"
        )
    refuse_meta(model)
    return mesh


def data_line(model: nn.Module, mesh: Mesh) -> Mesh | None:
    """The mesh's axis "data", if it has more than one replica."""
    try:
        return data_mesh(model, mesh, "data")
    except ShardValueError as error:
        raise ShardValueError(
            f'ps.hf.Trainer deals batches over the axis "data", and the model must be sharded over the others, but its '
            f"mesh is {mesh}; use Mesh.from_shape((data, tensor), ('data', 'tensor'))"
        ) from error


def check_arguments(args: Any, seeds: Sequence[Any]) -> None:
    """Raise for settings that cannot work on a mesh. `seeds` has every replica's `[seed, data_seed]`."""
    for names, why in _REFUSED.items():
        for name in names:
            if attrgetter(name)(args):
                raise ShardValueError(f"ps.hf.Trainer does not take {name}, since {why}")
    if args.train_sampling_strategy == "batch_rebalance":
        raise ShardValueError('ps.hf.Trainer does not take "batch_rebalance", which goes by the rank in the world')
    if (optimizer := getattr(args.optim, "value", args.optim)) in _STEP_IN_BACKWARD:
        raise ShardValueError(f"optim={optimizer!r} steps before the gradients are averaged; use one such as AdamW")
    if any(each != seeds[0] for each in seeds):
        raise ReplicaMismatchError(
            f"the replicas have different [seed, data_seed]: {seeds}. Give all the same, so that they shuffle alike; "
            "data replicas still draw their own dropout masks"
        )
