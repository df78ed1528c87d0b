"""The table of the torch functions that take a `ShardTensor`. The files in `rules/` fill it.

A rule serves one class of operation, and lists its functions by name:

    @rule("cumprod sort F.glu")
    def along_a_dim(func, x, dim): ...

A bare name stands for `torch.name`, `Tensor.name` and `F.name`, where those exist.
"""

from __future__ import annotations

import operator
from typing import Any, Callable, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from ..collectives.errors import ShardTypeError

F = TypeVar("F", bound=Callable[..., Any])
Func = Callable[..., Any]  # the torch function that a rule is serving

# Rules that are made of other rules pass ShardTensors to torch's functions, whose annotations know only tensors.
untyped_torch: Any = torch

# Not to_local(): most functions of a block are not that block of the result.
WAY_OUT = "call it on full_tensor(), which gives every replica the whole tensor"

_HOMES: dict[str, tuple[Any, ...]] = {
    "": (torch, Tensor, torch.nn.functional),
    "F": (torch.nn.functional,),
    "Tensor": (Tensor,),
    "torch": (torch,),
    "autograd": (torch.autograd,),
    "fft": (torch.fft,),
    "linalg": (torch.linalg,),
    "operator": (operator,),
}


class RuleEntry(NamedTuple):
    """A function's row in the table. Its rule, `serve(func, *args, **kwargs)`, computes the result."""

    serve: Callable[..., Any]
    name: str  # as the table lists it
    wraps_plain: bool  # whether it gets plain tensors as replicated ShardTensors
    traces: bool  # whether all replicas run one program, as on the IPU they must
    changes: Func | None = None  # for a function that works in place, the one that does not


RULES: dict[Any, RuleEntry] = {}


def rule(names: str, *, wraps_plain: bool = True, traces: bool = False, in_place: bool = False) -> Callable[[F], F]:
    """Enter the functions `names` in the table; with `in_place`, also their forms that end in an underscore."""

    def enter(serve: F) -> F:
        for name in names.split():
            prefix, _, attribute = name.rpartition(".")
            for home in _HOMES[prefix]:
                func = getattr(home, attribute, None)  # an older torch lacks some
                if callable(func) and not isinstance(func, type):
                    RULES[func] = RuleEntry(serve, name, wraps_plain, traces)
                    if in_place and hasattr(home, f"{attribute}_"):
                        RULES[getattr(home, f"{attribute}_")] = RuleEntry(serve, name, wraps_plain, traces, func)
        return serve

    return enter


def unsupported(what: str) -> NoReturn:
    """Raise the error that names the way out."""
    raise ShardTypeError(f"ShardTensor does not support {what}; {WAY_OUT}")
