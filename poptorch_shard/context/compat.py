"""What the context axis knows of the insides of transformers 5.27, peft 0.22 and torch 2.13.

An attention module looks its function up in a public table, under a name that its config holds in private. Only such
a model gets here, so transformers is loaded already.
"""

from __future__ import annotations

import copy
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Mapping

from torch import Tensor, nn

from ..analysis.compat import HOOK_TABLES
from ..parameters.patches import disguised
from ..plans import hooks

_NAME = "poptorch_shard_context"
# Whose hooks read no activation, or collect outputs that are gathered later.
_KNOWN_PACKAGES = ("poptorch_shard.", "torch.distributed.", "torch.nn.utils.", "transformers.")
_BY_ROW = "_adapter_names_pre_forward_hook"  # peft's, which gives each row of a batch its own adapter
# The fields of a peft config whose effect on other positions lies in certain tokens, in backward or in a random draw.
POSITIONAL_VARIANTS = {
    "alora_invocation_tokens": "activated LoRA, which counts positions from the end of its input",
    "velora_config": "VeLoRA, which averages over the positions of its input",
    "monteclora_config": "MonteCLoRA, which draws one weight for all positions",
}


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


def has_users_hook(holder: nn.Module | Tensor) -> bool:
    """Whether one runs around a module's `forward` or backward, or on a parameter's gradient."""
    tables = [holder._backward_hooks or {}] if isinstance(holder, Tensor) else map(vars(holder).get, HOOK_TABLES)
    return any(_is_users(getattr(hook, "func", hook)) for table in tables if table for hook in table.values())


def _is_users(hook: Any) -> bool:
    home = str(getattr(hook, "__module__", ""))  # those of `hooks` hold a user's
    return home == hooks.__name__ or not (home.startswith(_KNOWN_PACKAGES) or getattr(hook, "__name__", "") == _BY_ROW)


def adapter_state(module: nn.Module) -> str:
    """Which of a peft layer's adapters run."""
    own = vars(module)
    names = ("_active_adapter", "_disable_adapters", "merged_adapters")
    return repr([own.get(name) for name in names]) if names[0] in own else ""
