"""Lists the collectives that a block of code runs."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator, NamedTuple

from .runtime import recorders


class Call(NamedTuple):
    """One collective: its `op`, and the `bytes` that this replica would receive in a ring."""

    op: str
    bytes: int


def log(op: str, received: int) -> None:
    """Add a call to every open record."""
    for calls in recorders():
        calls.append(Call(op, received))


@contextmanager
def record() -> Iterator[list[Call]]:
    """Collect this replica's calls, forward and backward. Blocks may nest.

    `op` is all_gather, all_reduce, reduce_scatter, all_to_all or broadcast.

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
