"""In a PopTorch trace, each function in ShardTensor's table matches dense torch or is refused by name."""

import re

import pytest
import torch
from harness import poptorch_for
from rule_cases import CASES
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard import Replicate, Shard, ShardTensor


def tensors_in(result):
    if isinstance(result, (tuple, list)):
        return [x for each in result for x in tensors_in(each)]
    return [result] if isinstance(result, (torch.Tensor, ShardTensor)) else []


class Program(nn.Module):
    """A case's results and a random mix of them. On a mesh, each operand is split along a dim that divides evenly."""

    def __init__(self, case, wholes, mesh=None):
        super().__init__()
        self.fn, self.mesh, self.wholes = case.fn, mesh, nn.ParameterList([x.clone() for x in wholes])

    def split(self, whole):
        t = ShardTensor.from_local(whole, self.mesh, [Replicate()])
        dims = [dim for dim, size in enumerate(whole.shape) if size and size % self.mesh.size() == 0]
        return t.redistribute([Shard(dims[0])]) if dims else t

    def forward(self):
        results = tensors_in(self.fn(*(x if self.mesh is None else self.split(x) for x in self.wholes)))
        results = [x.full_tensor() if isinstance(x, ShardTensor) else x for x in results]
        generator, loss = torch.Generator().manual_seed(1), sum(x.sum() * 0 for x in self.wholes)
        for x in results:
            loss = loss + (x * torch.randn(x.shape, generator=generator, device="cpu").to(x.device)).sum()
        return results, loss


def works(name, replicas):
    """Whether the case runs. If it does it must match dense, and if not the error must say where."""
    wholes, mesh = [torch.randn(shape) for shape in CASES[name].shapes], ps.Mesh(range(replicas), device_type="ipu")
    dense, model = Program(CASES[name], wholes), Program(CASES[name], wholes, mesh)
    with poptorch_for("double"):
        try:
            results, _ = ps.inference_model(model, mesh)()
        except ps.ShardError as error:
            assert re.search("IPU|PopART", str(error))
            return False
        ps.training_model(model, torch.optim.SGD(model.parameters(), lr=1.0), mesh)()
    expected, loss = dense()
    assert_close(results, expected, check_dtype=False, equal_nan=True)
    gradients = torch.autograd.grad(loss, list(dense.wholes))
    assert_close(list(model.wholes), [x - gradient for x, gradient in zip(wholes, gradients)])
    return True


@pytest.mark.parametrize("name", ["gelu", "arithmetic", "softmax", "linear", "ones_like", "sum", "permute"])
def test_what_the_manual_promises_works(name):
    assert works(name, 3)


@pytest.mark.parametrize("name", ["conv2d", "view", "roll", "topk"])
def test_what_it_excludes_is_refused(name):
    assert not works(name, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "copies"])  # PopTorch itself refuses its `cpu()`
def test_every_rule_works_or_is_refused(name):
    for replicas in (2, 3):  # which split different dims
        works(name, replicas)
