"""torch's own attention and transformer layers need no plan; hand-written attention needs `Heads`."""

import copy
import math
import pickle

import numpy
import pytest
import torch
import torch.nn.functional as F
from harness import run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.nn import Column, Heads, Row, Vocab

X = torch.randn(2, 5, 12, generator=torch.Generator().manual_seed(0))
LATER = torch.ones(5, 5).triu(1).bool()
PADDING = torch.arange(5) >= torch.tensor([[5], [3]])


def line():
    return ps.Mesh.from_shape((-1,))


def noisy(model):
    """torch starts attention's biases at zero, which would hide a misplaced one."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    return model


class Attends(nn.Module):
    def __init__(self, heads=4, **options):
        super().__init__()
        self.attention = noisy(nn.MultiheadAttention(12, heads, **{"batch_first": True, **options}))

    def forward(self, query, key=None, value=None, **options):
        key = query if key is None else key
        return self.attention(query, key, key if value is None else value, **options)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


ATTENTION_CASES = {
    "self": ({}, {}),
    "fused kernel": ({}, {"need_weights": False, "attn_mask": LATER, "key_padding_mask": PADDING}),
    "causal": (
        {"bias": False},
        {"need_weights": False, "attn_mask": LATER if torch.__version__ >= "2.1" else None, "is_causal": True},
    ),
    "each head's weights": ({}, {"average_attn_weights": False, "attn_mask": noise(8, 5, 5)}),
    "learned masks": ({}, {"attn_mask": noise(5, 5), "key_padding_mask": noise(2, 5)}),
    "cross": ({"batch_first": False}, {"key": noise(3, 5, 12)}),
    "other widths": ({"kdim": 7, "vdim": 3}, {"key": noise(2, 4, 7), "value": noise(2, 4, 3)}),
    "more keys": ({"add_bias_kv": True, "add_zero_attn": True}, {"key_padding_mask": PADDING, "attn_mask": LATER}),
    "unbatched": ({"add_bias_kv": True}, {"query": X[0], "attn_mask": noise(4, 5, 5), "key_padding_mask": noise(5)}),
    "an idle replica": ({"heads": 2}, {"need_weights": False}),
    "an idle replica's weights": ({"heads": 2, "add_bias_kv": True}, {"average_attn_weights": False}),
}


@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_multihead_attention_matches_dense(case):
    options, inputs = ATTENTION_CASES[case]
    ps.testing.assert_matches_dense(lambda: Attends(**options), {"query": X, **inputs}, 3)


def test_multihead_attention_sums_once_each_way_and_keeps_its_names_and_hooks():
    def body(_):
        model, seen = Attends(), []
        model.attention.register_forward_hook(lambda *_: seen.append(1))
        dense = copy.deepcopy(model.state_dict())
        ps.parallelize(model, line(), {"attention": Heads()})
        with ps.collectives.record() as calls:
            model(X.clone().requires_grad_(), need_weights=False)[0].sum().backward()
        assert isinstance(model.attention, nn.MultiheadAttention) and seen == [1]
        assert_close(ps.full_state_dict(model), dense, rtol=0, atol=0)
        return [call.op for call in calls]

    assert run(body, 3) == [["all_reduce"] * 2] * 3


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"attn_mask": LATER[:4]}, r"attn_mask must be .* \(5, 5\) or \(8, 5, 5\), got torch.bool with shape \(4, 5\)"),
        ({"key_padding_mask": PADDING.long()}, "key_padding_mask must be bool or float"),
        ({"key": X[0]}, "must all have 2 dims or all have 3"),
    ],
)
def test_multihead_attention_names_bad_arguments(inputs, words):
    with pytest.raises(ps.ShardError, match=words):
        run(lambda _: ps.parallelize(Attends(), line())(X, **inputs), 2)


def transformer(**options):
    return noisy(nn.Transformer(12, 4, 2, 1, 14, batch_first=True, **options))


@pytest.mark.parametrize("replicas", [2, 3])
def test_a_transformer_matches_dense_and_agrees_under_dropout(replicas):
    inputs = {"src": X, "tgt": noise(2, 5, 12), "tgt_mask": LATER, "src_key_padding_mask": PADDING}
    ps.testing.assert_matches_dense(transformer, inputs, replicas, training=True)


def test_a_transformer_is_halved_and_comes_from_meta_and_a_checkpoint(tmp_path):
    def body(_):
        dense = nn.Transformer(32, 4, 1, 1, 64, batch_first=True).eval()
        model, x = ps.parallelize(copy.deepcopy(dense), line()), noise(2, 5, 32)
        ps.save(model, tmp_path / "file")
        with torch.device("meta"):
            loaded, fresh = (nn.Transformer(32, 4, 1, 1, 64, batch_first=True).eval() for _ in range(2))
        ps.load(ps.parallelize(loaded, line()), tmp_path / "file")
        ps.materialize(ps.parallelize(fresh, line()), "reset_parameters")
        assert fresh(x, x).isfinite().all()
        with torch.no_grad():  # where torch would take its fused path, with nested tensors
            masks = {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}
            assert_close(pickle.loads(pickle.dumps(loaded))(x, x, **masks), dense(x, x, **masks))
        return sum(ps.to_local(p).numel() for p in model.parameters()) / sum(p.numel() for p in dense.parameters())

    assert max(run(body, 2)) < 0.6


def test_heads_drop_their_own_attention_weights():
    def body(_):
        model = ps.parallelize(Attends(dropout=0.5), line())
        return model(X, average_attn_weights=False)[1] == 0, torch.rand(3)

    (dropped, after), (_, other_after) = run(body, 2)
    assert not torch.equal(dropped[:, :2], dropped[:, 2:]) and torch.equal(after, other_after)


class OwnAttention(nn.MultiheadAttention):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


def test_layers_that_cannot_be_split_stay_whole_with_a_warning():
    def make(activation=F.relu, attention=nn.MultiheadAttention):
        layer = nn.TransformerEncoderLayer(12, 4, 14, activation=activation, batch_first=True)
        layer.self_attn.__class__ = attention
        return nn.Sequential(noisy(layer))

    with pytest.warns(UserWarning, match=r"0 \(torch.*TransformerEncoderLayer\) stays whole .* activation Softmax"):
        ps.testing.assert_matches_dense(lambda: make(nn.Softmax(-1)), X, 3)
    with pytest.warns(UserWarning, match=r"0.self_attn \(test_plain_torch.OwnAttention\) stays whole"):
        ps.testing.assert_matches_dense(lambda: make(nn.PReLU(), OwnAttention), X, 3)
    with pytest.raises(ps.ShardError, match="make it the child of a module"):
        ps.parallelize(nn.MultiheadAttention(12, 4), line())
    with pytest.raises(ps.ShardError, match=r"give the whole module ps.nn.Heads\(\)"):
        ps.parallelize(Attends(), line(), {"*.out_proj": Row()})


def test_a_layer_through_poptorch(poptorch):
    def loss(output):
        return (output * X.to(output.device)).mean()

    dense = noisy(nn.TransformerEncoderLayer(12, 4, 7, dropout=0.0, batch_first=True))
    with pytest.raises(ps.ShardError, match="on the IPU, the 4 heads of nn.MultiheadAttention"):
        ps.parallelize(dense, ps.Mesh([0, 1, 2], device_type="ipu"))
    mesh = ps.Mesh([0, 1], device_type="ipu")
    model = ps.parallelize(copy.deepcopy(dense), mesh)
    step = ps.training_model(model, poptorch.optim.SGD(model.parameters(), lr=1.0), mesh, loss_fn=loss)
    assert_close(step(X), expected := loss(dense(X)))
    expected.backward()
    assert_close(ps.full_state_dict(model), {name: p - p.grad for name, p in dense.named_parameters()})


class Handwritten(nn.Module):
    """Takes its head count from an attribute, and its width from one attribute and from the input, as nanoGPT does."""

    def __init__(self, heads=3, scale=lambda width, heads: 1 / math.sqrt(width // heads)):
        super().__init__()
        self.c_attn, self.c_proj, self.n_head, self.n_embd = nn.Linear(12, 36), nn.Linear(12, 12), heads, 12
        self.scale, self.drop = scale, nn.Dropout(0.3)

    def forward(self, x):
        batch, length, width = x.size()
        parts = self.c_attn(x).split(self.n_embd, dim=2)
        q, k, v = (part.view(batch, length, self.n_head, width // self.n_head).transpose(1, 2) for part in parts)
        mixed = self.drop((q @ k.mT * self.scale(width, self.n_head)).softmax(-1)) @ v
        return x + self.drop(self.c_proj(mixed.transpose(1, 2).contiguous().view(batch, length, width)))


def plan(heads=3, style=Heads("n_head", "n_embd"), **options):  # noqa: B008
    layers = {"c_attn": Column(12 // heads, (12, 12, 12), **options), "c_proj": Row(12 // heads)}
    return {**layers, "": style} if style else layers


@pytest.mark.parametrize(("heads", "replicas"), [(3, 2), (4, 3), (2, 3)])
def test_heads_makes_handwritten_attention_match_dense(heads, replicas):
    ps.testing.assert_matches_dense(lambda: Handwritten(heads), X, replicas, plan(heads), training=True)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.3", reason="Dynamo does not follow hooks")
def test_heads_under_torch_compile():
    def body(_):
        torch.manual_seed(0)
        model = Handwritten().eval()
        expected = model(X)
        assert_close(torch.compile(ps.parallelize(model, line(), plan()), backend="aot_eager")(X), expected)

    run(body, 2, backend="shm")


def test_uneven_heads_through_poptorch(poptorch):
    dense, mesh = Handwritten().eval(), ps.Mesh([0, 1], device_type="ipu")
    assert_close(ps.inference_model(ps.parallelize(copy.deepcopy(dense), mesh, plan()), mesh)(X), dense(X))


class Grouped(nn.Module):
    """Six heads in three groups, and an MLP, in one module. Only the input gives it the width."""

    def __init__(self):
        super().__init__()
        self.q, self.kv, self.out, self.heads, self.groups = (
            nn.Linear(12, 12),
            nn.Linear(12, 12),
            nn.Linear(12, 12),
            6,
            3,
        )
        self.norm, self.up, self.down = nn.LayerNorm(12), nn.Linear(12, 10), nn.Linear(10, 12)

    def forward(self, x):
        q = self.q(self.norm(x)).unflatten(-1, (self.heads, x.shape[-1] // self.heads)).transpose(1, 2)
        k, v = self.kv(x).unflatten(-1, (self.groups, -1)).repeat_interleave(2, 2).transpose(1, 2).chunk(2, -1)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).relu())


GROUPED = {"q": Column(4), "kv": Column(4), "out": Row(4), "up": Column(), "down": Row()}


@pytest.mark.parametrize("replicas", [2, 4])
def test_heads_tells_groups_from_an_mlp(replicas):
    ps.testing.assert_matches_dense(Grouped, X, replicas, {**GROUPED, "": Heads("heads", "groups", input_width=True)})


@pytest.mark.parametrize(
    ("make", "styles", "words"),
    [
        (Handwritten, plan(style=Heads("heads")), r"cannot set 'heads'.* it has \{'n_head': 3, 'n_embd': 12\}"),
        (Handwritten, {"": Heads("n_head")}, "found no column layer"),
        (Handwritten, plan(12), r"split in \(6, 6\) \+ .* none of those make whole shares of \{'n_head': 3"),
        (Grouped, {**GROUPED, "": Heads("heads")}, "several of those"),
        (Attends, {"attention": Heads("num_heads")}, "needs no arguments"),
        (lambda: Handwritten(3, lambda width, _: 1 / width), plan(), "mul.* in the model got .* in place of"),
        (
            lambda: Handwritten(3, lambda width, _: 1 / numpy.sqrt(width)),
            plan(),
            "mul.* in the model got .* in place of",
        ),
        (lambda: Handwritten(3, lambda width, _: width**-0.5), plan(), "mul.* in the model got .* in place of"),
        (
            lambda: Handwritten(3, lambda width, _: 1 / math.sqrt(width)),
            plan(),
            "mul.* in the model got .* in place of",
        ),
    ],
)
def test_heads_names_what_is_wrong(make, styles, words):
    with pytest.raises(ps.ShardError, match=words):
        run(lambda _: ps.parallelize(make(), line(), styles)(X), 2)


def test_heads_takes_names():
    with pytest.raises(ps.ShardError, match="names of attributes"):
        Heads(4)


def test_sequence_dim_is_refused_in_torchs_layers():
    def body(_):
        model = nn.Sequential(nn.Embedding(9, 12), nn.TransformerEncoderLayer(12, 4, 7, batch_first=True))
        styles = {"0": Vocab(sequence_dim=1), "1.linear1": Column(sequence_dim=1), "1.linear2": Row(sequence_dim=1)}
        with pytest.raises(
            ps.ShardError, match="1.linear1: the torch.*EncoderLayer around it cannot take sequence_dim"
        ):
            ps.parallelize(model, line(), styles)
        assert type(model[0]) is nn.Embedding

    run(body, 2)


def test_heads_finds_the_model_inside_a_wrapper():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["c_attn"], init_lora_weights=False)
    ps.testing.assert_matches_dense(lambda: peft.get_peft_model(Handwritten(), lora), X, 2, plan())
