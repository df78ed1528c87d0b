"""Attention over a sequence that is split: the queries stay, and the blocks of keys and values go round a ring.

Forward adds up the blocks' outputs, each weighted by its log-sum-exp. Backward sends the blocks round again, each
followed by its gradient so far. So a replica saves only its own tensors, and holds two other blocks at most.
"""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import product
from numbers import Real
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from ..collectives.compat import eager
from ..collectives.cuts import WIDER, dtype_name
from ..collectives.errors import ReplicaMismatchError, ShardError, ShardTypeError, ShardValueError, check_sizes
from ..collectives.functions import check_tensors
from ..collectives.group import ActiveGroup, note_crossing
from ..collectives.membership import Replicas, resolve
from ..collectives.pairs import Collective
from ..collectives.windows import shift
from ..compat.torch import autocast_dtype
from .attention_kernels import kernel_for
from .product import without_autocast

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@eager
def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    replication_factor: Replicas,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """This replica's rows of `F.scaled_dot_product_attention`, for a sequence that is split in replica order.

    The tensors are local, `(batch, heads, length, width)`. Lengths may differ between replicas, and may be 0. Keys
    and values may have fewer heads, each of which serves consecutive query heads. Memory is linear in the local length.

    Args:
        is_causal: query `i` of the whole sequence sees keys 0 to `i`.
        scale: of the scores; by default `width ** -0.5`.
        sizes: every replica's number of keys, and with `is_causal` of queries too. It saves asking the others.

    >>> def mean_so_far(group):
    ...     zeros, value = torch.zeros(1, 1, 1, 1), torch.full((1, 1, 1, 1), 2.0 * group.rank)
    ...     return round(ps.nn.ring_attention(zeros, zeros, value, group, is_causal=True).item(), 4)
    >>> ps.run_replicas(mean_so_far, 3)
    [0.0, 1.0, 2.0]
    """
    group = resolve(replication_factor)
    if group.is_traced:
        raise ShardError(
            "ring_attention does not run on the IPU, since PopTorch ignores its backward; "
            "split attention by heads there, or gather the keys and values with all_gather_cross_replica"
        )
    check_tensors(group, "ring_attention", query=query, key=key, value=value)
    narrow = autocast_dtype(query.device.type)
    if narrow is not None:
        query, key, value = (x.to(narrow) if x.dtype in _DTYPES[:3] else x for x in (query, key, value))
    try:
        _check(query, key, value, scale)
        known = check_sizes("sizes", sizes)
        if known is not None:
            _check_sizes(known, group, key.shape[2], query.shape[2] if is_causal else None)
    except ShardError as error:
        try:
            group.refuse("ring_attention", error)
        finally:  # the members have compared their messages by now
            own = ", ".join(f"{tuple(x.shape)} on {x.device}" for x in (query, key, value))
            error.args = (f"{error}. This replica's query, key and value are {own}",)
    scale = (query.shape[-1] or 1) ** -0.5 if scale is None else float(scale)
    queries, keys = _ask_lengths(query, value, group, bool(is_causal)) if known is None else (known, known)
    ring = _Ring(group, keys, sum(queries[: group.rank]) if is_causal else None, scale)
    out: Tensor = _Attention.apply(query, key, value, ring)  # type: ignore[no-untyped-call]
    return out


def _check(query: Tensor, key: Tensor, value: Tensor, scale: object) -> None:
    """The errors leave out lengths and the numbers of devices, so that one fault reads the same on all members."""
    q, k, v = (tuple(x.shape) for x in (query, key, value))
    if {len(q), len(k), len(v)} != {4} or k[:3] != v[:3] or (q[0], q[3]) != (k[0], k[3]):
        shown = [f"({s[0]}, {s[1]}, length, {s[3]})" if len(s) == 4 else f"of {len(s)} dims" for s in (q, k, v)]
        raise ShardValueError(
            f"query {shown[0]}, key {shown[1]} and value {shown[2]} must be (batch, heads, length, width), "
            "with one batch size; "
            "give the key the query's width, and the value the key's heads and length"
        )
    if q[1] % k[1] if k[1] else q[1]:
        raise ShardValueError(f"{k[1]} key heads cannot serve {q[1]} query heads; use a number that divides them")
    kinds = [f"{dtype_name(x.dtype)} on {x.device.type}" for x in (query, key, value)]
    if len({(x.dtype, x.device) for x in (query, key, value)}) > 1 or query.dtype not in _DTYPES:
        raise ShardTypeError(f"query, key and value are {kinds}; give them one floating dtype and one device")
    if scale is not None and not isinstance(scale, Real):
        raise ShardTypeError(f"scale must be a number, got {scale!r:.60}; to learn it, multiply the query by it")


def _check_sizes(sizes: tuple[int, ...], group: ActiveGroup, keys: int, queries: int | None) -> None:
    if len(sizes) != group.size or min(sizes) < 0:
        raise ShardValueError(f"sizes={sizes} must give each of the {group.size} replicas a length, 0 or more")
    for what, length in (("keys", keys), ("queries", queries)):
        if length not in (None, sizes[group.rank]):
            raise ShardValueError(
                f"sizes={sizes} gives position {group.rank} a length of {sizes[group.rank]}, but it has {length} "
                f"{what}; pass every replica's true length, or no sizes"
            )


def _ask_lengths(query: Tensor, value: Tensor, group: ActiveGroup, is_causal: bool) -> list[tuple[int, ...]]:
    """Every member's number of queries, and of keys."""
    batch, heads, length, width = query.shape
    call = (
        f"batch {batch}, {heads} and {value.shape[1]} heads, widths {width} and {value.shape[3]}, "
        f"{dtype_name(query.dtype)}, is_causal={is_causal}"
    )
    calls, *lengths = zip(*group.exchange([call, length, value.shape[2]]))
    for rank, theirs in zip(group.ranks, calls):
        if theirs != calls[0]:
            raise ReplicaMismatchError(
                f"ring_attention: replica {group.ranks[0]} has {calls[0]}, but replica {rank} has {theirs}; "
                "only the lengths may differ"
            )
    return lengths


class _Ring(NamedTuple):
    """One call, as one member sees it."""

    group: ActiveGroup
    sizes: tuple[int, ...]  # of each member's own keys
    first_query: int | None  # its place in the whole sequence, if the call is causal
    scale: float

    def pass_on(self, turn: int) -> Collective:
        """Hands the blocks that the members hold in this turn to the next ones."""
        held = tuple(self.sizes[(member - turn) % self.group.size] for member in range(self.group.size))
        return shift(2, held, 1, True)

    def turns(self, key: Tensor, value: Tensor) -> Iterator[tuple[int, Tensor, Tensor, Callable[[], object]]]:
        """Each turn, its keys and values, and a function that waits for the next ones, which are on their way."""
        group, widths = self.group, [key.shape[3], value.shape[3]]
        block = torch.cat([key, value], 3) if group.size > 1 else key
        for turn in range(group.size - 1):
            arriving = lru_cache(maxsize=None)(group.start(self.pass_on(turn), block))
            yield turn, key, value, arriving
            block = arriving()
            key, value = block.split_with_sizes(widths, 3)
        yield group.size - 1, key, value, lambda: None

    def pieces(self, turn: int, query: Tensor, value: Tensor, longest: int) -> Iterator[tuple[slice, slice, bool]]:
        """The queries and keys that meet in this turn: rectangles, and squares that are causal."""
        if 0 in query.shape[:3] or 0 in value.shape:
            return
        first_key = sum(self.sizes[: (self.group.rank - turn) % self.group.size])
        for rows, columns in product(_tiles(query.shape[2], longest), _tiles(value.shape[2], longest)):
            if self.first_query is None:
                yield rows, columns, False
                continue
            ahead = self.first_query - first_key  # row i sees the columns up to i + ahead
            start, stop = (min(max(edge - ahead, rows.start), rows.stop) for edge in (columns.start, columns.stop))
            if start < stop:
                yield slice(start, stop), slice(start + ahead, stop + ahead), True
                if columns.start < start + ahead:
                    yield slice(start, stop), slice(columns.start, start + ahead), False
            if stop < rows.stop:
                yield slice(stop, rows.stop), columns, False


def _tiles(length: int, longest: int) -> list[slice]:
    return [slice(start, min(start + longest, length)) for start in range(0, length, longest)]


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _forward(query: Tensor, key: Tensor, value: Tensor, ring: _Ring) -> tuple[Tensor, Tensor]:
    kernel, heads, wide = kernel_for(query, ring.scale), query.shape[1], WIDER.get(query.dtype, query.dtype)
    out = query.new_zeros((*query.shape[:3], value.shape[3]), dtype=wide)
    lse = query.new_full(query.shape[:3], -math.inf, dtype=wide)
    for turn, keys, values, _ in ring.turns(key, value):
        for rows, columns, is_causal in ring.pieces(turn, query, values, kernel.longest):
            k, v = (_for_each_head(x[:, :, columns], heads) for x in (keys, values))
            term, its_lse = kernel.forward(query[:, :, rows], k, v, is_causal, ring.scale)
            share = torch.sigmoid(its_lse - lse[:, :, rows]).unsqueeze(-1)
            out[:, :, rows].lerp_(term.to(wide), share)
            lse[:, :, rows] = torch.logaddexp(lse[:, :, rows], its_lse)
    return out.to(query.dtype), lse


def _backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, ring: _Ring
) -> tuple[Tensor, ...]:
    kernel, heads, widths = kernel_for(query, ring.scale), query.shape[1], [key.shape[3], value.shape[3]]
    of_query, of_block = lse.new_zeros(query.shape), lse.new_zeros((*key.shape[:3], sum(widths)))
    for turn, keys, values, wait in ring.turns(key, value):
        for rows, columns, is_causal in ring.pieces(turn, query, values, kernel.longest):
            k, v = (_for_each_head(x[:, :, columns], heads) for x in (keys, values))
            g, q, o, total = (x[:, :, rows] for x in (grad, query, out, lse))
            term, *terms = kernel.backward(g, q, k, v, o, total, is_causal, ring.scale)
            of_query[:, :, rows] += term
            for place, term in zip(of_block[:, :, columns].split_with_sizes(widths, 3), terms):
                place += term.unflatten(1, (key.shape[1], -1)).sum(2, dtype=place.dtype)
        if ring.group.size > 1:
            wait()  # a group has one transfer at a time
            of_block = ring.group.move(ring.pass_on(turn), of_block)  # the last turn brings it home
    return tuple(x.to(query.dtype).contiguous() for x in (of_query, *of_block.split_with_sizes(widths, 3)))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, ring: _Ring) -> Tensor:
        with without_autocast(query):
            out, lse = _forward(query, key, value, ring)
        ctx.ring = ring
        ctx.save_for_backward(query, key, value, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        note_crossing(ctx, ctx.ring.group)
        return *_gradients(ctx.ring, grad, *ctx.saved_tensors), None


class _Gradients(torch.autograd.Function):
    """Ties the gradients to all that they depend on, so that no second derivative can pass for zero."""

    @staticmethod
    def forward(ctx: Any, ring: _Ring, *tensors: Tensor) -> tuple[Tensor, ...]:
        grad, query, key, value, out, lse = tensors
        with without_autocast(query):
            return _backward(grad, query, key, value, out, lse, ring)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise ShardError(
            "ring_attention has no second derivative; gather the keys and values with all_gather_cross_replica, "
            "and write the softmax out"
        )


_gradients: Callable[..., tuple[Tensor, ...]] = eager(_Gradients.apply)
