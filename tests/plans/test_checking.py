"""A plan that changes the result raises at the first call in each mode, and a right one never does."""

import contextlib
import copy
import itertools

import pytest
import torch
from harness import run
from own_models import CausalAttention, noise, seeded
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps
from poptorch_shard.collectives.compat import CAN_COMPILE
from poptorch_shard.nn import Column, Heads, Row

X = noise(2, 5, 12)
RIGHT = {"": Heads("n_head", "n_embd"), "c_attn": Column(4, (12,) * 3), "c_proj": Row(4)}
PAIR = {"up": Column(), "down": Row()}


def line():
    return ps.Mesh.from_shape((-1,))


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.up, self.act, self.down, self.function = nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 4), function
        nn.init.zeros_(self.down.weight)  # which hides any fault from a comparison of outputs

    def forward(self, x, gate=1):
        return self.down(self.function(self, self.act(self.up(x))) * gate)


class WideScale(CausalAttention):
    def scale(self, width):
        return width**-0.5


WRONG = {
    "no sections": (
        lambda: CausalAttention(12, 3),
        {**RIGHT, "c_attn": Column(12)},
        "(?s)c_proj.*bmm in the model joins features.*'c_attn': Column.unit=4, sections=.12, 12, 12",
    ),
    "no Heads": (
        lambda: CausalAttention(12, 3),
        {name: style for name, style in RIGHT.items() if name},
        "(?s)it raises ValueError: not enough values.*Heads.'n_head', 'n_embd', input_width=True",
    ),
    "a scale": (lambda: WideScale(12, 3), RIGHT, "c_proj has other values.*mul in the model got 0.* in place of 0.288"),
    "a softmax": (
        lambda: Between(lambda _, h: h.softmax(-1)),
        PAIR,
        "input of down has other values.*softmax in the model joins.*No plan pairs down",
    ),
    "no rule": (lambda: Between(lambda _, h: torch.fft.fft(h).real), PAIR, "input of down has other values.*fft"),
    "a lone column": (lambda: Between(lambda _, h: h), {"down": Column()}, r"the output has the shape \(2, 5, \d\)"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_plan_raises_on_all_replicas_each_time(name):
    make, plan, words = WRONG[name]

    def body(_):
        model = ps.parallelize(make(), line(), plan)
        for call in (model, model, copy.deepcopy(model)):
            with pytest.raises(ps.ShardError, match=words):
                call(X)
        with pytest.raises(ps.ShardError, match=words):
            ps.parallelize(model := make(), line(), plan, example_inputs=X)
        assert not any(isinstance(p, ps.SplitTensor) for p in model.parameters())

    run(body, 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_in_other_dtypes_and_in_inference_mode(dtype):
    def body(_):
        right, wrong = (ps.parallelize(kind(12, 3).to(dtype), line(), RIGHT) for kind in (CausalAttention, WideScale))
        with torch.inference_mode():
            right(X.to(dtype))
            with pytest.raises(ps.ShardError, match="mul in the model got"):
                wrong(X.to(dtype))

    run(body, 2)


@pytest.mark.slow
@pytest.mark.skipif(not CAN_COMPILE, reason="old")
@pytest.mark.parametrize("is_inside", [False, True], ids=["the model", "a function that calls it"])
def test_compiled(is_inside):
    def body(_):
        model = ps.parallelize(WideScale(12, 3).eval(), line(), RIGHT)
        with pytest.raises(ps.ShardError, match="mul in the model got"):
            torch.compile((lambda x: model(x=x)) if is_inside else model, backend="aot_eager", fullgraph=True)(X)

    run(body, 2, backend="shm")


def test_each_mode_is_checked_once():
    calls = []

    def function(module, h):
        calls.append(h.shape[-1])
        return h.softmax(-1) if module.training else h

    def body(_):
        model = ps.parallelize(Between(function).eval(), line(), PAIR)
        model(X)
        calls.clear()
        with ps.collectives.record() as sent:
            model(X)
        assert 6 not in calls and len(sent) == 1
        with pytest.raises(ps.ShardError, match="softmax"):
            model.train()(X)

    run(body, 2)


def test_an_argument_that_is_no_tensor_is_checked_once_whatever_its_value():
    class Decoder(Between):
        def forward(self, x, position=None, cache=None):
            h = self.up(x)
            return self.down(h if cache is None else h.softmax(-1)) + (position or 0)

    def body(_):
        model = ps.parallelize(Decoder(None), line(), PAIR)
        model(X), model(X, position=0)
        with ps.collectives.record() as sent:
            model(X, position=1, cache=None)
        assert len(sent) == 1
        with pytest.raises(ps.ShardError, match="softmax"):
            model(X, position=2, cache={})

    run(body, 2)


def test_an_input_whose_gradient_nothing_would_sum():
    def body(_):
        model, gate = ps.parallelize(Between(lambda _, h: h), line(), PAIR), noise(2, 5, 1)
        model(X.clone().requires_grad_(), gate)
        with pytest.raises(ps.ShardError, match="an input that needs a gradient reaches down through split work"):
            model(X, gate.requires_grad_())

    run(body, 2)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.numpy())

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.parametrize(
    "function",
    [
        lambda _, h: torch.fft.fft(h, dim=1).real,
        lambda _, h: Doubled.apply(h),
        lambda _, h: h.kthvalue(2, 1, keepdim=True).values,
        lambda m, h: nn.functional.dropout(h, 0.5, m.training),
    ],
)
def test_a_right_plan_needs_no_rule(function):
    dense = Between(function)
    nn.init.normal_(dense.down.weight)
    ps.testing.assert_matches_dense(lambda: dense, X, 3, PAIR, training=True)


def test_code_that_communicates_by_itself_is_the_users_business():
    def normalised(_, h):
        return h / ps.collectives.all_reduce_cross_replica_sum(h.square().sum(-1, keepdim=True), 2)

    assert run(lambda _: ps.parallelize(Between(normalised), line(), PAIR)(X).shape, 2) == [(2, 5, 4)] * 2


def test_attributes_that_the_user_shrinks_afterwards():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.heads = nn.Linear(12, 12), nn.Linear(12, 4), 4

        def forward(self, x):
            return self.down(self.up(x).unflatten(-1, (self.heads, -1)).softmax(-1).flatten(-2))

    def body(_):
        model = ps.parallelize(seeded(Attention), line(), PAIR)
        model.heads //= 2
        return model(X).detach()

    assert_close(run(body, 2), [seeded(Attention)(X)] * 2)


@pytest.mark.parametrize(
    ("path", "kind", "is_refused"),
    [
        ("act", "forward", True),
        ("up", "full_backward", True),
        ("up", "forward_pre", False),
        ("", "forward", False),
    ],
)
def test_a_hook_sees_dense_values_or_is_refused(path, kind, is_refused):
    def body(_):
        model, seen = ps.parallelize(Between(lambda _, h: h), line(), PAIR), []
        model(X)
        handle = getattr(model.get_submodule(path), f"register_{kind}_hook")(lambda _, args, *__: seen.append(args[0]))
        if is_refused:
            with pytest.raises(ps.ShardError, match=f"the hook on {path} would see only this replica's share"):
                model(X)
            handle.remove()
        model(X)
        assert_close(seen, [] if is_refused else [X])

    run(body, 2)


def test_the_ways_out_for_a_hook():
    def watch(module, mesh):
        module.register_forward_hook(lambda _, __, out: module.__dict__.update(width=out.shape[-1]))
        return module

    def body(_):
        gathering = {"up": Column(gather_output=True), "down": Row(input_is_sharded=False)}
        whole = ps.parallelize(Between(lambda _, h: h), line(), gathering)
        watch(whole.act, None)
        local = ps.parallelize(Between(lambda _, h: h), line(), {**PAIR, "act": watch})
        whole(X), local(X)
        return whole.act.width, local.act.width

    assert run(body, 2) == [(6, 3)] * 2


HOOKS = {
    "reads": lambda x: None,
    "returns": lambda x: x.flip(-1) / x.norm(),
    "writes": lambda x: x.mul_(torch.arange(x.shape[-1])) is None or None,
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("replicas", [2, 4], ids=["uneven", "a blank head"])
def test_hooks_on_split_layers_get_all_features(hook, replicas):
    def body(group):
        model, seen = seeded(lambda: CausalAttention(12, 3)).double().eval(), []
        if group:
            ps.parallelize(model, line(), RIGHT)

        def use(x):
            seen.append(x.detach().clone())
            return HOOKS[hook](x)

        model.c_attn.register_forward_hook(lambda _, args, out: use(out))
        model.c_proj.register_forward_pre_hook(lambda _, args: use(args[0]))
        model.c_proj.register_forward_hook(lambda _, args, kwargs, out: seen.append(args[0].detach()), with_kwargs=True)
        (out := model(X.double())).backward(noise(*out.shape).double())
        return seen, out.detach(), model.c_attn.weight.grad.tolist()

    assert_close(run(body, replicas), [body(None)] * replicas)


def test_a_flag_and_a_split_tensor_hide_nothing():
    class Flagged(Between):
        def forward(self, x, mixes=False):
            h = self.up(x) * self.gain
            return self.down(h.softmax(-1) if mixes else h)

    def body(_):
        model = Flagged(None)
        model.gain = nn.Parameter(noise(6))
        ps.parallelize(model, line(), {**PAIR, "gain": ps.nn.Split()})(X)
        with pytest.raises(ps.ShardError, match="softmax"):
            model(X, mixes=True)

    run(body, 2)


def test_a_model_that_differs_from_itself_is_not_refused():
    def body(_):
        counter = itertools.count()
        ps.parallelize(Between(lambda _, h: h * next(counter)), line(), PAIR)(X)
        return next(counter)

    assert min(run(body, 2)) > 2


@pytest.mark.slow
@pytest.mark.skipif(not CAN_COMPILE, reason="old")
def test_a_hook_in_a_compiled_model():
    def body(_):
        model, seen = ps.parallelize(Between(lambda _, h: h), line(), PAIR), []
        model.up.register_forward_hook(lambda _, __, out: seen.append(out.shape[-1]))
        with pytest.raises(ps.ShardError, match="the hook on up has been compiled"):
            torch.compile(lambda x: model(x), backend="aot_eager")(X)
        torch.compiler.reset()
        seen.clear()
        model(X)
        torch.compile(lambda x: model(x), backend="aot_eager")(X)
        return seen

    assert run(body, 2, backend="shm") == [[6, 6]] * 2


def test_a_sum_of_gradients_in_replicated_work():
    def body(_):
        model = nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 6), nn.PReLU(), nn.Linear(6, 4), nn.LayerNorm(4))
        plan = {"1": Column(), "2": ps.nn.sum_gradients, "3": Row()}
        ps.parallelize(copy.deepcopy(model), line(), plan)(X)
        for path in "04":
            with pytest.raises(ps.ShardError, match=f"sum_gradients would multiply the gradients of {path}"):
                ps.parallelize(copy.deepcopy(model), line(), {**plan, path: ps.nn.sum_gradients})(X)

    run(body, 2)


def test_a_loss_of_split_features_that_is_kept_on_the_module():
    with pytest.raises(ps.ShardError, match="aux has other values"):
        run(lambda _: ps.parallelize(Between(lambda m, h: setattr(m, "aux", h.mean()) or h), line(), PAIR)(X), 2)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_hooks_around_attention_that_reads_its_inputs_width(sequence_parallel):
    def body(group):
        model, seen = seeded(lambda: nn.Sequential(CausalAttention(12, 3), CausalAttention(12, 3))).eval(), []
        if group:
            ps.parallelize(model, line(), example_inputs=X, sequence_parallel=sequence_parallel)
        model[1].register_full_backward_hook(lambda _, *grads: seen.append([each[0].clone() for each in grads]))
        model[0].register_forward_pre_hook(lambda _, args: args[0] * args[0].shape[-1])
        model[0].register_forward_hook(lambda _, args, out: seen.append(args[0].shape[-1]))
        (out := model(X)).square().sum().backward()
        return out.detach(), seen

    assert_close(run(body, 2), [body(None)] * 2, rtol=1e-4, atol=1e-4)


def test_a_column_layer_in_a_reentrant_checkpoint():
    class Checkpointed(Between):
        def forward(self, x):
            return self.down(checkpoint(self.up, x, use_reentrant=True).tanh())

    dense = Checkpointed(None)
    nn.init.normal_(dense.down.weight)
    ps.testing.assert_matches_dense(lambda: dense, X, 3, PAIR)


def shrink(attention, mesh):
    attention.n_head, attention.n_embd = attention.n_head // mesh.size(), attention.n_embd // mesh.size()
    return Heads(input_width=True, count=3)(attention, mesh)


def test_a_plan_with_functions_is_checked():
    def by_hand(layer, mesh):
        return ps.nn.ColumnParallelLinear.from_dense(layer, replication_factor=mesh, unit=12)

    def body(_):
        right = ps.parallelize(seeded(lambda: CausalAttention(12, 3)).eval(), line(), {**RIGHT, "": shrink})
        for kind, plan in ((WideScale, {"": shrink}), (CausalAttention, {"c_attn": by_hand})):
            with pytest.raises(ps.ShardError, match="the plan changes what"):
                ps.parallelize(kind(12, 3), line(), {**RIGHT, **plan})(X)
        return right(X).detach()

    assert_close(run(body, 3), [seeded(lambda: CausalAttention(12, 3)).eval()(X)] * 3)


def with_factor(module, mesh):
    module.factor = 1 / mesh.size()
    return module


def with_hook(module, mesh):
    module.down.register_forward_pre_hook(lambda _, args: args[0] / mesh.size())
    return module


def with_forward(module, mesh):
    module.forward = lambda x: module.down((h := module.act(module.up(x))) / h.shape[-1] / mesh.size())
    return module


@pytest.mark.parametrize("function", [with_factor, with_hook, with_forward])
def test_a_function_may_put_a_plan_right(function):
    def make():
        model = Between(lambda m, h: h * m.factor / h.shape[-1])
        model.factor = 1.0
        nn.init.normal_(model.down.weight)
        return model

    ps.testing.assert_matches_dense(make, X, 3, {**PAIR, "": function})
    with pytest.raises(ps.ShardError, match="the plan changes what"):
        ps.testing.assert_matches_dense(make, X, 3, {**PAIR, "": lambda module, mesh: module})


@pytest.mark.parametrize("replicas", [2, 3], ids=["padded", "even"])
@pytest.mark.parametrize("name", ["no sections", "a scale", "a softmax"])
def test_a_wrong_plan_raises_on_the_ipu(poptorch, name, replicas):
    (make, plan, _), mesh = WRONG[name], ps.Mesh(range(replicas), device_type="ipu")
    with pytest.raises(ps.ShardError, match="the plan changes what"):
        ps.parallelize(make(), mesh, plan, example_inputs=X)
    model = ps.parallelize(make().eval(), mesh, plan)
    with pytest.raises(ps.ShardError, match="the plan changes what"):
        ps.inference_model(model, mesh)(X)


def test_a_plan_with_an_embedding_is_checked_on_the_ipu(poptorch):
    mesh, plan = ps.Mesh([0, 1], device_type="ipu"), {"0": ps.nn.Vocab(), "1.up": Column(), "1.down": Row()}
    model = ps.parallelize(
        nn.Sequential(nn.Embedding(7, 12), Between(lambda _, h: h * torch.arange(h.shape[-1]))), mesh, plan
    )
    step = ps.training_model(model, poptorch.optim.SGD(model.parameters(), lr=0.1), mesh, loss_fn=torch.sum)
    with pytest.raises(ps.ShardError, match="the input of 1.down has other values"):
        step(torch.tensor([[1, 6]]))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("kind", [nn.Linear, nn.Conv1d])
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("is_right", [False, True])
def test_a_weight_that_is_computed_after_the_plan(kind, norm, is_right):
    def make():
        size, between = (1,) * (kind is nn.Conv1d), nn.ReLU() if is_right else nn.Softmax(1)
        return nn.Sequential(kind(4, 7, *size), between, kind(7, 4, *size))

    def body(_):
        dense, x = seeded(make), noise(2, 4, 3) if kind is nn.Conv1d else noise(2, 4)
        model = ps.parallelize(seeded(make), line(), {"0": Column(), "2": Row()})
        for each in (dense, model):
            torch.manual_seed(0)
            norm(each[0])
            norm(each[2])
        assert_close(model(x), dense(x))

    with contextlib.nullcontext() if is_right else pytest.raises(ps.ShardError, match="softmax in 1 joins"):
        run(body, 3)
