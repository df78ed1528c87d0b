"""What PopTorch would get silently wrong: each is right, or refused by name."""

import copy
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps

MESH = ps.Mesh.from_shape((2, 2), ("data", "tensor"), "ipu")
X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([0, 0, 0, 1, 2, 2, 1, 2])


class Net(nn.Module):
    gain = 1.0

    def __init__(self, finish):
        super().__init__()
        self.pre, self.up, self.down, self.finish = nn.Linear(4, 4), nn.Linear(4, 7), nn.Linear(7, 3), finish
        self.register_buffer("classes", torch.tensor([1.0, 4.0, 9.0]))
        self.register_buffer("mask", torch.tensor([True, False, True]))
        self.register_buffer("count", torch.tensor(1))
        self.settings = {"sizes": [1, 2]}

    def forward(self, x, *args, **kwargs):
        return self.finish(self, self.down(self.up(self.pre(x)).tanh()) * self.gain, *args, **kwargs)


def pair(finish=lambda _, out: (out - 1).square().mean()):
    dense = Net(finish)
    return dense, ps.parallelize(copy.deepcopy(dense), MESH, {"up": ps.nn.Column(), "down": ps.nn.Row()})


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def dense_step(dense, optimizer, *args, **kwargs):
    optimizer.zero_grad()
    (loss := dense(*args, **kwargs)).backward()
    optimizer.step()
    return loss.detach()


@contextmanager
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def summed(out, y, **options):
    return F.cross_entropy(out, y, reduction="sum", **options)


# Losses

N = {"n": torch.tensor(5)}
COUNT = {"num_items_in_batch": torch.tensor(5)}
RIGHT = {
    "argument": (lambda m, out, y, n: summed(out, y, ignore_index=0) / n, N),
    "converted": (lambda m, out, y, n: 0.5 * summed(out, y, weight=m.classes) / n.float().clamp(min=1), N),
    "int": (lambda m, out, y, num_items_in_batch: summed(out, y) / num_items_in_batch, {"num_items_in_batch": 5}),
    "bare sum": (lambda m, out, y, num_items_in_batch: out.square().sum() / num_items_in_batch, COUNT),
    "other loss": (lambda m, out, y, n: F.mse_loss(out, torch.ones_like(out), reduction="sum") / n, N),
    "a mean over a temperature": (lambda m, out, y, n: F.cross_entropy(out, y) / n, N),
    "a sum over the rows": (lambda m, out, y, n: summed(out, y) / len(y) / n, N),
    "a sum": (lambda m, out, y: summed(out, y), {}),
    "a reciprocal": (lambda m, out, y, n: summed(out, y) * (1 / n), N),
    "two means": (lambda m, out, y: F.cross_entropy(out, y) + out.square().mean(), {}),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_loss_divided_by_an_argument_is_the_whole_batchs(poptorch, name):
    finish, given = RIGHT[name]
    dense, model = pair(finish)
    with quiet():
        forward = ps.inference_model(model, MESH, options=poptorch.Options().deviceIterations(2))
        assert_close(forward(X, Y, **given), dense(X, Y, **given))
        step = ps.training_model(model, sgd(model), MESH, accumulation_steps=2)
        assert_close(step(X, Y, **given), dense_step(dense, sgd(dense), X, Y, **given))
    assert_close(ps.full_state_dict(model), dense.state_dict())


@pytest.mark.parametrize(
    "finish",
    [
        lambda m, out, y: F.cross_entropy(out, y, weight=m.classes),
        lambda m, out, y: F.cross_entropy(out, y, ignore_index=0) + out.mean(),
        lambda m, out, y: (out[:, 0] * (y > 0)).sum() / (y > 0).sum(),
        lambda m, out, y: summed(out, y) + out.mean(),
        lambda m, out, y: F.cross_entropy(out, y).sqrt(),
    ],
)
def test_parts_that_need_other_weights_are_exact_in_inference_and_refused_in_training(poptorch, finish):
    dense, model = pair(finish)
    assert_close(ps.inference_model(model, MESH)(X, Y), dense(X, Y))
    with pytest.raises(ps.ShardError, match="PopTorch gives the parts equal weights"):
        ps.training_model(model, sgd(model), MESH)(X, Y)


def test_the_counts_are_compared_at_every_call(poptorch):
    dense, model = pair(lambda m, out, y: F.cross_entropy(out, y, weight=m.classes, ignore_index=0))
    step, even = ps.training_model(model, sgd(model), MESH), torch.tensor([0, 1, 2, 2, 2, 1, 0, 2])
    assert_close(step(X, even), dense(X, even))
    with pytest.raises(ps.ShardError, match="different counts.*has made this batch's update"):
        step(X, Y)


def test_batch_norm_over_parts_is_refused_unless_the_user_asks_for_their_mean(poptorch):
    dense, model = pair()
    dense.pre, model.pre = nn.BatchNorm1d(4, track_running_stats=False), nn.BatchNorm1d(4, track_running_stats=False)
    with pytest.raises(ps.ShardError, match="batch_norm in pre, which mixes the rows.*loss_weight="):
        ps.training_model(model, sgd(model), MESH)(X)
    with pytest.raises(ps.ShardError, match="equal weights, but loss_weight gives"):
        ps.training_model(model, sgd(model), MESH, loss_weight=lambda x: x.abs().sum())(X)
    assert_close(ps.training_model(model, sgd(model), MESH, loss_weight=len)(X), sum(map(dense, X.chunk(2))) / 2)


def test_a_loss_fn_may_hold_the_hosts_parameters(poptorch):
    dense, model = pair()
    weight = model.pre.weight
    step = ps.training_model(model, sgd(model), MESH, loss_fn=lambda loss: loss + weight.square().sum())
    (expected := dense(X) + dense.pre.weight.square().sum()).backward()
    sgd(dense).step()
    assert_close(step(X), expected)
    assert_close(ps.full_state_dict(model), dense.state_dict())


# Outputs


@pytest.mark.parametrize(
    ("finish", "words"),
    [
        (lambda m, out: (out.flatten(), len(out)), r"output\[1\] is a plain int"),
        (lambda m, out: out.softmax(0), "softmax in the model, which mixes the rows"),
        (lambda m, out: [row.sum() for row in out.unbind()], "output has a tensor for each row"),
    ],
)
def test_outputs_that_cannot_be_joined_are_refused(poptorch, finish, words):
    dense, model = pair(finish)
    with pytest.raises(ps.ShardError, match=words):
        ps.inference_model(model, MESH)(X)
    in_one_part = ps.inference_model(copy.deepcopy(dense), ps.Mesh([0, 1], device_type="ipu"), data_axis=None)
    assert_close(in_one_part(X), dense(X), check_dtype=False)


def test_an_object_that_holds_outputs_is_refused(poptorch):
    _, model = pair(lambda m, out: (out, SimpleNamespace(value=out)))
    with pytest.raises(ps.ShardError, match=r"output\[1\] is a SimpleNamespace, whose tensors cannot leave"):
        ps.inference_model(model, MESH)(X)


def test_outputs_are_joined_by_what_they_are(poptorch):
    dense, model = pair(lambda m, out: ((out > 0).sum(), out.T, m.classes * 1, m.pre.weight * 1, out.mean(0), 3))
    assert_close(ps.inference_model(model, MESH)(X), dense(X), check_dtype=False)


# What PopTorch would not run as torch does


def test_a_gradient_hook_is_refused(poptorch):
    _, model = pair()
    model.up.weight.register_hook(torch.neg)
    with pytest.raises(ps.ShardError, match="has a gradient hook.*autograd_proxy"):
        ps.training_model(model, sgd(model), MESH)


DRAWS = {
    "dropout": lambda out, on: F.dropout(out, 0.5, on),
    "dropout1d": lambda out, on: F.dropout1d(out, 0.5 * on),
    "scaled_dot_product_attention": lambda out, on: F.scaled_dot_product_attention(*[out[:, None]] * 3, None, 0.5 * on),
    "randn_like": lambda out, on: out + torch.randn_like(out) if on else out,
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_are_refused_on_a_tensor_axis(poptorch, name):
    dense, model = pair(lambda m, out, on: DRAWS[name](out, on).mean())
    with pytest.raises(ps.ShardError, match=f"calls {name}, whose random numbers"):
        ps.training_model(model, sgd(model), MESH)(X, True)
    assert_close(ps.training_model(model, sgd(model), MESH)(X, False), dense(X, False))


def test_logits_of_a_column_layer_need_their_sizes(poptorch):
    def finish(net, out, sizes):
        return ps.nn.cross_entropy(out, torch.ones_like(out[:, 0]).int(), 4, vocab_size=5, sizes=sizes)

    dense, mesh = Net(finish), ps.Mesh([0, 1, 2, 3], device_type="ipu")
    dense.down = nn.Linear(7, 5)
    model = ps.parallelize(copy.deepcopy(dense), mesh, {"down": ps.nn.Column()})
    with pytest.raises(ps.ShardError, match=r"splits 5 features as \(2, 1, 1, 1\).*pass sizes="):
        ps.inference_model(model, mesh)(X, None)
    dense.finish = lambda net, out: F.cross_entropy(out, torch.ones(8).long())
    assert_close(ps.inference_model(model, mesh)(X, (2, 1, 1, 1)), dense(X))


@pytest.mark.parametrize("library", ["torch", "poptorch"])
@pytest.mark.parametrize(
    ("name", "changes"),
    [("AdamW", {"weight_decay": 0.5, "betas": (0.5, 0.9), "eps": 0.1}), ("SGD", {"weight_decay": 0.5})],
)
def test_a_schedule_may_change_a_setting_that_was_left_at_its_default(poptorch, library, name, changes):
    dense, model = pair()
    optimizer = getattr({"torch": torch, "poptorch": poptorch}[library].optim, name)(model.parameters(), lr=0.1)
    step, reference = ps.training_model(model, optimizer, MESH), getattr(torch.optim, name)(dense.parameters(), lr=0.1)
    for _ in range(3):
        assert_close(step(X), dense_step(dense, reference, X))
        optimizer.param_groups[0].update(changes), reference.param_groups[0].update(changes)


def test_momentum_can_start_only_before_the_first_call(poptorch):
    dense, model = pair()
    optimizer, reference = sgd(model), sgd(dense)
    step = ps.training_model(model, optimizer, MESH)
    for momentum in (0.9, 0.5, 0.7):
        optimizer.param_groups[0]["momentum"] = reference.param_groups[0]["momentum"] = momentum
        assert_close(step(X), dense_step(dense, reference, X))
    (step := ps.training_model(model, optimizer := sgd(model), MESH))(X)
    optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(ps.ShardError, match="momentum was 0 when PopTorch compiled"):
        step(X)


def test_poptorch_alone_refuses_a_new_value_for_a_constant(poptorch):
    model = Net(lambda _, out: poptorch.identity_loss(out, "mean"))
    executor = poptorch.trainingModel(model, optimizer=(optimizer := poptorch.optim.AdamW(model.parameters(), 0.1)))
    executor(X)
    optimizer.param_groups[0]["weight_decay"] = 0.5
    with pytest.raises(poptorch.Error, match="constants were"):
        executor.setOptimizer(optimizer)


def test_a_scheduler_and_a_plain_subclass_give_no_warning(poptorch):
    dense, model = pair()
    optimizers = [type("Named", (torch.optim.SGD,), {})(m.parameters(), lr=0.1) for m in (model, dense)]
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in optimizers]
    step = ps.training_model(model, optimizers[0], MESH)
    with quiet():
        for _ in range(3):
            assert_close(step(X), dense_step(dense, optimizers[1], X))
            schedulers[0].step(), schedulers[1].step()


def test_options_of_another_type_are_refused(poptorch):
    with pytest.raises(ps.ShardError, match="options must be a poptorch.Options or None, got {}"):
        ps.inference_model(pair()[1], MESH, options={})


# The optimizer's state


@pytest.mark.parametrize("anew", [True, False], ids=["new step", "same step"])
def test_a_poptorch_optimizer_resumes_exactly(poptorch, anew):
    dense, model = pair()
    optimizer, reference = poptorch.optim.Adam(model.parameters(), 0.1), torch.optim.Adam(dense.parameters(), 0.1)
    step = ps.training_model(model, optimizer, MESH)
    with quiet():
        assert_close(step(X), dense_step(dense, reference, X))
        weights, state = copy.deepcopy((dense.state_dict(), optimizer.state_dict()))
        step(-X)
        optimizer = poptorch.optim.Adam(model.parameters(), 0.1) if anew else optimizer
        model.load_state_dict(weights), optimizer.load_state_dict(state)
        step = ps.training_model(model, optimizer, MESH) if anew else step
        for _ in range(3):
            assert_close(step(X), dense_step(dense, reference, X))
