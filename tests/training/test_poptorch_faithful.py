"""What PopTorch would get silently wrong: each is right, refused by name, or warned of."""

import copy
import warnings
from contextlib import contextmanager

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
    ("finish", "words"),
    [
        (lambda m, out, y, n: F.cross_entropy(out, y, weight=m.classes), r"different counts .*\[7.0, 31.0\]"),
        (lambda m, out, y, n: F.cross_entropy(out, y, ignore_index=0), r"different counts .*\[1.0, 4.0\]"),
        (lambda m, out, y, n: F.cross_entropy(out, y, ignore_index=0) + out.mean(), "different counts"),
        (lambda m, out, y, n: (out[:, 0] * (y > 0)).sum() / (y > 0).sum(), "different counts"),
        (lambda m, out, y, n: summed(out, y), "is a sum over the batch"),
        (lambda m, out, y, n: summed(out, y) / n + out.mean(), "may be divided by a count"),
        (lambda m, out, y, n: summed(out, y) * (1 / n), "may be divided by a count"),
        (lambda m, out, y, n: out.sum() / n, "may be divided by a count"),
    ],
)
def test_parts_that_need_other_weights_are_warned_of_once(poptorch, finish, words):
    _, model = pair(finish)
    for run in (ps.training_model(model, sgd(model), MESH), ps.inference_model(model, MESH)):
        with pytest.warns(UserWarning, match=words):
            run(X, Y, **N)
        with quiet():
            run(X, Y, **N)


def test_the_counts_are_compared_at_every_call(poptorch):
    dense, model = pair(lambda m, out, y: F.cross_entropy(out, y, weight=m.classes, ignore_index=0))
    step, even = ps.training_model(model, sgd(model), MESH), torch.tensor([0, 1, 2, 2, 2, 1, 0, 2])
    with quiet():
        assert_close(step(X, even), dense(X, even))
    with pytest.warns(UserWarning, match="different counts"):
        step(X, Y)


def test_batch_norm_over_parts_is_warned_of(poptorch):
    _, model = pair()
    model.pre = nn.BatchNorm1d(4)
    step = ps.training_model(model, sgd(model), MESH)
    with pytest.warns(UserWarning, match="pre takes its statistics from one part"):
        step(X)
    model.pre.num_batches_tracked.add_(1)  # which it does not read
    with quiet():
        step(X)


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
        (lambda m, out: {"hits": (out > 0).sum()}, r"output\['hits'\] is an integer"),
        (lambda m, out: out.T, r"output has shape \(3, 4\) for a part of 4 rows"),
        (lambda m, out: (out, m.classes * 1), r"output\[1\] has shape \(3,\)"),
        (lambda m, out: [row.sum() for row in out.unbind()], "output has an item for each row"),
    ],
)
def test_outputs_that_cannot_be_joined_are_refused(poptorch, finish, words):
    dense, model = pair(finish)
    with pytest.raises(ps.ShardError, match=words):
        ps.inference_model(model, MESH)(X)
    in_one_part = ps.inference_model(copy.deepcopy(dense), ps.Mesh([0, 1], device_type="ipu"), data_axis=None)
    assert_close(in_one_part(X), dense(X), check_dtype=False)


def test_a_plain_count_in_the_output_is_warned_of(poptorch):
    dense, model = pair(lambda m, out: (out.flatten(), len(out)))
    with pytest.warns(UserWarning, match=r"output\[1\] is a plain value"):
        assert_close(ps.inference_model(model, MESH)(X)[0], dense(X)[0])


# What is compiled in


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m: m.mask.fill_(True), "mask"),
        (lambda m: m.count.data.add_(1), "count"),
        (lambda m: setattr(m, "count", torch.tensor(2)), "count"),
    ],
)
def test_a_changed_bool_or_integer_buffer_is_refused(poptorch, change, name):
    dense, model = pair(lambda m, out: (out * m.mask * m.count).mean())
    runs = [ps.training_model(model, sgd(model), MESH), ps.inference_model(model, MESH)]
    for run in runs * 2:
        model.load_state_dict(dense.state_dict())
        assert_close(run(X), dense(X))
    change(model), change(dense)
    for run in runs:
        with pytest.raises(ps.ShardError, match=f"{name} has changed in 1 element"):
            run(X)
    assert_close(ps.inference_model(model, MESH)(X), dense(X))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: setattr(m, "gain", 2.0), "gain has changed, and is 2.0, but .* it was 1.0"),
        (lambda m: m.settings["sizes"].append(3), "settings has changed"),
        (lambda m: m.pre.eval(), "pre.training has changed, and is False"),
        (lambda m: m.pre.register_forward_hook(lambda *_: None), "pre.forward_hooks has changed"),
    ],
)
def test_a_changed_attribute_or_mode_is_warned_of_once(poptorch, change, words):
    _, model = pair()
    step = ps.training_model(model, sgd(model), MESH)
    with quiet():
        step(X), ps.inference_model(model, MESH)(X), step(X)
    change(model)
    with pytest.warns(UserWarning, match=words):
        step(X)
    with quiet():
        step(X)


@pytest.mark.parametrize("take", [lambda m: m.state_dict()["pre.bias"], lambda m: m.pre.bias.detach()[1:]])
def test_a_view_from_before_a_step_stays_current(poptorch, take):
    dense, model = pair()
    step, ours, theirs = ps.training_model(model, sgd(model), MESH), take(model), take(dense)
    for _ in range(2):
        assert_close(step(X), dense_step(dense, sgd(dense), X))
        assert_close(ours, theirs)
        ours.zero_(), theirs.zero_()
    del ours
    assert_close(step(X), dense_step(dense, sgd(dense), X))
    assert step.wrapped.copyWeightsToHostIfNeeded()  # so the weights had stayed on the device


# Code that PopTorch does not run


class Clipped(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def hooked_output(_, out):
    out.register_hook(torch.neg)
    return out.mean()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m, o: m.up.weight.register_hook(torch.neg), "up.weight has a gradient hook"),
        (lambda m, o: m.pre.register_full_backward_hook(lambda *_: None), "pre has a backward hook"),
        (lambda m, o: setattr(m, "finish", hooked_output), "forward registers a gradient hook"),
        (lambda m, o: setattr(o, "__class__", Clipped), "Clipped has a step method of its own"),
        (lambda m, o: o.register_step_post_hook(lambda *_: None), "SGD has a step hook"),
    ],
)
def test_hooks_and_an_optimizers_own_step_are_warned_of(poptorch, change, words):
    _, model = pair()
    change(model, optimizer := sgd(model))
    with pytest.warns(UserWarning, match=words):
        ps.training_model(model, optimizer, MESH)(X)


def test_a_scheduler_and_a_plain_subclass_give_no_warning(poptorch):
    dense, model = pair()
    optimizers = [type("Named", (torch.optim.SGD,), {})(m.parameters(), lr=0.1) for m in (model, dense)]
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in optimizers]
    step = ps.training_model(model, optimizers[0], MESH)
    with quiet():
        for _ in range(3):
            assert_close(step(X), dense_step(dense, optimizers[1], X))
            schedulers[0].step(), schedulers[1].step()
        assert not optimizers[0].state_dict()["state"]  # and nothing is lost


def test_options_of_another_type_are_refused(poptorch):
    with pytest.raises(ps.ShardError, match="options must be a poptorch.Options or None, got {}"):
        ps.inference_model(pair()[1], MESH, options={})


# The optimizer's state


def test_a_torch_optimizer_that_holds_state_is_refused(poptorch):
    dense, model = pair()
    optimizer, reference = (torch.optim.Adam(m.parameters()) for m in (model, dense))
    step = ps.training_model(model, optimizer, MESH)
    dense_step(dense, reference, X)
    optimizer.load_state_dict(reference.state_dict())
    for call in (lambda: step(X), lambda: ps.training_model(model, optimizer, MESH)):
        with pytest.raises(ps.ShardError, match="Adam holds .*exp_avg.* for 6 parameter"):
            call()


@pytest.mark.parametrize("reset", [lambda o, saved: o.state.clear(), lambda o, saved: o.load_state_dict(saved)])
def test_a_torch_optimizers_state_cannot_be_saved_or_reset_unnoticed(poptorch, reset):
    _, model = pair()
    step = ps.training_model(model, optimizer := torch.optim.Adam(model.parameters()), MESH)
    step(X)
    with pytest.warns(UserWarning, match="state is on the IPU.*poptorch.optim"):
        saved = optimizer.state_dict()
    reset(optimizer, saved)
    with pytest.raises(ps.ShardError, match="state was cleared or loaded on the host"):
        step(X)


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
