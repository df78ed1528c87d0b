"""Follows ids on the positions through a rehearsal. Only a stage's own tensors have any: what it returns is a copy."""

from __future__ import annotations

from typing import Any

import numpy
import torch
from torch import Tensor

from ..analysis.mixing import Mixing
from ..analysis.rehearsal import Operation, Rehearsal
from ..compat.torch import memory_of, operator_name, without_dispatch_modes
from ..parameters.operations import is_elementwise
from ..trees import tensors_in

_MIXES = "mixes positions outside transformers' attention interface"
LEAKS = "hands the model more than its hidden state, which would hold only one replica's positions"


class Positions:
    """Watches one call on `length` positions. No other dim may be a multiple of that.

    Attributes:
        stage: the path of the one that is running.
        problems: for each stage that cannot run on a part of the sequence, the first reason.
        read: the stages whose output the model's own code reads, and so needs whole.
        sharing: those that pass on more than their hidden state, and those that get it.
    """

    def __init__(self, rehearsal: Rehearsal, length: int) -> None:
        self._rehearsal, self.length, self._mixing = rehearsal, length, Mixing(length)
        self._mixing.follow(rehearsal)
        self._carry: Any = rehearsal.on_step
        rehearsal.on_step = self._on_step
        self.stage: str | None = None
        self.problems: dict[str, str] = {}
        self.read: set[str | None] = set()
        self.sharing: set[str] = set()
        # By their memory: a stage's arguments, what it makes of those, and what it returns.
        self._given: dict[Any, str] = {}
        self._made: dict[Any, str] = {}
        self._returned: dict[Any, tuple[str, bool]] = {}
        self._numbers: set[str] = set()  # the stages that have made a Python float, which may live anywhere
        self._counted: dict[Any, Operation] = {}  # what comes from an `arange` over the positions

    def given(self, x: Tensor, dim: int) -> Tensor:
        """A copy of the stage's argument, with ids along `dim`."""
        with without_dispatch_modes():
            x = x.clone()
        self._mixing[x], self._given[memory_of(x)] = self._ids(x, dim), str(self.stage)
        return x

    def returned(self, x: Tensor, may_change: bool) -> Tensor:
        """A copy of the stage's output. A cast does not read it, nor, if it `may_change`, work on each element."""
        ids, cause = self._mixing[x], self._mixing.cause(x)
        if cause is not None or (ids is not None and ((ids != self._ids(x, 1)) & (ids != 0)).any()):
            self.object_to(_MIXES if cause is None else f"{_MIXES}, with {cause}")
        if memory_of(x) in self._counted:  # perhaps with no effect on so few
            self.object_to(f"counts positions from the length of its input, with {self._counted[memory_of(x)]}")
        with without_dispatch_modes():
            x = x.clone()
        self._returned[memory_of(x)] = str(self.stage), may_change
        return x

    def object_to(self, problem: str) -> None:
        """Note a problem of the stage that is running."""
        self.problems.setdefault(str(self.stage), problem)

    def source_of(self, x: object) -> str | None:
        """The stage whose output `x` is."""
        return self._returned.get(memory_of(x), (None,))[0] if isinstance(x, Tensor) else None

    def note_read(self, value: object) -> None:
        """Note that something other than the next stage reads the tensors in `value`."""
        self.read.update(map(self.source_of, tensors_in(value)))

    def makers_in(self, value: object) -> set[str]:
        """The stages that have computed the tensors in `value` from their positions."""
        return {self._made[key] for key in map(memory_of, tensors_in(value)) if key in self._made}

    def is_hidden_state(self, x: object) -> bool:
        """Whether `x` has the shape of one."""
        return isinstance(x, Tensor) and x.ndim > 2 and x.shape[:2] == (1, self.length)

    def survivors(self) -> tuple[set[str], set[str]]:
        """The stages of which an inner value is still alive, and those whose output is."""
        inner = {path for key, path in (*self._given.items(), *self._made.items()) if not key.expired()}
        return inner | self._numbers, {path for key, (path, _) in self._returned.items() if not key.expired()}

    def _ids(self, x: Tensor, dim: int) -> Any:
        return numpy.arange(1, self.length + 1, dtype=numpy.int32).reshape(-1, *[1] * (x.ndim - 1 - dim))

    def _on_step(self, op: Any, named: dict[str, Any], out: Any) -> None:
        inputs, outs = tensors_in(list(named.values())), tensors_in(out)
        self._follow_outputs(op, inputs, outs)
        makers = self.makers_in(inputs) - {self.stage}
        if self.stage is None:
            self.problems.update(dict.fromkeys(makers - self.problems.keys(), LEAKS))
            return
        self._carry(op, named, out)
        self.sharing.update(makers, [self.stage] if makers else [])
        if torch.Tag.nondeterministic_seeded in op.tags and outs[0].numel() == 1:
            self.object_to("draws one random number for all positions, as stochastic depth does")
        if isinstance(out, float) and self.makers_in(inputs[0]):
            self._numbers.add(self.stage)
        if not op.is_view:
            self._made.update({memory_of(x): self.stage for x in outs if self._mixing[x] is not None})
            self._follow_places(Operation(operator_name(op)[1].strip("_"), self._rehearsal.path), named, inputs, outs)

    def _follow_outputs(self, op: Any, inputs: list[Tensor], outs: list[Tensor]) -> None:
        for x in (x for x in inputs if memory_of(x) in self._returned):
            path, may_change = self._returned[memory_of(x)]
            is_alone = not any(self.length in each.shape and self.source_of(each) != path for each in inputs)
            is_harmless = operator_name(op)[1] in ("_to_copy", "detach") or (
                may_change and is_alone and is_elementwise(op)
            )
            if is_harmless and self.stage is None:
                self._returned.update(dict.fromkeys(map(memory_of, outs), (path, may_change)))
            else:
                self.read.add(path)

    def _follow_places(self, step: Operation, named: dict[str, Any], inputs: list[Tensor], outs: list[Tensor]) -> None:
        """What may matter only for long inputs, such as a rotary table that reads the largest position.

        Counted indices do no harm: they route tokens to experts.
        """
        values = tensors_in([x for name, x in named.items() if name not in ("index", "indices")])
        counted = [self._counted[key] for key in map(memory_of, values) if key in self._counted]
        counted += [step] if step.name == "arange" and len(outs[0]) and not len(outs[0]) % self.length else []
        self._counted.update(dict.fromkeys(map(memory_of, outs), counted[0]) if counted else {})
        integers = [x for x in inputs if memory_of(x) in self._given and not x.is_floating_point()]
        if integers and any(map(self._mixing.cause, outs)) and not any(map(self._mixing.cause, inputs)):
            self.object_to(f"combines the position_ids or tokens of several positions, with {step}")
