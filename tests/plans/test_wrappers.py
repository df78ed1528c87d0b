"""A model inside torch.compile, peft or a user's own module is sharded as if it were bare."""

import pytest
import torch
from harness import run
from hf_models import IDS, line, tiny, transformers
from torch import nn

import poptorch_shard as ps

pytestmark = pytest.mark.filterwarnings("error:the plan that was found")


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **batch):
        return self.inner(**batch)


class WithConfig(Holder):
    def __init__(self, inner):
        super().__init__(inner)
        self.config = inner.config


class Forwarding(Holder):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("inner"), name)


def compiled(model):
    return torch.compile(model, backend="eager")


def compiled_parts(model):
    model.model.layers[0].mlp = compiled(model.model.layers[0].mlp)
    model.model = compiled(model.model)
    return model


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


def injected(model):
    model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["q_proj", "o_proj"]))
    return model


WRAPPERS = [Holder, WithConfig, Forwarding, with_lora, injected, lambda model: WithConfig(with_lora(model))]
COMPILED = [compiled, compiled_parts, lambda model: compiled(with_lora(model)), lambda model: Holder(compiled(model))]


def shapes(model):
    return [ps.to_local(parameter).shape for name, parameter in model.named_parameters() if "lora_" not in name]


@pytest.mark.parametrize("wrap", WRAPPERS + COMPILED)
def test_the_shards_are_the_bare_models(wrap):
    def body(_):
        assert shapes(ps.parallelize(wrap(tiny("llama")), line())) == shapes(ps.parallelize(tiny("llama"), line()))

    run(body, 2)


@pytest.mark.parametrize("wrap", [WithConfig, Forwarding, injected])
def test_wrapped_models_match_dense(wrap):
    ps.testing.assert_matches_dense(lambda: wrap(tiny("llama")), {"input_ids": IDS, "labels": IDS}, 3)


@pytest.mark.parametrize("wrap", [compiled, compiled_parts, with_lora])
def test_a_plan_for_the_bare_model_fits(wrap):
    plan = {f"model.layers.0.mlp.{name}_proj": ps.nn.Column() for name in ("gate", "up")}
    plan["model.layers.0.mlp.down_proj"] = ps.nn.Row()

    def body(_):
        wrapped, plain = (ps.parallelize(model, line(), plan) for model in (wrap(tiny("llama")), tiny("llama")))
        assert shapes(wrapped) == shapes(plain) != shapes(tiny("llama"))

    run(body, 2)


def test_a_wrappers_own_plan_counts():
    class Planned(WithConfig):
        tp_plan = {"*.gate_proj": "colwise", "*.up_proj": "colwise", "*.down_proj": "rowwise"}  # noqa: RUF012

    def body(_):
        layer = ps.parallelize(Planned(tiny("llama", intermediate_size=200)), line()).inner.model.layers[0]
        return isinstance(layer.mlp.up_proj, ps.nn.ColumnParallelLinear), type(layer.self_attn.q_proj)

    assert run(body, 2) == [(True, nn.Linear)] * 2


def test_a_layer_that_is_compiled_by_itself_is_refused():
    with pytest.raises(ps.ShardError, match="torch.compile wraps this very layer"):
        ps.parallelize(nn.Sequential(compiled(nn.Linear(2, 2))), ps.Mesh([0]), {"0": ps.nn.Column()})


class Linear(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()


class Packed(Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.weight = nn.Parameter(torch.zeros(2, 1, dtype=torch.uint8), requires_grad=False)


def with_two_tensors():
    from torch.testing._internal.two_tensor import TwoTensor

    layer = nn.Linear(2, 2)
    layer.weight = nn.Parameter(TwoTensor(torch.ones(2, 2), torch.ones(2, 2)))
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Linear(2, 2), "this test_wrappers.Linear has its own forward"),
        (Packed, "this Packed is quantised"),
        (with_two_tensors, "this Linear is quantised, or its weight is no plain tensor"),
    ],
)
def test_other_libraries_layers_are_refused_by_their_real_class(make, message):
    with pytest.raises(ps.ShardError, match=f"cannot shard 0: {message}"):
        ps.parallelize(nn.Sequential(make()), ps.Mesh([0]), {"0": ps.nn.Column()})


def test_a_model_that_transformers_has_quantised_is_refused():
    model = tiny("llama")
    model.is_quantized = True  # as its quantizers mark one
    model.quantization_method = transformers.utils.quantization_config.QuantizationMethod.BITS_AND_BYTES
    with pytest.raises(ps.ShardError, match="LlamaForCausalLM is quantised, by bitsandbytes"):
        ps.parallelize(Holder(model), ps.Mesh([0]))
