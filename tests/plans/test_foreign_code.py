"""Blocks that a model's own plan names, but that run the user's code or get the user's masks."""

import types
import warnings

import pytest
import torch
from harness import run
from hf_models import IDS, line, tiny
from torch import nn

import poptorch_shard as ps

BATCH = {"input_ids": IDS}


def mixed_mlp(self, x):
    return self.down_proj((self.gate_proj(x) * self.up_proj(x)).softmax(-1))


def mixed_heads(self, hidden_states, **_):
    q, k, v = (layer(hidden_states) for layer in (self.q_proj, self.k_proj, self.v_proj))
    return self.o_proj(q.flip(-1) * (k * v).sum(-1, keepdim=True)), None


def subclass(forward):
    return lambda module: setattr(module, "__class__", type("Mine", (type(module),), {"forward": forward}))


def patch(module):
    module.forward = types.MethodType(lambda self, x: self.c_proj(self.c_fc(x).softmax(-1)), module)


def fused_heads(self, hidden_states, **_):
    return self.c_proj(self.c_attn(hidden_states).cumsum(-1)[..., ::3].contiguous()), None


def hook(module):
    module.register_forward_hook(lambda _, __, y: y - y.mean(-1, keepdim=True))


CHANGES = {
    "an MLP's class": ("llama", "model.layers.0.mlp", subclass(mixed_mlp)),
    "an attention's class": ("qwen3", "model.layers.0.self_attn", subclass(mixed_heads)),
    "one module": ("gpt2", "transformer.h.0.mlp", patch),
    "fused attention": ("gpt2", "transformer.h.0.attn", subclass(fused_heads)),
    "an activation": ("llama", "model.layers.0.mlp", lambda m: setattr(m, "act_fn", nn.Softmax(-1))),
    "a hook": ("llama", "model.layers.0.mlp.act_fn", hook),
    "a part of a block": (
        "bert",
        "bert.encoder.layer.0.intermediate",
        subclass(lambda self, x: self.dense(x).softmax(-1)),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_users_code_gets_all_features_from_the_same_shards(change):
    family, path, apply = CHANGES[change]

    def make():
        apply((model := tiny(family)).get_submodule(path))
        return model

    def shapes(_):
        return [
            [ps.to_local(p).shape for p in ps.parallelize(each, line()).parameters()] for each in (make(), tiny(family))
        ]

    with pytest.warns(UserWarning, match="gathers its features on every replica"):
        ps.testing.assert_matches_dense(make, BATCH, 3, tolerance=1e-5)
        assert all(changed == plain for changed, plain in run(shapes, 3))


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_transformers_own_code_gathers_nothing(family):
    def body(_):
        model = ps.parallelize(tiny(family), line())
        with ps.collectives.record() as calls:
            model.base_model(IDS)
        return {call.op for call in calls}

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*gathers its features")
        assert run(body, 2) == [{"all_reduce"}] * 2


class Biased(nn.Module):
    """A learned position bias, which goes in as the mask."""

    def __init__(self, family, for_each_head):
        super().__init__()
        self.inner, length = tiny(family), IDS.shape[1]
        self.bias = nn.Parameter(
            torch.randn(self.inner.config.num_attention_heads if for_each_head else 1, length, length)
        )

    def forward(self, input_ids):
        return self.inner(input_ids, attention_mask=self.bias.expand(len(input_ids), -1, -1, -1)).logits


@pytest.mark.parametrize("for_each_head", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_learned_mask_gets_the_gradient_of_all_heads(family, for_each_head):
    ps.testing.assert_matches_dense(lambda: Biased(family, for_each_head), BATCH, 3, tolerance=1e-5)
