"""Attention on a context axis: the replicas trade their positions of all heads for all positions of some heads.

    query, key, value   [heads, own positions] -> [own heads, positions]      three all-to-alls
    the model's own attention function, with the mask that the model made
    output              [own heads, positions] -> [heads, own positions]      one more

So windows, padding, packing, capping and sinks are the model's own, and every head has the same causal work.
"""

from __future__ import annotations

import copy
import math
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..collectives.cuts import Cut
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.pairs import Collective
from ..compat.torch import autocast_dtype
from ..compat.transformers import (
    IMPLEMENTATION,
    as_implementation,
    attention_function,
    attention_table,
    implementation_of,
)
from ..layout.placements import even_sizes
from ..nn.heads import shared_object
from ..parameters.edits import disguised
from ..plans.transformers.families import GROUP_SIZE
from ..plans.transformers.unequal_groups import for_each_query_head
from .stages import refusal

_NAME = "poptorch_shard_context"  # in transformers' table of attention functions
_IMPLEMENTATIONS = ("sdpa", "eager")
_USE_SDPA = 'call model.set_attn_implementation("sdpa")'
_SINKS = ("sinks", "s_aux")  # one score for each head, as the module and as the function's argument call it


@contextmanager
def redirected(functions: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """In this block each module calls its `function(its config, module, query, ...)` for its attention.

    A module looks that up in transformers' table, under a name from its config. So each has a copy of its config
    meanwhile, while the model keeps its own, and makes its masks as ever.
    """
    attention_table().register(_NAME, _call_redirected)
    with ExitStack() as stack:
        for module, function in functions.items():
            config = copy.copy(module.config)
            vars(config).update({**as_implementation(_NAME), IMPLEMENTATION: _NAME})  # the second is for `set_count`'s
            vars(config)[_NAME] = partial(function, shared_object(module.config))
            stack.enter_context(disguised(module, type(module), {"config": config}))
        yield


def _call_redirected(module: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(module.config, _NAME)(module, *args, **kwargs)


def own_function(module: nn.Module) -> Callable[..., Any]:
    """The attention function that `module` calls in the dense model."""
    check_implementation(module, config := shared_object(module.config))
    function = attention_function(module, config)
    if function is None:
        raise refusal(f"the file of {type(module).__name__} has no eager_attention_forward", _USE_SDPA)
    return function


def check_implementation(module: nn.Module, config: object) -> None:
    """Raise unless the attention function takes all that it knows of positions from its mask."""
    if implementation_of(config) not in _IMPLEMENTATIONS:
        raise refusal(f"{type(module).__name__} has {implementation_of(config)!r} attention", _USE_SDPA)


def problem_with_call(
    own: int,
    length: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *more: Any,
    **options: Any,
) -> str | None:
    """What keeps this call of an attention function, for `own` of `length` positions, from being split by heads."""
    shapes, mask = [tuple(x.shape) for x in (query, key, value)], attention_mask
    if any(len(shape) != 4 or shape[2] != own for shape in shapes) or key.shape[:2] != value.shape[:2]:
        return f"attends with a query, key and value of shapes {shapes}, which are not just its {own} positions"
    if mask is not None and (not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[3] != length):
        return f"has a mask of shape {tuple(mask.shape)}, which is not one for {length} positions"
    if more:
        return "gives its attention more than a mask by position"
    for name, x in options.items():
        is_sinks = name in _SINKS and getattr(x, "shape", None) == query.shape[1:2]
        if isinstance(x, Tensor) and x.ndim and x.is_floating_point() and not is_sinks:
            return f"gives its attention a {name} of shape {tuple(x.shape)}"
    return None


class HeadsAttention:
    """Stands in for the attention function, for as long as one step lasts."""

    def __init__(self, group: ActiveGroup) -> None:
        self._group = group
        self.masks: dict[tuple[Tensor, torch.dtype], Tensor] = {}

    def __call__(
        self,
        sizes: tuple[int, ...],
        function: Callable[..., Any],
        config: Any,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        group, mask, heads = self._group, attention_mask, query.shape[1]
        if problem := problem_with_call(sizes[group.rank], sum(sizes), query, key, value, mask, **options):
            raise refusal(f"{type(module).__name__} {problem}")
        if isinstance(groups := getattr(module, GROUP_SIZE, None), tuple):  # the tensor axis has left them unequal
            key, value = for_each_query_head(key, groups), for_each_query_head(value, groups)
        served = heads // key.shape[1] if heads else 1  # query heads by each key head
        # As few copies of each key head as give all members equally many; else as many as query heads.
        copies = next((n for n in range(1, served) if not served % n and not n * key.shape[1] % group.size), served)
        if copies > 1:
            key, value = (x.repeat_interleave(copies, 1) for x in (key, value))
        of_keys = tuple(even_sizes(key.shape[1], group.size))
        shares = tuple(share * served // copies for share in of_keys)
        query, key, value = (
            apply(Collective("all_to_all", Cut(1, split), Cut(2, sizes)), x, group)
            for x, split in ((query, shares), (key, of_keys), (value, of_keys))
        )
        own = slice(sum(shares[: group.rank]), sum(shares[: group.rank + 1]))
        if shares[group.rank]:
            if mask is not None:
                mask = self._additive(mask, query) if implementation_of(config) == "sdpa" else mask
                mask = mask[:, own] if mask.shape[1] > 1 else mask
            options.update({name: options[name][own] for name in _SINKS if options.get(name) is not None})
            out = function(_OwnHeads(module, config, own, served // copies), query, key, value, mask, **options)[0]
        else:  # backward must still reach all three exchanges
            out = (value + query.sum(3, keepdim=True) + key.sum(3, keepdim=True)).transpose(1, 2)
        narrow = autocast_dtype(out.device.type) if value.dtype != torch.float64 else None
        out = out.to(narrow or value.dtype)  # one dtype, whether a member has heads or not
        return apply(Collective("all_to_all", Cut(1, sizes), Cut(2, shares)), out, group), None

    def _additive(self, mask: Tensor, query: Tensor) -> Tensor:
        """torch would turn a boolean mask into this in every layer, and keep each one for backward."""
        if mask.dtype != torch.bool:
            return mask
        dtype = (autocast_dtype(query.device.type) if query.dtype != torch.float64 else None) or query.dtype
        if (mask, dtype) not in self.masks:
            rows = mask[:1] if mask.stride(0) == 0 else mask  # it may be expanded from one
            self.masks[mask, dtype] = torch.full_like(rows, -math.inf, dtype=dtype).masked_fill_(rows, 0)
        return self.masks[mask, dtype]


class _OwnHeads:
    """An attention module, as its function must see it to work on some of the heads."""

    def __init__(self, module: nn.Module, config: object, heads: slice, served: int) -> None:
        self._module, self._heads = module, heads
        self.config, self.num_key_value_groups = config, served

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if not isinstance(value, Tensor) or not value.ndim:
            return value
        if name not in _SINKS:
            raise refusal(f"the attention of {type(self._module).__name__} reads {name}, which may be for each head")
        return value[self._heads]
