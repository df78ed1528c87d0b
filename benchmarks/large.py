"""A random Llama of 1.5 billion parameters is created, saved, loaded and generates on 4 replicas.

It needs 9 GB of memory and 6 GB of disk, so `make bench` leaves it out. The peaks are of the whole process.
"""

from __future__ import annotations

import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from common import size_name
from resident import llama, resident

import poptorch_shard as ps

SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 27, "vocab_size": 32000}


def tokens(model: Any) -> list[int]:
    ids = model.eval().generate(torch.arange(3, 11)[None], max_new_tokens=8, do_sample=False, pad_token_id=0)
    return list(ids[0].tolist())


def create(group: ps.collectives.Group, folder: Path) -> tuple[list[int], int]:
    model = ps.materialize(ps.parallelize(llama(SIZES), ps.Mesh.from_shape((-1,))))
    ps.hf.save_pretrained(model, folder, max_shard_size="2GB")
    return tokens(model), resident("VmHWM")


def load(group: ps.collectives.Group, folder: Path) -> tuple[list[int], int]:
    return tokens(
        ps.hf.from_pretrained(transformers.AutoModelForCausalLM, folder, ps.Mesh.from_shape((-1,)))
    ), resident("VmHWM")


def main() -> None:
    count, texts = llama(SIZES).num_parameters(), []
    print(f"{count:,} parameters, {size_name(4 * count)} in float32")
    with tempfile.TemporaryDirectory() as scratch:
        for name, work in (("create, save and generate", create), ("load and generate", load)):
            start = time.perf_counter()
            generated, peaks = zip(*ps.run_replicas(work, 4, Path(scratch), backend="shm"))
            texts += generated
            print(
                f"{name}: {size_name(max(peaks))} ({max(peaks) / 4 / count:.2f}), {time.perf_counter() - start:.0f} s"
            )
    assert all(text == texts[0] for text in texts), texts


if __name__ == "__main__":
    main()
