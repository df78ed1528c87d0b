"""Which outputs of equal parts can be joined into the whole batch's."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy
from torch import Tensor

from ..collectives.errors import ShardValueError
from ..trees import leaves, tensors_in


def check_joinable(output: Any, rows: int) -> list[str]:
    """Raise unless the `output` of a part with `rows` can be joined. Returns the paths that may hold one part's value.

    Those are plain values, which are right if they are constants. A trace cannot try other rows to find that out.
    """

    def has_an_item_per_row(value: Any) -> bool:
        if not isinstance(value, list) or len(value) != rows:
            return False
        lengths = [len(x) for x in tensors_in(value) if x.ndim]
        if tensors_in(value):  # a list such as [logits, loss] may be that long by chance
            return rows not in lengths or any(n % rows for n in lengths)
        return all(item is not None for item in value)

    unsure = []
    for path, value in leaves(output, "output", has_an_item_per_row).items():
        problem = None
        if isinstance(value, list) and tensors_in(value):
            problem = "has an item for each row"
        elif isinstance(value, Tensor) and value.ndim and len(value) % rows:
            problem = f"has shape {tuple(value.shape)} for a part of {rows} rows, so its dim 0 is not the batch's"
        elif isinstance(value, Tensor) and not value.ndim and not value.is_floating_point():
            problem = "is an integer, which may be a count, a maximum or a constant"
        elif isinstance(value, (list, numpy.ndarray, Integral)) and not isinstance(value, bool):
            unsure.append(path)
        if problem is not None:
            raise ShardValueError(
                f"{path} {problem}, and cannot be joined; return a tensor with the rows on dim 0, leave it out of "
                "the output, or do without a data axis and deviceIterations"
            )
    return unsure
