"""The code in the README, the manual and the docstrings runs, and prints what they show."""

import contextlib
import doctest
import importlib
import inspect
import pkgutil
import re

import pytest
import torch
from harness import ROOT
from ipu_fixture import poptorch_double

import poptorch_shard as ps
from poptorch_shard.collectives.compat import CAN_COMPILE

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- (.*?) -->\n)?```python\n((?s:.*?))```(?:\n\n```text\n((?s:.*?))```)?")


def execute(page, capsys, downloading):
    scope, count = {"__name__": "__main__"}, 0
    for need, code, shown in BLOCK.findall(page.read_text()):
        if need == "needs torch 2.13" and torch.__version__ < "2.13":
            pytest.skip(need)
        if (need == "downloads a model") == downloading:
            if need in ("needs peft", "needs transformers"):
                pytest.importorskip(need.split()[1])
            with poptorch_double() if need == "needs poptorch" else contextlib.nullcontext():
                exec(compile(code, str(page), "exec"), scope)
            for name in re.findall(r"^def (test_\w+)", code, re.MULTILINE):
                scope[name]()
            printed, count = capsys.readouterr().out, count + 1
            assert printed == shown or downloading
    return count


def pages(downloading):
    kinds = {page: {need == "downloads a model" for need, _, _ in BLOCK.findall(page.read_text())} for page in PAGES}
    return [pytest.param(page, id=page.name) for page in PAGES if downloading in kinds[page]]


@pytest.mark.parametrize("page", pages(downloading=False))
def test_pages(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert execute(page, capsys, downloading=False)


@pytest.mark.models
@pytest.mark.parametrize("page", pages(downloading=True))
def test_pages_that_download_a_model(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert execute(page, capsys, downloading=True)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w/.]+)(?:#([\w-]+))?\)", page.read_text()):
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
