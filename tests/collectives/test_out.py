"""`out=`, and the shorter paths that a repeated call takes."""

import pytest
import torch
from harness import CPU_BACKENDS, run
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard import collectives as C

# Each with its options, and its result from all inputs for one rank.
CALLS = [
    (C.all_reduce_cross_replica_sum, {}, lambda xs, r: xs.sum(0)),
    (C.all_reduce_cross_replica_max, {}, lambda xs, r: xs.amax(0)),
    (C.all_gather_cross_replica, {}, lambda xs, r: xs),
    (C.all_gather_cross_replica_identical_grads_in, {"dim": 1}, lambda xs, r: torch.cat(list(xs), 1)),
    (C.reduce_scatter_cross_replica_sum, {}, lambda xs, r: xs.sum(0)[r]),
    (C.all_to_all_single_cross_replica, {}, lambda xs, r: xs[:, r]),
    (C.broadcast_cross_replica, {"src": 1}, lambda xs, r: xs[1]),
]


def inputs(n, width):
    return torch.randint(-99, 99, (n, n, width), generator=torch.Generator().manual_seed(width)).float()


def every_kind_of_out(group, width):
    xs = inputs(group.size, width)
    for function, options, dense in CALLS:
        expected, x = dense(xs, group.rank), xs[group.rank]
        memory = torch.zeros(max(expected.numel(), x.numel()) + 1)
        overlapping = memory[1 : 1 + x.numel()].view_as(x).copy_(x), memory[: expected.numel()].view_as(expected)
        cases = [(x, torch.empty_like(expected)) for _ in range(3)]  # the third is the first to take the shortcut
        cases += [(x, torch.empty(*expected.shape, 2)[..., 0]), (x.T.contiguous().T, cases[0][1]), overlapping]
        cases += [(same := x.clone(), same)] if expected.shape == x.shape else []
        for given, out in cases[:: 1 if group.rank else -1]:  # members need not take the same path
            assert function(given, group, **options, out=out) is out
            assert torch.equal(out, expected), function
        assert torch.equal(function(x, group, **options), expected)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(("n", "width"), [(3, 5), (2, 5), (3, 0), (3, 100_003), (2, 150_001)])
def test_out_gets_the_result(backend, n, width):
    run(every_kind_of_out, n, width, backend=backend)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older gloo lacks the calls that NCCL's path makes")
def test_out_on_the_nccl_code_path():
    from poptorch_shard.collectives.backends.nccl import NcclChannel
    from poptorch_shard.collectives.group import ActiveGroup
    from poptorch_shard.collectives.runtime import current

    class OnCpu(NcclChannel):
        def _device(self, x):
            return x.device

    def body(_):
        for order in [(0, 1, 2), (2, 0, 1)]:
            channel = OnCpu(torch.distributed.group.WORLD, order, 60, None)
            every_kind_of_out(group := ActiveGroup(current(), (order,), (channel, channel)), 5)
            x = torch.tensor([group.rank, torch.nan if group.rank == 1 else 0.0])
            assert_close(C.all_reduce_cross_replica_max(x, group), torch.tensor([2, torch.nan]), equal_nan=True)

    run(body, 3, backend="gloo")


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("n", [4, 150_001])
def test_a_bad_out_is_refused_and_leaves_the_group_usable(backend, n):
    def body(group):
        x, reduce = torch.ones(n), C.all_reduce_cross_replica_sum
        [reduce(x, group) for _ in range(3)]
        with torch.inference_mode():
            frozen = torch.zeros(n)
        for given, out, message in [
            (x, frozen, "made under torch.inference_mode"),
            (x, torch.zeros(1).expand(n), r"out is expanded, with strides \(0,\)"),
            (x, torch.empty(5), rf"out is float32 \(5,\) on cpu, but the result is float32 \({n},\)"),
            (x, torch.empty(n).double(), "out is float64"),
            (x, [0.0] * 4, "out must be a plain torch.Tensor"),
            (x, torch.ones(n, requires_grad=True), "no gradient"),
            (torch.ones(n, requires_grad=True), x, "no gradient"),
        ]:
            with pytest.raises(ps.ShardError, match=message):
                reduce(given, group, out=out)
        for bad in (torch.empty(n + 1), frozen):
            with pytest.raises(ps.ReplicaMismatchError):
                reduce(x, group, out=bad if group.rank else torch.empty(n))
        assert not frozen.any()
        with pytest.raises(ps.ShardError, match="pass no out"):
            reduce(x, group, insert_in_grad_graph=True, out=x)
        return reduce(x, group).tolist()

    assert run(body, 2, backend=backend) == [[2] * n] * 2


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("n", [3, 150_001])
def test_autograd_notices_that_out_has_changed(backend, n):
    def body(group):
        out, weight = torch.zeros(2, n), torch.ones(n, requires_grad=True)
        for _ in range(3):
            loss = (out * weight).sum()
            C.all_gather_cross_replica(torch.ones(n), group, out=out)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()

    run(body, 2, backend=backend)


@pytest.mark.parametrize("width", [2, 150_001])
def test_repeated_calls_are_still_checked(width):
    def body(group):
        x = torch.arange(2.0 * width).view(2, width) + group.rank
        calls = [C.all_gather_cross_replica, C.all_to_all_single_cross_replica, C.all_reduce_cross_replica_sum]
        [call(x, group) for call in calls * 3]
        for mine in (calls[group.rank], calls[group.rank + 1]):
            with pytest.raises(ps.ReplicaMismatchError, match="all_to_all of float32"):
                mine(x, group)
        negated = torch.complex(x, x).conj().imag.contiguous()._neg_view()
        assert torch.equal(calls[0](negated, group)[group.rank], x)
        with pytest.raises(ps.ShardError, match="sparse"):
            calls[0](x.to_sparse(), group)
        assert calls[0](x.requires_grad_(), group).requires_grad
        with C.record() as recorded:
            calls[0](x.detach(), group)
        assert len(recorded) == 1

    run(body, 2, backend="shm")


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_out_may_overlap_the_input_through_another_storage(backend):
    def body(group):
        memory = torch.arange(4.0).add(10 * group.rank).numpy()
        return C.all_reduce_cross_replica_sum(torch.from_numpy(memory[:3]), group, out=torch.from_numpy(memory[1:]))

    assert_close(run(body, 3, backend=backend), [torch.tensor([30.0, 33, 36])] * 3)
