"""Running a module's own `forward` inside one of ours."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from torch import nn

from ..parameters.patches import override


class _Forward(partial):  # type: ignore[type-arg]
    """Shows `inspect.signature` the module's own arguments, by which other tools choose what to pass."""

    @property
    def __wrapped__(self) -> Any:
        module, inner = self.args[:2]
        return inner or type(module).forward.__get__(module)

    @property
    def __code__(self) -> Any:  # torch 2.0 compiles no `forward` that lacks one
        return self.func.__code__


def wrap_forward(module: nn.Module, function: Callable[..., Any], *settings: object) -> None:
    """Make `function(module, inner, *settings, *args, **kwargs)` the `forward`. `inner` is any former override."""
    override(module, "forward", _Forward(function, module, vars(module).get("forward"), *settings))
