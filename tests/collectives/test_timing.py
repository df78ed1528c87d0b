"""Where the time of collectives shows: in `record()`, and in torch's profiler."""

import pickle
import time
from collections import Counter

import pytest
import torch
from harness import CPU_BACKENDS, run

import poptorch_shard as ps
from poptorch_shard import collectives as C


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_record_counts_the_wait_for_a_late_peer(backend):
    def body(group):
        x, y = torch.ones(2, 3), torch.ones(3, 2)
        with C.record() as calls:
            start = time.perf_counter()
            C.all_reduce_cross_replica_sum(x, group)
            time.sleep(0.3 * group.rank)
            ps.sharded.colrowrep_sharded_matmul(x, y, group)  # which starts its transfer, and then waits for it
        assert sum(call.seconds for call in calls) < time.perf_counter() - start - 0.3 * group.rank
        return calls

    calls = pickle.loads(pickle.dumps(run(body, 2, backend=backend)[0]))
    assert calls == [("all_reduce", 24), ("all_reduce", 16)]
    assert calls[0].seconds > 0 and calls[1].seconds > 0.05


@pytest.mark.parametrize("backend", CPU_BACKENDS[1:])
def test_the_profiler_names_each_collective(backend):
    def body(group):
        x = torch.ones(2, 3)
        [C.all_to_all_single_cross_replica(x, group) for _ in range(3)]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            C.all_to_all_single_cross_replica(x, group)
            C.all_gather_cross_replica(x.requires_grad_(), group).sum().backward()
        return Counter(event.name for event in profile.events() if event.name.startswith("poptorch_shard::"))

    names = [f"poptorch_shard::{op}" for op in ("all_to_all", "all_gather", "reduce_scatter")]
    assert run(body, 2, backend=backend) == [Counter(names)] * 2
