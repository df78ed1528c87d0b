"""Compares the inputs of a sharded model's first calls in each mode, and of every hundredth.

Its layers would mix different ones with no error, and the replicas' gradients may even agree.
"""

from __future__ import annotations

import zlib
from typing import Any, Iterable, Mapping

import torch
from torch import Tensor, nn

from ..collectives.compat import compilable, is_compiling, lacks_values, starts_no_graph, tracer_of
from ..collectives.cuts import host_bytes
from ..collectives.errors import ReplicaMismatchError
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..collectives.runtime import current
from ..layout.mesh import Mesh, is_running
from ..nn.layers import ParallelLayer
from ..parameters import agreement
from ..parameters.holding import holding_of
from ..parameters.notes import note_of
from ..parameters.optimizers import watch_steps
from ..parameters.record import known_models

SAME_SAMPLES = (
    'They share one copy of the model, and so need the same samples. Give a sampler mesh["data"].rank, not the rank '
    "in the world, and seed random augmentations alike"
)
_COMPILED_CALLS = "compared inputs"


def watch_replicas(model: nn.Module, mesh: Mesh, line: Mesh) -> None:
    """Have the replicas of `model` compared at its first calls, and at its optimizer's steps."""
    if mesh.size() > 1 and is_running(mesh):
        watch_steps()
        known_models.add(model)
        current().state.pop(_COMPILED_CALLS, None)
        hook = _FirstCalls(line, line.size() > 1 and takes_replicated_input(model))
        model.register_forward_pre_hook(starts_no_graph(hook), with_kwargs=True)


def takes_replicated_input(model: nn.Module) -> bool:
    """Whether the first sharded layer needs one. If it takes each replica's own share, so may the model."""
    first = next((each for each in model.modules() if note_of(each).specs and not note_of(each).follows_layers), None)
    if not isinstance(first, ParallelLayer) or getattr(first, "input_is_sharded", False):
        return False
    return first.sequence_dim is None or isinstance(first, nn.Embedding) or hasattr(first, "input_is_sharded")


def is_due(call: int) -> bool:
    """Whether the replicas are compared at this call, counted from 1."""
    return call <= agreement.FIRST_CALLS or not call % agreement.THEN_EVERY


def describe_inputs(inputs: Mapping[str, object]) -> dict[str, str]:
    """The shape and a checksum of each that is a tensor, for `compare_batches`."""
    return {name: _describe(x) for name, x in inputs.items() if isinstance(x, Tensor)}


def _describe(x: Tensor) -> str:
    dense = x.detach() if x.layout is torch.strided else x.detach().to_dense()
    return f"{tuple(x.shape)} with checksum {0 if x.is_meta else zlib.crc32(host_bytes(dense)):08x}"


class _FirstCalls:
    def __init__(self, line: Mesh, compares: bool) -> None:
        self._line, self._compares = line, compares
        self._calls: dict[object, int] = {}

    @compilable
    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mode = model.training, torch.is_grad_enabled()
        if is_compiling():  # a graph that read the count would be compiled again for each call
            for index, x in enumerate(_inputs(args, kwargs).values() if self._compares else ()):
                resolve(self._line).on_host(_compare_in_graph, x, index, *map(int, mode))
        elif is_due(_count(self._calls, mode)) and is_running(self._line):
            if model not in known_models:  # it is a copy
                known_models.add(model)
            for holding in filter(None, map(holding_of, model.parameters())):
                holding.check_position(holding.spec.mesh.rank)
            if self._compares:
                _compare(resolve(self._line), _inputs(args, kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return _FirstCalls, (self._line, self._compares)


def _inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """The first tensor, and all ids and masks. Another of floats may be a replica's own, such as its heads' cache."""
    named = {**{f"argument {index}": x for index, x in enumerate(args)}, **kwargs}
    for name, batch in [(name, x) for name, x in named.items() if isinstance(x, dict)]:
        named.update({f"{name}[{key!r}]": x for key, x in batch.items()})
    tensors = [(name, x) for name, x in named.items() if type(x) is Tensor]
    return {name: x for index, (name, x) in enumerate(tensors) if not index or not x.is_floating_point()}


def _count(calls: dict[object, int], kind: object) -> int:
    """Count one more call of this kind."""
    calls[kind] = calls.get(kind, 0) + 1
    return calls[kind]


def _compare_in_graph(group: ActiveGroup, x: Tensor, index: int, *mode: int) -> None:
    if is_due(_count(current().state.setdefault(_COMPILED_CALLS, {}), (group.ranks, index, *mode))):
        _compare(group, {f"tensor argument {index}": x})


def can_read(tensors: Iterable[Tensor]) -> bool:
    """Whether they have values, and no tracer or CUDA graph is recording what is done with them."""
    return not any(
        (x.is_cuda and torch.cuda.is_current_stream_capturing()) or lacks_values(x) or tracer_of(x) for x in tensors
    )


def _compare(group: ActiveGroup, inputs: dict[str, Tensor]) -> None:
    if not can_read(inputs.values()):
        return
    if problem := compare_batches(group, describe_inputs(inputs), SAME_SAMPLES):
        raise ReplicaMismatchError(problem)


def compare_batches(group: ActiveGroup, mine: dict[str, str], advice: str) -> str | None:
    """The error's message, if the members' descriptions of their inputs differ."""
    first, *others = group.exchange(mine)
    for rank, theirs in zip(group.ranks[1:], others):
        for name in (name for name in {**first, **theirs} if first.get(name) != theirs.get(name)):
            sides = f"{first.get(name, 'missing')} and {theirs.get(name, 'missing')}"
            return f"replicas {group.ranks[0]} and {rank} passed different batches: {name} is {sides}. {advice}"
    return None
