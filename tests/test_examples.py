"""The examples and the self-check, run as a user would."""

import re

import pytest
from harness import ROOT, SDK, python, torchrun

pytestmark = pytest.mark.slow

DOUBLE = {"PYTHONPATH": str(ROOT / "tests" / "double")}


def losses_agree(result):
    assert result.returncode == 0, result.stderr
    sharded, dense = map(float, re.search(r"loss: +(\S+) sharded, (\S+) unsharded", result.stdout).groups())
    assert sharded == pytest.approx(dense, abs=1e-4) and sharded < 5  # it starts at log(256), 5.5
    return result.stdout


@pytest.mark.parametrize(
    ("flags", "backend"), [([], "shm for 2"), (["--backend=simulator", "--replicas=3"], "simulator")]
)
def test_train_mlp(flags, backend):
    assert f"back end:  {backend}" in losses_agree(python("examples/train_mlp.py", "--steps=10", *flags))


def test_train_mlp_under_torchrun():
    assert "step time" in losses_agree(torchrun(2, "examples/train_mlp.py", "--steps=10"))


def test_uneven_shards():
    result = python("examples/uneven_shards.py")
    assert "y = 2.00 x0 -3.00 x1 +0.50" in result.stdout and "45:60 | 3" in result.stdout, result.stderr


def test_unet_field(tmp_path):
    result = python("examples/unet_field.py", "--steps=8", f"--picture={tmp_path}/field.png")
    rows = [tuple(map(float, row)) for row in re.findall(r"loss (\S+) sharded, (\S+) dense", result.stdout)]
    assert len(rows) == 8, result.stderr
    assert all(ours == pytest.approx(dense, abs=2e-5) for ours, dense in rows) and rows[-1][0] < rows[0][0] / 2
    assert (tmp_path / "field.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("env", [DOUBLE, pytest.param(None, marks=SDK[0].marks)], ids=["double", "sdk"])
def test_poptorch_training(env):
    if env is None:
        pytest.importorskip("poptorch")
    result = python("examples/poptorch_training.py", "--replicas=4", env=env)
    rows = [tuple(map(float, row)) for row in re.findall(r"loss (\S+) on 4 replicas, (\S+) unsharded", result.stdout)]
    assert len(rows) == 6, result.stderr
    assert all(ours == pytest.approx(dense, abs=2e-5) for ours, dense in rows) and rows[-1][0] < rows[0][0] / 2


def test_poptorch_training_says_what_is_missing(tmp_path):
    (tmp_path / "poptorch.py").write_text("raise ImportError('no SDK is enabled')")
    result = python("examples/poptorch_training.py", env={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "needs poptorch" in result.stderr


def test_the_self_check():
    result = python("-m", "poptorch_shard", env={**DOUBLE, "CUDA_VISIBLE_DEVICES": ""})
    verdicts = dict(line.split()[:2] for line in result.stdout.splitlines()[3:])
    assert verdicts == {"simulator": "ok", "shm": "ok", "gloo": "ok", "nccl": "unusable", "ipu": "ok"}, result.stdout
    assert result.returncode == 0 and "one GPU for each replica" in result.stdout
