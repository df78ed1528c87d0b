"""What changes the code that a module runs, as torch and peft hold it. Checked on torch 2.13 and peft 0.22."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..collectives.compat import hooks_of

# transformers adds its hooks when an output is first asked for.
_KNOWN_PACKAGES = ("poptorch_shard.", "torch.distributed.", "transformers.")
_BY_ROW = "_adapter_names_pre_forward_hook"  # peft's, which gives each row of a batch its own adapter
# The fields of a peft config that turn on a variant whose result at one position is not that position's alone.
POSITIONAL_VARIANTS = {
    "alora_invocation_tokens": "activated LoRA, which counts positions from the end of its input",
    "velora_config": "VeLoRA, which averages over the positions of its input",
    "monteclora_config": "MonteCLoRA, which draws one weight for all positions",
}


def users_hooks(module: nn.Module) -> list[int]:
    """The ids of the hooks around the module's `forward`, except those that a context axis is known to suit."""
    hooks = {**hooks_of(module, "forward_pre"), **hooks_of(module, "forward")}
    return [key for key, hook in hooks.items() if not _is_known(getattr(hook, "func", hook))]


def _is_known(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_KNOWN_PACKAGES) or getattr(hook, "__name__", "") == _BY_ROW


def global_hooks() -> list[int]:
    """The ids of the hooks around every module's `forward`."""
    return [*nn.modules.module._global_forward_pre_hooks, *nn.modules.module._global_forward_hooks]


def adapter_state(module: nn.Module) -> str:
    """Which of a peft layer's adapters run."""
    own = vars(module)
    names = ("_active_adapter", "_disable_adapters", "merged_adapters")
    return repr([own.get(name) for name in names]) if names[0] in own else ""
