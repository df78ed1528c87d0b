"""transformers models from the meta device: their own initialisers, rotary tables and scaled embeddings."""

import pytest
import torch
from harness import run
from torch.testing import assert_close

import poptorch_shard as ps

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 37, "num_hidden_layers": 2, "num_attention_heads": 3, "hidden_size": 12, "pad_token_id": 2}
SIZES.update(intermediate_size=19, num_key_value_heads=3, head_dim=4, bos_token_id=1, eos_token_id=1)
IDS = torch.randint(37, (2, 5), generator=torch.Generator().manual_seed(0))
FAMILIES = ["gpt2", "llama", "gemma2", "bert"]


def make(family, device="meta", **sizes):
    kind = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    with torch.device(device):
        return kind.from_config(transformers.AutoConfig.for_model(family, **{**SIZES, **sizes})).eval()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_materialize_is_transformers_initialiser_at_every_replica_count(family):
    def body(_):
        model = ps.parallelize(make(family), ps.Mesh.from_shape((-1,)))
        if family != "bert":
            with pytest.raises(ps.ShardError, match="weight is on the meta device"):
                model.generate(IDS, max_new_tokens=1)
        torch.manual_seed(0)
        return ps.full_state_dict(ps.materialize(model)), model(IDS).logits.detach()

    dense = make(family, "cpu", tie_word_embeddings=False)  # so that the embedding keeps its own values
    torch.manual_seed(0)
    with torch.no_grad():
        for x in (*dense.modules(), *dense.parameters()):
            vars(x).pop("_is_hf_initialized", None)
        dense.initialize_weights()
    expected = make(family, "cpu")
    state = dense.state_dict()
    if expected.config.tie_word_embeddings:
        state.update({name: state[source] for name, source in expected.all_tied_weights_keys.items()})
    expected.load_state_dict(state)
    for replicas in (1, 4):
        assert_close(run(body, replicas), [(state, expected(IDS).logits.detach())] * replicas)


@pytest.mark.parametrize("family", FAMILIES)
def test_load_also_computes_the_buffers(tmp_path, family):
    dense = make(family, "cpu")
    ps.save(dense, tmp_path / "file")

    def body(_):
        model = ps.parallelize(make(family), ps.Mesh.from_shape((-1,)))
        ps.load(model, tmp_path / "file")
        return dict(model.named_buffers()), model(IDS).logits.detach()

    assert_close(run(body, 3), [(dict(dense.named_buffers()), dense(IDS).logits.detach())] * 3)


def test_a_70b_job_can_be_sized_with_no_replicas():
    sizes = {"vocab_size": 128256, "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    model = make("llama", **sizes, hidden_size=8192, intermediate_size=28672, head_dim=128).bfloat16()
    whole, norms = (2 * sum(p.numel() for p in model.parameters() if p.ndim <= most) for most in (2, 1))
    ps.parallelize(model, ps.Mesh.from_shape((16, 8), ("data", "tensor")))
    *_, each, split = ps.describe(model, quiet=True).splitlines()
    own = (whole - norms) // 8 + norms
    assert whole > 2 * 70e9 and each.split()[:2] == ["all", f"{own:,}"] and split.endswith(f" {4 * own // 16:,}")
