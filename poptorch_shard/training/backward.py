"""Runs one part's backward pass, so that each sum in its loss gets the gradient that it has in the whole batch's."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..collectives.errors import ShardValueError
from ..collectives.gradient_routes import nodes_behind
from .formula import Formula
from .weighting import Refusal, Slopes, ratio_of, slopes_at


def seeds_of(formula: Formula, slopes: Slopes) -> dict[int, Tensor]:
    """The gradients of the trained leaves' own values, if their amounts have these. A mean over nothing gets none."""
    trained = ((place, x, formula.factors[place]) for place, x in slopes.items() if formula.leaves[place].is_trained)
    return {place: (x * factor).where(torch.as_tensor(factor, device="cpu") != 0, 0.0) for place, x, factor in trained}


def run_backward(loss: Tensor, formula: Formula | None, slopes: Slopes, is_tied: bool, is_wrapped: bool) -> None:
    """Give the formula's amounts the gradients `slopes`.

    If the replicas are tied, it runs even for nothing. A wrapper around the model waits for the loss's gradient.
    """
    seeds = {} if formula is None else seeds_of(formula, slopes)
    if formula is not None and (factor := _factor_for(loss, formula, seeds)) is not None:
        return torch.autograd.backward(loss, torch.full_like(loss, factor))
    counts = any(seed.any() for seed in seeds.values())
    roots = [(formula.leaves[place].tensor, seed) for place, seed in seeds.items()] if formula else []
    if any(x is None and seed.any() for x, seed in roots):
        problem = "the loss has terms inside a custom autograd Function, which need different weights"
        raise ShardValueError(*Refusal.of(problem).args)  # perhaps on this replica alone
    if counts or is_tied:
        grads = [(x, seed.to(x).reshape(x.shape)) for x, seed in roots if x is not None]
        grads += [(loss, torch.zeros_like(loss))] if is_wrapped or not grads else []
        if (is_wrapped or not counts) and not loss.isfinite():
            _drop_nans_in_backward(loss)
        torch.autograd.backward(*map(list, zip(*grads)))  # type: ignore[arg-type]


def _factor_for(loss: Tensor, formula: Formula, seeds: dict[int, Tensor]) -> float | None:
    """The gradient of the loss itself that gives the leaves these, if one does, as it does for a loss of one term."""
    if not math.isfinite(formula.value) or not (loss.requires_grad or formula.value):  # it has counted nothing
        return None
    own = seeds_of(formula, slopes_at(formula, formula.amounts)[1])
    return ratio_of({place: seeds.get(place, 0 * x) for place, x in own.items()}, own)


def _drop_nans_in_backward(loss: Tensor) -> None:
    """For a loss that counts nothing: its gradient of 0 may be divided by that count, and then reach other replicas."""

    def cleaned(grads: Any, _: object) -> tuple[Any, ...]:
        return tuple(x.masked_fill(x.isnan(), 0) if x is not None and x.layout is torch.strided else x for x in grads)

    for node in nodes_behind(loss.grad_fn):
        if node.next_functions:  # a parameter's node may outlive the pass
            node.register_hook(cleaned)
