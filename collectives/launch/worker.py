"""A replica process: joins its peers, then runs the jobs that the caller sends."""

from __future__ import annotations

import gc
import os
import socket
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..backends.channel import POLL_SECONDS
from ..backends.connect import Connector
from ..backends.cores import usable_cores
from ..backends.departures import Departures
from ..backends.joining import init_process_group
from ..compat_distributed import torch_calls
from ..errors import ReplicaLostError, ShardError, ShardTypeError
from ..group import Group, kept_on
from ..membership import resolve
from ..runtime import Runtime, install
from .affinity import move_threads
from .job import CANNOT_GO_ON, counts_after_error, how_it_ended
from .pickling import clear_globals, dumps, give_names, load_job, loads, serve_child_processes

_STUCK_SECONDS = 1.5


class Setup(NamedTuple):
    """What all replicas of a pool are started with."""

    size: int
    backend: str
    timeout: float
    folder: str


class Reply(NamedTuple):
    """The end of a job: a pickled result, or with `trace` a pickled exception."""

    payload: bytes
    trace: str
    calls: dict[str, int]  # by channel; negative where it is broken
    stuck: bool  # whether the job is in fact still waiting
    keeps: bool = False  # whether the replica keeps something on its group


class Worker:
    """Serves the caller over `link` until it is sent None."""

    def __init__(self, rank: int, setup: Setup, link: Connection) -> None:
        self.rank, self.setup, self.link = rank, setup, link
        self.departures = Departures(setup.folder)
        self.runtime: Runtime | None = None
        self._group: Group | None = None
        self._unanswered = threading.Semaphore(0)

    def serve(self) -> None:
        """Answer run 0, which is joining the peers, and then every job."""
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()
        serve_child_processes()
        self._answer(0, self._join)
        current = usable_cores()
        for run, cpus, path, folder in iter(self.link.recv, None):
            move_threads(current, cpus)
            current = cpus
            self._answer(run, lambda: self._work(self.link.recv_bytes(), path, folder))  # noqa: B023

    def let_go(self) -> None:
        """Drop what jobs have left on the group and in their globals, which closes the files among that."""
        gc.collect()  # as at a script's end. It orders a cycle's files so that each buffer closes before its descriptor
        for name in self._kept():
            delattr(self._group, name)
        clear_globals(f"replica{self.rank}")

    def _join(self) -> None:
        size, backend, timeout, folder = self.setup
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, LOCAL_WORLD_SIZE=str(size))
        if backend == "nccl":
            torch.cuda.set_device(self.rank)
            os.environ["LOCAL_RANK"] = str(self.rank)  # without which transformers would select GPU 0
        store = dist.FileStore(os.path.join(folder, "store"), size)  # type: ignore[attr-defined]
        # Our own waits end sooner; this one also covers connecting.
        init_process_group(backend == "nccl", timeout + 30, store=store, rank=self.rank, world_size=size)
        # A short timeout is meant for the jobs, not for peers that are still starting.
        dist.all_reduce(torch.zeros(1))
        self.runtime = install(Connector(backend != "gloo", timeout, self.departures))
        self._group = resolve(size)

    def _work(self, data: bytes, path: list[str], folder: str) -> Any:
        sys.path[:] = path
        os.chdir(folder)
        if has_gpu := self.setup.backend == "nccl":
            torch.cuda.set_device(self.rank)  # the last job may have set another
        try:
            job, named, _ = load_job(data, f"replica{self.rank}", to_own_gpu=has_gpu)
        except ImportError as error:
            raise ShardError(
                f"a replica process cannot import what the job refers to ({error}); put that module on "
                "sys.path, or pass it to cloudpickle.register_pickle_by_value"
            ) from error
        give_names(named)
        torch.set_default_device(None)  # the last job may have set one
        with torch.enable_grad():  # also undoes a set_grad_enabled(False) of this job
            return job.run(resolve(self.setup.size))

    def _answer(self, run: int, action: Any) -> None:
        self.departures.run = run
        self._unanswered.release()
        try:
            result = action()
            try:
                payload = dumps(result)
            except Exception as error:
                raise ShardTypeError(f"cannot pickle the result ({error}); return plain data") from error
        except BaseException as error:
            self._reply(_pickle_error(error), error)
        else:
            self._reply(payload, None)

    def _reply(self, payload: bytes, error: BaseException | None, stuck: bool = False) -> None:
        if not self._unanswered.acquire(blocking=False):  # the watcher has answered for us
            return
        calls = self._calls()
        self.departures.announce(self.rank, how_it_ended(error), calls)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        lines = traceback.format_exception(type(error), error, error.__traceback__) if error else []
        if error is not None:
            calls = {**calls, **self._counts_after_error(error)}
        self.link.send(Reply(payload, "".join(lines), calls, stuck, bool(self._kept())))

    def _counts_after_error(self, error: BaseException) -> dict[str, int]:
        if self.runtime is None or self._group is None or not dist.is_initialized():
            return CANNOT_GO_ON
        return {**torch_calls(), **counts_after_error(error, self.runtime)}

    def _kept(self) -> list[str]:
        return [] if self._group is None else kept_on(self._group)

    def _calls(self) -> dict[str, int]:
        return {} if self.runtime is None else self.runtime.calls()

    def _watch(self, supervisor: int) -> None:
        """Ends an orphan, and reports waits that cannot notice a departure: NCCL's, and making a group."""
        stuck_since = None
        while os.getppid() == supervisor:
            time.sleep(3 * POLL_SECONDS)
            try:
                self._check_departures()
                stuck_since = None
            except ReplicaLostError as error:
                stuck_since = stuck_since or time.monotonic()
                if time.monotonic() - stuck_since > _STUCK_SECONDS:
                    self._reply(_pickle_error(error), error, stuck=True)
        os._exit(1)

    def _check_departures(self) -> None:
        for peer in range(self.setup.size):
            note = self.departures.read(peer) if peer != self.rank else None
            for key, count in self._calls().items() if note else ():
                if note and key in note[1] and count > 0:
                    self.departures.check([peer], key, count, key)


def _pickle_error(error: BaseException) -> bytes:
    """The exception with its type, even if its constructor does not take back its `args`."""
    for attempt in (error, _Rebuilt(error, error.args), _Rebuilt(error, (str(error),))):
        try:
            data = dumps(attempt)
            if str(loads(data)) == str(error):
                return data
        except Exception:
            continue
    return dumps(ShardError(f"{type(error).__name__}: {error}"))


class _Rebuilt(NamedTuple):
    error: BaseException
    args: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        plain = {name: v for name, v in vars(self.error).items() if isinstance(v, (str, int, float, bool))}
        return _new_error, (type(self.error), self.args), plain


def _new_error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *args)
