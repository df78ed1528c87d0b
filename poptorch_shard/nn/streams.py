"""Random streams: one that a group shares, and a private one on each replica for split work.

Dropout on a replicated tensor needs one mask everywhere. Dropout on a shard needs its own, and must not
advance the shared stream, since uneven shards draw different amounts.

All that decides which stream is on, and the next private seed, is in torch's generator state. Activation
checkpointing saves and restores just that, so a recomputation draws the same masks wherever it starts.
"""

from __future__ import annotations

import hashlib
from contextlib import contextmanager
from typing import Iterable, Iterator, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..collectives.compat import eager
from ..collectives.membership import resolve
from ..collectives.runtime import current
from ..layout.mesh import Mesh
from .layers import ParallelLayer
from .patches import add_to_note, around_calls, note_of
from .record import device_of

_REMEMBERED = 1024  # regions, for checkpoints that start inside one and recompute its end


class _Region(NamedTuple):
    """The generator states to go back to from a private stream, and whose that stream is."""

    states: list[Tensor]
    device: torch.device
    rank: int


def _regions() -> dict[int, _Region]:
    """This replica's recent regions, by the seed of their private stream."""
    return cast("dict[int, _Region]", current().state.setdefault("random regions", {}))


def _states(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def _restore(states: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    if len(states) > 1:
        torch.cuda.set_rng_state(states[1], device)


def _enter(rank: int, device: torch.device) -> None:
    """Switch to a new private stream, unless one is on."""
    regions = _regions()
    if torch.initial_seed() in regions:
        return
    states = _states(device)
    source = (torch.initial_seed(), int(torch.randint(1 << 62, (), device="cpu")), rank)
    seed = int.from_bytes(hashlib.blake2b(repr(source).encode(), digest_size=7).digest(), "little")
    # The CPU state starts with the seed that it came from, which no longer affects its numbers. Counting
    # regions there makes each private stream new, and leaves the shared one exactly where it was.
    states[0][:8].view(torch.int64).add_(1)
    regions.pop(seed, None)
    if len(regions) >= _REMEMBERED:
        del regions[next(iter(regions))]
    regions[seed] = _Region(states, device, rank)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def leave() -> _Region | None:
    """Switch back to the shared stream. Returns the region that this ends, if any."""
    regions = _regions()
    region = regions.get(torch.initial_seed()) if regions else None
    if region is not None:
        _restore(region.states, region.device)
    return region


@contextmanager
def shared_random() -> Iterator[None]:
    """Draw from the tensor group's shared stream inside this block.

    After a column layer each replica has its own stream, until the next row layer. Use this there for
    dropout on a replicated tensor, as in a side branch, which needs one mask on all replicas.
    """
    region = leave()
    yield
    if region is not None:
        _enter(region.rank, region.device)


@contextmanager
def private_random(rank: int, device: torch.device) -> Iterator[None]:
    """Use a stream of `rank`'s own for a block, inside which it counts as the shared one."""
    leave()
    _enter(rank, device)
    region = _regions().pop(torch.initial_seed())
    try:
        yield
    finally:
        _restore(region.states, device)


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
                module.on_output = self.after_layer
        for module in callers:
            around_calls(module, after=self.after_model, before=self.synchronise)

    @eager
    def synchronise(self, model: nn.Module, *_: object) -> None:
        """Put every member on the first one's stream, in case some have drawn numbers by themselves."""
        leave()
        # A layer's own mode does not say: it may be frozen in eval mode, with active dropout after it.
        self._may_draw = torch.is_grad_enabled() or any(module.training for module in model.modules())
        group, device = resolve(self._mesh), device_of(model)
        states = _states(device)
        first = group.from_first(torch.cat(states)).split([len(state) for state in states])
        _restore([state.clone() for state in first], device)

    def after_layer(self, layer: ParallelLayer) -> None:
        """Switch as the layer's output needs."""
        if (layer.training or self._may_draw) and layer.output_is_split:
            _enter(self._mesh.rank, layer.weight.device)
        else:
            leave()

    @eager
    def after_model(self, *_: object) -> None:
        """Switch back, even if the model's own output is split."""
        leave()
