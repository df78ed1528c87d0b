"""Labels the shards in the state dicts of modules and optimizers, and checks or cuts what is loaded into them."""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from ..collectives.compat import block_of, own_parameters, wants_full_state
from ..collectives.errors import ShardError, ShardValueError
from ..layout.parameter_spec import ParameterSpec, held_positions
from .data_parallel import check_copies, check_wrapper
from .labels import ATTRIBUTE, USE_SAVE, Label, label_of, labelled, unlabelled
from .patches import (
    WatchedTable,
    around_optimizer_state,
    around_state_dict,
    before_adopting,
    note_of,
    watch,
    watcher_of,
)

State = Any  # a state dict


class _Shard:
    """Watches the parameter that holds a shard, also in a copy of the model or in another process."""

    def __init__(self, spec: ParameterSpec) -> None:
        self.spec, self._made_at, self._split_again = spec, 0, False
        with suppress(ShardError):  # a meta model may be sharded with no replicas running
            self._made_at = held_positions(spec.mesh)[0]

    def __call__(self, parameter: Tensor) -> None:
        before_adopting(check_wrapper)
        around_optimizer_state(_fit_optimizer, _label_optimizer)
        if not self._split_again and block_of(parameter) is not parameter:  # FSDP puts it back at every step
            ranks = parameter.device_mesh.mesh.flatten().tolist()  # type: ignore[attr-defined]
            check_copies("fully_shard", ranks, self.spec.mesh, "a weight", 'mesh=mesh.to_device_mesh()["data"]')
            self._split_again = True

    def label(self) -> Label:
        """The label of this replica's shard."""
        spec, position = self.spec, self._made_at
        with suppress(ShardError):  # a model that a replica has returned is still that replica's
            position = held_positions(spec.mesh)[0]
        split = spec.split
        return Label(tuple(spec.shape), split.dim, split.sections, spec.transposed, None if spec.stacked else position)


class _Entry(NamedTuple):
    """A tensor of a state dict that belongs to a shard."""

    name: str  # for messages
    table: dict[Any, Any]
    key: Any
    spec: ParameterSpec
    own: Label

    @property
    def value(self) -> Tensor:
        value: Tensor = self.table[self.key]
        return value

    @property
    def is_ambiguous(self) -> bool:
        """Whether the value may as well be dense as this replica's shard, and it matters which."""
        return self.own.looks_dense and self.value.shape == self.own.shape and label_of(self.value) is None


def track_shard(module: nn.Module, name: str, spec: ParameterSpec) -> None:
    """Make the state dicts of `module` and of its optimizers know that the parameter `name` is a shard."""
    if not note_of(module).specs:
        around_state_dict(module, _fit_module, _label_module)
    watch(module, name, _Shard(spec))


def check_before_loading(model: nn.Module) -> None:
    """Have `model` look at all of a state dict before it loads any. So do its parts, where that settles a doubt."""
    holders = {path: list(_shards(module)) for path, module in model.named_modules()}
    doubtful = [path for path, shards in holders.items() if any(shard.label().looks_dense for _, shard in shards)]
    around = {path.rsplit(".", count)[0] for path in doubtful for count in range(1, path.count(".") + 1)}
    for path in ("", *around) if any(holders.values()) else ():
        around_state_dict(model.get_submodule(path), _check_model)


# Saving


def _saved(entry: _Entry) -> Tensor:
    value, own = entry.value, entry.own
    if own.is_whole and not own.transposed and entry.spec.mesh.size() == 1:
        return value  # it is the dense tensor
    elementwise = value.shape == own.local_shape and block_of(value) is value
    if not wants_full_state():
        return labelled(value, own._replace(elementwise=elementwise))
    if not elementwise:
        raise ShardValueError(
            f"full_state_dict=True cannot gather {entry.name}: it is a shard that fully_shard has split again, or "
            "optimizer state that is not elementwise. Save each replica's own state dict with torch.save"
        )
    return entry.spec.gather(value)


def _label_module(module: nn.Module, state: State, prefix: str, metadata: dict[str, Any]) -> None:
    for entry in _entries(module, state, prefix):
        # The dict keeps a second label, for values that are replaced in place, and for keep_vars=True.
        metadata.setdefault(ATTRIBUTE, {})[entry.key[len(prefix) :]] = entry.own.text()
        if not isinstance(entry.value, nn.Parameter):
            state[entry.key] = _saved(entry)


def _label_optimizer(optimizer: torch.optim.Optimizer, state: State) -> State:
    state, entries = _optimizer_entries(optimizer, state)
    for entry in entries:
        entry.table[entry.key] = _saved(entry)
    return state


# Loading


def _check(entry: _Entry, label: Label | None) -> None:
    own = entry.own
    if label is not None and not label.same_shard(own) and not (label.is_whole and label.shape == own.shape):
        raise ShardValueError(
            f"{entry.name} in this state dict is the shard of {label}, but this replica needs that of {own}. "
            f"state_dict() holds only one replica's shards, so each must save and load its own; or {USE_SAVE}"
        )


def _fitted(entry: _Entry, label: Label | None) -> Tensor:
    """The value as this replica stores it. One without a label goes by its shape, and torch reports a wrong one."""
    _check(entry, label)
    value, own = unlabelled(entry.value), entry.own
    if label is not None:
        return value if label.same_shard(own) else entry.spec.shard(label.to_dense(value))
    if block_of(value) is not value:
        return value
    if value.shape == own.shape and (own.shape != own.local_shape or wants_full_state()):
        return entry.spec.shard(value)
    if value.shape == own.local_shape and wants_full_state():
        raise ShardValueError(
            f"full_state_dict=True needs {entry.name} in its dense shape {own.shape}, but it has that of one "
            f"replica's shard, {own.local_shape}; save ps.full_state_dict(model), or {USE_SAVE}"
        )
    return value


def _settle(entries: list[_Entry]) -> None:
    """Label the ambiguous values, if the others without a label are all dense or all shards."""
    telling = [e for e in entries if e.own.shape != e.own.local_shape and label_of(e.value) is None]
    dense = {entry.value.shape == entry.own.shape for entry in telling}
    for entry in entries if len(dense) == 1 else ():
        if entry.is_ambiguous:
            entry.table[entry.key] = labelled(entry.spec.shard(entry.value) if all(dense) else entry.value, entry.own)


def _check_model(model: nn.Module, state: State, prefix: str, *_: object) -> None:
    parts = model.named_modules(remove_duplicate=False)
    entries = [entry for path, part in parts for entry in _entries(part, state, f"{prefix}{path}{'.' * bool(path)}")]
    for entry in entries:
        _check(entry, label_of(entry.value))
    _settle(entries)


def _fit_module(module: nn.Module, state: State, prefix: str, metadata: dict[str, Any], *_: object) -> None:
    for entry in _entries(module, state, prefix):
        name = entry.key[len(prefix) :]
        if entry.value is own_parameters(module)[name]:
            continue
        label, text = label_of(entry.value), metadata.get(ATTRIBUTE, {}).get(name)
        if label is None and text is not None and not wants_full_state():
            noted = Label.parse(text)
            label = noted if noted.local_shape == entry.value.shape != noted.shape else None
        if entry.is_ambiguous and not wants_full_state():
            warnings.warn(
                f"nothing tells whether {entry.name} is the dense weight or a shard, which is stored transposed. It "
                f"is taken for this replica's shard. If it is dense, transpose it first, or {USE_SAVE}",
                stacklevel=2,
            )
        state[entry.key] = _fitted(entry, label)


def _fit_optimizer(optimizer: torch.optim.Optimizer, state: State) -> State:
    state, entries = _optimizer_entries(optimizer, state)
    _settle(entries)
    for entry in entries:
        entry.table[entry.key] = _fitted(entry, label_of(entry.value))
    return state


# Finding the entries


def _shards(module: nn.Module) -> Iterator[tuple[str, _Shard]]:
    watchers = ((name, watcher_of(module, name)) for name in own_parameters(module))
    return ((name, watcher) for name, watcher in watchers if isinstance(watcher, _Shard))


def _entries(module: nn.Module, state: State, prefix: str) -> list[_Entry]:
    found = ((prefix + name, shard) for name, shard in _shards(module) if torch.is_tensor(state.get(prefix + name)))
    return [_Entry(key, state, key, shard.spec, shard.label()) for key, shard in found]


def _optimizer_entries(optimizer: torch.optim.Optimizer, state: State) -> tuple[State, list[_Entry]]:
    """A copy of the state dict that the entries may change, since the original shares its tables with the optimizer."""
    tables = list(WatchedTable.alive.values())
    shards = {id(t.get(name)): w for t in tables for name, w in t.watchers.items() if isinstance(w, _Shard)}
    entries, copies = [], {}
    for group, packed in zip(optimizer.param_groups, state.get("param_groups", ())):
        for parameter, index in zip(group["params"], packed["params"]):
            if (shard := shards.get(id(parameter))) is not None and index in state.get("state", ()):
                table = copies[index] = dict(state["state"][index])
                fields = [field for field, value in table.items() if torch.is_tensor(value) and value.ndim]
                entries += [
                    _Entry(f"the {field} of parameter {index}", table, field, shard.spec, shard.label())
                    for field in fields
                ]
    return ({**state, "state": {**state["state"], **copies}} if entries else state), entries
