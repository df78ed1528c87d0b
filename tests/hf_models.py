"""Tiny transformers models, and what the tests of `ps.hf` do with their folders."""

import pytest
import torch
from harness import run
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import poptorch_shard as ps

transformers = pytest.importorskip("transformers")
Causal, Masked = transformers.AutoModelForCausalLM, transformers.AutoModelForMaskedLM

SIZES = {"vocab_size": 37, "num_hidden_layers": 1, "num_attention_heads": 4, "hidden_size": 24}
SIZES.update(intermediate_size=19, pad_token_id=2, bos_token_id=1, eos_token_id=None)
GROUPED = {"num_key_value_heads": 2, "head_dim": 6}
FAMILIES = {
    "gpt2": {"n_inner": 19},
    "llama": {**GROUPED, "tie_word_embeddings": True, "attention_bias": True},
    **dict.fromkeys(["mistral", "qwen2", "qwen3", "gemma2", "apertus"], GROUPED),
    "gpt_neox": {"rotary_pct": 0.5},
    "phi": {"qk_layernorm": True, "partial_rotary_factor": 1.0},
    "phi3": {"num_key_value_heads": 2},
    "cohere": {"num_key_value_heads": 2},
    "mixtral": {**GROUPED, "num_local_experts": 11, "experts_implementation": "eager"},  # so that 10 sorts after 2
    **{family: {} for family in ("bert", "roberta", "xlm-roberta")},
}
IDS = torch.randint(3, 37, (2, 5), generator=torch.Generator().manual_seed(0))


def kind_of(family):
    return Masked if "bert" in family else Causal


def tiny(family, kind=None, **options):
    """No two of its weights are equal, so that a misplaced one shows."""
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES.get(family, {}), **options})
    model = (kind or kind_of(family)).from_config(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def line():
    return ps.Mesh.from_shape((-1,))


def stored(folder):
    """The tensors of each file."""
    return {path.name: load_file(path) for path in sorted(folder.glob("*.safetensors"))}


def edit(path, change):
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    save_file(change(tensors) or tensors, path, {"format": "pt"})


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def summary(model):
    """All that should be equal between two loads. Collective."""
    tensors = model.state_dict(keep_vars=True)
    facts = {
        "class": type(model).__name__,
        "config": {**model.config.to_dict(), "attention": model.config._attn_implementation},
        "generation": model.can_generate() and model.generation_config.to_dict(),
        "training": {module.training for module in model.modules()},
        "ties": {name: next(first for first in tensors if tensors[first] is x) for name, x in tensors.items()},
        "trains": {name: x.requires_grad for name, x in tensors.items()},
    }
    return facts, {**dict(model.named_buffers()), **ps.full_state_dict(model)}


def assert_loads_as_transformers(kind, name, replicas=3, plan=None, backend="simulator", **options):
    facts, tensors = summary(kind.from_pretrained(name, **options))

    def body(group):
        return summary(ps.hf.from_pretrained(kind, name, line(), plan, **options))

    for own_facts, own_tensors in run(body, replicas, backend=backend):
        assert own_facts == facts, [key for key in facts if own_facts[key] != facts[key]]
        assert_same(own_tensors, tensors)
