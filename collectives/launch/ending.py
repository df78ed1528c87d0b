"""Ends a replica process as Python ends a script.

The interpreter's own exit would also tear down torch, which takes each replica longer than many jobs do.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import sys
from typing import Any

from ..compat import join_threads, run_exit_handlers


def end_as_a_script() -> None:
    """Wait for threads, run exit handlers, and finalise what is left. Only `os._exit` may follow.

    The handlers include those of `logging`, `multiprocessing` and `weakref.finalize`.
    """
    join_threads()
    run_exit_handlers()
    for value in _holders_first(_with_finalizers()):
        with contextlib.suppress(Exception):
            value.__del__()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # it may be closed, or None
            stream.flush()
    ctypes.CDLL(None).fflush(None)


def _with_finalizers() -> list[Any]:
    """The replica's own objects that have a `__del__`, files last. The supervisor has frozen the others."""
    objects = gc.get_objects()
    kinds = {id(type(value)): type(value) for value in objects}
    wanted = {key for key, kind in kinds.items() if any("__del__" in vars(base) for base in kind.__mro__)}
    found = [value for value in objects if id(type(value)) in wanted]
    return sorted(found, key=lambda value: issubclass(type(value), io.IOBase))


def _holders_first(values: list[Any]) -> list[Any]:
    """`values`, with each before its attributes: a gzip file must write its end before the file under it closes."""
    unseen, order = {id(value) for value in values}, []
    stack = [(value, False) for value in values]
    while stack:
        value, visited = stack.pop()
        if visited:
            order.append(value)
        elif id(value) in unseen:
            unseen.remove(id(value))
            held = gc.get_referents(value)
            held += gc.get_referents(*(each for each in held if type(each) is dict))
            stack += [(value, True), *((each, False) for each in held)]
    return order[::-1]
