"""SmolLM2-135M-Instruct in bfloat16 on 2 replicas: a generated token, and a training step of 2 x 256 tokens.

It downloads 270 MB. The contenders are those of models.py. DTensor cannot split the 3 key heads over 2 replicas, so
there attention stays whole. "products at peak" is the time that the step's products would take at the best rate
that the two cores reach in one matmul each, so its ratio is the share of that rate which our step reaches.
"""

from __future__ import annotations

import argparse
import importlib.util
import time
from functools import partial
from typing import Any, Callable

import torch
from common import ASLEEP, Contender, Results, launch, parse, race
from models import (
    dense_trainer,
    dtensor_trainer,
    generator,
    our_trainer,
    with_dtensor,
    with_same_kernel,
    with_threads,
)
from torch import Tensor
from tqdm import tqdm

import poptorch_shard as ps

NAME, NEW_TOKENS, BATCH, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 2, 256


def load() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    for parameter in model.parameters():  # out of the mapped file, as the shards are
        parameter.data = parameter.data.clone()
    return model


def text() -> Tensor:
    """Counting, whose next token is so clear that no rounding changes it."""
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(NAME)(", ".join(map(str, range(1, 300)))).input_ids
    return torch.tensor(ids[: BATCH * LENGTH]).view(BATCH, LENGTH)


def contenders(group: ps.collectives.Group, work: str) -> dict[str, Contender | None]:
    ids, is_token = text(), work == "token"
    generate = partial(generator, count=NEW_TOKENS)
    ours, dense = (generate, generate) if is_token else (our_trainer, dense_trainer)
    expected = dense(load(), ids)()
    check = partial(torch.testing.assert_close, expected=expected, rtol=0 if is_token else 0.02, atol=0)
    dtensor = generate(with_dtensor(load(), gathers_logits=True), ids) if is_token else dtensor_trainer(load(), ids)
    found: dict[str, Contender | None] = {
        "ours": Contender(ours(ps.parallelize(load(), ps.Mesh.from_shape((-1,))), ids), check),
        "DTensor": Contender(dtensor, check),
    }
    makers: dict[str, Callable[[], Any]] = {"dense, 2 threads": load}
    if is_token:  # for more rows our kernel is torch's
        makers["same kernel, 2 threads"] = lambda: with_same_kernel(load())
    for label, make in makers.items():
        found[label] = ASLEEP if group.rank else Contender(partial(with_threads, 2, dense(make(), ids)), check)
    return found


def seconds_at_peak(group: ps.collectives.Group) -> float:
    """A weight takes 6 operations for each token, and so does each feature of attention for each earlier position."""
    model, rates = load(), []
    config, weights = model.config, sum(p.numel() for p in model.parameters() if p.ndim == 2)
    operations = 6 * BATCH * LENGTH * (weights + config.num_hidden_layers * config.hidden_size * LENGTH)
    for size in (512, 768, 1024):
        x = torch.randn(size, size, dtype=torch.bfloat16)
        for _ in range(20):
            start = time.perf_counter()
            torch.nn.functional.linear(x, x)
            rates.append(2 * size**3 / (time.perf_counter() - start))
    return float(operations / ps.collectives.all_reduce_cross_replica_sum(torch.tensor(max(rates)), group))


def measure(group: ps.collectives.Group, options: argparse.Namespace) -> Results:
    results = {}
    work = [what for what in ("token", "training step") if options.only in f"SmolLM2 {what}"]
    for what in tqdm(work, "SmolLM2", disable=group.rank > 0, leave=False):
        times = race(contenders(group, what), max(3, options.rounds // 4))
        if what == "token":
            times = {who: seconds and seconds / NEW_TOKENS for who, seconds in times.items()}
        else:
            times["products at peak"] = seconds_at_peak(group)
        results[f"SmolLM2 {what}"] = times
    return results


if __name__ == "__main__":
    arguments = parse(__doc__)
    if importlib.util.find_spec("transformers") and torch.__version__ >= "2.13":
        launch(measure, arguments)
    else:
        print("skipped: this needs transformers and torch 2.13")
