"""What a replica is asked to do, and how its outcome reaches the caller."""

from __future__ import annotations

import random
from typing import Any, Callable, Iterable, NamedTuple, NoReturn, Sequence
from weakref import WeakKeyDictionary

import numpy
import torch

from ..backends.gpus import finish_gpu_work
from ..backends.simulator.scheduler import Globals
from ..errors import ReplicaLostError, ReplicaTimeoutError
from ..group import Group, kept_on
from ..runtime import Runtime

CANNOT_GO_ON = {"the replica": -1}  # as the count of a broken channel, it puts the replicas out of step
REPLACED = (
    "\nThe replicas did not all stop at the same point, so what they kept on their group is lost. The pool's next run "
    "gets fresh ones; set them up again"
)

# Where the last job left the generators of a replica that keeps something, and the seed that it was given.
_left_off: WeakKeyDictionary[Group, tuple[int, Globals]] = WeakKeyDictionary()


class Job(NamedTuple):
    """`fn(group, *args)`, with the caller's seed and default dtype."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    seed: int
    dtype: torch.dtype

    def run(self, group: Group) -> Any:
        """Call `fn`. A replica that keeps a model goes on with its random numbers, or each step would repeat them.

        What a job that raises has drawn does not count, since the replicas may have come to different points.
        """
        seed, generators = _left_off.get(group, (None, None))
        if generators is not None and seed == self.seed:
            generators.restore()
        else:
            self._seed()
        torch.set_default_dtype(self.dtype)
        result = self.fn(group, *self.args)
        finish_gpu_work()  # or a late error would be lost, or blamed on the next job
        if kept_on(group):
            _left_off[group] = self.seed, Globals()
        else:
            _left_off.pop(group, None)
        return result

    def _seed(self) -> None:
        # Not torch.manual_seed, which would also queue seeds for devices that start later in the caller.
        torch.default_generator.manual_seed(self.seed)
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(self.seed)
        random.seed(self.seed)
        numpy.random.seed(self.seed % 2**32)


class Failure(NamedTuple):
    """An exception that left a replica. `trace` is its traceback as text, if the object has lost it."""

    rank: int
    error: BaseException
    trace: str = ""


class ReplicaTraceback(Exception):
    """Shown above a replica's exception, to say where it was raised."""


def how_it_ended(error: BaseException | None) -> str:
    """Completes 'replica 1 ...' for the errors of the replicas that wait for it."""
    return "returned" if error is None else f"raised {error!r:.200}"


def counts_after_error(error: BaseException, runtime: Runtime) -> dict[str, int]:
    """What to add to `Runtime.calls()` when a job raises. If all raise and `are_in_step`, they can run another."""
    if not isinstance(error, Exception) or isinstance(error, ReplicaLostError):
        return CANNOT_GO_ON
    try:
        finish_gpu_work()
    except RuntimeError:  # after a device-side assert, a process cannot use its GPU again
        return CANNOT_GO_ON
    return {f"failed steps on {channel.key}": channel.failed_steps for channel in runtime.channels if channel.size > 1}


def are_in_step(replicas: Iterable[dict[str, int]]) -> bool:
    """From each replica's `Runtime.calls()`: whether they agree on every channel, and none is broken."""
    return all(len(seen) == 1 and min(seen) >= 0 for seen in _by_channel(replicas).values())


def uneven_channels(replicas: Iterable[dict[str, int]]) -> list[str]:
    """From each replica's `Runtime.calls()`: the channels on which they differ, without the broken ones."""
    return [key for key, seen in _by_channel(replicas).items() if len(seen) > 1 and min(seen) >= 0]


def _by_channel(replicas: Iterable[dict[str, int]]) -> dict[str, set[int]]:
    counts: dict[str, set[int]] = {}
    for calls in replicas:
        for key, count in calls.items():
            counts.setdefault(key, set()).add(count)
    return counts


def _steps_from_cause(failure: Failure) -> int:
    if not isinstance(failure.error, ReplicaLostError):
        return 0
    # A timeout or a death, which leaves no trace, makes the others raise too, and their replies may come first.
    return 1 if isinstance(failure.error, ReplicaTimeoutError) or not failure.trace else 2


def raise_first_cause(failures: Sequence[Failure], note: str) -> NoReturn:
    """Raise the earliest failure that is not just the result of another, with its replica and the `note`."""
    rank, error, trace = min(failures, key=_steps_from_cause)
    if isinstance(error, SystemExit):
        raise ReplicaLostError(f"replica {rank} called sys.exit({error.code!r}); return instead{note}") from error
    named = len(error.args) == 1 and error.args[0] == str(error)
    if named:
        error.args = (f"{error} (on replica {rank}){note}",)
    if trace or not named:
        origin = ReplicaTraceback(f"raised on replica {rank}\n{trace}".rstrip() + ("" if named else note))
        origin.__cause__ = error.__cause__
        raise error from origin
    raise error
