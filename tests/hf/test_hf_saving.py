"""`ps.hf.save_pretrained` replaces a folder's model in one step."""

import os
import shutil

import pytest
import torch
from harness import run
from hf_models import Causal, assert_same, line, stored, tiny

import poptorch_shard as ps
from poptorch_shard.checkpoint.format import container
from poptorch_shard.hf import saving


def names(folder):
    return sorted(os.listdir(folder))


@pytest.mark.parametrize(("before", "after"), [("9KB", "1GB"), ("1GB", "9KB"), ("9KB", 12_000)])
def test_only_the_models_files_are_replaced(tmp_path, before, after):
    tiny("gpt2").save_pretrained(tmp_path / "ours", max_shard_size=before)
    (dense := tiny("bert")).save_pretrained(tmp_path / "theirs", max_shard_size=after)
    (tmp_path / "ours" / "tokenizer.json").write_text("kept")
    (tmp_path / "ours" / "config.json").chmod(0o640)

    def body(_, model):
        ps.hf.save_pretrained(ps.parallelize(model, line()), tmp_path / "ours", max_shard_size=after)

    run(body, 3, dense)
    assert names(tmp_path) == ["ours", "theirs"]
    assert names(tmp_path / "ours") == [*names(tmp_path / "theirs"), "tokenizer.json"]
    assert_same(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))
    assert (tmp_path / "ours" / "config.json").lstat().st_mode == 0o100640


def test_a_full_disk_leaves_the_previous_model(tmp_path, monkeypatch):
    tiny("gpt2").save_pretrained(tmp_path, max_shard_size="9KB")
    before, write = {path: path.read_bytes() for path in tmp_path.iterdir()}, saving.write

    def until_full(file, *rest):
        if "00002-of" in file.name:
            raise OSError(28, "No space left on device")
        write(file, *rest)

    def body(group):
        with pytest.raises(ps.ShardError, match="No space left.*previous model, if any, is unchanged"):
            ps.hf.save_pretrained(ps.parallelize(tiny("llama"), line()), tmp_path, max_shard_size="9KB")

    monkeypatch.setattr(saving, "write", until_full)
    run(body, 3)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_transformers_loads_one_whole_model_wherever_a_save_stops(tmp_path, monkeypatch):
    models, folder, moments, replace = [tiny("gpt2"), tiny("llama")], tmp_path / "model", [], os.replace
    models[0].save_pretrained(folder)

    def copy_and_replace(*paths):
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments)), symlinks=True))
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        ps.hf.save_pretrained(models[1], folder, max_shard_size="9KB")
    seen = []
    for moment in moments:
        loaded = Causal.from_pretrained(moment)
        seen.append(type(loaded) is type(models[1]))
        assert_same(loaded.state_dict(), models[seen[-1]].state_dict())
        assert_same(ps.hf.from_pretrained(Causal, moment, ps.Mesh([0]), {}).state_dict(), loaded.state_dict())
    assert seen == sorted(seen) and len(set(seen)) == 2


def test_no_piece_is_larger_than_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "PIECE_BYTES", 2048)

    def body(group):
        model = ps.parallelize(tiny("gpt2", vocab_size=500), line())
        with ps.collectives.record() as calls:
            ps.hf.save_pretrained(model, tmp_path)
        return max(call.bytes for call in calls if call.op == "all_to_all")

    assert 0 < max(run(body, 3)) <= 2048


def test_a_saved_file_has_checksums(tmp_path):
    ps.hf.save_pretrained(tiny("gpt2"), tmp_path)
    data = bytearray((tmp_path / "model.safetensors").read_bytes())
    data[-1] ^= 1
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(ps.ShardError, match="model.safetensors: it is damaged: .* does not match its checksum"):
        ps.hf.from_pretrained(Causal, tmp_path, ps.Mesh([0]))


def test_what_cannot_be_saved_is_refused_on_every_replica(tmp_path):
    (tmp_path / "file").touch()

    def body(group):
        model = ps.parallelize(tiny("gpt2"), line())
        with torch.device("meta"):
            empty = tiny("gpt2")
        for words, (what, name, size) in {
            "it is a file": (model, "file", 1),
            "max_shard_size must be a number": (model, "a", "big"),
            "max_shard_size must be at least": (model, "a", "-1GB"),
            "Sequential is no transformers model": (torch.nn.Sequential(model), "a", 1),
            "wte.weight is on the meta device": (ps.parallelize(empty, line()), "a", 1),
        }.items():
            with pytest.raises(ps.ShardError, match=words):
                ps.hf.save_pretrained(what, tmp_path / name, max_shard_size=size)
        with pytest.raises(ps.ShardError, match=r"Call ps.hf.save_pretrained\(model, folder\)"):
            model.save_pretrained(tmp_path / "a")

    run(body, 2)
    assert names(tmp_path) == ["file"]


def test_weights_that_were_tied_by_hand_load_again(tmp_path):
    def tied():
        torch.manual_seed(0)
        model = tiny("mistral", num_hidden_layers=2)
        model.lm_head.weight, model.model.layers[1].mlp = model.model.embed_tokens.weight, model.model.layers[0].mlp
        return model

    def body(_):
        ps.hf.save_pretrained(ps.parallelize(tied(), line()), tmp_path)
        return ps.full_state_dict(ps.hf.from_pretrained(Causal, tmp_path, line()))

    assert_same([*run(body, 2), Causal.from_pretrained(tmp_path).state_dict()], [tied().state_dict()] * 3)
