"""Runs jobs on simulated replicas."""

from __future__ import annotations

import itertools
import threading
from functools import partial
from typing import Any

from ..backends.simulator.channel import Simulation, SimulatorChannel
from ..backends.simulator.scheduler import Cancelled, Scheduler
from ..compat import start_no_daemons
from ..group import kept_on
from ..membership import resolve
from ..runtime import Channels, Ranks, Runtime, simulations, thread
from .job import REPLACED, Failure, Job, are_in_step, counts_after_error, how_it_ended, raise_first_cause

_numbers = itertools.count()


class Threads:
    """Simulated replicas. They last from one job to the next if they keep something on their group."""

    def __init__(self, size: int, timeout: float) -> None:
        self._size, self._timeout = size, timeout
        self._kept: tuple[Simulation, list[Runtime]] | None = None
        self._copies: list[Any] = []
        self._running: list[Runtime] = []

    def run(self, job: Job) -> list[Any]:
        """Every replica's result."""
        from .copying import Copies, dump_for_threads  # these import cloudpickle, which is slow
        from .pickling import give_names

        data, pickler = dump_for_threads(job)
        if self._kept is None:
            self.close()
            self._copies = [Copies(f"replica{rank}_{next(_numbers)}") for rank in range(self._size)]
        copies = self._copies
        (simulation, runtimes), self._kept = self._kept or self._start(), None
        simulation.scheduler = Scheduler(self._size, self._timeout, lambda rank: copies[rank].take_turn(self._size))
        results: list[Any] = [None] * self._size
        failures: list[Failure] = []
        after_error: list[dict[str, int]] = [{}] * self._size

        def main(rank: int) -> str:
            thread.runtime, how = runtimes[rank], how_it_ended(None)
            start_no_daemons(threading.current_thread())
            try:
                results[rank] = copies[rank].load(data, pickler).run(resolve(self._size))
            except Cancelled:
                raise
            except BaseException as error:
                failures.append(Failure(rank, copies[rank].error_for_caller(error)))
                how, after_error[rank] = how_it_ended(error), counts_after_error(error, runtimes[rank])
            simulation.leave(rank, how)
            return how

        simulations.append(simulation)
        self._running = runtimes
        try:
            simulation.scheduler.run(main)
        finally:
            simulations.remove(simulation)
            self._running = []
            give_names(pickler.named)
            for each in copies:
                each.end_job()
        keeps = any(kept_on(runtime.groups[self._size]) for runtime in runtimes if self._size in runtime.groups)
        calls = [{**runtime.calls(), **more} for runtime, more in zip(runtimes, after_error)]
        if keeps and len(failures) in (0, self._size) and are_in_step(calls):
            self._kept = simulation, runtimes
        if failures:
            raise_first_cause(failures, REPLACED if keeps and self._kept is None else "")
        return [own.result_for_caller(result) for own, result in zip(copies, results)]

    def is_calling(self) -> bool:
        """Whether the calling thread is one of these replicas."""
        return thread.runtime in self._running

    def close(self) -> None:
        """Drop what the replicas keep."""
        self._kept = None
        while self._copies:
            self._copies.pop().drop()

    def _start(self) -> tuple[Simulation, list[Runtime]]:
        simulation, size = Simulation(), self._size

        def connect(rank: int, ranks: Ranks) -> Channels | None:
            return (SimulatorChannel(simulation, ranks, ranks.index(rank)),) * 2 if rank in ranks else None

        return simulation, [Runtime(rank, size, partial(connect, rank), recorders=[]) for rank in range(size)]
