"""parallelize without a plan, on tiny random transformers models."""

import pytest
import torch
from harness import SLOW_SHM, run, unchecked
from torch.testing import assert_close

import poptorch_shard as ps

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 37, "num_hidden_layers": 2, "num_attention_heads": 6, "hidden_size": 24}
SIZES.update(intermediate_size=19, pad_token_id=2, bos_token_id=1, eos_token_id=None, initializer_range=0.2)
GROUPED = {**SIZES, "num_key_value_heads": 3, "head_dim": 4}
DECODERS = {
    "gpt2": {**SIZES, "num_attention_heads": 3, "n_inner": 19},
    "llama": {**GROUPED, "tie_word_embeddings": True, "attention_bias": True},
    "mistral": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma2": GROUPED,
    "gpt_neox": {**SIZES, "rotary_pct": 0.5},
    "phi3": {**SIZES, "num_key_value_heads": 3},
}
IDS = torch.randint(37, (2, 5), generator=torch.Generator().manual_seed(0))


def tiny(family, kind=transformers.AutoModelForCausalLM, **options):
    return kind.from_config(transformers.AutoConfig.for_model(family, **{**DECODERS.get(family, SIZES), **options}))


def line():
    return ps.Mesh.from_shape((-1,))


@pytest.mark.parametrize("replicas", [2, 4])
@pytest.mark.parametrize("family", DECODERS)
def test_decoders_match_dense(family, replicas):
    ps.testing.assert_matches_dense(lambda: tiny(family), {"input_ids": IDS, "labels": IDS}, replicas)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"hidden_act": "prelu"}), ("phi", {"qk_layernorm": True}), ("apertus", {"num_key_value_heads": 3})],
)
def test_parameters_that_a_tp_plan_forgets_get_summed_gradients(family, options):
    ps.testing.assert_matches_dense(lambda: tiny(family, **options), {"input_ids": IDS, "labels": IDS}, 3)


def test_a_block_with_parameters_that_its_tp_plan_forgets_is_traced():
    def make():
        return tiny("cohere", use_qk_norm=True, num_key_value_heads=3)

    assert ps.find_plan(make())["model.layers.*.self_attn.k_norm.weight"] == ps.nn.Split()
    ps.testing.assert_matches_dense(make, {"input_ids": IDS, "labels": IDS}, 3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 9}], ids=["mean", "num_items_in_batch"])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_ignored_labels_give_the_dense_step(family, options):
    ids = torch.randint(37, (4, 5))
    labels = ids.masked_fill(torch.arange(5) >= torch.tensor([[5], [2], [0], [4]]), -100)

    def body(group):
        mesh = ps.Mesh.from_shape((2, 2) if group.size > 1 else (1, 1), ("data", "tensor"))
        model = tiny(family, *[transformers.AutoModelForMaskedLM] * (family == "bert")).eval()
        model = ps.parallelize(model, mesh) if group.size > 1 else model
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        step = ps.training_model(model, optimizer, mesh, accumulation_steps=min(2, group.size))
        return step(ids, labels=labels, **options), ps.full_state_dict(model)

    assert_close(run(body, 4), run(body, 1) * 4)


def test_a_wrapped_model_samples_alike_after_replicas_reseed():
    def body(group):
        wrapper = ps.parallelize(torch.nn.Sequential(tiny("gpt2").eval()), line())
        torch.manual_seed(group.rank)
        return wrapper[0].generate(IDS, do_sample=True, max_new_tokens=6).tolist()

    first, second = run(body, 2)
    assert first == second


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("gpt2", transformers.AutoModel, {"add_cross_attention": True}),
        ("gpt2", transformers.AutoModelForCausalLM, {"attn_implementation": "eager"}),
        ("bert", transformers.AutoModelForMaskedLM, {}),
        ("bert", transformers.AutoModelForSequenceClassification, {}),
        ("bert", transformers.AutoModel, {}),
        ("roberta", transformers.AutoModelForMaskedLM, {}),
        ("xlm-roberta", transformers.AutoModel, {}),
    ],
)
def test_built_in_plans_match_dense_in_float64(family, kind, options):
    inputs = {
        "input_ids": IDS,
        **({"encoder_hidden_states": torch.randn(2, 3, 24)} if "add_cross_attention" in options else {}),
    }
    ps.testing.assert_matches_dense(lambda: tiny(family, kind, **options), inputs, 4, tolerance=1e-11)


@pytest.mark.parametrize("family", DECODERS)
def test_all_matrices_are_split_and_ties_kept(family):
    def body(_):
        model = tiny(family)
        count, config = len(list(model.parameters())), model.config.to_dict()
        table = ps.describe(ps.parallelize(model, line()), quiet=True)
        assert len(list(model.parameters())) == count and model.config.to_dict() == config
        return {row.split()[0] for row in table.splitlines() if "Replicate" in row and ",)" not in row}

    assert run(body, 2)[0] <= {"transformer.wpe.weight"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"do_sample": True}, {"cache_implementation": "static"}], ids=str
)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_generation_matches_dense_with_an_idle_replica(family, options):
    def body(group):
        torch.manual_seed(group.rank)
        model = tiny(family).eval()
        if group.size > 1:
            ps.parallelize(model, line())
        cache = model(IDS[:, :3]).past_key_values
        logits = model(IDS[:, 3:], past_key_values=cache).logits
        return logits.detach(), model.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=6, **options)

    assert_close(run(body, 4), run(body, 1) * 4)


def test_siblings_sum_their_input_gradient_once():
    def body(_):
        loss = ps.parallelize(tiny("llama"), line())(IDS, labels=IDS).loss
        with ps.collectives.record() as calls:
            loss.backward()
        return len(calls)

    assert run(body, 3) == [2 * 2 + 1] * 3


@pytest.mark.parametrize(
    "options",
    [{}, {"num_items_in_batch": 7}, {"shift_labels": IDS}, {"ignore_index": IDS[0, 2].item()}],
    ids=lambda o: str(list(o)),
)
def test_the_built_in_loss_is_split_and_keeps_its_options(options):
    def body(group):
        model = tiny("llama")
        model = ps.parallelize(model, line()) if group.size > 1 else model
        with ps.collectives.record() as calls:
            output = model(IDS, labels=IDS, **options)
        assert group.size == 1 or [call.op for call in calls[-3:]] == ["all_gather", "all_reduce", "all_reduce"]
        (output.loss + output.logits.square().mean()).backward()
        return output.loss, model.model.norm.weight.grad

    assert_close(run(body, 3), run(body, 1) * 3)


@pytest.mark.parametrize("backend", ["simulator", SLOW_SHM])
def test_three_heads_with_dropout_do_not_drift(backend):
    def body(group, checkpointing):
        torch.manual_seed(group.rank)
        model, masks = tiny("gpt2", attn_pdrop=0.5, attn_implementation="eager").train(), []
        mesh = line()
        if checkpointing:
            model.gradient_checkpointing_enable()
        ps.parallelize(model, mesh, unchecked(ps.find_plan(model)))
        model.transformer.h[0].attn.register_forward_hook(lambda _, __, out: masks.append(out[1][:, 0] == 0))
        step = ps.training_model(model, torch.optim.AdamW(model.parameters(), lr=0.01), mesh)
        losses = [step(IDS, labels=IDS) for _ in range(3)]
        ps.testing.assert_replicas_agree(model)
        return losses, masks[0]

    (losses, mask), (_, other_mask) = run(body, 2, False, backend=backend)
    assert not torch.equal(mask, other_mask)
    assert_close(run(body, 2, True, backend=backend)[0][0], losses)


def test_inference_joins_model_outputs_over_the_data_axis():
    def body(group):
        mesh = ps.Mesh.from_shape((2, 2) if group.size > 1 else (1, 1), ("data", "tensor"))
        wrapped = torch.nn.Sequential(tiny("gpt2"))
        output = ps.inference_model(ps.parallelize(wrapped, mesh), mesh)(IDS)
        return output.logits, output["logits"]

    assert_close(run(body, 4), run(body, 1) * 4)


@pytest.mark.parametrize(
    ("family", "kind"), [("gpt2", transformers.AutoModelForCausalLM), ("bert", transformers.AutoModelForMaskedLM)]
)
def test_checkpoints_and_save_pretrained_give_the_dense_model(tmp_path, family, kind):
    def body(group):
        model = tiny(family, kind)
        dense = {name: value.clone() for name, value in model.state_dict().items()}
        ps.parallelize(model, line())
        for part in (model, model.base_model):
            with pytest.raises(ps.ShardError, match="one replica's shards"):
                part.save_pretrained(tmp_path / "wrong")
        with pytest.raises(ps.ShardError, match="one replica's shards"):
            model.save_pretrained(tmp_path / "wrong", state_dict=model.state_dict())
        ps.save(model, tmp_path / "file")
        state = ps.full_state_dict(model)
        if group.rank == 0:
            model.save_pretrained(tmp_path / "folder", state_dict=state)
        other = ps.parallelize(tiny(family, kind), line())
        ps.load(other, tmp_path / "file")
        assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
        return dense

    expected, fresh = run(body, 3)[0], tiny(family, kind)
    ps.load(fresh, tmp_path / "file")
    assert_close(
        [fresh.state_dict(), kind.from_pretrained(tmp_path / "folder").state_dict()], [expected] * 2, rtol=0, atol=0
    )
    assert not (tmp_path / "wrong").exists()


def test_models_that_the_tables_miss_are_traced_with_their_dummy_inputs():
    def unsupported():
        model = tiny("llama")
        model._tp_plan = {**model._tp_plan, "model.layers.*.mlp": "moe_tp_experts"}
        return model

    for make in (lambda: tiny("ctrl", dff=20), unsupported):
        assert sum(isinstance(style, ps.nn.Row) for style in ps.find_plan(make()).values()) == 2
        ps.testing.assert_matches_dense(make, {"input_ids": IDS, "labels": IDS}, 2, tolerance=1e-5)


def test_a_model_that_cannot_be_planned():
    with pytest.raises(ps.ShardError, match="no plan is known for MambaModel .transformers.models.mamba"):
        ps.parallelize(tiny("mamba", transformers.AutoModel), line())


@pytest.mark.parametrize("replicas", [2, 5])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_output_attentions_gives_all_heads_with_their_gradients(family, replicas):
    def body(group):
        model = tiny(family).eval()
        model.set_attn_implementation("eager")
        if group:
            ps.parallelize(model, line())
        weights = model(IDS, output_attentions=True).attentions
        sum((each * torch.arange(each.shape[1])[:, None, None]).square().sum() for each in weights).backward()
        assert model(IDS).attentions is None
        return [each.detach() for each in weights], model.get_input_embeddings().weight.grad.tolist()

    assert_close(ps.run_replicas(body, replicas), [body(None)] * replicas, rtol=1e-4, atol=1e-4)


def test_a_static_cache_with_chunks_of_the_prompt():
    def body(group):
        model = ps.parallelize(tiny("llama"), line()) if group else tiny("llama")
        return model.eval().generate(IDS[:1], max_new_tokens=2, cache_implementation="static", prefill_chunk_size=2)

    assert_close(ps.run_replicas(body, 2), [body(None)] * 2)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_the_tables_plan_can_be_edited_and_passed_back(family):
    plan = ps.find_plan(dense := tiny(family))
    edited = {key: style for key, style in plan.items() if style not in (ps.nn.Column(), ps.nn.Row())}
    assert len(edited) < len(plan) < 20
    for each in (plan, edited):
        ps.testing.assert_matches_dense(lambda: dense, {"input_ids": IDS, "labels": IDS}, 5, each, tolerance=1e-5)


def test_a_copy_of_a_decoder_whose_bias_has_a_second_name():
    peft = pytest.importorskip("peft")

    def make():
        model = tiny("bert", transformers.AutoModelForMaskedLM)
        config = peft.LoraConfig(target_modules=["query"], modules_to_save=["decoder"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    dense = make()
    ps.testing.assert_matches_dense(lambda: dense, {"input_ids": IDS, "labels": IDS}, 3)
