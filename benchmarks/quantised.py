"""SmolLM2 on two replicas with bfloat16, int8 and NF4 weights: memory, the peak while loading, and a token's time.

Memory is the most of any replica. Each peak has fresh processes, which have loaded a tiny model in the same way first.
The rows that say "dense" are transformers' own model of that kind, on one of the two cores.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import tempfile
from functools import partial
from typing import Any

import torch
from common import ASLEEP, Contender, Results, parse, race, table
from resident import TINY, growth, llama

import poptorch_shard as ps

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", 32
KINDS = ("bfloat16", "int8", "NF4")


def settings(kind: str) -> dict[str, Any]:
    import transformers

    transformers.logging.disable_progress_bar()
    config: Any = None
    if kind == "int8":
        from torchao.quantization import Int8WeightOnlyConfig

        config = transformers.TorchAoConfig(Int8WeightOnlyConfig())
    elif kind == "NF4":
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    return {"dtype": torch.bfloat16, "quantization_config": config}


def load(name: str, kind: str, sharded: bool = True) -> Any:
    from transformers import AutoModelForCausalLM

    if not sharded:
        return AutoModelForCausalLM.from_pretrained(name, **settings(kind))
    return ps.hf.from_pretrained(AutoModelForCausalLM, name, ps.Mesh.from_shape((-1,)), **settings(kind))


def memory(_: ps.collectives.Group, tiny: str, kind: str) -> tuple[int, int]:
    """The bytes of this replica's weights, and the rise of its peak."""
    load(tiny, kind)
    model, peak, _ = growth(partial(load, MODEL, kind))
    return sum(ps.to_local(weight.detach()).nbytes for weight in model.parameters()), peak


@torch.no_grad()
def next_token(model: Any) -> Any:
    """A function that gives the logits of one more token after the prompt."""
    ids = torch.arange(1000, 1001 + PROMPT)[None]
    cache = model(ids[:, :-1]).past_key_values

    @torch.no_grad()
    def run() -> torch.Tensor:
        logits = model(ids[:, -1:], past_key_values=cache).logits
        cache.crop(-1)
        return logits.float()  # type: ignore[no-any-return]

    return run


def is_close(expected: torch.Tensor, logits: torch.Tensor) -> None:
    """As far as bfloat16 allows."""
    assert (error := (logits - expected).norm() / expected.norm()) < 0.1, error


def token_times(group: ps.collectives.Group, rounds: int) -> Results:
    contenders = {}
    for kind in KINDS:
        ours = next_token(load(MODEL, kind))
        contenders[f"{kind} sharded"] = Contender(ours, lambda _: None)
        check, dense = partial(is_close, ours()), None if group.rank else next_token(load(MODEL, kind, sharded=False))
        contenders[f"{kind} dense"] = ASLEEP if dense is None else Contender(dense, check)
    times = race(contenders, rounds, seconds=0.1)
    return {f"token, {how}": {kind: times[f"{kind} {how}"] for kind in KINDS} for how in ("sharded", "dense")}


def main(options: argparse.Namespace) -> None:
    if missing := [name for name in ("transformers", "torchao", "bitsandbytes") if not importlib.util.find_spec(name)]:
        print(f"this needs {', '.join(missing)}")
        return
    sizes: Results = {"weights": {}, "peak while loading": {}}
    with tempfile.TemporaryDirectory() as tiny:
        llama(TINY, "cpu").save_pretrained(tiny)
        for kind in KINDS:
            measured = ps.run_replicas(memory, 2, tiny, kind, backend="shm")
            sizes["weights"][kind], sizes["peak while loading"][kind] = map(max, zip(*measured))
    print(table(sizes, unit="B"), flush=True)
    times = ps.run_replicas(token_times, 2, options.rounds, backend="shm")[0]
    print(f"\n{table(times)}")
    if options.json:
        options.json.write_text(json.dumps({**sizes, **times}))


if __name__ == "__main__":
    main(parse(__doc__))
