"""What it costs to find a plan for a hand-written Llama-70B on the meta device, and to check a plan. Linux only."""

from __future__ import annotations

import time
from functools import partial

import torch
import torch.nn.functional as F
from resident import growth
from torch import Tensor, nn

import poptorch_shard as ps


class Block(nn.Module):
    def __init__(self, width: int, heads: int, groups: int, hidden: int) -> None:
        super().__init__()
        self.heads, self.groups, self.size = heads, groups, width // heads
        self.qkv, self.out = nn.Linear(width, (heads + 2 * groups) * self.size, False), nn.Linear(width, width, False)
        self.gate_up, self.down = nn.Linear(width, 2 * hidden, False), nn.Linear(hidden, width, False)
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        by_head = self.qkv(self.norms[0](x)).unflatten(-1, (-1, self.size)).transpose(1, 2)
        q, k, v = by_head.split([self.heads, self.groups, self.groups], 1)
        x = x + self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)
        )
        gate, up = self.gate_up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def llama(layers: int, words: int, width: int, *sizes: int) -> nn.Module:
    blocks = (Block(width, *sizes) for _ in range(layers))
    return nn.Sequential(nn.Embedding(words, width), *blocks, nn.RMSNorm(width), nn.Linear(width, words, False))


def check_and_step(_: ps.collectives.Group) -> tuple[float, float]:
    """The seconds of a first step, which has the check, and of a later one."""
    ids = torch.randint(8000, (4, 128), generator=torch.Generator().manual_seed(0))
    plan = ps.find_plan(llama(4, 8000, 768, 12, 4, 2048), ids[:1, :4])
    for _ in range(2):  # the first model warms the process up
        model, seconds = ps.parallelize(llama(4, 8000, 768, 12, 4, 2048), ps.Mesh([0, 1]), plan), []
        for _ in range(2):
            start = time.perf_counter()
            model(ids).square().mean().backward()
            seconds.append(time.perf_counter() - start)
    return seconds[0], seconds[1]


def main() -> None:
    torch.set_num_threads(1)
    for layers in (20, 40, 80):
        with torch.device("meta"):
            model = llama(layers, 128256, 8192, 64, 8, 28672)
        plan, peak, seconds = growth(partial(ps.find_plan, model, torch.ones(2, 5, dtype=torch.long)))
        print(f"{layers} layers: {len(plan)} entries in {seconds:.1f} s, with {peak / 2**20:.0f} MiB")
    first, later = ps.run_replicas(check_and_step, 2, backend="shm")[0]
    print(f"a first forward and backward pass takes {first:.2f} s, and a later one {later:.2f} s")


if __name__ == "__main__":
    main()
