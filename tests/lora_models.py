"""Tiny transformers models with LoRA adapters."""

import pytest
import torch
from hf_models import tiny

peft = pytest.importorskip("peft")


def config(targets="all-linear", **options):
    """Neither factor is zero, so that both get gradients and a misplaced one shows."""
    settings = {"r": 3, "lora_alpha": 5, "init_lora_weights": False, "task_type": "CAUSAL_LM", **options}
    return peft.LoraConfig(target_modules=targets, **settings)


def adapted(family="llama", targets="all-linear", seed=0, **options):
    torch.manual_seed(seed)
    if family == "gpt2":
        options["fan_in_fan_out"] = True
    model = peft.get_peft_model(tiny(family), config(targets, **options)).double().eval()
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        torch.nn.init.normal_(parameter, std=0.2)
    return model
