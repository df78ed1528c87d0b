"""Under a found plan, calling a part of the model gives the dense values, or raises."""

import copy
from collections import OrderedDict
from functools import partial

import pytest
import torch
from harness import run
from own_models import noise, seeded
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps
from poptorch_shard.collectives import record
from poptorch_shard.collectives.compat import CAN_COMPILE
from poptorch_shard.nn.forwards import forward_set_on

X = noise(2, 4, 4).double()


class Autoencoder(nn.Module):
    """Its only pair joins the encoder to the decoder."""

    def __init__(self, layer=nn.Linear, between=nn.Tanh):
        super().__init__()
        self.encoder, self.decoder = nn.Sequential(layer(4, 7), between()), nn.Sequential(layer(7, 4))
        self.double()

    def forward(self, x):
        return self.decoder(self.encoder(x))


def convolution(inputs, outputs):
    return nn.Conv1d(inputs, outputs, 1)


def shard(dense, **options):
    model = ps.parallelize(copy.deepcopy(dense), ps.Mesh([0, 1, 2]), example_inputs=X, **options)
    assert len(ps.to_local(model.encoder[0].weight)) < 7
    return model


ENCODE = {
    "a child": lambda model, x: model.encoder(x),
    "a slice": lambda model, x: model.encoder[:1](x),
    "checkpointed": lambda model, x: checkpoint(model.encoder, x, use_reentrant=False),
    "reentrant": lambda model, x: checkpoint(model.encoder, x, use_reentrant=True),
}


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("layer", [nn.Linear, convolution])
@pytest.mark.parametrize("how", ENCODE)
def test_parts_take_and_give_all_features(how, layer, sequence_parallel):
    def train(model):
        seen = []
        model.encoder[0].register_forward_hook(lambda *call: seen.append(call[2].detach()))
        whole = model(x := X.clone().requires_grad_())
        code = ENCODE[how](model, x)
        outputs = whole, code, model.decoder(code)
        sum((each * noise(*each.shape)).sum() for each in outputs).backward()
        grads = [p.grad for p in (x, *model.parameters())]
        return [each.detach().clone() for each in outputs], seen[:2], grads

    dense = seeded(lambda: Autoencoder(layer))
    expected = train(copy.deepcopy(dense))
    run(lambda _: assert_close(train(shard(dense, sequence_parallel=sequence_parallel)), expected), 3)


def test_dropout_after_a_part_has_one_mask():
    dense = seeded(lambda: Autoencoder(between=nn.Dropout))
    first, *others = run(lambda _: shard(dense).encoder(X).detach(), 3)
    assert_close(others, [first] * 2)
    assert (first == 0).any()


def test_the_whole_call_gathers_nothing_however_it_is_made():
    def body(_):
        model = shard(seeded(Autoencoder))
        model(X)
        with pytest.raises(ps.ShardError):
            model(X[..., :3])
        with record() as calls:
            copy.deepcopy(model).forward(X)
        return [call.op for call in calls], model.encoder(X).shape

    assert run(body, 3) == [(["all_reduce"], (2, 4, 7))] * 3


def test_a_block_that_the_model_calls_by_another_method_keeps_its_shares():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Autoencoder()
            self.encoder = self.inner.encoder

        def forward(self, x):
            return self.inner.decoder(self.inner.encoder(self.inner(x)))

    def body(_):
        (model := shard(dense := seeded(Outer)))(X)
        with record() as calls:
            assert_close(model(X), dense(X))
            assert_close(model.inner(X), dense.inner(X))
        assert_close(model.encoder(X), dense.encoder(X))
        return [call.op for call in calls if call.op != "broadcast"]

    assert run(body, 3) == [["all_reduce"] * 3] * 3


def test_only_a_forward_of_the_users_counts_as_a_replacement():
    def body(_):
        dense = seeded(Autoencoder)
        assert forward_set_on(shard(dense)) is None
        dense.forward = partial(lambda model, x: Autoencoder.forward(model, x) + 1, dense)
        model = shard(dense)
        assert forward_set_on(model).args == (model,)
        assert_close(model(X), dense(X))

    run(body, 3)


def test_a_part_whose_own_tensors_are_split_is_refused():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(noise(7))

        def forward(self, x):
            return x * self.gain

    def body(_):
        model = shard(dense := seeded(lambda: Autoencoder(between=Scale)))
        with pytest.raises(ps.ShardError, match=r"encoder.0 was called outside the forward of the model.*find_plan"):
            model.encoder(X)
        assert_close(model(X), dense(X))
        by_hand = shard(dense, plan=ps.find_plan(dense, X))
        assert_close(by_hand.decoder(by_hand.encoder(X)), dense(X))

    run(body, 3)


@pytest.mark.slow
@pytest.mark.skipif(not CAN_COMPILE, reason="needs torch 2.13")
@pytest.mark.parametrize("part", ["the model", "a sequential", "the encoder", "with a break"])
def test_the_whole_call_keeps_its_shares_when_it_is_compiled(part):
    class Breaking(nn.Module):
        forward = torch.compiler.disable(lambda _, x: x.tanh())

    def body(_):
        graphs, dense = [], seeded(lambda: Autoencoder(between=Breaking if part == "with a break" else nn.Tanh))
        compile = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph.forward)
        model = shard(nn.Sequential(OrderedDict(dense.named_children())) if part == "a sequential" else dense)
        if part == "the encoder":
            model.encoder = compile(model.encoder)
        else:
            model = compile(model, fullgraph=part != "with a break")
        model(X)
        assert graphs if part == "with a break" else len(graphs) == 1 and "tanh" in graphs[0].code
        with record() as calls:
            assert_close(model(X), dense(X))
        return [call.op for call in calls if call.op in ("all_reduce", "all_gather")]

    assert run(body, 3, backend="shm") == [["all_reduce"]] * 3


@pytest.mark.slow
@pytest.mark.skipif(not CAN_COMPILE, reason="needs torch 2.13")
def test_blocks_that_are_compiled_one_by_one_share_a_graph():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4)).double()

        def forward(self, x):
            return x + self.mlp(x)

    def body(_):
        graphs, dense = [], seeded(lambda: nn.Sequential(Block(), Block(), Block()))
        model = ps.parallelize(copy.deepcopy(dense), ps.Mesh([0, 1, 2]), example_inputs=X)
        backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
        for block in model:
            block.compile(backend=backend, fullgraph=True)
        assert_close(model(x := X.clone().requires_grad_()), dense(x))
        return len(graphs)

    assert run(body, 3, backend="shm") == [1] * 3
