"""The `poptorch` fixture: the test double in `tests/double`, installed for one test."""

import importlib.util
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

DOUBLE = Path(__file__).parent / "double"


def _remove_poptorch():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "poptorch"}


@contextmanager
def poptorch_double():
    """Make a fresh double the module `poptorch`, then put back what was there, such as the real SDK."""
    previous = _remove_poptorch()
    try:
        spec = importlib.util.spec_from_file_location("poptorch", DOUBLE / "poptorch" / "__init__.py")
        module = sys.modules["poptorch"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        yield module
    finally:
        _remove_poptorch()
        sys.modules.update(previous)


@pytest.fixture
def poptorch():
    with poptorch_double() as module:
        yield module
