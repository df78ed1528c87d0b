"""`from_pretrained(quantization_config=)` and QLoRA, against transformers' own quantised model and plain peft."""

import copy
import io
import pickle

import pytest
import torch
from harness import run
from hf_models import IDS, Causal, assert_same, line, tiny, transformers
from lora_models import config, peft
from torch.testing import assert_close

import poptorch_shard as ps

# Importing the two libraries takes seconds, so all tests are slow ones.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|pin_memory)")]

# Blocks have 64 columns. Three replicas cut o_proj inside blocks, and one of them gets no head.
SIZES = {"hidden_size": 64, "intermediate_size": 320, "head_dim": 32}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def nf4(**options):
    pytest.importorskip("bitsandbytes")
    return transformers.BitsAndBytesConfig(**{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", **options})


def int8(granularity="PerRow", *size, **options):
    ao = pytest.importorskip("torchao.quantization")
    weights = ao.Int8WeightOnlyConfig(granularity=getattr(ao, granularity)(*size), set_inductor_config=False)
    return transformers.TorchAoConfig(weights, **options)


both = pytest.mark.parametrize("make", [nf4, int8])
CASES = {
    "nf4": ("llama", SIZES, nf4),
    "fp4, nested": ("llama", SIZES, lambda: nf4(bnb_4bit_quant_type="fp4", bnb_4bit_use_double_quant=True)),
    "blocks across rows": ("mistral", {}, nf4),
    "Conv1D": ("gpt2", {"hidden_size": 64, "n_inner": 192, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}, nf4),
    "fused": ("phi3", {"hidden_size": 64, "intermediate_size": 192}, lambda: nf4(llm_int8_skip_modules=["o_proj"])),
    "int8": ("llama", SIZES, int8),
    "groups": ("llama", SIZES, lambda: int8("PerGroup", 32)),
    "one scale": ("gpt_neox", {}, lambda: int8("PerTensor")),
    "head": ("mistral", {}, lambda: int8(include_input_output_embeddings=True)),
    "experts": ("mixtral", {"intermediate_size": 24}, int8),
}


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    tiny("llama", **SIZES).save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def dense(folder, quantization, **options):
    """In training mode, or bitsandbytes would compute in bfloat16 on some CPUs, and without gradients."""
    return Causal.from_pretrained(folder, quantization_config=quantization, **options).train()


def sharded(folder, quantization, mesh=None, **options):
    return ps.hf.from_pretrained(Causal, folder, mesh or line(), quantization_config=quantization, **options)


def values(model):
    """Those of a dense quantised model's parameters, as floats."""
    found = {}
    for name, x in model.named_parameters(remove_duplicate=False):
        if hasattr(x, "quant_state"):
            x = pytest.importorskip("bitsandbytes.functional").dequantize_4bit(x.data, x.quant_state)
            x = x.T if model.config.model_type == "gpt2" else x
        found[name] = x.dequantize() if hasattr(x, "qdata") else x.detach()
    return found


def quantised_names(model):
    return {n for n, x in model.named_parameters() if type(ps.to_local(x.detach())) is not torch.Tensor}


def outputs_and_gradient(model):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(2, 5, model.config.hidden_size, generator=generator, requires_grad=True)
    logits = model(inputs_embeds=x).logits
    (gradient,) = torch.autograd.grad(logits, x, torch.randn(logits.shape, generator=generator))
    with torch.no_grad():
        return logits.detach(), gradient, model(IDS).logits


@pytest.mark.parametrize("case", CASES)
def test_weights_logits_and_gradients_are_the_dense_quantised_models(case, tmp_path):
    family, sizes, make = CASES[case]
    torch.manual_seed(0)
    tiny(family, **sizes).save_pretrained(tmp_path)
    expected = dense(tmp_path, make())
    names = {n for n, x in expected.named_parameters() if hasattr(x, "quant_state") or hasattr(x, "qdata")}

    def body(group):
        model = sharded(tmp_path, make())
        return quantised_names(model), ps.full_state_dict(model), outputs_and_gradient(model)

    for own_names, state, results in run(body, 3):
        assert own_names == names != set() and all(type(x) is torch.Tensor for x in state.values())
        assert_same(state, values(expected))
        assert_close(results, outputs_and_gradient(expected), rtol=1e-4, atol=1e-3)


@both
def test_a_hand_plan_is_checked_and_layers_outside_it_are_quantised_too(make, base):
    expected = outputs_and_gradient(dense(base, make()))
    plan = {"*.gate_proj": ps.nn.Column(), "*.up_proj": ps.nn.Column(), "*.down_proj": ps.nn.Row(num_chunks=2)}
    plan = {f"model.layers.*.mlp{glob[1:]}": style for glob, style in plan.items()}

    def body(group):
        with pytest.raises(ps.ShardError, match="the plan changes what"):
            sharded(base, make(), plan={"model.layers.*.mlp.up_proj": ps.nn.Column()})(IDS)
        model = sharded(base, make(), plan=plan)
        assert len(quantised_names(model)) == 7
        weight = model.model.layers[0].self_attn.q_proj.weight
        with pytest.raises(ps.ShardError, match="q_proj.weight is quantised"):
            weight.data[3].zero_()
        return outputs_and_gradient(copy.deepcopy(model).to("cpu"))

    for results in run(body, 3):
        assert_close(results, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("make", [lambda: nf4(bnb_4bit_compute_dtype=torch.bfloat16), int8], ids=["nf4", "int8"])
def test_the_kernels_for_bfloat16_inference_are_as_accurate_and_leave_the_model_trainable(make, base):
    exact = Causal.from_pretrained(base, dtype=torch.bfloat16).float()
    exact.load_state_dict(values(theirs := dense(base, make(), dtype=torch.bfloat16)))
    with torch.no_grad():
        expected = exact(IDS[:1]).logits
        allowed = 2 * (theirs(IDS[:1]).logits - expected).norm()

    def body(group):
        model = sharded(base, make(), dtype=torch.bfloat16, adapter=config(init_lora_weights=True))
        before = model(IDS).logits
        with torch.inference_mode():
            logits, again = model(IDS[:1]).logits, model(IDS[:1]).logits
        assert_same(logits, again)
        assert_same(after := model(IDS).logits, before)
        after.sum().backward()
        return logits.clone()

    for logits in run(body, 2):
        assert (logits - expected).norm() <= allowed


@both
def test_memory_is_the_quantised_share_also_for_backward(make, base):
    def body(group):
        model, saved = sharded(base, make(), adapter=config()), []
        watching = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
        with watching, torch.autocast("cpu", torch.bfloat16):
            model(IDS, labels=IDS)
        assert not [x for x in saved if type(x) is torch.Tensor and sorted(x.shape) == [64, 160]]
        (row,) = (row for row in ps.describe(model, quiet=True).splitlines() if "up_proj.base_layer.weight" in row)
        return row.split()[-1]

    size = 160 * 64 // (2 if make is nf4 else 1) + 160 * 4
    assert run(body, 2) == [f"{size:,}"] * 2


# QLoRA

LABELS = IDS.masked_fill(torch.tensor([[False] * 5, [False] * 3 + [True] * 2]), -100)


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def optimizer_of(model):
    return torch.optim.SGD(trainable(model), 0.01, momentum=0.9)


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(model(IDS, labels=LABELS).loss)
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def dense_qlora(folder, quantization):
    model = dense(folder, quantization)
    torch.manual_seed(1)
    return peft.get_peft_model(model, config())


def qlora(folder, quantization, mesh=None):
    torch.manual_seed(1)
    return sharded(folder, quantization, mesh, adapter=config()).train()


@both
@pytest.mark.parametrize("trainable_only", [True, False])
def test_qlora_trains_resumes_on_other_replicas_and_saves_for_plain_peft(make, trainable_only, base, tmp_path):
    expected = dense_qlora(base, make())
    losses = train(expected, optimizer_of(expected), 4)

    def start(group):
        model = qlora(base, make())
        first = train(model, optimizer := optimizer_of(model), 2)
        ps.save(model, tmp_path / "state", optimizer, trainable_only=trainable_only)
        return first

    def resume(group):
        model = sharded(base, make(), adapter=config())
        ps.load(model, tmp_path / "state", optimizer := optimizer_of(model))
        last = train(model, optimizer, 2)
        ps.hf.save_pretrained(model, tmp_path / "adapter")
        ps.testing.assert_replicas_agree(model)
        return last, sharded(base, make(), adapter=tmp_path / "adapter")(IDS).logits.detach()

    first, (last, logits) = run(start, 2)[0], run(resume, 3)[0]
    assert first + last == pytest.approx(losses, abs=1e-3) and losses[-1] < losses[0]
    assert_close(
        peft.PeftModel.from_pretrained(dense(base, make()), tmp_path / "adapter").train()(IDS).logits, logits, **CLOSE
    )
    assert_close(logits, expected(IDS).logits, rtol=1e-3, atol=1e-3)


@both
@pytest.mark.parametrize("axis", ["data", "context"])
def test_a_step_in_parts_gives_the_whole_batchs_losses(make, axis, base):
    expected = dense_qlora(base, make())
    losses = train(expected, optimizer_of(expected), 2)

    def body(group):
        mesh = ps.Mesh.from_shape((2, 1 if axis == "context" else 2), (axis, "tensor"))
        model = peft.prepare_model_for_kbit_training(qlora(base, make(), mesh))
        model.set_adapter("default")  # which that call has frozen
        context = axis if axis == "context" else None
        step = ps.training_model(model, optimizer_of(model), mesh, accumulation_steps=2, context_axis=context)
        return [step(input_ids=IDS.repeat(2, 1), labels=LABELS.repeat(2, 1)).item() for _ in range(2)]

    for own in run(body, 2 if axis == "context" else 4):
        assert own == pytest.approx(losses, abs=1e-3)


@both
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_pefts_own_recipe_trains_as_on_the_dense_model(make, sequence_parallel, base):
    def losses(model):
        torch.manual_seed(1)
        model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), config()).train()
        return train(model, optimizer_of(model), 2)

    def body(group):
        model = sharded(base, make(), sequence_parallel=sequence_parallel)
        own = losses(model)
        with ps.collectives.record() as calls:
            model(IDS)
        return own, any(call.op == "reduce_scatter" for call in calls)

    for own, scatters in run(body, 3):
        assert own == pytest.approx(losses(dense(base, make())), abs=1e-3) and scatters == sequence_parallel


@both
def test_trainer_gives_plain_trainers_losses_and_resumes(make, base, tmp_path):
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS)]

    def losses(kind, model, folder, steps, resume=False):
        options = {"learning_rate": 0.01, "lr_scheduler_type": "constant", "optim": "sgd", "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path / folder, max_steps=steps, logging_steps=1, **options)
        trainer = kind(model=model, args=arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=resume)
        return [log["loss"] for log in trainer.state.log_history if "loss" in log]

    expected = losses(transformers.Trainer, dense_qlora(base, make()), "plain", 3)
    run(lambda group: losses(ps.hf.Trainer, qlora(base, make()), "ours", 2), 2)
    resumed = run(lambda group: losses(ps.hf.Trainer, qlora(base, make()), "ours", 3, resume=True), 3)[0]
    assert len(expected) == 3 and resumed == pytest.approx(expected, abs=1e-3)


@both
def test_merging_and_saving_the_whole_model_need_dequantize(make, base, tmp_path):
    expected = dense_qlora(base, make())(IDS).logits

    def body(group):
        with pytest.raises(ps.ShardError, match=r"quantised.*model.dequantize\(\)"):
            ps.hf.save_pretrained(sharded(base, make()), tmp_path / "merged")
        model = qlora(base, make())
        with pytest.raises(ps.ShardError, match=r"is quantised.*model.dequantize\(\)"):
            model.merge_and_unload()
        assert_close(model(IDS).logits, expected, **CLOSE)
        model.dequantize()
        assert not quantised_names(model)
        ps.hf.save_pretrained(model.merge_and_unload(), tmp_path / "merged")

    run(body, 3)
    assert_close(Causal.from_pretrained(tmp_path / "merged")(IDS).logits, expected, **CLOSE)


# Other tools


@both
def test_a_model_loads_its_own_values_and_refuses_others(make, base, tmp_path):
    tiny("llama", **SIZES).save_pretrained(tmp_path / "other")

    def body(group):
        model, file = sharded(base, make()), io.BytesIO()
        logits = model(IDS).logits
        torch.save(model.state_dict(), file)
        for state in (model.state_dict(), ps.full_state_dict(model), torch.load(io.BytesIO(file.getvalue()))):
            model.load_state_dict(state)
        with pytest.raises(ps.ShardError, match="is quantised"):
            ps.load(model, tmp_path / "other")
        with pytest.raises(ps.ShardError, match="is quantised"):
            torch.nn.init.zeros_(model.model.layers[0].mlp.up_proj.weight)
        assert len(quantised_names(model.share_memory())) == 7
        assert_same(model(IDS).logits, logits)
        assert_close(pickle.loads(pickle.dumps(model))(IDS).logits, logits, **CLOSE)

    run(body, 2)


def test_a_conversion_keeps_the_weights_quantised_or_is_refused_as_in_transformers(base):
    expected = dense(base, int8()).to(torch.float64)(IDS).logits

    def body(group):
        with pytest.raises(ValueError, match="cannot cast a bitsandbytes model"):
            sharded(base, nf4()).to(torch.float64)
        model = sharded(base, int8()).to(torch.float64)
        assert len(quantised_names(model)) == 7
        return model(IDS).logits.detach()

    assert_close(run(body, 2)[0], expected, **CLOSE)


@both
def test_fully_shard_is_refused(make, base):
    def body(group):
        mesh = ps.Mesh.from_shape((2, 1), ("data", "tensor"))
        with pytest.raises(ps.ShardError, match="is quantised"):
            ps.fully_shard(sharded(base, make(), mesh), mesh)

    run(body, 2)


@pytest.mark.parametrize("make", [lambda: nf4(bnb_4bit_compute_dtype=torch.bfloat16), int8], ids=["nf4", "int8"])
def test_a_block_compiles_as_one_graph(make, base):
    x, upstream = torch.randn(2, 3, 64)

    def results(block):
        return (y := block(own := x.clone().requires_grad_())), torch.autograd.grad(y, own, upstream)

    def body(group):
        model = sharded(base, make())
        expected = results(mlp := model.model.layers[0].mlp)
        with torch.no_grad():
            model(IDS)  # after which the weights may lie in the order of a kernel for inference
        assert_close(results(torch.compile(mlp, backend="aot_eager", fullgraph=True)), expected, **CLOSE)

    run(body, 2)


# What is refused


def test_other_formats_are_refused(base):
    ao = pytest.importorskip("torchao.quantization")
    configs = {
        "only those of 4 bits": nf4(load_in_4bit=False, load_in_8bit=True),
        "Int8DynamicActivationInt8WeightConfig cannot": transformers.TorchAoConfig(
            ao.Int8DynamicActivationInt8WeightConfig()
        ),
        "untie_embedding_weights": int8(untie_embedding_weights=True),
        "a dict is no": {},
    }

    def body(group):
        for words, quantization in configs.items():
            with pytest.raises(ps.ShardError, match=words):
                sharded(base, quantization)
        return sharded(base, None)(IDS).logits.detach()

    assert_close(run(body, 2)[0], Causal.from_pretrained(base)(IDS).logits, **CLOSE)


@both
def test_quantised_files_and_a_model_that_is_quantised_already_are_refused(make, base, tmp_path):
    dense(base, make()).save_pretrained(tmp_path / "quantised")
    expected = dense(base, make())(IDS).logits

    def body(group):
        with pytest.raises(ps.ShardError, match="it is quantised.*quantization_config="):
            sharded(tmp_path / "quantised", None)
        model = dense(base, make())
        for plan in (None, {"model.layers.*.mlp.up_proj": ps.nn.Column(gather_output=True)}):
            with pytest.raises(ps.ShardError, match="is quantised.*ps.hf.from_pretrained"):
                ps.parallelize(model, line(), plan)
        with pytest.raises(ps.ShardError, match="a checkpoint cannot hold"):
            ps.save(model, tmp_path / f"state{group.rank}")
        assert_same(model(IDS).logits, expected)
        return sharded(base, make())(IDS).logits.detach()

    assert_close(run(body, 2)[0], expected, **CLOSE)


def test_torchaos_own_call_is_refused_before_and_after_parallelize(base):
    ao, weights = pytest.importorskip("torchao.quantization"), int8().quant_type

    def body(group):
        ao.quantize_(model := Causal.from_pretrained(base), weights)
        for plan in (None, {"model.embed_tokens": ps.nn.Vocab(), "lm_head": ps.nn.Vocab()}, {}):
            with pytest.raises(ps.ShardError, match="is quantised.*ps.hf.from_pretrained"):
                ps.parallelize(model, line(), plan)
        with pytest.raises(ps.ShardError, match="quantise.*ps.hf.from_pretrained"):
            ao.quantize_(model := sharded(base, None), weights)
        return model(IDS).logits.detach()

    assert_close(run(body, 2)[0], Causal.from_pretrained(base)(IDS).logits, **CLOSE)


@both
def test_the_memory_footprint_is_the_dense_quantised_models(make, base):
    def footprints(_):
        model = ps.hf.from_pretrained(Causal, base, line(), quantization_config=make())
        return model.get_memory_footprint(), model.dequantize().get_memory_footprint()

    expected = dense(base, make()).get_memory_footprint(), Causal.from_pretrained(base).get_memory_footprint()
    assert run(footprints, 3) == [expected] * 3
