"""Steps on an IPU mesh: PopTorch's executors, set up to give the values and gradients of one device."""

from __future__ import annotations

import importlib
from contextlib import nullcontext
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ..collectives.compat_poptorch import group_weight, has_state_to_upload, note_step, steps_per_call
from ..collectives.errors import ShardError, ShardTypeError, ShardValueError
from ..collectives.ipu import tied_to
from ..compat.torch import is_compiled_in_place
from ..layout.mesh import Mesh
from ..parameters.device_copies import device_copies_of
from ..parameters.record import record_of
from ..parameters.summing import summed_everywhere
from ..plans.check import check_before_tracing
from ..plans.meta import refuse_meta
from ..plans.transformers.pretrained import has_pretrained
from ..plans.wrappers import is_compiled
from ..training.batches import Batch
from ..training.settings import Setting
from ..training.weighting.results import LOSS, OUTPUT, Result, loss_of
from ..training.weighting.tape import Tape
from .feed import Feed, Grid
from .optimizers import check_supported, native, settings_of
from .parts import EqualParts
from .random import NoDraws
from .weights import OnDevice, Resident, classes_kept, substituted


def _poptorch() -> Any:
    try:
        return importlib.import_module("poptorch")
    except ImportError as error:
        raise ShardError(
            "a mesh with device_type='ipu' needs poptorch, from an enabled Poplar SDK; "
            "without one, leave device_type out and use ps.run_replicas, or use the test double in docs/ipu.md"
        ) from error


def _wide_lines(mesh: Mesh) -> list[Mesh]:
    return [mesh[axis] for axis in range(mesh.ndim) if mesh.shape[axis] > 1]


def _check_setting(setting: Setting) -> None:
    """Refuse what PopTorch cannot run."""
    model, mesh = setting.model, setting.mesh
    if setting.is_local:
        raise ShardValueError(
            'batch="local" is not supported on the IPU, where the host passes the whole batch; leave it out'
        )
    if setting.context is not None:
        raise ShardValueError(
            "context_axis is not supported on the IPU, where all replicas of a tensor axis get whole sequences; "
            "leave it out, or split the sequence between the layers with sequence_dim="
        )
    if any(is_compiled(m) or is_compiled_in_place(m) for m in model.modules()):
        raise ShardValueError(
            "torch.compile is not supported on the IPU, where PopTorch compiles the model; pass the plain model"
        )
    if mesh.ranks != tuple(range(mesh.size())) or len(_wide_lines(mesh)) > 1 + bool(setting.data):
        raise ShardValueError(
            f"PopTorch can group replicas only as one data axis and one tensor axis of ascending ranks, not as "
            f"{mesh}; use Mesh.from_shape((data, tensor), ('data', 'tensor'), 'ipu')"
        )
    specs = record_of(model).specs
    for name, parameter in model.named_parameters():
        if parameter in specs and specs[parameter].mesh.device_type != "ipu":
            raise ShardValueError(f"{name} was sharded on a mesh without device_type='ipu'; use one mesh")


class _Wrapper(nn.Module):
    """What PopTorch traces: `run(model, tensors)`."""

    def __init__(self, model: nn.Module, run: Callable[[nn.Module, tuple[Tensor, ...]], Any], grid: Grid) -> None:
        super().__init__()
        self.model, self.run, self.may_draw = model, run, grid.tensor == 1

    def forward(self, *tensors: Tensor) -> Any:
        live = (*tensors, *(x for x in self.model.parameters() if x.is_floating_point()))
        with tied_to(next((x for x in live if x.numel()), None)), nullcontext() if self.may_draw else NoDraws():
            return self.run(self.model, tensors)


class _Executor:
    """The options and replica groupings, which training and inference share."""

    _resident: Resident
    _parts: EqualParts | None  # if a batch has several

    def __init__(self, setting: Setting) -> None:
        _check_setting(setting)
        self._model, data, options = setting.model, setting.data, setting.options
        poptorch, replicas = _poptorch(), setting.mesh.size()
        if options is not None and not isinstance(options, poptorch.Options):
            raise ShardTypeError(f"options must be a poptorch.Options or None, got {options!r:.60}")
        self._options = poptorch.Options() if options is None else options.clone()
        if self._options.replication_factor not in (1, replicas):
            raise ShardValueError(
                f"the options' replicationFactor is {self._options.replication_factor}, but the mesh has "
                f"{replicas} replicas; leave it out"
            )
        self._options.replicationFactor(replicas)
        self._options.inputReplicaGrouping(1, poptorch.CommGroupType.NoGrouping)
        self._options.outputMode(poptorch.OutputMode.All)
        self._options.Training.gradientAccumulation(setting.accumulation_steps)
        data_size = data.size() if data else 1
        if data_size == 1:  # all replicas get the same rows, but PopTorch cannot tell, and would refuse buffer updates
            self._options.broadcastBuffers(False)
        is_inner = data is None or data is _wide_lines(setting.mesh)[0]
        self._grid = Grid(steps_per_call(self._options), data_size, replicas // data_size, is_inner)
        self._feed = Feed(self._grid)

    @property
    def wrapped(self) -> Any:
        """PopTorch's executor."""
        return self._resident.executor

    def _prepare(self) -> None:
        """What must be settled when PopTorch compiles, which is at the first call."""
        refuse_meta(self._model)
        kinds, specs = _poptorch().CommGroupType, record_of(self._model).specs
        kind = kinds.Orthogonal if self._grid.tensor_is_inner else kinds.Consecutive
        for name, parameter in self._model.named_parameters(prefix="model"):
            if parameter in specs and specs[parameter].stacked:
                group_weight(self.wrapped, name, kind, self._grid.data)

    def _cut(self, batch: Batch) -> list[Batch]:
        steps, data = self._grid.steps, self._grid.data
        parts, over = steps * data, f"{data} data replica(s) x {steps} accumulation step(s) and device iteration(s)"
        rows = batch.rows_to_split(over)
        if rows % parts or not rows:
            raise ShardValueError(
                f"a batch of {rows} cannot be split equally over {over}, as the IPU needs; use a multiple of {parts}, "
                "for instance with drop_last=True"
            )
        return [part for part, _ in batch.parts([rows // parts] * parts)]

    def _run(self, batch: Batch) -> Any:
        parts = self._cut(batch) if self._grid.steps * self._grid.data > 1 else [batch]
        if self._parts is not None:
            self._parts.check_weights(parts)
        if not self.wrapped.isCompiled():
            self._prepare()
            check_before_tracing(self._model, *batch)
            if self._parts is not None:
                self._parts.prepare(parts[0], batch)
        return self._resident.run(self._feed.send(batch, self.wrapped.isCompiled()))


class IpuTraining(_Executor):
    """`poptorch.trainingModel`."""

    grad_norm: Tensor | None = None

    def __init__(self, setting: Setting, optimizer: Any, loss_fn: Any, max_grad_norm: float | None) -> None:
        super().__init__(setting)
        steps = setting.accumulation_steps
        poptorch, model, feed, training = _poptorch(), self._model, self._feed, self._options.Training
        check_supported(poptorch, optimizer, max_grad_norm, self._grid.tensor > 1)
        if setting.options is not None and (given := setting.options.Training.gradient_accumulation) not in (1, steps):
            raise ShardValueError(
                f"the options' gradientAccumulation is {given}; pass that as accumulation_steps= instead"
            )
        # The default divides every gradient by all replicas, which leaves a shard 1/T of its own.
        # A running mean divides by the replicas that share the weight.
        training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
        training.setMeanAccumulationAndReplicationReductionStrategy(poptorch.MeanReductionStrategy.Running)
        self._optimizer, self._settings, is_pretrained = optimizer, settings_of(optimizer), has_pretrained(model)
        self._trained: dict[str, int | None] = {}
        self._on_host: dict[str, Tensor] = {}
        self._count = self._grid.data * steps  # of the parts of one update

        def loss_on_host(part: Batch, loss_fn: Any) -> Tensor:
            return loss_of(model(*part.args, **part.kwargs), loss_fn, is_pretrained)

        self._parts = parts = EqualParts(setting, self._count, LOSS, loss_on_host, loss_fn) if self._count > 1 else None
        trained, on_host = self._trained, self._on_host

        def run(model: nn.Module, tensors: tuple[Tensor, ...]) -> Any:  # without `self`, which PopTorch would keep
            # PopTorch trains all that gets a gradient, in the optimizer or not, and 3.3 forgets that a shard is frozen.
            named, part = dict(model.named_parameters(remove_duplicate=False)), feed.part(tensors)
            fixed = {name: x.detach() for name, x in named.items() if trained[name] is None}
            mode = OnDevice({id(on_host[name]): x for name, x in {**named, **fixed}.items()})
            with substituted(model, fixed), (tape := Tape()) if parts else nullcontext(), mode:
                with summed_everywhere(model):
                    output = model(*part.args, **part.kwargs)
                loss = loss_of(output, loss_fn, is_pretrained)
            if parts is None:
                return (poptorch.identity_loss(loss, reduction="none"),)
            final = poptorch.identity_loss(loss if parts.scale == 1 else loss * parts.scale, reduction="none")
            return final, *parts.report(part, Result(LOSS, loss, tape), final)

        for resident in device_copies_of(model):
            resident.step_aside()
        twin = native(poptorch, optimizer)
        with classes_kept(model):
            executor = poptorch.trainingModel(_Wrapper(model, run, self._grid), self._options, twin)
        self._resident = Resident(model, executor, twin)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.wrapped.isCompiled():
            self._check_trained()
        optimizer, batch, is_loaded = self._optimizer, Batch(args, kwargs), has_state_to_upload(self._optimizer)
        if is_loaded or settings_of(optimizer) != self._settings:  # a scheduler has stepped
            native(_poptorch(), optimizer, self.wrapped.isCompiled())
            self._settings, self._resident.has_new_settings = settings_of(optimizer), True
        with torch.enable_grad():  # as on the other back ends
            losses, *told = self._run(batch)
        note_step(optimizer)
        for report in self._grid.parts(told[0]).split(self._count) if self._parts else ():  # each device iteration's
            self._parts.scalars([report])  # type: ignore[union-attr]
        mean: Tensor = losses.detach().float().mean()
        return mean

    def _groups(self) -> dict[str, int | None]:
        """For each name of a parameter, the optimizer's group that trains it, if any does."""
        index = {id(x): i for i, group in enumerate(self._optimizer.param_groups) for x in group["params"]}
        named = self._model.named_parameters(remove_duplicate=False)
        return {name: index.get(id(x)) if x.requires_grad else None for name, x in named}

    def _prepare(self) -> None:
        super()._prepare()
        self._trained.update(self._groups())
        self._on_host.update(self._model.named_parameters(remove_duplicate=False))
        if all(group is None for group in self._trained.values()):
            raise ShardValueError("the optimizer has no parameter that requires grad, so there is nothing to train")

    def _check_trained(self) -> None:
        for name, group in self._groups().items():
            if group != self._trained.get(name):
                raise ShardValueError(
                    f"{name} was frozen, unfrozen or given to another group of the optimizer after this step's first "
                    "call, when PopTorch compiled in what it trains; make a new optimizer and training_model"
                )


class IpuInference(_Executor):
    """`poptorch.inferenceModel`, with each output once rather than once for each replica."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        count, feed, own = self._grid.steps * self._grid.data, self._feed, self._model
        parts = EqualParts(setting, count, OUTPUT, lambda part, _: own(*part.args, **part.kwargs))
        self._parts = parts if count > 1 else None

        def run(model: nn.Module, tensors: tuple[Tensor, ...]) -> Any:
            part, tape = feed.part(tensors), Tape()
            with tape if count > 1 else nullcontext():
                output = model(*part.args, **part.kwargs)
            reports = parts.report(part, Result(OUTPUT, output, tape)) if count > 1 else []
            return *reports, *feed.reply(output)

        self._resident = Resident(own, _poptorch().inferenceModel(_Wrapper(own, run, self._grid), self._options))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self._run(Batch(args, kwargs))
        if self._parts is None:
            return self._feed.receive(results, {}, {})
        count = len(self._parts.formulas)
        scalars = self._parts.scalars([self._grid.parts(each) for each in results[:count]])
        return self._feed.receive(results[count:], self._parts.kinds, scalars)
