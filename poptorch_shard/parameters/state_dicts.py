"""Checks or cuts what is loaded into a sharded module or its optimizer.

A value may be dense, split, or a plain shard with a label from a file. A dense one is cut, this replica's own shard is
taken as it is, and any other shard is an error.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from ..collectives.cuts import Cut
from ..collectives.errors import ShardTypeError, ShardValueError
from ..collectives.pairs import ALL_REDUCE, Collective
from ..compat.torch import after_state_dict, before_loading, map_nested, own_tensors, state_dict_metadata
from ..compat.torch_patches import before_gathering_states, before_loading_optimizers
from ..layout.parameter_spec import ParameterSpec, holds_every_shard
from . import fsdp
from .holding import USE_SAVE, Holding, holding_of
from .labels import ATTRIBUTE, Label, label_of
from .notes import note_of
from .split import SplitTensor, dense_of

State = Any  # a state dict

_takes_shards = ContextVar("takes_shards", default=False)  # inside `load_local_state_dict`


def load_local_state_dict(model_or_optimizer: Any, state: State) -> Any:
    """As its `load_state_dict`, but a plain value of the shard's shape is taken for this replica's shard.

    Nothing can check that it is, so each replica must pass the dict that it made itself, under the same plan.
    """
    if not isinstance(model_or_optimizer, (nn.Module, torch.optim.Optimizer)):
        raise ShardTypeError(f"load_local_state_dict takes a module or an optimizer, got {model_or_optimizer!r:.60}")
    token = _takes_shards.set(True)
    try:
        return model_or_optimizer.load_state_dict(state)
    finally:
        _takes_shards.reset(token)


class _Entry(NamedTuple):
    """A tensor of a state dict that belongs to a split parameter."""

    name: str  # for messages
    table: dict[Any, Any]
    key: Any
    parameter: Tensor
    holding: Holding
    noted: str | None = None  # a second label, from the dict's metadata

    @property
    def value(self) -> Tensor:
        value: Tensor = self.table[self.key]
        return value

    @property
    def label(self) -> Label | None:
        """Which shard the value is, if that is known."""
        value = self.value
        if (holding := holding_of(value)) is not None:
            return Label.of(holding)
        if (label := label_of(value)) is not None:
            return label
        noted = None if self.noted is None else Label.parse(self.noted)
        if noted is not None and noted.local_shape == value.shape != noted.shape:
            return noted
        own = Label.of(self.holding)
        return own if _takes_shards.get() and value.shape == own.local_shape else None

    @property
    def other_split(self) -> Holding | None:
        """What the value holds, if it is this replica's shard under another plan. All then load theirs together."""
        label, own, theirs = self.label, self.holding, holding_of(self.value)
        if label is None or label.same_shard(Label.of(own)) or own.position is None:
            return None
        place = own.spec.shape, own.position, own.spec.mesh.size()
        if (label.shape, label.position, len(label.sections[0])) != place:
            return None
        if theirs is not None and theirs.spec.mesh != own.spec.mesh:
            return None
        spec = ParameterSpec(own.spec.mesh, label.shape, label.dim, label.sections, label.transposed)
        return Holding(spec, own.position, self.name)


def _check(entry: _Entry) -> None:
    """Raise if the value is a shard that this replica cannot use."""
    value, label, own = entry.value, entry.label, Label.of(entry.holding)
    if label is None and value.shape == own.local_shape != own.shape:
        raise ShardValueError(
            f"{entry.name} in this state dict has the shape {own.local_shape} of one replica's shard, and nothing says "
            "whose. If each replica has the dict that it made itself, under this plan, use ps.load_local_state_dict; "
            "for one from an earlier release, see CHANGELOG.md. Otherwise the other shards are missing from it, since "
            f"the dense shape is {own.shape}; {USE_SAVE}"
        )
    if label and label.part and fsdp.is_fully_sharded(entry.parameter) and label.part != fsdp.part_of(entry.parameter):
        raise ShardValueError(
            f"{entry.name} in this state dict is fully_shard's {label.part}, but this replica needs "
            f"{fsdp.part_of(entry.parameter)}. Each replica must load the dict that it saved; or {USE_SAVE}"
        )
    if label is None or label.same_shard(own) or (label.is_whole and label.shape == own.shape):
        return
    if entry.other_split is None:
        raise ShardValueError(
            f"{entry.name} in this state dict is the shard of {label}, but this replica needs that of {own}. "
            f"A saved state_dict() holds only one replica's shards, so each must load its own; or {USE_SAVE}"
        )


def _fitted(entry: _Entry) -> Tensor:
    """The value as the parameter holds it. One of another shape is left for torch to report."""
    _check(entry)
    value, label, holding = entry.value.detach(), entry.label, entry.holding
    own = Label.of(holding)
    if label is not None and label.same_shard(own):
        local = fsdp.shard_in(value)
    elif (other := entry.other_split) is not None:
        shard = fsdp.without_parts(fsdp.shard_in(value), entry.parameter, entry.name)
        local = holding.spec.shard(other.gather(shard, "loading shards that another plan has cut"))
    elif label is not None and label.is_whole:
        local = holding.spec.shard(label.to_dense(fsdp.shard_in(value)))
    elif value.shape == own.shape and not fsdp.is_fully_sharded(value):
        local = holding.spec.shard(dense_of(value))
    else:
        return value
    if fsdp.is_fully_sharded(entry.parameter) or fsdp.is_fully_sharded(local):
        return fsdp.split_again(local, entry.parameter, entry.name)
    return SplitTensor(local, holding) if isinstance(entry.parameter, SplitTensor) else local


# Modules


def track_state_dict(module: nn.Module) -> None:
    """Have `module` label its shards in its state dict, and fit what it loads to them."""
    before_loading(module, _fit_module)
    after_state_dict(module, _label_module)


def _gathered(state: State) -> State:
    """For torch's `full_state_dict=True`."""
    return map_nested(lambda x: x.full_tensor() if holding_of(x) else x, state)


def check_before_loading(model: nn.Module) -> None:
    """Have `model` look at all of a state dict before it loads any."""
    if any(note_of(module).specs for module in model.modules()):
        before_loading(model, _check_model)


def _label_module(module: nn.Module, state: State, prefix: str, metadata: dict[str, Any]) -> None:
    before_gathering_states(_gathered)  # torch's function for that may have been imported only now
    for entry in _entries(module, state, prefix, {}):
        # For plain shards that are put in the values' place, in this same dict.
        metadata.setdefault(ATTRIBUTE, {})[entry.key[len(prefix) :]] = Label.of(entry.holding).text()
        if holds_every_shard(entry.holding.spec.mesh) and not isinstance(entry.value, nn.Parameter):
            state[entry.key] = SplitTensor(entry.value, entry.holding)


def _check_model(model: nn.Module, state: State, prefix: str, *_: object) -> None:
    entries: list[_Entry] = []
    for path, part in model.named_modules(remove_duplicate=False):
        entries += _entries(part, state, f"{prefix}{path}{'.' * bool(path)}", state_dict_metadata(state).get(path, {}))
    _undo_transposing(entries)
    for entry in entries:
        if entry.label is not None or not prefix:  # a wrapper's child is not given the metadata, which may say more
            _check(entry)


def _fit_module(module: nn.Module, state: State, prefix: str, metadata: dict[str, Any], *_: object) -> None:
    for entry in _entries(module, state, prefix, metadata):
        if entry.value is not entry.parameter:
            state[entry.key] = _fitted(entry)


def _entries(module: nn.Module, state: State, prefix: str, metadata: dict[str, Any]) -> Iterator[_Entry]:
    specs = note_of(module).specs
    for name, parameter in (item for table in own_tensors(module) for item in table.items()):
        holding = holding_of(parameter) or (Holding.here(specs[name]) if name in specs else None)
        if holding is not None and parameter is not None and torch.is_tensor(state.get(key := prefix + name)):
            yield _Entry(key, state, key, parameter, holding, metadata.get(ATTRIBUTE, {}).get(name))


# Optimizers


def track_optimizers() -> None:
    """From now on, fit what any optimizer loads to the shards of its parameters, and gather them when torch asks."""
    before_loading_optimizers(_fit_optimizer)
    before_gathering_states(_gathered)


def fit_unpickled(optimizer: torch.optim.Optimizer) -> None:
    """An optimizer that was pickled whole comes back with labelled shards as its state, and must load them."""
    values = (x for state in optimizer.state.values() if isinstance(state, dict) for x in state.values())
    if any(torch.is_tensor(x) and label_of(x) for x in values):
        optimizer.load_state_dict(optimizer.state_dict())


def _fit_optimizer(optimizer: torch.optim.Optimizer, state: State) -> State:
    """A copy of `state`, whose tables may be another optimizer's own."""
    entries, copies = [], {}
    for group, packed in zip(optimizer.param_groups, state.get("param_groups", ())):
        for parameter, index in zip(group["params"], packed["params"]):
            if (holding := holding_of(parameter)) is not None and index in state.get("state", ()):
                table = copies[index] = dict(state["state"][index])
                fields = [field for field, value in table.items() if torch.is_tensor(value) and value.ndim]
                entries += [_Entry(f"the {each} of {holding.name}", table, each, parameter, holding) for each in fields]
    _undo_transposing(entries)
    for entry in entries:
        is_statistic = (label := label_of(entry.value)) and not label.elementwise and type(entry.value) is Tensor
        entry.table[entry.key] = _joined_statistic(entry) if is_statistic else _fitted(entry)
    return {**state, "state": {**state["state"], **copies}} if entries else state


# What older releases have stored


def _undo_transposing(entries: list[_Entry]) -> None:
    """Label the whole Conv1D weights in a dict of plain shards, where they are transposed.

    A square one looks like the dense weight, so the dict's other values must show that it holds shards.
    """
    plain = [each for each in entries if label_of(each.value) is None and holding_of(each.value) is None]
    shapes = [(each, each.value.shape, each.holding.spec.shape) for each in plain]
    has_shards = any(
        given in (each.holding.local_shape, dense[::-1]) for each, given, dense in shapes if given != dense
    )
    has_dense = any(given == dense != dense[::-1] and each.holding.spec.transposed for each, given, dense in shapes)
    for entry, given, dense in shapes if has_shards and not has_dense else ():
        if entry.holding.spec.transposed and given == dense[::-1]:
            setattr(alias := entry.value.detach(), ATTRIBUTE, Label(tuple(dense), 0, ((dense[0],),), True, 0).text())
            entry.table[entry.key] = alias


def _joined_statistic(entry: _Entry) -> Tensor:
    """The dense form of state that an optimizer once made of a shard by itself, such as Adafactor's means."""
    _check(entry)
    holding = entry.other_split or entry.holding
    spec = holding.spec
    value, dim, sizes = entry.value.detach(), spec.split.dim, spec.split.sizes
    if value.ndim != spec.ndim or any(size not in (1, own) for size, own in zip(value.shape, holding.local_shape)):
        raise ShardValueError(
            f"{entry.name} is a statistic of one shard, with shape {tuple(value.shape)}, which has no dense form; "
            "leave it out of the dict, so that the optimizer starts it anew"
        )
    value, group = value.T if spec.transposed else value, holding.meet("loading optimizer state", value)
    if tuple(group.exchange(value.shape[dim])) == sizes:
        joined = group.move(Collective("unshard", join=Cut(dim, sizes)), value)
        return spec.split.to_dense(joined, dim)
    return group.move(ALL_REDUCE, value * (sizes[group.rank] / sum(sizes)))
