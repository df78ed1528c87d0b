"""Installed outside the checkout, the package runs the README's example. `make test-packaging` runs this."""

import shutil
import subprocess

import pytest
from harness import ROOT, python
from test_docs import BLOCK

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the files that git would commit, with an sdist and the wheel built from that."""
    copy = tmp_path_factory.mktemp("repository")

    def git(*words, cwd=copy):
        return subprocess.run(["git", *words], cwd=cwd, check=True, capture_output=True, text=True, timeout=60).stdout

    for name in git("ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    (
        git("init"),
        git("add", "."),
        git("-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Copy"),
    )
    built = python("-m", "build", cwd=copy, timeout=400)
    assert built.returncode == 0, built.stderr
    return {
        "wheel": next(copy.glob("dist/*.whl")),
        "sdist": next(copy.glob("dist/*.tar.gz")),
        "git": f"git+{copy.as_uri()}",
    }


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_readme_example_runs(sources, kind, tmp_path):
    site = tmp_path / "site"
    installed = python("-m", "pip", "install", "--no-deps", "--target", site, sources[kind], cwd=tmp_path, timeout=400)
    assert installed.returncode == 0, installed.stderr
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["poptorch_shard"]
    assert (site / "poptorch_shard" / "py.typed").exists()
    # The checkout is installed too, and would hide a missing file.
    modules = {path.relative_to(site / "poptorch_shard") for path in site.rglob("*.py")}
    assert modules >= {path.relative_to(ROOT) for path in (ROOT / "collectives").rglob("*.py")}
    assert modules >= {path.relative_to(ROOT / "poptorch_shard") for path in (ROOT / "poptorch_shard").rglob("*.py")}

    _, code, shown = BLOCK.findall((ROOT / "README.md").read_text())[0]
    (tmp_path / "collectives.py").write_text("raise SystemExit('a module of the user was imported')")
    (tmp_path / "example.py").write_text(f"{code}\nassert ps.collectives.__file__.startswith({str(site)!r})\n")
    result = python("example.py", cwd=tmp_path, env={"PYTHONPATH": str(site)})
    assert (result.returncode, result.stdout) == (0, shown), result.stderr
