"""Attention: round a ring if the sequence is split, and otherwise block by block."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...collectives.errors import ShardValueError
from ...compat.torch import can_mask_be_nested, python_body
from ...sharded.attention import ring_attention
from ..blockwise import dims_by_label, map_blocks
from ..dims import Dim, axes_of, chunked, dims_of, dims_without, from_block, local_of, relaid, whole_dim
from ..dispatch import RULES, Func, RuleEntry, rule
from ..halos import holders_along
from ..operands import check_replicated
from ..shard_tensor import ShardTensor, as_replicated
from .random import drawing


@rule("F.scaled_dot_product_attention")
def attention(
    func: Func,
    query: ShardTensor,
    key: ShardTensor,
    value: ShardTensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    tensors = [query, key, value]
    if min(t.ndim for t in tensors) < 2 or key.shape[-2] != value.shape[-2] or query.shape[-1] != key.shape[-1]:
        raise ShardValueError(f"query, key and value of shapes {[tuple(t.shape) for t in tensors]} do not fit together")
    has_groups = options.pop("enable_gqa", False) and key.shape[-3] != query.shape[-3]
    same_batch = len({t.shape[: -3 if has_groups else -2] for t in tensors}) == 1 and key.shape[:-1] == value.shape[:-1]
    leader = next((t for t in tensors if dims_of(t)[-2].axes), None)
    if leader is not None and same_batch and attn_mask is None and not dropout_p:
        dims = dims_without(leader, [query.ndim - 1], [query.ndim - 2])
        group, blocks = holders_along(query.mesh, dims[-2])
        if not is_causal or blocks == sorted(blocks):
            ring = partial(ring_attention, replication_factor=group, is_causal=is_causal, scale=options.get("scale"))
            return _by_ring(ring, query, key, value, dims)
    if has_groups:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    return _by_block(func, [query, key, value, attn_mask], dropout_p, is_causal, options)


def _by_ring(ring: Func, query: ShardTensor, key: ShardTensor, value: ShardTensor, dims: list[Dim]) -> ShardTensor:
    """Attention of tensors that are split like one with `dims`."""
    mesh, (*batch, length, _) = query.mesh, dims

    def layout(t: ShardTensor, like: ShardTensor) -> list[Dim]:
        rows = dims_of(like)[-2]
        rows = rows if rows.axes == length.axes else chunked(mesh, length.axes, rows.extent)
        own = list(batch)
        if batch and query.shape[-3] != key.shape[-3]:  # a group of query heads stays with its key head
            heads = batch[-1].mapped(lambda edge: edge * key.shape[-3] // batch[-1].extent, key.shape[-3])
            own[-1] = Dim(heads.axes, tuple(size * t.shape[-3] // key.shape[-3] for size in heads.sizes))
        return [*own, rows, whole_dim(t.shape[-1])]

    layouts = layout(query, query), layout(key, key), layout(value, key)
    blocks = [local_of(relaid(t, own)) for t, own in zip((query, key, value), layouts)]
    out = ring(*(block[(None,) * (4 - query.ndim)].flatten(0, -4) for block in blocks))
    return from_block(out.reshape(*blocks[0].shape[:-1], value.shape[-1]), mesh, [*layouts[0][:-1], layouts[2][-1]])


def _by_block(func: Func, tensors: list[Any], dropout_p: float, is_causal: bool, options: dict[str, Any]) -> Any:
    """The split moves to the batch or the heads, and only if there are none to the queries."""
    given = [t for t in tensors if t is not None]
    batch = torch.broadcast_shapes(*(t.shape[:-2] for t in given))
    rows = "rows" if not is_causal and max(batch, default=1) == 1 else None

    def labels(t: Any, row: str | None) -> list[Any]:
        own = [dim if t.shape[dim - 2] == batch[dim] else None for dim in range(2 - t.ndim, 0)]
        return [*own, row if t.ndim > 1 and t.shape[-2] == tensors[0].shape[-2] else None, None][-t.ndim :]

    operands = [(t, [] if t is None else labels(t, row)) for t, row in zip(tensors, (rows, None, None, rows))]
    mesh = tensors[0].mesh
    axes = axes_of(dims_by_label([(t, own) for t, own in operands if t is not None]).values())
    with drawing(mesh, axes, tensors[0].device) if dropout_p else nullcontext():
        result = [*range(-len(batch), 0), rows, None]
        return map_blocks(lambda *local: func(*local, dropout_p, is_causal, **options), result, *operands)


@rule("F.multi_head_attention_forward", wraps_plain=False)
def multi_head(func: Func, *args: Any, **kwargs: Any) -> Any:
    """torch's layers take only plain masks. Those are whole, since torch checks their shapes against the sequence."""
    mesh = next(each.mesh for each in (*args, *kwargs.values()) if isinstance(each, ShardTensor))
    for name in ("attn_mask", "key_padding_mask"):
        if isinstance(kwargs.get(name), Tensor):
            check_replicated(kwargs[name], mesh)
            kwargs[name] = as_replicated(kwargs[name], mesh)
    return python_body(func)(*args, **kwargs)


RULES[can_mask_be_nested] = RuleEntry(lambda *_: False, "F.multi_head_attention_forward", False, traces=False)
