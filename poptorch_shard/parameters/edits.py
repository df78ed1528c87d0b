"""The usual ways in which the package changes a user's modules. Their callers are the list of the changes.

| How long    | What changes                          | By                                                    |
| ----------- | ------------------------------------- | ----------------------------------------------------- |
| for good    | its note, a part of the record        | `notes.add_to_note`                                   |
|             | its class, to a subclass              | `classes.extend`                                      |
|             | its parameters and buffers            | `shards.set_shard`, `replace_tensors`                 |
|             | an attribute or a method              | `override`                                            |
|             | its hooks                             | `around_calls`, `state_dicts.track_state_dict`        |
| one block   | its class and attributes              | `disguised`                                           |
| one call    | what its parameters' names find       | `classes.lend`                                        |

Some hooks take keyword arguments or wrap a user's own, and are registered where they are defined. The changes to torch
itself are in `compat/torch_patches.py`.
"""

from __future__ import annotations

import copy
import inspect
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Mapping

from torch import Tensor, nn

from ..collectives import compat
from ..compat.torch import own_tensors
from .notes import NOTE, REPLACED

_HIDDEN = "_hidden_by_disguise"  # an attribute of a module: what `disguised` has covered up


def is_our_attribute(name: str) -> bool:
    """Whether a module has that attribute from this package, and not from its own code."""
    return name == NOTE


@contextmanager
def disguised(module: nn.Module, kind: type[nn.Module], attributes: Mapping[str, Any]) -> Iterator[None]:
    """Give `module` another class and these attributes, for one block. What the block itself assigns stays."""
    own_kind, own = type(module), dict(vars(module))
    object.__setattr__(module, "__class__", kind)
    covered = {name: {name: own[name]} if name in own else {} for name in attributes}
    attributes = {**attributes, _HIDDEN: {**covered, **own.get(_HIDDEN, {})}}  # an outer block saw the real ones
    vars(module).update(attributes)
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
    setattr(module, name, value)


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
            parameter.__dict__.pop(REPLACED, None)
        raise
