"""Gives users' hooks all positions: a layer with one gets and gives all, and a layer with one inside runs on all."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from ..compat.peft import ADAPTER_BY_ROW
from ..compat.torch import global_hooks, hooks_around
from ..plans.dense_rehearsal import is_users_hook, unwrapped
from .stages import Layout, refusal


class HookedStages(NamedTuple):
    """The paths of stages that have a user's hook on themselves, and inside."""

    outside: list[str]
    inside: list[str]

    @classmethod
    def of(cls, layout: Layout) -> HookedStages:
        """As they are now."""
        outside = [stage.path for stage in layout.with_head if _has_hook(stage.module)]
        return cls(outside, [stage.path for stage in layout.with_head if _has_hook_inside(stage.module)])

    def whole(self, layout: Layout) -> list[str]:
        """The stages that run on all positions. So does one that keeps a tensor, which anything may read later."""
        found = [
            s for s in layout.with_head if s.keeps or s.path in self.inside or (s.shares and s.path in self.outside)
        ]
        shares = any(stage.shares for stage in found)
        return [stage.path for stage in layout.with_head if stage in found or (stage.shares and shares)]

    def check(self, layout: Layout) -> None:
        """Raise if the stages that are still split have got more since."""
        now = HookedStages.of(layout)
        for path in (*now.inside, *(path for path in now.outside if path not in self.outside)):
            raise refusal(f"{path} has a hook that was added during the step", "register it before the step is called")


def _has_hook_inside(module: nn.Module) -> bool:
    inside: list[Any] = [each for each in module.modules() if each is not module]
    return any(global_hooks()) or any(map(_has_hook, [*inside, *module.parameters()]))


def _has_hook(holder: nn.Module | Tensor) -> bool:
    return any(is_users_hook(unwrapped(hook)) or _may_pass_positions(hook) for hook in hooks_around(holder))


def _may_pass_positions(hook: Any) -> bool:
    """peft adds hooks for one call, which no trial sees. They may hand a layer a value for each position."""
    function = getattr(hook, "func", hook)
    is_pefts = str(getattr(function, "__module__", "")).startswith("peft.")
    return is_pefts and getattr(function, "__name__", "") != ADAPTER_BY_ROW
