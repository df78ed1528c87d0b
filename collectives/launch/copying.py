"""Gives each simulated replica its own arguments and models, as a process would have.

Threads share whatever a function captures, and a shared parameter would collect every replica's gradient. So
all that leads from the function to a module, an optimizer or a tensor that requires grad is copied too. The
rest stays shared, which lets a test collect results in a list.

A copied function gets a copy of its globals. So the functions that use an assigned global are all copied, or none is.
"""

from __future__ import annotations

import copy
import functools
import gc
import inspect
import sys
import sysconfig
import types
from typing import Any, Callable, ContextManager, Iterable

import torch

from ..compat import mark_as_copy
from ..errors import ShardTypeError
from .assigned import assigned_by, warning_of

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


def _is_trainable(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.requires_grad and value.is_leaf
    return isinstance(value, (torch.nn.Module, torch.optim.Optimizer))


@functools.lru_cache(maxsize=None)
def _is_users(module: str | None) -> bool:
    """Whether to look inside this module's functions and objects. Through a library's, all is reachable."""
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    installed = file.startswith(_LIBRARIES) or "site-packages" in file
    return not installed and str(module).partition(".")[0] not in ("builtins", "poptorch_shard")


def _global_names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_global_names(inner) for inner in code.co_consts if inspect.iscode(inner)))


def _own_code(code: types.CodeType) -> types.CodeType:
    """A copy. torch.compile keeps its work on the code, but the names that this needs in one copy's globals."""
    return code.replace(co_consts=tuple(_own_code(x) if inspect.iscode(x) else x for x in code.co_consts))


def _named_globals(fn: types.FunctionType) -> dict[str, Any]:
    names = _global_names(fn.__code__) if _is_users(fn.__globals__.get("__name__")) else ()
    return {name: fn.__globals__[name] for name in sorted(names) if name in fn.__globals__ and name != "__name__"}


def _referents(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        return [*_named_globals(value).values(), *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    if isinstance(value, types.CellType):
        return gc.get_referents(value)  # nothing, if it is not assigned yet
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, (dict, list, tuple, set)):
        return value.values() if isinstance(value, dict) else value
    kind = type(value)
    open_to_us = (
        _is_users(kind.__module__) or kind.__module__.startswith("torch.optim") or kind is types.SimpleNamespace
    )
    return getattr(value, "__dict__", {}).values() if open_to_us and not isinstance(value, type) else ()


class Copier:
    """Works out once what to copy; each call then makes one replica's function and arguments."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._fn, self._args = fn, args
        self._shared: dict[int, Any] = {id(fn): fn, id(args): args}
        holders: dict[int, list[Any]] = {}
        unseen, leading = [fn, args], []
        while unseen:
            value = unseen.pop()
            if _is_trainable(value):
                leading.append(value)
                continue
            for inner in _referents(value):
                if not isinstance(inner, (int, float, str, type(None))):
                    holders.setdefault(id(inner), []).append(value)
                    if id(inner) not in self._shared:
                        self._shared[id(inner)] = inner
                        unseen.append(inner)
        functions = [value for value in self._shared.values() if isinstance(value, types.FunctionType)]
        self._assigned = assigned_by([each for each in functions if _is_users(each.__globals__.get("__name__"))])
        for each in self._assigned:
            for user in each.users:
                holders.setdefault(id(user), []).extend(each.users)
        self._own: list[Any] = []
        while leading:
            value = leading.pop()
            if id(value) in self._shared:
                self._own.append(self._shared.pop(id(value)))
                leading += holders.get(id(value), ())

    def watching_globals(self) -> ContextManager[None]:
        """Around a run, to warn where its globals do not behave as on processes."""
        return warning_of(self._assigned, lambda fn: id(fn) not in self._shared)

    def __call__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        # deepcopy leaves functions alone unless its memo has their copies, so those are made first, empty.
        cells = {id(cell): types.CellType() for cell in self._own if isinstance(cell, types.CellType)}
        functions = [value for value in self._own if isinstance(value, types.FunctionType)]
        scopes = {id(fn.__globals__): mark_as_copy(dict(fn.__globals__)) for fn in functions}
        memo: dict[int, Any] = {}
        for fn in functions:
            closure = fn.__closure__ and tuple(cells.get(id(cell), cell) for cell in fn.__closure__)
            code, scope = _own_code(fn.__code__), scopes[id(fn.__globals__)]
            memo[id(fn)] = types.FunctionType(code, scope, fn.__name__, None, closure)
        try:
            args = self._copy_args(memo)
            for key, value in self._shared.items():
                memo.setdefault(key, value)

            def own(value: Any) -> Any:
                return value if id(value) in self._shared else copy.deepcopy(value, memo)

            for cell in (value for value in self._own if id(value) in cells):
                cells[id(cell)].cell_contents = own(cell.cell_contents)
            for fn in functions:
                memo[id(fn)].__globals__.update({name: own(value) for name, value in _named_globals(fn).items()})
                memo[id(fn)].__defaults__, memo[id(fn)].__kwdefaults__ = own(fn.__defaults__), own(fn.__kwdefaults__)
            return own(self._fn), args
        except TypeError as error:
            raise ShardTypeError(f"cannot copy the arguments for each replica ({error}); make them in fn") from error

    def _copy_args(self, memo: dict[int, Any]) -> tuple[Any, ...]:
        for value in self._shared.values():  # deepcopy refuses the results of differentiable ops
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone().requires_grad_()
        return copy.deepcopy(self._args, memo)
