"""How each of torch's operators moves and joins ids. A rule gets the arguments by name, and labels the results."""

from __future__ import annotations

import functools
from typing import Any, Callable, Dict, Sequence

import numpy
import torch
from torch import Tensor

from ..compat.torch import map_nested, operator_name
from ..parameters.operations import is_elementwise
from ..trees import tensors_in
from .labels import Ids, Label, Labels, compact

Named = Dict[str, Any]
Rule = Callable[[Labels, Any, Named, Sequence[Tensor]], None]


def _first(named: Named) -> Any:
    return next(iter(named.values()))


def _give(labels: Labels, outs: Sequence[Tensor], ids: Label) -> None:
    for out in outs:
        labels[out] = ids


def _elementwise(labels: Labels, _: Any, named: Named, outs: Sequence[Tensor]) -> None:
    _give(labels, outs, labels.join(*(labels[x] for x in named.values())))


def _fresh(*_: object) -> None:
    """The result takes only its dtype and device from the argument."""


def _move(labels: Labels, op: Any, named: Named, outs: Sequence[Tensor]) -> None:
    """An operator that only copies elements does the same with their ids."""

    def ids_of(x: Any) -> Any:
        ids = labels[x]
        return torch.from_numpy(numpy.broadcast_to(0 if ids is None else ids, x.shape).astype(numpy.float64))

    first, *rest = (x for name, x in named.items() if name != "value")
    labels[outs[0]] = compact(op(map_nested(ids_of, first), *rest).numpy()).astype(numpy.int32)


def _along(labels: Labels, _: Any, named: Named, outs: Sequence[Tensor]) -> None:
    """Such as softmax, gather and scatter: each result may depend on all elements along one dim."""
    mixed = [
        labels.mix(labels[x], [named.get("dim", -1)] if x.ndim == outs[0].ndim else range(x.ndim))
        for x in tensors_in(list(named.values()))
    ]
    _give(labels, outs, labels.join(*mixed))


def _select(labels: Labels, op: Any, named: Named, outs: Sequence[Tensor]) -> None:
    """Indices that pick features must come from the local shapes, or a share fails its rehearsal."""
    if labels[named["index"]] is not None:
        return _along(labels, op, named, outs)
    _move(labels, op, {**named, "index": named["index"].cpu()}, outs)


def _reduce(labels: Labels, op: Any, named: Named, outs: Sequence[Tensor]) -> None:
    x, dims = _first(named), named.get("dim")
    if "other" in named:  # the maximum of two tensors
        return _elementwise(labels, op, named, outs)
    dims = (dims,) if isinstance(dims, int) else tuple(dims or range(x.ndim))
    ids = labels.mix(labels[x], dims)
    _give(labels, outs, ids if outs[0].ndim == x.ndim else ids.squeeze(dims))


def _last_dims(labels: Labels, op: Any, named: Named, outs: Sequence[Tensor]) -> None:
    """Layer norms, and what treats each channel of an image by itself."""
    x = _first(named)
    count = (
        len(named["normalized_shape"])
        if "normalized_shape" in named
        else int(operator_name(op)[1].partition("d_")[0].rstrip("d")[-1])
    )
    others = (labels.mix(labels[each], range(each.ndim)) for each in tensors_in(list(named.values())[1:]))
    labels[outs[0]] = labels.join(labels.mix(labels[x], range(-count, 0)), *others)


def _group_norm(labels: Labels, op: Any, named: Named, outs: Sequence[Tensor]) -> None:
    x = _first(named)
    if labels[x] is None or labels[named["weight"]] is not None or labels[named["bias"]] is not None:
        return without_rule(labels, op, named, outs)
    ids = labels.mix(labels[x], range(2, x.ndim))
    groups = numpy.broadcast_to(ids.reshape(ids.shape[:2]), (len(ids), x.shape[1])).reshape(
        len(ids), named["group"], -1
    )
    mixed = numpy.broadcast_to(labels.mix(groups, [2]), groups.shape)
    labels[outs[0]] = compact(mixed.reshape(len(ids), -1, *ids.shape[2:]))


def _batch_norm(labels: Labels, op: Any, named: Named, outs: Sequence[Tensor]) -> None:
    x, *others = tensors_in(list(named.values()))
    if any(labels[each] is not None for each in others):
        return without_rule(labels, op, named, outs)
    labels[outs[0]] = labels.mix(labels[x], [0, *range(2, x.ndim)])


def _product(labels: Labels, _: Any, named: Named, outs: Sequence[Tensor]) -> None:
    *added, left, right = tensors_in(list(named.values()))
    ids = labels.mix(labels[left], [-1]), labels.mix(labels[right], [-2])
    labels[outs[0]] = labels.join(*ids, *(labels[x] for x in added))


def _attention(labels: Labels, _: Any, named: Named, outs: Sequence[Tensor]) -> None:
    def by_head(x: Tensor) -> Label:
        ids = labels.mix(labels[x], range(-min(x.ndim, 2), 0))
        is_grouped = ids is not None and ids.ndim > 2 and ids.shape[-3] > 1
        return ids.repeat(outs[0].shape[-3] // ids.shape[-3], -3) if is_grouped else ids

    labels[outs[0]] = labels.join(*map(by_head, tensors_in(list(named.values()))))


def _index(labels: Labels, op: Any, named: Named, outs: Sequence[Tensor]) -> None:
    """`x[:, i, j]`, and assigning to it. Whatever the indices are, the other dims keep their ids."""
    x, indices = named["self"], named["indices"]
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    used = [indices[dim] for dim in dims]
    is_plain = all(index.dtype not in (torch.bool, torch.uint8) for index in used) and dims[-1] - dims[0] < len(dims)
    if not is_plain or any(labels[index] is not None for index in used):
        return without_rule(labels, op, named, outs)
    picked = range(dims[0], dims[0] + max(index.ndim for index in used))

    def moved(ids: Ids, old: Sequence[int], new: Sequence[int]) -> Label:
        return None if ids is None else numpy.expand_dims(labels.mix(ids, old).squeeze(tuple(old)), tuple(new))

    if "values" not in named:
        labels[outs[0]] = moved(labels[x], dims, picked)
        return
    values = labels[named["values"]]
    if values is not None:
        values = values.reshape((1,) * (x.ndim - len(dims) + len(picked) - values.ndim) + values.shape)
    labels[outs[0]] = labels.join(labels.mix(labels[x], dims), moved(values, picked, dims))


def without_rule(labels: Labels, _: Any, named: Named, outs: Sequence[Tensor]) -> None:
    """All that the operator reads must lie on one replica."""
    read = [ids.ravel() for x in tensors_in(list(named.values())) if (ids := labels[x]) is not None]
    _give(labels, outs, labels.mix(numpy.concatenate(read), [0]).reshape(()))


_NAMES: dict[Rule, str] = {
    _elementwise: "where gelu silu hardtanh hardswish hardsigmoid softplus elu leaky_relu mish threshold tril triu "
    "_prelu_kernel polar complex native_dropout bernoulli normal uniform rand_like randn_like",
    _fresh: "new_empty new_empty_strided new_zeros new_ones new_full",
    _move: "cat stack repeat roll flip constant_pad_nd pixel_shuffle pixel_unshuffle",
    _along: "_softmax _safe_softmax _log_softmax cumsum cumprod sort topk gather scatter scatter_add "
    "index_copy index_add",
    _select: "index_select",
    _reduce: "sum mean prod amax amin max min argmax argmin any all var std var_mean linalg_vector_norm logsumexp",
    _last_dims: "native_layer_norm _fused_rms_norm avg_pool2d avg_pool3d max_pool2d_with_indices _adaptive_avg_pool2d "
    "max_pool3d_with_indices upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_bilinear2d "
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d",
    _group_norm: "native_group_norm",
    _batch_norm: "native_batch_norm cudnn_batch_norm",
    _product: "mm bmm addmm baddbmm",
    _index: "index _unsafe_index index_put",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


@functools.lru_cache(maxsize=None)
def rule_for(op: Any) -> Rule:
    """The rule of `op`, which may be `without_rule`."""
    namespace, name = operator_name(op)
    if namespace != "aten" or name.startswith("_foreach_") or "out" in op.__name__.partition(".")[2].split("_"):
        return without_rule
    if name.startswith("_scaled_dot_product"):
        return _attention
    return _RULES.get(name.rstrip("_")) or (_elementwise if is_elementwise(op) else without_rule)
