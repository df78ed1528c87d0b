"""Dropout and random tensors: each block draws its own numbers, and its copies draw the same."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...collectives.runtime import is_tracing
from ...layout.mesh import Mesh, exchange_over
from ...layout.spec import block_index
from .. import ops
from ..dims import axes_of, dims_of, local_of, settled
from ..dispatch import Func, rule, unsupported
from ..shard_tensor import ShardTensor

# These drop whole channels. An input with this many dims has no batch dim.
_UNBATCHED = {F.dropout1d: 2, F.dropout2d: None, F.dropout3d: 4, F.feature_alpha_dropout: None}


@contextmanager
def drawing(mesh: Mesh, axes: Sequence[int], device: torch.device) -> Iterator[None]:
    """Use a random stream that differs only along the mesh `axes`.

    Its seed comes from the first member's stream. All take one number from their own, however uneven their blocks
    are, and activation checkpointing restores that stream, so it draws the same again.
    """
    seed = exchange_over(mesh, int(torch.randint(1 << 62, (), device="cpu")))[0]
    seed += block_index(mesh, axes, mesh.get_coordinate() or ())
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


@rule("F.dropout F.alpha_dropout F.dropout1d F.dropout2d F.dropout3d F.feature_alpha_dropout", traces=True)
@rule("torch.dropout", traces=True)
def dropout(func: Func, x: ShardTensor, p: float, training: bool = False, **kwargs: Any) -> ShardTensor:
    if not (p and kwargs.get("train", training)):
        return x._derive(func(local_of(x), p, False), x.spec)
    if is_tracing():
        unsupported("active dropout on the IPU")
    x = settled(x)
    drawn = x.ndim if func not in _UNBATCHED else 1 if _UNBATCHED[func] == x.ndim else 2
    with drawing(x.mesh, axes_of(dims_of(x)[:drawn]), x.device):
        return x._derive(func(local_of(x), p, True), x.spec)


@rule("rand_like randn_like randint_like bernoulli")
def draw(func: Func, x: ShardTensor, *args: Any, **kwargs: Any) -> ShardTensor:
    if kwargs.get("generator") is not None:
        unsupported("generator=, since each block has a stream of its own")
    x = settled(x)
    with drawing(x.mesh, axes_of(dims_of(x)), torch.empty(0, device=kwargs.get("device") or x.device).device):
        return x._derive(*ops.typed(func(local_of(x), *args, **kwargs), x.spec))


@rule("Tensor.bernoulli_ Tensor.uniform_ Tensor.normal_")
def redraw(func: Func, x: ShardTensor, *args: Any, **kwargs: Any) -> ShardTensor:
    if any(isinstance(each, ShardTensor) for each in (*args, *kwargs.values())):
        unsupported(f"{func.__name__} with a tensor as an argument")

    def filled(local: Tensor, **options: Any) -> Tensor:
        return func(torch.empty_like(local), *args, **options)  # type: ignore[no-any-return]

    return x.copy_(draw(filled, x, **kwargs))  # type: ignore[no-any-return]
