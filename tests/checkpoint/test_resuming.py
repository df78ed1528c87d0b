"""A resumed run draws the same random numbers, and a partial checkpoint skips nothing silently."""

import shutil
import warnings

import pytest
import torch
from harness import FIXTURES, run
from safetensors.torch import load_file
from test_checkpoints import adam
from torch import nn
from torch.testing import assert_close
from toy_model import batch, build, plan

import poptorch_shard as ps


def train(group, shape, path, seed, steps, device="cpu"):
    """Saves to `path` after two steps, or resumes from it if `steps` start later."""
    mesh = ps.Mesh.from_shape(shape, ("data", "tensor"))
    model = ps.parallelize(build(seed, dropout=0.3, reentrant=False).to(device), mesh, plan())
    optimizer = adam(model)
    step, losses = ps.training_model(model, optimizer, mesh), {}
    torch.manual_seed(seed + mesh["data"].rank)
    if steps[0]:
        ps.load(model, path, optimizer)
    for index in steps:
        losses[index] = step(*(x.to(device) for x in batch(index))), torch.rand(1)
        if index == 1 and path is not None:
            ps.save(model, path, optimizer)
    return losses[2], losses[3], ps.full_state_dict(model)


@pytest.mark.parametrize(
    ("shape", "backend", "device"),
    [
        ((1, 3), "simulator", "cpu"),
        ((2, 2), "simulator", "cpu"),
        pytest.param((1, 3), "shm", "cpu", marks=pytest.mark.slow),
        pytest.param((2, 2), "simulator", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_resumed_run_with_dropout_gives_the_same_bits(tmp_path, shape, backend, device):
    def result(*arguments):
        return run(train, shape[0] * shape[1], shape, *arguments, device, backend=backend)

    never_stopped = result(None, 0, range(4))
    assert_close(result(tmp_path / "file", 0, range(4)), never_stopped, rtol=0, atol=0)
    assert_close(result(tmp_path / "file", 5, range(2, 4)), never_stopped, rtol=0, atol=0)


def test_random_state_comes_only_with_an_optimizer_on_the_same_mesh(tmp_path):
    def draws(group, shape, action, with_optimizer=True):
        model = ps.parallelize(build(), ps.Mesh.from_shape(shape, ("data", "tensor")), plan())
        torch.manual_seed(group.rank + 10 * (action is ps.save))
        action(model, tmp_path / "file", adam(model) if with_optimizer else None)
        return torch.rand(1).item()

    untouched, saved = run(draws, 3, (1, 3), lambda *_: None), run(draws, 3, (1, 3), ps.save)
    assert run(draws, 3, (1, 3), ps.load) == saved != untouched
    assert run(draws, 3, (1, 3), ps.load, False) == untouched
    assert run(draws, 3, (3, 1), ps.load) == untouched
    assert run(draws, 2, (1, 2), ps.load) == untouched[:2]
    shutil.copy(FIXTURES / "format-1.safetensors", tmp_path / "file")
    assert run(draws, 3, (1, 3), ps.load) == untouched


def test_replicas_that_load_one_dense_models_file_keep_different_streams(tmp_path):
    model = build()
    ps.save(model, tmp_path / "file", adam(model))
    expected = torch.rand(1).item()

    def body(group):
        model = build(seed=5 + group.rank)
        ps.load(model, tmp_path / "file", adam(model))
        return torch.rand(1).item()

    draws = run(body, 3)
    assert draws[0] == expected and len(set(draws)) == 3


def tuned(seed=0, base=0, shard=True):
    """Frozen weights from `base`; an MLP and running statistics from `seed`."""
    model = build(base).requires_grad_(False)
    model.mlp = build(seed).mlp
    model.statistics = nn.BatchNorm1d(2).requires_grad_(False)
    model.statistics(torch.randn(3, 2))
    return ps.parallelize(model, ps.Mesh.from_shape((-1,)), plan()) if shard else model


@pytest.fixture
def partial(tmp_path):
    run(lambda _: ps.save(model := tuned(), tmp_path / "file", adam(model), trainable_only=True), 3)
    return tmp_path / "file"


@pytest.mark.filterwarnings("error::UserWarning")
def test_trainable_only_holds_what_changes_and_loads_into_a_model_frozen_alike(partial):
    expected = tuned(shard=False).state_dict()
    assert set(load_file(partial)) == {name for name in expected if name.startswith(("mlp", "statistics.running"))} | {
        "statistics.num_batches_tracked"
    }

    def body(_):
        ps.load(tuned(seed=1).bfloat16(), partial)
        model = tuned(seed=1)
        ps.load(model, partial, adam(model))
        return ps.full_state_dict(model)

    assert_close(run(body, 2), [expected] * 2, rtol=0, atol=0)


def test_trainable_only_says_what_it_cannot_restore(partial):
    model = tuned(seed=1, shard=False).requires_grad_()
    with pytest.raises(ps.ShardError, match="trainable_only and lacks embed.weight.*strict=False"):
        ps.load(model, partial)
    assert torch.equal(model.mlp[0].weight, build(1).mlp[0].weight)
    with pytest.warns(UserWarning, match="loaded in part: it lacks embed.weight"):
        ps.load(model, partial, strict=False)
    assert torch.equal(model.mlp[0].weight, build().mlp[0].weight)
    with pytest.raises(ps.ShardError, match="other frozen weights than this model's .embed.weight.*strict=False"):
        run(lambda _: ps.load(tuned(base=1), partial), 2)
    loaded = run(
        lambda _: ps.load(model := tuned(seed=1, base=1), partial, strict=False) or model.mlp[0].weight.full_tensor(), 2
    )
    assert torch.equal(loaded[0], build().mlp[0].weight)


def test_without_strict_the_rest_loads_and_a_warning_names_what_did_not(tmp_path):
    source = build(1)
    source.old = nn.Linear(1, 1, bias=False)
    ps.save(source, tmp_path / "file")

    def body(_, width=1):
        model = build()
        model.new = nn.BatchNorm1d(1, track_running_stats=False)
        if width != 1:
            model.old = nn.Linear(width, 1, bias=False)
        ps.load(ps.parallelize(model, ps.Mesh([0, 1, 2]), plan()), tmp_path / "file", strict=False)
        return {name: value for name, value in ps.full_state_dict(model).items() if not name.startswith("new")}

    with pytest.warns(UserWarning, match="it lacks new.weight, new.bias; the model lacks old.weight"):
        assert_close(run(body, 3), [build(1).state_dict()] * 3, rtol=0, atol=0)
    with pytest.raises(ps.ShardError, match=r"old.weight has shape \(1, 1\) there"):
        run(body, 3, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ps.load(source, tmp_path / "file", strict=False)


def test_an_extra_or_a_path_that_differs_between_replicas_is_refused(tmp_path):
    def body(group):
        model = ps.parallelize(nn.Sequential(nn.Linear(2, 3)), ps.Mesh([0, 1, 2]), {"0": ps.nn.Column()})
        with pytest.raises(ps.ShardError, match="extra differs .* as {'row': 0} and {'row': 1} do; .* gather them"):
            ps.save(model, tmp_path / "file", extra={"row": group.rank // 2})
        for save in (ps.save, ps.hf.save_pretrained):
            with pytest.raises(ps.ShardError, match="the path differs .* give all the same"):
                save(model, tmp_path / str(group.rank))

    run(body, 3)
    assert not list(tmp_path.iterdir())
