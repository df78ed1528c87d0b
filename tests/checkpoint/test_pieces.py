"""Saving and loading go piece by piece, in little memory, and keep the other replicas informed."""

import errno
import io
import itertools
import math
import os
import re
import sys
import time

import pytest
import torch
from harness import run
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from toy_model import batch, build, plan

import poptorch_shard as ps
from poptorch_shard.checkpoint import collect, participants, verify
from poptorch_shard.checkpoint.format import container, reader
from poptorch_shard.checkpoint.format.reader import Reader, open_file
from poptorch_shard.checkpoint.format.writer import Entry, write
from poptorch_shard.collectives.cuts import slices


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(container, "PIECE_BYTES", 128)
    monkeypatch.setattr(reader, "_SHORT_ROW_BYTES", 16)


def sharded(seed=0, shape=(1, -1)):
    return ps.parallelize(build(seed), ps.Mesh.from_shape(shape, ("data", "tensor")), plan())


def test_what_the_writer_writes_safetensors_reads(tmp_path, small_pieces):
    codes = ["BOOL", "U8", "I8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64"]
    tensors = {code: (torch.rand(3, 41) * 9).to(container.DTYPES[code]).T for code in codes}
    tensors.update({"scalar \u00e9": torch.tensor(1.5), "empty": torch.ones(2, 0)})
    entries = [Entry(name, t.shape, t.dtype, lambda box, t=t: t[slices(box)]) for name, t in tensors.items()]
    with open(tmp_path / "file", "wb") as file:
        write(file, entries, {})
    assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (0, 3), (70,), (3, 40), (20, 3), (4, 5, 2), (2, 3, 37)])
def test_the_reader_gives_any_box_in_any_dtype(tmp_path, small_pieces, shape):
    dense = torch.randn(shape)
    save_file({"before": torch.ones(3), "x": dense}, tmp_path / "file")
    with open_file(str(tmp_path / "file")) as opened:
        file = Reader(opened)
        for box in itertools.product(*([(0, n), (n // 3, n), (0, n // 2), (n, n)] for n in shape)):
            expected = dense[slices(box)].double()
            out = torch.zeros(*expected.shape, 2, dtype=torch.float64)[..., 0]
            assert sum(file.read_into(out, "x", box)) == 4 * out.numel()
            assert torch.equal(out, expected)


def test_a_dtype_that_the_format_lacks_is_named(tmp_path):
    with pytest.raises(ps.ShardError, match="weight is complex128"):
        ps.save(nn.Linear(1, 1, dtype=torch.complex128), tmp_path / "file")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        ([[0, 1, 2]], ("data", "tensor")),
        ([[4, 0, 3, 1, 2]], ("data", "tensor")),
        ([[3, 1], [0, 2]], ("tensor", "data")),
    ],
)
def test_tensors_larger_than_a_piece_on_any_mesh(tmp_path, small_pieces, ranks, names):
    def body(_):
        mesh = ps.Mesh(ranks, names)
        source, model = (ps.parallelize(build(seed), mesh, plan()) for seed in (0, 1))
        with ps.collectives.record() as calls:
            ps.save(source, tmp_path / "file")
        assert max((call.bytes for call in calls), default=0) <= container.PIECE_BYTES
        ps.load(model, tmp_path / "file")
        assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)

    run(body, sum(map(len, ranks)))
    dense = build().state_dict()
    del dense["head.weight"]
    assert_close(load_file(tmp_path / "file"), dense, rtol=0, atol=0)


def test_layers_on_groups_of_their_own(tmp_path):
    def body(_):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 5), nn.Linear(3, 7))
        dense = {name: value.clone() for name, value in model.state_dict().items()}
        ps.nn.shard_parameter(model[0], "weight", ps.collectives.new_group([0, 1], [2, 3]), ps.Shard(0))
        ps.nn.shard_parameter(model[1], "weight", ps.collectives.new_group([0, 2], [1, 3]), ps.Shard(1))
        ps.save(model, tmp_path / "file")
        assert_close(load_file(tmp_path / "file"), dense, rtol=0, atol=0)

    run(body, 4)


@pytest.mark.parametrize("backend", ["shm", pytest.param("gloo", marks=pytest.mark.slow)])
def test_only_the_first_replica_needs_the_disk(tmp_path, backend):
    def body(group):
        (own := tmp_path / str(group.rank)).mkdir()  # stands for its host's disk
        os.chdir(own)  # until the pool's next job
        ps.save(sharded(), "file")

    run(body, 3, backend=backend)
    assert list(tmp_path.glob("*/*")) == [tmp_path / "0" / "file"]
    assert torch.equal(load_file(tmp_path / "0" / "file")["mlp.3.weight"], build().mlp[3].weight)


def test_a_replica_reads_its_own_boxes_and_its_part_of_the_checking(tmp_path, monkeypatch):
    def make():
        return nn.Sequential(nn.Linear(45, 2100, bias=False), nn.Linear(2100, 40, bias=False))  # no short rows

    class Counting(io.FileIO):
        def readinto(self, memory):
            counts.append(len(memory))
            return super().readinto(memory)

    def body(_):
        model = ps.parallelize(make(), ps.Mesh([0, 1, 2]), {"0": ps.nn.Column(), "1": ps.nn.Row()})
        ps.load(model, tmp_path / "file")

    counts = []
    ps.save(make(), tmp_path / "file")
    monkeypatch.setattr(verify, "open_file", Counting)
    run(body, 3)
    assert sum(counts) == pytest.approx(2 * os.path.getsize(tmp_path / "file"), rel=0.01)


@pytest.mark.parametrize("where", ["write", "send", "sync"])
def test_a_failure_midway_raises_on_all_and_they_can_go_on(tmp_path, monkeypatch, where):
    path, calls = tmp_path / "file", itertools.count()
    ps.save(build(1), path, extra="previous")
    owner, name = {"write": (collect, "_fetch"), "send": (collect, "_held"), "sync": (os, "fsync")}[where]
    real = getattr(owner, name)

    def failing(*arguments):
        if where == "sync" or (ps.collectives.world().rank == 2 * (where == "send") and next(calls) == 5):
            raise OSError(errno.ENOSPC, "No space left")
        return real(*arguments)

    def body(_):
        model = sharded()
        with pytest.raises((ps.ShardError, OSError), match="No space left"):
            ps.save(model, path)
        return ps.load(model, path)

    monkeypatch.setattr(owner, name, failing)
    assert run(body, 3) == ["previous"] * 3
    assert os.listdir(tmp_path) == ["file"]


def test_replicas_that_hold_different_state_are_refused(tmp_path):
    def body(group):
        model = sharded()
        optimizer = torch.optim.AdamW(model.parameters())
        model(*batch(0))[1].backward()
        optimizer.step()
        with pytest.raises(ps.ShardError, match="first replica has optimizer/embed.weight/exp_avg.*this one none"):
            ps.save(model, tmp_path / "file", None if group.rank else optimizer)
        with pytest.raises(ps.ShardError, match="mlp.0.bias is split.*Resize it before"):
            model.mlp[0].bias.data = torch.ones(9)

    run(body, 2)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_nobody_times_out_while_a_slow_disk_works(tmp_path, backend):
    """Writing, syncing and one replica's reading each take longer than the timeout."""

    def slowly(function, seconds):
        return lambda *arguments: time.sleep(seconds) or function(*arguments)

    class Slow(io.FileIO):
        readinto = slowly(io.FileIO.readinto, 0.25)

    def body(group):
        model = sharded()
        with pytest.MonkeyPatch.context() as patch:
            if group.rank == 0:
                patch.setattr(os, "fsync", slowly(os.fsync, 3.5))
                patch.setattr(collect, "_fetch", slowly(collect._fetch, 0.25))
                patch.setattr(verify, "open_file", Slow)
            ps.save(model, tmp_path / "file", extra=1)
            return ps.load(model, tmp_path / "file")

    assert ps.run_replicas(body, 2, backend=backend, timeout=3) == [1, 1]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_one_replica_shows_progress_on_a_terminal(tmp_path, monkeypatch, is_terminal):
    def body(_):
        model = sharded()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        model(*batch(0))[1].backward()
        optimizer.step()
        ps.save(model, tmp_path / "file", optimizer)
        ps.load(model, tmp_path / "file", optimizer)

    screen, ends, close = io.StringIO(), {}, participants.Participants._close_bar
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(participants, "_BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(
        participants.Participants,
        "_close_bar",
        lambda c: (c._bar and ends.update({c._bar.desc: c._bar.n / c._bar.total}), close(c)),
    )
    run(body, 3)
    labels = ["Saving", "Checking", "Loading"] * is_terminal
    assert re.findall(r"(\w+): +0%.* 0\.00/", screen.getvalue().replace("\r", "\n")) == labels
    assert ends == dict.fromkeys(labels, 1)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_does_not_grow_with_a_tensor(tmp_path):
    """Each tensor has 192 MiB, and mapped files count."""

    def growth(action):
        def resident(field):
            with open("/proc/self/status") as status:
                return int(re.search(rf"{field}:\s+(\d+)", status.read())[1]) / 1024

        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        before = resident("VmRSS")
        action()
        return resident("VmHWM") - before

    def body(group):
        model = nn.Sequential(ps.nn.RowParallelLinear(6144, 8192, bias=False, replication_factor=group))
        total = model[0].weight.sum().item()
        saving = growth(lambda: ps.save(model, tmp_path / "file"))
        nn.init.constant_(model[0].weight, math.nan)
        loading = growth(lambda: ps.load(model, tmp_path / "file"))
        assert model[0].weight.sum().item() == total
        return max(saving, loading)

    assert max(ps.run_replicas(body, 2, backend="shm")) < 64
