"""Steps on an IPU mesh: PopTorch's executors, set up to give the values and gradients of one device."""

from __future__ import annotations

import importlib
import math
import sys
import warnings
import weakref
from typing import Any, Callable

import einops
import torch
from torch import Tensor, nn

from ..collectives.compat import Dropout
from ..collectives.errors import ShardError, ShardValueError
from ..nn.record import record_of
from ..nn.summing import summed_in_graph
from ..plans.pretrained import IGNORED_LABEL, has_pretrained
from .batches import Batch, map_tensors
from .settings import Setting, Update
from .weighting import loss_of

_executors: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[_Executor]] = weakref.WeakKeyDictionary()


def fetch_weights(model: nn.Module) -> None:
    """Bring the host's weights up to date with any training on the IPU."""
    for executor in list(_executors.get(model, ())):
        executor.fetch()


def weights_changed(model: nn.Module, but: object = None) -> None:
    """Have the IPU take the host's weights before its next call."""
    for executor in _executors.get(model, ()):
        executor.is_stale |= executor is not but


def refuse_optimizer_state(model: nn.Module) -> None:
    """Raise if PopTorch runs `model`, and so holds its optimizer's state."""
    if model in _executors or any(spec.mesh.device_type == "ipu" for spec in record_of(model).specs.values()):
        raise ShardValueError("PopTorch keeps the optimizer's state in its own form on the IPU; leave out optimizer")


def _poptorch() -> Any:
    try:
        return importlib.import_module("poptorch")
    except ImportError as error:
        raise ShardError(
            "a mesh with device_type='ipu' needs poptorch, from an enabled Poplar SDK; "
            "without one, leave device_type out and use ps.run_replicas"
        ) from error


class _Wrapper(nn.Module):
    def __init__(self, model: nn.Module, finish: Callable[[Any], Any]) -> None:
        super().__init__()
        self.model, self.finish = model, finish

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with summed_in_graph(self.model):
            return self.finish(self.model(*args, **kwargs))


class _Executor:
    """The replica groupings, and the weights' way between host and device."""

    wrapped: Any

    def __init__(self, setting: Setting) -> None:
        model, mesh, data, local, loss_weight, options = setting
        self.model, self.has_trained, self.is_stale, self._has_warned = model, False, False, False
        if local or loss_weight is not None:
            raise ShardValueError(
                'batch="local" and loss_weight are not supported on the IPU, where the host passes the whole batch '
                "and PopTorch gives its parts equal weights; leave them out"
            )
        poptorch, self.replicas = _poptorch(), mesh.size()
        self.data_size = data.size() if data else 1
        self.tensor_size = self.replicas // self.data_size
        wide = [mesh[axis] for axis in range(mesh.ndim) if mesh.shape[axis] > 1]
        if mesh.ranks != tuple(range(self.replicas)) or len(wide) > 1 + bool(data):
            raise ShardValueError(
                f"PopTorch can group replicas only as one data axis and one tensor axis of ascending ranks, not as "
                f"{mesh}; use Mesh.from_shape((data, tensor), ('data', 'tensor'), 'ipu')"
            )
        self.tensor_is_inner = data is None or data is wide[0]
        kinds = (poptorch.CommGroupType.Consecutive, poptorch.CommGroupType.Orthogonal)
        self._same_input, self._same_weight = kinds if self.tensor_is_inner else kinds[::-1]
        self.options = poptorch.Options() if options is None else options.clone()
        if self.options.replication_factor not in (1, self.replicas):
            raise ShardValueError(
                f"the options' replicationFactor is {self.options.replication_factor}, but the mesh has "
                f"{self.replicas} replicas; leave it out"
            )
        self.options.replicationFactor(self.replicas)
        if self.tensor_size > 1:
            self.options.inputReplicaGrouping(self.tensor_size, self._same_input)
        self.options.outputMode(poptorch.OutputMode.All)

    def fetch(self) -> None:
        if self.has_trained:
            self.has_trained = False
            self.wrapped.copyWeightsToHost()
            weights_changed(self.model, but=self)

    def __del__(self) -> None:
        if not sys.is_finalizing():  # or dropping the step would lose its training
            self.fetch()

    def _group_weights(self, wrapper: _Wrapper) -> None:
        specs, one_per_group = record_of(wrapper).specs, _poptorch().VariableRetrievalMode.OnePerGroup
        for name, parameter in wrapper.named_parameters():
            if parameter in specs and specs[parameter].mesh.device_type != "ipu":
                raise ShardValueError(f"{name[6:]} was sharded on a mesh without device_type='ipu'; use one mesh")
            if parameter in specs and specs[parameter].stacked:
                self.wrapped.per_replica_params[name] = (self._same_weight, self.data_size, one_per_group)
        _executors.setdefault(self.model, weakref.WeakSet()).add(self)

    def _check_parts(self, batch: Batch, steps: int) -> None:
        parts = steps * self.data_size
        over = f"{self.data_size} data replica(s) x {steps} accumulation step(s) and device iteration(s)"
        rows = batch.rows_to_split(over)
        if rows % parts or not rows:
            raise ShardValueError(
                f"a batch of {rows} cannot be split equally over {over}, as the IPU needs; use a multiple of {parts}, "
                "for instance with drop_last=True"
            )
        for name, x in batch.named().items():
            if isinstance(x, Tensor) and x.ndim and x.dtype in (torch.int32, torch.int64) and not self._has_warned:
                self._has_warned = len({int((part == IGNORED_LABEL).sum()) for part in x.chunk(parts)}) > 1
                if self._has_warned:
                    warnings.warn(
                        f"the parts of {name} have different numbers of ignored labels, but PopTorch gives them equal "
                        "weights, so a mean over labels differs from the whole batch's. Pad the parts alike",
                        stacklevel=4,
                    )

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], steps: int) -> Any:
        steps *= self.options.device_iterations
        if steps * self.data_size > 1:
            self._check_parts(Batch(args, kwargs), steps)
        if not self.has_trained:
            fetch_weights(self.model)
        if self.is_stale and self.wrapped.isCompiled():
            self.wrapped.copyWeightsToDevice()
        self.is_stale = False
        return self.wrapped(*args, **kwargs)


class Training(_Executor):
    """`poptorch.trainingModel`. Its executor is `.wrapped`."""

    grad_norm = None

    def __init__(self, setting: Setting, update: Update) -> None:
        super().__init__(setting)
        model, (optimizer, loss_fn, max_grad_norm, steps) = self.model, update
        poptorch, training = _poptorch(), self.options.Training
        self._refuse_unsupported(optimizer, max_grad_norm)
        if training.gradient_accumulation not in (1, steps):
            raise ShardValueError(
                f"the options' gradientAccumulation is {training.gradient_accumulation}; "
                "pass that as accumulation_steps= instead"
            )
        training.gradientAccumulation(steps)
        # The default divides every gradient by all replicas, which leaves a shard 1/T of its own.
        # A running mean divides by the replicas that share the weight.
        training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
        training.setMeanAccumulationAndReplicationReductionStrategy(poptorch.MeanReductionStrategy.Running)
        first = has_pretrained(model)
        wrapper = _Wrapper(model, lambda out: poptorch.identity_loss(loss_of(out, loss_fn, first), reduction="none"))
        self.wrapped = poptorch.trainingModel(wrapper, self.options, optimizer)
        self._optimizer, self._steps, self._settings = optimizer, steps, _settings(optimizer)
        self._group_weights(wrapper)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if not self.wrapped.isCompiled():
            self._refuse_dropout()
        if _settings(self._optimizer) != self._settings:  # a scheduler has stepped
            self.wrapped.setOptimizer(self._optimizer)
            self._settings = _settings(self._optimizer)
        with torch.enable_grad():  # as on the other back ends
            losses: Tensor = self._run(args, kwargs, self._steps)
        self.has_trained = True
        return losses.detach().float().mean()

    def _refuse_unsupported(self, optimizer: torch.optim.Optimizer, max_grad_norm: float | None) -> None:
        clips = (getattr(optimizer, "max_grad_norm", None) or math.inf) < math.inf
        if max_grad_norm is not None or (clips and self.tensor_size > 1):
            raise ShardValueError(
                "max_grad_norm is not supported on the IPU: PopTorch clips by each replica's own norm, so "
                "replicated weights would drift. Without a tensor axis, give it to a poptorch.optim optimizer"
            )
        if getattr(optimizer, "use_combined_accum", False):
            raise ShardValueError(
                "use_combined_accum=True makes PopTorch divide a shard's gradient by all replicas; turn it off"
            )

    def _refuse_dropout(self) -> None:
        for path, module in self.model.named_modules():
            if isinstance(module, Dropout) and module.training and module.p and self.tensor_size > 1:
                raise ShardValueError(
                    f"{path} is dropout with p={module.p}, which is not supported on an IPU tensor axis: PopTorch "
                    "gives every replica its own mask, so replicated weights would drift. Set p to 0"
                )


def _settings(optimizer: torch.optim.Optimizer) -> list[dict[str, str]]:
    return [{key: repr(value) for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


class Inference(_Executor):
    """`poptorch.inferenceModel`, with each output once rather than once for each replica."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        # PopTorch joins outputs along dim 0. With a new dim there, scalars and batches stay distinct.
        wrapper = _Wrapper(self.model, lambda out: map_tensors(lambda x, _: x.unsqueeze(0), out))
        self.wrapped = _poptorch().inferenceModel(wrapper, self.options)
        self._group_weights(wrapper)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return map_tensors(self._once, self._run(args, kwargs, 1))

    def _once(self, joined: Tensor, _: str) -> Tensor:
        replicas = "data group" if self.tensor_is_inner else "group data"
        pattern = f"(step {replicas}) ... -> group (step data) ..."
        parts: Tensor = einops.rearrange(joined, pattern, data=self.data_size, group=self.tensor_size)[0]
        if parts.ndim > 1:
            return parts.flatten(0, 1)
        return parts[0] if len(parts) == 1 else parts.sum() / len(parts)
