"""Notices code that the trial of a model has not seen."""

from __future__ import annotations

from typing import Any, Iterable

from torch import nn

from ..collectives.compat import is_compiled_in_place
from ..parameters.adapters import adapter_configs
from .attention import refusal
from .compat_changes import POSITIONAL_VARIANTS, adapter_state, global_hooks, users_hooks


def structure_of(model: nn.Module) -> list[Any]:
    """A value that changes when a module, a hook, a `forward` or the choice of adapters does."""
    parts = [
        (path, m, type(m), vars(m).get("forward"), is_compiled_in_place(m), users_hooks(m), adapter_state(m))
        for path, m in model.named_modules(remove_duplicate=False)
    ]
    return [global_hooks(), *parts]


def check_adapters(model: nn.Module) -> None:
    """Raise for peft's variants that depend on positions only for certain tokens, or only in training."""
    for name, config in adapter_configs(model).items():
        for field, what in POSITIONAL_VARIANTS.items():
            if getattr(config, field, None):
                raise refusal(f"the adapter {name!r} is {what}", f"leave out its {field}, or context_axis")


class TriedHooks:
    """The hooks that the modules of split work had between calls, when they were tried."""

    def __init__(self, places: Iterable[tuple[str, nn.Module]]) -> None:
        named = (each for path, place in places for each in place.named_modules(prefix=path))
        self._hooks = [(path, module, set(users_hooks(module))) for path, module in named]

    def check(self) -> None:
        """Raise if a wrapper has added any for this call."""
        for path, module, tried in self._hooks:
            if not tried.issuperset(users_hooks(module)):
                raise refusal(
                    f"{path} has a hook that was added during the step, and so may depend on positions unseen",
                    "register it before the step is called",
                )
