"""The wrapper that users hold, and when it moves weights between the host and the device."""

import inspect
import weakref

import torch

from . import optim
from ._device import Device
from ._options import Options
from ._trace import Error, signature
from .enums import MeanReductionStrategy, OutputMode

_trainers = weakref.WeakKeyDictionary()  # module -> weak reference to the executor that trains it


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
        self.per_replica_params, self.traffic = {}, None
        self._training, self._optimizer, self._device = optimizer is not None, None, None
        self._host_is_stale, self._version, self._anchors = False, 0, {}
        if self.options.defaultOutputMode():
            self.options.outputMode(OutputMode.Final if self._training else OutputMode.All)
        self.options._freeze()
        if self._training:
            self.setOptimizer(optimizer)
            _trainers[model] = weakref.ref(self)
            _fetch_on_access(model, weakref.ref(self))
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
                device = Device(self.model, self.options, self.per_replica_params, self._training, grad_mode)
                if self._training:
                    device.set_optimizer(self._optimizer, keep_state=False)
            elif inputs != self._inputs:
                raise Error(f"the model was compiled for inputs {self._inputs}, and got {inputs}")
            else:
                self._follow_trainer()
            output, self._anchors, self.traffic = device.run(bound.args, bound.kwargs, self._dispatch)
        self._device, self._inputs, self._host_is_stale = device, inputs, self._training
        return output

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

    def _compiled(self):
        if not self.isCompiled():
            raise Error("the model is not compiled, or was destroyed")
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
        self._compiled().copy_weights(to_host=False)

    def load_state_dict(self, state_dict, strict=True):
        result = self.model.load_state_dict(state_dict, strict)
        if self.isCompiled():
            self.copyWeightsToDevice()
        return result

    def setOptimizer(self, optimizer):
        if self.isCompiled():
            self._device.set_optimizer(optimizer, keep_state=True)
        elif getattr(optimizer, "accum_type", None) == torch.float16:
            self.options.Training.meanAccumulationAndReplicationReductionStrategy = MeanReductionStrategy.Running
        self._optimizer = optimizer

    def destroy(self):
        if self.isCompiled() and self._training:
            self.copyWeightsToHostIfNeeded()
            del _trainers[self.model]
            for weight in self.model.parameters():
                weight.__class__ = torch.nn.Parameter
        self._device = None


class _Groupable:
    """What `wrapped.W` returns: it has the parameter's attributes, but is no tensor."""

    def __init__(self, executor, name, parameter):
        self._executor, self._name, self._parameter = executor, name, parameter

    def __getattr__(self, name):
        return getattr(self._parameter, name)

    def replicaGrouping(self, comm_group_type, shards, variable_retrieval_mode):
        self._executor.per_replica_params[self._name] = comm_group_type, shards, variable_retrieval_mode


def _fetch_on_access(model, executor):
    """Give the host's parameters a class that fetches the trained weights when they are next touched."""

    class Fetching(torch.nn.Parameter):
        def __getattribute__(self, name):
            if executor() is not None:
                executor().copyWeightsToHostIfNeeded()
            return super().__getattribute__(name)

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if executor() is not None:
                executor().copyWeightsToHostIfNeeded()
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

    for weight in model.parameters():
        weight.__class__ = Fetching
