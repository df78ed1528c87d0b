"""A model's state dict under the dense model's names, and its part of a checkpoint."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..collectives.errors import ShardValueError
from ..compat.torch import CHECKPOINTED_PREFIX, COMPILED_PREFIX, state_dict_metadata
from ..parameters import fsdp
from ..parameters.record import named_tensors, record_of
from ..plans.meta import refuse_meta
from .format.metadata import VALUES, Contents
from .format.values import encode
from .shares import Share, share_of

DEFAULT_METADATA = {"version": 1}  # of a module in a state dict


def plain_name(name: str) -> str:
    """A name or prefix of the state dict, as it is without torch's wrappers for compiling and checkpointing."""
    return name.replace(COMPILED_PREFIX, "").replace(CHECKPOINTED_PREFIX, "")


class ModelState:
    """A state dict, in which shards are recognised by being the parameters themselves.

    Attributes:
        entries: its values, by plain name.
        own_names: the model's own name for each of those.
        targets: the same, but the model's own tensor wherever a state-dict hook has given a copy.
        first_names: for each tensor's name, the first name of that tensor. Tied ones have several.
        metadata: what modules note beside their state, such as a version, by plain prefix.
    """

    def __init__(self, model: nn.Module) -> None:
        fsdp.reshard(model)
        refuse_meta(model)
        self.specs = record_of(model).specs
        state = model.state_dict(keep_vars=True)
        held = set(map(id, state.values()))
        for name, parameter in model.named_parameters():
            if parameter in self.specs and id(parameter) not in held:
                raise ShardValueError(
                    f"a state-dict hook replaces the shard {name}, so its layout is lost; remove the hook"
                )
        self.entries: dict[str, Any] = {plain_name(name): value for name, value in state.items()}
        self.own_names = {plain_name(name): name for name in state}
        own = named_tensors(model, remove_duplicate=False).items()
        self.targets = {**self.entries, **{plain_name(name): x for name, x in own if plain_name(name) in self.entries}}
        firsts: dict[int, str] = {}
        self.first_names = {n: firsts.setdefault(id(v), n) for n, v in self.entries.items() if isinstance(v, Tensor)}
        self.metadata = {
            plain_name(f"{path}." if path else ""): {k: v for k, v in notes.items() if "poptorch_shard" not in str(k)}
            for path, notes in state_dict_metadata(state).items()
        }

    def share(self, name: str, tensor: Tensor) -> Share:
        """What this replica holds of one of the model's tensors."""
        return share_of(name, tensor, self.specs.get(tensor))


def describe_model(state: ModelState, shares: dict[str, Share], frozen: dict[str, float | None]) -> Contents:
    """The model's part of the metadata. Adds its tensors to `shares`, but for the `frozen` ones."""
    aliases, values = {}, {}

    def store(tensor: Tensor) -> str:
        key = f"{VALUES}{len(shares)}"
        shares[key] = state.share(name, tensor)
        return key

    for name, value in state.entries.items():
        if name in frozen:
            continue
        if not isinstance(value, Tensor):
            values[name] = encode(value, name, store)
        elif state.first_names[name] != name:
            aliases[name] = state.first_names[name]
        else:
            shares[name] = state.share(name, value)
    modules = {
        prefix: encode(notes, f"the state dict's metadata for {prefix!r}")
        for prefix, notes in state.metadata.items()
        if notes != DEFAULT_METADATA
    }
    return Contents(aliases, values=values, modules=modules, frozen=frozen)
