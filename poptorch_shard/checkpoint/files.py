"""Saving a sharded model under its dense names and shapes, and loading it at any replica count."""

from __future__ import annotations

import os
import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..collectives.errors import ShardTypeError
from ..parameters.device_copies import fetch_weights, weights_changed
from .collect import collect
from .format.atomic import replacing
from .format.metadata import contents_of, to_metadata
from .format.reader import Reader
from .format.values import as_extra
from .format.writer import Entry, write
from .frozen import frozen_names, last_elements
from .generators import describe_generators, saved_states
from .meta import allocated, initialise
from .optimizers import Optimizer, OptimizerLoader, describe_optimizer
from .pages import populate
from .participants import Participants
from .restore import ModelLoader
from .shares import Share, dense_value
from .state import ModelState, describe_model
from .verify import open_together, verify


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy of the dense model's state dict, on the CPU of every replica. All must call this.

    Tied weights are one tensor under each of their names.
    """
    fetch_weights(model)
    state = ModelState(model)
    tensors = {id(value): value for value in state.entries.values() if isinstance(value, Tensor)}
    dense = {key: dense_value(value, state.specs.get(value)) for key, value in tensors.items()}
    return {name: dense.get(id(value), value) for name, value in state.entries.items()}


def check_order(function: str, model: object, path: object, optimizer: object) -> None:
    """Raise unless the arguments of `ps.save` or `ps.load` are of the right kinds."""
    is_optimizer = optimizer is None or hasattr(optimizer, "param_groups")
    if not (isinstance(model, nn.Module) and isinstance(path, (str, bytes, os.PathLike)) and is_optimizer):
        given = ", ".join(type(each).__name__ for each in (model, path, optimizer) if each is not None)
        raise ShardTypeError(
            f"{function} takes (model, path, optimizer=None) in that order, got ({given}); pass the module and the "
            "optimizer themselves, not their state dicts"
        )


def save(
    model: nn.Module,
    path: str | os.PathLike[str],
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    trainable_only: bool = False,
) -> None:
    """Write one safetensors file that loads at any replica count, and into the dense model.

    All replicas of the model's mesh must call this alike; the first one writes, a piece at a time. The previous file
    at `path` stays whole until the new one is. `extra` holds JSON values, such as the step, which `load` returns.
    With an `optimizer`, the file also holds each replica's random state. `trainable_only` leaves out the
    parameters that are frozen.
    """
    check_order("ps.save", model, path, optimizer)
    with Participants(model, f"cannot save {path}") as participants:
        participants.agree_on_target(path)
        fetch_weights(model)
        shares: dict[str, Share] = {}
        state = ModelState(model)
        frozen = last_elements(participants, state, frozen_names(state) if trainable_only else [])
        random = describe_generators(participants, model)  # always, so that the turns do not depend on the arguments
        contents = describe_model(state, shares, frozen)._replace(extra=extra)
        if optimizer is not None:
            contents = contents._replace(optimizer=describe_optimizer(model, optimizer, shares), random=random)
        metadata = to_metadata(contents)
        # This is also the turn at which all hear if one of them refuses, before anything is written.
        participants.agree("extra", as_extra(extra), "to keep a value of each, gather them into one list first")
        collect(participants, shares, partial(_write_file, participants, os.fspath(path), metadata))


def _write_file(participants: Participants, path: str, metadata: dict[str, str], entries: list[Entry]) -> None:
    participants.show_progress("Saving", sum(entry.nbytes for entry in entries))
    with replacing(path, while_waiting=participants.tell) as file:
        write(file, entries, metadata)


def load_file(
    model: nn.Module, path: str | os.PathLike[str], optimizer: Optimizer | None = None, *, strict: bool = True
) -> Any:
    """`ps.load` for one safetensors file that has the model's own names. Returns its `extra`."""
    with ExitStack() as stack:
        participants = stack.enter_context(Participants(model, f"cannot load {path}"))
        opened = stack.enter_context(open_together(participants, os.fspath(path)))
        file = Reader(opened)
        contents = contents_of(file)
        verify(participants, file)
        fetch_weights(model)  # or a later fetch would overwrite what is loaded
        fresh = stack.enter_context(allocated(participants, model, optimizer))
        weights = ModelLoader(participants, model, file, contents, strict, fresh)
        state = None if optimizer is None else OptimizerLoader(model, optimizer, file, contents.optimizer, weights.keys)
        random = saved_states(participants, model, None if optimizer is None else contents.random)
        participants.tell()  # so that nothing changes if any replica refuses
        initialise(model, fresh.keys() - weights.stored_tensors(), fresh)  # such as rotary tables, which no file holds
        weights_changed(model)
        participants.show_progress("Loading", weights.nbytes + (0 if state is None else state.nbytes))
        participants.work(populate(fresh))
        weights.load()
        fresh.give_back(weights.skipped_tensors())
        if state is not None:
            participants.work(state.read())
            file.check_unchanged()
            state.finish()
        for generator, saved in random:
            generator.set_state(saved)
    for warning in weights.warnings():
        warnings.warn(f"{path} {warning}", stacklevel=3)
    return contents.extra


def load_optimizer(model: nn.Module, path: str, optimizer: Optimizer) -> None:
    """Read only the optimizer's state from a file that may hold nothing else."""
    with Participants(model, f"cannot load {path}") as participants, open_together(participants, path) as opened:
        file = Reader(opened)
        verify(participants, file)
        state = OptimizerLoader(model, optimizer, file, contents_of(file).optimizer, {})
        participants.tell()  # so that nothing changes if any replica refuses
        participants.work(state.read())
        file.check_unchanged()
        state.finish()
