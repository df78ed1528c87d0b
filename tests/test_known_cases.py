"""Inputs of kinds that have broken other sharding libraries, with their exact results."""

import gc
import os

import pytest
import torch
from harness import CHECKED_BACKENDS, CPU_BACKENDS, run
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps
from poptorch_shard import collectives as C
from poptorch_shard import sharded

every_backend = pytest.mark.parametrize("backend", CPU_BACKENDS)


def gradient(backend, x_of, loss_of):
    def body(group):
        x = torch.as_tensor(x_of(group.rank), dtype=torch.float32).requires_grad_()
        loss_of(x, group.rank).backward()
        return x.grad.tolist()

    return run(body, 2, backend=backend)


@every_backend
def test_a_replicated_loss_counts_once(backend):
    assert gradient(backend, lambda r: [r + 1], lambda x, r: C.all_reduce_cross_replica_sum(x, 2) ** 2) == [[6], [6]]


@every_backend
def test_the_two_gathers_differ_in_backward(backend):
    x_of = [[1, 2], [3, 4]].__getitem__
    assert gradient(backend, x_of, lambda x, r: (r + 1) * C.all_gather_cross_replica(x, 2).sum()) == [[3, 3]] * 2
    identical = C.all_gather_cross_replica_identical_grads_in
    assert gradient(backend, x_of, lambda x, r: identical(x, 2).sum()) == [[1, 1]] * 2


@every_backend
def test_a_strided_incoming_gradient(backend):
    def loss(x, rank):
        return (C.all_gather_cross_replica(x, 2, dim=0).T * torch.arange(12).view(3, 4)).sum()

    assert gradient(backend, lambda r: torch.ones(2, 3), loss) == [
        [[0, 8, 16], [2, 10, 18]],
        [[4, 12, 20], [6, 14, 22]],
    ]


@every_backend
def test_src_is_a_position(backend):
    def body(group):
        return C.broadcast_cross_replica(torch.tensor([group.rank]), C.new_group([0, 1], [2, 3]), src=0).item()

    assert run(body, 4, backend=backend) == [0, 0, 2, 2]


@every_backend
def test_all_reduce_of_a_strided_view(backend):
    def body(group):
        x = torch.arange(6.0) + 10 * group.rank
        return C.all_reduce_cross_replica_sum(x[::2], 2).tolist(), (x - 10 * group.rank).tolist()

    assert run(body, 2, backend=backend) == [([10, 14, 18], list(range(6)))] * 2


SUM, GATHER, SCATTER = C.all_reduce_cross_replica_sum, C.all_gather_cross_replica, C.reduce_scatter_cross_replica_sum
DISAGREEMENTS = {
    "size": ((SUM, torch.ones(4), "(4,)"), (SUM, torch.ones(5), "(5,)")),
    "shape": ((SUM, torch.ones(2, 3), "(2, 3)"), (SUM, torch.ones(3, 2), "(3, 2)")),
    "dtype": ((SUM, torch.ones(4), "float32"), (SUM, torch.ones(4, dtype=torch.int32), "int32")),
    "operation": ((SUM, torch.ones(4), "all_reduce"), (GATHER, torch.ones(4), "all_gather")),
    "empty": ((GATHER, torch.ones(0), "(0,)"), (GATHER, torch.ones(4), "(4,)")),
    "large": ((SUM, torch.ones(4), "(4,)"), (SUM, torch.ones(1).expand(10**6), "(1000000,)")),
    "one side invalid": ((SCATTER, torch.ones(2), "(2,)"), (SCATTER, torch.ones(3), "(3,)")),
}


@pytest.mark.parametrize("kind", DISAGREEMENTS)
@pytest.mark.parametrize("backend", CHECKED_BACKENDS)
def test_disagreement_raises_on_every_replica_and_leaves_the_group_usable(backend, kind):
    def body(group):
        function, x, _ = DISAGREEMENTS[kind][group.rank]
        with pytest.raises(ps.ReplicaMismatchError) as raised:
            function(x, 2)
        return str(raised.value), SUM(torch.tensor(1), 2).item()

    for message, total in run(body, 2, backend=backend):
        assert all(side in message for _, _, side in DISAGREEMENTS[kind])
        assert total == 2


def test_a_tensor_larger_than_the_arena():
    def body(group):
        arenas = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        size = max(os.stat(fd).st_size for fd in arenas if "memfd:poptorch_shard" in os.path.realpath(fd))
        return SUM(torch.ones(2 << 20), 2).unique().tolist(), size < 8 << 20

    assert run(body, 2, backend="shm") == [([2], True)] * 2


@every_backend
def test_bfloat16_adds_in_float32(backend):
    def body(group):
        return SUM(torch.tensor(1 if group.rank else 256, dtype=torch.bfloat16), 5).item()

    assert ps.run_replicas(body, 5, backend=backend) == [260] * 5


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("backend", ["simulator", "shm"])
def test_all_to_all_eager_and_compiled(backend, compiled):
    def body(group):
        def forward(x):
            C.all_reduce_cross_replica_sum(x, 2)  # unused, but it must still run
            y = C.all_to_all_single_cross_replica(x * 1, 2)
            return y, (y**2).sum()

        x = (torch.tensor([0.0, 1.0]) + 10 * group.rank).requires_grad_()
        with C.record() as calls:
            y, loss = (torch.compile(forward, backend="aot_eager") if compiled else forward)(x)
            loss.backward()
        assert [call.op for call in calls] == ["all_reduce", "all_to_all", "all_to_all"]
        return y.tolist(), x.grad.tolist()

    assert run(body, 2, backend=backend) == [([0, 10], [0, 2]), ([1, 11], [20, 22])]


@pytest.mark.parametrize(("m", "k", "n", "chunks"), [(2, 5, 6, 1), (6, 5, 2, 2), (4, 5, 6, 5), (2, 1, 2, 3)])
@every_backend
def test_rowcolrow_squeezes_no_dim(backend, m, k, n, chunks):
    x, y = torch.randn(m, k, dtype=torch.float64), torch.randn(k, n, dtype=torch.float64)

    def body(g):
        return sharded.rowcolrow_sharded_matmul(x.chunk(2)[g.rank], y.chunk(2, 1)[g.rank], 2, chunks)

    assert_close(run(body, 2, backend=backend), (x @ y).chunk(2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_matches_and_does_not_leak(reentrant):
    def body(group):
        x = torch.randn(5, 8, requires_grad=True)
        up, down = (w.clone().requires_grad_() for w in torch.randn(2, 2, 8, 8)[group.rank])
        live = []

        def mlp(x):
            return sharded.colrowrep_sharded_matmul(sharded.repcolcol_sharded_matmul(x, up, 2).tanh(), down, 2)

        plain = torch.autograd.grad(mlp(x).square().sum(), [x, up, down])
        for step in range(1, 21):
            x.grad = up.grad = down.grad = None
            checkpoint(mlp, x, use_reentrant=reentrant).square().sum().backward()
            assert_close([x.grad, up.grad, down.grad], list(plain), rtol=0, atol=0)
            if step in (2, 20):
                gc.collect()
                live.append(sum(t.numel() * t.element_size() for t in gc.get_objects() if type(t) is torch.Tensor))
        return live

    assert all(early == late for early, late in run(body, 2, backend="shm"))


@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize("layout", ["rowcolrow", "repcolcol", "colrowrep"])
@every_backend
def test_autocast_gives_dense_dtypes(backend, layout, chunks):
    x, y, dy = (torch.randint(-3, 4, shape).float() for shape in [(4, 6), (6, 8), (4, 8)])  # exact in bfloat16

    def cut(t, kind, rank):
        return t if kind == "rep" else t.chunk(2, -2 if kind == "row" else -1)[rank]

    def body(g):
        a, b = cut(x, layout[:3], g.rank).clone().requires_grad_(), cut(y, layout[3:6], g.rank).clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            out = sharded.sharded_matmul(a, b, 2, layout, chunks)
        out.backward(cut(dy, layout[6:], g.rank).bfloat16())
        return out.detach(), a.grad, b.grad

    whole = [((x @ y).bfloat16(), layout[6:]), (dy @ y.T, layout[:3]), (x.T @ dy, layout[3:6])]
    assert_close(run(body, 2, backend=backend), [[cut(*pair, r) for pair in whole] for r in range(2)], rtol=0, atol=0)
