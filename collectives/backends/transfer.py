"""What one collective moves, worked out from shapes alone.

Every collective is one exchange. A member sends its whole input to everyone, or one part to each; it then
joins the parts that it received, or reduces them. A back end only has to deliver the parts.
"""

from __future__ import annotations

import math
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, Callable, Iterator, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from ..errors import ShardIndexError, ShardTypeError, ShardValueError, check_int

Shape = Tuple[int, ...]
Box = Tuple[Tuple[int, int], ...]  # a start and a stop for each dim

# The dtypes in which narrow floats are added.
WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


class Cut(NamedTuple):
    """How a tensor is made of one part per member: stacked if `dim` is None, in equal parts if `sizes` is."""

    dim: int | None = None
    sizes: Shape | None = None

    def parts(self, whole: Tensor) -> Sequence[Tensor]:
        """Views of the parts. Needs a cut that `split_shape` or `join_shape` has completed."""
        if self.dim is None:
            return whole.unbind(0)
        assert self.sizes is not None
        return whole.split_with_sizes(self.sizes, self.dim)


class Blocks(NamedTuple):
    """Where each member's block lies in a whole tensor. No two overlap."""

    boxes: tuple[Box, ...]


@lru_cache(maxsize=None)
def itemsize(dtype: torch.dtype) -> int:
    """The bytes of one element."""
    return torch.empty(0, dtype=dtype, device="cpu").element_size()


def dtype_name(dtype: torch.dtype) -> str:
    """'float32' for `torch.float32`."""
    return str(dtype)[len("torch.") :]


def with_extent(shape: Sequence[int], dim: int, extent: int) -> Shape:
    """`shape` with another size along `dim`."""
    resized = list(shape)
    resized[dim] = extent
    return tuple(resized)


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


class Transfer:
    """One collective as member `rank` of `members` sees it. `header` is equal on members that agree.

    `split` cuts the input into a part per receiver, `join` builds the output from a part per sender, and
    `reduce` ("sum" or "max") replaces the joining. With `src`, that member alone sends.
    """

    def __init__(
        self,
        op: str,
        shape: Shape,
        dtype: torch.dtype,
        members: int,
        rank: int,
        split: Cut | None = None,
        join: Cut | None = None,
        reduce: str | None = None,
        src: int | None = None,
    ) -> None:
        self.op, self.dtype, self.members, self.rank, self.reduce = op, dtype, members, rank, reduce
        self.itemsize = itemsize(dtype)
        self.senders = range(members) if src is None else range(src, src + 1)
        self.inputs = self.outputs = [tuple(shape)] * members  # every member's shapes
        self.split, self.join = split, join
        self._resolve_cuts(tuple(shape))
        self.shape = self.outputs[rank]

        text = f"{op}{' (max)' * (reduce == 'max')} of {dtype_name(dtype)} {self.inputs[0]}"
        for verb, cut in (("split", self.split), ("joined", self.join)):
            if cut is not None and cut.dim is not None:
                text += f", {verb} along dim {cut.dim} in sizes {cut.sizes}"
        self.header = text if src is None else f"{text} from position {src}"
        self.bytes = self._ring_elements() * self.itemsize

    def _resolve_cuts(self, shape: Shape) -> None:
        split, join, members, rank = self.split, self.join, self.members, self.rank
        if split is not None:
            self.split, self.outputs = split_shape(shape, split, members)
        if join is not None:
            self.join, parts, whole = join_shape(self.outputs[rank], join, members, rank)
            if self.split is None:
                self.inputs, self.outputs = parts, [whole] * members
                return
            dim, sizes = self.join
            assert dim is not None and sizes is not None
            self.outputs = [with_extent(part, dim, whole[dim]) for part in self.outputs]
            if dim != self.split.dim:
                self.inputs = [with_extent(shape, dim, size) for size in sizes]

    def _ring_elements(self) -> int:
        if self.op == "all_reduce":
            return 2 * (self.members - 1) * math.prod(self.shape) // self.members
        return sum(math.prod(self.part(peer, self.rank)) for peer in self.senders if peer != self.rank)

    def part(self, sender: int, receiver: int) -> Shape:
        """The shape of what `sender` sends to `receiver`."""
        if self.split is None:
            return self.inputs[sender] if sender in self.senders else (0,)
        dim, sizes = self.split
        if dim is None or sizes is None:
            return self.inputs[sender][1:]
        return with_extent(self.inputs[sender], dim, sizes[receiver])

    def outgoing(self, x: Tensor, sender: int) -> Sequence[Tensor]:
        """For each receiver, the view of `sender`'s input `x` that it gets."""
        if self.split is None:
            return [x] * self.members
        return self.split.parts(x)

    def incoming(self, out: Tensor) -> Sequence[Tensor]:
        """For each of `senders`, the view of this member's output that it fills. Not for reductions."""
        if self.join is None:
            return [out]
        return self.join.parts(out)

    def combine(self, parts: Sequence[Tensor], out: Tensor) -> Tensor:
        """Fill `out` from the parts that `senders` sent. `out=` also keeps autocast away."""
        if self.reduce is not None:
            return reduce_parts(self.reduce, parts, out)
        if self.join is None:
            return out.copy_(parts[0])
        if self.join.dim is None:
            return torch.stack(list(parts), out=out)
        return torch.cat(list(parts), self.join.dim, out=out)

    def combiner(self, parts: Sequence[Tensor]) -> Callable[[], Tensor]:
        """A function that combines `parts` into a new tensor: in one torch call, where that is safe."""
        if self.reduce == "sum" and len(parts) == 2:
            return partial(torch.add, *parts)
        # Under autocast these two refuse narrow floats.
        if self.join is not None and (self.itemsize > 2 or not self.dtype.is_floating_point):
            dim = self.join.dim
            return partial(torch.stack, list(parts)) if dim is None else partial(torch.cat, list(parts), dim)
        return lambda: self.combine(parts, parts[0].new_empty(self.shape))


class BlockTransfer(Transfer):
    """An all-to-all from any blocks of a tensor to any others: each pair of members trades their overlap."""

    def __init__(self, shape: Shape, dtype: torch.dtype, rank: int, new: Blocks, old: Blocks) -> None:
        self._old, self._new = old.boxes, new.boxes
        if extents(self._old[rank]) != tuple(shape):
            raise ShardValueError(f"this replica's block must have shape {extents(self._old[rank])}; do not resize it")
        super().__init__("all_to_all", shape, dtype, len(self._old), rank)
        self.split = Cut()  # tells the back ends that parts differ by receiver
        self.inputs, self.outputs = list(map(extents, self._old)), list(map(extents, self._new))
        self.shape = self.outputs[rank]
        self.header = f"all_to_all of {dtype_name(dtype)} blocks {self._old} to {self._new}"

    def part(self, sender: int, receiver: int) -> Shape:
        return extents(_overlap(self._old[sender], self._new[receiver]))

    def outgoing(self, x: Tensor, sender: int) -> Sequence[Tensor]:
        return _views(x, self._old[sender], self._new)

    def incoming(self, out: Tensor) -> Sequence[Tensor]:
        return _views(out, self._new[self.rank], self._old)

    def combine(self, parts: Sequence[Tensor], out: Tensor) -> Tensor:
        for view, part in zip(self.incoming(out), parts):
            view.copy_(part)
        return out


def extents(box: Box) -> Shape:
    """The shape of the block in `box`."""
    return tuple(stop - start for start, stop in box)


def _overlap(own: Box, other: Box) -> Box:
    """The part of `own` that lies in `other`, counted from `own`'s corner."""
    return tuple((min(max(c, a), b) - a, min(max(d, a), b) - a) for (a, b), (c, d) in zip(own, other))


def _views(block: Tensor, own: Box, others: Sequence[Box]) -> list[Tensor]:
    return [block[tuple(slice(*span) for span in _overlap(own, other))] for other in others]


def _as_blocks(shape: Shape, split: Cut, join: Cut, members: int, rank: int) -> Iterator[Blocks]:
    """The new and the old blocks of an all-to-all that only changes the sizes along one dim."""
    join, _, whole = join_shape(shape, join, members, rank)
    for dim, sizes in (split_shape(whole, split, members)[0], join):
        assert sizes is not None
        spans = [(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes))]
        yield Blocks(tuple(tuple(span if d == dim else (0, n) for d, n in enumerate(whole)) for span in spans))


def reduce_parts(how: str, parts: Sequence[Tensor], out: Tensor) -> Tensor:
    """Reduce in member order, narrow floats in float32. Back ends that use this give the same bits."""
    if len(parts) == 1:
        return out.copy_(parts[0])
    step = torch.add if how == "sum" else torch.maximum
    wide = WIDER.get(out.dtype) if len(parts) > 2 else None  # one addition rounds once anyway
    total = step(parts[0], parts[1], out=out) if wide is None else step(parts[0].to(wide), parts[1])
    for part in parts[2:]:
        step(total, part, out=total)
    return out if wide is None else out.copy_(total)


@lru_cache(maxsize=None)
def _can_reduce(how: str, dtype: torch.dtype) -> bool:
    sample = torch.empty(1, dtype=dtype, device="cpu")
    try:
        reduce_parts(how, [sample, sample], torch.empty_like(sample))
    except RuntimeError:
        return False
    return True


@lru_cache(maxsize=4096)
def plan_transfer(
    op: str, shape: Shape, dtype: torch.dtype, members: int, rank: int, args: tuple[Any, ...] | int | str
) -> Transfer:
    """Check a call and describe it. `args` is the op's cuts or blocks, its reduction or its source."""
    if isinstance(args, int):
        return Transfer(op, shape, dtype, members, rank, src=args)
    how = args if isinstance(args, str) else "sum" if op == "reduce_scatter" else None
    if how is not None and not _can_reduce(how, dtype):
        raise ShardTypeError(f"torch cannot take the {how} of {dtype} tensors; cast them to float32 first")
    if isinstance(args, str):
        return Transfer(op, shape, dtype, members, rank, reduce=how)
    if isinstance(args[0], Blocks):
        return BlockTransfer(shape, dtype, rank, *args)
    if op == "all_to_all" and all(cut.sizes for cut in args) and len({check_dim(cut.dim, shape) for cut in args}) == 1:
        return BlockTransfer(shape, dtype, rank, *_as_blocks(shape, args[0], args[1], members, rank))
    split = None if op == "all_gather" else args[0]
    return Transfer(op, shape, dtype, members, rank, split, None if how else args[-1], how)
