"""The user's code that a training step elsewhere would run, and PopTorch does not."""

from __future__ import annotations

import inspect
from typing import Iterator

from torch import nn
from torch.optim import Optimizer

from ..collectives.compat import has_gradient_hooks, hooks_of, without_torch_function
from .compat_ipu import has_step_hooks

OWN_BACKWARD = (
    "which PopTorch never runs, since it derives the backward pass itself. To change a gradient, use "
    "ps.autograd_proxy or detach() in forward"
)
_OWN_UPDATE = (
    "which PopTorch never runs, since it only reads the settings for an optimizer of its own. Change the "
    "param_groups or the weights between steps instead"
)


def code_left_out(model: nn.Module, optimizer: Optimizer) -> Iterator[str]:
    """A warning for each kind of such code."""
    with without_torch_function():
        hooked = [name for name, x in model.named_parameters() if x.requires_grad and has_gradient_hooks(x)]
    if hooked:
        yield f"{hooked[0]} has a gradient hook, {OWN_BACKWARD}"
    for path, module in model.named_modules():
        if hooks_of(module, "backward") or hooks_of(module, "backward_pre"):
            yield f"{path or 'the model'} has a backward hook, {OWN_BACKWARD}"
            break
    home = getattr(inspect.unwrap(optimizer.step), "__module__", None) or ""
    if not home.startswith(("torch.optim.", "poptorch.")):
        yield f"this {type(optimizer).__name__} has a step method of its own, {_OWN_UPDATE}"
    if has_step_hooks(optimizer):
        yield f"this {type(optimizer).__name__} has a step hook, {_OWN_UPDATE}"
