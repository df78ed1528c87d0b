"""Walks nested arguments and outputs: tuples, lists, mappings and dataclasses. Anything else is a *leaf*."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, Callable, Mapping, MutableMapping

from torch import Tensor


def map_leaves(fn: Callable[[Any, str], Any], value: Any, path: str = "", is_leaf: Any = None) -> Any:
    """`value` with each `leaf` replaced by `fn(leaf, path)`, where the path is one that an error can name."""
    if isinstance(value, Tensor) or (is_leaf is not None and is_leaf(value, path)):
        return fn(value, path)
    if isinstance(value, (tuple, list)):
        items = [map_leaves(fn, item, f"{path}[{i}]", is_leaf) for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_leaves(fn, item, f"{path}[{key!r}]" if path else str(key), is_leaf)
        return mapped
    if _is_dataclass(value):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            item = map_leaves(fn, getattr(value, field.name), f"{path}.{field.name}", is_leaf)
            object.__setattr__(changed, field.name, item)
        return changed
    return fn(value, path)


def map_tensors(fn: Callable[[Tensor, str], Any], value: Any, path: str = "") -> Any:
    """As `map_leaves`, for the tensors alone."""
    return map_leaves(lambda leaf, where: fn(leaf, where) if isinstance(leaf, Tensor) else leaf, value, path)


def leaves(value: Any, path: str = "", is_leaf: Any = None) -> dict[str, Any]:
    """The leaves, by their paths."""
    found: dict[str, Any] = {}
    map_leaves(lambda leaf, where: found.setdefault(where, leaf), value, path, is_leaf)
    return found


def tensors_in(value: Any) -> list[Tensor]:
    """The leaves that are tensors. It copies nothing, and so is quick enough for each operator's arguments."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif _is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [x for item in value for x in tensors_in(item)] if isinstance(value, (tuple, list)) else []


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)
