"""Steps on a model whose data axis also splits its state, through torch's `fully_shard`."""

import pytest
import torch
from harness import run
from torch.testing import assert_close
from toy_model import batch, build, plan

import poptorch_shard as ps

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="fully_shard on CPUs needs a recent torch")
NAMES = ("data", "tensor")


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def padded(step, rows):
    ids, labels = batch(step, rows)
    return ids, labels.masked_fill(torch.arange(5) >= torch.tensor([[5], [1], [0], [3], [4]])[:rows], -100)


def fully_sharded(mesh, parts="all", axis="data"):
    from torch.distributed.fsdp import fully_shard

    model = ps.parallelize(build(), mesh, plan()) if mesh.size("tensor") > 1 else build()
    for module in (model.attention, model.mlp[0], model)[: 3 if parts == "all" else 2]:
        fully_shard(module, mesh=mesh.to_device_mesh()[axis])
    return model


def dense_run(sizes):
    model, results = build(), []
    optimizer = adam(model)
    for index, rows in enumerate(sizes):
        optimizer.zero_grad()
        (loss := model(*padded(index, rows))[1]).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        results.append((loss.detach(), norm, [x.detach() for x in model(*padded(9, rows))]))
    return results


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "parts", "steps"), [((2, 2), "all", 2), ((2, 2), "some", 1), ((3, 1), "all", 1)])
def test_steps_match_dense(shape, parts, steps):
    sizes = [5, 1, 4, 3]  # with empty parts, and one that has no label

    def body(_):
        mesh = ps.Mesh.from_shape(shape, NAMES)
        model = fully_sharded(mesh, parts)
        step = ps.training_model(model, adam(model), mesh, max_grad_norm=0.5, accumulation_steps=steps)
        forward = ps.inference_model(model, mesh)
        results = [(step(*padded(i, n)), step.grad_norm, list(forward(*padded(9, n)))) for i, n in enumerate(sizes)]
        ps.testing.assert_replicas_agree(model)
        return results

    count = shape[0] * shape[1]
    assert_close(run(body, count, backend="gloo"), [dense_run(sizes)] * count)


def test_a_loop_of_your_own_and_what_is_refused():
    dense = build()
    dense(*batch(0))[1].backward()
    expected = torch.nn.utils.clip_grad_norm_(dense.parameters(), 0.5)

    def body(_):
        mesh = ps.Mesh.from_shape((2, 2), NAMES)
        model = fully_sharded(mesh, "some")
        model(*(x.chunk(2)[mesh["data"].rank] for x in batch(0)))[1].backward()
        with pytest.raises(ps.ShardError, match=r"the weights \[1.0, 2.0\] come too late"):
            ps.reduce_gradients(model, weight=1 + mesh["data"].rank)
        with pytest.raises(ps.ShardError, match="not the data axis None"):
            ps.inference_model(model, mesh, data_axis=None)
        ps.reduce_gradients(model)
        return ps.clip_grad_norm_(model, 0.5), ps.clip_grad_norm_(model, 9).item()

    for norm, clipped in run(body, 4, backend="gloo"):
        assert_close(norm, expected)
        assert clipped == pytest.approx(0.5, rel=1e-5)


@pytest.mark.slow
def test_a_causal_models_head_can_be_a_unit_of_its_own():
    pytest.importorskip("transformers")
    ids = torch.randint(20, (4, 5))

    def make():
        from hf_models import tiny

        torch.manual_seed(0)
        return tiny("llama", tie_word_embeddings=False).train()

    def body(_):
        from torch.distributed.fsdp import fully_shard

        mesh = ps.Mesh.from_shape((2, 2), NAMES)
        model = ps.parallelize(make(), mesh)
        for module in (model.lm_head, model):
            fully_shard(module, mesh=mesh.to_device_mesh()["data"])
        step = ps.training_model(model, adam(model), mesh)
        return [step(ids, labels=ids) for _ in range(3)]

    dense, expected = make(), []
    optimizer = adam(dense)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := dense(ids, labels=ids).loss).backward()
        optimizer.step()
        expected.append(loss.detach())
    assert_close(run(body, 4, backend="gloo"), [expected] * 4)
