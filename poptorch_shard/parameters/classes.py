"""Gives one module a subclass of its class, which its copies and pickles keep.

Other libraries remove or replace a `forward` that is set on the module, and a direct call skips hooks. A class lasts.

The subclass's `forward` *lends* tensors while it runs: they go in the module's `__dict__`, where Python finds them
before the parameters of the same names. The parameters stay where they are.
"""

from __future__ import annotations

import copyreg
import functools
from typing import Any, Callable, Mapping, NamedTuple

from torch import Tensor, nn

from ..collectives.compat import F, compilable
from ..compat.torch import own_tensors
from .notes import add_to_note, note_of

LENT = "_poptorch_shard_lent_"  # before the name of a parameter that a tensor hides while `forward` runs
_PARTS = "_made_of"  # an attribute of such a subclass
_LENDS_NOTHING = "_takes_own_shards"  # and one of a `forward`
_NEW_OBJECT = copyreg.__newobj__  # type: ignore[attr-defined]


class _Parts(NamedTuple):
    mixins: tuple[type, ...]
    own: Any
    dense: tuple[type, ...]  # the class that a sharded layer stands in for, if any


def extend(module: nn.Module, *mixins: type, own: type | None = None, dense: type | None = None) -> None:
    """Put `mixins` before the module's own class, and `dense` after it. `own` replaces that class.

    A mixin's `_for_forward(name, parameter)` may give a tensor for `forward` to find under the parameter's name.
    """
    old = _parts_of(type(module))
    added = tuple(mixin for mixin in mixins if not isinstance(module, mixin))
    bases = old.dense if dense is None or isinstance(module, dense) else (dense,)
    if (parts := _Parts((*added, *old.mixins), own or old.own, bases)) != old:
        module.__class__ = _class_of(parts)


def own_class(module: nn.Module) -> type:
    """The module's class, without what `extend` has added."""
    return _parts_of(type(module)).own  # type: ignore[no-any-return]


def takes_own_shards(forward: F) -> F:
    """Marks a `forward` that asks for its shards, and so needs none in the place of its parameters."""
    setattr(forward, _LENDS_NOTHING, True)
    return forward


def _parts_of(kind: type) -> _Parts:
    parts: _Parts | None = getattr(kind, _PARTS, None)  # which a further subclass, such as FSDP's, only inherits
    return parts if parts is not None and parts.own in kind.__bases__ else _Parts((), kind, ())


@functools.lru_cache(maxsize=None)
def _class_of(parts: _Parts) -> Any:
    own = parts.own

    @compilable
    @functools.wraps(own.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _call(own.forward, self, {}, args, kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        make, args, *rest = own.__reduce_ex__(self, max(protocol, 2))
        return (_blank, (tuple(parts),), *rest) if make is _NEW_OBJECT and args == (kind,) else (make, args, *rest)

    members = {"__module__": own.__module__, "__qualname__": own.__qualname__, "__reduce_ex__": reduce, _PARTS: parts}
    if not hasattr(own.forward, _LENDS_NOTHING):
        members["forward"] = forward
    kind: Any = type(own)(own.__name__, (*parts.mixins, own, *parts.dense), members)
    return kind


def _blank(parts: tuple[Any, ...]) -> Any:
    """Users' files name this function, so it stays."""
    return object.__new__(_class_of(_Parts(*parts)))


# Lending


class Lender(nn.Module):
    """The base of the mixins."""

    def _for_forward(self, name: str, parameter: Tensor) -> Tensor | None:
        """What the module's `forward` should find in the place of one of its parameters, if anything."""
        return None


@compilable
def lend(module: Any, given: Mapping[str, Tensor]) -> list[str]:
    """Hide parameters and buffers behind the `given` tensors and those of the module's mixins. Returns their names."""
    attributes, names = module.__dict__, []
    for name, parameter in [item for table in own_tensors(module) for item in table.items()]:
        if parameter is not None and name not in attributes:
            tensor = given[name] if name in given else module._for_forward(name, parameter)
            if tensor is not None:
                attributes[name] = tensor
                attributes[LENT + name] = True
                names.append(name)
    return names


@compilable
def take_back(module: nn.Module, names: list[str]) -> None:
    """Undo `lend`."""
    for name in names:
        module.__dict__.pop(name, None)
        module.__dict__.pop(LENT + name, None)


@compilable
def forward_with(module: Any, tensors: Mapping[str, Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The `forward` of the module's class, which finds `tensors` in the place of the parameters of those names."""
    return _call(type(module).forward, module, tensors, args, kwargs)


def _call(forward: Callable[..., Any], module: Any, tensors: Mapping[str, Tensor], args: Any, kwargs: Any) -> Any:
    lent = [(module, lend(module, tensors)), *[(part, lend(part, {})) for part in note_of(module).lent_parts]]
    try:
        return forward(module, *args, **kwargs)
    finally:
        for part, names in lent:
            take_back(part, names)


def lend_from(module: nn.Module, part: nn.Module) -> None:
    """Have the `forward` of `module` find the tensors of a `part` as the part's own does."""
    if part is not module and part not in note_of(module).lent_parts:
        extend(module, Lender)
        add_to_note(module, lent_parts=(*note_of(module).lent_parts, part))
