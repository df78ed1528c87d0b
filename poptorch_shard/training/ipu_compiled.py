"""What PopTorch compiles in of a model besides its float weights, and so would not see change."""

from __future__ import annotations

import warnings
from numbers import Number
from typing import Any, Mapping

import numpy
import torch
from torch import Tensor, nn

from ..collectives.compat import BatchNorm, count_writes, own_tensors, without_torch_function
from ..collectives.errors import ShardValueError
from ..parameters.record import full_name
from .compat_ipu import traced_attributes

_DEPTH = 3  # as in `self.config.rope["theta"]`
_OURS = __name__.partition(".")[0] + "."


class _Object:
    """Equals only the same object, unchanged."""

    def __init__(self, value: Any, version: Any = None) -> None:
        self.value, self.version = value, version

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Object) and self.value is other.value and self.version == other.version

    def __repr__(self) -> str:
        return f"a {type(self.value).__name__}"


def _value_of(value: Any, seen: dict[int, Any], depth: int = _DEPTH) -> Any:
    """A copy that compares equal for as long as `value` stays as it is."""
    if value is None or isinstance(value, (Number, str, bytes, torch.dtype, torch.device)):
        return value if value == value else "nan"
    if isinstance(value, Tensor):  # a trace may leave its own on a module
        return _Object(value, count_writes(value)) if value.is_cpu else None
    if isinstance(value, numpy.ndarray):
        return _Object(value, hash(value.tobytes()))
    if type(value).__module__.startswith(_OURS) or not depth:
        return None
    if isinstance(value, Mapping):
        return {key: _value_of(item, seen, depth - 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_value_of(item, seen, depth - 1) for item in value]
    if isinstance(value, (set, frozenset)):
        return set(value)
    if callable(value) or hasattr(type(value), "state_dict") or not hasattr(value, "__dict__"):
        return _Object(value)
    if id(value) not in seen:  # all layers may share one config
        seen[id(value)] = _value_of(vars(value), seen, depth)
    return seen[id(value)]


def _class_attributes(kind: type) -> dict[str, Any]:
    own = [vars(base) for base in reversed(kind.__mro__) if base not in nn.Module.__mro__]
    plain = {name: x for each in own for name, x in each.items() if isinstance(x, (Number, str)) and name[:2] != "__"}
    return {**plain, "__class__": kind.__name__}


def _attributes(model: nn.Module) -> dict[str, Any]:
    seen: dict[int, Any] = {}
    of_class = {kind: _class_attributes(kind) for kind in set(map(type, model.modules()))}
    return {
        full_name(path, name): _value_of(value, seen)
        for path, module in model.named_modules()
        for name, value in {**of_class[type(module)], **traced_attributes(module)}.items()
    }


def _constants(model: nn.Module) -> dict[str, Tensor]:
    """The bool and integer weights. A batch norm with a momentum does not read its count."""
    return {
        full_name(path, name): x
        for path, module in model.named_modules()
        if not isinstance(module, BatchNorm) or module.momentum is None
        for table in own_tensors(module)
        for name, x in table.items()
        if x is not None and not x.is_floating_point()
    }


class Compiled:
    """A model as it was when PopTorch traced it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._warned_of: set[str] = set()
        with without_torch_function():
            self._constants = {name: x.detach().clone() for name, x in _constants(model).items()}
            self._attributes = _attributes(model)

    def check(self) -> None:
        """Raise for a changed constant. An attribute only gets a warning, since `forward` may not read it."""
        with without_torch_function():
            for name, x in _constants(self._model).items():
                was = self._constants.get(name, x)
                if (was.shape, was.dtype) == (x.shape, x.dtype) and not torch.equal(was, x):
                    raise ShardValueError(
                        f"{name} has changed in {int((was != x).sum())} element(s), but PopTorch compiled this "
                        f"{x.dtype} tensor in as a constant at the step's first call; make another step, keep it as "
                        "floats, or pass it as an argument"
                    )
            now = _attributes(self._model)
        then = self._attributes
        changed = [n for n in {**then, **now} if n not in self._warned_of and now.get(n) != then.get(n)]
        self._warned_of.update(changed)
        if changed:
            name, more = changed[0], f" (and {len(changed) - 1} more)" * (len(changed) > 1)
            warnings.warn(
                f"the model's {name}{more} has changed, and is {now.get(name)!r:.60}, but PopTorch compiled this step "
                f"at its first call, when it was {then.get(name)!r:.60}, and goes on with that. If forward "
                "depends on it, make another step, or keep the value in a float buffer",
                stacklevel=4,
            )
