"""Runs a named matmul: checks it, brings the operands to the planned layouts, multiplies, and converts."""

from __future__ import annotations

import math
from typing import Dict, Optional, Protocol, Tuple

from torch import Tensor

from ..collectives.compat import compilable, is_compiling
from ..collectives.compile.graphs import in_graph
from ..collectives.cuts import Cut, Shape, by_sizes
from ..collectives.errors import ShardError, ShardTypeError, ShardValueError, check_count
from ..collectives.functions import check_tensor, group_to_tell
from ..collectives.group import ActiveGroup
from ..collectives.membership import Replicas, resolve
from ..collectives.pairs import Collective, Costs
from ..layout.placements import Shard
from . import kernel
from .chunks import OUT, X, Y
from .planner import COL, LAYOUTS, REP, ROW, WORDS, Problem, choose, conversions, parse_layout
from .product import Schedule, autocast, product

_Moves = Tuple[Optional[int], Optional[Cut], Dict[int, Collective]]


@by_sizes
def _plan_moves(name: str, x: Shape, y: Shape, replicas: int, num_chunks: int, costs: Costs) -> _Moves:
    """The tensor that is transferred, if any, and its cut; and the changes of layout of the other two."""
    layout = parse_layout(name)
    if len(x) < 2 or len(y) != 2:
        raise ShardValueError("X must have 2 or more dims and Y exactly 2; reshape or unsqueeze them")

    def whole_size(role: int, shape: Shape, kind: Shard) -> int:
        return shape[kind.dim] * (replicas if layout[role] == kind else 1)

    m, k, n = whole_size(X, x, ROW), whole_size(X, x, COL), whole_size(Y, y, COL)
    if k != whole_size(Y, y, ROW):
        raise ShardValueError(
            f"the inner dims differ: over {replicas} replicas, a '{WORDS[layout[X]]}' X has k={k} and a "
            f"'{WORDS[layout[Y]]}' Y has k={whole_size(Y, y, ROW)}. Pass each replica's own shard; "
            "'row' splits dim -2 and 'col' dim -1"
        )
    strategy = choose(name, Problem(m, k, n, replicas, math.prod(x[:-2]), 1, num_chunks, costs))
    transferred, cut, others = None, None, {}
    for role, collective, needs_all in conversions(layout, strategy):
        if needs_all:
            transferred, cut = role, collective.split or collective.join
        else:
            others[role] = collective
    return transferred, cut, others


@compilable
def _run(x: Tensor, y: Tensor, replication_factor: Replicas, name: str, num_chunks: int) -> Tensor:
    try:
        check_tensor(x, "X")
        check_tensor(y, "Y")
    except ShardError as error:
        group_to_tell(replication_factor, error).refuse(f"{name}_sharded_matmul", error)
    x, y = autocast(x, y)
    return _matmul(x, y, resolve(replication_factor), name, num_chunks)


def _matmul(x: Tensor, y: Tensor, group: ActiveGroup, name: str, num_chunks: int) -> Tensor:
    if is_compiling():
        return in_graph(_matmul, x, y, group, name, num_chunks)
    try:
        num_chunks = check_count("num_chunks", num_chunks)
        if x.dtype != y.dtype:
            raise ShardTypeError(f"X is {x.dtype} but Y is {y.dtype}; cast one of them")
        if x.device != y.device:
            raise ShardValueError(f"X is on {x.device} but Y is on {y.device}; move one of them")
        transferred, cut, moves = _plan_moves(name, x.shape, y.shape, group.size, num_chunks, group.costs)
    except ShardError as error:
        group.refuse(f"{name}_sharded_matmul of local shapes {tuple(x.shape)} and {tuple(y.shape)}", error)
    if transferred is None:
        return kernel.matmul(x, y)
    x = group.run(moves[X], x) if X in moves else x
    y = group.run(moves[Y], y) if Y in moves else y
    return product(x, y, Schedule(group, transferred, cut, num_chunks, moves.get(OUT)))


def sharded_matmul(X: Tensor, Y: Tensor, replication_factor: Replicas, layout: str, num_chunks: int = 1) -> Tensor:
    """The matmul `{layout}_sharded_matmul`, for a layout such as "rowcolrow" that is chosen at run time.

    >>> X, Y = torch.ones(1, 2), torch.ones(2, 1)  # each replica's half of k
    >>> ps.run_replicas(lambda group: ps.sharded.sharded_matmul(X, Y, group, "colrowrep"), 2)
    [tensor([[4.]]), tensor([[4.]])]
    """
    try:
        parse_layout(layout)
    except ShardValueError as error:
        shapes = " and ".join(str(tuple(getattr(t, "shape", ()))) for t in (X, Y))
        group_to_tell(replication_factor, error).refuse(f"sharded_matmul of local shapes {shapes}", error)
    return _run(X, Y, replication_factor, layout, num_chunks)


class NamedMatmul(Protocol):
    """The signature of the 27 named matmuls."""

    __name__: str

    def __call__(self, X: Tensor, Y: Tensor, replication_factor: Replicas, num_chunks: int = 1) -> Tensor: ...


def named(operands: str) -> list[NamedMatmul]:
    """For operands such as "rowcol", the functions whose output is `rep`, `row` and `col`."""
    return [_function(operands + word) for word in WORDS.values()]


def _function(layout: str) -> NamedMatmul:
    def matmul(X: Tensor, Y: Tensor, replication_factor: Replicas, num_chunks: int = 1) -> Tensor:
        return _run(X, Y, replication_factor, layout, num_chunks)

    words = {REP: "replicated", ROW: "split by rows", COL: "split by columns"}
    held = LAYOUTS[layout]
    x, y, out = (
        f"{rows}{'/R' * (kind == ROW)}, {columns}{'/R' * (kind == COL)}"
        for (rows, columns), kind in zip((("m", "k"), ("k", "n"), ("m", "n")), held)
    )
    matmul.__name__ = matmul.__qualname__ = f"{layout}_sharded_matmul"
    matmul.__module__ = __package__
    matmul.__doc__ = f"""`X @ Y` with X {words[held[X]]}, Y {words[held[Y]]} and the result {words[held[OUT]]}.

    Local shapes on R replicas: (..., {x}) @ ({y}) -> (..., {out}).
    Gradients are laid out like their tensors. `num_chunks` is an upper bound on the pieces in which the
    transferred tensor moves: more of them need less memory. `plan_matmul` shows what is moved.
    """
    return matmul
