"""The caller's side of a pool of replica processes."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import sendfds
from typing import Any

from ..backends.channel import POLL_SECONDS
from ..backends.connect import usable_cores
from ..backends.departures import Departures
from ..errors import ReplicaLostError, ReplicaMismatchError, ShardTypeError
from .job import Failure, Job, raise_first_cause
from .pickling import dumps, loads
from .worker import Reply, Setup

_GRACE_SECONDS = 1.0  # after one replica fails, how long the others get to report
_BOOT = f"""
import json, sys
sys.path[:], arguments = json.loads(sys.argv[1])
from {__package__}.supervisor import supervise
supervise(*arguments)
"""


class Processes:
    """Replica processes. A failure may put them out of step, so the next job gets new ones."""

    def __init__(self, size: int, backend: str, timeout: float) -> None:
        self._size, self._backend, self._timeout = size, backend, timeout
        self._folder = tempfile.mkdtemp(prefix="poptorch_shard-")
        self._links: list[Connection] = []
        self._run = 0
        self._control, theirs = Pipe()
        threads = str(max(1, len(usable_cores()) // size))
        arguments = [[str(entry) for entry in sys.path], [theirs.fileno(), os.getpid(), self._folder]]
        with theirs:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, json.dumps(arguments)],
                env={"OMP_NUM_THREADS": threads, **os.environ},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the caller alone, which ends the replicas
            )
        self.close = weakref.finalize(
            self, _shut_down, os.getpid(), self._supervisor, self._control, self._links, self._folder
        )
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def run(self, job: Job) -> list[Any]:
        """Every replica's result."""
        try:
            data = dumps(job)
        except Exception as error:
            raise ShardTypeError(
                f"cannot pickle fn and its arguments for the replica processes ({error}); make such objects in fn"
            ) from error
        try:
            if not self._links or any(link.poll() for link in self._links):
                self._start()
            self._run += 1
            for link in self._links:
                with contextlib.suppress(ConnectionError):  # `_collect` will say how it died
                    link.send((self._run, sys.path, os.getcwd()))
                    link.send_bytes(data)
        except BaseException:
            self.close()
            raise
        return self._collect()

    def _start(self) -> None:
        _close_all(self._links)
        self._departures = Departures(tempfile.mkdtemp(dir=self._folder))
        try:
            self._control.send(Setup(self._size, self._backend, self._timeout, self._departures.folder))
            with socket.socket(fileno=os.dup(self._control.fileno())) as channel:
                channel.setblocking(True)  # whatever socket.setdefaulttimeout says
                for _ in range(self._size):
                    ours, theirs = Pipe()
                    self._links.append(ours)
                    with theirs:
                        sendfds(channel, [theirs.fileno()])
            self._control.recv()
        except (EOFError, ConnectionError) as error:
            raise ReplicaLostError("the replica processes could not start; see their output above") from error
        self._collect()

    def _stop(self) -> None:
        """End the replicas now, and keep the supervisor for the next job."""
        _close_all(self._links)
        with contextlib.suppress(EOFError, OSError):
            self._control.send(Setup(0, self._backend, self._timeout, self._folder))
            self._control.recv()
        shutil.rmtree(self._departures.folder, ignore_errors=True)

    def _collect(self) -> list[Any]:
        replies: dict[int, Reply] = {}
        failures: list[Failure] = []
        try:
            self._gather(replies, failures)
        except BaseException:
            self._stop()
            raise
        counts: dict[str, set[int]] = {}
        for reply in replies.values():
            for key, count in reply.calls.items():
                counts.setdefault(key, set()).add(count)
        uneven = [key for key, seen in counts.items() if len(seen) > 1 and min(seen) >= 0]
        broken = any(min(seen) < 0 for seen in counts.values())
        if failures or uneven or broken:
            self._stop()
        if failures:
            raise_first_cause(failures)
        if uneven:
            made = {rank: replies[rank].calls.get(uneven[0]) for rank in sorted(replies)}
            raise ReplicaMismatchError(
                f"the replicas made different numbers of calls for {uneven[0]}: {made}. All must make the same."
            )
        return [loads(replies[rank].payload) for rank in range(self._size)]

    def _gather(self, replies: dict[int, Reply], failures: list[Failure]) -> None:
        pending, silent, deadline = dict(enumerate(self._links)), set(), float("inf")
        while pending and time.monotonic() < deadline:
            ready = wait([link for rank, link in pending.items() if rank not in silent], POLL_SECONDS)
            for rank, link in list(pending.items()):
                if link in ready:
                    try:
                        reply = replies[rank] = link.recv()
                    except (EOFError, OSError):
                        silent.add(rank)
                        continue
                    del pending[rank]
                    if reply.trace:
                        failures.append(Failure(rank, loads(reply.payload), reply.trace))
                    continue
                # The link outlives a replica that has forked, so ask its parent.
                note = self._departures.read(rank)
                if note is not None or self._supervisor.poll() is not None:
                    how = note[0] if note else "lost its parent process"
                    failures.insert(0, Failure(rank, ReplicaLostError(f"replica {rank} {how}")))
                    del pending[rank]
            if failures:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)


def _close_all(links: list[Connection]) -> None:
    while links:
        links.pop().close()


def _shut_down(
    owner: int, supervisor: subprocess.Popen[bytes], control: Connection, links: list[Connection], folder: str
) -> None:
    if os.getpid() != owner:  # a fork of the caller is exiting
        return
    supervisor.terminate()
    try:
        supervisor.wait(10)
    except subprocess.TimeoutExpired:
        supervisor.kill()  # the replicas notice and exit
        supervisor.wait()
    control.close()
    _close_all(links)
    shutil.rmtree(folder, ignore_errors=True)
