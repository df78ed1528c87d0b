"""The warning for a plan that was found for a model, but misses most of it."""

from __future__ import annotations

import math
import warnings
from typing import Container

from torch import Tensor, nn

from ..parameters.record import holders, record_of

_SMALL_TABLE = 1 << 20  # elements. No plan splits a table of positions, and in a toy model that outweighs the blocks.


def is_mostly_whole(model: nn.Module, styles: Container[str]) -> bool:
    """Whether a dense model would keep most of its matrices whole, with styles for these paths."""
    split = {p for path, _, _, p in holders(model) if path in styles and path}
    return _is_mostly_whole(model, split)


def _is_mostly_whole(model: nn.Module, split: Container[Tensor]) -> bool:
    """A split vocabulary does not make up for the rest."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    sizes = _sizes(model)
    whole = (p for p in sizes if p not in split and p.ndim > 1 and (p not in tables or sizes[p] > _SMALL_TABLE))
    return sum(sizes[p] for p in whole) > sum(sizes[p] for p in sizes if p in split and p not in tables)


def _sizes(model: nn.Module) -> dict[Tensor, int]:
    specs = record_of(model).specs
    return {p: math.prod(specs.get(p, p).shape) for p in model.parameters()}


def warn_if_mostly_whole(model: nn.Module) -> None:
    """Warn if more of a sharded model's matrices stay whole than are split."""
    specs, sizes = record_of(model).specs, _sizes(model)
    if _is_mostly_whole(model, specs):
        whole = {name: p for name, p in model.named_parameters() if p not in specs}
        share = sum(sizes[p] for p in whole.values()) / sum(sizes.values())
        largest = sorted(whole, key=lambda name: -sizes[whole[name]])[:3]
        warnings.warn(
            f"the plan that was found for {type(model).__name__} leaves {share:.0%} of its weights whole on every "
            f"replica. The largest are {', '.join(f'{name} {tuple(whole[name].shape)}' for name in largest)}. "
            "Results are right, but those save no memory or time. The search splits plain linear layers, convolutions "
            "and embeddings that example_inputs reach. ps.describe(model) shows what is sharded, and the reasons",
            stacklevel=4,
        )
