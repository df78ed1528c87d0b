"""The parent of a pool's replica processes.

It is a fresh interpreter that imports torch once and forks the replicas. That is several times faster than an
interpreter each, and never runs the user's script again. The caller itself is not forked: a child of a
process that has used torch's thread pool hangs in its own first parallel operation.
"""

from __future__ import annotations

import contextlib
import gc
import os
import shutil
import signal
import socket
import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds
from typing import NamedTuple

from ..backends.channel import POLL_SECONDS
from ..backends.departures import Departures
from .ending import end_as_a_script
from .worker import Setup, Worker


class Stop(NamedTuple):
    """How to end the replicas. The caller has told those that are not `busy`, and is told which were late."""

    seconds: list[float]  # by rank, until it is killed
    busy: set[int]


def supervise(fd: int, caller: int, folder: str) -> None:
    """Start replicas at a `Setup` from the caller and end them at a `Stop`. Clean up at SIGTERM, or when it is gone."""
    control = Connection(fd)
    children: dict[int, int] = {}  # pid -> rank
    departures = Departures(folder)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.freeze()  # so that a replica lists only its own objects when it ends
    try:
        while os.getppid() == caller:
            if control.poll(POLL_SECONDS / 2):
                order: Setup | Stop = control.recv()
                if isinstance(order, Stop):
                    control.send(_stop(order, caller, children, departures))
                else:
                    departures = Departures(order.folder)
                    _fork(order, control, children)
                    control.send(None)
            _reap(children, departures)
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill(children)
        shutil.rmtree(folder, ignore_errors=True)
    # This process leads its own group. Ending that also ends what the replicas started, and skips torch's
    # teardown, which takes longer than many jobs.
    os.killpg(os.getpid(), signal.SIGKILL)


def _fork(setup: Setup, control: Connection, children: dict[int, int]) -> None:
    for rank in range(setup.size):
        with socket.socket(fileno=os.dup(control.fileno())) as channel:
            (link,) = recvfds(channel, 1)
        pid = os.fork()
        if pid == 0:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                control.close()
                os.set_inheritable(link, False)
                _live(Worker(rank, setup, Connection(link)))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        children[pid] = rank
        os.close(link)


def _live(worker: Worker) -> None:
    replica = os.getpid()
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        worker.serve()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.getpid() == replica:  # not a fork that returned from the job
        worker.departures.run = -1  # exit handlers may call collectives, although the last run is over
        end_as_a_script()
        os._exit(0)


def _stop(order: Stop, caller: int, children: dict[int, int], departures: Departures) -> list[int]:
    start, late = time.monotonic(), []
    for pid, rank in children.items():
        if rank in order.busy:
            os.kill(pid, signal.SIGINT)
    while children and os.getppid() == caller:
        time.sleep(0.002)
        _reap(children, departures)
        for pid, rank in children.items():
            if rank not in late and time.monotonic() - start > order.seconds[rank]:
                os.kill(pid, signal.SIGKILL)
                late.append(rank)
    return sorted(late)


def _reap(children: dict[int, int], departures: Departures) -> None:
    for pid in list(children):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            how = f"exited with status {os.WEXITSTATUS(status)}"
            if os.WIFSIGNALED(status):
                how = f"was killed by signal {os.WTERMSIG(status)} ({signal.strsignal(os.WTERMSIG(status))})"
            departures.announce(children.pop(pid), how, {})


def _kill(children: dict[int, int]) -> None:
    for pid in children:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    while children:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(children.popitem()[0], 0)
