"""Saving a sharded model under its dense names and shapes, and loading it at any replica count."""

from __future__ import annotations

import os
from contextlib import contextmanager
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from ..collectives.compat import COMPILED_PREFIX
from ..collectives.cuts import Box
from ..collectives.errors import ReplicaLostError, ShardError, ShardTypeError, ShardValueError
from ..layout.mesh import Mesh, exchange_over, is_running
from ..layout.parameter_spec import ParameterSpec
from ..nn.parameters import check_optimizer
from ..nn.record import record_of
from ..training import ipu
from . import format as file_format
from .format import Contents, decode, encode, state_key

Optimizer = torch.optim.Optimizer


def _dense(value: Tensor, spec: ParameterSpec | None) -> Tensor:
    if spec is None:
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return spec.gather(value).cpu()


def _state(model: nn.Module) -> dict[str, Any]:
    """The state dict, in which shards are recognised by being the parameters themselves."""
    state, specs = model.state_dict(keep_vars=True), record_of(model).specs
    held = set(map(id, state.values()))
    for name, parameter in model.named_parameters():
        if parameter in specs and id(parameter) not in held:
            raise ShardValueError(
                f"a state-dict hook replaces the shard {name}, so its layout is lost; remove the hook"
            )
        if parameter.is_meta:
            raise ShardValueError(f"{name} is on the meta device and holds no values; call model.to_empty(device=...)")
    return {name.replace(COMPILED_PREFIX, ""): value for name, value in state.items()}


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy of the dense model's state dict, on the CPU of every replica. All must call this.

    Tied weights are one tensor under each of their names.
    """
    ipu.fetch_weights(model)
    state, specs = _state(model), record_of(model).specs
    tensors = {id(value): value for value in state.values() if isinstance(value, Tensor)}
    dense = {key: _dense(value, specs.get(value)) for key, value in tensors.items()}
    return {name: dense.get(id(value), value) for name, value in state.items()}


def save(
    model: nn.Module, path: str | os.PathLike[str], optimizer: Optimizer | None = None, *, extra: Any = None
) -> None:
    """Write one safetensors file that loads at any replica count, and into the dense model.

    All replicas of the model's mesh must call this; the first one writes. The previous file at `path` stays
    whole until the new one is. `extra` holds JSON values, such as the step, which `load` returns.
    """
    mesh, specs = _running_mesh(model), record_of(model).specs
    writes = mesh is None or not any(mesh.get_coordinate() or ())
    with _on_all_or_none(mesh, f"cannot save {path}"):
        file_format.check_json(extra)
        ipu.fetch_weights(model)
        entries, aliases = _model_entries(model)
        sources = {name: (value, specs.get(value)) for name, value in entries.items()}
        described = None if optimizer is None else _describe_optimizer(model, optimizer, sources)
    tensors = {}
    for name, (value, spec) in sources.items():
        if writes or spec is not None:
            dense = _dense(value, spec)
            tensors.update({name: dense} if writes else {})
    with _on_all_or_none(mesh, f"cannot save {path}"):
        if writes:
            try:
                file_format.write(os.fspath(path), tensors, Contents(aliases, described, extra))
            except Exception as error:
                raise ShardError(f"{error}; the previous file, if any, is unchanged") from error


def load(model: nn.Module, path: str | os.PathLike[str], optimizer: Optimizer | None = None) -> Any:
    """Load a checkpoint into `model`, sharded in any way or dense, and return its `extra`.

    All replicas of the model's mesh must call this. Each reads only its own slices. On an error, the model
    and optimizer are left as they were.
    """
    specs = record_of(model).specs
    with _on_all_or_none(_running_mesh(model), f"cannot load {path}"), file_format.read(os.fspath(path)) as opened:
        file, contents = opened
        entries, aliases = _model_entries(model)
        keys = _match_keys(file, contents, entries, aliases)
        values = {name: _read(file, keys[name], value, specs.get(value)) for name, value in entries.items()}
        for alias, name in aliases.items():
            other = keys.get(alias, keys[name])
            if other != keys[name] and not torch.equal(
                values[name], _read(file, other, entries[name], specs.get(entries[name]))
            ):
                raise ShardValueError(f"{name} and {alias} are tied in this model but differ in the checkpoint")
        state = None if optimizer is None else _read_optimizer(file, contents, model, optimizer, keys)
    ipu.fetch_weights(model)  # or a later fetch would overwrite what is loaded
    if optimizer is not None and state is not None:
        optimizer.load_state_dict(state)
    with torch.no_grad():
        for name, value in values.items():
            entries[name].copy_(value)
    ipu.weights_changed(model)
    return contents.extra


def _running_mesh(model: nn.Module) -> Mesh | None:
    mesh = record_of(model).mesh
    return mesh if mesh is not None and is_running(mesh) else None


@contextmanager
def _on_all_or_none(mesh: Mesh | None, what: str) -> Iterator[None]:
    """If the block, which does not communicate, raises on one replica, raise on all."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
        if isinstance(error, ShardError):
            error.args = (f"{what}: {error}",)
    try:
        problem = failure and (str(failure) or repr(failure))
        told = [] if mesh is None else list(zip(mesh.ranks, exchange_over(mesh, problem)))
    except ReplicaLostError:
        if failure is None:
            raise
    if failure is not None:
        raise failure
    for rank, problem in told:
        if problem is not None:
            raise ShardError(f"{problem} (found by replica {rank})")


def _model_entries(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The state dict with each tensor under its first name, and the other names of tied ones."""
    entries, aliases = {}, {}
    first_names: dict[int, str] = {}
    for name, value in _state(model).items():
        if not isinstance(value, Tensor):
            raise ShardTypeError(f"{name} is a {type(value).__name__}, not a tensor; keep such state in extra=")
        first = first_names.setdefault(id(value), name)
        if first == name:
            entries[name] = value
        else:
            aliases[name] = first
    return entries, aliases


def _match_keys(file: Any, contents: Contents, entries: dict[str, Tensor], aliases: dict[str, str]) -> dict[str, str]:
    """For each of the model's names, the key that holds its value."""
    stored = {key: key for key in file.keys() if not key.startswith("optimizer/")}  # noqa: SIM118
    keys = {**stored, **{alias: key for alias, key in contents.aliases.items() if key in stored}}
    for alias, name in aliases.items():
        if alias in keys:
            keys.setdefault(name, keys[alias])
    missing, unknown = [n for n in entries if n not in keys], sorted(stored.keys() - entries.keys() - aliases.keys())
    sides = (("it", missing), ("the model", unknown))
    if lists := [f"{who} lacks {', '.join(names[:5])}{', ...' * (len(names) > 5)}" for who, names in sides if names]:
        raise ShardValueError(f"it is a checkpoint of another model: {'; '.join(lists)}")
    return keys


def _read(file: Any, key: str, like: Tensor, spec: ParameterSpec | None) -> Tensor:
    """This replica's part of the tensor `key`, which must have the dense shape of `like`."""
    stored, shape = file.get_slice(key), tuple((spec or like).shape)
    if tuple(stored.get_shape()) != shape:
        raise ShardValueError(
            f"it is a checkpoint of another model: {key} has shape {tuple(stored.get_shape())} there and {shape} here"
        )
    if spec is None or 0 in shape:
        whole: Tensor = file.get_tensor(key).clone()  # not a view of the file, which may change
        return whole if spec is None else spec.shard(whole)

    def values_in(box: Box) -> Tensor:
        # safetensors refuses an empty range at the end of a dim
        piece: Tensor = stored[tuple(slice(start, stop) if stop > start else slice(0, 1) for start, stop in box)]
        return piece[tuple(slice(stop - start) for start, stop in box)]

    return spec.read(values_in)


def _named_groups(model: nn.Module, optimizer: Optimizer) -> list[dict[str, nn.Parameter]]:
    check_optimizer(model, optimizer)
    ipu.refuse_optimizer_state(model)
    names = {parameter: name.replace(COMPILED_PREFIX, "") for name, parameter in model.named_parameters()}
    return [{names[parameter]: parameter for parameter in group["params"]} for group in optimizer.param_groups]


def _describe_optimizer(
    model: nn.Module, optimizer: Optimizer, sources: dict[str, tuple[Tensor, ParameterSpec | None]]
) -> dict[str, Any]:
    """The optimizer's part of the metadata. Adds its tensors to `sources`."""
    specs, groups = record_of(model).specs, []
    state: dict[str, dict[str, Any]] = {}
    for group, members in zip(optimizer.param_groups, _named_groups(model, optimizer)):
        settings = {
            k: encode(v, f"the optimizer's {k}") for k, v in group.items() if k not in ("params", "param_names")
        }
        groups.append({"params": list(members), "settings": settings})
        for name, parameter in members.items():
            for field, value in sorted(optimizer.state.get(parameter, {}).items()):
                entry = state.setdefault(name, {})
                if not isinstance(value, Tensor):
                    entry[field] = {"value": encode(value, f"the optimizer's {field} of {name}")}
                    continue
                elementwise = value.shape == parameter.shape
                if value.ndim and not elementwise and parameter in specs:
                    raise ShardValueError(
                        f"the optimizer's {field} of {name} is not elementwise, so it has no dense form; "
                        "leave out optimizer, or use one such as AdamW"
                    )
                entry[field] = {"elementwise": elementwise}
                sources[state_key(name, field)] = (value.to_dense(), specs.get(parameter) if elementwise else None)
    return {"class": type(optimizer).__name__, "groups": groups, "state": state}


def _read_optimizer(
    file: Any, contents: Contents, model: nn.Module, optimizer: Optimizer, keys: dict[str, str]
) -> dict[str, Any]:
    """The argument for `optimizer.load_state_dict`."""
    saved, specs, own = contents.optimizer, record_of(model).specs, _named_groups(model, optimizer)
    if saved is None:
        raise ShardValueError("it was saved without an optimizer; leave out optimizer to load the weights")
    if saved["class"] != type(optimizer).__name__:
        raise ShardValueError(
            f"it holds the state of {saved['class']}, not {type(optimizer).__name__}; use that, or leave out optimizer"
        )
    theirs, ours = [set(g["params"]) for g in saved["groups"]], [{keys.get(n, n) for n in g} for g in own]
    if theirs != ours:
        moved = sorted({name for a, b in zip(theirs, ours) for name in a ^ b})
        raise ShardValueError(
            f"its optimizer has {len(theirs)} parameter group(s) and this one {len(ours)}, differing in "
            f"{moved[:5]}; build the optimizer as it was, or leave it out"
        )
    result: dict[str, Any] = {"state": {}, "param_groups": optimizer.state_dict()["param_groups"]}
    for group, members, stored in zip(result["param_groups"], own, saved["groups"]):
        group.update({key: decode(value) for key, value in stored["settings"].items()})
        for index, (name, parameter) in zip(group["params"], members.items()):
            for field, entry in saved["state"].get(keys.get(name, name), {}).items():
                key = state_key(keys.get(name, name), field)
                if "value" in entry:
                    value = decode(entry["value"])
                elif entry["elementwise"]:
                    value = _read(file, key, parameter, specs.get(parameter))
                else:
                    value = file.get_tensor(key).clone()
                    if value.ndim and parameter in specs:
                        raise ShardValueError(f"{key} is not elementwise and cannot be sharded; leave out optimizer")
                result["state"].setdefault(index, {})[field] = value
    return result
