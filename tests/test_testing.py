"""The assertions of `ps.testing` fail when they should, and say why."""

import contextlib

import pytest
import torch
from harness import run, unchecked
from torch import nn
from toy_model import build, plan

import poptorch_shard as ps
from poptorch_shard.nn import Column, Row


def twice(module, mesh):
    module.register_forward_hook(lambda _, __, out: ps.collectives.all_reduce_cross_replica_sum(out, mesh, True))
    return module


def test_assert_matches_dense_names_what_differs():
    def make():
        return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 7), nn.Softmax(-1), nn.Linear(7, 2))

    with pytest.raises(AssertionError, match="the gradient of 0.weight differs.*3 times.*off by the replica count"):
        ps.testing.assert_matches_dense(make, torch.randn(2, 4), 3, {"0": twice})
    with pytest.raises(AssertionError, match="output differs") as raised:
        ps.testing.assert_matches_dense(make, torch.randn(2, 4), 3, unchecked({"1": Column(), "3": Row()}))
    assert "replica count" not in str(raised.value)


def test_assert_replicas_agree_names_the_parameter_on_all_replicas():
    def body(group, name):
        model = ps.parallelize(build(), ps.Mesh.from_shape((2, 2), ("data", "tensor")), plan())
        ps.testing.assert_replicas_agree(model)
        ps.to_local(model.get_parameter(name)).data[0] += 1e-12 * (group.rank == 3)
        with pytest.raises(AssertionError) as raised:
            ps.testing.assert_replicas_agree(model)
        return str(raised.value).partition(". ")[0]

    assert run(body, 4, "norm.bias") == ["norm.bias differs between replicas 0 and 3"] * 4
    assert run(body, 4, "mlp.0.bias") == ["mlp.0.bias differs between replicas 1 and 3"] * 4


class Branched(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.up, self.down, self.side, self.context = nn.Linear(4, 7), nn.Linear(7, 4), nn.Linear(4, 4), context
        self.attention = nn.MultiheadAttention(4, 2, dropout=0.5)

    def forward(self, x):
        x = nn.functional.scaled_dot_product_attention(x, x, self.attention(x, x, x)[0], None, 0.5 * self.training)
        hidden = torch.dropout(self.up(x), 0.5, self.training)
        with self.context():
            side = nn.functional.dropout(self.side(x), training=self.training)
        return self.down(hidden) + side


def test_training_mode_shows_dropout_that_needs_the_shared_stream():
    def check(context, **options):
        plan = {"up": ps.nn.Column(), "down": ps.nn.Row()}
        ps.testing.assert_matches_dense(lambda: Branched(context), torch.randn(3, 5, 4), 3, plan, **options)

    check(contextlib.nullcontext)
    check(ps.nn.shared_random, training=True)
    with pytest.raises(AssertionError, match="with dropout on, output differs between replicas 0 and 1.*shared_random"):
        check(contextlib.nullcontext, training=True)


def test_a_data_axis_shows_a_wrong_loss_weight():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x)[mask].square().mean()

    def check(**options):
        inputs = torch.randn(3, 5, 4), torch.arange(5) < torch.tensor([[5], [4], [1]])
        ps.testing.assert_matches_dense(lambda: Masked(4, 2), inputs, 1, {}, data_replicas=2, **options)

    check(), check(loss_weight=lambda x, mask: mask.sum())
    with pytest.raises(AssertionError, match="output differs from the dense model's"):
        check(loss_weight=lambda x, mask: len(x))


def test_noise_cannot_be_compared_on_a_data_axis():
    class Noisy(nn.Linear):
        def forward(self, x):
            return (super().forward(x) + self.training * torch.randn_like(x)).mean()

    with pytest.raises(ps.ShardError, match="calls randn_like"):
        ps.testing.assert_matches_dense(lambda: Noisy(3, 3), torch.randn(4, 3), 1, {}, training=True, data_replicas=2)
