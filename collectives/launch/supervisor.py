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
from typing import NamedTuple, NoReturn

from ..backends.channel import POLL_SECONDS
from ..backends.departures import Departures
from .worker import Setup, Worker


class Stop(NamedTuple):
    """How to end the replicas. The caller has told those that are not `busy`, and is told which were late."""

    seconds: list[float]  # by rank, until it is killed
    busy: set[int]


def main(last: contextlib.ExitStack, fd: int, caller: int, folder: str) -> None:
    """The program of the supervisor, and so of its forks. A replica returns from here, and ends as any script does."""
    worker = _supervise(Connection(fd), caller, folder)
    replica = os.getpid()
    last.callback(worker.let_go)
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        worker.serve()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.getpid() != replica:  # a fork that has returned from the job
        os._exit(1)
    worker.departures.run = -1  # exit handlers may call collectives, although the last run is over


def _supervise(control: Connection, caller: int, folder: str) -> Worker:
    """Start replicas at a `Setup` from the caller and end them at a `Stop`. Clean up at SIGTERM, or when it is gone.

    It returns only in a new replica.
    """
    supervisor = os.getpid()
    children: dict[int, int] = {}  # pid -> rank
    departures = Departures(folder)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.freeze()  # or each replica's collections would walk, and so copy, all of torch's objects
    try:
        while os.getppid() == caller:
            if control.poll(POLL_SECONDS / 2):
                order: Setup | Stop = control.recv()
                if isinstance(order, Stop):
                    control.send(_stop(order, caller, children, departures))
                else:
                    departures = Departures(order.folder)
                    if (worker := _fork(order, control, children)) is not None:
                        return worker
                    control.send(None)
            _reap(children, departures)
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass
    except Exception:
        traceback.print_exc()
    if os.getpid() != supervisor:  # a replica that was interrupted as it began
        os._exit(1)
    _end(children, folder)


def _fork(setup: Setup, control: Connection, children: dict[int, int]) -> Worker | None:
    """Returns its worker in each new replica, and None in the supervisor."""
    for rank in range(setup.size):
        with socket.socket(fileno=os.dup(control.fileno())) as channel:
            (link,) = recvfds(channel, 1)
        pid = os.fork()
        if pid == 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            control.close()
            os.set_inheritable(link, False)
            return Worker(rank, setup, Connection(link))
        children[pid] = rank
        os.close(link)
    return None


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


def _end(children: dict[int, int], folder: str) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for pid in children:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    while children:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(children.popitem()[0], 0)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # this process's own group, which has all that the replicas left behind
    raise SystemExit
