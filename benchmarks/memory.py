"""Peak memory: of whole models, as `resident.py` measures it, and of a chunked matmul.

The matmul is rowcolrow, forward and backward, at m = k = n = 2048 on 4 replicas. Its figure is the most that
torch's allocator holds at once on a replica, beyond the inputs, the output and their gradients. The shared-memory
arena, 1 MiB for each replica, is not counted.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import json
import os

import resident
import torch
from common import Results, parse, table
from torch.profiler import ProfilerActivity, profile

import poptorch_shard as ps

SIZE, REPLICAS = 2048, 4


def peak_bytes(group: ps.collectives.Group, chunks: int) -> int:
    assert ps.sharded.plan_matmul("rowcolrow", SIZE, SIZE, SIZE, REPLICAS, num_chunks=chunks).strategy == "row @ rep"
    whole_x, whole_y, whole_g = torch.randn(3, SIZE, SIZE)
    x, y, g = (t.chunk(REPLICAS, dim)[group.rank].clone() for t, dim in ((whole_x, 0), (whole_y, 1), (whole_g, 0)))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        out = ps.sharded.rowcolrow_sharded_matmul(x.requires_grad_(), y.requires_grad_(), group, chunks)
        made = [out, *torch.autograd.grad(out, (x, y), g)]
    dense = [x @ whole_y, g @ whole_y.T, whole_x.T @ whole_g.chunk(REPLICAS, 1)[group.rank]]
    torch.testing.assert_close(made, dense, rtol=1e-4, atol=1e-3)
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return int(max(held) - sum(t.numel() * t.element_size() for t in made))


def main(options: argparse.Namespace) -> None:
    os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler announces every start and stop
    chunked: Results = {}
    for backend in ("shm", "gloo"):
        with ps.ReplicaPool(REPLICAS, backend) as pool:
            chunked[backend] = {f"num_chunks={c}": float(max(pool.run(peak_bytes, c))) for c in (1, 4, 16)}
    print(table(chunked, unit="B"), flush=True)
    peaks, seconds = resident.measure() if importlib.util.find_spec("transformers") else ({}, {})
    print(f"\n{table(peaks, unit='B')}\n\n{table(seconds)}" if peaks else "the models need transformers", flush=True)
    if options.json:
        options.json.write_text(json.dumps({**chunked, **peaks, **seconds}))


if __name__ == "__main__":
    main(parse(__doc__))
