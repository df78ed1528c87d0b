"""LoRA through peft: a plan for the bare model shards the adapters too."""

import copy

import pytest
import torch
from harness import poptorch_for, run
from hf_models import IDS, line, tiny
from lora_models import adapted, config, peft
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.nn import Column, Row

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|lora_bias=True|save_embedding_layers)")

LABELS = IDS.masked_fill(IDS % 4 == 0, -100)
BATCH = {"input_ids": IDS, "labels": LABELS}
CASES = {
    "all-linear": ("llama", "all-linear", {}),
    "Conv1D, fused": ("gpt2", "all-linear", {}),
    "gathered": ("phi3", "all-linear", {}),
    "biases": ("llama", ["q_proj", "o_proj"], {"lora_bias": True, "bias": "all", "rank_pattern": {"o_proj": 2}}),
    "PiSSA": ("llama", ["q_proj", "down_proj"], {"init_lora_weights": "pissa", "use_rslora": True}),
    "vocabulary": ("mistral", ["embed_tokens", "lm_head", "v_proj"], {}),
    "saved head": ("llama", ["k_proj"], {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
    "saved and tied": ("llama", ["k_proj"], {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved blocks": ("qwen3", ["up_proj"], {"modules_to_save": ["self_attn"]}),
}


def make(case):
    family, targets, options = CASES[case]
    return adapted(family, targets, **options)


def logits(model, **options):
    return model(input_ids=IDS, **options).logits.detach()


def local_shapes(model):
    return {name: ps.to_local(parameter).shape for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_match_dense(case):
    """Of 3 replicas, one has no heads."""
    ps.testing.assert_matches_dense(lambda: make(case), BATCH, 3)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_merging_on_the_shards_gives_the_dense_merge_and_the_bare_models_shards(case):
    def body(_):
        model = ps.parallelize(make(case), line())
        before = logits(model)
        model.merge_adapter()
        merged = logits(model)
        model.unmerge_adapter()
        unmerged, plain = logits(model), model.merge_and_unload(safe_merge=True)
        shapes = local_shapes(ps.parallelize(tiny(CASES[case][0]), line()))
        assert shapes.items() <= local_shapes(plain).items()
        return [before, merged, unmerged, logits(plain)], ps.full_state_dict(plain)

    dense = make(case)
    before = logits(dense)
    dense = dense.merge_and_unload()
    assert_close(run(body, 2), [([before, logits(dense), before, logits(dense)], dense.state_dict())] * 2)


@pytest.mark.parametrize("case", ["vocabulary", "saved head"])
def test_steps_on_a_data_axis_match_dense(case):
    def body(_):
        mesh = ps.Mesh.from_shape((2, 2), ("data", "tensor"))
        model = ps.parallelize(make(case), mesh)
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.1), mesh, max_grad_norm=0.5)
        return [step(**BATCH) for _ in range(2)], ps.full_state_dict(model)

    dense, losses = make(case), []
    optimizer = torch.optim.SGD(dense.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(dense(**BATCH).loss)
        losses[-1].backward()
        nn.utils.clip_grad_norm_(dense.parameters(), 0.5)
        optimizer.step()
    assert_close(run(body, 4), [(losses, dense.state_dict())] * 4, rtol=1e-5, atol=1e-6)  # the loss is float32


@pytest.mark.parametrize("case", ["all-linear", "Conv1D, fused", "gathered", "vocabulary"])
def test_adapters_add_no_collective_to_the_forward_pass(case):
    def calls(model):
        ps.parallelize(model, line())
        with ps.collectives.record() as recorded:
            model(input_ids=IDS)
        return list(recorded)

    for with_adapters, without in run(lambda _: (calls(make(case)), calls(tiny(CASES[case][0]).double())), 2):
        assert with_adapters == without and without


def test_siblings_still_share_one_sum_of_their_inputs_gradient():
    def body(_):
        model = ps.parallelize(adapted(targets=["q_proj", "k_proj", "v_proj"]), line())
        loss = model.get_base_model().model(inputs_embeds=torch.ones(2, 5, 24).double().requires_grad_())[0].sum()
        with ps.collectives.record() as calls:
            loss.backward()
        return sorted(call.bytes // (2 * 5 * 8) for call in calls)

    assert run(body, 2) == [[3, 3, 3, 24, 24]] * 2  # the rank for each adapter, and the width for each block


class Block(nn.Module):
    """`side` stays whole, and runs while the private random stream is on."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.side, self.down = nn.Linear(4, 7), nn.Linear(4, 7), nn.Linear(4, 5), nn.Linear(7, 5)

    def forward(self, x):
        hidden, side = self.gate(x).tanh() * self.up(x), self.side(x)
        return (self.down(hidden) + side).square().mean()


PLAN = {"gate": Column(), "up": Column(), "down": Row()}
BY_HAND = {f"*.{name}.{part}": Column() for name in ("gate", "up") for part in ("base_layer", "lora_B.default")}
BY_HAND.update({"*.down.base_layer": Row(), "*.down.lora_A.default": Row()})
X = torch.linspace(-2, 2, 24).view(6, 4)


def block(targets=("gate", "up", "side", "down"), **options):
    torch.manual_seed(0)
    return peft.get_peft_model(Block(), config(list(targets), task_type=None, **options))


@pytest.mark.parametrize(
    "plan",
    [
        PLAN,
        {f"base_model.model.{name}": style for name, style in PLAN.items()},
        {"*gate*": Column(), "*.up": lambda module, mesh: Column()(module, mesh), "*.down": Row()},
        BY_HAND,
    ],
    ids=["bare names", "full names", "globs and functions", "piece by piece"],
)
def test_a_users_plan(plan):
    def body(_):
        return ps.parallelize(block(), line(), plan).up.lora_B.default.weight.to_local().shape[0]

    ps.testing.assert_matches_dense(block, X, 3, plan)
    assert run(body, 3) == [3, 2, 2]


def test_a_function_in_a_plan_gets_pefts_own_layer():
    seen = []
    ps.parallelize(block(), ps.Mesh([0]), {"*.up": lambda module, _: seen.append(type(module)) or module})
    assert seen == [peft.tuners.lora.Linear]


@pytest.mark.parametrize("plan", [PLAN, BY_HAND], ids=["bare names", "piece by piece"])
def test_dropout_keeps_replicated_weights_equal(plan):
    def body(_):
        model = ps.parallelize(block(lora_dropout=0.5), line(), plan)
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.1), line())
        return [step(X) for _ in range(3)], ps.full_state_dict(model)

    first, *others = run(body, 3)
    assert_close(others, [first] * 2, rtol=0, atol=0)
    assert first[0][0] != block()(X)


def test_dropout_on_a_replicated_input_draws_the_dense_masks():
    def loss(model):
        torch.manual_seed(1)
        return model(X)

    def make():
        return block(["gate", "up", "side"], lora_dropout=0.5)

    assert_close(run(lambda _: loss(ps.parallelize(make(), line(), PLAN)), 3), [loss(make())] * 3)


def test_dropout_is_recomputed_alike_under_gradient_checkpointing():
    def gradients(checkpointing):
        model = ps.parallelize(adapted(lora_dropout=0.5).train(), line())
        if checkpointing:
            model.activation_checkpointing_enable()
        model(**BATCH, use_cache=False).loss.backward()
        return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]

    run(lambda _: assert_close(gradients(True), gradients(False)), 2)


def test_adapters_of_a_layer_under_sum_gradients_are_summed():
    def make():
        torch.manual_seed(0)
        heads = nn.Sequential(
            nn.Linear(4, 6), nn.Unflatten(-1, (-1, 2)), nn.Linear(2, 2), nn.Flatten(-2), nn.Linear(6, 3)
        )
        return peft.get_peft_model(heads, config(["0", "2", "4"], task_type=None))

    ps.testing.assert_matches_dense(make, X, 3, {"0": Column(unit=2), "2": ps.nn.sum_gradients, "4": Row(unit=2)})


@pytest.mark.parametrize("added", ["before", "after"])
def test_several_adapters(added, tmp_path):
    two = adapted("gpt2")
    two.add_adapter("other", config(["c_attn", "c_proj"], r=2, fan_in_fan_out=True))
    two.save_pretrained(tmp_path)

    def outputs(model):
        results = [logits(model), logits(model, adapter_names=["other", "default"])]
        results.append(logits(model, adapter_names=["__base__", "other"]))
        with model.disable_adapter():
            results.append(logits(model))
        model.base_model.set_adapter(["default", "other"])
        results.append(logits(model))
        model.set_adapter("other")
        return [*results, logits(model), model.generate(input_ids=IDS, max_new_tokens=2, do_sample=False)]

    def body(_):
        model = ps.parallelize(copy.deepcopy(two) if added == "before" else adapted("gpt2"), line())
        if added == "after":
            model.load_adapter(tmp_path / "other", "other")
        return outputs(model.eval())

    assert_close(run(body, 3), [outputs(copy.deepcopy(two).eval())] * 3)


def test_an_adapter_that_is_added_later_starts_alike_on_all_replicas():
    def body(group):
        model = ps.parallelize(block(), line(), PLAN)
        torch.manual_seed(group.rank)
        model.add_adapter("new", config(["up", "side", "down"], task_type=None, lora_dropout=0.5))
        model.set_adapter("new")
        ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.1), line())(X)
        with pytest.raises(ps.ShardError, match="init_lora_weights='olora' needs the dense weights"):
            model.add_adapter("bad", config(["up"], task_type=None, init_lora_weights="olora"))
        with pytest.raises(ps.ShardError, match="DoraLinearVariant"):
            model.add_adapter("bad", config(["up"], task_type=None, use_dora=True))
        return ps.full_state_dict(model)

    assert_close(*run(body, 2), rtol=0, atol=0)


def test_a_copy_has_its_own_adapters():
    def body(_):
        model = ps.parallelize(block(), line(), PLAN)
        twin = copy.deepcopy(model)
        nn.init.zeros_(model.up.lora_A.default.weight)
        return twin(X)

    assert_close(run(body, 2), [block()(X)] * 2)


def test_a_bfloat16_model_keeps_float32_adapters():
    def make():
        torch.manual_seed(0)
        return peft.get_peft_model(Block().bfloat16(), config(["gate", "down"], task_type=None))

    def body(_):
        model = ps.parallelize(make(), line(), PLAN)
        (loss := model(X.bfloat16())).backward()
        return loss, model.down.lora_B.default.weight.grad

    (loss := (dense := make())(X.bfloat16())).backward()
    assert_close(run(body, 2), [(loss, dense.down.lora_B.default.weight.grad)] * 2, rtol=0.02, atol=0.002)  # 8 bits


def test_a_meta_model_starts_with_adapters_that_change_nothing():
    def body(_):
        with torch.device("meta"):
            model = peft.get_peft_model(tiny("llama"), config(["q_proj", "down_proj"], init_lora_weights=True))
        ps.materialize(ps.parallelize(model, line()))
        return {name: bool(x.any()) for name, x in ps.full_state_dict(model).items() if "lora_" in name}

    for is_set in run(body, 2):
        assert len(is_set) == 4 and all(value == ("lora_A" in name) for name, value in is_set.items())


def test_training_through_poptorch_matches_dense():
    dense = block(lora_bias=True)
    reference = torch.optim.SGD(dense.parameters(), lr=0.1)
    with poptorch_for("double") as (poptorch, options):
        mesh = ps.Mesh.from_shape((2, 3), ("data", "tensor"), "ipu")
        model = ps.parallelize(block(lora_bias=True), mesh, PLAN)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        step = ps.training_model(model, poptorch.optim.SGD(trained, lr=0.1), mesh, options=options)
        for _ in range(3):
            reference.zero_grad()
            (loss := dense(X)).backward()
            reference.step()
            assert_close(step(X), loss)
        assert_close(ps.full_state_dict(model), dense.state_dict())
        with pytest.raises(ps.ShardError, match="cannot be merged on an IPU mesh"):
            model.merge_and_unload()


def llama_with(adapter):
    return lambda: peft.get_peft_model(tiny("llama"), adapter)


def encoder():
    return nn.Sequential(nn.TransformerEncoderLayer(4, 2, 6))


IA3 = {"target_modules": ["up"], "feedforward_modules": []}
TIED = config(["embed_tokens", "lm_head"], ensure_weight_tying=True)


@pytest.mark.parametrize(
    ("make", "plan", "message"),
    [
        (llama_with(peft.IA3Config()), None, "'default' uses peft's IA3"),
        (llama_with(peft.AdaLoraConfig(total_step=9)), None, "peft's ADALORA"),
        (llama_with(peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), None, "PREFIX_TUNING"),
        (llama_with(config(use_dora=True)), None, r"cannot shard base_model\S+_proj: .* a DoraLinearVariant"),
        (llama_with(config(trainable_token_indices=[1])), None, "trainable_token_indices"),
        (llama_with(config([], target_parameters=["up_proj.weight"])), None, "up_proj: a peft.*ParamWrapper around"),
        (lambda: peft.get_peft_model(encoder(), config(task_type=None)), None, "reads the weight of .*out_proj itself"),
        (llama_with(TIED), None, "ensure_weight_tying"),
        (lambda: peft.get_peft_model(Block(), peft.IA3Config(**IA3)), PLAN, "a peft.tuners.ia3.layer.Linear around"),
        (block, {"up": Column(sequence_dim=0)}, "up: a LoRA layer cannot take sequence_dim"),
        (block, {"up": Column(), "down": Row(num_chunks=2)}, "down: a LoRA row layer .* cannot take num_chunks"),
        (block, {"up": Column(), "*.up.lora_B.default": Row()}, "styles to both"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(make, plan, message):
    def body(_):
        model = make()
        before = [(name, module, vars(module).keys() - ()) for name, module in model.named_modules()]
        with pytest.raises(ps.ShardError, match=message):
            ps.parallelize(model, line(), plan)
        assert [(name, module, vars(module).keys()) for name, module in model.named_modules()] == before

    run(body, 2)


SECOND = {
    "target_parameters": config([], target_parameters=["up_proj.weight"]),
    "trainable tokens": config(["q_proj"], trainable_token_indices=[1, 20]),
}


LATE = {name: case for name, case in CASES.items() if name != "PiSSA"}


def logits_and_gradients(model):
    output = model.double().eval()(**BATCH)
    output.loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return output.logits.detach(), {name: getattr(x, "full_tensor", x.clone)() for name, x in grads.items()}


@pytest.mark.parametrize(
    "case", [name if name == "all-linear" else pytest.param(name, marks=pytest.mark.slow) for name in LATE]
)
def test_peft_after_parallelize_gives_the_first_replicas_adapter(case):
    family, targets, options = LATE[case]

    def body(group):
        torch.manual_seed(0)
        model = tiny(family) if group is None else ps.parallelize(tiny(family), line())
        torch.manual_seed(group.rank if group else 0)
        return logits_and_gradients(
            peft.get_peft_model(model, config(targets, fan_in_fan_out=family == "gpt2", **options))
        )

    assert_close(run(body, 3), [body(None)] * 3, rtol=1e-5, atol=1e-6)  # the loss is float32


@pytest.mark.parametrize("is_first", [True, False])
def test_add_adapter_wraps_layers_that_are_sharded_already(is_first):
    def body(group):
        torch.manual_seed(0)
        model = tiny("llama") if is_first else adapted("llama", ["q_proj"])
        model = model if group is None else ps.parallelize(model, line())
        torch.manual_seed(1)
        model.add_adapter(adapter_name="b", **{"adapter_config" if is_first else "peft_config": config()})
        model.set_adapter("b")
        return logits_and_gradients(model)

    assert_close(run(body, 2), [body(None)] * 2, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "late", "message"),
    [
        ("llama", peft.IA3Config(), "only LoRA can be sharded"),
        ("llama", config(["q_proj"], init_lora_weights="pissa"), "needs the dense weights"),
        ("llama", config(["q_proj"], use_dora=True), "use plain LoRA"),
        ("deepseek_v3", config(["kv_a_proj_with_mqa"]), "before ps.parallelize"),
    ],
)
def test_an_adapter_that_cannot_come_late_leaves_the_model_as_it_was(family, late, message):
    def body(_):
        options = {} if family == "llama" else {"num_key_value_heads": 4, **LATENT}
        model = ps.parallelize(tiny(family, **options), line())
        before = logits(model), {name: p.requires_grad for name, p in model.named_parameters()}
        with pytest.raises(ps.ShardError, match=message):
            peft.get_peft_model(model, copy.deepcopy(late))
        assert_close((logits(model), {name: p.requires_grad for name, p in model.named_parameters()}), before)

    run(body, 2)


@pytest.mark.parametrize("second", SECOND)
def test_a_second_adapter_that_cannot_follow_is_refused(second):
    def body(_):
        ps.parallelize(adapted("llama", ["q_proj"]), line()).add_adapter("b", copy.deepcopy(SECOND[second]))

    with pytest.raises(ps.ShardError, match="cannot be sharded"):
        run(body, 2)


def test_resizing_the_embeddings_after_sharding_is_refused():
    with pytest.raises(ps.ShardError, match="resize_token_embeddings cannot change.*resize the dense model"):
        run(lambda _: ps.parallelize(tiny("llama"), line()).resize_token_embeddings(50, mean_resizing=False), 2)


@pytest.mark.parametrize("how", ["linear", "cat", "svd", "ties", "magnitude_prune"])
def test_adapters_are_combined_as_in_the_dense_model(how):
    def combined(group):
        model = adapted("llama", ["q_proj", "down_proj"])
        model.add_adapter("b", config(["q_proj", "down_proj"], init_lora_weights=False))
        if group is not None:
            ps.parallelize(model, line())
        model.add_weighted_adapter(["default", "b"], [0.7, 0.4], "c", combination_type=how, density=0.5)
        model.set_adapter("c")
        return logits(model), sorted(model.peft_config)

    values, names = combined(None)
    for own in run(combined, 3):
        assert_close(own[0], values)
        assert own[1] == names


def test_a_bias_is_merged_into_a_layer_that_gathers():
    def merged(group):
        model = block(lora_bias=True)
        if group is not None:
            ps.parallelize(model, line(), {"up": Column(gather_output=True)})
        return model.eval().merge_and_unload()(X).detach()

    assert_close(run(merged, 3), [merged(None)] * 3)


def lora_fa(model):
    return peft.optimizers.create_lorafa_optimizer(model, r=3, lora_alpha=5, lr=0.01)


def riemannian(model):
    return peft.optimizers.create_riemannian_optimizer(model, torch.optim.SGD, lr=0.01)


def restarted(model):
    torch.manual_seed(3)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.reset_lora_parameters("default", True)
    return torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize("optimizer_of", [lora_fa, riemannian, restarted])
def test_pefts_own_optimizers_and_initialisers_give_the_dense_update(optimizer_of):
    pytest.importorskip("peft.optimizers")

    def trained(group):
        model = adapted("llama", ["q_proj", "down_proj"])
        optimizer = optimizer_of(model if group is None else ps.parallelize(model, line()))
        for _ in range(2):
            optimizer.zero_grad()
            model(**BATCH).loss.backward()
            optimizer.step()
        return ps.full_state_dict(model)

    assert_close(run(trained, 3), [trained(None)] * 3, rtol=1e-5, atol=1e-6)  # transformers' loss is float32


LATENT = {"kv_lora_rank": 4, "q_lora_rank": 5, "qk_rope_head_dim": 2, "qk_nope_head_dim": 4, "v_head_dim": 6}


@pytest.mark.parametrize("family", ["deepseek_v3", "minicpm3"])
def test_an_adapter_on_the_layer_that_makes_the_shared_rotary_key(family):
    def make():
        torch.manual_seed(0)
        return peft.get_peft_model(tiny(family, num_key_value_heads=4, **LATENT), config(["kv_a_proj_with_mqa"]))

    ps.testing.assert_matches_dense(make, BATCH, 3, tolerance=1e-5)
