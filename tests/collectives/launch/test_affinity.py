"""Which cores replica processes get, on described machines and on this one."""

import os
import threading

import pytest
from harness import examples
from hypothesis import given
from hypothesis import strategies as st

import poptorch_shard as ps
from poptorch_shard.collectives.backends.cores import can_spin
from poptorch_shard.collectives.launch import affinity

TWO_SOCKETS = ["0-3,8-11", "4-7,12-15"]  # CPUs n and n + 8 are one core


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describes a machine as Linux does."""

    def describe(nodes, allowed, cores):
        files = {f"node/node{number}/cpulist": text for number, text in enumerate(nodes)}
        for cpu in allowed:
            siblings = f"{cpu % cores},{cpu % cores + cores}"
            files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(affinity, "usable_cores", lambda: list(allowed))

    monkeypatch.setattr(affinity, "SYSTEM", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("POPTORCH_SHARD_OWN_CORES", raising=False)
    return describe


def placed(replicas, uses_gpus=False):
    found = affinity.Affinity(replicas, uses_gpus)
    with found.for_job() as cpus:
        return found.threads, cpus


FIRST, SECOND = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]


@pytest.mark.parametrize(
    ("nodes", "allowed", "replicas", "expected"),
    [
        (TWO_SOCKETS, range(16), 1, (16, [list(range(16))])),
        (TWO_SOCKETS, range(16), 2, (8, [FIRST, SECOND])),
        (TWO_SOCKETS, range(16), 3, (4, [[0, 1, 8, 9], [2, 3, 10, 11], SECOND])),
        (TWO_SOCKETS, [0, 1, 8, 9], 4, (1, [[0], [8], [1], [9]])),
        (TWO_SOCKETS, [0, 1, 2, 3, 4], 2, (2, [[0, 1], [2, 3]])),  # the second node would be too small
        (TWO_SOCKETS, [2, 3, 4, 5], 6, (1, [[2, 3]] * 3 + [[4, 5]] * 3)),
        (["0-1", "2-3", "", "4-5", "6-7"], range(8), 2, (4, [[0, 1, 2, 3], [4, 5, 6, 7]])),  # one has only memory
        ([], range(4), 2, (2, [[0, 1], [2, 3]])),
    ],
)
def test_described_machines(machine, nodes, allowed, replicas, expected):
    machine(nodes, allowed, 8)
    assert placed(replicas) == expected


@examples(200)
@given(st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=6), min_size=1, max_size=4), st.integers(1, 20))
def test_shares_are_disjoint_and_within_a_node_wherever_that_is_possible(threads, replicas):
    numbers = iter(range(99))
    nodes = [[[next(numbers) for _ in range(count)] for count in node] for node in threads]
    shares, cpus = affinity.share_out(nodes, replicas), [{cpu for core in node for cpu in core} for node in nodes]
    assert len(shares) == replicas and all(own and set(own) <= set(node) for own, node in shares)
    given_out = [cpu for share in shares for cpu in share.own]
    assert replicas > sum(map(len, cpus)) or len(set(given_out)) == len(given_out)
    assert len(nodes) >= 2 * replicas or all(set(share.node) in cpus for share in shares)


def test_only_one_running_pool_ties_its_replicas_to_cores(machine):
    machine(TWO_SOCKETS, range(16), 8)
    with affinity.Affinity(4, False).for_job() as first:
        assert placed(4)[1] == [FIRST, FIRST, SECOND, SECOND]
    assert placed(4)[1] == first == [[0, 1, 8, 9], [2, 3, 10, 11], [4, 5, 12, 13], [6, 7, 14, 15]]


def test_settings_that_need_more_cores(machine, monkeypatch):
    machine(TWO_SOCKETS, range(16), 8)
    everywhere = [list(range(16))] * 4
    assert placed(4, uses_gpus=True) == (4, everywhere)
    for threads, expected in [("6", [FIRST, FIRST, SECOND, SECOND]), ("9", everywhere)]:
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        assert placed(4)[1] == expected
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("POPTORCH_SHARD_OWN_CORES", "0")
    assert placed(4) == (4, everywhere)
    monkeypatch.setenv("POPTORCH_SHARD_OWN_CORES", "no")
    with pytest.raises(ps.ShardError, match="OWN_CORES=no is unknown"):
        placed(4)


def test_members_spin_unless_they_would_take_anothers_core(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert can_spin([[0], [1]]) and can_spin([[0, 1, 2, 3]] * 2) and not can_spin([[0, 1]] * 2)


@pytest.mark.slow
def test_on_this_machine(machine):
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        pytest.skip("needs two cores")
    machine([], allowed, 1 << 20)  # so that no other pool on this machine has the claim
    halves = [allowed[: len(allowed) // 2], allowed[len(allowed) // 2 :]]

    def of_all_threads(_):
        assert threading.active_count() > 1
        (found,) = {tuple(sorted(os.sched_getaffinity(int(thread)))) for thread in os.listdir("/proc/self/task")}
        return list(found)

    with ps.ReplicaPool(2) as pool:
        assert pool.run(of_all_threads) == halves
        with affinity.Affinity(2, False).for_job():
            assert pool.run(of_all_threads) == [allowed] * 2
            pool.run(lambda _: os.sched_setaffinity(0, allowed[:1]))
        assert pool.run(lambda _: list(os.sched_getaffinity(0))) == [allowed[:1]] * 2
    assert sorted(os.sched_getaffinity(0)) == allowed
