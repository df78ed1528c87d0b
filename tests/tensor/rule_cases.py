"""Programs that use every function in ShardTensor's table. Each runs on dense tensors too, which is the oracle."""

import math
import operator
from typing import Callable, NamedTuple

import einops
import torch
import torch.nn.functional as F

from poptorch_shard import ShardTensor, shard_tensor

CASES = {}
CUBE = (3, 5, 4)


class Case(NamedTuple):
    fn: Callable
    shapes: tuple
    twice: bool  # whether it has second derivatives


def case(name, fn, *shapes, twice=True, since="2.0"):
    assert name not in CASES
    if torch.__version__ >= since:
        CASES[name] = Case(fn, shapes or (CUBE,), twice)


def each(names, fn, *shapes, **options):
    """A case for each of torch's functions `names`. `fn` takes that function first."""
    for name in names.split():
        func = getattr(F, name, None) if "pool" in name or "loss" in name or "dropout" in name else None
        func = func or getattr(torch, name, None) or getattr(F, name)
        taken = sum(other.partition(" ")[0] == name for other in CASES)
        case(f"{name} {taken + 1}" if taken else name, lambda *xs, func=func: fn(func, *xs), *shapes, **options)


def spread(whole, mesh, placements):
    """A leaf whose Partial terms are all non-zero, unlike those of shard_tensor."""
    t = shard_tensor(whole, mesh, placements, src=None)
    local = t.detach().to_local()
    for axis in t.spec.sums:
        local = local + (mesh.get_local_rank(axis) - (mesh.shape[axis] - 1) / 2)
    return ShardTensor.from_local(local.requires_grad_(), mesh, placements, "chunk", whole.shape)


def ints(x, count):
    """Integers below `count`, split as `x` is."""
    return (x.detach().abs() * 997).long() % count


def with_ties(x):
    return x + (x.round() - x).detach()


def changed(x, change):
    y = x.clone()
    change(y)
    return y


# Elementwise

each("neg negative abs sign sgn square exp exp2 expm1 erf erfc sin cos tan atan sinh cosh asinh", lambda f, x: f(x))
each("deg2rad rad2deg floor ceil round trunc frac nan_to_num angle isnan isinf isfinite isposinf", lambda f, x: f(x))
each("isneginf logical_not relu relu6 leaky_relu gelu silu elu selu celu mish softplus softsign", lambda f, x: f(x))
each("sigmoid logsigmoid tanh hardtanh hardshrink softshrink tanhshrink clone zeros_like ones_like", lambda f, x: f(x))
each("hardswish hardsigmoid", lambda f, x: f(x), twice=False)
each("reciprocal sqrt rsqrt log log2 log10 log1p lgamma acosh", lambda f, x: f(x * x + 2))
each("asin acos atanh erfinv logit", lambda f, x: f(x.sigmoid()))
each(
    "add sub subtract mul multiply logaddexp atan2 hypot maximum minimum fmax fmin max min",
    lambda f, x, y: f(x, y),
    CUBE,
    (5, 1),
)
each("div divide true_divide remainder fmod", lambda f, x, y: f(x, y * y + 1), (5, 1), (4,))
each("pow xlogy", lambda f, x, y: f(x * x + 1, y * y + 1), CUBE, ())
each(
    "eq ne lt le gt ge isclose logical_and logical_or logical_xor", lambda f, x, y: f(x.round(), y.round()), CUBE, (4,)
)
each("floor_divide bitwise_and bitwise_or bitwise_xor", lambda f, x, y: f(ints(x, 9), ints(y, 5) + 1), CUBE, (4,))
each("bitwise_not", lambda f, x: f(ints(x, 9)))
each("clamp clip", lambda f, x, y: f(x, max=y) + f(x, -0.5, 0.7), CUBE, (5, 4))
each("clamp_min clamp_max full_like", lambda f, x: f(x, 0.3))
each("lerp addcmul addcdiv", lambda f, x, y, z: f(x, y, z * z + 1), CUBE, (5, 1), (4,))
each("complex polar", lambda f, x, y: (lambda z: z.real + 2 * z.conj().imag)(f(x * x + 1, y)), CUBE, (4,))
each("tril triu", lambda f, x: f(x, 1) + f(x, diagonal=-2))
case("threshold", lambda x: F.threshold(x, 0.1, 3.0))
case("where", lambda x, y: torch.where(x > y, x, 2.0) + x.where(y < 0, y), CUBE, (5, 1))
case("masked_fill", lambda x, y: x.masked_fill(y > 0, 3), CUBE, (5, 4))
case("prelu", F.prelu, CUBE, (5,))
case("one_hot", lambda x: (F.one_hot(ints(x, 3)), F.one_hot(ints(x, 3), 6)))
case("arithmetic", lambda x, y: (+x - y) * (x + 2) / (y**2 + 1) + 2**x, CUBE, (5, 4))
case("comparisons", lambda x, y: (x < y, x <= 0, x > y, x >= 1, x.round() == 0, x.round() != y.round()), CUBE, (4,))
case("logic", lambda x: (~(x > 0) & (x < 1) | (x > -1) ^ (x < 2), ints(x, 9) // 2 % 3))
case(
    "casts", lambda x: (x.float().detach(), x.double(), x.int(), x.long(), x.short(), x.abs().byte(), x.round().bool())
)
case(
    "narrow casts",
    lambda x: (x.detach().half(), x.detach().bfloat16(), x.type(torch.int32), x.type_as(x > 0), x.type()),
)
case("copies", lambda x: x.contiguous() * x.cpu() + torch.detach(x) + x.data + (x > 0).to(x) + torch.tensor(2).to(x))
case("new", lambda x: (x.new_zeros(x.shape), x.new_ones(2, 5, 4), x.new_full((2,), 3.0), x.new_empty(3, 2).shape))
case("new_tensor", lambda x: x * x.new_tensor([1, 2, 3, 4]))
case("complex views", lambda x: torch.view_as_real(torch.view_as_complex(x.reshape(3, 10, 2)) * 1j))
case("empty_like", lambda x: torch.empty_like(x, dtype=torch.int8).fill_(2))
case("keywords", lambda x: (x.reshape(shape=(15, 4)), x.sum(axis=1, keepdims=True), x.mean(axis=0), 0.0 in x))
case("attributes", lambda x: (x.dim(), x.ndimension(), x.numel(), x.nelement(), len(x), x.element_size()))
case("kinds", lambda x: (x.is_floating_point(), x.is_complex(), ints(x, 5).tolist()))
case("normalize", lambda x: F.normalize(x) + F.softmin(x, 1))
case("in place", lambda x, y: F.relu((x * 2).mul_(y).add_(y, alpha=2).clamp_(max=1), inplace=True), CUBE, (5, 1))
case("overwriting", lambda x, y: (x * 2).copy_(y) + x.clone().zero_() + x.clone().fill_(2) * x, CUBE, (5, 1))
case("in place on a view", lambda x: changed(x, lambda y: y[1:, ::2].mul_(3)))

# Random: only what does not depend on the numbers. test_rules.py has the rest.

for name, shape in {"dropout": CUBE, "dropout1d": CUBE, "dropout2d": (2, *CUBE), "dropout3d": CUBE + (2, 2)}.items():
    each(name, lambda f, x: (f(x, 0.5, False), f(x, 0.0), f(x, 1.0)), shape)
each("alpha_dropout feature_alpha_dropout", lambda f, x: f(x, 0.5, False) + f(x, 1.0, True))
case("torch.dropout", lambda x: torch.dropout(x, 1.0, True) + x)
case("random", lambda x: (torch.rand_like(x) < 1, torch.randn_like(x) < 9, torch.randint_like(x, 3, 4)))
case("redrawing", lambda x: (x.clone().bernoulli_(1.0), x.detach().clone().uniform_(2, 2), x.clone().normal_(std=0)))
case("bernoulli", lambda x: torch.bernoulli((x > 0).double()))

# Reductions

each("sum mean amax amin var std nansum nanmean", lambda f, x: (f(x), f(x, 1), f(x, (0, -1), keepdim=True)))
each("prod max min argmax argmin", lambda f, x: (f(x), f(x, 1), f(x, -1, keepdim=True)))
each("amax amin max min argmax argmin", lambda f, x: (f(with_ties(x)), f(with_ties(x), 1)))
each("max argmin amax nansum", lambda f, x: (lambda y: (f(y), f(y, 1)))(x.detach().masked_fill(x > 1, math.nan)))
each("sum max argmax amin prod logsumexp cumsum softmax any", lambda f, x: f(x, 0), ())
each("var_mean std_mean", lambda f, x: (f(x, False), f(x + 1e4, 1, correction=2)))
each("any all count_nonzero", lambda f, x: (f(x > 1), f(x > -1, 1)))
each("logsumexp", lambda f, x: (f(x, (0, 2)), f(x.masked_fill(x < x.amax(1, True) - 1, -math.inf), 1, True)))
each("norm", lambda f, x: (f(x), f(x, 1, 1), x.norm(3, (0, 2), True), f(x, math.inf, -1), f(x.round(), 0, 0).detach()))
each("equal allclose", lambda f, x, y: (f(x, y), f(x, x + 0)), CUBE, CUBE)
case("linalg", lambda x: (torch.linalg.vector_norm(x, dim=1), torch.linalg.norm(x), torch.linalg.norm(x, 1, 0)))
case("cosine_similarity", F.cosine_similarity, CUBE, (5, 4))
case("topk", lambda x: (x.topk(2), torch.topk(x, 4, 1, largest=False), x.flatten().topk(7), x.topk(0, 0)))

# Losses

each(
    "mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss",
    lambda f, x, y: (f(x, y), f(x, y, reduction="none")),
    CUBE,
    CUBE,
)
case("soft_margin_loss", lambda x, y: F.soft_margin_loss(x, y.detach().sign(), reduction="sum"), CUBE, CUBE)
case("kl_div", lambda x, y: F.kl_div(x, y.exp(), reduction="batchmean"), CUBE, CUBE)
case(
    "binary_cross_entropy",
    lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid(), y.detach()[0]),
    CUBE,
    CUBE,
)
case(
    "with_logits",
    lambda x, y, w: F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=w.detach()),
    CUBE,
    CUBE,
    (4,),
)
each(
    "cross_entropy nll_loss",
    lambda f, x, y: (f(x, ints(y, 5), ignore_index=1), f(x, ints(y, 5), reduction="none")),
    CUBE,
    (3, 4),
)
case(
    "class weights",
    lambda x, y, w: F.cross_entropy(x, ints(y, 6) - 1, w.detach().abs(), ignore_index=-1, label_smoothing=0.1),
    (7, 5),
    (7,),
    (5,),
)
case("soft targets", lambda x, y: F.cross_entropy(x, y.softmax(1)), CUBE, CUBE)
case("one sample", lambda x, y: F.cross_entropy(x, ints(y, 5)), (5,), ())

# Along one dim

each(
    "softmax log_softmax cumsum cumprod logcumsumexp cummax cummin sort argsort median",
    lambda f, x: (f(x, 1), f(x, dim=-1)),
)
each("softmax cumsum sort", lambda f, x: f(x, 0), (7,))
case("cumsum of integers", lambda x: ((x > 0).cumsum(1), ints(x, 9).cumsum(0, dtype=torch.int32)))
case("sort of ties", lambda x: (with_ties(x).sort(dim=1, descending=True, stable=True), x.argsort(0, True), x.median()))
case("flip", lambda x: (x.flip(1), x.flip(0, 2), torch.flip(x, [-1, 1])))
case("roll", lambda x: (x.roll(2, 1), torch.roll(x, (-1, 9), (0, 2)), x.roll(7), x.roll(5, dims=1)))
case("diff", lambda x, y: (x.diff(), torch.diff(x, 2, 1, prepend=y)), CUBE, (3, 2, 4))
case("glu", F.glu)
case(
    "fourier", lambda x: (torch.fft.irfft(torch.fft.rfft(x, dim=1) * 2, 5, 1), torch.fft.ifft(torch.fft.fft(x, 6)).real)
)

for name in ("fft2", "ifft2", "fftn", "ifftn", "rfft2", "rfftn"):
    case(name, lambda x, name=name: torch.view_as_real(getattr(torch.fft, name)(x, norm="ortho")))
case("irfftn", lambda x: (torch.fft.irfftn(x + 1j, (4, 7), (2, 1)), torch.fft.irfft2(torch.fft.rfft2(x))))

# Shapes

case("permute", lambda x: (x.permute(2, 0, 1), x.swapaxes(0, 1), x.swapdims(0, 2), x.movedim(0, -1), x.moveaxis(1, 0)))
case("transposes", lambda x: (x.t(), x.mT, torch.transpose(x, 0, 1)), (5, 4))
case("view", lambda x: (x.view(-1), x.view(15, 4), x.view(3, 5, 2, 2), x.view(4, 1, 15), x.view(2, 3, 10)))
case(
    "reshape", lambda x, y: (x.reshape(6, -1), x.view_as(y), x.reshape_as(y), x.ravel(), y.flatten(1)), CUBE, (2, 6, 5)
)
case("squeeze", lambda x: (x.squeeze(), x.squeeze(1), x.unsqueeze(-1), x.unflatten(2, (3, -1))), (4, 1, 6, 1))
case("empty", lambda x: (x.reshape(0, 6), x.sum(1), x.amax(0), x[1:], x.softmax(1), torch.cat([x, x], 1)), (3, 0, 2))
case(
    "expand",
    lambda x, y: (x.expand(2, -1, 3), x.expand_as(y), x.broadcast_to(5, 2), *torch.broadcast_tensors(x, y)),
    (5, 1),
    CUBE,
)
case("repeat", lambda x: (x.repeat(2, 1, 1, 3), x.tile(2, 1), x.repeat_interleave(3, 1), x.repeat_interleave(2)))
case("pixel_shuffle", lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3)), (2, 4, 3, 6))
each("cat concat concatenate", lambda f, x, y: (f([x, y, x], 1), f((x, x > 0))), CUBE, (3, 2, 4))
case("stack", lambda x, y: (torch.stack([x, y]), torch.stack([x, y, x], dim=-1)), CUBE, CUBE)
case(
    "split",
    lambda x: (x.split(2, 1), torch.split(x, [1, 3], dim=2), x.split_with_sizes([2, 1]), x.chunk(3, 1), x.unbind(1)),
)
case("tensor_split", lambda x: (x.tensor_split(3, 2), x.tensor_split([3, 1], 1), tuple(x + 0)))
case("pad", lambda x: (F.pad(x, (1, 2)), F.pad(x, (0, 1, -2, 3, 1, -1), value=2.0)))
for mode in ("reflect", "replicate", "circular"):
    case(f"pad {mode}", lambda x, mode=mode: (F.pad(x, (3, 1), mode), F.pad(x[None], (0, 2, 4, 1), mode)))

# Indexing

case("slices", lambda x: (x[1:], x[:, 1::2, -3:], x[..., None, :2], x[:, 4:2], x.narrow(1, -3, 2)))
case("ints", lambda x: (x[1], x[-1, :, 2], x[None, 0, 1, 2], x.select(2, 3)))
case("lists", lambda x: (x[[2, 0, 2]], x[:, [[-1, 0], [1, 1]]], x[:, []], x[0, :, [1, 2]], x[:, torch.tensor([4, 0])]))
case("tensors as indices", lambda x, y: (x[ints(y, 3)], x[:, ints(y, 10) - 5, 1:]), CUBE, (2, 6))
case("several indices", lambda x, y: (x[:, ints(y, 5), ints(y[0], 4)], x[ints(y, 3), :, [-1]]), CUBE, (2, 6))
case("masks", lambda x, y: (x[x > 0], x[:, y > 0], x[x[:, 0, 0] > 9], x.masked_select(y < 0)), CUBE, (5, 4))
case(
    "index_select",
    lambda x, y: (x.index_select(1, ints(y, 5)), torch.index_select(x, 0, torch.tensor([2, 2]))),
    CUBE,
    (7,),
)
case("gather", lambda x, y: (x.gather(1, ints(y, 5)), x[0, 0].gather(0, ints(y[0, 0], 4))), CUBE, (2, 7, 4))
case("embedding", lambda w, y: (F.embedding(ints(y, 7), w), F.embedding(ints(y, 7), w, padding_idx=2)), (7, 4), (3, 5))
case(
    "assigning",
    lambda x, y: changed(x, lambda z: operator.setitem(z, (slice(1, None), 2, slice(None, None, 2)), y)),
    CUBE,
    (2,),
)
case("assigning by a mask", lambda x: changed(x, lambda z: operator.setitem(z, x[:, :, 0] > 0, 7)))

case("nonzero", lambda x: ((x > 0).nonzero(), torch.nonzero(x > 1, as_tuple=True)))
case("scatter_add", lambda x, y: x.scatter_add(1, ints(y, 5), y), CUBE, (3, 7, 4))
case("index_add", lambda x, y: x.clone().index_add_(1, ints(y[0, :, 0], 5), y, alpha=2), CUBE, (3, 7, 4))

# Windows

LINE, PLANE, VOLUME = (2, 4, 11), (2, 4, 9, 7), (2, 2, 5, 6, 4)
case("conv1d", lambda x, w, b: (F.conv1d(x, w, b, 3, 5, 2, 2), F.conv1d(x[0], w, groups=2)), LINE, (6, 2, 3), (6,))
case(
    "conv2d",
    lambda x, w, b: (F.conv2d(x, w, b, padding=1), F.conv2d(x, w, stride=(2, 3), dilation=(1, 2))),
    PLANE,
    (3, 4, 3, 2),
    (3,),
)
case(
    "conv2d same",
    lambda x, w: (F.conv2d(x, w, padding="same", groups=4), F.conv2d(x, w, padding="valid", groups=4)),
    PLANE,
    (4, 1, 4, 5),
)
case("conv2d 1x1", lambda x, w: (F.conv2d(x, w), F.conv2d(x, w, stride=2, padding=3)), PLANE, (3, 4, 1, 1))
case("conv3d", lambda x, w: F.conv3d(x, w, None, (1, 2, 1), 1), VOLUME, (3, 2, 3, 2, 3))
case(
    "conv_transpose1d",
    lambda x, w, b: (F.conv_transpose1d(x, w, b, 4, 1, 3, 2), F.conv_transpose1d(x[0], w, None, 1, 3, 1, 1, 2)),
    LINE,
    (4, 3, 2),
    (6,),
)
case(
    "conv_transpose2d",
    lambda x, w, b: (F.conv_transpose2d(x, w, b, 2), F.conv_transpose2d(x, w, b, (3, 2), 2, 1)),
    PLANE,
    (4, 3, 2, 5),
    (3,),
)
case("conv_transpose3d", lambda x, w: F.conv_transpose3d(x, w, stride=2, padding=1), VOLUME, (2, 1, 3, 4, 2))
for count, shape in enumerate([LINE, PLANE, VOLUME], 1):
    each(
        f"max_pool{count}d avg_pool{count}d",
        lambda f, x: (f(x, 2), f(x, 3, 2, 1, ceil_mode=True), f(x[0], 2, 3, ceil_mode=True)),
        shape,
    )
    each(f"max_pool{count}d", lambda f, x: f(x, 2, 1, 1, 2, return_indices=True), shape)
    each(f"avg_pool{count}d", lambda f, x: f(x, 4, 1, 2, count_include_pad=False), shape)
    each(
        f"adaptive_avg_pool{count}d adaptive_max_pool{count}d",
        lambda f, x: (f(x, 1), f(x, 3), f(x, 13), f(x[..., :4], (*x.shape[2:-1], 2))),
        shape,
    )
    if hasattr(F, f"lp_pool{count}d"):
        each(f"lp_pool{count}d", lambda f, x: f(x, 2, 2), shape)
for mode, shape in [
    ("nearest", LINE),
    ("nearest", PLANE),
    ("nearest-exact", PLANE),
    ("area", PLANE),
    ("linear", (1, 2, 31)),
    ("bilinear", PLANE),
    ("bicubic", (1, 2, 21, 6)),
    ("trilinear", VOLUME),
]:
    asked = [
        {"scale_factor": 2},
        {"scale_factor": 0.6},
        {"size": 12},
        {"scale_factor": 1.7, "recompute_scale_factor": True},
    ]
    asked += [{"size": 8, "align_corners": True}] * mode.endswith(("linear", "cubic"))
    asked += [{"scale_factor": 0.4, "antialias": True}] * mode.startswith("bi")
    case(
        f"interpolate {mode} {shape}",
        lambda x, mode=mode, asked=asked: [F.interpolate(x, mode=mode, **each) for each in asked],
        shape,
    )

# Norms, products and attention


def tracked(func, x, mean, var, weight, bias):
    mean, var = mean.detach().clone(), var.detach() ** 2 + 1
    return func(x, mean, var, weight, bias, True, 0.3), mean, var, func(x, mean, var, weight, bias, False)


case("batch_norm", lambda *xs: tracked(F.batch_norm, *xs), PLANE, *[(4,)] * 4)
case("instance_norm", lambda *xs: tracked(F.instance_norm, *xs), LINE, *[(4,)] * 4)
case(
    "plain norms",
    lambda x: (F.batch_norm(x[:, :, 0], None, None, training=True), F.instance_norm(x + 100), F.group_norm(x, 1)),
)
case("group_norm", lambda x, w, b: F.group_norm(x, 2, w, b), PLANE, (4,), (4,))
case(
    "layer_norm",
    lambda x, w, b: (F.layer_norm(x, (5, 4), w, b), F.layer_norm(x, [4], eps=0.1)),
    CUBE,
    (5, 4),
    (5, 4),
)
case("rms_norm", lambda x, w: F.rms_norm(x, (4,), w), CUBE, (4,), since="2.4")
case(
    "matmuls",
    lambda x, y, v: (x.mm(y), x.mv(v), v.dot(v), torch.outer(v, x[:, 0]), torch.addmm(y[0], x, y, beta=2)),
    (5, 4),
    (4, 3),
    (4,),
)
case("batched", lambda x, y: (x.bmm(y), x @ y, torch.baddbmm(x[:, :, :2], x, y, alpha=3)), CUBE, (3, 4, 2))
case("cdist", lambda x, y: torch.cdist(x, y, 1.5), CUBE, (6, 4), twice=False)
case("cross", torch.linalg.cross, (5, 4, 3), (1, 4, 3))
case("einops", lambda x: einops.reduce(einops.rearrange(x, "a b (c d) -> c (b a) d", c=2), "c n d -> n c", "max"))
case("linear", F.linear, CUBE, (6, 4), (6,))
for equation, *shapes in [
    ("bij,bjk->bki", CUBE, (3, 4, 2)),
    ("...j,kj", CUBE, (2, 4)),
    ("ii,ij,j->j", (5, 5), (5, 4), (1,)),
    ("ijk->j", CUBE),
]:
    case(f"einsum {equation}", lambda *xs, equation=equation: torch.einsum(equation, *xs), *shapes)
attention, HEADS = F.scaled_dot_product_attention, (2, 4, 7, 3)
case("attention", lambda *xs: (attention(*xs), attention(*xs, is_causal=True)), HEADS, HEADS, (2, 4, 7, 5), twice=False)
case(
    "cross attention", lambda *xs: (attention(*xs), attention(*xs, is_causal=True)), (5, 3), (8, 3), (8, 2), twice=False
)
case(
    "grouped attention",
    lambda q, k: attention(q, k, k, is_causal=True, scale=0.3, enable_gqa=True),
    HEADS,
    (2, 2, 7, 3),
    twice=False,
    since="2.5",
)
case(
    "masked attention",
    lambda q, k, m: (attention(q, k, k, m), attention(q[0, 0], k[0, 0], k[0, 0], m[0])),
    HEADS,
    (1, 4, 6, 3),
    (4, 7, 6),
    twice=False,
)
case(
    "multi_head_attention_forward",
    lambda x, w, b, out: F.multi_head_attention_forward(x, x, x, 6, 2, w, b, None, None, False, 0.0, out, None),
    *[(5, 2, 6), (18, 6), (18,), (6, 6)],
)

# Autograd, beside `torch.autograd.grad`, which every case uses


def hooked(x):
    y = x * 2
    y.register_hook(lambda grad: grad * grad.shape[1] + grad.mean())
    return y.sin()


def retained(x):
    y = x.detach().requires_grad_().sum(1)
    y.retain_grad()
    (y * y).sum().backward(retain_graph=True)
    if torch.__version__ >= "2.13":
        torch.autograd.backward([y.sin()], [y.detach()])
    return y.grad


case("register_hook", hooked)
case("retain_grad", retained)
