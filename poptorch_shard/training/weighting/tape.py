"""Records the arithmetic that leads from a model's sums and means to its loss, and to its other scalars.

That arithmetic is on numbers and vectors, so the tape notes a call only if its result has no dims, or has one and
comes from a reduction. The other calls just pass through.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...collectives.compat import compilable, is_compiling, starts_no_graph
from ...compat.torch import is_inside_autograd_function, map_nested
from ...trees import tensors_in

SUM, MEAN, NORM = "sum", "mean", "norm"


def _spellings(names: str) -> list[Any]:
    owners = (torch, Tensor, torch.linalg)
    return [each for owner in owners for name in names.split() if inspect.isroutine(each := getattr(owner, name, None))]


_LOSSES = {
    function: signature
    for function in filter(inspect.isfunction, vars(F).values())
    if "reduction" in (signature := inspect.signature(function)).parameters
}
_REDUCTIONS = {
    **dict.fromkeys(_spellings("sum nansum count_nonzero dot vdot inner mv matmul __matmul__ einsum tensordot"), SUM),
    **dict.fromkeys(_spellings("mean nanmean"), MEAN),
    **dict.fromkeys(_spellings("norm vector_norm"), NORM),
}
_NAN_MEANS, _READS = _spellings("nanmean"), _spellings("item __float__")
_CASTS = _spellings("to type type_as float double half bfloat16 cpu cuda clone contiguous")
_DIVISIONS = dict.fromkeys(_spellings("div div_ true_divide __truediv__ __itruediv__"))
_TO_PYTHON = _spellings("item tolist numpy __array__ __bool__ __int__ __float__ __index__ __iter__")
_COUNTS = dict.fromkeys(_spellings("item __int__ __float__"))
_FILLED = _spellings("zeros new_zeros zeros_like ones new_ones full new_full tensor new_tensor")
_IN_PLACE = dict.fromkeys(
    _spellings("__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__")
    + _spellings(" ".join(name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")))
)


class _Large(NamedTuple):
    """Stands for an argument that the tape does not keep."""

    size: int
    ndim: int


class _Call(NamedTuple):
    """What the tape notes while the model runs. A `Node` is made of it afterwards, and explains the last fields."""

    func: Any
    arguments: Any  # by position and by name
    out: Any
    value: Any  # `out`, or a copy of it if the model may fill it in through views
    before: Tensor | None  # a copy of `out` from before a call in place
    kind: str
    count: Any
    is_hidden: bool
    divisor: Any


@dataclass(eq=False)
class Node:
    """A value on the way to a scalar: a call's result, or else a tensor or number that was given to one."""

    value: Any
    name: str = ""
    operands: list[Node] = field(default_factory=list)
    replay: Callable[[list[Any]], Any] | None = None  # makes the call with other values for the operands
    kind: str = ""  # of a reduction
    count: Any = None  # what a mean divides by, or the order of a norm
    is_hidden: bool = False  # whether it was computed inside a custom autograd Function
    divisor: Node | None = None  # of a sum: the last scalar that a tensor was divided by before it

    @property
    def uncast(self) -> Node:
        """The node before any casts and copies."""
        return self.operands[0].uncast if self.name == "cast" else self

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.value.numel() if isinstance(self.value, Tensor) else getattr(self.value, "size", 1)

    @property
    def is_small(self) -> bool:
        """Whether it is a number or a vector."""
        return self.value.ndim < 2 if isinstance(self.value, Tensor) else isinstance(self.value, (int, float))


class Tape(TorchFunctionMode):
    """Records the calls inside its block. Only if it `keeps_all` does it hold on to their large arguments.

    Attributes:
        call_pairs: the pairs of functions that were called one after the other, which tell branches of the code apart.
        zeros_read: how often Python has read a number from a tensor, and got 0.
    """

    def __init__(self, keeps_all: bool = False) -> None:
        super().__init__()
        self._keeps_all = keeps_all
        self._calls: list[_Call] = []  # it holds the results, so that no others get their ids
        self._ids: set[int] = set()
        self._counted = 0  # how many of the calls are in `_ids`
        self._divisor: Any = None
        self.call_pairs: set[tuple[Any, Any]] = set()
        self._last: Any = None
        self.zeros_read = 0
        self._nodes: dict[int, Node] | None = None

    @starts_no_graph
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_compiling():
            self.call_pairs.add((self._last, func))
            self._last = func
            if func in _DIVISIONS and len(args) == 2 and isinstance(args[0], Tensor) and args[0].ndim:
                is_scalar = not args[1].ndim if isinstance(args[1], Tensor) else type(args[1]) is int
                self._divisor = args[1] if is_scalar else self._divisor
        if func in _IN_PLACE and args[0].ndim < 2:
            return self._in_place(func, args, kwargs or {})
        out = func(*args, **(kwargs or {}))
        if (isinstance(out, Tensor) and out.ndim < 2) or (type(out) is float and func in _READS):
            self._after(func, args, kwargs or {}, out)
        if type(out) in (int, float) and not is_compiling() and func in _COUNTS:
            self.zeros_read += not out
        return out

    @compilable
    def _in_place(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before = args[0].clone() if not args[0].ndim or self._reads_tape(args) else None
        out = func(*args, **kwargs)
        if before is not None:
            self._note(func, args, kwargs, args[0], before, "", None)
        return out

    @compilable
    def _after(self, func: Any, args: Any, kwargs: dict[str, Any], out: Any) -> None:
        kind, count = _reduction(func, args, kwargs, out) if func in _LOSSES or func in _REDUCTIONS else ("", None)
        if kind or not getattr(out, "ndim", 0) or self._reads_tape(args) or (not is_compiling() and func in _FILLED):
            self._note(func, args, kwargs, out, None, kind, count)

    def _reads_tape(self, args: Any) -> bool:
        given = [x for arg in args for x in (arg if isinstance(arg, (list, tuple)) else [arg]) if isinstance(x, Tensor)]
        if is_compiling():  # a graph's tensors have no ids
            return any(x is call.out for x in given for call in self._calls if isinstance(call.out, Tensor))
        self._ids.update(id(call.out) for call in self._calls[self._counted :])
        self._counted = len(self._calls)
        return any(id(x) in self._ids for x in given)

    def _note(self, func: Any, args: Any, kwargs: Any, out: Any, before: Any, kind: str, count: Any) -> None:
        def kept(x: Any) -> Any:
            if isinstance(x, (list, tuple)):
                return [kept(each) for each in x] if isinstance(x, list) else tuple([kept(each) for each in x])
            return _Large(x.numel(), x.ndim) if isinstance(x, Tensor) and x.ndim > 1 and not self._keeps_all else x

        arguments = kept(args), {name: kept(x) for name, x in kwargs.items() if name not in ("dtype", "device")}
        value, is_hidden = out.clone() if func in _FILLED else out, not is_compiling() and is_inside_autograd_function()
        self._calls.append(_Call(func, arguments, out, value, before, kind, count, is_hidden, self._divisor))

    @property
    def has_read_values(self) -> bool:
        """Whether Python has taken values out of a tensor."""
        return any(func in _TO_PYTHON for _, func in self.call_pairs)

    def node_of(self, value: object) -> Node:
        """How `value` was computed. Call this after the block."""
        if self._nodes is None:
            self._nodes = {}
            for call in self._calls:
                self._nodes[id(call.out)] = self._link(call)
        return self._nodes.get(id(value)) or Node(value)

    def _link(self, call: _Call) -> Node:
        """The call's node, whose operands are the nodes of earlier calls."""
        func, operands = call.func, []
        first = call.arguments[0][0] if call.arguments[0] else None

        def slot(x: Any) -> Any:
            if isinstance(x, (Tensor, _Large)) or type(x) in (int, float):
                operands.append(self.node_of(x) if isinstance(x, Tensor) else Node(x))
                return operands[-1]
            return [slot(each) for each in x] if type(x) is list else tuple(map(slot, x)) if type(x) is tuple else x

        if func in _READS or (first is call.out and call.before is None and func in _CASTS):
            return self.node_of(first)
        if func in _CASTS and (call.out.is_floating_point() or call.out.dtype == getattr(first, "dtype", None)):
            return Node(call.out, "cast", [self.node_of(first)], is_hidden=call.is_hidden)
        if func is Tensor.copy_ and getattr(source := call.arguments[0][1], "shape", None) == call.out.shape:
            return Node(call.out, "cast", [self.node_of(source)], is_hidden=call.is_hidden)
        args, kwargs = slot(call.arguments[0]), {name: slot(x) for name, x in call.arguments[1].items()}
        if call.before is not None and operands[0].value is call.out:
            operands[0].value = call.before
        name = func.__name__.strip("_")
        is_new = name.startswith("new_") or name.endswith("_like")
        if is_new or not any(isinstance(each.value, (Tensor, _Large)) for each in operands):
            return Node(call.value, "a new tensor")

        def replay(values: list[Any]) -> Any:
            given = iter(values)
            own, named = map_nested(lambda x: next(given) if isinstance(x, Node) else x, (args, kwargs))
            if call.before is None:
                return func(*own, **named)
            func(target := own[0].clone(), *own[1:], **named)
            return target

        node = Node(call.out, name, operands, replay, call.kind, call.count, call.is_hidden)
        if call.kind == SUM and call.divisor is not None:
            node.divisor = self.node_of(call.divisor)
        if name in ("add", "radd", "iadd") and len(operands) == 2:  # a long sum is one node
            terms = [
                term for each in operands for term in (each.uncast.operands if each.uncast.replay is sum else [each])
            ]
            node.name, node.operands, node.replay = "add", terms, sum
        return node


def _reduction(func: Any, args: Any, kwargs: dict[str, Any], out: Tensor) -> tuple[str, Any]:
    """The kind of a call, and its `count`."""
    if func in _LOSSES:
        call = _LOSSES[func].bind(*args, **kwargs)
        call.apply_defaults()
        return _reduction_of_loss(func.__name__, call.arguments)
    kind, x = _REDUCTIONS[func], args[0] if args else tensors_in(kwargs)[0]
    if kind == NORM:
        order = args[1] if len(args) > 1 else kwargs.get("p", kwargs.get("ord"))
        order = 2 if order is None or order == "fro" else order
        return (NORM, order) if order == 2 or (order == 1 and func is not torch.linalg.norm) else ("", None)
    if func in _NAN_MEANS:
        return ("", None) if out.ndim else (MEAN, (~x.isnan()).sum())
    return kind, x.numel() // (out.numel() or 1) if kind == MEAN else None


def _reduction_of_loss(name: str, given: dict[str, Any]) -> tuple[str, Any]:
    if given["reduction"] == "none" or given.get("reduce") is False:
        return "", None
    if given["reduction"] == "sum" or given.get("size_average") is False:
        return SUM, None
    (x, *_), target, weight = given.values(), given.get("target"), given.get("weight")
    if "ignore_index" in given and target is not None and not target.is_floating_point():
        ignored = -100 if given["ignore_index"] is None else given["ignore_index"]
        counted = (target != ignored).to(target.dtype)  # PopTorch cannot index by a mask
        if weight is None:
            return MEAN, counted.sum()
        return MEAN, (weight.detach().index_select(0, (target * counted).flatten().long()) * counted.flatten()).sum()
    if weight is not None and name in ("mse_loss", "l1_loss"):
        return MEAN, weight.detach().sum()
    if given["reduction"] == "batchmean" or name == "ctc_loss":
        return MEAN, x[0].numel() if name == "ctc_loss" else len(x)
    return MEAN, x.numel() if target is None else max(x.numel(), target.numel())
