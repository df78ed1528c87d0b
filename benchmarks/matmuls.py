"""The three core matmuls, forward and backward, beside DTensor, JAX and the bare local product.

Every contender ends with the output and both gradients in the layouts that the name says. "bare" is the
local product of the same size and its two gradients, on all replicas at once, with no communication and on the fastest
kernel. "torch.mm" is that on torch's own, which is the only one on a GPU. GPUs get larger shapes, in bfloat16.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
from functools import partial
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist
from common import ASLEEP, Contender, Results, dtype_on, launch, parse, race, torchs_mesh
from torch import Tensor
from tqdm import tqdm

import poptorch_shard as ps
from poptorch_shard.sharded import kernel

LAYOUTS = ["repcolcol", "colrowrep", "rowcolrow"]
SHAPES = {
    "cpu": [(8, 768, 768), (512, 1024, 1024), (1024, 2048, 2048)],
    "cuda": [(8, 4096, 4096), (2048, 4096, 4096), (8192, 8192, 8192)],
}
DIMS = {"row": 0, "col": 1, "rep": None}


class Problem:
    """Whole X, Y and upstream gradient, and this replica's shards of them."""

    def __init__(self, group: ps.collectives.Group, layout: str, shape: tuple[int, int, int], device: str) -> None:
        self.group, self.layout, self.shape, self.device = group, layout, shape, device
        self.dims = [DIMS[layout[i : i + 3]] for i in (0, 3, 6)]
        (m, k, n), generator = shape, torch.Generator().manual_seed(0)
        sizes, self.dtype = ((m, k), (k, n), (m, n)), dtype_on(device)
        x, y, g = self.whole = [torch.randn(size, generator=generator).to(device, self.dtype) for size in sizes]
        self.dense = [g @ y.T, x.T @ g, x @ y]

    def shards(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        parts = (t if d is None else t.chunk(self.group.size, d)[self.group.rank] for t, d in zip(tensors, self.dims))
        return [part.clone(memory_format=torch.contiguous_format) for part in parts]

    def check(self, results: Sequence[Tensor]) -> None:
        self.compare(list(results), self.shards(self.dense))

    def compare(self, actual: Any, expected: Any) -> None:
        if self.device == "cpu":
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
        else:  # the terms of a sum round by themselves, so errors go by the usual size of an element
            scale = max(self.shape) ** 0.5
            torch.testing.assert_close(
                actual, expected, rtol=0, atol=scale * (0.1 if self.dtype == torch.bfloat16 else 1e-4)
            )


def both_ways(matmul: Callable[[Any, Any], Any], x: Any, y: Any, g: Any) -> Callable[[], Sequence[Any]]:
    x.requires_grad_(), y.requires_grad_()

    def run() -> Sequence[Any]:
        out = matmul(x, y)
        return *torch.autograd.grad(out, (x, y), g), out

    return run


def ours(problem: Problem) -> Contender:
    matmul, group = getattr(ps.sharded, f"{problem.layout}_sharded_matmul"), problem.group
    return Contender(both_ways(lambda x, y: matmul(x, y, group), *problem.shards(problem.whole)), problem.check)


def bare(problem: Problem, matmul: Callable[[Tensor, Tensor], Tensor] = kernel.matmul) -> Contender:
    (m, k, n), size = problem.shape, problem.group.size
    strategy = ps.sharded.plan_matmul(problem.layout, m, k, n, size).strategy
    m, k, n = {"row @ rep": (m // size, k, n), "col @ row": (m, k // size, n), "rep @ col": (m, k, n // size)}[strategy]
    x, y, g = (torch.randn(shape, device=problem.device, dtype=problem.dtype) for shape in ((m, k), (k, n), (m, n)))
    return Contender(both_ways(matmul, x, y, g), lambda got: problem.compare(got[2], x @ y))


def shard_tensor(problem: Problem) -> Contender:
    mesh = ps.Mesh.from_shape((-1,))
    placements = [[ps.Replicate() if dim is None else ps.Shard(dim)] for dim in problem.dims]
    x, y, g = problem.shards(problem.whole)
    a, b = (ps.ShardTensor.from_local(t.requires_grad_(), mesh, own) for t, own in zip((x, y), placements))
    return Contender(both_ways(lambda *_: (a @ b).redistribute(placements[2]).to_local(), x, y, g), problem.check)


def dtensor(problem: Problem, compiled: bool = False) -> Contender | None:
    if torch.__version__ < "2.5":
        return None
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = torchs_mesh(problem.device)
    placements = [[Replicate() if dim is None else Shard(dim)] for dim in problem.dims]
    tensors = [DTensor.from_local(t, mesh, own) for t, own in zip(problem.shards(problem.whole), placements)]

    def from_shards(x: Tensor, y: Tensor) -> Tensor:
        a, b = (DTensor.from_local(t, mesh, own) for t, own in zip((x, y), placements))
        return (a @ b).redistribute(placements=placements[2]).to_local()

    if compiled:  # with plain tensors outside the graph, so that no call pays for DTensor's dispatch
        torch.compiler.reset()
        return Contender(both_ways(torch.compile(from_shards), *problem.shards(problem.whole)), problem.check)
    run = both_ways(lambda x, y: (x @ y).redistribute(placements=placements[2]), *tensors)

    def finished() -> list[Tensor]:
        results = run()
        with torch.no_grad():
            placed = [
                t if list(t.placements) == own else t.redistribute(placements=own)
                for t, own in zip(results, placements)
            ]
            return [local.wait() if hasattr(local, "wait") else local for local in (t.to_local() for t in placed)]

    return Contender(finished, problem.check)


def gather_y(problem: Problem) -> Contender:
    """What Graphcore's add-on does for rowcolrow, over torch.distributed. It keeps the gathered Y for backward."""
    size = problem.group.size

    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, y: Tensor) -> Tensor:
            parts = [torch.empty_like(y) for _ in range(size)]
            dist.all_gather(parts, y)
            return torch.cat(parts, 1)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            parts = torch.stack(grad.chunk(size, 1))
            received = torch.empty_like(parts)
            dist.all_to_all_single(received, parts)  # faster than gloo's own reduce-scatter
            return received.sum(0)

    return Contender(both_ways(lambda x, y: x @ Gather.apply(y), *problem.shards(problem.whole)), problem.check)


def jitted(problem: Problem) -> Contender | None:
    """JAX drives all its devices from one process, so the other replicas sleep meanwhile."""
    if not importlib.util.find_spec("jax"):
        return None
    if problem.group.rank:
        return ASLEEP
    os.environ.update(XLA_FLAGS=f"--xla_force_host_platform_device_count={problem.group.size}", JAX_PLATFORMS="cpu")
    import jax
    import numpy

    mesh = jax.sharding.Mesh(numpy.array(jax.devices()), ("r",))
    specs = [jax.sharding.PartitionSpec(*("r" if dim == own else None for dim in (0, 1))) for own in problem.dims]
    shardings = tuple(jax.sharding.NamedSharding(mesh, spec) for spec in specs)

    @partial(jax.jit, out_shardings=shardings)
    def run(x: Any, y: Any, g: Any) -> tuple[Any, ...]:
        out, pull_back = jax.vjp(jax.numpy.matmul, x, y)
        return *pull_back(g), out

    def check(results: Sequence[Any]) -> None:
        problem.check(problem.shards([torch.tensor(numpy.asarray(result)) for result in results]))

    arrays = [jax.device_put(t.numpy(), sharding) for t, sharding in zip(problem.whole, shardings)]
    return Contender(lambda: jax.block_until_ready(run(*arrays)), check)


def measure(group: ps.collectives.Group, options: argparse.Namespace) -> Results:
    results, shapes = {}, SHAPES[options.device]
    work = [(layout, shape) for shape in shapes for layout in LAYOUTS if options.only in f"{layout} {shape[0]}x"]
    for layout, shape in tqdm(work, "matmuls", disable=group.rank > 0, leave=False):
        makers = {"ours": ours, "bare": bare}
        makers.update(
            {"torch.mm": partial(bare, matmul=torch.matmul), "JAX": jitted} if options.device == "cpu" else {}
        )
        makers.update({"DTensor": dtensor, "DTensor, compiled": partial(dtensor, compiled=True)})
        makers.update({"gather Y": gather_y} if layout == "rowcolrow" else {})
        makers.update({"ShardTensor": shard_tensor} if shape == shapes[0] else {})
        problem = Problem(group, layout, shape, options.device)
        contenders = {name: make(problem) for name, make in makers.items()}
        results[f"{layout} {'x'.join(map(str, shape))}"] = race(
            contenders, options.rounds * (1 if shape == shapes[-1] else 2)
        )
    return results


if __name__ == "__main__":
    launch(measure, parse(__doc__, devices=True))
