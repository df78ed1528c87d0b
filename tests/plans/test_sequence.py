"""`sequence_parallel=True` gives the dense model's values and gradients, and saves a share of its memory."""

import copy
import io
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from harness import SLOW_GLOO, run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps
from poptorch_shard.collectives import record
from poptorch_shard.collectives.compat import CAN_COMPILE
from poptorch_shard.collectives.group import ActiveGroup
from poptorch_shard.nn.activations import SplitActivation
from poptorch_shard.sharded import overlap


class Block(nn.Module):
    """Attention as people write it, with the sizes from its input."""

    def __init__(self, between, p):
        super().__init__()
        self.heads, self.between = 3, between
        self.norm1, self.qkv, self.out = nn.LayerNorm(12), nn.Linear(12, 36), nn.Linear(12, 12)
        self.norm2, self.up, self.down = nn.LayerNorm(12), nn.Linear(12, 20), nn.Linear(20, 12)
        self.scale, self.drop = nn.Parameter(torch.randn(12)), nn.Dropout(p)

    def forward(self, x):
        rows, length, _ = x.shape
        q, k, v = self.qkv(self.norm1(x)).view(rows, length, 3, self.heads, 4).permute(2, 0, 3, 1, 4)
        mixed = ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).reshape(rows, length, -1)
        x = self.between(self, x + self.drop(self.out(mixed)))
        return x + self.scale * self.down(F.gelu(self.up(self.norm2(x))))


class Model(nn.Module):
    def __init__(self, between=lambda block, x: x, call=nn.Module.__call__, p=0.0):
        super().__init__()
        self.places, self.call = nn.Parameter(torch.randn(1, 7, 12)), call
        self.blocks = nn.ModuleList(Block(between, p) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x + self.places[:, : x.shape[1]])
        return x


def sharded(dense, sequence_parallel=True, mesh=None):
    plan = {
        "blocks.?": ps.nn.Heads("heads", input_width=False, count=3),
        "blocks.*.qkv": ps.nn.Column(unit=4, sections=[12] * 3),
        "blocks.*.out": ps.nn.Row(unit=4),
        "blocks.*.up": ps.nn.Column(),
        "blocks.*.down": ps.nn.Row(),
    }
    return ps.parallelize(copy.deepcopy(dense), mesh or ps.Mesh([0, 1, 2]), plan, sequence_parallel=sequence_parallel)


def gradients(model, x, upstream, twice=False):
    y = model(x := x.clone().requires_grad_())
    assert type(y) is torch.Tensor
    if twice:
        y = y + torch.autograd.grad(y, x, upstream, create_graph=True)[0].square()
    y.backward(upstream)
    assert not any(type(each.grad) is SplitActivation for each in (x, *model.parameters()))
    return y, x.grad, {name: p.grad for name, p in model.named_parameters()}


def compare(dense, shape=(2, 7, 12), twice=False, backend="simulator"):
    x, upstream = torch.randn(2, *shape, dtype=torch.float64)
    expected = gradients(copy.deepcopy(dense.double()), x, upstream, twice)

    def body(group):
        assert_close(gradients(sharded(dense), x, upstream, twice), expected)

    run(body, 3, backend=backend)


def in_place(block, x):
    x = x * 2
    x += x.tanh()
    x += block.scale.expand(x.shape)
    x[:, 0] = x[:, -1].clone() * block.scale
    return F.relu(x, inplace=True)


def with_hook(block, x):
    if x.requires_grad:
        x.register_hook(lambda grad: grad - grad.mean(1, keepdim=True))
    return x


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.flip(1) * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(1) * 2


BETWEEN = {
    "nothing": lambda _, x: x,
    "a norm by hand": lambda m, x: m.scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype),
    "all arithmetic": lambda m, x: (1 - x) / (2 + x**2) + 1 / (3 + x.abs()) - (-x).sigmoid() * x.var(2, keepdim=True),
    "a mask of positions": lambda _, x: x.masked_fill(torch.arange(x.shape[1])[:, None] % 2 == 0, 0.5),
    "a mean over positions": lambda _, x: x - x.mean(1, keepdim=True) + x.sum(dim=(1, 2), keepdim=True) / 50,
    "a running sum": lambda _, x: x.cumsum(1) / 3,
    "a shift": lambda _, x: x + F.pad(x, (0, 0, 1, -1)),
    "a norm over positions": lambda _, x: F.layer_norm(x, x.shape[1:]),
    "other views": lambda _, x: (x.transpose(0, 1) * 2).transpose(0, 1) + x.view(-1, 6).tanh().view(x.shape),
    "flat rows": lambda m, x: (x.view(-1, 12) * m.scale).view(x.shape),
    "a narrow layer": lambda m, x: x * F.linear(x, m.scale[None]).sigmoid(),
    "a wider result": lambda _, x: (x * x.new_ones(2, 1, 1, 1)).mean(0),
    "changes in place": in_place,
    "a hook on the gradient": with_hook,
    "a Function": lambda _, x: Reversed.apply(x),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_any_code_between_the_layers_gives_the_dense_result(between):
    compare(Model(BETWEEN[between]))


@pytest.mark.parametrize("shape", [(1, 2, 12), (1, 4, 12), (5, 1, 12)])
def test_few_and_uneven_positions(shape):
    compare(Model(), shape)


@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize("how", ["twice", "checkpointed", "reentrant"])
def test_second_derivatives_and_checkpoints(how, overlapping, monkeypatch):
    monkeypatch.setattr(ActiveGroup, "can_overlap", lambda *_: overlapping)
    monkeypatch.setattr(overlap, "LEAST_ON_CPU", (3, 1))
    call = nn.Module.__call__ if how == "twice" else lambda *args: checkpoint(*args, use_reentrant=how == "reentrant")
    compare(Model(BETWEEN["a norm by hand"], call), twice=how == "twice")


@pytest.mark.parametrize("backend", [SLOW_GLOO])
def test_on_processes(backend):
    compare(Model(), backend=backend)


def test_dropout_draws_the_masks_of_the_unsplit_sequence_also_in_a_checkpoint():
    dense = Model(call=lambda *args: checkpoint(*args, use_reentrant=False), p=0.3).double()
    x, upstream = torch.randn(2, 2, 7, 12, dtype=torch.float64)

    def body(group):
        found = []
        for model in (sharded(dense), sharded(dense, sequence_parallel=False)):
            torch.manual_seed(0)
            found.append(gradients(model, x, upstream))
        assert_close(*found)
        assert not torch.allclose(found[0][0], model.eval()(x))

    run(body, 3)


def test_a_block_has_two_gathers_and_two_scatters_and_inference_only_its_sums():
    def body(group, dense, x):
        model = sharded(dense)
        with record() as training:
            model(x)
        with record() as inference, torch.no_grad():
            model.eval()(x)
        return [Counter(call.op for call in calls) for calls in (training, inference)]

    # The first layer's input is whole, and the model's output is gathered.
    expected = [{"all_gather": 4, "reduce_scatter": 4}, {"all_reduce": 4}]
    assert run(body, 3, Model(BETWEEN["a norm by hand"]), torch.randn(2, 7, 12))[0] == expected


class ReadsItsWidth(nn.Module):
    """Attention as nanoGPT has it, which also uses its input in another way."""

    def __init__(self, also):
        super().__init__()
        self.heads, self.width, self.also = 3, 12, also
        self.qkv, self.out, self.scale = nn.Linear(12, 36), nn.Linear(12, 12), nn.Parameter(torch.randn(12))

    def forward(self, x):
        rows, length, width = x.size()
        q, k, v = self.qkv(x).view(rows, length, 3, self.heads, width // self.heads).permute(2, 0, 3, 1, 4)
        mixed = ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).reshape(rows, length, self.width)
        return self.out(mixed) + self.also(self, x)


ALSO = {
    "a residual": lambda m, x: x - m.scale * x,
    "a list": lambda _, x: torch.stack([x, -x.flip(1)]).mean(0),
    "a Function": lambda _, x: Reversed.apply(x),
}


@pytest.mark.parametrize("also", ALSO)
def test_attention_that_reads_the_width_of_its_input(also):
    dense = nn.Sequential(*(ReadsItsWidth(ALSO[also]) for _ in range(2))).double()
    x, upstream = torch.randn(2, 2, 7, 12, dtype=torch.float64)
    expected = gradients(copy.deepcopy(dense), x, upstream)
    plan = {
        "?": ps.nn.Heads("heads", "width"),
        "?.qkv": ps.nn.Column(unit=4, sections=[12] * 3),
        "?.out": ps.nn.Row(unit=4),
    }

    def body(group):
        model, saved = ps.parallelize(copy.deepcopy(dense), ps.Mesh([0, 1, 2]), plan, sequence_parallel=True), []
        assert_close(gradients(model, x, upstream), expected)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
            hidden = model[0](x)
            saved.clear()
            model[1](hidden)
        assert type(hidden) is SplitActivation and x.shape not in saved and (14, 12) not in saved

    run(body, 3)


def test_a_found_plan_with_a_convolution_and_torchs_attention():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(12, 3, 20, dropout=0.0, batch_first=True)
            self.convolve = nn.Sequential(nn.Conv1d(7, 6, 1), nn.Tanh(), nn.Conv1d(6, 7, 1))

        def forward(self, x):
            return self.convolve(self.layer(self.layer(x)))

    dense, x, upstream = Mixed().double(), *torch.randn(2, 2, 7, 12, dtype=torch.float64)
    expected = gradients(copy.deepcopy(dense), x, upstream)

    def body(group):
        model = ps.parallelize(copy.deepcopy(dense), ps.Mesh([0, 1, 2]), example_inputs=x, sequence_parallel=True)
        with record() as calls:
            assert_close(gradients(model, x, upstream), expected)
        assert "reduce_scatter" in [call.op for call in calls]

    run(body, 3)


@pytest.mark.slow
@pytest.mark.skipif(not CAN_COMPILE, reason="this torch has no ops with ordered effects")
@pytest.mark.parametrize("path", ["", "blocks.1"])
def test_compiled_code_is_right_and_a_whole_graph_warns_that_it_saves_nothing(path, recwarn):
    dense, x, upstream = Model(BETWEEN["a norm by hand"]).double(), *torch.randn(2, 2, 7, 12, dtype=torch.float64)
    expected = gradients(copy.deepcopy(dense), x, upstream)

    def body(group):
        model = sharded(dense)
        model.get_submodule(path).compile(backend="aot_eager")
        assert_close(gradients(model, x, upstream), expected)

    run(body, 3)
    assert path or any("saves no memory" in str(each.message) for each in recwarn)


def compile_forward(blocks, i, **options):
    blocks[i].forward = torch.compile(blocks[i].forward, **options)


def compile_method(blocks, i, **options):
    kind = type(blocks[i])
    blocks[i].__class__ = type("Compiled", (kind,), {"forward": torch.compile(kind.forward, **options)})


COMPILERS = {
    "decorated": compile_method,
    "in place": lambda blocks, i, **options: blocks[i].compile(**options),
    "wrapped": lambda blocks, i, **options: blocks.__setitem__(i, torch.compile(blocks[i], **options)),
    "forward": compile_forward,
}


@pytest.mark.slow
@pytest.mark.skipif(not CAN_COMPILE, reason="this torch has no ops with ordered effects")
@pytest.mark.parametrize("how", COMPILERS)
def test_each_block_compiles_to_one_graph_with_one_warning(how, recwarn):
    dense, x, upstream = Model().double(), *torch.randn(2, 2, 7, 12, dtype=torch.float64)
    y, d_x, grads = gradients(copy.deepcopy(dense), x, upstream)

    def body(group):
        model = sharded(dense)
        COMPILERS[how](model.blocks, 1, backend="aot_eager", fullgraph=True)
        found = gradients(model, x, upstream)
        assert_close((*found[:2], list(found[2].values())), (y, d_x, list(grads.values())))
        model(x.clone().requires_grad_())

    run(body, 3)
    assert 1 <= sum("saves no memory" in str(each.message) for each in recwarn) <= 3  # one for each replica


KEPT = {
    "detached": lambda x: x.detach(),
    "on the host": lambda x: x.detach().cpu(),
    "a part": lambda x: x[:, -1].detach(),
    "a copy of its data": lambda x: x.data.clone(),
    "a parameter": lambda x: nn.Parameter(x.detach().clone()),
}


@pytest.mark.parametrize("kept", KEPT)
def test_what_a_hook_keeps_is_plain(kept):
    dense, x = Model().double(), torch.randn(2, 7, 12, dtype=torch.float64)

    def keep(model, saves=False):
        found = []
        model.blocks[0].register_forward_hook(lambda _, __, out: found.append(KEPT[kept](out)))
        model(x)
        if saves:
            torch.save(found[0], io.BytesIO())
        return found[0]

    expected = keep(copy.deepcopy(dense))
    for found in run(lambda group: keep(sharded(dense), group.rank == 0), 3):
        assert type(found) is type(expected)
        assert_close(found, expected)


def test_a_change_through_a_detached_activation_is_refused():
    def body(group):
        model = sharded(Model(lambda _, x: (x.detach().mul_(2), x)[1]))
        with pytest.raises(ps.ShardError, match="changed in place.*no_grad"):
            model(torch.ones(2, 7, 12))

    run(body, 3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_detaches_inside_a_checkpoint(reentrant):
    compare(Model(lambda m, x: x + m.scale * x.detach(), lambda *args: checkpoint(*args, use_reentrant=reentrant)))


def test_a_reentrant_checkpoint_gathers_no_more_than_another():
    def body(group, reentrant):
        model = sharded(Model(call=lambda *args: checkpoint(*args, use_reentrant=reentrant)))
        with record() as calls:
            gradients(model, *torch.ones(2, 2, 7, 12))
        return Counter(call.op for call in calls)["all_gather"]

    assert run(body, 3, True) == run(body, 3, False)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_blocks_that_the_user_calls(reentrant):
    dense, x, upstream = Model().double(), *torch.randn(2, 2, 7, 12, dtype=torch.float64)

    def found(model):
        def both(x):
            return model.blocks[1](model.blocks[0](x))

        assert type(model.blocks[0](x)) is type(model.blocks[0].down(model.blocks[0].up(x))) is torch.Tensor
        start = x.clone().requires_grad_()
        y = both(start) if reentrant is None else checkpoint(both, start, use_reentrant=reentrant)
        (y * upstream).sum().backward()
        return y, start.grad, [p.grad for p in model.blocks.parameters()]

    expected = found(copy.deepcopy(dense))
    run(lambda _: assert_close(found(sharded(dense)), expected), 3)


@pytest.mark.slow
@pytest.mark.skipif(not CAN_COMPILE, reason="this torch's fully_shard is too old")
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_units_of_fully_shard_get_their_gradients_over_gloo(sequence_parallel):
    dense, x, upstream = Model().double(), *torch.randn(2, 2, 7, 12, dtype=torch.float64)
    expected = gradients(copy.deepcopy(dense), x, upstream)

    def body(group):
        mesh = ps.Mesh.from_shape((1, 3), ("data", "tensor"))
        model = sharded(dense, sequence_parallel, mesh)
        for unit in (model.blocks[0].down, *model.blocks, model):
            ps.fully_shard(unit, mesh)
        y, d_x, grads = gradients(model, x, upstream)
        assert_close((y, d_x, {name: grad.full_tensor() for name, grad in grads.items()}), expected)

    run(body, 3, backend="gloo")


def test_it_is_refused_beside_sequence_dim():
    def body(group):
        mlp = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        plan = {"0": ps.nn.Column(sequence_dim=1), "2": ps.nn.Row(sequence_dim=1)}
        with pytest.raises(ps.ShardError, match="0 has sequence_dim=1.*only one"):
            ps.parallelize(mlp, ps.Mesh([0, 1, 2]), plan, sequence_parallel=True)
        assert type(mlp[0]) is nn.Linear

    run(body, 3)
