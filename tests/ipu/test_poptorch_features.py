"""The rows of the table in docs/ipu.md that no other file tests: each works through PopTorch, or is refused by name."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from toy_model import batch, build, plan, train_dense

import poptorch_shard as ps
from poptorch_shard.collectives.compat import CAN_COMPILE

MESH = ps.Mesh.from_shape((2, 3), ("data", "tensor"), "ipu")


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def assert_trains_as(dense, model, *args, mesh=MESH, **kwargs):
    """One step of each, whose loss is the output's or its last item."""
    output = dense(*args, **kwargs)
    loss = output[-1] if isinstance(output, tuple) else getattr(output, "loss", output)
    assert_close(ps.training_model(model, sgd(model), mesh)(*args, **kwargs), loss)
    dense.zero_grad()
    loss.backward()
    sgd(dense).step()
    assert_close(ps.full_state_dict(model), dense.state_dict())


@pytest.mark.parametrize("fill", ["load", "materialize"])
def test_a_meta_model_is_filled_and_trained(poptorch, tmp_path, fill):
    with torch.device("meta"):
        model = build(dtype=torch.float32)
    ps.parallelize(model, MESH, plan())
    with pytest.raises(ps.ShardError, match="meta device.*ps.load"):
        ps.inference_model(model, MESH)(*batch(0))
    dense = build(dtype=torch.float32)
    if fill == "load":
        ps.save(dense, tmp_path / "file")
        ps.load(model, tmp_path / "file")
    else:
        ps.materialize(model, "reset_parameters")
        dense.load_state_dict(ps.full_state_dict(model))
    assert_trains_as(dense, model, *batch(0))


def test_a_file_of_the_trainable_weights_and_a_state_dict(poptorch, tmp_path):
    dense, model = build(dtype=torch.float32), ps.parallelize(build(dtype=torch.float32), MESH, plan())
    for each in (dense, model):
        each.attention.requires_grad_(False)
    step = ps.training_model(model, sgd(model), MESH)
    assert_close(step(*batch(0)), train_dense(dense, sgd(dense), [0])[0])
    ps.save(model, tmp_path / "file", trainable_only=True)
    (from_file := build(dtype=torch.float32)).attention.requires_grad_(False)
    ps.load(from_file, tmp_path / "file")
    assert_close(from_file.state_dict(), dense.state_dict())
    assert_close(step(*batch(1)), train_dense(dense, sgd(dense), [1])[0])
    copied = ps.parallelize(build(1, torch.float32), MESH, plan())
    copied.load_state_dict(model.state_dict())
    assert_close(ps.full_state_dict(copied), dense.state_dict())


class Block(nn.Module):
    """Column layers that share their input, a side branch, and a loss that needs no logits."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down, self.head = nn.Linear(4, 7), nn.Linear(4, 7), nn.Linear(7, 5), nn.Linear(5, 8)

    def forward(self, x, target):
        hidden = F.silu(self.gate(x)) * self.up(x)
        with ps.nn.shared_random():
            side = x.mean(-1, keepdim=True)
        y = self.down(hidden) + side
        if not isinstance(self.head, ps.nn.ColumnParallelLinear):
            return F.cross_entropy(self.head(y).mT, target)
        return ps.nn.linear_cross_entropy(
            y, self.head.weight, target, MESH["tensor"], vocab_size=8, bias=self.head.bias
        )


@pytest.mark.parametrize("options", [{}, {"num_chunks": 2}], ids=str)
def test_sibling_layers_chunks_and_the_loss_without_logits(poptorch, options):
    column, dense = ps.nn.Column(**options), Block()
    styles = {"gate": column, "up": column, "down": ps.nn.Row(**options), "head": ps.nn.Vocab(gather_output=False)}
    model = ps.parallelize(copy.deepcopy(dense), MESH, styles)
    assert_trains_as(dense, model, torch.randn(4, 3, 4), torch.randint(8, (4, 3)))


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["whole", "LoRA"])
def test_a_pretrained_model_is_loaded_trained_and_saved(poptorch, tmp_path, lora):
    from hf_models import IDS, Causal, tiny  # which skips without transformers

    (dense := tiny("llama")).save_pretrained(tmp_path / "in")
    if lora:
        from lora_models import config, peft

        (dense := peft.get_peft_model(dense, config(["q_proj", "down_proj"]))).save_pretrained(tmp_path / "adapter")
    model = ps.hf.from_pretrained(Causal, tmp_path / "in", MESH, adapter=tmp_path / "adapter" if lora else None)
    for ours, theirs in zip(model.parameters(), dense.parameters()):
        ours.requires_grad_(theirs.requires_grad)
    output = ps.inference_model(model, MESH)(IDS)
    assert_close((output.logits, output.past_key_values), (dense(IDS).logits, None))
    step = ps.training_model(model, sgd(model), MESH)
    assert_close(step(input_ids=IDS, labels=IDS), loss := dense(IDS, labels=IDS).loss)
    loss.backward()
    sgd(dense).step()
    ps.hf.save_pretrained(model, tmp_path / "out")
    saved = Causal.from_pretrained(tmp_path / ("in" if lora else "out"))
    saved = peft.PeftModel.from_pretrained(saved, tmp_path / "out") if lora else saved
    assert_close(saved.state_dict(), dense.state_dict())
    with pytest.raises(ps.ShardError, match="device_type='ipu'.*ps.inference_model"):
        model.generate(IDS, max_new_tokens=1)


def test_what_needs_running_replicas_or_a_backward_of_ours_is_refused(poptorch):
    model = ps.parallelize(build(dtype=torch.float32), MESH, plan())
    long = ps.Mesh([0, 1], ("context",), "ipu")

    class Attends(nn.Module):
        def forward(self, x):
            return ps.nn.ring_attention(x, x, x, 2)

    for call, words in [
        (lambda: ps.inference_model(Attends(), long)(torch.ones(1, 1, 2, 2)), "ring_attention does not run on the IPU"),
        (lambda: ps.inference_model(build(), long, context_axis="context"), "context_axis is not supported on the IPU"),
        (
            lambda: ps.training_model(m := build(), sgd(m), long, context_axis="context"),
            "context_axis is not supported",
        ),
        (lambda: ps.reduce_gradients(model, weight=2), "device_type='ipu'.*ps.inference_model"),
        (lambda: ps.clip_grad_norm_(model, 1.0), "device_type='ipu'.*ps.inference_model"),
        (lambda: ps.testing.assert_replicas_agree(model), "device_type='ipu'.*ps.inference_model"),
        (
            lambda: ps.testing.assert_matches_dense(build, batch(0), 2, plan(), backend="ipu"),
            "IPU replicas are started",
        ),
        (MESH.to_device_mesh, "does not run on the IPU.*ps.inference_model"),
    ]:
        with pytest.raises(ps.ShardError, match=words):
            call()


@pytest.mark.parametrize("how", ["whole", "part", *["in place"] * CAN_COMPILE])
def test_a_compiled_model_is_refused(poptorch, how):
    model = ps.parallelize(build(dtype=torch.float32), MESH, plan())
    if how == "in place":
        model.mlp.compile(backend="eager")
    elif how == "part":
        model.norm = torch.compile(model.norm, backend="eager")
    with pytest.raises(ps.ShardError, match="torch.compile is not supported on the IPU"):
        ps.inference_model(torch.compile(model, backend="eager") if how == "whole" else model, MESH)
