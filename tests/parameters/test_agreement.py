"""Replicas that share a parameter are compared before each update, in our steps and in a user's loop."""

import copy

import pytest
import torch
from harness import CPU_BACKENDS, run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.collectives.compat import CAN_COMPILE
from poptorch_shard.parameters import agreement

NAMES = ("data", "tensor")
IDS = torch.arange(12).reshape(4, 3) % 9


def build(mesh, activation=nn.Tanh):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(9, 4, sparse=True), nn.LayerNorm(4), nn.Linear(4, 7), activation(), nn.Linear(7, 5)
    )
    return model if mesh is None else ps.parallelize(model, mesh, {"2": ps.nn.Column(), "4": ps.nn.Row()})


def loss_fn(output):
    return (output - 1).square().mean()


def stepper(model, mesh, how, parameters=None):
    optimizer = torch.optim.SGD(parameters or model.parameters(), lr=0.5)
    if how == "our step":
        return ps.training_model(model, optimizer, mesh, loss_fn=loss_fn)

    def backward(ids):
        optimizer.zero_grad()
        loss_fn(model(ids)).backward()
        if mesh is not None and how != "no reduction":
            ps.reduce_gradients(model, mesh)

    return lambda ids: optimizer.step(lambda: backward(ids)) if how == "closure" else (backward(ids), optimizer.step())


@pytest.mark.parametrize("how", ["our step", "own loop"])
@pytest.mark.parametrize("shape", [(1, 3), (2, 2)])
def test_rounding_on_one_replica_does_not_make_weights_drift(shape, how, monkeypatch):
    monkeypatch.setattr(agreement, "BUCKET_BYTES", 32)

    def train(group):
        mesh = group and ps.Mesh.from_shape(shape, NAMES)
        model = build(mesh)
        whole = [model[0].weight, model[1].weight, model[4].bias]
        for parameter in whole if group and group.rank == 1 else ():
            parameter.register_hook(lambda grad: grad * (1 + 2**-22))  # as a kernel does that adds in any order
        step = stepper(model, mesh, how if group else "own loop")
        for _ in range(8):
            step(IDS)
        return [parameter.detach() for parameter in whole]

    first, *others = run(train, shape[0] * shape[1])
    assert_close(others, [first] * len(others), rtol=0, atol=0)
    assert_close(first, train(None))


def raises_before_the_update(model, step, words, ids=IDS):
    before = ps.full_state_dict(model)
    with pytest.raises(ps.ReplicaMismatchError, match=words):
        step(ids)
    assert_close(ps.full_state_dict(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("how", ["our step", "own loop", "closure"])
def test_a_missing_sum_is_an_error_on_all_replicas(how, backend):
    def body(_):
        model = build(mesh := ps.Mesh([0, 1, 2]), nn.PReLU)
        words = "the gradient of 3.weight differs between replicas 0 and 1.*ps.nn.sum_gradients"
        raises_before_the_update(model, stepper(model, mesh, how), words)

    run(body, 3, backend=backend)


@pytest.mark.parametrize("how", ["our step", "own loop"])
def test_a_small_difference_at_any_later_step_is_an_error(how):
    def body(group):
        model = build(mesh := ps.Mesh.from_shape((2, 2), NAMES))
        step = stepper(model, mesh, how)
        for _ in range(6):
            step(IDS)
        model[1].bias.register_hook(lambda grad: grad * (1 + 0.004 * (group.rank == 3)))
        raises_before_the_update(model, step, r"gradient of 1.bias differs.*One value is \S+ and \S+$")

    run(body, 4)


@pytest.mark.parametrize("shape", [(3, 1), (2, 2)])
@pytest.mark.parametrize("change", [lambda model: model, copy.deepcopy], ids=["model", "copy"])
def test_a_forgotten_reduction_is_an_error_also_for_the_shards(shape, change):
    def body(_):
        model = change(build(mesh := ps.Mesh.from_shape(shape, NAMES)))
        step = stepper(model, mesh, "no reduction", [model[2].weight])
        words = r"the gradient of 2.weight differs.*ps.reduce_gradients\(model\)"
        raises_before_the_update(model, step, words, IDS[mesh["data"].rank :][:1])

    run(body, shape[0] * shape[1])


def test_replicas_along_another_axis_may_train_apart():
    def train(row, mesh):
        model = build(mesh)
        stepper(model, mesh, "no reduction")(IDS[row : row + 1])
        return ps.full_state_dict(model)

    found = run(lambda g: train(g.rank // 2, ps.Mesh.from_shape((2, 2), ("ensemble", "tensor"))), 4)
    assert_close(found, [train(rank // 2, None) for rank in range(4)])


@pytest.mark.parametrize("name", ["1.weight", "2.weight"])
def test_a_parameter_that_is_frozen_on_one_replica(name):
    def body(group):
        model = build(mesh := ps.Mesh([0, 1]))
        model.get_parameter(name).requires_grad_(bool(group.rank))
        raises_before_the_update(model, stepper(model, mesh, "own loop"), f"{name} has a gradient on only one of")

    run(body, 2)


def test_layers_built_by_hand_are_compared_in_a_users_loop():
    def body(group):
        torch.manual_seed(group.rank)
        up, down = (
            ps.nn.ColumnParallelLinear(4, 6, replication_factor=2),
            ps.nn.RowParallelLinear(6, 4, replication_factor=2),
        )
        model = nn.ModuleDict({"block": nn.Sequential(up, down)})
        model.block(torch.ones(4)).sum().backward()
        with pytest.raises(ps.ReplicaMismatchError, match="block.1.bias is replicated, but differs"):
            torch.optim.SGD([down.bias], lr=0.1).step()

    run(body, 2)


def test_other_optimizers_and_equal_gradients_cost_no_transfer():
    def body(group):
        step = stepper(build(mesh := ps.Mesh([0, 1, 2])), mesh, "own loop")
        with ps.collectives.record() as calls:
            step(IDS)
        own = nn.Linear(2, 2)
        for _ in range(group.rank):  # a model of this replica's own
            own(torch.rand(2)).sum().backward()
            torch.optim.SGD(own.parameters(), lr=0.1).step()
        return [call.op for call in calls]

    assert run(body, 3) == [["all_reduce"] * 2] * 3


class Takes(nn.Sequential):
    def forward(self, ids, mask=None, cache=None):
        return super().forward(ids)


def compiled(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model,
        copy.deepcopy,
        pytest.param(compiled, marks=pytest.mark.skipif(not CAN_COMPILE, reason="old")),
    ],
    ids=["model", "copy", "compiled"],
)
def test_the_first_calls_compare_the_inputs(change):
    def body(group):
        model = Takes(nn.Linear(3, 4))
        model, x = change(ps.parallelize(model, ps.Mesh([0, 1]), {"0": ps.nn.Column(gather_output=True)})), IDS.float()
        model(x, IDS, cache=x + group.rank)
        for own, mask in [(x + group.rank, IDS), (x, IDS + group.rank)]:
            with pytest.raises(ps.ReplicaMismatchError, match="replicas 0 and 1 passed different batches.*sampler"):
                model(own, mask, cache=x)

    run(body, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", ["doubled", "negated", "reordered", "constant", "one row doubled", "one element"])
def test_a_large_gradient_that_differs(fault, dtype):
    def train(group):
        model = build(ps.Mesh([0, 1]))
        model.register_parameter("large", nn.Parameter(torch.zeros(512, 512, dtype=dtype)))
        grad, row = torch.randn(512, 512).to(dtype), (torch.arange(512) == 7)[:, None]
        pairs = {
            "doubled": (grad, grad * 2),
            "negated": (grad, -grad),
            "reordered": (grad, grad.flip(0)),
            "constant": (torch.ones_like(grad), torch.ones_like(grad) * 2),
            "one row doubled": (grad * row, grad * row * 2),
            "one element": (grad, grad + 100 * (row & row.T)),
        }
        model.large.grad = pairs[fault][group.rank]
        with pytest.raises(ps.ReplicaMismatchError, match="the gradient of large differs"):
            torch.optim.SGD(model.parameters(), lr=0.1).step()

    ps.run_replicas(train, 2)


def test_clipping_counts_all_of_a_whole_gradient_that_came_from_a_split_weight():
    def norm(group):
        model = build(group and ps.Mesh([0, 1, 2]))
        model.register_parameter("anchor", nn.Parameter(torch.ones(7, 4)))
        (model[2].weight - model.anchor).square().sum().backward()
        return ps.clip_grad_norm_(model, 1.0), model.anchor.grad.clone()

    for found in ps.run_replicas(norm, 3):
        assert_close(found, norm(None))


def test_inputs_are_compared_in_each_mode_and_again_later(monkeypatch):
    monkeypatch.setattr(agreement, "THEN_EVERY", 6)

    def body(group):
        model = build(ps.Mesh([0, 1]))
        for _ in range(5):
            model.eval()(IDS)
        for training in (True, False):
            with pytest.raises(ps.ReplicaMismatchError, match="passed different batches"):
                model.train(training)(IDS.roll(group.rank))

    run(body, 2)
