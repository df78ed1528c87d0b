"""A model with every layout of a parameter: tied, fused, transposed, square, uneven, empty and a user's own."""

import torch
from torch import nn

import poptorch_shard as ps


class Conv1D(nn.Module):
    """As in transformers, a linear layer whose weight is `(in, out)`."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(inputs, outputs) / 2), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.embed, self.head = nn.LayerNorm(6), nn.Embedding(4, 6), nn.Linear(6, 4, bias=False)
        self.head.weight = self.embed.weight
        self.fused, self.act, self.down = Conv1D(6, 10), nn.PReLU(5), nn.Linear(5, 6)
        self.square = nn.Sequential(Conv1D(6, 6), nn.Tanh(), Conv1D(6, 2), nn.Linear(2, 6))

    def forward(self, ids):
        gate, value = self.fused(self.norm(self.embed(ids))).chunk(2, -1)
        return self.head(self.square(self.down(self.act(gate) * value)))


def split_slopes(module, mesh):
    ps.nn.shard_parameter(module, "weight", mesh, ps.Shard(0))
    return module


def dense(seed=0):
    torch.manual_seed(seed)
    return Mixed().double()


def sharded(seed=0, mesh=None):
    """On up to three replicas. The first holds all of the square weight."""
    plan = {
        "embed": ps.nn.Vocab(),
        "head": ps.nn.Vocab(),
        "fused": ps.nn.Column(sections=(5, 5)),
        "act": split_slopes,
        "down": ps.nn.Row(),
        "square.0": ps.nn.Column(unit=6),
        "square.2": ps.nn.Row(unit=6),
    }
    return ps.parallelize(dense(seed), mesh or ps.Mesh.from_shape((-1,)), plan)


def inputs():
    return torch.tensor([0, 3, 2, 1, 1, 3])


def loss_of(outputs):
    return (outputs * torch.arange(4) - 1).square().mean()


def stepped(model, optimizer=None):
    """The optimizer, after one step."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.1)
    optimizer.zero_grad()
    loss_of(model(inputs())).backward()
    optimizer.step()
    return optimizer
