"""Whole models on 2 replicas: a training step of a random Llama, and a generated token of it and of distilgpt2.

"same kernel" is the dense model with our local kernel in its linear layers, so that sharding is credited only with the
rest. DTensor runs on gloo, and "on shm" over our back end for torch.distributed.

The second replica sleeps while a dense model runs. Every training step ends with torch's fused AdamW.

On GPUs there is a replica for each, and only the training step, of a larger Llama in bfloat16.
"""

from __future__ import annotations

import argparse
import importlib.util
from functools import partial, wraps
from typing import Any, Callable

import torch
import torch.nn.functional as F
from common import ASLEEP, Contender, Results, dtype_on, launch, parse, race, torchs_mesh
from torch import Tensor, nn
from tqdm import tqdm

import poptorch_shard as ps
from poptorch_shard.sharded import kernel

NEW_TOKENS, BATCH, LENGTH, VOCABULARY = 32, 4, 128, 8000
WORK = [("Llama", "training step"), ("Llama", "token"), ("distilgpt2", "token")]
LLAMA = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 12}
GPU_LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "num_attention_heads": 16}
GPU_LENGTH, GPU_VOCABULARY = 1024, 32000


def load(name: str, device: str = "cpu") -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name == "Llama":
        torch.manual_seed(0)
        sizes = {"vocab_size": VOCABULARY, **LLAMA} if device == "cpu" else {"vocab_size": GPU_VOCABULARY, **GPU_LLAMA}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).to(device, dtype_on(device))
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    for parameter in model.parameters():  # out of the mapped file, as the shards are
        parameter.data = parameter.data.clone()
    return model


class SameKernel(nn.Module):
    """A linear layer as a replica by itself would run it. GPT-2's weights are transposed for that."""

    def __init__(self, dense: Any) -> None:
        super().__init__()
        self.weight = dense.weight if isinstance(dense, nn.Linear) else nn.Parameter(dense.weight.T.contiguous())
        self.bias = dense.bias

    def forward(self, x: Tensor) -> Tensor:
        return kernel.linear(x, self.weight, self.bias)


def with_same_kernel(model: Any) -> Any:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ in ("Linear", "Conv1D"):
                setattr(parent, name, SameKernel(child))
    return model


def generator(model: Any, ids: Tensor, compiled: bool = False, count: int = NEW_TOKENS) -> Callable[[], Tensor]:
    """Compiled code is faster with a cache of fixed size, and eager code with one that grows."""
    options = {"do_sample": False, "pad_token_id": 0, "eos_token_id": None, "max_new_tokens": count}
    if compiled:
        eager, step = model.forward, torch.compile(model.forward, fullgraph=True, dynamic=False)
        model.forward = wraps(eager)(lambda **batch: (step if batch["input_ids"].shape[1] == 1 else eager)(**batch))
    return partial(model.eval().generate, ids[:1, :8], cache_implementation="static" if compiled else None, **options)


def trainer(model: Any, backward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    kinds: dict[type, list[Tensor]] = {}  # a fused step cannot mix DTensors with plain ones
    for parameter in model.parameters():
        kinds.setdefault(type(parameter), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in kinds.values()], lr=1e-5, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = backward()
        optimizer.step()
        return loss

    return step


def dense_trainer(model: Any, ids: Tensor, compiled: bool = False) -> Callable[[], Tensor]:
    run = torch.compile(model, fullgraph=True) if compiled else model

    def backward() -> Tensor:
        (loss := run(ids, labels=ids, use_cache=False).loss).backward()
        return loss.detach()

    return trainer(model, backward)


def our_trainer(model: Any, ids: Tensor, compiled: bool = False) -> Callable[[], Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    run = torch.compile(model, fullgraph=True) if compiled else model
    return partial(ps.training_model(run, optimizer, ps.Mesh.from_shape((-1,))), ids, labels=ids, use_cache=False)


def with_dtensor(model: Any, mesh: Any = None, gathers_logits: bool = False) -> Any:
    """torch's tensor parallelism with the same splits. Attention stays whole unless the key heads divide evenly."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = mesh or torchs_mesh(model.device.type)
    plan: dict[str, Any] = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(
            output_layouts=Replicate() if gathers_logits else None, use_local_output=gathers_logits
        ),
    }
    attention = [] if model.config.num_key_value_heads % mesh.size() else [("self_attn", "q k v", "o")]
    for block, columns, row in (*attention, ("mlp", "gate up", "down")):
        plan.update({f"model.layers.*.{block}.{name}_proj": ColwiseParallel() for name in columns.split()})
        plan[f"model.layers.*.{block}.{row}_proj"] = RowwiseParallel()
    parallelize_module(model, mesh, plan)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    return model


def dtensor_trainer(model: Any, ids: Tensor, compiled: bool = False, mesh: Any = None) -> Callable[[], Tensor]:
    """With torch's loss on split logits."""
    from torch.distributed.tensor.parallel import loss_parallel

    with_dtensor(model, mesh)
    body, target = torch.compile(model.model) if compiled else model.model, F.pad(ids[:, 1:], (0, 1), value=-100)

    def backward() -> Tensor:
        logits = model.lm_head(body(ids, use_cache=False).last_hidden_state)
        with loss_parallel():
            (loss := F.cross_entropy(logits.flatten(0, 1).float(), target.flatten())).backward()
        return loss.detach().full_tensor()

    return trainer(model, backward)


def with_threads(count: int, run: Callable[[], Tensor]) -> Tensor:
    torch.set_num_threads(count)
    try:
        return run()
    finally:
        torch.set_num_threads(1)


def contenders(group: ps.collectives.Group, name: str, work: str) -> dict[str, Contender | None]:
    ids = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    ours, dense = (generator, generator) if work == "token" else (our_trainer, dense_trainer)
    check = partial(torch.testing.assert_close, expected=dense(load(name), ids)(), rtol=1e-5, atol=0)
    found: dict[str, Contender | None] = {}
    for label, compiled in (("ours", False), ("ours, compiled", True)):
        found[label] = Contender(ours(ps.parallelize(load(name), ps.Mesh.from_shape((-1,))), ids, compiled), check)
    for label, compiled in (("DTensor", False), ("DTensor, compiled", True)) if work != "token" else ():
        found[label] = Contender(dtensor_trainer(load(name), ids, compiled), check)
    if work != "token":
        on_shm = ps.Mesh.from_shape((-1,)).to_device_mesh()
        found["DTensor on shm"] = Contender(dtensor_trainer(load(name), ids, mesh=on_shm), check)
    for label, change, compiled, threads in (
        ("dense, 1 thread", None, False, 1),
        ("dense, 2 threads", None, False, 2),
        ("dense, compiled, 2 threads", None, True, 2),
        ("same kernel, 1 thread", with_same_kernel, False, 1),
        ("same kernel, 2 threads", with_same_kernel, False, 2),
        *([("same kernel, compiled, 2 threads", with_same_kernel, True, 2)] if work == "token" else []),
    ):
        found[label] = ASLEEP
        if not group.rank:
            run = dense(change(load(name)) if change else load(name), ids, compiled)
            found[label] = Contender(partial(with_threads, threads, run), check)
    return found


def gpu_contenders(group: ps.collectives.Group) -> dict[str, Contender | None]:
    ids = torch.randint(GPU_VOCABULARY, (BATCH, GPU_LENGTH), generator=torch.Generator().manual_seed(0)).to("cuda")
    llama, mesh = partial(load, "Llama", "cuda"), ps.Mesh.from_shape((-1,))
    check = partial(torch.testing.assert_close, expected=dense_trainer(llama(), ids)(), rtol=1e-3, atol=0)
    found: dict[str, Contender | None] = {}
    for suffix, compiled in (("", False), (", compiled", True)):
        found[f"ours{suffix}"] = Contender(our_trainer(ps.parallelize(llama(), mesh), ids, compiled), check)
        found[f"DTensor{suffix}"] = Contender(dtensor_trainer(llama(), ids, compiled), check)
        found[f"dense, 1 GPU{suffix}"] = (
            ASLEEP if group.rank else Contender(dense_trainer(llama(), ids, compiled), check)
        )
    return found


def measure(group: ps.collectives.Group, options: argparse.Namespace) -> Results:
    results = {}
    on_gpu = options.device == "cuda"
    work = [(name, what) for name, what in (WORK[:1] if on_gpu else WORK) if options.only in f"{name} {what}"]
    for name, what in tqdm(work, "models", disable=group.rank > 0, leave=False):
        torch.compiler.reset()
        times = race(
            gpu_contenders(group) if on_gpu else contenders(group, name, what), max(3, options.rounds * 2 // 3)
        )
        results[f"{name} {what}"] = {who: t and t / (NEW_TOKENS if what == "token" else 1) for who, t in times.items()}
    return results


if __name__ == "__main__":
    arguments = parse(__doc__, devices=True)
    if importlib.util.find_spec("transformers") and torch.__version__ >= "2.13":
        launch(measure, arguments)
    else:
        print("skipped: this needs transformers and torch 2.13")
