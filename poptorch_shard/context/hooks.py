"""Gives users' hooks all positions: a layer with one gets and gives all, and a layer with one inside runs on all."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from ..compat.torch import global_hooks
from .attention import refusal
from .redirect import has_users_hook
from .stages import Layout


class Hooked(NamedTuple):
    """The paths of stages that have a user's hook on themselves, and inside."""

    outside: list[str]
    inside: list[str]

    @classmethod
    def of(cls, layout: Layout) -> Hooked:
        """As they are now."""
        outside = [stage.path for stage in layout.with_head if has_users_hook(stage.module)]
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
        now = Hooked.of(layout)
        for path in (*now.inside, *(path for path in now.outside if path not in self.outside)):
            raise refusal(f"{path} has a hook that was added during the step", "register it before the step is called")


def _has_hook_inside(module: nn.Module) -> bool:
    has_own = any(has_users_hook(part) for part in module.modules() if part is not module)
    return has_own or any(global_hooks()) or any(map(has_users_hook, module.parameters()))
