"""Changes a sublayer of attention from a split in whole groups of heads to one in single query heads."""

from __future__ import annotations

import math

from ...nn.dense import features
from ...nn.key_heads import Deal
from ...nn.styles import Column, Row
from ..paths import relative_to
from . import families
from .code import family_of
from .sublayers import Modules, Sublayer

_ALIGNMENT = 8  # features. A GPU's matmuls are slower on widths that are no multiple of it.


def deal_query_heads(sublayer: Sublayer, modules: Modules, ipus: int | None) -> Sublayer:
    """The sublayer with its query heads as the units, if its code is known to allow that. Else it stays as it is.

    IPUs all run one program, so their number must give equal shares.
    """
    module, key_heads = modules[sublayer.path], sublayer.units
    names = relative_to(sublayer.path, sublayer.columns)
    is_known = family_of(module) in families.DEALT and sorted(names.values()) in families.QUERIES_AND_KEYS
    if not (key_heads and is_known and sublayer.rows):
        return sublayer
    heads = key_heads * vars(module).get(families.GROUP_SIZE, 1)
    size = features(modules[next(iter(sublayer.rows))])[0] // heads
    unit = math.gcd(size, _ALIGNMENT)
    is_uneven = ipus and (not Deal(heads, key_heads, ipus).is_even or key_heads * size % (ipus * unit))
    if heads == key_heads or is_uneven:
        return sublayer
    columns = {}
    for path, name in names.items():
        if sections := sublayer.columns[path].sections:
            columns[path] = Column((size, unit, unit), sections)
        else:  # a query may have a gate beside it
            columns[path] = Column(features(modules[path])[1] // heads if name == families.QUERY_LAYER else unit)
    return sublayer._replace(
        columns=columns, rows=dict.fromkeys(sublayer.rows, Row(size)), units=heads, key_heads=key_heads
    )
