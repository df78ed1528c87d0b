"""Train an MLP whose weights are split over IPU replicas, with PopTorch's own API.

It runs on IPUs if enough are present, else on the IPU Model. `ps.parallelize` and `ps.training_model` make
the same arrangements for you; see docs/ipu.md.
"""

from __future__ import annotations

import argparse
import sys

import torch
from einops import rearrange
from torch import Tensor, nn

from poptorch_shard import sharded

try:
    import poptorch
except ImportError:
    sys.exit("This example needs poptorch: enable a Poplar SDK (3.3 or 3.4) and install its poptorch wheel.")


class ShardedMlp(nn.Module):
    def __init__(self, up: Tensor, down: Tensor, replicas: int) -> None:
        super().__init__()
        self.replicas = replicas
        # The host holds the shards stacked. On the IPU, `forward` sees its own replica's.
        self.up = nn.Parameter(rearrange(up, "k (r n) -> r k n", r=replicas).contiguous().clone())
        self.down = nn.Parameter(rearrange(down, "(r k) n -> r k n", r=replicas).clone())

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        hidden = torch.tanh(sharded.repcolcol_sharded_matmul(x, self.up, self.replicas))
        out = sharded.colrowrep_sharded_matmul(hidden, self.down, self.replicas)
        return poptorch.identity_loss((out - target) ** 2, reduction="mean")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=2, choices=[2, 4, 8, 16])
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    replicas = arguments.replicas

    torch.manual_seed(0)
    x = torch.randn(32, 12)
    target = torch.sin(x @ torch.randn(12, 5) / 3)
    up, down = torch.randn(12, 64) / 4, torch.randn(64, 5) / 8

    options = poptorch.Options()
    options.useIpuModel(not poptorch.ipuHardwareIsAvailable(replicas))
    options.replicationFactor(replicas)
    # All get the whole batch. That holds only with one step in a call: no gradientAccumulation or deviceIterations.
    options.inputReplicaGrouping(replicas, poptorch.CommGroupType.Consecutive)
    # With the default, a shard would get only 1/replicas of its gradient.
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(poptorch.MeanReductionStrategy.Running)

    model = ShardedMlp(up, down, replicas)
    step = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), lr=0.2))
    for weight in (step.up, step.down):
        weight.replicaGrouping(poptorch.CommGroupType.NoGrouping, 0, poptorch.VariableRetrievalMode.OnePerGroup)

    reference = torch.optim.SGD([up.requires_grad_(), down.requires_grad_()], lr=0.2)
    for index in range(arguments.steps):
        loss = step(x, target)[0]  # each replica returns the same loss
        reference.zero_grad()
        dense_loss = ((torch.tanh(x @ up) @ down - target) ** 2).mean()
        dense_loss.backward()
        reference.step()
        if index % 10 == 0 or index == arguments.steps - 1:
            print(f"step {index:3}: loss {loss:.5f} on {replicas} replicas, {dense_loss:.5f} unsharded")


if __name__ == "__main__":
    main()
