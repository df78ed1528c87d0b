"""ShardTensors in ordinary modules: what travels, what is kept, and what is refused."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from harness import run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps
from poptorch_shard import Mesh, Partial, Replicate, Shard, ShardTensor, shard_tensor
from poptorch_shard.collectives import record

FIELD = (2, 4, 11, 9)


class Own(nn.Module):
    """Uses a parameter, a buffer, views of both and what it computes from them as operands."""

    def __init__(self):
        super().__init__()
        self.gain, self.first = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(1, 4, 1, 9))
        self.register_buffer("offsets", torch.randn(20, 9))

    def forward(self, x):
        x = x * (1 + self.gain.to(x.dtype).exp()[:, None, None]) - self.gain.detach().mean(0, True)
        return torch.cat([self.first.expand(len(x), -1, -1, -1), self.gain[:, None, None] * x + self.offsets[:11]], 2)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 8, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True, norm_first=True)

    def forward(self, x):
        return self.layer(self.embed((x.detach().abs() * 99).long().sum(1).flatten(1) % 7)) * x.mean()


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True), 1)
        self.attention = nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True, batch_first=True)

    def forward(self, x):
        x, padding = x.mean(3).mT, torch.arange(11) >= torch.tensor([[11], [6]])
        x = self.encoder(x, src_key_padding_mask=padding)[:, :6]
        return self.attention(x, x, x, attn_mask=torch.eye(6, dtype=torch.bool))[0]


MODULES = {
    "masks": Masked,
    "Linear": lambda: nn.Linear(9, 5),
    "Conv2d": lambda: nn.Conv2d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2),
    **{
        f"Conv2d {mode}": lambda mode=mode: nn.Conv2d(4, 3, (3, 5), padding="same", padding_mode=mode)
        for mode in ("reflect", "replicate", "circular")
    },
    "ConvTranspose2d": lambda: nn.ConvTranspose2d(4, 3, 3, 2, 1, 1),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Conv2d(4, 3, 3)),
    "pools": lambda: nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    "Upsample": lambda: nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.PixelShuffle(2)),
    "BatchNorm2d": lambda: nn.Sequential(nn.BatchNorm2d(4, momentum=None), nn.ReLU(inplace=True)),
    "InstanceNorm2d": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "GroupNorm": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.PReLU(4), nn.ZeroPad2d(1), nn.Softmax2d()),
    "LayerNorm": lambda: nn.LayerNorm((11, 9)),
    "own": Own,
    "transformer": Tokens,
}


def field(whole, **options):
    return shard_tensor(whole, Mesh([[0, 1], [2, 3]]), [Shard(2, (3, 8)), Shard(3, (7, 2))], src=None, **options)


def full(x):
    return (x.full_tensor() if isinstance(x, ShardTensor) else x).detach()


@pytest.mark.parametrize("name", MODULES)
def test_modules_train_and_evaluate_as_on_the_whole(name):
    module, whole = MODULES[name]().double(), torch.randn(FIELD, dtype=torch.float64)

    def use(module, x):
        y = module(x)
        y.backward(torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(1)))
        with torch.inference_mode():
            evaluated = module.eval()(x.detach())
        return full(y), full(x.grad), [p.grad for p in module.parameters()], module.state_dict(), full(evaluated)

    expected = use(copy.deepcopy(module), whole.clone().requires_grad_())
    assert_close(run(lambda _, module: use(module, field(whole, requires_grad=True)), 4, module), [expected] * 4)


def traffic(fn, whole, placements, grid=(0, 1, 2)):
    """The elements that replica 1 receives in `fn`, forward and backward."""

    def body(_):
        torch.manual_seed(0)
        x = shard_tensor(whole, Mesh(grid), placements, requires_grad=True)
        with record() as calls:
            y = fn(x)
            y.to_local().sum().backward()
        return [(op, size // 4) for op, size in calls]

    return run(body, Mesh(grid).size())[1]


def test_a_convolution_moves_halo_rows_and_the_weights_gradient():
    convolve, row = lambda x: nn.Conv2d(2, 5, 3, padding=1, bias=False)(x), 2 * 20
    found = traffic(convolve, torch.ones(1, 2, 30, 20), [Shard(2, (4, 15, 11))])
    assert sorted(found) == [("all_reduce", 2 * 2 * 90 // 3), ("halo", 2 * row), ("halo", 2 * row)]
    found = traffic(convolve, torch.ones(1, 2, 30, 20), [Shard(2), Shard(3)], [[0, 1], [2, 3]])
    assert sorted(found) == [("all_reduce", 90)] * 2 + [("halo", 2 * 10)] * 2 + [("halo", 2 * 17)] * 2


@pytest.mark.parametrize(
    ("fn", "most"),
    [
        (lambda x: F.max_pool2d(x, 2), 0),
        (lambda x: F.interpolate(x, scale_factor=2), 0),
        (lambda x: x[:, :, 7::2].flatten(2).repeat_interleave(2, 2), 0),
        (lambda x: F.interpolate(x, size=(47, 31), mode="bicubic"), 8 * 20),
        (lambda x: F.pad(x, (1, 1, 1, 1), "circular"), 0),
        (lambda x: x.roll(2, 2), 2 * 2 * 20),
        (lambda x: x.softmax(2) + x.cumsum(2), 10 * 20),
        (lambda x: x.max(2).values + x.topk(2, 2).values + x.logsumexp(2) + x.std(2), 30 * 20),
        (lambda x: F.group_norm(x, 1) + F.layer_norm(x, (600, 20)) + F.adaptive_avg_pool2d(x, 1), 20),
        (lambda x: x[:, :, [0, 599, 300]], 2 * 20 + 4),
        (lambda x: x.sort(2).values, 2 * 600 * 20 // 3),
    ],
)
def test_no_rule_gathers_a_tensor_whose_result_is_split(fn, most):
    assert sum(size for _, size in traffic(fn, torch.randn(1, 1, 600, 20), [Shard(2)])) <= most


def test_attention_on_a_split_sequence_goes_round_the_ring():
    found = traffic(
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), torch.ones(1, 2, 9, 4), [Shard(2)]
    )
    assert {op for op, _ in found} == {"shift"}


def test_a_replica_saves_its_share_of_the_activations():
    def saved(x):
        torch.manual_seed(0)
        layers = [nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 4, 3, padding=1)]
        model = nn.Sequential(*layers, nn.GroupNorm(2, 4), nn.ReLU(), nn.AvgPool2d(3, 1, 1))
        kept = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
            model(x)
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in kept.values()}.values())

    whole = torch.randn(1, 4, 128, 128)
    shares = run(lambda _: saved(shard_tensor(whole, Mesh([[0, 1], [2, 3]]), [Shard(2), Shard(3)])), 4)
    assert max(shares) < 0.27 * saved(whole)


def test_blocks_draw_their_own_numbers_and_copies_the_same():
    def body(group):
        torch.manual_seed(group.rank)
        x = shard_tensor(torch.ones(2, 30, 41), Mesh([[0, 1], [2, 3]]), [Shard(2, (20, 21)), Replicate()])
        x.requires_grad_()
        y = checkpoint(F.dropout, x, use_reentrant=False)
        y.sum().backward()
        assert_close(full(x.grad), full(y))
        state = torch.get_rng_state()
        torch.manual_seed(0)
        drawn = full(y), full(F.dropout1d(x)), full(torch.rand_like(x)), torch.rand(())
        torch.set_rng_state(state)
        return drawn

    results = run(body, 4)
    assert_close(results, [results[0]] * 4)  # the last shows that uneven blocks leave the stream in step
    y, channels, uniform, _ = results[0]
    assert 0.9 < y.mean() < 1.1 and 0.4 < (y[0, 0, :20] == y[..., 20:40]).float().mean() < 0.6
    assert (channels == channels[..., :1]).all() and channels.unique().tolist() == [0, 2]
    assert uniform.unique().numel() > 0.99 * uniform.numel()


def test_autocast_and_narrow_floats():
    whole = torch.randn(FIELD)
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3), nn.Linear(5, 3), nn.Softmax(2))

    def use(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x)
        y[:, :, 0].float().sum().backward()
        return full(y), model[0].weight.grad

    expected = use(copy.deepcopy(model), whole)
    for y, grad in run(lambda _, model: use(model, field(whole)), 4, model):
        assert_close(y, expected[0], atol=2**-7, rtol=2**-6)
        assert grad.dtype is torch.float32 and (grad - expected[1]).norm() < 0.05 * expected[1].norm()


def test_nan_spreads_no_further_than_on_the_whole():
    whole = torch.randn(1, 1, 12, 9).index_fill(2, torch.tensor([4]), math.nan)

    def use(x):
        return full(F.interpolate(x, size=(17, 9), mode="bilinear")), full(F.adaptive_avg_pool2d(x, (5, 2)))

    actual = run(lambda _: use(shard_tensor(whole, Mesh([0, 1, 2]), [Shard(2)])), 3)
    assert_close(actual, [use(whole)] * 3, equal_nan=True)


def test_a_view_that_moved_data_cannot_hide_a_change():
    def body(_):
        x = shard_tensor(torch.zeros(4, 6), Mesh([0, 1]), [Shard(1)])
        flat = x.view(-1)
        for change in (lambda: flat.add_(1), lambda: x.add_(1), lambda: x[:, 0].zero_()):
            with pytest.raises(ps.ShardError, match="reach only one"):
                change()
        flat = None
        x[1:, 2] = 5
        x[0].add_(1)
        return F.relu((x - 2).view(-1), inplace=True).sum().item(), x.sum().item()

    assert run(body, 2) == [(9, 21)] * 2


def test_gradients_of_gradients_of_a_partial():
    def body(_):
        x = shard_tensor([1.0, 2.0], Mesh([0, 1, 2]), [Partial()], requires_grad=True)
        (slope,) = torch.autograd.grad((x**3).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0].tolist()

    assert run(body, 3) == [[6, 12]] * 3


class Rounding(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.round())
    backward = staticmethod(lambda _, grad: grad)


class RoundingWithoutCtx(Rounding):
    @staticmethod
    def forward(x):
        return x.round()

    setup_context = staticmethod(lambda *_: None)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, grad: -grad)


reverse = Reversal.apply  # bound before any ShardTensor exists


def hooked(x):
    (layer := nn.Tanh()).register_full_backward_hook(lambda _, into, __: (-into[0],))
    return layer(x)


def test_a_function_is_refused_only_where_it_would_lose_a_gradient():
    def body(_):
        x = field(torch.full(FIELD, 0.7), requires_grad=True)
        again = functools.partial(checkpoint, torch.sin, use_reentrant=True)
        for lose in (Rounding.apply, RoundingWithoutCtx.apply, reverse, hooked, again):
            with pytest.raises(ps.ShardError, match="would lose a ShardTensor's gradient"):
                lose(x)

        def of_block(local):
            return ShardTensor.from_local(local, x.mesh, x.placements).square().to_local()

        checkpoint(of_block, x.to_local(), use_reentrant=True).sum().backward()
        return Rounding.apply(x.detach()).mean().item(), x.grad.mean().item()

    assert run(body, 4) == [pytest.approx((1, 1.4))] * 4


def test_an_empty_batch_block_has_second_derivatives():
    def body(_):
        torch.manual_seed(0)
        x = shard_tensor(torch.ones(2, 1, 4, 4), Mesh([0, 1, 2]), [Shard(0)], requires_grad=True)
        (slope,) = torch.autograd.grad(nn.Conv2d(1, 1, 3)(x).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward(inputs=x)
        return x.grad is not None

    assert run(body, 3) == [True] * 3


def test_a_plain_tensor_is_the_whole_and_is_checked_again_once_it_has_changed():
    whole, row = torch.randn(FIELD), torch.randn(9)

    def use(x, plain):
        y = torch.cat([x + plain, torch.ones(FIELD)]) * torch.arange(9.0)
        y.square().sum().backward()
        return full(y), plain.grad

    def body(group):
        x, plain = field(whole), row.clone().requires_grad_()
        result = use(x, plain)
        with torch.no_grad(), pytest.raises(ps.ShardError, match="plain tensor of shape .9,. .* must be equal"):
            x + plain.add_(group.rank)
        return result

    assert_close(run(body, 4), [use(whole, row.clone().requires_grad_())] * 4)


def differing_layer(x):
    torch.manual_seed(x.mesh.get_local_rank(1))
    return nn.Linear(9, 2)(x)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: x + x.to_local(), "must be equal .* if these are blocks, say so"),
        (lambda x: torch.nn.utils.clip_grad_norm_(x.requires_grad_(), 1), "no torch.Tensor"),
        (differing_layer, "parameter of shape .2, 9. .* must be equal.*one seed"),
        (lambda x: x[torch.tensor([x.mesh.get_local_rank(0)])], "must be equal"),
        (lambda x: x[:, :, [3, 11]], "index 11 is out of range"),
        (lambda x: x[2], "index 2 is out of range"),
        (lambda x: x[x[0] > 0], "mask of shape"),
        (lambda x: x.view(5, -1), r"view of a ShardTensor of shape \(2, 4, 11, 9\)"),
        (lambda x: x.topk(10), "k=10"),
        (lambda x: nn.Conv2d(4, 4, 12)(x), "window of 12 does not fit"),
        (lambda x: nn.Conv1d(4, 4, 1)(x), "needs 2 or 3 dims"),
        (lambda x: F.pad(x, (9, 0, 0, 0), "reflect"), "too short"),
        (lambda x: nn.BatchNorm2d(3)(x), "a weight for each"),
        (lambda x: torch.cat([x, x[:1]], 1), "cannot join"),
        (lambda x: torch.add(x, 1, out=x), "no out="),
        (lambda x: F.unfold(x, 3), r"does not support torch's unfold; call it on full_tensor\(\)"),
        (lambda x: torch.linalg.norm(x[0, 0], 2), "matrix norm"),
        (lambda x: nn.Embedding(3, 2, max_norm=1)(x.long() * 0), "max_norm"),
    ],
)
def test_bad_calls_of_rules_raise_on_every_replica(call, words):
    def body(_):
        torch.manual_seed(0)
        with pytest.raises(ps.ShardError, match=words):
            call(field(torch.ones(FIELD)))

    run(body, 4)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its losses take no weight")
@pytest.mark.parametrize("loss", [F.l1_loss, F.mse_loss, F.huber_loss])
def test_a_losss_weight_is_not_dropped(loss):
    def body(_):
        with pytest.raises(ps.ShardError, match="with a weight"):
            loss(x := field(torch.ones(FIELD)), x, weight=x)

    run(body, 4)
