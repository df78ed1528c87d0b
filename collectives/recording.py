"""Lists and times the collectives that a block of code runs."""

from __future__ import annotations

import time
from contextlib import contextmanager, nullcontext
from typing import Iterator, NamedTuple

from torch.autograd.profiler import record_function

from .compat import is_profiling
from .runtime import recorders


class _Traffic(NamedTuple):
    op: str
    bytes: int


class Call(_Traffic):
    """One collective: its `op`, and the `bytes` that this replica would receive in a ring.

    `seconds` is how long this replica was held up in it. That is no part of the tuple, so equal calls compare equal.
    """

    seconds = 0.0


def log(op: str, received: int) -> Call:
    """Add a call to every open record."""
    call = Call(op, received)
    for calls in recorders():
        calls.append(call)
    return call


@contextmanager
def timing(call: Call) -> Iterator[None]:
    """Count this block as time spent in `call`, and show it in torch's profiler."""
    start = time.perf_counter()
    try:
        with record_function(f"poptorch_shard::{call.op}") if is_profiling() else nullcontext():
            yield
    finally:
        call.seconds += time.perf_counter() - start


@contextmanager
def record() -> Iterator[list[Call]]:
    """Collect this replica's calls, forward and backward. Blocks may nest.

    `op` is all_gather, all_reduce, reduce_scatter, all_to_all, broadcast, shift or halo. Each also has its `seconds`.

    >>> def count(group):
    ...     with ps.collectives.record() as calls:
    ...         ps.collectives.all_gather_cross_replica(torch.ones(5), group)
    ...     return calls
    >>> ps.run_replicas(count, 3)[0]
    [Call(op='all_gather', bytes=40)]
    """
    calls: list[Call] = []
    open_records = recorders()
    open_records.append(calls)
    try:
        yield calls
    finally:
        open_records[:] = [other for other in open_records if other is not calls]
