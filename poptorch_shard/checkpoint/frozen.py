"""The frozen parameters that `trainable_only` leaves out.

The file keeps the last element of each. That is enough to notice that a model has other frozen weights, as when
its pretrained ones were never loaded.
"""

from __future__ import annotations

import math
from typing import Mapping

from torch import nn

from .format.container import volume
from .participants import Participants
from .state import ModelState


def frozen_names(state: ModelState) -> list[str]:
    """Every name of a parameter that does not train."""
    return [name for name, t in state.targets.items() if isinstance(t, nn.Parameter) and not t.requires_grad]


def last_elements(participants: Participants, state: ModelState, names: list[str]) -> dict[str, float | None]:
    """Of each of the dense parameters `names`, on all members. None for an empty one."""
    found: dict[str, float | None] = dict.fromkeys(names)
    own = {}
    for name in names:
        share = state.share(name, state.targets[name])
        for box, view in share.parts:
            if volume(box) and tuple(stop for _, stop in box) == share.shape:
                own[name] = view[(-1,) * view.ndim].item().real
    for told in reversed(participants.tell(own)):
        found.update(told)
    return found


def changed(participants: Participants, state: ModelState, saved: Mapping[str, float | None]) -> list[str]:
    """Those of the `saved` parameters that differ in this model, by more than rounding to 16 bits explains."""
    pairs = [(name, saved[name], value) for name, value in last_elements(participants, state, list(saved)).items()]
    return [n for n, a, b in pairs if not math.isclose(a or 0, b or 0, rel_tol=1e-2, abs_tol=1e-6)]
