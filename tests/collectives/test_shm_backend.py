"""torch's own kinds of parallelism on the back end "shm", beside the dense model."""

import copy

import pytest
import torch
import torch.distributed as dist
from harness import run
from torch import nn
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.collectives.shm_backend import SERVES_DEVICE_MESH

needs_device_mesh = pytest.mark.skipif(not SERVES_DEVICE_MESH, reason="an older torch's DeviceMesh stays on gloo")


def problem(rows=6, dtype=torch.float64):
    """A model, a batch, an upstream gradient, and the model's gradients for their mean over the rows."""
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5)).to(dtype)
    x, upstream = torch.randn(rows, 4, dtype=dtype), torch.randn(rows, 5, dtype=dtype)
    return model, x, upstream, torch.autograd.grad(loss_of(model(x), upstream), list(model.parameters()))


def loss_of(y, upstream):
    return (y * upstream).sum(1).mean()


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}])
def test_ddp(options):
    model, x, upstream, expected = problem()

    def body(world):
        nn.init.normal_(model[0].weight) if world.rank else None  # DDP broadcasts the first replica's
        wrapped = nn.parallel.DistributedDataParallel(model, process_group=dist.new_group(backend="shm"), **options)
        for _ in range(2):  # the second step has new buckets
            model.zero_grad()
            loss_of(wrapped(x.chunk(3)[world.rank]), upstream.chunk(3)[world.rank]).backward()
        return [p.grad for p in model.parameters()]

    assert_close(run(body, 3, backend="shm"), [expected] * 3)


@needs_device_mesh
@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3,), (2, 2)])
@pytest.mark.parametrize("factor", [None, 8])
def test_fsdp2(shape, factor):
    (model, x, upstream, expected), count = problem(12, torch.float32), torch.Size(shape).numel()

    def body(world):
        from torch.distributed.fsdp import fully_shard

        mesh = ps.Mesh.from_shape(shape, ("copies", "shards")[-len(shape) :]).to_device_mesh()
        assert {dist.get_backend(group) for group in mesh.get_all_groups()} == {"shm"}
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh).set_gradient_divide_factor(factor)
        loss_of(model(x.chunk(count)[world.rank]), upstream.chunk(count)[world.rank]).backward()
        return [p.grad.full_tensor() * (factor or count) / count for p in model.parameters()]

    assert_close(run(body, count, backend="shm"), [expected] * count)


@needs_device_mesh
@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_dtensor(compiled):
    model, x, upstream, expected = problem()

    def body(_):
        from torch.distributed.tensor import Partial, Replicate, Shard, distribute_module, distribute_tensor

        mesh = ps.Mesh([0, 1, 2]).to_device_mesh()
        rows = distribute_tensor(x, mesh, [Shard(0)])
        assert_close(rows.redistribute(placements=[Shard(1)]).full_tensor(), x)
        assert_close((rows.amin(0).full_tensor(), rows.mean(0).full_tensor()), (x.amin(0), x.mean(0)))
        assert_close(rows.from_local(x, mesh, [Partial()]).redistribute(placements=[Shard(1)]).full_tensor(), 3 * x)

        def split(name, module, mesh):
            if name in ("0", "2"):
                module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(int(name == "2"))]))

        def forward(x):
            return model(x).full_tensor()

        distribute_module(model, mesh, split)
        forward = torch.compile(forward, backend="aot_eager", fullgraph=True) if compiled else forward
        loss_of(forward(distribute_tensor(x, mesh, [Replicate()])), upstream).backward()
        return [p.grad.full_tensor() for p in model.parameters()]

    assert_close(run(body, 3, backend="shm"), [expected] * 3)


@needs_device_mesh
@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_pipelining(schedule):
    model, x, upstream, expected = problem(8)

    def body(world):
        from torch.distributed import pipelining

        own, group = copy.deepcopy(model[world.rank]), ps.Mesh([0, 1, 2]).to_device_mesh().get_group()
        stage = pipelining.PipelineStage(own, world.rank, 3, torch.device("cpu"), group=group)
        steps = getattr(pipelining, schedule)(stage, 4, loss_fn=loss_of)
        for _ in range(2):
            own.zero_grad()
            steps.step(*[x][: world.rank == 0], target=upstream if world.rank == 2 else None)
        return [p.grad for p in own.parameters()]

    assert_close([grad for own in run(body, 3, backend="shm") for grad in own], expected)


@needs_device_mesh
@pytest.mark.slow
def test_distributed_checkpoints_also_in_the_background(tmp_path):
    def body(_):
        from torch.distributed import checkpoint
        from torch.distributed.tensor import Shard, distribute_tensor

        mesh = ps.Mesh([0, 1, 2]).to_device_mesh()
        x, back = (distribute_tensor(each, mesh, [Shard(0)]) for each in (torch.arange(7.0), torch.zeros(7)))
        checkpoint.async_save({"x": x}, checkpoint_id=tmp_path, process_group=mesh.get_group()).result(60)
        checkpoint.load({"x": back}, checkpoint_id=tmp_path, process_group=mesh.get_group())
        return back.full_tensor().tolist()

    assert run(body, 3, backend="shm") == [list(range(7))] * 3


@needs_device_mesh
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_device_mesh_follows_the_pools_back_end_and_timeout(backend):
    def body(world):
        mesh = ps.Mesh([0, 2]).to_device_mesh()
        if world.rank != 1:
            assert dist.get_backend(mesh.get_group()) == backend
            assert backend == "gloo" or mesh.get_group().options._timeout.total_seconds() == 60

    run(body, 3, backend=backend)


@needs_device_mesh
def test_a_dispatch_mode_sees_that_a_call_communicates():
    def body(_):
        from torch.utils._python_dispatch import TorchDispatchMode

        class Mode(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                seen.add(op.namespace)
                return op(*args, **(kwargs or {}))

        seen, group, x = set(), ps.Mesh([0, 1, 2]).to_device_mesh().get_group(), torch.ones(1)
        with Mode():
            dist.all_reduce(x, group=group)
        return x.item(), "_c10d_functional" in seen

    assert run(body, 3, backend="shm") == [(3, True)] * 3
