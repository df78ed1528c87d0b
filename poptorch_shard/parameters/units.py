"""Keeps the replicas of `fully_shard` in step. A *unit* is the parameters of one call, which travel together.

torch takes for granted that all replicas run the same units and use the same parameters in them. Where they do not, as
with experts, it would gather one unit's weights into another, or add up the gradients of different parameters.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import nn

from ..collectives.compat import eager
from ..collectives.membership import resolve
from ..compat import torch as compat
from ..layout.mesh import Mesh
from . import fsdp
from .holding import meet

_numbers = itertools.count()
_WAY_OUT = "which all its replicas must run in the same order; else apply ps.fully_shard only to a module around it"


def keep_in_step(model: nn.Module, *lines: Mesh | None) -> None:
    """Follow those of the model's units that are spread over one of `lines`. All its members must call this."""
    for module in fsdp.fully_sharded_modules(model):
        for unit in compat.units_of(module):
            parameter = unit.fsdp_params[0].sharded_param
            line = next((each for each in lines if each and fsdp.is_spread_over(parameter, each.ranks)), None)
            if line is not None and "unshard" not in vars(unit):
                number = resolve(line).exchange(next(_numbers))[0]
                follower = _Follower(unit, line, f"{type(module).__name__} (fully_shard's unit {number}, {_WAY_OUT})")
                for member in unit.fsdp_params:
                    setattr(member.sharded_param, fsdp.IN_UNIT, True)
                unit.unshard, unit.post_backward = follower.unshard, follower.post_backward


class _Follower:
    """Takes the place of the unit's two methods that communicate."""

    def __init__(self, unit: Any, line: Mesh, name: str) -> None:
        self._unit, self._line, self._name = unit, line, name

    @eager
    def unshard(self, *args: Any, **kwargs: Any) -> None:
        torch.clear_autocast_cache()  # the gradient of an earlier call's cast would arrive after the unit's is sent
        if not self._unit.is_unsharded:
            meet(resolve(self._line), f"a call of {self._name}")
        type(self._unit).unshard(self._unit, *args, **kwargs)

    @eager
    def post_backward(self, *args: Any) -> None:
        """A parameter that only other replicas have used gets zeros. One that none has used keeps no gradient."""
        group, members = resolve(self._line), self._unit.fsdp_params
        meet(group, f"the backward pass of {self._name}")
        own = list(map(compat.has_unsent_gradient, members))
        for member, is_used, by_replica in zip(members, own, zip(*group.exchange(own))):
            if any(by_replica) and not member.unsharded_param.numel():  # which torch cannot send
                member.unsharded_param.grad = None
                member.sharded_param.grad = torch.zeros_like(member.sharded_param)
            elif any(by_replica) and not is_used:
                member.unsharded_param.grad = torch.zeros_like(member.unsharded_param)
        type(self._unit).post_backward(self._unit, *args)
