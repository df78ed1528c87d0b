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
from ..plans.transformers import pretrained
from ..trees import tensors_in
from .batches import Batch
from .counting import LossWatcher


class Weight(NamedTuple):
    """What one part's loss is a mean over. Replicas exchange it as a list."""

    amount: float
    rows: int = 1
    labels: float | None = None  # how many its cross-entropies counted, if it has any
    doubt: str = ""  # about the amount: "", "if uneven" or "always"
    is_whole: bool = False  # whether the model has divided by the whole batch's count already
    is_zero: bool = False  # whether the loss is 0, as a model's guard against NaN makes a mean over nothing


class Scale:
    """Weighs the scalars of one part. The model must run inside `watching`."""

    def __init__(self, part: Batch, rows: int, loss_weight: Callable[..., Any] | None, is_whole_batch: bool) -> None:
        self._part, self._rows = part, rows
        self._given = 1.0 if is_whole_batch else 0.0 if not rows else None
        if self._given is None and loss_weight is not None:
            self._given = check_weight("loss_weight's result", loss_weight(*part.args, **part.kwargs))
        tensors = tensors_in(part) if self._given is None else []
        may_be_labels = len(tensors) > 1 or any(not x.is_floating_point() for x in tensors)
        self._watcher = LossWatcher() if may_be_labels else None
        self.watching: Any = self._watcher or nullcontext()

    def weigh(self, loss: Any, output: object, is_users_choice: bool = False) -> Weight:
        """The weight of `loss`, which is in the model's `output`, or which the user's `loss_fn` made of it."""
        if self._given is not None:
            return Weight(self._given)
        rows, named = self._rows, self._part.named()
        origin = self._watcher and self._watcher.origin_of(loss)
        own_labels = pretrained.labels_of(output, loss, named)
        if not origin:
            if own_labels is not None:  # of a fused or compiled loss, say
                return Weight(own_labels, rows, own_labels, "if uneven")
            return Weight(rows, rows, is_zero=bool(self._watcher and loss == 0))
        labels, factor = sum(map(float, origin.labels)), math.prod(map(_size, origin.factors))
        if not origin.is_plain or not factor:
            mostly_one_mean = own_labels is not None and len(origin.labels) == 1
            doubt = "always" if pretrained.compares_rows(output) else "if uneven"
            return Weight(labels if mostly_one_mean else rows, rows, labels, doubt)
        if not origin.divisors and not origin.factors:  # a sum
            return Weight(rows, rows, labels, "always")
        amount = math.prod(map(_size, origin.divisors)) / factor
        doubt, is_whole = "if uneven" if is_users_choice else "", False
        if len(origin.divisors) == 1 and (divisor := origin.divisors[0]) is not origin.labels[0]:
            numbers = [x for x in named.values() if type(x) in (int, float) or getattr(x, "ndim", None) == 0]
            is_argument = isinstance(divisor, Tensor) and any(x is divisor for x in numbers)
            is_whole = is_argument or _size(divisor) == pretrained.whole_count(named)
            if not is_whole and _size(divisor) in map(_size, numbers):  # it may be that argument
                doubt = "always"
        return Weight(amount, rows, labels, doubt, is_whole, bool(loss == 0))


def _size(number: Any) -> float:
    return abs(float(number.detach() if isinstance(number, Tensor) else number))


class Total:
    """Adds up the weights of all parts, and says once if that may not give the whole batch's loss."""

    def __init__(self) -> None:
        self._has_warned = False

    def __call__(self, weights: Sequence[Sequence[Any]], what: str, depth: int = 3) -> float:
        parts = [Weight(*weight) for weight in weights]
        rest = [part for part in parts if part.labels and not part.is_zero]
        if len(parts) > 1 and not self._has_warned and _is_in_doubt(parts, rest):
            self._has_warned = True
            warnings.warn(
                f"{what} is not known to be one plain mean over the parts of this batch, so it may differ from the "
                "whole batch's. Pass loss_weight=, a function of one part's arguments that gives the count that "
                "its loss is a mean over",
                stacklevel=depth,
            )
        counted = [part for part in parts if not (part.is_zero and rest) or _is_in_line(part, rest)]
        return next((part.amount for part in parts if part.is_whole), sum(part.amount for part in counted))


def _is_in_line(part: Weight, rest: Sequence[Weight]) -> bool:
    """Whether a part whose loss is 0 was divided as the others were. If not, a guard has replaced a count of 0."""
    return part.labels is not None and any(_follows([part, *rest], "amount", by) for by in ("labels", "rows"))


def _is_in_doubt(parts: Sequence[Weight], rest: Sequence[Weight]) -> bool:
    doubts, seen = {part.doubt for part in parts}, [part for part in parts if part.labels is not None]
    if "always" in doubts or (rest and any(part.labels is None and not part.is_zero for part in parts)):
        return True
    if "if uneven" in doubts:
        return not _follows(seen, "labels", "rows") or any(part.is_whole for part in parts)
    if not rest or rest[0].is_whole:
        return False
    if all(part.amount == part.labels for part in rest):  # with one label a row, is a divisor of 1 the rows or a guard?
        return any(part.is_zero and part.labels == 0 and _is_in_line(part, rest) for part in parts)
    is_constant = len({part.amount for part in rest}) == 1  # a sum over a constant is no mean
    return is_constant and not any(_follows(rest, "amount", by) for by in ("labels", "rows"))


def _follows(parts: Sequence[Weight], field: str, by: str) -> bool:
    """Whether `field` is in proportion to `by`."""
    pairs = [(getattr(part, field), getattr(part, by)) for part in parts]
    return all(math.isclose(a * pairs[-1][1], b * pairs[-1][0], rel_tol=1e-6) for a, b in pairs)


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
