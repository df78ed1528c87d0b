"""What one mesh axis does to a tensor: splits it, repeats it, or holds the terms of its sum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

from ..collectives.cuts import Cut
from ..collectives.errors import ShardTypeError, ShardValueError, check_int, check_sizes
from ..collectives.pairs import Collective


class Placement:
    """The base of `Shard`, `Replicate` and `Partial`."""

    def is_shard(self, dim: int | None = None) -> bool:
        """Whether this is a `Shard`; with `dim`, of that dim."""
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicate(self) -> bool:
        """Whether this is `Replicate()`."""
        return isinstance(self, Replicate)

    def is_partial(self) -> bool:
        """Whether this is `Partial()`."""
        return isinstance(self, Partial)


@dataclass(frozen=True, init=False)
class Shard(Placement):
    """Split `dim` over the axis: as `torch.chunk` does, or in the given `sizes`, which may be 0.

    If earlier axes split the same dim, this splits each of their blocks. `sizes` may then list all the
    resulting blocks in order.
    """

    dim: int
    sizes: tuple[int, ...] | None = None

    def __init__(self, dim: int, sizes: Sequence[int] | None = None) -> None:
        object.__setattr__(self, "sizes", check_sizes("Shard's sizes", sizes))
        object.__setattr__(self, "dim", check_int("Shard's dim", dim))

    def __repr__(self) -> str:
        return f"Shard({self.dim})" if self.sizes is None else f"Shard({self.dim}, sizes={self.sizes})"

    def __str__(self) -> str:
        return f"S({self.dim})" if self.sizes is None else f"S({self.dim}, {list(self.sizes)})"


@dataclass(frozen=True)
class Replicate(Placement):
    """Every member of the axis holds the same values."""

    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True)
class Partial(Placement):
    """The tensor is the sum of what the members of the axis hold."""

    def __str__(self) -> str:
        return "P"


def as_placement(value: Any) -> Placement:
    """One of our placements, from ours or torch's."""
    if isinstance(value, (Shard, Replicate, Partial)):
        return value
    kind = type(value).__name__ if type(value).__module__.startswith("torch.") else None
    if kind == "Shard":
        return Shard(value.dim)
    if kind == "Replicate":
        return Replicate()
    if kind in ("Partial", "_Partial") and str(value.reduce_op).lower().endswith("sum"):
        return Partial()
    if kind is not None and hasattr(value, "is_shard"):
        raise ShardValueError(f"{value!r} has no counterpart here; redistribute to Shard or Replicate first")
    raise ShardTypeError(f"a placement must be Shard(dim), Replicate() or Partial(), got {value!r}")


# The collective from one kind of placement to another. Moves run in this order, so that transfers find a block small.
MOVES = {
    "RS": "slice",
    "PS": "reduce_scatter",
    "SS": "all_to_all",
    "PR": "all_reduce",
    "RP": "to_partial",
    "SR": "unshard",
    "SP": "pad",
}


def kind_of_move(old: Placement, new: Placement) -> str:
    """The key in `MOVES`, such as "PR" from `Partial()` to `Replicate()`."""
    return str(old)[0] + str(new)[0]


def move(old: Placement, new: Placement) -> Collective:
    """The collective from `old` to `new` along one mesh axis. A `Shard` without sizes is in equal parts."""
    name = MOVES[kind_of_move(old, new)]
    split, join = (Cut(p.dim, p.sizes) if isinstance(p, Shard) else None for p in (new, old))
    return Collective(name, split, join, 0 if name == "to_partial" else None)


# The two default roundings: a tensor and a vocabulary split as DTensor does, and a layer's features evenly.


def chunk_sizes(extent: int, parts: int) -> tuple[int, ...]:
    """The sizes that `torch.chunk` gives, with zeros for the parts that it leaves out: 7 over 3 is 3, 3, 1."""
    size = -(-extent // parts)
    return tuple(max(0, min(size, extent - part * size)) for part in range(parts))


def even_sizes(extent: int, parts: int, unit: int = 1) -> tuple[int, ...]:
    """Whole units, as evenly as possible and the larger parts first: 7 over 3 is 3, 2, 2."""
    return tuple((extent // unit + parts - 1 - part) // parts * unit for part in range(parts))
