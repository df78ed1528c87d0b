"""How jobs reach replicas, and results leave processes: as bytes, which outlive their sender.

Functions that a replica cannot import are copied, with the globals that they name. Those of `__main__` become a module
such as `__main__.replica0`, since `torch.compile` finds a function's globals by importing their `__name__`. A
library's closure, such as a hook of transformers', keeps the library's own globals.
"""

from __future__ import annotations

import builtins
import importlib
import io
import marshal
import pickle
import sys
import sysconfig
import types
from contextvars import ContextVar, copy_context
from functools import lru_cache, reduce
from multiprocessing.reduction import ForkingPickler
from typing import Any, Dict

import cloudpickle
import torch
from torch.nn.utils import parametrize

from ..compat import OPERATOR_TYPES, compiler_of, with_own_identity
from ..errors import ShardTypeError
from .job import Job

_to_own_gpu = ContextVar("to_own_gpu", default=False)
_replica = ContextVar("replica", default="")  # the name of the one that is loading its job
_class_suffix = ContextVar("class_suffix", default="")
_ORIGIN = "__copy_of__"  # in a copy of globals: their real `__name__`, and that of the copy
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_OF_A_MODULE = ("__package__", "__path__", "__file__")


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


class _Globals(Dict[str, Any]):
    """What a copied function's globals start with. `key` tells them from others of that name."""

    key = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_globals, (dict(self), self.key)


def _new_globals(start: dict[str, Any], key: str) -> dict[str, Any]:
    if not _replica.get():
        return start
    name = f"{start['__name__']}{key}.{_replica.get()}"
    scope = vars(sys.modules.setdefault(name, types.ModuleType(name)))
    scope.update(start, __name__=name, **{_ORIGIN: (start["__name__"], name)})
    return scope


def modules_of(replica: str) -> list[str]:
    """The names of the modules that hold a replica's copies of globals."""
    return [name for name in list(sys.modules) if name.endswith(f".{replica}")]


def clear_globals(replica: str) -> None:
    """Delete the variables in those modules. Their imports and definitions stay, for any `__del__` that this runs."""
    for module in modules_of(replica):
        scope = vars(sys.modules[module])
        for name in reversed(list(scope)):
            if not name.startswith("__") and not issubclass(type(scope.get(name)), (type, *_CODE)):
                scope.pop(name, None)


class _GlobalsOf:
    """Stands for the globals of a module."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, (self._module, "__dict__")


def is_installed(module: Any) -> bool:
    """Whether a module is a library's, whose globals are no part of a job."""
    file = str(getattr(module, "__file__", None))
    return getattr(module, "__name__", "") != "__main__" and (file.startswith(_LIBRARIES) or "site-packages" in file)


def _own_suffix() -> str:
    return _class_suffix.get()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles what cloudpickle does, and all of torch's tensors, modules, operators and settings."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.named: list[Any] = []  # the copied classes and functions that a module has under their names
        self.copied_classes: list[type] = []

    def _reduce_definition(self, value: Any) -> Any:
        scope = getattr(value, "__globals__", {}) if isinstance(value, types.FunctionType) else {}
        name = scope.get("__name__")
        is_librarys = is_installed(home := sys.modules.get(str(name))) and scope is vars(home)
        if isinstance(name, str) and not is_librarys and id(scope) not in self.globals_ref:
            start = self.globals_ref[id(scope)] = _Globals({key: scope[key] for key in _OF_A_MODULE if key in scope})
            start["__name__"] = scope.get(_ORIGIN, [name])[0]
            start.key = "" if scope is getattr(sys.modules.get(name), "__dict__", None) else f"_{id(scope):x}"
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 3:
            return reduced
        if is_librarys:
            make, (code, _, *rest), (attributes, slots), *more = reduced
            self.globals_ref.pop(id(scope), None)
            reduced = make, (code, _GlobalsOf(name), *rest), (attributes, {**slots, "__globals__": {}}), *more
        if getattr(sys.modules.get(value.__module__), "__dict__", {}).get(value.__qualname__) is value:
            self.named.append(value)
        if isinstance(value, types.FunctionType):
            return compiler_of(value) or reduced
        self.copied_classes.append(value)
        return with_own_identity(reduced, _own_suffix)

    def reducer_override(self, value: Any) -> Any:
        if place := _place_of(value):
            return _look_up, place
        if _is_definition(value):
            return self._reduce_definition(value)
        if type(value) is types.CodeType:  # cloudpickle may drop the file's name, which tracebacks and debuggers need
            return marshal.loads, (marshal.dumps(value),)
        if type(value) in (torch.TypedStorage, torch.UntypedStorage):  # as in a subclass of Tensor
            return _load, value.__reduce__()[1]
        if isinstance(value, torch.Tensor) and hasattr(value, "__reduce_as_it_is__"):  # its `__reduce__` is for files
            return value.__reduce_as_it_is__()
        if getattr(vars(type(value)).get("__getstate__"), "__module__", None) == parametrize.__name__:
            return _reduce_parametrized(value)
        # Plain pickling drops `.grad`, fails for newer dtypes, and sends all the storage behind a view.
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return NotImplemented
        data, file = value.detach(), io.BytesIO()
        if data.layout is torch.strided and data.untyped_storage().nbytes() > data.numel() * data.element_size():
            data = data.clone()
        torch.save(data, file)
        grad = value.grad if value.is_leaf else None
        args = (file.getvalue(), type(value) is not torch.Tensor, value.requires_grad, grad)
        return _rebuild, args, value.__dict__ or None, None, None, _set_attributes


def _reduce_parametrized(module: torch.nn.Module) -> tuple[Any, ...]:
    """torch refuses to pickle a parametrized module because it has a class of its own, which we can copy."""
    get_state = getattr(super(type(module), module), "__getstate__", None)
    return object.__new__, (type(module),), get_state() if get_state else vars(module)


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
    Pickler(file).dump(value)
    return file.getvalue()


def loads(data: bytes, to_own_gpu: bool = False) -> Any:
    """Unpickle. With `to_own_gpu`, CUDA tensors go to the current GPU, whichever they were on."""
    token = _to_own_gpu.set(to_own_gpu)
    try:
        return pickle.loads(data)
    finally:
        _to_own_gpu.reset(token)


def dump_job(job: Job) -> tuple[bytes, Pickler]:
    """Pickle a job, and after it the lists of the definitions and globals that were copied for it."""
    file = io.BytesIO()
    pickler = Pickler(file)
    try:
        pickler.dump((job, pickler.named, pickler.copied_classes, pickler.globals_ref))
    except Exception as error:
        raise ShardTypeError(
            f"cannot pickle fn and its arguments for the replicas ({error}); make such objects in fn"
        ) from error
    return file.getvalue(), pickler


def load_job(
    data: bytes, replica: str, to_own_gpu: bool = False, own_classes: bool = False
) -> tuple[Job, list[Any], list[type]]:
    """The job, and the copies of its pickler's `named` and `copied_classes`."""
    context = copy_context()
    context.run(_replica.set, replica)
    context.run(_class_suffix.set, replica * own_classes)
    job, named, classes, scopes = context.run(loads, data, to_own_gpu)
    for scope in scopes.values():
        if _ORIGIN in scope:  # a function that reads `__name__` has brought the caller's
            scope["__name__"] = scope[_ORIGIN][1]
    return job, named, classes


def give_names(definitions: list[Any]) -> None:
    """Put classes and functions into their modules, where `pickle` and `torch.save` look for them."""
    for value in definitions:
        if value.__module__ in sys.modules:
            setattr(sys.modules[value.__module__], value.__qualname__, value)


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
