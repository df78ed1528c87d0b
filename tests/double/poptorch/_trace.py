"""What `forward` may do, and what it sees, while PopTorch traces it."""

import inspect
import threading
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch.autograd.function import BackwardCFunction, Function, FunctionCtx, _SingleLevelFunction
from torch.overrides import TorchFunctionMode

CONVERSIONS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__"}
NEEDS_VALUES = CONVERSIONS | {"equal", "allclose", "__contains__", "nonzero", "masked_select", "unique"}
FILLS = ("zeros", "ones", "full", "empty")
SHAPE_ONLY = {f"{fill}_like" for fill in FILLS} | {f"new_{fill}" for fill in FILLS}
FIRST_ONLY = {"to", "type_as", "view_as", "reshape_as", "expand_as"}  # a second tensor is just a template
RANDOM = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "bernoulli"}
LOSSES = {"cross_entropy", "nll_loss", "mse_loss", "l1_loss", "kl_div", "binary_cross_entropy_with_logits"}
# Arguments that are int32 on the IPU but must be int64 for the CPU's kernels.
INDEX_POSITION = {"one_hot": 0, "cross_entropy": 1, "nll_loss": 1, "take_along_dim": 1}
INDEX_POSITION.update(dict.fromkeys(["gather", "scatter", "scatter_", "scatter_add", "scatter_add_"], 2))
# PopTorch sends these to the IPU if they are given no `device`. All other factories make host tensors.
FORCED = {"arange", "empty", "full", "full_like", "linspace", "logspace", "ones", "rand", "randint", "randn"}
FORCED |= {"randperm", "range", "tensor", "zeros", "zeros_like"}
IPU = torch.device("ipu:0")
PLACE = {"device": IPU, "is_cpu": False, "is_ipu": True}
PLAIN = (int, float, str, slice, torch.dtype)

_thread = threading.local()


class Error(Exception):
    """PopTorch's own error type, which is no RuntimeError."""


class Traced(NamedTuple):
    """What the tracer knows about a tensor on the IPU. Host tensors have none."""

    live: bool = False  # depends on an input or a float weight, so it is not folded at compile time
    trainable: bool = False  # the graph's flag: downstream of a trained weight, even through `detach`
    requires_grad: bool = False  # the flag that Python sees
    losses: frozenset = frozenset()  # the last losses upstream


class _TracedTensor(torch.Tensor):
    """Torch 2.0 shows indexing to a function mode only for subclasses of Tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def as_subclass(self, cls):  # which no function mode sees
        with torch.enable_grad():
            return mark(super().as_subclass(cls), traced(self))


def current():
    return getattr(_thread, "trace", None)


def isRunningOnIpu():
    return current() is not None


def traced(tensor):
    return getattr(tensor, "_traced", None)


def mark(tensor, info):
    if type(tensor) is torch.Tensor:
        tensor.__class__ = _TracedTensor
    tensor._traced = info
    return tensor


def derive(output, sources, differentiable=True):
    """What is known about `output`, given the tensors that it was computed from."""
    known = [traced(source) for source in sources if traced(source)]
    floating = output.is_floating_point()
    return Traced(
        any(k.live for k in known),
        floating and any(k.trainable for k in known),
        floating and differentiable and torch.is_grad_enabled() and any(k.requires_grad for k in known),
        frozenset().union(*(k.losses for k in known)),
    )


def narrow(tensor):
    return tensor.to({torch.int64: torch.int32, torch.float64: torch.float32}.get(tensor.dtype, tensor.dtype))


def leaves(tree):
    if isinstance(tree, (dict, list, tuple)):
        return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(item)]
    return [tree]


def tensors(tree):
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function, tree):
    """Rebuild dicts, lists and tuples the way PopTorch does. Tensors inside anything else are not found."""
    if isinstance(tree, dict):
        return type(tree)({key: map_tensors(function, tree[key]) for key in tree})
    if isinstance(tree, (list, tuple)):
        items = [map_tensors(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def signature(tree):
    """The part of some arguments that is compiled in: shapes, dtypes and plain values."""
    kept = [leaf for leaf in leaves(tree) if isinstance(leaf, (torch.Tensor, *PLAIN))]
    return repr([leaf if isinstance(leaf, PLAIN) else (tuple(leaf.shape), leaf.dtype) for leaf in kept])


class Trace(TorchFunctionMode):
    """One replica's run of `forward`. Autograd records underneath it, whatever Python is told."""

    def __init__(self, replica, link):
        super().__init__()
        self.replica, self.link = replica, link
        self.ops = []
        self.received = {"forward": 0, "backward": 0}
        self.largest, self.kept = 0, {}  # the most elements in a result, and the bytes that wait for the backward pass

    def run(self, model, args, kwargs):
        _thread.trace = self
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._keep, lambda x: x), self:
                return model(*args, **kwargs)
        finally:
            _thread.trace = None

    def _keep(self, x):
        with torch._C.DisableTorchFunction():
            self.kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x.detach()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for wrapper in (kind for kind in types if not issubclass(kind, torch.Tensor)):
            with self:  # the real tracer sits below such wrappers, and sees the ops that they make
                return wrapper.__torch_function__(func, types, args, kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        inputs = tensors((args, kwargs))
        target, args, kwargs = _destination(name, args, kwargs)
        if inputs and not any(map(traced, inputs)) and target != "ipu":
            return func(*args, **kwargs)
        if name in PLACE and inputs:
            return PLACE[name]
        if name == "requires_grad":
            return traced(args[0]).requires_grad
        if name == "register_hook":
            return mock.Mock(spec=["remove"])
        if name == "_set_grad_enabled":
            return func(*args, **kwargs)
        if target != "ipu" and (not inputs or (target and name in SHAPE_ONLY)):
            return func(*args, **kwargs)
        _refuse_untraceable(name, args, inputs, target)
        if target == "ipu" and inputs and not traced(inputs[0]):
            args = [a.clone() if a is inputs[0] else a for a in args]  # the move leaves the host's tensor a host tensor

        first = inputs[0] if inputs and traced(inputs[0]) else None
        version = None if first is None else first._version
        with torch.enable_grad():
            result = _call_with_wide_indices(func, name, args, kwargs)
            if not tensors(result):
                return result
            result = map_tensors(narrow, result)
        written = first is not None and first._version != version
        if written and first._base is not None and first.numel() != first._base.numel():
            raise Error(f"{name} writes into a slice, whose gradient PopART gets wrong; use torch.cat")

        self.ops.append(name + signature((args, kwargs)))
        sources = [] if name in SHAPE_ONLY else inputs[:1] if name in FIRST_ONLY else inputs
        for output in tensors(result):
            self.largest = max(self.largest, output.numel())
            if written or all(output is not source for source in inputs):
                info = derive(output, sources, differentiable=name not in ("detach", "data"))
                info = info._replace(losses=frozenset([output])) if name in LOSSES else info
                mark(output, info._replace(live=info.live or name in RANDOM))
        return result


def _destination(name, args, kwargs):
    """The kind of device that a call asks for, if any, and its arguments with the CPU standing in for the IPU."""
    if name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], torch.Tensor):
        return "ipu" if traced(args[1]) else "cpu", args, kwargs
    if name == "to" and len(args) > 1 and isinstance(args[1], (str, torch.device)):
        target = torch.device(args[1]).type
        return target, (args[0], "cpu", *args[2:]) if target == "ipu" else args, kwargs
    if kwargs.get("device") is not None:
        target = torch.device(kwargs["device"]).type
        return target, args, {**kwargs, "device": "cpu"} if target == "ipu" else kwargs
    return "ipu" if name in FORCED and "device" not in kwargs else None, args, kwargs


def _refuse_untraceable(name, args, inputs, target):
    to_host = target not in (None, "ipu")
    masked = name == "__getitem__" and any(t.dtype == torch.bool for t in tensors(args[1]))
    if name in NEEDS_VALUES or to_host or masked:
        raise Error(f"{name} needs a tensor's values on the host, and a traced tensor has none")
    if name == "__setitem__":
        raise Error("assignment writes into a slice, whose gradient PopART gets wrong; use torch.cat")
    if any(t.requires_grad and not traced(t) for t in inputs):
        raise Error(f"{name} was given a host tensor that requires grad; reach weights through the model")
    operands = (
        [] if name in SHAPE_ONLY | FIRST_ONLY | {"as_tensor", "tensor"} else inputs[:1] if name == "copy_" else inputs
    )
    for host in (t for t in operands if not traced(t)):
        raise Error(f"{name} expected an IPU tensor, but got a CPU tensor of shape {tuple(host.shape)}")


def _call_with_wide_indices(func, name, args, kwargs):
    def widen(tensor):
        return tensor.long() if tensor.dtype == torch.int32 else tensor

    if name in INDEX_POSITION:
        args = [widen(a) if i == INDEX_POSITION[name] else a for i, a in enumerate(args)]
        kwargs = {k: widen(v) if k in ("index", "indices", "target") else v for k, v in kwargs.items()}
    return func(*args, **kwargs)


@contextmanager
def function_backward_ignored():
    """Make an autograd Function in a trace just its `forward`, differentiated op by op."""

    def is_exempt(cls):
        return current() is None or cls.__module__.startswith(__package__ + ".")

    def refuse(node):
        if not is_exempt(node._forward_cls):
            raise Error(f"{node._forward_cls.__name__}.apply was called through an alias, so its backward would run")

    def apply(cls, *args, **kwargs):
        if is_exempt(cls):
            return super(_SingleLevelFunction, cls).apply(*args, **kwargs)
        ctx = FunctionCtx()
        ctx.needs_input_grad = tuple(isinstance(a, torch.Tensor) and a.requires_grad for a in args)
        takes_ctx = cls.setup_context is _SingleLevelFunction.setup_context
        with torch.no_grad():
            result = cls.forward(*((ctx, *args) if takes_ctx else args), **kwargs)
        for output in filter(traced, tensors(result)):
            mark(output, traced(output)._replace(requires_grad=derive(output, tensors(args)).requires_grad))
        return result

    # Patched one class above `Function`, so that an alias such as `f = MyFunction.apply` is caught too.
    # From torch 2.14, `Function.apply` is C code that never looks there. An alias then escapes any patch,
    # and is refused when it makes its graph node.
    base = Function if inspect.isbuiltin(Function.apply) else _SingleLevelFunction
    with mock.patch.object(base, "apply", classmethod(apply)), mock.patch.object(BackwardCFunction, "__init__", refuse):
        yield
