"""distilgpt2 on 2 replicas beside the dense model: one generated token, and one clipped AdamW step.

Sharding also stores GPT-2's Conv1D weights transposed, which is faster by itself. So "transposed" is the dense
model with only that change. The second replica sleeps while a dense model runs.
"""

from __future__ import annotations

import argparse
import importlib.util
from functools import partial
from typing import Any, Callable

import torch
from common import Contender, Results, launch, parse, race
from torch import Tensor, nn
from tqdm import tqdm

import poptorch_shard as ps

NEW_TOKENS, BATCH, LENGTH = 32, 4, 128
DENSE = {
    "dense, 1 thread": (False, 1),
    "dense, 2 threads": (False, 2),
    "transposed, 1 thread": (True, 1),
    "transposed, 2 threads": (True, 2),
}


def load(transposed: bool = False) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    for parameter in model.parameters():  # out of the mapped file, as the shards are
        parameter.data = parameter.data.clone()
    for parent in list(model.modules()) if transposed else ():
        for name, child in parent.named_children():
            if type(child).__name__ == "Conv1D":
                linear = nn.Linear(*child.weight.shape)
                linear.load_state_dict({"weight": child.weight.T, "bias": child.bias})
                setattr(parent, name, linear)
    return model


def halved(model: Any) -> Any:
    """The transposed model with half of every matrix: a replica's work, if communication were free."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            dim = int(name.endswith("c_proj"))
            layer.weight = nn.Parameter(layer.weight.chunk(2, dim)[0].clone())
            if layer.bias is not None and dim == 0:
                layer.bias = nn.Parameter(layer.bias.chunk(2)[0].clone())
        elif hasattr(layer, "split_size"):
            layer.split_size //= 2
    return model


def generator(model: Any, ids: Tensor) -> Callable[[], Tensor]:
    return partial(
        model.generate, ids[:1, :8], do_sample=False, pad_token_id=0, eos_token_id=None, max_new_tokens=NEW_TOKENS
    )


def dense_trainer(model: Any, ids: Tensor) -> Callable[[], Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = model(ids, labels=ids).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


def with_threads(count: int, run: Callable[[], Tensor]) -> Tensor:
    torch.set_num_threads(count)
    try:
        return run()
    finally:
        torch.set_num_threads(1)


def measure(group: ps.collectives.Group, options: argparse.Namespace) -> Results:
    ids, mesh, results = torch.randint(50257, (BATCH, LENGTH)), ps.Mesh.from_shape((-1,)), {}
    for work in tqdm(["token", "training step"], "distilgpt2", disable=group.rank > 0, leave=False):
        make, model = generator if work == "token" else dense_trainer, ps.parallelize(load(), mesh)
        check = partial(torch.testing.assert_close, expected=make(load(), ids)(), rtol=1e-5, atol=0)
        step = ps.training_model(model, torch.optim.AdamW(model.parameters(), lr=1e-5), mesh, max_grad_norm=1.0)
        contenders = {
            "ours": Contender(generator(model, ids) if work == "token" else partial(step, ids, labels=ids), check)
        }
        for name, (transposed, threads) in DENSE.items():
            asleep = Contender(lambda: None, lambda _: None)
            contenders[name] = (
                asleep if group.rank else Contender(partial(with_threads, threads, make(load(transposed), ids)), check)
            )
        if work == "token":  # its tokens mean nothing, so there is nothing to check
            contenders["half, no communication"] = Contender(generator(halved(load(True)), ids), lambda _: None)
        times = race(contenders, options.rounds if work == "token" else max(3, options.rounds // 2))
        results[work] = {name: time and time / (NEW_TOKENS if work == "token" else 1) for name, time in times.items()}
    return results


if __name__ == "__main__":
    arguments = parse(__doc__)
    if importlib.util.find_spec("transformers"):
        launch(measure, arguments)
    else:
        print("skipped: this needs transformers")
