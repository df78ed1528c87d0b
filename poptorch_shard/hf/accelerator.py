"""accelerate's `Accelerator` on a mesh, where each tensor group takes the place of one process."""

from __future__ import annotations

import dataclasses
import math
import socket
from contextlib import contextmanager
from functools import partial
from typing import Any, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from ..checkpoint.files import full_state_dict
from ..collectives.errors import ShardError, ShardValueError
from ..collectives.membership import resolve
from ..collectives.runtime import current, thread
from ..compat import accelerate as compat
from ..compat.torch import uncompiled
from ..compat.transformers import base_class
from ..layout.mesh import Axis, Mesh, as_mesh, exchange_over
from ..parameters.optimizers import is_replaced
from ..parameters.record import record_of
from ..training.other_loops import average_copies, clip_by_norm, line_of, shard_if_dense, start_together
from . import accelerator_files, gathering
from .loaders import Batches, Place, dealt, is_dealt, without_first
from .main_process import MainProcessHelpers
from .refusals import check_accelerator, check_accelerator_options


class Accelerator(MainProcessHelpers, base_class("accelerate", "Accelerator")):  # type: ignore[misc]
    """An `accelerate.Accelerator` for a sharded model. Every replica builds one, and runs the same loop.

    With `n` replicas on the axis "data", the loop computes what it would on `n` processes with the dense model and DDP.
    So `num_processes` and `process_index` count along that axis, but only the mesh's first replica `is_main_process`.

    Args:
        mesh: with the axis "data", "tensor" or both. A 1-D mesh with any other name is a tensor axis.
        kwargs: those of accelerate's, except for its other kinds of parallelism.
    """

    def __init__(self, mesh: Mesh, **kwargs: Any) -> None:
        if base_class("accelerate", "Accelerator") is object:
            raise ShardError("ps.hf.Accelerator needs accelerate; pip install accelerate")
        mesh = as_mesh(mesh)
        check_accelerator_options(mesh, kwargs)
        super().__init__(**{"cpu": mesh.device_type == "cpu", **kwargs})
        check_accelerator(self)
        self._join(mesh, torch.device(mesh.device_type or self.device.type))

    def _join(self, mesh: Mesh, device: torch.device, context_axis: Axis | None = None) -> None:
        """Take this replica's place on the mesh, instead of the one that accelerate has found in the world."""
        self._mesh, self._data, self._context_axis = mesh, line_of(mesh, "data"), context_axis
        self._place = Place(0, 1) if self._data is None else Place(self._data.rank, self._data.size())
        self._position = mesh.ranks.index(current().rank)
        self._unsynced: list[nn.Module] = []  # the models inside `no_sync`
        self.rows: int | None = None  # of the last batch from a loader that we deal out; 0 for a stand-in
        hosts = exchange_over(mesh, socket.gethostname())
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        local_rank = hosts[: self._position].count(hosts[self._position])
        self.state: Any = compat.state_without_ddp(self.state, *self._place, local_rank, device)
        self.rng_types: list[str] = []
        self.dataloader_config: Any = dataclasses.replace(self.dataloader_config, dispatch_batches=False)
        if thread.runtime is not None:  # simulated replicas are at different points of their loops
            self.gradient_state: Any = compat.own_copy(self.gradient_state)

    # Preparing

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        """As accelerate's. A dense model is sharded by `ps.parallelize`, and the optimizers given with it follow."""
        optimizers = [each for each in args if isinstance(each, torch.optim.Optimizer)]
        for model in (each for each in args if isinstance(each, nn.Module)):
            shard_if_dense(model, self._mesh, optimizers)
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """Shard the model if it is dense, and add mixed precision and compilation."""
        shard_if_dense(model, self._mesh)
        prepared = super().prepare_model(model, device_placement, evaluation_mode)
        start_together(uncompiled(model), self._mesh, self._context_axis)
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        """Have it step only when the accumulation ends."""
        if any(is_replaced(parameter) for group in optimizer.param_groups for parameter in group["params"]):
            raise ShardValueError(
                "the optimizer holds parameters that sharding has replaced, and would not train them; pass a dense "
                "model and its optimizer to one call of prepare, or build the optimizer after the model is sharded"
            )
        if not compat.is_prepared(optimizer) and optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())  # which moves the state to the parameters' device
        prepared = super().prepare_optimizer(optimizer, device_placement=False)
        prepared.gradient_state = self.gradient_state
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Have it step with its optimizer, once for each data replica unless batches are split."""
        if compat.is_prepared(scheduler):
            return super().prepare_scheduler(scheduler)
        schedulers = compat.prepared_by(self).schedulers
        optimizers = super().prepare_scheduler(scheduler).optimizers
        schedulers[-1] = own = _Scheduler(scheduler, optimizers, self.step_scheduler_with_optimizer, split_batches=True)
        own.gradient_state, own.repeats = self.gradient_state, 1 if self.split_batches else self.num_processes
        return own

    def prepare_data_loader(self, data_loader: Any, device_placement: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A loader of this data replica's batches. All replicas shuffle as the first one does."""
        from accelerate.data_loader import get_sampler  # type: ignore[import-untyped, unused-ignore]

        if compat.is_prepared(data_loader):
            return super().prepare_data_loader(data_loader)
        # accelerate could fill up the last round of a stream, but would not know which samples to leave out of metrics.
        if isinstance(data_loader.dataset, IterableDataset) and self._data is not None:
            return self._deal(data_loader, 0, self.device_placement if device_placement is None else device_placement)
        loader = super().prepare_data_loader(data_loader, device_placement, *args, **kwargs)
        loader.gradient_state = self.gradient_state
        for sampler in (get_sampler(data_loader), get_sampler(loader)):  # the second, if it has replaced the first
            _shuffle_alike(sampler, self._mesh)
        return loader

    def _deal(self, loader: Any, seed: int, to_device: bool) -> Batches:
        """A loader that repeats no sample. A data replica for which none is left gets a stand-in."""
        from accelerate.data_loader import prepare_data_loader

        config = self.dataloader_config
        own = prepare_data_loader(
            dealt(loader, self._place, seed, self.split_batches),
            self.device,
            num_processes=1,
            process_index=0,
            put_on_device=to_device,
            dispatch_batches=False,
            use_seedable_sampler=config.use_seedable_sampler,
            data_seed=config.data_seed,
            non_blocking=config.non_blocking,
            use_stateful_dataloader=config.use_stateful_dataloader,
        )
        own.gradient_state = self.gradient_state
        compat.prepared_by(self).loaders.append(batches := Batches(own, partial(setattr, self, "rows")))
        return batches

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """The loader without the batches that were trained on already."""

        def skip(loader: Any, count: int) -> Any:
            shorter = super(Accelerator, self).skip_first_batches(loader, count)
            shorter.gradient_state = self.gradient_state
            return shorter

        return without_first(skip, dataloader, num_batches)

    # Gradients

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Run backward. Unless gradients are being accumulated, average them over the data axis."""
        super().backward(loss, **kwargs)
        for model in self._models_to_train() if self.sync_gradients else ():
            if model not in self._unsynced:
                average_copies(model, self._data)

    def _models_to_train(self) -> list[nn.Module]:
        return list(dict.fromkeys(map(uncompiled, compat.prepared_by(self).models)))

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """In this block, `backward` does not average the model's gradients."""
        self._unsynced.append(uncompiled(model))
        try:
            yield
        finally:
            self._unsynced.pop()

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip by the norm of the dense gradients, and return that norm."""
        self.unscale_gradients()
        return clip_by_norm(self._models_to_train(), parameters, max_norm, norm_type)

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        """Refused on a data axis, since it needs DDP."""
        if self._data is not None:
            raise ShardValueError(
                "join_uneven_inputs needs DDP; leave even_batches=True, so that all data replicas take the same steps"
            )
        return super().join_uneven_inputs(joinables, even_batches)

    # Values of the data replicas

    @property
    def use_distributed(self) -> bool:
        """Whether there are several data replicas."""
        return self._data is not None

    def gather(self, tensor: Any) -> Any:
        """The data replicas' tensors, joined along dim 0."""
        return gathering.on_tensors(partial(gathering.gather_rows, data=self._data), tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """As `gather`, without the samples that only fill up the last round of batches. It also takes lists."""
        state, are_objects = self.gradient_state, use_gather_object or not gathering.has_only_tensors(input_data)
        count = state.remainder if state.end_of_dataloader and state.remainder > 0 else None
        is_stand_in = False
        if is_dealt(state.active_dataloader):
            count, is_stand_in = None, self.rows == 0

        def real_rows(x: Tensor) -> Tensor:
            rows = gathering.gather_rows(torch.atleast_1d(x)[:0] if is_stand_in else x, self._data)
            return rows[:count] if rows.ndim else rows

        if not are_objects:
            return gathering.on_tensors(real_rows, input_data)
        items = gathering.gather_items([] if is_stand_in else input_data, self._data)
        return items[:count] if count and isinstance(items, (list, tuple, Tensor)) else items

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """The sum or mean over the data replicas. accelerate uses `scale` only on TPUs."""
        return gathering.on_tensors(partial(gathering.reduce, data=self._data, reduction=reduction), tensor)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        """Pad `dim` to the longest among the data replicas."""
        return gathering.on_tensors(
            lambda x: gathering.pad_to_longest(x, self._data, dim, pad_index, pad_first), tensor
        )

    def check_trigger(self) -> bool:
        """Whether any replica of the mesh has called `set_trigger` since the last check."""
        is_set = any(exchange_over(self._mesh, bool(self.flag_tensor)))
        self.flag_tensor: Any = None
        return is_set

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        """A block that gets this data replica's share of `inputs`."""
        return base_class("accelerate", "PartialState").split_between_processes(self.state, inputs, apply_padding)

    # Trackers

    def init_trackers(self, *args: Any, **kwargs: Any) -> None:
        """Start them on the mesh's first replica, which is then the only one that logs."""
        self.on_main_process(super().init_trackers)(*args, **kwargs)

    def end_training(self) -> None:
        """Finish the trackers. The replicas stay connected, since a pool may give them more work."""
        for tracker in self.trackers:
            tracker.finish()

    # Files. All replicas must call these.

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """The dense model's state dict, on the CPU of every replica."""
        return super().get_state_dict(model, unwrap) if record_of(model).mesh is None else full_state_dict(model)

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """Write `obj` once. Split tensors in it are written dense; if it has none, the first replica may call alone."""
        accelerator_files.save(self, self._mesh, obj, f, safe_serialization)

    def save_model(
        self, model: nn.Module, save_directory: Any, max_shard_size: int | str = "10GB", safe_serialization: bool = True
    ) -> None:
        """Write the dense model's weights."""
        save = super().save_model
        accelerator_files.save_model(
            self._mesh,
            self.unwrap_model(model),
            save_directory,
            lambda dense: save(dense, save_directory, max_shard_size, safe_serialization),
        )

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True) -> Any:
        """Write the folder that accelerate would for the dense model. It loads on any mesh, and without one."""
        return accelerator_files.save_state(self, self._mesh, output_dir, safe_serialization)

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **load_model_func_kwargs: Any) -> None:
        """Load a folder of `save_state`, or of accelerate's own. Each replica reads only its shards."""
        with accelerator_files.loading_shards(self, load_model_func_kwargs.get("strict", True)):
            super().load_state(input_dir, {"mmap": True, **(load_kwargs or {})}, **load_model_func_kwargs)
        self.step: int = exchange_over(self._mesh, self.step)[0]  # a smaller data axis has left no file for some


class _Scheduler(base_class("accelerate.scheduler", "AcceleratedScheduler")):  # type: ignore[misc]
    """accelerate's own would step once for each replica in the world."""

    repeats = 1

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not (self.step_with_optimizer and self.gradient_state.sync_gradients):
            return super().step(*args, **kwargs)  # type: ignore[no-any-return]
        for _ in range(self.repeats):  # the last round of batches may have been filled up
            if getattr(self.scheduler, "last_epoch", 0) < getattr(self.scheduler, "total_steps", math.inf):
                super().step(*args, **kwargs)


def _shuffle_alike(sampler: Any, mesh: Mesh) -> None:
    """Give a sampler the random state that it has on the mesh's first replica.

    On a data axis accelerate has given it a generator. Else it may use the default one, which a tensor group shares.
    """
    if hasattr(sampler, "initial_seed"):
        sampler.initial_seed = exchange_over(mesh, sampler.initial_seed)[0]
    elif isinstance(getattr(sampler, "generator", None), torch.Generator):
        for axis in range(mesh.ndim):
            sampler.generator.set_state(resolve(mesh[axis]).from_first(sampler.generator.get_state()).clone())
