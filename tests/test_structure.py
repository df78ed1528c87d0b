"""Rules for the source that the import contracts cannot state."""

import ast

import pytest
from harness import ROOT

PACKAGE = ROOT / "poptorch_shard"
FILES = sorted({*PACKAGE.rglob("*.py"), *(PACKAGE / "collectives").rglob("*.py")})


def private_names(path):
    """Private attributes that the file reads from anything but `self`."""
    return {
        node.attr
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
        if getattr(node.value, "id", None) not in ("self", "cls")
    }


def own_names(folder):
    """Attributes and methods that the folder defines."""
    nodes = [node for path in FILES if folder_of(path) == folder for node in ast.walk(ast.parse(path.read_text()))]
    assigned = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    return {getattr(node, field, None) for node in assigned for field in ("attr", "id")} | {
        node.name for node in nodes if isinstance(node, ast.FunctionDef)
    }


def folder_of(path):
    return path.relative_to(PACKAGE).parts[0]


@pytest.mark.parametrize("folder", sorted(set(map(folder_of, FILES))))
def test_private_members_stay_in_their_folder_and_torchs_in_compat(folder):
    allowed = own_names(folder) | {"_replace", "_asdict", "_fields", "_exit", "_current_frames"}  # Python's own
    for path in FILES:
        if folder_of(path) == folder and folder != "compat" and not path.name.startswith("compat"):
            assert private_names(path) <= allowed, path


def test_the_rule_sees_the_whole_package():
    assert {"collectives", "layout", "nn"} <= set(map(folder_of, FILES))
    assert "_parameters" in private_names(PACKAGE / "compat" / "torch.py")
