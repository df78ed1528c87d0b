"""The code in the README, the manual and the docstrings runs, and prints what they show.

A comment above a block holds its marks: "downloads a model", "slow", or "needs" with a package and perhaps a version.
The blocks of a page share their variables, and so do those that download. In an output, "..." stands for any text.
"""

import doctest
import importlib
import inspect
import pkgutil
import re

import pytest
import torch
from harness import ROOT

import poptorch_shard as ps
from poptorch_shard.collectives.compat import CAN_COMPILE

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- (.*?) -->\n)?```python\n((?s:.*?))```(?:\n\n```text\n((?s:.*?))```)?")
DOWNLOADS = "downloads a model"


def blocks(page, downloading):
    """The marks, code and output of the page's blocks that download a model, or of the others."""
    found = [(marks.split(", "), code, shown) for marks, code, shown in BLOCK.findall(page.read_text())]
    return [block for block in found if (DOWNLOADS in block[0]) == downloading]


def examples():
    for page in PAGES:
        if local := blocks(page, downloading=False):
            is_slow = any("slow" in marks for marks, _, _ in local)
            yield pytest.param(page, local, id=page.name, marks=[pytest.mark.slow] * is_slow)
        if downloading := blocks(page, downloading=True):
            yield pytest.param(
                page, downloading, id=f"{page.name}-download", marks=[pytest.mark.models, pytest.mark.timeout(400)]
            )


@pytest.mark.parametrize("page, found", list(examples()))
def test_pages(page, found, request, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    for marks, code, shown in found:
        for name, *version in (mark.split()[1:] for mark in marks if mark.startswith("needs ")):
            if name == "poptorch":
                request.getfixturevalue("poptorch")
            pytest.importorskip(name, *version)
        exec(compile(code, str(page), "exec"), scope)
        for name in re.findall(r"^def (test_\w+)", code, re.MULTILINE):
            scope[name]()
        printed = capfd.readouterr().out
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), f"{code}\nprinted\n{printed}"


def test_the_reference_has_every_public_name():
    words = {
        name: set(re.findall(r"\w+", (ROOT / "docs" / name).read_text())) for name in ("reference.md", "collectives.md")
    }
    assert {name for module in (ps, ps.nn, ps.hf, ps.testing) for name in module.__all__} <= words["reference.md"]
    assert set(ps.collectives.__all__) <= words["collectives.md"] | words["reference.md"]


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = target or page.name
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name}: {anchor}"
        assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


def test_the_table_of_layouts_is_the_planners():
    rows = re.findall(r"^\| `(\w{9})` \| (.*) \|$", (ROOT / "docs" / "matmuls.md").read_text(), re.MULTILINE)
    assert len(dict(rows)) == 27
    for name, cells in rows:
        square, small = (ps.sharded.plan_matmul(name, m, 1024, 1024, 4) for m in (1024, 4))
        traffic = [f"{count / 2**22:.2f}" for count in (square.forward_bytes, square.backward_bytes)]
        assert cells.split(" | ") == [square.strategy, *traffic, small.strategy]


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(ps.__path__, "poptorch_shard.")]
    names = [name for name in names if CAN_COMPILE or not name.endswith((".compile.ops", ".compile.compat", ".twice"))]
    names = [name for name in names if not name.endswith(".lightning")]  # which import it, and have no examples
    results = [doctest.testmod(importlib.import_module(name), extraglobs={"ps": ps, "torch": torch}) for name in names]
    assert sum(result.attempted for result in results) > 30 and not any(result.failed for result in results)


@pytest.mark.parametrize(
    "module", [ps, ps.collectives, ps.sharded, ps.nn, ps.hf, ps.testing], ids=lambda module: module.__name__
)
def test_public_names_are_documented(module):
    for name in module.__all__:
        value = getattr(module, name)
        assert value.__doc__, name
        for member in vars(value) if isinstance(value, type) else ():
            attribute = vars(value)[member]
            if not member.startswith("_") and (callable(attribute) or isinstance(attribute, property)):
                assert inspect.getdoc(getattr(value, member)), f"{name}.{member}"
