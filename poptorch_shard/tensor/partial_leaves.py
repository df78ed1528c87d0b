"""Lets an optimizer train a Partial leaf through its `to_local()`.

Every term has the gradient of the whole, so a step on each would move their sum n times as far. Hooks around the step
make position 0 hold the whole while it runs, and drop what the others did:

    terms 0.5, 0.5   ->   1, 0   ->   the step   ->   0.8, -0.2   ->   0.8, 0
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..collectives.compat import keep_step_hooks
from ..collectives.errors import ShardValueError
from ..layout.mesh import is_outside
from ..layout.placements import Placement
from ..layout.spec import ShardSpec
from .ops import Block, replicate

_specs: Any = WeakIdKeyDictionary()  # by term; None where it may also be a parameter in its own right


def note_leaf(local: Tensor, spec: ShardSpec, *, certain: bool) -> None:
    """Note that `local` is a term of one trainable tensor, or may be. A Parameter always stands for itself."""
    if local.is_leaf and spec.sums and not isinstance(local, torch.nn.Parameter):
        _add_hooks()
        _specs[local] = spec if certain else _specs.get(local)


@lru_cache(maxsize=None)
def _add_hooks() -> None:
    keep_step_hooks()
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(lambda optimizer, *_: _drop_steps(_terms(optimizer)))


def _terms(optimizer: Optimizer) -> list[Block]:
    held = [p for group in optimizer.param_groups for p in group["params"] if p in _specs] if _specs else []
    if any(_specs[p] is None for p in held):
        raise ShardValueError(
            "the optimizer holds the to_local() of a Partial that from_local made, and cannot know what to train. For "
            "their sum as one tensor, make it with ps.shard_tensor, or call requires_grad_() on the ShardTensor; "
            "for each replica's term as a parameter of its own, pass an nn.Parameter to from_local"
        )
    return [Block(p, _specs[p]) for p in held if p.requires_grad and not is_outside(_specs[p].mesh)]


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    terms = _terms(optimizer)
    if not terms:
        return None
    with torch.no_grad():
        for term in terms:  # weight decay, for one, needs the whole value
            term.local.copy_(replicate(term, Placement.is_partial).local)
    _drop_steps(terms)

    def after_dropping(closure: Callable[[], Any]) -> Callable[[], Any]:  # L-BFGS calls it between its updates
        def call() -> Any:
            _drop_steps(terms)
            return closure()

        return call

    if callable(kwargs.get("closure")):
        kwargs = {**kwargs, "closure": after_dropping(kwargs["closure"])}
    elif len(args) > 1 and callable(args[1]):  # the first is the optimizer
        args = (args[0], after_dropping(args[1]), *args[2:])
    return args, kwargs


def _drop_steps(terms: list[Block]) -> None:
    for local, spec in terms:
        if any(spec.mesh.get_local_rank(axis) for axis in spec.sums):
            local.detach().zero_()
