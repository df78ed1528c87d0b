"""Plain `Trainer`'s `optimizer.pt`: the dense state, which here passes through mapped files and not through memory."""

from __future__ import annotations

import os
from functools import partial
from tempfile import TemporaryFile
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..checkpoint.collect import collect
from ..checkpoint.format.atomic import replacing, wait_for
from ..checkpoint.format.container import pieces, whole
from ..checkpoint.format.writer import Entry
from ..checkpoint.participants import Participants
from ..checkpoint.shares import share_of
from ..collectives.cuts import slices
from ..parameters.split import SplitTensor


def save_optimizer(model: nn.Module, path: str, optimizer: torch.optim.Optimizer) -> None:
    """Write what `torch.save` would of the dense model's optimizer. All replicas must call this."""
    with Participants(model, f"cannot save {path}") as participants:
        state = optimizer.state_dict()
        state["state"] = {index: dict(fields) for index, fields in sorted(state["state"].items())}
        places = {
            f"the optimizer's {field} of parameter {index}": (fields, field)
            for index, fields in state["state"].items()
            for field, value in fields.items()
            if isinstance(value, SplitTensor)
        }
        shares = {name: share_of(name, fields[field]) for name, (fields, field) in places.items()}

        def write(entries: list[Entry]) -> None:
            with replacing(path, while_waiting=participants.tell) as file:
                for entry, x in zip(entries, _mapped(entries, os.path.dirname(path))):
                    fields, field = places[entry.name]
                    fields[field] = x
                    for piece in pieces(whole(entry.shape), entry.dtype):
                        x[slices(piece)].copy_(entry.source(piece))
                wait_for(partial(torch.save, state, file), participants.tell)

        collect(participants, shares, write)


def _mapped(entries: list[Entry], folder: str) -> list[Tensor]:
    """A tensor for each entry, in one nameless file. Its room is taken first: a full disk kills a mapped write."""
    starts = [0, *numpy.cumsum([entry.nbytes + -entry.nbytes % 16 for entry in entries]).tolist()]
    with TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, starts[-1] + 1)
        memory: Any = numpy.memmap(file, mode="r+", shape=starts[-1] + 1)
    spans = (torch.from_numpy(memory[start : start + entry.nbytes]) for start, entry in zip(starts, entries))
    return [x.view(entry.dtype).view(entry.shape) for x, entry in zip(spans, entries)]
