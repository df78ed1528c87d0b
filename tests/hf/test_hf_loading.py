"""`ps.hf.from_pretrained` and `ps.load` give what transformers' own load does."""

import json
import logging
from collections import ChainMap

import pytest
import torch
from harness import SLOW_GLOO, SLOW_SHM, python, run
from hf_models import (
    FAMILIES,
    IDS,
    Causal,
    Masked,
    assert_loads_as_transformers,
    assert_same,
    edit,
    kind_of,
    line,
    stored,
    summary,
    tiny,
    transformers,
)
from safetensors.torch import save_file
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.checkpoint.format import container
from poptorch_shard.checkpoint.format.reader import Reader
from poptorch_shard.compat import transformers as compat

pytestmark = pytest.mark.filterwarnings("ignore:.*whole on")


@pytest.fixture
def logged():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    transformers.logging.add_handler(handler)
    yield messages
    transformers.logging.remove_handler(handler)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_round_trips(tmp_path, family):
    theirs, ours, again, kind = tmp_path / "theirs", tmp_path / "ours", tmp_path / "again", kind_of(family)
    tiny(family).save_pretrained(theirs, max_shard_size="9KB")
    options = {"experts_implementation": "eager"} if family == "mixtral" else {}
    dense = kind.from_pretrained(theirs, **options)
    facts, tensors = summary(dense)

    def body(group):
        model = ps.hf.from_pretrained(kind, theirs, line(), **options)
        ps.hf.save_pretrained(model, ours, max_shard_size="9KB")
        assert sum(ps.to_local(p).numel() for p in model.parameters()) < dense.num_parameters()
        return *summary(model), model(IDS).logits.detach()

    for own_facts, own_tensors, logits in run(body, 3):
        assert own_facts == facts
        assert_same(own_tensors, tensors)
        assert_close(logits, dense(IDS).logits)
    dense.save_pretrained(again, max_shard_size="9KB")
    assert_same(*(dict(ChainMap(*stored(folder).values())) for folder in (ours, again)))
    texts = [{p.name: json.loads(p.read_text()) for p in folder.glob("*.json")} for folder in (ours, again)]
    for each in texts if family == "mixtral" else ():  # transformers keeps a layer's experts in one file, however large
        del each["model.safetensors.index.json"]["weight_map"]
    assert texts[0] == texts[1]
    assert_same(kind.from_pretrained(ours).state_dict(), dense.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Causal, {}),
        (Causal, {"dtype": torch.float32, "attn_implementation": "eager", "rms_norm_eps": 0.5, "pad_token_id": 5}),
        (Causal, {"dtype": "float16", "device_map": None, "use_safetensors": True, "num_hidden_layers": 0}),
        (Causal, {"generation_config": transformers.GenerationConfig(num_beams=3), "subfolder": "inner"}),
        (transformers.LlamaForCausalLM, {"dtype": "auto", "pad_token_id": 5, "variant": "small"}),
        (transformers.AutoModel, {}),
    ],
)
def test_options_mean_what_they_do_in_transformers(tmp_path, kind, options):
    model = tiny("llama").bfloat16()
    model.generation_config.update(do_sample=True, temperature=0.25)
    model.save_pretrained(tmp_path / options.get("subfolder", ""), variant=options.get("variant"))
    assert_loads_as_transformers(kind, tmp_path, **options)


def test_a_config_without_a_dtype_takes_that_of_the_files(tmp_path):
    tiny("gpt2").half().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "dtype": None}))
    (tmp_path / "generation_config.json").unlink()
    assert_loads_as_transformers(Causal, tmp_path)
    assert_loads_as_transformers(Causal, tmp_path, config=transformers.AutoConfig.from_pretrained(tmp_path, n_head=2))


def test_a_hub_name_with_many_files_from_the_cache(tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    tiny("llama").save_pretrained(repository / "blobs", max_shard_size="9KB")
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    for blob in (repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    options = {"cache_dir": tmp_path, "revision": commit, "local_files_only": True}
    assert_loads_as_transformers(Causal, "someone/tiny", **options)
    (lost := next(snapshot.glob("model-00002*"))).unlink()
    with pytest.raises(ps.ShardError, match=f"{lost.name} is missing"):
        ps.hf.from_pretrained(Causal, "someone/tiny", ps.Mesh([0]), **options)


def test_an_ipu_mesh_holds_every_shard(tmp_path, poptorch):
    (dense := tiny("gpt2")).save_pretrained(tmp_path / "in")
    model = ps.hf.from_pretrained(Causal, tmp_path / "in", ps.Mesh([0, 1], device_type="ipu"))
    assert model.lm_head.weight.shape == (2, 19, 24)
    assert_same(ps.full_state_dict(model), dense.state_dict())
    ps.hf.save_pretrained(model, tmp_path / "out")
    assert_same(stored(tmp_path / "out"), stored(tmp_path / "in"))


def test_a_subclass_keeps_its_modules_in_float32_and_its_own_from_pretrained(tmp_path):
    class Careful(transformers.LlamaForCausalLM):
        _keep_in_fp32_modules_strict = ("down_proj", "norm")

        @classmethod
        def from_pretrained(cls, *args, **kwargs):
            model = super().from_pretrained(*args, **kwargs)
            model.config.first_scale = model.model.norm.weight[0].item()
            return model

    tiny("llama").save_pretrained(tmp_path)
    assert_loads_as_transformers(Careful, tmp_path, dtype=torch.bfloat16)
    model = ps.hf.from_pretrained(Careful, tmp_path, ps.Mesh([0]), dtype=torch.bfloat16)
    assert type(model) is Careful and {p.dtype for p in model.parameters()} == {torch.float32, torch.bfloat16}


def legacy_gpt2(tensors):
    return {"h.0.attn.bias": torch.ones(3), **{key.replace("transformer.", ""): x for key, x in tensors.items()}}


def legacy_bert(tensors):
    return {key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for key, x in tensors.items()}


def only_the_head(tensors):
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")


def both_tied(tensors):
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()


def both_untied(tensors):
    both_tied(tensors)
    tensors["lm_head.weight"][-1, -1] += 1


@pytest.mark.parametrize(
    ("family", "change"),
    [("gpt2", legacy_gpt2), ("bert", legacy_bert), *(("llama", f) for f in (only_the_head, both_tied, both_untied))],
)
def test_prefixes_legacy_keys_and_ties(tmp_path, monkeypatch, family, change):
    monkeypatch.setattr(container, "PIECE_BYTES", 500)
    (original := tiny(family)).save_pretrained(tmp_path)
    edit(tmp_path / "model.safetensors", change)
    assert_loads_as_transformers(kind_of(family), tmp_path)
    if change is both_untied:
        with pytest.raises(ps.ShardError, match="are tied in this model but differ"):
            ps.load(tiny(family), tmp_path)
        return
    for path in (tmp_path, tmp_path / "model.safetensors"):
        model = tiny(family)
        assert ps.load(model, path) is None
        assert_same(model.state_dict(), original.state_dict())


@pytest.mark.parametrize(
    ("family", "options"), [("bert", {}), ("llama", {"vocab_size": 41, "ignore_mismatched_sizes": True})]
)
def test_a_fresh_head_is_initialised_and_reported_once(tmp_path, logged, family, options):
    kind, options = transformers.AutoModelForSequenceClassification, {"output_loading_info": True, **options}
    tiny(family).save_pretrained(tmp_path)
    dense, info = kind.from_pretrained(tmp_path, num_labels=50, **options)
    (report,) = [sorted(message.splitlines()) for message in logged if "LOAD REPORT" in message]
    fresh = info["missing_keys"] | {name for name, *_ in info["mismatched_keys"]}
    logged.clear()

    def body(group):
        torch.manual_seed(group.rank)
        model, own_info = ps.hf.from_pretrained(kind, tmp_path, line(), num_labels=50, **options)
        assert own_info == info
        ps.testing.assert_replicas_agree(model)
        return ps.full_state_dict(model)

    state = run(body, 3)[0]
    assert [sorted(message.splitlines()) for message in logged if "LOAD REPORT" in message] == [report]
    assert fresh
    for name, expected in dense.state_dict().items():
        if name in fresh:
            assert_close(state[name].std(), expected.std(), rtol=0.2, atol=0)
        else:
            assert_same(state[name], expected)


def split_experts(module, mesh):
    ps.nn.shard_parameter(module, "gate_up_proj", mesh, ps.Shard(1))  # across the seam between gate and up
    ps.nn.shard_parameter(module, "down_proj", mesh, ps.Shard(0))
    return module


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_each_replica_reads_only_its_slices_in_small_pieces(tmp_path, monkeypatch, family):
    tiny(family).bfloat16().save_pretrained(tmp_path / "in")
    plan = {"*.experts": split_experts, "*.q_proj": ps.nn.Column()} if family == "mixtral" else None
    monkeypatch.setattr(container, "PIECE_BYTES", 256)
    read_into, counts = Reader.read_into, [0, 0, 0]

    def counting(self, out, name, box):
        assert out.dtype == torch.float32
        counts[ps.collectives.world().rank] += container.volume(box)
        return read_into(self, out, name, box)

    @torch.inference_mode()
    def body(group):
        model = ps.hf.from_pretrained(Causal, tmp_path / "in", line(), plan, dtype=torch.float32)
        ps.hf.save_pretrained(model, tmp_path / "out")
        return sum(ps.to_local(p).numel() for p in model.parameters())

    monkeypatch.setattr(Reader, "read_into", counting)
    assert run(body, 3) == counts
    (expected,) = stored(tmp_path / "in").values()
    assert_same(stored(tmp_path / "out"), {"model.safetensors": {key: x.float() for key, x in expected.items()}})


def test_conversions_that_split_and_permute(tmp_path, monkeypatch):
    pytest.importorskip("transformers", "5.27", "older ones have no Split")
    from transformers import conversion_mapping
    from transformers.core_model_loading import Interleave, Split, Transpose, WeightConverter

    mapping = [
        WeightConverter("qkv.weight", ["q_proj.weight", "k_proj.weight", "v_proj.weight"], [Split(0)]),
        WeightConverter("turned.weight", "down_proj.weight", [Transpose(0, 1)]),
        WeightConverter("mixed.weight", "o_proj.weight", [Interleave(1)]),
    ]
    conversion_mapping.get_checkpoint_conversion_mapping("mistral")
    monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, "mistral", mapping)
    monkeypatch.setattr(container, "PIECE_BYTES", 256)
    (dense := tiny("mistral")).save_pretrained(tmp_path / "in")
    assert "model.layers.0.self_attn.qkv.weight" in stored(tmp_path / "in")["model.safetensors"]

    def body(group):
        model = ps.parallelize(tiny("mistral"), line())
        ps.load(model, tmp_path / "in")
        ps.hf.save_pretrained(model, tmp_path / "out")
        return ps.full_state_dict(model)

    assert_same(run(body, 3), [dense.state_dict()] * 3)
    assert_same(stored(tmp_path / "out"), stored(tmp_path / "in"))


@pytest.mark.parametrize("form", ["dense", "sharded", "meta", "compiled"])
def test_load_takes_a_folder_or_its_index(tmp_path, form):
    (dense := tiny("mixtral")).save_pretrained(tmp_path, max_shard_size="9KB")

    def body(group):
        with torch.device("meta" if form == "meta" else "cpu"):
            model = tiny("mixtral")
        if form != "dense":
            ps.parallelize(model, ps.Mesh.from_shape((2, 2), ("data", "tensor")))
        path = tmp_path / "model.safetensors.index.json" if form in ("dense", "meta") else tmp_path
        ps.load(torch.compile(model, backend="eager") if form == "compiled" else model, path)
        return summary(model)[1]

    assert_same(run(body, 4), [summary(dense)[1]] * 4)


def test_load_is_strict_unless_told(tmp_path):
    (dense := tiny("bert")).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = tiny("bert", transformers.AutoModelForTokenClassification)
    with pytest.raises(ps.ShardError, match="it lacks classifier.bias.*the model lacks cls.predictions.*strict=False"):
        ps.load(model, tmp_path)
    with pytest.raises(ps.ShardError, match="only weights; leave out optimizer"):
        ps.load(model, tmp_path, torch.optim.SGD(model.parameters()))
    with pytest.warns(UserWarning, match="loaded in part: it lacks classifier.bias"):
        ps.load(model, tmp_path, strict=False)
    assert_same(model.bert.state_dict(), dense.bert.state_dict())
    assert model.classifier.weight.is_meta and not ps.materialize(model).classifier.weight.is_meta


def test_load_takes_what_a_model_never_saves_for_granted(tmp_path):
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 5, "decoder_ffn_dim": 5}
    config = transformers.MarianConfig(
        vocab_size=9, pad_token_id=0, encoder_attention_heads=2, decoder_attention_heads=2, **sizes
    )
    (dense := transformers.MarianMTModel(config)).save_pretrained(tmp_path / "in")
    with torch.device("meta"):
        model = transformers.MarianMTModel(config)
    ps.load(model, tmp_path / "in")
    assert_same(model.state_dict(), dense.state_dict())
    ps.hf.save_pretrained(model, tmp_path / "out")
    assert_same(stored(tmp_path / "out"), stored(tmp_path / "in"))
    assert_loads_as_transformers(transformers.AutoModelForSeq2SeqLM, tmp_path / "out", plan={})


def test_a_checkpoint_of_ours_is_not_translated(tmp_path):
    ps.save(dense := tiny("mixtral"), tmp_path / "any.json", extra=3)
    save_file(dense.state_dict(), tmp_path / "plain")
    for name, extra in (("any.json", 3), ("plain", None)):
        model = tiny("mixtral")
        assert ps.load(model, tmp_path / name) == extra
        assert_same(model.state_dict(), dense.state_dict())


@pytest.mark.slow
def test_a_model_with_its_own_code(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "in")
    (tmp_path / "in" / "mine.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class MyConfig(LlamaConfig):\n    model_type = 'mine'\n"
        "class Mine(LlamaForCausalLM):\n    config_class = MyConfig\n"
    )
    config = json.loads((tmp_path / "in" / "config.json").read_text())
    config.update(model_type="mine", auto_map={"AutoConfig": "mine.MyConfig", "AutoModelForCausalLM": "mine.Mine"})
    (tmp_path / "in" / "config.json").write_text(json.dumps(config))
    script = """if True:
        import pytest, torch, poptorch_shard as ps
        from transformers import AutoModelForCausalLM as Auto

        def body(group):
            with pytest.raises((ValueError, ps.ShardError), match="trust_remote_code=True"):
                ps.hf.from_pretrained(Auto, "in", ps.Mesh([0, 1]))
            ps.hf.save_pretrained(ps.hf.from_pretrained(Auto, "in", ps.Mesh([0, 1]), trust_remote_code=True), "out")

        ps.run_replicas(body, 2)
        models = [Auto.from_pretrained(name, trust_remote_code=True) for name in ("in", "out")]
        assert [type(model).__name__ for model in models] == ["Mine"] * 2
        torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    """
    result = python("-c", script, cwd=tmp_path, env={"HF_MODULES_CACHE": str(tmp_path / "modules")})
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("backend", [SLOW_SHM, SLOW_GLOO])
def test_processes_load_train_and_save(tmp_path, backend):
    tiny("llama").save_pretrained(tmp_path / "in", max_shard_size="9KB")

    def body(group, folder, ids):
        from transformers import AutoModelForCausalLM

        mesh = ps.Mesh.from_shape((2, 2), ("data", "tensor"))
        model = ps.hf.from_pretrained(AutoModelForCausalLM, folder / "in", mesh)
        if backend == "gloo":  # then the data axis splits the weights too
            with torch.device("meta"):
                model = ps.parallelize(AutoModelForCausalLM.from_config(model.config), mesh)
            for module in (*model.model.layers, model):
                ps.fully_shard(module, mesh)
            ps.load(model, folder / "in")
        ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.1), mesh)(ids, labels=ids)
        ps.hf.save_pretrained(model, folder / "out")

    run(body, 4, tmp_path, IDS, backend=backend)
    dense, trained = (Causal.from_pretrained(tmp_path / name) for name in ("in", "out"))
    dense(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(dense.parameters(), lr=0.1).step()
    assert_close(trained.state_dict(), dense.state_dict())
    assert trained.config.architectures == ["LlamaForCausalLM"]


@pytest.mark.slow
def test_importing_the_package_leaves_transformers_alone():
    result = python(
        "-c", "import sys, poptorch_shard as ps; ps.hf.from_pretrained; print('transformers' in sys.modules)"
    )
    assert result.stdout == "False\n", result.stderr


@pytest.mark.models
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("distilbert/distilgpt2", Causal),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", Causal),
        ("google-bert/bert-base-uncased", Masked),
    ],
)
def test_published_models(tmp_path, name, kind):
    dense = kind.from_pretrained(name)
    facts, tensors = summary(dense)

    def body(group):
        model = ps.hf.from_pretrained(kind, name, line())
        ps.hf.save_pretrained(model, tmp_path / "ours")
        own_facts, own_tensors = summary(model)
        assert own_facts == facts
        assert_same(own_tensors, tensors)

    ps.run_replicas(body, 2)
    dense.save_pretrained(tmp_path / "theirs")
    assert_same(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))

    with torch.device("meta"):
        model = kind.from_config(dense.config)
    path = compat.find_on_hub(name, "model.safetensors", {})
    if kind is Masked:  # the file also has the head for the next sentence
        with pytest.warns(UserWarning, match="the model lacks bert.pooler"):
            ps.load(model, path, strict=False)
    else:
        ps.load(model, path)
    assert_same(summary(model)[1], tensors)
