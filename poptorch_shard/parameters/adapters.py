"""Recognises peft's modules, without importing peft: a model can hold them only if something else has."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

_CLASSES = {
    "model": ("peft", "PeftModel", "PeftMixedModel"),  # holds a tuner, as `base_model`
    "tuner": ("peft.tuners.tuners_utils", "BaseTuner"),  # holds the user's model, as `model`
    "layer": ("peft.tuners.tuners_utils", "BaseTunerLayer"),  # of any method; holds a `base_layer`
    "copies": ("peft.utils", "ModulesToSaveWrapper"),  # holds an `original_module`, and a copy for each adapter
    "lora": ("peft.tuners.lora", "LoraLayer"),
    "lora linear": ("peft.tuners.lora", "Linear"),
    "lora embedding": ("peft.tuners.lora", "Embedding"),
}


def _classes(kind: str) -> tuple[Any, ...]:
    home, *names = _CLASSES[kind]
    return tuple(found for name in names if (found := getattr(sys.modules.get(home), name, None)))


def is_peft(module: object, kind: str) -> bool:
    """Whether `module` is of one of the kinds in the table above."""
    return isinstance(module, _classes(kind))


def is_plain_lora(module: nn.Module) -> bool:
    """Whether `module` computes just what peft's own LoRA layer for a linear layer or an embedding does."""
    kinds = (*_classes("lora linear"), *_classes("lora embedding"))
    return any(isinstance(module, kind) and type(module).forward is kind.forward for kind in kinds)


def adapter_configs(model: nn.Module) -> dict[str, Any]:
    """The configs of all adapters in `model`, by the adapter's name."""
    configs: dict[str, Any] = {}
    for module in model.modules():
        found = module.peft_config if is_peft(module, "model") else vars(module).get("peft_config")
        configs.update(found if isinstance(found, dict) else {})
    return configs


def class_name(module: object) -> str:
    """For a message. Many libraries call a class `Linear`, so one that shares a name with torch's gets its path."""
    kind = type(module)
    is_unclear = getattr(nn, kind.__name__, kind) is not kind or kind.__module__.startswith("peft.")
    return f"{kind.__module__}.{kind.__name__}" if is_unclear else kind.__name__
