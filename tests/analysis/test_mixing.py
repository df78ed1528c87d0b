"""Which operators let one row depend on another, against what changing a row really does."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from poptorch_shard.analysis.labels import Labels
from poptorch_shard.analysis.large_weights import LargeWeights
from poptorch_shard.analysis.mixing import Mixing
from poptorch_shard.plans.dense_rehearsal import dense_rehearsal


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.lstm, self.wide = function, nn.LSTM(6, 130, batch_first=True), nn.Linear(6, 20000)
        self.convolution, self.norm, self.table = nn.Conv1d(5, 4, 3), nn.BatchNorm1d(5), nn.Embedding(9, 6)

    def forward(self, x):
        return self.function(self, x)


def by_loop(_, x):
    tokens = x.flatten(0, 1)
    out, chosen = torch.zeros_like(tokens), tokens.topk(2).indices
    for expert in range(6):
        (own, _) = torch.where(chosen == expert)
        out.index_add_(0, own, tokens[own] * expert)
    return out.view_as(x)


def by_sorting(_, x):
    tokens = x.flatten(0, 1)
    order = tokens.topk(2).indices.flatten().argsort()
    back = torch.empty_like(order)
    back[order] = torch.arange(len(order))
    return tokens[order // 2][back].view(len(x), 5, 2, 6).sum(2)


def by_mask(_, x):
    out = torch.zeros(x.shape)
    out[x[..., 0] > 0] = x[x[..., 0] > 0].softmax(-1)
    return out.masked_scatter(x > 1, x[x > 1]) + x


def packed(net, x):
    lengths = (x[..., 0] > 0).sum(1).clamp(1)
    out = net.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0]
    return nn.utils.rnn.pad_packed_sequence(out, batch_first=True, total_length=5)[0]


APART = {
    "lstm": lambda net, x: net.lstm(x)[0],
    "packed lstm": packed,
    "fft": lambda _, x: torch.fft.rfft2(x).abs(),
    "large weight": lambda net, x: net.wide(x).flatten(0, 1).log_softmax(-1).view(len(x), -1),
    "convolution": lambda net, x: net.convolution(x),
    "eval batch norm": lambda net, x: net.norm.eval()(x),
    "instance norm": lambda _, x: F.instance_norm(x),
    "embedding": lambda net, x: net.table(x.argmax(-1)),
    "one hot": lambda _, x: F.one_hot(x.argmax(-1), 6) * x,
    "last of each": lambda _, x: x[torch.arange(len(x)), x[..., 0].argmax(1)],
    "gather": lambda _, x: x.gather(1, x.argsort(1)),
    "searchsorted": lambda _, x: torch.searchsorted(x.abs().cumsum(-1) / 9, x.abs() / 3) + (x > 9).long()[0, 0, 0],
    "experts in a loop": by_loop,
    "sorted experts": by_sorting,
    "masks": by_mask,
    "an unused mean": lambda _, x: (x.mean(), x)[1],
}
MIXED = {
    "mean": lambda _, x: x - x.mean(0),
    "batch_norm": lambda net, x: net.norm(x),
    "fft": lambda _, x: torch.fft.fft(x, dim=0).abs(),
    "rnn|mm|add": lambda net, x: net.lstm(x.transpose(0, 1))[0].transpose(0, 1),
    "mm": lambda _, x: x[:, 0] @ x[:, 1].T,
    "add": lambda _, x: x + x[torch.randperm(len(x))],
    "topk": lambda _, x: x[x[:, 0, 0].topk(2).indices],
    "index_add": lambda _, x: torch.zeros(2, 5, 6).index_add(0, torch.arange(len(x)) % 2, x),
    "cumsum": lambda _, x: x * ((x > 0).cumsum(0) < 2),
}


def trace(function):
    torch.manual_seed(0)
    model, mixing = Applies(function), Mixing(3)
    with dense_rehearsal(model, torch.randn(3, 5, 6), torch.device("cpu")) as (rehearsal, x):
        mixing.follow(rehearsal)
        mixing[x] = numpy.arange(1, 4, dtype=numpy.int32).reshape(3, 1, 1)
        with rehearsal, LargeWeights(x.device):
            out = model(x)
    return mixing, out


@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart_keep_their_ids(name):
    mixing, out = trace(APART[name])
    assert mixing.cause(out) is None
    assert numpy.broadcast_to(mixing[out], out.shape).reshape(3, -1).max(1).tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", MIXED)
def test_the_operator_that_mixes_rows_is_named(name):
    mixing, out = trace(MIXED[name])
    assert any(word in mixing.cause(out).name for word in name.split("|"))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.flatten(0, 1),
        lambda x: x.view(-1),
        lambda x: x[1:, ::2, 1:4],
        lambda x: x.view(4, 30)[:, 7:],
        lambda x: x.permute(2, 0, 1)[3],
        lambda x: x.view(-1).unfold(0, 7, 5),
        lambda x: x[2, 1:2].expand(3, -1),
    ],
)
@pytest.mark.parametrize("dims", [(), (0,), (1,), (2,), (0, 2)], ids=str)
def test_a_view_has_the_ids_of_its_elements(view, dims):
    shape = [n if dim in dims else 1 for dim, n in enumerate((4, 5, 6))]
    ids, labels = torch.arange(1, 1 + numpy.prod(shape), dtype=torch.int32).view(shape), Labels(0)
    x = ids.expand(4, 5, 6).contiguous()
    labels[x] = ids.numpy()
    assert (labels[view(x)] == view(x).numpy()).all()
