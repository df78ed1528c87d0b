"""The parts of `ps.hf` that need no transformers: deferred tensors, plain folders, and replacing a folder's files."""

import itertools
import json
import os
import shutil
import sys
import threading

import pytest
import torch
from harness import run
from safetensors.torch import save_file
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.checkpoint.format.atomic_folder import replacing_in
from poptorch_shard.checkpoint.format.container import volume
from poptorch_shard.checkpoint.participants import Participants
from poptorch_shard.collectives.cuts import slices
from poptorch_shard.hf.deferred import deferred, values_in

MOVES = {
    "stack": lambda x, y: torch.stack([x, y, x], dim=-2),
    "cat": lambda x, y: torch.cat((x, y[:, 1:], x[:, :0]), 1),
    "chunk": lambda x, y: torch.chunk(x, 3, dim=0)[2].squeeze(0).contiguous(),
    "split": lambda x, y: torch.split(torch.cat([x, y], -1), [3, 5], dim=2)[1],
    "transpose": lambda x, y: torch.transpose(x, dim0=0, dim1=2)[1:, None, 0],
    "scalar": lambda x, y: torch.stack([x[1, 1, 2], y[2, 0, 3]]),
}
OTHERS = {
    "interleave": lambda x, y: x.reshape(3, 2, 2, 2).transpose(2, 3).reshape(x.shape),
    "flatten": lambda x, y: x.flatten()[3:9],
    "step": lambda x, y: x[::2, :, [3, 0]],
    "expand": lambda x, y: x[:, :1].expand(3, 5, 4),
    "arithmetic": lambda x, y: torch.cat([(x * y).double(), y.new_zeros(1, 2, 4)]) + 1,
}


@pytest.mark.skipif(sys.version_info < (3, 10), reason="transformers 5 needs a newer Python and torch")
@pytest.mark.parametrize("name", [*MOVES, *OTHERS])
def test_every_box_of_a_deferred_result(name):
    convert, sources, memo, counts = {**MOVES, **OTHERS}[name], torch.randn(2, 3, 2, 4), {}, []

    def defer(source):
        def fetch(out, box):
            counts.append(volume(box))
            out.copy_(source[slices(box)])
            yield 0

        return deferred(source.shape, source.dtype, fetch, memo)

    result, expected = convert(*map(defer, sources)), convert(*sources)
    assert not counts and result.shape == expected.shape
    for box in itertools.product(*({(0, n), (n // 2, n), (0, n - 1)} for n in expected.shape)):
        counts.clear()
        assert_close(values_in(result, box), expected[slices(box)], rtol=0, atol=0)
        assert name in OTHERS or sum(counts) == volume(box)
    with pytest.raises(ps.ShardError, match="mul_, which works in place"):
        result.mul_(2)


def test_any_model_loads_an_index_of_its_own_names(tmp_path):
    def make():
        return torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Linear(7, 2))

    state = make().state_dict()
    places = {name: f"{name[0]}.safetensors" for name in state}
    for file in set(places.values()):
        save_file({name: x for name, x in state.items() if places[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    def body(group):
        model = ps.parallelize(make(), ps.Mesh([0, 1, 2]), {"0": ps.nn.Column(), "1": ps.nn.Row()})
        with pytest.raises((ps.ShardError, FileNotFoundError), match="no checkpoint file"):
            ps.load(model, tmp_path / "absent" if group.rank == 1 else tmp_path)
        ps.load(model, tmp_path)
        return ps.full_state_dict(model)

    assert_close(run(body, 3), [state] * 3, rtol=0, atol=0)
    with pytest.raises(ps.ShardError, match="the model lacks 1.bias, 1.weight"):
        ps.load(make()[:1], tmp_path)


def test_replicas_keep_answering_during_a_slow_download():
    def body(group):
        heard = threading.Semaphore(0)

        class Counting(Participants):
            def tell(self, value=None):
                told = super().tell(value)
                heard.release()  # a turn ends only once the other replica has taken it too
                return told

        with Counting(ps.Mesh([0, 1]), "cannot fetch") as participants:
            return participants.wait_for(lambda: [heard.acquire(timeout=30) for _ in range(3 * group.rank)])

    assert run(body, 2) == [[], [True] * 3]


def test_a_missing_transformers_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ps.ShardError, match="needs transformers 5"):
        ps.hf.from_pretrained(None, "name", ps.Mesh([0]))


OLD, NEW = {"a": "old a", "b": "old b", "c": "old c"}, {"a": "new a", "c": "new c", "d": "new d"}


def put(folder, files, while_waiting=lambda: None, before_the_end=lambda: None):
    with replacing_in(str(folder), "abcd".__contains__, "a", while_waiting) as new:
        for name, text in files.items():
            with open(os.path.join(new, name), "w") as file:
                file.write(text)
        before_the_end()


def visible(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


def before_each_change(patch, action):
    def wrap(change):
        return lambda *args, **kwargs: action() or change(*args, **kwargs)

    for name in ("replace", "link", "symlink", "unlink"):
        patch.setattr(os, name, wrap(getattr(os, name)))


def start(folder):
    """With another file, and with a link such as the hub's cache has."""
    put(folder, {**OLD, "other": "kept"})
    os.replace(folder / "c", folder.with_suffix(".blob"))
    (folder / "c").symlink_to(f"../{folder.name}.blob")
    return folder


def test_a_folder_is_old_or_new_at_every_moment_and_the_next_save_tidies_up(tmp_path, monkeypatch):
    folder, moments, copying = start(tmp_path / "folder"), [], threading.Lock()

    def copy():
        if copying.acquire(blocking=False):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments)), symlinks=True))
            copying.release()

    with monkeypatch.context() as patch:
        before_each_change(patch, copy)
        put(folder, NEW)
    old, new = ({**files, "other": "kept"} for files in (OLD, NEW))
    seen = [visible(moment) for moment in moments]
    assert seen == [old] * seen.count(old) + [new] * seen.count(new) and min(map(seen.count, (old, new))) > 5
    for moment in moments:
        put(moment, {"b": "third"})
        assert sorted(os.listdir(moment)) == ["b", "other"] and not (moment / "b").is_symlink()
    assert (tmp_path / "folder.blob").read_text() == "old c"


@pytest.mark.slow
def test_a_save_that_fails_at_any_step_says_truly_what_is_there(tmp_path, monkeypatch):
    outcomes = []
    for step in range(24):
        folder, count = start(tmp_path / str(step)), itertools.count(-step)

        def fail(count=count):
            if next(count) == 0:
                raise OSError("the disk failed")

        with monkeypatch.context() as patch:
            before_each_change(patch, fail)
            try:
                put(folder, NEW)
                outcomes.append(NEW)
            except ps.ShardError:
                outcomes.append(OLD)
        assert visible(folder) == {**outcomes[-1], "other": "kept"}
    assert outcomes[0] is OLD and outcomes[-1] is NEW


def test_a_link_out_of_the_folder_is_not_taken_for_an_unfinished_save(tmp_path):
    put(tmp_path / "elsewhere", OLD)
    (work := tmp_path / "folder" / ".poptorch_shard-saving").mkdir(parents=True)
    (work / "now").symlink_to(tmp_path / "elsewhere")
    (work.parent / "a").symlink_to(f"{work.name}/now/a")
    with pytest.raises(ps.ShardError, match="a link that leads out"):
        put(work.parent, NEW)
    assert visible(tmp_path / "elsewhere") == OLD


def test_two_saves_take_turns(tmp_path):
    waiting = threading.Event()
    second = threading.Thread(target=put, args=(tmp_path, NEW, waiting.set))
    put(tmp_path, OLD, before_the_end=lambda: second.start() or waiting.wait(30))
    second.join(30)
    assert waiting.is_set() and visible(tmp_path) == NEW and len(os.listdir(tmp_path)) == 3
