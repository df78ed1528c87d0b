"""Joins the outputs of the data replicas into those of the whole batch."""

from __future__ import annotations

import json
from numbers import Integral, Real
from typing import Any, Callable, Sequence

import numpy
import torch
from torch import Tensor

from ..collectives.cuts import WIDER, Cut
from ..collectives.errors import ShardValueError
from ..collectives.functions import apply
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE, Collective
from ..layout.mesh import Mesh
from ..trees import leaves, map_leaves, tensors_in
from .weighting import Scale, Total


def join(output: Any, rows: int, data: Mesh, scale: Scale, total: Total, again: Callable[[int], Any] | None) -> Any:
    """The whole batch's `output`. A replica with no `rows` has run on one stand-in.

    `again(n)` is the output for the batch's first `n` rows. Local batches have None: only means are joined.
    """
    local = again is None
    ran_on = rows or 1

    def has_an_item_per_row(value: Any) -> bool:
        if not isinstance(value, (list, tuple)) or len(value) != ran_on or hasattr(value, "_fields"):
            return False
        lengths = [len(x) for x in tensors_in(value) if x.ndim]
        if lengths or tensors_in(value):  # a list such as [logits, loss] may be that long by chance
            return isinstance(value, list) and (ran_on not in lengths or any(n % ran_on for n in lengths))
        return all(item is not None for item in value)

    def describe(value: Any) -> list[Any]:
        """The kind of a leaf, and what the others need to know of it."""
        if isinstance(value, Tensor) and value.ndim:
            return ["rows", list(value.shape)]
        if value.is_floating_point() or value.is_complex() if isinstance(value, Tensor) else _is_float(value):
            return ["mean", scale.weigh(value, output)]
        if local:
            return ["own", None]
        if isinstance(value, (list, tuple)):
            is_list = isinstance(value, list) and _as_json(value) is not None  # a tuple may be that long by chance
            return ["items", value] if is_list else ["refused", "has an item for each row"]
        if isinstance(value, (Tensor, Integral)) and not isinstance(value, bool):
            return ["refused", "is an integer, which may be a count, a maximum or a constant"]
        if isinstance(value, numpy.ndarray):
            return ["refused", "is a NumPy array"]
        return ["same", value] if isinstance(value, (str, bool)) else ["own", None]

    found = leaves(output, "output", has_an_item_per_row)
    mine = {path: describe(value) for path, value in found.items()}
    plain = {path: _as_json(found[path]) for path, (kind, _) in mine.items() if kind in ("items", "refused")}
    shared = {path: each for path, each in mine.items() if not local or each[0] == "mean"}
    sizes, told, plains = zip(*resolve(data).exchange([rows, shared, plain]))
    # ["cat", "dog"] from every part of two rows may be a constant. Another number of rows shows whether it is.
    alike = {p: value for p, value in plain.items() if value is not None and all(t.get(p) == value for t in plains)}
    if alike and again is not None and sum(sizes) > 1:
        other = leaves(again(1 if max(sizes) > 1 else 2), "output", lambda value: _as_json(value) in alike.values())
        for path in (path for path, value in alike.items() if _as_json(other.get(path)) == value):
            for each in (mine, *told):
                each[path] = ["constant", None]
    for path in {path: None for theirs in told for path in theirs}:
        _check(path, [theirs.get(path, ["missing", None]) for theirs in told], sizes)

    def joined(value: Any, path: str) -> Any:
        kind = mine[path][0]
        facts = [theirs[path][1] for theirs, size in zip(told, sizes) if size] if path in told[0] else []
        if kind == "mean":
            amount = mine[path][1].amount
            return _mean(value, amount / (total(facts, path) or float("nan")), amount, data)
        if kind == "constant":
            return value
        if kind == "items":
            return [item for items in facts for item in items]
        own = value[:0] if not rows and (kind == "rows" or isinstance(value, (list, tuple))) else value
        if kind != "rows" or local:
            return own
        lengths = tuple(theirs[path][1][0] if size else 0 for theirs, size in zip(told, sizes))
        return apply(Collective("unshard", join=Cut(0, lengths)), own, data)

    return map_leaves(joined, output, "output", has_an_item_per_row)


def _check(path: str, told: Sequence[list[Any]], sizes: Sequence[int]) -> None:
    """Raise, on every replica, unless what they say of one leaf can be joined."""
    kinds, facts = zip(*told)
    problem = next((fact for kind, fact in told if kind == "refused"), None)
    if problem is None and (len(set(kinds)) > 1 or (kinds[0] == "same" and len(set(facts)) > 1)):
        problem = "is not alike on all data replicas"
    if problem is None and kinds[0] == "rows":
        forms = {(*divmod(shape[0], size or 1), *shape[1:]) for shape, size in zip(facts, sizes)}
        if len(forms) > 1 or next(iter(forms))[1]:
            problem = f"has shapes {list(map(tuple, facts))} for {list(sizes)} rows, so its dim 0 is not the batch's"
    if problem is not None:
        raise ShardValueError(
            f"{path} {problem}, and cannot be joined; return a tensor with the rows on dim 0, leave it out of "
            'the output, or pass batch="local" or data_axis=None'
        )


def _mean(value: Any, share: float, amount: float, data: Mesh) -> Any:
    x = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64, device="cpu")
    wide = x.to(WIDER.get(x.dtype, x.dtype))
    mean = apply(ALL_REDUCE, (wide if amount else torch.zeros_like(wide)) * share, data)  # a mean over 0 is NaN
    return mean.to(x.dtype) if isinstance(value, Tensor) else type(value)(mean.item())


def _is_float(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, Integral)


def _as_json(value: Any) -> Any:
    """A number or a list that comes back equal from another replica, or None."""
    value = value.item() if isinstance(value, Tensor) and not value.ndim else value
    value = list(value) if isinstance(value, tuple) else value
    try:
        return value if json.loads(json.dumps(value)) == value else None
    except TypeError:
        return None
