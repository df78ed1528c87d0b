"""Train a character-level language model that uses the three core sharded matmuls.

python examples/train_mlp.py                          # two local processes
python examples/train_mlp.py --backend simulator --replicas 3
torchrun --nproc-per-node 2 examples/train_mlp.py     # on GPUs, if there is one for each process
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from pathlib import Path
from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import poptorch_shard as ps
from poptorch_shard import collectives, sharded

CONTEXT, EMBEDDING, WIDTH, HIDDEN, BATCH = 8, 24, 192, 3072, 192


class Dense(nn.Module):
    """Predicts the next byte from the last few."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Parameter(torch.randn(256, EMBEDDING))
        self.mix = nn.Parameter(torch.randn(CONTEXT * EMBEDDING, WIDTH) / (CONTEXT * EMBEDDING) ** 0.5)
        self.up = nn.Parameter(torch.randn(WIDTH, HIDDEN) / WIDTH**0.5)
        self.down = nn.Parameter(torch.zeros(HIDDEN, 256))

    def forward(self, context: Tensor, target: Tensor) -> Tensor:
        x = torch.tanh(F.embedding(context, self.embed).flatten(1) @ self.mix)
        return F.cross_entropy(F.gelu(x @ self.up) @ self.down, target)


class Sharded(Dense):
    """The same model with its three matrices split over R replicas."""

    def __init__(self, mesh: ps.Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        for name, dim in (("mix", 1), ("up", 1), ("down", 0)):
            ps.nn.shard_parameter(self, name, mesh, ps.Shard(dim))

    def forward(self, context: Tensor, target: Tensor) -> Tensor:
        x = F.embedding(context, self.embed).flatten(1)
        x = collectives.slice_cross_replica(x, self.mesh, dim=0)  # (batch/R, context * embedding)
        x = torch.tanh(sharded.rowcolrow_sharded_matmul(x, self.mix, self.mesh, num_chunks=2))  # (batch/R, width)
        x = collectives.all_gather_cross_replica_identical_grads_in(x, self.mesh, dim=0)  # (batch, width)
        x = F.gelu(sharded.repcolcol_sharded_matmul(x, self.up, self.mesh))  # (batch, hidden/R)
        return F.cross_entropy(sharded.colrowrep_sharded_matmul(x, self.down, self.mesh), target)


def train(step: Callable[..., Tensor], text: Tensor, steps: int, title: str | None) -> tuple[float, float]:
    """The last loss, and the median milliseconds of a step."""
    windows, generator, times = text.unfold(0, CONTEXT + 1, 1), torch.Generator().manual_seed(0), []
    for _ in (progress := trange(steps, desc=title, disable=title is None)):
        batch = windows[torch.randint(len(windows), (BATCH,), generator=generator)]
        start = time.perf_counter()
        loss = step(batch[:, :-1], batch[:, -1]).item()
        times.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return loss, 1000 * statistics.median(times)


def replica(world: collectives.Group, options: argparse.Namespace) -> None:
    device = "cuda" if world.backend == "nccl" else "cpu"
    text = torch.tensor(list(options.text.read_bytes()), device=device)
    mesh = ps.Mesh.from_shape((options.data_parallel, -1), ("data", "tensor"))
    torch.manual_seed(0)
    model = Sharded(mesh["tensor"]).to(device)
    step = ps.training_model(model, torch.optim.Adam(model.parameters(), lr=1e-3), mesh)
    loss, milliseconds = train(step, text, options.steps, "sharded" if world.rank == 0 else None)
    if world.rank:
        return

    torch.manual_seed(0)
    dense = Dense().to(device)
    optimizer = torch.optim.Adam(dense.parameters(), lr=1e-3)

    def dense_step(context: Tensor, target: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = dense(context, target)
        loss.backward()
        optimizer.step()
        return loss

    dense_loss, dense_milliseconds = train(dense_step, text, options.steps, "unsharded")
    axes = [f"{mesh.get_group(name).backend} for {mesh.size(name)} {name} replica(s)" for name in ("tensor", "data")]
    print(f"back end:  {', '.join(axes[: 1 + (options.data_parallel > 1)])}")
    print(f"loss:      {loss:.5f} sharded, {dense_loss:.5f} unsharded")
    print(f"step time: {milliseconds:.1f} ms sharded, {dense_milliseconds:.1f} ms unsharded on one replica")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, default=Path(__file__).parent.parent / "README.md")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--replicas", type=int, default=2, help="ignored under torchrun")
    parser.add_argument("--backend", default="shm", choices=["shm", "gloo", "nccl", "simulator"])
    parser.add_argument("--data-parallel", type=int, default=1, help="the size of the mesh's data axis")
    options = parser.parse_args()
    if not options.text.is_file() or options.text.stat().st_size <= CONTEXT or options.steps < 1:
        parser.error(f"--text must be a file of more than {CONTEXT} bytes, and --steps at least 1")
    replicas = int(os.environ.get("WORLD_SIZE", options.replicas))
    if replicas < 1 or BATCH % replicas:
        parser.error(f"the matmuls need equal shards, so the replicas must divide {BATCH}; got {replicas}")
    if "WORLD_SIZE" in os.environ:
        replica(collectives.world(), options)
    else:
        ps.run_replicas(replica, replicas, options, backend=options.backend)


if __name__ == "__main__":
    main()
