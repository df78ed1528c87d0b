"""Many rounds of mixed collectives give right values, and leak neither files nor memory."""

import gc
import os
import random
import sys
import time

import pytest
import torch
from harness import CPU_BACKENDS, run

from poptorch_shard import collectives as C
from poptorch_shard.collectives.backends.channel import encode_header
from poptorch_shard.collectives.backends.transfer import plan_transfer


def soak(world, rounds):
    """Mixed collectives on overlapping groups. Values follow from the round, so each replica can check them."""
    groups = [world, C.new_group([2, 0, 1]), C.new_group([1, 3, 2])]
    script, jitter, usage = random.Random(0), random.Random(world.rank), []
    for index in range(rounds):
        group, op = script.choice(groups), script.randrange(5)
        width = script.choice([0, 1, 7, 1000, script.randrange(3000)]) if script.random() < 0.99 else 150_000
        if jitter.random() < 0.02:
            time.sleep(jitter.random() / 1000)
        if group is not None:
            base = torch.arange(group.size * width, dtype=torch.float32).view(group.size, width) % 251 + index % 97
            xs, x = torch.stack([base * (rank + 1) for rank in group.ranks]), base * (world.rank + 1)
            function, expected = [
                (C.all_reduce_cross_replica_sum, xs.sum(0)),
                (C.all_gather_cross_replica, xs),
                (C.reduce_scatter_cross_replica_sum, xs.sum(0)[group.rank]),
                (C.all_to_all_single_cross_replica, xs[:, group.rank]),
                (C.broadcast_cross_replica, xs[0]),
            ][op]
            assert torch.equal(function(x, group), expected), f"round {index}"
        if index + 1 in (rounds // 2, rounds):
            # Caches of bounded size are still filling, and would hide a leak.
            plan_transfer.cache_clear()
            encode_header.cache_clear()
            for each in filter(None, groups):
                if each.backend == "shm":
                    each._host._routes.clear()
                    each._host._rounds._views.clear()
            gc.collect()
            files = min(time.sleep(0.01) or len(os.listdir("/proc/self/fd")) for _ in range(5))  # a poll may hold one
            usage.append((files, sys.getallocatedblocks()))
    return usage


@pytest.mark.slow
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_soak(backend):
    rounds = int(os.environ.get("SOAK_ROUNDS", 1500))
    for (early_files, early_blocks), (files, blocks) in run(soak, 4, rounds, backend=backend):
        assert files == early_files
        assert blocks - early_blocks < 500  # fewer than one for each round
