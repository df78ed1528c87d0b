"""Runs a torch function on each replica's blocks, once those are split alike.

Each dim of an operand has a label, as in an einsum. Dims with equal labels are split in the same way, and one whose
label is None is made whole.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Collection, Hashable, Sequence

import torch
from torch import Tensor

from ..collectives.cuts import with_extent
from ..collectives.errors import ShardValueError
from .dims import Dim, axes_of, chunked, dims_of, from_block, homes_of, whole_dim, working_block
from .ops import Labels
from .shard_tensor import ShardTensor


def labels_without(t: ShardTensor, unsplit: Collection[int]) -> list[int | None]:
    """Each dim's number as its label. The dims `unsplit` get none, and so are made whole."""
    return [None if dim in unsplit else dim for dim in range(t.ndim)]


def dims_by_label(operands: Sequence[tuple[ShardTensor, Labels]]) -> dict[Hashable, Dim]:
    """One way to split each label of some tensors. The largest tensor that an axis splits decides for that axis."""
    mesh, ranked = operands[0][0].mesh, sorted(operands, key=lambda operand: -math.prod(operand[0].shape))
    choices: list[Hashable | None] = [None] * mesh.ndim
    for t, labels in reversed(ranked):
        homes = homes_of(t, [index for index, label in enumerate(labels) if label is None])
        choices = [choice if home is None else labels[home] for choice, home in zip(choices, homes)]
    found: dict[Hashable, Dim] = {}
    for t, labels in reversed(ranked):
        for label, dim in zip(labels, dims_of(t)):
            if label is None:
                continue
            axes = tuple(axis for axis, choice in enumerate(choices) if choice == label)
            if found.setdefault(label, chunked(mesh, axes, dim.extent)).extent != dim.extent:
                shapes = " and ".join(str(tuple(each.shape)) for each, _ in operands)
                raise ShardValueError(f"shapes {shapes} do not fit together; these are the whole tensors' shapes")
            if dim.axes == axes:
                found[label] = dim
    return found


def aligned(*operands: tuple[ShardTensor, Labels]) -> tuple[list[Tensor], dict[Hashable, Dim]]:
    """The blocks of labelled tensors, split alike along equal labels and whole where they have none; and those dims."""
    found = dims_by_label(operands)
    working = axes_of(found.values())
    blocks = [
        working_block(t, working, [found.get(label) or whole_dim(extent) for label, extent in zip(labels, t.shape)])
        for t, labels in operands
    ]
    return blocks, found


def map_blocks(fn: Callable[..., Any], result: Labels, *operands: tuple[ShardTensor | None, Labels]) -> Any:
    """`fn` of the `aligned` blocks, as a tensor or several with the labels `result`. An operand may be None.

    Where a label that the result lacks is split, the result is Partial.
    """
    given = [(t, labels) for t, labels in operands if t is not None]
    mesh, (blocks, found) = given[0][0].mesh, aligned(*given)
    # Many kernels refuse an empty dim, so a row of zeros stands in.
    split = {label: dim for label, dim in found.items() if label in result and dim.axes}
    empty = {label for label, dim in split.items() if not dim.size(mesh)}
    for index, (_, labels) in enumerate(given):
        for dim in (dim for dim, label in enumerate(labels) if label in empty):
            blocks[index] = lengthened(blocks[index], dim, 1)
    out = fn(*(None if t is None else blocks.pop(0) for t, _ in operands))

    def finish(local: Tensor) -> ShardTensor:
        local = cropped(local, {dim: (0, 0) for dim, label in enumerate(result) if label in empty})
        dims = [found.get(label) or whole_dim(extent) for label, extent in zip(result, local.shape)]
        return from_block(local, mesh, dims, axes_of(dim for label, dim in found.items() if label not in result))

    return each_of(finish, out)


def cat(blocks: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat`, whose own backward would leave a tensor of shape (0,) out of the graph of second derivatives."""
    return torch.cat(list(blocks), dim) if blocks[0].ndim > 1 else torch.cat([block[None] for block in blocks], 1)[0]


def lengthened(local: Tensor, dim: int, extent: int) -> Tensor:
    """`local`, with zeros after it along `dim` if it is shorter than `extent`."""
    missing = extent - local.shape[dim]
    return local if missing <= 0 else cat([local, local.new_zeros(with_extent(local.shape, dim, missing))], dim)


def cropped(local: Tensor, crops: dict[int, tuple[int, int]]) -> Tensor:
    """For each dim in `crops`, the rows with that start and length."""
    for index, (start, length) in crops.items():
        local = local if length == local.shape[index] else local.narrow(index, start, length)
    return local


def each_of(fn: Callable[[Any], Any], result: Any) -> Any:
    """`fn` of a tensor, or of each in a tuple such as `(values, indices)`."""
    return type(result)([fn(each) for each in result]) if isinstance(result, tuple) else fn(result)


def locally(fn: Callable[[Tensor], Any], x: ShardTensor, dims: Sequence[int]) -> Any:
    """`fn` of blocks in which `dims` are whole. It may change their sizes, but must keep them."""
    labels = labels_without(x, dims)
    return map_blocks(fn, labels, (x, labels))
