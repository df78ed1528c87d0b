"""Query heads are dealt out evenly, with copies of the key heads; and fused layers and wide norms gather nothing."""

import copy
import io
import pickle

import pytest
import torch
from harness import python, run
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.plans.transformers import families

transformers = pytest.importorskip("transformers")

from small_models import architectures, small_model  # noqa: E402

IDS = torch.randint(3, 99, (2, 6), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(6) >= torch.tensor([[0], [2]])).long()
INPUTS = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.masked_fill(MASK == 0, -100)}
SIZE = 16  # of a head


def make(kind="llama", heads=9, key_heads=3, **options):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": SIZE}
    sizes["num_hidden_layers"] = 1 if kind in ("llama", "phi3", "olmo2", "glm4") else 2  # others list their types
    return small_model(kind, **{"hidden_size": 4 * heads, **sizes, **options})


def shard(model, plan=None):
    return ps.parallelize(model, ps.Mesh.from_shape((-1,)), plan)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def attention(model):
    return model.model.layers[0].self_attn


@pytest.mark.parametrize(
    ("heads", "key_heads", "queries", "keys"),
    [(9, 3, [5, 4], [2, 2]), (4, 1, [2, 1, 1], [1, 1, 1]), (6, 2, [3, 3], [1, 1]), (12, 4, [4, 4, 4], [2, 2, 2])],
)
def test_the_shares_and_the_cache(heads, key_heads, queries, keys):
    dense = make(heads=heads, key_heads=key_heads)

    def body(_):
        model = shard(copy.deepcopy(dense))
        rows = [len(ps.to_local(getattr(attention(model), name).weight)) for name in ("q_proj", "k_proj")]
        return *rows, model(IDS).past_key_values.layers[0].keys.shape[1]

    own_queries, own_keys, cached = zip(*run(body, len(queries)))
    assert [rows // SIZE for rows in own_queries] == queries and list(cached) == keys
    assert sum(own_keys) == key_heads * SIZE and max(own_keys) - min(own_keys) <= 8


@pytest.mark.parametrize(
    ("kind", "heads", "key_heads", "replicas", "options"),
    [
        ("llama", 9, 3, 2, {"attention_bias": True}),
        ("qwen3", 15, 5, 3, {}),
        ("gemma", 4, 1, 5, {}),
        ("phi3", 8, 2, 3, {}),
        ("olmo2", 8, 2, 3, {}),
        slow("gpt_oss", 9, 3, 2, {}),
        *(slow(kind, heads, 2, 5, {}) for kind in ("llama", "phi3", "olmo2") for heads in (2, 4)),
        slow("olmo2", 2, 1, 3, {}),
    ],
)
def test_outputs_and_gradients_match_dense(kind, heads, key_heads, replicas, options):
    dense = make(kind, heads, key_heads, **options)
    ps.testing.assert_matches_dense(lambda: dense, INPUTS, replicas, tolerance=1e-5)


@pytest.mark.parametrize(
    ("kind", "heads", "key_heads", "replicas"), [("llama", 15, 5, 3), slow("phi3", 4, 2, 5), slow("olmo2", 4, 2, 5)]
)
def test_long_inputs_which_send_only_halos(kind, heads, key_heads, replicas):
    dense, ids = make(kind, heads, key_heads), torch.randint(3, 99, (3, 50))
    ps.testing.assert_matches_dense(lambda: dense, {"input_ids": ids, "labels": ids}, replicas, tolerance=1e-5)


@pytest.mark.models
@pytest.mark.parametrize("family", sorted(families.DEALT))
def test_each_family_with_unequal_groups(family):
    kind = next(name for name in (f"{family}_text", family) if name in architectures())
    rope = transformers.AutoConfig.for_model(kind).to_dict().get("rope_parameters") or {}
    size = 32 if "qwen3_5" in kind else 8 if "vl" in kind else SIZE
    options = {"hidden_size": 9 * size, "head_dim": size}
    if "vl" in kind:
        options["rope_parameters"] = {**rope, "mrope_section": [2, 1, 1]}
    dense = make(kind, **options)
    inputs = {"input_ids": IDS, "attention_mask": MASK}
    assert any(getattr(style, "key_heads", None) == 3 for style in ps.find_plan(dense).values())
    ps.testing.assert_matches_dense(lambda: dense, inputs, 2, dtype=torch.float32, tolerance=1e-4)

    def next_token(model):
        return model(IDS[:, 5:], past_key_values=model(IDS[:, :5], use_cache=True).past_key_values)[0].detach()

    found = run(lambda _: next_token(shard(copy.deepcopy(dense))), 2)
    assert_close(found, [next_token(dense)] * 2, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("implementation", "options"),
    [("sdpa", {}), ("eager", {"output_attentions": True}), slow("sdpa", {"cache_implementation": "static"})],
)
def test_generation_matches_dense(implementation, options):
    dense = make(heads=15, key_heads=5)

    def generate(model):
        model.set_attn_implementation(implementation)
        flags = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        out = model.generate(IDS, attention_mask=MASK, **flags, **options)
        return out.sequences, out.logits, out.attentions

    found = run(lambda _: generate(shard(copy.deepcopy(dense))), 4)
    assert_close(found, [generate(dense)] * 4, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("length", [1, 6])
def test_a_learned_mask_for_each_head(length):
    dense, start = make(), torch.randn(2, 9, length, length)

    def results(model):
        mask = start.clone().requires_grad_()
        logits = model(IDS[:, :length], attention_mask=mask).logits
        return logits.detach(), torch.autograd.grad(logits.sin().sum(), mask)

    assert_close(run(lambda _: results(shard(copy.deepcopy(dense))), 2), [results(dense)] * 2, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "key_heads", "forward"),
    [
        ("phi3", 2, ["all_reduce"] * 2),
        ("glm4", 2, ["all_reduce"] * 2),
        ("olmo2", 2, ["all_reduce"] * 4),
        ("llama", 3, ["halo", "halo", "all_reduce", "all_reduce"]),
    ],
)
def test_what_a_layer_sends(kind, key_heads, forward):
    dense = make(kind, 6, key_heads)

    def body(_):
        model = shard(copy.deepcopy(dense)).model
        model(inputs_embeds=(hidden := torch.ones(2, 50, 24)))
        with ps.collectives.record() as calls:
            model(inputs_embeds=hidden)
        return calls

    calls = run(body, 2)[0]
    assert [call.op for call in calls] == forward
    assert sum(call.bytes == 2 * 50 * 4 for call in calls) == 2 * (kind == "olmo2")  # one number for each token


@pytest.mark.parametrize(("kind", "name"), [("llama", "k_proj"), ("phi3", "qkv_proj"), ("olmo2", "v_proj")])
def test_a_hook_on_the_keys_gets_each_feature_once(kind, name):
    dense = make(kind, 4, 2)

    def results(model):
        seen = []
        getattr(attention(model), name).register_forward_hook(lambda _, __, y: seen.append(y) or y + y.flip(-1))
        model(**INPUTS).loss.backward()
        return seen[0].detach(), model.model.embed_tokens.weight.grad.tolist()

    found = run(lambda _: results(shard(copy.deepcopy(dense))), 5 if kind == "phi3" else 3)
    assert_close(found[-1], results(dense), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("path", ["self_attn.k_norm", "mlp.act_fn"])
def test_a_hook_that_would_see_a_share_is_still_refused(path):
    def body(_):
        (model := shard(copy.deepcopy(dense))).model.layers[0].get_submodule(path).register_forward_hook(
            lambda *_: None
        )
        with pytest.raises(ps.ShardError, match=f"the hook on model.layers.0.{path} would see only"):
            model(IDS)

    dense = make("olmo2")
    run(body, 2)


def test_wide_norms_with_other_code_get_all_features():
    attention(dense := make("olmo2")).k_norm.register_forward_hook(lambda _, __, y: y.flip(-1))
    with pytest.warns(UserWarning, match="gathers its features.*its k_norm runs a hook"):
        ps.testing.assert_matches_dense(lambda: dense, INPUTS, 2, tolerance=1e-5)


@pytest.mark.parametrize("kind", ["olmo2", slow("phi3")])
def test_the_plan_can_be_passed_back_and_is_checked(kind):
    plan = ps.find_plan(dense := make(kind))
    ps.testing.assert_matches_dense(lambda: dense, INPUTS, 2, plan, tolerance=1e-5)

    def body(_):
        with pytest.raises(ps.ShardError, match="the plan changes what"):
            shard(copy.deepcopy(dense), {key: style for key, style in plan.items() if "down" not in key})(IDS)
        with pytest.raises(ps.ShardError, match="must give a share of the keys"):
            shard(copy.deepcopy(dense), {key: style for key, style in plan.items() if "v_proj" not in key})

    run(body, 2)


def whole_groups(kind):
    """The plans with which release 0.2.0 split these models, as far as their shards go."""
    gathered, split = ps.nn.Column(gather_output=True), ps.nn.Row(input_is_sharded=False)
    styles = {"*.embed_tokens": ps.nn.Vocab(), "lm_head": ps.nn.Vocab(), "*.o_proj": split, "*.down_proj": split}
    if kind == "phi3":
        return {**styles, "*.qkv_proj": gathered, "*.gate_up_proj": gathered}
    styles.update({"*.gate_proj": gathered, "*.up_proj": gathered})
    if kind == "olmo2":
        return {**styles, "*.[qkv]_proj": gathered}
    return {
        **styles,
        "*.q_proj": ps.nn.Column(3 * SIZE),
        "*.[kv]_proj": ps.nn.Column(SIZE),
        "*.o_proj": ps.nn.Row(3 * SIZE),
    }


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def stepped(model, optimizer):
    optimizer.zero_grad()
    model(**INPUTS).loss.backward()
    ps.clip_grad_norm_(model, 0.1)
    optimizer.step()
    return model.state_dict(), optimizer.state_dict()


def adam(model):
    return torch.optim.Adam(model.parameters(), eps=1e-3)


@pytest.mark.parametrize(("kind", "key_heads"), [("llama", 3), ("llama", 1), ("phi3", 3), slow("olmo2", 3)])
def test_each_replicas_dicts_with_the_old_split_still_load(kind, key_heads):
    dense = make(kind, 3 * key_heads, key_heads)

    def body(group):
        old = shard(copy.deepcopy(dense), whole_groups(kind))
        weights, state = reloaded(stepped(old, adam(old)))
        (model := shard(copy.deepcopy(dense))).load_state_dict(weights)
        (optimizer := adam(model)).load_state_dict(state)
        stepped(model, optimizer)
        return ps.full_state_dict(model)

    found, optimizer = run(body, 2), adam(dense)
    stepped(dense, optimizer)
    assert_close(found, [stepped(dense, optimizer)[0]] * 2)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs FSDP2")
def test_fully_shard_and_its_dicts_with_the_old_split():
    def body(group, dense):
        mesh = ps.Mesh.from_shape((2, 2), ("data", "tensor"))
        old, model = (ps.parallelize(copy.deepcopy(dense), mesh, plan) for plan in (whole_groups("llama"), None))
        ps.fully_shard(old, mesh)
        ps.fully_shard(model, mesh)
        weights, state = stepped(old, adam(old))
        torch.save([weights, state], file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        model.load_state_dict(weights)
        (optimizer := adam(model)).load_state_dict(state)
        stepped(model, optimizer)
        return ps.full_state_dict(model)

    found, optimizer = run(body, 4, dense := make(), backend="shm"), adam(dense)
    stepped(dense, optimizer)
    assert_close(found, [stepped(dense, optimizer)[0]] * 4)


@pytest.mark.parametrize("kind", ["llama", slow("phi3"), slow("olmo2")])
def test_lora_on_all_layers(kind):
    peft = pytest.importorskip("peft")
    dense = peft.get_peft_model(make(kind), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    ps.testing.assert_matches_dense(lambda: dense, INPUTS, 2, tolerance=1e-5)


@pytest.mark.parametrize(("kind", "name"), [slow("llama", "k_proj"), slow("olmo2", "k_norm")])
def test_keys_that_peft_trains_as_copies(kind, name):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[name], init_lora_weights=False)
    dense = peft.get_peft_model(make(kind), config)

    def results(model):
        model.get_input_embeddings().register_forward_hook(lambda *_: None)  # which is checked in a rehearsal
        with model.disable_adapter():
            without = model(IDS).logits.detach()
        return without, model(IDS).logits.detach()

    ps.testing.assert_matches_dense(lambda: dense, INPUTS, 2, tolerance=1e-5)
    assert_close(run(lambda _: results(shard(copy.deepcopy(dense))), 2), [results(dense)] * 2)


@pytest.mark.parametrize("kind", ["olmo2", slow("phi3")])
def test_folders_and_the_meta_device(tmp_path, kind):
    (dense := make(kind)).save_pretrained(tmp_path / "dense")

    def body(_):
        model = ps.hf.from_pretrained(type(dense), tmp_path / "dense", ps.Mesh.from_shape((-1,)))
        ps.hf.save_pretrained(model, tmp_path / "sharded")
        return model(IDS).logits.detach()

    def fresh(group):
        with torch.device("meta"):
            model = type(dense)(dense.config)
        torch.manual_seed(0)
        return ps.full_state_dict(ps.materialize(shard(model) if group.size > 1 else model))

    assert_close(run(body, 2), [dense(IDS).logits] * 2)
    assert_close(type(dense).from_pretrained(tmp_path / "sharded").state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert_close(run(fresh, 2)[1], run(fresh, 1)[0], rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["phi3", slow("llama"), slow("olmo2")])
def test_a_context_axis_with_checkpointing(kind):
    dense = make(kind).train()
    dense.gradient_checkpointing_enable()

    def body(_):
        mesh = ps.Mesh.from_shape((2, 2), ("context", "tensor"))
        model = ps.parallelize(copy.deepcopy(dense), mesh)
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.1), mesh, context_axis="context")
        return step(**INPUTS, use_cache=False), ps.full_state_dict(model)

    found = run(body, 4)
    (loss := dense(**INPUTS).loss).backward()
    torch.optim.SGD(dense.parameters(), lr=0.1).step()
    assert_close(found, [(loss, dense.state_dict())] * 4)


@pytest.mark.parametrize("kind", ["olmo2", slow("llama"), slow("phi3")])
def test_sequence_parallel(kind):
    def results(model):
        (loss := model(**INPUTS).loss).backward()
        return loss.detach(), [p.grad.tolist() for p in model.parameters()]

    def body(_):
        return results(ps.parallelize(copy.deepcopy(dense), ps.Mesh.from_shape((-1,)), sequence_parallel=True))

    dense = make(kind).train()
    assert_close(run(body, 2), [results(dense)] * 2, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_one_compiled_graph():
    def results(model):
        with torch.no_grad():
            token = model(IDS[:, :1], use_cache=False).logits
        model(IDS, labels=IDS, use_cache=False).loss.backward()
        return token, [p.grad.tolist() for p in model.parameters()]

    def body(_, dense):
        return results(torch.compile(shard(copy.deepcopy(dense)), backend="aot_eager", fullgraph=True))

    torch.compiler.reset()
    assert_close(run(body, 2, dense := make("olmo2")), [results(dense)] * 2, rtol=1e-4, atol=1e-5)


def test_copies_of_the_model():
    def body(_):
        model = shard(copy.deepcopy(dense))
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        for each in copies:
            each.set_attn_implementation("eager")
        return [each(IDS, output_attentions=True).attentions[0].detach() for each in copies]

    dense = make()
    found = run(body, 2)
    dense.set_attn_implementation("eager")
    assert_close(found, [[dense(IDS, output_attentions=True).attentions[0]] * 2] * 2)


@pytest.mark.slow
def test_a_pickled_model_runs_in_another_process(tmp_path):
    dense = make()
    run(lambda group: torch.save(shard(copy.deepcopy(dense)), tmp_path / str(group.rank)), 2)
    script = (
        "import torch, poptorch_shard as ps\n"
        "logits = lambda group: torch.load(str(group.rank), weights_only=False)(torch.tensor([[5, 6]])).logits\n"
        "torch.save(ps.run_replicas(logits, 2)[1].detach(), 'logits')"
    )
    python("-c", script, cwd=tmp_path)
    assert_close(torch.load(tmp_path / "logits"), dense(torch.tensor([[5, 6]])).logits)


@pytest.mark.parametrize(
    ("kind", "heads", "key_heads", "replicas", "most_heads"),
    [("llama", 4, 1, 2, 2), slow("olmo2", 4, 2, 4, 1), slow("phi3", 9, 3, 2, 6), slow("olmo2", 9, 3, 2, 6)],
)
def test_ipus_deal_heads_only_if_that_is_even(poptorch, kind, heads, key_heads, replicas, most_heads):
    dense, mesh = make(kind, heads, key_heads), ps.Mesh(range(replicas), device_type="ipu")
    if heads % replicas:
        with pytest.raises(ps.ShardError, match="on the IPU, attention whose heads share keys must be split evenly"):
            ps.parallelize(dense, mesh, ps.find_plan(dense))
    model = ps.parallelize(copy.deepcopy(dense), mesh)
    assert attention(model).o_proj.weight.shape[-1] == most_heads * SIZE
    step = ps.training_model(model, poptorch.optim.SGD(model.parameters(), lr=0.1), mesh)
    assert_close(step(input_ids=IDS, labels=IDS), expected := dense(IDS, labels=IDS).loss)
    expected.backward()
    torch.optim.SGD(dense.parameters(), lr=0.1).step()
    assert_close(ps.full_state_dict(model), dense.state_dict())
