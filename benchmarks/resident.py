"""Peak resident memory of a replica while it loads, saves and trains a model that it holds only a share of.

Each figure is the most that any replica's `VmHWM`, which counts mapped files, rises above what it held before.
Linux only. Every measurement has fresh processes, which have run the same code on a tiny model first.
"""

from __future__ import annotations

import gc
import os
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, Callable
from unittest import mock

import torch
from common import Results

import poptorch_shard as ps

TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
LARGE = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12, "vocab_size": 8192}
LOADS = 7  # the first gives the peak, and their median the time
TOKENS, VOCABULARY, WIDTH = 2048, 65536, 1024


def resident(field: str) -> int:
    """This process's "VmRSS", or its peak "VmHWM", in bytes."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def growth(work: Callable[[], Any]) -> tuple[Any, int, float]:
    """The result, the rise of the peak, and the seconds."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, start = resident("VmRSS"), time.perf_counter()
    result = work()
    return result, resident("VmHWM") - before, time.perf_counter() - start


def llama(sizes: dict[str, int], device: str = "meta") -> Any:
    import transformers

    with torch.device(device):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{"num_attention_heads": 16, **sizes}))


def held(model: torch.nn.Module) -> int:
    return sum(getattr(p, "to_local", p.detach)().numel() * p.element_size() for p in model.parameters())


def load(group: ps.collectives.Group, folder: Path, ours: bool) -> tuple[int, float, int]:
    import transformers

    mesh, kind = ps.Mesh.from_shape((-1,), ("tensor",)), transformers.AutoModelForCausalLM
    transformers.logging.disable_progress_bar()

    def read(name: str) -> Any:
        ps.collectives.all_reduce_cross_replica_sum(torch.zeros(1), group)  # so that all start together
        if ours:
            return ps.hf.from_pretrained(kind, folder / name, mesh, dtype=torch.float32)
        split = transformers.DistributedConfig(tp_size=group.size)
        return kind.from_pretrained(folder / name, dtype=torch.float32, distributed_config=split)

    read("tiny")
    shares, peaks, seconds = zip(*(growth(lambda: held(read("large"))) for _ in range(LOADS)))
    return peaks[0], statistics.median(seconds), shares[0]


def trainer(sizes: dict[str, int], mesh: ps.Mesh) -> tuple[Any, torch.optim.Optimizer]:
    """A model from the meta device, after two steps."""
    model, ids = ps.parallelize(llama(sizes), mesh), torch.randint(64, (2, 16))
    for module in (*model.model.layers, model) if mesh.size("data") > 1 else ():
        ps.fully_shard(module, mesh)
    optimizer = torch.optim.AdamW(ps.materialize(model).parameters())
    step = ps.training_model(model, optimizer, mesh, max_grad_norm=1.0)
    assert step(ids, labels=ids) != step(ids, labels=ids)
    return model, optimizer


def save(_: ps.collectives.Group, folder: Path) -> int:
    mesh = ps.Mesh.from_shape((1, -1), ("data", "tensor"))
    for sizes in (TINY, LARGE):
        model, optimizer = trainer(sizes, mesh)
        peak = growth(lambda: ps.save(model, folder / "checkpoint", optimizer))[1]  # noqa: B023
    return peak


def train(_: ps.collectives.Group) -> int:
    mesh = ps.Mesh.from_shape((2, 2), ("data", "tensor"))
    trainer(TINY, mesh)
    return growth(lambda: trainer(LARGE, mesh))[1]


def head_and_loss(group: ps.collectives.Group, together: bool) -> int:
    """Beyond the weight and its gradient."""
    hidden, target = torch.randn(TOKENS, WIDTH, requires_grad=True), torch.randint(VOCABULARY, (TOKENS,))
    weight = torch.randn(VOCABULARY // group.size, WIDTH).div_(WIDTH).requires_grad_()

    def run(rows: slice) -> None:
        if together:
            loss = ps.nn.linear_cross_entropy(hidden[rows], weight, target[rows], group, vocab_size=VOCABULARY)
        else:
            logits = ps.sharded.repcolcol_sharded_matmul(hidden[rows], weight.T, group)
            loss = ps.nn.cross_entropy(logits, target[rows], group, vocab_size=VOCABULARY)
        loss.backward()

    run(slice(2))
    weight.grad = hidden.grad = None
    return growth(lambda: run(slice(None)))[1] - weight.numel() * weight.element_size()


def measure() -> tuple[Results, Results]:
    """The peaks in bytes, and the times of loading."""

    def most(fn: Callable[..., Any], replicas: int, *args: Any) -> Any:
        return max(ps.run_replicas(fn, replicas, *args, backend="shm"))

    dense = held(llama(LARGE))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, sizes in (("tiny", TINY), ("large", LARGE)):
            llama(sizes, "cpu").bfloat16().save_pretrained(folder / name)
        ours, theirs = (ps.run_replicas(load, 4, folder, each, backend="shm") for each in (True, False))
        saving = most(save, 4, folder)
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_=str(2**17)):  # as the manual advises
        training = most(train, 4)
    (peak, seconds, share), (their_peak, their_seconds, _) = (map(max, zip(*each)) for each in (ours, theirs))
    peaks: Results = {
        "load bfloat16 as float32, 4 replicas": {"ours": peak, "own share": share, "transformers": their_peak},
        "save with AdamW, 4 replicas": {"ours": saving, "dense": 3 * dense},
        "train with AdamW and fully_shard, 2x2": {"ours": training, "dense": 4 * dense},
        "head and loss, 2 replicas": {
            "ours": most(head_and_loss, 2, True),
            "dense": 4 * TOKENS * VOCABULARY,
            "split logits": most(head_and_loss, 2, False),
        },
    }
    return peaks, {"load": {"ours": seconds, "transformers": their_seconds}}
