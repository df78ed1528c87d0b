"""Norms, with statistics over the whole tensor. As on one device, backward keeps only the input."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...collectives.cuts import WIDER
from ...collectives.errors import ShardValueError
from ..blockwise import cropped, labels_without, lengthened, map_blocks
from ..dims import axes_of, dims_of, from_block, is_split, local_of, settled, whole_dim, widened, working_block
from ..dispatch import Func, rule, untyped_torch
from ..shard_tensor import ShardTensor


class _Moments(torch.autograd.Function):
    """The mean and biased variance of each `x[:, row, :]`. `torch.var_mean` takes several times as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Any:
        wide = x.to(WIDER.get(x.dtype, x.dtype))
        if x.numel():
            mean, variance = torch.batch_norm_update_stats(wide, None, None, 0.0)
        else:
            mean, variance = wide.new_zeros(x.shape[1]), wide.new_zeros(x.shape[1])
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        count = x.shape[0] * x.shape[2] or 1
        return _affine(x, mean, of_variance * (2 / count), of_mean / count)


def _affine(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`(x - mean) * scale + shift` for each `x[:, row, :]`, in one pass."""
    fixed = mean.detach()  # batch norm's kernel takes it as a constant
    shift = shift - (mean - fixed) * scale
    crops = {dim: (0, extent) for dim, extent in enumerate(x.shape)}
    for dim in crops:  # an empty block takes the same path, on zeros
        x = lengthened(x, dim, 1)
    scale, shift, fixed = (lengthened(each, 0, 1).contiguous() for each in (scale, shift, fixed))  # it reads no strides
    return cropped(torch.batch_norm(x, scale, shift, fixed, torch.full_like(fixed, 0.5), False, 0.0, 0.5, False), crops)


def _normalise(x: ShardTensor, rows: range, over: Sequence[int], eps: float, weight: Any, bias: Any) -> Any:
    """`x` normalised over the dims `over`, with the mean and variance that it had.

    `over` has all dims outside `rows`, and may have some inside. `weight` and `bias` broadcast to the `rows` dims.
    """
    x = settled(x)
    mesh, dims, local = x.mesh, dims_of(x), local_of(x)
    shape = local.shape
    flat = local.reshape(
        [math.prod(run) for run in (shape[: rows.start], shape[rows.start : rows.stop], shape[rows.stop :])]
    )
    own_mean, own_variance = _Moments.apply(flat)  # type: ignore[no-untyped-call]

    row_dims = [dim if index in rows else whole_dim(1) for index, dim in enumerate(dims)]
    row_shape = [extent if index in rows else 1 for index, extent in enumerate(shape)]
    axes = axes_of(dim for index, dim in enumerate(dims) if index not in rows)
    share = flat.shape[0] * flat.shape[2] / (math.prod(x.shape[index] for index in over) or 1)
    among_rows = [index for index in over if index in rows]

    def mean_of(values: Tensor) -> ShardTensor:
        terms = from_block((values * share).view(row_shape), mesh, row_dims, axes)
        return settled(terms.sum(among_rows, True) if among_rows else terms)

    def per_row(t: ShardTensor) -> Tensor:
        return working_block(t.expand([dim.extent for dim in row_dims]), axes_of(dims), row_dims).flatten()

    mean = mean_of(own_mean)
    local_mean = per_row(mean)
    variance = mean_of(own_variance + (own_mean - local_mean).square())
    scale = (variance + eps).rsqrt()
    scale = scale if weight is None else scale * weight.to(scale.dtype)
    shift = torch.zeros_like(local_mean) if bias is None else per_row(bias.to(scale.dtype))
    return from_block(_affine(flat, local_mean, per_row(scale), shift).view(shape), mesh, dims), mean, variance


def _by_channel(x: ShardTensor, *given: Any) -> list[Any]:
    """Vectors with an entry for each channel, shaped to broadcast against `x`."""
    for each in given:
        if x.ndim < 2 or (each is not None and each.shape != x.shape[1:2]):
            raise ShardValueError(f"an input of shape {tuple(x.shape)} needs channels in dim 1, and a weight for each")
    return [None if each is None else each.view(-1, *[1] * (x.ndim - 2)) for each in given]


def _track(running: Sequence[Any], mean: Any, variance: Any, count: int, momentum: float) -> None:
    """Move the running statistics, which every replica holds whole. As in torch, that does not count as a change."""
    with torch.no_grad():
        for buffer, value in zip(running, (mean, variance * (count / (count - 1)))):
            if buffer is not None:
                ShardTensor(local_of(buffer).data, buffer.spec).lerp_(
                    value.mean(0).flatten().to(buffer.dtype), momentum
                )


@rule("F.batch_norm F.instance_norm")
def batch_norm(
    func: Func,
    x: ShardTensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    *,
    momentum: float,
    eps: float,
    **mode: bool,
) -> Any:
    running, (scale, shift, *_) = (running_mean, running_var), _by_channel(x, weight, bias, running_mean, running_var)
    if not mode.get("training", mode.get("use_input_stats")):
        vectors = [(each, [1]) for each in (*running, weight, bias)]
        return map_blocks(
            lambda *local: untyped_torch.nn.functional.batch_norm(*local, eps=eps),
            range(x.ndim),
            (x, range(x.ndim)),
            *vectors,
        )
    rows = range(1, 2) if func is F.batch_norm else range(2)
    over = [index for index in range(x.ndim) if index not in rows]
    count = math.prod(x.shape[index] for index in over)
    if count == 1:
        raise ShardValueError(f"{func.__name__} needs more than one value for each channel, got shape {tuple(x.shape)}")
    result, mean, variance = _normalise(x, rows, over, eps, scale, shift)
    if count:
        _track(running, mean, variance, count, momentum)
    return result


@rule("F.group_norm")
def group_norm(
    func: Func, x: ShardTensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    vectors = _by_channel(x, weight, bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ShardValueError(f"{num_groups} groups do not divide the channels of shape {tuple(x.shape)}")
    x = settled(x, [1])
    if not is_split(x, range(2, x.ndim)):
        labels = [0, *[None] * (x.ndim - 1)]
        operands = (x, labels), (weight, [None]), (bias, [None])
        return map_blocks(lambda local, *own: untyped_torch.group_norm(local, num_groups, *own, eps), labels, *operands)
    dims, local = dims_of(x), local_of(x)
    groups = num_groups, x.shape[1] // num_groups
    grouped = from_block(local.unflatten(1, groups), x.mesh, [dims[0], *map(whole_dim, groups), *dims[2:]])
    scale, shift = (None if each is None else each.unflatten(0, groups) for each in vectors)
    result = _normalise(grouped, range(3), range(2, grouped.ndim), eps, scale, shift)[0]
    return from_block(local_of(result).flatten(1, 2), x.mesh, dims)


@rule("layer_norm rms_norm")
def layer_norm(
    func: Func, x: ShardTensor, normalized_shape: Sequence[int], weight: Any = None, *args: Any, **kwargs: Any
) -> Any:
    is_rms = func.__name__ == "rms_norm"
    options: dict[str, Any] = {**dict(zip(["eps"] if is_rms else ["bias", "eps"], args)), **kwargs}
    bias, eps = options.get("bias"), options.setdefault("eps", None if is_rms else 1e-5)
    first = x.ndim - len(normalized_shape)
    if any(t is not None and t.shape[at:] != tuple(normalized_shape) for t, at in ((x, first), (weight, 0), (bias, 0))):
        raise ShardValueError(
            f"normalized_shape={normalized_shape} must end shape {tuple(x.shape)}, and be the weight's"
        )
    over = range(first, x.ndim)
    if not is_split(x, over):
        labels = labels_without(x, over)
        operands = [(x, labels), (weight, labels[first:]), (bias, labels[first:])][: 3 - is_rms]
        return map_blocks(lambda local, *own: func(local, normalized_shape, *own, eps), labels, *operands)
    if is_rms:
        wide = settled(widened(x))
        result = (
            wide
            * (wide.square().mean(tuple(over), True) + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
        )
    else:
        result = _normalise(x, range(first), over, eps, None, None)[0]
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).to(x.dtype)
