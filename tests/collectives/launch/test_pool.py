"""What a pool keeps after a job that raises, and how it serves several threads."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import CPU_BACKENDS, SLOW_GLOO, SLOW_SHM, eventually, pool, run, total
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.collectives.runtime import note_failed_step


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_bad_token_id_leaves_the_model_and_the_random_numbers(backend):
    dense, ids = torch.nn.Embedding(7, 4), torch.tensor([6, 0, 3])

    def build(group):
        group.model = ps.nn.VocabParallelEmbedding.from_dense(dense, replication_factor=group)
        return os.getpid(), torch.rand(1)

    def serve(group, ids):
        noise = torch.rand(1 + group.rank * (ids.max() > 6).item())
        return group.model(ids).detach(), os.getpid(), noise

    torch.manual_seed(3)
    pids = [pid for pid, _ in run(build, 3, backend=backend)]
    with pytest.raises(IndexError):
        run(serve, 3, ids + 1, backend=backend)
    results, second = run(serve, 3, ids, backend=backend), [torch.rand(1) for _ in range(2)][1]
    run(lambda group: delattr(group, "model"), 3, backend=backend)
    assert_close(results, [(dense(ids).detach(), pid, second) for pid in pids])


@pytest.mark.parametrize("backend", ["simulator", SLOW_SHM])
def test_training_goes_on_after_a_step_that_fails_on_all(backend):
    dense = torch.nn.Sequential(torch.nn.Embedding(7, 4), torch.nn.Linear(4, 5), torch.nn.Linear(5, 2)).double()
    ids = torch.tensor([6, 0, 3])

    def loss_fn(y):
        return y.square().mean()

    def build(group):
        model = ps.parallelize(dense, mesh := ps.Mesh([0, 1, 2]), {"1": ps.nn.Column(), "2": ps.nn.Row()})
        group.model = model
        group.step = ps.training_model(model, torch.optim.SGD(model.parameters(), 0.1), mesh, loss_fn=loss_fn)

    with ps.ReplicaPool(3, backend) as replicas:
        replicas.run(build)
        optimizer = torch.optim.SGD(dense.parameters(), 0.1)
        for _ in range(3):
            with pytest.raises(IndexError):
                replicas.run(lambda group: group.step(ids + 1))
            optimizer.zero_grad()
            loss_fn(dense(ids)).backward()
            optimizer.step()
            replicas.run(lambda group: group.step(ids) is None)
        assert_close(replicas.run(lambda group: ps.full_state_dict(group.model))[0], dense.state_dict())


def in_a_collective(group):
    if group.rank:
        total(group)


def after_a_transfer_was_started(group):
    if group.rank:
        torch.distributed.all_reduce(torch.ones(1), async_op=True)


def in_a_step_on_one_replica(group):
    if group.rank:
        note_failed_step(group.ranks)


def by_exiting(group):
    sys.exit(1)


def with_a_gpu_that_has_failed(group):
    torch.cuda.is_initialized, torch.cuda.device_count, torch.cuda.memory_reserved = (lambda *_: 1,) * 3

    def synchronize(_):
        raise RuntimeError("device-side assert triggered")

    torch.cuda.synchronize = synchronize


@pytest.mark.parametrize(
    ("backend", "how"),
    [
        *(("simulator", how) for how in (in_a_collective, in_a_step_on_one_replica, by_exiting)),
        *(
            pytest.param("shm", how, marks=pytest.mark.slow)
            for how in (in_a_collective, after_a_transfer_was_started, in_a_step_on_one_replica, by_exiting)
        ),
        pytest.param("shm", with_a_gpu_that_has_failed, marks=pytest.mark.slow),
    ],
)
def test_replicas_that_all_raise_but_are_out_of_step_are_replaced(backend, how):
    def body(group):
        group.model = 1
        how(group)
        raise OverflowError

    with pytest.raises(ps.ReplicaLostError if how is by_exiting else OverflowError):
        run(body, 2, backend=backend)
    assert run(lambda group: (hasattr(group, "model"), total(group)), 2, backend=backend) == [(False, 2)] * 2


@pytest.mark.parametrize("backend", ["simulator", SLOW_SHM])
def test_an_error_says_when_what_the_replicas_kept_is_lost(backend):
    def fail(group, ranks, error):
        if group.rank in ranks:
            raise error

    def told(ranks, error):
        with pytest.raises(type(error)) as caught:
            replicas.run(fail, ranks, error)
        return "kept on their group is lost" in f"{caught.value} {caught.value.__cause__}"

    with ps.ReplicaPool(2, backend) as replicas:
        for error in (IndexError("a bad id"), KeyError("whose text is not its argument")):
            replicas.run(lambda group: setattr(group, "model", 1))
            assert [told([0, 1], error), told([1], error), told([1], error)] == [False, True, False]


@pytest.mark.parametrize("backend", ["simulator", SLOW_SHM, SLOW_GLOO])
def test_a_replica_may_raise_later_than_the_others_or_after_a_disagreement(backend):
    def late(group):
        group.model = 1
        time.sleep(2 * group.rank * (backend != "simulator"))
        raise OverflowError

    with pytest.raises(OverflowError):
        run(late, 2, backend=backend)
    with pytest.raises(ps.ReplicaMismatchError):
        run(lambda group: total(group, 1 + group.rank), 2, backend=backend)
    assert run(lambda group: vars(group).pop("model") * total(group), 2, backend=backend) == [2, 2]


@pytest.mark.parametrize("backend", ["simulator", "shm"])
def test_jobs_from_several_threads_run_in_the_order_of_their_calls(tmp_path, backend):
    def body(group, number):
        eventually((tmp_path / "go").exists)
        group.seen = [*getattr(group, "seen", ()), number * total(group)]
        if number == 2:
            raise OverflowError
        return group.seen

    replicas, jobs = pool(backend, 2), []
    with ThreadPoolExecutor(5) as threads:
        for number in range(5):
            jobs.append(threads.submit(replicas.run, body, number))
            eventually(lambda: len(replicas._queue._threads) == len(jobs))
        (tmp_path / "go").touch()
        assert type(jobs.pop(2).exception(60)) is OverflowError
        assert [job.result(60) for job in jobs] == [[list(range(0, 2 * n + 1, 2))] * 2 for n in (0, 1, 3, 4)]
    replicas.run(lambda group: delattr(group, "seen"))


def test_a_job_cannot_queue_behind_itself(monkeypatch):
    with ps.ReplicaPool(1, "simulator") as replicas, pytest.raises(ps.ShardError, match="inside a run of the same"):
        monkeypatch.setattr(threading, "a_pool", replicas, raising=False)  # a module that the replica shares
        replicas.run(lambda _: threading.a_pool.run(total))
