"""Keeps the replicas of `fully_shard` in step. A *unit* is the parameters of one call, which travel together.

torch takes for granted that all replicas run the same units and use the same parameters in them. Where they do not, as
with experts, it would gather one unit's weights into another, or add up the gradients of different parameters.
"""

from __future__ import annotations

import itertools
from typing import Any

from torch import nn

from ..collectives.membership import resolve
from ..compat.torch import fsdp_units, has_unsent_gradients, parameters_of_unit, send_gradients_of
from ..compat.torch_patches import before_unit_communicates, is_unit_followed
from ..layout.mesh import Mesh
from . import fsdp
from .holding import meet

_numbers = itertools.count()
_WAY_OUT = "which all its replicas must run in the same order; else apply ps.fully_shard only to a module around it"


def keep_in_step(model: nn.Module, *lines: Mesh | None) -> None:
    """Follow those of the model's units that are spread over one of `lines`. All its members must call this."""
    for module in fsdp.fully_sharded_modules(model):
        for unit in fsdp_units(module):
            parameters = parameters_of_unit(unit)
            line = next((each for each in lines if each and fsdp.is_spread_over(parameters[0], each.ranks)), None)
            if line is not None and not is_unit_followed(unit):
                number = resolve(line).exchange(next(_numbers))[0]
                _follow(unit, line, f"{type(module).__name__} (fully_shard's unit {number}, {_WAY_OUT})")
                for parameter in parameters:
                    setattr(parameter, fsdp.IN_UNIT, True)


def _follow(unit: Any, line: Mesh, name: str) -> None:
    def before_gathering() -> None:
        meet(resolve(line), f"a call of {name}")

    def before_averaging() -> None:
        """A parameter that only other replicas have used gets zeros. One that none has used keeps no gradient."""
        meet(group := resolve(line), f"the backward pass of {name}")
        by_replica = group.exchange(has_unsent_gradients(unit))
        send_gradients_of(unit, map(any, zip(*by_replica)))

    before_unit_communicates(unit, before_gathering, before_averaging)
