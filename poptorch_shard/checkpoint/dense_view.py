"""Shows a sharded model to an initialiser as the dense one, with only the tensors that it reads in memory.

The modules stay the same objects, so `module is model.head` and `self.scale` mean what they do in a dense model. Each
takes on its dense class and attributes. Reading one of its tensors gives a dense copy on the CPU, and after the call
the replica keeps its shard of that.

A `SplitTensor` could be filled in place, but not a weight under `fully_shard` or on an IPU mesh. Copies also leave
alone the tensors that have values already, and give the same weights on any device.
"""

from __future__ import annotations

from collections import OrderedDict
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Collection, Iterator

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..collectives.cuts import slices
from ..collectives.errors import ShardValueError
from ..compat import torch as compat
from ..compat.transformers import SKIP_INITIALISER
from ..nn.layers import ParallelLayer
from ..parameters import fsdp
from ..parameters.edits import disguised
from ..parameters.empty import is_unset, mark_unset
from ..parameters.notes import note_of
from ..parameters.record import full_name, named_tensors, record_of
from ..parameters.split import users_attributes
from .shares import dense_value, share_of


class DenseView:
    """That of `model`, for filling its `wanted` tensors. `empty` are all that have no values yet.

    Attributes:
        unset: the wanted tensors that still lack a value, in whole or in part.
    """

    def __init__(self, model: nn.Module, wanted: Collection[Tensor], empty: Collection[Tensor]) -> None:
        self._model, self._specs, self._wanted, self._empty = model, record_of(model).specs, set(wanted), empty
        self._names = {tensor: name for name, tensor in named_tensors(model).items()}
        self.unset = set(wanted)
        self._written: set[Tensor] = set()
        # Of the present call
        self._copies: dict[Tensor, Tensor] = {}
        self._ignored: Collection[Tensor] = ()
        self._used: list[_Table] = []

    @contextmanager
    def shown(self) -> Iterator[None]:
        """The block in which the model looks dense."""
        with ExitStack() as stack:
            for path, module in list(self._model.named_modules()):
                dense = note_of(module).dense
                attributes = {} if dense is None else compat.plain_attributes(dense)
                if isinstance(module, ParallelLayer):  # whose own attributes mean the same, and may be newer
                    attributes = {name: value for name, value in attributes.items() if name not in vars(module)}
                for name, table in zip(compat.TENSOR_TABLES, compat.own_tensors(module)):
                    attributes[name] = _Table(path, table, self._copy_of, self._used)
                stack.enter_context(disguised(module, type(module if dense is None else dense), attributes))
            yield

    def call(self, init: Callable[[Any], object], module: nn.Module, ignored: Collection[Tensor]) -> None:
        """Run `init(module)`, and keep what it has given to any wanted tensors but the `ignored` ones."""
        self._ignored = ignored
        with _NoLostWrites():
            init(module)
        for tensor, dense in self._take_results().items():
            if tensor not in ignored:
                self._keep(tensor, dense)
        self._copies.clear()

    def _copy_of(self, tensor: Tensor) -> Tensor:
        if tensor not in self._copies:
            spec = self._specs.get(tensor)
            if tensor in self._written and tensor not in self._ignored:  # a parent adjusts its child's
                dense = dense_value(tensor, spec)
            elif spec is None and tensor not in self._empty and not (tensor.is_meta or fsdp.is_fully_sharded(tensor)):
                dense = tensor.detach().to("cpu", copy=True)
            else:
                dense = mark_unset(torch.empty((spec or tensor).shape, dtype=tensor.dtype))
            if isinstance(tensor, nn.Parameter):
                dense = nn.Parameter(dense, tensor.requires_grad)
            vars(dense).update(users_attributes(tensor))
            vars(dense).pop(SKIP_INITIALISER, None)
            self._copies[tensor] = dense
        return self._copies[tensor]

    def _take_results(self) -> dict[Tensor, Tensor]:
        """Empty the tables. Returns what the call has left in the places of the wanted tensors."""
        sources = {id(dense): tensor for tensor, dense in self._copies.items()}
        results: dict[Tensor, Tensor] = {}
        for table in self._used:
            while table.made:
                name, dense = table.made.popitem()
                tensor = table.own.get(name)
                _check_structure(full_name(table.path, name), tensor, dense, sources.get(id(dense), tensor))
                if tensor is None:
                    table.own[name] = dense
                elif tensor in self._wanted and (tensor not in results or dense is not self._copies.get(tensor)):
                    results[tensor] = dense  # of a tied one's holders, that which was assigned to
        self._used.clear()
        return results

    def _keep(self, tensor: Tensor, dense: Tensor) -> None:
        share = share_of(self._names[tensor], tensor, self._specs.get(tensor))
        if dense.shape != share.shape:
            raise ShardValueError(f"{self._names[tensor]} was given shape {tuple(dense.shape)}, not its {share.shape}")
        for box, view in share.parts:
            view.copy_(dense.detach()[slices(box)])
        for view in share.padding:
            view.zero_()
        vars(tensor).update(vars(dense))
        if isinstance(tensor, nn.Parameter) and (dense is self._copies.get(tensor) or not dense.requires_grad):
            tensor.requires_grad_(dense.requires_grad)  # a new parameter's default does not thaw a frozen one
        self._written.add(tensor)
        (self.unset.add if is_unset(dense) else self.unset.discard)(tensor)


class _Table(OrderedDict):  # type: ignore[type-arg]
    """Stands in for a module's table of parameters or of buffers. It adds itself to `used` when it is.

    Attributes:
        own: the module's real table.
        made: what has been read or assigned, by name. None for what has been removed.
    """

    def __init__(self, path: str, own: dict[str, Any], make: Callable[[Tensor], Tensor], used: list[_Table]) -> None:
        super().__init__()
        self.made: dict[str, Any] = {}
        self.path, self.own, self._make, self._used = path, own, make, used
        for name in own:
            super().__setitem__(name, None)

    def __getitem__(self, name: str) -> Any:
        if name not in self.made and self.own[name] is not None:
            self[name] = self._make(self.own[name])
        return self.made.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, None)
        self._used.append(self)
        self.made[name] = value

    def __delitem__(self, name: str) -> None:
        self[name] = None

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.own or name in self.made else default

    def items(self) -> Any:
        return [(name, self[name]) for name in list(self)]

    def values(self) -> Any:
        return [self[name] for name in list(self)]


class _NoLostWrites(TorchFunctionMode):
    """Refuses to fill a meta tensor. That is one that the model held earlier, and torch would silently do nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, target = getattr(func, "__name__", ""), args[0] if args else (kwargs or {}).get("tensor")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and isinstance(target, Tensor) and target.is_meta:
            raise ShardValueError(
                f"an initialiser calls {name} on a meta tensor of shape {tuple(target.shape)}, which is no longer the "
                "model's; look the tensor up in the model during the call, not before it"
            )
        return func(*args, **(kwargs or {}))


def _check_structure(name: str, old: Tensor | None, new: Tensor | None, source: Tensor | None) -> None:
    """Raise unless putting `new` in the place of `old` only gives values. `source` is what `new` was made for."""
    if old is not None and new is None:
        change = "removes"
    elif old is None and isinstance(new, nn.Parameter):
        change = "adds"
    elif source is not old and isinstance(new, nn.Parameter):
        change = "ties"
    else:
        return
    raise ShardValueError(f"an initialiser {change} {name}, but can only give values; do that before ps.parallelize")
