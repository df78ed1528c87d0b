"""`ps.nn.ring_attention` against dense attention."""

import math

import pytest
import torch
from harness import HOSTS, SLOW_GLOO, device_for, differentiate, differentiate_on_ipu, run

import poptorch_shard as ps
from poptorch_shard.compat import torch as compat
from poptorch_shard.compat.torch import cpu_attention, cuda_attention
from poptorch_shard.sharded import attention, attention_kernels


def dense(q, k, v, is_causal=False, scale=None):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    return scores.softmax(-1) @ v


def problem(queries, keys, heads=(6, 2), widths=(5, 3)):
    torch.manual_seed(0)
    shapes = [(heads[0], queries, widths[0]), (heads[1], keys, widths[0]), (heads[1], keys, widths[1])]
    *inputs, upstream = (torch.randn(2, *shape).double() for shape in [*shapes, (heads[0], queries, widths[1])])
    return inputs, upstream


def expected(inputs, upstream, **options):
    leaves = [x.double().clone().requires_grad_() for x in inputs]
    out = dense(*leaves, **options)
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream.double())]


def split(backend, fn, inputs, upstream, queries, keys):
    parts = list(zip(*(x.split(sizes, 2) for x, sizes in zip(inputs, (queries, keys, keys)))))
    return [torch.cat(each, 2) for each in zip(*differentiate(backend, fn, parts, upstream.split(queries, 2)))]


def check(queries, keys, backend="simulator", sizes=None, heads=(6, 2), widths=(5, 3), **options):
    inputs, upstream = problem(sum(queries), sum(keys), heads, widths)

    def fn(group, q, k, v):
        return ps.nn.ring_attention(q, k, v, group, sizes=sizes, **options)

    actual = split(backend, fn, inputs, upstream, queries, keys)
    torch.testing.assert_close(actual, expected(inputs, upstream, **options), rtol=1e-12, atol=1e-12)


@pytest.fixture(params=["fused", "tiles"])
def kernel(request, monkeypatch):
    if request.param == "tiles":
        monkeypatch.setattr(compat, "cpu_attention", None)
        monkeypatch.setattr(attention_kernels.Kernel, "longest", 3)
    elif cpu_attention is None:
        pytest.skip("this torch has no fused attention on the CPU")


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [((4, 7, 2),) * 2, ((0, 5, 1),) * 2, ((3, 0, 0),) * 2, ((2, 8, 1), (5, 0, 9)), ((6, 1, 7), (1, 4, 2))],
)
def test_any_lengths(kernel, queries, keys, is_causal):
    check(queries, keys, is_causal=is_causal)


@pytest.mark.parametrize(("heads", "widths"), [((3, 3), (4, 4)), ((4, 1), (1, 6)), ((1, 1), (6, 1))])
def test_heads_widths_scale_and_sizes(kernel, heads, widths):
    check((4, 1, 5), (4, 1, 5), sizes=(4, 1, 5), heads=heads, widths=widths, is_causal=True, scale=-0.7)
    check((4, 1, 5), (4, 1, 5), heads=heads, widths=widths, is_causal=True, scale=0.2)
    check((2, 2, 0), (4, 1, 5), sizes=[4, 1, 5], heads=heads, widths=widths, scale=30)


@pytest.mark.parametrize(("backend", "replicas"), HOSTS)
def test_every_back_end(backend, replicas):
    check((5, 0, 3)[:replicas], (5, 0, 3)[:replicas], backend, is_causal=True)


@pytest.mark.parametrize("backend", ["simulator", SLOW_GLOO, pytest.param("simulator+cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, "autocast"])
def test_narrow_floats_stay_within_their_rounding(kernel, backend, dtype):
    sizes, narrow = (9, 20, 6), torch.bfloat16 if dtype == "autocast" else dtype
    inputs, upstream = problem(35, 35)
    inputs, upstream = [x.to(narrow) for x in inputs], upstream.to(narrow)

    def fn(group, q, k, v):
        with torch.autocast(device_for(backend), torch.bfloat16, enabled=dtype == "autocast"):
            out = ps.nn.ring_attention(q, k, v, group, is_causal=True)
        assert out.dtype == narrow
        return out

    given = [x.float() for x in inputs] if dtype == "autocast" else inputs
    actual = split(backend, fn, given, upstream, sizes, sizes)
    for ours, exact in zip(actual, expected(inputs, upstream, is_causal=True)):
        assert (ours - exact).norm() < 2 * torch.finfo(narrow).eps * exact.norm()


@pytest.mark.parametrize(("batch", "heads", "keys"), [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_nothing_to_attend_to(kernel, batch, heads, keys):
    def replica(group):
        q, k = (torch.randn(batch, heads, length, 4, requires_grad=True) for length in (3, keys))
        out = ps.nn.ring_attention(q, k, k, group)
        out.sum().backward()
        assert out.shape == q.grad.shape == q.shape and k.grad.shape == k.shape
        assert not out.any() and not q.grad.any()

    run(replica, 3)


def test_no_tensor_grows_with_the_square_of_the_length(monkeypatch):
    monkeypatch.setattr(attention_kernels.Kernel, "longest", 64)

    def replica(group):
        q, k, v = (torch.randn(1, 1, 256, 8, requires_grad=True) for _ in range(3))
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            out = ps.nn.ring_attention(q, k, v, group, is_causal=True)
        assert sum(saved) == 4 * q.numel() + 256
        with torch.profiler.profile(record_shapes=True) if group.rank == 1 else torch.enable_grad() as profile:
            (out + ps.nn.ring_attention(q, k, v, group)).sum().backward()
        shapes = [shape for event in profile.events() for shape in event.input_shapes] if profile else []
        return max((math.prod(shape) for shape in shapes if all(type(n) is int for n in shape)), default=None)

    assert run(replica, 2)[1] == 256 * 16  # a block of keys and values, and also a tile of scores


@pytest.mark.skipif(cuda_attention is None, reason="needs torch 2.1")
def test_cudas_ops_accept_our_arguments(monkeypatch):
    monkeypatch.setattr(attention, "kernel_for", lambda *_: attention_kernels.FusedOnCuda())
    inputs = [x.float().to("meta").requires_grad_() for x in problem(37, 45)[0]]
    out = ps.nn.ring_attention(*inputs, 1, is_causal=True)
    assert out.shape == (2, 6, 37, 3)
    assert [x.shape for x in torch.autograd.grad(out.sum(), inputs)] == [x.shape for x in inputs]


def test_a_second_derivative_is_refused():
    def replica(group):
        x = torch.randn(1, 2, 3, 4, requires_grad=True)
        (grad,) = torch.autograd.grad(ps.nn.ring_attention(x, x, x, group).sum() + (x**3).sum(), x, create_graph=True)
        with pytest.raises(ps.ShardError, match="ring_attention has no second derivative"):
            grad.sum().backward()

    run(replica, 3)


def test_a_poptorch_trace_is_refused():
    x = torch.randn(1, 2, 3, 4)
    with pytest.raises(ps.ShardError, match="ring_attention does not run on the IPU"):
        differentiate_on_ipu("double", lambda n, x: ps.nn.ring_attention(x, x, x, n), [[x], [x]], [x, x])


X = torch.zeros(1, 4, 3, 2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"query": X[0]}, r"query of 3 dims.*must be \(batch, heads, length, width\)"),
        ({"value": X[:, :, :2]}, "the value the key's heads and length"),
        ({"key": X[:, :3], "value": X[:, :3]}, "3 key heads cannot serve 4 query heads"),
        ({"key": X.double()}, "one floating dtype"),
        ({"key": [1.0]}, "key must be a plain torch.Tensor"),
        ({"scale": torch.tensor(1.0)}, "scale must be a number"),
        ({"sizes": (3, 3)}, "each of the 3 replicas"),
        ({"sizes": (3, 2, 3)}, "a length of 2, but it has 3 keys"),
        ({"query": X[:, :, :1], "sizes": (3, 3, 3), "is_causal": True}, "but it has 1 queries"),
        ({"is_causal": True}, "is_causal=False, but replica 1 has .*is_causal=True"),
        ({"query": X[:, :2], "key": X[:, :2], "value": X[:, :2]}, "only the lengths may differ"),
    ],
)
def test_one_replicas_bad_call_raises_on_all(change, words):
    def replica(group):
        arguments = {"query": X, "key": X, "value": X, **(change if group.rank == 1 else {})}
        with pytest.raises(ps.ShardError, match=words):
            ps.nn.ring_attention(**arguments, replication_factor=group)

    ps.run_replicas(replica, 3)


@pytest.mark.parametrize(("key", "value"), [((1, 4), (1, 4)), ((2, 4), (2, 2))])
def test_one_fault_on_all_replicas_is_no_disagreement_whatever_their_lengths(key, value):
    def replica(group):
        length = (5, 3, 4)[group.rank]
        words = rf"must be \(batch, heads.*This replica's query, key and value are \(2, 4, {length}, 8\)"
        with pytest.raises(ps.ShardError, match=words) as caught:
            ps.nn.ring_attention(*(torch.zeros(*start, length, 8) for start in ((2, 4), key, value)), group)
        assert not isinstance(caught.value, ps.ReplicaMismatchError)

    ps.run_replicas(replica, 3)
