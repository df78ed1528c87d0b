"""`distance_matrix`: the distances between M and N vectors of K features, without all M x N x K differences at once."""

from __future__ import annotations

import torch
from torch import Tensor

from ..collectives.compat import is_compiling
from ..collectives.errors import ShardError, ShardTypeError, ShardValueError
from ..collectives.runtime import is_tracing
from ..proxy import check_plain

_HOST_PIECE = 1 << 26  # differences. On CUDA, the backward pass of `cdist` holds all that it is given.


class _UnknownNormError(ShardError, NotImplementedError):
    """What Graphcore's add-on raises, as one of this package's errors."""


def distance_matrix(tensor1: Tensor, tensor2: Tensor, p: int) -> Tensor:
    """The `(M, N)` distances in the `p`-norm between the rows of `(M, K)` and `(N, K)` tensors. `p` is 1 or 2.

    It is differentiable once, in both. Equal rows are at distance zero exactly, with a gradient of zero.

    >>> ps.distance_matrix(torch.tensor([[0.0, 0.0], [3.0, 4.0]]), torch.tensor([[3.0, 4.0]]), 2)
    tensor([[5.],
            [0.]])
    """
    check_plain(tensor1=tensor1, tensor2=tensor2)
    if not isinstance(p, (int, float)) or p not in (1, 2):
        raise _UnknownNormError(f"p must be 1 or 2, got {p!r:.60}; torch.cdist has the other norms")
    if tensor1.ndim != 2 or tensor2.ndim != 2 or tensor1.shape[1] != tensor2.shape[1]:
        raise ShardValueError(
            f"distance_matrix needs shapes (M, K) and (N, K), got {tuple(tensor1.shape)} and {tuple(tensor2.shape)}; "
            "reshape them to one row for each vector"
        )
    if not (tensor1.is_floating_point() and tensor2.is_floating_point()):
        raise ShardTypeError(f"distance_matrix needs floats, got {tensor1.dtype} and {tensor2.dtype}; cast them")
    if tensor1.device != tensor2.device:
        raise ShardValueError(f"tensor1 is on {tensor1.device} but tensor2 is on {tensor2.device}; move one of them")
    dtype = torch.promote_types(tensor1.dtype, tensor2.dtype)
    a, b = (x.to(torch.promote_types(dtype, torch.float32)) for x in (tensor1, tensor2))
    if not a.numel() or not b.numel():
        return (a.sum(1)[:, None] + b.sum(1)).to(dtype)
    if not is_compiling() and is_tracing():
        from .traced_distances import traced_distances

        return traced_distances(a, b, p).to(dtype)
    # A matrix product would be faster for p=2, but leaves near rows with few correct digits.
    pieces = a.split(max(1, _HOST_PIECE // b.numel()))
    return torch.cat([torch.cdist(rows, b, p, "donot_use_mm_for_euclid_dist") for rows in pieces]).to(dtype)
