"""Follows ids through rehearsals, and notes what else bears on whether they can be split."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, NamedTuple

import numpy
import torch
from torch import Tensor

from ..compat import torch as compat
from ..compat.torch import has_gradient_hooks, operator_name, written_arguments
from ..trees import tensors_in
from .labels import Ids, Labels
from .rehearsal import Operation, Rehearsal
from .rules import rule_for, without_rule


class Use(NamedTuple):
    """A value without ids meets one with them, and the result has `ids`."""

    sources: frozenset[str]
    ids: Ids


class Event(NamedTuple):
    """A layer's call or a random draw, with one id of its result, or 0."""

    id: int
    step: Operation
    is_draw: bool


class Trace:
    """What the rehearsals that it has followed do with ids.

    Attributes:
        step: the operator that ran last.
        obstacles: ids that cannot be split, each with the reason.
        readers: for each named tensor, the operators that read it.
        mixers: the ids of results that join all those of their input, each with the reason.
        events: in order, the calls of layers and the operators that draw random numbers.
    """

    def __init__(self, count: int) -> None:
        self.labels, self.step = Labels(count), Operation("", "")
        self.uses: list[Use] = []
        self.obstacles: list[tuple[Ids, str]] = []
        self.readers: dict[str, set[str]] = {}
        self.mixers: list[tuple[Ids, str]] = []
        self.events: list[Event] = []
        self._layer_is_in_function = False
        self._names: dict[object, str] = {}
        self._sources: dict[object, frozenset[str]] = {}

    def follow(self, rehearsal: Rehearsal, tensors: Mapping[str, Tensor]) -> None:
        """Start on a rehearsal, in which `tensors` have those names."""
        self.labels.forget_tensors()
        self._names = {compat.memory_of(x): name for name, x in tensors.items() if x.layout is torch.strided}
        self._sources = {key: frozenset([name]) for key, name in self._names.items()}
        self._rehearsal, rehearsal.on_step = rehearsal, self._on_step

    def add_source(self, tensors: Iterable[Tensor], name: str) -> None:
        """Count these as computed from `name`."""
        for key in map(compat.memory_of, tensors):
            self._sources[key] = self._sources.get(key, frozenset()) | {name}

    def note_layer(self, path: str, first_output: int) -> None:
        """Note the call of a layer, whose operators are not followed."""
        self.step = Operation("the input", path)
        for name in self._rehearsal.higher_order:
            self.readers.setdefault(f"{path}.weight", set()).add(name)
        self.events.append(Event(first_output, self.step, False))
        self._layer_is_in_function = compat.is_inside_autograd_function()  # as in a reentrant checkpoint

    def sources(self, tensors: Iterable[Tensor]) -> frozenset[str]:
        """The named tensors from which these were computed, without meeting ids."""
        return frozenset().union(*(self._sources.get(compat.memory_of(x), ()) for x in tensors))

    def block(self, value: Any, reason: str) -> None:
        """Note that the tensors in `value` must be whole."""
        self.obstacles += [(ids, reason) for x in tensors_in(value) if (ids := self.labels[x]) is not None]

    def _on_step(self, op: Any, named: dict[str, Any], out: Any) -> None:
        self.step, rule = Operation(operator_name(op)[1].strip("_"), self._rehearsal.path), rule_for(op)
        if self._rehearsal.higher_order:  # which the real call compiles, perhaps for other branches or counts
            self.step, rule = self.step._replace(name=self._rehearsal.higher_order[0]), without_rule
        inputs = tensors_in(list(named.values()))
        outs = tensors_in([out, *(named.get(name) for _, name in written_arguments(op) if out is None)])
        keys = list(map(compat.memory_of, inputs))
        self.block(
            [x for x in inputs if has_gradient_hooks(x)], f"they have a hook on their gradient before {self.step}"
        )
        if compat.is_inside_autograd_function() and not self._layer_is_in_function:
            self.block(inputs, f"{self.step} is part of a custom autograd Function, whose backward may mix them")
        if op.is_view or (outs and not written_arguments(op) and compat.memory_of(outs[0]) in keys):
            return
        for name in filter(None, map(self._names.get, keys)):
            self.readers.setdefault(name, set()).add(self.step.name)
        given = [self.labels[x] for x in inputs]
        plain = [x for x, ids in zip(inputs, given) if ids is None]
        sources = self.sources(plain)
        if len(plain) == len(inputs):
            for key in map(compat.memory_of, outs):
                self._sources[key] = sources | self._sources.get(key, frozenset())
        else:
            if rule is without_rule:
                self.block(inputs, f"there is no rule for {self.step}")
            rule(self.labels, op, named, outs)
        ids = self.labels[outs[0]] if outs else None
        if ids is not None and ids.size == 1 and any(each is not None and each.size > 1 for each in given):
            self.mixers.append((ids, self.obstacles[-1][1] if rule is without_rule else f"{self.step} mixes them"))
        if ids is not None and sources:
            self.uses.append(Use(sources, ids))
        if torch.Tag.nondeterministic_seeded in op.tags and named.get("dropout_p", "query" not in named):
            self.events.append(Event(0 if ids is None else int(numpy.max(ids)), self.step, True))
