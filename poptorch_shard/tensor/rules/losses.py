"""Losses: each element's own, and then their sum or their mean over the whole tensor."""

from __future__ import annotations

import inspect
from functools import lru_cache
from typing import Any

import torch.nn.functional as F

from ...collectives.errors import ShardValueError
from ..blockwise import labels_without, map_blocks
from ..dims import widened
from ..dispatch import Func, rule, unsupported
from ..shard_tensor import ShardTensor
from .elementwise import elementwise

_signature = lru_cache(maxsize=None)(inspect.signature)


def _options(func: Func, args: Any, kwargs: Any) -> dict[str, Any]:
    """A loss's arguments by name."""
    bound = _signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    options = dict(bound.arguments)
    if options.get("size_average") is not None or options.get("reduce") is not None:
        raise ShardValueError(f"{func.__name__} of a ShardTensor takes no size_average or reduce; pass reduction=")
    return options


def _reduced(each: ShardTensor, reduction: str, count: Any) -> Any:
    if reduction not in ("none", "sum", "mean"):
        raise ShardValueError(f'reduction must be "none", "sum" or "mean", got {reduction!r}')
    if reduction == "none":
        return each
    total = widened(each).sum()
    return (total if reduction == "sum" else total / count).to(each.dtype)


@rule("""F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.soft_margin_loss F.poisson_nll_loss F.kl_div
    F.binary_cross_entropy F.binary_cross_entropy_with_logits""")
def by_element(func: Func, *args: Any, **kwargs: Any) -> Any:
    options = _options(func, args, kwargs)
    x, reduction = options["input"], options["reduction"]
    if not func.__name__.startswith("binary") and options.get("weight") is not None:
        unsupported(f"{func.__name__} with a weight (multiply its reduction='none' by that)")
    each = elementwise(func, **{**options, "reduction": "none"})
    if func is F.kl_div and reduction == "batchmean":
        return _reduced(each, "mean", x.shape[0] if x.ndim else 1)
    return _reduced(each, reduction, each.numel())


@rule("F.cross_entropy F.nll_loss")
def by_class(func: Func, *args: Any, **kwargs: Any) -> Any:
    options = _options(func, args, kwargs)
    x, target, weight, reduction = (options.pop(name) for name in ("input", "target", "weight", "reduction"))
    labels = labels_without(x, [min(1, x.ndim - 1)])
    places, is_soft = [label for label in labels if label is not None], target.shape == x.shape
    if not is_soft and target.ndim != len(places):
        raise ShardValueError(f"a target of shape {tuple(target.shape)} does not fit logits of shape {tuple(x.shape)}")
    operands = (x, labels), (target, labels if is_soft else places), (weight, [None])
    each = map_blocks(lambda *local: func(*local, reduction="none", **options), places, *operands)
    if is_soft or reduction != "mean":
        return _reduced(each, reduction, each.numel())
    counted = target != options["ignore_index"]
    if weight is not None:
        counted = widened(weight.detach())[target.long().masked_fill(~counted, 0)] * counted
    return _reduced(each, reduction, counted.sum())
