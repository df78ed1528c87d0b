"""What is particular to the IPU back end. The common suites cover its values and gradients."""

import pytest
import torch
from harness import SDK, differentiate, differentiate_on_ipu, poptorch_for
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard import collectives as C

BACKENDS = [("double", 3), ("double", 4), *SDK]


def infer(backend, fn, xs):
    """Each replica's `fn(x)` in an inference model, and the executor."""

    class Model(torch.nn.Module):
        def forward(self, x):
            return fn(x[0]).unsqueeze(0)

    with poptorch_for(backend) as (poptorch, options):
        executor = poptorch.inferenceModel(Model(), options.replicationFactor(len(xs)))
        return executor(xs), executor


@pytest.mark.parametrize(("backend", "n"), BACKENDS)
def test_integers(backend, n):
    xs = torch.randint(-(2**26), 2**26, (n, n, 2), dtype=torch.int32)
    total = xs.sum(0, dtype=torch.int32)
    for function, expected in [
        (C.all_gather_cross_replica, xs.expand(n, *xs.shape)),
        (C.all_reduce_cross_replica_sum, total.expand_as(xs)),
        (C.reduce_scatter_cross_replica_sum, total),
        (C.all_to_all_single_cross_replica, xs.transpose(0, 1)),
        (C.all_reduce_cross_replica_max, xs.amax(0).expand_as(xs)),
    ]:
        assert_close(infer(backend, lambda x, f=function: f(x, n), xs)[0], expected)


@pytest.mark.parametrize(("backend", "n"), BACKENDS)
def test_replica_index_survives_folding_and_nan(backend, n):
    indices, _ = infer(backend, lambda x: C.replica_index(x, n), torch.full((n, 2), torch.nan))
    assert_close(indices, torch.arange(n, dtype=torch.int32))


def test_replica_index_in_a_strided_group():
    indices, _ = infer("double", lambda x: C.replica_index(x, C.new_group([0, 2, 4], [1, 3, 5])), torch.ones(6, 1))
    assert indices.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(("backend", "n"), BACKENDS)
@pytest.mark.parametrize("grad_mode", [True, False])
def test_inference_runs_the_forward_op_alone(backend, n, grad_mode):
    xs = torch.randn(n, n, 2)
    xs[0, :, 0] = torch.inf
    with torch.set_grad_enabled(grad_mode):
        totals, _ = infer(backend, lambda x: C.all_reduce_cross_replica_sum(x, n), xs)
        parts, _ = infer(backend, lambda x: C.reduce_scatter_cross_replica_sum(x, n), xs)
    assert_close([totals, parts], [xs.sum(0).expand_as(xs), xs.sum(0)])


@pytest.mark.parametrize(("backend", "n"), BACKENDS)
def test_a_training_model_first_called_under_no_grad_still_passes_gradients(backend, n):
    def fn(group, x):
        return C.reduce_scatter_cross_replica_sum(C.all_gather_cross_replica(x, group), group)

    inputs, upstream = [[x] for x in torch.randn(n, 5)], list(torch.randn(n, 5))
    with torch.no_grad():
        results = differentiate(backend, fn, inputs, upstream)
    assert_close(results, [[n * x, n * grad] for (x,), grad in zip(inputs, upstream)])


def test_grafting_does_not_round_in_float16():
    inputs = [[torch.tensor([value], dtype=torch.float16)] for value in (1000.0, -999.5)]
    results = differentiate("double", lambda n, x: C.all_reduce_cross_replica_sum(x, n), inputs, [inputs[0][0]] * 2)
    assert [out.item() for out, _ in results] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("n", "staging", "gather", "sum_in_grad"),
    [(2, "1", 2, 1), (4, "1", 6, 2), (8, "1", 14, 3), (6, "1", 14, 3), (4, "0", 12, 3), (6, "0", 30, 5)],
)
def test_staging_cuts_backward_traffic(monkeypatch, n, staging, gather, sum_in_grad):
    monkeypatch.setenv("POPTORCH_SHARD_IPU_STAGING", staging)
    inputs, upstream = [[x] for x in torch.randn(n, 5)], torch.randn(n, n, 5)
    results, executor = differentiate_on_ipu(
        "double", lambda g, x: C.all_gather_cross_replica(x, g), inputs, list(upstream)
    )
    assert_close(torch.stack([grad for _, grad in results]), upstream.sum(0))
    assert (executor.traffic.forward, executor.traffic.backward) == (5 * (n - 1), 5 * gather)
    upstream = list(upstream[0])
    _, executor = differentiate_on_ipu(
        "double", lambda g, x: C.all_reduce_cross_replica_sum(x, g, True), inputs, upstream
    )
    assert (executor.traffic.forward, executor.traffic.backward) == (0, 5 * sum_in_grad)


def test_the_back_end_is_named_and_recorded():
    def fn(x):
        assert C.world().backend == C.new_group([0, 1]).backend == "ipu"
        return C.all_gather_cross_replica(x, 2)

    with C.record() as calls:
        infer("double", fn, torch.ones(2, 3))
    assert set(calls) == {("all_gather", 12)}


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: C.all_gather_cross_replica(x > 0, 4), "no torch.bool; cast"),
        (lambda x: C.all_reduce_cross_replica_sum(x.bfloat16(), 4), "no torch.bfloat16; cast"),
        (lambda x: C.all_gather_cross_replica(x, 4, dim=0, sizes=(4, 4, 4, 1)), "uneven.*pad every shard to 4"),
        (lambda x: C.slice_cross_replica(x, 4, dim=0, sizes=(2, 2, 0, 0)), "uneven"),
        (lambda x: C.new_group([0, 1, 2, 3]).rank, "replica_index"),
        (lambda x: C.all_reduce_cross_replica_sum(x, 2), "for 2 replicas, but the options' replicationFactor is 4"),
        (lambda x: C.world().rank, "replica_index"),
        (lambda x: ps.Mesh([0, 1, 2, 3]).rank, "replica_index"),
        (lambda x: C.all_gather_cross_replica(x, C.world()), "pass the number of replicas"),
        (lambda x: C.all_gather_cross_replica(x, C.new_group([0, 3], [1, 2])), r"no \[N, stride, n\].*Mesh"),
        (lambda x: C.all_gather_cross_replica(x, C.new_group([1, 0], [3, 2])), r"no \[N, stride, n\]"),
        (lambda x: C.all_gather_cross_replica(x, C.new_group([2, 3])), r"no \[N, stride, n\]"),
        (lambda x: C.reduce_scatter_cross_replica_sum(x[:3], 4, dim=0), "cannot split dim 0"),
        (lambda x: C.replica_index(x[:0], 4), "needs a tensor with an element"),
        (lambda x: C.all_gather_cross_replica(torch.ones(3, device="cpu"), 4), "CPU tensor into zeros"),
        (lambda x: C.halo_exchange_cross_replica(x, 4, dim=0, before=1, after=1, sizes=(4, 4, 4, 1)), "uneven"),
        (lambda x: C.halo_exchange_cross_replica(x, 4, dim=0, before=1, after=1, sizes=(3,) * 4), "do not fit"),
        (lambda x: C.shift_cross_replica(x, 4, out=x.clone()), "out= is not supported on the IPU"),
    ],
)
def test_bad_input_raises_while_tracing(fn, words):
    with pytest.raises(ps.ShardError, match=words):
        infer("double", fn, torch.ones(4, 4))


def test_a_direct_cpu_call_never_gives_zeros(poptorch):
    with pytest.raises(ps.ShardError, match="no replicas are running.*poptorch.trainingModel"):
        C.all_gather_cross_replica(torch.ones(3), 2)
    assert C.all_reduce_cross_replica_sum(torch.ones(3), 1).tolist() == [1, 1, 1]


def test_input_grouping_with_several_steps_is_refused(poptorch):
    class Model(torch.nn.Module):
        def forward(self, x):
            return C.all_reduce_cross_replica_sum(x, 2)

    def run(steps):
        options = poptorch.Options().replicationFactor(2).deviceIterations(steps)
        options.inputReplicaGrouping(2, poptorch.CommGroupType.Consecutive)
        return poptorch.inferenceModel(Model(), options)(torch.tensor([1.0, 10.0]))

    assert run(1).tolist() == [2, 20] * 2
    with pytest.raises(ps.ShardError, match="inputReplicaGrouping and 2 steps"):
        run(2)


@pytest.mark.parametrize(("backend", "n"), BACKENDS)
def test_a_collective_of_constants_is_not_folded(backend, n):
    totals, _ = infer(backend, lambda x: x + C.all_reduce_cross_replica_sum(torch.ones_like(x), n), torch.zeros(n, 2))
    assert_close(totals, torch.full((n, 2), float(n)))


@pytest.mark.parametrize(("backend", "n"), BACKENDS)
def test_sums_keep_infinities_in_training(backend, n):
    xs, upstream = torch.randn(n, n, 2), torch.randn(n, 2)
    xs[0, :, 0], xs[1:, 1, 1] = torch.inf, -torch.inf
    inputs, total = [[x] for x in xs], xs.sum(0)
    results = differentiate(backend, lambda g, x: C.all_reduce_cross_replica_sum(x, g), inputs, [upstream] * n)
    assert_close(results, [[total, upstream]] * n)
    results = differentiate(backend, lambda g, x: C.reduce_scatter_cross_replica_sum(x, g), inputs, list(upstream))
    assert_close(results, [[part, upstream] for part in total])


def matches_dense(backend, n, fn, dense, shape):
    """`fn(n, x)` on each replica against `dense(stack of all x)`, in value and gradient. Returns the executor."""
    xs = torch.randn(n, *shape, requires_grad=True)
    expected = dense(xs)
    upstream = torch.randn_like(expected)
    (gradient,) = torch.autograd.grad(expected, xs, upstream)

    def live(n, x):  # the anchored gradient must exist even where the result is all zeros
        return fn(n, x) + 0 * x.sum()

    results, executor = differentiate_on_ipu(backend, live, [[x] for x in xs.detach()], list(upstream))
    assert_close(results, [list(pair) for pair in zip(expected.detach(), gradient)])
    return executor


@pytest.mark.parametrize(("backend", "n"), [("double", 3), SDK[1]])
@pytest.mark.parametrize("wrap", [True, False])
@pytest.mark.parametrize(("offset", "shape"), [(1, (2, 5)), (-2, (4,)), (0, (2,)), (7, (3,)), (1, ())])
def test_shift(backend, n, wrap, offset, shape):
    def dense(xs):
        sources = torch.arange(n) - offset
        return xs[sources % n] * ((sources == sources % n) | wrap).view(n, *[1] * len(shape))

    matches_dense(backend, n, lambda n, x: C.shift_cross_replica(x, n, offset=offset, wrap=wrap), dense, shape)


@pytest.mark.parametrize(("backend", "n"), [("double", 3), SDK[1]])
@pytest.mark.parametrize("wrap", [True, False])
@pytest.mark.parametrize(("dim", "before", "after"), [(1, 1, 2), (0, 0, 1), (-1, 4, 0), (0, 3, 9), (1, 0, 0)])
def test_halo_exchange(backend, n, wrap, dim, before, after):
    def dense(xs):
        whole, size = torch.cat(list(xs), dim).movedim(dim, -1), xs[0].shape[dim]
        rows = (size * torch.arange(n)[:, None] + torch.arange(-before, size + after)).flatten()
        read = whole[..., rows % (n * size)] * ((rows == rows % (n * size)) | wrap)
        return torch.stack(read.movedim(-1, dim).chunk(n, dim))

    def fn(n, x):
        return C.halo_exchange_cross_replica(x, n, dim=dim, before=before, after=after, wrap=wrap)

    executor = matches_dense(backend, n, fn, dense, (2, 5, 3))
    if (backend, dim, before) == ("double", 1, 1):  # only the edges travel
        assert (executor.traffic.forward, executor.traffic.backward) == ((n - 1) * 2 * (before + after) * 3,) * 2


def test_windows_of_integers_and_infinities_in_strided_groups():
    def fn(x):
        group = C.new_group([0, 2, 4], [1, 3, 5])
        return torch.cat(
            [C.shift_cross_replica(x, group), C.halo_exchange_cross_replica(x, group, dim=0, before=1, after=0)]
        )

    for xs in (torch.arange(1, 7, dtype=torch.int32), torch.tensor([1, torch.inf, 3, 4, -torch.inf, 6])):
        expected = torch.stack([xs.roll(2), torch.cat([xs.new_zeros(2), xs[:4]]), xs], 1)
        assert_close(infer("double", fn, xs[:, None])[0], expected)
