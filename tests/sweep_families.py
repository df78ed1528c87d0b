"""Compares every transformers architecture that can be built small with its sharded form: `make test-families`.

Results are kept in a file, so a run that is stopped goes on where it was. The exit status is 1 if any architecture is
wrong, and 3 if some are still to do.
"""

import argparse
import collections
import json
import os
import signal
import sys
import textwrap
import time
import warnings
from functools import partial
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a published backbone

import torch
import transformers
from small_models import architectures, possible_inputs, small_model
from tqdm import tqdm

import poptorch_shard as ps
from poptorch_shard.collectives.group import ActiveGroup
from poptorch_shard.parameters.record import record_of
from poptorch_shard.sharded import overlap

MATCHES, WARNS, REFUSED, UNBUILT, WRONG = "matches", "matches, with a warning", "refused", "not buildable", "wrong"
SECONDS_TO_BUILD = 20
PARTS = 20
TOLERANCE = 1e-4  # many models compute their norms or softmax in float32


def build(kind):
    """The model, with inputs and a dtype in which it runs forward and backward."""
    model, problem = small_model(kind), None
    for inputs in possible_inputs(model):
        for dtype in (torch.float64, torch.float32):
            try:
                cast = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
                output = model.to(dtype)(**cast)
                values = output.values() if isinstance(output, dict) else output
                total = sum(x.sum() for x in values if torch.is_tensor(x) and x.requires_grad)
                total.backward()
                if total.isfinite():
                    return model, inputs, dtype
            except Exception as error:
                problem = problem or error
    raise problem or ValueError("its output is not finite")


def shard(group, kind, inputs, dtype):
    """Which parameters are split, and the share of the weights that is not, leaving embeddings aside."""
    model = small_model(kind).to(dtype)
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    sizes = {name: p.numel() for name, p in model.named_parameters() if p not in tables and p.ndim > 1}
    specs = record_of(ps.parallelize(model, ps.Mesh.from_shape((-1,)), example_inputs=inputs)).specs
    split = {name for name, p in model.named_parameters() if p in specs}
    return split, sum(size for name, size in sizes.items() if name not in split) / sum(sizes.values())


def judge(kind):
    """The verdict, the reason for it, and the split parameters that the inputs did not reach."""
    signal.alarm(SECONDS_TO_BUILD)
    try:
        dense, inputs, dtype = build(kind)
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, KeyboardInterrupt) and signal.alarm(0):
            raise
        return UNBUILT, repr(error), []
    finally:
        signal.alarm(0)
    unused = {name for name, parameter in dense.named_parameters() if parameter.grad is None}
    dense = small_model(kind)  # a call may have changed the first
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                split, whole = ps.run_replicas(shard, 2, kind, inputs, dtype)[0]
            except ps.ShardError as error:
                return REFUSED, str(error), []
        warning = next((str(each.message) for each in caught if "whole on every replica" in str(each.message)), "")
        if whole > 0.5 and not warning:
            return WRONG, f"{whole:.0%} stays whole without a warning", []
        ps.testing.assert_matches_dense(lambda: dense, inputs, 3, dtype=dtype, tolerance=TOLERANCE, as_example=True)
    except Exception as error:
        return WRONG, repr(error), []
    return WARNS if warning else MATCHES, warning, sorted(split & unused)


def report(results):
    by_verdict = collections.defaultdict(list)
    for kind, result in sorted(results.items()):
        by_verdict[result["verdict"]].append(kind)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    for verdict in (MATCHES, WARNS, REFUSED, UNBUILT, WRONG):
        names = textwrap.fill(", ".join(by_verdict[verdict]), 120, break_on_hyphens=False)
        print(f"\n{verdict}: {len(by_verdict[verdict])}\n{names}")
    for kind in by_verdict[WRONG]:
        print(f"{kind}: {results[kind]['reason']}")
    return bool(by_verdict[WRONG])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types to check, even if they have a result; by default, all")
    parser.add_argument("--results", type=Path, help="by default in build/; delete it to start anew")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no architecture after this time")
    parser.add_argument("--part", type=int, help=f"check one part of {PARTS}; any number will do, such as the day's")
    parser.add_argument("--overlap", action="store_true", help="hide transfers in chunks, as on gloo and NCCL")
    parser.add_argument("--sequence-parallel", action="store_true", help="split the activations between blocks")
    options, start = parser.parse_args(), time.monotonic()
    if options.part is not None:
        options.kinds = sorted(architectures())[options.part % PARTS :: PARTS]
    if unknown := set(options.kinds) - set(architectures()):
        parser.error(f"transformers has no model type {', '.join(sorted(unknown))}")
    name = "families" + "-overlap" * options.overlap + "-sequence" * options.sequence_parallel
    options.results = options.results or Path("build", f"{name}.jsonl")
    if options.overlap:
        ActiveGroup.can_overlap, overlap.LEAST_ON_CPU = lambda *_: True, (3, 1)
    if options.sequence_parallel:
        ps.parallelize = ps.testing.parallelize = partial(ps.parallelize, sequence_parallel=True)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # which no model's `except Exception` swallows
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("a+") as file:
        file.seek(0)
        results = {} if options.kinds else {result["kind"]: result for result in map(json.loads, file)}
        to_do = [kind for kind in options.kinds or architectures() if kind not in results]
        for done, kind in enumerate(tqdm(to_do, disable=None)):
            if time.monotonic() - start > options.seconds:
                print(f"{len(to_do) - done} architectures are still to do; run this again")
                return 3
            verdict, reason, unused = judge(kind)
            results[kind] = {"kind": kind, "verdict": verdict, "reason": reason[:400], "not reached": unused}
            print(json.dumps(results[kind]), file=file, flush=True)
    return int(report(results))


if __name__ == "__main__":
    sys.exit(main())
