"""`distance_matrix` and `autograd_proxy`, on the host and through PopTorch."""

import pytest
import torch
from harness import SDK, differentiate, differentiate_on_ipu, poptorch_for
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.collectives.compat import CAN_COMPILE
from poptorch_shard.ipu import distances

BACKENDS = [("simulator", 3), ("double", 3), SDK[0], pytest.param("simulator+cuda", 3, marks=pytest.mark.gpu)]


def dense(a, b, p):
    return (a[:, None] - b).norm(p=p, dim=-1)


def expected_of(fn, inputs, upstream):
    """The value and gradients in float64, rounded to the inputs' dtype."""
    leaves = [x.double().requires_grad_() for x in inputs]
    out = fn(*leaves)
    return [x.detach().to(inputs[0].dtype) for x in (out, *torch.autograd.grad(out, leaves, upstream.double()))]


def check_distances(backend, p, pairs):
    upstream = [torch.randn(len(a), len(b)).to(a.dtype) for a, b in pairs]
    actual = differentiate(backend, lambda _, a, b: ps.distance_matrix(a, b, p), pairs, upstream)
    assert_close(actual, [expected_of(lambda a, b: dense(a, b, p), *case) for case in zip(pairs, upstream)])


@pytest.mark.parametrize(("backend", "n"), BACKENDS)
@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize(("m", "others", "k"), [(5, 7, 3), (9, 4, 2), (1, 1, 1), (2, 3, 33)])
def test_distances_and_their_gradients(backend, n, p, m, others, k):
    check_distances(backend, p, [[torch.randn(m, k), torch.randn(others, k)] for _ in range(n)])


@pytest.mark.parametrize(("backend", "n"), BACKENDS)
@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize(("dtype", "spacing"), [(torch.float32, 1), (torch.float16, 200)], ids=str)
def test_ties_equal_rows_and_a_large_offset(backend, n, p, dtype, spacing):
    """More than 25 rows, at which torch.cdist would take a product, and squares that overflow float16."""
    draws = [torch.randint(3, (57, 3)).mul(spacing).add(1000).to(dtype) for _ in range(n)]
    check_distances(backend, p, [[x[:27], x[27:]] for x in draws])


@pytest.mark.parametrize("p", [1, 2])
def test_the_ipu_neither_makes_nor_keeps_all_differences(p):
    m, n, k = 255, 260, 16
    inputs, upstream = [[torch.randn(m, k), torch.randn(n, k)]] * 2, [torch.randn(m, n)] * 2
    results, executor = differentiate_on_ipu("double", lambda _, a, b: ps.distance_matrix(a, b, p), inputs, upstream)
    assert_close(results[0][0], dense(*inputs[0], p))
    assert executor.memory.largest <= m * n * k // 8
    assert executor.memory.kept < m * n * k  # bytes: less than the smallest mask would take
    plain = differentiate_on_ipu("double", lambda _, a, b: dense(a, b, p), inputs, upstream)[1].memory
    assert plain.largest == m * n * k and plain.kept >= 4 * m * n * k


@pytest.mark.parametrize("p", [1, 2])
def test_inference_on_the_ipu_passes_infinities(p):
    class Model(torch.nn.Module):
        def forward(self, a, b):
            return ps.distance_matrix(a, b, p), ps.autograd_proxy(b, b + torch.inf)

    a, b = torch.tensor([[0.0, torch.inf], [1, 2]]), torch.randn(3, 2)
    with poptorch_for("double") as (poptorch, options):
        assert_close(poptorch.inferenceModel(Model(), options)(a, b), (dense(a, b, p), b))


@pytest.mark.parametrize("p", [1, 2])
def test_the_host_works_in_pieces_and_takes_empty_and_mixed_tensors(monkeypatch, p):
    monkeypatch.setattr(distances, "_HOST_PIECE", 50)
    for shapes in [((5, 3), (7, 3)), ((0, 3), (2, 3)), ((2, 3), (0, 3)), ((2, 0), (3, 0))]:
        check_distances("simulator", p, [[torch.randn(shape) for shape in shapes]])
    a, b = torch.randn(2, 3).bfloat16(), torch.randn(4, 3).double()
    assert_close(ps.distance_matrix(a, b, p), dense(a, b, p))
    assert_close(ps.distance_matrix(a, a, p), dense(a.float(), a.float(), p).bfloat16())


@pytest.mark.parametrize(("backend", "n"), BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_proxy_gets_the_whole_gradient_and_the_value_does_not_round(backend, n, dtype):
    inputs, upstream = [[x] for x in torch.randn(n, 2, 5)], list(torch.randn(n, 2, 5).to(dtype))
    actual = differentiate(backend, lambda _, x: ps.autograd_proxy((x * 0.1).to(dtype), 1024 * x), inputs, upstream)
    expected = [[(x * 0.1).to(dtype), 1024 * grad.float()] for (x,), grad in zip(inputs, upstream)]
    assert_close(actual, expected, rtol=0, atol=0)


def test_the_proxy_under_higher_derivatives_transforms_and_changes_in_place():
    def fn(x):
        return ps.autograd_proxy(x.round(), x**3)

    x = torch.randn(4, dtype=torch.float64)
    assert_close(torch.func.hessian(lambda x: fn(x).sum())(x), torch.diag(6 * x))
    assert_close(torch.func.vmap(torch.func.grad(fn))(x), 3 * x**2)
    fwd, proxy = torch.ones(2), torch.tensor([torch.inf, 1], requires_grad=True)
    ps.autograd_proxy(fwd, proxy).mul_(2).sum().backward()
    assert (fwd.tolist(), proxy.grad.tolist()) == ([1, 1], [2, 2])


@pytest.mark.slow
@pytest.mark.skipif(not CAN_COMPILE, reason="one graph needs torch 2.13")
def test_both_compile_to_one_graph():
    def fn(a, b):
        return ps.distance_matrix(ps.autograd_proxy(a.round(), a), b, 1)

    a, b, upstream = torch.randn(5, 3, requires_grad=True), torch.randn(7, 3, requires_grad=True), torch.randn(5, 7)
    outputs = [f(a, b) for f in (torch.compile(fn, backend="aot_eager", fullgraph=True), fn)]
    assert_close(*[(out, torch.autograd.grad(out, (a, b), upstream)) for out in outputs])


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: ps.distance_matrix(X, X, 3), NotImplementedError, "p must be 1 or 2, got 3"),
        (lambda: ps.distance_matrix(X[0], X, 1), ValueError, r"got \(3,\) and \(2, 3\)"),
        (lambda: ps.distance_matrix(X, X.T, 2), ValueError, r"got \(2, 3\) and \(3, 2\)"),
        (lambda: ps.distance_matrix(X.long(), X, 2), TypeError, "needs floats, got torch.int64"),
        (lambda: ps.distance_matrix(X, X.to("meta"), 2), ValueError, "tensor2 is on meta"),
        (lambda: ps.distance_matrix(X, [[1.0]], 2), TypeError, "tensor2 is a list"),
        (lambda: ps.autograd_proxy(X, X[0]), ValueError, r"fwd has shape \(2, 3\) and proxy \(3,\)"),
        (lambda: ps.autograd_proxy(ps.shard_tensor(X, ps.Mesh([0]), [ps.Shard(0)]), X), TypeError, "to_local"),
    ],
)
def test_bad_input_raises_the_add_ons_kind_of_error(call, kind, words):
    with pytest.raises(kind, match=words) as caught:
        call()
    assert isinstance(caught.value, ps.ShardError)
