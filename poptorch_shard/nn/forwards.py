"""Running a module's own `forward` inside one of ours."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from torch import nn

from ..parameters.edits import override


class _Forward(partial):  # type: ignore[type-arg]
    """Shows `inspect.signature` the module's own arguments, by which other tools choose what to pass."""

    @property
    def __wrapped__(self) -> Any:
        return type(self.args[0]).forward.__get__(self.args[0])

    @property
    def __code__(self) -> Any:  # torch 2.0 compiles no `forward` that lacks one
        return self.func.__code__


def is_wrapped(module: nn.Module) -> bool:
    """Whether `wrap_forward` has given the module its `forward`."""
    return isinstance(vars(module).get("forward"), _Forward)


def wrap_forward(module: nn.Module, function: Callable[..., Any], *settings: object) -> None:
    """Make `function(module, *settings, *args, **kwargs)` the `forward`."""
    override(module, "forward", _Forward(function, module, *settings))
