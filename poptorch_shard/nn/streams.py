"""Random streams: one that a group shares, and a private one on each replica for split work.

Dropout on a replicated tensor needs one mask everywhere. Dropout on a shard needs its own, and must not
advance the shared stream, since uneven shards draw different amounts.

All that decides which stream is on, and the next private seed, is in torch's generator state. Activation
checkpointing saves and restores just that, so a recomputation draws the same masks wherever it starts.

A CUDA graph cannot reseed a generator. So while one is captured the GPU's stays shared, which is right only if split
work draws nothing from it. The warm-up, which every capture needs, shows whether it does.
"""

from __future__ import annotations

import hashlib
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Callable, Iterable, Iterator, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..collectives.compat import compilable, eager, is_compiling, starts_no_graph
from ..collectives.compile.graphs import must_break
from ..collectives.errors import ShardError
from ..collectives.group import ActiveGroup
from ..collectives.membership import Replicas, resolve, world
from ..collectives.runtime import current
from ..compat.torch import is_any_training, is_in_backward, is_under_func
from ..layout.mesh import Mesh, is_running
from ..parameters.edits import around_calls
from ..parameters.fsdp import local_part
from ..parameters.notes import add_to_note, note_of
from .layers import ParallelLayer

_CPU = torch.default_generator
_REMEMBERED = 1024  # regions, for checkpoints that start inside one and recompute its end


@dataclass
class _Use:
    """Whether a GPU drew from the private streams that a layer began, in one call of the model."""

    call: int
    training: bool
    drew: bool = False


class _Region(NamedTuple):
    """The generator states to go back to from a private stream, and whose that stream is."""

    states: list[Tensor]
    device: torch.device
    rank: int
    use: _Use | None


def _regions() -> dict[int, _Region]:
    """This replica's recent regions, by the seed of their private stream."""
    return cast("dict[int, _Region]", current().state.setdefault("random regions", {}))


def _is_captured(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _states(device: torch.device) -> list[Tensor]:
    """Those of the generators that can be switched now."""
    if device.type == "cuda" and not _is_captured(device):
        return [_CPU.get_state(), torch.cuda.get_rng_state(device)]
    return [_CPU.get_state()]


def _use_after(layer: object, training: bool, device: torch.device) -> _Use | None:
    """Where to note what a GPU draws after `layer`. In a capture, raise unless it drew nothing the last time."""
    if device.type != "cuda":
        return None
    state = current().state
    uses, call = state.setdefault("random uses", WeakKeyDictionary()), state.get("model calls", 0)
    last: _Use | None = uses.get(layer)
    if not _is_captured(device):
        # A checkpoint's recomputation may stop before the region ends, so it must not replace the note.
        if last is None or last.training != training or (last.call != call and not is_in_backward()):
            last = uses[layer] = _Use(call, training)
        return last
    if last is None or last.training != training:
        raise ShardError(
            "this sharded model has not run in its present mode; warm it up before you capture a CUDA graph"
        )
    if last.drew:
        raise ShardError(
            "split work draws random numbers here, as dropout after a column layer does. Each replica needs its own, "
            "and a CUDA graph cannot switch generators. Set that dropout to 0 or use eval mode, and warm up again"
        )
    return None


def _restore(states: list[Tensor], device: torch.device) -> None:
    _CPU.set_state(states[0])
    if len(states) > 1:
        torch.cuda.set_rng_state(states[1], device)


def _enter(rank: int, device: torch.device, use: _Use | None = None) -> None:
    """Switch to a new private stream, unless one is on."""
    regions = _regions()
    if _CPU.initial_seed() in regions:
        return
    states = _states(device)
    # The CPU state starts with the seed that it came from, its place, and the first of its random words.
    start = states[0].numpy().data[:64].cast("Q")
    seed = int.from_bytes(hashlib.blake2b(b"%b%d" % (start.tobytes(), rank), digest_size=7).digest(), "little")
    # That seed no longer affects its numbers. Counting regions there makes each private stream new, and leaves the
    # shared one exactly where it was.
    start[0] = (start[0] + 1) % 2**64
    regions.pop(seed, None)
    if len(regions) >= _REMEMBERED:
        del regions[next(iter(regions))]
    regions[seed] = _Region(states, device, rank, use)
    _CPU.manual_seed(seed)
    if len(states) > 1:
        torch.cuda.default_generators[device.index].manual_seed(seed)


def leave() -> _Region | None:
    """Switch back to the shared stream. Returns the region that this ends, if any."""
    region = _regions().get(_CPU.initial_seed())
    if region is not None:
        if region.use is not None and not region.use.drew:  # a GPU's state ends with its offset, which seeding zeroes
            region.use.drew = any(torch.cuda.get_rng_state(region.device).numpy().data[-8:])
        _restore(region.states, region.device)
    return region


@contextmanager
def shared_random() -> Iterator[None]:
    """Draw from the tensor group's shared stream inside this block.

    After a column layer each replica has its own stream, until the next row layer. Use this there for
    dropout on a replicated tensor, as in a side branch, which needs one mask on all replicas.
    """
    if is_compiling():
        _switch(_pause, world(), torch.empty(0, device="cpu"))
        yield
        _switch(_resume, world(), torch.empty(0, device="cpu"))
    else:
        region = _leave_eagerly()
        yield
        _return_to(region)


@eager
def _return_to(region: _Region | None) -> None:
    if region is not None:
        _enter(region.rank, region.device, region.use)


def _pause(*_: object) -> None:
    current().state.setdefault("paused regions", []).append(leave())


def _resume(*_: object) -> None:
    _return_to(current().state["paused regions"].pop())


@contextmanager
def private_random(rank: int, device: torch.device) -> Iterator[None]:
    """Use a stream of `rank`'s own for a block, inside which it counts as the shared one."""
    if _is_captured(device):
        raise ShardError(
            "a CUDA graph cannot capture a step with a data axis or context axis, whose replicas draw their own "
            "numbers; capture only the model's forward and backward passes, in a loop of your own"
        )
    region = _begin_own(rank, device)
    try:
        yield
    finally:
        _restore(region.states, device)


def _begin_own(rank: int, device: torch.device) -> _Region:
    leave()
    _enter(rank, device)
    return _regions().pop(_CPU.initial_seed())


class DataStreams:
    """Gives each replica of a data axis its own stream while the model runs in training mode."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    def attach(self, model: nn.Module) -> None:
        """Call this after `Streams.attach`, so that a tensor group starts from one state."""
        around_calls(model, after=self.after_model, before=self.before_model, after_errors=True)

    @compilable
    @starts_no_graph
    def before_model(self, model: nn.Module, *_: object) -> None:
        """Switch to it."""
        if model.training:
            _switch(_begin_call, self._mesh, _any_weight(model))

    @compilable
    @starts_no_graph
    def after_model(self, model: nn.Module, *_: object) -> None:
        """Switch back, so that replicas that were seeded alike still draw the same batches."""
        if model.training:
            _switch(_end_call, self._mesh, _any_weight(model))


def _calls() -> deque[_Region]:
    """The calls that are running. On torch 2.0 one that raises stays, until it drops out."""
    return cast("deque[_Region]", current().state.setdefault("random calls", deque(maxlen=64)))


def _begin_call(group: ActiveGroup, weight: Tensor) -> None:
    _calls().append(_begin_own(group.rank, weight.device))


def _end_call(*_: object) -> None:
    if _calls():
        _restore(*_calls().pop()[:2])


class _NoStreams:
    """Listens to hand-built layers that nothing has set up, whose shards would all get the same dropout mask.

    It cannot switch streams itself, since nothing tells it where the model ends.
    """

    def __call__(self, layer: ParallelLayer) -> None:
        if is_compiling() or not (layer.training and torch.is_grad_enabled() and is_running(layer.mesh)):
            return
        state, is_row = current().state, getattr(layer, "input_is_sharded", False)
        before = state.pop("random state after a column layer", None)
        if layer.mesh.size() > 1 and (layer.output_is_split or is_row):
            now = _states(layer.weight.device)
            if is_row and before is not None and not all(map(torch.equal, before, now)):
                raise ShardError(
                    "random numbers were drawn between a column layer and this row layer, as by dropout, and each "
                    "replica needs its own there; first call ps.parallelize(model, mesh, {}), with an empty plan"
                )
            if not is_row:
                state["random state after a column layer"] = now

    def breaks_graph(self, layer: ParallelLayer) -> bool:
        return False


ParallelLayer.on_output = _NoStreams()


class Streams:
    """Switches the streams of a 1-D mesh's members as a model runs."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._may_draw = False  # whether split work may use random numbers in the current call of the model

    def attach(self, model: nn.Module, callers: Iterable[nn.Module]) -> None:
        """Private after a layer whose output is split; shared after any other, and around each of `callers`."""
        self.synchronise(model)
        self._may_draw = False
        add_to_note(model, streams=(*note_of(model).streams, self))
        for module in model.modules():
            if isinstance(module, ParallelLayer) and module.mesh == self._mesh:
                module.on_output = self
        for module in callers:
            around_calls(module, after=self.after_model, before=self.synchronise)

    @compilable
    @starts_no_graph
    def synchronise(self, model: nn.Module, *_: object) -> None:
        """Put every member on the first one's stream, in case some have drawn numbers by themselves."""
        # A layer's own mode does not say: it may be frozen in eval mode, with active dropout after it.
        self._may_draw = torch.is_grad_enabled() or is_any_training(model)
        _switch(_synchronise, self._mesh, _any_weight(model))

    def __call__(self, layer: ParallelLayer) -> None:
        """Switch as the layer's output needs."""
        may_draw = layer.training or self._may_draw
        if is_compiling():
            if may_draw:
                _switch(_to_private if layer.output_is_split else _to_shared, self._mesh, local_part(layer.weight))
        elif may_draw and layer.output_is_split:
            self._may_draw = True  # for the layer that ends the split work, whatever its own mode
            _enter_eagerly(self._mesh, layer)
        elif may_draw or torch.is_grad_enabled():  # a checkpoint's recomputation may start in a private stream
            _leave_eagerly()

    def breaks_graph(self, layer: ParallelLayer) -> bool:
        """Whether the graph draws. A layer that would be a graph by itself then stays out too, with its siblings."""
        return (layer.training or self._may_draw) and must_break(ParallelLayer.forward)

    @compilable
    @starts_no_graph
    def after_model(self, model: nn.Module, *_: object) -> None:
        """Switch back, even if the model's own output is split."""
        if not is_compiling():
            _leave_eagerly()
        elif self._may_draw:
            _switch(_to_shared, self._mesh, _any_weight(model))


def _switch(how: Callable[[ActiveGroup, Tensor], None], replicas: Replicas, weight: Tensor) -> None:
    """A compiled graph takes its random numbers when it likes, so one that draws any cannot also switch."""
    if not is_compiling() or must_break():
        _switch_eagerly(how, replicas, weight)
    else:
        resolve(replicas).on_host(how, weight, draws=True)


def _any_weight(model: nn.Module) -> Tensor:
    weight = next(model.parameters(), None)
    return torch.empty(0, device="cpu") if weight is None else local_part(weight)


@eager
def _switch_eagerly(how: Callable[[ActiveGroup, Tensor], None], replicas: Replicas, weight: Tensor) -> None:
    how(resolve(replicas), weight)


@eager
def _enter_eagerly(mesh: Mesh, layer: ParallelLayer) -> None:
    if _CPU.initial_seed() not in _regions():
        device = layer.weight.device
        _enter(mesh.rank, device, _use_after(layer, layer.training, device))


_leave_eagerly = eager(leave)


def _synchronise(group: ActiveGroup, weight: Tensor) -> None:
    if is_under_func() and group.size > 1:
        raise ShardError("torch.func cannot transform a sharded model; use torch.autograd, and a loop for vmap")
    leave()
    if weight.device.type == "cuda":
        notes = current().state
        notes["model calls"] = notes.get("model calls", 0) + 1
    _restore([group.from_first(state) for state in _states(weight.device)], weight.device)


def _to_private(group: ActiveGroup, weight: Tensor) -> None:
    if _CPU.initial_seed() not in _regions():  # a compiled graph names no layer, so all its regions share one note
        _enter(group.rank, weight.device, _use_after(group, True, weight.device))


def _to_shared(*_: object) -> None:
    leave()
