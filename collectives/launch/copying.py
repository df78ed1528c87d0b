"""What simulated replicas need beyond the pickled job, because they live in their caller's process.

A process imports the module that defines the job's function, and so has its own globals of that module. A simulated
replica gets them in the pickle, as it does a script's. It also gets classes of its own, which results and errors trade
for the caller's on their way back.
"""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import sys
from typing import Any

import cloudpickle
import torch

from ..compat import share_compile_cache
from ..errors import ShardTypeError
from .job import Job
from .pickling import Pickler, dump_job, give_names, is_installed, load_job, modules_of


def _users_module(fn: Any) -> Any:
    """The module that defines `fn`, unless that is a library's."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__module__", None) or ""
    module = sys.modules.get(name)
    is_users = getattr(module, "__file__", None) and not is_installed(module) and not name.startswith("poptorch_shard.")
    return module if is_users else None


def dump_for_threads(job: Job) -> tuple[bytes, Pickler]:
    """As `dump_job`, with all that the function uses of its own module."""
    module = _users_module(job.fn)
    if module is not None and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
        cloudpickle.register_pickle_by_value(module)
        try:
            with contextlib.suppress(ShardTypeError):  # processes, which import the module, might still run it
                return dump_job(job)
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    return dump_job(job)


class Copies:
    """One simulated replica's copies of the caller's definitions. `name` is that of no other replica in the process."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._classes: dict[type, type] = {}  # the caller's, by their copies
        self._named: list[Any] = []

    def load(self, data: bytes, pickler: Pickler) -> Job:
        """This replica's own job."""
        job, self._named, classes = load_job(data, self._name, own_classes=True)
        self._classes.update(zip(classes, pickler.copied_classes))
        give_names(self._named)
        return job

    def take_turn(self, replicas: int) -> None:
        """Let `pickle` find this replica's definitions by name, and `torch.compile` keep code for each one's."""
        give_names(self._named)
        share_compile_cache(replicas)

    def end_job(self) -> None:
        """The next job's turns must not put this one's definitions back."""
        self._named = []

    def result_for_caller(self, result: Any) -> Any:
        """`result` with the caller's classes. It stays as it is if it has none of ours, or cannot be pickled."""
        if not self._classes:
            return result
        file, classes = io.BytesIO(), self._classes
        held: list[Any] = []

        class Returner(Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if type(value) in (torch.Tensor, torch.nn.Parameter) or (isinstance(value, type) and value in classes):
                    held.append(value)
                    return len(held) - 1
                return None

        class Receiver(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return classes[held[index]] if isinstance(held[index], type) else held[index]

        with contextlib.suppress(Exception):
            Returner(file).dump(result)
            if any(isinstance(value, type) for value in held):
                return Receiver(io.BytesIO(file.getvalue())).load()
        return result

    def error_for_caller(self, error: BaseException) -> BaseException:
        """`error` itself, so that it keeps its traceback, with the caller's class."""
        if type(error) in self._classes:
            error.__class__ = self._classes[type(error)]
        return error

    def drop(self) -> None:
        """Forget the modules that hold the replica's globals."""
        for name in modules_of(self._name):
            del sys.modules[name]
