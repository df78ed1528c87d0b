"""Checkpoints load at any replica count, and a failure loses nothing."""

import copy
import json
import os
import resource
import signal

import pytest
import torch
from harness import FIXTURES, SLOW_SHM, run
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from toy_model import Toy, batch, build, plan, train_dense

import poptorch_shard as ps


def adam(model, lr=0.01):
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr, (0.8, 0.9), 1e-4)


def sharded(shape, seed=0, lr=0.01):
    mesh = ps.Mesh.from_shape(shape, ("data", "tensor"))
    model = ps.parallelize(build(seed), mesh, plan())
    optimizer = adam(model, lr)
    return model, optimizer, ps.training_model(model, optimizer, mesh, max_grad_norm=0.5)


def resume(group, path):
    model, optimizer, step = sharded((1, -1), seed=5, lr=9.0)
    extra = ps.load(model, path, optimizer)
    assert optimizer.param_groups[0]["betas"] == (0.8, 0.9)
    return [step(*batch(index)) for index in range(extra["step"], 4)], ps.full_state_dict(model)


@pytest.mark.parametrize("backend", ["simulator", SLOW_SHM])
def test_saved_on_2x2_and_resumed_on_3_continues_as_dense(tmp_path, backend):
    dense, path = build(), tmp_path / "new folder" / "run.safetensors"
    expected = train_dense(dense, adam(dense), range(4), 0.5)[2:], dense.state_dict()

    def start(_):
        model, optimizer, step = sharded((2, 2))
        step(*batch(0)), step(*batch(1))
        ps.save(model, path, optimizer, extra={"step": 2})
        assert os.listdir(path.parent) == [path.name]

    run(start, 4, backend=backend)
    assert_close(run(resume, 3, path, backend=backend), [expected] * 3)
    assert_close(run(resume, 5, path), [expected] * 5)  # with empty shards
    plain = build(seed=5)
    optimizer = adam(plain)
    assert ps.load(plain, path, optimizer) == {"step": 2}
    assert_close((train_dense(plain, optimizer, [2, 3], 0.5), plain.state_dict()), expected)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.safetensors")), ids=lambda path: path.name)
def test_every_released_format_loads_whole(path):
    """Each fixture is the toy model after two steps, as in the test above. Never rewrite one."""
    stored, model = load_file(path), build(seed=5)
    optimizer = adam(model)
    assert ps.load(model, path, optimizer) == {"step": 2}
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, stored.pop(name))
        for field, value in optimizer.state[parameter].items():
            assert torch.equal(value, stored.pop(f"optimizer/{name}/{field}"))
    assert not stored
    losses = json.loads(path.with_suffix(".json").read_text())["next losses"]
    assert [loss.item() for loss in run(resume, 3, path)[0][0]] == pytest.approx(losses, rel=1e-9)


def test_the_current_format_has_a_fixture(tmp_path):
    ps.save(nn.Linear(1, 1), tmp_path / "file")
    with safe_open(tmp_path / "file", "pt") as file:
        version = json.loads(file.metadata()["poptorch_shard"])["version"]
    assert (FIXTURES / f"format-{version}.safetensors").exists()


def test_sections_are_saved_dense_and_split_anew(tmp_path):
    def fused(values):
        model = nn.Sequential(nn.Linear(1, 8, bias=False))
        model[0].weight.data = values[:, None]
        return ps.parallelize(model, ps.Mesh.from_shape((-1,)), {"0": ps.nn.Column(sections=(4, 4))})

    def load(_):
        model = fused(torch.zeros(8))
        assert ps.load(model, tmp_path / "file") is None
        return model[0].weight.to_local().flatten().tolist()

    run(lambda _: ps.save(fused(torch.arange(8.0)), tmp_path / "file"), 2)
    assert load_file(tmp_path / "file")["0.weight"].flatten().tolist() == list(range(8))
    assert run(load, 4) == [[r, 4 + r] for r in range(4)]


def test_buffers_other_dtypes_momentum_and_plain_weight_files(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    (model, optimizer), (fresh, fresh_optimizer) = make(), make()
    model(torch.randn(4, 2)).square().sum().backward()
    optimizer.step()
    model.bfloat16()
    ps.save(model, tmp_path / "ours", optimizer)
    save_file(model.state_dict(), tmp_path / "plain")
    ps.load(fresh, tmp_path / "ours", fresh_optimizer)
    assert_close(fresh_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    for name in ("ours", "plain"):
        fresh, _ = make()
        ps.load(fresh, tmp_path / name)
        assert_close(fresh.state_dict(), model.state_dict(), check_dtype=False)


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["poptorch_shard"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors, metadata)
    save_file(tensors, path, {"poptorch_shard": json.dumps(metadata)})


def untied():
    model = build()
    model.head.weight = nn.Parameter(torch.randn(11, 6))
    return model


DAMAGE = {
    "truncated, damaged": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "no safetensors file": lambda path: torch.save(build().state_dict(), path),
    "no checkpoint file": lambda path: path.unlink(),
    "version 99, newer.*upgrade": lambda path: rewrite(path, lambda _, metadata: metadata.update(version=99)),
    "damaged metadata": lambda path: rewrite(path, lambda _, metadata: metadata.pop("aliases")),
    "another model: it lacks norm.bias": lambda path: rewrite(path, lambda tensors, _: tensors.pop("norm.bias")),
    "the model lacks more": lambda path: rewrite(path, lambda tensors, _: tensors.update(more=torch.ones(1))),
    r"attention.q.weight has shape \(24, 6\) there": lambda path: ps.save(Toy(6), path),
    "tied in this model but differ": lambda path: ps.save(untied(), path),
    "saved without an optimizer": lambda path: ps.save(build(), path),
    "state of SGD, not AdamW": lambda path: ps.save(m := build(), path, torch.optim.SGD(m.parameters(), lr=1)),
    "1 parameter group": lambda path: ps.save(m := build(), path, torch.optim.AdamW(m.parameters())),
    "groups them otherwise": lambda path: ps.save(
        m := build(), path, torch.optim.AdamW([{"params": group["params"][1:]} for group in adam(m).param_groups])
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_bad_checkpoint_leaves_the_model_as_it_was(tmp_path, words):
    source, path = build(seed=1), tmp_path / "file"
    ps.save(source, path, adam(source))
    DAMAGE[words](path)

    def body(_):
        model, optimizer, _ = sharded((1, 3), lr=0.5)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises((ps.ShardError, FileNotFoundError), match=words):
            ps.load(model, path, optimizer)
        assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert optimizer.param_groups[0]["lr"] == 0.5

    run(body, 3)


def test_a_failure_on_one_replica_is_a_failure_on_all(tmp_path):
    ps.save(build(), tmp_path / "0")

    def body(group):
        model, _, _ = sharded((1, 2))
        with pytest.raises((ps.ShardError, FileNotFoundError), match="no checkpoint file"):
            ps.load(model, tmp_path / str(group.rank))
        with pytest.raises(ps.ShardError, match="extra must hold JSON"):
            ps.save(model, tmp_path / "other", extra=torch.ones(1) if group.rank else 1)

    run(body, 2)
    assert os.listdir(tmp_path) == ["0"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["disk full", "interrupted", "killed"])
def test_a_failed_save_leaves_the_previous_checkpoint(tmp_path, fault):
    path = tmp_path / "file"
    ps.save(build(seed=1), path, extra="previous")

    def stop(*_):
        os.kill(os.getpid(), signal.SIGKILL) if fault == "killed" else signal.default_int_handler(2, None)

    def body(group):
        model, _, _ = sharded((1, 2))
        if fault == "disk full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
            with pytest.raises(ps.ShardError, match="cannot save.*previous file, if any, is unchanged"):
                ps.save(model, path)
            raise OverflowError
        os.fsync = stop
        ps.save(model, path)

    with pytest.raises(
        {"disk full": OverflowError, "interrupted": KeyboardInterrupt, "killed": ps.ReplicaLostError}[fault]
    ):
        ps.run_replicas(body, 2, backend="shm", timeout=60)  # processes of its own, since it spoils them
    model = build()
    assert ps.load(model, path) == "previous"
    assert_close(model.state_dict(), build(seed=1).state_dict())
    if fault == "killed":  # nothing could clean up then, so the next save does
        ps.save(model, path)
    assert os.listdir(tmp_path) == ["file"]


def test_a_state_dict_hook_that_replaces_shards_is_refused(tmp_path):
    ps.save(build(), tmp_path / "file")

    def body(_):
        model, _, _ = sharded((1, 2))
        model._register_state_dict_hook(lambda _, s, *__: {k: v + 0 for k, v in s.items()})
        for call in (ps.save, ps.load, lambda model, _: ps.full_state_dict(model)):
            with pytest.raises(ps.ShardError, match="hook"):
                call(model, tmp_path / "file")

    run(body, 2)


def test_a_compiled_model_saves_plain_names(tmp_path):
    model = build()
    ps.save(torch.compile(model), tmp_path / "file", adam(model), extra=1)
    assert ps.load(model, tmp_path / "file", adam(model)) == 1


@pytest.mark.parametrize("function", [ps.save, ps.load])
def test_arguments_of_the_wrong_kind_are_told_the_order(function, tmp_path):
    model, path = torch.nn.Linear(2, 3), str(tmp_path / "model.safetensors")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    mistakes = {
        "Linear, SGD, str": (model, optimizer, path),
        "OrderedDict, str": (model.state_dict(), path),
        "str, Linear": (path, model),
        "Linear, str, dict": (model, path, optimizer.state_dict()),
    }
    for kinds, args in mistakes.items():
        with pytest.raises(ps.ShardError, match=rf"\(model, path, optimizer=None\) in that order, got \({kinds}\)"):
            function(*args)
    assert not list(tmp_path.iterdir())
