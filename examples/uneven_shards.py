"""Fit a line to points that four replicas hold in very different numbers."""

from __future__ import annotations

import torch

import poptorch_shard as ps


def replica(group: ps.collectives.Group) -> None:
    say = print if group.rank == 0 else lambda *_: None
    mesh = ps.Mesh.from_shape((-1,), names=("points",))

    # Each replica brings its own rows, one of them none. from_local works out the whole shape.
    torch.manual_seed(group.rank)
    rows = torch.randn((40, 3, 0, 17)[group.rank], 2)
    x = ps.ShardTensor.from_local(rows, mesh, [ps.Shard(0)])
    y = ps.ShardTensor.from_local(rows @ torch.tensor([[2.0], [-3.0]]) + 0.5, mesh, [ps.Shard(0)])
    say(ps.visualize(x))

    # From here on, think in whole tensors. The mean weighs every point alike.
    slope = ps.shard_tensor([[0.0], [0.0]], mesh, [ps.Replicate()], requires_grad=True)
    offset = ps.shard_tensor(0.0, mesh, [ps.Replicate()], requires_grad=True)
    optimizer = torch.optim.SGD([slope.to_local(), offset.to_local()], lr=0.3)
    for _ in range(40):
        optimizer.zero_grad()
        ((x @ slope + offset - y) ** 2).mean().backward()
        optimizer.step()
    a, b = slope.full_tensor().flatten().tolist()
    say(f"\ny = {a:.2f} x0 {b:+.2f} x1 {offset.item():+.2f}\n")

    # Evening out the rows is one all-to-all, which moves only the rows that change owner.
    say(ps.visualize(x.redistribute([ps.Shard(0)])))


if __name__ == "__main__":
    ps.run_replicas(replica, 4)
