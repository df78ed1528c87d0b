"""How the package's functions get into a graph of `torch.compile`, without importing the compiler for eager code.

The compiler has two stages. Dynamo reads Python, and makes a graph of the torch functions that it calls. The second
stage runs that graph on tensors without values, and records the ops of its forward and backward pass.

Dynamo reads only our thin outer functions. Where it meets `if is_compiling(): return in_graph(f, ...)`, it notes one
call of `f`. The second stage runs `f` as eager code would, Functions and all, but with a `CompiledGroup`, whose
transfers are ops. So a compiled graph makes the same transfers as the eager code, in the same order.
"""

from __future__ import annotations

from typing import Any, Callable, TypeVar, cast

from torch import Tensor

from ..compat import is_compiling, version_of
from ..group import ActiveGroup

T = TypeVar("T")


def _compiled() -> Any:
    from . import ops

    return ops


def in_graph(function: Callable[..., T], *args: Any) -> T:
    """For Dynamo: note a call of a module-level function, of tensors, plain values, a group and rows of the table."""
    return cast(T, _compiled().in_graph(function, args))


def group_for_graph(group: ActiveGroup) -> ActiveGroup:
    """For the second stage: the form of a running group whose transfers are ops."""
    return cast(ActiveGroup, _compiled().CompiledGroup(group._key, group.size, group.rank))


def onednn_op(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For the second stage: record `onednn_linear` as one op, whose operands keep their strides."""
    return cast(Tensor, _compiled().linear_op(x, weight, bias))


def must_break(function: Callable[..., Any] | None = None) -> bool:
    """For Dynamo: whether the graph draws random numbers, or would hold nothing but a call of `function`."""
    where = (None, None) if function is None else (function.__code__.co_name, function.__code__.co_filename)
    return bool(_compiled().must_break(*where))


def stamp_of(x: Tensor) -> object:
    """What changes when `x` does in place. One from inside a graph equals none from outside."""
    return _compiled().stamp_of(x) if is_compiling() else version_of(x)
