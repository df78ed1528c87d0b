"""Every change that the package makes to torch itself, each with what would go wrong without it.

| From when                | What changes                        | Or else                                            |
| ------------------------ | ----------------------------------- | -------------------------------------------------- |
| the package is imported  | `Module.to_empty`                   | memory without values would pass for weights       |
|                          | how `F.l1_loss` hands over          | our modes and tensors would lose its `weight`      |
|                          | the classes that take `_foreach`    | optimizers would step split weights one by one     |
|                          | `isinstance`, on torch 2.0          | DDP would take a split weight for a lazy one       |
| a model is sharded       | a hook before an optimizer's step   | replicas could drift apart unseen                  |
|                          | a hook on adopting a child          | DDP would mix up different shards                  |
|                          | `Optimizer.load_state_dict`         | it would take any replica's state                  |
|                          | `get_state_dict`'s gathering        | `full_state_dict=True` would give shards           |
|                          | assigning to a parameter's `data`   | a split value would crash the process              |
| a model is rehearsed     | users' global hooks, inside ours    | they would see made-up values                      |
| `ps.fully_shard`         | assigning to a DTensor's `data`     | FSDP would go on with the old values               |
|                          | two methods of each unit            | replicas that run other experts would mix weights  |
| a `ShardTensor` is made  | `Function.apply`, backward hooks    | they would drop its gradient                       |

All but the one of `F.l1_loss`, which mends torch's own result, leave a dense model's results as they were. The changes
that last only as long as a rehearsal are in `torch_eager.py`.
"""

from __future__ import annotations

import inspect
import sys
from functools import lru_cache, partial, wraps
from typing import Any, Callable

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import _foreach_utils

from ..collectives.compat import BEFORE_2_4, eager
from .torch import IS_PARAMETER, TENSOR_DATA, global_hooks

_once = lru_cache(maxsize=None)  # for each argument


# Modules


@_once
def around_to_empty(wrapper: Callable[..., nn.Module]) -> None:
    """Have every module's `to_empty` call `wrapper(torch's own, module, ...)`. A parent's does not call its child's."""
    kind: Any = nn.Module
    own = kind.to_empty
    kind.to_empty = wraps(own)(lambda self, **options: wrapper(own, self, **options))


@_once
def before_adopting(check: Callable[[nn.Module, str, Any], None]) -> None:
    """Run `check(parent, name, child)` before any module takes a child. DDP's constructor has no other hook."""
    register_module_module_registration_hook(check)


def around_global_hooks(wrapper: Callable[..., Any]) -> None:
    """Have the hooks that now run for all modules go through `wrapper(hook, module, ...)`.

    They cannot be taken out for a while, since other threads may be running their models.
    """
    for hooks in global_hooks():
        for key, hook in list(hooks.items()):
            hooks[key] = hook if getattr(hook, "func", None) is wrapper else partial(wrapper, hook)


# Parameters


@_once
def on_setting_data(kind: Any, setter: Callable[[Any, Any], None]) -> None:
    """Have `x.data = value` call `setter(x, value)` for tensors of that class. It reaches no operator."""
    kind.data = property(TENSOR_DATA.__get__, setter)


def tell_parameters_apart() -> None:
    """torch 2.0 takes a flagged tensor for any subclass of nn.Parameter, so DDP would think it uninitialised."""
    setattr(flagged := torch.empty(0, device="cpu"), IS_PARAMETER, True)
    if isinstance(flagged, nn.UninitializedParameter):
        meta: Any = type(nn.Parameter)
        check = meta.__instancecheck__
        meta.__instancecheck__ = lambda kind, x: (check if kind is nn.Parameter else type.__instancecheck__)(kind, x)


# Optimizers and their state


def allow_foreach(kind: type) -> None:
    """Have torch's optimizers and clipping use their `_foreach` operations on this class, as they do on DTensor."""
    for module in (optimizer, _foreach_utils):
        getattr(module, "_foreach_supported_types", []).append(kind)


@_once
def before_steps(hook: Callable[..., Any]) -> None:
    """Run `hook(optimizer, args, kwargs)` before the step of any optimizer."""
    if BEFORE_2_4:
        _keep_step_hooks()
    register_optimizer_step_pre_hook(hook)


def _keep_step_hooks() -> None:
    """An old torch's first `torch.compile` strips all optimizers of their hooks. Do that now, and put them back."""
    from torch._dynamo.eval_frame import TorchPatcher

    TorchPatcher.patch()
    hook: Any = torch.optim.Optimizer.profile_hook_step
    for kind in vars(torch.optim).values():
        if hasattr(getattr(kind, "step", None), "hooked") and kind.step.__code__ is not hook(print).__code__:
            kind.step = hook(kind.step)


@_once
def before_loading_optimizers(fit: Callable[[Any, Any], Any]) -> None:
    """Pass the state dict that any optimizer loads through `fit(optimizer, state)`.

    torch's hooks for this are each optimizer's own. We first meet one at its step, when casts have dropped the labels.
    """
    kind: Any = torch.optim.Optimizer
    load = kind.load_state_dict
    kind.load_state_dict = wraps(load)(lambda self, state_dict: load(self, fit(self, state_dict)))


def before_gathering_states(gather: Callable[[Any], Any]) -> None:
    """Have `get_state_dict(full_state_dict=True)`, which knows only DTensors, call `gather` first, if imported."""
    home: Any = sys.modules.get("torch.distributed.checkpoint.state_dict")
    if (own := getattr(home, "_gather_state_dict", None)) is not None and not hasattr(own, "__wrapped__"):
        home._gather_state_dict = wraps(own)(lambda state, **options: own(gather(state), **options))


# `fully_shard`. Checked on torch 2.13.


def is_unit_followed(unit: Any) -> bool:
    """Whether `before_unit_communicates` has been called for it."""
    return "unshard" in vars(unit)


def before_unit_communicates(unit: Any, gathering: Callable[[], None], averaging: Callable[[], None]) -> None:
    """Run functions before one unit gathers its weights, and before it averages their gradients."""

    @eager
    def unshard(*args: Any, **kwargs: Any) -> None:
        torch.clear_autocast_cache()  # the gradient of an earlier call's cast would arrive after the unit's is sent
        if not unit.is_unsharded:
            gathering()
        type(unit).unshard(unit, *args, **kwargs)

    @eager
    def post_backward(*args: Any) -> None:
        averaging()
        type(unit).post_backward(unit, *args)

    unit.unshard, unit.post_backward = unshard, post_backward


# Autograd and `__torch_function__`


@_once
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


def _keep_l1_weight() -> None:
    """`F.l1_loss` has a `weight` from torch 2.6, but hands over to `__torch_function__` without it.

    The function that hands over is replaced, and not the loss, which users may have imported by name.
    """
    functional: Any = nn.functional
    l1_loss, hand_over = functional.l1_loss, functional.handle_torch_function

    def handle_torch_function(func: Any, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
        if func is l1_loss and len(tensors) == 3 and tensors[2] is not None:
            kwargs["weight"] = tensors[2]
        return hand_over(func, tensors, *args, **kwargs)

    if "weight" in inspect.signature(l1_loss).parameters:
        functional.handle_torch_function = handle_torch_function


_keep_l1_weight()
