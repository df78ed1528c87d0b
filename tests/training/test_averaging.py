"""The sum over the data axis begins in backward, and is right however the gradients arrive."""

import copy

import pytest
import torch
from harness import SLOW_GLOO, run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps
from poptorch_shard.parameters import agreement
from poptorch_shard.training.averaging import Average


class Model(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.table = how, nn.Embedding(5, 4)
        self.first, self.never, self.shared, self.rare = (nn.Linear(4, 4) for _ in range(4))
        self.last = nn.Linear(4, 3)
        self.last.weight = nn.Parameter(self.last.weight.T.contiguous().T)

    def forward(self, x):
        h = self.first(x)
        if self.how == "late":  # each nested backward pass adds to one gradient
            h = checkpoint(self.shared, checkpoint(self.shared, h, use_reentrant=True).tanh(), use_reentrant=True)
        if self.how == "sparse":
            h = h + nn.functional.embedding((x[:, 0] > 0).long(), self.table.weight, sparse=True)
        if (chosen := x[:, 1:2] > 9).any():
            h = h + self.rare(h) * chosen
        return self.last(h.tanh()).square().mean()


@pytest.mark.parametrize("backend", ["simulator", SLOW_GLOO])
@pytest.mark.parametrize("rows", [7, 2])
@pytest.mark.parametrize("how", ["plain", "late", "sparse"])
def test_gradients_match_dense(backend, how, rows):
    dense, x = Model(how).double(), torch.randn(rows, 4, dtype=torch.float64)
    x[0, 1] = 10

    def body(group):
        model, reference = copy.deepcopy(dense), copy.deepcopy(dense)
        reference(x).backward()
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        step = ps.training_model(model, optimizer, ps.Mesh([0, 1, 2], ("data",)), accumulation_steps=2)
        step(x), step(x)
        for ours, theirs in zip(model.parameters(), reference.parameters()):
            assert_close(
                *(p.grad.coalesce() if p.grad is not None and p.grad.is_sparse else p.grad for p in (ours, theirs))
            )
        assert model.last.weight.grad.stride() == model.last.weight.stride()

    def with_small_buckets(group):
        agreement.BUCKET_BYTES = 100
        try:
            body(group)
        finally:
            ps.collectives.all_reduce_cross_replica_sum(torch.ones(()), group)
            agreement.BUCKET_BYTES = 16 << 20

    run(with_small_buckets, 3, backend=backend)
    run(body, 3, backend=backend)


@pytest.mark.skipif(torch.__version__ < "2.1", reason="it has no hook after a gradient is accumulated")
def test_the_last_layers_are_summed_before_the_first_has_its_gradient(monkeypatch):
    monkeypatch.setattr(agreement, "BUCKET_BYTES", 80)

    def body(group):
        model, seen = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), []
        model[0].weight.register_hook(lambda _: seen.append(len(calls)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        step = ps.training_model(model, optimizer, ps.Mesh([0, 1, 2], ("data",)), loss_fn=torch.mean)
        with ps.collectives.record() as calls:
            step(torch.randn(6, 4))
        return seen, len(calls)

    assert run(body, 3) == [([2], 3)] * 3  # a bucket for each layer


@pytest.mark.skipif(torch.__version__ < "2.1", reason="it has no hook after a gradient is accumulated")
@pytest.mark.parametrize(("overlapping", "count"), [(False, 1), (True, 4)])
def test_a_small_model_has_several_buckets_where_transfers_overlap(overlapping, count, monkeypatch):
    monkeypatch.setattr("poptorch_shard.collectives.group.ActiveGroup.can_overlap", lambda *_: overlapping)

    def body(group):
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
        average = Average(model, ps.Mesh([0, 1, 2]))
        with ps.collectives.record() as calls:
            with average.during_backward(1 / 3):
                model(torch.ones(1, 256)).sum().backward()
            average.finish(1 / 3)
        return len(calls)

    assert run(body, 3) == [count] * 3


@pytest.mark.slow
def test_two_replicas_on_gloo_sum_a_large_gradient_in_pieces():
    def body(group):
        model = nn.Linear(1500, 1000, bias=False)
        values = torch.randn(2, 1000, 1500, generator=torch.Generator().manual_seed(0))
        model.weight.grad = values[group.rank].clone()
        with ps.collectives.record() as calls:
            Average(model, ps.Mesh([0, 1])).finish(0.5)
        torch.testing.assert_close(model.weight.grad, values.mean(0))
        return len(calls)

    assert run(body, 2, backend="gloo") == [2, 2]
