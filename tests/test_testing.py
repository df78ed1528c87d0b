"""The assertions of `ps.testing` fail when they should, and say why."""

import pytest
import torch
from harness import run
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
        ps.testing.assert_matches_dense(make, torch.randn(2, 4), 3, {"1": Column(), "3": Row()})
    assert "replica count" not in str(raised.value)


def test_assert_replicas_agree_names_the_parameter_on_all_replicas():
    def body(group, name):
        model = ps.parallelize(build(), ps.Mesh.from_shape((2, 2), ("data", "tensor")), plan())
        ps.testing.assert_replicas_agree(model)
        model.get_parameter(name).data[0] += 1e-12 * (group.rank == 3)
        with pytest.raises(AssertionError) as raised:
            ps.testing.assert_replicas_agree(model)
        return str(raised.value).partition(". ")[0]

    assert run(body, 4, "norm.bias") == ["norm.bias differs between replicas 0 and 3"] * 4
    assert run(body, 4, "mlp.0.bias") == ["mlp.0.bias differs between replicas 1 and 3"] * 4
