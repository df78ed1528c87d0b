"""How jobs and results cross between processes: as bytes, which outlive their sender."""

from __future__ import annotations

import builtins
import importlib
import io
import pickle
import sys
import types
from contextvars import ContextVar
from functools import lru_cache, reduce
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast
from weakref import WeakKeyDictionary

import cloudpickle
import torch

from ..compat import OPERATOR_TYPES, CopiedName, forget_graphs, is_compiled_function, mark_as_copy
from ..errors import ShardTypeError
from .job import Job

__all__ = ["dump_job", "dumps", "load_job", "loads", "serve_child_processes"]

_to_own_gpu = ContextVar("to_own_gpu", default=False)
# For each copied class, the names in the globals of the job that last brought it.
_came_with: WeakKeyDictionary[type, list[CopiedName]] = WeakKeyDictionary()


def _load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), _on_own_gpu if _to_own_gpu.get() else None, weights_only=False)


def _on_own_gpu(storage: Any, location: str) -> Any:
    place = f"cuda:{torch.cuda.current_device()}" if location.startswith("cuda") else location
    return torch.serialization.default_restore_location(storage, place)


def _rebuild(data: bytes, parameter: bool, requires_grad: bool, grad: torch.Tensor | None) -> torch.Tensor:
    tensor: torch.Tensor = _load(data)
    tensor = torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)
    tensor.grad = grad
    return tensor


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.from_script: list[Any] = []  # the script's top-level classes and functions that were met
        self.copied_classes: list[type] = []  # those that a replica cannot import
        self.compiled: str | None = None  # the name of the last compiled function that had to be copied

    def reducer_override(self, value: Any) -> Any:
        if _is_definition(value) and value.__module__ == "__main__" and value.__qualname__.isidentifier():
            self.from_script.append(value)
        elif place := _place_of(value):
            return _look_up, place
        if type(value) in (torch.TypedStorage, torch.UntypedStorage):  # as in a subclass of Tensor
            return _load, value.__reduce__()[1]
        if isinstance(value, torch.Tensor) and hasattr(value, "__reduce_as_it_is__"):  # its `__reduce__` is for files
            return value.__reduce_as_it_is__()
        # Plain pickling drops `.grad`, fails for newer dtypes, and sends all the storage behind a view.
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            reduced = super().reducer_override(value)
            if reduced is not NotImplemented and issubclass(type(value), type) and value.__module__ != "builtins":
                self.copied_classes.append(value)
            if reduced is not NotImplemented and is_compiled_function(value):
                self.compiled = value.__name__
            return reduced
        data, file = value.detach(), io.BytesIO()
        if data.layout is torch.strided and data.untyped_storage().nbytes() > data.numel() * data.element_size():
            data = data.clone()
        torch.save(data, file)
        grad = value.grad if value.is_leaf else None
        args = (file.getvalue(), type(value) is not torch.Tensor, value.requires_grad, grad)
        return _rebuild, args, value.__dict__ or None, None, None, _set_attributes


def _is_definition(value: Any) -> bool:
    return issubclass(type(value), (type, types.FunctionType))


def _place_of(value: Any) -> tuple[str, ...] | None:
    """The module and attributes that lead to `value`, if it is one that cloudpickle would copy or refuse."""
    kind: Any = type(value)
    name = getattr(value, "__name__", "") if issubclass(kind, (type, types.ModuleType)) else ""
    if issubclass(kind, types.ModuleType) and kind is not types.ModuleType and sys.modules.get(name) is value:
        return (name,)  # a module of a class of its own, such as torch.backends
    if kind is type and value.__module__ == "builtins" and issubclass(value, BaseException):
        # The exceptions of pytest.skip and pytest.fail claim to be built in.
        modules = (
            [] if hasattr(builtins, name) else [item for item in list(sys.modules.items()) if item[0] != "__main__"]
        )
        return next(((home, name) for home, m in modules if getattr(m, "__dict__", {}).get(name) is value), None)
    if kind in OPERATOR_TYPES:
        return "torch", "ops", *(name or str(value)).replace("torch.ops.", "").split(".")
    if str(kind.__module__).startswith("torch.backends"):  # settings, such as torch.backends.cuda.matmul
        return next(((home, key) for home, key, setting in _settings() if setting is value), None)
    return None


@lru_cache(maxsize=None)
def _settings() -> list[tuple[str, str, Any]]:
    homes = {name: module for name, module in list(sys.modules.items()) if name.startswith("torch.backends")}
    holders = [(name, each) for name, home in homes.items() for each in (home, type(home), vars(home).get("m", home))]
    return [(name, *item) for name, holder in holders for item in vars(holder).items()]


def _look_up(module: str, *names: str) -> Any:
    return reduce(getattr, names, importlib.import_module(module))


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)


def dumps(value: Any) -> bytes:
    """Pickle anything that cloudpickle can, lambdas and closures included."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def loads(data: bytes, to_own_gpu: bool = False) -> Any:
    """Unpickle. With `to_own_gpu`, CUDA tensors go to the current GPU, whichever they were on."""
    token = _to_own_gpu.set(to_own_gpu)
    try:
        return pickle.loads(data)
    finally:
        _to_own_gpu.reset(token)


def dump_job(job: Job) -> bytes:
    """Pickle a job, and after it the lists of the definitions and globals that were copied for it."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump((job, pickler.from_script, pickler.copied_classes, pickler.globals_ref))
    except Exception as error:
        way_out = "make such objects in fn"
        if pickler.compiled is not None:
            way_out = (
                f"{pickler.compiled!r} is compiled already, so pass the plain function and call torch.compile in fn"
            )
        raise ShardTypeError(
            f"cannot pickle fn and its arguments for the replica processes ({error}); {way_out}"
        ) from error
    return file.getvalue()


def load_job(data: bytes, to_own_gpu: bool = False) -> Job:
    """The job. The script's definitions get their names here too, by which `pickle` and `torch.save` find them."""
    job, from_script, classes, scopes = loads(data, to_own_gpu)
    names = [mark_as_copy(scope).get("__name__") for scope in scopes.values()]
    # A class that comes again gets methods with this job's globals, and Dynamo does not notice new methods.
    if any(name.was_compiled for each in classes for name in _came_with.get(each, ())):
        forget_graphs()
    for each in classes:
        _came_with[each] = [name for name in names if isinstance(name, CopiedName)]
    vars(sys.modules["__main__"]).update({value.__qualname__: value for value in from_script})
    return cast(Job, job)


def serve_child_processes() -> None:
    """Make `multiprocessing` send the script's definitions whole, since a replica's child cannot import them."""
    ForkingPickler.reducer_override = _reduce_for_child  # type: ignore[assignment]


def _reduce_for_child(_: ForkingPickler, value: Any) -> Any:
    if _is_definition(value) and (value.__module__ == "__main__" or "<" in value.__qualname__):
        return _load_in_child, (dumps(value),)
    return NotImplemented


def _load_in_child(data: bytes) -> Any:
    serve_child_processes()  # for what it sends back
    return loads(data)
