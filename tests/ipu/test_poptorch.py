"""Training and inference through PopTorch."""

import pytest
import torch
from harness import SDK, poptorch_for
from torch import nn
from torch.testing import assert_close
from toy_model import batch, build, plan, train_dense

import poptorch_shard as ps

NAMES = ("data", "tensor")
IPU_MESHES = [("double", (2, 2), NAMES), ("double", (3, 2), NAMES[::-1]), ("double", (1, 4), NAMES)]
IPU_MESHES += [("double", (2, 1), NAMES), pytest.param("sdk", (2, 2), NAMES, marks=SDK[0].marks)]


@pytest.mark.parametrize(("backend", "shape", "names"), IPU_MESHES)
def test_training_through_poptorch_matches_dense(tmp_path, backend, shape, names):
    """SGD, since Adam would hide a gradient of the wrong scale. Heads, features and vocabulary are uneven."""
    dense = build(dtype=torch.float32)
    reference = torch.optim.SGD(dense.parameters(), lr=0.1)
    with poptorch_for(backend) as (poptorch, options):
        mesh = ps.Mesh.from_shape(shape, names, "ipu")
        model = ps.parallelize(build(dtype=torch.float32), mesh, plan())
        optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1)
        step = ps.training_model(model, optimizer, mesh, accumulation_steps=2, options=options)
        forward = ps.inference_model(model, mesh, options=options)
        ps.save(model, tmp_path / "start")
        for index in range(3):
            assert_close(step(*batch(index)), train_dense(dense, reference, [index])[0])
            assert_close(forward(*batch(9)), dense(*batch(9)))
            optimizer.param_groups[0]["lr"] = reference.param_groups[0]["lr"] = 0.05
        assert_close(ps.full_state_dict(model), dense.state_dict())
        ps.load(model, tmp_path / "start")
        assert_close(step(*batch(0)), build(dtype=torch.float32)(*batch(0))[1])


class Padded(nn.Module):
    """The layers and options that the toy model lacks."""

    def __init__(self, mesh=None):
        super().__init__()
        self.mesh, self.norm = mesh, nn.LayerNorm(4)
        self.fused, self.down, self.head = nn.Linear(4, 9), nn.Linear(9, 4), nn.Linear(4, 7)

    def forward(self, x, target):
        logits = self.head(self.norm(self.down(self.fused(x).softmax(-1))))
        if self.mesh is None:
            return nn.functional.cross_entropy(logits.mT, target, label_smoothing=0.1, ignore_index=1)
        return ps.nn.cross_entropy(logits, target, self.mesh, vocab_size=7, label_smoothing=0.1, ignore_index=1)


@pytest.mark.parametrize("backend", ["double", pytest.param("sdk", marks=SDK[0].marks)])
def test_sections_sequences_and_the_split_loss_through_poptorch(backend):
    dense, x, target = Padded(), torch.randn(2, 8, 4), torch.arange(16).view(2, 8) % 7
    mesh = ps.Mesh([0, 1, 2, 3], device_type="ipu")
    model = Padded(mesh)
    model.load_state_dict(dense.state_dict())
    styles = {
        "fused": ps.nn.Column(sections=(5, 4), gather_output=True),
        "down": ps.nn.Row(input_is_sharded=False, sequence_dim=1),
        "norm": ps.nn.sum_gradients,
        "head": ps.nn.Vocab(gather_output=False, sequence_dim=1),
    }
    ps.parallelize(model, mesh, styles)
    assert model.fused.weight.shape == (4, 3, 4)
    with poptorch_for(backend) as (poptorch, options):
        loss = ps.training_model(model, poptorch.optim.SGD(model.parameters(), lr=1.0), mesh, options=options)(
            x, target
        )
        assert_close(loss, dense(x, target))
        dense(x, target).backward()
        assert_close(ps.full_state_dict(model), {name: p - p.grad for name, p in dense.named_parameters()})


def test_what_poptorch_cannot_do_is_refused_by_name(poptorch, tmp_path):
    mesh = ps.Mesh.from_shape((2, 2), NAMES, "ipu")
    model = ps.parallelize(build(dtype=torch.float32, dropout=0.1), mesh, plan())
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1)
    for call, words in [
        (lambda: model(*batch(0)), "device_type='ipu'.*ps.inference_model"),
        (lambda: ps.training_model(model, optimizer, mesh, max_grad_norm=1.0), "max_grad_norm is not supported"),
        (lambda: ps.training_model(model, optimizer, mesh)(*batch(0)), "calls dropout, whose random numbers"),
        (lambda: ps.inference_model(model, mesh)(*batch(0, 3)), "a batch of 3"),
        (lambda: ps.inference_model(model, mesh, options=poptorch.Options().replicationFactor(2)), "mesh has 4"),
        (lambda: ps.inference_model(build(), ps.Mesh([1, 0], device_type="ipu")), "ascending ranks"),
        (lambda: ps.inference_model(build(), ps.Mesh([0, 1]), options=poptorch.Options()), "with device_type='ipu'"),
        (lambda: ps.save(model, tmp_path / "file", optimizer), "leave out optimizer"),
    ]:
        with pytest.raises(ps.ShardError, match=words):
            call()


def test_parts_that_poptorch_cannot_weight(poptorch):
    mesh, (ids, labels) = ps.Mesh([0, 1], ("data",), "ipu"), batch(0)
    model = build(dtype=torch.float32)
    with pytest.raises(ps.ShardError, match="not supported on the IPU"):
        ps.inference_model(model, mesh, batch="local")
    step = ps.training_model(model, poptorch.optim.SGD(model.parameters(), lr=0.1), mesh)
    with pytest.raises(ps.ShardError, match="gives the parts equal weights"):
        step(ids, labels.masked_fill(torch.arange(20).view(4, 5) < 3, -100))
    assert step.grad_norm is None
