"""The errors that the package raises."""

from __future__ import annotations

import reprlib
from itertools import islice
from typing import Iterable, TypeVar

T = TypeVar("T")

MAX_REPLICAS = 1 << 16  # in a mesh or a group
MAX_DIMS = 1024  # of a tensor


class ShardError(RuntimeError):
    """The base of every error that this package raises."""


class ShardValueError(ShardError, ValueError):
    """An argument has a value that cannot work."""


class ShardTypeError(ShardError, TypeError):
    """An argument has a type or dtype that cannot work."""


class ShardIndexError(ShardValueError, IndexError):
    """A dim, token id or class is out of range."""


class ReplicaMismatchError(ShardValueError):
    """Replicas called a collective with different operations, shapes or dtypes. The group stays usable."""


class ReplicaLostError(ShardError):
    """A replica that a collective needs has raised, returned or died. The group is no longer usable."""


class ReplicaTimeoutError(ReplicaLostError):
    """A live replica did not reach a collective within the timeout."""


def name_replicas(ranks: Iterable[int]) -> str:
    """'replica 1' or 'replicas 0, 2'."""
    names = [str(rank) for rank in ranks]
    return f"replica{'s' * (len(names) != 1)} {', '.join(names)}"


def mismatch(ranks: Iterable[int], sides: Iterable[str]) -> ReplicaMismatchError:
    """The error that shows what each replica asked for."""
    by_side: dict[str, list[int]] = {}
    for rank, side in zip(ranks, sides):
        by_side.setdefault(side, []).append(rank)
    lines = "".join(f"\n  {name_replicas(who)}: {side}" for side, who in by_side.items())
    return ReplicaMismatchError(
        f"the replicas disagree:{lines}\nEvery member of a group must make the same calls in the same order, "
        "with the same shapes and dtypes; for uneven parts, give their sizes."
    )


def check_int(name: str, value: object) -> int:
    """`value` as an int, if it is any kind of integer."""
    if type(value) is int:  # a compiled graph's symbol too, which Dynamo cannot ask for attributes
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ShardTypeError(f"{name} must be an int, got {value!r}")
    return int(value.__index__())


def check_count(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, if it is at least `least`."""
    count = check_int(name, value)
    if count < least:
        raise ShardValueError(f"{name} must be at least {least}, got {count}")
    return count


def check_length(name: str, values: Iterable[T], most: int) -> tuple[T, ...]:
    """`values` as a tuple, if there are at most `most`. It reads no further, so they may be endless."""
    listed = tuple(islice(values, most + 1))
    if len(listed) > most:
        raise ShardValueError(f"{name} may have at most {most} entries, got more in {reprlib.repr(values)}")
    return listed


def check_sizes(name: str, sizes: Iterable[int] | None) -> tuple[int, ...] | None:
    """Uneven shards' `sizes` as a tuple of ints, if they are given."""
    if sizes is None:
        return None
    if not hasattr(sizes, "__iter__"):
        raise ShardTypeError(f"{name} must list one size for each replica, got {sizes!r}")
    return tuple(check_count("each of sizes", size, 0) for size in check_length(name, sizes, MAX_REPLICAS))
