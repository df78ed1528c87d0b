"""What the context axis knows of the insides of transformers 5.27, peft 0.22 and torch 2.13.

An attention module looks its function up in a public table, under a name that its config holds in private. Only such
a model gets here, so transformers is loaded already.
"""

from __future__ import annotations

import copy
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Mapping

from torch import Tensor, nn

from ..compat.peft import ADAPTER_BY_ROW
from ..compat.torch import hooks_around
from ..compat.transformers import attention_table
from ..parameters.edits import disguised
from ..plans import hooks

_NAME = "poptorch_shard_context"
# Whose hooks read no activation, or collect outputs that are gathered later.
_KNOWN_PACKAGES = ("poptorch_shard.", "torch.distributed.", "torch.nn.utils.", "transformers.")


def _redirect(module: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(module.config, _NAME)(module, *args, **kwargs)


@contextmanager
def redirected(functions: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """In this block each module calls its `function(its config, module, query, ...)` for its attention.

    Each has a copy of its config meanwhile. So the model makes its masks as ever, and shares its config unharmed.
    """
    attention_table().register(_NAME, _redirect)
    with ExitStack() as stack:
        for module, function in functions.items():
            config = copy.copy(module.config)
            vars(config).update({"_attn_implementation_internal": _NAME, _NAME: partial(function, module.config)})
            stack.enter_context(disguised(module, type(module), {"config": config}))
        yield


def has_users_hook(holder: nn.Module | Tensor) -> bool:
    """Whether one runs around a module's `forward` or backward, or on a parameter's gradient."""
    return any(_is_users(getattr(hook, "func", hook)) for hook in hooks_around(holder))


def _is_users(hook: Any) -> bool:
    home = str(getattr(hook, "__module__", ""))  # those of `hooks` hold a user's
    return home == hooks.__name__ or not (
        home.startswith(_KNOWN_PACKAGES) or getattr(hook, "__name__", "") == ADAPTER_BY_ROW
    )
