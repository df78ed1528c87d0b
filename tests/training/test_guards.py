"""Steps notice batches, weights and arguments that would give a wrong number."""

import warnings
from types import SimpleNamespace

import numpy
import pytest
import torch
from harness import run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.parameters import agreement

NAMES = ("data", "tensor")
X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def mlp(mesh):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.LayerNorm(4))
    return ps.parallelize(model, mesh, {"0": ps.nn.Column(), "2": ps.nn.Row()})


def stepper(model, mesh, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return ps.training_model(model, optimizer, mesh, loss_fn=lambda y: (y - 1).square().mean(), **options)


def raises_on_all(body, count, words):
    def replica(group):
        with pytest.raises(ps.ReplicaMismatchError, match=words):
            body(group)

    run(replica, count)


def messages(body, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(body, count)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("kind", [stepper, ps.inference_model])
@pytest.mark.parametrize(
    ("batch_of", "options", "words"),
    [
        (lambda rank: X[rank // 2 :: 2], {}, 'replicas . and . passed different batches: args.0..*batch="local"'),
        (lambda rank: X[: 4 + rank // 2], {}, r'\(4, 4\) with.*\(5, 4\) with.*batch="local"'),
        (lambda rank: X[rank::4], {"batch": "local"}, r'mesh\["data"\].rank, not the rank in the world'),
        (lambda rank: X.flip(0) if rank == 3 else X, {"batch": "local"}, "replicas 2 and 3 passed different batches"),
    ],
    ids=["a sampler", "sizes", "a sampler by world rank", "one shuffles"],
)
def test_different_batches(kind, batch_of, options, words):
    def body(group):
        mesh = ps.Mesh.from_shape((2, 2), NAMES)
        kind(mlp(mesh), mesh, **options)(batch_of(group.rank))

    raises_on_all(body, 4, words)


def test_batches_are_compared_on_the_first_calls_and_then_now_and_then(monkeypatch):
    monkeypatch.setattr(agreement, "THEN_EVERY", 7)

    def body(group):
        mesh, failed = ps.Mesh([0, 1]), []
        step = stepper(mlp(mesh), mesh)
        for call in range(1, 15):
            try:
                step(X + group.rank)
            except ps.ReplicaMismatchError:
                failed.append(call)
                step(X)
        return failed

    assert run(body, 2) == [[1, 2, 3, 7, 14]] * 2


def test_a_model_whose_input_is_split_still_trains():
    def body(group):
        mesh = ps.Mesh([0, 1])
        model = ps.parallelize(nn.Sequential(nn.Linear(4, 3)), mesh, {"0": ps.nn.Row()})
        return stepper(model, mesh)(X.chunk(2, 1)[group.rank])

    torch.manual_seed(0)
    expected = (nn.Linear(4, 3)(X) - 1).square().mean()
    assert_close(run(body, 2), [expected] * 2)


def test_a_tensor_group_may_evaluate_by_itself():
    def body(_):
        mesh = ps.Mesh.from_shape((2, 2), NAMES)
        forward = ps.inference_model(mlp(mesh), mesh, data_axis=None)
        return mesh["data"].rank or forward(X).shape

    assert run(body, 4) == [(8, 4), (8, 4), 1, 1]


def initialised_late(group, seed):
    mesh = ps.Mesh([0, 1])
    model = mlp(mesh)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return stepper(model, mesh)


def test_initialising_after_parallelize():
    words = r"2.bias is replicated, but differs between replicas 0.*One value is \S+ and \S+$"
    raises_on_all(lambda g: initialised_late(g, g.rank)(X), 2, words)

    losses = run(lambda group: initialised_late(group, 5)(X), 2)
    dense = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.LayerNorm(4))
    torch.manual_seed(5)
    for parameter in dense.parameters():
        nn.init.normal_(parameter)
    assert_close(losses, [(dense(X) - 1).square().mean()] * 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(("name", "pair"), [("3.weight", "replicas . and 3"), ("0.weight", "replicas 1 and 3")])
def test_one_changed_value_is_found_on_either_axis(name, pair, dtype):
    def body(group):
        mesh = ps.Mesh.from_shape((2, 2), NAMES)
        model = mlp(mesh).to(dtype)
        ps.to_local(model.get_parameter(name)).data.view(-1)[-1] *= 1 + 0.01 * (group.rank == 3)
        stepper(model, mesh)(X.to(dtype))

    raises_on_all(body, 4, f"{name} is replicated, but differs between {pair}")


def by_hand(group, bias):
    torch.manual_seed(group.rank)
    up = ps.nn.ColumnParallelLinear(4, 6, replication_factor=group)
    model = nn.Sequential(up, ps.nn.RowParallelLinear(6, 4, bias, replication_factor=group), nn.Linear(4, 2))
    stepper(model, ps.Mesh([0, 1]))(X)


def test_layers_built_from_different_seeds():
    raises_on_all(lambda group: by_hand(group, True), 2, "1.bias is replicated.*same torch.manual_seed")
    raises_on_all(lambda group: by_hand(group, False), 2, "2.weight is replicated, but differs.*shard_parameter")


def test_a_sound_model_gets_no_warning():
    def body(_):
        mesh = ps.Mesh.from_shape((2, 3), NAMES)
        model = mlp(mesh)
        nn.init.zeros_(model[0].bias)
        step = stepper(model, mesh)
        return [step(X) for _ in range(4)]

    assert messages(body, 6) == []


@pytest.mark.parametrize("when", ["at the start", "later", "own loop", "optimizer"])
def test_data_replicas_that_freeze_different_layers(when):
    def body(group):
        mesh, model = ps.Mesh([0, 1], ("data",)), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        trained = model[group.rank] if when == "optimizer" else model
        step = ps.training_model(model, torch.optim.SGD(trained.parameters(), lr=0.1), mesh, loss_fn=torch.mean)
        for _ in range(5 * (when == "later")):
            step(X)
        model[group.rank].requires_grad_(when == "optimizer")
        if when == "own loop":
            model(X).sum().backward()
            ps.reduce_gradients(model)
        step(X)

    raises_on_all(body, 2, r"0.(weight|bias) trains on only (one|some) of replicas 0")


class Reads(nn.Linear):
    def forward(self, x, other):
        return super().forward(x)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"y": [0.5] * 8}, r"args\[1\]\['y'\] is a list as long as the batch"),
        ([{"y": list(X[:, 0])}], r"args\[1\]\[0\]\['y'\] is a list"),
        ([{"y": 1}] * 8, "is a list"),
        (numpy.zeros((8, 2)), "is a ndarray"),
        (range(8), "is a range"),
        (SimpleNamespace(y=X), "is a SimpleNamespace"),
    ],
)
def test_arguments_with_rows_that_cannot_be_split_are_refused(other, words):
    step = stepper(Reads(4, 1), ps.Mesh([0]), accumulation_steps=2)
    with pytest.raises(ps.ShardError, match=words):
        step(X, other)
    assert step(X, {"all": (0.5,) * 8, "short": [1, 2], "name": "8 letter", "rows": [X] * 8}).isfinite()


def test_a_model_that_changes_its_input_is_told_to_get_a_copy():
    def losses(group):
        torch.manual_seed(0)
        model, x = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(3, 2)), torch.randn(4, 3)
        if group is None:
            return model(x).mean().item()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        step = ps.training_model(model, optimizer, ps.Mesh([0, 1], ("data",)), loss_fn=torch.mean)
        original = x.clone()
        step(x)
        with pytest.raises(ps.ShardError, match="in place.*pass a copy"):
            step(x)
        return step(original.clone()).item()

    assert run(losses, 2) == pytest.approx([losses(None)] * 2)
