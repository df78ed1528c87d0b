"""Runs a named matmul: checks it, brings the operands to the planned layouts, multiplies, and converts."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple, Protocol

from torch import Tensor

from ..collectives import pairs
from ..collectives.backends.transfer import Cut, Shape
from ..collectives.eager import eager
from ..collectives.errors import ShardError, ShardTypeError, ShardValueError, check_count
from ..collectives.group import Replicas, refuse, resolve
from .chunks import OUT, X, Y
from .planner import DIMS, LAYOUTS, STRATEGIES, Problem, choose, conversion, parse_layout
from .product import Split, autocast, product


class _Schedule(NamedTuple):
    whole: int | None  # None if the product is local
    cut: Cut | None
    moves: dict[int, tuple[str, tuple[Cut, ...]]]  # for the other two tensors: a collective and its cuts


@lru_cache(maxsize=4096)
def _schedule(name: str, x: Shape, y: Shape, replicas: int, num_chunks: int, ipu: bool) -> _Schedule:
    layout = parse_layout(name)
    if len(x) < 2 or len(y) != 2:
        raise ShardValueError("X must have 2 or more dims and Y exactly 2; reshape or unsqueeze them")

    def whole_size(role: int, shape: Shape, kind: str) -> int:
        return shape[DIMS[kind]] * (replicas if layout[role] == kind else 1)

    m, k, n = whole_size(X, x, "row"), whole_size(X, x, "col"), whole_size(Y, y, "col")
    if k != whole_size(Y, y, "row"):
        raise ShardValueError(
            f"the inner dims differ: over {replicas} replicas, a '{layout[X]}' X has k={k} and a "
            f"'{layout[Y]}' Y has k={whole_size(Y, y, 'row')}. Pass each replica's own shard; "
            "'row' splits dim -2 and 'col' dim -1"
        )
    strategy = choose(name, Problem(m, k, n, replicas, math.prod(x[:-2]), 1, num_chunks, ipu))
    whole, cut, moves = None, None, {}
    for role, (held, used) in enumerate(zip(layout, STRATEGIES.get(strategy, layout))):
        collective = conversion(role, held, used)
        if used == "all":
            whole, cut = role, None if held == "rep" else Cut(DIMS[held])
        elif collective is not None:
            new_then_old = (held, used) if role == OUT else (used, held)
            moves[role] = collective, tuple(Cut(DIMS[kind]) for kind in new_then_old if kind != "rep")
    return _Schedule(whole, cut, moves)


@eager
def _run(x: Tensor, y: Tensor, replication_factor: Replicas, name: str, num_chunks: int) -> Tensor:
    pairs.check_tensor(x, "X")
    pairs.check_tensor(y, "Y")
    group = resolve(replication_factor)
    x, y = autocast(x, y)
    try:
        num_chunks = check_count("num_chunks", num_chunks)
        if x.dtype != y.dtype:
            raise ShardTypeError(f"X is {x.dtype} but Y is {y.dtype}; cast one of them")
        if x.device != y.device:
            raise ShardValueError(f"X is on {x.device} but Y is on {y.device}; move one of them")
        whole, cut, moves = _schedule(name, x.shape, y.shape, group.size, num_chunks, group._planned)
    except ShardError as error:
        refuse(group, x, f"{name}_sharded_matmul of local shapes {tuple(x.shape)} and {tuple(y.shape)}", error)
    if whole is None:
        return x @ y
    x = pairs.call(moves[X][0], x, group, moves[X][1]) if X in moves else x
    y = pairs.call(moves[Y][0], y, group, moves[Y][1]) if Y in moves else y
    return product(x, y, Split(group, whole, cut, num_chunks, moves.get(OUT)))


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
        raise ShardValueError(f"sharded_matmul of local shapes {shapes}: {error}") from None
    return _run(X, Y, replication_factor, layout, num_chunks)


class NamedMatmul(Protocol):
    """The signature of the 27 named matmuls."""

    __name__: str

    def __call__(self, X: Tensor, Y: Tensor, replication_factor: Replicas, num_chunks: int = 1) -> Tensor: ...


def named(layout: str) -> NamedMatmul:
    """The function `{layout}_sharded_matmul`."""

    def matmul(X: Tensor, Y: Tensor, replication_factor: Replicas, num_chunks: int = 1) -> Tensor:
        return _run(X, Y, replication_factor, layout, num_chunks)

    words = {"rep": "replicated", "row": "split by rows", "col": "split by columns"}
    held = LAYOUTS[layout]
    x, y, out = (
        f"{rows}{'/R' * (kind == 'row')}, {columns}{'/R' * (kind == 'col')}"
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
