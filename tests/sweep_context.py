"""Compares every causal language model of transformers that can be built small with its step on a context axis.

Run `python tests/sweep_context.py [model types]`. The exit status is 1 if any is wrong, or fails with an error that
is not a refusal by name.
"""

import argparse
import collections
import os
import signal
import sys
import textwrap
import warnings

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a published backbone

import torch
import transformers
from small_models import WORDS, small_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

import poptorch_shard as ps

MATCHES, REFUSED, UNBUILT, WRONG = "matches", "refused", "not buildable", "wrong"
SECONDS_TO_BUILD, LENGTH = 20, 20
TOLERANCE = 1e-4  # many models compute their norms, softmax or loss in float32
# So that windows and the like are shorter than the sequence.
SHORT = {"sliding_window": 5, "attention_chunk_size": 6, "floor_scale": 4, "index_topk": 4, "keep_window_size": 4}


def build(kind, attention):
    defaults = getattr(transformers, CLASSES[kind]).config_class()
    options = {name: size for name, size in SHORT.items() if getattr(defaults, name, None)}
    options.update({name: True for name in ("is_decoder", "output_router_logits") if hasattr(defaults, name)})
    model = small_model(kind, CLASSES[kind], **options)
    if attention is not None:
        model.set_attn_implementation(attention)
    return model


def batch():
    """A row with padding on the right, and one with padding on the left."""
    tokens = torch.randint(50, WORDS, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    mask = torch.stack([torch.arange(LENGTH) < LENGTH - 3, torch.arange(LENGTH) > 1]).long()
    labels = tokens.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def dense_results(model):
    output = model(**batch(), output_hidden_states=True)
    output.loss.backward()
    assert output.loss.isfinite()
    return [output.loss.detach(), gradients(model), output.logits.detach(), output.hidden_states]


def split_results(group, kind, attention):
    model, mesh = build(kind, attention), ps.Mesh.from_shape((-1,), ("context",))
    step = ps.training_model(model, torch.optim.SGD(model.parameters(), lr=0), mesh, context_axis="context")
    loss = step(**batch())
    output = ps.inference_model(model, mesh, context_axis="context")(**batch(), output_hidden_states=True)
    return [loss, gradients(model), output.logits, output.hidden_states]


def judge(kind, attention=None):
    """The verdict, and the reason for it."""
    signal.alarm(SECONDS_TO_BUILD)
    try:
        expected = dense_results(build(kind, attention))
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, KeyboardInterrupt) and signal.alarm(0):
            raise
        return UNBUILT, repr(error)
    finally:
        signal.alarm(0)
    try:
        for actual in ps.run_replicas(split_results, 3, kind, attention):
            torch.testing.assert_close(actual, expected, rtol=TOLERANCE, atol=TOLERANCE)
    except Exception as error:
        is_named = isinstance(error, ps.ShardError) and "context_axis cannot split" in str(error)
        return REFUSED if is_named else WRONG, repr(error)
    return MATCHES, ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types to check; by default, all")
    parser.add_argument("--attention", choices=["eager", "sdpa"], help="by default, each model's own choice")
    options, by_verdict = parser.parse_args(), collections.defaultdict(list)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "context_axis saves no")  # a layer that runs whole would match too easily
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # which no model's `except Exception` swallows
    for kind in options.kinds or sorted(CLASSES):
        verdict, reason = judge(kind, options.attention)
        by_verdict[verdict].append(kind)
        print(f"{kind}: {verdict} {reason[:300]}", flush=True)
    print(f"\ntransformers {transformers.__version__}, torch {torch.__version__}")
    for verdict in (MATCHES, REFUSED, UNBUILT, WRONG):
        names = textwrap.fill(", ".join(by_verdict[verdict]), 120, break_on_hyphens=False)
        print(f"\n{verdict}: {len(by_verdict[verdict])}\n{names}")
    return int(bool(by_verdict[WRONG]))


if __name__ == "__main__":
    sys.exit(main())
