"""Running a module's own `forward` inside one of ours."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from torch import nn

from ..collectives.compat import is_compiling, starts_no_graph
from ..parameters.edits import override
from ..parameters.notes import note_dense_value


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


class _Around(_Forward):
    """One whose first setting is the `forward` that was set on the module before, or None."""


def around_forward(module: nn.Module, function: Callable[..., Any], *settings: object) -> None:
    """Make `function(module, own, *settings, *args, **kwargs)` the `forward`. It passes `own` to `inner_forward`."""
    if (own := vars(module).get("forward")) is not None and not is_wrapped(module):
        note_dense_value(module, "forward", own)
    override(module, "forward", _Around(function, module, own, *settings))


def forward_set_on(module: nn.Module) -> Any:
    """The `forward` that replaces that of the module's class, if any. Those of `around_forward` replace none."""
    forward = vars(module).get("forward")
    while isinstance(forward, _Around):
        forward = forward.args[1]
    return forward


@partial(starts_no_graph, callees_may=True)
def inner_forward(module: nn.Module, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `own`, or else the `forward` of the module's class."""
    if own is not None:
        return own(*args, **kwargs)
    if not is_compiling() and type(module).forward.__module__.startswith("torch."):
        return _torchs_forward(module, args, kwargs)
    return type(module).forward(module, *args, **kwargs)


def _torchs_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo starts no graph in torch's own code, such as `Sequential`'s, so it starts here."""
    return type(module).forward(module, *args, **kwargs)
