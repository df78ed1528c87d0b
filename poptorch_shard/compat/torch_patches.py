"""Every change that the package makes to torch itself, each with its reason."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import _foreach_utils

from ..collectives.compat import BEFORE_2_4
from .torch import DATA, IS_PARAMETER


def keep_step_hooks() -> None:
    """An old torch's first `torch.compile` strips all optimizers of their hooks. Do that now, and put them back."""
    if BEFORE_2_4:
        from torch._dynamo.eval_frame import TorchPatcher

        TorchPatcher.patch()
        hook: Any = torch.optim.Optimizer.profile_hook_step
        for kind in vars(torch.optim).values():
            if hasattr(getattr(kind, "step", None), "hooked") and kind.step.__code__ is not hook(print).__code__:
                kind.step = hook(kind.step)


STATE_DICT_MODULE, GATHER_STATE = "torch.distributed.checkpoint.state_dict", "_gather_state_dict"


def allow_foreach(kind: type) -> None:
    """Have torch's optimizers and clipping use their `_foreach` operations on this class, as they do on DTensor."""
    for module in (optimizer, _foreach_utils):
        getattr(module, "_foreach_supported_types", []).append(kind)


def tell_parameters_apart() -> None:
    """torch 2.0 takes a flagged tensor for any subclass of nn.Parameter, so DDP would think it uninitialised."""
    setattr(flagged := torch.empty(0, device="cpu"), IS_PARAMETER, True)
    if isinstance(flagged, nn.UninitializedParameter):
        meta: Any = type(nn.Parameter)
        check = meta.__instancecheck__
        meta.__instancecheck__ = lambda kind, x: (check if kind is nn.Parameter else type.__instancecheck__)(kind, x)


def before_autograd_looks(check: Callable[[str, Any], None]) -> None:
    """Run `check(what, values)` where autograd picks the tensors out of some values, and passes over all else."""
    base: Any = torch.autograd.function._SingleLevelFunction  # below `Function`, whose `apply` users may have bound
    hooks: Any = torch.utils.hooks.BackwardHook
    on_tensors = hooks._apply_on_tensors

    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        check(kind.__name__, args)
        return super(base, kind).apply(*args, **kwargs)

    def follow(self: Any, fn: Any, args: Any) -> Any:
        check(f"a backward hook of {type(self.module).__name__}", args)
        return on_tensors(self, fn, args)

    base.apply, hooks._apply_on_tensors = classmethod(apply), follow


@functools.lru_cache(maxsize=None)
def before_loading_optimizers(fit: Callable[[Any, Any], Any]) -> None:
    """Pass the state dict that any optimizer loads through `fit(optimizer, state)`.

    torch's hooks for this are each optimizer's own. We first meet one at its step, when casts have dropped the labels.
    """
    kind: Any = torch.optim.Optimizer
    load = kind.load_state_dict
    kind.load_state_dict = functools.wraps(load)(lambda self, state_dict: load(self, fit(self, state_dict)))


def before_gathering_states(gather: Callable[[Any], Any]) -> None:
    """Have `get_state_dict(full_state_dict=True)`, which knows only DTensors, call `gather` first, if imported."""
    home, name = sys.modules.get(STATE_DICT_MODULE), GATHER_STATE
    if (own := getattr(home, name, None)) is not None and not hasattr(own, "__wrapped__"):
        setattr(home, name, functools.wraps(own)(lambda state, **options: own(gather(state), **options)))


@functools.lru_cache(maxsize=None)
def before_steps(hook: Callable[..., Any]) -> None:
    """Run `hook(optimizer, args, kwargs)` before the step of any optimizer."""
    keep_step_hooks()
    register_optimizer_step_pre_hook(hook)


@functools.lru_cache(maxsize=None)
def before_setting_data(change: Callable[[Any], Any]) -> None:
    """Pass what is assigned to a plain parameter's `data` through `change`. torch would crash on a wrapper subclass."""
    on_setting_data(nn.Parameter, lambda self, value: DATA.__set__(self, change(value)))


def on_setting_data(kind: Any, setter: Callable[[Any, Any], None]) -> None:
    """Have `x.data = value` call `setter(x, value)` for tensors of that class."""
    kind.data = property(DATA.__get__, setter)


@functools.lru_cache(maxsize=None)
def before_adopting(check: Callable[[nn.Module, str, Any], None]) -> None:
    """Run `check(parent, name, child)` before any module takes a child."""
    register_module_module_registration_hook(check)


def around_to_empty(wrapper: Callable[..., nn.Module]) -> None:
    """Have every module's `to_empty` call `wrapper(torch's own, module, ...)`. A parent's does not call its child's."""
    kind: Any = nn.Module
    own = kind.to_empty
    kind.to_empty = functools.wraps(own)(lambda self, **options: wrapper(own, self, **options))
