"""The caller's side of a pool of replica processes."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import weakref
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import sendfds
from typing import Any

from ..backends.channel import POLL_SECONDS
from ..backends.departures import Departures
from ..errors import ReplicaLostError, ReplicaMismatchError, name_replicas
from .affinity import Affinity
from .job import REPLACED, Failure, Job, are_in_step, raise_first_cause, uneven_channels
from .pickling import dump_job, loads
from .supervisor import Stop
from .worker import Reply, Setup

_GRACE_SECONDS = 1.0  # after one replica fails, how long the others get to report
_KEEPING_SECONDS = 10.0  # the same, while there is hope of keeping what they hold
_END_SECONDS = 30.0  # for a replica's threads and exit handlers
_INTERRUPTED_SECONDS = 2.0  # the same for one that is still in its job, and perhaps deaf to signals
_WATCHDOG = ". That is how torch ends a replica whose NCCL call has failed or timed out; see its output above"
_BOOT = f"""
import atexit, contextlib, json, sys
last = contextlib.ExitStack()
atexit.register(last.close)  # before any import, so that it runs after all other handlers
sys.path[:], arguments = json.loads(sys.argv[1])
from {__package__}.supervisor import main
main(last, *arguments)
"""


class Processes:
    """Replica processes. After a failure that may have put them out of step, the next job gets new ones."""

    def __init__(self, size: int, backend: str, timeout: float) -> None:
        self._size, self._backend, self._timeout = size, backend, timeout
        self._affinity = Affinity(size, uses_gpus=backend == "nccl")
        self._folder = tempfile.mkdtemp(prefix="poptorch_shard-")
        self._links: list[Connection] = []
        self._busy: set[int] = set()  # the replicas that have not left their job
        self._keeps: dict[int, bool] = {}  # by rank, as its last reply said
        self._run = 0
        self._control, theirs = Pipe()
        self._running = threading.Lock()
        arguments = [[str(entry) for entry in sys.path], [theirs.fileno(), os.getpid(), self._folder]]
        with theirs:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, json.dumps(arguments)],
                env={"OMP_NUM_THREADS": str(self._affinity.threads), **os.environ},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the caller alone, which ends the replicas
            )
        self.close = weakref.finalize(
            self, _shut_down, os.getpid(), self._supervisor, self._control, self._links, self._running, self._folder
        )
        try:
            with self._running:
                self._start()
        except BaseException:
            self._abort()
            raise

    def run(self, job: Job) -> list[Any]:
        """Every replica's result."""
        data, _ = dump_job(job)
        with self._running, self._affinity.for_job() as cpus:
            try:
                if any(link.poll() for link in self._links):  # one has died since the last job
                    self._stop()
                if not self._links:
                    self._start()
                self._run += 1
                for link, own in zip(self._links, cpus):
                    with contextlib.suppress(ConnectionError):  # `_collect` will say how it died
                        link.send((self._run, own, sys.path, os.getcwd()))
                        link.send_bytes(data)
            except BaseException:
                self._abort()
                raise
            return self._collect()

    def _abort(self) -> None:
        """Close the pool at once, since a message to it may be half sent."""
        _close_all(self._links)
        self.close()

    def _start(self) -> None:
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
        """End the replicas, and keep the supervisor for the next job."""
        try:
            _end_replicas(self._control, self._links, self._busy)
        except KeyboardInterrupt:
            self._abort()
            raise
        shutil.rmtree(self._departures.folder, ignore_errors=True)

    def _collect(self) -> list[Any]:
        replies: dict[int, Reply] = {}
        failures: list[Failure] = []
        self._busy = set(range(self._size))
        try:
            self._gather(replies, failures)
        except BaseException:
            self._stop()
            raise
        calls = {rank: replies[rank].calls for rank in sorted(replies)}
        all_raised = len(replies) == self._size and all(reply.trace for reply in replies.values())
        self._keeps.update({rank: reply.keeps for rank, reply in replies.items()})
        note = ""
        if (failures and not all_raised) or not are_in_step(calls.values()):
            note = REPLACED if any(self._keeps.values()) else ""
            self._stop()
        if failures:
            raise_first_cause(failures, note)
        if uneven := uneven_channels(calls.values()):
            made = {rank: counts.get(uneven[0]) for rank, counts in calls.items()}
            raise ReplicaMismatchError(
                f"the replicas made different numbers of calls for {uneven[0]}: {made}. All must make the same.{note}"
            )
        return [self._load(replies[rank]) for rank in range(self._size)]

    def _load(self, reply: Reply) -> Any:
        return loads(reply.payload, to_own_gpu=self._backend == "nccl")  # or we would open a context on every GPU

    def _gather(self, replies: dict[int, Reply], failures: list[Failure]) -> None:
        pending, silent, failed_at = dict(enumerate(self._links)), set(), float("inf")
        while pending and time.monotonic() < failed_at + _grace(replies, failures):
            ready = wait([link for rank, link in pending.items() if rank not in silent], POLL_SECONDS)
            for rank, link in list(pending.items()):
                if link in ready:
                    try:
                        reply = replies[rank] = link.recv()
                    except (EOFError, OSError):
                        silent.add(rank)
                        continue
                    del pending[rank]
                    if not reply.stuck:
                        self._busy.remove(rank)
                    if reply.trace:
                        failures.append(Failure(rank, self._load(reply), reply.trace))
                    continue
                # The link outlives a replica that has forked, so ask its parent.
                note = self._departures.read(rank)
                if note is not None or self._supervisor.poll() is not None:
                    how = note[0] if note else "lost its parent process"
                    if self._backend == "nccl" and f"signal {signal.SIGABRT.value} " in how:
                        how += _WATCHDOG
                    failures.insert(0, Failure(rank, ReplicaLostError(f"replica {rank} {how}")))
                    del pending[rank]
            if failures:
                failed_at = min(failed_at, time.monotonic())


def _grace(replies: dict[int, Reply], failures: list[Failure]) -> float:
    """How long the other replicas may go on after the first failure."""
    all_raised = len(failures) == len(replies) and all(reply.trace for reply in replies.values())
    may_stay = all_raised and are_in_step(reply.calls for reply in replies.values())
    return _KEEPING_SECONDS if may_stay and any(reply.keeps for reply in replies.values()) else _GRACE_SECONDS


def _close_all(links: list[Connection]) -> None:
    while links:
        links.pop().close()


def _end_replicas(control: Connection, links: list[Connection], busy: set[int]) -> None:
    """Let the replicas end as scripts do: those that are `busy` as at Ctrl-C."""
    seconds = [_INTERRUPTED_SECONDS if rank in busy else _END_SECONDS for rank in range(len(links))]
    for rank, link in enumerate(links):
        if rank not in busy:
            with contextlib.suppress(OSError):
                link.send(None)  # closing is not enough, if a fork of the caller has the link too
    _close_all(links)
    late = []
    with contextlib.suppress(EOFError, OSError):
        control.send(Stop(seconds, busy))
        late = [rank for rank in control.recv() if rank not in busy]
    if late:
        warnings.warn(
            f"killed {name_replicas(late)}, whose threads, child processes or exit handlers were still running "
            f"after {_END_SECONDS:g} s. Wait for longer work in the function, or make it a daemon.",
            RuntimeWarning,
            stacklevel=1,
        )


def _shut_down(
    owner: int,
    supervisor: subprocess.Popen[bytes],
    control: Connection,
    links: list[Connection],
    running: threading.Lock,
    folder: str,
) -> None:
    if os.getpid() != owner:  # a fork of the caller is exiting
        return
    try:
        if links and not running.locked():  # else another thread is talking to them
            _end_replicas(control, links, set())
    finally:
        supervisor.terminate()
        try:
            supervisor.wait(10)
        except subprocess.TimeoutExpired:
            supervisor.kill()  # the replicas notice and exit
            supervisor.wait()
        control.close()
        _close_all(links)
        shutil.rmtree(folder, ignore_errors=True)
