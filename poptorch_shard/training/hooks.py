"""Finds the user's hooks that are part of a model's computation. Those that only look must not see a trial."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

from torch import nn

from ..compat.torch import hooks_of
from ..plans.dense_trial import is_users_hook, unwrapped


def users_hooks(model: nn.Module) -> Iterator[tuple[nn.Module, str, list[Any]]]:
    """Each module that has any, with their kind and those hooks."""
    for module in model.modules():
        for kind in ("forward_pre", "forward"):
            if hooks := list(filter(is_users_hook, map(unwrapped, hooks_of(module, kind).values()))):
                yield module, kind, hooks


@contextmanager
def noting_changes(model: nn.Module, changing: set[Any]) -> Iterator[None]:
    """Around a real call: add hooks to `changing` if the value that passes through them comes out as another."""
    with ExitStack() as stack:
        for module, kind, hooks in users_hooks(model):
            seen: list[Any] = []

            def after(*given: Any, seen: list[Any] = seen, hooks: list[Any] = hooks) -> None:
                if seen and seen.pop() is not given[-1]:
                    changing.update(hooks)

            register = getattr(module, f"register_{kind}_hook")
            stack.enter_context(register(lambda *given, seen=seen: seen.append(given[-1]), prepend=True))
            stack.enter_context(register(after))
        yield
