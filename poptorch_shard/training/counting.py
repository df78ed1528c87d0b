"""Finds out what a loss is a mean over, by watching it being computed.

A model may shift, mask or weight its labels in any way, so they do not tell. But whatever it does ends in a
cross-entropy, and from there to the loss are only a few operations to follow. They show what the sum of its
terms is divided by. A constant factor in that does no harm, since every part of the batch has it:

    F.cross_entropy(logits, labels)                       n, the labels that are not ignored
    F.cross_entropy(..., reduction="none").sum() / m      m
    0.5 * F.cross_entropy(logits, labels) * n / rows      2 * rows
    either + anything else                                no plain mean
"""

from __future__ import annotations

import inspect
from typing import Any, Callable, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..collectives.compat import compilable, is_compiling, starts_no_graph
from ..nn.loss import on_loss

_LOSSES = tuple(getattr(F, name) for name in ("cross_entropy", "nll_loss", "linear_cross_entropy") if hasattr(F, name))
# These count every element, so only what their sum is then divided by can tell more than the rows do.
_BY_ELEMENT = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
)
_SIGNATURES = {loss: inspect.signature(loss) for loss in _LOSSES}


def _spellings(*names: str) -> tuple[Any, ...]:
    """torch's functions and the tensors' methods of these names, in place too."""
    forms = [form for name in names for form in (name, f"{name}_", f"__{name}__")]
    return tuple(
        getattr(owner, form) for owner in (torch, Tensor) for form in forms if callable(getattr(owner, form, 0))
    )


_DIVISIONS = _spellings("div", "truediv", "itruediv", "true_divide")
_PRODUCTS = _spellings("mul", "rmul", "imul")
_MEANS = _spellings("mean")
_SAME_SUM = _spellings(
    "to", "float", "double", "type_as", "clone", "detach", "view", "reshape", "squeeze", "sum", "neg"
)


class Origin(NamedTuple):
    """How a value comes from cross-entropies: the sum of their terms, times `factors`, over `divisors`."""

    labels: tuple[Any, ...]  # how many each cross-entropy counted
    divisors: tuple[Any, ...] = ()
    factors: tuple[Any, ...] = ()
    is_plain: bool = True  # whether that is all there is to it


class LossWatcher(TorchFunctionMode):
    """Notes the `Origin` of the tensors that are computed inside its block."""

    def __init__(self) -> None:
        super().__init__()
        self._found: list[tuple[Tensor, Origin]] = []  # it holds the tensors, so that no others get their ids
        self._by_id: dict[int, Origin] = {}
        self._indexed = 0  # how many of the first are in the second

    def __enter__(self) -> Any:
        self._outer, on_loss.listener = on_loss.listener, self._note_loss
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        on_loss.listener = self._outer
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def _note_loss(self, loss: Tensor, count: Any, is_mean: bool) -> None:
        self._found.append((loss, Origin((count,), (count,) if is_mean else ())))

    def _note_call(self, func: Any, args: Any, kwargs: Any, out: Tensor, count: Callable[[Any], Any]) -> None:
        """Note a call of one of torch's cross-entropies. `count` takes its arguments by name."""
        call = _SIGNATURES[func].bind(*args, **kwargs)
        call.apply_defaults()
        self._note_loss(out, count(call.arguments), call.arguments["reduction"] == "mean")

    def origin_of(self, value: object) -> Origin | None:
        """None for what does not depend on a cross-entropy."""
        if is_compiling():  # a graph's tensors have no ids
            return next((origin for x, origin in self._found[::-1] if isinstance(value, Tensor) and x is value), None)
        self._by_id.update((id(x), origin) for x, origin in self._found[self._indexed :])
        self._indexed = len(self._found)
        return self._by_id.get(id(value))

    @starts_no_graph
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._found or func in _LOSSES or func in _BY_ELEMENT:
            return self._follow(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    @compilable
    def _follow(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        out = func(*args, **kwargs)
        if func in _LOSSES:
            self._note_call(func, args, kwargs, out, _count)
        elif func in _BY_ELEMENT and kwargs.get("reduction") == "sum" and self.origin_of(args[0]) is None:
            self._note_loss(out, args[0].numel(), False)
        elif isinstance(out, Tensor) and out.is_floating_point():
            origin = self._of_result(func, args, out)
            if origin is not None:
                self._found.append((out, origin))
        return out

    def _of_result(self, func: Any, args: Any, out: Tensor) -> Origin | None:
        operands = [each for arg in args for each in (arg if isinstance(arg, (list, tuple)) else [arg])]
        known = [(each, origin) for each, origin in zip(operands, map(self.origin_of, operands)) if origin is not None]
        if not known:
            return None
        x, origin = known[0]
        if len(known) == 1 and x is args[0] and func in _SAME_SUM:
            return origin
        if len(known) == 1 and func in _MEANS:
            return origin._replace(divisors=(*origin.divisors, x.numel() // (out.numel() or 1))) if x.ndim else origin
        other = next((each for each in operands if each is not x), None)
        is_number = isinstance(other, (int, float)) or getattr(other, "ndim", None) == 0
        if len(known) == 1 and is_number and not (origin.divisors and getattr(other, "requires_grad", False)):
            if func in _DIVISIONS and x is args[0]:
                return origin._replace(divisors=(*origin.divisors, other))
            if func in _PRODUCTS:
                return origin._replace(factors=(*origin.factors, other))
        labels = _distinct([count for _, each in known for count in each.labels])
        if any(not each.is_plain or _is_finished(value, each) for value, each in known):
            return Origin(labels, is_plain=False)
        return origin._replace(labels=labels) if out.ndim else Origin(labels)


def _distinct(counts: list[Any]) -> tuple[Any, ...]:
    tensors = dict.fromkeys(count for count in counts if isinstance(count, Tensor))
    return (*tensors, *dict.fromkeys(count for count in counts if not isinstance(count, Tensor)))


def _is_finished(value: Tensor, origin: Origin) -> bool:
    """Whether `value` is a mean, as opposed to terms that are yet to be added."""
    return bool(origin.divisors) and (not value.ndim or origin.divisors[0] is origin.labels[0])


def _count(arguments: dict[str, Any]) -> Any:
    """What torch's loss with these arguments divides by, if it takes the mean."""
    target, class_weights, ignored = (arguments[name] for name in ("target", "weight", "ignore_index"))
    if target.is_floating_point():  # probabilities, of which none is ignored
        return target.numel() // target.shape[min(1, target.ndim - 1)]
    counted = target != (-100 if ignored is None else ignored)
    return counted.sum() if class_weights is None else class_weights[target[counted]].sum()
