"""A run of a model's own code that reads no weight, sends nothing, and leaves the model and torch's generators alone.

Each module gets a copy of its attributes for the run. Small weights have made-up values. Large ones are on the meta
device, and an operator that reads one gives made-up values of the right shape.
"""

from __future__ import annotations

import copy
import functools
import random
import warnings
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, NamedTuple, NoReturn, TypeVar

import numpy
import torch
from torch import Tensor, nn

from ..collectives.runtime import recorders
from ..compat import torch as compat
from ..compat.torch import (
    COMPILED_PREFIX,
    TENSOR_TABLES,
    is_composite,
    map_nested,
    named_arguments,
    operator_name,
    own_modules,
    written_arguments,
)
from ..compat.torch_eager import without_compiling
from ..parameters.edits import drop_disguises, is_our_attribute
from ..trees import tensors_in
from .values import Copier, made_up

T = TypeVar("T")
_is_composite = functools.lru_cache(maxsize=None)(is_composite)
_META = torch.device("meta")


class Communicates(Exception):
    """The model's code has reached a collective, and the rehearsal ends there."""


class _NoTransfers(list):  # type: ignore[type-arg]
    """A list for `record()`, to which each transfer is added before it starts."""

    def append(self, _: object) -> NoReturn:
        raise Communicates("it communicates")


class Operation(NamedTuple):
    """An operator, and the innermost module that called it."""

    name: str
    path: str

    def __str__(self) -> str:
        return f"{self.name} in {self.path or 'the model'}"


class Rehearsal(compat.DispatchMode):
    """One such run.

    Attributes:
        factors: the Python floats that each operator got, if it got any.
        guesses: the shapes of the results that were made up for want of a weight.
        higher_order: the names of the operators, such as "cond", whose branches or bodies are running.
        on_step: is called with each operator, its arguments by name, and its result.
        keeps_hook: says which hooks run all the same.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._met: list[nn.Module] = []  # those that the copies refer to, which may lie outside the model
        self.model, self.device, self.copy = model, device, Copier(device, self._met.append)
        self.factors: list[tuple[Operation, list[float]]] = []
        self.guesses: list[Any] = []
        self.higher_order: list[str] = []
        self.on_step: Callable[[Any, dict[str, Any], Any], None] | None = None
        self.keeps_hook: Callable[[Any], bool] = lambda _: False
        self._paths = [""]

    @property
    def path(self) -> str:
        """Of the module that is running, or that was when an error came."""
        return self._paths[-1]

    @contextmanager
    def staged(self, inputs: T) -> Iterator[T]:
        """In this block the model has no hooks, and what is done to it is undone afterwards.

        It gives a copy of the `inputs`. Call the model on that, `with self`.
        """
        with ExitStack() as stack:
            stack.enter_context(compat.without_dispatch_modes())
            stack.enter_context(without_compiling(self.higher_order))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # the real call gives its own
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda x: x))
            stack.enter_context(torch.random.fork_rng([self.device] if self.device.type == "cuda" else []))
            stack.callback(random.setstate, random.getstate())
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            stack.callback(recorders().__setitem__, slice(None), recorders()[:])
            recorders()[:] = [_NoTransfers()]
            inputs, done = self.copy(inputs, depth=8), set()
            self._met.insert(0, self.model)
            for module in self._met:  # which grows
                if module not in done:
                    done.add(module)
                    stack.callback(object.__setattr__, module, "__dict__", vars(module))
                    object.__setattr__(module, "__dict__", self._attributes_for(module))
                    drop_disguises(module)
            for path, module in self.model.named_modules():
                nn.Module.register_forward_pre_hook(module, functools.partial(self._enter, path))  # for TorchScript
                nn.Module.register_forward_hook(module, self._leave)
            yield inputs

    def _attributes_for(self, module: nn.Module) -> dict[str, Any]:
        if isinstance(module, compat.Scripted):  # whose state is not in its attributes
            twin = copy.deepcopy(module)
            for parameter in twin.parameters():
                parameter.detach_()
            return vars(twin)
        own = {
            name: x for name, x in vars(module).items() if not is_our_attribute(name) and name != compat.COMPILED_CALL
        }
        new = {name: self._kept(x) if name in compat.HOOK_TABLES else self.copy(x) for name, x in own.items()}
        for x in (x for table in (new, new.get(TENSOR_TABLES[1], {})) for x in table.values() if isinstance(x, Tensor)):
            x.requires_grad_(False)
        if (compiled := own_modules(module).get(COMPILED_PREFIX.rstrip("."))) is not None:
            new["forward"] = compiled.__call__
        return new

    def _kept(self, hooks: dict[int, Any]) -> dict[int, Any]:
        return type(hooks)((key, hook) for key, hook in hooks.items() if self.keeps_hook(hook))

    def _enter(self, path: str, *_: object) -> None:
        self._paths.append(path)

    def _leave(self, *_: object) -> None:
        self._paths.pop()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if operator_name(op)[0] in ("c10d", "_c10d_functional"):
            raise Communicates("it communicates")
        if _is_composite(op):  # which comes here where autograd is off altogether
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view and self.on_step is None:
            return op(*args, **kwargs)
        if kwargs.get("device") == _META:
            kwargs["device"] = self.device
        named = named_arguments(op, args, kwargs)
        if not op.is_view and any(x.is_meta for x in tensors_in(list(named.values()))):
            out = self._guess(op, args, kwargs)
        elif torch.Tag.nondeterministic_seeded in op.tags:
            out = without_randomness(op, named)
        else:
            out = op(*args, **kwargs)
        if floats := [x for x in named.values() if type(x) is float]:
            self.factors.append((Operation(operator_name(op)[1], self.path), floats))
        if self.on_step is not None:
            self.on_step(op, named, out)
        return out

    def _guess(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def to_meta(x: Any) -> Any:
            return x.to(_META) if isinstance(x, Tensor) else _META if isinstance(x, torch.device) else x

        def with_values(x: Any) -> Any:
            return made_up(self.path, x.shape, x.dtype, self.device) if isinstance(x, Tensor) else x

        out = op(*map_nested(to_meta, args), **map_nested(to_meta, kwargs))
        self.guesses.append([x.shape for x in tensors_in(out)])
        if written_arguments(op):
            return named_arguments(op, args, kwargs)[written_arguments(op)[0][1]]
        if operator_name(op)[1] == "_to_copy" and out.numel() > (1 << 24):  # a cast of the weight itself
            return out
        return map_nested(with_values, out)


def call_by_name(op: Any, named: dict[str, Any]) -> Any:
    """Call an operator with the arguments that `on_step` gets."""
    count = list(named).index("self") + 1 if "self" in named else 0  # Python keeps that name from a keyword
    return op(*list(named.values())[:count], **dict(list(named.items())[count:]))


def without_randomness(op: Any, named: dict[str, Any]) -> Any:
    """Dropout keeps everything, and other floats that are drawn are one half, whatever their shape.

    A permutation moves every element.
    """
    if "dropout_p" in named or "train" in named:
        return op(**{**named, **({"train": False} if "train" in named else {"dropout_p": 0.0})})
    out = call_by_name(op, named)
    if operator_name(op)[1] == "randperm":
        return out.copy_(torch.arange(len(out)).roll(1))
    is_draw = isinstance(out, Tensor) and out.is_floating_point()
    return out.fill_(0.5) if is_draw else out
