"""Distances in a PopTorch trace, from stock ops.

Working in pieces is not enough: PopART would keep every piece's differences for the backward pass, and it cannot be
given a backward that makes them again. So the value is computed without a gradient. To it is added a term that is
zero, has the right gradient, and needs only small tensors kept. That term is linear in `x - x.detach()`, called the
change of `x` here.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..collectives.ipu import is_differentiable

_LEAST_PIECES, _LARGEST_PIECE = 16, 1 << 22  # differences; but a piece has at least one feature


def traced_distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    """The distances between the rows of two matrices that have elements."""
    if len(a) > len(b):
        return traced_distances(b, a, p).t()
    width = max(1, min(a.shape[1] // _LEAST_PIECES, _LARGEST_PIECE // (len(a) * len(b))))
    pieces = [
        (a[:, start : start + width].t(), b[:, start : start + width].t()) for start in range(0, a.shape[1], width)
    ]
    total = torch.zeros(len(a), len(b), dtype=a.dtype, device=a.device)
    for x, y in pieces:
        differences = x.detach()[:, :, None] - y.detach()[:, None]
        total = total + (differences.abs() if p == 1 else differences * differences).sum(0)
    total = (total if p == 1 else total.sqrt()).detach()
    if not is_differentiable(a):
        return total
    if p == 2:
        return total + _euclidean_change(a, b, total)
    for x, y in pieces:
        total = total + _manhattan_change(x, y)
    return total


def _euclidean_change(a: Tensor, b: Tensor, distances: Tensor) -> Tensor:
    """(a_i - b_j) . (change of a_i - change of b_j) / distance, multiplied out."""
    da, db, centre = a - a.detach(), b - b.detach(), a.detach().mean(0)
    a, b = a.detach() - centre, b.detach() - centre  # a common offset would cancel, and take digits with it
    change = (a * da).sum(1)[:, None] + (b * db).sum(1) - da @ b.t() - a @ db.t()
    return change * torch.where(distances > 0, 1 / distances, torch.zeros_like(distances))


def _manhattan_change(x: Tensor, y: Tensor) -> Tensor:
    """The sum over features of sign(x_i - y_j) * (change of x_i - change of y_j), for `(k, M)` and `(k, N)` tensors.

    Ranks among the x stand in for the M x N signs. With r = #{x < x_i}, low = #{x < y_j} and high = #{x <= y_j}:

        sign(x_i - y_j) = [r >= low] + [r >= high] - 1 = 1 - [low >= r + 1] - [high >= r + 1]
    """
    dx, dy, x, y, size = x - x.detach(), y - y.detach(), x.detach(), y.detach(), x.shape[1] + 1
    ranks = (x[:, :, None] < x[:, None]).to(x.dtype).sum(1)
    low, high = (is_below.to(x.dtype).sum(1) for is_below in (x[:, :, None] < y[:, None], x[:, :, None] <= y[:, None]))
    of_x, of_y = _steps(dx, ranks + 1, size), _steps(dy, low, size) + _steps(dy, high, size)
    return dx.sum(0)[:, None] + dy.sum(0) - (_look_up(of_x, low) + _look_up(of_x, high)).t() - _look_up(of_y, ranks)


def _steps(heights: Tensor, starts: Tensor, size: int) -> Tensor:
    """For `(k, R)` tensors, the `(k, size, R)` table of `height * [position >= start]`, where start < size.

    Each bit of `start`, from the highest, doubles the table's resolution and may move the step on by one. So the
    backward pass needs only those bits.
    """
    features, columns = heights.shape
    table = heights[:, None]
    for power in reversed(range((size - 1).bit_length())):
        is_set, length = starts >= 2**power, -(-size // 2**power)
        starts = starts - is_set.to(starts.dtype) * 2**power
        table = (
            table[:, :, None].expand(features, table.shape[1], 2, columns).reshape(features, -1, columns)[:, :length]
        )
        table = torch.where(is_set[:, None], torch.cat([torch.zeros_like(table[:, :1]), table[:, :-1]], 1), table)
    return table


def _look_up(tables: Tensor, positions: Tensor) -> Tensor:
    """The sum over features of `tables[feature, positions[feature]]`."""
    features, size, columns = tables.shape
    first_rows = torch.arange(features, dtype=torch.int32, device=tables.device)[:, None] * size
    rows = tables.reshape(-1, columns).index_select(0, (positions.to(torch.int32) + first_rows).flatten())
    return rows.reshape(features, -1, columns).sum(0)
