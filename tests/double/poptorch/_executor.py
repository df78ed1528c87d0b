"""The wrapper that users hold, and when it moves weights between the host and the device."""

import inspect
import math
import weakref
from types import MethodType, SimpleNamespace

import torch

from . import optim
from ._device import Device
from ._options import Options
from ._trace import Error, signature
from .enums import MeanReductionStrategy, OutputMode

_trainers = weakref.WeakKeyDictionary()  # module -> weak reference to the executor that trains it
_fetching = set()  # the classes that `_fetch_on_access` has made
machine = SimpleNamespace(ipus=math.inf, attached=weakref.WeakSet())  # a test may give it fewer IPUs


def trainingModel(model, options=None, optimizer=None):
    model = model.model if isinstance(model, PoplarExecutor) else model
    if model in _trainers:
        raise RuntimeError("the model is already wrapped for training; destroy() that wrapper first")
    return PoplarExecutor(model, options, optimizer or optim.SGD(model.parameters(), lr=0.01))


def inferenceModel(model, options=None):
    return PoplarExecutor(model.model if isinstance(model, PoplarExecutor) else model, options, None)


class PoplarExecutor:
    def __init__(self, model, options, optimizer):
        self.model, self.options = model, (options or Options())._freeze().clone()
        self.per_replica_params, self.traffic, self.memory = {}, None, None
        self._training, self._optimizer, self._device = optimizer is not None, None, None
        self._host_is_stale, self._version, self._anchors = False, 0, {}
        self._is_attached, self._uploaded_state = False, None
        self._is_simulated = getattr(self.options, "use_model", False)
        if self.options.defaultOutputMode():
            self.options.outputMode(OutputMode.Final if self._training else OutputMode.All)
        self.options._freeze()
        if self._training:
            self.setOptimizer(optimizer)
            _fetch_on_access(model, weakref.ref(self))
            _trainers[model] = weakref.ref(self)
        elif self.options.Training.gradient_accumulation != 1:
            raise Error("an inference model needs a gradientAccumulation of 1")

    def __getattr__(self, name):
        value = getattr(self.model, name)
        return _Groupable(self, name, value) if isinstance(value, torch.nn.Parameter) else value

    def __call__(self, *args, **kwargs):
        bound = inspect.signature(self.model.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        inputs = signature(bound.args), {name: signature(value) for name, value in bound.kwargs.items()}
        device, grad_mode = self._device, torch.is_grad_enabled()
        with torch.inference_mode(False):  # the replicas run on autograd, whatever the caller's mode
            if device is None:
                self._check_free()
                device = Device(self.model, self.options, self.per_replica_params, self._training, grad_mode)
                if self._training:
                    device.set_optimizer(self._optimizer, keep_state=False)
                    device.write_state(getattr(self._optimizer, "ipu_state", None))
                    if getattr(self._optimizer, "ipu_state_is_dirty", False):
                        self._uploaded_state, self._optimizer.ipu_state_is_dirty = self._optimizer.ipu_state, False
            elif inputs != self._inputs:
                raise Error(f"the model was compiled for inputs {self._inputs}, and got {inputs}")
            else:
                if not self._is_attached:
                    self.attachToDevice()
                self._follow_trainer()
            output, self._anchors, self.traffic, self.memory = device.run(bound.args, bound.kwargs, self._dispatch)
        self._device, self._inputs, self._host_is_stale = device, inputs, self._training
        self._hold(True)
        if isinstance(self._optimizer, optim.Optimizer):
            self._optimizer.host_state_is_dirty = True
        return output

    def _check_free(self):
        taken = sum(executor.options.replication_factor for executor in machine.attached)
        if not self._is_simulated and taken + self.options.replication_factor > machine.ipus:
            raise Error(f"failed to acquire {self.options.replication_factor} IPU(s)")

    def _hold(self, is_attached):
        self._is_attached = is_attached
        (machine.attached.add if is_attached and not self._is_simulated else machine.attached.discard)(self)

    def isAttachedToDevice(self):
        return self._is_attached

    def attachToDevice(self):
        self._compiled(attached=False)
        self._check_free()
        self._hold(True)
        self.copyWeightsToDevice()
        if getattr(self._optimizer, "ipu_state", None):
            self._device.write_state(self._optimizer.ipu_state)
            self._uploaded_state, self._optimizer.ipu_state_is_dirty = self._optimizer.ipu_state, False

    def detachFromDevice(self):
        self._compiled()
        if self._is_simulated:
            raise Error("PopTorch tests detaching only on hardware, so the double refuses it on the IPU Model")
        self.copyWeightsToHostIfNeeded()
        self._read_optimizer_state()
        self._hold(False)

    def _read_optimizer_state(self):
        """Only a `poptorch.optim` optimizer's state ever comes back from the device."""
        if isinstance(self._optimizer, optim.Optimizer):
            if self._optimizer.host_state_is_dirty:
                self._uploaded_state = self._optimizer.ipu_state = self._compiled().read_state()
                self._optimizer.host_state_is_dirty = False
            return self._optimizer.get_state_dict()

    def _dispatch(self, step, *args):
        """Puts the executor on the stack of the code that it traces, as the SDK's is."""
        return step(*args)

    def _follow_trainer(self):
        """Inference sees new weights by itself only if the very same module is being trained."""
        trainer = _trainers[self.model]() if self.model in _trainers else None
        if trainer is not None and not self._training:
            trainer.copyWeightsToHostIfNeeded()
            if self._version != trainer._version:
                self._version = trainer._version
                self.copyWeightsToDevice()

    def _compiled(self, attached=True):
        if not self.isCompiled():
            raise Error("the model is not compiled, or was destroyed")
        if self._is_attached != attached:
            raise Error(f"the device is {'not' if attached else 'already'} attached")
        return self._device

    def isCompiled(self):
        return self._device is not None

    def getAnchoredTensor(self, short_name):
        assert short_name in self._anchors, f"nothing is anchored as {short_name}"
        return self._anchors[short_name]

    def copyWeightsToHost(self):
        self._host_is_stale = False
        self._compiled().copy_weights(to_host=True)
        self._version += 1

    def copyWeightsToHostIfNeeded(self):
        stale = self._host_is_stale
        if stale:
            self.copyWeightsToHost()
        return stale

    def copyWeightsToDevice(self):
        self._host_is_stale = False  # any training that the host has not fetched is lost
        if self._training:  # PopART uploads the optimizer's state too, as it was last read
            self._optimizer.state_dict()
            self._compiled().write_state(self._uploaded_state)
        self._compiled().copy_weights(to_host=False)

    def load_state_dict(self, state_dict, strict=True):
        result = self.model.load_state_dict(state_dict, strict)
        if self._is_attached:
            self.copyWeightsToDevice()
        return result

    def setOptimizer(self, optimizer):
        optim.kind_of(optimizer)
        if isinstance(optimizer, optim.Optimizer):  # so the optimizer keeps this executor alive
            optimizer.state_dict = MethodType(PoplarExecutor._read_optimizer_state, self)
        if self.isCompiled():
            self._device.set_optimizer(optimizer, keep_state=True)
            if self._is_attached and getattr(optimizer, "ipu_state_is_dirty", False):
                assert not optimizer.host_state_is_dirty, "the optimizer's state is new on the host and on the device"
                self._device.write_state(optimizer.ipu_state)
                self._uploaded_state, optimizer.ipu_state_is_dirty = optimizer.ipu_state, False
        elif getattr(optimizer, "accum_type", None) == torch.float16:
            self.options.Training.meanAccumulationAndReplicationReductionStrategy = MeanReductionStrategy.Running
        self._optimizer = optimizer

    def destroy(self):
        if self.isCompiled() and self._training:
            self.copyWeightsToHostIfNeeded()
            self._optimizer.state_dict()
            _trainers.pop(self.model, None)
            for weight in (*self.model.parameters(), *self.model.buffers()):
                if type(weight) in _fetching:
                    weight.__class__ = type(weight).__base__
        self._device = None
        self._hold(False)


class _Groupable:
    """What `wrapped.W` returns: it has the parameter's attributes, but is no tensor."""

    def __init__(self, executor, name, parameter):
        self._executor, self._name, self._parameter = executor, name, parameter

    def __getattr__(self, name):
        return getattr(self._parameter, name)

    def replicaGrouping(self, comm_group_type, shards, variable_retrieval_mode):
        self._executor.per_replica_params[self._name] = comm_group_type, shards, variable_retrieval_mode


def _fetch_on_access(model, executor):
    """Give the host's weights classes that fetch the trained values when they are next touched."""

    def fetching(base):
        class Fetching(base):
            def __getattribute__(self, name):
                if executor() is not None:
                    executor().copyWeightsToHostIfNeeded()
                return super().__getattribute__(name)

            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                if executor() is not None:
                    executor().copyWeightsToHostIfNeeded()
                return super().__torch_function__(func, types, args, kwargs or {})  # a buffer's results get its class

        _fetching.add(Fetching)
        return Fetching

    parameter, buffer = fetching(torch.nn.Parameter), fetching(torch.Tensor)
    for weight in model.parameters():
        weight.__class__ = parameter
    for weight in model.buffers():
        if type(weight) is not torch.Tensor:
            raise Error(f"all buffers must be of the class torch.Tensor, not {type(weight).__name__}")
        weight.__class__ = buffer
