"""Models whose gradients pass between the data replicas, and the gradients of a step's arguments."""

import contextlib
import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import SLOW_GLOO, run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps

SIZES = [4, 2, 3]


class Net(nn.Module):
    """Mixes the positions of a sequence, which `group` splits, if there is one."""

    def __init__(self, how="ring", by_mask=False):
        super().__init__()
        self.how, self.by_mask, self.group = how, by_mask, None
        self.table, self.qkv, self.head = nn.Embedding(7, 4), nn.Linear(4, 12), nn.Linear(4, 7)
        self.double()

    def mix(self, q, k, v):
        if self.how == "fan out":  # it moves nothing in forward
            scale = self.qkv.bias[:4]
            if self.group is not None:
                scale = (
                    ps.collectives.all_reduce_cross_replica_sum(scale / 3, self.group, True) + scale.detach() * 2 / 3
                )
            return q * scale
        if self.group is None:
            return F.scaled_dot_product_attention(q, k, v)
        if self.how == "ring":
            return ps.nn.ring_attention(q, k, v, self.group)
        k, v = (ps.collectives.all_gather_cross_replica(x, self.group, dim=2, sizes=SIZES) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    def forward(self, ids, labels, reduction="mean"):
        q, k, v = self.qkv(self.table(ids)).unsqueeze(1).chunk(3, -1)
        is_local = self.how == "later" and (ids == 6).all()
        logits = self.head(q if is_local else self.mix(q, k, v)).flatten(0, 2)
        if self.by_mask:  # 0 / 0 where there is no label, also in backward
            mask = labels.flatten() >= 0
            return (logits.square().sum(1) * mask).sum() / mask.sum()
        return F.cross_entropy(logits, labels.flatten(), reduction=reduction)


def sequences(unlabelled):
    ids = torch.randint(6, (2, 9), generator=torch.Generator().manual_seed(0))
    return ids, ids.masked_fill(torch.arange(9) < unlabelled, -100)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def on(group, dense):
    model = copy.deepcopy(dense)
    model.group = group
    return model


def step_of(model, mesh=None, **options):
    mesh = mesh or ps.Mesh([0, 1, 2], ("data",))
    return ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), mesh, **options)


def check_step(dense, ids, labels, backend="simulator", **options):
    reference = copy.deepcopy(dense)
    (loss := reference(ids, labels)).backward()

    def replica(group):
        step = step_of(model := on(group, dense), batch="local", **options)
        losses = [step(*(x.split(SIZES, 1)[group.rank] for x in (ids, labels))) for _ in range(2)]
        return losses, gradients(model)

    assert_close(run(replica, 3, backend=backend), [([loss.detach()] * 2, gradients(reference))] * 3)


@pytest.mark.parametrize("steps", [1, 2, 3])  # with 3, a micro-batch is empty
@pytest.mark.parametrize("unlabelled", [3, 5])  # with 5, the first replica has no label
@pytest.mark.parametrize("how", ["ring", "gather", "fan out"])
def test_the_step_gives_the_dense_gradients(how, unlabelled, steps):
    check_step(Net(how), *sequences(unlabelled), accumulation_steps=steps)


@pytest.mark.parametrize("backend", [SLOW_GLOO])
def test_in_processes(backend):
    check_step(Net(), *sequences(5), backend=backend)


def test_a_mean_over_nothing_sends_no_nan():
    check_step(Net(by_mask=True), *sequences(5), loss_weight=lambda _, labels: (labels >= 0).sum())


def test_only_a_later_micro_batch_communicates():
    dense, (ids, labels) = Net("later"), sequences(3)
    ids[0] = 6
    reference = copy.deepcopy(dense)
    (sum(reference(ids[i : i + 1], labels[i : i + 1]) for i in range(2)) / 2).backward()

    def replica(group):
        step = step_of(model := on(group, dense), batch="local", accumulation_steps=2)
        step(*(x.split(SIZES, 1)[group.rank] for x in (ids, labels)))
        return gradients(model)

    assert_close(run(replica, 3), [gradients(reference)] * 3)


@pytest.mark.parametrize("how", ["ring", "gather"])
def test_no_rows_at_the_first_call_raise_on_all(how):
    dense = Net(how)

    def replica(group):
        step = step_of(on(group, dense), batch="local")
        with pytest.raises(ps.ReplicaMismatchError, match=None if group.rank else "give each replica a row"):
            step(*(x.split(SIZES, 1)[group.rank][: 2 * bool(group.rank)] for x in sequences(0)))

    ps.run_replicas(replica, 3)


def test_rings_within_the_data_axis():
    dense, (ids, labels) = Net(), sequences(5)
    labels[1, 6] = -100
    reference = copy.deepcopy(dense)
    reference(ids, labels).backward()

    def replica(group):
        model = on(ps.collectives.new_group([0, 1], [2, 3]), dense)
        step = step_of(model, ps.Mesh([0, 1, 2, 3], ("data",)), batch="local")
        step(*(x.chunk(2)[group.rank // 2].split([4, 5], 1)[group.rank % 2] for x in (ids, labels)))
        return gradients(model)

    assert_close(run(replica, 4), [gradients(reference)] * 4)


@pytest.mark.parametrize("how", ["ring", "gather", "fan out"])
def test_late_weights_are_refused_and_the_recipe_is_exact(how):
    dense, (ids, labels) = Net(how), sequences(5)
    reference = copy.deepcopy(dense)
    reference(ids, labels).backward()

    def replica(group):
        model, mesh = on(group, dense), ps.Mesh([0, 1, 2], ("data",))
        own = [x.split(SIZES, 1)[group.rank] for x in (ids, labels)]
        model(*own).backward()
        with pytest.raises(ps.ShardError, match=r"weights \[0.0, 2.0, 6.0\] come too late.*sum_loss \* 3 / global_c"):
            ps.reduce_gradients(model, mesh, weight=(own[1] != -100).sum())
        other = on(None, dense)  # whose gradients have passed nowhere
        other(*own).backward()
        ps.reduce_gradients(other, mesh, weight=group.rank)
        model.zero_grad()
        (model(*own, "sum") * 3 / 8).backward()
        ps.reduce_gradients(model, mesh)
        return gradients(model)

    assert_close(run(replica, 3), [gradients(reference)] * 3)


@pytest.mark.parametrize("how", ["repcolcol", "rowcolrow", "colrowrow", "colrowrep", "layer"])
def test_late_weights_are_refused_after_a_sharded_product(how):
    crosses = how != "colrowrep"  # whose backward pass is local

    def replica(group):
        model, mesh = nn.Linear(2, 300), ps.Mesh([0, 1, 2], ("data",))
        x = model(torch.randn(120, 2))  # too large to go through the plain collectives
        if how == "layer":
            out = ps.nn.ColumnParallelLinear(300, 6, replication_factor=group).requires_grad_(False)(x)
        else:
            out = ps.sharded.sharded_matmul(x, torch.randn(300, 900), group, how)
        out.square().mean().backward()
        with pytest.raises(ps.ShardError, match="come too late") if crosses else contextlib.nullcontext():
            ps.reduce_gradients(model, mesh, weight=1 + group.rank)

    run(replica, 3)


@pytest.mark.parametrize("axis", ["data", "rows"])
@pytest.mark.parametrize("how", ["behind another model", "checkpoint", "two checkpoints", "second tower"])
def test_late_weights_are_refused_however_far_the_model_is(how, axis):
    def replica(group):
        model, other, mesh = nn.Linear(2, 2), nn.Linear(2, 2), ps.Mesh([0, 1, 2], (axis,))
        gather = partial(ps.collectives.all_gather_cross_replica, replication_factor=group)
        again = partial(checkpoint, use_reentrant=True)
        work = {
            "behind another model": lambda x: gather(other(x)),
            "checkpoint": partial(again, gather),
            "two checkpoints": partial(again, lambda x: again(gather, x * 2)),
            "second tower": lambda x: gather(x) + gather(other(torch.ones(2))),
        }[how]
        for weight in [None] * (axis != "data") + [1 + group.rank] * 2:  # another name is known from the first call
            work(model(torch.ones(2))).square().sum().backward()
            with pytest.raises(ps.ShardError, match="come too late") if weight else contextlib.nullcontext():
                ps.reduce_gradients(model, mesh, data_axis=axis, weight=weight)
            ps.reduce_gradients(model, mesh, data_axis=axis)

    ps.run_replicas(replica, 3)


@pytest.mark.parametrize("depth", [2, 3])
@pytest.mark.parametrize("how", ["fan out", "repcolcol", "layer"])
def test_late_weights_are_refused_if_nested_checkpoints_communicate_only_in_backward(how, depth):
    def replica(group):
        model, mesh = nn.Linear(2, 2), ps.Mesh([0, 1, 2], ("data",))
        work = {
            "fan out": lambda x: ps.collectives.all_reduce_cross_replica_sum(x, group, True),
            "repcolcol": lambda x: ps.sharded.sharded_matmul(x, torch.ones(2, 2), group, how),
            "layer": ps.nn.ColumnParallelLinear(2, 6, replication_factor=group),
        }[how]
        for _ in range(depth):
            work = partial(checkpoint, lambda x, inner=work: inner(x * 2), use_reentrant=True)
        work(model(torch.ones(1, 2))).square().sum().backward()
        with pytest.raises(ps.ShardError, match="come too late"):
            ps.reduce_gradients(model, mesh, weight=1 + group.rank)

    run(replica, 3)


@pytest.mark.parametrize("rows", [2, 7])
@pytest.mark.parametrize("batch", ["global", "local"])
def test_arguments_get_the_whole_batchs_gradients(batch, rows):
    dense, x = nn.Linear(4, 4).double(), torch.randn(rows, 4, dtype=torch.float64)

    def loss_fn(y):
        return y.sin().mean()

    def replica(group):
        own = slice(None) if batch == "global" else slice(*[0, 2, 2, 7][group.rank : group.rank + 2])
        model, reference = copy.deepcopy(dense), copy.deepcopy(dense)
        ours, theirs = x[own].clone().requires_grad_(), x.clone().requires_grad_()
        loss_fn(reference(theirs * reference.bias)).backward()
        step_of(model, loss_fn=loss_fn, batch=batch, accumulation_steps=2)(ours * model.bias)
        assert_close(gradients(model), gradients(reference))
        if len(ours):
            assert_close(ours.grad, theirs.grad[own])

    run(replica, 3)


class Shift(torch.autograd.Function):
    forward = staticmethod(lambda _, x: ps.collectives.shift_cross_replica(x, 3))
    backward = staticmethod(lambda _, gradient: ps.collectives.shift_cross_replica(gradient, 3, offset=-1))


@pytest.mark.parametrize("backend", ["simulator", "shm"])
@pytest.mark.parametrize("how", ["function", pytest.param("compiled", marks=pytest.mark.slow)])
def test_late_weights_are_refused_after_a_backward_that_is_not_ours(backend, how):
    def body(group):
        model, mesh = nn.Linear(4, 4), ps.Mesh([0, 1, 2], ("data",))
        shift = Shift.apply
        if how == "compiled":
            shift = torch.compile(lambda x: ps.collectives.shift_cross_replica(x.sin(), 3), backend="aot_eager")
        for _ in range(3):  # so that the call has a shortcut
            shift(model(torch.ones(4))).square().sum().backward()
            with pytest.raises(ps.ShardError, match="backward has passed gradients"):
                ps.reduce_gradients(model, mesh, weight=1 + group.rank)
            ps.reduce_gradients(model, mesh)

    run(body, 3, backend=backend)
