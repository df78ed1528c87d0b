"""Real pretrained models in float32. `make test-models` runs these, and downloads about 1.5 GB."""

import functools

import pytest
import torch
from harness import python, run
from torch.testing import assert_close

import poptorch_shard as ps

pytestmark = [pytest.mark.models, pytest.mark.timeout(1200)]

TEXTS = [
    "The lighthouse keeper climbed the stairs every evening to light the lamp above the sea.",
    "A matrix product can be split by rows, by columns, or along the dimension that is summed.",
    "When the rain finally stopped, the children ran outside to look for frogs in the garden.",
]


def load(name, kind):
    import transformers

    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def generate_and_train(group, name):
    model, tokenizer = load(name, "AutoModelForCausalLM")
    if group is not None:
        mesh = ps.Mesh.from_shape((-1,))
        ps.parallelize(model, mesh)
    prompt = tokenizer("The meaning of life is", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=20, min_new_tokens=20, do_sample=False, pad_token_id=0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def dense_step(ids, labels):
        optimizer.zero_grad()
        loss = model(ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    step = dense_step if group is None else ps.training_model(model, optimizer, mesh, max_grad_norm=1.0)
    ids = tokenizer(" ".join(TEXTS), return_tensors="pt").input_ids
    losses = [step(ids, labels=ids) for _ in range(3)]
    if group is not None:
        ps.testing.assert_replicas_agree(model)
    return tokens[0, -20:], losses


@functools.lru_cache
def dense_run(name):
    return generate_and_train(None, name)


@pytest.mark.parametrize("replicas", [2, 3])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_greedy_tokens_and_losses(name, replicas):
    tokens, losses = dense_run(name)
    assert losses[2] < 0.8 * losses[0]
    for own_tokens, own_losses in ps.run_replicas(generate_and_train, replicas, name, backend="shm"):
        assert own_tokens.tolist() == tokens.tolist()
        assert_close(own_losses, losses, rtol=1e-4, atol=0)


def bert_logits(group):
    model, tokenizer = load("google-bert/bert-base-uncased", "AutoModelForMaskedLM")
    if group is not None:
        ps.parallelize(model, ps.Mesh.from_shape((-1,)))
    with torch.no_grad():
        return model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits


@pytest.mark.parametrize("replicas", [2, 3])
def test_bert_logits(replicas):
    expected = bert_logits(None)
    assert_close(
        run(bert_logits, replicas, backend="shm"), [expected] * replicas, rtol=0, atol=1e-5 * expected.abs().max()
    )


def translate_or_transcribe(group, name):
    import transformers

    if "whisper" in name:
        kind, seconds = transformers.AutoModelForSpeechSeq2Seq, torch.arange(32000) / 16000
        sound = torch.sin(2000 * seconds + 30 * torch.sin(20 * seconds)).numpy()
        inputs = transformers.AutoFeatureExtractor.from_pretrained(name)(
            sound, sampling_rate=16000, return_tensors="pt"
        )
        inputs = {**inputs, "language": "en"}
    else:
        kind, texts = transformers.AutoModelForSeq2SeqLM, [f"translate English to German: {text}" for text in TEXTS]
        inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    if group is None:
        model = kind.from_pretrained(name, dtype=torch.float32)
    else:
        model = ps.hf.from_pretrained(kind, name, ps.Mesh.from_shape((-1,)), dtype=torch.float32)
    tokens = model.generate(**inputs, max_new_tokens=16, min_new_tokens=16, do_sample=False)
    return tokens.tolist(), sum(ps.to_local(parameter).numel() for parameter in model.parameters())


@pytest.mark.parametrize("name", ["google-t5/t5-small", "openai/whisper-tiny"])
def test_encoder_decoders_generate_the_dense_tokens(name):
    tokens, weights = translate_or_transcribe(None, name)
    for replicas in (2, 3):
        for own_tokens, own_weights in ps.run_replicas(translate_or_transcribe, replicas, name, backend="shm"):
            assert own_tokens == tokens and own_weights < 0.6 * weights


def test_the_fine_tuning_example_resumes_on_another_mesh(tmp_path):
    common = ["examples/finetune_lm.py", "--checkpoint", tmp_path / "lm.safetensors", "--batch", 2, "--length", 16]
    first = python(*common, "--steps", 2, timeout=600)
    assert first.returncode == 0 and "saved step 2" in first.stdout, first.stderr
    second = python(*common, "--steps", 3, "--replicas", 3, timeout=600)
    assert second.returncode == 0 and "resumed from step 2" in second.stdout, second.stderr
    assert "saved step 3" in second.stdout and "sample:" in second.stdout
    third = python(
        *common, "--steps", 4, "--replicas", 4, "--data-parallel", 2, "--export", tmp_path / "out", timeout=600
    )
    assert third.returncode == 0 and "saved step 4" in third.stdout, third.stderr
    exported, _ = load(tmp_path / "out", "AutoModelForCausalLM")
    state = ps.full_state_dict(exported)
    ps.load(exported, tmp_path / "lm.safetensors")
    assert_close(state, exported.state_dict(), rtol=0, atol=0)
