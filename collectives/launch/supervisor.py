"""The parent of a pool's replica processes.

It is a fresh interpreter that imports torch once and forks the replicas. That is several times faster than an
interpreter each, and never runs the user's script again. The caller itself is not forked: a child of a
process that has used torch's thread pool hangs in its own first parallel operation.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds

from ..backends.channel import POLL_SECONDS
from ..backends.departures import Departures
from .worker import Setup, Worker


def supervise(fd: int, caller: int, folder: str) -> None:
    """Replace the replicas at each `Setup` from the caller. Clean up at SIGTERM, or when it is gone."""
    control = Connection(fd)
    children: dict[int, int] = {}  # pid -> rank
    departures = Departures(folder)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while os.getppid() == caller:
            if control.poll(POLL_SECONDS / 2):
                setup: Setup = control.recv()
                _kill(children)
                departures = Departures(setup.folder)
                _fork(setup, control, children)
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
                control.close()
                os.set_inheritable(link, False)
                with contextlib.suppress(EOFError, ConnectionError):
                    Worker(rank, setup, Connection(link)).serve()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        children[pid] = rank
        os.close(link)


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
