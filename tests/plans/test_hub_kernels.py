"""transformers swaps in kernels from the hub. The other tests turn that off, so this one has a process of its own."""

import os
import subprocess
import sys

import pytest
import torch
from harness import ROOT
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps


class Kernel(nn.Module):
    """An activation that the analysis has no rule for, as it has none for a compiled kernel."""

    def forward(self, input):
        return Opaque.apply(input * input.sigmoid())


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Repository:
    def load(self):
        return Kernel


def main(folder, device):
    import kernels
    from hf_models import IDS, Causal, tiny

    dense = tiny("llama").eval()
    dense.save_pretrained(folder)
    plan, expected = ps.find_plan(dense), dense(IDS).logits

    def load(_):
        model = ps.hf.from_pretrained(Causal, folder, ps.Mesh.from_shape((-1,), device_type=device))
        return model.train()(IDS.to(device)).logits.cpu()

    assert_close(ps.run_replicas(load, 2), [expected] * 2, rtol=1e-4, atol=1e-4)

    def with_kernels(model):
        with kernels.use_kernel_mapping({"SiLU": {device: Repository()}}, inherit_mapping=False):
            kernels.kernelize(model.to(device), mode=kernels.Mode.TRAINING, device=device)
        return model

    assert with_kernels(dense).model.layers[0].mlp.act_fn.forward.__func__ is Kernel.forward
    assert ps.find_plan(dense) == plan
    traced = ps.find_plan(nn.Sequential(dense.model.layers[0].mlp), torch.ones(2, dense.config.hidden_size).to(device))
    assert traced["0.down_proj"] == ps.nn.Row()

    def shard(_):
        model = with_kernels(Causal.from_pretrained(folder, use_kernels=False))
        return ps.parallelize(model, ps.Mesh.from_shape((-1,)))(IDS.to(device)).logits.cpu()

    assert_close(ps.run_replicas(shard, 2), [expected] * 2, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_loads_offline_and_kernels_do_not_change_its_plan(tmp_path, device):
    pytest.importorskip("kernels")
    path = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT), str(ROOT / "tests")])
    settings = {**os.environ, "USE_HUB_KERNELS": "YES", "HF_HUB_OFFLINE": "1", "PYTHONPATH": path}
    subprocess.run([sys.executable, __file__, str(tmp_path), device], env=settings, check=True, timeout=300)


if __name__ == "__main__":
    main(*sys.argv[1:])
