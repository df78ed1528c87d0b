"""Runs a job on simulated replicas."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from typing import Any

import torch

from ..backends.scheduler import Cancelled
from ..backends.simulator import Simulation, SimulatorChannel
from ..errors import ShardTypeError
from ..group import resolve
from ..runtime import Channels, Ranks, Runtime, thread
from .job import Failure, Job, how_it_ended, raise_first_cause


def simulate(job: Job, size: int, timeout: float) -> list[Any]:
    """Every replica's result."""
    simulation = Simulation(size, timeout)
    results: list[Any] = [None] * size
    failures: list[Failure] = []

    def main(rank: int) -> str:
        def connect(ranks: Ranks) -> Channels | None:
            return (SimulatorChannel(simulation, ranks, ranks.index(rank)),) * 2 if rank in ranks else None

        thread.runtime = Runtime(rank, size, connect, recorders=[])
        how = how_it_ended(None)
        try:
            copies: dict[int, Any] = {}
            args, fn = _copy_args(job.args, copies), _with_own_models(job.fn, copies)
            job.prepare()
            results[rank] = fn(resolve(size), *args)
        except Cancelled:
            raise
        except BaseException as error:
            failures.append(Failure(rank, error))
            how = how_it_ended(error)
        simulation.leave(rank, how)
        return how

    simulation.scheduler.run(main)
    if failures:
        raise_first_cause(failures)
    return results


def _copy_args(args: tuple[Any, ...], copies: dict[int, Any]) -> tuple[Any, ...]:
    try:
        try:
            return copy.deepcopy(args, copies)
        except RuntimeError:  # deepcopy refuses the results of differentiable ops, which processes accept
            from .pickling import dumps, loads

            pickled: tuple[Any, ...] = loads(dumps(args))
            return pickled
    except TypeError as error:
        raise ShardTypeError(f"cannot copy the arguments for each replica ({error}); make them in fn") from error


def _is_trainable(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.requires_grad and value.is_leaf
    return isinstance(value, (torch.nn.Module, torch.optim.Optimizer))


def _with_own_models(fn: Any, copies: dict[int, Any]) -> Any:
    """`fn` with copies of the modules, optimizers and leaves that it names, as a process would have.

    Shared, they would collect every replica's gradients. Anything else that `fn` captures stays shared.
    """

    def own(value: Any) -> Any:
        return copy.deepcopy(value, copies) if _is_trainable(value) else value

    if isinstance(fn, functools.partial):
        keywords = {name: own(value) for name, value in fn.keywords.items()}
        return functools.partial(_with_own_models(fn.func, copies), *map(own, fn.args), **keywords)
    if not isinstance(fn, types.FunctionType):
        return own(fn)

    def own_cell(cell: Any) -> Any:
        try:
            return types.CellType(own(cell.cell_contents)) if _is_trainable(cell.cell_contents) else cell
        except ValueError:  # not assigned yet
            return cell

    scope = fn.__globals__
    models = {name: own(scope[name]) for name in _global_names(fn.__code__) if _is_trainable(scope.get(name))}
    clone = types.FunctionType(
        fn.__code__,
        {**scope, **models} if models else scope,
        fn.__name__,
        fn.__defaults__ and tuple(map(own, fn.__defaults__)),
        fn.__closure__ and tuple(map(own_cell, fn.__closure__)),
    )
    clone.__kwdefaults__ = fn.__kwdefaults__
    return clone


def _global_names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_global_names(inner) for inner in code.co_consts if inspect.iscode(inner)))
