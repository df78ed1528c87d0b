"""Bad folders and arguments get an error on every replica, which names the file, key or argument."""

import json
import os
import shutil

import pytest
import torch
from harness import run
from hf_models import Causal, assert_same, edit, line, tiny, transformers

import poptorch_shard as ps
from poptorch_shard.hf import folder as folders

pytestmark = pytest.mark.filterwarnings("ignore:.*whole on")

INDEX = "model.safetensors.index.json"
KEY, EXPERT = "model.layers.0.self_attn.o_proj.weight", "model.layers.0.block_sparse_moe.experts.2.w3.weight"
FILE = r"model-\d+-of-\d+.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    tiny("mixtral", num_local_experts=3).save_pretrained(
        folder := tmp_path_factory.mktemp("good"), max_shard_size="20KB"
    )
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit_json(path, change):
    change(contents := json.loads(path.read_text()))
    path.write_text(json.dumps(contents))


def file_of(folder, key=KEY):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][key]


def listing(key, name):
    return lambda folder: edit_json(folder / INDEX, lambda index: index["weight_map"].update({key: name}))


def configuring(**fields):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(fields))


def changing(key, change):
    return lambda folder: edit(file_of(folder, key), lambda tensors: {**tensors, key: change(tensors[key]).clone()})


def without(key):
    def damage(folder):
        edit(file_of(folder, key), lambda tensors: tensors.__delitem__(key))
        edit_json(folder / INDEX, lambda index: index["weight_map"].pop(key))

    return damage


def pickled(folder):
    for path in folder.glob("model*"):
        path.unlink()
    torch.save({}, folder / "pytorch_model.bin")


def outside(folder, relative):
    shutil.copy(file_of(folder), folder.parent / "x.safetensors")
    listing(KEY, "../x.safetensors" if relative else str(folder.parent / "x.safetensors"))(folder)


DAMAGE = {
    f"{FILE} is missing": lambda folder: file_of(folder).unlink(),
    f"{FILE}: it is truncated": lambda folder: os.truncate(file_of(folder), file_of(folder).stat().st_size - 1),
    f"{FILE}: .*Git LFS": lambda folder: file_of(folder).write_text("version https://git-lfs.github.com/spec/v1"),
    f"{FILE}: .*torch.save": lambda folder: torch.save({}, file_of(folder)),
    f"{INDEX} is truncated": lambda folder: os.truncate(folder / INDEX, 50),
    f"{INDEX} .*no weight_map": lambda folder: (folder / INDEX).write_text('{"weight_map": []}'),
    f"disagrees.*puts ghost in {FILE}, but": lambda folder: listing("ghost", file_of(folder).name)(folder),
    f"disagrees.*puts {KEY} in none": lambda f: edit_json(f / INDEX, lambda index: index["weight_map"].pop(KEY)),
    f"disagrees.*puts {KEY} in {FILE}, but that is in {FILE}": lambda folder: listing(
        KEY, min({path.name for path in folder.glob("model-*")} - {file_of(folder).name})
    )(folder),
    "is in both copy.safetensors and": lambda f: listing(KEY, shutil.copy(file_of(f), f / "copy.safetensors").name)(f),
    "'../x.safetensors', which is no file inside": lambda folder: outside(folder, True),
    "'/.*x.safetensors', which is no file inside": lambda folder: outside(folder, False),
    "names None": listing(KEY, None),
    "config.json names '../a.safetensors'": configuring(transformers_weights="../a.safetensors"),
    "a.bin, which is no safetensors": listing(KEY, "a.bin"),
    "pytorch_model.bin: nothing is unpickled": pickled,
    "quantised: config.json": configuring(quantization_config={"quant_method": "gptq", "bits": 4}),
    f"quantised: {KEY} in {FILE} is int8": changing(KEY, lambda x: x.to(torch.int8)),
    f"quantised: {EXPERT} in {FILE} is float8": changing(EXPERT, lambda x: x.to(torch.float8_e4m3fn)),
    f"lacks? {KEY}": without(KEY),
    "lacks? lm_head.weight": without("lm_head.weight"),
    f"lacks {EXPERT}": without(EXPERT),
    rf"{KEY} has shape \(23, 24\) there and \(24, 24\) here.*{FILE}": changing(KEY, lambda x: x[1:]),
    rf"{EXPERT} in {FILE} has shape \(18, 24\), not \(19, 24\)": changing(EXPERT, lambda x: x[1:]),
}


@pytest.mark.parametrize("words", DAMAGE, ids=range(len(DAMAGE)))
def test_a_bad_folder_is_refused_on_every_replica(folder, words):
    DAMAGE[words](folder)

    def body(group):
        with pytest.raises(ps.ShardError, match=words):
            ps.hf.from_pretrained(Causal, folder, line())
        model = ps.parallelize(tiny("mixtral", num_local_experts=3), line())
        before = ps.full_state_dict(model)
        with pytest.raises(ps.ShardError, match=words):
            ps.load(model, folder)
        assert_same(ps.full_state_dict(model), before)

    run(body, 2)


@pytest.mark.parametrize("architectures", [["MixtralForCausalLM"], ["Unknown"], None])
def test_a_lost_weight_does_not_pass_for_a_fresh_head(folder, architectures):
    kind = transformers.AutoModelForSequenceClassification
    configuring(architectures=architectures)(folder)
    assert ps.hf.from_pretrained(kind, folder, ps.Mesh([0])).score.weight.isfinite().all()
    without(KEY)(folder)
    with pytest.raises(ps.ShardError, match=f"files lack {KEY}, which"):
        ps.hf.from_pretrained(kind, folder, ps.Mesh([0]))


@pytest.mark.parametrize(
    ("words", "damage"),
    [
        (f"{FILE} is missing", lambda folder: file_of(folder).unlink()),
        (f"{FILE}: it is truncated", lambda folder: os.truncate(file_of(folder), 9)),
        (f"{FILE}: the replicas see different files", changing(KEY, torch.neg)),
    ],
)
def test_one_hosts_bad_copy_stops_all(original, folder, words, damage):
    damage(folder)

    def body(group):
        with pytest.raises(ps.ShardError, match=words):
            ps.hf.from_pretrained(Causal, folder if group.rank == 1 else original, line())

    run(body, 3)


def test_files_of_two_saves_are_not_mixed(folder, monkeypatch):
    model, open_together, opened = tiny("mixtral", num_local_experts=3), folders.open_together, []

    def save_after_the_first(participants, path):
        if len(opened) == 1:
            ps.hf.save_pretrained(model, folder, max_shard_size="20KB")
        opened.append(path)
        return open_together(participants, path)

    monkeypatch.setattr(folders, "open_together", save_after_the_first)
    with pytest.raises(ps.ShardError, match=f"{FILE} was replaced while"):
        ps.load(model, folder)


def test_bad_arguments_are_named(folder):
    def body(group):
        refused = {"device_map": "auto", "tp_plan": "auto", "load_in_4bit": True, "is_trainable": False}
        for name, value in {**refused, "state_dict": {}, "gguf_file": "a", "use_safetensors": False}.items():
            with pytest.raises(ps.ShardError, match=name):
                ps.hf.from_pretrained(Causal, folder, line(), **{name: value})
        for words, arguments in {
            "auto_class must be": ("AutoModel", folder, line()),
            "name_or_folder must be": (Causal, None, line()),
            "expected a ps.Mesh": (Causal, folder, 2),
            "it is a file": (Causal, folder / INDEX, line()),
            "no folder at": (Causal, folder / "nothing", line()),
            "no model for a MixtralConfig": (transformers.AutoModelForMaskedLM, folder, line()),
            "matches no module": (Causal, folder, line(), {"nothing": ps.nn.Row()}),
            "no place for lm_head.weight": (Causal, folder, line(), {"lm_head": lambda m, _: torch.nn.Sequential(m)}),
        }.items():
            with pytest.raises((ps.ShardError, FileNotFoundError), match=words):
                ps.hf.from_pretrained(*arguments)

    run(body, 2)


def test_files_from_two_saves_are_refused(tmp_path):
    for name in "ab":
        ps.hf.save_pretrained(tiny("llama"), tmp_path / name, max_shard_size="10KB")
    shutil.copy(file_of(tmp_path / "b"), tmp_path / "a")
    with pytest.raises(ps.ShardError, match=f"{FILE} and {FILE} are from two saves"):
        ps.hf.from_pretrained(Causal, tmp_path / "a", ps.Mesh([0]))
    with pytest.raises(ps.ShardError, match="are from two saves"):
        ps.load(tiny("llama"), tmp_path / "a")


def test_a_weight_that_nothing_fills_gets_advice_that_can_be_followed(tmp_path):
    class Unset(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.scale = torch.nn.Parameter(torch.ones(3))

    class Filled(Unset):
        def _init_weights(self, module):
            torch.nn.init.ones_(module.scale) if isinstance(module, Unset) else super()._init_weights(module)

    def body(_):
        with pytest.raises(ps.ShardError, match="scale a value; .* _init_weights of the model's class$"):
            ps.hf.from_pretrained(Unset, tmp_path, line())
        return ps.hf.from_pretrained(Filled, tmp_path, line()).scale.tolist()

    tiny("llama").save_pretrained(tmp_path)
    assert run(body, 2) == [[1, 1, 1]] * 2


@pytest.mark.parametrize("kind", [Causal, transformers.MixtralForCausalLM])
def test_what_is_missing_is_named(kind, folder, monkeypatch):
    def refused(name, words, error=ps.ShardError):
        with pytest.raises(error, match=words):
            ps.hf.from_pretrained(kind, name, ps.Mesh([0]))

    monkeypatch.chdir(folder.parent)
    for name in ("runs/first/model", "./modl", "my model"):
        refused(name, f"no folder at {name}", FileNotFoundError)
    (folder / INDEX).unlink()
    refused(folder, f"it has {FILE}, but not the {INDEX}")
    (folder / "config.json").unlink()
    refused(folder, "it has no config.json")


def test_offline_with_a_cold_cache_the_error_is_transformers_own(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "base")
    for name, adapter in (("some/model", None), (tmp_path / "base", "some/adapter")):
        with pytest.raises(OSError, match="couldn't find them in the cached files"):
            ps.hf.from_pretrained(
                Causal, name, ps.Mesh([0]), adapter=adapter, cache_dir=tmp_path, local_files_only=True
            )
