"""What one collective moves, worked out from shapes alone.

Every collective is one exchange. A member sends its whole input to everyone, or one part to each; it then
joins the parts that it received, or reduces them. A back end only has to deliver the parts.

A reduce-scatter of (5, 4) along dim 0 in sizes (3, 2), as member 1 of 2 sees it:

    outgoing(x, 1)   [3, 4] for member 0, and [2, 4] for itself
    part(0, 1)       (2, 4), which member 0 sends to it
    combine(parts)   [2, 4] + [2, 4] -> [2, 4]
"""

from __future__ import annotations

import math
from functools import lru_cache, partial
from itertools import accumulate
from typing import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .. import cuts
from ..cuts import Box, Cut, Shape, extents, join_shape, split_shape, with_extent
from ..errors import ShardTypeError, ShardValueError
from ..pairs import PAIRS, Collective
from ..windows import Piece, rows_read

_STEPS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    # Only torch's process groups ask for these.
    "min": torch.minimum,
    "product": torch.mul,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


class Transfer:
    """One collective as member `rank` of `members` sees it. `header` is equal on members that agree."""

    def __init__(self, collective: Collective, shape: Shape, dtype: torch.dtype, members: int, rank: int) -> None:
        name, self.split, self.join, src = collective
        self.call = collective, shape, dtype
        self.op, self.reduce = PAIRS[name].op, PAIRS[name].reduce  # a reduction replaces the joining
        self.dtype, self.members, self.rank = dtype, members, rank
        self.itemsize = cuts.itemsize(dtype)
        self.senders = range(members) if src is None else range(src, src + 1)
        self.inputs = self.outputs = [tuple(shape)] * members  # every member's shapes
        self._resolve_cuts(tuple(shape))
        self.shape = self.outputs[rank]

        text = f"{self.op}{' (max)' * (self.reduce == 'max')} of {cuts.dtype_name(dtype)} {self.inputs[0]}"
        for verb, cut in (("split", self.split), ("joined", self.join)):
            if cut is not None and cut.dim is not None:
                text += f", {verb} along dim {cut.dim} in sizes {cut.sizes}"
        self.header = text if src is None else f"{text} from position {src}"
        # The table's traffic is for equal parts. Only the all-reduce's is not just the parts that arrive.
        arriving = sum(math.prod(self.part(peer, rank)) for peer in self.senders if peer != rank)
        ring = PAIRS[name].traffic(math.prod(shape), members) if self.op == "all_reduce" else arriving
        self.bytes = ring * self.itemsize

    def _resolve_cuts(self, shape: Shape) -> None:
        split, join, members, rank = self.split, self.join, self.members, self.rank
        if split is not None:
            self.split, self.outputs = split_shape(shape, split, members)  # [whole] -> [own part]
        if join is not None:
            self.join, parts, whole = join_shape(self.outputs[rank], join, members, rank)
            if self.split is None:
                self.inputs, self.outputs = parts, [whole] * members
                return
            dim, sizes = self.join[:2]
            assert dim is not None and sizes is not None
            self.outputs = [with_extent(part, dim, whole[dim]) for part in self.outputs]
            if dim != self.split.dim:
                self.inputs = [with_extent(shape, dim, size) for size in sizes]

    def part(self, sender: int, receiver: int) -> Shape:
        """The shape of what `sender` sends to `receiver`."""
        if self.split is None:
            return self.inputs[sender] if sender in self.senders else (0,)
        dim, sizes = self.split[:2]
        if dim is None or sizes is None:
            return self.inputs[sender][1:]
        return with_extent(self.inputs[sender], dim, sizes[receiver])

    def outgoing(self, x: Tensor, sender: int) -> Sequence[Tensor]:
        """For each receiver, the view of `sender`'s input `x` that it gets."""
        return [x] * self.members if self.split is None else self.split.parts(x)

    def incoming(self, out: Tensor) -> Sequence[Tensor]:
        """For each of `senders`, the view of this member's output that it fills. Not for reductions."""
        return [out] if self.join is None else self.join.parts(out)

    def combine(self, parts: Sequence[Tensor], out: Tensor) -> Tensor:
        """Fill `out` from the parts that `senders` sent. `out=` also keeps autocast away."""
        if self.reduce is not None:
            return reduce_parts(self.reduce, parts, out)
        if self.join is None:
            return out.copy_(parts[0])
        if self.join.dim is None:
            return torch.stack(list(parts), out=out)
        return torch.cat(list(parts), self.join.dim, out=out)

    def combiner(self, parts: Sequence[Tensor]) -> Callable[..., Tensor]:
        """A function that combines `parts` into `out=` or a new tensor: in one torch call, where that is safe."""
        if self.reduce == "sum" and len(parts) == 2:
            return partial(torch.add, *parts)
        # Under autocast these two refuse narrow floats.
        if self.join is not None and (self.itemsize > 2 or not self.dtype.is_floating_point):
            dim = self.join.dim
            return partial(torch.stack, list(parts)) if dim is None else partial(torch.cat, list(parts), dim)
        return lambda out=None: self.combine(parts, parts[0].new_empty(self.shape) if out is None else out)


class BlockTransfer(Transfer):
    """An all-to-all from any blocks of a tensor to any others: each pair of members trades their overlap."""

    def __init__(self, shape: Shape, dtype: torch.dtype, rank: int, new: Cut, old: Cut) -> None:
        self._old, self._new = old.boxes, new.boxes
        if extents(self._old[rank]) != tuple(shape):
            raise ShardValueError(f"this replica's block must have shape {extents(self._old[rank])}; do not resize it")
        super().__init__(Collective("all_to_all"), shape, dtype, len(self._old), rank)
        self.call = Collective("all_to_all", new, old), shape, dtype
        self.split = Cut()  # tells the back ends that parts differ by receiver
        self.inputs, self.outputs = list(map(extents, self._old)), list(map(extents, self._new))
        self.shape = self.outputs[rank]
        self.header = f"all_to_all of {cuts.dtype_name(dtype)} blocks {self._old} to {self._new}"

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


class UnevenTransfer(Transfer):
    """An all-to-all of flat tensors, in which member `i` sends `sizes[i][j]` elements to member `j`."""

    def __init__(self, sizes: tuple[Shape, ...], dtype: torch.dtype, rank: int) -> None:
        self._sent, self._received = sizes, list(zip(*sizes))
        super().__init__(Collective("all_to_all"), (sum(sizes[rank]),), dtype, len(sizes), rank)
        self.split, self.join = Cut(), Cut(0, self._received[rank])  # parts differ by receiver
        self.inputs = [(sum(row),) for row in self._sent]
        self.outputs = [(sum(row),) for row in self._received]
        self.shape = self.outputs[rank]
        self.header = f"all_to_all of {cuts.dtype_name(dtype)} in sizes {sizes}"

    def part(self, sender: int, receiver: int) -> Shape:
        return (self._sent[sender][receiver],)

    def outgoing(self, x: Tensor, sender: int) -> Sequence[Tensor]:
        return x.split_with_sizes(self._sent[sender])


class WindowTransfer(Transfer):
    """From blocks to the windows that read them, or back. A part is all the rows that one member has for another."""

    def __init__(self, collective: Collective, shape: Shape, dtype: torch.dtype, rank: int) -> None:
        name, new, old, _ = collective
        assert new is not None and new.sizes is not None and old is not None and old.sizes is not None
        self._adds = name in ("unshift", "fold")
        self._blocks, self._windows = (new, old) if self._adds else (old, new)
        self._stacked, members = old.dim is None, len(old.sizes)
        self._dim = 0 if old.dim is None else cuts.check_dim(old.dim, shape)
        self._row = (1, *shape) if self._stacked else tuple(shape)
        self._known: dict[tuple[int, int], list[Piece]] = {}
        if not self._stacked:
            join_shape(tuple(shape), Cut(self._dim, old.sizes), members, rank)  # checks this member's size
        super().__init__(Collective(name), shape, dtype, members, rank)
        self.call, self.split = (collective, shape, dtype), Cut()  # parts differ by receiver
        if not self._stacked:
            self.inputs, self.outputs = ([with_extent(shape, self._dim, n) for n in c.sizes or ()] for c in (old, new))
        self.shape = self.outputs[rank]
        ranges = [(start, start + n) for start, n in zip(self._windows.starts, self._windows.sizes or ())]
        along = "" if self._stacked else f", along dim {self._dim} in sizes {self._blocks.sizes}"
        self.header = (
            f"{self.op}{' (backward)' * self._adds} of {cuts.dtype_name(dtype)} {self.inputs[0]}{along}, "
            f"for the ranges {ranges}{', wrapping' * self._windows.wrap}"
        )

    def part(self, sender: int, receiver: int) -> Shape:
        rows = 0 if sender == receiver else sum(piece.length for piece in self._pieces(sender, receiver))
        return with_extent(self._row, self._dim, rows)  # a member's own rows do not travel

    def outgoing(self, x: Tensor, sender: int) -> Sequence[Tensor]:
        x, dim, parts = x.unsqueeze(0) if self._stacked else x, self._dim, []
        for receiver in range(self.members):
            found = self._pieces(sender, receiver) or [Piece(0, 0, 0)]
            views = [x.narrow(dim, piece.in_window if self._adds else piece.in_block, piece.length) for piece in found]
            if len(views) > 1:
                joined = x.new_empty(with_extent(x.shape, dim, sum(piece.length for piece in found)))
                views = [torch.cat(views, dim, out=joined)]
            parts.append(views[0])
        return parts

    def combine(self, parts: Sequence[Tensor], out: Tensor) -> Tensor:
        rows, dim, moves = out.unsqueeze(0) if self._stacked else out, self._dim, []
        for sender, part in enumerate(parts):
            found = self._pieces(sender, self.rank)
            for piece, done in zip(found, accumulate([0, *(piece.length for piece in found)])):
                target = rows.narrow(dim, piece.in_block if self._adds else piece.in_window, piece.length)
                moves.append((target, part.narrow(dim, done, piece.length)))
        moves.sort(key=lambda move: -move[0].shape[dim])
        if moves and moves[0][0].shape == rows.shape:  # as a block's own rows are in backward, which saves a pass
            rows.copy_(moves.pop(0)[1])
        elif self._adds or sum(target.shape[dim] for target, _ in moves) < rows.shape[dim]:
            out.zero_()
        for target, source in moves:
            (target.add_ if self._adds else target.copy_)(source)
        return out

    def _pieces(self, sender: int, receiver: int) -> list[Piece]:
        key = (receiver, sender) if self._adds else (sender, receiver)
        if key not in self._known:
            self._known[key] = list(rows_read(self._blocks, self._windows, *key))
        return self._known[key]


def _overlap(own: Box, other: Box) -> Box:
    """The part of `own` that lies in `other`, counted from `own`'s corner."""
    return tuple((min(max(c, a), b) - a, min(max(d, a), b) - a) for (a, b), (c, d) in zip(own, other))


def _views(block: Tensor, own: Box, others: Sequence[Box]) -> list[Tensor]:
    return [block[cuts.slices(_overlap(own, other))] for other in others]


def _as_blocks(shape: Shape, split: Cut, join: Cut, members: int, rank: int) -> Iterator[Cut]:
    """The new and the old blocks of an all-to-all that only changes the sizes along one dim."""
    join, _, whole = join_shape(shape, join, members, rank)
    for dim, sizes, *_ in (split_shape(whole, split, members)[0], join):
        assert sizes is not None
        spans = [(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes))]
        yield Cut(boxes=tuple(tuple(span if d == dim else (0, n) for d, n in enumerate(whole)) for span in spans))


def reduce_parts(how: str, parts: Sequence[Tensor], out: Tensor) -> Tensor:
    """Reduce in member order, narrow floats in float32. Back ends that use this give the same bits."""
    if len(parts) == 1:
        return out.copy_(parts[0])
    step = _STEPS[how]
    wide = cuts.WIDER.get(out.dtype) if len(parts) > 2 else None  # one addition rounds once anyway
    if wide is None and any(part.data_ptr() == out.data_ptr() for part in parts[2:]):
        wide = out.dtype  # in place, the first step would overwrite a part that is yet to be read
    total = step(parts[0], parts[1], out=out) if wide is None else step(parts[0].to(wide), parts[1])
    for part in parts[2:]:
        step(total, part, out=total)
    return out if wide is None else out.copy_(total)


@lru_cache(maxsize=None)
def check_reducible(how: str, dtype: torch.dtype) -> None:
    """Raise unless torch has that reduction for the dtype."""
    sample = torch.empty(1, dtype=dtype, device="cpu")
    try:
        reduce_parts(how, [sample, sample], torch.empty_like(sample))
    except RuntimeError:
        other = "int64" if how in ("and", "or", "xor") else "float32"
        raise ShardTypeError(f"torch cannot take the {how} of {dtype} tensors; cast them to {other} first") from None


@lru_cache(maxsize=4096)
def plan_transfer(collective: Collective, shape: Shape, dtype: torch.dtype, members: int, rank: int) -> Transfer:
    """Check a call and describe it."""
    name, split, join, _ = collective
    if (how := PAIRS[name].reduce) is not None:
        check_reducible(how, dtype)
    if split is not None and join is not None:
        if split.starts:
            return WindowTransfer(collective, shape, dtype, rank)
        if split.boxes:
            return BlockTransfer(shape, dtype, rank, split, join)
        if split.sizes and join.sizes and cuts.check_dim(split.dim or 0, shape) == cuts.check_dim(join.dim or 0, shape):
            return BlockTransfer(shape, dtype, rank, *_as_blocks(shape, split, join, members, rank))
    return Transfer(collective, shape, dtype, members, rank)
