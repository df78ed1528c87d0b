"""Compiled code reads the globals that eager code does: the replica's own, of this run."""

import types

import pytest
import torch
import torch.nn.functional as F
from harness import python, run
from torch import nn

import poptorch_shard as ps

pytestmark = pytest.mark.slow

SCRIPT_WITH_GLOBALS = """
import functools, sys, torch, torch.nn.functional as F, poptorch_shard as ps

scale, weight = 2.0, torch.ones(3, requires_grad=True)

class Activation(torch.nn.Module):
    def forward(self, x):
        return F.relu(x) * scale

class Caller(torch.nn.Module):
    def forward(self, x):
        return self.function(x)

def weigh(x):
    return x * weight

def rescale(value):
    global scale
    scale = value

def body(group):
    compile = functools.partial(torch.compile, backend="aot_eager", fullgraph=ps.collectives.compat.CAN_COMPILE)
    x, caller = torch.ones(3), Caller()
    caller.function = weigh
    compile(torch.nn.Sequential(caller))(x * (group.rank + 1)).sum().backward()
    model = compile(torch.nn.Sequential(Activation()))
    before = model(x)[0].item()
    rescale(5.0)
    return weight.grad[0].item(), before, model(x)[0].item(), __name__.partition(".")[0]

with ps.ReplicaPool(3, backend=sys.argv[1]) as pool:
    for scale in (2.0, 3.0):
        results = pool.run(body)
        assert results == [(rank + 1, scale, 5, "__main__") for rank in range(3)], results
assert weight.grad is None
"""


@pytest.mark.parametrize("backend", ["simulator", "shm"])
def test_compiled_code_reads_the_replicas_own_globals(backend):
    done = python("-c", SCRIPT_WITH_GLOBALS, backend)
    assert done.returncode == 0, done.stderr


def test_a_model_kept_on_the_group_is_compiled_once():
    class Activation(nn.Module):
        def forward(self, x):
            return F.relu(x)

    class Batch(types.SimpleNamespace):
        pass

    def build(group):
        graphs = group.graphs = []
        group.model = torch.compile(nn.Sequential(Activation()), backend=lambda graph, _: graphs.append(graph) or graph)

    def step(group, batch):
        return group.model(batch.x).tolist(), len(group.graphs)

    with ps.ReplicaPool(1, backend="shm") as pool:
        pool.run(build)
        for value in (1.0, 2.0, 3.0):
            assert pool.run(step, Batch(x=torch.tensor([value, -value]))) == [([value, 0.0], 1)]


@pytest.mark.skipif(not ps.collectives.compat.CAN_COMPILE, reason="an older torch cannot pickle it")
def test_a_function_that_is_compiled_already_is_compiled_on_the_replicas():
    @torch.compile(backend="aot_eager")
    def doubled(x):
        return 2 * x if torch.compiler.is_compiling() else x

    assert run(lambda group: doubled(torch.ones(1)).item(), 2, backend="shm") == [2, 2]
