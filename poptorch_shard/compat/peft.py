"""The private names of peft that the package uses. Checked on peft 0.22."""

from __future__ import annotations

from torch import nn

# The name of the hook with which peft gives each row of a batch its own adapter.
ADAPTER_BY_ROW = "_adapter_names_pre_forward_hook"

# The fields of a peft config whose effect on other positions lies in certain tokens, in backward or in a random draw.
POSITIONAL_VARIANTS = {
    "alora_invocation_tokens": "activated LoRA, which counts positions from the end of its input",
    "velora_config": "VeLoRA, which averages over the positions of its input",
    "monteclora_config": "MonteCLoRA, which draws one weight for all positions",
}


def adapter_state(module: nn.Module) -> str:
    """A text that changes when a peft layer's adapters are switched, disabled or merged. Empty for other modules."""
    own = vars(module)
    names = ("_active_adapter", "_disable_adapters", "merged_adapters")
    return repr([own.get(name) for name in names]) if names[0] in own else ""
