"""run_replicas and ReplicaPool: what replicas get, and what comes back."""

import functools
import os
import random
import signal
import subprocess
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from harness import CPU_BACKENDS, eventually, is_running, pool, python, run, started, torchrun
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import orthogonal
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch_shard as ps
from poptorch_shard import collectives as C

every_backend = pytest.mark.parametrize("backend", CPU_BACKENDS)


def meet(group):
    C.all_reduce_cross_replica_sum(torch.zeros(1), group)


@every_backend
def test_each_replica_has_its_own_arguments(backend):
    def body(group, items, x):
        items.append(group.rank)
        x += group.rank
        meet(group)
        return group.backend, items, x.item(), C.world() is group

    items, x = [], torch.zeros(1)
    assert run(body, 3, items, x, backend=backend) == [(backend, [r], r, True) for r in range(3)]
    assert (items, x.item()) == ([], 0)


@every_backend
def test_what_the_function_captures_is_each_replicas_own(backend):
    x, array = torch.ones(()), numpy.ones(1)

    def body(group):
        x.mul_(2), numpy.multiply(array, 2, out=array)
        return C.all_reduce_cross_replica_sum(x * array[0], group).item()

    assert run(body, 3, backend=backend) == [12] * 3 and x == array[0] == 1


WEIGHT = torch.nn.Parameter(torch.ones(1))


@every_backend
def test_captured_models_are_not_shared(backend):
    layer = torch.nn.Linear(1, 1)

    def body(group, weight=None):
        WEIGHT.grad = None
        (layer(torch.ones(1)) + WEIGHT + weight).backward()
        meet(group)
        return layer.bias.grad.item(), WEIGHT.grad.item(), weight.grad.item()

    fn = functools.partial(body, weight=torch.ones(1, requires_grad=True))
    assert run(fn, 3, backend=backend) == [(1, 1, 1)] * 3
    assert layer.bias.grad is None and WEIGHT.grad is None


@every_backend
def test_parametrized_modules_reach_the_replicas_and_come_back(backend):
    layer, recurrent, x = torch.nn.Linear(3, 4), torch.nn.GRU(4, 5), torch.randn(2, 3)
    model = torch.nn.Sequential(orthogonal(layer), orthogonal(recurrent, "weight_hh_l0"))

    def body(group, model):
        with parametrize.cached():  # which goes by the module's id
            model(x)[0].sum().backward()
        return model, layer.bias.grad

    results = run(body, 3, model, backend=backend)
    assert layer.bias.grad is None
    expected = body(None, model)[1]
    for copy, gradient in results:
        assert copy is not model and parametrize.is_parametrized(copy[1], "weight_hh_l0")
        assert_close((copy(x), gradient), (model(x), expected))


LAYER = torch.nn.Linear(1, 1)


def helper(x):
    return LAYER(x).sum()


def test_the_simulator_copies_models_however_the_function_reaches_them():
    class Trainer:
        def __init__(self):
            self.weights = [torch.ones(1, requires_grad=True)]

        def go(self, group, loss_fn):
            (self.weights[0] * 2 + loss_fn(torch.ones(1))).backward()
            meet(group)
            return self.weights[0].grad.item()

    log, trainer = [], Trainer()

    def body(group):
        helper(torch.ones(1)).backward()
        log.append(trainer.go(group, helper))
        return LAYER.bias.grad.item(), log

    assert run(body, 3) == [(2, [2])] * 3 and log == []
    assert run(trainer.go, 3, helper) == [2] * 3
    assert LAYER.bias.grad is None and trainer.weights[0].grad is None


def test_a_thread_of_a_simulated_replica_is_not_a_world_of_one():
    def body(group):
        with ThreadPoolExecutor() as threads:
            assert "pass it the Group" in str(threads.submit(C.world).exception(60))
            return threads.submit(C.all_reduce_cross_replica_sum, torch.tensor(1), group).result(60).item()

    assert run(body, 3) == [3] * 3


def draws(group):
    first = torch.rand(1 + group.rank)[0].item(), random.random(), numpy.random.rand()
    [random.random() + numpy.random.rand() for _ in range(group.rank)]
    meet(group)
    return first, (torch.rand(1).item(), random.random(), numpy.random.rand())


def test_replicas_start_from_the_callers_seed_and_keep_their_own_state():
    torch.manual_seed(7)
    before = torch.get_rng_state(), random.getstate()
    simulated = run(draws, 3)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert len({first for first, _ in simulated}) == 1 and len({later for _, later in simulated}) == 3
    assert simulated == run(draws, 3) == run(draws, 3, backend="shm")
    torch.manual_seed(8)
    assert simulated != run(draws, 3)


def test_simulated_replicas_keep_their_default_dtype():
    def body(group):
        torch.set_default_dtype([torch.float64, torch.float32][group.rank])
        C.all_reduce_cross_replica_sum(torch.tensor(1), group)
        return torch.zeros(1).dtype

    assert run(body, 2) == [torch.float64, torch.float32]
    assert torch.get_default_dtype() == torch.float32


def test_checkpointed_dropout_in_the_simulator():
    def body(group, wrap):
        torch.manual_seed(group.rank)
        x = torch.ones(50, requires_grad=True)
        wrap(lambda x: torch.dropout(C.all_gather_cross_replica(x, 3), 0.5, True) ** 2, x).sum().backward()
        return x.grad

    assert_close(run(body, 3, functools.partial(checkpoint, use_reentrant=False)), run(body, 3, lambda f, x: f(x)))


@every_backend
def test_results_keep_gradients_and_classes(backend):
    class Result:
        pass

    def body(group, product):
        result, x = Result(), torch.ones(2, requires_grad=True)
        (x * product.detach()).sum().backward()
        result.x, result.again, result.group = x, x, group
        return result

    result = run(body, 2, torch.ones(2, requires_grad=True) * 3, backend=backend)[1]
    assert type(result) is Result and result.x is result.again
    assert (result.x.grad.tolist(), result.group.size) == ([3, 3], 2)


class Awkward(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    "make", [lambda: ZeroDivisionError("boom"), lambda: KeyError("boom"), lambda: Awkward("boom", 2)]
)
@every_backend
def test_an_exception_arrives_with_its_type_traceback_and_replica(backend, make):
    def deep_inside(group):
        if group.rank == 1:
            raise make()
        meet(group)

    with pytest.raises(type(make()), match="boom") as raised:
        run(deep_inside, 3, backend=backend)
    text = "".join(traceback.format_exception(raised.type, raised.value, raised.tb))
    assert "in deep_inside\n    raise make()" in text and "on replica 1" in text
    assert run(lambda g: C.all_reduce_cross_replica_sum(torch.tensor(1), g).item(), 3, backend=backend) == [3] * 3


@pytest.mark.slow
def test_a_pool_keeps_its_processes_until_it_is_closed():
    with ps.ReplicaPool(2) as replicas:
        pids = replicas.run(lambda g: os.getpid())
        replicas.run(lambda g: torch.set_default_device("meta"))
        assert replicas.run(lambda g: (os.getpid(), torch.ones(1).is_cpu)) == [(pid, True) for pid in pids]
        children = replicas.run(lambda g: subprocess.Popen(["sleep", "60"]).pid)
    assert not any(map(is_running, pids))
    eventually(lambda: not any(map(is_running, children)), 10)
    with pytest.raises(ps.ShardError, match="closed"):
        replicas.run(meet)


def test_a_timeout_is_reported_before_the_losses_that_it_causes():
    def body(group):
        if group.rank == 0:
            raise ps.ReplicaLostError("its reply arrives first")
        time.sleep(0.1)
        raise ps.ReplicaTimeoutError("the cause")

    with pytest.raises(ps.ReplicaTimeoutError, match="the cause"):
        run(body, 2, backend="gloo")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "how"),
    [("simulator", signal.SIGINT), ("shm", signal.SIGINT), ("gloo", signal.SIGINT), ("gloo", signal.SIGKILL)],
)
def test_ending_the_caller_leaves_no_process_or_file(tmp_path, backend, how):
    script = f"""
import os, signal, torch, poptorch_shard as ps
signal.signal(signal.SIGINT, signal.default_int_handler)
def body(group):
    ps.collectives.all_reduce_cross_replica_sum(torch.ones(1), group)
    os.write(1, b"%d %d\\n" % (os.getpid(), os.getppid()))
    while group.rank == 0:
        torch.ones(50, 50) @ torch.ones(50, 50)
    ps.collectives.all_reduce_cross_replica_sum(torch.ones(1), group)
ps.run_replicas(body, 2, backend={backend!r})
"""
    with started(script, TMPDIR=str(tmp_path)) as caller:
        pids = [int(pid) for _ in range(2) for pid in caller.stdout.readline().split()]
        caller.send_signal(how)
        assert caller.wait(30) == -how
        if backend != "simulator":
            eventually(lambda: not any(map(is_running, pids)), 10)
        assert how == signal.SIGKILL or caller.stderr.read().endswith("KeyboardInterrupt\n")
    assert not list(tmp_path.glob("poptorch_shard*"))


def test_replicas_listen_on_loopback_only():
    def listening(group):
        links = {os.path.realpath(f"/proc/self/fd/{fd}").rpartition("/")[2] for fd in os.listdir("/proc/self/fd")}
        rows = []
        for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
            with open(table) as file:
                rows += [line.split() for line in file][1:]
        return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links}

    assert all(addresses <= {"0100007F"} for addresses in run(listening, 2, backend="gloo"))  # old gloo keeps none


@pytest.mark.slow
def test_a_script_needs_no_main_guard():
    script = "import poptorch_shard as ps\nk = 5\nprint(ps.run_replicas(lambda g: k + g.rank, 2, backend='shm'))"
    result = python("-c", script)
    assert (result.stdout, result.stderr) == ("[5, 6]\n", "")


@pytest.mark.slow
def test_importing_starts_nothing_and_loads_nothing_heavy():
    script = """
import sys, threading, torch
before = set(sys.modules)
import poptorch_shard
new = {name.split(".")[0] if "dynamo" not in name else "dynamo" for name in set(sys.modules) - before}
print(sorted(new & {"dynamo", "poptorch", "transformers", "safetensors", "cloudpickle", "sympy"}))
print(threading.active_count(), torch.distributed.is_initialized())
"""
    assert python("-c", script).stdout == "[]\n1 False\n"


@pytest.mark.slow
@pytest.mark.parametrize(("env", "own_init", "name"), [({}, 0, "shm"), ({"POPTORCH_SHARD_BACKEND": "gloo"}, 1, "gloo")])
def test_torchrun(tmp_path, env, own_init, name):
    (tmp_path / "job.py").write_text(f"""
import torch, poptorch_shard as ps
if {own_init}:
    torch.distributed.init_process_group("gloo")
total = ps.collectives.all_reduce_cross_replica_sum(torch.tensor(2), 3)
print(f"{{ps.collectives.world().backend}} {{total.item()}}\\n", end="")
if {own_init}:
    torch.distributed.destroy_process_group()
""")
    result = torchrun(3, tmp_path / "job.py", env={**env, "CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, result.stdout) == (0, f"{name} 6\n" * 3), result.stderr


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ps.run_replicas(meet, 0), "replicas must be at least 1, got 0"),
        (lambda: ps.run_replicas(meet, 2.0), "replicas must be an int"),
        (lambda: ps.run_replicas(meet, 10**6), "1000000 replicas.*at most 1024"),
        (lambda: ps.run_replicas(meet, 10**6, backend="shm"), "at most 128"),
        (lambda: ps.run_replicas(meet, 2, backend="mpi"), "unknown backend 'mpi'.*'simulator', 'shm'"),
        (lambda: ps.run_replicas(meet, 99, backend="nccl"), r"one GPU for each replica, and this machine has \d"),
        (lambda: ps.run_replicas(meet, 2, timeout=0), "positive number of seconds"),
        (lambda: ps.run_replicas(2, 2), "fn must be a function"),
        (lambda: ps.run_replicas(lambda g, lock: 0, 2, threading.Lock()), "cannot pickle fn"),
        (lambda: pool("shm", 2).run(lambda g, lock: 0, threading.Lock()), "cannot pickle fn"),
        (lambda: pool("shm", 2).run(lambda g: threading.Lock()), "cannot pickle the result"),
        (lambda: C.all_gather_cross_replica(torch.ones(2), 2), "no replicas are running.*run_replicas.*torchrun"),
    ],
)
def test_bad_launches(call, words):
    with pytest.raises(ps.ShardError, match=words):
        call()
