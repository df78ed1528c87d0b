"""A step's arguments on their way into PopTorch, and its outputs on their way back.

PopTorch gets flat tuples of tensors, since it does not look into dataclasses and most mappings. Each replica's rows
are written out, in the order (step, replica). `inputReplicaGrouping` would save that copy, but with several steps in a
call it gives the members of a group different rows.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy
import torch
from torch import Tensor

from ..collectives.cuts import dtype_name
from ..collectives.errors import ShardValueError
from ..training.batches import Batch
from ..training.weighting.results import OUTPUT, Kinds, Rows, in_form_of
from ..trees import leaves, map_leaves, map_tensors


class Grid(NamedTuple):
    """The runs of the model in one call."""

    steps: int
    data: int
    tensor: int
    tensor_is_inner: bool  # whether replicas that get the same rows are neighbours

    def spread(self, x: Tensor) -> Tensor:
        """Each run's rows of `x`, joined. A tensor without dims is one row, which all runs get."""
        if not x.ndim:
            return x.detach().expand(self.steps * self.data * self.tensor).contiguous()
        parts = x.detach().reshape(self.steps, self.data, 1, len(x) // (self.steps * self.data), *x.shape[1:])
        runs = parts.expand(self.steps, self.data, self.tensor, *parts.shape[3:])
        return (runs if self.tensor_is_inner else runs.transpose(1, 2)).flatten(0, 3).contiguous()

    def parts(self, runs: Tensor) -> Tensor:
        """Of a stack of all runs' results, one for each part of the batch."""
        if self.tensor_is_inner:
            return runs[:: self.tensor]
        return torch.unflatten(runs, 0, (self.steps, self.tensor, self.data))[:, 0].flatten(0, 1)


class _Slot:
    """Stands for the flat tuple's tensor number `index`."""

    def __init__(self, index: int, x: Tensor) -> None:
        self.index, self.ndim, self.text = index, x.ndim, f"{dtype_name(x.dtype)} {tuple(x.shape)}"

    def __repr__(self) -> str:
        return self.text


def _flatten(value: Any) -> tuple[Any, list[Tensor]]:
    tensors: list[Tensor] = []

    def take(x: Tensor, _: str) -> _Slot:
        tensors.append(x)
        return _Slot(len(tensors) - 1, x)

    return map_tensors(take, value), tensors


def _filled(form: Any, value_of: Callable[[_Slot], Tensor]) -> Any:
    return map_leaves(lambda leaf, _: value_of(leaf) if isinstance(leaf, _Slot) else leaf, form)


def _hides_tensors(leaf: Any, depth: int = 3) -> bool:
    inside = leaves(dict(getattr(leaf, "__dict__", {}))).values() if depth and not isinstance(leaf, Tensor) else ()
    return any(isinstance(value, Tensor) or _hides_tensors(value, depth - 1) for value in inside)


def _is_same(compiled: Any, given: Any) -> bool:
    if isinstance(compiled, _Slot):
        return isinstance(given, _Slot) and compiled.text == given.text
    return compiled is given or (type(compiled) is type(given) and bool(numpy.array_equal(compiled, given)))


class Feed:
    """The forms of one executor's arguments and outputs, which PopTorch compiles in."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self._arguments = grid, Batch((), {})
        self._output: Any = None

    def send(self, batch: Batch, is_compiled: bool) -> list[Tensor]:
        """On the host: the executor's arguments."""
        form, tensors = _flatten(batch)
        if not is_compiled:
            self._arguments = form
        compiled, given = self._arguments.named(), form.named()
        for name in {**compiled, **given}:
            if name not in compiled or name not in given or not _is_same(compiled[name], given[name]):
                was, now = (f"{side[name]!r:.60}" if name in side else "left out" for side in (compiled, given))
                raise ShardValueError(
                    f"{name} is {now}, but PopTorch compiled this step at its first call, when it was {was}; keep "
                    "shapes and plain values fixed, for instance with drop_last=True, or make another step"
                )
        return [self._grid.spread(tensors[given[name].index]) for name in _slots(compiled)]

    def part(self, tensors: Sequence[Tensor]) -> Batch:
        """In the trace: the model's arguments, from one run's share of those."""
        return Batch(*_filled(self._arguments, lambda s: tensors[s.index] if s.ndim else tensors[s.index].reshape(())))

    def reply(self, output: Any) -> tuple[Tensor, ...]:
        """In the trace: the executor's outputs. It joins them along dim 0, so a new dim keeps scalars distinct."""

        def without_cache(leaf: Any, path: str) -> Any:
            if _hides_tensors(leaf) and not hasattr(leaf, "get_seq_length"):  # as transformers' caches have
                raise ShardValueError(
                    f"{path} is a {type(leaf).__name__}, whose tensors cannot leave the IPU; return them in a tuple, "
                    "list, dict or dataclass"
                )
            return None if _hides_tensors(leaf) else leaf

        self._output, tensors = _flatten(map_leaves(without_cache, output, OUTPUT))
        return tuple(x.unsqueeze(0) for x in tensors)

    def receive(self, tensors: Sequence[Tensor], kinds: Kinds, scalars: Mapping[str, Any]) -> Any:
        """On the host: the whole batch's output."""

        def whole(slot: Any, path: str) -> Any:
            found = kinds.get(path)
            if not isinstance(slot, _Slot):
                return slot * (self._grid.steps * self._grid.data) if isinstance(found, Rows) else slot
            parts = self._grid.parts(tensors[slot.index])
            if isinstance(found, Rows):
                return torch.cat(list(parts), found.dim or 0)
            return in_form_of(parts[0], scalars[path]) if path in scalars else parts[0]

        return map_leaves(whole, self._output, OUTPUT, lambda _, path: isinstance(kinds.get(path), Rows))


def _slots(named: dict[str, Any]) -> list[str]:
    return [name for name, leaf in named.items() if isinstance(leaf, _Slot)]
