"""Inputs that are too large for one device: what a replica saves for backward, and the time of a training step.

Memory is the bytes of all tensors that autograd saves in one step, without the weights, on the fullest of 4 replicas.
Time is that of 2 replicas, against the dense model on one thread while the other core sleeps.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import runpy
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple

import torch
from common import ASLEEP, Contender, Results, parse, race, table
from torch import Tensor, nn

import poptorch_shard as ps

SIDE, TOKENS, MOST_ROUNDS = 1024, 8192, 3  # a step takes seconds


class Training(NamedTuple):
    """A model, and a step that returns its loss and leaves its weights as they are."""

    model: nn.Module
    step: Callable[[], Tensor]


def plain_training(model: nn.Module, loss_fn: Callable[[], Any]) -> Training:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def step() -> Tensor:
        optimizer.zero_grad()
        (loss := loss_fn()).backward()
        optimizer.step()
        return torch.tensor(loss.item())

    return Training(model, step)


def unet(replicas: int | None) -> Training:
    """The example's U-Net, on a field that is split by rows, and on 4 replicas by columns too; or dense."""
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "unet_field.py"))
    torch.manual_seed(0)
    model, fields = example["UNet"](width=16, depth=3), example["make_field"](SIDE, SIDE)
    if replicas is not None:
        mesh = ps.Mesh.from_shape((2, 2) if replicas == 4 else (replicas,))
        fields = [ps.shard_tensor(field, mesh, [ps.Shard(2), ps.Shard(3)][: mesh.ndim]) for field in fields]
    return plain_training(model, lambda: nn.functional.mse_loss(model(fields[0]), fields[1]))


def llama(replicas: int | None) -> Training:
    """Split over a context axis of `replicas`, or dense."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=2048, max_position_embeddings=TOKENS, use_cache=False)
    model, ids = LlamaForCausalLM(config), torch.randint(config.vocab_size, (1, TOKENS))
    if replicas is None:
        return plain_training(model, lambda: model(input_ids=ids, labels=ids).loss)
    optimizer, mesh = torch.optim.SGD(model.parameters(), lr=0.0), ps.Mesh.from_shape((replicas,), ("context",))
    step = ps.training_model(model, optimizer, mesh, context_axis="context")
    return Training(model, partial(step, input_ids=ids, labels=ids))


# Each case, and the package that it needs.
CASES: dict[str, tuple[Callable[[int | None], Training], str]] = {
    f"U-Net, {SIDE}x{SIDE}": (unet, "torch"),
    f"Llama, {TOKENS:,} tokens": (llama, "transformers"),
}


def saved_bytes(training: Training) -> tuple[int, Tensor]:
    """What one step saves for backward, and its loss."""
    sizes = {}

    def note(x: Tensor) -> Tensor:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = training.step()
    weights = {parameter.untyped_storage().data_ptr() for parameter in training.model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights), loss


def memory(group: ps.collectives.Group, name: str) -> tuple[int, Tensor]:
    return saved_bytes(CASES[name][0](group.size))


def seconds(group: ps.collectives.Group, name: str, loss: Tensor, rounds: int) -> dict[str, float | None]:
    make, check = CASES[name][0], partial(torch.testing.assert_close, loss)
    dense = Contender(make(None).step, check) if group.rank == 0 else ASLEEP
    return race({"ours": Contender(make(group.size).step, check), "dense": dense}, rounds)


def main(options: argparse.Namespace) -> None:
    saved: Results = {}
    times: Results = {}
    for name, (make, package) in CASES.items():
        if options.only not in name or not importlib.util.find_spec(package):
            continue
        dense, loss = saved_bytes(make(None))
        sizes, losses = zip(*ps.run_replicas(memory, 4, name))
        torch.testing.assert_close(losses, (loss,) * 4)
        saved[f"{name}: saved on 4 replicas"] = {"ours": float(max(sizes)), "dense": float(dense)}
        rounds = min(options.rounds, MOST_ROUNDS)
        times[f"{name}: step on 2 replicas"] = ps.run_replicas(seconds, 2, name, loss, rounds, backend="shm")[0]
    print(f"{table(saved, unit='B')}\n\n{table(times)}\n" if saved else "no case can run here", flush=True)
    for work, row in {**saved, **times}.items():
        print(f"{work}: {(row['ours'] or 0) / (row['dense'] or 1):.3f} of dense", flush=True)
    if options.json:
        options.json.write_text(json.dumps({**saved, **times}))


if __name__ == "__main__":
    main(parse(__doc__))
