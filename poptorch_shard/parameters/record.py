"""The one record of a model: its mesh, its parameters' specs and its random streams."""

from __future__ import annotations

import weakref
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from ..collectives.errors import ShardValueError
from ..compat.torch import own_parameters, own_tensors
from ..layout.mesh import Mesh, whole_mesh
from ..layout.parameter_spec import ParameterSpec, holds_every_shard
from .notes import Note, note_of
from .split import SplitTensor


class ModelRecord(NamedTuple):
    """All that is known of a model. A wrapper, a copy or a part of a model has one too."""

    mesh: Mesh | None  # the whole mesh that it runs on
    axes: list[Mesh]  # the lines of it over which parts are sharded
    specs: dict[Tensor, ParameterSpec]  # of the parameters that hold a shard
    streams: list[Any]


def record_of(model: nn.Module) -> ModelRecord:
    """The record, from the notes on the modules as they are now."""
    notes: list[Note] = []
    names: dict[Tensor, str] = {}
    specs: dict[Tensor, ParameterSpec] = {}
    for path, module in model.named_modules():
        notes.append(note_of(module))
        own = {name: x for table in own_tensors(module) for name, x in table.items() if x is not None}
        split = {name: x.spec for name, x in own.items() if isinstance(x, SplitTensor)}
        for name, spec in {**notes[-1].specs, **split}.items():
            if (parameter := own.get(name)) is None:
                if not holds_every_shard(spec.mesh):
                    continue
                raise ShardValueError(  # there it is plain, and under a new name would pass for a replicated one
                    f"the shard {full_name(path, name)} has been pruned, parametrized or removed, so its layout is "
                    "lost; make that permanent first, as prune.remove and remove_parametrizations do"
                )
            first, known = names.setdefault(parameter, full_name(path, name)), specs.setdefault(parameter, spec)
            if known is not spec and known != spec:
                raise conflict(first, known, full_name(path, name), spec)
    axes = list(dict.fromkeys([*(note.axis for note in notes if note.axis), *(spec.mesh for spec in specs.values())]))
    mesh = next((note.mesh for note in notes if note.mesh), whole_mesh(axes[0]) if axes else None)
    return ModelRecord(mesh, axes, specs, [each for note in notes for each in note.streams])


class _KnownModels:
    """The models that are known to run on a mesh, for code that is given only parameters."""

    def __init__(self) -> None:
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.changes = 0

    def add(self, model: nn.Module) -> None:
        self._models[id(model)] = model
        self.changes += 1

    def __contains__(self, model: object) -> bool:
        return id(model) in self._models

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(list(self._models.values()))


known_models = _KnownModels()


def holders(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
    """Each parameter under each of its names: (module's path, module, attribute, parameter)."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in own_parameters(module).items():
            yield path, module, name, parameter


def named_tensors(model: nn.Module, remove_duplicate: bool = True) -> dict[str, Tensor]:
    """The parameters and then the buffers. Without `remove_duplicate`, a tied one is there under each of its names."""
    kinds = model.named_parameters, model.named_buffers
    return {name: x for named in kinds for name, x in named(remove_duplicate=remove_duplicate)}


def full_name(path: str, name: str) -> str:
    """A parameter's name in the state dict."""
    return f"{path}.{name}" if path else name


def device_of(model: nn.Module) -> torch.device:
    """Where the first parameter is."""
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def conflict(first: str, its: ParameterSpec | None, second: str, other: ParameterSpec | None) -> ShardValueError:
    """The error for one parameter with two specs."""
    return ShardValueError(
        f"{first} and {second} are tied, but one is {its or 'whole'} and the other {other or 'whole'}; "
        "shard both alike (Vocab() suits an embedding and its output layer) or neither"
    )
