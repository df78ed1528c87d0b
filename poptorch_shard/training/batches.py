"""A step's arguments: what they hold, how many rows, and their parts."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ..collectives.errors import ShardValueError
from ..trees import leaves, map_tensors, tensors_in


class Batch(NamedTuple):
    """The arguments of a call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def named(self, is_leaf: Any = None) -> dict[str, Any]:
        """The leaves, under names such as "args[0]" and "labels"."""
        return {**leaves(self.args, "args", is_leaf), **leaves(self.kwargs, "", is_leaf)}

    def lengths(self) -> dict[str, int]:
        """The size of dim 0 of each tensor that has one."""
        return {name: len(x) for name, x in self.named().items() if isinstance(x, Tensor) and x.ndim}

    def rows(self) -> int:
        """The largest of those. A batch that has none counts as one row."""
        return max(self.lengths().values(), default=1)

    def rows_to_split(self, over: str) -> int:
        """The batch size, if every part would get its own rows of all that has some."""
        if len(set(self.lengths().values())) != 1:
            raise ShardValueError(
                f"to be split over {over}, the tensor arguments need one batch size on dim 0, got {self.lengths()}; "
                'expand those that lack it, or pass batch="local" without accumulation, which cuts nothing'
            )
        size = self.rows()
        for name, value in self.named(lambda v, _: isinstance(v, list) and len(v) == size and not _has_rows(v)).items():
            if size and not isinstance(value, Tensor) and size in _lengths(value):
                raise ShardValueError(
                    f"{name} is a {type(value).__name__} as long as the batch, but only tensors are split over "
                    f"{over}; make it a tensor or a dict of them, or a tuple if every part should get all of it"
                )
        return size

    def parts(self, sizes: Sequence[int], start: int = 0) -> Iterator[tuple[Batch, int]]:
        """Consecutive parts from row `start`, each with its number of rows."""
        for size, stop in zip(sizes, accumulate(sizes)):
            rows = slice(start + stop - size, start + stop)
            yield map_tensors(lambda x, _, rows=rows: x[rows] if x.ndim else x, self), size  # type: ignore[misc]

    def stand_in(self) -> Batch:
        """One row, for a replica that has none but must run the model: the first, else zeros."""

        def row(x: Tensor, _: str) -> Tensor:
            return x if not x.ndim else x[:1] if len(x) else x.new_zeros(1, *x.shape[1:])

        return Batch(*map_tensors(row, self))

    def to(self, device: torch.device) -> Batch:
        """The batch on the model's device."""
        return self if device.type == "cpu" else Batch(*map_tensors(lambda x, _: _sent(x, device), self))


def _sent(x: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda" or not x.is_cpu or x.layout is not torch.strided or x.requires_grad:
        return x.to(device)
    # The host need not wait for the GPU. The copy is ours, since the caller may reuse a pinned tensor at once.
    return torch.empty_like(x, pin_memory=True).copy_(x).to(device, non_blocking=True)


def _has_rows(value: Any) -> bool:
    return any(x.ndim for x in tensors_in(value))


def _lengths(value: Any) -> list[int]:
    """The lengths of a list, an array or the like, or of the tensors in an object that we cannot rebuild."""
    if isinstance(value, (str, bytes, set, frozenset, type, nn.Module)) or getattr(value, "shape", None) == ():
        return []
    inside = [len(x) for x in getattr(value, "__dict__", {}).values() if isinstance(x, Tensor) and x.ndim]
    return [len(value), *inside] if hasattr(value, "__len__") else inside
