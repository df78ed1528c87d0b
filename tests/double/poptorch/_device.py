"""A compiled program: each replica's copy of the model, its weights and its optimizer."""

import copy
import math
from collections import Counter
from types import SimpleNamespace

import torch

from . import optim
from ._replicas import Grouping, Link
from ._trace import (
    Error,
    Trace,
    Traced,
    function_backward_ignored,
    map_tensors,
    mark,
    narrow,
    tensors,
    traced,
)
from .enums import MeanReductionStrategy, OutputMode, ReductionType, VariableRetrievalMode

GRADIENT = "Gradient___"


class Device:
    def __init__(self, model, options, per_replica_params, training, grad_enabled):
        self.options, self.training, self.total = options, training, options.replication_factor
        self.grad_enabled = grad_enabled  # the tracer inherits the caller's, and PopART pays it no heed
        self.ops, self.optimizers = None, []
        self.model, self.host = model, _by_name(model)
        for weight in self.host.values():
            weight.data_ptr()  # touching a weight fetches it from any executor that is training it
        self.stacked = {
            name: self._stacking(name, weight, *per_replica_params[name])
            for name, weight in model.named_parameters()
            if name in per_replica_params
        }
        self.weights = [{name: self._load(name, r) for name in self.host} for r in range(self.total)]
        self.models = [
            copy.deepcopy(model, {id(self.host[name]): weight for name, weight in weights.items()})
            for weights in self.weights
        ]
        for module in (module for replica in self.models for module in replica.modules()):
            module._backward_hooks.clear()
            module._backward_pre_hooks.clear()

    def _stacking(self, name, weight, kind, shards, retrieval):
        grouping = Grouping.of_type(self.total, kind, shards)
        if retrieval != VariableRetrievalMode.OnePerGroup:
            raise NotImplementedError("the double models only VariableRetrievalMode.OnePerGroup")
        if grouping.count == 1:
            raise Error(f"{name} has one group, so PopTorch and PopART disagree on its shape")
        if weight.shape[:1] != (grouping.count,) or not weight.is_contiguous():
            raise Error(f"{name} must be a contiguous stack of {grouping.count}; it is {tuple(weight.shape)}")
        return grouping

    def _host_slice(self, name, replica):
        with torch._C.DisableTorchFunction():  # raw memory: this does not fetch another executor's weights
            whole = torch.Tensor.data.__get__(self.host[name])
        if name not in self.stacked:
            return whole
        return whole[self.stacked[name].group(replica) if whole.is_floating_point() else 0]

    def _load(self, name, replica):
        host, value = self.host[name], narrow(self._host_slice(name, replica)).clone()
        if isinstance(host, torch.nn.Parameter):
            # 3.3 makes a new Parameter of a per-replica weight, and forgets that it was frozen.
            value = torch.nn.Parameter(
                value, host.requires_grad or (name in self.stacked and value.is_floating_point())
            )
        return mark(value, Traced(value.is_floating_point(), value.requires_grad, value.requires_grad))

    def copy_weights(self, to_host):
        self.host = _by_name(self.model)
        for replica in reversed(range(self.total)):  # the host ends up with each group's first replica
            for name, weight in self.weights[replica].items():
                if weight.is_floating_point():  # the others were compiled in as constants
                    pair = self._host_slice(name, replica), weight.data
                    torch.Tensor.copy_(*(pair if to_host else reversed(pair)))

    def set_optimizer(self, optimizer, keep_state):
        """The groups only override the defaults, which train every other weight that gets a gradient."""
        kind = optim.kind_of(optimizer)
        if kind is optim.LAMB:
            raise NotImplementedError("the double does not model LAMB's update")
        if not keep_state:  # which weight is in which group is compiled in
            names = {id(weight): name for name, weight in self.host.items()}
            self.groups = [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]
            self.constants = optim.constants(optimizer)
        if optim.constants(optimizer) != self.constants:
            raise Error(f"the optimizer's constants were {self.constants}, and are {optim.constants(optimizer)}")
        left_out = [name for name in self.host if not any(name in group for group in self.groups)]
        settings = [
            {key: g[key] for key in optim.SETTINGS[kind]} for g in (optimizer.defaults, *optimizer.param_groups)
        ]
        self.max_grad_norm = getattr(optimizer, "max_grad_norm", math.inf)
        is_mixed = any(g.get("momentum") or g["weight_decay"] for g in settings) and kind is not torch.optim.AdamW
        if self.max_grad_norm != math.inf and is_mixed:
            raise NotImplementedError("the double does not model clipping after momentum or decay has been added")
        previous, self.optimizers = self.optimizers, []
        for replica, weights in enumerate(self.weights):
            members = ([weights[name] for name in names] for names in (left_out, *self.groups))
            self.optimizers.append(kind([{**g, "params": p} for g, p in zip(settings, members)], lr=0.0))
            if keep_state:
                self.optimizers[-1].state = previous[replica].state

    def read_state(self):
        pairs = zip(self.optimizers, self.weights)
        return [{name: copy.deepcopy(own.state[w]) for name, w in weights.items()} for own, weights in pairs]

    def write_state(self, state):
        """None stands for the state at compile time."""
        for replica, (own, weights) in enumerate(zip(self.optimizers, self.weights)):
            for name, weight in weights.items():
                own.state[weight] = copy.deepcopy(state[replica].get(name, {})) if state else {}

    def run(self, args, kwargs, dispatch):
        """One call of the model: its outputs, its anchored tensors, its traffic and its memory."""
        options, accumulation = self.options, self.options.Training.gradient_accumulation
        grouping = Grouping.of_type(self.total, options.input_cgt, options.input_group_size)
        count = options.device_iterations * accumulation
        parts = count * grouping.count
        for x in tensors((args, kwargs)):
            assert (len(x) if x.dim() else 1) % parts == 0, f"cannot split input {tuple(x.shape)} in {parts}"

        def inputs(step, replica):
            # PopART asks for each replica in turn, step by step. The feed hands out one replica's parts for all
            # steps before it moves to the next, which is the same only if no two replicas share their inputs.
            served, given = divmod(step * self.total + replica, count)

            def part(x):
                x = x.detach().tensor_split(parts)[grouping.group(served) * count + given] if x.dim() else x
                return mark(narrow(x.detach()).clone(memory_format=torch.contiguous_format), Traced(live=True))

            return map_tensors(part, (args, kwargs))

        steps = []
        for step in range(count):
            link, batches = Link(self.total), [inputs(step, r) for r in range(self.total)]
            with function_backward_ignored():
                steps.append(link.run(lambda r, link=link, own=batches: dispatch(self._step, r, link, *own[r])))
            self._check_one_program(steps[-1])
            if self.training and (step + 1) % accumulation == 0:
                self._update(steps[-accumulation:])

        anchors = {}
        for short, (name, default_mode, mode, _) in options.anchored_tensors.items():
            if not name.startswith(GRADIENT) or name[len(GRADIENT) :] not in steps[0][0].grads:
                raise Error(f"cannot anchor {name}: it is not the gradient of a weight")
            runs = _returned(steps, options.output_mode if default_mode else mode)
            anchors[short] = _concatenate([run.grads[name[len(GRADIENT) :]] for run in runs])
        runs = _returned(steps, options.output_mode)
        columns = map(_concatenate, zip(*(tensors(run.output) for run in runs)))
        traffic = sum((Counter(step[0].trace.received) for step in steps), Counter())
        traffic = SimpleNamespace(forward=traffic["forward"], backward=traffic["backward"])
        memory = SimpleNamespace(largest=runs[0].trace.largest, kept=sum(runs[0].trace.kept.values()))
        return map_tensors(lambda _: next(columns), runs[0].output), anchors, traffic, memory

    def _step(self, replica, link, args, kwargs):
        trace, weights = Trace(replica, link), self.weights[replica]
        versions = _versions(weights)
        with torch.set_grad_enabled(self.grad_enabled):
            output = trace.run(self.models[replica], args, kwargs)
        inputs_differ = self.options.input_group_size < self.total
        if inputs_differ and self.options.broadcast_buffers and _versions(weights) != versions:
            raise Error("a buffer changed in place cannot be broadcast; see Options.broadcastBuffers(False)")
        link.exchange(replica, "the end of forward")
        if self.training:
            # A loss that no output depends on is dead code, and is removed before losses are counted.
            losses = list(frozenset().union(*(traced(t).losses for t in tensors(output) if traced(t))))
            if len(losses) != 1:
                raise Error(f"the outputs must depend on exactly one final loss, not {len(losses)}")
            for weight in weights.values():
                weight.grad = None
            if losses[0].requires_grad:
                losses[0].sum().backward()
            link.exchange(replica, "the end of backward")
        grads = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
        return SimpleNamespace(trace=trace, output=output, grads=grads)

    def _check_one_program(self, runs):
        self.ops = self.ops or [*runs[0].trace.ops, "the end"]
        for run in runs:
            for expected, found in zip(self.ops, [*run.trace.ops, "the end"]):
                if expected != found:
                    raise Error(f"replicas or steps traced different programs: {expected} against {found}")

    def _update(self, steps):
        training = self.options.Training
        mean = training.accumulation_and_replication_reduction_type == ReductionType.Mean
        running = training.meanAccumulationAndReplicationReductionStrategy == MeanReductionStrategy.Running
        for replica, weights in enumerate(self.weights):
            for name in steps[0][replica].grads:
                members = self.stacked[name].members(replica) if name in self.stacked else range(self.total)
                divisor = len(steps) * (len(members) if running else self.total) if mean else 1
                weights[name].grad = sum(step[r].grads[name] for step in steps for r in members) / divisor
            if self.max_grad_norm != math.inf:  # each replica's own norm: PopART does not sum it over shards
                torch.nn.utils.clip_grad_norm_(weights.values(), self.max_grad_norm)
            self.optimizers[replica].step()


def _by_name(model):
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _versions(weights):
    """Counts of the writes in place. Other than floats, a weight is a constant of the program."""
    return [weight._version for weight in weights.values() if weight.is_floating_point()]


def _returned(steps, mode):
    return [run for step in (steps if mode == OutputMode.All else steps[-1:]) for run in step]


def _concatenate(parts):
    parts = [part.detach() for part in parts]
    return parts[0].clone() if len(parts) == 1 else torch.cat([torch.atleast_1d(part) for part in parts])
