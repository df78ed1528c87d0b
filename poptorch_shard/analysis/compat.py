"""The private names of torch that the analysis needs. Checked on torch 2.0 and 2.13."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch
from torch.utils.hooks import RemovableHandle

without_modes = _python_dispatch._disable_current_modes
PRE_HOOKS = "_forward_pre_hooks"
HOOK_TABLES = ("_forward_hooks", PRE_HOOKS, "_backward_hooks", "_backward_pre_hooks")
COMPILED_CALL = "_compiled_call_impl"  # what `Module.compile` sets


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """One that does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def memory_of(x: Tensor) -> object:
    """A key that views of one tensor share, and that keeps no memory alive."""
    return StorageWeakRef(x.untyped_storage())


def is_inside_function() -> bool:
    """Whether the `forward` of a custom autograd Function is running."""
    return not torch._C._is_fwd_grad_enabled()


def count_hooks() -> int:
    """A number that grows with each hook that is registered anywhere."""
    return RemovableHandle.next_id


def global_hooks() -> list[dict[int, Any]]:
    """The tables of the hooks that run around the calls of all modules."""
    return [getattr(nn.modules.module, f"_global{table}") for table in HOOK_TABLES]


def takes_kwargs(module: nn.Module, keys: Iterable[int]) -> bool:
    """Whether a hook with one of these keys gets the keyword arguments of `forward`."""
    return not {*module._forward_hooks_with_kwargs, *module._forward_pre_hooks_with_kwargs}.isdisjoint(keys)
