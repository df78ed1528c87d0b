"""Timing and reporting that the benchmarks share."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
from pathlib import Path
from typing import Any, Callable, Dict, Mapping, NamedTuple

import torch
import torch.distributed as dist

import poptorch_shard as ps

# What was measured, and each contender's value: None if it was skipped.
Results = Dict[str, Dict[str, "float | None"]]


class Contender(NamedTuple):
    """`run` returns its finished result, which `check` compares with the dense one before any timing."""

    run: Callable[[], Any]
    check: Callable[[Any], None]


ASLEEP = Contender(lambda: None, lambda _: None)  # for a replica that leaves its core to another


def race(contenders: Mapping[str, Contender | None], rounds: int, seconds: float = 0.03) -> dict[str, float | None]:
    """The median seconds per call, on the slowest replica. Contenders take turns in every round."""

    def sample(run: Callable[[], Any], calls: int) -> float:
        dist.all_reduce(torch.zeros(1))  # sleeps, so a replica that sits a contender out frees its core
        ps.collectives.all_reduce_cross_replica_sum(torch.zeros(1), dist.get_world_size())
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        elapsed = torch.tensor([(time.perf_counter() - start) / calls], dtype=torch.float64)
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return elapsed.item()

    present = {name: contender for name, contender in contenders.items() if contender is not None}
    calls = {}
    for name, (run, check) in present.items():
        check(run())
        once = sample(run, 1)
        calls[name] = max(1, int(seconds / (sample(run, 10) if once < seconds / 3 else once)))
    times: dict[str, list[float]] = {name: [] for name in present}
    for _ in range(rounds):
        for name, (run, _) in present.items():
            times[name].append(sample(run, calls[name]))
    return {name: statistics.median(times[name]) if name in times else None for name in contenders}


def size_name(count: float) -> str:
    """'64 KiB' or '16 MiB'."""
    if count >= 100 * 2**20:
        return f"{count / 2**20:,.0f} MiB"
    return f"{count / 2**20:.3g} MiB" if count >= 2**20 else f"{count / 2**10:.3g} KiB"


def table(results: Results, unit: str = "s") -> str:
    """Markdown: our value, then each other contender's and its ratio to ours."""

    def show(value: float) -> str:
        if unit == "B":
            return size_name(value)
        return f"{value * 1e6:.3g} µs" if value < 0.9995e-3 else f"{value * 1e3:.4g} ms"

    names = list(dict.fromkeys(name for row in results.values() for name in row))
    rows = [["", *names], ["---"] * (len(names) + 1)]
    for work, row in results.items():
        ours, cells = row[names[0]], []
        assert ours is not None
        for name in names[1:]:
            value = row.get(name)
            cells.append(f"{show(value)} ({value / ours:.2f}x)" if value else "skipped" if name in row else "")
        rows.append([work, show(ours), *cells])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def check_device(parser: argparse.ArgumentParser, device: str) -> None:
    """Exit with a usage error if there is no such device."""
    if device == "cuda" and not torch.cuda.is_available():
        parser.error(f"--device cuda needs a GPU, and torch {torch.__version__} sees none")


def gpu_replicas() -> int:
    """The most GPUs that divide every size evenly, as DTensor needs."""
    return max(count for count in (1, 2, 4, 8) if count <= torch.cuda.device_count())


def dtype_on(device: str) -> torch.dtype:
    """What models are trained in there."""
    return torch.bfloat16 if device == "cuda" and torch.cuda.get_device_capability()[0] >= 8 else torch.float32


def torchs_mesh(device: str = "cpu") -> Any:
    """All replicas on torch's own back end, gloo or NCCL, as DTensor runs without this library."""
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device, (dist.get_world_size(),))


def parse(description: str | None, devices: bool = False) -> argparse.Namespace:
    """The options of one benchmark."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--only", default="", help="run just the rows whose name has this text")
    if devices:
        parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="cuda runs a replica on each GPU")
    options = parser.parse_args()
    check_device(parser, getattr(options, "device", "cpu"))
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["POPTORCH_SHARD_OWN_CORES"] = "0"  # a contender with 2 threads runs in one replica, and needs both cores
    torch.set_num_threads(1)
    return options


def launch(measure: Callable[[Any, argparse.Namespace], Results], options: argparse.Namespace) -> None:
    """Measure on the replicas that a launcher has started, else on the GPUs or two processes, and report."""
    if "WORLD_SIZE" not in os.environ:
        replicas, backend = (gpu_replicas(), "nccl") if getattr(options, "device", None) == "cuda" else (2, "shm")
        report(ps.run_replicas(measure, replicas, options, backend=backend)[0], options)
        return
    results = measure(ps.collectives.world(), options)
    if ps.collectives.world().rank == 0:
        report(results, options)


def report(results: Results, options: argparse.Namespace, unit: str = "s") -> None:
    """Print the table, and write the JSON file if one is wanted."""
    print(table(results, unit), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results))
