"""Values and gradients of every collective on every back end, against plain tensors."""

from typing import Callable, NamedTuple

import pytest
import torch
from harness import CPU_BACKENDS, HOSTS, IPUS, SDK, SLOW_GLOO, SLOW_SHM, device_for, differentiate, dtype_for, run
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard import collectives as C


class Case(NamedTuple):
    """`dense` maps the members' inputs to their outputs. A replicated tensor counts once in the loss."""

    call: Callable
    dense: Callable
    shape: Callable  # of (members, position)
    replicated_in: bool = False
    replicated_out: bool = False


def sizes(n):
    return (3, 0, 2, 1, 4, 2)[:n]


def same(xs, value):
    return [value] * len(xs)


def all_to_all(split, concat):
    return Case(
        lambda x, g: C.all_to_all_single_cross_replica(x, g, split_dim=split, concat_dim=concat),
        lambda xs: [torch.cat([x.chunk(len(xs), split)[r] for x in xs], concat) for r in range(len(xs))],
        lambda n, r: (2 * n, 5, n),
    )


def joins(name, function, **kind):
    return {
        name: Case(function, lambda xs: same(xs, torch.stack(xs)), lambda n, r: (2, 5), **kind),
        f"{name} 0-d": Case(function, lambda xs: same(xs, torch.stack(xs)), lambda n, r: (), **kind),
        f"{name} dim": Case(
            lambda x, g: function(x, g, dim=-2), lambda xs: same(xs, torch.cat(xs, 1)), lambda n, r: (4, 2, 5), **kind
        ),
        f"{name} uneven": Case(
            lambda x, g: function(x, g, dim=1, sizes=sizes(g.size)),
            lambda xs: same(xs, torch.cat(xs, 1)),
            lambda n, r: (2, sizes(n)[r], 5),
            **kind,
        ),
        f"{name} empty": Case(function, lambda xs: same(xs, torch.stack(xs)), lambda n, r: (0, 5), **kind),
    }


def splits(name, function, whole, **kind):
    return {
        name: Case(function, lambda xs: whole(xs).unbind(), lambda n, r: (n, 2, 5), **kind),
        f"{name} 0-d": Case(function, lambda xs: whole(xs).unbind(), lambda n, r: (n,), **kind),
        f"{name} dim": Case(
            lambda x, g: function(x, g, dim=-1),
            lambda xs: whole(xs).chunk(len(xs), -1),
            lambda n, r: (5, 2 * n),
            **kind,
        ),
        f"{name} uneven": Case(
            lambda x, g: function(x, g, dim=-2, sizes=sizes(g.size)),
            lambda xs: whole(xs).split(sizes(len(xs)), -2),
            lambda n, r: (2, sum(sizes(n)), 5),
            **kind,
        ),
    }


def reduces(name, shape):
    return {name: Case(C.all_reduce_cross_replica_sum, lambda xs: same(xs, sum(xs)), lambda n, r: shape, False, True)}


def shifts(offset, wrap, shape=(2, 5)):
    def dense(xs):
        n = len(xs)
        return [xs[(r - offset) % n] * (wrap or 0 <= r - offset < n) for r in range(n)]

    return Case(lambda x, g: C.shift_cross_replica(x, g, offset=offset, wrap=wrap), dense, lambda n, r: shape)


def halos(before, after, wrap, uneven=False):
    def call(x, g):
        listed = sizes(g.size) if uneven else None
        return C.halo_exchange_cross_replica(x, g, dim=-2, before=before, after=after, wrap=wrap, sizes=listed)

    def dense(xs):
        whole, start, windows = torch.cat(xs, 1), 0, []
        for x in xs:
            rows = torch.arange(start - before, start + x.shape[1] + after)
            inside = (rows >= 0) & (rows < whole.shape[1]) | wrap
            windows.append(whole[:, rows % whole.shape[1]] * inside[:, None])
            start += x.shape[1]
        return windows

    return Case(call, dense, lambda n, r: (2, sizes(n)[r] if uneven else 3, 5))


CASES = {
    "shift": shifts(1, True),
    "shift back, 0-d": shifts(-2, True, ()),
    "shift off the end": shifts(1, False),
    "halo": halos(1, 2, False),
    "halo wrapped": halos(2, 1, True),
    "halo wider than a shard": halos(4, 0, False),
    "halo wider than the whole": halos(11, 7, True),
    "halo uneven": halos(1, 3, False, uneven=True),
    "halo wrapped uneven": halos(4, 1, True, uneven=True),
    **joins("gather", C.all_gather_cross_replica),
    **joins("unshard", C.all_gather_cross_replica_identical_grads_in, replicated_out=True),
    **splits("reduce_scatter", C.reduce_scatter_cross_replica_sum, sum),
    **splits("slice", C.slice_cross_replica, lambda xs: xs[0], replicated_in=True),
    **reduces("all_reduce", (2, 5)),
    **reduces("all_reduce 0-d", ()),
    **reduces("all_reduce empty", (3, 0)),
    "all_reduce in grad": Case(
        lambda x, g: C.all_reduce_cross_replica_sum(x, g, True), lambda xs: xs, lambda n, r: (2, 5), True
    ),
    "all_to_all": all_to_all(0, 0),
    "all_to_all 0 to 1": all_to_all(0, 1),
    "all_to_all -1 to 0": all_to_all(-1, 0),
    "broadcast": Case(
        lambda x, g: C.broadcast_cross_replica(x, g, src=getattr(g, "size", g) - 1),
        lambda xs: same(xs, xs[-1]),
        lambda n, r: (2, 5),
        replicated_out=True,
    ),
}
EVEN = [name for name in CASES if not name.endswith(("uneven", "empty"))]


def sample(case, n, dtype):
    """Each member's input and upstream gradient, and the output and gradient that it should get."""
    xs = [torch.randn(case.shape(n, r), dtype=dtype, requires_grad=True) for r in range(n)]
    xs = same(xs, xs[0]) if case.replicated_in else xs
    outs = case.dense(xs)
    upstream = same(outs, torch.randn_like(outs[0])) if case.replicated_out else [torch.randn_like(y) for y in outs]
    counted = 1 if case.replicated_out else n
    sum((y * dy).sum() for y, dy in zip(outs[:counted], upstream)).backward()
    expected = [[y.detach(), torch.zeros_like(x) if x.grad is None else x.grad] for x, y in zip(xs, outs)]
    return [[x.detach()] for x in xs], upstream, expected


def check(backend, n, name, groups=None):
    case, members = CASES[name], groups or [range(n)]
    rows = {r: row for ranks in members for r, row in zip(ranks, zip(*sample(case, len(ranks), dtype_for(backend))))}
    inputs, upstream, expected = zip(*(rows[rank] for rank in range(n)))
    actual = differentiate(backend, lambda g, x: case.call(x, C.new_group(*groups) if groups else g), inputs, upstream)
    assert_close(actual, expected)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("backend", "n"), HOSTS)
def test_values_and_gradients(backend, n, name):
    check(backend, n, name)


@pytest.mark.parametrize("name", EVEN)
@pytest.mark.parametrize(("backend", "n"), IPUS)
def test_values_and_gradients_on_the_ipu(backend, n, name):
    check(backend, n, name)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_subgroups_keep_their_order(backend, name):
    check(backend, 4, name, [[3, 0, 2], [1]])


@pytest.mark.slow
@pytest.mark.parametrize("name", EVEN)
@pytest.mark.parametrize(
    ("backend", "groups"),
    [
        ("double", [[0, 2, 4], [1, 3, 5]]),
        ("double", [[0, 1], [2, 3], [4, 5]]),
        ("double", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        pytest.param("sdk", [[0, 2], [1, 3]], marks=SDK[0].marks),
    ],
    ids=str,
)
def test_strided_subgroups_on_the_ipu(backend, groups, name):
    check(backend, sum(map(len, groups)), name, groups)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_second_derivatives(backend, name):
    case, n = CASES[name], 3
    inputs, weights, _ = sample(case, n, torch.float64)
    directions, _, _ = sample(case, n, torch.float64)

    def second(xs, outs, weights, directions):
        loss = sum((y**3 * w).sum() for y, w in zip(outs, weights))
        grads = torch.autograd.grad(loss + sum((x**2).sum() for x in xs), xs, create_graph=True)
        return torch.autograd.grad(sum((grad * v).sum() for grad, (v,) in zip(grads, directions)), xs)

    def body(group):
        x = inputs[group.rank][0].clone().requires_grad_()
        return second([x], [case.call(x, group)], weights[group.rank :], directions[group.rank :])[0]

    xs = [x.clone().requires_grad_() for (x,) in inputs][: 1 if case.replicated_in else n]
    outs = case.dense(xs * (n // len(xs)))[: 1 if case.replicated_out else n]
    assert_close(run(body, n, backend=backend), second(xs, outs, weights, directions) * (n // len(xs)))


MOVABLE = "bool uint8 int8 int16 int32 int64 float16 bfloat16 complex64 complex128 uint16 float8_e4m3fn".split()  # noqa: SIM905


@pytest.mark.parametrize("dtype", [getattr(torch, name) for name in MOVABLE if hasattr(torch, name)], ids=str)
@pytest.mark.parametrize(("backend", "n"), HOSTS)
def test_dtypes(backend, n, dtype):
    xs = [torch.randint(0, 5, (n, 3)).to(dtype) for _ in range(n)]
    summable = dtype not in (getattr(torch, "uint16", None), getattr(torch, "float8_e4m3fn", None))

    def body(group, device):
        x = xs[group.rank].to(device)
        moved = [C.all_gather_cross_replica(x, n), C.all_to_all_single_cross_replica(x, n)]
        moved.append(C.broadcast_cross_replica(x, n))
        if summable:
            moved += [C.all_reduce_cross_replica_sum(x, n), C.reduce_scatter_cross_replica_sum(x, n)]
        return [y.cpu() for y in moved]

    for rank, results in enumerate(run(body, n, device_for(backend), backend=backend)):
        expected = [torch.stack(xs), torch.stack([x[rank] for x in xs]), xs[0]]
        expected += [sum(xs[1:], xs[0]), sum(xs[1:], xs[0])[rank]] if summable else []
        assert [y.dtype for y in results] == [dtype] * len(expected)
        assert [y.tolist() for y in results] == [y.tolist() for y in expected]
        assert all(y.view(torch.uint8).max() <= 1 for y in results if dtype == torch.bool)


VIEWS = {
    "transposed": lambda x, r: x.T,
    "stepped": lambda x, r: x[:, ::2],
    "expanded": lambda x, r: x[:1].expand(6, 6),
    "conjugate": lambda x, r: x.conj(),
    "negated": lambda x, r: x.conj().imag,
    "differs by rank": lambda x, r: x.T.contiguous().T if r else x,
    "one element": lambda x, r: x[:1, 1],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_views_are_read_right_and_left_alone(backend, view):
    bases = [torch.randn(6, 6, dtype=torch.complex128) for _ in range(3)]

    def body(group):
        base = bases[group.rank].clone()
        x = VIEWS[view](base, group.rank)
        results = [C.all_reduce_cross_replica_sum(x, 3), C.all_gather_cross_replica(x, 3, dim=0)]
        for own in (C.all_reduce_cross_replica_sum(x, 3, True), C.slice_cross_replica(results[1], 3, dim=0)):
            own.zero_()
        return [*results, base]

    xs = [VIEWS[view](base, 0) for base in bases]
    assert_close(run(body, 3, backend=backend), [[sum(xs), torch.cat(xs), base] for base in bases])


@pytest.mark.parametrize(("backend", "n"), HOSTS)
def test_maximum_keeps_nan_and_is_detached(backend, n):
    xs = torch.randn(n, 4)
    xs[-1, 0] = torch.nan

    def body(group, device):
        top = C.all_reduce_cross_replica_max(xs[group.rank].to(device).requires_grad_(), group)
        assert not top.requires_grad
        return top.cpu(), C.replica_index(top, n).cpu()

    expected = [(xs.amax(0), torch.tensor(r, dtype=torch.int32)) for r in range(n)]
    assert_close(run(body, n, device_for(backend), backend=backend), expected, equal_nan=True)


def large_results(group, dtype):
    """Tensors of several arena slots, with rows both shorter and longer than one."""
    n, generator = group.size, torch.Generator().manual_seed(group.rank)
    uneven, results = [90_001, 0, 70_000][:n], []
    for shape in [(n * 111, 701), (n, 2, 150_001), (n, 7)]:
        x = torch.randn(shape, generator=generator).to(dtype)
        results += [
            C.all_reduce_cross_replica_sum(x.transpose(0, -1), n),
            C.all_reduce_cross_replica_max(x, n),
            C.all_gather_cross_replica(x, n, dim=-1),
            C.reduce_scatter_cross_replica_sum(x, n, dim=0),
            C.all_to_all_single_cross_replica(x, n, concat_dim=-1),
            C.broadcast_cross_replica(x, n, src=1),
        ]
    x = torch.randn(3, sum(uneven), generator=generator).to(dtype)
    part = C.reduce_scatter_cross_replica_sum(x, n, dim=1, sizes=uneven)
    return [*results, part, C.all_gather_cross_replica(part, n, dim=1, sizes=uneven)]


@pytest.mark.slow
@pytest.mark.parametrize(("n", "dtype"), [(3, torch.float32), (2, torch.float32), (3, torch.bfloat16)], ids=str)
def test_the_simulator_and_shm_give_the_same_bits(n, dtype):
    expected = run(large_results, n, dtype)
    assert_close(run(large_results, n, dtype, backend="shm"), expected, rtol=0, atol=0)
    assert_close(run(large_results, n, dtype, backend="gloo"), expected)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_modes_do_not_leak_between_calls_or_replicas(backend):
    def body(group):
        x = torch.ones(3, 11, dtype=torch.float16, requires_grad=True)
        with torch.inference_mode(group.rank != 1):
            first = C.all_gather_cross_replica(x, 3)
        with torch.autocast("cpu", torch.bfloat16):
            second = C.all_gather_cross_replica(x, 3)
        with torch.no_grad():
            third = C.all_gather_cross_replica(x, 3)
        second.mul_(2).sum().backward()
        return first.is_inference(), second.dtype, third.requires_grad, x.grad.float().unique().tolist()

    assert run(body, 3, backend=backend) == [(r != 1, torch.float16, False, [6]) for r in range(3)]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_record_lists_ring_bytes(backend):
    def body(group):
        x = torch.ones(3, 4, requires_grad=True)
        with C.record() as everything:
            with C.record() as calls:
                gathered = C.all_gather_cross_replica(x, 3)
                C.all_reduce_cross_replica_sum(x, 3)
                C.all_to_all_single_cross_replica(x, 3)
                C.broadcast_cross_replica(x, 3, src=1)
                C.slice_cross_replica(x, 3)
            gathered.sum().backward()
        C.all_reduce_cross_replica_max(x, 3)
        assert everything[:-1] == calls
        return [(call.op, call.bytes) for call in everything]

    for rank, calls in enumerate(run(body, 3, backend=backend)):
        moved = [("all_gather", 96), ("all_reduce", 64), ("all_to_all", 32), ("broadcast", 0 if rank == 1 else 48)]
        assert calls == [*moved, ("reduce_scatter", 96)]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older gloo lacks the calls that NCCL's path makes")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=str)
def test_the_nccl_code_path_over_gloo(order, name):
    """Without a GPU this at least checks the packing, padding and ordering around NCCL's native calls."""
    from poptorch_shard.collectives.backends.nccl import NcclChannel
    from poptorch_shard.collectives.group import ActiveGroup
    from poptorch_shard.collectives.runtime import current

    class OnCpu(NcclChannel):
        def _device(self, x):
            return x.device

    def call(_, x):
        channel = OnCpu(torch.distributed.group.WORLD, order, 60, None)
        return CASES[name].call(x, ActiveGroup(current(), (order,), (channel, channel)))

    rows = list(zip(*sample(CASES[name], 3, torch.float64)))
    inputs, upstream, expected = zip(*(rows[order.index(rank)] for rank in range(3)))
    assert_close(differentiate("gloo", call, inputs, upstream), expected)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_torch_process_groups_and_copies_of_groups(backend):
    import copy
    import pickle

    def body(group):
        pair, x = torch.distributed.new_group([0, 2]), torch.tensor(group.rank + 1)
        ours = C.new_group([2, 1])
        assert (ours is None) == (group.rank == 0)
        forms = [torch.distributed.group.WORLD, copy.deepcopy(group), pickle.loads(pickle.dumps(group))]
        forms += [pair] * (group.rank != 1)
        return group.backend, [C.all_reduce_cross_replica_sum(x, form).item() for form in forms]

    assert run(body, 3, backend=backend) == [(backend, [6, 6, 6, 4]), (backend, [6, 6, 6]), (backend, [6, 6, 6, 4])]


def test_one_replica_needs_no_launcher():
    x = torch.randn(2, 3)
    assert (C.world().rank, C.world().size, C.world().backend) == (0, 1, "local")
    assert_close(C.all_gather_cross_replica(x, 1), x[None])
    assert C.all_reduce_cross_replica_sum(x, 1).data_ptr() != x.data_ptr()


def test_sixty_four_simulated_replicas():
    totals = ps.run_replicas(lambda g: C.all_reduce_cross_replica_sum(torch.tensor(g.rank), 64).item(), 64)
    assert totals == [2016] * 64


def gradient(backend, x_of, loss_of):
    def body(group):
        x = torch.as_tensor(x_of(group.rank), dtype=torch.float32).requires_grad_()
        loss_of(x, group.rank).backward()
        return x.grad.tolist()

    return run(body, 2, backend=backend)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_replicated_loss_counts_once(backend):
    assert gradient(backend, lambda r: [r + 1], lambda x, r: C.all_reduce_cross_replica_sum(x, 2) ** 2) == [[6], [6]]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_the_two_gathers_differ_in_backward(backend):
    x_of = [[1, 2], [3, 4]].__getitem__
    assert gradient(backend, x_of, lambda x, r: (r + 1) * C.all_gather_cross_replica(x, 2).sum()) == [[3, 3]] * 2
    identical = C.all_gather_cross_replica_identical_grads_in
    assert gradient(backend, x_of, lambda x, r: identical(x, 2).sum()) == [[1, 1]] * 2


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_strided_incoming_gradient(backend):
    def loss(x, rank):
        return (C.all_gather_cross_replica(x, 2, dim=0).T * torch.arange(12).view(3, 4)).sum()

    assert gradient(backend, lambda r: torch.ones(2, 3), loss) == [
        [[0, 8, 16], [2, 10, 18]],
        [[4, 12, 20], [6, 14, 22]],
    ]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_src_is_a_position(backend):
    def body(group):
        return C.broadcast_cross_replica(torch.tensor([group.rank]), C.new_group([0, 1], [2, 3]), src=0).item()

    assert run(body, 4, backend=backend) == [0, 0, 2, 2]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_all_reduce_of_a_strided_view(backend):
    def body(group):
        x = torch.arange(6.0) + 10 * group.rank
        return C.all_reduce_cross_replica_sum(x[::2], 2).tolist(), (x - 10 * group.rank).tolist()

    assert run(body, 2, backend=backend) == [([10, 14, 18], list(range(6)))] * 2


@pytest.mark.parametrize("backend", ["simulator", SLOW_SHM, SLOW_GLOO])
def test_bfloat16_adds_in_float32(backend):
    def body(group):
        return C.all_reduce_cross_replica_sum(torch.tensor(1 if group.rank else 256, dtype=torch.bfloat16), 5).item()

    assert run(body, 5, backend=backend) == [260] * 5


@pytest.mark.slow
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
