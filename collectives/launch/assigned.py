"""The globals that a job's functions assign, which simulated replicas cannot always have as processes would."""

from __future__ import annotations

import dis
import inspect
import types
import warnings
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL")


class Assigned(NamedTuple):
    """A global, and the functions that read or assign it."""

    scope: dict[str, Any]
    name: str
    users: list[types.FunctionType]


@lru_cache(maxsize=1024)
def _globals_of(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The names that `code`, or code inside it, assigns; and those together with the names that it reads."""
    steps = [step for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    inner = [_globals_of(each) for each in code.co_consts if inspect.iscode(each)]
    assigned = {step.argval for step in steps if step.opname in _STORES}.union(*(names for names, _ in inner))
    return assigned, {step.argval for step in steps}.union(*(names for _, names in inner))


def _uses(fn: object, scope: dict[str, Any], name: str) -> bool:
    return isinstance(fn, types.FunctionType) and fn.__globals__ is scope and name in _globals_of(fn.__code__)[1]


def assigned_by(functions: Sequence[types.FunctionType]) -> list[Assigned]:
    """Each global that one of `functions` assigns."""
    scopes = {(id(fn.__globals__), name): fn.__globals__ for fn in functions for name in _globals_of(fn.__code__)[0]}
    return [
        Assigned(scope, name, [f for f in functions if _uses(f, scope, name)]) for (_, name), scope in scopes.items()
    ]


def _has_method_using(each: Assigned) -> bool:
    classes = [value for value in each.scope.values() if issubclass(type(value), type)]
    return any(_uses(member, each.scope, each.name) for kind in classes for member in vars(kind).values())


@contextmanager
def warning_of(assigned: Iterable[Assigned], is_copied: Callable[[object], bool]) -> Iterator[None]:
    """Around a run: warn of a global that it changes for all replicas, or for only some of a replica's code."""
    shared = []
    for each in assigned:
        if not is_copied(each.users[0]):
            shared.append((each, each.scope.get(each.name)))
        elif _has_method_using(each):
            _warn(f"a class's methods do not see what a simulated replica assigns to the global {each.name!r}")
    try:
        yield
    finally:
        for each, before in shared:
            if each.scope.get(each.name) is not before:
                _warn(f"simulated replicas and their caller share the global {each.name!r}, which this run assigned")


def _warn(what: str) -> None:
    way_out = "Processes would differ. Pass the value as an argument, or make it an attribute of the group"
    warnings.warn(f"{what}. {way_out}", RuntimeWarning, stacklevel=1)
