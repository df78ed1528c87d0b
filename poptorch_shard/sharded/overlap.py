"""What layers need to hide their transfers behind products, on a back end that moves data while they compute.

    forward    a row layer sums each chunk of its rows behind the product of the next
    backward   the column layers do the same with their input's gradient, and then compute the block's weight gradients

For the latter, a node leaves work to a `Later`, whose own node is older. Of the nodes that are ready, autograd runs the
youngest first. So a block makes the `Later` of its input, then those of its weights, and then the node that starts the
sum. Any other order would give the same gradients, only with less overlap.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from ..collectives.compat import backward_pass_id, eager, is_compiling
from ..collectives.group import ActiveGroup, Pending
from ..compat.torch import is_in_graph

MOST_CHUNKS = 4
# The least that a chunk must have, so that its product is as fast for each row as the whole, and its call is cheap.
LEAST_ON_CPU = 128, 256 << 10  # rows and bytes
LEAST_ON_GPU = 1024, 8 << 20


def overlaps(group: ActiveGroup, x: Tensor) -> bool:
    """Whether eager code can work while `x` is transferred. A compiler orders its graph by itself."""
    return not (is_compiling() or group.is_traced) and group.size > 1 and group.can_overlap(x) and not is_in_graph(x)


def choose_chunks(shape: Sequence[int], like: Tensor) -> int:
    """In how many chunks a tensor of this unsplit `shape` should move, where transfers overlap."""
    rows, (least_rows, least_bytes) = math.prod(shape[:-1]), LEAST_ON_CPU if like.is_cpu else LEAST_ON_GPU
    return max(1, min(MOST_CHUNKS, rows // least_rows, rows * shape[-1] * like.element_size() // least_bytes))


class Later:
    """The place in a backward pass at which a tensor's gradient is made, or awaited."""

    def __init__(self) -> None:
        self._jobs: dict[int, Pending] = {}  # by backward pass

    def alias(self, x: Tensor) -> Tensor:
        """The tensor to compute with in the place of `x`."""
        return _Finish.apply(x, self)  # type: ignore[no-any-return, no-untyped-call]

    def leave(self, job: Pending) -> None:
        """In backward: `job` will give the alias' gradient. It must hold only detached tensors, or the graph leaks."""
        self._jobs[backward_pass_id()] = job

    def finish(self) -> Tensor | None:
        """Run what this pass has left, if anything."""
        job, self._jobs = self._jobs.get(backward_pass_id()), {}
        return None if job is None else job()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, later: Later) -> Tensor:
        ctx.later = later
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    @eager
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        left = ctx.later.finish()
        return left if grad is None else grad if left is None else grad + left, None
