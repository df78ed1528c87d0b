"""Runs a job on simulated replicas."""

from __future__ import annotations

from typing import Any

from ..backends.simulator.channel import Simulation, SimulatorChannel
from ..backends.simulator.scheduler import Cancelled
from ..membership import resolve
from ..runtime import Channels, Ranks, Runtime, simulations, thread
from .copying import Copier
from .job import Failure, Job, how_it_ended, raise_first_cause


def simulate(job: Job, size: int, timeout: float) -> list[Any]:
    """Every replica's result."""
    simulation, copier = Simulation(size, timeout), Copier(job.fn, job.args)
    results: list[Any] = [None] * size
    failures: list[Failure] = []

    def main(rank: int) -> str:
        def connect(ranks: Ranks) -> Channels | None:
            return (SimulatorChannel(simulation, ranks, ranks.index(rank)),) * 2 if rank in ranks else None

        thread.runtime = Runtime(rank, size, connect, recorders=[])
        how = how_it_ended(None)
        try:
            fn, args = copier()
            job.prepare()
            results[rank] = fn(resolve(size), *args)
        except Cancelled:
            raise
        except BaseException as error:
            failures.append(Failure(rank, error))
            how = how_it_ended(error)
        simulation.leave(rank, how)
        return how

    simulations.append(simulation)
    try:
        simulation.scheduler.run(main)
    finally:
        simulations.remove(simulation)
    if failures:
        raise_first_cause(failures)
    return results
