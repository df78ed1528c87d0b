"""A checkpoint does not depend on where torch's `checkpoint_wrapper` is."""

import pytest
import torch
from harness import run
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.checkpoint import optimizers

PLAN = {"0.0": ps.nn.Column(), "1": ps.nn.Row()}


def make(wrapped, sharded=False, device="cpu"):
    with torch.device(device):
        model = nn.Sequential(nn.Sequential(nn.Linear(4, 7)), nn.Linear(7, 2))
    if sharded:
        ps.parallelize(model, ps.Mesh([0, 1, 2]), PLAN)
    if wrapped:
        model[0] = checkpoint_wrapper(model[0])
    return model


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(8.0).view(2, 4).requires_grad_()).square().sum().backward()
    optimizer.step()
    return ps.full_state_dict(model)


@pytest.mark.parametrize("saved", ["plain", "wrapped", "with the wrapper's names"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_optimizer_state_loads_with_and_without_it(tmp_path, monkeypatch, saved, wrapped):
    dense = make(saved != "plain")
    optimizer = torch.optim.AdamW(dense.parameters(), 0.1)
    step(dense, optimizer)
    with monkeypatch.context() as patch:
        if saved == "with the wrapper's names":  # as release 0.1.0 wrote them
            patch.setattr(optimizers, "plain_name", str)
        ps.save(dense, tmp_path / "file", optimizer)
    assert (b"wrapped_module" in (tmp_path / "file").read_bytes()) == (saved == "with the wrapper's names")

    def body(_):
        model = make(wrapped, sharded=True)
        optimizer = torch.optim.AdamW(model.parameters())
        ps.load(model, tmp_path / "file", optimizer)
        return step(model, optimizer)

    assert_close(run(body, 3), [step(dense, optimizer)] * 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrapped", [False, True])
def test_frozen_weights_that_have_no_values_yet_stay_on_meta_without_a_warning(tmp_path, wrapped):
    dense = make(False)
    dense[0].requires_grad_(False)
    ps.save(dense, tmp_path / "file", trainable_only=True)

    def body(_):
        model = make(wrapped, sharded=True, device="meta")
        model[0].requires_grad_(False)
        ps.load(model, tmp_path / "file")
        return [p.is_meta for p in model.parameters()]

    assert run(body, 3) == [[True, True, False, False]] * 3
