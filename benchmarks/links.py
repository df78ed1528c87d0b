"""A training step of a Llama on 2 replicas over a slow link, as a multiple of its time on shared memory.

The link is gloo in a network namespace of this benchmark's own, whose loopback device has a token bucket. Its rate
makes our step's traffic take as long as the step does on shared memory. So no overlap gives 2, and a perfect one 1.
torch's DTensor and DistributedDataParallel run over the same link.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
from functools import partial
from typing import Any, Callable

import torch
from common import Contender, Results, parse, race, report
from models import BATCH, LENGTH, VOCABULARY, dense_trainer, dtensor_trainer, load, our_trainer
from torch import Tensor

import poptorch_shard as ps

ROWS = ("tensor axis", "data axis")
NEW_NAMESPACE = ["unshare", "--user", "--map-root-user", "--net"]
OUTER_NAMESPACE = "LINKS_OUTER_NAMESPACE"  # set for the copy of this program that runs in the new one
BURST_BYTES = 128 << 10  # two packets of the loopback device. More would let an idle link save up its rate.


def token_bucket(bytes_per_second: float) -> list[str]:
    """The command that slows the loopback device down. Its queue is long, so that no packet is dropped."""
    return f"tc qdisc add dev lo root tbf rate {round(8 * bytes_per_second)}bit burst {BURST_BYTES} limit 64mb".split()


def contenders(group: ps.collectives.Group, row: str, with_others: bool) -> dict[str, Contender]:
    rows = BATCH * (group.size if row == "data axis" else 1)
    ids = torch.randint(VOCABULARY, (rows, LENGTH), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        losses = torch.stack([load("Llama")(part, labels=part).loss for part in ids.split(BATCH)])

    def checked(step: Callable[[], Tensor], part: int | slice = slice(None)) -> Contender:
        expected = losses[part].mean()
        return Contender(step, partial(torch.testing.assert_close, expected=expected, rtol=1e-5, atol=0))

    if row == "data axis":
        model, mesh = load("Llama"), ps.Mesh.from_shape((-1,), ("data",))
        step = ps.training_model(model, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), mesh)
        found = {"ours": checked(partial(step, ids, labels=ids, use_cache=False))}
        if with_others:
            ddp = torch.nn.parallel.DistributedDataParallel(load("Llama"), gradient_as_bucket_view=True)
            found["DDP"] = checked(dense_trainer(ddp, ids.split(BATCH)[group.rank]), group.rank)
        return found
    shard = partial(ps.parallelize, mesh=ps.Mesh.from_shape((-1,)))
    found = {"ours": checked(our_trainer(shard(load("Llama")), ids))}
    if with_others:
        found["ours, sequence_parallel"] = checked(our_trainer(shard(load("Llama"), sequence_parallel=True), ids))
        found["DTensor"] = checked(dtensor_trainer(load("Llama"), ids))
    return found


def on_shared_memory(group: ps.collectives.Group, row: str, rounds: int) -> tuple[Any, int]:
    """The seconds of our step, and the bytes that this replica receives in it."""
    ours = contenders(group, row, with_others=False)
    seconds = race(ours, rounds)["ours"]
    with ps.collectives.record() as calls:
        ours["ours"].run()
    return seconds, sum(call.bytes for call in calls)


def on_link(group: ps.collectives.Group, row: str, rounds: int, bytes_per_second: float) -> dict[str, float | None]:
    """The models are made before the link slows down, since that sends their weights."""
    present = contenders(group, row, with_others=True)
    if group.rank == 0:
        subprocess.run(token_bucket(bytes_per_second), check=True)
    return race(present, rounds)


def measure(options: argparse.Namespace) -> Results:
    results: Results = {}
    rounds = max(3, options.rounds // 3)
    for row in (row for row in ROWS if options.only in row):
        seconds, received = zip(*ps.run_replicas(on_shared_memory, 2, row, rounds, backend="shm"))
        rate = sum(received) / seconds[0]  # both directions pass through the one device
        times = ps.run_replicas(on_link, 2, row, rounds, rate, backend="gloo")[0]
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)
        results[f"Llama step, {row}"] = {**times, "ours on shared memory": seconds[0]}
        ratios = ", ".join(f"{name} {time / seconds[0]:.2f}" for name, time in times.items() if time)
        print(f"{row}, at {rate / 2**20:.0f} MiB/s, over our time on shared memory: {ratios}", flush=True)
    return results


def why_skipped() -> str | None:
    if not importlib.util.find_spec("transformers") or torch.__version__ < "2.13":
        return "this needs transformers and torch 2.13"
    if not all(map(shutil.which, ("unshare", "ip", "tc"))):
        return "this needs the programs unshare, ip and tc"
    trial = subprocess.run([*NEW_NAMESPACE, *token_bucket(1e8)], capture_output=True, text=True)
    return f"no network namespace with a token bucket can be made: {trial.stderr.strip()}" if trial.returncode else None


def main(options: argparse.Namespace) -> None:
    """Only a process in a namespace that this one has made changes a device."""
    namespace = os.readlink("/proc/self/ns/net") if os.path.exists("/proc/self/ns/net") else ""
    if os.environ.get(OUTER_NAMESPACE, namespace) != namespace:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        report(measure(options), options)
    elif reason := why_skipped():
        print(f"skipped: {reason}")
    else:
        settings = {**os.environ, OUTER_NAMESPACE: namespace, "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([*NEW_NAMESPACE, sys.executable, *sys.argv], env=settings, check=True)


if __name__ == "__main__":
    main(parse(__doc__))
