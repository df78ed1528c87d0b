"""`Heads`, which tells hand-written attention how many heads a replica has, and what one without any runs."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from ..collectives.compat import count_dispatch_modes, starts_no_graph
from ..collectives.errors import ShardTypeError, ShardValueError, check_count
from ..compat.torch import map_nested, on_wrapper_itself
from ..layout.mesh import Mesh, is_running
from ..layout.placements import even_sizes
from ..parameters.edits import around_calls, override
from ..parameters.notes import add_to_note, note_dense_value
from .activations import SplitActivation
from .forwards import around_forward, inner_forward
from .layers import ColumnParallelLinear, RowParallelLinear
from .multihead import ParallelMultiheadAttention

_Shares = Sequence[Fraction]  # each replica's part of the heads
_SHARED = "_shared_object"
_WIDTHS = "_input_widths"  # an attribute of a module: the dense width and its own, or None in a rehearsal as dense
_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)  # from torch 2.3


@dataclass(frozen=True, init=False, repr=False)
class Heads:
    """A style for an attention module: shrinks the ints `attributes` to this replica's share of the heads.

    The share is that of the module's column layers, so the plan must split those too. An `nn.MultiheadAttention`
    needs only `Heads()`. A name such as "config.n_head" changes only what this module reads from that object.

    Args:
        input_width: whether the input's shape gives the share too, for code such as `B, T, C = x.size()` followed by
            `C // self.n_head`. By default it does if one of `attributes` equals the input's width.
        count: the number of heads, or of groups of them, that are shared out. It is needed if the module has no column
            layer of its own, as a `GroupNorm` has none, or several that are split in different ways.
    """

    attributes: tuple[str, ...]
    input_width: bool | None
    count: int | None

    def __init__(self, *attributes: str, input_width: bool | None = None, count: int | None = None) -> None:
        if not all(isinstance(name, str) for name in attributes):
            raise ShardTypeError(f'Heads takes the names of attributes, as in Heads("n_head"), got {attributes}')
        object.__setattr__(self, "attributes", attributes)
        object.__setattr__(self, "input_width", input_width)
        object.__setattr__(self, "count", None if count is None else check_count("count", count))

    def __repr__(self) -> str:
        options = [f"{name}={value}" for name in ("input_width", "count") if (value := getattr(self, name)) is not None]
        return f"Heads({', '.join([*map(repr, self.attributes), *options])})"

    def __call__(self, module: nn.Module, mesh: Mesh) -> nn.Module:
        if isinstance(module, nn.MultiheadAttention):
            if self.attributes or self.input_width:
                raise ShardValueError(f"nn.MultiheadAttention needs no arguments; use Heads(), not {self}")
            return ParallelMultiheadAttention.from_dense(module, replication_factor=mesh)
        values = {name: _int_of(module, name) for name in self.attributes}
        columns = [m for m in module.modules() if isinstance(m, ColumnParallelLinear) and not m.gather_output]
        shares = _shares_of_heads(columns, values) if self.count is None else _even_shares(self.count, mesh, values)
        columns = [column for column in columns if _shares_of(column) == shares]
        held = shares[own_position(mesh)]
        add_to_note(module, splits_heads=bool(columns))
        for name, value in values.items():
            set_count(module, name, int(value * (held or max(shares))))
        for layer in () if held else module.modules():
            if layer in columns:
                add_blank_head(layer, max(layer.shares.sizes))
            elif isinstance(layer, RowParallelLinear) and layer.input_is_sharded and _shares_of(layer) == shares:
                drop_blank_head(layer)
        width = columns[0].in_features if columns else None
        if self.input_width or (self.input_width is None and width in values.values()):
            if width is None or any((width * share).denominator > 1 for share in shares):
                raise ShardValueError(f"the input's {width} features make no whole heads; leave out input_width")
            narrow_input(module, width, int(width * (held or max(shares))))
        return module


def own_position(mesh: Mesh) -> int:
    """The member whose shapes this process has. With no replicas running, as on the IPU, that is the first."""
    return mesh.rank if is_running(mesh) else 0


def ints_of(module: nn.Module) -> dict[str, int]:
    """The module's int attributes, and after them, those of objects that it holds, such as a config."""
    own = {name: x for name, x in vars(module).items() if not callable(x) and not isinstance(x, Tensor)}
    held = {f"{name}.{key}": x for name, each in own.items() for key, x in _fields_of(each).items()}
    return {name: x for name, x in {**own, **held}.items() if type(x) is int}


def _fields_of(holder: object) -> dict[str, Any]:
    fields = getattr(holder, "__dict__", {})
    return {**_fields_of(fields[_SHARED]), **fields} if isinstance(holder, _OwnCounts) else fields


def set_count(module: nn.Module, name: str, value: object) -> None:
    """Change one of `ints_of(module)`, for this module alone. Its note keeps the dense value."""
    holder, _, field = name.partition(".")
    if not field and type(dense := vars(module).get(name)) is int:
        note_dense_value(module, name, dense)
    override(module, holder, _OwnCounts(vars(module)[holder], field, value) if field else value)


def shared_object(holder: Any) -> Any:
    """The object, such as a config, without what `set_count` has changed for one module."""
    return shared_object(vars(holder)[_SHARED]) if isinstance(holder, _OwnCounts) else holder


class _OwnCounts:
    """Stands for an object that other modules share. All but one field are read from that, and written to it."""

    def __init__(self, shared: object, field: str, value: object) -> None:
        vars(self).update({_SHARED: shared, field: value})

    def __getattr__(self, name: str) -> Any:
        if name == _SHARED or name.startswith("__"):  # as copying and unpickling ask
            raise AttributeError(name)
        return getattr(getattr(self, _SHARED), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(getattr(self, _SHARED), name, value)


def _int_of(module: nn.Module, name: str) -> int:
    ints = ints_of(module)
    value = ints.get(name) if "." in name else getattr(module, name, None)
    if type(value) is not int or isinstance(getattr(type(module), name, None), property):
        raise ShardValueError(
            f"Heads cannot set {name!r}, which is no int attribute of this {type(module).__name__}; it has {ints}"
        )
    return value


def _shares_of(layer: Any) -> _Shares | None:
    """Each replica's part of the layer, if that is the same in all its sections."""
    found = {tuple(Fraction(size, sum(sizes)) for size in sizes) for sizes in layer.shares.sections}
    return found.pop() if len(found) == 1 else None


def _even_shares(count: int, mesh: Mesh, values: dict[str, int]) -> _Shares:
    if any(value % count for value in values.values()):
        raise ShardValueError(
            f"not all of {values} are multiples of count={count}; name only those that follow the heads"
        )
    return tuple(Fraction(size, count) for size in even_sizes(count, mesh.size()))


def _shares_of_heads(columns: list[ColumnParallelLinear], values: dict[str, int]) -> _Shares:
    """The one split that leaves all the `values` whole numbers. The module may hold an MLP too."""
    if not columns:
        raise ShardValueError("Heads found no column layer in it; give its projections Column(unit=head size)")
    splits = {shares for shares in map(_shares_of, columns) if shares is not None}
    fitting = [s for s in splits if all((value * share).denominator == 1 for value in values.values() for share in s)]
    if len(fitting) != 1:
        layers = ", ".join(dict.fromkeys(" + ".join(map(str, column.shares.sections)) for column in columns))
        raise ShardValueError(
            f"its column layers are split in {layers}, and {'several' if fitting else 'none'} of those make whole "
            f"shares of {values}; set each layer's unit to the features of one head, or of one group of heads that "
            "share keys, and name the count of those"
        )
    return fitting[0]


# Attention code cannot count on zero heads: its cache would think that it is empty. So a replica without any runs
# one head of zeros, and drops the result.


def add_blank_head(column: nn.Module, width: int) -> None:
    """Make a layer whose output has no features return `width` zeros."""
    around_calls(column, after=partial(_blank_output, width))


def blank_head(empty: Tensor, width: int) -> Tensor:
    """Zeros in the place of an empty last dim, through which backward still reaches it."""
    return empty.sum(-1, keepdim=True) + empty.new_zeros(width)


def _blank_output(width: int, layer: nn.Module, _: object, output: Tensor) -> Any:
    return blank_head(output, width)


def drop_blank_head(row: nn.Module) -> None:
    """Make a row layer that has no features ignore those that it gets."""
    around_calls(row, before=_no_features)


def _no_features(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    return inputs[0][..., :0]


# What `input_width` does.


def narrow_input(module: nn.Module, dense: int, own: int) -> None:
    """Have the module's own code read `own` as the width of a first argument that has `dense` features.

    That is done inside its call, so that all its hooks get the plain tensor.
    """
    note_dense_value(module, _WIDTHS, None)
    override(module, _WIDTHS, (dense, own))
    around_forward(module, _with_narrow_input)
    for part in list(module.modules())[1:]:
        part.register_forward_pre_hook(starts_no_graph(whole_input), with_kwargs=True)


class _Narrowed:
    """All of the input, whose shape shows Python code a narrower last dim. What torch makes of it is plain."""

    whole: Tensor
    width: int

    @property
    def shape(self) -> Any:
        return (*self.whole.shape[:-1], self.width)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]


class _NarrowedTensor(_Narrowed, Tensor):  # type: ignore[override]
    __torch_function__ = nn.Parameter.__torch_function__


class _NarrowedActivation(_Narrowed, SplitActivation):  # type: ignore[override]
    """It stays split, so that the column layers still gather it themselves and save only their rows."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_nested(_whole, (args, kwargs or {}))
        return func(*args, **kwargs)


class _NarrowedForDynamo(_Narrowed):
    """No tensor, since Dynamo would believe its shape."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = whole_input(None, args, kwargs or {})
        return func(*args, **kwargs)

    def __add__(self, other: Tensor) -> Tensor:
        return self.whole + other

    def __mul__(self, other: Tensor) -> Tensor:
        return self.whole * other

    def __getitem__(self, index: Any) -> Tensor:
        return self.whole[index]


def _with_narrow_input(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, widths = None if args else next(iter(kwargs), None), getattr(module, _WIDTHS)
    x = args[0] if args else kwargs.get(name or "")
    if widths is not None and isinstance(x, Tensor) and x.shape[-1:] == widths[:1]:
        narrowed = _NarrowedForDynamo() if _is_compiling() else _as_narrowed(x)
        narrowed.whole, narrowed.width = x, widths[1]
        args, kwargs = ((narrowed, *args[1:]), kwargs) if name is None else (args, {**kwargs, name: narrowed})
    return inner_forward(module, forward, args, kwargs)


def _as_narrowed(x: Tensor) -> Any:
    if type(x) is SplitActivation:
        alias = x.view(x.shape)
        alias.__class__ = _NarrowedActivation
        return alias
    with on_wrapper_itself() if count_dispatch_modes() else nullcontext():  # which torch 2.0 needs under a mode
        return x.as_subclass(_NarrowedTensor)


def whole_input(module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments as they were before `narrow_input`."""
    return tuple(_whole(x) for x in args), {name: _whole(x) for name, x in kwargs.items()}


def _whole(x: Any) -> Any:
    return x.whole if isinstance(x, _Narrowed) else x
