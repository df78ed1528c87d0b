"""Steps and gradients on data x tensor meshes of hosts."""

import math

import pytest
import torch
from harness import run
from torch import nn
from torch.testing import assert_close
from toy_model import VOCABULARY, batch, build, plan, train_dense

import poptorch_shard as ps
from poptorch_shard.collectives import record
from poptorch_shard.parameters import agreement
from poptorch_shard.training import gradients

NAMES = ("data", "tensor")


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


@pytest.mark.parametrize(
    ("backend", "shape", "accumulation"),
    [
        ("simulator", (2, 3), 2),
        ("simulator", (1, 3), 4),
        ("simulator", (4, 1), 1),
        ("simulator", (1, 1), 1),
        ("shm", (2, 2), 1),
        ("gloo", (2, 2), 2),
        pytest.param("nccl", (1, 1), 2, marks=pytest.mark.gpu),
        pytest.param("simulator+cuda", (2, 2), 1, marks=pytest.mark.gpu),
    ],
)
def test_steps_and_inference_match_dense(backend, shape, accumulation):
    dense = build()
    expected = train_dense(dense, adam(dense), range(3), 0.5), dense.state_dict(), dense(*batch(9))

    def body(group):
        mesh = ps.Mesh.from_shape(shape, NAMES, "cuda" if "cuda" in backend or backend == "nccl" else None)
        model = ps.parallelize(build(seed=group.rank), mesh, plan())
        step = ps.training_model(model, adam(model), mesh, max_grad_norm=0.5, accumulation_steps=accumulation)
        losses = [step(batch(i)[0], labels=batch(i)[1]) for i in range(3)]
        ps.testing.assert_replicas_agree(model)
        outputs = ps.inference_model(model, mesh)(*batch(9))
        assert model.training and not outputs[0].requires_grad and not losses[0].requires_grad
        return losses, ps.full_state_dict(model), outputs

    count = shape[0] * shape[1]
    assert_close(run(body, count, backend=backend), [expected] * count, check_device=False)


def test_a_hand_written_loop_matches_dense(monkeypatch):
    monkeypatch.setattr(agreement, "BUCKET_BYTES", 600)
    dense = build()
    train_dense(dense, adam(dense), range(2), 0.5)

    def body(_):
        mesh = ps.Mesh([[3, 0], [1, 2]], NAMES[::-1])
        model = ps.parallelize(build(), mesh, plan())
        optimizer = adam(model)
        for step in range(2):
            optimizer.zero_grad()
            model(*(x.chunk(2)[mesh["data"].rank] for x in batch(step)))[1].backward()
            with record() as calls:
                ps.reduce_gradients(model)
            assert 1 < len(calls) < len(list(model.parameters()))
            ps.clip_grad_norm_(model, 0.5)
            optimizer.step()
        return ps.full_state_dict(model)

    assert_close(run(body, 4), [dense.state_dict()] * 4)


def test_the_norm_counts_replicated_gradients_once():
    def body(group):
        model = nn.ParameterDict({"split": nn.Parameter(torch.zeros(2)), "whole": nn.Parameter(torch.zeros(1))})
        ps.nn.shard_parameter(model, "split", ps.Mesh([0, 1]), ps.Shard(0))
        model["split"].grad, model["whole"].grad = torch.tensor([3.0, 4.0]), torch.tensor([12.0])
        return ps.clip_grad_norm_(model, 6.5).item(), model["split"].grad.to_local().item(), model["whole"].grad.item()

    assert run(body, 2) == [pytest.approx((13, 1.5, 6)), pytest.approx((13, 2, 6))]


def test_replicas_clip_alike_where_a_norms_rounding_depends_on_the_address(monkeypatch):
    """As on CUDA. Uneven shards put a replicated gradient at different places in the data axis's buckets."""

    def local_norm(x):
        return x.norm() * (1 + 1e-12 * (x.storage_offset() % 4))

    def body(_):
        mesh = ps.Mesh.from_shape((2, 3), NAMES)
        model = ps.parallelize(build(), mesh, plan())
        step = ps.training_model(model, adam(model), mesh, max_grad_norm=0.5)
        step(*batch(0))
        return step.grad_norm.item(), model.norm.bias.tolist(), model.norm.bias.grad.storage_offset() % 4

    monkeypatch.setattr(gradients, "local_norm", local_norm)
    norms, biases, offsets = zip(*run(body, 6))
    dense = build()
    dense(*batch(0))[1].backward()
    assert len(set(offsets)) > 1 and norms == norms[:1] * 6 and biases == biases[:1] * 6
    assert norms[0] == pytest.approx(nn.utils.clip_grad_norm_(dense.parameters(), 0.5).item(), rel=1e-10)


@pytest.mark.parametrize("backend", ["simulator", "shm", "gloo"])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_all_replicas_get_a_norm_that_overflowed_on_one(backend, value):
    def body(group):
        model = nn.ParameterDict({"split": nn.Parameter(torch.zeros(3)), "whole": nn.Parameter(torch.zeros(1))})
        ps.nn.shard_parameter(model, "split", ps.Mesh([0, 1, 2]), ps.Shard(0))
        model["split"].grad, model["whole"].grad = torch.ones(3), torch.tensor([value if group.rank == 1 else 1.0])
        return ps.clip_grad_norm_(model, 1.0)

    assert_close(run(body, 3, backend=backend), [torch.tensor(value)] * 3, equal_nan=True)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights, self.masks = nn.ParameterList(torch.randn(3, 1).unbind()), []

    def forward(self, which):
        self.masks.append(torch.rand(1).item())
        return {"loss": self.weights[which.item()].sum()}


def test_plain_data_parallelism_with_unused_parameters():
    def body(group):
        torch.manual_seed(group.rank)
        model, mesh = Branches(), ps.Mesh([0, 1], ("data",))
        step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.1), mesh, loss_weight=len)
        torch.manual_seed(0)
        step(torch.tensor([0, 1])), step(torch.tensor([0, 1]))
        ps.testing.assert_replicas_agree(model)
        return [p.grad if p.grad is None else p.grad.item() for p in model.parameters()], torch.rand(1), model.masks

    (grads, sample, masks), (_, other_sample, other_masks) = run(body, 2)
    assert grads == [0.5, 0.5, None] and sample == other_sample and len({*masks, *other_masks}) == 4


@pytest.mark.parametrize("backend", ["simulator", "shm", "gloo"])
def test_a_replica_that_swallows_a_failed_step_never_causes_a_wrong_sum(backend):
    def body(group):
        model, mesh, fail = nn.Linear(2, 1), ps.Mesh([0, 1], ("data",)), [group.rank == 1]
        step = ps.training_model(model, adam(model), mesh, loss_fn=lambda out: out.sum() * (1 // (not fail[0])))
        if group.rank == 1:
            with pytest.raises(ZeroDivisionError):
                step(torch.ones(2, 2))
            fail[0] = False
        step(torch.ones(2, 2))

    with pytest.raises((ps.ReplicaMismatchError, ps.ReplicaLostError), match="training step"):
        run(body, 2, backend=backend)


def test_training_goes_on_after_a_bad_batch_that_all_replicas_saw():
    def body(_):
        mesh = ps.Mesh.from_shape((2, 2), NAMES)
        model = ps.parallelize(build(), mesh, plan())
        step = ps.training_model(model, adam(model), mesh)
        with pytest.raises(ps.ShardError, match="the batch has no rows"):
            step(*batch(0, 0))
        with pytest.raises(ps.ShardError, match=r"one batch size.*args\[1\]"):
            step(batch(0, 2)[0], batch(0)[1])
        with pytest.raises(ps.ShardError, match="labels is a list as long as the batch"):
            step(batch(0)[0], labels=[1, 2, 3, 4])
        with pytest.raises(IndexError, match=f"token id {VOCABULARY}"):
            step(torch.full((4, 5), VOCABULARY), batch(0)[1])
        return step(*batch(0))

    assert_close(run(body, 4), [build()(*batch(0))[1]] * 4)


def test_bad_set_ups():
    class Lamb(torch.optim.SGD):
        def step(self):  # its own, since torch 2.0's compile strips the step hooks of the built-in optimizers
            super().step()

    def body(group):
        mesh, model = ps.Mesh.from_shape((2, 2), ("batch", "tensor")), build()
        early = Lamb(model.parameters(), lr=0.1)
        ps.parallelize(model, mesh, plan())
        for call, words in [
            (lambda: ps.training_model(model, early, mesh), "embed.weight as it was.*after ps.parallelize"),
            (early.step, "after ps.parallelize"),
            (lambda: ps.training_model(model, adam(build()), mesh), "not the model's"),
            (lambda: ps.training_model(model, adam(model), mesh), "no axis 'data'.*data_axis="),
            (lambda: ps.training_model(model, adam(model), mesh, data_axis="tensor"), "sharded over the data axis"),
            (lambda: ps.training_model(model, adam(model), mesh, accumulation_steps=0), "at least 1"),
            (lambda: ps.training_model(model, adam(model), mesh, max_grad_norm=-1), "positive number"),
            (lambda: ps.clip_grad_norm_(model.parameters(), 1), "takes the model"),
            (lambda: ps.reduce_gradients(build()), "pass mesh="),
        ]:
            with pytest.raises(ps.ShardError, match=words):
                call()
        step = ps.training_model(model, adam(model), mesh, data_axis="batch", loss_fn=lambda out: out[0])
        with pytest.raises(ps.ShardError, match=r"one element, got a tensor of shape \(2, 5, 11\)"):
            step(*batch(0))

    run(body, 4)


@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.SGD])
@pytest.mark.parametrize("rows", [5, 2])
def test_sparse_gradients_give_the_dense_update(kind, rows):
    ids = torch.tensor([[1, 4], [4, 4], [0, 1], [6, 2], [1, 1]])[:rows]

    def train(_, step_of):
        model = nn.Embedding(8, 3, sparse=True, dtype=torch.float64)
        step = step_of(model, kind(list(model.parameters()), lr=0.1))
        return [step(ids), step(ids.flip(0) + 1)], model.weight.detach()

    def ours(model, optimizer):
        return ps.training_model(model, optimizer, ps.Mesh([0, 1, 2], ("data",)), loss_fn=lambda y: y.square().mean())

    def plain(model, optimizer):
        def step(ids):
            optimizer.zero_grad()
            (loss := model(ids).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        return step

    assert_close(run(train, 3, ours), run(train, 1, plain) * 3)


def test_optimizers_that_cannot_run_are_refused_by_name():
    def body(_):
        mesh = ps.Mesh([0, 1, 2])
        model = ps.parallelize(nn.Sequential(nn.Linear(4, 2)), mesh, {"0": ps.nn.Column(gather_output=True)})
        with pytest.raises(ps.ShardError, match="LBFGS needs a closure"):
            ps.training_model(model, torch.optim.LBFGS(model.parameters()), mesh)

    run(body, 3)


def test_a_loss_fn_that_holds_the_whole_batchs_targets_is_named():
    model, x, targets = nn.Linear(3, 4), torch.ones(6, 3), torch.zeros(6, dtype=torch.long)

    def loss_fn(output):
        return nn.functional.cross_entropy(output, targets)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = ps.training_model(model, optimizer, ps.Mesh([0]), loss_fn=loss_fn, accumulation_steps=2)
    with pytest.raises(ps.ShardError, match=r"^loss_fn runs on the whole batch.*batch_size \(3\).*output of one part"):
        step(x)
