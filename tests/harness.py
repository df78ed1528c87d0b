"""Runs one test body on any back end."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from ipu_fixture import poptorch_double

import poptorch_shard as ps

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
CPU_BACKENDS = ["simulator", "shm", "gloo"]
# For a test that needs a pool of its own size, or a heavy import on every replica.
SLOW_SHM, SLOW_GLOO = (pytest.param(backend, marks=pytest.mark.slow) for backend in ("shm", "gloo"))

# "+cuda" puts the tensors on one GPU.
HOSTS = [(backend, n) for backend in CPU_BACKENDS for n in (1, 2, 3)] + [
    pytest.param(backend, n, marks=pytest.mark.gpu)
    for backend, n in [("nccl", 1), ("nccl", 2), ("nccl", 3), ("simulator+cuda", 3), ("gloo+cuda", 3)]
]
SDK = [pytest.param("sdk", n, marks=pytest.mark.ipu) for n in (2, 4)]
IPUS = [("double", n) for n in (2, 3, 4, 6)] + SDK

# Graphs and pinned memory, which a CPU build that imitates a GPU lacks.
needs_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")

_pools = {}


def examples(count):
    """Settings for a property test: `count` examples in `make test-slow`, and a fifth of them in `make test`."""
    return settings(max_examples=count if os.environ.get("ALL_EXAMPLES") == "1" else max(3, count // 5))


def pool(backend, replicas):
    """A pool that lasts for the whole test run."""
    if backend == "nccl" and torch.cuda.device_count() < replicas:
        pytest.skip(f"needs {replicas} GPUs")
    name = backend.partition("+")[0]
    if (name, replicas) not in _pools:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OMP_NUM_THREADS", "1")
            _pools[name, replicas] = ps.ReplicaPool(replicas, name, timeout=60)
    return _pools[name, replicas]


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def run(fn, replicas, *args, backend="simulator"):
    return pool(backend, replicas).run(fn, *args)


def total(group, size=1):
    """The size of the group, found by an all-reduce of `size` elements."""
    return ps.collectives.all_reduce_cross_replica_sum(torch.ones(size), group)[0].item()


def take_meta_for_a_gpu(patch):
    """From here on, the library sends meta tensors the way of a GPU's."""
    torch.overrides.resolve_name(torch.add)  # torch lists the attributes once, and must see the real ones
    patch.setattr(torch.Tensor, "is_meta", False)


def device_for(backend):
    return "cuda" if backend == "nccl" or backend.endswith("+cuda") else "cpu"


def dtype_for(backend):
    return torch.float32 if backend in ("double", "sdk") else torch.float64


@contextlib.contextmanager
def poptorch_for(backend):
    """The double or the real SDK, with options for the IPU Model."""
    real = contextlib.nullcontext(pytest.importorskip("poptorch")) if backend == "sdk" else None
    with real or poptorch_double() as poptorch:
        options = poptorch.Options()
        options.useIpuModel(True)
        yield poptorch, options


def differentiate(backend, fn, inputs, upstream):
    """Call `fn(group, *inputs[r])` on each replica r, then backward from `upstream[r]`.

    Returns, for each replica, its output and its inputs' gradients.
    """
    if backend in ("double", "sdk"):
        return differentiate_on_ipu(backend, fn, inputs, upstream)[0]

    def body(group, inputs, upstream, device):
        leaves = [x.detach().to(device).requires_grad_() for x in inputs[group.rank]]
        out = fn(group, *leaves)
        assert out.device == leaves[0].device
        out.backward(upstream[group.rank].to(device))
        return [out.detach().cpu(), *(x.grad.cpu() for x in leaves)]

    return run(body, len(inputs), inputs, upstream, device_for(backend), backend=backend)


def differentiate_on_ipu(backend, fn, inputs, upstream):
    """As `differentiate`, with the inputs as per-replica weights. Also returns the executor."""
    replicas, names = len(inputs), [f"x{i}" for i in range(len(inputs[0]))]
    with poptorch_for(backend) as (poptorch, options):

        class Model(torch.nn.Module):
            def forward(self, grad):
                out = fn(replicas, *(getattr(self, name) for name in names))
                return out.unsqueeze(0), poptorch.identity_loss(out * grad[0], reduction="sum")

        model = Model()
        options.replicationFactor(replicas)
        options.outputMode(poptorch.OutputMode.All)
        for name, values in zip(names, zip(*inputs)):
            model.register_parameter(name, torch.nn.Parameter(torch.stack(values)))
            options.anchorTensor(name, f"Gradient___{name}")
        executor = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), lr=0.0))
        for name in names:
            grouping = poptorch.CommGroupType.NoGrouping, 0, poptorch.VariableRetrievalMode.OnePerGroup
            executor.per_replica_params[name] = grouping
        outputs, _ = executor(torch.stack(upstream))
        grads = [executor.getAnchoredTensor(n).reshape(replicas, *x.shape) for n, x in zip(names, inputs[0])]
    return [list(row) for row in zip(outputs, *grads)], executor


def python(*arguments, env=None, timeout=150, **options):
    """Run a fresh interpreter in the project's root."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **{"cwd": ROOT, **options},
    )


@contextlib.contextmanager
def started(script, **env):
    command, env = [sys.executable, "-c", script], {**os.environ, "OMP_NUM_THREADS": "1", **env}
    with subprocess.Popen(
        command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(replicas, *arguments, env=None):
    launch = ["--nproc_per_node", replicas, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    return python("-m", "torch.distributed.run", *launch, *arguments, env={"GLOO_SOCKET_IFNAME": "lo", **(env or {})})


def is_running(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(")")[2].split()[0] != "Z"
    return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def unchecked(plan):
    """The plan with a function that ends its check, for a test that looks at a share or wants a wrong result."""

    def with_own_code(model, mesh):
        model.forward = model.forward
        return model

    return {**plan, "": with_own_code}
