"""The models, meshes and settings that `ps.hf.Accelerator` and `ps.hf.Trainer` refuse."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Mapping, Sequence

from torch import nn

from ..collectives.errors import ReplicaMismatchError, ShardTypeError, ShardValueError
from ..collectives.runtime import current
from ..layout.mesh import Axis, Mesh, is_running, refuse_outsider
from ..parameters import fsdp
from ..parameters.record import record_of
from ..plans.meta import refuse_meta
from ..training.settings import data_mesh

# Settings that must be off, and why.
_TRAINING_ARGUMENTS = {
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
_OTHER_PARALLELISM = (
    *("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin"),
    *("megatron_lm_plugin", "torch_tp_plugin", "parallelism_config"),
)
_MESH_DECIDES = "since the mesh says how the model is split; for FSDP, use ps.fully_shard"


def check_accelerator_options(mesh: Mesh, options: Mapping[str, Any]) -> None:
    """Raise for a mesh or an argument that cannot work, before accelerate acts on it."""
    if mesh.device_type == "ipu":
        raise ShardValueError("ps.hf.Accelerator does not run on the IPU; use ps.training_model")
    if not is_running(mesh):
        raise ShardValueError(f"the replicas of {mesh} are not running; use ps.run_replicas or torchrun")
    refuse_outsider(mesh)
    if "context" in (mesh.names or ()) or (mesh.ndim > 1 and set(mesh.names or ()) != {"data", "tensor"}):
        raise ShardValueError(
            f'ps.hf.Accelerator takes a mesh with the axes "data" and "tensor", or one of them, got {mesh}; for a '
            "context axis, use ps.hf.Trainer or ps.training_model"
        )
    for name in _OTHER_PARALLELISM:
        if options.get(name) is not None:
            raise ShardValueError(f"ps.hf.Accelerator does not take {name}, {_MESH_DECIDES}")


def check_accelerator(accelerator: Any) -> None:
    """The same for the settings that it has ended up with, some of which `accelerate launch` passes in variables."""
    kind = "parallelism_config" if accelerator.parallelism_config else accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "parallelism_config"):
        raise ShardValueError(f"ps.hf.Accelerator does not run under accelerate's {kind}, {_MESH_DECIDES}")
    refused = {
        "fp8": (accelerator.fp8_enabled, "it replaces the sharded layers; use bf16"),
        "dispatch_batches": (accelerator.dispatch_batches, "each data replica loads its own batches"),
        "save_on_each_node": (
            accelerator.project_configuration.save_on_each_node,
            "all replicas write one checkpoint together",
        ),
        "rng_types": (
            any(each != "generator" for each in accelerator.rng_types),
            "only the sampler's generator is shared; call set_seed on all replicas",
        ),
    }
    for name, (is_on, why) in refused.items():
        if is_on:
            raise ShardValueError(f"ps.hf.Accelerator does not take {name}, since {why}")


def mesh_to_train_on(model: Any, context_axis: Axis | None) -> tuple[Mesh, Axis | None]:
    """The mesh that `model` was sharded on, and its context axis, which by default is the one of that name."""
    if not isinstance(model, nn.Module):
        raise ShardTypeError(f"ps.hf.Trainer takes a sharded model as model=, and no model_init; got {model!r:.60}")
    mesh = record_of(model).mesh
    if mesh is None and (line := fsdp.mesh_of(model)) is not None and line.size() == current().size:
        mesh = line
    if mesh is None:
        raise ShardValueError(
            f"this {type(model).__name__} is not sharded, so its mesh is unknown; use ps.hf.from_pretrained or "
            "ps.parallelize first"
        )
    if mesh.device_type == "ipu":
        raise ShardValueError("ps.hf.Trainer does not run on the IPU; use ps.training_model")
    refuse_meta(model)
    if context_axis is None and "context" in (mesh.names or ()):
        context_axis = "context"
    try:
        data_mesh(model, mesh, "data", context_axis)
    except ShardValueError as error:
        if context_axis is not None or fsdp.fully_sharded_modules(model):
            raise
        raise ShardValueError(
            f'ps.hf.Trainer deals batches over the axis "data", and the model must be sharded over the others, but its '
            f"mesh is {mesh}; use Mesh.from_shape((data, tensor), ('data', 'tensor'))"
        ) from error
    return mesh, context_axis


def check_arguments(args: Any, seeds: Sequence[Any]) -> None:
    """Raise for settings that cannot work on a mesh. `seeds` has every replica's `[seed, data_seed]`."""
    for names, why in _TRAINING_ARGUMENTS.items():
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
