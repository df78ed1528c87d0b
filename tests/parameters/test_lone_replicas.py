"""What needs all replicas raises, and names the weight, if only some do it."""

import io
import threading

import pytest
import torch
from harness import CPU_BACKENDS, SLOW_GLOO, SLOW_SHM, run, torchrun
from mixed_model import dense, inputs, sharded, stepped
from torch.testing import assert_close

import poptorch_shard as ps

BACKENDS = ["simulator", SLOW_SHM, SLOW_GLOO]  # a failure costs a pool its processes
ALONE = {
    "reading": (
        lambda model: model.down.weight.norm(),
        "a norm .which needs all replicas that hold a shard of down.weight",
    ),
    "printing": (lambda model: model.fused.bias.tolist(), "needs all replicas that hold a shard of fused.bias"),
    "saving": (lambda model: torch.save(model.state_dict(), io.BytesIO()), r"shard of embed.weight.*ps\.save"),
    "one file": (lambda model: ps.save(model, "unwritten"), r"ps\.save, .*all replicas of the model must call"),
    "stepping": (lambda model: torch.optim.SGD(model.parameters(), 0.1).step(), "an optimizer's step, which all"),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("others", ["return", "go on"])
@pytest.mark.parametrize("deed", ALONE)
def test_the_error_names_what_one_replica_did(deed, others, backend):
    def body(group):
        model = sharded()
        if group.rank == 0:
            ALONE[deed][0](model)
        if others == "go on":
            model(inputs())

    with pytest.raises(ps.ShardError, match=f"(?s){ALONE[deed][1]}"):
        run(body, 3, backend=backend)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_replicas_that_read_different_weights_all_raise_and_go_on(backend):
    def body(group):
        model = sharded()
        with pytest.raises(ps.ReplicaMismatchError, match="(?s)(?=.*down.weight).*fused.weight"):
            (model.fused if group.rank else model.down).weight.sum()
        return model.down.weight.sum().detach()

    assert_close(run(body, 2, backend=backend), [dense().down.weight.sum().detach()] * 2)


def test_after_the_error_the_weights_can_still_be_saved(tmp_path):
    def body(group):
        model = sharded()
        with pytest.raises(ps.ReplicaMismatchError, match=r"ps\.save"):
            model(inputs()) if group.rank else torch.save(model.state_dict(), tmp_path / "part")
        ps.save(model, tmp_path / "whole")

    run(body, 3)
    ps.load(model := dense(1), tmp_path / "whole")
    assert_close(model.state_dict(), dense().state_dict())


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_what_needs_no_other_replica(backend, tmp_path):
    def body(group):
        model = sharded()
        optimizer = stepped(model)
        saver = threading.Thread(target=torch.save, args=(model.state_dict(), tmp_path / str(group.rank)))
        saver.start(), saver.join(60)
        if group.rank == 0:
            repr(model.state_dict()), str(optimizer.state_dict()), ps.to_local(model.down.weight).sum().item()
        model.load_state_dict(torch.load(tmp_path / str(group.rank), weights_only=True))
        return None if group.rank else model

    returned = run(body, 2, backend=backend)[0]
    assert returned.down.weight.to_local().shape == (6, 3)
    with pytest.raises(ps.ShardError, match="down.weight, but its replicas are not running"):
        returned.down.weight.sum()


def test_one_tensor_group_may_save_for_all(tmp_path):
    def body(group):
        mesh = ps.Mesh.from_shape((2, 2), ("data", "tensor"))
        model = sharded(0, mesh)
        if mesh["data"].rank == 0:
            torch.save(model.state_dict(), tmp_path / str(mesh["tensor"].rank))
        ps.collectives.all_reduce_cross_replica_sum(torch.zeros(()), group)
        (other := sharded(1, mesh)).load_state_dict(torch.load(tmp_path / str(mesh["tensor"].rank), weights_only=True))
        return ps.full_state_dict(other)

    assert_close(run(body, 4), [dense().state_dict()] * 4)


def test_another_replicas_model_is_refused():
    models = run(lambda _: sharded(), 2)
    with pytest.raises(ps.ShardError, match="shard of position 0 on its axis, but this replica is at position 1"):
        run(lambda _, model: model(inputs()), 2, models[0])


SCRIPT = """
import sys, torch, poptorch_shard as ps

model = ps.parallelize(torch.nn.Sequential(torch.nn.Linear(2, 4)), ps.Mesh([0, 1]), {"0": ps.nn.Column()})
if torch.distributed.get_rank() == 0:
    torch.save(model.state_dict(), sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_script_that_saves_on_its_first_rank_fails(backend, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = torchrun(2, tmp_path / "script.py", tmp_path / "model.pt", env={"POPTORCH_SHARD_BACKEND": backend})
    assert done.returncode and "all call ps.save(model, path)" in done.stderr
