"""Finds out what a loss is a mean over, by watching it being computed.

A model may shift, mask or weight its labels in any way, so they do not tell. But whatever it does ends in a
cross-entropy, which shows the count; and from there to the loss are only a few operations to follow:

    F.cross_entropy(logits, labels)                       a mean over the labels that are not ignored
    F.cross_entropy(..., reduction="none").sum() / n      a mean over n
    0.5 * either                                          the same
    either + anything else                                no plain mean
"""

from __future__ import annotations

import inspect
from typing import Any, Callable, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..collectives.compat import eager
from ..nn.loss import on_loss

_LOSSES = (F.cross_entropy, F.nll_loss)
_SIGNATURES = {loss: inspect.signature(loss) for loss in _LOSSES}
_DIVISIONS = ("div", "truediv", "itruediv", "true_divide")
_SCALINGS = (*_DIVISIONS, "mul", "rmul", "imul", "neg")
_SAME_VALUE = ("to", "float", "double", "type_as", "clone", "detach", "view", "reshape", "squeeze", "mean", "sum")


class Origin(NamedTuple):
    """How a value comes from cross-entropies."""

    counts: tuple[Any, ...] = ()  # what each mean in it is over; none for terms or a sum, not yet divided
    is_plain: bool = True  # whether it is a multiple of one mean, and nothing else
    is_quotient: bool = False  # whether the model did the dividing itself


class LossWatcher(TorchFunctionMode):
    """Notes the `Origin` of the tensors that are computed inside its block."""

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[int, tuple[Tensor, Origin]] = {}  # it holds the tensor, so that no other gets its id

    def __enter__(self) -> Any:
        self._token = on_loss.set(self._note_split_loss)
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        on_loss.reset(self._token)
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def _note_split_loss(self, loss: Tensor, count: Tensor | None) -> None:
        self._found[id(loss)] = loss, Origin(() if count is None else (count,))

    def origin_of(self, value: object) -> Origin | None:
        """None for what does not depend on a cross-entropy."""
        return self._found[id(value)][1] if id(value) in self._found else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._found or func in _LOSSES:
            return self._follow(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    @eager
    def _follow(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        out = func(*args, **kwargs)
        if isinstance(out, Tensor) and out.is_floating_point():
            origin = _of_loss(func, args, kwargs) if func in _LOSSES else self._of_result(func, args, out)
            if origin is not None:
                self._found[id(out)] = out, origin
        return out

    def _of_result(self, func: Callable[..., Any], args: Any, out: Tensor) -> Origin | None:
        operands = [each for arg in args for each in (arg if isinstance(arg, (list, tuple)) else [arg])]
        origins = [origin for origin in map(self.origin_of, operands) if origin is not None]
        if not origins:
            return None
        name, counts = getattr(func, "__name__", "").strip("_"), tuple(n for each in origins for n in each.counts)
        divides = name in _DIVISIONS and self.origin_of(args[0]) is not None
        if not counts:
            if out.numel() == 1 and name == "mean":
                return Origin((args[0].numel(),))
            if not out.ndim and divides and len(origins) == 1:
                return Origin((args[1],), is_quotient=True)
            return Origin()
        constant = not any(isinstance(each, Tensor) and self.origin_of(each) is None for each in operands)
        scales = constant and name in _SCALINGS and (divides or name not in _DIVISIONS)
        if len(origins) == 1 and (scales or name in _SAME_VALUE):
            return origins[0]
        return Origin(counts, False, any(each.is_quotient for each in origins))


def _of_loss(func: Any, args: Any, kwargs: dict[str, Any]) -> Origin | None:
    call = _SIGNATURES[func].bind(*args, **kwargs)
    call.apply_defaults()
    target, class_weights = call.arguments["target"], call.arguments["weight"]
    if target.is_floating_point():  # probabilities, of which none is ignored
        return None
    if call.arguments["reduction"] != "mean":
        return Origin()
    counted = target != call.arguments["ignore_index"]
    return Origin((counted.sum() if class_weights is None else class_weights[target[counted]].sum(),))
