"""The files that other libraries' trainers write with `torch.save`: nested state, with dense tensors in it.

The dense tensors pass through mapped files and not through memory, both when they are saved and when they are read.
"""

from __future__ import annotations

import copy
import os
from functools import partial
from itertools import accumulate
from tempfile import TemporaryFile
from typing import Any, Callable

import numpy
import torch
from torch import Tensor

from ..collectives.cuts import slices
from ..layout.mesh import Mesh
from ..parameters import fsdp
from ..parameters.holding import holding_of
from ..trees import leaves, map_leaves
from .collect import collect
from .format.atomic import on_thread, replacing
from .format.container import box_of, pieces
from .format.writer import Entry
from .participants import Participants
from .shares import share_of


def save_dense(mesh: Mesh, state: Any, path: str) -> None:
    """Write what `torch.save` would if all tensors in `state` were dense. All replicas of the mesh must call this."""

    def write(dense: Any) -> None:
        with replacing(path, while_waiting=lambda: None) as file:
            torch.save(dense, file)

    write_dense(mesh, state, path, write, os.path.dirname(os.path.abspath(path)))


def write_dense(mesh: Mesh, state: Any, name: str, write: Callable[[Any], object], scratch: str | None) -> None:
    """Call `write` on the mesh's first replica, with a copy of `state` whose tensors are dense. All must call this.

    Args:
        name: of the file or folder, for messages.
        write: runs on another thread, and must not communicate.
        scratch: the folder in which the dense tensors take room meanwhile. By default, the system's.
    """
    with Participants(mesh, f"cannot save {name}") as participants:
        split = split_tensors_in(state)
        paths = {id(x): path for path, x in reversed(split.items())}  # a tied weight stays one tensor

        def fetch_and_write(entries: list[Entry]) -> None:
            dense = dict(zip((entry.name for entry in entries), _mapped(entries, scratch)))
            for entry in entries:
                for piece in pieces(box_of(entry.shape), entry.dtype):
                    dense[entry.name][slices(piece)].copy_(entry.source(piece))
            filled = map_leaves(lambda x, path: dense[paths[id(x)]] if path in split else x, state, "state", _is_leaf)
            on_thread(partial(write, filled), participants.tell)

        collect(participants, {path: share_of(path, split[path]) for path in paths.values()}, fetch_and_write)


def split_tensors_in(state: Any) -> dict[str, Tensor]:
    """The tensors of which this replica holds only a part, by their paths."""
    tensors = {path: x for path, x in leaves(state, "state", _is_leaf).items() if isinstance(x, Tensor)}
    return {path: x for path, x in tensors.items() if holding_of(x) is not None or fsdp.is_fully_sharded(x)}


def _is_leaf(value: Any, _: str) -> bool:
    """Other containers, such as a config, may not let themselves be copied."""
    return not isinstance(value, (dict, list, tuple))


def _mapped(entries: list[Entry], folder: str | None) -> list[Tensor]:
    """A tensor for each entry, in one nameless file. Its room is taken first: a full disk kills a mapped write."""
    starts = [0, *accumulate(entry.nbytes + -entry.nbytes % 16 for entry in entries)]
    if folder is not None:
        os.makedirs(folder, exist_ok=True)
    with TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, starts[-1] + 1)
        memory: Any = numpy.memmap(file, mode="r+", shape=starts[-1] + 1)
    spans = (torch.from_numpy(memory[start : start + entry.nbytes]) for start, entry in zip(starts, entries))
    return [x.view(entry.dtype).view(entry.shape) for x, entry in zip(spans, entries)]


def read_mapped(path: str, weights_only: Any = True) -> Any:
    """The file's state. A tensor takes memory only where it is read."""
    return torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)


def fit_weights(model: torch.nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """A dense state dict as `model` can load it. A split weight cuts its own value, but one of `fully_shard` cannot."""
    fsdp.reshard(model)
    fitted = copy.copy(state)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in state:
            fitted[name] = _cut_for(parameter, state[name])
    return fitted


def fit_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """The same for an optimizer. That keeps the tensors which it is given, so it gets none that lie in the file."""
    fitted = dict(state["state"])
    for group, packed in zip(optimizer.param_groups, state["param_groups"]):
        for parameter, index in zip(group["params"], packed["params"]):
            if index in fitted:
                fitted[index] = map_leaves(partial(_own_copy, parameter), fitted[index])
    return {**state, "state": fitted}


def _own_copy(parameter: Tensor, value: Any, _: str) -> Any:
    own = _cut_for(parameter, value)
    return value.clone() if own is value and isinstance(value, Tensor) else own


def _cut_for(parameter: Tensor, value: Any) -> Any:
    """This replica's share of a dense `value`, if `parameter` is split. Anything else as it is."""
    if type(value) is not Tensor or value.shape != parameter.shape or not split_tensors_in(parameter):
        return value
    own = torch.empty_like(parameter, dtype=value.dtype)
    for box, view in share_of("a loaded tensor", own).parts:
        view.copy_(value[slices(box)])
    return own
