"""Finds regions: layers whose features meet only each other's, and fall into units that can lie on different replicas.

Each input and output feature of each layer has an id. A region's column layers make its features, and its row layers
take them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, Container, Iterator, Mapping, NamedTuple, Sequence

import numpy
import torch
from torch import Tensor, nn

from ...analysis.labels import Ids, Labels, compact
from ...analysis.rehearsal import Rehearsal
from ...analysis.trace import Trace
from ...compat.torch import HOOK_TABLES, plain_attributes
from ...parameters.record import full_name
from ..paths import named_values
from .calls import ModelCall, activations_in
from .layers import Layer
from .stand_ins import output_of, staged

INPUT = "a replicated activation"  # the name of each that needs a gradient and has no ids, such as an input
_CACHES = "to have a cache split, make it a buffer beforehand, or pass an empty one as an argument"


class Section(NamedTuple):
    """Consecutive features of a layer: `count` units of `unit` features each."""

    count: int  # type: ignore[assignment]
    unit: int


@dataclass(eq=False)
class Region:
    """All keys are paths. With a `reason`, it cannot be split."""

    columns: dict[str, list[Section]] = field(default_factory=dict)
    rows: dict[str, list[Section]] = field(default_factory=dict)
    tensors: dict[str, set[int]] = field(default_factory=dict)  # others that it uses, with the extents that it splits
    written: set[str] = field(default_factory=set)  # those of them that come to hold its features
    reason: str | None = None

    @property
    def layers(self) -> dict[str, list[Section]]:
        """The columns and the rows."""
        return {**self.columns, **self.rows}

    @property
    def counts(self) -> list[int]:
        """The numbers of units in its sections."""
        return sorted({section.count for sections in self.layers.values() for section in sections})


class Survey:
    """Follows the features of a model's layers through its calls.

    Attributes:
        count: of the ids.
        tokens: for each layer that ran, the most rows that its input had.
    """

    def __init__(self, model: nn.Module, layers: Mapping[str, Layer]) -> None:
        self._model, self._layers = model, layers
        self._starts = list(
            accumulate([1, *(size for each in layers.values() for size in (each.inputs, each.outputs))])
        )
        self._index = {path: 2 * index for index, path in enumerate(layers)}
        self.count = self._starts[-1]
        self.trace = Trace(self.count)
        self.tokens: dict[str, int] = {}
        self._in_whole_work: set[str] = set()
        self._written: list[tuple[str, Ids]] = []

    def ids(self, path: str, is_output: bool) -> Ids:
        """Those of a layer's output or input features."""
        side = self._index[path] + is_output
        return numpy.arange(self._starts[side], self._starts[side + 1], dtype=numpy.int32)

    def follow(self, call: ModelCall) -> None:
        """Rehearse one call. Raises whatever the model does."""
        model, trace, rehearsal = self._model, self.trace, Rehearsal(self._model, call.device)
        hooked = {path for path, each in model.named_modules() if any(vars(each)[table] for table in HOOK_TABLES)}
        with staged(
            rehearsal, call, {path: partial(self._layer, path) for path in self._layers}, self._on_sealed
        ) as call:
            for path, module in model.named_modules():
                if path in hooked or isinstance(module, torch.jit.ScriptModule):
                    why = "has a hook, which would see only a share of them" if path in hooked else "is TorchScript"
                    block = partial(self._block_call, f"{path or 'the model'} {why}")
                    nn.Module.register_forward_hook(module, block, with_kwargs=True)
            before = named_values(model)
            trace.follow(rehearsal, before)
            trace.add_source((x for x in activations_in((call.args, call.kwargs)) if x.requires_grad), INPUT)
            with torch.set_grad_enabled(bool(call.training)), rehearsal:
                outputs = call(model)
            self._need_whole(activations_in(outputs, in_objects=True), "they reach the model's output")
            for path, module in model.named_modules():
                for name, value in plain_attributes(module).items():
                    if not isinstance(value, Tensor):
                        reason = f"they are kept in {full_name(path, name)} ({_CACHES})"
                        trace.block(activations_in(value, in_objects=True), reason)
            for name, x in named_values(model).items():
                if x is not before.get(name):
                    trace.block(x, f"they are kept as {name} ({_CACHES})")
                elif (ids := trace.labels[x]) is not None:
                    self._written.append((name, ids))

    def _need_whole(self, tensors: Sequence[Tensor], reason: str) -> None:
        self.trace.block(tensors, reason)
        self._in_whole_work |= self.trace.sources(tensors)

    def _on_sealed(self, path: str, inputs: list[Tensor], output: Tensor) -> None:
        self._need_whole(inputs, f"{path} takes them whole")
        self.trace.add_source([output], INPUT)

    def _block_call(self, reason: str, _: nn.Module, *values: Any) -> None:
        self.trace.block(activations_in(values), reason)

    def _layer(self, path: str, x: Tensor) -> Tensor:
        layer, trace = self._layers[path], self.trace
        out, tail = output_of(path, layer.output_shape(x), x), (-1,) + (1,) * (-1 - layer.dim)
        out = out.requires_grad_().clone() if torch.is_grad_enabled() else out  # for code that asks
        trace.note_layer(path, self._starts[self._index[path] + 1])
        ids, own = trace.labels[x], self.ids(path, False)
        if x.numel() and (ids is None or not ids.all()):
            trace.obstacles.append((own[:1], f"the input of {path} does not come from layers alone"))
            self._in_whole_work |= trace.sources([x])
        trace.labels.join(ids, own.reshape(tail))
        trace.labels[out] = self.ids(path, True).reshape(tail)
        self.tokens[path] = max(self.tokens.get(path, 0), x.numel() // max(layer.inputs, 1))
        return out

    def regions(self, learned: Container[str]) -> list[Region]:
        """All that the layers which ran fall into. `learned` names the tensors that have gradients."""
        trace, sides = self.trace, [(path, is_output) for path in self.tokens for is_output in (False, True)]
        linked = Labels(len(self._starts) + 1)  # a side's id here is its number, from 1
        for path, is_output in sides:
            others = numpy.unique(self._sides_of(trace.labels.roots(self.ids(path, is_output))))
            linked.join(others, numpy.array([self._index[path] + is_output + 1]))
        self._firsts = linked.roots(numpy.arange(len(self._starts) + 1))
        self._regions: dict[int, Region] = {}
        for path, is_output in sides:
            region = self._regions.setdefault(self._firsts[self._index[path] + is_output + 1], Region())
            (region.columns if is_output else region.rows)[path] = []
        for ids, obstacle in trace.obstacles:
            for region in self.regions_of(ids):
                region.reason = region.reason or obstacle
        mixers = {region: why for ids, why in reversed(trace.mixers) for region in self.regions_of(ids)}
        for region in self._regions.values():
            if reason := region.reason or self._why_not(region):
                region.reason = mixers.get(region, reason)
        self._note_tensors(learned)
        return list(self._regions.values())

    def _why_not(self, region: Region) -> str | None:
        if both := region.columns.keys() & region.rows:
            return f"they are both an input and an output of {min(both)}"
        if not (region.columns and region.rows):
            return "they do not pass from one layer to another"
        self._find_sections(region)
        return "some of them cannot be set apart from the others" if 1 in region.counts else None

    def _sides_of(self, ids: Ids) -> Ids:
        return numpy.searchsorted(self._starts, ids, side="right")

    def regions_of(self, ids: Ids) -> list[Region]:
        """Those that have any of these ids."""
        firsts = numpy.unique(self._firsts[self._sides_of(numpy.ravel(ids))])
        return [self._regions[first] for first in firsts if first in self._regions]

    def _note_tensors(self, learned: Container[str]) -> None:
        users: dict[str, set[Region]] = {}
        for use in self.trace.uses:
            for region in self.regions_of(use.ids):
                roots = () if region.reason else compact(self.trace.labels.roots(use.ids)).shape
                for name in use.sources:
                    users.setdefault(name, set()).add(region)
                    region.tensors.setdefault(name, set()).update(size for size in roots if size > 1)
        for name, regions in users.items():
            is_shared = name in learned and (len(regions) > 1 or name in self._in_whole_work)
            for region in regions if name == INPUT or is_shared else ():
                region.reason = region.reason or f"they meet {name}, whose gradient comes from other work too"
        for name, ids in self._written:
            for region in self.regions_of(ids):
                region.written.add(name)

    def _find_sections(self, region: Region) -> None:
        """Number the units in the rows' order. Wherever one layer's numbers jump or change width, cut all layers'."""
        sides = [(path, table) for table in (region.rows, region.columns) for path in table]
        roots = [self.trace.labels.roots(self.ids(path, table is region.columns)) for path, table in sides]
        _, firsts, inverse = numpy.unique(numpy.concatenate(roots), return_index=True, return_inverse=True)
        numbers = numpy.split(firsts.argsort().argsort()[inverse], list(accumulate(map(len, roots)))[:-1])
        runs = [list(_runs(each)) for each in numbers]
        cuts = sorted({edge for own in runs for first, stop, _ in own for edge in (first, stop)})
        for (path, table), own in zip(sides, runs):
            for first, stop, unit in own:
                edges = cuts[cuts.index(first) : cuts.index(stop) + 1]
                table[path] += [Section(high - low, unit) for low, high in zip(edges, edges[1:])]


def _runs(numbers: Ids) -> Iterator[tuple[int, int, int]]:
    """Each stretch of consecutive units of one width: the first, the one after the last, and the width."""
    starts = numpy.flatnonzero(numpy.diff(numbers, prepend=-1))
    units, widths = numbers[starts], numpy.diff(starts, append=len(numbers))
    edges = [0, *numpy.flatnonzero((numpy.diff(units) != 1) | (numpy.diff(widths) != 0)) + 1, len(units)]
    for low, high in zip(edges, edges[1:]):
        yield int(units[low]), int(units[high - 1]) + 1, int(widths[low])
