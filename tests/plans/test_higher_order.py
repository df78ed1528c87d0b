"""Plans for models with flex attention, `torch.cond` and other code that torch compiles by itself."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import run
from own_models import noise, seeded
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.compat import torch_eager
from poptorch_shard.nn import Column, Row

if torch.__version__ < "2.10":
    pytest.skip("needs torch 2.10", allow_module_level=True)

from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(flex_attention called|plan that was found)")]
BY_HAND = {"[qkv]": Column(unit=16), "o": Row(unit=16)}
DOCUMENTS = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 1, 2, 2]])


def line():
    return ps.Mesh.from_shape((-1,))


def masked(mask_mod, heads=None):
    return {"block_mask": create_block_mask(mask_mod, 2, heads, 7, 7, device="cpu")}


IGNORE_THE_HEAD = {
    "plain": lambda _: {},
    "capped": lambda _: {"score_mod": lambda x, b, h, i, j: 5 * (x / 5).tanh() - (i - j).abs()},
    "documents": lambda _: masked(lambda b, h, i, j: (DOCUMENTS[b][i] == DOCUMENTS[b][j]) & (i >= j)),
    "a buffer that is split too": lambda own: {"score_mod": lambda x, b, h, i, j: x - (i - j).abs() * own.slopes[h]},
}
READ_THE_HEAD = {
    "alibi": lambda _: {"score_mod": lambda x, b, h, i, j: x - (i - j).abs() * torch.exp2(-h - 1.0)},
    "windows": lambda _: masked(lambda b, h, i, j: (i - j).abs() <= h, heads=5),
}


class Flex(nn.Module):
    def __init__(self, options, trains_with_flex=True):
        super().__init__()
        self.q, self.k, self.v, self.o = nn.Linear(20, 80), nn.Linear(20, 80), nn.Linear(20, 80), nn.Linear(80, 20)
        self.mlp = nn.Sequential(nn.Linear(20, 9), nn.ReLU(), nn.Linear(9, 20))
        self.options, self.trains_with_flex = options, trains_with_flex
        self.register_buffer("slopes", torch.arange(5.0) / 4)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        if self.training and not self.trains_with_flex:
            y = F.scaled_dot_product_attention(q, k, v)
        else:
            y = flex_attention(q, k, v, **self.options(self))
        return self.mlp(x + self.o(y.transpose(1, 2).view(*x.shape[:2], -1)))


def split_like_dense(make, x, plan=None):
    """The names of the weights that are split."""

    @torch.no_grad()
    def body(_):
        dense = seeded(make)
        model = ps.parallelize(copy.deepcopy(dense), line(), plan, example_inputs=x)
        for training, sign in ((False, 1), (True, -1)):
            assert_close(model.train(training)(sign * x), dense.train(training)(sign * x))
        return {name for name, p in model.named_parameters() if isinstance(p, ps.SplitTensor)}

    return run(body, 2)[0]


@pytest.mark.parametrize("name", IGNORE_THE_HEAD)
def test_flex_attention_is_split_by_heads(name):
    assert "q.weight" in split_like_dense(lambda: Flex(IGNORE_THE_HEAD[name]), noise(2, 7, 20))


@pytest.mark.parametrize("name", READ_THE_HEAD)
@pytest.mark.parametrize("trains_with_flex", [False, True])
def test_mods_that_read_the_head_stay_whole_or_are_refused(name, trains_with_flex, monkeypatch):
    def make():
        return Flex(READ_THE_HEAD[name], trains_with_flex)

    monkeypatch.setattr(torch_eager, "_SCORES", 200)
    assert split_like_dense(make, noise(2, 7, 20)) == {"mlp.0.weight", "mlp.0.bias", "mlp.2.weight"}
    with pytest.raises(ps.ShardError, match="the plan changes what Flex computes"):
        split_like_dense(make, noise(2, 7, 20), BY_HAND)


def test_the_plain_form_of_flex_attention_in_pieces(monkeypatch):
    q, k, v = noise(3, 2, 5, 7, 16)
    options = {**READ_THE_HEAD["alibi"](None), **READ_THE_HEAD["windows"](None)}
    expected = flex_attention(q, k, v, **options)
    monkeypatch.setattr(torch_eager, "_SCORES", 200)
    with torch_eager.without_compiling([]):
        assert_close(flex_attention(q, k, v, **options), expected)


def test_dynamo_is_first_imported_in_a_rehearsal():
    program = """
import sys, torch, poptorch_shard as ps
from torch.nn.attention.flex_attention import flex_attention

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(4, 32), torch.nn.Linear(32, 4)

    def forward(self, x):
        q = self.up(x).unflatten(-1, (-1, 16)).transpose(1, 2)
        return self.down(flex_attention(q, q, q).transpose(1, 2).flatten(2))

model, x, own = Net().requires_grad_(False), torch.ones(1, 3, 4), torch.compile
ps.find_plan(torch.nn.Sequential(model.up, model.down), x)
assert "torch._dynamo" not in sys.modules
assert ps.find_plan(model, x)["up"] == ps.nn.Column(unit=16) and torch.compile is own
torch.testing.assert_close(model(x), model.down(model.up(x)))
graphs = []
torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(x)
assert graphs
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def looped(body, y):
    return torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, body(y)), (torch.tensor(0), y))[1]


BETWEEN = {
    "one branch mixes": lambda own, x, y: (
        y + torch.cond(x.sum() > 0, lambda: torch.ones(2, 1), lambda: y.amax(1, True), ())
    ),
    "the other mixes": lambda own, x, y: (
        y + torch.cond(x.sum() < 0, lambda: torch.ones(2, 1), lambda: y.amax(1, True), ())
    ),
    "a layer inside": lambda own, x, y: y * torch.cond(x.sum() > 0, lambda: own.gate(x), lambda: -own.gate(x), ()),
    "a loop": lambda own, x, y: looped(lambda y: y.softmax(-1), y),
}


class Branching(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up, self.gate, self.down, self.between = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4), between
        self.mlp = nn.Sequential(nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 4))

    def forward(self, x):
        return self.mlp(self.down(self.between(self, x, self.up(x))).softmax(-1))


@pytest.mark.parametrize("name", BETWEEN)
def test_branches_and_loops(name):
    split = split_like_dense(lambda: Branching(BETWEEN[name]), noise(2, 4))
    assert "mlp.0.weight" in split and "up.weight" not in split


def test_a_wrong_plan_around_a_loop():
    with pytest.raises(ps.ShardError, match="the plan changes what Branching computes"):
        split_like_dense(lambda: Branching(BETWEEN["a loop"]), noise(2, 4), {"up": Column(), "down": Row()})
