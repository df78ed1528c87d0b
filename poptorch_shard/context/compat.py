"""How to come between a transformers model and its attention function. Checked on transformers 5.27.

An attention module looks its function up in a public table, under a name that its config holds in private. Only such
a model gets here, so transformers is loaded already.
"""

from __future__ import annotations

import copy
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Mapping

from torch import nn

from ..parameters.patches import disguised

_NAME = "poptorch_shard_context"


def _table() -> Any:
    return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS


def implementation_of(config: object) -> str | None:
    """The name of a config's attention function, such as "sdpa". None for anything but a config."""
    return (config._attn_implementation or "eager") if hasattr(config, "_attn_implementation") else None


def attention_function(module: nn.Module, config: object) -> Callable[..., Any] | None:
    """The function that `module` would call. The eager one lies beside its class."""
    if implementation_of(config) != "eager":
        return _table().get(implementation_of(config))  # type: ignore[no-any-return]
    files = (sys.modules.get(kind.__module__) for kind in type(module).__mro__)
    return next(filter(None, (getattr(file, "eager_attention_forward", None) for file in files)), None)


def has_own_loss(model: nn.Module) -> bool:
    """Whether the user has set the model's `loss_function`. Ours has a `head`."""
    return "_loss_function" in vars(model) and not hasattr(model._loss_function, "head")


def as_loss_function(function: Callable[..., Any]) -> dict[str, Any]:
    """The attributes that make `function` a model's `loss_function`."""
    return {"_loss_function": function}


def _redirect(module: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(module.config, _NAME)(module, *args, **kwargs)


@contextmanager
def redirected(functions: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """In this block each module calls its `function(its config, module, query, ...)` for its attention.

    Each has a copy of its config meanwhile. So the model makes its masks as ever, and shares its config unharmed.
    """
    _table().register(_NAME, _redirect)
    with ExitStack() as stack:
        for module, function in functions.items():
            config = copy.copy(module.config)
            vars(config).update({"_attn_implementation_internal": _NAME, _NAME: partial(function, module.config)})
            stack.enter_context(disguised(module, type(module), {"config": config}))
        yield
