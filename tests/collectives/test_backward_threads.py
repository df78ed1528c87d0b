"""Second derivatives pair the right calls only if one thread makes all nodes of the graph."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import device_for, run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard import collectives as C


def column(group, x):
    layer = ps.nn.ColumnParallelLinear(4, 7, replication_factor=group, sequence_dim=0)
    return layer(x)


WAYS = {
    "a collective": lambda group, x: C.all_gather_cross_replica(x, group),
    "a matmul": lambda group, x: ps.sharded.rowcolrow_sharded_matmul(x, torch.ones(4, 3), group),
    "a column layer": column,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_graph_made_on_another_thread_is_refused(way):
    def body(group):
        x = torch.ones(2, 4, requires_grad=True)
        loss = WAYS[way](group, x).square().sum()
        with ThreadPoolExecutor(1) as other:
            error = other.submit(torch.autograd.grad, loss, x, create_graph=True).exception(60)
            assert isinstance(error, ps.ShardError) and "set_multithreading_enabled(False)" in str(error)
            first = other.submit(torch.autograd.grad, loss, x, retain_graph=True).result(60)
        assert_close(first, torch.autograd.grad(loss, x, create_graph=True))

    run(body, 3)


@pytest.mark.parametrize(
    "backend", ["simulator", *(pytest.param(b, marks=pytest.mark.gpu) for b in ("gloo+cuda", "nccl"))]
)
def test_a_gradient_penalty_when_one_replica_has_run_more_ops(backend):
    def gradients(model, x, extra):
        x, threads = x.clone().requires_grad_(), set()
        x.register_hook(lambda _: threads.add(threading.get_ident()))
        [x * 2 for _ in range(extra)]
        y = model(x).square().sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        (y + slope.square().sum()).backward()
        return x.grad, threads

    def body(group):
        device = device_for(backend)
        layers = [each for _ in range(2) for each in (nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4))]
        model, x = nn.Sequential(*layers).to(device, torch.float64), torch.randn(5, 4, dtype=torch.float64).to(device)
        expected, _ = gradients(model, x, 0)
        ps.parallelize(model, ps.Mesh([0, 1]), {"[03]": ps.nn.Column(), "[25]": ps.nn.Row()})
        found, threads = gradients(model, x, 400 * (group.rank == 0))
        assert_close(found, expected)
        assert threads == {threading.get_ident()}

    run(body, 2, backend=backend)
