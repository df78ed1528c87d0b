"""Changing a ShardTensor, in place or by an optimizer, does what it does to a dense tensor."""

import copy
import operator

import pytest
import torch
from harness import run
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard import Mesh, Partial, Replicate, Shard, ShardTensor, shard_tensor

LEAVES = {
    "scattered": lambda whole, mesh: shard_tensor(whole, mesh, [Partial()], requires_grad=True),
    "in thirds": lambda whole, mesh: ShardTensor.from_local(whole / 3, mesh, [Partial()]).requires_grad_(),
    "copied": lambda whole, mesh: copy.deepcopy(shard_tensor(whole, mesh, [Partial()], requires_grad=True)),
}


@pytest.mark.parametrize("leaf", LEAVES)
def test_a_partial_leaf_is_stepped_as_a_whole_and_never_by_its_terms(leaf):
    whole = torch.rand(2, 5, dtype=torch.float64)

    def body(_):
        t = LEAVES[leaf](whole, Mesh([2, 0, 1]))
        (t * t).sum().backward()
        with pytest.raises(ps.ShardError, match=r"once for each replica.*t -= lr \* t.grad"):
            t.to_local()
        with torch.no_grad():
            t -= 0.1 * t.grad
        return t.full_tensor().detach()

    assert_close(run(body, 3), [0.8 * whole] * 3)


@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.Tensor.requires_grad_])
def test_terms_that_are_parameters_of_their_own_each_take_a_step(make):
    def body(group):
        own = make(torch.tensor(0.5))
        optimizer, t = torch.optim.SGD([own], 0.1), ShardTensor.from_local(own, Mesh([0, 1]), [Partial()])
        (t * t).backward()
        optimizer.step()
        return own.item()

    assert run(body, 2) == [pytest.approx(0.3)] * 2


def rewrapped(t):
    return ShardTensor.from_local(t.to_local(), t.mesh, t.placements)


ALIASES = {  # of a ShardTensor, and of a dense one
    "T": (lambda t: t.T,) * 2,
    "transpose of T": (lambda t: t.T.transpose(0, 1),) * 2,
    "detach": (lambda t: t.detach(),) * 2,
    "to": (lambda t: t.to(t.dtype),) * 2,
    "redistribute": (lambda t: t.redistribute(t.placements), lambda t: t),
    "to_local and from_local": (rewrapped, lambda t: t),
    "to_local of T": (lambda t: rewrapped(t.T), lambda t: t.T),
    "copy": (copy.copy, lambda t: t),
}


@pytest.mark.parametrize("through_alias", [False, True])
@pytest.mark.parametrize("alias", ALIASES)
def test_aliases_see_a_change_in_place(alias, through_alias):
    x, w, upstream = (torch.rand(4, 4, dtype=torch.float64) + 1 for _ in range(3))

    def program(x, w, make_alias, update):
        u = x + 0
        v = make_alias(u)
        update(v if through_alias else u, w)
        return u + 2 * v

    for update in (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow):
        leaves = [x.clone().requires_grad_(), w.clone().requires_grad_()]
        out = program(*leaves, ALIASES[alias][1], update)
        expected = [out.detach(), *torch.autograd.grad(out, leaves, upstream)]

        def body(_, update, expected):
            for placement in (Shard(0, (3, 0, 1)), Replicate(), Partial()):
                leaves = [shard_tensor(each, Mesh([0, 1, 2]), [placement], requires_grad=True) for each in (x, w)]
                out = program(*leaves, ALIASES[alias][0], update)
                out.backward(upstream)
                assert_close([out.full_tensor(), *(leaf.grad.full_tensor() for leaf in leaves)], expected)

        run(body, 3, update, expected)


def test_a_change_in_place_that_nobody_sees_keeps_what_backward_needs():
    whole = torch.randn(3, 3)

    def body(_):
        t = shard_tensor(whole, Mesh([0, 1]), [Shard(0)], requires_grad=True)
        u = t.exp()
        y = (u @ u.T).sum()
        y.item()
        u *= u
        y += u.sum()
        y.backward()
        with pytest.raises(ps.ShardError, match="a leaf that requires grad"):
            t **= 2
        return y.item()

    expected = ((whole.exp() @ whole.exp().T).sum() + (2 * whole).exp().sum()).item()
    assert run(body, 2) == [pytest.approx(expected)] * 2


def test_an_activation_in_place_keeps_no_copy_for_backward():
    def count_saved(leaf):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            (leaf + 1).relu_().sin()
        return len({x.data_ptr() for x in saved})

    def body(_):
        return count_saved(shard_tensor(torch.ones(4, 3), Mesh([0, 1]), [Shard(0)], requires_grad=True))

    assert run(body, 2) == [count_saved(torch.ones(4, 3, requires_grad=True))] * 2


def test_a_view_of_a_leaf_cannot_change_in_place():
    def body(_):
        leaf = shard_tensor(torch.ones(2, 2), Mesh([0, 1]), [Shard(0)], requires_grad=True)
        view = leaf.T
        with pytest.raises(ps.ShardError, match=r"t = t \+ x"):
            view += 1
        return leaf.sum().item()

    assert run(body, 2) == [4, 4]


VIEWS = {
    "whole": lambda x: x,
    "columns": lambda x: x[:, :2],
    "every other row": lambda x: x[::2],
    "rows": lambda x: x[1:],
    "a column": lambda x: x[:, 1],
    "T": lambda x: x.T,
    "permuted twice": lambda x: x.T.permute(1, 0),
    "chunk": lambda x: x.chunk(2, 1)[0].detach(),
    "unbind": lambda x: x[None, :, :2].unbind()[0],
    "expanded": lambda x: x[:, :1].expand(3, 2),
    "computed from T": lambda x: x.T + 1,
}
COPIES_OR_NOT = {
    "contiguous": lambda x: x.contiguous(),
    "reshape": lambda x: x.reshape(-1),
    "same shape": lambda x: x.reshape(x.shape),
    "ravel": lambda x: x.ravel(),
}


@pytest.mark.parametrize("then", COPIES_OR_NOT)
def test_a_copy_is_made_wherever_dense_torch_makes_one(then):
    def changed(x, view):
        source = VIEWS[view](x)
        COPIES_OR_NOT[then](source).mul_(2)
        return source + 0

    def body(_, view, placement):
        return changed(shard_tensor(whole, Mesh([0, 1, 2]), [placement]), view).full_tensor()

    whole = torch.arange(9.0).view(3, 3)
    for view in VIEWS.keys() - {"expanded"} if then == "same shape" else VIEWS:
        expected = changed(whole.clone(), view)
        for placement in (Shard(0), Shard(1), Shard(0, (2, 0, 1))):
            try:
                assert_close(run(body, 3, view, placement), [expected] * 3, msg=f"{view}, {placement}")
            except ps.ShardError as error:  # only for a true view, whose data had to move
                assert "reach only one" in str(error) and not torch.equal(expected, VIEWS[view](whole)), view


@pytest.mark.parametrize("dim", [0, 1])
def test_the_pieces_of_tensor_split_may_change_in_place(dim):
    whole, upstream = torch.randn(2, 5, 4, dtype=torch.float64)

    def use(leaf):
        x = leaf + 1
        x.tensor_split(2, dim)[1].mul_(3)
        x.square().backward(upstream)
        return x, leaf.grad

    def body(_):
        return [
            each.full_tensor() for each in use(shard_tensor(whole, Mesh([0, 1, 2]), [Shard(0)], requires_grad=True))
        ]

    assert_close(run(body, 3), [use(whole.clone().requires_grad_())] * 3)


def test_a_plain_tensor_takes_a_shard_tensors_values_in_place():
    x, upstream = torch.randn(4, 3), torch.randn(3)

    def use(t):
        totals = [torch.ones(3)]
        for total in totals:
            total += t.square().sum(0)
        totals[0].backward(upstream)
        return totals[0].detach()

    def body(_):
        t = ps.shard_tensor(x, ps.Mesh([0, 1, 2]), [ps.Shard(0)]).requires_grad_()
        return use(t), t.grad.full_tensor()

    dense = x.clone().requires_grad_()
    torch.testing.assert_close(ps.run_replicas(body, 3), [(use(dense), dense.grad)] * 3)
