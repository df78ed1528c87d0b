"""`parallelize` leaves a model as it was, also when moving it to its device fails halfway."""

import copy

import pytest
import torch
from harness import run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps


class TooLarge(nn.Linear):
    def _apply(self, *_):
        raise MemoryError("the device is full")


class Moving(nn.Sequential):
    def to(self, device):
        # Another dtype stands in for a GPU: torch changes the parameters in place for both.
        return super().to(torch.float16 if device == "cpu" else device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_failed_move_is_undone(device):
    def tensors(model):
        return [*model.state_dict().values(), *(parameter.grad for parameter in model.parameters())]

    def body(group):
        torch.manual_seed(group.rank)
        model = Moving(nn.BatchNorm1d(4), nn.Linear(4, 7), nn.Linear(7, 5), TooLarge(5, 2))
        model(torch.randn(3, 4)).backward(torch.randn(3, 2))
        before, parameters = copy.deepcopy(tensors(model)), list(model.parameters())
        with pytest.raises(MemoryError):
            ps.parallelize(model, ps.Mesh([0, 1, 2], device_type=device), {"1": ps.nn.Column(), "2": ps.nn.Row()})
        assert_close(tensors(model), before, rtol=0, atol=0)
        assert list(map(id, model.parameters())) == list(map(id, parameters))

    run(body, 3)
