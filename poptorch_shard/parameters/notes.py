"""What is known of one module: its part of the model's record, which lives on the module itself."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from torch import nn

from ..layout.mesh import Mesh
from ..layout.parameter_spec import ParameterSpec
from .holding import Holding

NOTE = "_poptorch_shard"  # the attribute of a module that holds its note
REPLACED = "_replaced_by_shard"  # the attribute of a parameter whose place another has taken


class Note(NamedTuple):
    """A module's part of its model's record. It lives there, so that it follows copies and submodules."""

    specs: Mapping[str, ParameterSpec] = {}  # of its own parameters, by name
    mesh: Mesh | None = None  # the whole mesh that it runs on
    axis: Mesh | None = None  # the line that `parallelize` sharded it over
    streams: tuple[Any, ...] = ()
    dense: nn.Module | None = None  # if it was sharded on the meta device, what it was before, for initialisers
    is_for_sizing: bool = False  # whether that was done with no replicas running
    summed_over: Mesh | None = None  # if it is under `sum_gradients`
    summed_names: tuple[str, ...] | None = None  # if only some of its parameters are
    lent_parts: tuple[nn.Module, ...] = ()  # modules inside it, whose shards its own `forward` reads
    follows_layers: bool = False  # whether its own shards only go along with the features of layers
    dense_attributes: Mapping[str, Any] = {}  # what those of its attributes were that a plan has changed
    is_written_for_shares: bool = False  # whether a function in a plan has replaced its code or cut its tensors
    splits_heads: bool = False  # whether it is attention that has only this replica's heads
    has_equal_copies: bool = False  # whether its weights have been compared along a data axis of another name
    why_whole: str | None = None  # for a layer that a found plan has left out
    follows_base: bool = False  # for a LoRA layer: whether its base layer is sharded
    holdings: Mapping[str, Holding] = {}  # of the parameters that `fully_shard` has split again


def note_of(module: nn.Module) -> Note:
    """What is known of `module` itself."""
    return module.__dict__.get(NOTE) or Note()


def add_to_note(module: nn.Module, **fields: Any) -> None:
    """Change fields of the module's `Note`."""
    module.__dict__[NOTE] = note_of(module)._replace(**fields)


def note_dense_value(module: nn.Module, name: str, value: object) -> None:
    """Note what an attribute of the module is in a rehearsal of the dense model. An earlier note stays."""
    add_to_note(module, dense_attributes={name: value, **note_of(module).dense_attributes})
