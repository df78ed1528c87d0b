"""Running a module's own `forward` inside one of ours."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from torch import nn

from ..collectives.compat import is_compiling, starts_no_graph
from ..parameters.edits import override
from ..parameters.notes import add_to_note, note_of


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


def around_forward(module: nn.Module, function: Callable[..., Any], *settings: object) -> None:
    """The same, but the first setting is what `inner_forward` needs to call the `forward` that the module had."""
    if (own := vars(module).get("forward")) is not None and not is_wrapped(module):
        add_to_note(module, dense_attributes={"forward": own, **note_of(module).dense_attributes})
    wrap_forward(module, function, own, *settings)


@partial(starts_no_graph, callees_may=True)
def inner_forward(module: nn.Module, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """See `around_forward`."""
    if own is not None:
        return own(*args, **kwargs)
    if not is_compiling() and type(module).forward.__module__.startswith("torch."):
        return _torchs_forward(module, args, kwargs)
    return type(module).forward(module, *args, **kwargs)


def _torchs_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo starts no graph in torch's own code, such as `Sequential`'s, so it starts here."""
    return type(module).forward(module, *args, **kwargs)
