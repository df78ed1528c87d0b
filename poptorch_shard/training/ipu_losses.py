"""How the parts of a batch add up to its loss on the IPU, where PopTorch gives them equal weights.

A trace shows what a loss is divided by, but has no values. So it settles only whether the parts are to be added. The
counts leave the IPU beside the loss, and the host warns if they call for unequal weights.
"""

from __future__ import annotations

import warnings
from typing import Any, Mapping, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..collectives.compat import map_nested
from ..plans.transformers.pretrained import IGNORED_LABEL, compares_rows
from ..trees import tensors_in
from .batches import Batch
from .counting import LossWatcher, Origin

_CROSS_ENTROPIES = {F.cross_entropy, F.nll_loss}
_CONVERSIONS = {"to", "float", "double", "half", "type_as", "clone", "detach", "view", "reshape", "squeeze"}
_GUARDS = {"clamp", "clamp_min"}
_SUMS = "is a sum over the batch, but PopTorch takes the mean of its parts. Make it a mean"
_UNCLEAR = (
    "may be divided by a count of the whole batch, but is not just a sum over that count, so the step takes the mean "
    "of its parts. Make it a mean, or divide only a sum by an argument named num_items_in_batch"
)
_EXPERTS = "has a term that balances experts over one part at a time. Turn that off to get the whole batch's loss"


class Form(NamedTuple):
    """What a trace has shown of one scalar."""

    is_seen: bool = False  # whether it comes from a loss that was followed
    is_whole: bool = False  # whether it is divided by the whole batch's count, so that the parts add up
    doubt: str = ""


class _Sum(NamedTuple):
    """A sum of anything but a cross-entropy's terms, so far only multiplied and divided."""

    is_over_rows: bool  # as opposed to perhaps over means or weights
    divisors: tuple[Any, ...] = ()
    factors: tuple[Any, ...] = ()


class TraceWatcher(LossWatcher):
    """A `LossWatcher` that needs no values, and also follows the part's 0-d arguments and other sums."""

    def __init__(self, part: Batch) -> None:
        super().__init__()
        named = part.named()
        self._rows = next((len(x) for x in tensors_in(part) if x.ndim), 1)
        self._numbers = [x for x in named.values() if type(x) in (int, float)]
        self._count = next((x for path, x in named.items() if "num_items_in_batch" in path), None)
        # By id, each with the tensor itself, so that no other gets that id.
        self._arguments = {id(x): (x, x) for x in tensors_in(part) if not x.ndim}  # and conversions of them
        self._derived = {key: x for key, (x, _) in self._arguments.items()}  # 0-d, from those and numbers alone
        self._sums: dict[int, tuple[Tensor, _Sum]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        out = func(*args, **kwargs)
        if func in _CROSS_ENTROPIES:
            self._note_call(func, args, kwargs, out, _count)
        elif isinstance(out, Tensor):
            if self._found and out.is_floating_point() and (origin := self._of_result(func, args, out)) is not None:
                self._found.append((out, origin))
            elif args and not out.ndim:
                self._follow_scalar(name, args, kwargs, out)
        return out

    def _follow_scalar(self, name: str, args: Any, kwargs: Mapping[str, Any], out: Tensor) -> None:
        operands = [x for x in args if isinstance(x, Tensor)]
        if name in _CONVERSIONS | _GUARDS and id(args[0]) in self._arguments:
            self._arguments[id(out)], self._derived[id(out)] = (out, self._arguments[id(args[0])][1]), out
        elif operands and all(id(x) in self._derived for x in operands):
            self._derived[id(out)] = out
        elif kwargs.get("reduction") == "sum" or (name == "sum" and getattr(args[0], "ndim", 0)):
            self._sums[id(out)] = out, _Sum(name != "sum")
        elif known := [x for x in operands if id(x) in self._sums]:
            total, others = self._sums[id(known[0])][1], tuple(x for x in args[:2] if x is not known[0])
            if name in _CONVERSIONS or name == "neg":
                self._sums[id(out)] = out, total
            elif name in ("div", "truediv", "itruediv", "true_divide") and known[0] is args[0]:
                self._sums[id(out)] = out, total._replace(divisors=total.divisors + others)
            elif name in ("mul", "rmul", "imul") and len(known) == 1:
                self._sums[id(out)] = out, total._replace(factors=total.factors + others)

    def _is_count(self, x: Any) -> bool:
        """Whether `x` is the argument `num_items_in_batch`."""
        if isinstance(x, Tensor):
            return id(x) in self._arguments and self._arguments[id(x)][1] is self._count
        return isinstance(self._count, (int, float)) and x == self._count

    def _form_of_sum(self, total: Origin | _Sum, is_over_rows: bool) -> Form:
        divisors, factors = total.divisors, total.factors
        by_data = [x for x in (*divisors, *factors) if isinstance(x, Tensor) and id(x) not in self._derived]
        by_argument = is_over_rows and divisors and all(id(x) in self._arguments for x in divisors)
        if not by_data and (by_argument or any(map(self._is_count, divisors))):
            return Form(True, is_whole=True)
        by_rows = [x for x in divisors if not isinstance(x, Tensor) and x and x % self._rows == 0]
        is_mean = any(x is y for x in divisors for y in by_data) and not any(x is y for x in factors for y in by_data)
        if is_mean or (by_rows and not any(x in self._numbers for x in by_rows)):
            return Form(True)
        if any(
            id(x) in self._derived or (not isinstance(x, Tensor) and x in self._numbers) for x in divisors + factors
        ):
            return Form(True, doubt=_UNCLEAR)
        return Form(True, doubt=_SUMS if is_over_rows and not divisors else "")

    def weigh(self, value: Tensor, output: object) -> tuple[Form, list[Tensor]]:
        """The form of a scalar, and the counts in which the parts should agree."""
        origin, counts = self.origin_of(value), []
        if origin is not None and origin.is_plain:
            form = self._form_of_sum(origin, True)
            above, below = ([x for x in side if isinstance(x, Tensor)] for side in (origin.divisors, origin.factors))
            amount = value.new_ones((), dtype=torch.float32)
            for x, power in [(x, power) for side, power in ((above, 1), (below, -1)) for x in side]:
                if not x.requires_grad:
                    amount = amount * x.float() if power > 0 else amount / x.float()
            counts = [amount]
        elif origin is None and id(value) in self._sums:
            total = self._sums[id(value)][1]
            form = self._form_of_sum(total, total.is_over_rows)
            counts = [x for x in total.divisors if isinstance(x, Tensor) and not x.requires_grad]
        else:
            terms = [self._form_of_sum(each, True) for _, each in self._found if each.is_plain]
            terms += [self._form_of_sum(each, each.is_over_rows) for _, each in self._sums.values()]
            is_unclear = any(term.is_whole for term in terms) or (origin is None and self._count is not None)
            form = Form(origin is not None, doubt=_UNCLEAR if is_unclear else "")
            counts = [x for x in (origin.labels if origin else ()) if isinstance(x, Tensor)]
        if origin is not None and not origin.is_plain and compares_rows(output):
            form = form._replace(doubt=_EXPERTS)
        return form, counts


def report(value: Tensor, counts: list[Tensor]) -> Tensor:
    """The counts as an executor's output. `value` comes first, so that PopTorch does not fold it to a constant."""
    return torch.stack([x.detach().float() for x in (value, *counts)]).unsqueeze(0)


def _count(arguments: Mapping[str, Any]) -> Any:
    """What torch's loss with these arguments divides by, if it takes the mean. A trace cannot index by a mask."""
    target, class_weights, ignored = (arguments[name] for name in ("target", "weight", "ignore_index"))
    if target.is_floating_point():  # probabilities, of which none is ignored
        return target.numel() // target.shape[min(1, target.ndim - 1)]
    counted = (target != ignored).to(target.dtype)
    if class_weights is None:
        return counted.sum()
    return (class_weights.detach().float().index_select(0, (target * counted).flatten()) * counted.flatten()).sum()


class OnDevice(TorchFunctionMode):
    """In a training trace: gives the traced parameter to code that holds the host's."""

    def __init__(self, traced: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._traced = traced

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [x for arg in (*args, *(kwargs or {}).values()) for x in (arg if type(arg) in (list, tuple) else [arg])]
        if any(id(x) in self._traced for x in given):
            args, kwargs = map_nested(lambda x: self._traced.get(id(x), x), (args, kwargs))
        return func(*args, **(kwargs or {}))


class Doubts:
    """Says once if equal weights may not give the whole batch's scalars."""

    def __init__(self, parts: int) -> None:
        self._parts, self._has_warned = parts, False  # the parts of one batch; a call may hold several batches

    def check(self, what: str, form: Form, told: Tensor, batch: Batch) -> None:
        """`told` has the `report` of each part of the call."""
        if self._has_warned or form.is_whole:
            return
        counts = told[:, 1:].reshape(len(told) // self._parts, self._parts, told.shape[1] - 1)
        uneven = [each for each in counts if not torch.allclose(each, each[:1], 1e-6, 0, equal_nan=True)]
        message = form.doubt and f"{what} {form.doubt}"
        if not message and (uneven or not form.is_seen) and (name := self._unevenly_padded(batch, len(told))):
            message = (
                f"the parts of {name} have different numbers of ignored labels, but PopTorch gives them equal "
                "weights, so a mean over labels differs from the whole batch's. Pad the parts alike"
            )
        elif not message and uneven:
            message = (
                f"{what} is a mean over different counts in the parts of this batch, {uneven[0].squeeze(1).tolist()}, "
                "but PopTorch gives them equal weights, so it differs from the whole batch's. Divide a sum by the "
                "whole batch's count instead, passed as a 0-d tensor named num_items_in_batch"
            )
        if message:
            self._has_warned = True
            warnings.warn(message, stacklevel=3)

    def _unevenly_padded(self, batch: Batch, parts: int) -> str | None:
        for name, x in batch.named().items():
            if isinstance(x, Tensor) and x.ndim and x.dtype in (torch.int32, torch.int64):
                ignored = (x == IGNORED_LABEL).reshape(parts // self._parts, self._parts, x.numel() // parts).sum(2)
                if (ignored != ignored[:, :1]).any():
                    return name
        return None
