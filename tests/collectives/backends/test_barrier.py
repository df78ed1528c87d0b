"""Both barriers of shared memory, whichever this CPU would use, while spinning and while asleep."""

import os
import platform
import random
import signal
import time

import pytest
import torch
from harness import run, total

import poptorch_shard as ps
from poptorch_shard import collectives as C
from poptorch_shard.collectives.backends.shm import arena, barrier, channel
from poptorch_shard.collectives.group import ActiveGroup

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs may reorder stores")
pytestmark = pytest.mark.parametrize("kind", ["SemaphoreBarrier", pytest.param("StoreBarrier", marks=x86_only)])


def group_with(kind, world, spin=False, timeout=60):
    memory = arena.attach(world.size, world.rank, world.exchange)
    shm = channel.ShmChannel(getattr(barrier, kind)(memory, world.ranks, world.rank, timeout, spin), None)
    return ActiveGroup(world._runtime, (world.ranks,), (shm, shm))


@pytest.mark.parametrize(("replicas", "spin"), [(2, True), (3, False)])
def test_no_member_overwrites_what_a_slower_one_has_yet_to_read(kind, replicas, spin):
    def body(world):
        group, script, jitter = group_with(kind, world, spin), random.Random(0), random.Random(world.rank)
        for index in range(400):
            width = script.choice([1, 300]) if index % 20 else 70_000  # the last takes several rounds
            xs = torch.arange(replicas**2 * width).view(replicas, replicas, width) + index
            function, expected = script.choice(
                [
                    (C.all_reduce_cross_replica_sum, xs.sum(0)),
                    (C.all_gather_cross_replica, xs),
                    (C.reduce_scatter_cross_replica_sum, xs.sum(0)[world.rank]),
                    (C.all_to_all_single_cross_replica, xs[:, world.rank]),
                    (C.broadcast_cross_replica, xs[0]),
                ]
            )
            if jitter.random() < 0.05:
                time.sleep(0.001)
            assert torch.equal(function(xs[world.rank], group), expected), f"round {index}"
        return len(group._host._shortcuts)

    assert min(run(body, replicas, backend="shm")) >= 5


def test_an_arrival_wakes_every_sleeper(kind):
    def body(world):
        group, forever = group_with(kind, world, timeout=20), 30
        with pytest.MonkeyPatch.context() as patch:  # with no polls, only a wake-up ends a sleep
            patch.setattr(barrier, "POLL_SECONDS", forever)
            start = time.monotonic()
            for index in range(12):
                time.sleep(0.01 * (index // 2 % 3 == world.rank))  # each is late in an even and in an odd round
                assert total(group) == 3
        return time.monotonic() - start < forever

    assert run(body, 3, backend="shm") == [True] * 3


def test_signals_do_not_end_a_wait(kind):
    def body(world):
        group = group_with(kind, world)
        previous = signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        try:
            late = (time.sleep(0.02 * world.rank) or torch.tensor(index) for index in range(5))
            return [C.all_reduce_cross_replica_sum(x, group).item() for x in late]
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)

    assert run(body, 3, backend="shm") == [[0, 3, 6, 9, 12]] * 3


def test_a_timeout_names_just_the_missing_member(kind):
    def body(world):
        group = group_with(kind, world, timeout=0.3)
        if world.rank != 1:
            with pytest.raises(ps.ReplicaTimeoutError, match="waiting for replica 1 in all_reduce"):
                total(group)
        return total(world)

    assert run(body, 3, backend="shm") == [3] * 3


def test_a_member_that_has_gone_is_named(kind):
    def body(world):
        group = group_with(kind, world)
        assert total(group) == 3
        if world.rank == 1:
            os.close(os.dup(group._host._barrier.arena.fd))  # drops its lock, as death does
        else:
            with pytest.raises(ps.ReplicaLostError, match="replica 1 exited or was killed"):
                total(group)
        return total(world)

    assert run(body, 3, backend="shm") == [3] * 3
