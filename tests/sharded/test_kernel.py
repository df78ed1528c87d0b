"""Both local kernels give torch's products, and a fixed rule chooses between them."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.collectives import compat
from poptorch_shard.sharded import kernel

needs_onednn = pytest.mark.skipif(compat.ONEDNN_LINEAR is None, reason="this torch has no oneDNN")


@pytest.fixture
def calls(monkeypatch):
    """The shapes that oneDNN gets, on any CPU."""
    seen, real = [], compat.onednn_linear
    monkeypatch.setattr(kernel, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(
        compat, "onednn_linear", lambda x, w, *more: seen.append((x.detach(), w.detach())) or real(x, w, *more)
    )
    return seen


@pytest.fixture(params=["torch", pytest.param("oneDNN", marks=needs_onednn)])
def either(request, monkeypatch, calls):
    monkeypatch.setattr(kernel, "PREFERS_ONEDNN", request.param == "oneDNN")
    monkeypatch.setattr(kernel, "LEAST_WORK", 1)
    monkeypatch.setattr(kernel, "_USES_OF_A_COPY", 1)
    yield
    assert bool(calls) == (request.param == "oneDNN")
    assert all(x.is_contiguous() and (w.is_contiguous() or w.T.is_contiguous()) for x, w in calls)  # else it crawls


LAYOUTS = [
    lambda *shape: torch.randn(shape),
    lambda *shape: torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))),
    lambda *shape: torch.randn(*shape[:-1], shape[-1] + 3)[..., 2:-1],
    lambda *shape: torch.randn(*shape, 2)[..., 1],
    lambda *shape: torch.randn(shape[-1]).expand(shape),
]


def two_derivatives(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    y, generator = function(*leaves), torch.Generator().manual_seed(0)
    upstream = torch.randn(y.shape, generator=generator).to(y.dtype)
    first = torch.autograd.grad(y.tanh(), leaves, upstream, create_graph=True)
    return y, first, torch.autograd.grad(sum(g.square().sum() for g in first), leaves)


@pytest.mark.usefixtures("either")
def test_strided_empty_and_batched_operands():
    shapes = [((5,), 7, 3), ((), 7, 3), ((2, 3), 4, 5), ((0,), 7, 3), ((5,), 0, 3), ((5,), 7, 0), ((1,), 1, 4)]
    for (rows, k, n), make_x, make_w in itertools.product(shapes, LAYOUTS, LAYOUTS):
        inputs = make_x(*rows, k), make_w(n, k), LAYOUTS[3](n)
        exact = two_derivatives(F.linear, [x.double() for x in inputs])
        assert_close(two_derivatives(kernel.linear, inputs), exact, rtol=1e-4, atol=1e-3, check_dtype=False)
        assert_close(kernel.matmul(inputs[0], inputs[1].T), inputs[0] @ inputs[1].T)
    assert_close(kernel.matmul(a := torch.randn(2, 3, 4), b := torch.randn(2, 4, 5)), a @ b)
    assert kernel.linear(torch.randn(2, 3, 4, requires_grad=True), torch.randn(5, 4)).relu_().min() == 0


@pytest.mark.usefixtures("either")
@pytest.mark.parametrize("chunks", [1, 2])
def test_matmuls_layers_and_tensors_use_it(chunks):
    x, y, g = torch.randn(6, 9), torch.randn(9, 12), torch.randn(6, 12)

    def body(group):
        a, b = (t.chunk(3, dim)[group.rank].clone().requires_grad_() for t, dim in ((x, 0), (y, 1)))
        out = ps.sharded.rowcolrow_sharded_matmul(a, b, group, chunks)
        out.backward(g.chunk(3)[group.rank])
        own = [(x @ y).chunk(3), (g @ y.T).chunk(3), (x.T @ g).chunk(3, 1)]
        assert_close([out, a.grad, b.grad], [parts[group.rank] for parts in own])
        left, right = (ps.shard_tensor(t, ps.Mesh([0, 1, 2]), [p]) for t, p in ((x, ps.Shard(0)), (y, ps.Replicate())))
        assert_close((left @ right).full_tensor(), x @ y)

    run(body, 3)
    plan = {"0": ps.nn.Column(num_chunks=chunks), "2": ps.nn.Row(num_chunks=chunks)}
    ps.testing.assert_matches_dense(
        lambda: nn.Sequential(nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, 5)), x, 3, plan, dtype=torch.float32
    )


@needs_onednn
def test_the_rule(calls):
    def chooses_onednn(m, k, n, dtype=torch.float32):
        calls.clear()
        kernel.matmul(torch.ones(m, k, dtype=dtype), torch.ones(k, n, dtype=dtype))
        return bool(calls)

    assert chooses_onednn(128, 128, 128) and chooses_onednn(1, 1024, 512) and not chooses_onednn(1, 1024, 511)
    assert not chooses_onednn(127, 128, 128) and not chooses_onednn(256, 128, 128, torch.float64)
    with torch.backends.mkldnn.flags(enabled=False):
        assert not chooses_onednn(256, 128, 128)
    with torch.autocast("cpu"):
        assert not chooses_onednn(256, 128, 128)
    calls.clear()
    a = torch.randn(200, 200)
    assert_close(torch.func.jvp(lambda b: kernel.matmul(a, b), (a,), (a.T,)), (a @ a, a @ a.T))
    assert not calls


@needs_onednn
@pytest.mark.parametrize(("rows", "columns"), [(2, 3), (17, 33), (64, 128), (131, 70)])
def test_a_transposed_operand_is_copied_exactly(rows, columns):
    x = torch.randn(columns + 3, rows)[2:-1].T  # it starts inside its storage
    assert (copy := kernel._contiguous(x)).is_contiguous() and torch.equal(copy, x)


@needs_onednn
@pytest.mark.slow
@pytest.mark.skipif(not compat.CAN_COMPILE, reason="this torch has no ops with ordered effects")
@pytest.mark.parametrize(
    ("rows", "is_transposed", "loops"), [((1, 1), False, True), ((1,), True, False), ((2,), False, False)]
)
def test_inductor_writes_the_loop_for_one_row(monkeypatch, rows, is_transposed, loops):
    monkeypatch.setattr(kernel, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(kernel, "LARGE_WEIGHT", 37 * 70)  # of the two layers, only the first has one
    shapes = [(*rows, 70), (37, 70), (37,), (19, 37)]
    inputs = [LAYOUTS[is_transposed](*shape).div(4).requires_grad_() for shape in shapes]

    def layers(linear, x, first, bias, second):
        return linear(linear(x.sin(), first, bias).tanh(), second)

    torch.compiler.reset()
    compiled = torch.compile(lambda *tensors: layers(kernel.linear, *tensors), fullgraph=True)
    actual, expected, upstream = compiled(*inputs), layers(F.linear, *inputs), torch.randn(*rows, 19)
    assert_close(*([y, torch.autograd.grad(y, inputs, upstream)] for y in (actual, expected)))
    with torch.profiler.profile() as profile:
        compiled(*inputs)
    products = [event.name for event in profile.events() if event.name in ("mkldnn::_linear_pointwise", "aten::mm")]
    assert products == ([] if loops else ["mkldnn::_linear_pointwise", "aten::mm"])


@needs_onednn
def test_it_keeps_full_precision_and_repeats(calls):
    a, b = torch.randn(200, 700), torch.randn(700, 300)
    exact, ours = a.double() @ b.double(), kernel.matmul(a, b)
    assert calls and (ours - exact).abs().max() < 3e-4  # bfloat16 or TF32 inside would give 0.05 or more
    assert torch.equal(ours, kernel.matmul(torch.cat([a[0, :1], a.flatten()])[1:].view_as(a), b.clone()))


@pytest.mark.parametrize("was_on", [True, False])
def test_one_row_of_bfloat16_leaves_onednn_as_it_was(monkeypatch, was_on):
    seen, real = [], F.linear
    monkeypatch.setattr(kernel, "HAS_FAST_ROWS", True)
    monkeypatch.setattr(F, "linear", lambda *args: seen.append(torch.backends.mkldnn.enabled) or real(*args))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", was_on)
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((2, 1, 70), (90, 70), (90,)))
    for rows in (x[:1], x):
        expected = real(rows.float(), weight.float(), bias.float())
        assert_close(kernel.linear(rows, weight, bias).float(), expected, rtol=2**-6, atol=2**-4)
    with pytest.raises(RuntimeError):
        kernel.linear(x[:1], weight[:, :9].contiguous())
    assert seen == [False, was_on, False] and torch.backends.mkldnn.enabled == was_on
