"""A strategy for Lightning's `Trainer` and for Fabric, with which each tensor group takes the place of one process."""

from __future__ import annotations

import copy
import os
import zipfile
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .checkpoint.torch_file import fit_optimizer_state, fit_weights, read_mapped, save_dense, write_dense
from .collectives.errors import ShardValueError, check_count
from .collectives.runtime import thread
from .compat import lightning as compat
from .layout.mesh import Mesh, exchange_over
from .nn.streams import leave, private_random
from .nn.styles import Style
from .parameters.record import record_of
from .plans.direct_calls import DirectCalls, watch_direct_calls
from .plans.matching import match_globs
from .training.batches import Batch
from .training.guards import Guard
from .training.other_loops import average_copies, line_of, shard_if_dense, start_together

# isort: split
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.seed import pl_worker_init_function
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

__all__ = ["ShardStrategy"]


class ShardStrategy(compat.TrainerStrategy, compat.FabricStrategy):  # type: ignore[misc]
    """Shards the model over groups of `tensor` devices. The groups form a data axis.

    With `n` groups, a run computes what the strategy "ddp" would on `n` devices with the dense model, and writes the
    same checkpoints. Sums and gathers, as of `self.log` and torchmetrics, count each group once.

    Args:
        tensor: the number of replicas that share one copy of the model.
        plan, example_inputs: as for `ps.parallelize`, which is called on each module that is not sharded yet. The
            inputs are by default a `LightningModule`'s `example_input_array`.
    """

    def __init__(self, tensor: int, plan: Mapping[str, Style] | None = None, example_inputs: Any = None) -> None:
        compat.FabricStrategy.__init__(self)
        compat.TrainerStrategy.__init__(self)
        self._tensor, self._plan, self._example_inputs = check_count("tensor", tensor), plan, example_inputs
        self._mesh: Mesh | None = None
        self._models: list[nn.Module] = []
        self._unsynced: list[nn.Module] = []  # those whose gradients are being accumulated
        self._direct_calls: list[DirectCalls] = []
        self._steps_run: set[str] = set()  # the names of Trainer's, since `setup`
        compat.set_backward_sync_control(self, _FabricsNoSync(self._no_sync))

    @property
    def _base(self) -> Any:
        """Both base classes have some methods of one name, which take different arguments."""
        return compat.FabricStrategy if compat.is_under_fabric(self) else compat.TrainerStrategy

    # The replicas

    @property
    def mesh(self) -> Mesh:
        """The replicas, with the axes "data" and "tensor"."""
        if self._mesh is None:
            raise ShardValueError(
                "the replicas have not started; use the mesh in setup or configure_model, or after fabric.launch()"
            )
        return self._mesh

    def _configure_launcher(self) -> None:
        """Trainer and Fabric call this last, when they have given the strategy all its settings."""
        if thread.runtime is not None:
            raise ShardValueError(
                "Lightning keeps a replica's rank in global variables, so ShardStrategy cannot run in the simulator; "
                'use backend="shm", "gloo" or "nccl", or let Lightning or torchrun start the replicas'
            )
        if type(self.cluster_environment) is LightningEnvironment and dist.is_initialized():
            self.cluster_environment: Any = _Running()
        elif self.num_nodes * self.num_processes % self._tensor:
            self._refuse_count(self.num_nodes * self.num_processes)
        if type(self.checkpoint_io) is TorchCheckpointIO:
            self.checkpoint_io: Any = _MappedIO()
        self.set_world_ranks()
        super()._configure_launcher()

    def _refuse_count(self, count: int) -> None:
        raise ShardValueError(
            f"{count} device(s) do not form groups of tensor={self._tensor}; pass a multiple of that as devices="
        )

    @property
    def root_device(self) -> Any:
        """This replica's device."""
        if not isinstance(self.cluster_environment, _Running):
            return super().root_device
        kind = self.parallel_devices[0].type
        return torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)

    def setup_environment(self) -> None:
        """Connect the replicas, and make their mesh."""
        super().setup_environment()
        if self.world_size % self._tensor:
            self._refuse_count(self.world_size)
        if self._mesh is None:
            self._mesh = Mesh.from_shape((-1, self._tensor), ("data", "tensor"), self.root_device.type)
        compat.set_metrics_group(_data_group(self._mesh))

    def teardown(self) -> None:
        """Trainer calls this after each run. Fabric does not, since its run is the rest of the program."""
        compat.set_metrics_group(None)
        self._stop_watching()
        self._base.teardown(self)

    # Batches

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """The members of a tensor group load the same samples."""
        return {"num_replicas": self.mesh.size("data"), "rank": self.mesh["data"].rank}

    def process_dataloader(self, dataloader: Any) -> Any:
        """After `seed_everything(workers=True)`, their workers draw the same random numbers too."""
        start = getattr(dataloader, "worker_init_fn", False)
        is_seeded = start is None and int(os.environ.get("PL_SEED_WORKERS", 0))
        if is_seeded or getattr(start, "func", None) is pl_worker_init_function:
            dataloader.worker_init_fn = partial(pl_worker_init_function, rank=self.mesh["data"].rank)
        return dataloader

    # Sharding

    def setup(self, trainer: Any) -> None:
        """For Trainer: shard the module, and then make its optimizers."""
        if compat.syncs_batch_norm(self):
            raise ShardValueError(
                "sync_batchnorm=True would mix the statistics of a whole tensor group; use ps.training_model, which "
                "shares them over the data axis"
            )
        self.accelerator.setup(trainer)
        self._models.clear()
        self._steps_run.clear()
        self._shard(self.precision_plugin.convert_module(self.lightning_module), [])
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        for optimizer in self.optimizers:
            self.setup_optimizer(optimizer)
        self._guard = Guard(self.lightning_module, None, True)  # data replicas may evaluate unequal numbers of batches
        self._streams = record_of(self.lightning_module).streams

    def setup_module(self, module: nn.Module) -> nn.Module:
        """For Fabric: shard the module."""
        return self.setup_module_and_optimizers(module, [])[0]  # type: ignore[no-any-return]

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Any], scheduler: Any = None) -> Any:
        """For Fabric: the same, and the optimizers get its new parameters."""
        self._shard(module, optimizers)
        self._direct_calls += watch_direct_calls(module)
        return module, list(map(self.setup_optimizer, optimizers)), scheduler

    def setup_optimizer(self, optimizer: Any) -> Any:
        """Have it take its shards of a dense state."""
        optimizer.register_load_state_dict_pre_hook(fit_optimizer_state)
        return optimizer

    def module_to_device(self, module: nn.Module) -> None:
        """For Fabric."""
        module.to(self.root_device)

    def tensor_init_context(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer's or Fabric's own."""
        return self._base.tensor_init_context(self, *args, **kwargs)

    def _shard(self, module: nn.Module, optimizers: list[Any]) -> None:
        inputs = getattr(module, "example_input_array", None) if self._example_inputs is None else self._example_inputs
        called, plan = _called_part(module, None if record_of(module).axes else self._plan)
        shard_if_dense(called, self.mesh, optimizers, plan, inputs)
        start_together(module.to(self.root_device), self.mesh)
        for metric in module.modules():  # which may be computed after the run too
            if isinstance(metric, Metric) and metric.process_group is None and metric.dist_sync_fn is None:
                metric.dist_sync_fn = partial(_gather_metric, self.mesh)
        self._models.append(module)

    # Trainer's steps, which need not go through the module's own call

    def _run_step(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if step.__name__ not in self._steps_run:  # each may call other parts of the module
            self._steps_run.add(step.__name__)
            self._stop_watching()
            self._direct_calls = watch_direct_calls(self.lightning_module)
        self._guard(Batch(args, kwargs))
        for streams in self._streams:
            streams.synchronise(self.lightning_module)
        data = line_of(self.mesh, "data")
        with nullcontext() if data is None else private_random(data.rank, self.root_device):
            try:
                return step(*args, **kwargs)
            finally:
                leave()

    def _stop_watching(self) -> None:
        while self._direct_calls:
            self._direct_calls.pop().remove()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run it with random numbers that a tensor group shares, and that differ between the groups."""
        return self._run_step(super().training_step, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """The same."""
        return self._run_step(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """The same."""
        return self._run_step(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """The same."""
        return self._run_step(super().predict_step, args, kwargs)

    # Gradients

    def backward(self, loss: Tensor, owner: Any, *args: Any, **kwargs: Any) -> Any:
        """Run backward, and average the gradients over the data axis before `on_after_backward` sees them.

        `owner` is Trainer's optimizer, or Fabric's module.
        """
        if compat.is_under_fabric(self):
            compat.FabricStrategy.backward(self, loss, owner, *args, **kwargs)
            return self._average()
        precision, module = self.precision_plugin, self.lightning_module
        loss = precision.pre_backward(loss, module)
        precision.backward(loss, module, owner, *args, **kwargs)
        self._average()
        return precision.post_backward(loss, module)

    def _average(self) -> None:
        for model in self._models:
            if model not in self._unsynced:
                average_copies(model, line_of(self.mesh, "data"))

    @contextmanager
    def _no_sync(self, model: nn.Module) -> Iterator[None]:
        self._unsynced.append(model)
        try:
            yield
        finally:
            self._unsynced.pop()

    def block_backward_sync(self) -> Any:
        """For Trainer: a block in which gradients are accumulated, and not averaged."""
        return self._no_sync(self.lightning_module)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer's or Fabric's own."""
        return self._base.optimizer_step(self, *args, **kwargs)

    # Values of the data replicas

    def _group_for(self, group: Any) -> Any:
        return _data_group(self.mesh) if group is None or group is dist.group.WORLD else group

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Reduce over the data axis, unless another `group` is given."""
        return super().reduce(tensor, self._group_for(group), reduce_op)

    all_reduce = reduce

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        """Stack the data replicas' tensors, unless another `group` is given."""
        return super().all_gather(tensor, self._group_for(group), sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Whether all replicas of the mesh say yes, or any."""
        decisions = exchange_over(self.mesh, bool(decision))
        return False not in decisions if all else True in decisions

    # Checkpoints

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Write the one file that the dense model would get. All replicas must call this."""
        (self._save_state if compat.is_under_fabric(self) else self._save)(*args, **kwargs)

    def _save_state(self, path: Any, state: Any, storage_options: Any = None, filter: Any = None) -> None:
        self._save(compat.state_dicts_in(self, state, filter), path, storage_options)

    def _save(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        path = self.broadcast(os.fspath(filepath))
        if type(self.checkpoint_io) is _MappedIO and "://" not in path and storage_options is None:
            save_dense(self.mesh, checkpoint, path)  # Lightning would first build the file in memory
        else:
            write = partial(self.checkpoint_io.save_checkpoint, path=path, storage_options=storage_options)
            write_dense(self.mesh, checkpoint, path, write, None)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """Load a file of any mesh, or of the dense model. Each replica reads only its shards."""
        if not compat.is_under_fabric(self):
            return super().load_checkpoint(*args, **kwargs)
        rest = compat.FabricStrategy.load_checkpoint(self, *args, **kwargs)
        return copy.deepcopy(rest)  # which the user may keep after the file has been written again

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """For Trainer."""
        self.load_module_state_dict(self.lightning_module, checkpoint["state_dict"], strict)

    def load_module_state_dict(self, module: nn.Module, state_dict: Any, strict: bool = True) -> None:
        """Load dense weights."""
        module.load_state_dict(fit_weights(module, state_dict), strict=strict)


class _Running(LightningEnvironment):
    """Replicas that have been started and connected already, as by `ps.run_replicas`."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return dist.get_world_size()

    def global_rank(self) -> int:
        return dist.get_rank()

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", dist.get_rank()))

    def teardown(self) -> None:
        """Leave the launcher's variables as they are."""


class _MappedIO(TorchCheckpointIO):
    """Maps a local file, where Lightning's own would read all of it on every replica."""

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> Any:
        if zipfile.is_zipfile(path):
            return read_mapped(os.fspath(path), weights_only)
        return super().load_checkpoint(path, map_location, weights_only)


class _FabricsNoSync(compat.BackwardSyncControl):  # type: ignore[misc]
    def __init__(self, no_sync: Callable[[nn.Module], Any]) -> None:
        self._no_sync = no_sync

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Any:
        return self._no_sync(module) if enabled else nullcontext()


def _called_part(module: nn.Module, plan: Any) -> tuple[nn.Module, Any]:
    """A module with no `forward` cannot be rehearsed. If one child holds all its weights, this is that and its plan."""
    count = len(list(module.parameters()))
    for name, child in () if compat.has_forward(module) else module.named_children():
        if compat.has_forward(child) and len(list(child.parameters())) == count:
            return child, plan and {path[len(name) + 1 :]: style for path, style in match_globs(module, plan).items()}
    return module, plan


def _data_group(mesh: Mesh) -> Any:
    return mesh.to_device_mesh().get_group("data")


def _gather_metric(mesh: Mesh, state: Tensor, group: object = None) -> list[Tensor]:
    return gather_all_tensors(state, _data_group(mesh))
