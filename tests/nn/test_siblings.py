"""Column layers that read one input share its transfers."""

import copy
from collections import Counter

import pytest
import torch
from harness import run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps
from poptorch_shard.collectives import record
from poptorch_shard.collectives.group import ActiveGroup
from poptorch_shard.sharded import product


@pytest.fixture(autouse=True, params=["large", "slight", "overlapping"])
def _size(request, monkeypatch):
    if request.param == "overlapping":
        monkeypatch.setattr(ActiveGroup, "can_overlap", lambda *_: True)
    if request.param == "large":
        monkeypatch.setattr(product, "_SLIGHT_ELEMENTS", -1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = nn.Linear(4, 7), nn.Linear(4, 7, bias=False), nn.Linear(4, 7), nn.Linear(7, 4)

    def forward(self, x, mix=lambda self, x: self.q(x) * self.k(x).tanh() + self.v(x)):
        return self.o(mix(self, x))


def sharded(dense, dim=None):
    plan = {"[qkv]": ps.nn.Column(sequence_dim=dim), "o": ps.nn.Row(sequence_dim=dim)}
    return ps.parallelize(copy.deepcopy(dense), ps.Mesh([0, 1, 2]), plan)


MIXES = {
    "plain": lambda m, x: m.q(x) * m.k(x).tanh() + m.v(x),
    "first unused": lambda m, x: (m.q(x), m.k(x) * m.v(x))[1],
    "one twice": lambda m, x: m.k(x) * m.k(x).tanh() + m.q(x) + m.v(x),
    "changed between": lambda m, x: (m.q(y := x * 1).detach(), y.mul_(2), m.k(y) * m.v(y))[2],
    "checkpointed": lambda m, x: m.q(x) * checkpoint(m.k, x, use_reentrant=False).tanh() + m.v(x),
}


@pytest.mark.parametrize("dim", [None, 1])
@pytest.mark.parametrize("frozen", ["", "q", "x"])
@pytest.mark.parametrize("mix", MIXES)
def test_two_derivatives_match_dense(mix, frozen, dim):
    if mix == "checkpointed" and torch.__version__ < "2.1":
        pytest.skip("its checkpoint has no second derivative")
    dense, x, upstream = Block().double(), *torch.randn(2, 2, 7, 4, dtype=torch.float64)
    dense.q.requires_grad_(frozen != "q")

    def differentiate(model, x, upstream):
        x = x.clone().requires_grad_(frozen != "x")
        y = model(x, MIXES[mix])
        if x.requires_grad:
            (slope,) = torch.autograd.grad(y, x, upstream, create_graph=True)
            y = y + slope.square()
        y.backward(upstream)
        return y, x.grad

    def body(group):
        def own(t):
            return t if dim is None or t is None else t.chunk(3, 1)[group.rank]

        model, reference = sharded(dense, dim), copy.deepcopy(dense)
        expected = differentiate(reference, x, upstream)
        assert_close(differentiate(model, own(x), own(upstream)), tuple(map(own, expected)))
        for name in "qkv":
            ours, theirs = (getattr(each, name).weight.grad for each in (model, reference))
            assert_close(
                ours if ours is None else ours.to_local(),
                theirs if theirs is None else theirs.split([3, 2, 2])[group.rank],
            )

    run(body, 3)


def test_a_split_sequence_is_gathered_once_each_way_and_not_kept():
    def body(group):
        model, x, saved = sharded(Block(), 1), torch.randn(2, 5, 4, requires_grad=True), []
        with record() as forward, torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = model(x)
        with record() as backward:
            y.sum().backward()
        assert (2, 15, 4) not in [t.shape for t in saved]
        return [Counter(call.op for call in calls) for calls in (forward, backward)]

    # The row layer has a reduce-scatter, its backward and the sum of its bias's gradient.
    expected = [{"all_gather": 1, "reduce_scatter": 1}, {"all_gather": 2, "reduce_scatter": 1, "all_reduce": 1}]
    assert run(body, 3)[0] == expected


def test_under_autocast_the_gradient_is_summed_once_in_its_dtype():
    def body(group):
        model, x = sharded(Block()), torch.randn(3, 4, requires_grad=True)
        with torch.autocast("cpu"):
            y = model(x)
        with record() as calls:
            y.sum().backward()
        return calls, x.grad.dtype

    assert run(body, 3)[0] == ([("all_reduce", 2 * 2 * 12 // 3 * 2)], torch.float32)


def test_each_layer_can_have_a_backward_pass_of_its_own():
    dense, x = Block(), torch.randn(3, 4)

    def body(group):
        model, leaf = sharded(dense), x.clone().requires_grad_()
        for y in [model.q(leaf), model.k(leaf), model.v(leaf)][::-1]:
            y.sum().backward()
        assert_close(leaf.grad, (dense.q.weight + dense.k.weight + dense.v.weight).sum(0).expand(3, 4))
        assert_close(model.q.weight.grad, x.sum(0).expand_as(model.q.weight))

    run(body, 3)


@pytest.mark.parametrize("options", [{}, {"sequence_dim": 1}, {"num_chunks": 2}])
def test_a_layers_output_can_change_in_place(options):
    def make():
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 7), nn.ReLU(inplace=True), nn.Linear(7, 5), nn.ReLU(True))

    def body(group, model, x):
        ps.parallelize(model, ps.Mesh([0, 1, 2]), {"1": ps.nn.Column(**options), "3": ps.nn.Row(**options)})
        return gradient(model, x.chunk(3, 1)[group.rank] if "sequence_dim" in options else x)

    def gradient(model, x):
        return torch.autograd.grad(model(x := x.clone().requires_grad_()).square().sum(), x)[0]

    model, x = make(), torch.randn(2, 6, 4)
    expected = gradient(model, x)
    assert_close(run(body, 3, model, x), list(expected.chunk(3, 1)) if "sequence_dim" in options else [expected] * 3)
