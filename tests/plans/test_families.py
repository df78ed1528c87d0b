"""Encoders, encoder-decoders, vision models and experts, with no plan. `make test-families` has the rest."""

import copy
import functools
import warnings
from fnmatch import fnmatchcase

import pytest
import torch
from harness import run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps

transformers = pytest.importorskip("transformers")

from small_models import possible_inputs, small_model  # noqa: E402

ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
# A model type and its options. The vision models are wide enough that their patch embedding is not most of them.
CASES = {
    **{kind: (kind, {}) for kind in ("t5", "bart", "distilbert", "modernbert", "opt", "bloom", "falcon")},
    "whisper": ("whisper", {"num_mel_bins": 8}),
    "vit": ("vit", {"intermediate_size": 256, "image_size": 8, "patch_size": 4}),
    "clip": ("clip", {}),
    "llava": ("llava", {}),
    "gated t5": ("t5", {"feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu_new", "is_gated_act": True}),
    "falcon with alibi": ("falcon", {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True}),
    "grouped falcon": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    **{kind: (kind, ROUTED) for kind in ("mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss")},
    "deepseek_v3": ("deepseek_v3", {}),
}
for tower in ("text_config", "vision_config"):
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
    own = {"vocab_size": 99, "eos_token_id": 2} if tower == "text_config" else {"image_size": 8, "patch_size": 4}
    CASES["clip"][1][tower] = {**sizes, **own}
    CASES["llava"][1][tower] = {**sizes, **own, "model_type": "llama" if "text" in tower else "clip_vision_model"}


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def cases(*quick):
    return [*quick, *slow(*(case for case in CASES if case not in quick))]


def line():
    return ps.Mesh.from_shape((-1,))


@functools.lru_cache(maxsize=None)
def original(case):
    kind, options = CASES[case]
    model = small_model(kind, **copy.deepcopy(options)).double()
    for inputs in possible_inputs(model):
        inputs = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
        try:
            model(**inputs)
        except (ValueError, RuntimeError):
            continue
        return model, inputs


def make(case):
    return copy.deepcopy(original(case)[0])


def labelled(case):
    """The inputs with what makes the model return a loss, and a `loss_fn` if it has none. The labels are padded."""
    inputs = dict(original(case)[1])
    if case == "vit":
        return inputs, lambda output: output.last_hidden_state.sin().mean()
    if case == "clip":
        return {**inputs, "return_loss": True}, lambda output: output.loss
    labels = inputs.get("decoder_input_ids", inputs.get("input_ids")).flip(1).clone()
    labels[1, -2:] = -100
    return {**inputs, "labels": labels}, None


@pytest.mark.parametrize("case", cases(*CASES))
def test_outputs_and_gradients_match_dense_on_three(case):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*whole")
        ps.testing.assert_matches_dense(lambda: make(case), labelled(case)[0], 3, tolerance=1e-5)


@pytest.mark.parametrize("case", cases("gpt_oss"))
def test_three_steps_the_share_and_a_checkpoint(tmp_path, case):
    (inputs, loss_fn), dense, expected = labelled(case), make(case), []
    optimizer = torch.optim.SGD(dense.parameters(), lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        expected.append(loss_fn(dense(**inputs)) if loss_fn else dense(**inputs).loss)
        expected[-1].backward()
        optimizer.step()

    def train(_):
        model = ps.parallelize(make(case), line())
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.05), line(), loss_fn=loss_fn)
        assert_close([step(**inputs) for _ in range(3)], expected, rtol=1e-5, atol=1e-6)
        assert_close(ps.full_state_dict(model), dense.state_dict(), rtol=0, atol=1e-5)
        ps.save(model, tmp_path / "file")
        return sum(ps.to_local(p).numel() for p in model.parameters()) / dense.num_parameters(), ps.full_state_dict(
            model
        )

    def load(_):
        ps.load(model := ps.parallelize(make(case), line()), tmp_path / "file")
        return ps.full_state_dict(model)

    assert max(share for share, _ in run(train, 2)) <= 0.6
    saved = run(train, 3)[0][1]
    assert_close(run(load, 2)[1], saved, rtol=0, atol=0)


@pytest.mark.parametrize("case", cases("mixtral"))
def test_hugging_face_folders_and_the_meta_device(tmp_path, case):
    dense, inputs = make(case), original(case)[1]
    dense.save_pretrained(tmp_path / "dense")
    options = {"dtype": torch.float64, "experts_implementation": "eager"}
    dense = type(dense).from_pretrained(tmp_path / "dense", **options)

    def fresh(group):
        with torch.device("meta"):
            model = type(dense)(dense.config)
        if case == "clip":  # only its constructor gives this a value
            model.logit_scale = nn.Parameter(torch.ones(()))
        torch.manual_seed(0)
        ps.materialize(ps.parallelize(model, line()) if group.size > 1 else model)
        return ps.full_state_dict(model)

    def body(_):
        model = ps.hf.from_pretrained(type(dense), tmp_path / "dense", line(), **options)
        ps.hf.save_pretrained(model, tmp_path / "sharded")
        return model(**inputs)[0]

    assert_close(run(body, 3), [dense(**inputs)[0]] * 3, rtol=0, atol=1e-5)
    again = type(dense).from_pretrained(tmp_path / "sharded", **options)
    assert_close(again.state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert_close(run(fresh, 3)[2], run(fresh, 1)[0], rtol=0, atol=0)


@pytest.mark.parametrize("case", cases("bart"))
def test_replicated_weights_stay_equal_under_dropout(case):
    inputs, loss_fn = labelled(case)

    def body(group):
        torch.manual_seed(group.rank)
        model = make(case).train()
        for module in model.modules():
            rates = [name for name, x in vars(module).items() if "dropout" in name and type(x) in (int, float)]
            vars(module).update(dict.fromkeys(["p"] if isinstance(module, nn.Dropout) else rates, 0.2))
            vars(module).update({"jitter_noise": 0.1} if "jitter_noise" in vars(module) else {})
        ps.parallelize(model, line())
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.05), line(), loss_fn=loss_fn)
        losses = [step(**inputs).item() for _ in range(2)]
        ps.testing.assert_replicas_agree(model)
        return tuple(losses)

    assert len(set(run(body, 3))) == 1


@pytest.mark.parametrize("case", slow("t5", "bart", "modernbert"))
def test_padded_labels_on_a_data_axis(case):
    ps.testing.assert_matches_dense(lambda: make(case), labelled(case)[0], 2, data_replicas=2, tolerance=1e-5)


@pytest.mark.parametrize("case", ["t5", *slow("bart", "whisper", "bloom", "falcon")])
def test_generation_with_beams_and_an_idle_replica(case):
    inputs = {name: x for name, x in original(case)[1].items() if name != "decoder_input_ids"}

    def body(group):
        model = ps.parallelize(make(case), line()) if group.size > 1 else make(case)
        return model.generate(**inputs, max_new_tokens=4, min_new_tokens=4, num_beams=2, decoder_start_token_id=1)

    assert_close(run(body, 5), run(body, 1) * 5)


@pytest.mark.parametrize("case", ["falcon", *slow("t5", "bloom", "falcon with alibi")])
def test_what_is_held_for_each_head_with_an_idle_replica(case):
    ps.testing.assert_matches_dense(lambda: make(case), original(case)[1], 5, tolerance=1e-5)


@pytest.mark.parametrize(
    ("kind", "width", "implementation"),
    [
        ("gpt_oss", 2, "eager"),
        ("mixtral", 20, "grouped_mm"),
        ("gpt_oss", 104, "grouped_mm"),
        ("gpt_oss", 7, "batched_mm"),
    ],
)
def test_experts_that_get_no_token_in_each_implementation(kind, width, implementation):
    dense, ids = small_model(kind, intermediate_size=width, num_local_experts=8, **ROUTED), torch.tensor([[5, 6]])
    dense.set_experts_implementation(implementation)
    ps.testing.assert_matches_dense(lambda: dense, {"input_ids": ids, "labels": ids}, 3, dtype=torch.float32)
    dense(ids, labels=ids).loss.backward()
    assert (dense.model.layers[0].mlp.experts.down_proj.grad.flatten(1) == 0).all(1).sum() >= 4


@pytest.mark.parametrize("case", ["mixtral", "gpt_oss"])
def test_state_dicts_from_when_experts_were_whole_still_load(case):
    """The first release split the vocabulary and what the `tp_plan` names, and its state dicts had no labels."""
    styles = {"*.embed_tokens": ps.nn.Vocab(), "lm_head": ps.nn.Vocab()}
    if case == "mixtral":
        styles.update({"*.q_proj": ps.nn.Column(16), "*.[kv]_proj": ps.nn.Column(8), "*.o_proj": ps.nn.Row(16)})

    def body(_):
        old = {name: p.detach() + 1 for name, p in ps.parallelize(make(case), line(), styles).named_parameters()}
        (model := ps.parallelize(make(case), line())).load_state_dict(old)
        return ps.full_state_dict(model)

    assert_close(run(body, 3)[1], {name: x + 1 for name, x in make(case).state_dict().items()}, rtol=0, atol=0)


def replace_forward(module):
    module.__class__ = type("Mine", (type(module),), {"forward": functools.partialmethod(type(module).forward)})


def slow_but_exact(module):
    module.slow_but_exact, module.pretraining_tp = True, 2


def mixing(name):
    return lambda module: setattr(module, name, nn.Softmax(-1))


@pytest.mark.parametrize(
    ("case", "path", "change", "words"),
    [
        ("bloom", "transformer.h.0.mlp", mixing("gelu_impl"), "BloomMLP.*Softmax.* is not known to act on each"),
        ("mixtral", "model.layers.0.mlp.experts", mixing("act_fn"), "experts .*Softmax.* is not known to act on each"),
        ("vit", "layers.0.mlp.fc2", replace_forward, "fc2, a test_families.Mine, cannot be split"),
        ("t5", "encoder.block.1.layer.0.SelfAttention.q", replace_forward, "shares its position bias"),
        ("bloom", "transformer.h.0.mlp", slow_but_exact, "BloomMLP.*reads its weights itself"),
        ("mixtral", "model.layers.0.mlp.experts", replace_forward, "forward of these experts is not"),
        ("mixtral", "model.layers.0.mlp.experts", lambda m: m.register_buffer("scale", torch.ones(1)), "'scale'"),
    ],
)
def test_a_block_that_cannot_be_split_stays_whole_and_is_named(case, path, change, words):
    change((dense := make(case)).get_submodule(path))
    with pytest.warns(UserWarning, match=words):
        ps.testing.assert_matches_dense(lambda: dense, original(case)[1], 2, tolerance=1e-5)


@pytest.mark.parametrize(
    ("path", "layer", "change"),
    [
        ("layers.0.mlp", "fc1", replace_forward),
        ("layers.1.attention", "q_proj", lambda m: m.add_module("gain", nn.Linear(2, 2))),
    ],
)
def test_a_block_that_the_tables_cannot_vouch_for_is_traced(path, layer, change):
    change((dense := make("vit")).get_submodule(path))
    assert any(fnmatchcase(f"{path}.{layer}", key) for key in ps.find_plan(dense))
    ps.testing.assert_matches_dense(lambda: dense, original("vit")[1], 2, tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [("mlcd", {}), ("mpnet", {}), ("t5gemma2", {}), ("longcat_flash", {}), ("deberta-v2", {"legacy": False})],
)
def test_families_that_use_weights_from_outside_their_blocks(kind, options):
    dense = small_model(kind, **options)
    inputs = list(possible_inputs(dense))[0 if kind == "mlcd" else -1]
    ps.testing.assert_matches_dense(lambda: dense, inputs, 3, tolerance=1e-4)


def test_heads_that_a_fused_layer_keeps_in_groups():
    dense = small_model("codegen")
    ps.testing.assert_matches_dense(lambda: dense, list(possible_inputs(dense))[-1], 3, tolerance=1e-4)


def test_what_needs_all_heads_or_the_whole_sequence_says_so():
    def body(_):
        for styles in ({"*.embed_tokens": ps.nn.Vocab(sequence_dim=1)}, {"*.q_proj": ps.nn.Column(8, sequence_dim=1)}):
            with pytest.raises(
                ps.ShardError, match=r"cannot shard model.*Mixtral\w+ around it cannot take sequence_dim"
            ):
                ps.parallelize(make("mixtral"), line(), styles)
        model = ps.parallelize(make("whisper"), line())
        model.generation_config.alignment_heads = [[0, 3]]
        with pytest.raises(ps.ShardError, match="return_token_timestamps needs the attention weights of all heads"):
            model.generate(original("whisper")[1]["input_features"], max_new_tokens=2, return_token_timestamps=True)

    run(body, 2)


@pytest.mark.parametrize("case", ["falcon with alibi", *slow("t5", "falcon", "gpt_oss")])
def test_through_poptorch(poptorch, case):
    dense, inputs = make(case).float(), labelled(case)[0]
    del inputs["attention_mask"]  # whose values transformers would read on the host
    for module in dense.modules():
        vars(module).update({name: 0.0 for name in ("p", "dropout") if type(vars(module).get(name)) is float})
    if case == "gpt_oss":
        dense.set_experts_implementation("batched_mm")
        dense.config.output_router_logits = False  # the routers' loss needs `histc`, which PopTorch lacks
    if case in ("falcon", "gpt_oss"):
        with pytest.raises(
            ps.ShardError, match="on the IPU, (experts|attention whose heads share keys) must be split evenly"
        ):
            ps.parallelize(dense, ps.Mesh([0, 1, 2], device_type="ipu"))
    mesh = ps.Mesh(range(2 if case in ("falcon", "gpt_oss") else 3), device_type="ipu")
    model = ps.parallelize(copy.deepcopy(dense), mesh)
    step = ps.training_model(model, poptorch.optim.SGD(model.parameters(), lr=0.1), mesh)
    assert_close(step(**inputs), expected := dense(**inputs).loss)
    expected.backward()
    torch.optim.SGD(dense.parameters(), lr=0.1).step()
    assert_close(ps.full_state_dict(model), dense.state_dict())
