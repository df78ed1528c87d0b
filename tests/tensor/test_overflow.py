"""The terms of a float16 sum may overflow where the sum does not."""

import pytest
import torch
from harness import device_for, run
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard import Mesh, Partial, Replicate, Shard, ShardTensor, shard_tensor

X, Y = torch.tensor([[300.0, -300, 1], [1, 2, 3]]), torch.tensor([[300.0], [300], [5]])
needs_half = pytest.mark.skipif(torch.__version__ < "2.2", reason="older ones have no float16 product on the CPU")


@needs_half
@pytest.mark.parametrize(
    ("grid", "left", "right"),
    [
        ([0, 1, 2], [Shard(1)], [Shard(0)]),
        ([1, 0, 2], [Shard(1, (1, 0, 2))], [Shard(0, (1, 0, 2))]),
        ([[0, 1, 2], [3, 4, 5]], [Shard(0), Shard(1)], [Replicate(), Shard(0)]),
    ],
)
def test_a_product_with_k_split(grid, left, right):
    def body(_):
        mesh = Mesh(grid)
        x, y = (shard_tensor(whole, mesh, own, "float16", requires_grad=True) for whole, own in ((X, left), (Y, right)))
        out = x @ y
        out.sum().backward()
        assert out.placements[-1] == Partial() and out.dtype == torch.float16
        return [t.full_tensor().detach() for t in (out, x.grad, y.grad)]

    expected = [t.half() for t in (X @ Y, Y.T.expand(2, 3), X.sum(0)[:, None])]
    assert_close(run(body, Mesh(grid).size()), [expected] * Mesh(grid).size(), rtol=0, atol=0)


@needs_half
def test_under_autocast():
    def body(_):
        x, y = shard_tensor(X, Mesh([0, 1, 2]), [Shard(1)]), shard_tensor(Y, Mesh([0, 1, 2]), [Shard(0)])
        with torch.autocast("cpu", torch.float16):
            return (x @ y).full_tensor()

    assert_close(run(body, 3), [(X @ Y).half()] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("use", [lambda t: t * 4, lambda t: t / 0.25, lambda t: t + t, lambda t: t - -t, torch.sum])
def test_linear_operations_on_a_partial(use):
    def body(group):
        term = torch.full((2,), [40000, -39968][group.rank], dtype=torch.float16)
        return use(ShardTensor.from_local(term, Mesh([0, 1]), [Partial()])).full_tensor()

    assert_close(run(body, 2), [use(torch.full((2,), 32, dtype=torch.float16))] * 2, rtol=0, atol=0)


def test_terms_that_fit_stay_where_they_are_and_a_real_overflow_shows():
    def body(group):
        t = ShardTensor.from_local(torch.tensor([1.0 + group.rank]).half(), Mesh([0, 1]), [Partial()])
        with ps.collectives.record() as calls:
            doubled = t * 2
        return doubled.to_local().item(), calls, (t * 60000).item()

    assert run(body, 2) == [(2, [], torch.inf), (4, [], torch.inf)]


@needs_half
@pytest.mark.parametrize("backend", ["simulator", pytest.param("simulator+cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("chunks", [1, 2])
def test_named_matmuls(backend, chunks):
    def body(group):
        x, y = (t.to(device_for(backend)).half() for t in (X, Y))
        columns, rows = x.chunk(3, 1)[group.rank], y.chunk(3)[group.rank]
        out = ps.sharded.colrowrep_sharded_matmul(columns, rows, group, chunks)
        ones = x.new_ones(2, 1).requires_grad_()
        ps.sharded.repcolcol_sharded_matmul(ones, rows.T, group, chunks).backward(columns)
        return out.cpu(), ones.grad.cpu()

    assert_close(run(body, 3, backend=backend), [[(X @ Y).half()] * 2] * 3, rtol=0, atol=0)


@needs_half
@pytest.mark.parametrize("sequence_dim", [None, 0])
@pytest.mark.parametrize("autocast", [False, True])
def test_layers(autocast, sequence_dim):
    dtype = torch.float32 if autocast else torch.float16

    def layer(kind, weight, group):
        dense = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=dtype)
        dense.weight.data.copy_(weight)
        return kind.from_dense(dense, replication_factor=group, sequence_dim=sequence_dim)

    def body(group):
        row, column = layer(ps.nn.RowParallelLinear, Y.T, group), layer(ps.nn.ColumnParallelLinear, Y, group)
        own, rows = (
            X.chunk(3, 1)[group.rank],
            slice(None) if sequence_dim is None else slice(group.rank, group.rank + 1),
        )
        x = torch.ones(2, 1, dtype=dtype)[rows].requires_grad_()
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            trained, hidden = row(own.to(dtype)), column(x)
            with torch.no_grad():
                inferred = row(own.to(dtype))
        for create_graph in (True, False):
            (grad,) = torch.autograd.grad(hidden, x, own.half(), create_graph=create_graph)
            assert_close([trained, inferred, grad], [(X @ Y)[rows].to(t) for t in (torch.half, torch.half, dtype)])

    run(body, 3)
