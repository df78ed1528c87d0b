"""The output layer and its loss in chunks, against dense torch."""

import pytest
import torch
import torch.nn.functional as F
from harness import CPU_BACKENDS, differentiate, run
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import poptorch_shard as ps
from poptorch_shard.nn import linear_loss


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(linear_loss, "CHUNK_ELEMENTS", 36)
    monkeypatch.setattr(linear_loss, "FEWEST_CLASSES", 2)


def problem(vocabulary, dtype=torch.float64):
    hidden, weight, bias = (torch.randn(shape, dtype=dtype) for shape in [(2, 6, 5), (vocabulary, 5), (vocabulary,)])
    return hidden, weight, bias, torch.arange(12).view(2, 6) * 5 % vocabulary


def derivatives(loss_of, tensors, upstream, directions):
    leaves = [x.clone().requires_grad_() for x in tensors]
    loss = loss_of(*leaves)
    first = torch.autograd.grad(loss, leaves, upstream, retain_graph=True)
    second = torch.autograd.grad(
        torch.autograd.grad(loss, leaves, upstream, create_graph=True), leaves, directions, allow_unused=True
    )
    return loss.detach(), first, [torch.zeros_like(x) if d is None else d for d, x in zip(second, leaves)]


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("sizes", [(8, 8, 7), (1, 10, 2), (3, 0, 4)], ids=str)
def test_values_and_two_derivatives(sizes, reduction, smoothing):
    *tensors, target = problem(sum(sizes))
    options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": 2}
    upstream, directions = (
        torch.randn((2, 6) if reduction == "none" else ()).double(),
        list(map(torch.randn_like, tensors)),
    )

    def own(whole, rank):
        return [whole[0], *(x.split(sizes)[rank] for x in whole[1:])]

    def body(g):
        def loss(hidden, weight, bias):
            return ps.nn.linear_cross_entropy(hidden, weight, target, g, vocab_size=sum(sizes), bias=bias, **options)

        return derivatives(loss, own(tensors, g.rank), upstream, own(directions, g.rank))

    def dense(hidden, weight, bias):
        return F.cross_entropy(F.linear(hidden, weight, bias).mT, target, **options)

    loss, first, second = derivatives(dense, tensors, upstream, directions)
    assert_close(run(body, 3), [(loss, own(first, r), own(second, r)) for r in range(3)], rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("backend", "sizes"), [*((b, (4, 0, 7)) for b in CPU_BACKENDS), ("double", (4, 4, 4)), ("double", (4, 4, 3))]
)
def test_on_every_back_end(backend, sizes):
    hidden, weight, _, target = problem(sum(sizes), torch.float32)
    leaves, upstream = [x.clone().requires_grad_() for x in (hidden, weight)], torch.randn(2, 6)
    loss = F.cross_entropy(F.linear(*leaves).mT, target, reduction="none")
    loss.backward(upstream)

    def shards(x):  # the IPU's are padded
        return [F.pad(rows, (0, 0, 0, (max(sizes) - len(rows)) * (backend == "double"))) for rows in x.split(sizes)]

    def fn(group, hidden, weight):
        labels = target.to(hidden.device)
        return ps.nn.linear_cross_entropy(hidden, weight, labels, group, vocab_size=sum(sizes), reduction="none")

    actual = differentiate(backend, fn, [[hidden, rows] for rows in shards(weight)], [upstream] * 3)
    assert_close(actual, [[loss.detach(), leaves[0].grad, rows] for rows in shards(leaves[1].grad)])


def test_large_and_masked_logits():
    hidden, weight, bias, _ = problem(9)
    bias[:5], target = -torch.inf, torch.arange(12).view(2, 6) % 4 + 5  # the first replica has no class left

    def gradient(loss_of):
        x = (1000 * hidden).requires_grad_()
        return (loss := loss_of(x)).detach(), torch.autograd.grad(loss, x)

    def body(g):
        own = weight.chunk(3)[g.rank], target, g
        return gradient(lambda x: ps.nn.linear_cross_entropy(x, *own, vocab_size=9, bias=bias.chunk(3)[g.rank]))

    assert_close(run(body, 3), [gradient(lambda x: F.cross_entropy(F.linear(x, weight, bias).mT, target))] * 3)


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_gives_a_float32_loss(autocast):
    hidden, weight, _, target = (x.round() if x.is_floating_point() else x for x in problem(12, torch.float32))
    expected = F.cross_entropy(F.linear(hidden, weight).mT, target)  # these logits are exact in bfloat16

    def body(g):
        x, w = (
            t.to(torch.float32 if autocast else torch.bfloat16).clone().requires_grad_()
            for t in (hidden, weight.chunk(3)[g.rank])
        )
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = ps.nn.linear_cross_entropy(x, w, target, g, vocab_size=12)
        loss.backward()
        assert (x.grad.dtype, w.grad.dtype) == (x.dtype, w.dtype)
        return loss.detach()

    assert_close(run(body, 3), [expected] * 3)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.elements = max(self.elements, out.numel() if torch.is_tensor(out) else 0)
        return out


def test_no_tensor_is_as_large_as_the_logits():
    hidden, weight = torch.randn(40, 2, requires_grad=True), torch.randn(50, 2, requires_grad=True)
    with Largest() as largest:
        ps.nn.linear_cross_entropy(hidden, weight, torch.arange(40), 1, vocab_size=50).backward()
    assert largest.elements == weight.numel()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden": torch.ones(3, 4)}, r"got hidden \(3, 4\), weight \(2, 5\)"),
        ({"bias": torch.ones(6)}, r"bias \(6,\), but needs"),
        ({"weight": torch.ones(6, 5)}, "does not fit vocab_size=6"),
        ({"weight": torch.ones(2, 5).double()}, "cast one of them"),
        ({"target": torch.tensor([0, 1, 6])}, "target 6.*0 to 5"),
        ({"reduction": "avg"}, "'avg'"),
    ],
)
def test_bad_input(change, words):
    def body(group):
        good = {"hidden": torch.ones(3, 5), "weight": torch.ones(2, 5), "target": torch.tensor([0, 1, 2])}
        with pytest.raises(ps.ShardError, match=words):
            ps.nn.linear_cross_entropy(**{**good, **change}, replication_factor=group, vocab_size=6)

    run(body, 3)


@pytest.mark.parametrize(("classes", "products"), [(3, 3), (6, 8)])
def test_only_a_single_chunk_is_kept_for_backward(classes, products):
    class Count(TorchDispatchMode):
        seen = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.seen += func is torch.ops.aten.mm.default
            return func(*args, **kwargs or {})

    hidden, weight, _, target = problem(classes)
    with Count() as count:
        leaves = hidden.requires_grad_(), weight.requires_grad_()
        ps.nn.linear_cross_entropy(*leaves, target, 1, vocab_size=classes).backward()
    assert count.seen == products
