"""Where a model's newest weights are: on the host, or in one of the executors that share them.

    a training step      leaves the host's behind, until one of them is touched or another executor runs
    a host-side change   leaves every executor's behind, until it next runs

Executors that share weights also take turns on the IPUs, so that training and evaluation need only one set.
"""

from __future__ import annotations

import copy
import sys
import weakref
from contextlib import contextmanager
from typing import Any, Iterator, Mapping

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..collectives.compat_poptorch import upload_state_again, uses_ipu_model
from ..collectives.errors import ShardValueError
from ..compat.torch import count_changes, map_nested, own_tensors, without_torch_function
from ..parameters.device_copies import device_copies_of, live
from ..parameters.record import full_name, named_tensors

_NEED_NO_VALUES = [getattr(Tensor, name) for name in ("shape", "ndim", "dtype", "device", "requires_grad", "grad")]


@contextmanager
def substituted(model: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """For one block, put other tensors in the places of the named parameters and buffers."""
    modules = model.named_modules(remove_duplicate=False)
    slots = [(table, key, full_name(path, key)) for path, m in modules for table in own_tensors(m) for key in table]
    held = [(table, key, table[key], values[name]) for table, key, name in slots if name in values]
    try:
        for table, key, _, value in held:
            table[key] = value
        yield
    finally:
        for table, key, own, _ in held:
            table[key] = own


@contextmanager
def classes_kept(model: nn.Module) -> Iterator[None]:
    """Undo how `poptorch.trainingModel` makes weights fetch themselves.

    Its classes outlast the training, cannot be copied or wrapped again, and get into saved state dicts.
    """
    classes = [(weight, type(weight)) for weight in named_tensors(model).values()]
    try:
        yield
    finally:
        for weight, kind in classes:
            weight.__class__ = kind


def _outdated(base: type[Tensor], owner: weakref.ref[Resident]) -> type[Tensor]:
    """The class of a weight whose value is on the IPU. Using one fetches all, and gives them back their classes."""

    def fetch() -> None:
        if (resident := owner()) is not None:
            resident.fetch()

    def on_use(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(getattr(func, "__self__", None) is getter for getter in _NEED_NO_VALUES):
            for kind in types:  # they may belong to several models
                getattr(kind, "fetch_from_ipu", lambda: None)()
        with without_torch_function():
            return func(*args, **(kwargs or {}))

    def copied(self: Tensor, memo: dict[int, Any]) -> Tensor:
        fetch()
        self.__class__ = base
        return copy.deepcopy(self, memo)

    members = {"__torch_function__": classmethod(on_use), "__deepcopy__": copied, "fetch_from_ipu": staticmethod(fetch)}
    return type(base.__name__, (base,), members)


class Resident:
    """A `PoplarExecutor`'s copy of the weights. When this is dropped, it brings them home and frees the IPUs."""

    def __init__(self, model: nn.Module, executor: Any, optimizer: Any = None) -> None:
        self.model, self.executor, self._optimizer = model, executor, optimizer
        self.is_behind = self.has_new_settings = self._is_ahead = self._has_turn = False
        self._held: dict[str, Tensor] = {}  # the host's weights at the last call
        self._forms: dict[str, str] = {}
        self._writes: list[tuple[int, int | None]] = []
        self._classes = {base: _outdated(base, weakref.ref(self)) for base in (Tensor, nn.Parameter)}
        self._marked: list[tuple[Tensor, type[Tensor]]] = []
        live.add(self)

    def run(self, tensors: list[Tensor]) -> Any:
        """Call the executor, with the newest weights."""
        weights = named_tensors(self.model, remove_duplicate=False)
        with without_torch_function():
            self._check_forms({name: f"{x.dtype} {tuple(x.shape)}" for name, x in weights.items()})
            writes = [(id(x), count_changes(x)) for x in weights.values()]
        for other in device_copies_of(self.model):
            if other is not self:
                other.step_aside()
        if self._optimizer is not None and (self.has_new_settings or not self._has_turn):
            if not self._has_turn and self.executor.isAttachedToDevice():  # attaching would do this
                upload_state_again(self._optimizer)
            self.executor.setOptimizer(self._optimizer)  # which also takes it back from any other executor
        self.has_new_settings, self._has_turn = False, True
        if (self.is_behind or writes != self._writes) and self.executor.isAttachedToDevice():  # attaching uploads too
            self.fetch()  # if a weight was replaced, the others may still be here
            self.executor.copyWeightsToDevice()
        self.is_behind, self._writes, self._held = False, writes, weights
        output = self.executor(*tensors)
        if self._optimizer is not None and not self._is_ahead:
            self._is_ahead = True
            self._marked = [(x, type(x)) for x in weights.values() if type(x) in self._classes]
            for weight, base in self._marked:
                weight.__class__ = self._classes[base]
        return output

    def _check_forms(self, forms: dict[str, str]) -> None:
        """PopTorch copies bytes by name, and would not notice."""
        if not self.executor.isCompiled():
            self._forms = forms
        for name in {**self._forms, **forms} if forms != self._forms else ():
            if (was := self._forms.get(name, "absent")) != (now := forms.get(name, "absent")):
                raise ShardValueError(
                    f"{name} is {now}, but PopTorch compiled this step at its first call, when it was {was}; "
                    "make another step for the changed model"
                )

    def fetch(self) -> None:
        """Bring the host's weights up to date with this executor's training."""
        if self._is_ahead:
            self._is_ahead = False
            for weight, base in self._marked:
                weight.__class__ = base
            now = named_tensors(self.model, remove_duplicate=False)
            replaced = {n: self._held[n] for n, x in now.items() if self._held.get(n, x) is not x}
            with substituted(self.model, replaced):  # what has taken their places since is newer than the device's
                self.executor.copyWeightsToHost()
            for other in device_copies_of(self.model):
                other.is_behind |= other is not self

    def step_aside(self) -> None:
        """Leave the weights, the optimizer and the IPUs to another executor."""
        if self._has_turn and self.executor.isAttachedToDevice():
            self.fetch()
            if self._optimizer is not None:
                self._optimizer.state_dict()  # which reads it from the device
            if not uses_ipu_model(self.executor.options):
                self.executor.detachFromDevice()
        self._has_turn = False

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.fetch()
            self.executor.destroy()  # its optimizer would keep it alive


class OnDevice(TorchFunctionMode):
    """In a training trace: gives the traced parameter to code that holds the host's."""

    def __init__(self, traced: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._traced = traced

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [x for arg in (*args, *(kwargs or {}).values()) for x in (arg if type(arg) in (list, tuple) else [arg])]
        if any(id(x) in self._traced for x in given):
            args, kwargs = map_nested(lambda x: self._traced.get(id(x), x), (args, kwargs))
        return func(*args, **(kwargs or {}))
