"""LoRA on the published SmolLM2, as the example runs it."""

import re

import pytest
import torch
from harness import ROOT, python

pytestmark = pytest.mark.models


def losses(folder, *flags):
    result = python("examples/finetune_lora.py", "--text", ROOT / "LICENSE", "--output", folder, *flags, timeout=400)
    assert result.returncode == 0, result.stderr
    (training,), (held_out,) = (
        re.findall(f"^{label}: (.*)", result.stdout, re.M) for label in ("losses", "held-out loss")
    )
    return [*map(float, training.split()), float(held_out)]


@pytest.mark.timeout(900)
def test_a_2x2_mesh_gives_plain_trainers_losses_and_an_adapter_for_plain_peft(tmp_path):
    import peft

    expected = losses(tmp_path / "plain", "--steps=5", "--plain")  # into the second epoch, past a short batch
    assert len(expected) == 6 and losses(tmp_path / "mesh", "--steps=5") == pytest.approx(expected, abs=2e-4)
    ids, results = torch.tensor([[504, 3197, 314, 2711]]), []
    for name in ("mesh", "plain"):
        model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)
        results.append(model(input_ids=ids, labels=ids).loss.item())
    assert results[0] == pytest.approx(results[1], abs=2e-3)
