"""torch's own tools give the dense results on a sharded model, in a loop that knows nothing of it."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from harness import CPU_BACKENDS, run
from mixed_model import Conv1D, dense, inputs, loss_of, sharded, stepped
from split_layouts import plain
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.collectives.compat import CAN_COMPILE

RECENT = torch.__version__ >= "2.4"
recent = pytest.mark.skipif(not RECENT, reason="needs a later torch")


def matches_dense(use, replicas=3, backend="simulator", **tolerances):
    def body(_):
        model = sharded()
        return plain(use(model)), ps.full_state_dict(model)

    model = dense()
    expected = plain(use(model)), model.state_dict()
    assert_close(run(body, replicas, backend=backend), [expected] * replicas, **tolerances)


def train(model, optimizer, between=lambda: None, steps=3):
    found = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model(inputs())).backward()
        found.append(between())
        optimizer.step()
    return found


OPTIMIZERS = [
    *((name, {}) for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop", "Adafactor")),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("AdamW", {"amsgrad": True}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
]


@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS, ids=[name for name, _ in OPTIMIZERS])
@pytest.mark.parametrize("way", ["loop", "foreach", "fused"])
def test_every_optimizer(name, settings, way):
    if not hasattr(torch.optim, name) or (
        way == "fused" and not (RECENT and name in ("SGD", "Adam", "AdamW", "Adagrad"))
    ):
        pytest.skip("this torch lacks it")
    ways = {"fused": True} if way == "fused" else {"foreach": way == "foreach"}

    def use(model):
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.02, **settings, **ways)
        train(model, optimizer)
        return [list(state.values()) for state in optimizer.state.values()]

    matches_dense(use)


def test_an_optimizer_with_a_closure():
    def use(model):
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model(inputs()))).backward()
            return loss

        return optimizer.step(closure)

    matches_dense(use)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch's Muon")
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_an_unchanged_loop_with_muon_and_torchs_clipping(backend):
    def use(model):
        matrices, others = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
        optimizers, found = [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.02)], []
        for _ in range(3):
            model.zero_grad()
            (loss := loss_of(model(inputs()))).backward()
            found += [loss, nn.utils.clip_grad_norm_(model.parameters(), 0.5)]
            for optimizer in optimizers:
                optimizer.step()
        return found

    matches_dense(use, backend=backend)


@pytest.mark.parametrize("order", [1, 2, torch.inf])
@pytest.mark.parametrize("foreach", [None, False])
def test_clipping(order, foreach):
    def use(model):
        def clip():
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.3, order, foreach=foreach)
            nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=foreach)
            return norm

        return train(model, torch.optim.SGD(model.parameters(), lr=0.1), clip)

    matches_dense(use)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, pytest.param({"fused": True}, marks=recent)], ids=str)
def test_a_step_gathers_no_weight_and_clipping_makes_one_small_collective(options):
    def body(_):
        model = sharded()
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        for _ in range(2):
            loss_of(model(inputs())).backward()
        with ps.collectives.record() as clipping:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        with ps.collectives.record() as others:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            model.load_state_dict(copy.deepcopy(model.state_dict()))
        return clipping, others

    for clipping, others in run(body, 3):
        assert not others and sum(call.bytes for call in clipping) == 2 * 8 * 8  # eight norms from two replicas
        assert len(clipping) == 1 or not RECENT  # an older torch asks for each norm by itself


@recent
@pytest.mark.parametrize("fused", [False, True])
def test_the_scaler_skips_a_step_that_overflows_in_one_shard(fused):
    def use(model):
        scaler, optimizer = torch.amp.GradScaler("cpu", 8.0), torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(model(inputs()))).backward()
            if step == 1:
                model.down.weight.grad[0, -1] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    matches_dense(use)


@pytest.mark.parametrize("kind", ["mean", pytest.param("exponential", marks=recent)])
def test_an_averaged_model(kind):
    def use(model):
        utils = torch.optim.swa_utils
        averaged = utils.AveragedModel(
            model, **{} if kind == "mean" else {"multi_avg_fn": utils.get_ema_multi_avg_fn(0.7)}
        )
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), lambda: averaged.update_parameters(model))
        return averaged(inputs()), list(averaged.parameters())

    matches_dense(use)


def test_hooks_see_and_change_the_dense_gradient_and_outlast_a_cast():
    def use(model):
        seen = []
        model.fused.weight.register_hook(lambda grad: (seen.append(grad.norm()), grad / grad.std(0))[1])
        model.embed.weight.register_hook(lambda grad: seen.append(grad[2]))
        model.down.register_forward_hook(lambda module, *_: seen.append(module.weight.sum(1)))
        model.down.register_forward_pre_hook(lambda *_: seen.append(model.act.weight.cumsum(0)))
        train(model.float().double(), torch.optim.SGD(model.parameters(), lr=0.01), steps=2)
        return seen

    matches_dense(use)


def test_casts_keep_the_parameters_their_ties_and_their_gradients():
    def use(model):
        optimizer, before = stepped(model), list(model.parameters())
        model.head.weight.note = "kept"
        output = model(inputs())  # whose graph would stop torch from swapping a parameter
        model.to(torch.bfloat16).cpu().double().share_memory()
        assert all(now is old for now, old in zip(model.parameters(), before)) and model.head.weight.note == "kept"
        assert model.head.weight is model.embed.weight and model.down.weight.is_shared()
        optimizer.step()
        return output, model(inputs()), [p.grad for p in model.parameters()]

    matches_dense(use)


@pytest.mark.parametrize("how", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))], ids=["copy", "pickle"])
def test_a_copy_of_a_model_and_its_optimizer_trains_by_itself(how):
    def use(model):
        twin, optimizer = how((model, stepped(model)))
        stepped(twin, optimizer)
        assert twin.head.weight is twin.embed.weight
        return list(twin.parameters())

    matches_dense(use)


@recent
def test_named_parameters_open_with_weights_only():
    def use(model):
        torch.save(dict(model.named_parameters()), file := io.BytesIO())
        model.apply(lambda module: [nn.init.ones_(p) for p in module.parameters(recurse=False)])
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=False)

    matches_dense(use)


def test_initialisers_that_go_by_the_class():
    def initialise(module):
        if isinstance(module, (nn.Linear, nn.Embedding)):
            module.reset_parameters()
        elif isinstance(module, Conv1D):
            nn.init.orthogonal_(module.weight)

    def use(model):
        torch.manual_seed(4)
        return [isinstance(module, nn.Linear) for module in model.apply(initialise).modules()]

    matches_dense(use)


@recent
def test_a_change_between_forward_and_backward_is_noticed():
    def body(_):
        model = sharded()
        loss = loss_of(model(inputs()))
        model.down.weight.data.mul_(1)  # which dense torch does not see either
        loss.backward(retain_graph=True)
        model.down.weight.detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    run(body, 3)


def test_gradients_of_a_users_layer_share_no_memory():
    class Shifts(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.zeros(5)), nn.Parameter(torch.zeros(5))

        def forward(self):
            return (self.a + self.b).exp()

    def body(group):
        layer = Shifts()
        for name in "ab":
            ps.nn.shard_parameter(layer, name, group, ps.Shard(0))
        layer().sum().backward()
        layer.forward().sum().backward()
        return plain([layer.a.grad, layer.b.grad])

    assert_close(run(body, 3), [[torch.full((5,), 2.0)] * 2] * 3)


def test_functional_call_takes_dense_weights():
    def use(model):
        weights = dict(dense(1).named_parameters())
        output = torch.func.functional_call(model, weights, inputs())
        return output, torch.autograd.grad(loss_of(output), list(weights.values()))

    matches_dense(use)


@pytest.mark.parametrize(
    "change",
    [lambda layer: prune.l1_unstructured(layer, "weight", 0.4), parametrizations.spectral_norm],
    ids=["pruning", "spectral norm"],
)
def test_a_split_weight_can_be_pruned_or_parametrized(change):
    def use(model):
        torch.manual_seed(2)
        change(model.down)
        return train(model, torch.optim.SGD(model.parameters(), lr=0.01), lambda: model(inputs()))

    matches_dense(use)


def test_a_forward_that_is_replaced_later_reads_the_dense_weight():
    def use(model):
        model.head.forward = lambda x: x.float() @ model.head.weight.float().T
        return train(model, torch.optim.SGD(model.parameters(), lr=0.01), lambda: model(inputs()))

    matches_dense(use, rtol=1e-5, atol=1e-6)


def test_a_subclass_of_a_sharded_layer_finds_the_shard_in_its_forward():
    class Doubled(ps.nn.ColumnParallelLinear):
        def forward(self, x):
            return super().forward(x) + x @ self.weight.T

    def body(group):
        layer = Doubled.from_dense(whole, replication_factor=group)
        return layer(x), layer.weight.shape

    whole, x = nn.Linear(3, 7, bias=False), torch.randn(2, 3)
    assert_close(run(body, 3), [(own, (7, 3)) for own in (2 * whole(x)).split([3, 2, 2], 1)])


def test_a_plain_parameter_cannot_take_a_split_ones_place():
    def body(_):
        sharded().down.weight = nn.Parameter(torch.ones(6, 5))

    with pytest.raises(ps.ShardError, match="down.weight is split.*use copy_"):
        run(body, 2)


def test_torchs_collectives_change_the_dense_tensor():
    def body(group):
        weight = sharded().fused.weight.detach()
        dist.all_reduce(weight)
        return weight.full_tensor()

    assert_close(run(body, 2, backend="gloo"), [2 * dense().fused.weight.detach()] * 2)


@pytest.mark.skipif(not CAN_COMPILE, reason="needs collectives in a graph")
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_loss_reads_split_weights(compiler):
    def use(model):
        def loss(ids):
            tied = model.embed(ids) @ model.embed.weight.T
            penalty = sum(p.square().sum() for p in model.parameters()) + model.fused.weight[1:3].std()
            return loss_of(model(ids) + tied) + 0.1 * penalty + (model.down.weight * torch.arange(5)).norm()

        is_sharded = isinstance(model.down.weight, ps.SplitTensor)
        function = torch.compile(loss, backend=compiler, fullgraph=True) if is_sharded else loss
        optimizer, found = torch.optim.SGD(model.parameters(), lr=0.01), []
        for _ in range(2):
            optimizer.zero_grad()
            found.append(function(inputs()))
            found[-1].backward()
            optimizer.step()
        return found

    torch.compiler.reset()
    matches_dense(use)


@pytest.mark.skipif(not CAN_COMPILE, reason="needs a recent compiler")
@pytest.mark.slow
def test_a_compiled_optimizer():
    def use(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        train(model, optimizer)

    torch.compiler.reset()
    matches_dense(use, 2, "shm", rtol=1e-6, atol=1e-7)
