"""diffusers' models shard with one line."""

import pytest
import torch
from harness import run
from own_models import noise, seeded
from torch.testing import assert_close

import poptorch_shard as ps

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.slow
LATENTS, TIMES = noise(2, 4, 8, 8), torch.tensor([3, 7])


def unet():
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    sizes = {"block_out_channels": (24, 48), "norm_num_groups": 6, "cross_attention_dim": 16, "attention_head_dim": 3}
    return diffusers.UNet2DConditionModel(sample_size=8, layers_per_block=1, **blocks, **sizes)


def dit():
    sizes = {"num_attention_heads": 6, "attention_head_dim": 8, "num_layers": 2, "num_embeds_ada_norm": 10}
    model = diffusers.DiTTransformer2DModel(sample_size=8, norm_num_groups=4, **sizes)
    for block in model.transformer_blocks:
        block.norm1.emb.class_embedder.dropout_prob = 0  # which draws labels to drop
    return model


def flux():
    sizes = {"num_attention_heads": 3, "attention_head_dim": 8, "joint_attention_dim": 16, "pooled_projection_dim": 8}
    return diffusers.FluxTransformer2DModel(1, 4, num_layers=1, num_single_layers=1, axes_dims_rope=(2, 2, 4), **sizes)


CASES = {
    "unet": (unet, (LATENTS, TIMES, noise(2, 5, 16)), 0.6),
    "dit": (dit, (LATENTS, TIMES, torch.tensor([1, 2])), 0.45),
    "flux": (flux, (noise(2, 6, 4), noise(2, 5, 16), noise(2, 8), TIMES, noise(6, 3).long(), noise(5, 3).long()), 0.45),
}


@pytest.mark.parametrize("name", CASES)
def test_training_matches_dense(name):
    make, inputs, _ = CASES[name]
    dense = seeded(make)
    ps.testing.assert_matches_dense(lambda: dense, inputs, 3, tolerance=1e-5, training=True, as_example=True)


@pytest.mark.parametrize("name", CASES)
def test_denoising_matches_dense_with_a_share_of_the_blocks(name):
    make, (sample, *rest), most = CASES[name]

    def body(group):
        model, x = seeded(make).eval(), sample
        if group:
            ps.parallelize(model, ps.Mesh([0, 1, 2]), example_inputs=(x, *rest))
            blocks = [p for key, p in model.named_parameters() if "block" in key]
            assert sum(ps.to_local(p).numel() for p in blocks) <= most * sum(p.numel() for p in blocks)
        with torch.no_grad():
            for _ in range(3):
                x = x - 0.3 * model(x, *rest).sample
        return x

    assert_close(run(body, 3), [body(None)] * 3, rtol=1e-4, atol=1e-4)
