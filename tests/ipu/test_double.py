"""The `poptorch` double is as strict as it claims, shown on raw `custom_op` calls."""

import copy
import gc
import inspect
import itertools
import sys
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from ipu_fixture import poptorch, poptorch_double  # noqa: F401
from torch.testing import assert_close

# ruff: noqa: F811

GATHER, SCATTER, REDUCE = "ReplicatedAllGather", "ReplicatedReduceScatter", "ReplicatedAllReduce"
OPERATOR, GROUPING = "__collectiveOperator", "__collectiveReplicaGrouping"
LOCAL = 8
HOST = torch.ones(2)


class Model(torch.nn.Module):
    """`body(W, *inputs)`."""

    def __init__(self, body, W):
        super().__init__()
        self.body, self.W = body, W if isinstance(W, torch.nn.Parameter) else torch.nn.Parameter(W.clone())

    def forward(self, *args, **kwargs):
        return self.body(self.W, *args, **kwargs)


def op(name, x, shape, operator=None, grouping=None):
    attributes = {k: v for k, v in {OPERATOR: operator, GROUPING: grouping}.items() if v is not None}
    return sys.modules["poptorch"].custom_op([x], name, "ai.graphcore", 1, [x.new_zeros(shape)], attributes)[0]


def infer(poptorch, body, *inputs, replicas=2):
    options = poptorch.Options().replicationFactor(replicas)
    return poptorch.inferenceModel(Model(lambda W, *xs: body(*xs), torch.ones(1)), options)(*inputs)


def trainer(poptorch, body, W, options=None, **settings):
    """Replica r holds `W[r]`, and SGD subtracts its own gradient of `body(W[r], *inputs).sum()` from it."""
    options = (options or poptorch.Options()).replicationFactor(len(W))
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    model = Model(lambda *args: poptorch.identity_loss(body(*args), "sum"), W)
    wrapped = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 1.0, **settings))
    wrapped.W.replicaGrouping(poptorch.CommGroupType.NoGrouping, 0, poptorch.VariableRetrievalMode.OnePerGroup)
    return wrapped


def gradient(poptorch, body, W, *inputs):
    wrapped = trainer(poptorch, body, W)
    wrapped(*inputs)
    return (W - wrapped.W.data).tolist()


def test_the_fixture_cleans_up():
    before = sys.modules.get("poptorch")
    with poptorch_double() as double:
        assert sys.modules["poptorch"] is double
        assert not double.isRunningOnIpu() and not double.ipuHardwareIsAvailable()
        assert infer(double, lambda x: (x, double.isRunningOnIpu()), torch.ones(2))[1]
    assert sys.modules.get("poptorch") is before


@pytest.mark.parametrize(
    "name, shape, operator, expected",
    [
        (GATHER, [4], None, [1, 2, 30, 40, 1, 2, 30, 40]),
        (SCATTER, [1], None, [31, 42]),
        (SCATTER, [1], LOCAL, [1, 40]),
        (REDUCE, [1, 2], None, [[31, 42], [31, 42]]),
        (REDUCE, [1, 2], 4, [[30, 40], [30, 40]]),
    ],
)
def test_values_are_flat_except_for_all_reduce(poptorch, name, shape, operator, expected):
    output = infer(poptorch, lambda x: op(name, x, shape, operator), torch.tensor([[1, 2], [30, 40]]))
    assert output.tolist() == expected and output.dtype == torch.int32


@pytest.mark.parametrize(
    "grouping, expected",
    [([6, 1, 3], [[0, 1, 2]] * 3 + [[3, 4, 5]] * 3), ([6, 3, 2], [[0, 3], [1, 4], [2, 5]] * 2)],
)
def test_groupings(poptorch, grouping, expected):
    output = infer(poptorch, lambda x: op(GATHER, x, grouping[2:], None, grouping), torch.arange(6), replicas=6)
    assert output.view(6, -1).tolist() == expected


def test_uneven_scatter_pads_with_junk(poptorch):
    output = infer(poptorch, lambda x: op(SCATTER, x, [2]), torch.ones(6))
    assert output[:3].tolist() == [2, 2, 2] and output[3].isnan()


def test_gather_and_local_scatter_have_unsummed_gradients(poptorch):
    dy = torch.tensor([1.0, 2, 30, 40])
    assert gradient(poptorch, lambda W, dy: op(GATHER, W, [2]) * dy, torch.ones(2, 1), dy) == [[1], [40]]
    own = gradient(poptorch, lambda W, dy: op(SCATTER, W, [2], LOCAL) * dy, torch.ones(2, 4), dy)
    assert own == [[1, 2, 30, 40]] * 2


@pytest.mark.parametrize(
    "shape, call", [((1, 2), (GATHER, [4])), ((1, 2), (SCATTER, [1], LOCAL)), ((3,), (SCATTER, [2], LOCAL))]
)
def test_gradients_are_flat_and_padded(poptorch, shape, call):
    with pytest.raises(poptorch.Error, match="the gradient of"):
        gradient(poptorch, lambda W: op(call[0], W, *call[1:]), torch.ones(2, *shape))


def test_all_reduce_silently_has_no_gradient(poptorch):
    assert gradient(poptorch, lambda W: op(REDUCE, W, [1]), torch.ones(2, 1)) == [[0], [0]]


def test_a_summing_scatter_raises_unless_its_output_is_detached(poptorch):
    W = torch.ones(2, 2)
    for body in (lambda W: op(SCATTER, W, [1]), lambda W: op(SCATTER, W.detach(), [1]) * W):
        with pytest.raises(poptorch.Error, match="a gradient reached"):
            gradient(poptorch, body, W)
    assert gradient(poptorch, lambda W: op(SCATTER, W, [1]).detach() * W, W) == [[2, 2]] * 2
    assert gradient(poptorch, lambda W, x: op(SCATTER, x, [1]) * W, W, torch.ones(4)) == [[2, 2]] * 2


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 3 * x

    @staticmethod
    def backward(ctx, grad):
        return 100 * grad


def hooked(W):
    y = 3 * W
    y.register_hook(lambda grad: 100 * grad)
    return y


@pytest.mark.parametrize("body", [lambda W: Triple.apply(W), hooked, torch.no_grad()(lambda W: 3 * W)])
def test_python_cannot_change_the_backward_pass(poptorch, body):
    assert gradient(poptorch, body, torch.ones(2, 1)) == [[3], [3]]
    x = torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(Triple.apply(x), x)[0] == 100


def test_an_alias_of_apply_cannot_change_the_backward_pass(poptorch):
    alias = Triple.apply
    if inspect.isbuiltin(alias):  # from torch 2.14
        with pytest.raises(poptorch.Error, match="Triple.apply was called through an alias"):
            gradient(poptorch, alias, torch.ones(2, 1))
    else:
        assert gradient(poptorch, alias, torch.ones(2, 1)) == [[3], [3]]
    x = torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(alias(x), x)[0] == 100


@pytest.mark.parametrize("training, grad_enabled", list(itertools.product([False, True], repeat=2)))
def test_grad_flags_follow_the_caller_and_say_nothing_of_training(poptorch, training, grad_enabled):
    seen = set()

    def body(W, x):
        outputs = op(REDUCE, W, [1]), op(GATHER, W, [2]), Triple.apply(W)
        seen.add((torch.is_grad_enabled(), *(y.requires_grad for y in outputs)))
        assert W.requires_grad and not W.detach().requires_grad and not op(REDUCE, x, [1]).requires_grad
        return poptorch.identity_loss(W * x, "sum")

    model = Model(body, torch.ones(1))
    wrap = poptorch.trainingModel if training else poptorch.inferenceModel
    wrapped = wrap(model, poptorch.Options().replicationFactor(2))
    with torch.set_grad_enabled(grad_enabled):
        wrapped(torch.ones(2))
    assert seen == {(grad_enabled,) * 4}
    assert (model.W.item() < 1) == training


@pytest.mark.parametrize(
    "constant",
    [lambda x: torch.ones(1), torch.ones_like, lambda x: x.new_ones(1), lambda x: torch.ones(1).to(x)],
)
def test_constants_fold_to_zeros(poptorch, constant):
    assert infer(poptorch, lambda x: op(REDUCE, constant(x) + 1, [1]), torch.ones(2)).tolist() == [0, 0]


def test_a_constant_tied_to_a_live_tensor_is_not_folded(poptorch):
    def position(x):
        return op(SCATTER, torch.cat([torch.arange(3.0), x])[:3], [1], LOCAL)

    assert infer(poptorch, position, torch.ones(3), replicas=3).tolist() == [0, 1, 2]


def test_zeros_outside_a_trace(poptorch):
    assert op(GATHER, torch.ones(1), [2]).tolist() == [0, 0]


@pytest.mark.parametrize(
    "body, message",
    [
        (lambda x: x[0].item(), "item needs"),
        (lambda x: x.tolist(), "tolist needs"),
        (lambda x: bool(x[0]), "__bool__ needs"),
        (lambda x: x.cpu(), "cpu needs"),
        (lambda x: x.to("cpu"), "to needs"),
        (lambda x: x[x > 0], "__getitem__ needs"),
        (lambda x: torch.ones(1).item(), "item needs"),
        (lambda x: x + HOST, "expected an IPU tensor"),
        (lambda x: x * HOST[0], "expected an IPU tensor"),
        (lambda x: x[HOST.long()], "expected an IPU tensor"),
        (lambda x: x @ torch.eye(2), "expected an IPU tensor"),
        (lambda x: x + torch.ones(2, device=None), "expected an IPU tensor"),
        (lambda x: x + x.new_ones(2, device="cpu"), "expected an IPU tensor"),
        (lambda x: x.to(HOST), "to needs"),
        (lambda x: x.__setitem__(0, 1), "into a slice"),
        (lambda x: x[:1].add_(1), "into a slice"),
        (lambda x: op("ReplicatedAllToAll", x, [2]), "unknown op"),
        (lambda x: op(GATHER, x, [4], 0), "unknown attributes"),
        (lambda x: op(REDUCE, x, [2], LOCAL), "unknown operator"),
        (lambda x: op(REDUCE, x, [2], 0, [4, 1, 2]), "invalid replica grouping"),
        (lambda x: op(REDUCE, x, [2], 0, [2, 2, 2]), "invalid replica grouping"),
        (lambda x: op(REDUCE, x, [2], 0, [2, 2]), "invalid replica grouping"),
        (lambda x: op(REDUCE, x.bool(), [2]), "torch.bool"),
        (lambda x: op(REDUCE, x.bfloat16(), [2]), "torch.bfloat16"),
        (lambda x: op(GATHER, x, [2, 2]), "example_outputs"),
    ],
)
def test_refusals(poptorch, body, message):
    with pytest.raises(poptorch.Error, match=message):
        infer(poptorch, body, torch.ones(4))


def test_traced_tensors_are_on_the_ipu_and_host_tensors_must_be_moved(poptorch):
    def body(x):
        moved = HOST.to(x.device), HOST.to(x), HOST.to(device="ipu"), torch.eye(2, device=x.device)[0], torch.ones(2)
        assert {y.device.type for y in (x, *moved)} == {"ipu"} and not x.is_cpu
        assert HOST.device.type == "cpu" and (HOST + 1).tolist() == [2, 2]
        return x + sum(moved), op(GATHER, HOST, [4]).tolist()

    total, of_host = infer(poptorch, body, torch.zeros(4))
    assert total.tolist() == [5, 4] * 2 and of_host == [0] * 4


def test_64_bit_tensors_are_narrowed_and_still_index(poptorch):
    def body(x, i):
        assert (x.dtype, x.double().dtype) == (torch.float32,) * 2
        assert (i.dtype, i.long().dtype, torch.arange(2).dtype) == (torch.int32,) * 3
        return F.cross_entropy(x, i), x.gather(1, i[:, None]), x[0, i], x.max(1).indices

    x, i = torch.tensor([[1, 2], [4, 3]], dtype=torch.float64), torch.tensor([0, 1])
    loss, gathered, indexed, largest = infer(poptorch, body, x, i)
    assert_close(loss, F.cross_entropy(x.float(), i, reduction="none"))
    assert (gathered.tolist(), indexed.tolist(), largest.tolist()) == ([[1], [3]], [1, 3], [1, 0])


@pytest.mark.parametrize("other", [torch.sin, lambda x: x * 3, lambda x: op(REDUCE, x, [1])])
def test_replicas_must_trace_one_program(poptorch, other):
    turns = itertools.count()
    with pytest.raises(poptorch.Error, match="different programs"):
        infer(poptorch, lambda x: other(x) if next(turns) else x * 2, torch.ones(2))


def test_an_exception_on_one_replica_keeps_its_type(poptorch):
    turns = itertools.count()
    with pytest.raises(ZeroDivisionError):
        infer(poptorch, lambda x: 1 / next(turns) * op(REDUCE, x, [1]), torch.ones(3), replicas=3)


def test_keyword_inputs_nested_outputs_and_fixed_shapes(poptorch):
    Pair = namedtuple("Pair", "a b")
    model = Model(lambda W, x, y: {"pair": Pair(x.sum(), [y]), "none": None}, torch.ones(1))
    wrapped = poptorch.inferenceModel(model, poptorch.Options().replicationFactor(2).deviceIterations(2))
    assert not wrapped.isCompiled()
    output = wrapped(torch.arange(8), y=torch.arange(4))
    assert output["pair"].a.tolist() == [1, 5, 9, 13] and output["pair"].b[0].tolist() == [0, 1, 2, 3]
    assert output["none"] is None and wrapped.isCompiled()
    with pytest.raises(poptorch.Error, match="compiled for"):
        wrapped(torch.arange(4), y=torch.arange(4))
    wrapped.destroy()
    with pytest.raises(AssertionError, match="cannot split"):
        wrapped(torch.arange(6), y=torch.arange(4))


@pytest.mark.parametrize(
    "kind, size, steps, expected",
    [
        ("NoGrouping", 1, 2, [0, 1, 2, 3, 4, 5, 6, 7]),
        ("Consecutive", 2, 1, [0, 0, 1, 1]),
        ("Orthogonal", 2, 1, [0, 1, 0, 1]),
        ("Consecutive", 4, 2, [0, 1, 0, 1, 0, 1, 0, 1]),
        ("Consecutive", 2, 2, [0, 1, 0, 1, 2, 3, 2, 3]),
    ],
)
def test_grouped_inputs_are_equal_only_with_one_step(poptorch, kind, size, steps, expected):
    options = poptorch.Options().replicationFactor(4).deviceIterations(steps)
    options.inputReplicaGrouping(size, poptorch.CommGroupType[kind])
    assert poptorch.inferenceModel(torch.nn.Identity(), options)(torch.arange(steps * 4 // size)).tolist() == expected


def test_a_tensor_without_dims_cannot_be_split(poptorch):
    with pytest.raises(AssertionError, match="cannot split"):
        infer(poptorch, lambda x: x, torch.tensor(1.0))


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("weights", ["Orthogonal", "Consecutive"])
@pytest.mark.parametrize(
    "reduction, strategy, divisor", [("Sum", "Post", None), ("Mean", "Post", 6), ("Mean", "Running", 2)]
)
def test_gradient_scale_on_a_2x3_mesh(poptorch, accumulation, weights, reduction, strategy, divisor):
    options = poptorch.Options().replicationFactor(6)
    options.Training.gradientAccumulation(accumulation)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType[reduction])
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(poptorch.MeanReductionStrategy[strategy])
    W, x = torch.tensor([[1.0], [2], [3]]), torch.tensor([1.0, 10, 100, 1000])[: 2 * accumulation]
    model = Model(lambda W, x: poptorch.identity_loss(W * W * x / 2, "sum"), W)
    wrapped = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), lr=1.0))
    wrapped.per_replica_params["W"] = poptorch.CommGroupType[weights], 2, 0
    assert wrapped(
        x.repeat_interleave(3) if weights == "Orthogonal" else x.view(-1, 2).repeat(1, 3).flatten()
    ).shape == (6,)
    assert_close(W - model.W, W * x.sum() / (divisor * accumulation if divisor else 1))


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
def test_optimizers_match_torch_and_change_only_through_set_optimizer(poptorch, name):
    model, dense = (Model(lambda W, x: F.mse_loss(W * x, x + 1), torch.ones(1)) for _ in range(2))
    optimizer = getattr(poptorch.optim, name)(model.parameters(), lr=0.1, weight_decay=0.1)
    reference = getattr(torch.optim, name)(dense.parameters(), lr=0.1, weight_decay=0.1)
    wrapped = poptorch.trainingModel(model, poptorch.Options().replicationFactor(2), optimizer)
    x = torch.tensor([1.0, 2.0])
    for step in range(3):
        if step == 2:
            wrapped.setOptimizer(optimizer)
            reference.param_groups[0]["lr"] = 0.01
        wrapped(x)
        optimizer.param_groups[0]["lr"] = 0.01
        reference.zero_grad()
        dense(x).backward()
        reference.step()
    assert_close(wrapped.state_dict(), dense.state_dict())


def test_a_frozen_stack_is_trained(poptorch):
    wrapped = trainer(poptorch, lambda W: W, torch.nn.Parameter(torch.zeros(2, 1), requires_grad=False))
    wrapped()
    assert wrapped.W.data.tolist() == [[-1], [-1]]


def test_the_defaults_train_what_the_optimizer_lacks(poptorch):
    model = torch.nn.Sequential(
        Model(torch.add, torch.zeros(1)), Model(lambda W, x: poptorch.identity_loss(W + x, "sum"), torch.zeros(1))
    )
    optimizer = poptorch.optim.SGD([{"params": [model[1].W], "lr": 2.0}], lr=0.5)
    poptorch.trainingModel(model, None, optimizer)(torch.ones(1))
    assert (model[0].W.item(), model[1].W.item()) == (-0.5, -2)


def summed(poptorch, kind=None):
    """A model whose one weight always has the gradient 1, and its executor."""
    model = Model(lambda W: poptorch.identity_loss(W, "sum"), torch.zeros(1))
    model.register_buffer("count", torch.zeros(1))
    optimizer = (kind or poptorch.optim.SGD)(model.parameters(), lr=1.0, momentum=0.5)
    return model, optimizer, poptorch.trainingModel(model, None, optimizer)


def test_adagrad_is_rejected(poptorch):
    with pytest.raises(AssertionError, match="unsupported optimizer Adagrad"):
        summed(poptorch, lambda parameters, **_: torch.optim.Adagrad(parameters))


@pytest.mark.parametrize("upload", ["copyWeightsToDevice", "detachFromDevice"])
def test_only_poptorchs_optimizers_keep_their_state_through_an_upload(poptorch, upload):
    for kind, expected in [(poptorch.optim.SGD, -2.5), (torch.optim.SGD, -2)]:
        model, _, wrapped = summed(poptorch, kind)
        wrapped()
        wrapped.copyWeightsToHost()
        getattr(wrapped, upload)()
        wrapped()
        assert model.W.item() == expected


def test_an_executor_holds_its_ipus_and_its_optimizer_holds_it(poptorch):
    poptorch.machine.ipus = 1
    model, optimizer, training = summed(poptorch)
    inference = poptorch.inferenceModel(model)
    training()
    with pytest.raises(poptorch.Error, match="failed to acquire 1"):
        inference()
    training.detachFromDevice()
    assert inference() == -1
    inference.detachFromDevice()
    training()
    del training
    gc.collect()
    with pytest.raises(poptorch.Error, match="failed to acquire 1"):
        inference()
    assert optimizer.state_dict()["ipu_state"]


def test_wrapping_changes_the_class_of_buffers_until_destroy(poptorch):
    model, _, wrapped = summed(poptorch)
    wrapped()
    assert type(model.state_dict()["count"]) is not torch.Tensor
    with pytest.raises(RuntimeError, match="deepcopy"):
        copy.deepcopy(model)
    with pytest.raises(poptorch.Error, match="all buffers must be"):
        poptorch.trainingModel(torch.nn.Sequential(model))
    wrapped.destroy()
    assert type(copy.deepcopy(model).count) is torch.Tensor


def test_clipping_uses_each_replicas_own_norm(poptorch):
    wrapped = trainer(poptorch, lambda W, x: W * x, torch.zeros(2, 1), max_grad_norm=1.0)
    wrapped(torch.tensor([3.0, 4.0]))
    assert_close(wrapped.W.data, -torch.ones(2, 1))


@pytest.mark.parametrize("body", [lambda W: W.sum(), lambda W: (F.mse_loss(W, 2 * W), F.l1_loss(W, 2 * W))])
def test_training_needs_exactly_one_loss(poptorch, body):
    with pytest.raises(poptorch.Error, match="exactly one final loss"):
        poptorch.trainingModel(Model(body, torch.ones(1)))()


def test_anchored_gradients_are_local_and_traffic_is_counted(poptorch):
    options = poptorch.Options()
    options.anchorTensor("grad", "Gradient___W")

    def body(W, x):
        return op(SCATTER, op(GATHER, W, [18]), [6], LOCAL) * x + op(REDUCE, W, [6]) + op(SCATTER, x, [2]).sum()

    wrapped, x = trainer(poptorch, body, torch.ones(3, 6), options), torch.arange(18.0)
    wrapped(x)
    assert_close(wrapped.getAnchoredTensor("grad"), x)
    assert (wrapped.traffic.forward, wrapped.traffic.backward) == (12 + 8 + 4, 12)


def test_weights_stay_on_the_device_until_the_host_touches_them(poptorch):
    wrapped = trainer(poptorch, lambda W: W, torch.zeros(2, 1))
    memory = wrapped.W.data
    wrapped()
    assert memory[0] == 0
    assert wrapped.model.W[0] == -1 and memory[0] == -1
    memory.fill_(10)
    wrapped()
    wrapped.copyWeightsToHost()
    assert memory[0] == -2
    memory.fill_(10)
    wrapped.copyWeightsToDevice()
    wrapped()
    wrapped.destroy()
    assert memory[0] == 9


def test_inference_follows_training_only_of_the_same_module(poptorch):
    model = Model(lambda W: poptorch.identity_loss(W, "sum"), torch.zeros(1))
    training = poptorch.trainingModel(model, None, torch.optim.SGD(model.parameters(), lr=1.0))
    same, other = poptorch.inferenceModel(model), poptorch.inferenceModel(Model(model.body, model.W))
    training()
    assert (other(), same()) == (-1, -1)
    training()
    other.copyWeightsToDevice()
    assert other() == -1  # the host had not fetched the second step
    assert (same(), other()) == (-2, -1)
    other.copyWeightsToDevice()
    assert other() == -2
    with pytest.raises(RuntimeError, match="already wrapped"):
        poptorch.trainingModel(model)


@pytest.mark.parametrize("kind, rows, message", [("All", 1, "one group"), ("NoGrouping", 3, "stack of 2")])
def test_bad_weight_stacks(poptorch, kind, rows, message):
    options = poptorch.Options().replicationFactor(2)
    wrapped = poptorch.inferenceModel(Model(lambda W: W, torch.ones(rows, 1)), options)
    wrapped.per_replica_params["W"] = poptorch.CommGroupType[kind], 0, 0
    with pytest.raises(poptorch.Error, match=message):
        wrapped()


def test_replicas_draw_different_dropout_masks(poptorch):
    masks = infer(poptorch, lambda x: F.dropout(x), torch.ones(2, 128))
    assert not torch.equal(masks[0], masks[1])


def test_wrapping_freezes_options_but_not_their_clones(poptorch):
    options = poptorch.Options().replicationFactor(2)
    poptorch.inferenceModel(torch.nn.Identity(), options)
    with pytest.raises(AttributeError, match="frozen"):
        options.Training.gradientAccumulation(2)
    assert options.clone().deviceIterations(3).replication_factor == 2 and options.device_iterations == 1
