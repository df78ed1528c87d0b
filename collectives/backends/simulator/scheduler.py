"""Runs simulated replicas as threads, one at a time, in an order that repeats exactly."""

from __future__ import annotations

import ctypes
import random
import sys
import threading
import time
import traceback
from typing import Any, Callable

import numpy
import torch

from ...errors import ReplicaLostError, ShardError
from ..channel import POLL_SECONDS, timed_out

_UNWIND_SECONDS = 5.0  # a cancelled replica that sits in a system call for longer is left behind


class Cancelled(BaseException):
    """Unwinds a replica after Ctrl-C or a timeout."""


class Globals:
    """A snapshot of what each process has to itself but threads share."""

    def __init__(self) -> None:
        self.dtype = torch.get_default_dtype()
        self.torch = torch.get_rng_state()
        self.cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
        self.python = random.getstate()
        self.numpy: Any = numpy.random.get_state(legacy=False)

    def restore(self) -> None:
        torch.set_default_dtype(self.dtype)
        torch.set_rng_state(self.torch)
        if self.cuda is not None:
            torch.cuda.set_rng_state_all(self.cuda)
        random.setstate(self.python)
        numpy.random.set_state(self.numpy)


class Scheduler:
    """Passes one turn around `size` threads. Only the thread that holds it touches this object."""

    def __init__(self, size: int, timeout: float, at_turn: Callable[[int], None]) -> None:
        self.size, self.timeout, self._at_turn = size, timeout, at_turn
        self.waiting: dict[int, str] = {}  # rank -> the collective that it waits in
        self.left: dict[int, str] = {}  # rank -> how it left
        self.cancelled = False
        self._errors: dict[int, ShardError] = {}
        self._gates = [threading.Semaphore(0) for _ in range(size)]
        self._running, self._since = 0, time.monotonic()
        self._done = threading.Event()

    def run(self, main: Callable[[int], str]) -> None:
        """Call `main(rank)`, which returns how the replica ended, on every replica."""
        if torch.cuda.is_available():
            torch.cuda.init()  # else the first snapshots would lack the CUDA generators
        callers = Globals()
        threads = [
            threading.Thread(target=self._replica, args=(rank, main, callers), name=f"replica-{rank}", daemon=True)
            for rank in range(self.size)
        ]
        try:
            for thread in threads:
                thread.start()
            self._since = time.monotonic()
            self._gates[0].release()
            while not self._done.wait(POLL_SECONDS):
                self._check_progress(threads)
        except BaseException:
            self._cancel(threads)
            raise
        finally:
            # Leaving while a thread is inside torch would abort the interpreter at exit.
            deadline = time.monotonic() + _UNWIND_SECONDS
            for thread in threads:
                if thread.is_alive():
                    thread.join(max(0.0, deadline - time.monotonic()))
            callers.restore()

    def wait(self, rank: int, header: str) -> None:
        """Let others run until one of them calls `wake(rank)`."""
        if self.cancelled:
            raise Cancelled
        mine = Globals()
        self.waiting[rank] = header
        self._hand_over(rank)
        self._take_turn(rank, mine)
        if rank in self._errors:
            raise self._errors.pop(rank)

    def wake(self, rank: int, error: ShardError | None = None) -> None:
        """Make a waiting replica runnable; with `error`, its `wait` raises that."""
        if self.waiting.pop(rank, None) is not None and error is not None:
            self._errors[rank] = error

    def _replica(self, rank: int, main: Callable[[int], str], start: Globals) -> None:
        try:
            self._take_turn(rank, start)
            # Otherwise all replicas' backward passes share one thread per GPU, and the first wait blocks it.
            with torch.autograd.set_multithreading_enabled(False):
                self.left[rank] = main(rank)
            if not self.cancelled:
                self._hand_over(rank)
        except Cancelled:
            pass

    def _take_turn(self, rank: int, state: Globals) -> None:
        self._gates[rank].acquire()
        if self.cancelled:
            raise Cancelled
        state.restore()
        self._at_turn(rank)

    def _hand_over(self, rank: int) -> None:
        if len(self.left) == self.size:
            self._done.set()
            return
        if len(self.left) + len(self.waiting) == self.size:
            lines = "".join(f"\n  replica {r} waits in {what}" for r, what in sorted(self.waiting.items()))
            for stuck in list(self.waiting):
                advice = "Call the collectives of overlapping groups in one order on all replicas."
                self.wake(stuck, ReplicaLostError(f"deadlock:{lines}\n{advice}"))
        turn = (rank + 1) % self.size
        while turn in self.left or turn in self.waiting:
            turn = (turn + 1) % self.size
        self._running, self._since = turn, time.monotonic()
        self._gates[turn].release()

    def _check_progress(self, threads: list[threading.Thread]) -> None:
        headers = list(self.waiting.copy().values())
        if not headers or time.monotonic() - self._since < self.timeout:
            return
        frame = sys._current_frames().get(threads[self._running].ident or 0)
        files = [f.f_code.co_filename for f, _ in traceback.walk_stack(frame)] if frame else []
        if not any(file.endswith("bdb.py") or "pydevd" in file for file in files):
            raise timed_out([self._running], self.timeout, headers[0])
        self._since = time.monotonic()  # paused in a debugger

    def _cancel(self, threads: list[threading.Thread]) -> None:
        self.cancelled = True
        running = threads[self._running]
        if running.is_alive() and self._running not in self.left:  # it may be far from its next collective
            ident = ctypes.c_ulong(running.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Cancelled))
        for gate in self._gates:
            gate.release()
