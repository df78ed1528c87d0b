"""The replicas' random state. All that the random streams depend on is in torch's default generators."""

from __future__ import annotations

import base64
import zlib
from typing import Any

import torch
from torch import nn

from ..parameters.record import device_of
from .format.metadata import reading_metadata
from .participants import Participants


def _generators(model: nn.Module) -> dict[str, torch.Generator]:
    device = device_of(model)
    gpu = {"cuda": torch.cuda.default_generators[device.index]} if device.type == "cuda" else {}
    return {"cpu": torch.default_generator, **gpu}


def describe_generators(participants: Participants, model: nn.Module) -> dict[str, Any]:
    """The generators' part of the metadata. Members often have one state, which is then stored once."""
    own = {
        kind: base64.b64encode(zlib.compress(bytes(generator.get_state().tolist()))).decode()
        for kind, generator in _generators(model).items()
    }
    told = [tuple(states.items()) for states in participants.tell(own)]
    numbers = {states: number for number, states in enumerate(dict.fromkeys(told))}
    return {
        "mesh": participants.grid,
        "states": list(map(dict, numbers)),
        "members": [numbers[states] for states in told],
    }


def saved_states(
    participants: Participants, model: nn.Module, saved: Any
) -> list[tuple[torch.Generator, torch.Tensor]]:
    """This replica's generators with the states to give them. There are none for another mesh."""
    with reading_metadata():
        if saved is None or saved["mesh"] != participants.grid:
            return []
        own = saved["states"][saved["members"][participants.position]]
        data = {kind: bytearray(zlib.decompress(base64.b64decode(text))) for kind, text in own.items()}
    return [(g, torch.frombuffer(data[k], dtype=torch.uint8)) for k, g in _generators(model).items() if k in data]
