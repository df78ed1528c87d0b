"""Replicas end as scripts do."""

import atexit
import ctypes
import gc
import gzip
import logging.handlers
import multiprocessing
import os
import sys
import threading
import time
import warnings
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import eventually, is_running, python, run, total

import poptorch_shard as ps
from poptorch_shard.collectives.launch import processes

KINDS = ["file", "cycle", "c", "stdout", "log", "atexit", "finalize", "thread", "executor", "child"]


def leave_work(group, folder):
    """Start one of each kind of work that a script would finish, and hold on to all of it."""
    path = {kind: folder / f"{kind}{group.rank}" for kind in [*KINDS, "gzip", "zip"]}
    held = group.held = [open(path["file"], "w"), gzip.open(path["gzip"], "wt"), zipfile.ZipFile(path["zip"], "w")]  # noqa: SIM115
    gc.set_threshold(10**9)  # so that no collection happens to come before the end
    cycle = [open(path["cycle"], "w")]  # noqa: SIM115
    held.append(cycle)
    cycle.append(cycle)
    sys.stdout = open(path["stdout"], "w")  # noqa: SIM115
    for file in (held[0], held[1], cycle[0], sys.stdout):
        file.write("done")
    held[2].writestr("entry", "done")
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"done", ctypes.c_void_p(libc.fopen(bytes(path["c"]), b"w")))
    logger = logging.getLogger("a replica")
    logger.addHandler(logging.handlers.MemoryHandler(99, target=logging.FileHandler(path["log"])))
    logger.warning("done")

    def later(kind):
        time.sleep(0.2)
        path[kind].write_text("done")

    multiprocessing.get_context("fork").Process(target=later, args=("child",)).start()
    atexit.register(path["atexit"].write_text, "done")
    weakref.finalize(held[0], path["finalize"].write_text, "done")
    threading.Thread(target=later, args=("thread",)).start()
    ThreadPoolExecutor().submit(later, "executor")
    loader = torch.utils.data.DataLoader(range(9), num_workers=1, persistent_workers=True)
    held.append(loader)
    next(iter(loader))
    return [child.pid for child in multiprocessing.active_children()]


def assert_finished(folder, replicas):
    for rank in range(replicas):
        assert {kind: (folder / f"{kind}{rank}").read_text().strip() for kind in KINDS} == dict.fromkeys(KINDS, "done")
        assert gzip.decompress((folder / f"gzip{rank}").read_bytes()) == b"done"
        with zipfile.ZipFile(folder / f"zip{rank}") as archive:
            assert archive.read("entry") == b"done"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["run_replicas", "close"])
def test_work_is_finished_when_the_replicas_end(tmp_path, how):
    if how == "close":
        with ps.ReplicaPool(2, "gloo") as pool:
            children = pool.run(leave_work, tmp_path)
            pool.run(
                lambda group: atexit.register(
                    lambda: time.sleep(0.4 * group.rank) or (tmp_path / "sum").write_text(str(total(group)))
                )
            )
        assert (tmp_path / "sum").read_text() == "2.0"
    else:
        children = ps.run_replicas(leave_work, 2, tmp_path, backend="shm")
    assert_finished(tmp_path, 2)
    assert all(children) and not any(is_running(pid) for pids in children for pid in pids)


def test_work_is_finished_after_a_failure_also_by_a_replica_that_is_still_busy(tmp_path):
    def body(group):
        leave_work(group, tmp_path)
        total(group)
        if group.rank == 0:
            raise OverflowError
        time.sleep(60)

    with pytest.raises(OverflowError):
        run(body, 2, backend="shm")
    assert_finished(tmp_path, 2)


def test_a_replica_that_takes_too_long_is_killed_and_named(monkeypatch):
    def body(group):
        if group.rank == 1:
            threading.Thread(target=time.sleep, args=(600,)).start()
        total(group)
        if group.rank == 0:
            raise OverflowError

    pids = run(lambda group: os.getpid(), 2, backend="shm")
    monkeypatch.setattr(processes, "_END_SECONDS", 1.0)
    with pytest.warns(RuntimeWarning, match=r"killed replicas? (0, )?1.*after 1 s"), pytest.raises(OverflowError):
        run(body, 2, backend="shm")
    assert not any(map(is_running, pids))


@pytest.mark.slow
def test_closing_a_pool_from_another_thread_ends_its_run(tmp_path):
    with ps.ReplicaPool(1) as pool, ThreadPoolExecutor() as threads:
        running = threads.submit(pool.run, lambda group: ((tmp_path / "began").touch(), time.sleep(600)))
        eventually((tmp_path / "began").exists)
        pool.close()
        assert running.exception(60) is not None


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["simulator", "shm"])
def test_a_script_that_never_closes_its_pool_still_waits_for_threads(tmp_path, backend):
    script = f"""
import threading, poptorch_shard as ps
def body(group):
    threading.Timer(0.5, lambda: print("saved")).start()
pool = ps.ReplicaPool(1, {backend!r})
pool.run(body)
"""
    result = python("-c", script)
    assert (result.stdout, result.stderr) == ("saved\n", "")


@pytest.mark.slow
def test_files_in_a_scripts_globals_are_closed_after_its_exit_handlers(tmp_path):
    script = f"""
import gzip, weakref, poptorch_shard as ps
def body(group):
    global log
    log = gzip.open({str(tmp_path / "log")!r}, "wt")
    weakref.finalize(body, lambda: log.write("done"))
ps.run_replicas(body, 1, backend="shm")
"""
    assert python("-c", script).stderr == ""
    assert gzip.decompress((tmp_path / "log").read_bytes()) == b"done"


@pytest.mark.slow
def test_replicas_end_quietly_from_calls_that_will_never_be_answered(capfd):
    def body(group):
        total([group, ps.collectives.new_group([1, 0])][group.rank])

    with warnings.catch_warnings(), pytest.raises(ps.ReplicaLostError):
        warnings.simplefilter("error")  # that they had to be killed
        ps.run_replicas(body, 2, backend="gloo", timeout=2)
    assert capfd.readouterr().err == ""
