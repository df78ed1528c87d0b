"""Interpolation and adaptive pooling. They act on each dim by itself, so a split dim is resampled on its own."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...collectives.cuts import WIDER
from ...collectives.errors import ShardValueError
from ..blockwise import cropped, lengthened, locally
from ..dims import Dim, dims_of, from_block, local_of, settled, whole_dim
from ..dispatch import Func, rule
from ..halos import fetch_rows
from ..shard_tensor import ShardTensor
from .windows import spatial_dims

# How far from an output's place, in input rows, each mode reads when it does not antialias.
_RADIUS = {"nearest": 0, "nearest-exact": 0, "linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2}


class _Taps(NamedTuple):
    """Output `o` is the sum over `k` of `weights[o, k] * x[rows[o, k]]`, or without weights that one row."""

    rows: Tensor
    weights: Tensor | None


def _resample(x: ShardTensor, index: int, taps: _Taps) -> ShardTensor:
    mesh, dims, count = x.mesh, dims_of(x), len(taps.rows)
    dim = dims[index]
    dims[index] = dim.mapped(lambda edge: (edge * count + dim.extent // 2) // dim.extent, count)
    needed = [taps.rows[start:stop] for start, stop in dims[index].spans]
    windows = [(int(rows.min()), int(rows.max()) + 1) if len(rows) else (0, 0) for rows in needed]
    wide, place = fetch_rows(local_of(x), mesh, index, dim, windows), dim.place(mesh)
    local = wide.index_select(index, (needed[place] - windows[place][0]).flatten().to(x.device))
    if taps.weights is not None:
        weights = taps.weights[slice(*dims[index].own(mesh))].to(x.device, WIDER.get(x.dtype, x.dtype))
        terms = local.unflatten(index, weights.shape) * weights.view(*weights.shape, *[1] * (x.ndim - index - 1))
        local = terms.sum(index + 1).to(x.dtype)
    return from_block(local, mesh, dims)


def _without_zeros(rows: Tensor, weights: Tensor) -> _Taps:
    """Taps in which one that has no weight reads a row that has some, so that NaN spreads no further than it should."""
    order = weights.abs().argsort(dim=1, descending=True)[:, : int((weights != 0).sum(1).max())]
    rows, weights = rows.gather(1, order), weights.gather(1, order)
    return _Taps(torch.where(weights == 0, rows[:, :1], rows), weights)


@lru_cache(maxsize=64)
def _interpolation_taps(
    extent: int, size: int | None, scale: float | None, dtype: torch.dtype, count: int, options: Any
) -> _Taps:
    """Learns the taps from torch, so that they have its rounding.

    Channel `c` of the probe is 1 at the rows `c` mod `period`, of which an output reads only one.
    """
    settings = dict(options)

    def probe(channels: Tensor) -> Tensor:
        others = [1] * (count - 1)
        factors = None if scale is None else [*others, scale]
        out = F.interpolate(channels.view(1, -1, *others, extent), size and [*others, size], factors, **settings)
        return out.reshape(len(channels), -1).T

    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        rows, radius = torch.arange(extent, device="cpu"), _RADIUS[settings["mode"]]
        if not radius:  # in two digits, since float32 cannot count far
            low, high = probe(torch.stack([rows % 4096, rows // 4096]).to(dtype)).long().unbind(1)
            return _Taps((low + 4096 * high)[:, None], None)
        ratio = extent / size if size else 1 / (scale or 1)
        period = min(2 * math.ceil(radius * (max(ratio, 1) * 2 if settings["antialias"] else 1)) + 6, extent)
        phases = torch.arange(period, device="cpu")
        weights = probe((rows % period == phases[:, None]).to(dtype))
        # Interpolating the rows' own numbers says about where each output lies, and so which row each phase stands for.
        first = (probe(rows.to(dtype)[None]).round().long() - period // 2).clamp(0, extent - period)
        return _without_zeros(first + (phases - first) % period, weights)


@rule("F.interpolate")
def interpolate(
    func: Func,
    x: ShardTensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    count = x.ndim - 2
    given = size if scale_factor is None else scale_factor
    listed = list(given) if isinstance(given, Sequence) else [given] * count
    if (size is None) == (scale_factor is None) or len(listed) != count or count < 1 or min(listed) <= 0:
        raise ShardValueError(
            f"interpolate of shape {tuple(x.shape)} needs a positive size or scale_factor for each dim after the "
            f"second, got size={size} and scale_factor={scale_factor}"
        )
    if size is None and (recompute_scale_factor or mode == "area"):
        size = listed = [math.floor(extent * factor) for extent, factor in zip(x.shape[2:], listed)]
    if mode == "area":
        return getattr(F, f"adaptive_avg_pool{count}d")(x, listed)
    if mode not in _RADIUS:
        raise ShardValueError(f"mode must be one of {[*_RADIUS, 'area']} for a ShardTensor, got {mode!r}")
    options = {"mode": mode, "align_corners": align_corners, "antialias": antialias}
    x = settled(x, grouped=range(2, x.ndim))

    # torch's own kernel takes the dims that are whole, and those that grow by a whole factor.
    factors = {}
    for i, index in enumerate(range(2, x.ndim)):
        dim = dims_of(x)[index]
        factor = listed[i] if size is None else listed[i] / dim.extent
        if dim.axes and (factor % 1 or align_corners or antialias):
            exact = torch.float64 if x.dtype is torch.float64 else torch.float32
            asked = (None, listed[i]) if size is None else (listed[i], None)
            x = _resample(x, index, _interpolation_taps(dim.extent, *asked, exact, count, tuple(options.items())))
            factor, listed[i] = 1, 1 if size is None else listed[i]
        if dim.axes:
            factors[index] = int(factor)
    mesh, dims, local = x.mesh, dims_of(x), local_of(x)
    crops = {index: (0, local.shape[index]) for index in (0, 1)}
    for index, factor in factors.items():
        dim, radius = dims[index], _RADIUS[mode] * (factor > 1)
        windows = [(max(a - radius, 0), min(b + radius, dim.extent)) if a < b else (a, a) for a, b in dim.spans]
        local, (start, stop) = fetch_rows(local, mesh, index, dim, windows), dim.own(mesh)
        crops[index] = (start - windows[dim.place(mesh)][0]) * factor, (stop - start) * factor
        dims[index] = Dim(dim.axes, tuple(n * factor for n in dim.sizes))
    for index in crops:
        local = lengthened(local, index, 1 + antialias)  # torch's antialiasing is wrong for a width of 1
    if size is not None:
        listed = [local.shape[d] * factors[d] if d in factors else n for d, n in enumerate(listed, 2)]
    local = cropped(func(local, *((None, listed) if size is None else (listed, None)), **options), crops)
    return from_block(local, mesh, [dim if dim.axes else whole_dim(n) for dim, n in zip(dims, local.shape)])


def _output_sizes(func: Func, x: ShardTensor, output_size: Any) -> dict[int, int]:
    spatial = spatial_dims(func, x)
    listed = list(output_size) if isinstance(output_size, Sequence) else [output_size] * len(spatial)
    if len(listed) != len(spatial) or not all(x.shape[index] for index in spatial):
        raise ShardValueError(f"{func.__name__} cannot make output_size={output_size} of shape {tuple(x.shape)}")
    return {index: x.shape[index] if size is None else size for index, size in zip(spatial, listed)}


@rule("F.adaptive_avg_pool1d F.adaptive_avg_pool2d F.adaptive_avg_pool3d")
def adaptive_average(func: Func, x: ShardTensor, output_size: Any) -> Any:
    sizes = _output_sizes(func, x, output_size)
    to_one = [index for index, size in sizes.items() if size == 1]
    x = settled(x.mean(to_one, True) if to_one else x, grouped=sizes)
    for index, size in sizes.items():
        if dims_of(x)[index].axes and size != x.shape[index]:
            outputs, extent = torch.arange(size, device="cpu")[:, None], x.shape[index]
            starts, stops = outputs * extent // size, -(-(outputs + 1) * extent // size)
            rows = starts + torch.arange(int((stops - starts).max()), device="cpu")
            x = _resample(x, index, _without_zeros(rows, (rows < stops).double() / (stops - starts)))
    unsplit = [index for index in sizes if not dims_of(x)[index].axes]
    return locally(
        lambda local: func(local, [n if d in unsplit else local.shape[d] for d, n in sizes.items()]), x, unsplit
    )


@rule("F.adaptive_max_pool1d F.adaptive_max_pool2d F.adaptive_max_pool3d")
def adaptive_maximum(func: Func, x: ShardTensor, output_size: Any, return_indices: bool = False) -> Any:
    sizes = _output_sizes(func, x, output_size)
    if set(sizes.values()) == {1}:
        for index in reversed(list(sizes)):  # so that of equal values the first wins, as in torch
            x = x.max(index, True).values
        return x
    if all(size and not x.shape[index] % size for index, size in sizes.items()):
        return getattr(F, f"max_pool{len(sizes)}d")(x, [x.shape[index] // size for index, size in sizes.items()])
    return locally(lambda local: func(local, list(sizes.values())), x, list(sizes))
