"""An optimizer's part of a checkpoint. Its state goes by the parameters' names, and is split as they are."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from ..collectives.cuts import itemsize
from ..collectives.errors import ShardValueError
from ..parameters.device_copies import device_copies_of
from ..parameters.fsdp import is_fully_sharded, local_part
from ..parameters.optimizers import check_optimizer
from ..parameters.record import record_of
from .format.metadata import OPTIMIZER, reading_metadata
from .format.reader import Reader
from .format.values import decode, encode
from .shares import Share, share_of
from .state import plain_name

Optimizer = torch.optim.Optimizer


def _key(parameter: str, field: str) -> str:
    return f"{OPTIMIZER}{parameter}/{field}"


def _named_groups(model: nn.Module, optimizer: Optimizer) -> list[dict[str, nn.Parameter]]:
    check_optimizer(model, optimizer)
    if device_copies_of(model) or any(spec.mesh.device_type == "ipu" for spec in record_of(model).specs.values()):
        raise ShardValueError("PopTorch keeps the optimizer's state in its own form on the IPU; leave out optimizer")
    names = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
    return [{names[parameter]: parameter for parameter in group["params"]} for group in optimizer.param_groups]


def describe_optimizer(model: nn.Module, optimizer: Optimizer, shares: dict[str, Share]) -> dict[str, Any]:
    """The optimizer's part of the metadata. Adds its tensors to `shares`."""
    groups = []
    state: dict[str, dict[str, Any]] = {}
    for members, group in zip(_named_groups(model, optimizer), optimizer.param_groups):
        settings = {
            k: encode(v, f"the optimizer's {k}") for k, v in group.items() if k not in ("params", "param_names")
        }
        groups.append({"params": list(members), "settings": settings})
        for name, parameter in members.items():
            for field, value in sorted(optimizer.state.get(parameter, {}).items()):
                entry, what = state.setdefault(name, {}), f"the optimizer's {field} of {name}"
                if not isinstance(value, Tensor):
                    entry[field] = {"value": encode(value, what)}
                    continue
                elementwise = value.shape == parameter.shape
                if value.ndim and not elementwise and is_fully_sharded(parameter):
                    raise ShardValueError(
                        f"{what} is not elementwise, so it has no dense form; "
                        "leave out optimizer, or use one such as AdamW"
                    )
                entry[field] = {"elementwise": elementwise}
                shares[_key(name, field)] = share_of(what, value.to_dense())
    return {"class": type(optimizer).__name__, "groups": groups, "state": state}


class _Pending(NamedTuple):
    """A tensor of the state that is yet to be read."""

    fields: dict[str, Any]  # where it goes
    field: str
    key: str
    parameter: nn.Parameter | None  # whose layout it has


class OptimizerLoader:
    """Checks that a file's optimizer fits, when it is made. Only `read` and `finish` change the optimizer."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, file: Reader, saved: dict[str, Any] | None, keys: dict[str, str]
    ) -> None:
        own = _named_groups(model, optimizer)
        if saved is None:
            raise ShardValueError("it was saved without an optimizer; leave out optimizer to load the weights")
        self._optimizer, self._file = optimizer, file
        self._state: dict[str, Any] = {"state": {}, "param_groups": optimizer.state_dict()["param_groups"]}
        self._pending: list[_Pending] = []
        with reading_metadata():
            # The file may know a parameter by a tied name and, if release 0.1.0 wrote it, with a wrapper's prefix.
            known = {plain_name(name): name for group in saved["groups"] for name in group["params"]}
            names = {n: known.get(keys.get(n, n), keys.get(n, n)) for members in own for n in members}
            _check_groups(saved, type(optimizer).__name__, [{names[n] for n in members} for members in own])
            for group, members, stored in zip(self._state["param_groups"], own, saved["groups"]):
                group.update({key: decode(value, file.read) for key, value in stored["settings"].items()})
                for index, (name, parameter) in zip(group["params"], members.items()):
                    for field, entry in saved["state"].get(names[name], {}).items():
                        fields = self._state["state"].setdefault(index, {})
                        self._plan(fields, field, _key(names[name], field), entry, parameter)

    @property
    def nbytes(self) -> int:
        """About how much `read` reads."""
        shaped = [(self._file.tensors[key].dtype, like) for _, _, key, like in self._pending if like is not None]
        return sum(itemsize(dtype) * local_part(like).numel() for dtype, like in shaped)

    def read(self) -> Iterator[int]:
        """Read this replica's share of the state, in the place of the old one. Yields the bytes of each piece."""
        self._optimizer.state.clear()
        for fields, field, key, parameter in self._pending:
            shape, dtype, _, _ = self._file.tensors[key]
            if parameter is None:
                fields[field] = torch.empty(shape, dtype=dtype, device="cpu")
            else:
                fields[field] = torch.empty_like(parameter, dtype=dtype)
            yield from share_of(key, fields[field]).fill(self._file, key)

    def finish(self) -> None:
        """Hand what was read to the optimizer."""
        self._optimizer.load_state_dict(self._state)

    def _plan(self, fields: dict[str, Any], field: str, key: str, entry: Any, parameter: nn.Parameter) -> None:
        if "value" in entry:
            fields[field] = decode(entry["value"], self._file.read)
            return
        shape, dense = self._file.tensors[key].shape, tuple(parameter.shape)
        if entry["elementwise"] and shape != dense:
            raise ShardValueError(f"{key} has shape {shape}, and its parameter {dense}; leave out optimizer")
        if shape and not entry["elementwise"] and is_fully_sharded(parameter):
            raise ShardValueError(f"{key} is not elementwise and cannot be sharded; leave out optimizer")
        self._pending.append(_Pending(fields, field, key, parameter if shape and entry["elementwise"] else None))


def _check_groups(saved: dict[str, Any], kind: str, ours: list[set[str]]) -> None:
    if saved["class"] != kind:
        raise ShardValueError(f"it holds the state of {saved['class']}, not {kind}; use that, or leave out optimizer")
    theirs = [set(group["params"]) for group in saved["groups"]]
    if theirs != ours:
        moved = sorted({name for a, b in zip(theirs, ours) for name in a ^ b})
        if len(theirs) == len(ours):
            problem = f"holds other parameters than this one, or groups them otherwise, such as {moved[:5]}"
        else:
            problem = f"has {len(theirs)} parameter group(s) and this one {len(ours)}, differing in {moved[:5]}"
        raise ShardValueError(f"its optimizer {problem}; build the optimizer as it was, or leave it out")
