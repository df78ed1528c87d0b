"""Plans that are found by running the unchanged model."""

import contextlib
import copy
import itertools
import pickle
import random
import re
import types

import pytest
import torch
import torch.nn.functional as F
from harness import run
from own_models import IDS, MODELS, ConvPair, FastLlama, SmallGPT, noise, seeded
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.collectives.compat import CAN_COMPILE
from poptorch_shard.nn import Column, Heads, Row, Split, Vocab, sum_gradients


def line():
    return ps.Mesh.from_shape((-1,))


def share(module):
    return sum(ps.to_local(p).numel() for p in module.parameters()) / sum(p.numel() for p in module.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_one_line_shards_it_and_training_matches_dense(name):
    make, inputs = MODELS[name]
    dense = seeded(make)
    ps.testing.assert_matches_dense(lambda: dense, inputs, 3, training=True, as_example=True)

    def held(_):
        model = ps.parallelize(make(), line(), example_inputs=inputs)
        return share(getattr(model, "blocks", model))

    assert max(run(held, 3)) <= 0.45


@pytest.mark.parametrize("make", [SmallGPT, lambda: FastLlama().with_caches(2)], ids=["gpt", "llama with a cache"])
def test_generation_and_the_state_afterwards(make, tmp_path):
    def body(group):
        model = seeded(make).eval()
        if group:
            ps.parallelize(model, line(), example_inputs=(IDS,))
        with torch.no_grad():
            tokens = model.generate(IDS, 6)
        ps.save(model, tmp_path / "saved")
        return tokens, ps.full_state_dict(model)

    def load(_):
        with torch.device("meta"):
            model = make()
        ps.load(ps.parallelize(model, line(), example_inputs=(IDS,)), tmp_path / "saved")
        return ps.full_state_dict(model)

    expected = body(None)
    assert_close(run(body, 3), [expected] * 3)
    if make is SmallGPT:
        assert_close(run(load, 2), [expected[1]] * 2)


def test_a_split_buffer_is_saved_loaded_and_cast(tmp_path):
    def body(_):
        model = ps.parallelize(seeded(FastLlama).with_caches(2), line(), example_inputs=(IDS,)).double()
        attention = model.blocks[0].attn
        assert ps.to_local(attention.cache.keys).shape == (2, 1, 16, 4) and attention.slopes.shape == (6,)
        with torch.no_grad():
            expected = model(IDS)
            ps.save(model, tmp_path / "saved")
            attention.slopes.zero_()
            ps.load(model, tmp_path / "saved")
            model.load_state_dict(pickle.loads(pickle.dumps(model.state_dict())))
            assert_close([model(IDS), copy.deepcopy(model)(IDS)], [expected] * 2)

    run(body, 3)


def test_the_plan_prints_and_can_be_edited_and_passed_back():
    plan = ps.find_plan(dense := seeded(lambda: FastLlama().with_caches(2)), (IDS,))
    assert plan == {
        "embed": Vocab(),
        "out": Vocab(),
        "blocks.*.attn": Heads("n_head", "n_groups", "dim", input_width=False, count=3),
        "blocks.*.attn.sinks": Split(unit=2),
        "blocks.*.attn.slopes": Split(unit=2),
        "blocks.*.attn.wqkv": Column(unit=(8, 4, 4), sections=(24, 12, 12)),
        "blocks.*.attn.wo": Row(unit=8),
        "blocks.*.attn.cache.keys": Split(dim=1),
        "blocks.*.attn.cache.values": Split(dim=1),
        **{"blocks.*.w1": Column(), "blocks.*.w3": Column(), "blocks.*.w2": Row()},
    }
    assert eval(repr(plan), vars(ps.nn).copy()) == plan and not dense.blocks[0].attn.cache.keys.any()
    plan = ps.find_plan(dense := seeded(FastLlama), (IDS,))
    del plan["embed"], plan["out"]
    ps.testing.assert_matches_dense(lambda: dense, IDS, 2, plan)


def test_finding_leaves_the_model_and_the_generators_alone():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.norm = nn.Linear(4, 6), nn.Linear(6, 4), nn.BatchNorm1d(4)
            self.calls, self.log = 0, {"sizes": []}

        def forward(self, x):
            self.calls += 1 + int(random.random())
            self.log["sizes"].append(len(x))
            return self.norm(self.down(F.dropout(self.up(x.mul_(2)))))

    model, x = Counting().eval(), torch.ones(3, 4)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    assert ps.find_plan(model, x) == {"up": Column(), "down": Row()}
    assert_close((model.state_dict(), torch.get_rng_state()), before[:2], rtol=0, atol=0)
    assert random.getstate() == before[2] and x.eq(1).all()
    assert (model.calls, model.log, model.training) == (0, {"sizes": []}, False)


class Pair(nn.Module):
    def __init__(self, between, width=12):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(5, 12), nn.Linear(width, 4), between
        self.gain, self.scale = nn.Parameter(noise(12)), nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return self.down(self.between(self, self.up(x)))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(-1)


def in_fours(function):
    return lambda _, h: function(h.unflatten(-1, (-1, 4))).flatten(-2)


def kept(module, h):
    module.last = h
    return h


SPLIT = {
    "a gate": (lambda _, h: F.silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1], 6, Column(sections=(6, 6))),
    "an interleaved gate": (lambda _, h: h[..., ::2] * h[..., 1::2], 6, Column(unit=2)),
    "positions mix": (lambda _, h: h.cumsum(1).roll(1, 0).softmax(1) - h.mean((0, 1)), 12, Column()),
    "picked positions": (lambda _, h: h[:, torch.tensor([2, 0, 0])], 12, Column()),
    "in place": (lambda _, h: h.clone().add_(h).relu_(), 12, Column()),
    "written into a slice": (lambda _, h: (z := h * 1, z[:, :1].copy_(h[:, 1:2]))[0], 12, Column()),
    "sorted in fours": (in_fours(lambda h: h.sort(-1).values), 12, Column(unit=4)),
    "flipped in fours": (in_fours(lambda h: h.flip(-1).cumsum(-1)), 12, Column(unit=4)),
    "normed in fours": (in_fours(lambda h: F.normalize(h, dim=-1)), 12, Column(unit=4)),
    "a product in fours": (in_fours(lambda h: torch.einsum("bihd,bjhd,bjhe->bihe", h, h, h)), 12, Column(unit=4)),
    "pooled": (lambda _, h: F.max_pool1d(h.mT, 2).mT, 12, Column()),
    "joined": (lambda _, h: torch.cat([h.sin(), h.cos()], -1), 24, Column()),
    "a gain and a scale": (lambda m, h: h * m.gain.exp() * m.scale, 12, Column()),
}


@pytest.mark.parametrize("name", SPLIT)
def test_what_lies_between_two_layers_decides_their_units(name):
    between, width, column = SPLIT[name]
    dense = seeded(lambda: Pair(between, width))
    plan = ps.find_plan(dense, x := noise(2, 3, 5))
    assert plan["up"] == column
    assert name != "a gain and a scale" or (plan["gain"], plan["scale"]) == (Split(), sum_gradients)
    ps.testing.assert_matches_dense(lambda: dense, x, 3, plan)


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda _, h: h.softmax(-1), "softmax in 0 mixes them"),
        (lambda _, h: h / h.sum(), "sum in 0 mixes them"),
        (lambda _, h: h + h.roll(1, -1), "cannot be set apart"),
        (lambda _, h: torch.fft.fft(h, dim=1).real, "there is no rule for fft_r2c in 0"),
        (lambda _, h: Reversed.apply(h), "mul in 0 is part of a custom autograd Function"),
        (lambda _, h: h / h.shape[-1], "no int attribute of 0 .* div in 0 got|other values"),
        (lambda _, h: h * torch.arange(h.shape[-1]), "no int attribute of 0 makes it run on a share"),
        (lambda m, h: h * m.up.weight.sum(), "0.up.weight is read by sum"),
        (lambda m, h: h * F.dropout(m.scale, 0.5, m.training), "draws random numbers for a replicated tensor"),
        (kept, "they are kept as 0.last .*make it a buffer beforehand"),
    ],
)
def test_what_cannot_be_proved_stays_whole_and_describe_says_why(between, reason):
    def make():
        return nn.Sequential(Pair(between), nn.LayerNorm(4), nn.Linear(4, 90), nn.Tanh(), nn.Linear(90, 3))

    def body(_):
        return ps.describe(ps.parallelize(make(), line(), example_inputs=noise(2, 3, 5)), quiet=True)

    assert ps.find_plan(make(), noise(2, 3, 5)) == {"2": Column(), "4": Row()}
    assert re.search(f"0.up stays whole: .*({reason})", run(body, 2)[0])


def test_a_parameter_that_replicated_work_uses_too_keeps_its_block_whole():
    class Shared(Pair):
        def forward(self, x):
            return super().forward(x) * self.scale

    with pytest.raises(ps.ShardError, match="no plan is known for Shared.*they meet scale, whose gradient comes from"):
        ps.find_plan(Shared(lambda m, h: h * m.scale), noise(2, 5))


def test_a_branch_that_only_training_takes_is_seen():
    with pytest.raises(ps.ShardError, match="softmax in the model mixes them"):
        ps.find_plan(Pair(lambda m, h: h.softmax(-1) if m.training else h).eval(), noise(2, 5))


def test_a_block_with_a_hook_inside_stays_whole():
    model, seen = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)), []
    model[1].register_forward_hook(lambda *_: seen.append(1))
    with pytest.raises(ps.ShardError, match="1 has a hook, which would see only a share"):
        ps.find_plan(model, noise(2, 4))
    assert not seen


@pytest.mark.filterwarnings("ignore:the plan that was found")
def test_attention_with_fewer_heads_than_replicas():
    dense = seeded(lambda: SmallGPT(heads=2, layers=1))
    table = run(lambda _: ps.describe(ps.parallelize(copy.deepcopy(dense), line(), example_inputs=IDS), quiet=True), 3)
    assert "they make only 2 unit(s), for 3 replicas" in table[0]
    ps.testing.assert_matches_dense(lambda: dense, IDS, 3, ps.find_plan(dense, IDS))


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (None, "Pass example_inputs="),
        (3, "example_inputs is a tuple of arguments or a dict"),
        ({"idx": IDS}, "SmallGPT does not run on the example_inputs.*unexpected keyword argument 'idx'"),
    ],
)
def test_inputs_that_do_not_serve(inputs, words):
    with pytest.raises(ps.ShardError, match=words):
        ps.find_plan(SmallGPT(), inputs)


def test_a_large_model_on_the_meta_device():
    with torch.device("meta"):
        model = SmallGPT(width=1024, heads=16, layers=3)
        plan = ps.find_plan(model, {"ids": IDS, "labels": IDS})
    assert plan["blocks.*.attn.c_attn"] == Column(64, (1024,) * 3) and plan["blocks.*.mlp.3"] == Row()


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("lone", [False, True], ids=["a pair", "each alone"])
def test_convolutions_by_hand_with_an_empty_shard(dims, lone):
    kind = getattr(nn, f"Conv{dims}d")
    dense = nn.Sequential(kind(3, 2, 2, dilation=2), nn.Tanh(), kind(2, 4, 2, padding="same"))
    plan = {"0": Column(gather_output=lone), "2": Row(input_is_sharded=not lone)}
    ps.testing.assert_matches_dense(lambda: dense, noise(2, 3, *[5] * dims), 3, plan)


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ({"conv1": Column(num_chunks=2)}, "a convolution takes neither"),
        ({"norm": Split()}, "matches no parameter or buffer"),
        ({"norm.weight": Split(unit=3)}, "norm.weight: 20 features are no whole number of units of 3"),
        ({"norm": Heads("num_groups", count=4)}, "multiples of count=4"),
    ],
)
def test_styles_that_do_not_fit(plan, words):
    with pytest.raises(ps.ShardError, match=words):
        run(lambda _: ps.parallelize(ConvPair(), line(), plan), 2)


@pytest.mark.parametrize("name", ["gpt", "vit", "convolutions"])
def test_through_poptorch(name, poptorch):
    make, inputs = MODELS[name]
    dense, mesh = seeded(make).eval(), ps.Mesh([0, 1, 2, 3], device_type="ipu")
    model = ps.parallelize(copy.deepcopy(dense), mesh, example_inputs=inputs)
    assert_close(ps.inference_model(model, mesh)(*inputs), dense(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not CAN_COMPILE, reason="old")
@pytest.mark.parametrize("name", [*MODELS, "cache"])
def test_it_compiles_to_one_graph(name):
    make, inputs = MODELS.get(name, (lambda: FastLlama().with_caches(2), (IDS,)))

    def body(group):
        model = seeded(make).eval()
        if group:
            ps.parallelize(model, line(), example_inputs=inputs)
        call = torch.compile(model, backend="aot_eager", fullgraph=True) if group else model
        with torch.set_grad_enabled(name != "cache"):
            out = call(*inputs)
        if out.requires_grad:
            out.backward(noise(*out.shape))
        grads = {key: p.grad.clone() for key, p in model.named_parameters() if p.grad is not None}
        return (
            out.detach(),
            {key: getattr(x, "full_tensor", x.clone)() for key, x in grads.items()},
            ps.full_state_dict(model),
        )

    assert_close(run(body, 2, backend="shm"), [body(None)] * 2, rtol=1e-4, atol=1e-4)


def test_the_stages_of_a_pipeline_keep_their_own_weights():
    def stage(number):
        torch.manual_seed(number)
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4 + number))

    def body(group):
        mesh = ps.Mesh.from_shape((2, 2), ("pipe", "tensor"))
        return ps.full_state_dict(ps.parallelize(stage(mesh["pipe"].rank), mesh, example_inputs=noise(2, 4)))

    assert_close(run(body, 4), [stage(number).state_dict() for number in (0, 0, 1, 1)])


def test_a_data_axis_of_another_name_starts_alike_or_raises():
    def body(group):
        def build():
            torch.manual_seed(group.rank)
            model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
            return ps.parallelize(model, mesh, example_inputs=noise(2, 4))

        mesh = ps.Mesh.from_shape((2, 2), ("dp", "tensor"))
        with pytest.raises(ps.ReplicaMismatchError, match="0.weight is replicated, but differs"):
            ps.reduce_gradients(build(), data_axis="dp")
        optimizer = torch.optim.SGD((model := build()).parameters(), lr=0.1)
        ps.training_model(model, optimizer, mesh, data_axis="dp", loss_fn=torch.mean)(noise(4, 4))
        ps.testing.assert_replicas_agree(model)

    run(body, 4)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda _, h: Clipped.apply(h), "custom autograd Function"),
        (lambda _, h: (h.requires_grad and h.register_hook(torch.flipud), h)[1].tanh(), "a hook on their gradient"),
        (lambda m, h: m.notes.seen.append(h) or h, "they are kept in notes"),
    ],
)
def test_what_shows_in_no_value_of_the_forward_pass(between, reason):
    model = Pair(between)
    model.notes = types.SimpleNamespace(seen=[])
    with pytest.raises(ps.ShardError, match=reason):
        ps.find_plan(model, noise(2, 5))
    assert not model.notes.seen


def test_features_in_an_object_that_is_returned():
    class Returns(Pair):
        def forward(self, x):
            return types.SimpleNamespace(hidden=(h := self.up(x)), out=self.down(h))

    with pytest.raises(ps.ShardError, match="they reach the model's output"):
        ps.find_plan(Returns(None), noise(2, 5))


def test_a_large_table_that_is_cut_to_the_features():
    dense = Pair(lambda m, h: h + m.table[: len(h), : h.shape[-1]])
    dense.table = nn.Parameter(noise(6000, 12))
    plan = ps.find_plan(dense, noise(2, 5))
    assert plan["table"] == Split(dim=1)
    ps.testing.assert_matches_dense(lambda: dense, noise(2, 5), 3, plan)


def test_modules_and_generators_that_a_block_is_given_stay_as_they_were():
    class Block(Pair):
        def forward(self, x, norm):
            return super().forward(norm(x[torch.randperm(len(x), generator=self.generator)]))

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.norm = Block(lambda _, h: h), nn.BatchNorm1d(5)
            self.block.generator = torch.Generator().manual_seed(0)

        def forward(self, x):
            return self.block(x, self.norm)

    def body(group):
        model = seeded(Outer)
        if group:
            ps.parallelize(model, line(), example_inputs=noise(7, 5))
        return model(noise(7, 5)).detach(), model.norm.state_dict()

    assert_close(run(body, 2), [body(None)] * 2)


def test_a_batch_norm_between_convolutions_keeps_the_dense_statistics():
    def body(group):
        model = seeded(lambda: nn.Sequential(nn.Conv2d(3, 7, 2), nn.BatchNorm2d(7), nn.ReLU(), nn.Conv2d(7, 2, 2)))
        model, x = model.double(), noise(4, 3, 5, 5).double()
        if group:
            ps.parallelize(model, line(), example_inputs=x)
            assert len(ps.to_local(model[1].running_var)) < 7
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        step = ps.training_model(model, optimizer, line(), loss_fn=torch.std)
        return [step(x), step(x * 2)], model.eval()(x).detach(), ps.full_state_dict(model)

    assert_close(run(body, 3), [body(None)] * 3)


def test_many_pairs_in_one_module_take_a_fixed_number_of_runs():
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.ups, self.downs = (nn.ModuleList(nn.Linear(*sizes) for _ in range(40)) for sizes in ((4, 6), (6, 4)))

        def forward(self, x):
            next(runs)
            for up, down in zip(self.ups, self.downs):
                x = x + down(up(x).tanh())
            return x

    runs = itertools.count()
    assert len(ps.find_plan(Flat(), noise(2, 4))) == 80 and next(runs) < 10


class Configured(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.up, self.down = config, nn.Linear(5, 12), nn.Linear(12, 5)

    def forward(self, x):
        return self.down(self.up(x).unflatten(-1, (self.config.heads, -1)).softmax(-1).flatten(-2) * self.config.gain)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_head_count_in_a_config_that_blocks_share(compiles):
    def make():
        config = types.SimpleNamespace(heads=4, gain=2)
        return nn.Sequential(Configured(config), nn.LayerNorm(5), Configured(config))

    def body(group):
        config = (model := seeded(make))[0].config
        if group:
            ps.parallelize(model, line(), example_inputs=noise(2, 5))
        config.gain = 3
        assert config.heads == 4
        if compiles and group and CAN_COMPILE:
            return torch.compile(model, backend="aot_eager", fullgraph=True)(noise(2, 5)).detach()
        return pickle.loads(pickle.dumps(copy.deepcopy(model)))(noise(2, 5)).detach()

    assert ps.find_plan(make(), noise(2, 5))["0"] == Heads("config.heads", input_width=False, count=4)
    assert_close(run(body, 3, backend="shm" if compiles else "simulator"), [body(None)] * 3)
    with pytest.raises(ps.ShardError, match="the plan changes what"):
        plan = {"0": Heads("config.heads", "config.gain", count=2), "0.up": Column(6), "0.down": Row(6)}
        run(lambda _: ps.parallelize(make(), line(), plan, example_inputs=noise(2, 5)), 2)


def test_describe_says_that_a_vocabulary_is_too_small():
    def body(_):
        layers = nn.Embedding(5, 4), nn.Linear(4, 90), nn.Tanh(), nn.Linear(90, 4), nn.LayerNorm(4), nn.Linear(4, 5)
        model = ps.parallelize(nn.Sequential(*layers), line(), example_inputs=torch.arange(5))
        return ps.describe(model, quiet=True)

    assert re.findall(r"(\d) stays whole: its weight is too small", run(body, 2)[0]) == ["0", "5"]


@pytest.mark.slow
@pytest.mark.skipif(not CAN_COMPILE, reason="needs torch 2.13")
@pytest.mark.parametrize("plan", [None, {"up": Column(), "down": Row()}])
def test_a_compiled_function_in_the_model_is_followed_and_still_compiles(plan):
    def body(group):
        graphs = []

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
        def activation(x):
            return x.relu().square()

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = nn.Linear(5, 9), nn.Linear(9, 5)

            def forward(self, x):
                return self.down(activation(self.up(x)))

        dense = seeded(Net)
        model = ps.parallelize(copy.deepcopy(dense), line(), plan, example_inputs=(x := noise(2, 5)))
        assert not graphs and share(model) < 0.5
        assert_close(model(x), dense.down(dense.up(x).relu().square()))
        assert len(graphs) == 1

    run(body, 3, backend="shm")


@pytest.mark.filterwarnings("ignore:the plan that was found")
@pytest.mark.parametrize("can_be_rehearsed", [False, True])
def test_a_mode_that_the_search_could_not_run_is_checked_or_refused(can_be_rehearsed):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.table = nn.Linear(4, 6), nn.Linear(6, 4), nn.Parameter(torch.ones(300, 300))

        def forward(self, x, scale=None):
            y = self.up(x)
            if not self.training:  # a large weight has no values in a rehearsal
                y = y * scale if can_be_rehearsed else (y * self.table.detach().numpy()[0, 0]).softmax(-1)
            return self.down(y)

    def body(_):
        dense = seeded(Net)
        model = ps.parallelize(copy.deepcopy(dense), line(), example_inputs=(x := noise(2, 4)))
        assert_close(model(x), dense(x))
        assert_close(model.eval()(x, 2.0), dense.eval()(x, 2.0))

    with contextlib.nullcontext() if can_be_rehearsed else pytest.raises(ps.ShardError, match="checked in eval mode"):
        run(body, 2)


@pytest.mark.filterwarnings("ignore:.*(deprecated|plan that was found)")
@pytest.mark.parametrize("is_traced", [False, True])
def test_torchscript_children_stay_whole_and_keep_their_state(is_traced):
    def make():
        first, between = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.PReLU(6)
        first = torch.jit.trace(first, noise(3, 4)) if is_traced else torch.jit.script(first)
        pairs = [
            (nn.Linear(4, 6), each, nn.Linear(6, 4), nn.Softmax(1)) for each in (torch.jit.script(between), nn.GELU())
        ]
        return nn.Sequential(first, *pairs[0], *pairs[1])

    def body(_):
        dense, x = seeded(make), noise(5, 4)
        model = ps.parallelize(seeded(make), line(), example_inputs=x, sequence_parallel=is_traced)
        for each in (model, dense):
            each(x).square().sum().backward()
        assert_close(ps.full_state_dict(model), dense.state_dict())
        assert_close([p.grad + 0 for p in model.parameters()], [p.grad for p in dense.parameters()])
        assert_close(model.eval()(x), dense.eval()(x))
        assert isinstance(model[5].weight, ps.SplitTensor) and "2 is TorchScript" in ps.describe(model, quiet=True)

    run(body, 2)


def test_a_layer_with_its_own_forward_is_named_as_the_reason():
    class Casted(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight.type_as(x))

    reason, x = "Casted has its own forward.*use a plain nn.Linear", noise(2, 4)
    with pytest.raises(ps.ShardError, match=reason) as caught:
        ps.find_plan(nn.Sequential(Casted(4, 6), Casted(6, 4)), x)
    assert "gather_output" not in str(caught.value)

    def body(_):
        dense = seeded(lambda: nn.Sequential(Casted(4, 4), nn.Linear(4, 6), nn.Linear(6, 4)))
        model = ps.parallelize(copy.deepcopy(dense), line(), example_inputs=x)
        assert_close(model(x), dense(x))
        return ps.describe(model, quiet=True)

    assert re.search(f"0 stays whole: .*{reason}", run(body, 2)[0])
