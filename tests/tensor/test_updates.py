"""Changing a ShardTensor, in place or by an optimizer, does what it does to a dense tensor."""

import copy
import operator

import pytest
import torch
from harness import run
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard import Mesh, Partial, Replicate, Shard, ShardTensor, shard_tensor

OPTIMIZERS = {
    "SGD": lambda params: torch.optim.SGD(params, 0.1),
    "momentum": lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, weight_decay=0.1),
    "Adam with decay": lambda params: torch.optim.Adam(params, 0.1, weight_decay=3),
    "L-BFGS": lambda params: torch.optim.LBFGS(params, 0.1, max_iter=3),
}
LEAVES = {
    "scattered": lambda whole, mesh: shard_tensor(whole, mesh, [Partial()], requires_grad=True),
    "in thirds": lambda whole, mesh: ShardTensor.from_local(whole / 3, mesh, [Partial()]).requires_grad_(),
    "copied": lambda whole, mesh: copy.deepcopy(shard_tensor(whole, mesh, [Partial()], requires_grad=True)),
}


def train(t, local, make):
    optimizer = make([local])

    def closure():
        optimizer.zero_grad()
        loss = (t * t * t * t).sum()
        loss.backward()
        return loss.item()

    optimizer.step(closure)
    optimizer.step(closure=closure)
    return t


def dense_after_training(whole, make):
    leaf = whole.clone().requires_grad_()
    return train(leaf, leaf, make).detach()


@pytest.mark.parametrize("leaf", LEAVES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_optimizer_moves_a_partial_leaf_by_one_step(optimizer, leaf):
    whole = torch.rand(2, 5, dtype=torch.float64)

    def body(_):
        t = LEAVES[leaf](whole, Mesh([2, 0, 1]))
        return train(t, t.to_local(), OPTIMIZERS[optimizer]).full_tensor().detach()

    assert_close(run(body, 3), [dense_after_training(whole, OPTIMIZERS[optimizer])] * 3)


@pytest.mark.parametrize(
    ("backend", "grid", "placements"),
    [
        ("shm", [0, 1], [Partial()]),
        ("simulator", [[3, 1], [0, 2]], [Shard(0), Partial()]),
        ("simulator", [[3, 1], [0, 2]], [Partial(), Partial()]),
    ],
)
def test_a_partial_leaf_keeps_the_whole_gradient(backend, grid, placements):
    def body(_):
        t = shard_tensor(torch.ones(3), Mesh(grid), placements, requires_grad=True)
        optimizer = torch.optim.SGD([t.to_local()], 0.1)
        (t * t).sum().backward()
        optimizer.step()
        assert_close([t.full_tensor(), t.grad.full_tensor()], [torch.full((3,), 0.8), torch.full((3,), 2.0)])
        assert (t.to_local().grad == 2).all()

    run(body, Mesh(grid).size(), backend=backend)


@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.Tensor.requires_grad_])
def test_terms_that_are_parameters_of_their_own_each_take_a_step(make):
    def body(group):
        own = make(torch.tensor(0.5))
        optimizer, t = torch.optim.SGD([own], 0.1), ShardTensor.from_local(own, Mesh([0, 1]), [Partial()])
        (t * t).backward()
        optimizer.step()
        if make is not torch.nn.Parameter:
            with pytest.raises(ps.ShardError, match="cannot know what to train"):
                torch.optim.SGD([t.to_local()], 0.1).step()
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
        t **= 2  # a leaf, so this is a new tensor
        return t.is_leaf, y.item()

    expected = ((whole.exp() @ whole.exp().T).sum() + (2 * whole).exp().sum()).item()
    assert run(body, 2) == [(False, pytest.approx(expected))] * 2


def test_a_view_of_a_leaf_cannot_change_in_place():
    def body(_):
        leaf = shard_tensor(torch.ones(2, 2), Mesh([0, 1]), [Shard(0)], requires_grad=True)
        view = leaf.T
        with pytest.raises(ps.ShardError, match=r"t = t \+ x"):
            view += 1
        return leaf.sum().item()

    assert run(body, 2) == [4, 4]
