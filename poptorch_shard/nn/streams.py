"""Random streams: one that a group shares, and a private one on each replica for split work.

Dropout on a replicated tensor needs one mask everywhere. Dropout on a shard needs its own, and must not
advance the shared stream, since uneven shards draw different amounts.

All that decides which stream is on, and the next private seed, is in torch's generator state. Activation
checkpointing saves and restores just that, so a recomputation draws the same masks wherever it starts.
"""

from __future__ import annotations

import hashlib
from contextlib import contextmanager
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from ..collectives.backends.transfer import plan_transfer
from ..collectives.eager import eager
from ..collectives.group import resolve
from ..collectives.runtime import is_tracing
from ..tensor.mesh import Mesh
from .layers import ParallelLayer

_REMEMBERED = 1024  # regions, for checkpoints that start inside one and recompute its end


def _states(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def _restore(states: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    if len(states) > 1:
        torch.cuda.set_rng_state(states[1], device)


def device_of(model: nn.Module) -> torch.device:
    """Where the first parameter is."""
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


class Streams:
    """The streams of the members of a 1-D mesh."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._shared: dict[int, tuple[list[Tensor], torch.device]] = {}  # by private seed: what to go back to

    def synchronise(self, device: torch.device) -> None:
        """Put every member on the first one's stream."""
        self.leave()
        group, states = resolve(self._mesh), _states(device)
        joined = torch.cat(states)
        transfer = plan_transfer("broadcast", joined.shape, joined.dtype, group.size, group.rank, 0)
        first = group._host.run(transfer, joined).split([len(state) for state in states])
        _restore([state.clone() for state in first], device)

    def enter(self, device: torch.device) -> None:
        """Switch to a new private stream, unless one is on."""
        if torch.initial_seed() in self._shared:
            return
        states = _states(device)
        source = (torch.initial_seed(), int(torch.randint(1 << 62, (), device="cpu")), self._mesh.rank)
        seed = int.from_bytes(hashlib.blake2b(repr(source).encode(), digest_size=7).digest(), "little")
        # The CPU state starts with the seed that it came from, which no longer affects its numbers. Counting
        # regions there makes each private stream new, and leaves the shared one exactly where it was.
        states[0][:8].view(torch.int64).add_(1)
        if len(self._shared) >= _REMEMBERED:
            del self._shared[next(iter(self._shared))]
        self._shared[seed] = states, device
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)

    def leave(self) -> None:
        """Switch back to the shared stream, unless it is on."""
        shared = self._shared.get(torch.initial_seed())
        if shared is not None:
            _restore(*shared)

    @contextmanager
    def private(self, device: torch.device) -> Iterator[None]:
        """Use a private stream for a block, inside which other streams may come and go."""
        self.enter(device)
        shared = self._shared.pop(torch.initial_seed())
        try:
            yield
        finally:
            _restore(*shared)

    def attach(self, model: nn.Module) -> None:
        """Switch streams as `model` runs: private after a layer whose output is split, else shared."""
        self.synchronise(device_of(model))
        for module in model.modules():
            if isinstance(module, ParallelLayer) and module.mesh == self._mesh:
                module.on_output = self.after_layer
        # At every call, in case code outside the model has drawn numbers on some replicas only.
        model.register_forward_pre_hook(self.before_model)
        model.register_forward_hook(self.after_model)

    @eager
    def before_model(self, model: nn.Module, _: object) -> None:
        if not is_tracing():
            self.synchronise(device_of(model))

    def after_layer(self, layer: ParallelLayer) -> None:
        if layer.training and layer.output_is_split and not is_tracing():
            self.enter(layer.weight.device)
        elif self._shared:
            self.leave()

    @eager
    def after_model(self, *_: object) -> None:
        self.leave()

    def __reduce__(self) -> tuple[Any, ...]:
        return Streams, (self._mesh,)
