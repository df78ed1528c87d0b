"""`generate` ends at the same token on all replicas."""

import pytest
import torch
from harness import run
from hf_models import IDS, line, tiny, transformers

import poptorch_shard as ps


def generated(model, **options):
    return model.generate(IDS, **{"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, **options})


def make():
    torch.manual_seed(0)
    return tiny("llama").eval()


@pytest.mark.parametrize("beams", [1, 2])
def test_one_replicas_clock_or_criterion_stops_all(beams):
    def after_three(ids, scores, **_):
        return torch.full((len(ids),), ids.shape[1] >= IDS.shape[1] + 3)

    late, cancelled = {"max_time": 0.0}, {"stopping_criteria": transformers.StoppingCriteriaList([after_three])}

    def body(group):
        model = ps.parallelize(make(), line())
        clock = generated(model, num_beams=beams, max_time=0.0 if group.rank == 1 else 1e6)
        return clock.tolist(), generated(model, num_beams=beams, **(cancelled if group.rank == 2 else {})).tolist()

    expected = tuple(generated(make(), num_beams=beams, **options).tolist() for options in (late, cancelled))
    assert [len(rows[0]) - IDS.shape[1] for rows in expected] == [1, 3]
    assert run(body, 3) == [expected] * 3


def speech_model():
    sizes = {
        "vocab_size": 37,
        "d_model": 8,
        "num_mel_bins": 4,
        "max_source_positions": 5,
        "begin_suppress_tokens": None,
    }
    for side in ("encoder", "decoder"):
        sizes.update({f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 7})
    tokens = {"pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **tokens, init_std=0.5))
    # It calls the model to find the language, and then its encoder alone.
    model.generation_config = transformers.GenerationConfig(**tokens, lang_to_id={"<|en|>": 5, "<|fr|>": 6})
    return model.eval(), torch.randn(2, 4, 10)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["whisper", "t5", "lora"])
def test_generate_after_fully_shard_with_data_replicas_that_stop_at_different_tokens(family):
    def outputs(group, row):
        torch.manual_seed(0)
        if family == "whisper":
            model, x = speech_model()
        elif family == "t5":
            options = {"d_kv": 6, "d_ff": 7, "num_decoder_layers": 1, "decoder_start_token_id": 1}
            model, x = tiny("t5", transformers.AutoModelForSeq2SeqLM, **options), IDS
        else:
            from lora_models import adapted

            model, x = adapted(), IDS
        if group is not None:
            ps.parallelize(model, mesh := ps.Mesh.from_shape((2, 2), ("data", "tensor")))
            blocks = [each for each in model.modules() if isinstance(each, transformers.GradientCheckpointingLayer)]
            for module in (*blocks, model):
                ps.fully_shard(module, mesh)
        shapes = [(type(p), p.shape) for p in model.parameters()]
        inputs = {model.main_input_name: x[row : row + 1], "max_time": 1e6}
        inputs.update({"synced_gpus": True} if family == "whisper" and group else {})  # the others' default
        tokens = [model.generate(**inputs, max_new_tokens=count + 2 * row).tolist() for count in (2, 3)]
        assert shapes == [(type(p), p.shape) for p in model.parameters()]
        return tokens

    results = run(lambda group: outputs(group, group.rank // 2), 4, backend="shm")
    assert results == [outputs(None, rank // 2) for rank in range(4)]
