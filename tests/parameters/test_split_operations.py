"""A split weight gives the dense values and gradients, operation by operation."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from harness import run
from split_layouts import LAYOUTS, SHAPE, plain, split, values
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps

A, ROW, COLUMN, X = values(seed=1), values(4, seed=2), values(7, 1, seed=3), values(3, 4, seed=4)
IDS, MASK = torch.tensor([5, 0, 5, 3]), values(seed=5) > 0
UNARY = ["abs", "neg", "exp", "sin", "tanh", "sigmoid", "relu", "erf", "sign", "round", "floor", "square", "reciprocal"]
UNARY += ["isnan", "isfinite", "clone", "detach"]
TOTALS = ["sum", "nansum", "mean", "max", "min", "amax", "amin", "any", "all", "norm"]

# Each takes two weights of one layout. These need no other replica.
LOCAL = {
    **{name: lambda w, v, name=name: getattr(w, name)() for name in UNARY},
    "arithmetic": lambda w, v: (2 * w - v / 3 + w * v, 1 / v, w**2, 2**w, w.detach() // 0.5, w % 0.7),
    "dense operands": lambda w, v: (w + A, A * w, w * ROW, COLUMN - w, w * torch.tensor(3.0)),
    "comparisons": lambda w, v: (w > v, w == A, w <= 0, (w > 0) & ~(v > 0)),
    "selection": lambda w, v: (torch.where(MASK, w, v), w.masked_fill(v > 0, 2), torch.maximum(w, v), w.clamp(-1, 0.5)),
    "three operands": lambda w, v: (w.addcmul(v, A, value=2), w.lerp(v, 0.3), w.addcdiv(A, v)),
    "casts": lambda w, v: (w.float(), w.to(torch.bfloat16), w.long(), w.type_as(ROW.float()), w.cpu(), w.contiguous()),
    "like": lambda w, v: (torch.zeros_like(w), torch.ones_like(w), torch.full_like(w, 3), w.new_zeros(w.shape)),
    "new": lambda w, v: (w.new_ones(2, 3), w.new_full(SHAPE, 2), w.new_tensor([1, 2]), w.T.new_zeros(3)),
    "random": lambda w, v: (torch.randn_like(w), torch.rand_like(w), torch.randint_like(w, 9), torch.rand(2)),
    "two results": lambda w, v: torch.frexp(w.detach()),
    "lists": lambda w, v: torch._foreach_add([w.detach(), ROW, v.detach()], [v.detach(), ROW, A], alpha=2),
    "facts": lambda w, v: (
        len(w),
        w.numel(),
        w.shape,
        w.stride(),
        w.T.shape,
        w[1:].storage_offset(),
        w.is_same_size(v),
    ),
    "views that are the whole": lambda w, v: (w.T.T + 1, w[:] * 2, w.view(7, 4) - v, w.expand(7, 4).exp()),
}
# These send a few numbers.
REDUCING = {
    **{name: lambda w, v, name=name: getattr(torch, name)(w) for name in TOTALS},
    "norms": lambda w, v: [torch.linalg.vector_norm(w, order) for order in (1, 2, 3, torch.inf, -torch.inf, -1)],
    "count": lambda w, v: (
        torch.linalg.vector_norm(w.detach().relu(), 0),
        (w > 0).sum(),
        (w > 9).any(),
        (w > -9).all(),
    ),
    "all dims": lambda w, v: (w.sum((0, 1), keepdim=True), w.mean((-1, 0)), w.amax((0, 1)), w.sum(dtype=torch.float32)),
    "penalty": lambda w, v: w.square().sum() + (w - v).abs().mean(),
    "narrow": lambda w, v: (w.detach().bfloat16().sum(), w.detach().bfloat16().norm(), w.detach().float().mean()),
    "not finite": lambda w, v: [f(w.detach() / (A > -1)) for f in (torch.sum, torch.max, torch.min, torch.norm)],
    "NaN": lambda w, v: [f(w.detach().log()) for f in (torch.sum, torch.max, torch.amin, torch.norm, torch.nansum)],
    "norm of each": lambda w, v: torch._foreach_norm([w.detach(), ROW, v.detach()], 2),
}
GATHERING = {
    "products": lambda w, v: (X @ w.T, w @ v.T, F.linear(X, w, v[:, 0]), w.mT @ COLUMN, torch.einsum("ij,ik", w, v)),
    "along a dim": lambda w, v: (w.sum(0), w.mean(1), w.norm(dim=-1), *w.max(0), w.var(1), w.cumsum(0), w.softmax(0)),
    "statistics": lambda w, v: (w.std(), w.median(), w.argmax(), w.prod(), w.logsumexp((0, 1)), w.count_nonzero()),
    "order": lambda w, v: (*w.sort(0), *w.flatten().topk(5), w.flip(0), w.roll(2, 0), w.tril(), w.detach().unique()),
    "indexing": lambda w, v: (
        w[2],
        w[-1, 1],
        w[1:6:2],
        w[:, 1:3],
        w[IDS],
        w[MASK],
        w[None],
        w[3:3],
        w[v > 0],
        w[5:, -1],
    ),
    "lookups": lambda w, v: (F.embedding(IDS, w), w.index_select(0, IDS), w.gather(0, IDS[None])),
    "shapes": lambda w, v: (
        w.flatten(),
        w.view(2, 14),
        w.T.reshape(-1),
        w.T.contiguous(),
        w.diagonal(),
        w.repeat(2, 1),
    ),
    "several views": lambda w, v: (*w.chunk(3), *w.split([1, 3], 1), *w.unbind(1), *w, w.unfold(0, 3, 2) + 0),
    "views of views": lambda w, v: (w[1:].T[2:][0], w.view(-1)[5:18].view(13, 1).expand(13, 2), w[2:5].detach()[1] + 0),
    "other dtypes": lambda w, v: (w.detach().view(torch.int32)[3:], torch.view_as_complex(w.view(7, 2, 2))[4:].abs()),
    "joining": lambda w, v: (torch.cat([w, v, A]), torch.stack([w, A]), F.pad(w, (1, 2)), torch.kron(w, X)),
    "larger results": lambda w, v: (w * values(2, 7, 4), w[0] + v, w[:, :1] * ROW),
    "linear algebra": lambda w, v: (torch.linalg.svdvals(w), torch.linalg.pinv(w), torch.linalg.matrix_norm(w)),
    "functions": lambda w, v: (F.normalize(w), F.layer_norm(w, (4,)), F.mse_loss(w, v), F.cosine_similarity(w, v)),
    "dropout": lambda w, v: (F.dropout(w, 0.5), torch.bernoulli(w.detach().sigmoid()), torch.rand(2)),
    "to Python": lambda w, v: (w.tolist(), w[0, 1].item(), torch.equal(w, w.clone()), torch.allclose(w, v)),
    "to NumPy": lambda w, v: w.detach().numpy().tolist(),
    "changed under autograd": lambda w, v: [(y := w * 2).__setitem__(slice(1, 4), v[:3]), y.T[1].mul_(3), y][1:],
    "sparse": lambda w, v: w.detach().to_sparse().to_dense(),
    "complex": lambda w, v: ((z := torch.complex(w, v)).conj() * z, z.imag, z.abs().sum()),
}
READS = {**LOCAL, **REDUCING, **GATHERING}


def assign(target, index, value):
    target[index] = value


def set_data(w, value):
    w.data = value


WRITES = {
    "arithmetic": lambda w, v: w.mul_(2).add_(v, alpha=3).sub_(A).div_(ROW).clamp_(min=-2).addcmul_(v, COLUMN),
    "filling": lambda w, v: (w.zero_(), v.fill_(3), w.masked_fill_(MASK, 2)),
    "copying": lambda w, v: (w.copy_(A), v.copy_(ROW)),
    "from a view": lambda w, v: (w.copy_(v[2]), v.add_(w[:, :1])),
    "into a dense tensor": lambda w, v: (A.clone().copy_(w), A.clone().add_(v), torch.mul(w, v, out=A.clone())),
    "items": lambda w, v: (assign(w, 2, 0), assign(w, (4, 1), 7), assign(v, slice(1, 6, 2), X), assign(w, -1, v[0])),
    "indices": lambda w, v: (assign(w, IDS[1:], X), assign(v, MASK, 5), assign(w, v > 1, 0), assign(v, (IDS, 2), 1)),
    "views": lambda w, v: (
        w.T[1].add_(1),
        w.view(-1)[5:9].neg_(),
        v.diagonal().zero_(),
        v.chunk(2, 1)[1].mul_(w[:, :2]),
    ),
    "views of one tensor": lambda w, v: (w[0].add_(w[6]), torch._foreach_mul_([v[:, 0], v[:, 1]], 2)),
    "an earlier view": lambda w, v: [view := w[2:5], w.add_(1), view * 1, view.mul_(2)],
    "data": lambda w, v: (w.data.mul_(2), w.data[3].zero_(), v.detach().T.copy_(A.T)),
    "assigned data": lambda w, v: (set_data(w, A.clone()), set_data(v, v.data.float() + 1)),
    "assigned to a dense one": lambda w, v: (set_data(p := nn.Parameter(A.clone()), w.data * 2), p)[1],
    "out": lambda w, v: (torch.add(v, A, out=w), torch.mm(COLUMN, ROW[None], out=v), torch.neg(ROW, out=w[1])),
    "two outs": lambda w, v: torch.sort(v, 0, out=(w, torch.empty(SHAPE, dtype=torch.long)))[1],
    "not elementwise": lambda w, v: (w.addmm_(v, X.T @ X), v.index_add_(0, IDS[1:], X), w.renorm_(2, 0, 1), v.tril_()),
    "scattering": lambda w, v: (w.scatter_(0, IDS[None], 4), v.fill_diagonal_(2), w.cumsum_(0)),
    "lists": lambda w, v: torch._foreach_addcmul_([w, ROW.clone()], [v, ROW], [A, ROW], [2, 3]),
    "odd lists": lambda w, v: (torch._foreach_add_([dense := A.clone(), v[1], w], [w, ROW, A]), dense),
    "draws": lambda w, v: (w.normal_(1, 2), v.uniform_(), w[2:4].exponential_(), torch.rand(2)),
    "initialisers": lambda w, v: (nn.init.kaiming_uniform_(w), nn.init.xavier_normal_(v), torch.rand(2)),
    "more of them": lambda w, v: (nn.init.trunc_normal_(w), nn.init.orthogonal_(v)),
    "a copy's shape": lambda w, v: (w.clone().t_().unsqueeze_(0).mul_(2), v.data.t_()[1].zero_()),
    "yet more": lambda w, v: (nn.init.eye_(w), nn.init.sparse_(v, 0.5)),
    "a vector": lambda w, v: nn.utils.vector_to_parameters(nn.utils.parameters_to_vector([v, w]) * 2, [w, v]),
}


def outcome(function, layout, mode=contextlib.nullcontext):
    """The results, both weights afterwards, and their gradients from random upstream ones."""
    w, v = split(values(seed=6), layout), split(values(seed=7), layout)
    torch.manual_seed(0)
    with mode(), ps.collectives.record() as calls:
        result = function(w, v)
    outputs = [x for x in (result if isinstance(result, (list, tuple)) else [result]) if torch.is_tensor(x)]
    outputs = [x for x in outputs if x.requires_grad and mode is contextlib.nullcontext]
    if outputs:
        torch.autograd.backward(outputs, [values(1, *x.shape, seed=i, dtype=x.dtype)[0] for i, x in enumerate(outputs)])
    assert layout is None or all(type(x) is ps.SplitTensor for x in (w, v, w.grad, v.grad) if x is not None)
    return plain([result, w, v, w.grad, v.grad]), sum(call.bytes for call in calls)


def check(function, mode=contextlib.nullcontext):
    expected, _ = outcome(function, None, mode)
    results = run(lambda _: {layout: outcome(function, layout, mode) for layout in LAYOUTS}, 3)
    for own in results:
        assert_close({name: found for name, (found, _) in own.items()}, dict.fromkeys(own, expected), equal_nan=True)
    return max(sent for own in results for _, sent in own.values())


@pytest.mark.parametrize("name", READS)
def test_reading(name):
    sent = check(READS[name])
    assert (sent == 0) == (name in LOCAL)
    assert name not in REDUCING or sent <= 6 * 2 * 8  # six numbers from each of the other replicas


@pytest.mark.parametrize("name", WRITES)
def test_writing(name):
    check(WRITES[name], torch.no_grad)


@pytest.mark.parametrize("name", ["arithmetic", "casts", "norms", "products", "indexing", "shapes", "functions"])
def test_reading_in_inference_mode(name):
    check(READS[name], torch.inference_mode)


def test_writing_in_inference_mode():
    check(WRITES["views"], torch.inference_mode)


def test_a_second_derivative():
    def function(w, v):
        loss = (X @ (w * v).T).tanh().sum() + w.norm() + v[2:].exp().sum()
        return torch.autograd.grad(loss, [w, v], create_graph=True)

    check(function)


def test_weights_of_different_layouts_combine():
    def function(first, second):
        w, v = split(values(), first), split(A, second)
        (result := w * v).backward(A)
        with torch.no_grad():
            w.add_(v)
        return plain([result, w, w.grad, v.grad])

    assert_close(run(lambda _: function("fused", "columns, one empty"), 3), [function(None, None)] * 3)


def test_a_view_gathers_only_its_rows():
    def body(_):
        w = split(values(), "uneven rows")
        with ps.collectives.record() as calls:
            assert_close(w[4] + 0, values()[4])
        return sum(call.bytes for call in calls)

    assert run(body, 3) == [32, 0, 32]


@pytest.mark.parametrize(
    "change",
    [
        lambda w: nn.Parameter(w, False).t_(),
        lambda w: w.resize_(28),
        lambda w: w.set_(A),
        lambda w: torch.mm(X, X.T, out=w),
        lambda w: set_data(w, X),
        lambda w: setattr(w, "grad", X),
        lambda w: w[1:].to_local(),
        lambda w: w.storage(),
        lambda w: torch.from_dlpack(w),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_what_cannot_be_right_raises_and_changes_nothing(change):
    def body(_):
        w = split(values(), "fused").detach()
        with pytest.raises(ps.ShardError, match=r"a weight of shape \(7, 4\)"):
            change(w)
        return w.full_tensor()

    assert_close(run(body, 3), [values()] * 3)


def test_a_change_through_numpy_is_refused():
    with pytest.raises(ValueError, match="read-only"):
        run(lambda _: assign(split(values(), "fused").detach().numpy(), 0, 1), 3)
