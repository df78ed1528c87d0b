"""The ops and the group of a compiled graph. Only compiling imports this file; `graphs.py` gives the idea.

Simulated replicas share their compiled code. So a graph names its group in a way that is equal on all members, and
holds the replica's position only where a shape depends on it.
"""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any, Callable, NoReturn, Sequence, cast

import torch
from torch import Tensor

from .. import runtime
from ..compat import eager, is_compiling, onednn_linear
from ..compat_distributed import process_group_named
from ..cuts import Cut, join_shape, split_shape, with_extent
from ..errors import ShardError, ShardValueError
from ..group import ActiveGroup, Group, Pending, PlainGroup
from ..outs import check_out
from ..pairs import PAIRS, Collective
from ..running_groups import Replicas, count_of, group_of_mesh, running_group
from . import compat
from .compat import constant


@lru_cache(maxsize=None)
def _planned(key: str) -> Replicas:
    """What a key stands for: "3" for all of 3 replicas, and else a `Group._key`."""
    if key.isdigit():
        return int(key)
    return PlainGroup(tuple(tuple(map(int, ranks.split(","))) for ranks in key.split(";") if ranks))


@lru_cache(maxsize=None)
def _function(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(sys.modules[module], attribute)


# The ops


def _values_of(cut: Cut | None) -> tuple[Any, ...]:
    """A cut as an op's arguments. No sizes at all mean no cut, and an empty list means equal parts."""
    return (None, None, (), False) if cut is None else (cut.dim, cut.sizes or (), cut.starts, cut.wrap)


def _cut_of(dim: int | None, sizes: list[int] | None, starts: list[int], wrap: bool) -> Cut | None:
    return None if sizes is None else Cut(dim, tuple(sizes) or None, (), tuple(starts), wrap)


def _define(name: str, arguments: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    """An op with no derivative. `torch.library.custom_op` would add wrappers that cost a token a tenth more."""
    qualified = f"poptorch_shard::{name}"
    torch.library.define(qualified, f"({arguments}) -> Tensor", tags=compat.OP_TAGS)
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.poptorch_shard, name).default


def _move(x: Tensor, group: str, name: str, src: int | None, *others: Any) -> Tensor:
    split, join = _cut_of(*others[:4]), _cut_of(*others[4:8])
    return running_group(_planned(group)).move(Collective(name, split, join, src), x).contiguous()


_collective_op = _define(
    "collective",
    "Tensor x, str group, str name, int? src, "
    "int? split_dim, SymInt[]? split_sizes, SymInt[] split_starts, bool split_wraps, "
    "int? join_dim, SymInt[]? join_sizes, SymInt[] join_starts, bool join_wraps, SymInt[] shape",
    _move,
    lambda x, *others: x.new_empty(others[-1]),
)
_uncut_op = _define(  # the arguments of the op above would cost a token 2% more
    "uncut_collective",
    "Tensor x, str group, str name",
    lambda x, group, name: running_group(_planned(group)).move(Collective(name), x).contiguous(),
    lambda x, *_: x.new_empty(x.shape),
)
_host_op = _define(
    "host",
    "Tensor x, str group, str function, SymInt[] numbers",
    lambda x, group, function, numbers: _on_host(running_group(_planned(group)), function, x, numbers, False),
    lambda x, *_: x.new_empty((), dtype=torch.int64),
)
linear_op = _define(
    "linear",
    "Tensor x, Tensor weight, Tensor? bias",
    onednn_linear,
    lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[0]),
)
compat.keep_order(_collective_op)
compat.keep_order(_uncut_op)
compat.keep_order(_host_op)
compat.lower_linear(linear_op)


class CompiledGroup(ActiveGroup):
    """A group whose transfers are ops of a graph. Dynamo reads its public methods, and the second stage runs them."""

    __setattr__: Any = object.__setattr__

    def __init__(self, key: str, size: int, position: int | None = None) -> None:
        self._key, self.size = key, size
        self._position = position  # in the second stage: the one to work out shapes for

    @property
    def rank(self) -> int:  # type: ignore[override]
        return _place(self._key, _who())[1]

    @property
    def ranks(self) -> tuple[int, ...]:  # type: ignore[override]
        return _place(self._key, _who())[0]

    def position(self) -> int:
        return self.rank if self._position is None else self._position

    def run(self, collective: Collective, x: Tensor) -> Tensor:
        return in_graph(_run, (self, collective, x)) if is_compiling() else super().run(collective, x)

    def run_into(self, collective: Collective, x: Tensor, out: Tensor) -> Tensor:
        return out.copy_(in_graph(_run_for, (self, collective, x, out)))

    def move(self, collective: Collective, x: Tensor, out: Tensor | None = None) -> Tensor:
        name, split, join, src = collective
        if PAIRS[name].is_alias:
            return x
        if split is None and join is None and src is None:
            return cast(Tensor, _uncut_op(x.detach(), self._key, name))
        shape = tuple(x.shape)
        if split is not None and split.starts:  # see `windows.py`
            assert split.sizes is not None
            shape = shape if split.dim is None else with_extent(shape, split.dim, split.sizes[self.position()])
        else:
            if split is not None:
                shape = split_shape(shape, split, self.size)[1][self.position()]
            if join is not None:
                shape = join_shape(shape, join, self.size, self.position())[2]
        cuts = *_values_of(split), *_values_of(join)
        return cast(Tensor, _collective_op(x.detach(), self._key, name, src, *cuts, shape))

    def start(self, collective: Collective, x: Tensor, is_spare: bool = False) -> Pending:
        result = self.move(collective, x)
        return lambda: result

    def can_overlap(self, x: Tensor) -> bool:
        return True  # so that the graph does not depend on the back end, or on a size

    def on_host(self, function: Callable[..., Any], x: Tensor, *numbers: int, draws: bool = False) -> Any:
        name = f"{function.__module__}:{function.__name__}"
        return in_graph(_on_host, (self, name, x.detach(), numbers, draws))

    def index(self, anchor: Tensor) -> Tensor:
        return cast(Tensor, self.on_host(_rank, anchor)).to(torch.int32)

    def own_value(self, values: Sequence[int], anchor: Tensor) -> int | Tensor:
        return self.on_host(_own, anchor, *values) if _is_uneven(values) else values[0]

    def member_lengths(self, length: int, anchor: Tensor) -> tuple[int, ...]:
        if not (is_compiling() and _is_fullgraph()):
            return tuple(self.exchange(length))
        self.on_host(_check_equal, anchor, length)  # a graph's shapes cannot wait for the other replicas
        return (length,) * self.size

    def exchange(self, value: Any) -> list[Any]:
        return cast("list[Any]", _eagerly(self._key, "exchange", value))

    def refuse(self, what: str, error: ShardError) -> NoReturn:
        if self._position is None:  # else `_call` has the eager code run, which tells the others
            _eagerly(self._key, "refuse", what, error)
        raise error


def _run(group: ActiveGroup, collective: Collective, x: Tensor) -> Tensor:
    return group.run(collective, x)


def _run_for(group: ActiveGroup, collective: Collective, x: Tensor, out: Tensor) -> Tensor:
    if not isinstance(group, CompiledGroup):
        return group.run_into(collective, x, out)
    check_out(out, x, (result := group.move(collective, x)).shape)
    return result


def _on_host(group: ActiveGroup, function: str, x: Tensor, numbers: Sequence[int], draws: bool) -> Tensor:
    if not isinstance(group, CompiledGroup):
        return torch.full((), _function(function)(group, x, *numbers) or 0, dtype=torch.int64, device=x.device)
    if draws:
        compat.start_again_if_graph_draws()
    return cast(Tensor, _host_op(x, group._key, function, numbers))


def _rank(group: ActiveGroup, _: Tensor) -> int:
    return group.rank


def _own(group: ActiveGroup, _: Tensor, *values: int) -> int:
    return values[group.rank]


def _check_equal(group: ActiveGroup, _: Tensor, length: int) -> None:
    if len(set(lengths := group.exchange(length))) > 1:
        raise ShardValueError(
            f"the replicas hold {lengths} positions of the sequence, but under fullgraph=True these must be equal; "
            f"pad it to a multiple of {group.size}, or compile without fullgraph"
        )


@eager
def _eagerly(key: str, method: str, *args: Any) -> Any:
    return getattr(running_group(_planned(key)), method)(*args)


# What Dynamo reads, or calls while it reads.

_is_fullgraph = constant(compat.is_fullgraph)
_must_break = constant(compat.must_break)
stamp_of = compat.stamp_of


def must_break(name: str | None, filename: str | None) -> bool:
    """See `graphs.must_break`."""
    if _must_break(name, filename) and _is_fullgraph():
        compat.graph_break(
            msg="This code draws random numbers, as active dropout does. A sharded model switches between a shared "
            "and a private stream, which one graph cannot do. Compile without fullgraph=True, or turn dropout off."
        )
    return _must_break(name, filename)


def group_in_graph(replication_factor: Any) -> CompiledGroup:
    """`resolve`, for Dynamo."""
    if isinstance(replication_factor, CompiledGroup):
        return replication_factor
    is_torchs = isinstance(replication_factor, torch.distributed.ProcessGroup)  # Dynamo cannot ask that for attributes
    if not is_torchs and hasattr(replication_factor, "get_group"):
        return group_in_graph(group_of_mesh(replication_factor))
    if isinstance(replication_factor, Group):
        key = replication_factor._key
    elif is_torchs:
        key = _adopted(
            tuple(torch.distributed.get_process_group_ranks(replication_factor)), replication_factor.group_name
        )
    else:
        key = str(count_of(replication_factor))
    return CompiledGroup(key, _size(key) or len(_place(key, _who())[0]))


@constant
def _adopted(_: tuple[int, ...], name: str) -> str:
    return running_group(process_group_named(name))._key


def _who() -> str:
    """The replica's rank and their number. Reading it makes a graph this replica's own."""
    return runtime.current().name


@constant
def _size(key: str) -> int:
    """The size of the group, or 0 if that depends on the replica."""
    planned = _planned(key)
    return planned if isinstance(planned, int) else int(vars(planned).get("size", 0))


@constant
def _place(key: str, who: str) -> tuple[tuple[int, ...], int]:
    """The members of the replica's group, and its position. Unlike `resolve`, this never waits for them."""
    rank, size = map(int, who.split(" of "))
    partition = getattr(_planned(key), "partition", None) or (tuple(range(size)),)
    for ranks in partition:
        if rank in ranks:
            return ranks, ranks.index(rank)
    raise ShardValueError(f"replica {rank} is no member of {_planned(key)}; skip it here")


def in_graph(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Note a call of `function`, with its arguments as the plain values that a graph can hold."""
    if not is_compiling() or not compat.takes_effects():
        return _outside_graph(function, args)
    needs_position = any(_has_uneven_cut(arg) for arg in args)
    return _call(f"{function.__module__}:{function.__name__}", *[_plain(arg, needs_position) for arg in args])


@eager
def _outside_graph(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    return function(*map(_running, args))


def _running(value: Any) -> Any:
    if isinstance(value, CompiledGroup):
        return running_group(_planned(value._key))
    return type(value)(*map(_running, value)) if hasattr(value, "_fields") else value


def _is_uneven(sizes: Sequence[int]) -> bool:
    return any(size != sizes[0] for size in sizes)


def _has_uneven_cut(value: Any) -> bool:
    if isinstance(value, Cut):
        return _is_uneven(value.sizes or ())
    return isinstance(value, tuple) and any(_has_uneven_cut(each) for each in value)


def _plain(value: Any, needs_position: bool) -> Any:
    """A group or a tuple as a tuple that starts with the name of its class."""
    if isinstance(value, CompiledGroup):
        return f"{__name__}:CompiledGroup", value._key, value.size, value.rank if needs_position else 0
    if not isinstance(value, tuple):
        return value
    name = f"{type(value).__module__}:{type(value).__name__}" if hasattr(value, "_fields") else ""
    return name, *[_plain(each, needs_position) for each in value]


def _rich(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    return _function(value[0])(*map(_rich, value[1:])) if value[0] else tuple(map(_rich, value[1:]))


@compat.unread
def _call(function: str, *args: Any) -> Any:
    if compat.has_values():  # after a graph break, or on a back end that runs Dynamo's graph as it is
        return _function(function)(*(_running(_rich(arg)) for arg in args))
    try:
        return _function(function)(*map(_rich, args))
    except ShardError as error:
        compat.break_graph_if_reading(str(error))
        raise
