"""Sharded layers against their dense forms."""

import copy
import pickle

import pytest
import torch
from harness import CPU_BACKENDS, run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.nn import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding


def against_dense(make_dense, make_sharded, x, replicas):
    """Both are built from one seed, which must give them the same weights."""
    ps.testing.assert_matches_dense(
        lambda: make_sharded(ps.collectives.world()) if ps.collectives.world().size > 1 else make_dense(),
        x,
        replicas,
    )


class Gated(nn.Module):
    """Fused sections of unequal width, and heads."""

    def __init__(self, up, down):
        super().__init__()
        self.up, self.down = up, down

    def forward(self, x):
        both = self.up(x)
        heads = both.shape[-1] // 6
        gate, value = both.split([2 * heads, 4 * heads], -1)
        return self.down(
            (gate.unflatten(-1, (heads, 2)).sum(-1, True).sigmoid() * value.unflatten(-1, (heads, 4))).flatten(-2)
        )


@pytest.mark.parametrize("shape", [(2, 3, 5), (5,)])
@pytest.mark.parametrize("replicas", [2, 3, 6])
def test_column_then_row_with_units_sections_and_empty_shards(replicas, shape):
    def sharded(group):
        up = ColumnParallelLinear(5, 24, replication_factor=group, unit=(2, 4), sections=(8, 16))
        return Gated(up, RowParallelLinear(16, 7, replication_factor=group.size, unit=4))

    against_dense(lambda: Gated(nn.Linear(5, 24), nn.Linear(16, 7)), sharded, torch.randn(shape), replicas)


@pytest.mark.parametrize("bias", [True, False])
def test_gathered_output_and_replicated_input(bias):
    def sharded(group):
        up = ColumnParallelLinear(5, 11, bias, replication_factor=group, sections=(4, 2, 5), gather_output=True)
        down = RowParallelLinear(11, 4, bias, replication_factor=group, input_is_sharded=False)
        return nn.Sequential(up, nn.Softmax(-1), down)

    dense = lambda: nn.Sequential(nn.Linear(5, 11, bias), nn.Softmax(-1), nn.Linear(11, 4, bias))  # noqa: E731
    against_dense(dense, sharded, torch.randn(2, 5), 3)


@pytest.mark.parametrize("padding_idx", [None, 3, -1])
@pytest.mark.parametrize("replicas", [3, 4])
def test_embedding(replicas, padding_idx):
    against_dense(
        lambda: nn.Embedding(5, 4, padding_idx),
        lambda group: VocabParallelEmbedding(5, 4, padding_idx, replication_factor=group),
        torch.tensor([[0, 3, 4], [4, 1, 3]]),
        replicas,
    )


@pytest.mark.parametrize(("length", "dim"), [(6, 1), (5, -2), (2, 1), (4, 0)])
def test_sequence_parallelism(length, dim):
    def sharded(group):
        options = {"replication_factor": group, "sequence_dim": dim}
        return nn.Sequential(
            VocabParallelEmbedding(9, 4, **options),
            ColumnParallelLinear(4, 7, **options),
            RowParallelLinear(7, 5, **options),
            ps.nn.sum_gradients(nn.LayerNorm(5), group),
            ColumnParallelLinear(5, 8, gather_output=True, **options),
        )

    def dense():
        return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 7), nn.Linear(7, 5), nn.LayerNorm(5), nn.Linear(5, 8))

    against_dense(dense, sharded, torch.randint(9, (4, length)), 3)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_row_layer_adds_its_bias_once(backend):
    def body(group):
        layer = RowParallelLinear(4, 2, replication_factor=2)
        layer.load_state_dict({"weight": torch.ones(2, 4), "bias": torch.tensor([100.0, 200.0])})
        out = layer(torch.tensor([[1.0, 2.0]]) + 2 * group.rank)
        out.sum().backward()
        return out.tolist(), layer.bias.grad.tolist()

    assert run(body, 2, backend=backend) == [([[110, 210]], [1, 1])] * 2


def test_sections_are_split_one_by_one():
    def body(_):
        model = nn.Sequential(nn.Linear(1, 12, bias=False))
        model[0].weight.data = torch.arange(12.0)[:, None]
        ps.parallelize(model, ps.Mesh([0, 1]), {"0": ps.nn.Column(sections=(4, 4, 4))})
        return model[0].weight.to_local().flatten().tolist(), ps.full_state_dict(model)["0.weight"].flatten().tolist()

    assert run(body, 2) == [([0, 1, 4, 5, 8, 9], list(range(12))), ([2, 3, 6, 7, 10, 11], list(range(12)))]


def test_a_sequence_parallel_norm_sums_its_gradients():
    def body(group):
        norm = ps.nn.sum_gradients(nn.LayerNorm(2, eps=0), group)
        norm = pickle.loads(pickle.dumps(copy.deepcopy(norm)))
        norm(torch.tensor([[[0.0, 2], [1, 3]], [[0, 4], [5, 1]]])[group.rank]).sum().backward()
        return norm.weight.grad, norm.bias.grad

    assert_close(run(body, 2), [(torch.tensor([-2.0, 2]), torch.tensor([4.0, 4]))] * 2)


def test_layers_follow_autocast_and_compile():
    def body(group):
        model = nn.Sequential(
            ColumnParallelLinear(4, 7, replication_factor=3), nn.Tanh(), RowParallelLinear(7, 5, replication_factor=3)
        )
        x = torch.randn(2, 4, requires_grad=True)
        compiled, plain = (
            torch.autograd.grad(m(x).sum(), [x, *model.parameters()])
            for m in (torch.compile(model, backend="aot_eager"), model)
        )
        assert_close(compiled, plain)
        with torch.autocast("cpu", torch.bfloat16):
            out = model(x)
        out.sum().backward()
        return out.dtype, {p.grad.dtype for p in model.parameters()}

    assert run(body, 3) == [(torch.bfloat16, {torch.float32})] * 3


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(7))

    def forward(self, x):
        return x * self.scale


def shard_scale(module, mesh):
    ps.nn.shard_parameter(module, "scale", mesh, ps.Shard(0, (3, 2, 2)))
    return module


def test_a_users_own_layer_joins_in():
    plan = {"0": ps.nn.Column(), "1": shard_scale, "2": ps.nn.Row()}
    ps.testing.assert_matches_dense(
        lambda: nn.Sequential(nn.Linear(4, 7), Scale(), nn.Linear(7, 2)), torch.randn(3, 4), 3, plan
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda g: ColumnParallelLinear(4, 10, replication_factor=g, unit=4), "10 features are no whole number"),
        (lambda g: ColumnParallelLinear(4, 10, replication_factor=g, sections=(4, 4)), "must add up to the 10"),
        (lambda g: ColumnParallelLinear(4, 10, replication_factor=2), "does not fit the 3"),
        (lambda g: RowParallelLinear(6, 2, replication_factor=g)(torch.ones(6)), "last dim of 2.*input_is_sharded"),
        (lambda g: RowParallelLinear(6, 2, replication_factor=g, sequence_dim=-1)(torch.ones(2)), "feature dim"),
        (lambda g: VocabParallelEmbedding(5, 2, replication_factor=g)(torch.tensor([5])), "token id 5.*0 to 4"),
        (lambda g: VocabParallelEmbedding(5, 2, replication_factor=g)(torch.tensor([-1])), "token id -1"),
        (lambda g: VocabParallelEmbedding(5, 2, 5, replication_factor=g), "padding_idx=5"),
        (lambda g: ps.nn.shard_parameter(Scale(), "weight", g, ps.Shard(0)), "no parameter 'weight'"),
        (lambda g: ps.nn.shard_parameter(Scale(), "scale", g, ps.Partial()), "sum_gradients"),
        (lambda g: shard_scale(shard_scale(Scale(), g), g), "already sharded"),
    ],
)
def test_bad_input_raises_on_every_replica(call, words):
    def body(group):
        with pytest.raises(ps.ShardError, match=words):
            call(group)

    run(body, 3)


def test_shard_parameter_keeps_ties_and_stops_an_earlier_optimizer():
    def body(group):
        first, second, third = Scale(), Scale(), Scale()
        second.scale = third.scale = first.scale
        early = torch.optim.Rprop(first.parameters())
        assert shard_scale(first, group).scale is shard_scale(second, group).scale
        with pytest.raises(ps.ShardError, match="are tied"):
            ps.nn.shard_parameter(third, "scale", group, ps.Shard(0))
        with pytest.raises(ps.ShardError, match="scale as it was before it was sharded"):
            ps.training_model(first, early, ps.Mesh([0, 1, 2]))

    run(body, 3)


def test_the_two_default_roundings():
    """Features are split as evenly as they can be. `Shard` and vocabularies are split as `torch.chunk` does."""

    def body(group):
        mesh = ps.Mesh([0, 1, 2])
        model = nn.Sequential(nn.Linear(1, 7), nn.Linear(7, 1), nn.Linear(1, 7), nn.Embedding(7, 1))
        ps.parallelize(model, mesh, {"0": ps.nn.Column(), "1": ps.nn.Row(), "[23]": ps.nn.Vocab()})
        even = [ColumnParallelLinear(1, 7, replication_factor=3), RowParallelLinear(7, 1, replication_factor=3)]
        chunked = [VocabParallelEmbedding(7, 1, replication_factor=3), *model[2:]]
        block = ps.shard_tensor(torch.ones(7), mesh, [ps.Shard(0)]).to_local()
        return (
            {layer.weight.to_local().numel() for layer in (*even, *model[:2])},
            {len(block), *(layer.weight.to_local().numel() for layer in chunked)},
        )

    even, chunked = zip(*run(body, 3))
    assert even == ({3}, {2}, {2}) and chunked == ({3}, {3}, {1})


def test_from_dense_takes_the_constructors_options_and_draws_no_numbers():
    def dense():
        return nn.Sequential(nn.Embedding(5, 4, padding_idx=1), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3, bias=False))

    def sharded(group):
        embedding, up, tanh, down = dense()
        state = torch.get_rng_state()
        layers = nn.Sequential(
            VocabParallelEmbedding.from_dense(embedding, replication_factor=group),
            ColumnParallelLinear.from_dense(up, replication_factor=group, unit=2),
            tanh,
            RowParallelLinear.from_dense(down, replication_factor=group, unit=2),
        )
        assert torch.equal(state, torch.get_rng_state()) and layers[1].shares.sizes == (4, 2, 2)
        return layers

    against_dense(dense, sharded, torch.tensor([[0, 1, 4], [3, 2, 1]]), 3)
