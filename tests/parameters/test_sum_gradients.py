"""`sum_gradients` gives the dense gradient, however the parameter is reached."""

import copy
import pickle

import pytest
import torch
from harness import poptorch_for, run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps
from poptorch_shard.collectives.compat import CAN_COMPILE

READS = {
    "list": lambda m, x: x * m.scales[0] + m.scales[1],
    "dict": lambda m, x: x * m.named["gain"],
    "child's weight": lambda m, x: x * m.act.weight,
    "called and read": lambda m, x: m.act(x) * m.act.weight,
    "called twice": lambda m, x: m.act(m.act(x) - 1),
    "slice": lambda m, x: x * m.scales[1:][0],
    "parameters()": lambda m, x: m.act(x) * sum(m.act.parameters()) + sum(m.scales.parameters()),
}


class Model(nn.Module):
    def __init__(self, read, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.act, self.read = nn.Linear(3, 2), nn.Linear(2, 4), nn.PReLU(), read
        self.scales = nn.ParameterList([nn.Parameter(torch.randn(1)) for _ in range(2)])
        self.named, self.reentrant = nn.ParameterDict({"gain": nn.Parameter(torch.randn(()))}), reentrant

    def middle(self, x):
        return READS[self.read](self, x).tanh()

    def forward(self, x):
        x = self.up(x)
        if self.reentrant is not None:  # the parameters are read both inside and outside the checkpoint
            x = checkpoint(self.middle, x, use_reentrant=self.reentrant)
        return self.down(self.middle(x))


PLAN = {"up": ps.nn.Column(), "down": ps.nn.Row(), **dict.fromkeys(("act", "scales", "named"), ps.nn.sum_gradients)}
X = torch.linspace(-2, 3, 15).view(5, 3).double()


def gradients(model, penalty=False, second=False):
    whole = [p for part in (model.act, model.scales, model.named) for p in part.parameters()]
    for _ in range(2):  # they accumulate
        loss = (model(X) * torch.arange(4)).square().sum()
        if second:
            found = torch.autograd.grad(loss, whole, create_graph=True, allow_unused=True)
            loss = sum(g.square().sum() for g in found if g is not None)
        (loss + penalty * model.act.weight.square().sum() if penalty else loss).backward()
    return [p.grad for p in whole]


def check(make, change=lambda model: model, **options):
    def body(_):  # the third replica's shard is empty
        return gradients(change(ps.parallelize(make().double(), ps.Mesh([0, 1, 2]), PLAN)), **options)

    assert_close(run(body, 3), [gradients(make().double(), **options)] * 3, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(("reentrant", "second"), [(None, False), (None, True), (True, False), (False, False)])
def test_every_way_to_read_a_parameter(read, reentrant, second):
    check(lambda: Model(read, reentrant), second=second)


def emptied_and_loaded(model):
    state = copy.deepcopy(model.state_dict())
    model.to("meta").to_empty(device="cpu").load_state_dict(state)
    return model


def thawed(model):
    return copy.deepcopy(model.requires_grad_(False)).requires_grad_()


def summed_again(model):
    ps.nn.sum_gradients(model.scales, 3), ps.nn.sum_gradients(model.act, 3)
    return model


def compiled(model):
    return torch.compile(model, backend="aot_eager")


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        emptied_and_loaded,
        thawed,
        summed_again,
        pytest.param(compiled, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("read", ["list", "called and read"])
def test_it_follows_the_model(read, change):
    check(lambda: Model(read), change)


class Penalised(Model):
    """Uses a parameter in split work and in replicated work, which may come at any time and share a part."""

    def forward(self, x):
        weight = self.act.weight
        scale, before = weight.exp(), x * weight
        hidden = self.up(before)
        between = weight.square() + (x * scale).mean()
        return self.down(self.middle(hidden * scale) * weight) + between + scale.sin() + self.scales[0].square()


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("second", [False, True])
def test_replicated_uses_count_once_wherever_they_are(read, second):
    check(lambda: Penalised(read), penalty=True, second=second)


@pytest.mark.skipif(not CAN_COMPILE, reason="needs collectives in a graph")
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_they_do_so_in_one_graph_too(backend):
    torch.compiler.reset()
    check(
        lambda: Penalised("called and read"), lambda m: torch.compile(m, backend=backend, fullgraph=True), penalty=True
    )


def test_a_frozen_column_layer_still_makes_split_work():
    def make():
        model = Model("child's weight")
        model.up.requires_grad_(False)
        return model

    check(make, penalty=True)


def test_terms_that_happen_to_be_equal_are_summed():
    def body(group):
        model = nn.ModuleDict({"scales": nn.ParameterList([nn.Parameter(torch.ones(1))])})
        ps.nn.sum_gradients(model, group)
        ps.collectives.all_reduce_cross_replica_sum(2 * model.scales[0], group).backward()
        ps.collectives.all_reduce_cross_replica_sum(model.scales[0], group).backward()
        return model.scales[0].grad.item()

    assert run(body, 3) == [9] * 3


def test_a_called_module_costs_one_sum_and_a_users_hook_sees_the_total():
    def body(group):
        act, scales, seen = nn.PReLU(), nn.ParameterList([nn.Parameter(torch.ones(1))]), []
        scales[0].register_hook(lambda gradient: seen.append(gradient.item()))
        ps.nn.sum_gradients(nn.Sequential(act, scales), group)
        with ps.collectives.record() as calls:
            ps.collectives.all_reduce_cross_replica_sum((act(-torch.ones(2)) + scales[0]).sum(), group).backward()
        return len(calls), act.weight.grad.item(), seen

    assert run(body, 3) == [(3, -6, [6])] * 3


def test_a_failed_parallelize_leaves_no_sum():
    def body(_):
        model = Model("list").double()
        with pytest.raises(ps.ShardError):
            ps.parallelize(model, ps.Mesh([0, 1]), {"scales": ps.nn.sum_gradients, "act": ps.nn.Row()})
        return gradients(model)

    assert_close(run(body, 2), [gradients(Model("list").double())] * 2)


@pytest.mark.parametrize("read", list(READS)[:5])
def test_in_a_poptorch_trace(read):
    def loss_fn(y):
        return (y * torch.arange(4)).square().mean()

    expected, mesh = Model(read), ps.Mesh([0, 1], device_type="ipu")
    loss_fn(expected(X.float())).backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    with poptorch_for("double") as (poptorch, _):
        model = ps.parallelize(Model(read), mesh, PLAN)
        step = ps.training_model(model, poptorch.optim.SGD(model.parameters(), lr=0.1), mesh, loss_fn=loss_fn)
        step(X.float())
        assert_close(ps.full_state_dict(model), expected.state_dict())


def test_a_penalty_on_a_norm_of_each_head_of_a_loaded_model(tmp_path):
    """In `train()`, transformers takes away any `forward` that was set on such a norm."""
    from hf_models import IDS, Causal, line, tiny

    def gradient(model):
        weight = model.train().model.layers[0].self_attn.q_norm.weight
        (model(IDS, labels=IDS).loss + weight.square().sum()).backward()
        return weight.grad

    tiny("qwen3").save_pretrained(tmp_path)
    found = run(lambda _: gradient(ps.hf.from_pretrained(Causal, tmp_path, line())), 3)
    assert_close(found, [gradient(Causal.from_pretrained(tmp_path))] * 3)
