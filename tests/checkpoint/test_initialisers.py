"""Initialisers see the model as the dense one, and first values are not lost without a word."""

import warnings

import pytest
import torch
from harness import run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps

PLAN = {"up": ps.nn.Column(), "down": ps.nn.Row()}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(5, 7), nn.Linear(7, 4), nn.Parameter(torch.empty(3))
        self.down.weight.gain, self.down.shift = 2, 0

    def fill(self, module):
        self.scale.fill_(3)  # in the calls for its children too
        if isinstance(module, nn.Linear):
            module.reset_parameters()
            module.weight.mul_(getattr(module.weight, "gain", 1) * getattr(module.weight, "late", 1))
            module.bias.add_(getattr(module, "shift", 0) + getattr(module, "late", 0))
        if module is self.up:
            self.down.bias.fill_(9)  # which its own call overwrites
            module.weight.no_decay, module.was_seen, module.bias.requires_grad = True, True, False
            module.register_buffer("table", torch.arange(3.0))
        if module is self.down and module.weight is self.down.weight:
            module.weight[0].zero_()
        if module is self:
            self.scale.mul_(2)


def sharded(make, plan=PLAN):
    with torch.device("meta"):
        model = make()
    return ps.parallelize(model, ps.Mesh.from_shape((-1,)), plan)


def halve(module, mesh):
    module.in_features //= 2
    return module


@pytest.mark.parametrize("plan", [{}, PLAN, {"down": halve}], ids=["whole", "sharded", "changed in place"])
def test_an_initialiser_gives_the_dense_models_result(plan):
    def flag(model):
        model.down.shift, model.down.late, model.up.weight.late = 5, 7, 11
        torch.manual_seed(0)
        return model

    def body(_):
        model, widths = flag(sharded(Net, plan)), []
        before = type(model.down), model.down.in_features
        ps.materialize(model, lambda module: (model.fill(module), widths.append(model.down.in_features)))
        assert widths == [7] * 3 and (type(model.down), model.down.in_features) == before
        assert model.up.weight.no_decay and model.up.was_seen and not model.up.bias.requires_grad
        return ps.full_state_dict(model)

    dense = flag(Net())
    with torch.no_grad():
        dense.apply(dense.fill)
    assert_close(run(body, 3), [dense.state_dict()] * 3, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model, early: nn.init.zeros_(early), "on a meta tensor"),
        (lambda model, early: nn.init.normal_(early), "on a meta tensor"),
        (lambda model, early: early.data.__setitem__(0, 1), "on a meta tensor"),
        (lambda model, early: setattr(model.up, "bias", None), "removes up.bias"),
        (lambda model, early: setattr(model, "gate", nn.Parameter(torch.ones(1))), "adds gate"),
        (lambda model, early: setattr(model.up, "bias", model.down.bias), "ties up.bias"),
    ],
)
def test_what_cannot_be_had_is_an_error(change, words):
    def body(_):
        model = sharded(Net)
        early = model.down.weight
        with pytest.raises(ps.ShardError, match=words):
            ps.materialize(model, lambda module: change(model, early))
        assert model.down.weight is early and isinstance(model.down, ps.nn.RowParallelLinear)

    run(body, 2)


def test_a_buffer_is_not_computed_from_a_weight_that_is_yet_to_be_read(tmp_path):
    class Cached(nn.Linear):
        def __init__(self):
            super().__init__(3, 2)
            self.register_buffer("doubled", torch.ones(2), persistent=False)

        def reset_parameters(self):
            if hasattr(self, "doubled"):
                self.doubled.copy_(2 * self.bias)

    ps.save(Cached(), tmp_path / "file")
    with torch.device("meta"):
        model = Cached()
    with pytest.raises(ps.ShardError, match="all of doubled"):
        ps.load(model, tmp_path / "file")


def zeroed():
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 4))
    nn.init.zeros_(model[1].weight)
    return model.bfloat16()


def assigned():
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 4))
    model[0].weight = nn.Parameter(torch.zeros(7, 5))
    return model


class Applied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 7, bias=False), nn.Linear(7, 4, bias=False))
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            module.weight.data.fill_(0.02)


@pytest.mark.parametrize("plan", [None, {"0": ps.nn.Column(), "1": ps.nn.Row()}], ids=["dense", "sharded"])
@pytest.mark.parametrize("make", [zeroed, Applied, assigned])
def test_a_constructors_values_are_never_replaced_by_defaults(make, plan):
    def body(_):
        with torch.device("meta"):
            model = make()
        with pytest.raises(ps.ShardError, match="first values of 0.weight are unknown.*init=.*reset_parameters"):
            ps.materialize(model if plan is None else ps.parallelize(model, ps.Mesh([0, 1]), plan))
        assert model[0].weight.is_meta

    run(body, 2)


def test_init_names_the_defaults_or_the_constructors_code():
    def stock():
        layers = nn.Embedding(7, 4, padding_idx=1), nn.Linear(4, 7), nn.LSTM(4, 5), nn.BatchNorm1d(4)
        model = nn.Sequential(*layers, nn.Conv1d(2, 3, 1), nn.Transformer(8, 2, 1, 1, 12, batch_first=True))
        model[1].weight = model[0].weight
        return model

    def body(_):
        ps.materialize(ps.materialize(sharded(stock, {"0": ps.nn.Vocab(), "1": ps.nn.Vocab()}), "reset_parameters"))
        model = sharded(Applied, {"0": ps.nn.Column()})
        return ps.full_state_dict(ps.materialize(model, init=model._init_weights))

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(run(body, 3), [Applied().state_dict()] * 3)


def test_a_fresh_head_gets_the_subclasss_own_values(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Valued(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.value, self.temperature = nn.Linear(8, 3), nn.Parameter(torch.empty(2))
            self.post_init()

        def _init_weights(self, module):
            super()._init_weights(module)
            if module is self.value:
                nn.init.constant_(module.weight, 4)
            if module is self:
                nn.init.ones_(self.temperature)

    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, **sizes)).save_pretrained(tmp_path)
    expected = Valued.from_pretrained(tmp_path).state_dict()
    assert expected["value.weight"].eq(4).all()
    states = run(lambda _: ps.full_state_dict(ps.hf.from_pretrained(Valued, tmp_path, ps.Mesh([0, 1]))), 2)
    assert_close(states, [expected] * 2)
