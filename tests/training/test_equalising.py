"""Replicated weights stay equal along a tensor axis, even if their gradients are rounded differently."""

import pytest
import torch
from harness import run
from torch import nn

import poptorch_shard as ps
from poptorch_shard.training import equalising


def build(mesh):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.LayerNorm(4), nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5))
    return model if mesh is None else ps.parallelize(model, mesh, {"2": ps.nn.Column(), "4": ps.nn.Row()})


def round_differently(model):
    """As a kernel does that adds in any order."""
    for parameter in (model[0].weight, model[1].weight, model[4].bias):
        parameter.register_hook(lambda grad: grad * (1 + 2**-22))


IDS = torch.arange(12).reshape(4, 3) % 9


def loss_fn(output):
    return (output - 1).square().mean()


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize("shape", [(1, 3), (2, 2)])
def test_rounding_on_one_replica_does_not_make_weights_drift(shape, own_loop, monkeypatch):
    monkeypatch.setattr(equalising, "BUCKET_BYTES", 32)

    def train(group):
        mesh = group and ps.Mesh.from_shape(shape, ("data", "tensor"))
        model = build(mesh)
        if group and group.rank == 1:
            round_differently(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        step = ps.training_model(model, optimizer, mesh, loss_fn=loss_fn) if group and not own_loop else None
        for _ in range(8):
            if step is not None:
                step(IDS)
                continue
            optimizer.zero_grad()
            loss_fn(model(IDS)).backward()
            if group:
                ps.reduce_gradients(model)
            optimizer.step()
        return [model[0].weight.detach(), model[1].weight.detach(), model[4].bias.detach()]

    first, *others = run(train, shape[0] * shape[1])
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)
    torch.testing.assert_close(first, train(None))


def test_equal_gradients_are_not_sent_and_those_of_faults_or_own_shards_are_kept():
    def replica(group):
        model = build(ps.Mesh.from_shape((3,), ("tensor",)))
        model.register_parameter("own", nn.Parameter(torch.zeros(2)))  # perhaps a shard, which nothing declares
        loss_fn(model(IDS)).backward()
        model.own.grad = torch.full((2,), 1 + group.rank * 2**-22)
        with ps.collectives.record() as calls:
            ps.reduce_gradients(model)
        assert not calls
        model[1].bias.grad *= 1 + (group.rank == 2)
        before = [model.own.grad.clone(), model[1].bias.grad.clone()]
        ps.reduce_gradients(model)
        torch.testing.assert_close([model.own.grad, model[1].bias.grad], before, rtol=0, atol=0)

    run(replica, 3)
