"""The warning for a plan that was found for a model, but misses most of it."""

from __future__ import annotations

import math
import warnings

from torch import Tensor, nn

from ..nn.layers import VocabParallelEmbedding
from ..parameters.record import record_of

_SMALL_TABLE = 1 << 20  # elements. No plan splits a table of positions, and in a toy model that outweighs the blocks.


def warn_if_mostly_whole(model: nn.Module) -> None:
    """Warn if more of the model's matrices stay whole than are sharded. A split vocabulary does not make up for it."""
    specs, parameters = record_of(model).specs, dict(model.named_parameters())
    sizes: dict[Tensor, int] = {p: math.prod(specs.get(p, p).shape) for p in parameters.values()}
    tables = {module.weight for module in model.modules() if isinstance(module, (nn.Embedding, VocabParallelEmbedding))}
    split = sum(sizes[p] for p in specs if p not in tables)
    whole = {name: p for name, p in parameters.items() if p not in specs}
    missed = sum(sizes[p] for p in whole.values() if p.ndim > 1 and (p not in tables or sizes[p] > _SMALL_TABLE))
    if missed > split:
        share = sum(sizes[p] for p in whole.values()) / sum(sizes.values())
        largest = sorted(whole, key=lambda name: -sizes[whole[name]])[:3]
        warnings.warn(
            f"the plan that was found for {type(model).__name__} leaves {share:.0%} of its weights whole on every "
            f"replica. The largest are {', '.join(f'{name} {tuple(whole[name].shape)}' for name in largest)}. "
            "Results are right, but those save no memory or time. Pass your own plan; ps.describe(model) shows "
            "what is sharded",
            stacklevel=3,
        )
