"""`run_replicas` and `ReplicaPool`."""

from __future__ import annotations

import os
import threading
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Callable, Iterator, TypeVar

import torch
import torch.distributed as dist

from ..backends.joining import DEFAULT_TIMEOUT
from ..errors import ShardError, ShardTypeError, ShardValueError, check_count
from .job import Job
from .threads import Threads

if TYPE_CHECKING:
    from .processes import Processes

T = TypeVar("T")

MAX_REPLICAS = {"simulator": 1024, "shm": 128, "gloo": 128, "nccl": 128}
_OWN_JOB = "this call is inside a run of the same pool, and would wait for that for ever; start another pool"
_LONGEST_TIMEOUT = 1e7  # torch's clocks overflow on far longer ones


def why_unusable(backend: str, replicas: int) -> str | None:
    """What stops `backend` from starting that many replicas on this machine, if anything."""
    if replicas > MAX_REPLICAS[backend]:
        return f"it starts at most {MAX_REPLICAS[backend]} replicas; for more, use torchrun"
    if backend == "simulator":
        return None
    if not hasattr(os, "fork") or not dist.is_available():
        return 'it needs fork and torch.distributed; use backend="simulator" or torchrun'
    if backend == "nccl" and torch.cuda.device_count() < replicas:
        return (
            f"it needs one GPU for each replica, and this machine has {torch.cuda.device_count()}; "
            'use fewer replicas, or backend="shm" or "simulator"'
        )
    if backend == "nccl" and not dist.is_nccl_available():
        return 'this build of torch has no NCCL; use backend="gloo"'
    return None


class _Queue:
    """A lock that threads get in the order in which they ask for it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._threads: list[int] = []

    @contextmanager
    def turn(self) -> Iterator[None]:
        me = threading.get_ident()
        if me in self._threads:  # as in a signal handler
            raise ShardError(_OWN_JOB)
        try:
            with self._changed:
                self._threads.append(me)
                self._changed.wait_for(lambda: self._threads[0] == me)
            yield
        finally:
            with self._changed:
                self._threads[:] = [thread for thread in self._threads if thread != me]
                self._changed.notify_all()


class ReplicaPool:
    """Replicas that are started once and run many functions. See `run_replicas` for the arguments.

    To keep something for later runs, make it an attribute of the group, as in `group.model = model`. It also
    outlasts a run that raises on all replicas and leaves no collective half done. After any other failure, the next run
    gets fresh replicas without it.

    >>> with ps.ReplicaPool(2, backend="simulator") as pool:
    ...     pool.run(lambda group, x: x + group.rank, 10)
    [10, 11]
    """

    def __init__(self, replicas: int, backend: str = "shm", timeout: float = DEFAULT_TIMEOUT) -> None:
        self.replicas, self.backend = check_count("replicas", replicas), backend
        if not isinstance(backend, str) or backend not in MAX_REPLICAS:
            raise ShardValueError(
                f"unknown backend {backend!r}; choose from {', '.join(map(repr, MAX_REPLICAS))} "
                "(IPU replicas are started by poptorch.Options.replicationFactor)"
            )
        if not isinstance(timeout, (int, float)) or not timeout > 0:
            raise ShardValueError(f"timeout must be a positive number of seconds, got {timeout!r}")
        problem = why_unusable(backend, self.replicas)
        if problem is not None:
            raise ShardValueError(f"backend {backend!r} cannot start {self.replicas} replicas: {problem}")
        self._timeout = min(timeout, _LONGEST_TIMEOUT)
        self._queue, self._closed = _Queue(), False
        self._threads = Threads(self.replicas, self._timeout)
        self._processes: Processes | None = None
        if backend != "simulator":
            from . import processes  # POSIX only, and slow to import

            self._processes = processes.Processes(self.replicas, backend, self._timeout)

    def run(self, fn: Callable[..., T], *args: Any) -> list[T]:
        """Call `fn(group, *args)` on every replica. Returns the results in replica order.

        Calls from several threads run one after the other, in the order in which they were made.
        """
        if not callable(fn):
            raise ShardTypeError(f"fn must be a function of (group, *args), got {fn!r}")
        if self._threads.is_calling():
            raise ShardError(_OWN_JOB)
        with self._queue.turn():
            if self._closed or (self._processes is not None and not self._processes.close.alive):
                raise ShardError("this pool is closed; start a new ReplicaPool")
            job = Job(fn, args, torch.initial_seed(), torch.get_default_dtype())
            return (self._processes or self._threads).run(job)

    def close(self) -> None:
        """End the replicas, which get 30 seconds for threads and exit handlers. Leaving a `with` block does this."""
        self._closed = True
        (self._processes or self._threads).close()

    def __enter__(self) -> ReplicaPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def run_replicas(
    fn: Callable[..., T], replicas: int, *args: Any, backend: str = "simulator", timeout: float = DEFAULT_TIMEOUT
) -> list[T]:
    """Call `fn(group, *args)` on each of `replicas` new replicas. Returns the results in replica order.

    Each replica gets its own copy of `fn` and `args`, and all start from the caller's `torch.initial_seed()`.
    An exception on a replica is raised here with its type, its traceback and the replica's number.

    Args:
        fn: any function, lambda or closure. The script needs no `__main__` guard.
        backend: "simulator" (threads of this process), "shm" or "gloo" (local processes), or "nccl" (local
            processes with a GPU each).
        timeout: the seconds that a replica waits for a peer in one collective.

    >>> ps.run_replicas(lambda group, x: x + group.rank, 3, 10)
    [10, 11, 12]
    """
    with ReplicaPool(replicas, backend, timeout) as pool:
        return pool.run(fn, *args)
