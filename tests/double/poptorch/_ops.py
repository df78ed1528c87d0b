"""`custom_op` for PopART's three replicated collectives, with PopART's gradients, and `identity_loss`."""

import math

import torch

from ._replicas import Grouping
from ._trace import Error, current, derive, mark, signature, traced

GATHER, SCATTER, REDUCE = "ReplicatedAllGather", "ReplicatedReduceScatter", "ReplicatedAllReduce"
OPERATOR, GROUPING = "__collectiveOperator", "__collectiveReplicaGrouping"
ATTRIBUTES = {GATHER: {GROUPING}, SCATTER: {GROUPING, OPERATOR}, REDUCE: {GROUPING, OPERATOR}}
DTYPES = (torch.float32, torch.float16, torch.int32)
REDUCTIONS = {0: torch.sum, 1: torch.mean, 2: torch.prod, 3: torch.amin, 4: torch.amax}
LOCAL = 8


def custom_op(inputs, name, domain, domain_version, example_outputs, attributes=None):
    trace = current()
    if trace is None or not any(map(traced, inputs)):  # the CPU's kernel
        return [
            torch.zeros(x.shape, dtype=x.dtype, device="cpu", requires_grad=x.requires_grad) for x in example_outputs
        ]
    with torch._C.DisableTorchFunction():
        if name not in ATTRIBUTES or (domain, domain_version) != ("ai.graphcore", 1):
            raise Error(f"unknown op {domain}.{name}:{domain_version}")
        if not all(isinstance(arg, (list, tuple)) and len(arg) == 1 for arg in (inputs, example_outputs)):
            raise Error(f"{name} takes a list of one input and a list of one example output")
        (x,), (example,) = inputs, example_outputs
        operator, grouping = _read_attributes(name, attributes or {}, trace.link.total)
        if x.dtype not in DTYPES:
            raise Error(f"{name} does not support {x.dtype}")
        m, n = x.numel(), grouping.size
        shape = {GATHER: (n * m,), SCATTER: (math.ceil(m / n),), REDUCE: tuple(x.shape)}[name]
        if (tuple(example.shape), example.dtype) != (shape, x.dtype):
            raise Error(f"{name} gives {shape} of {x.dtype}, but example_outputs has {signature(example)}")

        trace.ops.append(name + signature((x, operator, grouping)))
        info = derive(x, [x])
        with torch.enable_grad():
            if not info.live:  # folded at compile time by the CPU kernel, which returns zeros
                output = x.new_zeros(shape)
            elif name == REDUCE:
                output = _communicate(trace, "forward", name, operator, grouping, x.detach())
            else:
                # The root makes autograd call a summing scatter's backward even if `x` was detached.
                summing = name == SCATTER and operator != LOCAL
                root = torch.empty(0, requires_grad=summing and info.trainable)
                output = _Collective.apply(x, root, trace, name, operator, grouping)
        return [mark(output, info)]


def identity_loss(x, reduction):
    assert reduction in ("sum", "mean", "none"), f"unknown reduction {reduction!r}"
    loss = {"sum": torch.sum, "mean": torch.mean, "none": torch.clone}[reduction](x)
    return mark(loss, traced(loss)._replace(losses=frozenset([loss]))) if traced(loss) else loss


def _read_attributes(name, attributes, total):
    if set(attributes) - ATTRIBUTES[name]:
        raise Error(f"unknown attributes for {name}: {sorted(set(attributes) - ATTRIBUTES[name])}")
    operator, numbers = attributes.get(OPERATOR, 0), attributes.get(GROUPING, [total, 1, total])
    if not isinstance(operator, int) or not (operator in REDUCTIONS or (name, operator) == (SCATTER, LOCAL)):
        raise Error(f"unknown operator for {name}: {operator!r}")
    if [type(number) for number in numbers] != [int] * 3 or numbers[0] != total:
        raise Error(f"invalid replica grouping {numbers} in a program of {total} replicas")
    return operator, Grouping.checked(*numbers)


def _communicate(trace, phase, name, operator, grouping, x):
    everyone = trace.link.exchange(trace.replica, name + signature((x, operator, grouping)), x.clone())
    members = grouping.members(trace.replica)
    stack = torch.stack([everyone[r] for r in members])
    m, n = x.numel(), grouping.size
    chunk = math.ceil(m / n)
    if name == GATHER:
        trace.received[phase] += (n - 1) * m
        return stack.flatten().clone()
    if operator != LOCAL:
        trace.received[phase] += (n - 1) * chunk * (2 if name == REDUCE else 1)
        x = REDUCTIONS[operator](stack, 0).to(x.dtype)
    if name == REDUCE:
        return x
    junk = x.new_full((n * chunk - m,), math.nan if x.is_floating_point() else -(2**31))  # unspecified
    return torch.cat([x.flatten(), junk]).view(n, chunk)[members.index(trace.replica)].clone()


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, root, trace, name, operator, grouping):
        ctx.call = x.shape, trace, name, operator, grouping
        return _communicate(trace, "forward", name, operator, grouping, x)

    @staticmethod
    def backward(ctx, grad):
        shape, trace, name, operator, grouping = ctx.call
        if name == SCATTER and operator != LOCAL:
            raise Error(f"a gradient reached {name}, which has one only for the Local operator")
        grad = _communicate(trace, "backward", SCATTER if name == GATHER else GATHER, LOCAL, grouping, grad)
        if grad.shape != shape:
            raise Error(f"the gradient of {name} has shape {tuple(grad.shape)}, its input {tuple(shape)}")
        return grad, None, None, None, None, None
