"""Shapes and dtypes, and how a tensor is cut into one part for each member of a group."""

from __future__ import annotations

from functools import lru_cache, wraps
from typing import Any, Callable, NamedTuple, Sequence, Tuple, TypeVar, cast

import torch
from torch import Tensor

from .errors import ShardIndexError, ShardValueError, check_int

F = TypeVar("F", bound=Callable[..., Any])
Shape = Tuple[int, ...]
Range = Tuple[int, int]  # a start and a length
Box = Tuple[Tuple[int, int], ...]  # a start and a stop for each dim

# The dtypes in which narrow floats are added.
WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


class Cut(NamedTuple):
    """How a tensor is made of one part per member: stacked if `dim` is None, in equal parts if `sizes` is.

    An all-to-all may instead give `boxes`: where each member's part lies in the whole. No two overlap.
    The collectives of `windows.py` give `starts`: where each part begins along `dim`. Those parts may overlap, and
    reach beyond the ends, where there are zeros unless they `wrap`.
    """

    dim: int | None = None
    sizes: Shape | None = None
    boxes: tuple[Box, ...] = ()
    starts: Shape = ()
    wrap: bool = False

    def parts(self, whole: Tensor) -> Sequence[Tensor]:
        """Views of the parts. Needs a cut that `split_shape` or `join_shape` has completed."""
        if self.dim is None:
            return whole.unbind(0)
        assert self.sizes is not None
        return whole.split_with_sizes(self.sizes, self.dim)


@lru_cache(maxsize=None)
def itemsize(dtype: torch.dtype) -> int:
    """The bytes of one element."""
    return torch.empty(0, dtype=dtype, device="cpu").element_size()


def by_sizes(plan: F) -> F:
    """Remember the results of a function of sizes, unless those are a compiled graph's symbols."""
    remembered = lru_cache(maxsize=4096)(plan)

    @wraps(plan)
    def wrapper(*args: Any) -> Any:
        try:
            return remembered(*args)
        except TypeError:  # a symbol has no hash
            return plan(*args)

    return cast(F, wrapper)


def dtype_name(dtype: torch.dtype) -> str:
    """'float32' for `torch.float32`."""
    return str(dtype)[len("torch.") :]


def with_extent(shape: Sequence[int], dim: int, extent: int) -> Shape:
    """`shape` with another size along `dim`."""
    resized = list(shape)
    resized[dim] = extent
    return tuple(resized)


def extents(box: Box) -> Shape:
    """The shape of the block in `box`."""
    return tuple(stop - start for start, stop in box)


def slices(box: Box) -> tuple[slice, ...]:
    """The index of the block in `box`."""
    return tuple(slice(*span) for span in box)


def host_bytes(x: Tensor) -> memoryview:
    """A copy of a dense tensor's values, in order, for a checksum."""
    values = torch.empty(x.numel(), dtype=x.dtype, device="cpu").copy_(x.detach().flatten())
    return values.view(torch.uint8).numpy().data if len(values) else memoryview(b"")


def check_dim(dim: int, shape: Sequence[int]) -> int:
    """`dim` counted from the front."""
    dim = check_int("dim", dim)
    if not -len(shape) <= dim < len(shape):
        way_out = f"use {-len(shape)} to {len(shape) - 1}" if shape else "a 0-d tensor has no dims"
        raise ShardIndexError(f"dim {dim!r} is out of range for shape {tuple(shape)}; {way_out}")
    return dim % len(shape)


def _check_sizes(cut: Cut, members: int) -> None:
    if cut.sizes is None:
        return
    if cut.dim is None:
        raise ShardValueError(f"sizes={cut.sizes} needs the dim that they measure; pass dim=")
    if len(cut.sizes) != members or min(cut.sizes) < 0:
        raise ShardValueError(f"sizes={cut.sizes} must give each of the {members} replicas a size, 0 or more")


def split_shape(shape: Shape, cut: Cut, members: int) -> tuple[Cut, list[Shape]]:
    """Check that `cut` divides a tensor of `shape`. Returns the completed cut and the parts' shapes."""
    _check_sizes(cut, members)
    if cut.dim is None:
        if shape[:1] != (members,):
            raise ShardValueError(
                f"shape {shape} must start with the number of replicas, {members}; to split an existing dim, pass dim="
            )
        return cut, [shape[1:]] * members
    dim = check_dim(cut.dim, shape)
    if cut.sizes is None and shape[dim] % members:
        raise ShardValueError(
            f"cannot split dim {dim} of shape {shape} equally over {members} replicas; pad it to "
            f"{shape[dim] + -shape[dim] % members}, or use uneven shards (sizes=, ShardTensor)"
        )
    sizes = cut.sizes or (shape[dim] // members,) * members
    if sum(sizes) != shape[dim]:
        raise ShardValueError(f"sizes={sizes} add up to {sum(sizes)}, not to dim {dim} of shape {shape}")
    return Cut(dim, sizes), [with_extent(shape, dim, size) for size in sizes]


def join_shape(shape: Shape, cut: Cut, members: int, rank: int) -> tuple[Cut, list[Shape], Shape]:
    """Check that `shape` is part `rank` of `cut`. Returns the completed cut, all parts and the whole."""
    _check_sizes(cut, members)
    if cut.dim is None:
        return cut, [shape] * members, (members, *shape)
    dim = check_dim(cut.dim, shape)
    sizes = cut.sizes or (shape[dim],) * members
    if sizes[rank] != shape[dim]:
        raise ShardValueError(
            f"sizes={sizes} gives position {rank} a size of {sizes[rank]} along dim {dim}, but its tensor "
            f"has shape {shape}; pass every replica's true size"
        )
    return Cut(dim, sizes), [with_extent(shape, dim, s) for s in sizes], with_extent(shape, dim, sum(sizes))
