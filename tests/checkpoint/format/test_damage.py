"""A load gives one whole checkpoint or nothing, and a save harms nothing but its target."""

import copy
import gzip
import json
import os
import pickle
import platform
import shutil
import signal
import stat
import sys
import threading

import pytest
import torch
from harness import FIXTURES, run
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from toy_model import build

import poptorch_shard as ps
from poptorch_shard.checkpoint import files, verify
from poptorch_shard.checkpoint.format import atomic
from poptorch_shard.checkpoint.format.reader import Reader


def filled(value, shard=False):
    model = nn.Sequential(nn.Linear(2, 5), nn.Linear(5, 3))
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return ps.parallelize(model, ps.Mesh.from_shape((-1,)), {"0": ps.nn.Column(), "1": ps.nn.Row()}) if shard else model


def values_in(model):
    return {value for parameter in model.parameters() for value in parameter.flatten().tolist()}


def flip(path, index, mask=1):
    data = bytearray(path.read_bytes())
    data[index] ^= mask
    path.write_bytes(data)


@pytest.mark.parametrize("mask", [0x01, *(pytest.param(m, marks=pytest.mark.slow) for m in (0x02, 0x20, 0x29, 0xFF))])
def test_any_flipped_byte_is_refused(tmp_path, mask):
    """0x29 turns the header's padding into tabs, which JSON would take."""
    path, model = tmp_path / "file", filled(7)
    ps.save(filled(1), path, extra={"step": 1})
    for index in range(path.stat().st_size):
        flip(path, index, mask)
        with pytest.raises(ps.ShardError, match="damaged"):
            ps.load(model, path)
        flip(path, index, mask)
    assert values_in(model) == {7}
    assert ps.load(model, path) == {"step": 1}


@pytest.mark.slow
def test_a_damaged_header_without_checksums_gives_no_raw_error(tmp_path):
    path, model = tmp_path / "file", nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    described = {
        "class": "SGD",
        "groups": [{"params": ["weight"], "settings": {"betas": {"tuple": [1]}}}],
        "state": {"weight": {"m": {"elementwise": True}}},
    }
    metadata = {"version": 1, "aliases": {"other": "weight"}, "optimizer": described, "extra": None}
    tensors = {"weight": torch.ones(1, 1), "optimizer/weight/m": torch.ones(1, 1)}
    save_file(tensors, path, {"poptorch_shard": json.dumps(metadata)})
    refused = 0
    for index in range(path.stat().st_size - 8):
        flip(path, index)
        try:
            ps.load(model, path, optimizer)
        except ps.ShardError:
            refused += 1
        flip(path, index)
    assert refused > 300


def test_replicas_share_the_checking_and_all_refuse(tmp_path, monkeypatch):
    path, checked, chunks = tmp_path / "file", [], Reader.chunks
    ps.save(filled(1), path)
    monkeypatch.setattr(Reader, "chunks", lambda *a: checked.append((threading.get_ident(), a[1])) or chunks(*a))
    run(lambda _: ps.load(filled(7, shard=True), path), 3)
    assert sorted(name for _, name in checked) == sorted(load_file(path))
    assert len({replica for replica, _ in checked}) == 3

    def body(_):
        model = filled(7, shard=True)
        with pytest.raises(ps.ShardError, match="1.bias does not match its checksum"):
            ps.load(model, path)
        return values_in(model)

    flip(path, -1)
    assert run(body, 3) == [{7}] * 3


@pytest.mark.parametrize("checksums", [True, False])
def test_replicas_may_have_copies_but_not_different_files(tmp_path, checksums):
    paths = [tmp_path / "0", tmp_path / "1", tmp_path / "0"]

    def write(value, path):
        ps.save(filled(value), path) if checksums else save_file(filled(value).state_dict(), path)

    def body(group, words=None):
        model = filled(7, shard=True)
        if words is None:
            ps.load(model, paths[group.rank])
        else:
            with pytest.raises(ps.ShardError, match=words):
                ps.load(model, paths[group.rank])
        return values_in(model)

    write(1, paths[0])
    shutil.copy(*paths[:2])
    assert run(body, 3) == [{1}] * 3
    for index in (-1, -30, -80, -130):  # in each tensor, whoever would check it in a shared file
        flip(paths[1], index)
        assert run(body, 3, "damaged" if checksums else "different files") == [{7}] * 3
        flip(paths[1], index)
    write(2, paths[1])
    assert run(body, 3, r"different files: those at positions \[1\]") == [{7}] * 3


def test_a_save_between_the_replicas_opens_or_after_them(tmp_path, monkeypatch):
    path, saves, open_file = tmp_path / "file", iter(range(2, 6)), verify.open_file

    def open_and_replace(name):
        file = open_file(name)
        if value := next(saves, None):
            ps.save(filled(value), path, extra=value)
        return file

    def replace_and_verify(*arguments):
        ps.save(filled(9), path, extra=9)
        verify.verify(*arguments)

    def body(_):
        model = filled(7, shard=True)
        return ps.load(model, path), values_in(model)

    ps.save(filled(1), path, extra=1)
    monkeypatch.setattr(verify, "open_file", open_and_replace)
    monkeypatch.setattr(files, "verify", replace_and_verify)
    assert run(body, 3) == [(5, {5})] * 3


@pytest.mark.slow
def test_loads_beside_a_process_that_keeps_saving(tmp_path):
    path, stop = tmp_path / "file", tmp_path / "stop"
    ps.save(filled(0), path, extra=0)

    def body(group):
        pair, seen, step = ps.Mesh([1, 2]), [], 0
        while group.rank == 0 and not stop.exists():
            ps.save(filled(step := step + 1), path, extra=step)
        if group.rank:
            try:
                model = ps.parallelize(filled(-1), pair, {"0": ps.nn.Column(), "1": ps.nn.Row()})
                for _ in range(500):
                    seen.append(ps.load(model, path))
                    assert values_in(model) == {seen[-1]}
            finally:
                stop.touch()
        return seen

    _, first, second = run(body, 3, backend="shm")
    assert first == second and len(set(first)) > 5


@pytest.mark.parametrize("length", [None, 100])
def test_a_file_that_is_overwritten_in_place_is_noticed(tmp_path, monkeypatch, length):
    path = tmp_path / "file"
    ps.save(filled(1), path), ps.save(filled(2), tmp_path / "other")
    os.utime(path, (0, 0))

    def verify_and_overwrite(*arguments):
        verify.verify(*arguments)
        path.write_bytes((tmp_path / "other").read_bytes()[:length])

    monkeypatch.setattr(files, "verify", verify_and_overwrite)
    with pytest.raises(ps.ShardError, match="overwritten in place.*partly loaded"):
        ps.load(filled(7), path)


def renamed(path):
    save_file({f"base.{name}": value for name, value in filled(1).state_dict().items()}, path, {"format": "pt"})


FOREIGN = {
    "it has no model.safetensors": lambda path: path.mkdir(),
    "it is empty": lambda path: path.touch(),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n"),
    "zip archive, as torch.save": lambda path: torch.save(filled(1).state_dict(), path),
    "an older torch.save": lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
    "a pickle": lambda path: path.write_bytes(pickle.dumps({"a": 1})),
    "the index of a model": lambda path: path.write_text(json.dumps({"metadata": {}, "weight_map": {}}, indent=2)),
    "JSON text": lambda path: path.write_text('{"model_type": "gpt2"}'),
    "web page": lambda path: path.write_text("<!DOCTYPE html><html>"),
    "gzip": lambda path: path.write_bytes(gzip.compress(b"weights")),
    "truncated": lambda path: path.write_bytes(b"\x08"),
    "no checkpoint file": os.mkfifo,
    "plain weights whose names.*lacks base.0.bias.*from_pretrained": renamed,
}


@pytest.mark.parametrize("words", FOREIGN)
def test_another_kind_of_file_is_named(tmp_path, words):
    FOREIGN[words](tmp_path / "file")
    with pytest.raises((ps.ShardError, FileNotFoundError), match=words):
        ps.load(filled(7), tmp_path / "file")


def test_a_target_that_is_no_writable_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    (tmp_path / "folder").mkdir()
    (tmp_path / "kept").write_text("kept")
    (tmp_path / "kept").chmod(0o444)
    refusals = {"pipe": "a pipe", "link": "a pipe", "kept": "read-only", "kept/below": "Not a directory"}
    refusals.update(dict.fromkeys(["folder", "out/", "out/.", "kept/"], "names a folder"))

    def body(_):
        for name, words in refusals.items():
            with pytest.raises(ps.ShardError, match=words):
                ps.save(filled(1, shard=True), f"{tmp_path}/{name}")

    run(body, 2)
    assert sorted(os.listdir(tmp_path)) == ["folder", "kept", "link", "pipe"]
    assert (tmp_path / "pipe").is_fifo() and (tmp_path / "kept").read_text() == "kept"


def test_a_save_keeps_links_and_permissions(tmp_path):
    (tmp_path / "file").touch(0o640)
    (tmp_path / "latest").symlink_to("file")
    ps.save(filled(1), tmp_path / "latest", extra=1)
    assert (tmp_path / "latest").is_symlink() and stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o640
    assert ps.load(filled(7), tmp_path / "file") == 1


def test_a_save_removes_only_what_has_no_writer(tmp_path):
    def left(name, host=None, pid=None):
        return tmp_path / f".{name}.saving-on-{host or platform.node()}-{pid or os.getpid()}-abc"

    kept = [left("recent", host="elsewhere"), tmp_path / ".saving-on-my-own"]
    gone = [left("same id"), left("old", host="elsewhere")]
    for path in kept + gone:
        path.touch()
    os.utime(gone[1], (0, 0))
    with atomic.replacing(str(tmp_path / "step1"), lambda: None) as live:
        ps.save(filled(1), tmp_path / "step2")
        assert {*tmp_path.iterdir()} == {*kept, tmp_path / "step2", tmp_path / live.name}


@pytest.mark.slow
def test_killed_saves_do_not_pile_up(tmp_path):
    def body(_, step):
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        ps.save(filled(1, shard=True), tmp_path / f"step{step}")

    for step in (1, 2):
        with pytest.raises(ps.ReplicaLostError):
            run(body, 2, step, backend="shm")
        assert [name.partition(".saving")[0] for name in os.listdir(tmp_path)] == [f".step{step}"]
    ps.save(filled(1), tmp_path / "step3")
    assert os.listdir(tmp_path) == ["step3"]


def test_damage_to_the_optimizer_alone_is_refused_too(tmp_path):
    path, model = shutil.copy(FIXTURES / "format-2.safetensors", tmp_path / "file"), build(seed=5)
    before = copy.deepcopy(model.state_dict())
    flip(path, -1)
    with pytest.raises(ps.ShardError, match="optimizer/.* does not match its checksum"):
        ps.load(model, path)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "metadata", "words"),
    [
        ([2**62] * 400_000, "{}", "400000 dims, above the limit of 1024"),
        ([1], "[" * 100_000, "nested beyond Python's recursion limit"),
        ([1], "nested extra", "nested beyond Python's recursion limit"),
    ],
    ids=["dims", "JSON", "encoded value"],
)
def test_a_header_beyond_the_limits_is_refused(tmp_path, shape, metadata, words):
    if metadata == "nested extra":
        fields = {"version": 1, "aliases": {}, "optimizer": None, "extra": None, "encoded_extra": "here"}
        metadata = json.dumps(fields).replace('"here"', "[" * 700 + "]" * 700)
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 4]}
    header = json.dumps({"__metadata__": {"poptorch_shard": metadata}, "weight": entry}).encode()
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(ps.ShardError, match=words):
        ps.load(nn.PReLU(), tmp_path / "file")


def test_a_system_without_file_locks_is_told_why_it_cannot_save(tmp_path, monkeypatch):
    ps.save(filled(1), tmp_path / "file")
    monkeypatch.setitem(sys.modules, "fcntl", None)
    with pytest.raises(ps.ShardError, match="has no fcntl; .* ps.full_state_dict"):
        ps.save(filled(2), tmp_path / "file")
    ps.load(model := filled(7), tmp_path / "file")
    assert values_in(model) == {1}
