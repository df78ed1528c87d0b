"""Finds out how a transformers model can run on a split sequence, by rehearsing it on a few made-up tokens.

1. The first rehearsal shows which modules call an attention function, and so which list holds the layers.
2. The second follows ids on the positions (`finder.py`), with work on each position alone in the place of attention.
3. The third runs each stage on a part of the positions, as a replica will, and must give that part of the second's
   values. Ids cannot show what depends on a position's place or on the length, nor what a kernel does unseen by torch.
"""

from __future__ import annotations

import math
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..analysis.large_weights import LargeWeights
from ..analysis.rehearsal import Rehearsal
from ..collectives.errors import ShardError
from ..compat.transformers import implementation_of
from ..parameters.record import device_of
from ..plans.dense_rehearsal import dense_rehearsal
from ..plans.transformers.pretrained import is_pretrained
from .attention import check_implementation, problem_with_call, redirected
from .finder import StageFinder, hidden_state_for
from .stages import Layout, Stage, refusal, with_main, wrap

_LENGTHS = (13, 17, 19, 23, 29, 31, 37, 41, 43, 47)  # primes, of which one divides none of a model's sizes


class _Differs(Exception):
    """A stage gives another result on a part of the positions."""


def find_layout(owner: Any) -> Layout:
    """That of a transformers model in its present mode, or a refusal. It sends nothing, and runs no user's hook."""
    check_implementation(owner, owner.config.get_text_config())
    attention, length = _find_attention(owner)
    with _rehearsing(owner) as (rehearsal, call):
        finder = StageFinder(owner, attention, length, rehearsal)
        found = finder.run(call)
    # The model may take the length from a hidden state, and a norm or the output layer need not be a stage.
    others = [stage.path for stage in found.with_head if stage.module not in finder.layers]
    for layout in (found, found.changed([stage.path for stage in found.stages], others)):
        if (problem := _difference_on_a_part(owner, layout, length, finder.outputs)) is None:
            return layout
    raise refusal(f"in {type(owner).__name__}, {problem}")


def _find_attention(owner: Any) -> tuple[list[nn.Module], int]:
    """The modules that call an attention function, and their length. The model may have added a prompt."""
    callers, lengths = [], [_count_tokens(owner)]

    def note(module: nn.Module, query: Tensor, *_: object, **__: object) -> None:
        callers.append(module)
        lengths.append(query.shape[2])

    with _rehearsing(owner) as (_, call):
        call(note)
    return list(dict.fromkeys(callers)), max(lengths)


def _difference_on_a_part(owner: Any, layout: Layout, length: int, outputs: Mapping[nn.Module, Any]) -> str | None:
    """Says which stage does not give its former `outputs` without the first and the last position, if one does not."""
    tolerance = 1e-4 if device_of(owner).type == "cpu" else 3e-3  # a GPU may multiply in TF32
    begun = ["the model"]

    def check_attention(_: nn.Module, *args: Any, **options: Any) -> None:
        if problem := problem_with_call(length - 2, length, *args, **options):
            raise _Differs(problem)

    def on_part(stage: Stage, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def shortened(x: Tensor, dim: int, is_hidden: bool) -> Tensor:
            return (hidden_state_for(stage.path, x, length) if is_hidden else x).narrow(dim, 1, length - 2).clone()

        def checked(x: Tensor) -> Tensor:
            whole: Tensor = outputs[stage.module]
            own, size = whole[:, 1:-1], float(whole.nan_to_num(0, 0, 0).abs().max())
            if x.shape != own.shape or not torch.allclose(x, own, 0, tolerance * size):
                raise _Differs("depends on the length of its input, on a position's place or on other positions")
            return whole.clone() if stage.gives_whole else x

        begun.append(stage.path)
        return with_main(stage.call(forward, args, kwargs, shortened), checked)

    def as_before(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        forward(*args, **kwargs)
        return outputs[layout.holders[-1]]

    with _rehearsing(owner) as (_, call), ExitStack() as stack:
        for stage in layout.with_head:
            wrap(stack, stage.module, partial(on_part, stage))
        wrap(stack, layout.holders[-1], as_before)
        try:
            call(check_attention, failure=lambda error: _Differs(f"fails on a part of the positions: {error}"))
        except _Differs as error:
            return f"{begun[-1]} {error}"
    return None


@contextmanager
def _rehearsing(owner: Any) -> Iterator[tuple[Rehearsal, Callable[..., Any]]]:
    """Stages a rehearsal, and gives it with the function that calls the model."""
    device, tokens = device_of(owner), torch.ones(1, _count_tokens(owner), dtype=torch.long)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    inputs["attention_mask"][0, -1] = 0  # so that the model makes its masks

    def refuse(error: str) -> Exception:
        return refusal(f"{type(owner).__name__} failed in a trial on {tokens.numel()} input_ids: {error}")

    def call(check_attention: Callable[..., None], has_labels: bool = False, failure: Any = refuse) -> Any:
        functions = {m: partial(_attend_alone, check_attention) for m in _configured(owner) if not is_pretrained(m)}
        try:
            with redirected(functions), rehearsal, LargeWeights(device), torch.autocast(device.type, enabled=False):
                return owner(**own, **({"labels": own["input_ids"]} if has_labels else {}))
        except (ShardError, _Differs, MemoryError, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:
            raise failure(f"{error!r:.200}") from error

    with dense_rehearsal(owner, inputs, device) as (rehearsal, own):
        for x in (*owner.parameters(), *owner.buffers()):  # copies, whose rounding would hide much
            x.data = x.data.float() if x.dtype in (torch.float16, torch.bfloat16) else x.data
        yield rehearsal, call


def _configured(owner: nn.Module) -> list[Any]:
    """The modules whose config names an attention function."""
    return [module for module in owner.modules() if implementation_of(vars(module).get("config"))]


def _count_tokens(owner: nn.Module) -> int:
    """A length by which a dim of positions can be told from all others."""
    sizes = {n for module in _configured(owner) for n in vars(module.config).values() if type(n) is int and n}
    return next((length for length in _LENGTHS if all(size % length for size in sizes)), _LENGTHS[-1])


def _attend_alone(check: Callable[..., None], config: object, module: nn.Module, *args: Any, **options: Any) -> Any:
    """In the place of attention: each position's result depends on its own query, key and value alone."""
    check(module, *args, **options)
    query, key, value = args[:3]
    out = query.sum(3, keepdim=True).expand(*query.shape[:3], value.shape[3]) / math.sqrt(query.shape[3])
    if key.shape[2] == query.shape[2]:
        own = value + key.sum(3, keepdim=True) / math.sqrt(key.shape[3])
        out = out + own.repeat(1, query.shape[1] // key.shape[1], 1, 1)
    return out.to(value.dtype).transpose(1, 2).contiguous(), None
