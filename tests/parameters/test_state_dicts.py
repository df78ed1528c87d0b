"""Each replica's own `state_dict()`, which users save with `torch.save`, opens in every later release."""

import re

import mixed_model
import pytest
import torch
from harness import FIXTURES, ROOT, run
from torch.testing import assert_close
from toy_model import batch, build, plan

import poptorch_shard as ps


def sharded(seed):
    return ps.parallelize(build(seed), ps.Mesh([0, 1, 2]), plan())


def test_keys_and_local_shapes():
    def expected(words, features):
        return {
            "embed.weight": (words, 6),
            "attention.q.weight": (4, 6),
            "attention.q.bias": (4,),
            "attention.k.weight": (4, 6),
            "attention.k.bias": (4,),
            "attention.v.weight": (4, 6),
            "attention.v.bias": (4,),
            "attention.o.weight": (6, 4),
            "attention.o.bias": (6,),
            "norm.weight": (6,),
            "norm.bias": (6,),
            "mlp.0.weight": (features, 6),
            "mlp.0.bias": (features,),
            "mlp.3.weight": (6, features),
            "mlp.3.bias": (6,),
            "head.weight": (words, 6),
        }

    shapes = run(
        lambda _: {name: tuple(ps.to_local(value).shape) for name, value in sharded(0).state_dict().items()}, 3
    )
    assert shapes == [expected(4, 3), expected(4, 2), expected(3, 2)]
    assert list(shapes[0]) == list(build().state_dict())


def stored(release, name):
    """The files are what `torch.save` wrote in that release. Never rewrite one."""
    return torch.load(FIXTURES / f"state-dicts-{release}" / f"{name}.pt", weights_only=True)


def test_the_dicts_of_0_1_0_are_refused_as_they_are_and_migrate():
    def body(group):
        model, state = sharded(seed=5), stored("0.1.0", f"replica-{group.rank}")
        with pytest.raises(ps.ShardError, match="embed.weight .* one replica's shard.*ps.load_local_state_dict"):
            model.load_state_dict(state)
        assert_close(ps.full_state_dict(model), build(5).state_dict(), rtol=0, atol=0)
        assert not any(ps.load_local_state_dict(model, state))
        return model(*batch(0)), ps.full_state_dict(model)

    (dense := build(seed=6)).load_state_dict(stored("0.1.0", "dense"))
    for outputs, state in run(body, 3):
        assert_close(outputs, dense(*batch(0)), rtol=1e-12, atol=1e-12)
        assert_close(state, dense.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("load", [torch.nn.Module.load_state_dict, ps.load_local_state_dict])
@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_a_gpt2_that_0_1_0_saved_on_one_replica_loads_on_any_number(replicas, load):
    """Its Conv1D weights are transposed there, and some are square."""
    transformers, saved = pytest.importorskip("transformers"), stored("0.1.0", "gpt2")

    def body(_):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**saved["config"]))
        load(ps.parallelize(model, ps.Mesh.from_shape((-1,))), saved["one replica"])
        return ps.full_state_dict(model)

    assert_close(run(body, replicas), [saved["dense"]] * replicas, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["model", "keep_vars"])
def test_the_dicts_of_0_2_0_load_unchanged(kind):
    """They are of the mixed model and Adam, after one step."""

    def body(group):
        model, saved = mixed_model.sharded(5), stored("0.2.0", f"replica-{group.rank}")
        optimizer = torch.optim.Adam(model.parameters())
        model.load_state_dict(saved[kind])
        optimizer.load_state_dict(saved["adam"])
        mixed_model.stepped(model, optimizer)
        return ps.full_state_dict(model)

    dense = mixed_model.dense(5)
    optimizer = torch.optim.Adam(dense.parameters())
    dense.load_state_dict(stored("0.2.0", "dense")["model"])
    optimizer.load_state_dict(stored("0.2.0", "dense")["adam"])
    mixed_model.stepped(dense, optimizer)
    assert_close(run(body, 3), [dense.state_dict()] * 3)


@pytest.mark.skipif(not hasattr(torch.optim, "Adafactor"), reason="needs torch's Adafactor")
def test_the_factors_that_0_2_0_kept_of_each_shard_become_the_dense_ones():
    """They are of a column and a row layer, after one step."""

    def body(group):
        model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Linear(7, 5)).double()
        ps.parallelize(model, ps.Mesh([0, 1, 2]), {"0": ps.nn.Column(), "1": ps.nn.Row()})
        optimizer = torch.optim.Adafactor(model.parameters())
        optimizer.load_state_dict(stored("0.2.0", f"replica-{group.rank}")["adafactor"])
        assert_close(optimizer.state_dict()["state"], stored("0.2.0", "dense")["adafactor"]["state"])

    run(body, 3)


@pytest.mark.parametrize("kind", ["llama", "phi3", "olmo2"])
def test_the_changelog_joins_the_first_releases_shards_of_a_decoder(kind):
    """Two replicas of 28df005 wrote them after one step, from seed 0. Today's plans cut these models elsewhere."""
    transformers, scope = pytest.importorskip("transformers"), {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.DOTALL)[1], scope)
    models, optimizers = zip(*torch.load(FIXTURES / "state-dicts-0.1.0" / "decoders.pt", weights_only=True)[kind])
    sizes = {"vocab_size": 7, "hidden_size": 12, "intermediate_size": 4, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, pad_token_id=0, bos_token_id=1, eos_token_id=2)

    def train(model, optimizer, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(ids := torch.tensor([[1, 3, 4, 6, 5, 2]]), labels=ids).loss.backward()
            optimizer.step()
        return ps.full_state_dict(model)

    def resume(group):
        model = ps.parallelize(transformers.AutoModelForCausalLM.from_config(config), ps.Mesh([0, 1, 2]))
        optimizer = torch.optim.AdamW(model.parameters())
        model.load_state_dict(scope["dense_model_state"](model, models))
        optimizer.load_state_dict(scope["dense_optimizer_state"](optimizer, optimizers))
        return train(model, optimizer, 1)

    torch.manual_seed(0)
    dense = transformers.AutoModelForCausalLM.from_config(config)
    assert_close(run(resume, 3)[0], train(dense, torch.optim.AdamW(dense.parameters(), lr=0.01), 2))
