"""Replicas take the functions that people write, and keep what those leave on the group."""

import os
import pickle
import sys
import threading

import pytest
import torch
import torch.backends.cudnn as cudnn
from harness import CPU_BACKENDS, free_port, python, run, total
from torch.backends.cuda import matmul
from torch.testing import assert_close

import poptorch_shard as ps
from poptorch_shard.collectives.backends.meeting import unused_part

aten, add, add_tensors = torch.ops.aten, torch.ops.aten.add, torch.ops.aten.add.Tensor


def test_torchs_settings_and_ops_are_the_replicas_own():
    def body(group):
        assert cudnn is torch.backends.cudnn and matmul is torch.backends.cuda.matmul
        assert aten is torch.ops.aten and add is aten.add and add_tensors is add.Tensor
        with torch.backends.mkldnn.flags(enabled=False):
            return torch.backends.mkldnn.enabled, torch.ops.aten.neg(torch.tensor(1)).item()

    assert run(body, 2, backend="shm") == [(False, -1)] * 2


@pytest.mark.parametrize("name", ["skip", "fail", "xfail"])
def test_pytests_outcomes_arrive_as_themselves(name):
    with pytest.raises(getattr(pytest, name).Exception, match="no reason"):
        run(lambda group: getattr(pytest, name)("no reason"), 2, backend="shm")


@pytest.mark.slow
def test_a_scripts_definitions_reach_a_replicas_children_and_its_files(tmp_path):
    (tmp_path / "job.py").write_text("""
import collections, io, torch, poptorch_shard as ps
Sample, SCALE = collections.namedtuple("Sample", "x"), 3
class Data(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, i): return Sample(i * SCALE)
class Net(torch.nn.Linear): pass
def body(group):
    loader = torch.utils.data.DataLoader(
        Data(), 2, num_workers=1, multiprocessing_context="spawn", worker_init_fn=lambda _: None, timeout=100
    )
    torch.save(Net(1, 1), file := io.BytesIO())
    return [batch.x.tolist() for batch in loader if type(batch) is Sample], file.getvalue()
[(batches, saved)] = ps.run_replicas(body, 1, backend="shm")
print(batches, type(torch.load(io.BytesIO(saved), weights_only=False)) is Net)
""")
    result = python(tmp_path / "job.py")
    assert result.stdout == "[[0, 3], [6, 9]] True\n", result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_pool_keeps_a_model_on_its_groups_until_one_replica_fails(backend):
    dense, x = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Linear(7, 2)).double(), torch.randn(3, 4).double()

    def build(group, model):
        ps.parallelize(model, ps.Mesh([2, 0, 1]), {"0": ps.nn.Column(), "1": ps.nn.Row()})
        group.model, group.optimizer = model, torch.optim.SGD(model.parameters(), 0.1)

    def step(model, optimizer):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    run(build, 3, dense, backend=backend)
    optimizer = torch.optim.SGD(dense.parameters(), 0.1)
    for _ in range(3):
        assert_close(run(lambda g: step(g.model, g.optimizer), 3, backend=backend), [step(dense, optimizer)] * 3)
    with pytest.raises(ps.ShardError, match="its own 'run'"):
        run(lambda group: setattr(group, "run", 1), 3, backend=backend)
    assert_close(run(lambda g: step(g.model, g.optimizer), 3, backend=backend), [step(dense, optimizer)] * 3)
    with pytest.raises(ZeroDivisionError):
        run(lambda group: 1 / group.rank, 3, backend=backend)
    assert run(lambda group: hasattr(group, "model"), 3, backend=backend) == [False] * 3


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_replicas_that_keep_something_go_on_with_their_random_numbers(backend):
    def draw(group, keep):
        group.kept = 1
        if not keep:
            del group.kept
        return torch.rand(1).item()

    torch.manual_seed(5)
    first, second = torch.rand(1).item(), torch.rand(1).item()
    drawn = [run(draw, 3, keep, backend=backend) for keep in (True, False, False)]
    assert drawn == [[first] * 3, [second] * 3, [first] * 3]


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_destroyed_process_groups_are_released(backend):
    def body(group):
        lasting, counts = torch.distributed.new_group(), []
        total(lasting)
        for _ in range(8):
            made = torch.distributed.new_group()
            assert total(made) == 2
            torch.distributed.destroy_process_group(made)
            counts.append([len(os.listdir(f"/proc/self/{what}")) for what in ("fd", "task")])
        assert total(lasting) == 2
        torch.distributed.destroy_process_group(lasting)
        return [last - first for first, last in zip(counts[1], counts[-1])]

    assert all(max(growth) <= 2 for growth in run(body, 2, backend=backend))


def test_replicas_agree_on_an_unused_part_of_a_used_store():
    store = torch.distributed.HashStore()
    for attempt in range(3):
        store.add("poptorch_shard/tickets", 1)  # a replica that died before it had its answer
        counts = []
        threads = [
            threading.Thread(
                target=lambda r=r, to=counts: to.append(unused_part(store, r, 3, 60).add("x", 1)), daemon=True
            )
            for r in ([0, 1, 2] * 2)[attempt : attempt + 3]
        ]
        [thread.start() for thread in threads]
        [thread.join(60) for thread in threads]
        assert sorted(counts) == [1, 2, 3]
    with pytest.raises(ps.ReplicaTimeoutError, match="only 1 of 2 replicas"):
        unused_part(store, 0, 2, timeout=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_torchrun_restarts_with_a_late_replica(tmp_path, rendezvous):
    (tmp_path / "job.py").write_text("""
import os, time, torch, poptorch_shard as ps
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
time.sleep(3 * (attempt and rank == attempt % 2))
total = ps.collectives.all_reduce_cross_replica_sum(torch.tensor(1), ps.Mesh([1, 0])).item()
if attempt < 2:
    os._exit(1) if rank else time.sleep(100)
os.write(1, b"%d %d\\n" % (attempt, total))
""")
    launch = ["--nproc_per_node", 2, "--max_restarts", 2, "--monitor_interval", 0.1, "--local_addr", "127.0.0.1"]
    launch += ["--rdzv_backend", rendezvous, "--rdzv_endpoint", f"127.0.0.1:{free_port()}"]
    env = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    result = python("-m", "torch.distributed.run", *launch, tmp_path / "job.py", env=env)
    assert (result.returncode, result.stdout) == (0, "2 2\n" * 2), result.stderr


SETTING = None


def set_setting(value):
    global SETTING
    SETTING = value


class Reader:
    calls = 0

    def read(self):
        Reader.calls += 1
        return SETTING


class Refused(Exception):
    pass


def assigns_a_global(group):
    set_setting(group.rank)
    Reader().read()
    total(group)
    return Reader().read(), Reader.calls, pickle.loads(pickle.dumps(Reader()))


@pytest.mark.parametrize("backend", ["simulator", "shm"])
def test_a_replica_has_its_own_globals_and_classes(backend):
    for rank, (setting, calls, reader) in enumerate(run(assigns_a_global, 3, backend=backend)):
        assert (setting, calls, type(reader)) == (rank, 2, Reader)
    assert (SETTING, Reader.calls, Reader().read()) == (None, 0, None)
    Reader.calls = 0


def test_a_simulated_replicas_error_has_the_callers_class():
    def body(_):
        raise Refused("no")

    with pytest.raises(Refused, match="no"):
        run(body, 2)


def test_a_simulation_leaves_no_modules_behind():
    ps.run_replicas(assigns_a_global, 2)
    before = set(sys.modules)
    ps.run_replicas(assigns_a_global, 2)
    assert set(sys.modules) == before


class Kept:
    pass


def test_a_later_job_of_a_simulated_pool_leaves_the_callers_classes_alone():
    own = Kept
    with ps.ReplicaPool(2, backend="simulator") as replicas:
        replicas.run(lambda group: setattr(group, "kept", Kept()))
        assert replicas.run(lambda group: type(group.kept).__name__) == ["Kept"] * 2
    assert Kept is own
