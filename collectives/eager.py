"""Keeps torch.compile out of code that talks to other replicas."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def eager(fn: F) -> F:
    """Run `fn` between compiled graphs, so that its collectives are never dropped, merged or reordered.

    Importing Dynamo nearly doubles the time of `import torch`, so this waits until something else has.
    """
    hidden: F | None = None

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal hidden
        if hidden is None:
            disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
            if disable is None:
                return fn(*args, **kwargs)
            hidden = disable(fn)
        return hidden(*args, **kwargs)

    return cast(F, wrapper)
