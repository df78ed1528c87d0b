"""An optimizer's `state` on the host, which PopTorch neither reads nor writes."""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import Any, Dict

import torch
from torch.optim import Optimizer

from ..collectives.errors import ShardValueError

_WAY_OUT = "use a poptorch.optim optimizer, whose state_dict() and load_state_dict() carry the IPU's state"


class _OnIpu(Dict[Any, Any]):
    """Stands for the state that is on the IPU. It is empty, so it notes attempts to save it or to reset it."""

    def __init__(self, is_saved: bool) -> None:
        super().__init__()
        self._is_saved, self.was_reset = is_saved, False

    def _warn(self) -> None:
        if not self._is_saved:
            warnings.warn(
                "this optimizer's state is on the IPU, so what the host reads or saves of it is empty, and a run "
                f"that resumes from that starts with zero moments. To resume exactly, {_WAY_OUT}",
                stacklevel=3,
            )

    def __missing__(self, key: Any) -> Any:
        self._warn()
        return self.setdefault(key, {})

    def items(self) -> Any:  # which `state_dict` calls
        self._warn()
        return super().items()

    def __reduce__(self) -> Any:
        self._warn()
        return defaultdict, (dict,)

    def clear(self) -> None:
        self.was_reset = True
        super().clear()

    def pop(self, *args: Any) -> Any:
        self.was_reset = True
        return super().pop(*args)

    def __delitem__(self, key: Any) -> None:
        self.pop(key, None)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.was_reset = True
        super().__setitem__(key, value)


_STAND_IN = "_poptorch_shard_state"  # an optimizer's attribute, which its copies do not get


def check_state(optimizer: Optimizer, is_loaded: bool = False) -> None:
    """Raise if the host has given the optimizer a state. `is_loaded` says that PopTorch has been given one."""
    name, stand_in = type(optimizer).__name__, vars(optimizer).get(_STAND_IN)
    held = [each for each in optimizer.state.values() if any(value is not None for value in each.values())]
    if held:
        raise ShardValueError(
            f"this {name} holds {sorted(held[0])} for {len(held)} parameter(s), but PopTorch cannot take torch's "
            f"optimizer state, and would start from zero; make a new optimizer. To resume exactly, {_WAY_OUT}"
        )
    if is_loaded:
        vars(optimizer).pop(_STAND_IN, None)
    elif stand_in is not None and (stand_in.was_reset or optimizer.state is not stand_in):
        raise ShardValueError(
            f"this {name}'s state was cleared or loaded on the host, but PopTorch would go on with the one on the "
            f"IPU; make a new optimizer and training_model, or {_WAY_OUT}"
        )


def note_state(optimizer: Any, is_poptorchs: bool) -> None:
    """After a step: the optimizer's state, if it has any, is on the IPU."""
    has_none = isinstance(optimizer, torch.optim.SGD) and not any(g["momentum"] for g in optimizer.param_groups)
    if not has_none and _STAND_IN not in vars(optimizer):
        optimizer.state = vars(optimizer)[_STAND_IN] = _OnIpu(is_poptorchs)
