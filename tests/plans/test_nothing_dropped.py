"""parallelize keeps what a layer carries or names it, says when it misses most of a model, and grows linearly."""

import sys
import types
import warnings

import pytest
import torch
from harness import run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.nn import Column, Row


class Scaled(nn.Embedding):
    embed_scale = 2.0

    def forward(self, ids):
        return super().forward(ids) * self.embed_scale


class Described(nn.Module):
    """Has a plan of its own, as a transformers model does."""

    def __init__(self, blocks=1, words=7):
        super().__init__()
        self.embed, self.config = Scaled(words, 4), types.SimpleNamespace()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)) for _ in range(blocks))
        self.tp_plan = {"blocks.*.0": "colwise", "blocks.*.1": "rowwise"}

    def get_input_embeddings(self):
        return self.embed


LAYERS = ["embed", "blocks.0.0", "blocks.0.1"]


def ignore(*_):
    pass


def subclassed(method):
    def change(layer):
        layer.__class__ = type("Mine", (type(layer),), {method: lambda self, *_: None})

    return change


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda layer: layer.weight.register_hook(ignore), "the weight has hooks on its gradient"),
        pytest.param(
            lambda layer: layer.weight.register_post_accumulate_grad_hook(ignore),
            "the weight has hooks on its gradient",
            marks=pytest.mark.skipif(torch.__version__ < "2.1", reason="has no such hooks"),
        ),
        (lambda layer: layer.register_forward_pre_hook(ignore), "forward pre-hooks"),
        (lambda layer: layer.register_full_backward_hook(ignore), "backward hooks"),
        (lambda layer: layer.register_full_backward_pre_hook(ignore), "backward pre-hooks"),
        (lambda layer: layer.register_state_dict_pre_hook(ignore), "state-dict pre-hooks"),
        (lambda layer: layer._register_state_dict_hook(ignore), "state-dict hooks"),
        (lambda layer: layer._register_load_state_dict_pre_hook(ignore), "load-state-dict pre-hooks"),
        (lambda layer: layer.register_load_state_dict_post_hook(ignore), "load-state-dict hooks"),
        (lambda layer: setattr(layer, "mesh", "mine"), "an attribute 'mesh'"),
    ],
)
def test_what_cannot_be_kept_is_named(change, words):
    def body(_):
        for path in LAYERS:
            change((model := Described()).get_submodule(path))
            with pytest.raises(ps.ShardError, match=f"cannot shard {path}: .*{words}"):
                ps.parallelize(model, ps.Mesh([0, 1]))

    run(body, 2)


@pytest.mark.parametrize("method", ["get_extra_state", "_load_from_state_dict", "__call__"])
def test_a_subclass_whose_methods_would_be_lost(method):
    def body(_):
        for path in LAYERS:
            subclassed(method)((model := Described()).get_submodule(path))
            with pytest.raises(ps.ShardError, match=f"cannot shard {path}: this Mine has its own {method}"):
                ps.parallelize(model, ps.Mesh([0, 1]))

    run(body, 2)


def test_shard_parameter_names_hooks_and_a_row_layers_bias_keeps_them():
    def body(group):
        layer, seen = nn.Linear(4, 2), []
        layer.bias.register_hook(seen.append)
        with pytest.raises(ps.ShardError, match="the bias has hooks"):
            ps.nn.shard_parameter(layer, "bias", group, ps.Shard(0))
        Row()(layer, group)(torch.ones(2)).sum().backward()
        return seen

    assert_close(run(body, 2), [[torch.ones(2)]] * 2)


def test_members_attributes_and_gradients_are_kept():
    def make():
        torch.manual_seed(0)
        model = Described()
        for layer in map(model.get_submodule, LAYERS):
            layer.register_buffer("mask", torch.randn(3))
            layer.register_buffer("cache", torch.ones(2), persistent=False)
            layer.gain, layer.child, layer.role = nn.Parameter(torch.randn(2)), nn.LayerNorm(2), "mine"
            layer.weight.no_decay, layer.weight.grad = True, 3 * layer.weight.detach()
        return model

    def body(_):
        model = ps.parallelize(make(), ps.Mesh([0, 1, 2]))
        for layer in map(model.get_submodule, LAYERS):
            assert hasattr(layer, "shares") and layer.role == "mine" and layer.weight.no_decay and len(layer.cache) == 2
            assert_close(layer.weight.grad, 3 * layer.weight)
        return ps.full_state_dict(model), model.embed(torch.arange(7))

    assert_close(run(body, 3), [(make().state_dict(), make().embed(torch.arange(7)))] * 3, rtol=0, atol=0)


def warned(make, plan=None, replicas=2):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(lambda _: ps.parallelize(make(), ps.Mesh.from_shape((-1,)), plan) and None, replicas)
    return [str(each.message) for each in caught if "of its weights whole" in str(each.message)]


def missed(words=7):
    model = Described(2, words)
    model.tp_plan = {"other.*": "colwise"}
    return model


def test_a_found_plan_that_misses_the_blocks_warns():
    first, second = warned(missed)
    assert first == second and "81% of its weights" in first and "blocks.0.0.weight (6, 4), blocks.0.1.weight" in first
    assert "22%" in warned(lambda: missed(words=100))[0]


def test_good_plans_and_the_users_own_do_not_warn():
    assert not warned(Described) + warned(missed, {}) + warned(missed, {"embed": lambda m, _: m})
    assert not warned(missed, replicas=1)


def test_real_families():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = {**sizes, "intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 4}

    def family(name, **options):
        config = transformers.AutoConfig.for_model(name, **options)
        return lambda: transformers.AutoModel.from_config(config)

    assert not warned(family("mixtral", **llama)) + warned(family("gpt_oss", **llama, num_local_experts=4))
    assert not warned(family("llama", **llama)) + warned(family("gpt2", **sizes))
    assert not warned(family("bert", **sizes, intermediate_size=16))


def lines_run(model, plan):
    """The lines of Python that parallelize runs, in any module."""
    count, before = 0, sys.gettrace()

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        ps.parallelize(model, ps.Mesh([0]), plan)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan",
    [
        lambda _: None,
        lambda _: {"blocks.*.0": Column(), "blocks.*.1": Row()},
        lambda n: {f"blocks.{i}.{name}": style for i in range(n) for name, style in (("0", Column()), ("[1]", Row()))},
    ],
    ids=["found", "globs", "by block"],
)
def test_ten_times_the_blocks_take_ten_times_the_work(plan):
    _, few, many = (lines_run(Described(blocks), plan(blocks)) for blocks in (100, 10, 100))  # the first fills caches
    assert many < 10.1 * few
