"""Where transfers go on beside work, layers cut them into chunks, and put off their weight gradients."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps
from poptorch_shard.collectives import record
from poptorch_shard.collectives.group import ActiveGroup
from poptorch_shard.sharded import overlap


@pytest.fixture
def _overlapping(monkeypatch):
    """The simulator takes the way of gloo, and a few rows make a chunk."""
    monkeypatch.setattr(ActiveGroup, "can_overlap", lambda *_: True)
    monkeypatch.setattr(overlap, "LEAST_ON_CPU", (3, 1))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(4, 7), nn.Linear(4, 7, bias=False), nn.Linear(7, 4)

    def forward(self, x):
        return self.down(self.gate(x).tanh() * self.up(x))


class Stack(nn.Module):
    def __init__(self, call=nn.Module.__call__):
        super().__init__()
        self.blocks, self.call = nn.ModuleList([Gated(), Gated()]), call

    def forward(self, x):
        for block in self.blocks:
            x = x + self.call(block, x)
        return x


def sharded(dense, dim=None, **options):
    plan = {f"blocks.*.{name}": ps.nn.Column(sequence_dim=dim, **options) for name in ("gate", "up")}
    plan["blocks.*.down"] = ps.nn.Row(sequence_dim=dim, **options)
    return ps.parallelize(copy.deepcopy(dense), ps.Mesh([0, 1, 2]), plan)


def gradients(model, x, upstream, twice=False):
    y = model(x := x.clone().requires_grad_())
    if twice:
        y = y + torch.autograd.grad(y, x, upstream, create_graph=True)[0].square()
    y.backward(upstream)
    return y, x.grad, {name: p.grad for name, p in model.named_parameters()}


CALLS = {
    "plain": nn.Module.__call__,
    "checkpointed": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "without hooks": lambda block, x: block.forward(x),
}


@pytest.mark.usefixtures("_overlapping")
@pytest.mark.parametrize(("call", "twice"), [*((call, False) for call in CALLS), ("plain", True)])
@pytest.mark.parametrize("dim", [None, 0, 1])
def test_chunks_give_the_dense_values_and_gradients(dim, call, twice):
    dense, x, upstream = Stack(CALLS[call]).double(), *torch.randn(2, 5, 7, 4, dtype=torch.float64)
    dense.blocks[0].up.requires_grad_(False)
    y, d_x, d_weights = gradients(copy.deepcopy(dense), x, upstream, twice)

    def body(group):
        def own(t):
            return t if dim is None else t.chunk(3, dim)[group.rank]

        assert_close(gradients(sharded(dense, dim), own(x), own(upstream), twice), (own(y), own(d_x), d_weights))

    run(body, 3)


@pytest.mark.parametrize(("backend", "count"), [("shm", 4), ("gloo", 16)])
def test_gloo_gives_the_dense_gradients_in_chunks_and_shared_memory_uses_none(backend, count):
    dense, x, upstream = Stack().double(), *torch.randn(2, 2, 7, 4, dtype=torch.float64)
    expected = gradients(copy.deepcopy(dense), x, upstream)

    def body(group, dense, x, upstream, expected):
        with mock.patch.object(overlap, "LEAST_ON_CPU", (3, 1)):
            model = sharded(dense)
            with record() as calls:
                found = gradients(model, x, upstream)
            with record() as token, torch.no_grad():
                model(x[:1, :1])
        assert_close(found, expected)
        return len(calls), len(token)

    assert run(body, 3, dense, x, upstream, expected, backend=backend)[0] == (count, 2)


@pytest.mark.usefixtures("_overlapping")
def test_a_blocks_weight_gradients_are_made_while_its_sum_is_on_its_way(monkeypatch):
    events, start = {0: [], 1: [], 2: []}, ActiveGroup.start

    def noting(group, *args, **kwargs):
        events[group.rank].append("start")
        pending = start(group, *args, **kwargs)
        return lambda: events[group.rank].append("wait") or pending()

    monkeypatch.setattr(ActiveGroup, "start", noting)
    monkeypatch.setattr(ActiveGroup, "events", events, raising=False)  # a replica would get a copy of the variable

    def body(group):
        model, own = sharded(Stack(), num_chunks=1), group.events[group.rank]
        for name in ("up", "down"):
            for block in model.blocks:
                getattr(block, name).weight.register_hook(lambda _, name=name: own.append(name))
        y = model(torch.randn(2, 7, 4, generator=torch.Generator().manual_seed(0), requires_grad=True))
        own.clear()
        y.sum().backward()

    run(body, 3)
    assert events[0] == ["start", "down", "up", "wait"] * 2


@pytest.mark.usefixtures("_overlapping")
def test_a_weight_that_is_replaced_inside_its_block_is_used_as_it_is_then():
    dense, x, upstream = Stack().double(), *torch.randn(2, 2, 7, 4, dtype=torch.float64)

    def halve(block, x):
        def before_up(*_):
            block.down.weight.data = block.down.weight.data / 2

        with block.up.register_forward_pre_hook(before_up):
            return block(x)

    def body(group):
        model, reference = sharded(dense), copy.deepcopy(dense)
        model(x)  # its plan is checked at the first call
        model.call = reference.call = halve
        assert_close(gradients(model, x, upstream), gradients(reference, x, upstream))

    run(body, 3)


@pytest.mark.usefixtures("_overlapping")
def test_a_backward_pass_for_some_tensors_leaves_nothing_behind():
    dense, x = Stack().double(), torch.randn(2, 7, 4, dtype=torch.float64, requires_grad=True)

    def slopes(model):
        y = model(hidden := x * 1).square().sum()
        wanted = x, model.blocks[1].down.weight, model.blocks[0].gate.weight
        return [torch.autograd.grad(y, each, retain_graph=True) for each in wanted], weakref.ref(hidden)

    def body(group):
        found, hidden = slopes(sharded(dense))
        assert_close(found, slopes(dense)[0])
        gc.collect()
        assert hidden() is None

    run(body, 3)


@pytest.mark.usefixtures("_overlapping")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_chunks_under_autocast(dtype):
    if dtype is torch.float16 and torch.__version__ < "2.2":
        pytest.skip("its CPU has no float16 products")
    dense, x, upstream = Stack(), *torch.randn(2, 2, 7, 4)
    expected = gradients(copy.deepcopy(dense), x, upstream)

    def body(group):
        found = gradients(Cast(sharded(dense)), x, upstream)
        assert_close(found[:2], expected[:2], atol=0.05, rtol=0.05)
        assert_close(list(found[2].values()), list(expected[2].values()), atol=0.05, rtol=0.05)

    class Cast(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", dtype):
                return super().forward(x)

    run(body, 3)


@pytest.mark.usefixtures("_overlapping")
@pytest.mark.parametrize("classes", [11, 900])
def test_the_output_layers_gradient_is_right_behind_its_sum(classes, monkeypatch):
    monkeypatch.setattr("poptorch_shard.nn.linear_loss.CHUNK_ELEMENTS", 1)
    hidden, weight = torch.randn(6, 4, dtype=torch.float64), torch.randn(classes, 4, dtype=torch.float64)
    target = torch.tensor([3, -100, 0, 10, 7, 7])
    leaves = [hidden.clone().requires_grad_(), weight.clone().requires_grad_()]
    d_hidden, d_weight = torch.autograd.grad(F.cross_entropy(F.linear(*leaves), target), leaves)

    def body(group):
        own = [hidden.clone().requires_grad_(), weight.chunk(3)[group.rank].clone().requires_grad_()]
        loss = ps.nn.linear_cross_entropy(*own, target, group, vocab_size=classes)
        assert_close(torch.autograd.grad(loss, own), (d_hidden, d_weight.chunk(3)[group.rank]))

    run(body, 3)


def test_chunks_grow_with_the_rows_and_the_bytes():
    like = torch.empty(0)
    shapes = [(1, 1, 4096), (255, 4096), (2, 128, 768), (4, 128, 768), (64, 1024, 768), (4096, 8)]
    assert [overlap.choose_chunks(shape, like) for shape in shapes] == [1, 1, 2, 4, 4, 1]
