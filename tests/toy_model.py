"""A small language model in plain torch, with every kind of layer, and its plan."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps

VOCABULARY, WIDTH, HEAD = 11, 6, 4


class Attention(nn.Module):
    def __init__(self, heads, groups, dropout):
        super().__init__()
        self.repeats, self.dropout = heads // groups, nn.Dropout(dropout)
        self.q, self.k, self.v = (nn.Linear(WIDTH, count * HEAD) for count in (heads, groups, groups))
        self.o = nn.Linear(heads * HEAD, WIDTH)

    def forward(self, x):
        q, k, v = (layer(x) for layer in (self.q, self.k, self.v))
        groups = k.shape[-1] // HEAD
        q = q.unflatten(-1, (groups, self.repeats, HEAD))
        k, v = (t.unflatten(-1, (groups, HEAD)) for t in (k, v))
        weights = self.dropout(torch.einsum("bsgrd,btgd->bgrst", q, k).softmax(-1))
        return self.o(torch.einsum("bgrst,btgd->bsgrd", weights, v).flatten(2))


class Toy(nn.Module):
    def __init__(self, heads=3, groups=3, dropout=0.0, reentrant=None):
        super().__init__()
        self.embed, self.attention = nn.Embedding(VOCABULARY, WIDTH, padding_idx=7), Attention(heads, groups, dropout)
        self.norm, self.dropout, self.reentrant = nn.LayerNorm(WIDTH), nn.Dropout(dropout), reentrant
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 7), nn.Sigmoid(), nn.Dropout(dropout), nn.Linear(7, WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, labels):
        def call(fn, x):
            return fn(x) if self.reentrant is None else checkpoint(fn, x, use_reentrant=self.reentrant)

        x = self.embed(ids)
        x = x + call(lambda x: self.dropout(self.attention(x)), x)
        # The second checkpoint starts inside a split region and ends outside it.
        x = x + call(lambda hidden: self.dropout(self.mlp[1:](hidden)), self.mlp[0](self.norm(x)))
        logits = self.head(x)
        return logits, F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def plan(repeats=1):
    return {
        "embed": ps.nn.Vocab(),
        "attention.q": ps.nn.Column(unit=repeats * HEAD),
        "attention.[kv]": ps.nn.Column(unit=HEAD),
        "attention.o": ps.nn.Row(unit=repeats * HEAD),
        "mlp.0": ps.nn.Column(),
        "mlp.3": ps.nn.Row(),
        "head": ps.nn.Column(gather_output=True),
    }


def build(seed=0, dtype=torch.float64, **options):
    torch.manual_seed(seed)
    return Toy(**options).to(dtype)


def batch(step, size=4):
    tokens = torch.randint(VOCABULARY, (size, 6), generator=torch.Generator().manual_seed(step))
    return tokens[:, :-1], tokens[:, 1:]


def train_dense(model, optimizer, steps, max_norm=None):
    """The losses of plain torch."""
    losses = []
    for step in steps:
        optimizer.zero_grad()
        losses.append(model(*batch(step))[1])
        losses[-1].backward()
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    return [loss.detach() for loss in losses]
