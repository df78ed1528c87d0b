"""Collectives of float32 beside torch.distributed and MPI, by the size of each replica's input.

Peers write into buffers that they keep, and torch's all-reduce works in place. So do ours, through `out=`, from
64 KiB. "new" is ours with a new tensor for each result, as at 4 KiB.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
from functools import partial
from typing import Any, Callable

import torch
import torch.distributed as dist
from common import Contender, Results, launch, parse, race, size_name
from tqdm import tqdm

from poptorch_shard import collectives as C

SIZES = [4 << 10, 64 << 10, 128 << 10, 1 << 20, 16 << 20]
# Ours, torch.distributed's names for it (newest first), MPI's, and the dense result from all inputs.
OPS: dict[str, tuple[Callable[..., torch.Tensor], list[str], str, Callable[[torch.Tensor, int], torch.Tensor]]] = {
    "all-reduce": (C.all_reduce_cross_replica_sum, ["all_reduce"], "Allreduce", lambda xs, r: xs.sum(0)),
    "all-gather": (
        C.all_gather_cross_replica,
        ["all_gather_single", "all_gather_into_tensor"],
        "Allgather",
        lambda xs, r: xs,
    ),
    "reduce-scatter": (
        C.reduce_scatter_cross_replica_sum,
        ["reduce_scatter_single", "reduce_scatter_tensor"],
        "Reduce_scatter_block",
        lambda xs, r: xs.sum(0)[r],
    ),
    "all-to-all": (C.all_to_all_single_cross_replica, ["all_to_all_single"], "Alltoall", lambda xs, r: xs[:, r]),
}


def contenders(group: C.Group, op: str, size: int, device: str) -> dict[str, Contender | None]:
    ours, torch_names, mpi_name, dense = OPS[op]
    xs = torch.randn(group.size, group.size, size // 4 // group.size, generator=torch.Generator().manual_seed(0))
    x, expected = xs[group.rank].to(device, copy=True), dense(xs, group.rank).flatten().to(device)
    out = x.flatten().clone() if op == "all-reduce" else torch.empty_like(expected)
    kept = torch.empty_like(ours(x, group))
    theirs = next(getattr(dist, name) for name in torch_names if hasattr(dist, name))

    def matching(run: Callable[[], Any], result: torch.Tensor | None = None) -> Contender:
        return Contender(
            run, lambda y: torch.testing.assert_close((y if result is None else result).flatten(), expected)
        )

    found: dict[str, Contender | None] = {
        "ours": matching(partial(ours, x, group, out=kept) if size > SIZES[0] else partial(ours, x, group)),
        **({"new": matching(partial(ours, x, group))} if size > SIZES[0] else {}),
        "nccl" if device == "cuda" else "gloo": matching(
            partial(theirs, *[out, x.flatten()][: 1 + (op != "all-reduce")]), out
        ),
        "MPICH": None,
    }
    if "PMI_RANK" in os.environ:
        from mpi4py import MPI

        received = torch.empty_like(expected)
        buffers = [x.numpy(), MPI.FLOAT], [received.numpy(), MPI.FLOAT]
        found["MPICH"] = matching(partial(getattr(MPI.COMM_WORLD, mpi_name), *buffers), received)
    return found


def measure(group: C.Group, options: argparse.Namespace) -> Results:
    rows = [(op, size) for op in OPS for size in SIZES if options.only in f"{op} {size_name(size)}"]
    work = tqdm(rows, "collectives", disable=group.rank > 0, leave=False)
    return {
        f"{op} {size_name(size)}": race(contenders(group, op, size, options.device), options.rounds)
        for op, size in work
    }


def main() -> None:
    options = parse(__doc__, devices=True)
    mpiexec = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
    if "PMI_RANK" in os.environ:
        os.environ.update(RANK=os.environ["PMI_RANK"], WORLD_SIZE=os.environ["PMI_SIZE"])
    elif "WORLD_SIZE" not in os.environ and mpiexec and importlib.util.find_spec("mpi4py"):
        # Start again under MPI's launcher, so that all contenders take turns in the same processes.
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            meeting = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(probe.getsockname()[1]),
                "GLOO_SOCKET_IFNAME": "lo",
            }
        command = [mpiexec, "-n", "2", "-hosts", "127.0.0.1", "-iface", "lo", sys.executable, *sys.argv]
        sys.exit(subprocess.call(command, env={**os.environ, **meeting}))
    launch(measure, options)


if __name__ == "__main__":
    main()
