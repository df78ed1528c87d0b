"""Train a U-Net to denoise a field that is split unevenly over a 2x2 mesh, beside the same U-Net on the whole field.

The model and the training loop are plain torch. Only the input and the target are ShardTensors.
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import poptorch_shard as ps

ROWS, COLUMNS = (37, 59), (83, 45)  # of each replica; the odd sizes put pooling windows across the edges


def block(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, width: int = 8, depth: int = 2) -> None:
        super().__init__()
        widths = [width << level for level in range(depth + 1)]
        self.downs = nn.ModuleList(map(block, [1, *widths], widths))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, stride=2) for n in widths[-2::-1])
        self.merges = nn.ModuleList(block(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.downs[:-1]:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.downs[-1](x)
        for up, merge in zip(self.ups, self.merges):
            x = merge(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


def make_field(height: int, width: int) -> tuple[Tensor, Tensor]:
    """Waves with noise, and without."""
    y, x = torch.meshgrid(torch.linspace(0, 6, height), torch.linspace(0, 8, width), indexing="ij")
    clean = (torch.sin(x + torch.cos(1.5 * y)) * torch.cos(y - 0.3 * x))[None, None]
    return clean + 0.5 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)), clean


def train(noisy: Any, clean: Any, steps: int) -> tuple[list[float], Any]:
    """The losses, and the last prediction."""
    torch.manual_seed(0)  # every replica needs the same weights
    model, losses = UNet(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.8)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.mse_loss(prediction := model(noisy), clean)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, prediction.detach()


def replica(_: ps.collectives.Group, steps: int) -> tuple[list[float], Tensor, ps.ShardSpec]:
    mesh = ps.Mesh.from_shape((2, 2), names=("y", "x"))
    split = [ps.Shard(2, sizes=ROWS), ps.Shard(3, sizes=COLUMNS)]
    noisy, clean = (ps.shard_tensor(field, mesh, split) for field in make_field(sum(ROWS), sum(COLUMNS)))
    losses, prediction = train(noisy, clean, steps)
    return losses, prediction.full_tensor(), noisy.spec


def draw(fields: dict[str, Tensor], spec: ps.ShardSpec, path: str) -> None:
    """The fields side by side, each under the outlines of the replicas' blocks."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    figure = Figure(figsize=(4 * len(fields), 3.4), layout="constrained")
    for axis, (title, field) in zip(figure.subplots(1, len(fields)), fields.items()):
        axis.imshow(field[0, 0], cmap="RdBu_r", vmin=-1.5, vmax=1.5, extent=(0, spec.shape[3], spec.shape[2], 0))
        axis.set_title(title)
        for rank in spec.mesh.ranks:
            *_, y, x = spec.local_slices(rank)
            axis.add_patch(Rectangle((x.start, y.start), x.stop - x.start, y.stop - y.start, fill=False, linewidth=1.5))
            axis.text(x.start + 3, y.start + 3, f"replica {rank}", va="top", size=8, backgroundcolor="white")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--backend", default="shm", choices=["simulator", "shm", "gloo"])
    parser.add_argument("--picture", default="unet_field.png", help="where to draw the field and its shards")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")

    losses, prediction, spec = ps.run_replicas(replica, 4, options.steps, backend=options.backend)[0]
    noisy, clean = make_field(sum(ROWS), sum(COLUMNS))
    for step, (ours, dense) in enumerate(zip(losses, train(noisy, clean, options.steps)[0]), 1):
        print(f"step {step:3}: loss {ours:.6f} sharded, {dense:.6f} dense")
    draw({"input": noisy, "output": prediction, "target": clean}, spec, options.picture)
    print(f"drew the field and its shards in {options.picture}")


if __name__ == "__main__":
    main()
