"""The one rule by which the parts of a batch add up to its loss, in training and in evaluation.

Each part's loss is a mean over some count, so the whole batch's is  sum(count * loss) / sum(count).
"""

from __future__ import annotations

import math
import warnings
from contextlib import nullcontext
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from ..collectives.errors import ShardTypeError, ShardValueError
from ..plans import pretrained
from .batches import Batch, tensors_in
from .counting import LossWatcher


class Weight(NamedTuple):
    """What one part's loss is a mean over. Replicas exchange it as a list."""

    amount: float
    per_row: float = 1.0  # the labels that were counted, for each row
    is_sure: bool = True
    is_whole: bool = False  # whether the model has divided by the whole batch's count already


class Scale:
    """Weighs the scalars of one part. The model must run inside `watching`."""

    def __init__(self, part: Batch, rows: int, loss_weight: Callable[..., Any] | None, is_whole_batch: bool) -> None:
        self._part, self._rows = part, rows
        self._given = 1.0 if is_whole_batch else 0.0 if not rows else None
        if self._given is None and loss_weight is not None:
            self._given = check_weight("loss_weight's result", loss_weight(*part.args, **part.kwargs))
        may_be_labels = self._given is None and any(not x.is_floating_point() for x in tensors_in(part))
        self._watcher = LossWatcher() if may_be_labels else None
        self.watching: Any = self._watcher or nullcontext()

    def weigh(self, loss: object, output: object, is_users_choice: bool = False) -> Weight:
        """The weight of `loss`, which is in the model's `output`, or which the user's `loss_fn` made of it."""
        if self._given is not None:
            return Weight(self._given)
        origin = self._watcher and self._watcher.origin_of(loss)
        if origin and origin.counts:
            counts = [float(count) for count in origin.counts]
            whole = origin.is_quotient and counts == [pretrained.whole_count(self._part.named())]
            amount = counts[0] if len(counts) == 1 else self._rows
            return Weight(amount, sum(counts) / self._rows, origin.is_plain and not is_users_choice, whole)
        labels = pretrained.labels_of(output, loss, self._part.named())  # of a fused or compiled loss, say
        return Weight(self._rows) if labels is None else Weight(labels, labels / self._rows, is_sure=False)


class Total:
    """Adds up the weights of all parts, and says once if that may not give the whole batch's loss."""

    def __init__(self) -> None:
        self._has_warned = False

    def __call__(self, weights: Sequence[Sequence[Any]], what: str) -> float:
        parts = [Weight(*weight) for weight in weights]
        alike = all(math.isclose(part.per_row, parts[0].per_row) and not part.is_whole for part in parts)
        if not (alike or all(part.is_sure for part in parts) or self._has_warned):
            self._has_warned = True
            warnings.warn(
                f"the parts of this batch count different numbers of labels, and {what} is not known to be one "
                "plain mean over them, so it may differ from the whole batch's. Pass loss_weight=, a function of "
                "one part's arguments that gives the count that its loss is a mean over",
                stacklevel=3,
            )
        return next((part.amount for part in parts if part.is_whole), sum(part.amount for part in parts))


def check_weight(name: str, value: Any) -> float:
    """`value` as a float, if it can be a count."""
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise ShardTypeError(f"{name} must be a number or a tensor of one element, got {value!r:.60}")
    if not 0 <= (weight := float(value)) < math.inf:
        raise ShardValueError(f"{name} must be a count, 0 or more, got {weight}")
    return weight


def loss_of(output: Any, loss_fn: Callable[[Any], Tensor] | None, has_pretrained: bool) -> Tensor:
    """`loss_fn(output)`, else the output itself, its `loss` or its last item. transformers puts it first."""
    loss: Any = output
    if loss_fn is not None:
        loss = loss_fn(output)
    elif isinstance(output, Mapping) or hasattr(output, "loss"):
        loss = output.get("loss") if isinstance(output, Mapping) else output.loss
    elif isinstance(output, (tuple, list)) and output:
        first, last = (getattr(output[end], "ndim", None) == 0 for end in (0, -1))
        loss = output[0 if has_pretrained and first and not last else -1]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.60}"
        raise ShardTypeError(
            f"the loss must be a tensor of one element, got {got} from a {type(output).__name__}; "
            "give the model its labels, or pass loss_fn="
        )
    return torch.reshape(loss, ()) if loss.ndim else loss
