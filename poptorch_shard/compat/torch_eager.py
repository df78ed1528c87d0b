"""Has what torch would compile run as plain operators, for a `DispatchMode` to follow. Checked on torch 2.10 and 2.13.

The changes to torch last as long as a block. Other threads compile nothing meanwhile, and get their usual results.
"""

from __future__ import annotations

import importlib
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from .torch import map_nested

_FLEX = "torch.nn.attention.flex_attention"
_SCORES = 1 << 24  # that are held at a time. Flex attention is used for sequences whose scores fit in no memory.


@contextmanager
def without_compiling(running: list[str]) -> Iterator[None]:
    """From torch 2.6. `running` names the operators, such as "cond", whose branches or bodies are running.

    Under a `DispatchMode`, Dynamo would else compile the mode's code in their place, and give them up for good.
    """
    threads = {threading.get_ident()}
    with ExitStack() as stack:
        stack.callback(threads.clear)  # what is imported in the block may keep a replacement

        def replace(owner: Any, name: str, new: Callable[..., Any]) -> None:
            def either(*args: Any, **kwargs: Any) -> Any:
                return new(own, *args, **kwargs) if threading.get_ident() in threads else own(*args, **kwargs)

            own: Any = getattr(owner, name, None)
            if own is not None:
                stack.callback(setattr, owner, name, own)
                setattr(owner, name, wraps(own)(either))

        def stop_dynamo() -> None:
            if set_stance := getattr(importlib.import_module("torch._dynamo"), "set_stance", None):
                stack.enter_context(set_stance("force_eager"))

        def compile_later(own: Any, /, *args: Any, **kwargs: Any) -> Any:
            stop_dynamo()
            return own(*args, **kwargs)

        def run_plainly(own: Any, op: Any, key: object, /, *args: Any, **kwargs: Any) -> Any:
            if (kernel := op.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)) is None:
                return own(op, key, *args, **kwargs)  # such as an autograd Function under `vmap`
            if op.name() == "flex_attention":
                return _flex_attention(*args, **kwargs)
            replace(sys.modules[kernel.__module__], "_get_current_dispatch_mode", lambda _: None)  # or it would refuse
            running.append(op.name())
            try:
                return _both_branches(*args) if op.name() == "cond" else kernel(*args, **kwargs)
            finally:
                running.pop()

        if "torch._dynamo" in sys.modules:
            stop_dynamo()
        else:  # importing it takes seconds, and nothing is compiled yet
            replace(torch, "compile", compile_later)
        replace(getattr(torch._ops, "HigherOrderOperator", None), "dispatch", run_plainly)
        replace(sys.modules.get(_FLEX), "_validate_device", lambda *_: None)  # which refuses gradients on a CPU
        yield


def _both_branches(condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    """Made-up weights do not tell which one the real call takes."""

    def choose(a: Any, b: Any) -> Any:
        is_alike = isinstance(a, Tensor) and a.shape == b.shape
        return torch.where(condition.reshape(()), a, b) if is_alike else a if condition else b

    return map_nested(choose, if_true(*operands), if_false(*operands))


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask: Any, *rest: Any) -> Any:
    """torch's own plain form, on some queries at a time. It also skips the blocks that the compiled kernel would."""
    plain: Any = sys.modules["torch._higher_order_ops.flex_attention"]
    *_, height, width, mask_mod = mask
    spare = key.shape[2] // width + 1  # a column for the entries that are not in use
    blocks = mask[2].new_zeros((*mask[2].shape, spare + 1))
    for counts, columns in (mask[2:4], mask[4:6])[: 1 + (mask[4] is not None)]:  # partly and wholly visible
        is_used = torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]
        blocks = blocks.scatter(-1, columns.long().where(is_used, spare).clamp(max=spare), 1)
    step = _SCORES // (query.shape[0] * query.shape[1] * key.shape[2] or 1) or 1

    def attend(start: int) -> Any:
        def score(x: Tensor, b: Tensor, h: Tensor, row: Tensor, *others: Tensor) -> Any:
            return score_mod(x, b, h, row + start, *others)

        def is_visible(b: Tensor, h: Tensor, row: Tensor, column: Tensor, *others: Tensor) -> Any:
            block = blocks[b % blocks.shape[0], h % blocks.shape[1], (row + start) // height, column // width]
            return mask_mod(b, h, row + start, column, *others) & (block > 0)

        return plain.math_attention(query[:, :, start : start + step], key, value, score, (is_visible,), *rest)

    out, *statistics = (torch.cat(parts, 2) for parts in zip(*map(attend, range(0, query.shape[2], step))))
    return (plain._permute_strides(out, query.stride()), *statistics)
