"""`sequence_parallel=True` on tiny random transformers models."""

import copy

import pytest
import torch
from harness import run
from torch.testing import assert_close

import poptorch_shard as ps

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 37, "num_hidden_layers": 2, "num_attention_heads": 6, "hidden_size": 24}
SIZES.update(intermediate_size=19, pad_token_id=2, bos_token_id=1, eos_token_id=None, initializer_range=0.2)
GROUPED = {**SIZES, "num_key_value_heads": 3, "head_dim": 4}
FAMILIES = {
    "llama": {**GROUPED, "tie_word_embeddings": True, "attention_bias": True},
    "gpt2": {**SIZES, "n_inner": 19},
    "gemma2": GROUPED,
    "qwen3": GROUPED,
    "phi3": {**SIZES, "num_key_value_heads": 3},
    "olmo2": GROUPED,
    "gpt_neox": SIZES,
    "opt": {**SIZES, "ffn_dim": 19, "word_embed_proj_dim": 24},
    "bloom": {"vocab_size": 37, "n_layer": 2, "n_head": 6, "hidden_size": 24},
    "falcon": SIZES,
    "mixtral": {**GROUPED, "num_local_experts": 4, "experts_implementation": "eager"},
    "bert": {**SIZES, "is_decoder": True},
    "t5": {"vocab_size": 37, "d_model": 24, "d_kv": 4, "d_ff": 19, "num_layers": 2, "num_heads": 6},
}
IDS = torch.randint(3, 37, (4, 7), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(7) < torch.tensor([[7], [4], [6], [2]])).long()
BATCH = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.masked_fill(MASK == 0, -100)}


def tiny(family, **options):
    config = transformers.AutoConfig.for_model(family, **{**FAMILIES[family], **options}, decoder_start_token_id=1)
    kind = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    return kind.from_config(config)


def sharded(dense, mesh=None):
    return ps.parallelize(copy.deepcopy(dense), mesh or ps.Mesh.from_shape((-1,)), sequence_parallel=True)


def results(model, **options):
    output = model(**BATCH, **options)
    output.loss.backward()
    return output.loss, output.logits, {name: p.grad for name, p in model.named_parameters()}


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize(
    "family", [name if name == "llama" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_values_and_gradients_match_dense(family):
    dense = tiny(family).eval()
    expected = results(copy.deepcopy(dense))

    def body(group):
        model = sharded(dense)
        with ps.collectives.record() as calls:
            found = results(model)
        assert_close(found, expected, atol=2e-5, rtol=1e-4)
        assert "reduce_scatter" in [call.op for call in calls]

    run(body, 3)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_lora_with_checkpoints(reentrant):
    dense = tiny("llama")
    dense.gradient_checkpointing_enable({"use_reentrant": reentrant})
    dense = with_lora(dense).train()
    expected = results(copy.deepcopy(dense), use_cache=False)
    run(lambda _: assert_close(results(sharded(dense), use_cache=False), expected, atol=2e-5, rtol=1e-4), 3)


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_rounds_as_it_does_with_the_whole_sequence(autocast):
    dense = tiny("llama").to(torch.float32 if autocast else torch.bfloat16)

    def body(group):
        models = sharded(dense), ps.parallelize(copy.deepcopy(dense), ps.Mesh([0, 1, 2]))
        with torch.autocast("cpu", enabled=autocast):
            outputs = [model(**BATCH) for model in models]
        for output in outputs:
            output.loss.backward()
        assert_close(outputs[0].logits, outputs[1].logits)
        for ours, theirs in zip(*(model.parameters() for model in models)):
            assert ours.grad.dtype == theirs.grad.dtype
            assert (ours.grad - theirs.grad).norm() <= 0.03 * theirs.grad.norm() + 1e-3

    run(body, 3)


def test_generation_and_its_hidden_states_are_plain():
    dense = tiny("llama").eval()
    options = {"max_new_tokens": 3, "do_sample": False}
    tokens, states = dense.generate(IDS, **options), dense.model(IDS, output_hidden_states=True).hidden_states

    def body(group):
        model = sharded(dense)
        with torch.no_grad():
            found = model.model(IDS, output_hidden_states=True).hidden_states
        assert {type(x) for x in found} == {torch.Tensor}
        assert_close(found, states)
        assert_close(model.generate(IDS, **options), tokens)
        assert_close(model.train().generate(IDS, **options), tokens)

    run(body, 3)


@pytest.mark.parametrize("family", ["llama", pytest.param("bert", marks=pytest.mark.slow)])
def test_hidden_states_get_the_gradients_of_the_loss(family):
    def found(model):
        output = model(**BATCH, output_hidden_states=True)
        states = output.hidden_states
        assert type(output.logits) is type(output.loss) is torch.Tensor
        slopes = torch.autograd.grad(output.loss + states[1].square().mean(), states, retain_graph=True)
        for state in states:
            state.register_hook(lambda grad: grad * 2)
            state.retain_grad()
        output.loss.backward()
        return states, slopes, [state.grad for state in states], [p.grad for p in model.parameters()]

    dense = tiny(family).eval()
    expected = found(copy.deepcopy(dense))
    run(lambda _: assert_close(found(sharded(dense)), expected, atol=2e-5, rtol=1e-4), 3)


def test_a_step_returns_the_hidden_states_of_the_whole_batch():
    dense = tiny("llama")
    expected = dense(**BATCH, output_hidden_states=True).hidden_states

    def body(group):
        mesh = ps.Mesh.from_shape((2, 2), ("data", "tensor"))
        return ps.inference_model(sharded(dense, mesh), mesh)(**BATCH, output_hidden_states=True).hidden_states

    assert_close(run(body, 4)[0], expected, atol=2e-5, rtol=1e-4)


def test_a_prompt_made_from_the_embedding_is_an_ordinary_parameter():
    dense = tiny("llama")

    def body(group):
        return torch.nn.Parameter(sharded(dense).get_input_embeddings()(IDS))

    prompt = run(body, 3)[0]
    assert type(prompt) is torch.nn.Parameter
    assert_close(prompt, dense.get_input_embeddings()(IDS))


@pytest.mark.parametrize("axis", ["data", pytest.param("context", marks=pytest.mark.slow)])
def test_a_training_step_with_another_axis(axis):
    dense = tiny("llama")
    loss, _, grads = results(copy.deepcopy(dense))
    expected = {name: p.detach() - grads[name] for name, p in dense.named_parameters()}

    def body(group):
        mesh = ps.Mesh.from_shape((2, 2), (axis, "tensor"))
        model = sharded(dense, mesh)
        step = ps.training_model(
            model, torch.optim.SGD(model.parameters(), lr=1.0), mesh, context_axis=axis if axis == "context" else None
        )
        assert_close(step(**BATCH), loss.detach())
        assert_close({name: p.detach() for name, p in model.named_parameters()}, expected, atol=2e-5, rtol=1e-4)

    run(body, 4)


def saved_bytes(model, ids):
    """Without the weights. A tensor that is split counts with its shard."""
    sizes = {}

    def note(x):
        storage = getattr(x, "_local", x).untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = model.train()(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    weights = {ps.to_local(p).untyped_storage().data_ptr() for p in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


@pytest.mark.parametrize("kind", ["llama", *(pytest.param(k, marks=pytest.mark.slow) for k in ("lora", "gpt2"))])
def test_a_replica_saves_at_most_a_third_more_than_its_share(kind):
    sizes = {"hidden_size": 128, "num_attention_heads": 8, "num_hidden_layers": 3, "vocab_size": 200}
    own = {"n_inner": 512} if kind == "gpt2" else {"num_key_value_heads": 8, "head_dim": 16, "intermediate_size": 344}
    dense, ids = tiny("gpt2" if kind == "gpt2" else "llama", **sizes, **own), torch.randint(200, (2, 33))
    dense = with_lora(dense) if kind == "lora" else dense
    most = max(run(lambda _: saved_bytes(sharded(dense), ids), 4))
    assert most <= 1.3 / 4 * saved_bytes(dense, ids)
