"""torch's data parallelism is refused over a tensor axis, and gives dense results over a data axis."""

import copy

import pytest
import torch
import torch.distributed as dist
from harness import run, torchrun
from mixed_model import dense, inputs, loss_of, sharded, stepped
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import poptorch_shard as ps

has_fsdp = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs fully_shard")


def test_ddp_over_the_tensor_axis_raises_before_it_overwrites_a_shard():
    def body(group):
        model, own = sharded(), nn.PReLU(6)
        ps.nn.shard_parameter(own, "weight", group, ps.Shard(0))
        by_hand = ps.nn.RowParallelLinear(6, 2, replication_factor=group)
        for module in (model, nn.Sequential(copy.deepcopy(model)), own, by_hand):
            with pytest.raises(
                ps.ShardError,
                match="spans replicas 0, 1, 2, .*weight.*ps.hf.Trainer, .* or ps.training_model.*data axis",
            ):
                DistributedDataParallel(module)
        with pytest.raises(ps.ShardError, match="call ps.parallelize first"):
            ps.parallelize(DistributedDataParallel(dense()), ps.Mesh([0, 1, 2]), {"module.down": ps.nn.Row()})
        return model(inputs())

    assert_close(run(body, 3, backend="gloo"), [dense()(inputs())] * 3)


@pytest.mark.slow
def test_ddp_over_the_data_axis_gives_the_dense_update():
    def body(group):
        mesh = ps.Mesh.from_shape((2, 2), ("data", "tensor"))
        model = sharded(0, mesh)
        columns, diagonals = ([dist.new_group(r) for r in ranks] for ranks in ([[0, 2], [1, 3]], [[0, 3], [1, 2]]))
        for wrong in (None, diagonals[group.rank in (1, 2)]):
            with pytest.raises(ps.ShardError, match="different shards"):
                DistributedDataParallel(model, process_group=wrong)
        wrapped = DistributedDataParallel(model, process_group=columns[group.rank % 2])
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(wrapped(inputs().chunk(2)[mesh["data"].rank])).backward()
            optimizer.step()
        wrapped.load_state_dict(wrapped.state_dict())
        return ps.full_state_dict(model)

    stepped(expected := dense(), stepped(expected))
    assert_close(run(body, 4, backend="gloo"), [expected.state_dict()] * 4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="DataParallel would move the model")
def test_data_parallel_is_refused_with_several_devices():
    def body(_):
        wrapped = nn.DataParallel(sharded())
        assert_close(wrapped(inputs()), expected)
        wrapped.device_ids = [0, 1]
        with pytest.raises(ps.ShardError, match=r"DataParallel would run .* on the devices \[0, 1\]"):
            wrapped(inputs())

    expected = dense()(inputs())
    run(body, 2)


@has_fsdp
@pytest.mark.slow
def test_fully_shard_is_refused_over_the_tensor_axis_and_right_over_the_data_axis(tmp_path):
    def body(group):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import fully_shard

        def make(seed):
            torch.manual_seed(seed)
            return nn.Sequential(nn.Linear(3, 8), nn.PReLU(), nn.Linear(8, 5)).double()

        def split(seed, axis):
            plan = {"0": ps.nn.Column(), "1": ps.nn.sum_gradients, "2": ps.nn.Row()}
            return ps.fully_shard(ps.parallelize(make(seed), mesh, plan), mesh, axis=axis)

        mesh, x = ps.Mesh.from_shape((2, 2), ("data", "tensor")), torch.linspace(-2, 3, 12).view(4, 3).double()
        with pytest.raises(ps.ShardError, match="fully_shard spans"):
            split(0, "tensor")
        with pytest.raises(ps.ShardError, match="torch's fully_shard would undo the split of 0.weight.*ps.fully_shard"):
            fully_shard(ps.parallelize(make(0), mesh, {"0": ps.nn.Column()}), mesh=mesh.to_device_mesh()["data"])
        model, other, expected = split(0, "data"), split(1, "data"), make(0)
        for each, rows in ((model, x.chunk(2)[mesh["data"].rank]), (expected, x)):
            each(rows).square().mean().backward()
            (optimizer := torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9)).step()
            optimizer.load_state_dict(optimizer.state_dict())
        torch.save(model.state_dict(), tmp_path / f"{group.rank}")
        dist.barrier()
        with pytest.raises(ps.ShardError, match="position"):
            other.load_state_dict(torch.load(tmp_path / f"{group.rank ^ 1}"))
        other.load_state_dict(torch.load(tmp_path / f"{group.rank}"))
        other.load_state_dict(copy.deepcopy(model.state_dict()))
        assert_close(other(x), expected(x))
        assert model.state_dict()["0.weight"].full_tensor().shape == (8, 3)
        with pytest.raises(dcp.CheckpointException, match="split over the tensor axis and again"):
            dcp.save(model.state_dict(), checkpoint_id=tmp_path / "folder")

    run(body, 4, backend="gloo")


TRAINER = """
import sys, torch, transformers, poptorch_shard as ps

arguments = transformers.TrainingArguments(sys.argv[1], use_cpu=True, ddp_backend="gloo", max_steps=1, report_to=[])
config = transformers.GPT2Config(vocab_size=11, n_embd=12, n_head=3, n_layer=1, n_positions=8)
model = ps.parallelize(transformers.GPT2LMHeadModel(config), ps.Mesh([0, 1]))
before = ps.full_state_dict(model)
rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 16
try:
    transformers.Trainer(model=model, args=arguments, train_dataset=rows).train()
except ps.ShardError as error:
    torch.testing.assert_close(ps.full_state_dict(model), before, rtol=0, atol=0)
    print(error)
"""


@pytest.mark.slow
def test_transformers_trainer_under_torchrun(tmp_path):
    pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    (tmp_path / "script.py").write_text(TRAINER)
    done = torchrun(2, tmp_path / "script.py", tmp_path)
    assert done.returncode == 0 and done.stdout.count("DistributedDataParallel spans replicas 0, 1") == 2, done.stderr
    assert "ps.hf.Trainer" in done.stdout


def test_accelerate_that_sees_no_other_replica_clips_as_for_the_dense_model():
    accelerate = pytest.importorskip("accelerate")

    def trained(group):
        accelerator, model = accelerate.Accelerator(cpu=True), dense() if group is None else sharded()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        accelerator.backward(loss_of(model(inputs())))
        norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return norm, ps.full_state_dict(model)

    assert_close(run(trained, 3), [trained(None)] * 3)


@has_fsdp
@pytest.mark.slow
def test_fully_shard_at_the_wrong_time_is_named():
    def body(_):
        mesh, plan = ps.Mesh.from_shape((2, 1), ("data", "tensor")), {"0": ps.nn.Column()}
        early, model = (nn.Sequential(nn.Linear(3, 8)) for _ in range(2))
        with pytest.raises(ps.ShardError, match="call ps.parallelize first, then ps.fully_shard"):
            ps.parallelize(ps.fully_shard(early, mesh), mesh, plan)
        before = torch.optim.SGD(ps.parallelize(model, mesh, plan).parameters(), lr=0.1)
        with torch.no_grad():
            ps.fully_shard(model, mesh, reshard_after_forward=False)(torch.ones(3))
        with pytest.raises(ps.ShardError, match=r"right after fully_shard.*reshard\(\)"):
            ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0.1), mesh)
        with pytest.raises(ps.ShardError, match="build the optimizer after ps.fully_shard"):
            before.step()

    run(body, 2, backend="gloo")
