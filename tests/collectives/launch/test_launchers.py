"""Starting from torchrun's or srun's variables, or from the user's own process group, on hosts with mock GPUs."""

import contextlib
import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import free_port, started, torchrun

import poptorch_shard as ps
from poptorch_shard.collectives.backends import gpus, joining
from poptorch_shard.collectives.backends.gpus import Seat
from poptorch_shard.collectives.backends.meeting import Meeting
from poptorch_shard.collectives.compat import gpu_identity


def seats(visible, local_ranks, current=(None,) * 4, hosts="hhhh"):
    """Each letter of `visible` is a GPU. One string is for all replicas."""
    visible = [visible] * len(local_ranks) if isinstance(visible, str) else visible
    return [Seat(*seat) for seat in zip(hosts, visible, current, local_ranks)]


LAUNCHES = {
    "all visible": (seats("abcd", [0, 1, 2]), [0, 1, 2], None),
    "virtual local ranks": (seats(["a", "b", "c"], [0, 0, 0]), [0, 0, 0], None),
    "one visible each": (seats(["a", "b", "c"], [1, 2, 3]), [0, 0, 0], None),
    "two visible each": (seats(["ab", "ab", "cd", "cd"], [0, 1, 2, 3]), [0, 1, 0, 1], None),
    "no local ranks": (seats("ab", [None] * 4, hosts="hihi"), [0, 0, 1, 1], None),
    "children of one task": (seats("abc", [0, 0, 0]), [0, 1, 2], None),
    "set by the user": (seats("abc", [0, 1, 2], current=[2, 1, 0]), [2, 1, 0], None),
    "CUDA started, none set": (seats("abc", [0, 1, 2], current=[None, 0, 0]), [0, 1, 2], None),
    "too few": (seats("ab", [0, 1, 2]), [0, 1, 0], "replicas 0, 2 share the GPU a of h"),
    "one set by all": (seats("abc", [0, 1], current=[2, 2]), [2, 2], "replicas 0, 1 share the GPU c of h"),
    "a host without": (seats(["a", ""], [0, 0], hosts="hi"), [0, None], "replica 1 on i sees no GPU"),
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_which_gpu_each_replica_takes(launch):
    given, indices, problem = LAUNCHES[launch]
    assert gpus.choose_gpus(given) == indices and gpus.why_no_nccl(given, indices) == problem


def meet(size, action, timeout=60):
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(size) as threads:
        return [threads.submit(lambda r: action(Meeting(store, r, size, timeout)), rank) for rank in range(size)]


@pytest.mark.parametrize(
    ("visible", "wishes", "outcome"),
    [
        ("abc", ["", "nccl", ""], "nccl"),
        ("ab", [""] * 3, "warns"),
        ("", [""] * 3, "quiet"),
        ("", ["shm"] * 3, "quiet"),
        ("ab", ["", "", "nccl"], "=nccl, but replicas 0, 2 share"),
        ("", ["nccl"] * 3, "=nccl, but replica 0 on h sees no GPU"),
        ("abc", ["nccl", "gloo", ""], "=nccl, but replica 1 has POPTORCH_SHARD_BACKEND=gloo"),
    ],
)
def test_all_replicas_reach_one_verdict(monkeypatch, visible, wishes, outcome):
    selected = []
    monkeypatch.setattr(gpus, "_own_seat", lambda wish, _: Seat("h", list(visible), None, None, wish))
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = meet(3, lambda meeting: gpus.take_gpu(meeting, wishes[meeting.rank]))
    assert ["go through the host" in str(warning.message) for warning in caught] == [True] * (outcome == "warns")
    if outcome.startswith("="):
        assert all(isinstance(r.exception(), ps.ShardError) and outcome in str(r.exception()) for r in results)
    else:
        assert [result.result() for result in results] == [outcome == "nccl"] * 3
        assert sorted(selected) == {"nccl": [0, 1, 2], "warns": [1], "quiet": []}[outcome]


def test_a_meeting_does_not_wait_for_ever():
    results = meet(3, lambda meeting: meeting.rank == 2 or meeting.gather(0), timeout=0.3)
    assert [type(result.exception()) for result in results[:2]] == [ps.ReplicaTimeoutError] * 2


@pytest.mark.parametrize(
    ("visible", "nvml", "name"), [([0], ["b"], "b"), (["GPU-c"], ["b"], "GPU-c"), ([2], None, "2")]
)
def test_a_gpus_name_on_a_torch_that_has_no_uuid(monkeypatch, visible, nvml, name):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: object())
    monkeypatch.setattr(torch.cuda, "_parse_visible_devices", lambda: visible)
    monkeypatch.setattr(torch.cuda, "_raw_device_uuid_nvml", lambda: nvml)
    assert gpu_identity(0) == name


def test_which_variables_make_a_replica(monkeypatch):
    def place(**variables):
        monkeypatch.setattr(os, "environ", variables)
        try:
            return joining.launched_as()
        finally:
            monkeypatch.undo()

    master, task = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3"}
    assert place(**master, **task) == (2, 3)
    assert place(**master, **task, RANK="5", WORLD_SIZE="6") == (5, 6)  # torchrun under srun
    assert place(**master, SLURM_PROCID="0", SLURM_NTASKS="3") is None  # the batch script itself
    assert place(**master, SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="1") is None
    for variables, words in [
        (task, "NUM_TASKS is 3, but MASTER_ADDR and MASTER_PORT must be set"),
        ({**master, **task, "MASTER_ADDR": ""}, "but MASTER_ADDR must be set"),
        ({**master, "RANK": "1"}, "RANK and WORLD_SIZE must be set together"),
    ]:
        with pytest.raises(ps.ShardError, match=f"cannot meet.*{words}"):
            place(**variables)
    assert place(**task, RANK="0", WORLD_SIZE="1") is None
    with pytest.raises(ps.ShardError, match="MASTER_PORT=x must be a number"):
        place(**{**master, "MASTER_PORT": "x"}, **task)
    with pytest.raises(ps.ShardError, match="RANK=2 must be a number from 0 to below WORLD_SIZE=2"):
        place(**master, RANK="2", WORLD_SIZE="2")


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.1", reason="no Python thread runs while its store waits for peers")
def test_a_replica_says_that_it_still_waits_to_join():
    script = "from poptorch_shard.collectives import backends, world; backends.joining.NOTICE_SECONDS = 0.1; world()"
    with started(script, RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())) as child:
        assert any("replica 0 of 2 is still waiting for the others at 127.0.0.1" in line for line in child.stderr)


# gloo stands in for NCCL, whose shutdown waits for the peers.
MOCK_GPUS = """
import atexit, json, os, sys, time, types, torch, torch.distributed as dist, poptorch_shard as ps
visible, seen = os.environ["VISIBLE"], {}
cuda, init = torch.cuda, dist.init_process_group
cuda.is_available = dist.is_nccl_available = lambda: True
cuda.device_count, cuda.is_initialized = lambda: len(visible), lambda: "gpu" in seen
cuda.current_device, cuda.set_device = lambda: seen.get("gpu", 0), lambda index: seen.update(gpu=index)
cuda.get_device_properties = lambda index: types.SimpleNamespace(uuid=visible[index])
cuda.current_stream = lambda: types.SimpleNamespace(query=lambda: print("drained") or True)
dist.init_process_group = lambda name, **options: seen.update(nccl=name != "gloo") or init("gloo", **options)
dist.get_backend = lambda group: os.environ.get("OWN") or ("cpu:gloo,cuda:nccl" if seen["nccl"] else "gloo")
dist.destroy_process_group = lambda: time.sleep(600 * seen["nccl"])
if "OWN" in os.environ:
    init("gloo")
    seen["nccl"] = True
seen["backend"] = ps.collectives.world().backend
seen["sum"] = ps.collectives.all_reduce_cross_replica_sum(torch.tensor(2), ps.Mesh([1, 0])).item()
seen["local"] = os.environ.get("LOCAL_RANK")
print(json.dumps(seen))
"""


def launch(script, *variables):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(started(script, **shared, **own)) for own in variables]
        return [(*replica.communicate(timeout=100), replica.returncode) for replica in replicas]


@pytest.mark.slow
def test_srun_gives_each_task_a_gpu_and_an_error_ends_its_replica_at_once():
    script = MOCK_GPUS + "if os.environ['SLURM_PROCID'] == '1':\n    raise OverflowError\nsys.exit(3)"
    task = {"SLURM_STEP_NUM_TASKS": "2", "VISIBLE": "abc"}
    results = launch(script, *({**task, "SLURM_PROCID": f"{r}", "SLURM_LOCALID": f"{2 - r}"} for r in range(2)))
    for rank, (output, errors, status) in enumerate(results):
        report, *rest = output.splitlines() or [errors]
        assert json.loads(report) == {
            "gpu": 2 - rank,
            "nccl": True,
            "backend": "nccl",
            "sum": 4,
            "local": f"{2 - rank}",
        }
        assert (status, rest) == [(3, ["drained"]), (1, [])][rank], errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "visible", "indices"),
    [(None, ["a", "b"], [0, 0]), (None, ["a"] * 2, None), ("nccl", ["ab"] * 2, [0, 1]), ("nccl", ["a"] * 2, None)]
    + [("cpu:gloo,cuda:nccl", ["ab"] * 2, [0, 1])],
)
def test_torchruns_variables_and_the_users_own_group(own, visible, indices):
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", **({"OWN": own} if own else {})}
    results = launch(MOCK_GPUS, *({**job, "RANK": f"{r}", "LOCAL_RANK": f"{r}", "VISIBLE": visible[r]} for r in (0, 1)))
    for rank, (output, errors, status) in enumerate(results):
        assert status == 0, errors
        seen = json.loads(output.splitlines()[0])
        assert (seen.get("gpu"), seen["backend"]) == ((indices[rank], "nccl") if indices else (None, "shm"))
        assert seen["sum"] == 4 and ("replicas 0, 1 share the GPU a" in errors) == (not indices and rank == 0)


@pytest.mark.gpu
@pytest.mark.parametrize("start", ["", "dist.init_process_group('nccl')"], ids=["ours", "NCCL alone"])
def test_torchrun_on_gpus_ends_when_one_replica_raises(tmp_path, start):
    replicas = min(2, torch.cuda.device_count())
    (tmp_path / "job.py").write_text(f"""
import os, torch, torch.distributed as dist, poptorch_shard as ps
{start}
group = ps.collectives.world()
total = lambda device: ps.collectives.all_reduce_cross_replica_sum(torch.ones(1, device=device), group).item()
assert (group.backend, torch.cuda.current_device()) == ("nccl", group.rank)
assert total("cuda") == total("cpu") == group.size
if group.rank == 0:
    raise OverflowError("as planned")
total("cuda")
""")
    result = torchrun(replicas, tmp_path / "job.py")
    assert result.returncode and "OverflowError: as planned" in result.stderr, result.stderr
