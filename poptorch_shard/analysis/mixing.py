"""Follows ids on a model's rows or positions, to see where an element comes to depend on more than one.

Such an element gets a *mixed* id, which names the operator. Nothing is joined for good, so mixing matters only if its
result is used. An operator without a rule is tried: it runs again with the elements of one id changed.
"""

from __future__ import annotations

from typing import Any, Sequence

import numpy
import torch
from torch import Tensor, nn

from ..compat import torch as compat
from ..compat.torch import map_nested, operator_name, written_arguments
from ..trees import tensors_in
from . import indexing
from .labels import Ids, Label, Labels, compact
from .rehearsal import Operation, Rehearsal, call_by_name, without_randomness
from .rules import Named, rule_for, without_rule
from .values import made_up

_FIRST_MIXED = 1 << 30  # later ones count down, so that the largest id names the earliest cause
_FRESH = {"zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}
_BATCH_FIRST = {"convolution", "_grouped_mm"}  # each item of the first argument's dim 0 gives one of the result's


class Mixing(Labels):
    """The labels of one rehearsal, whose inputs have the ids 1 to `count`.

    Attributes:
        numbers: those that Python has read from tensors.
        is_random: whether it has drawn integers, which differ from run to run.
    """

    def __init__(self, count: int) -> None:
        super().__init__(0)
        self.count, self._causes = count, [Operation("", "")]  # the last is the operator that is running
        self._learned: set[object] = set()
        self._picked: set[object] = set()
        self.numbers: list[Any] = []
        self.is_random = False

    def follow(self, rehearsal: Rehearsal) -> None:
        """Label all that it computes. It must run with `LargeWeights`."""
        self._rehearsal, rehearsal.on_step = rehearsal, self._on_step

    def cause(self, x: object) -> Operation | None:
        """The first operator that mixed ids on the way to `x`, if one did."""
        ids = self[x]
        return None if ids is None or ids.max() <= self.count else self._causes[_FIRST_MIXED - int(ids.max())]

    def is_learned(self, x: Tensor) -> bool:
        """Whether `x` is a float that depends on a parameter."""
        return isinstance(x, nn.Parameter) or compat.memory_of(x) in self._learned

    def is_picked(self, x: object) -> bool:
        """Whether a mask has decided how many elements `x` has."""
        return isinstance(x, Tensor) and (not x.numel() or compat.memory_of(x) in self._picked)

    def join(self, *labels: Label) -> Label:
        """The label of a result for which these are broadcast."""
        joined, *others = [ids for ids in labels if ids is not None] or [None]
        for ids in others:
            low, joined = numpy.minimum(joined, ids), numpy.asarray(numpy.maximum(joined, ids))
            meet = (low > 0) & (low != joined) & (joined <= self.count)
            if meet.any():
                joined = numpy.where(meet, _FIRST_MIXED + 1 - len(self._causes), joined).astype(numpy.int32)
        return joined

    def mix(self, ids: Label, dims: Sequence[int]) -> Any:
        """The label of a result that depends on all elements along `dims`, which it keeps with a size of 1."""
        if ids is None or not ids.ndim:
            return ids
        top = ids.max(tuple(dims), keepdims=True)
        return self.join(top, numpy.where(ids > 0, ids, top).min(tuple(dims), keepdims=True))

    def _on_step(self, op: Any, named: Named, out: Any) -> None:
        self.numbers += [out] if type(out) in (int, float) else []
        name, written = operator_name(op)[1], [named.get(name) for _, name in written_arguments(op)]
        inputs, outs = _strided(list(named.values())), _strided(written if out is None else out)
        self.is_random |= torch.Tag.nondeterministic_seeded in op.tags and not any(map(torch.is_floating_point, outs))
        if not outs or op.is_view or name in _FRESH or name.startswith("new_"):
            return
        if not written and compat.memory_of(outs[0]) in map(compat.memory_of, inputs):  # a view that does not say so
            return
        if any(map(self.is_learned, inputs)):
            self._learned.update(compat.memory_of(x) for x in outs if x.is_floating_point() or x.is_complex())
        masks = [x for x in inputs[1:] if x.dtype == torch.bool] if name in ("index", "masked_select") else []
        if masks or name == "nonzero" or (not written and any(x.numel() and self.is_picked(x) for x in inputs)):
            self._picked.update(map(compat.memory_of, outs))
        given = [ids for x in inputs if (ids := self[x]) is not None]
        if not given or not any(x.numel() for x in outs):
            return
        self._causes.append(Operation(name.strip("_"), self._rehearsal.path))
        rule = indexing.RULES.get(name.rstrip("_")) or rule_for(op)
        if name == "copy_":
            self[outs[0]] = indexing.ids_of(self, named["src"])
        elif name in _BATCH_FIRST and (ids := self[inputs[0]]) is not None and ids.size == len(inputs[0]) == len(ids):
            self[outs[0]] = self.join(ids, self.mix(self[inputs[1]], range(inputs[1].ndim)))
        elif name == "add" and outs[0].ndim and self._is_zero(named["other"]):  # such as an offset from `mask[0, 0]`
            self[outs[0]] = self[named["self"]]
        elif rule is not without_rule and "batch_norm" not in name:
            rule(self, op, named, outs)
        elif len({int(each) for ids in given for each in numpy.unique(ids)} - {0}) == 1 or not outs[0].ndim:
            without_rule(self, op, named, outs)
        else:
            self._try(op, named, inputs, outs)

    def _is_zero(self, x: object) -> bool:
        return isinstance(x, Tensor) and not x.ndim and not x.is_floating_point() and not self.cause(x) and not x

    def _try(self, op: Any, named: Named, inputs: list[Tensor], outs: list[Tensor]) -> None:
        """Integers beside floats are taken to be their sizes or indices, and stay as they are."""
        labelled = [x for x in inputs if self[x] is not None]
        changed = [x for x in labelled if x.is_floating_point() or x.is_complex()] or labelled

        def run(chosen: int) -> list[Tensor]:
            def given(x: Any) -> Any:
                if not isinstance(x, Tensor) or x.layout is not torch.strided:
                    return x
                if not any(x is each for each in changed):
                    return x.clone()
                return torch.where(torch.as_tensor(self[x] == chosen, device=x.device), _changed(x), x)

            arguments = map_nested(given, named)
            is_random = torch.Tag.nondeterministic_seeded in op.tags
            out = (without_randomness if is_random else call_by_name)(op, arguments)
            return _strided([arguments.get(name) for _, name in written_arguments(op)] if out is None else out)

        found: list[Label] = [None] * len(outs)
        try:
            before = run(-1)
            for chosen in sorted({int(each) for x in changed for each in numpy.unique(indexing.ids_of(self, x))} - {0}):
                for place, (old, new) in enumerate(zip(before, run(chosen))):
                    if old.dtype != torch.uint8 or not place:  # else it is scratch memory, as of an LSTM
                        differs = ~torch.isclose(old, new, equal_nan=True).cpu().numpy()
                        found[place] = self.join(found[place], differs * numpy.int32(chosen))
        except Exception:  # the changed values do not suit it, or change its result's shape
            return without_rule(self, op, named, outs)
        for x, ids in zip(outs, found):
            self[x] = ids if ids is None or not ids.size else _spread(ids)


def _spread(ids: Ids) -> Ids:
    """An element that no change has reached by chance takes the id of its neighbours, if they have just one."""
    for dim in reversed(range(ids.ndim)):
        top = ids.max(dim, keepdims=True)
        ids = top if ((ids == top) | (ids == 0)).all() else ids
    return compact(ids)


def _changed(x: Tensor) -> Tensor:
    """Other values in the same range."""
    if x.is_floating_point() or x.is_complex():
        return x * (0.6 + made_up("", x.shape, x.dtype, x.device).real.sigmoid() / 4) + 0.125
    return torch.where(x == x.max(), x.min(), x.max())


def _strided(values: Any) -> list[Tensor]:
    return [x for x in tensors_in(values) if x.layout is torch.strided]
