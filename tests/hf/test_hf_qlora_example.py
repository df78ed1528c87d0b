"""QLoRA on the published SmolLM2, as the example runs it."""

import re

import pytest
from harness import python

pytestmark = pytest.mark.models


def losses(folder, *flags):
    result = python("examples/finetune_qlora.py", "--dtype=float32", "--output", folder, *flags, timeout=300)
    assert result.returncode == 0, result.stderr
    return list(map(float, re.findall(r"^step \d+: loss (.*)", result.stdout, re.M)))


@pytest.mark.timeout(600)
def test_two_replicas_give_plain_qloras_losses_and_three_resume(tmp_path):
    pytest.importorskip("bitsandbytes")
    expected = losses(tmp_path / "plain", "--steps=3", "--plain")
    own = losses(tmp_path / "ours", "--steps=2") + losses(tmp_path / "ours", "--steps=3", "--resume", "--replicas=3")
    assert len(expected) == 3 and own == pytest.approx(expected, abs=1e-3)
