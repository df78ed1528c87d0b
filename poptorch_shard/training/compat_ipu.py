"""The private names of torch that only the IPU's steps use. Checked on torch 2.0 and 2.13."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor, nn

from ..collectives.compat import hooks_of

_TORCHS_OWN = {*vars(nn.Module()), "_compiled_call_impl"} - {"training"}


def _references(x: Tensor) -> int:
    storage = x.untyped_storage()
    if hasattr(torch._C, "_storage_Use_Count"):
        return int(torch._C._storage_Use_Count(storage._cdata))
    # torch 2.0 has no function for it. The count follows the pointer to the storage's virtual methods.
    return ctypes.c_size_t.from_address(storage._cdata + ctypes.sizeof(ctypes.c_void_p)).value


def count_views(x: Tensor) -> int:
    """How many tensors share the memory of `x`, which is one of them."""
    return _references(x) - _references(torch.empty(1, device="cpu")) + 1


def traced_attributes(module: nn.Module) -> dict[str, Any]:
    """What a call of `module` depends on besides its weights and children: plain attributes, mode and hooks."""
    hooks = {f"{kind}_hooks": [*hooks_of(module, kind).values()] for kind in ("forward_pre", "forward")}
    return {**{name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}, **hooks}


def has_step_hooks(optimizer: Any) -> bool:
    """Whether hooks of its own run before or after the optimizer's `step`."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def note_step(optimizer: Any) -> None:
    """Tell the optimizer's schedulers that it has stepped."""
    optimizer._opt_called = True
    if hasattr(optimizer, "_step_count"):  # which older schedulers read
        optimizer._step_count += 1
