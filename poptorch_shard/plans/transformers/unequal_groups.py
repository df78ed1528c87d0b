"""Attention on a replica whose key heads serve different numbers of its query heads.

transformers' attention functions take equal groups only. So such a module has a tuple as its `num_key_value_groups`,
and finds `_attend` in their table. That runs after the cache, which therefore holds each key head once.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...compat.transformers import IMPLEMENTATION, attention_function, attention_table
from ...nn.heads import set_count, shared_object
from ...parameters.edits import override
from . import families

_NAME = "poptorch_shard_unequal_groups"


def set_group_sizes(module: nn.Module, sizes: tuple[int, ...]) -> None:
    """Tell attention how many query heads each of its key heads serves. Only the first and the last may serve fewer."""
    if len(set(sizes)) == 1:
        set_count(module, families.GROUP_SIZE, sizes[0])
        return
    set_count(module, families.GROUP_SIZE, sizes)
    override(module, _NAME, _InTable())
    set_count(module, f"config.{IMPLEMENTATION}", _NAME)


class _InTable:
    """Enters `_attend` in the table, also in a process that unpickles the model."""

    def __init__(self) -> None:
        attention_table().register(_NAME, _attend)

    def __reduce__(self) -> tuple[Any, ...]:
        return _InTable, ()


def for_each_query_head(keys: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Keys or values of the shape (batch, heads, positions, features), with each head repeated `sizes` times."""
    return keys.repeat_interleave(max(sizes), 1).narrow(1, max(sizes) - sizes[0], sum(sizes))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    config, sizes = shared_object(module.config), getattr(module, families.GROUP_SIZE)
    function: Any = attention_table().get(getattr(config, IMPLEMENTATION)) or attention_function(module, config)
    is_for_each_head = any(options.get(name) is not None for name in families.PER_HEAD_OPTIONS) or (
        isinstance(attention_mask, Tensor) and attention_mask.ndim == 4 and attention_mask.shape[1] > 1
    )
    if query.shape[2] > 1 or is_for_each_head:
        key, value = for_each_query_head(key, sizes), for_each_query_head(value, sizes)
        return function(_EqualGroups(module, config, 1), query, key, value, attention_mask, **options)  # type: ignore[no-any-return]
    # For one token, filling up the groups with blank queries costs less than copying the cache.
    size = max(sizes)
    before, count = size - sizes[0], query.shape[1]
    query = F.pad(query, (0, 0, 0, 0, before, size - sizes[-1]))
    out, weights = function(_EqualGroups(module, config, size), query, key, value, attention_mask, **options)
    return out.narrow(2, before, count), None if weights is None else weights.narrow(1, before, count)


class _EqualGroups:
    """An attention module, as its function must see it."""

    def __init__(self, module: nn.Module, config: object, size: int) -> None:
        self._module, self.config, self.num_key_value_groups = module, config, size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
