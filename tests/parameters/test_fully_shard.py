"""Steps on a model whose data axis also splits its state, through `ps.fully_shard`."""

import io
import os

import pytest
import torch
from harness import run
from torch import nn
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
    model = ps.parallelize(build(), mesh, plan()) if mesh.size("tensor") > 1 else build()
    for module in (model.attention, model.mlp[0], model)[: 3 if parts == "all" else 2]:
        ps.fully_shard(module, mesh, axis=axis)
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
        mesh = ps.Mesh.from_shape((2, 2), NAMES)
        model = ps.parallelize(make(), mesh)
        for module in (model.lm_head, model):
            ps.fully_shard(module, mesh)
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


@pytest.mark.slow
def test_a_weight_that_is_split_both_ways_never_passes_for_the_whole():
    def body(_):
        mesh = ps.Mesh.from_shape((2, 2), NAMES)
        model, seen = fully_sharded(mesh), []
        model.mlp[1].register_forward_hook(lambda *_: seen.append(model.mlp[3].weight.norm()))  # while it is gathered
        (model(*batch(0))[1] + seen[0]).backward()
        weight = model.mlp[3].weight
        for call in (
            weight.norm,
            lambda: weight.T,
            lambda: weight + torch.ones(6, 7),
            lambda: torch.nn.init.normal_(weight),
            lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0),
            torch.optim.Adafactor(model.parameters()).step,
        ):
            with pytest.raises(ps.ShardError, match="weight, which is split over the tensor axis and again"):
                call()
        shapes = [parameter.shape for parameter in model.parameters()]
        return shapes, seen[0].detach(), (2 * weight).detach().full_tensor(), weight.grad.full_tensor()

    weight = (dense := build()).mlp[3].weight
    (dense(*batch(0))[1] + weight.norm()).backward()
    expected = [parameter.shape for parameter in dense.parameters()], weight.norm(), 2 * weight, weight.grad
    assert_close(run(body, 4, backend="gloo"), [expected] * 4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_each_replica_resumes_from_its_own_dicts(options):
    def step(model, optimizer, index):
        optimizer.zero_grad()
        model(*batch(index))[1].backward()
        optimizer.step()

    def body(_):
        models = [fully_sharded(ps.Mesh.from_shape((2, 2), NAMES)) for _ in range(2)]
        first, second = (torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-4, **options) for each in models)
        step(models[0], first, 0)
        torch.save([models[0].state_dict(), first.state_dict()], file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert type(weights["head.weight"]).__name__ == "DTensor"  # as earlier releases wrote it
        assert weights["head.weight"].shape[0] in (5, 6) and weights["head.weight"]._local_tensor.poptorch_shard
        models[1].load_state_dict(weights), second.load_state_dict(state)
        step(models[1], second, 1)
        return ps.full_state_dict(models[1])

    optimizer = adam(dense := build())
    for index in range(2):
        step(dense, optimizer, index)
    assert_close(run(body, 4, backend="gloo"), [dense.state_dict()] * 4)


@pytest.mark.slow
def test_a_penalty_through_full_tensor_and_the_files_of_other_data_replicas():
    def gradient(model, dense):
        weight = model.mlp[0].weight
        (model(*batch(0, 4))[1] + dense(weight).square().sum()).backward()
        return dense(weight.grad).detach()

    def body(group):
        mesh = ps.Mesh.from_shape((2, 2), NAMES)
        model, file = fully_sharded(mesh), io.BytesIO()
        assert_close(gradient(model, lambda x: x.full_tensor()), gradient(build(), lambda x: x))
        weight = model.mlp[0].weight
        assert type(ps.to_local(weight)) is torch.Tensor and ps.to_local(weight).numel() < weight.numel() / 2
        torch.save(model.state_dict(), file)
        files = [None] * 4
        torch.distributed.all_gather_object(files, file.getvalue())
        with pytest.raises(ps.ShardError, match="is fully_shard's part . of 2 along dim 0, but this replica needs"):
            model.load_state_dict(torch.load(io.BytesIO(files[group.rank ^ 2]), weights_only=False))

    def save_on_one_data_replica(_):
        mesh = ps.Mesh.from_shape((2, 2), NAMES)
        state = fully_sharded(mesh).state_dict()
        if mesh["data"].rank == 0:
            torch.save(state, io.BytesIO())

    run(body, 4, backend="gloo")
    with pytest.raises(ps.ShardError, match="torch.save.*needs all replicas that hold a part of"):
        ps.run_replicas(save_on_one_data_replica, 4, backend="shm", timeout=30)


class Experts(nn.Module):
    """A row goes to the expert that its first feature names. The last expert gets none."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.entry, self.experts = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        hidden = self.entry(x)
        return torch.stack([self.experts[int(row[0])](each) for row, each in zip(x, hidden)]).square().mean()


def routed(*choices):
    rest = torch.randn(len(choices), 3, generator=torch.Generator().manual_seed(1))
    return torch.cat([torch.tensor(choices)[:, None], rest], 1)


def own_loop(model, batches, make_optimizer=adam):
    optimizer = make_optimizer(model)
    for x in batches:
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()
    return ps.full_state_dict(model)


@pytest.mark.parametrize("way", ["step", "own loop", "torch's own call"])
def test_data_replicas_may_use_different_parameters(way):
    batches = [routed(0, 0, 1, 1, 2, 2), routed(1, 1, 1, 1, 0, 1)]

    def body(group):
        mesh, model = ps.Mesh([0, 1, 2], ("data",)), Experts()
        if way == "torch's own call":
            from torch.distributed.fsdp import fully_shard

            fully_shard(model, mesh=mesh.to_device_mesh())
        else:
            ps.fully_shard(model, mesh)
        if way == "own loop":
            return own_loop(model, [x.chunk(3)[group.rank] for x in batches])
        step = ps.training_model(model, adam(model), mesh, loss_weight=len)
        for x in batches:
            step(x)
        return ps.full_state_dict(model)

    assert_close(run(body, 3, backend="gloo"), [own_loop(Experts(), batches)] * 3)


@pytest.mark.slow
def test_a_unit_that_only_some_replicas_run_is_refused():
    def body(group):
        mesh, model = ps.Mesh([0, 1], ("data",)), Experts()
        for module in (*model.experts, model):
            ps.fully_shard(module, mesh)
        model(routed(group.rank))

    with pytest.raises(ps.ShardError, match=r"only some replicas reached.*Linear.*a module around it"):
        ps.run_replicas(body, 2, backend="shm", timeout=30)


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))


def test_accumulation_under_autocast():
    x = torch.randn(8, 4)

    def update(group, is_split):
        mesh, model = ps.Mesh([0, 1], ("data",)), blocks()
        for module in (*model, model) if is_split else ():
            ps.fully_shard(module, mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        step = ps.training_model(model, optimizer, mesh, loss_fn=torch.mean, accumulation_steps=2, loss_weight=len)
        with torch.autocast("cpu", torch.bfloat16):
            step(x)
        return ps.full_state_dict(model)

    assert_close(run(update, 2, True, backend="gloo"), run(update, 2, False, backend="gloo"))


def test_a_change_after_a_direct_call_lasts():
    x = torch.randn(3, 4)

    @torch.no_grad()
    def changed(model):
        model(x)
        for parameter in model.parameters():
            parameter.mul_(2)
        return ps.full_state_dict(model), model(x)

    def body(_):
        return changed(ps.fully_shard(blocks(), ps.Mesh([0, 1], ("data",))))

    assert_close(run(body, 2, backend="gloo"), [changed(blocks())] * 2)


@pytest.mark.parametrize("units", ["layers", "model"])
def test_an_empty_shard(units):
    x = torch.randn(6, 4)

    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 5))

    def train(model, x):
        optimizer = adam(model)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            ps.clip_grad_norm_(model, 0.1)
            optimizer.step()
        return ps.full_state_dict(model)

    def body(_):
        mesh = ps.Mesh.from_shape((2, 2), NAMES)
        model = ps.parallelize(make(), mesh, {"0": ps.nn.Column(unit=3), "2": ps.nn.Row(unit=3)})
        for module in (model[0], model[2], model)[-1 if units == "model" else 0 :]:
            ps.fully_shard(module, mesh)
        return train(model, x.chunk(2)[mesh["data"].rank])

    assert_close(run(body, 4, backend="gloo"), [train(make(), x)] * 4)


def test_assigning_to_data_sets_a_weight():
    new = torch.randn_like(build().mlp[0].weight), torch.randn_like(build().norm.weight)

    def changed(model):
        model(*batch(0))
        model.mlp[0].weight.data, model.norm.weight.data = new
        for weight in (model.mlp[0].weight, model.norm.weight):
            weight.data = weight.data * 2
            weight.data += 1
        return model(*batch(0))[1].detach()

    actual = run(lambda _: changed(fully_sharded(ps.Mesh.from_shape((2, 2), NAMES))), 4, backend="gloo")
    assert_close(actual, [changed(build())] * 4)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_equal_meshes_share_their_process_groups():
    def body(_):
        ps.full_state_dict(fully_sharded(ps.Mesh.from_shape((2, 2), NAMES)))
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    first, _, last = (run(body, 4, backend="gloo") for _ in range(3))
    assert last == first
