"""Rotary embeddings whose table depends on the largest position in a batch, as with LongRoPE and dynamic scaling."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator

import torch.nn.functional as F
from torch import Tensor, nn

from ...parameters.edits import disguised


def scaled_by_length(model: nn.Module) -> list[nn.Module]:
    """The model's rotary embeddings of those kinds."""
    kinds = {module: str(vars(module).get("rope_type")) for module in model.modules()}
    return [module for module, kind in kinds.items() if "dynamic" in kind or "longrope" in kind]


@contextmanager
def up_to(largest: int, embeddings: list[nn.Module]) -> Iterator[None]:
    """In this block a part of a batch gets the tables for the whole batch's `largest` position."""
    with ExitStack() as stack:
        for module in embeddings:
            stack.enter_context(disguised(module, type(module), {"forward": partial(_tables, module.forward, largest)}))
        yield


def hold_still(embeddings: list[nn.Module]) -> None:
    """For a rehearsal's copies: what `up_to` makes equal for all parts must not seem to mix their rows."""
    for own in map(vars, embeddings):
        own["rope_type"] = dict.fromkeys(own["rope_type"], "default") if type(own["rope_type"]) is dict else "default"


def _tables(
    forward: Callable[..., Any], largest: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    tables = forward(x, F.pad(position_ids, (0, 1), value=largest), *args, **kwargs)
    return tables[..., :-1, :] if isinstance(tables, Tensor) else tuple(each[..., :-1, :] for each in tables)
