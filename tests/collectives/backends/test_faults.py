"""When one replica goes wrong, every survivor gets a named error, and nothing is left behind."""

import contextlib
import json
import os
import signal
import threading
import time

import pytest
import torch
from harness import CPU_BACKENDS, eventually, free_port, run, started, total

import poptorch_shard as ps
from poptorch_shard import collectives as C

PROCESSES = ["shm", "gloo"]


def noting(folder, work):
    """A job that writes down each replica's error, which the caller would otherwise see only one of."""

    def body(group):
        total(group)
        start = time.monotonic()
        try:
            work(group)
        except ps.ShardError as error:
            (folder / f"{group.rank}").write_text(
                json.dumps([type(error).__name__, str(error), time.monotonic() - start])
            )
            raise

    return body


def notes(folder):
    return {int(path.name): json.loads(path.read_text()) for path in folder.iterdir()}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_before(group):
    die() if group.rank == 1 else total(group)


def die_during(group):
    if group.rank == 1:
        threading.Timer(0.05, die).start()
    for _ in range(10_000):
        total(group, 1 << 20)


def die_in_backward(group):
    y = C.all_gather_cross_replica(torch.ones(2, requires_grad=True), group)
    y.register_hook(lambda _: die() if group.rank == 1 else None)
    y.sum().backward()


def die_with_a_forked_child(group):
    if group.rank == 1 and os.fork() == 0:  # as a DataLoader worker, it keeps the sockets and the arena open
        time.sleep(3)
        os._exit(0)
    die_before(group)


@pytest.mark.slow
@pytest.mark.parametrize("work", [die_before, die_during, die_in_backward, die_with_a_forked_child])
@pytest.mark.parametrize("backend", PROCESSES)
def test_a_killed_replica_is_named_on_every_survivor(tmp_path, backend, work):
    with pytest.raises(ps.ReplicaLostError, match="replica 1 was killed by signal 9"):
        run(noting(tmp_path, work), 3, backend=backend)
    assert sorted(notes(tmp_path)) == [0, 2]
    for kind, message, seconds in notes(tmp_path).values():
        assert kind == "ReplicaLostError" and "replica 1" in message and seconds < 2
    assert run(total, 3, backend=backend) == [3] * 3


def return_early(group):
    if group.rank != 1:
        total(group)


def skip_backward(group):
    y = C.all_gather_cross_replica(torch.ones(2, requires_grad=True), group)
    if group.rank != 1:
        y.sum().backward()


def leave_a_subgroup(group):
    ours = C.new_group([2, 1, 0])
    if group.rank != 1:
        total(ours)


def raise_alone(group):
    if group.rank == 1:
        raise OverflowError("alone")
    total(group)


@pytest.mark.slow
@pytest.mark.parametrize("work", [return_early, skip_backward, leave_a_subgroup, raise_alone])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_replica_that_leaves_frees_the_others(tmp_path, backend, work):
    with pytest.raises(OverflowError if work is raise_alone else ps.ReplicaLostError, match="replica 1"):
        run(noting(tmp_path, work), 3, backend=backend)
    found = [(kind, "replica 1 r" in message) for kind, message, _ in notes(tmp_path).values()]
    assert found == [("ReplicaLostError", True)] * 2
    assert run(total, 3, backend=backend) == [3] * 3


@pytest.mark.slow
def test_a_replica_that_never_makes_a_group_frees_the_others():
    mesh = ps.Mesh([1, 0])  # made out here, so it connects at its first use
    with pytest.raises(ps.ReplicaLostError, match="replica 1 returned.*making of a group"):
        run(lambda group: group.rank == 1 or mesh.rank, 2, backend="gloo")


def test_two_groups_of_the_same_replicas_are_counted_apart():
    def body(group):
        [total(torch.distributed.group.WORLD) for _ in range(30)]
        return_early(group)

    with pytest.raises(ps.ReplicaLostError, match="replica 1 returned"):
        run(body, 2, backend="shm")


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_broken_group_stays_broken(backend):
    def body(group):
        if group.rank == 0:
            with pytest.raises(ps.ReplicaLostError):
                total(group)
            with pytest.raises(ps.ReplicaLostError, match="unusable"):
                total(group)

    run(body, 2, backend=backend)
    assert run(total, 2, backend=backend) == [2] * 2


def test_the_simulator_reports_a_deadlock_at_once():
    def body(group):
        groups = [group, C.new_group([1, 0])]
        total(groups[group.rank]), total(groups[1 - group.rank])

    with pytest.raises(ps.ReplicaLostError, match="deadlock:\n  replica 0 waits in all_reduce.*\n  replica 1 waits"):
        run(body, 2)


@pytest.mark.slow
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_slow_replica_is_waited_for_up_to_the_timeout(backend):
    def body(group, seconds):
        end = time.monotonic() + seconds
        while group.rank == 2 and time.monotonic() < end:
            time.sleep(0.01)
        return total(group)

    def stopped(group, seconds):
        if group.rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        return total(group)

    with ps.ReplicaPool(3, backend, timeout=1.5) as pool:
        assert pool.run(body, 0.4) == [3] * 3
        with pytest.raises(ps.ReplicaTimeoutError, match="after 1.5 s waiting for replica 2 in all_reduce"):
            pool.run(body if backend == "simulator" else stopped, 60)
        assert pool.run(total) == [3] * 3


@pytest.mark.slow
@pytest.mark.parametrize("backend", PROCESSES)
def test_a_killed_replica_with_torchruns_variables(backend):
    """torchrun itself would end the survivors before they could show their errors."""
    script = """
import os, time, torch, poptorch_shard as ps
ps.collectives.all_reduce_cross_replica_sum(torch.ones(1), 3)
if ps.collectives.world().rank == 2:
    time.sleep(0.2)
    os.kill(os.getpid(), 9)
start = time.monotonic()
try:
    ps.collectives.all_reduce_cross_replica_sum(torch.ones(1), 3)
except ps.ReplicaLostError as error:
    print(time.monotonic() - start < 2.2, error)
"""
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "3", "GLOO_SOCKET_IFNAME": "lo"}
    env.update(POPTORCH_SHARD_BACKEND=backend, CUDA_VISIBLE_DEVICES="")
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(started(script, RANK=str(rank), **env)) for rank in range(3)]
        for survivor in replicas[:2]:
            output, errors = survivor.communicate(timeout=90)
            assert output.startswith("True") and "replica 2" in output, output + errors


@pytest.mark.parametrize("backend", PROCESSES)
def test_a_forked_child_may_not_call_collectives(backend):
    def body(group):
        pid = os.fork()
        if pid == 0:
            try:
                total(group)
            except ps.ShardError as error:
                os._exit(7 if "fork of a replica" in str(error) else 1)
            os._exit(0)
        return os.WEXITSTATUS(os.waitpid(pid, 0)[1]), total(group)

    assert run(body, 2, backend=backend) == [(7, 2)] * 2


@pytest.mark.parametrize("backend", PROCESSES)
def test_a_second_thread_may_not_use_a_busy_group(tmp_path, backend):
    def body(group):
        if group.rank:
            eventually((tmp_path / "refused").exists)
            return total(group)
        results = []
        first = threading.Thread(target=lambda: results.append(total(group)))
        first.start()
        eventually(lambda: not group._host._turn)
        with pytest.raises(ps.ShardError, match="another thread"):
            total(group)
        (tmp_path / "refused").touch()
        first.join(60)
        return results[0]

    assert run(body, 2, backend=backend) == [2, 2]
