"""A pool whose replicas use GPUs: where tensors arrive, and whose job a late error belongs to."""

import os
import pickle
import sys

import pytest
import torch
from harness import pool, run, total

import poptorch_shard as ps
from poptorch_shard.collectives.launch import pickling, processes, worker
from poptorch_shard.collectives.launch.job import Job


class Subclass(torch.Tensor):
    pass


def tensors(device):
    x = torch.arange(6.0, device=device)
    weight = torch.nn.Parameter(x + 1)
    weight.grad = x + 2
    return [x, weight, (x + 3).as_subclass(Subclass)]


@pytest.fixture
def places(monkeypatch):
    """Float tensors are saved as if from GPU 0 and loaded where GPU 3 is current. Lists where torch is to put them."""
    asked, saving = [], torch.serialization.location_tag
    monkeypatch.setattr(torch.serialization, "location_tag", lambda s: "cuda:0" if s.nbytes() == 24 else saving(s))
    monkeypatch.setattr(torch.serialization, "default_restore_location", lambda s, place: asked.append(place) or s)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    return asked


@pytest.mark.parametrize(("backend", "place"), [("nccl", "cuda:3"), ("gloo", "cuda:0")])
def test_cuda_arguments_and_results_go_to_the_receivers_gpu(places, monkeypatch, backend, place):
    sent, chosen = [*tensors("cpu"), torch.ones(1, dtype=torch.int8)], []
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(worker, "resolve", lambda _: ps.collectives.world())
    monkeypatch.setattr(torch, "set_default_device", lambda _: None)
    data, _ = pickling.dump_job(Job(lambda _, x: x, (sent,), 0, torch.float32))
    replica = worker.Worker(3, worker.Setup(4, backend, 1, ""), None)
    result = pickling.dumps(replica._work(data, list(sys.path), os.getcwd()))
    assert chosen == [3] * (backend == "nccl")
    caller = object.__new__(processes.Processes)
    caller._backend = backend
    back = caller._load(worker.Reply(result, "", {}, False))
    assert places == ([place] * 4 + ["cpu"]) * 2
    assert [(type(x), x.tolist()) for x in back] == [(type(x), x.tolist()) for x in sent]
    assert pickle.loads(result)[1].grad.tolist() == sent[1].grad.tolist() and places[-2] == "cuda:0"


@pytest.mark.gpu
def test_no_process_opens_anothers_gpu():
    def body(group, sent):
        opened = [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]
        return [x.device.index for x in (*sent, sent[1].grad)], opened, sent

    for rank, (indices, opened, back) in enumerate(run(body, 2, tensors("cuda:0"), backend="nccl")):
        assert indices == [rank] * 4 and set(opened) <= {rank}
        assert {x.device.index for x in back} == {torch.cuda.current_device()}


@pytest.mark.parametrize("backend", ["simulator", pytest.param("shm", marks=pytest.mark.slow)])
def test_a_late_error_of_the_device_is_raised_by_its_own_job(backend):
    def body(_):
        patch = pytest.MonkeyPatch()

        def synchronize(index):
            patch.undo()
            raise RuntimeError(f"device-side assert triggered on GPU {index}")

        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 4)
        patch.setattr(torch.cuda, "memory_reserved", lambda index: index == 2)
        patch.setattr(torch.cuda, "synchronize", synchronize)

    with pytest.raises(RuntimeError, match=r"assert triggered on GPU 2 \(on replica 0\)"):
        run(body, 1, backend=backend)
    assert run(total, 1, backend=backend) == [1]


@pytest.mark.gpu
def test_training_arguments_leave_each_replica_on_its_gpu(tmp_path):
    pytest.importorskip("transformers"), pytest.importorskip("accelerate")

    def body(_):
        from transformers import TrainingArguments

        return TrainingArguments(tmp_path).device.index, torch.cuda.current_device()

    assert run(body, 2, backend="nccl") == [(0, 0), (1, 1)]


@pytest.mark.gpu
def test_a_bad_token_fails_its_own_job():
    def body(group):
        ps.nn.VocabParallelEmbedding(5, 3, replication_factor=group, device="cuda")(torch.tensor([5]).cuda())

    with pytest.raises(RuntimeError, match="(?i)cuda|signal 6|out of range"):
        run(body, 1, backend="nccl")
    assert run(lambda _: torch.ones(2).cuda().sum().item(), 1, backend="nccl") == [2]


@pytest.mark.slow
def test_an_abort_under_nccl_names_the_watchdog(monkeypatch):
    replicas = pool("gloo", 1)
    replicas.run(total)  # so that they have started
    monkeypatch.setattr(replicas._processes, "_backend", "nccl")
    with pytest.raises(
        ps.ReplicaLostError, match="replica 0 was killed by signal 6.*NCCL call has failed or timed out"
    ):
        replicas.run(lambda _: os.abort())
