"""How the steps feed PopTorch's executors, choose what they train, and move weights between them."""

import copy
import dataclasses
import gc
import io
import pickle
from collections import UserDict

import pytest
import torch
from harness import SDK, poptorch_for
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps

NAMES = ("data", "tensor")
BACKENDS = ["double", pytest.param("sdk", marks=SDK[0].marks)]


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(4, 7), nn.Linear(7, 5), nn.Linear(5, 2)
        self.register_buffer("offset", torch.randn(5))

    def forward(self, x, scale=1.0):
        return self.head(self.down(self.up(x).tanh()) + self.offset) * scale


def loss_fn(y):
    return (y - 1).square().mean()


def pair(shape=(1, 2), names=NAMES, kind=Mlp):
    """A dense model, its sharded copy and the mesh."""
    dense, mesh = kind(), ps.Mesh.from_shape(shape, names, "ipu")
    return dense, ps.parallelize(copy.deepcopy(dense), mesh, {"up": ps.nn.Column(), "down": ps.nn.Row()}), mesh


def dense_step(dense, optimizer, *inputs):
    dense.zero_grad()
    (loss := loss_fn(dense(*inputs))).backward()
    optimizer.step()
    return loss.detach()


def train(step, dense, reference, count=2):
    for x in torch.randn(count, 4, 4):
        assert_close(step(x), dense_step(dense, reference, x))


@pytest.fixture(params=BACKENDS)
def ipu(request):
    with poptorch_for(request.param) as both:
        yield both


# Arguments and outputs


@pytest.mark.parametrize(("shape", "names"), [((1, 2), NAMES), ((2, 2), NAMES), ((2, 2), NAMES[::-1])])
def test_accumulation_and_device_iterations_keep_examples_apart(ipu, shape, names):
    (poptorch, options), (dense, model, mesh) = ipu, pair(shape, names)
    options.deviceIterations(3)
    x, reference = torch.randn(24, 4), torch.optim.SGD(dense.parameters(), lr=0.1)
    assert_close(ps.inference_model(model, mesh, options=options)(x), dense(x))
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1)
    step = ps.training_model(model, optimizer, mesh, loss_fn=loss_fn, accumulation_steps=2, options=options)
    assert_close(step(x), torch.stack([dense_step(dense, reference, part) for part in x.chunk(3)]).mean())
    assert_close(ps.full_state_dict(model), dense.state_dict())


def test_the_options_own_input_grouping_is_overridden(poptorch):
    dense, model, mesh = pair((2, 3))
    options = poptorch.Options().replicationFactor(6).inputReplicaGrouping(3, poptorch.CommGroupType.Consecutive)
    x = torch.randn(8, 4)
    assert_close(ps.inference_model(model, mesh, options=options.deviceIterations(2))(x), dense(x))


def test_a_tensor_without_dims_reaches_every_part(ipu):
    (poptorch, options), (dense, model, mesh) = ipu, pair((2, 2))
    optimizer, reference = poptorch.optim.SGD(model.parameters(), lr=0.1), torch.optim.SGD(dense.parameters(), lr=0.1)
    step = ps.training_model(model, optimizer, mesh, loss_fn=loss_fn, accumulation_steps=2, options=options)
    for x, scale in zip(torch.randn(2, 8, 4), torch.tensor([0.5, 2.0])):
        assert_close(step(x, scale=scale), dense_step(dense, reference, x, scale))


@dataclasses.dataclass
class Box:
    rows: torch.Tensor
    rest: object


class Boxed(Mlp):
    def forward(self, box, *, shift, scale):
        y = super().forward(box.rows + box.rest["more"] + shift, scale)
        return Box(y, {"mean": y.mean(), "name": box.rest["name"]})


def test_dataclasses_mappings_and_keywords_in_any_order(ipu):
    dense, model, mesh = pair((2, 2), kind=Boxed)
    forward = ps.inference_model(model, mesh, options=ipu[1])
    for order in (1, -1):
        box = Box(torch.randn(6, 4), UserDict(more=torch.randn(6, 4), name="a"))
        keywords = dict([("shift", torch.randn(6, 1)), ("scale", torch.randn(6, 1))][::order])
        actual, expected = forward(box, **keywords), dense(box, **keywords)
        assert_close((actual.rows, actual.rest["mean"]), (expected.rows, expected.rest["mean"]))
        assert actual.rest["name"] == "a"


def test_arguments_that_differ_from_the_compiled_ones_are_named(poptorch):
    dense, model, mesh = pair((2, 3))
    forward, x = ps.inference_model(model, mesh), torch.randn(4, 4)
    forward(x, scale=2.0)
    for call, words in [
        (lambda: forward(x[:2], scale=2.0), r"args\[0\] is float32 \(2, 4\), but .* it was float32 \(4, 4\)"),
        (lambda: forward(x, scale=3.0), "scale is 3.0, but .* it was 2.0"),
        (lambda: forward(x), "scale is left out"),
        (lambda: forward(x, scale=torch.tensor(2.0)), r"scale is float32 \(\)"),
    ]:
        with pytest.raises(ps.ShardError, match=words):
            call()
    assert_close(forward(x, scale=2.0), dense(x, 2.0))


def test_a_collective_of_constants_is_not_folded_to_zeros(ipu):
    class Constants(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.tensor([3, 4], dtype=torch.int32))

        def forward(self, x):
            index = ps.collectives.replica_index(self.counts, 2)
            sums = (ps.collectives.all_reduce_cross_replica_sum(y, 2) for y in (torch.ones_like(x), self.counts))
            return *sums, ps.collectives.all_gather_cross_replica(index, 2)

    forward = ps.inference_model(Constants(), ps.Mesh([0, 1], device_type="ipu"), options=ipu[1])
    assert [y.tolist() for y in forward(torch.tensor([torch.nan]))] == [[2], [6, 8], [0, 1]]


# What is trained


@pytest.mark.parametrize("how", ["frozen", "left out"])
@pytest.mark.parametrize("fixed", [("up.", "down."), ("head.", "down.weight")])
def test_only_the_optimizers_unfrozen_parameters_train(ipu, how, fixed):
    (poptorch, options), (dense, model, mesh) = ipu, pair((2, 2))

    def optimizer(kind, module):
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(how != "frozen" or not name.startswith(fixed))
        given = [p for name, p in module.named_parameters() if how == "frozen" or not name.startswith(fixed)]
        return kind(given, lr=0.1, weight_decay=0.1)

    step = ps.training_model(model, optimizer(poptorch.optim.SGD, model), mesh, loss_fn=loss_fn, options=options)
    train(step, dense, optimizer(torch.optim.SGD, dense))
    assert_close(ps.full_state_dict(model), dense.state_dict())
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in dense.parameters()]


def test_a_tied_weight_is_left_out_under_all_its_names(poptorch):
    dense, mesh = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), ps.Mesh([0, 1], ("data",), "ipu")
    dense[1].weight = dense[0].weight
    model = copy.deepcopy(dense)
    step = ps.training_model(model, poptorch.optim.SGD([model[0].bias], lr=0.1), mesh, loss_fn=loss_fn)
    train(step, dense, torch.optim.SGD([dense[0].bias], lr=0.1))
    assert_close(model.state_dict(), dense.state_dict())


def test_what_is_trained_is_settled_at_the_first_call(poptorch):
    dense, model, mesh = pair()
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0.1)
    step = ps.training_model(model, optimizer, mesh, loss_fn=loss_fn)
    model.head.requires_grad_(False)
    with pytest.raises(ps.ShardError, match="nothing to train"):
        step(torch.randn(4, 4))
    optimizer.add_param_group({"params": model.up.parameters(), "lr": 0.3})
    train(step, dense, torch.optim.SGD(dense.up.parameters(), lr=0.3))
    model.head.requires_grad_(True)
    with pytest.raises(ps.ShardError, match="head.weight was frozen, unfrozen"):
        step(torch.randn(4, 4))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (torch.optim.Adagrad, "Adagrad is not supported on the IPU; use SGD"),
        (lambda p: torch.optim.SGD(p, lr=0.1, maximize=True), "maximize=True is not supported"),
        (lambda p: torch.optim.AdamW(p, amsgrad=True), "amsgrad=True is not supported"),
    ],
)
def test_optimizers_that_poptorch_lacks_are_refused(poptorch, make, words):
    _, model, mesh = pair()
    with pytest.raises(ps.ShardError, match=words):
        ps.training_model(model, make(model.parameters()), mesh)


def test_lamb_is_refused_on_shards(poptorch):
    _, model, mesh = pair()
    with pytest.raises(ps.ShardError, match="LAMB would take the norm of each shard.*SGD, Adam, AdamW or RMSprop"):
        ps.training_model(model, poptorch.optim.LAMB(model.parameters()), mesh)


@pytest.mark.parametrize(("name", "settings"), [("SGD", {}), ("Adam", {}), ("AdamW", {"weight_decay": 0.1})])
def test_poptorchs_own_clipping_matches_dense_where_it_is_advised(ipu, name, settings):
    (poptorch, options), dense = ipu, Mlp()
    model, mesh = copy.deepcopy(dense), ps.Mesh.from_shape((2, 1), NAMES, "ipu")
    reference = getattr(torch.optim, name)(dense.parameters(), 0.01, **settings)

    @reference.register_step_pre_hook
    def clip(*_):
        assert nn.utils.clip_grad_norm_(dense.parameters(), 0.05) > 0.05

    optimizer = getattr(poptorch.optim, name)(model.parameters(), 0.01, max_grad_norm=0.05, **settings)
    train(ps.training_model(model, optimizer, mesh, loss_fn=loss_fn, options=options), dense, reference, 3)


# Weights and IPUs


class Tracking(Mlp):
    def forward(self, x):
        self.offset.mul_(0.9).add_(x.mean())
        return super().forward(x)


def test_forward_may_change_a_buffer_in_place_on_a_tensor_axis(ipu):
    (poptorch, options), (dense, model, mesh) = ipu, pair(kind=Tracking)
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1)
    step = ps.training_model(model, optimizer, mesh, loss_fn=loss_fn, options=options)
    train(step, dense, torch.optim.SGD(dense.parameters(), lr=0.1), 3)
    assert_close(ps.full_state_dict(model), dense.state_dict())


def test_data_replicas_keep_buffers_of_their_own_only_if_asked(ipu):
    (poptorch, options), (dense, model, mesh) = ipu, pair((2, 2), kind=Tracking)
    x = torch.randn(4, 4)
    with pytest.raises(poptorch.Error, match=r"broadcastBuffers\(False\)"):
        ps.inference_model(model, mesh, options=options, loss_weight=len)(x)
    forward = ps.inference_model(model, mesh, options=options.broadcastBuffers(False), loss_weight=len)
    assert_close(forward(x), torch.cat([copy.deepcopy(dense)(part) for part in x.chunk(2)]))


@pytest.mark.parametrize("library", ["torch", "poptorch"])
@pytest.mark.parametrize(
    ("name", "settings"), [("SGD", {"momentum": 0.9}), ("AdamW", {"betas": (0.5, 0.9), "eps": 1e-3})]
)
def test_training_and_evaluation_take_turns_on_one_set_of_ipus(poptorch, library, name, settings):
    poptorch.machine.ipus = 2
    dense, model, mesh = pair()
    optimizer = getattr({"torch": torch, "poptorch": poptorch}[library].optim, name)(
        model.parameters(), 0.1, **settings
    )
    reference = getattr(torch.optim, name)(dense.parameters(), 0.1, **settings)
    step, x = ps.training_model(model, optimizer, mesh, loss_fn=loss_fn), torch.randn(3, 4)
    whole, part = ps.inference_model(model, mesh), ps.inference_model(model.head, mesh)
    for lr in (0.05, 0.2):
        train(step, dense, reference)
        assert_close(part(x[:, [0, 1, 2, 3, 0]]), dense.head(x[:, [0, 1, 2, 3, 0]]))
        assert_close(whole(x), dense(x))
        optimizer.param_groups[0]["lr"] = reference.param_groups[0]["lr"] = lr


def test_a_dropped_step_leaves_its_weights_and_frees_its_ipus(poptorch):
    poptorch.machine.ipus = 2
    (dense, model, mesh), (other, sharded, _) = pair(), pair()
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1)
    step = ps.training_model(model, optimizer, mesh, loss_fn=loss_fn)
    train(step, dense, torch.optim.SGD(dense.parameters(), lr=0.1))
    del step
    gc.collect()
    assert_close(ps.inference_model(sharded, mesh)(x := torch.randn(3, 4)), other(x))
    assert_close(ps.full_state_dict(model), dense.state_dict())


@pytest.mark.parametrize("simulated", [True, False])
@pytest.mark.parametrize("shared", [True, False], ids=["one optimizer", "two optimizers"])
def test_two_training_steps_of_one_model(poptorch, simulated, shared):
    poptorch.machine.ipus, options = 2, poptorch.Options().useIpuModel(simulated)
    dense, model, mesh = pair()
    runs = []
    for index in range(2):
        if not (shared and index):
            optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            reference = torch.optim.SGD(dense.parameters(), lr=0.1, momentum=0.9)
        runs.append((ps.training_model(model, optimizer, mesh, loss_fn=loss_fn, options=options), dense, reference))
        train(*runs[-1])
    for run in runs:
        train(*run)
    assert_close(ps.full_state_dict(model), dense.state_dict())


@pytest.mark.parametrize(
    "read",
    [
        lambda model: model.head.state_dict(),
        lambda model: copy.deepcopy(model).head.state_dict(),
        lambda model: {"weight": torch.clone(model.head.weight), "bias": model.head.bias[:]},
        lambda model: ps.full_state_dict(model.head),
        lambda model: pickle.loads(pickle.dumps(model.head)).state_dict(),
    ],
)
def test_any_use_of_the_hosts_weights_sees_the_training(ipu, read):
    (poptorch, options), (dense, model, mesh) = ipu, pair()
    step = ps.training_model(
        model, poptorch.optim.SGD(model.parameters(), lr=0.1), mesh, loss_fn=loss_fn, options=options
    )
    for _ in range(2):
        train(step, dense, torch.optim.SGD(dense.parameters(), lr=0.1), 1)
        assert_close(dict(read(model)), dict(dense.head.state_dict()))


def test_copies_and_state_dicts_hold_nothing_of_poptorch(ipu):
    (poptorch, options), (dense, model, mesh) = ipu, pair()
    step = ps.training_model(
        model, poptorch.optim.SGD(model.parameters(), lr=0.1), mesh, loss_fn=loss_fn, options=options
    )
    for take in (
        ps.full_state_dict,
        lambda model: dict(copy.deepcopy(model).head.named_parameters()),
        lambda model: {"offset": copy.deepcopy(model.offset)},
        lambda model: {"offset": model.offset},
    ):
        train(step, dense, torch.optim.SGD(dense.parameters(), lr=0.1), 1)
        torch.save(state := take(model), file := io.BytesIO())
        assert {type(value) for value in state.values()} <= {torch.Tensor, nn.Parameter}
        assert b"poptorch" not in file.getvalue()


def test_changes_on_the_host_reach_the_device_and_momentum_stays(ipu):
    dense, model, mesh = pair()
    optimizer, reference = (torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, dense))
    step = ps.training_model(model, optimizer, mesh, loss_fn=loss_fn, options=ipu[1])
    other = Mlp().state_dict()
    for change in (
        lambda m: m.load_state_dict(other),
        lambda m: nn.init.ones_(m.head.bias),
        lambda m: m.offset.mul_(2),
        lambda m: setattr(m, "offset", torch.ones(5)),
    ):
        train(step, dense, reference, 1)
        change(model), change(dense)
    train(step, dense, reference)


def test_a_model_that_changed_shape_is_refused(poptorch):
    dense, model, mesh = pair()
    step = ps.training_model(model, poptorch.optim.SGD(model.parameters(), lr=0.1), mesh, loss_fn=loss_fn)
    train(step, dense, torch.optim.SGD(dense.parameters(), lr=0.1))
    model.offset = dense.offset = torch.ones(1)
    with pytest.raises(ps.ShardError, match=r"offset is torch.float32 \(1,\), but .* it was torch.float32 \(5,\)"):
        step(torch.randn(4, 4))
    assert_close(ps.full_state_dict(model), dense.state_dict())


def test_steps_in_a_row_leave_the_weights_on_the_device(poptorch, monkeypatch):
    dense, model, mesh = pair()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step, copies = ps.training_model(model, optimizer, mesh, loss_fn=loss_fn), []
    for name in ("copyWeightsToHost", "copyWeightsToDevice", "detachFromDevice"):
        monkeypatch.setattr(poptorch.PoplarExecutor, name, lambda self, name=name: copies.append(name))
    for _ in range(3):
        train(step, dense, torch.optim.SGD(dense.parameters(), lr=0.1), 1)
        optimizer.zero_grad()
        assert next(model.parameters()).device.type == "cpu" and model.head.weight.shape == (2, 5)
    assert not copies
