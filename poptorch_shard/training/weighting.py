"""Adds up the sums of a batch's parts, and finds the whole batch's slopes by them."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from ..collectives.errors import ShardTypeError, ShardValueError
from .formula import Amounts, Formula
from .pattern import BRANCHES, Unclear

Slopes = Mapping[int, Tensor]  # the derivatives of a loss by the amounts at those places of its formula

WEIGH_IT = (
    "For the weighted mean of the parts, as DistributedDataParallel gives, pass loss_weight=, a function of one part's "
    "arguments that gives its weight"
)


class Refusal(ShardValueError):
    """The parts of a batch cannot give its result. All replicas of the step raise this together."""

    @classmethod
    def of(cls, problem: object, way_out: str = WEIGH_IT) -> Refusal:
        """With the whole message."""
        return cls(f"the parts of this batch cannot give the whole batch's result: {problem}. {way_out}")


class Told(NamedTuple):
    """What the replicas tell each other of one part's scalar."""

    key: int | None  # of its formula, if it has one
    amounts: Any  # or else why not
    is_empty: bool  # whether it is 0, and has counted nothing

    @classmethod
    def of(cls, formula: Formula) -> Told:
        """For a part that has one."""
        counts = (x for x, leaf in zip(formula.amounts, formula.leaves) if leaf.is_sum and not leaf.pattern.is_learned)
        return cls(formula.key, formula.amounts, formula.value == 0 and not any(counts))


def add_up(parts: Sequence[Told], formulas: Iterable[Formula], name: str) -> tuple[Formula, Amounts] | None:
    """The whole batch's formula and amounts, if that is among the `formulas`.

    An empty part may have another formula: a model's guard against a mean over nothing has left it out.
    """
    counted = [part for part in parts if not part.is_empty] or [part for part in parts if part.key is not None][:1]
    if problem := next((part.amounts for part in counted or parts if part.key is None), None):
        raise Unclear(problem)
    formula = next((each for each in formulas if counted and each.key == counted[0].key), None)
    if formula is None:
        return None
    if any(part.key != formula.key for part in (parts if any(x.pattern.is_size for x in formula.leaves) else counted)):
        raise Unclear(f"{name} {BRANCHES}")
    totals = []
    for leaf, amounts in zip(formula.leaves, zip(*(part.amounts for part in parts if part.key == formula.key))):
        if leaf.is_sum:
            totals.append(list(map(sum, zip(*amounts))) if isinstance(amounts[0], list) else sum(amounts))
        elif len(set(map(repr, amounts))) == 1 or (each := torch.tensor(amounts).double()).allclose(each[:1]):
            totals.append(amounts[0])
        else:
            raise Unclear(f"{name} uses a value that differs by part, but is not seen to be a sum: {amounts!s:.80}")
    return formula, totals


def slopes_at(formula: Formula, amounts: Amounts) -> tuple[float, Slopes]:
    """The value, and its derivatives by the amounts through which gradients may pass."""
    places = [place for place, leaf in enumerate(formula.leaves) if leaf.is_trained or leaf.pattern.is_learned]
    value, slopes = formula.evaluate(amounts, places)
    return float(value), dict(zip(places, slopes))


def ratio_of(wanted: Slopes, given: Slopes) -> float | None:
    """The number that turns the `given` slopes into the `wanted` ones, if one does."""
    a, b = ([x for place in given for x in each[place].reshape(-1).tolist()] for each in (wanted, given))
    ratio = next((x / y for x, y in zip(a, b) if y), 0.0)
    is_exact = all(math.isclose(x, y * ratio, rel_tol=1e-6) for x, y in zip(a, b))
    return ratio if is_exact and math.isfinite(ratio) else None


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
