"""The patches of torch whose effect no other test shows."""

import copy

import pytest
import torch
from harness import run
from torch import nn
from torch.nn.functional import l1_loss
from torch.testing import assert_close

import poptorch_shard as ps


class Regression(nn.Linear):
    def forward(self, x, target, weight):
        return l1_loss(super().forward(x), target, weight=weight)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its losses take no weight")
def test_a_step_keeps_the_weight_of_an_l1_loss():
    dense = Regression(4, 2).double()
    batch = [torch.rand(6, width, dtype=torch.float64) for width in (4, 2, 2)]

    def body(_, model):
        mesh = ps.Mesh.from_shape((3, 1), ("data", "tensor"))
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), 0.1), mesh)
        return step(*batch), model.state_dict()

    results = run(body, 3, copy.deepcopy(dense))
    (loss := dense(*batch)).backward()
    torch.optim.SGD(dense.parameters(), 0.1).step()
    assert_close(results, [(loss, dense.state_dict())] * 3)
