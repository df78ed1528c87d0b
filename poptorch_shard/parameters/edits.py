"""Every change that the package makes to a user's objects, beyond replacing layers and parameters.

| On                               | Patch                           | For                                          |
| -------------------------------- | ------------------------------- | -------------------------------------------- |
| a module                         | a `Note`                        | the model's record (`record.py`)             |
| a module with shards or sums     | a subclass (`classes.py`)       | what its `forward` finds; `to` and ties      |
| a module that holds shards       | hooks around its state dict     | labelling, checking and cutting values       |
| a parallelized model             | a hook before loading           | checking all of a state dict first           |
| a parameter that a shard took    | a mark, and an optimizer hook   | refusing an optimizer that was built early   |
| a model, and pretrained parts    | hooks before and after a call   | random streams (`streams.py`)                |
| a parallelized model             | a hook before a call            | comparing its first inputs                   |
| a parallelized model             | a hook before a call            | checking its plan, and users' hooks          |
| a transformers model             | hooks around a call             | gathering `output_attentions`                |
| the parent of column layers      | a hook after a call             | one sum of their input's gradient            |
| a unit of `fully_shard`          | two of its methods              | keeping replicas in step (`units.py`)        |
| `nn.DataParallel` around shards  | a hook before a call            | refusing several devices                     |
| a transformers model             | `save_pretrained`               | refusing to write shards as the model        |
| a transformers model             | its stopping criteria           | ending `generate` at one token               |
| a causal language model          | `loss_function`, and a hook     | the loss from local logits                   |
| its output layer, in a step      | `forward`                       | not making the logits at all                 |
| a model's layers, in a step      | `forward`, `config`, its loss   | a context axis (`context/split.py`)          |
| a weight that an IPU has trained | its class, until it is used     | fetching it (`training/ipu_weights.py`)      |
| a fixed parameter, in a trace    | a detached stand-in             | keeping PopTorch from training it            |
| an optimizer that an IPU runs    | its `state`                     | noticing a save or reset on the host         |
| a model on the meta device       | a hook, and `generate`          | naming a tensor that has no values           |
| any module, for its initialiser  | its dense class and attributes  | running code written for the dense model     |
| a module with a user's hook      | that hook, inside one of ours   | giving it all features (`plans/hooks.py`)    |
| an attention module              | its counts of heads, a hook     | the replica's share, also of a mask          |
| peft's layers and its tuner      | methods that add or merge       | following the shards (`plans/adapted.py`)    |
| `nn.TransformerEncoderLayer`     | `activation_relu_or_gelu`       | leaving the path that reads weights itself   |

torch itself gets these: `to_empty` on import, and the others once a process holds a shard. None changes the results of
models that hold none. `tensor/compat_tensor.py` adds two checks to autograd, once there is a `ShardTensor`.

| `nn.Module`                      | a hook on adopting a child      | knowing wrappers (`data_parallel.py`)        |
| `nn.Module`                      | global hooks, inside ours       | keeping them out of trials                   |
| `nn.Module`                      | `to_empty`                      | knowing what has no values (`empty.py`)      |
| `nn.Parameter`                   | assigning to `data`             | a split value, whose memory it would share   |
| `DTensor`                        | assigning to `data`             | a parameter whose memory `fully_shard` keeps |
| `Optimizer`                      | a hook before a step            | comparing the replicas (`agreement.py`)      |
| `Optimizer`                      | `load_state_dict`               | the same as on a module                      |
| `get_state_dict`                 | its function that gathers       | `full_state_dict=True`                       |
"""

from __future__ import annotations

import copy
import inspect
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..collectives import compat
from ..collectives.errors import ShardValueError
from ..compat.torch import after_state_dict, before_loading, own_tensors
from ..compat.torch_patches import before_steps
from .notes import _HIDDEN, _REPLACED, NOTE, add_to_note, note_of

LENT = "_poptorch_shard_lent_"  # before the name of a parameter that a tensor hides while `forward` runs


def is_ours(attribute: str) -> bool:
    """Whether this file gave a module or a parameter that attribute."""
    return attribute in (NOTE, _REPLACED)


def around_state_dict(
    module: nn.Module, loading: Callable[..., None], saved: Callable[..., None] | None = None
) -> None:
    """Run functions of `(module, state, prefix, metadata, ...)` before it loads, and after it saves."""
    before_loading(module, loading)
    if saved is not None:
        after_state_dict(module, saved)


@contextmanager
def disguised(module: nn.Module, kind: type[nn.Module], attributes: Mapping[str, Any]) -> Iterator[None]:
    """Give `module` another class and these attributes, for one block. What the block itself assigns stays."""
    own_kind, own = type(module), dict(vars(module))
    object.__setattr__(module, "__class__", kind)
    hidden = {**{name: {name: own[name]} if name in own else {} for name in attributes}, **own.get(_HIDDEN, {})}
    vars(module).update(attributes := {**attributes, _HIDDEN: hidden})
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", own_kind)
        for name, value in attributes.items():
            if name in own:
                vars(module)[name] = own[name]
            elif vars(module).get(name) is value:
                vars(module).pop(name, None)


def drop_disguises(module: nn.Module) -> None:
    """Give a module the attributes that it has outside all blocks of `disguised`. For a rehearsal's copies."""
    for name, held in vars(module).pop(_HIDDEN, {}).items():
        vars(module).pop(name, None)
        vars(module).update(held)


def override(module: nn.Module, name: str, value: object) -> None:
    """Give one module, and not its class, another attribute or method."""
    if type(old := vars(module).get(name)) is int:
        add_to_note(module, dense_attributes={name: old, **note_of(module).dense_attributes})
    setattr(module, name, value)


@contextmanager
def overridden(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """As `override`, for one block, of a method that the module has from its class."""
    override(module, name, value)
    try:
        yield
    finally:
        delattr(module, name)


def around_calls(
    module: nn.Module,
    after: Callable[..., None] | None = None,
    before: Callable[..., None] | None = None,
    after_errors: bool = False,
) -> None:
    """Run functions of the module, and of more that they ignore, around each of its calls.

    From torch 2.1, `after` can run `after_errors` too.
    """
    if before is not None:
        module.register_forward_pre_hook(compat.starts_no_graph(before))
    if after is not None:
        can_always = "always_call" in inspect.signature(module.register_forward_hook).parameters
        options: Any = {"always_call": True} if after_errors and can_always else {}
        module.register_forward_hook(compat.starts_no_graph(after), **options)


def replace_tensors(model: nn.Module, new: Mapping[Tensor, Tensor], optimizer: Any = None) -> None:
    """Put other parameters and buffers in all the places that hold these."""
    for tensors in (tensors for module in model.modules() for tensors in own_tensors(module)):
        for name, old in list(tensors.items()):
            if old in new:
                tensors[name] = new[old]
    for group in getattr(optimizer, "param_groups", ()):
        group["params"][:] = [new.get(parameter, parameter) for parameter in group["params"]]


def mark_replaced(parameter: nn.Parameter, name: str, how: str = "sharded", by: str = "ps.parallelize") -> None:
    """Make any optimizer that still holds `parameter` raise, rather than update a weight that nothing uses."""
    parameter.__dict__.setdefault(_REPLACED, (name, how, by))
    before_steps(refuse_stale)


def is_replaced(parameter: nn.Parameter) -> bool:
    """Whether a shard has taken the place of `parameter`."""
    return hasattr(parameter, _REPLACED)


def refuse_stale(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Raise if `optimizer` holds a parameter that has since been sharded."""
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if is_replaced(parameter):
            name, how, by = getattr(parameter, _REPLACED)
            raise ShardValueError(
                f"the optimizer holds {name} as it was before it was {how}, and would not train it; "
                f"build the optimizer after {by}"
            )


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Restores classes, attributes, devices and dtypes, and the tensors that the block lists with old values."""
    saved = [
        (module, type(module), {k: copy.copy(v) if isinstance(v, (dict, set)) else v for k, v in vars(module).items()})
        for module in model.modules()
    ]
    parameters = list(model.parameters())
    # `Module.to` gives a parameter and its gradient other data, in place.
    filled = [p for p in parameters if not nn.parameter.is_lazy(p)]
    unmoved = [(x, x.detach()) for parameter in filled for x in (parameter, parameter.grad) if x is not None]
    old_values: list[tuple[Tensor, Tensor]] = []
    try:
        yield old_values
    except BaseException:
        for module, kind, attributes in saved:
            module.__class__ = kind
            module.__dict__.clear()
            module.__dict__.update(attributes)
        moved = [(x, old) for x, old in unmoved if (x.device, x.dtype) != (old.device, old.dtype)]
        for tensor, value in [*reversed(old_values), *moved]:
            tensor.data = value
        for parameter in parameters:
            parameter.__dict__.pop(_REPLACED, None)
        raise
