"""Products. Where a dim that is summed over is split, the result is Partial."""

from __future__ import annotations

import string
from collections import Counter
from contextlib import nullcontext
from typing import Any, Hashable

import torch

from ...collectives.cuts import check_dim
from ...collectives.errors import ShardTypeError, ShardValueError
from ...sharded.product import without_autocast
from .. import ops
from ..blockwise import labels_without, map_blocks
from ..dims import local_of
from ..dispatch import Func, rule, unsupported, untyped_torch
from ..shard_tensor import ShardTensor, fresh


@rule("matmul mm bmm mv dot", traces=True)
def matmul(func: Func, x: Any, other: Any = None, **named: Any) -> ShardTensor:
    other = next(iter(named.values()), other)  # whose name differs between these
    if not isinstance(x, ShardTensor) or not isinstance(other, ShardTensor):
        raise ShardTypeError("matmul needs two ShardTensors; to scale by a number, use *")
    with without_autocast(local_of(x)) if func.__name__ in ("mv", "dot") and x.is_cpu else nullcontext():
        return fresh(*ops.matmul(x._block, other._block))


@rule("F.linear", traces=True)
def linear(func: Func, x: ShardTensor, weight: ShardTensor, bias: Any = None) -> Any:
    product = matmul(func, x, weight.T)
    is_autocast = bias is not None and bias.dtype == weight.dtype != product.dtype
    return product if bias is None else product + (bias.to(product.dtype) if is_autocast else bias)


@rule("addmm baddbmm", traces=True)
def product_plus(func: Func, x: ShardTensor, a: ShardTensor, b: ShardTensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = a @ b if alpha == 1 else a @ b * alpha
    return product + (x if beta == 1 else x * beta).to(product.dtype) if beta else product


@rule("outer", traces=True)
def outer(func: Func, x: ShardTensor, vec2: ShardTensor) -> Any:
    return einsum(torch.einsum, "i,j->ij", x, vec2)


@rule("torch.cdist")
def distances(func: Func, x1: ShardTensor, x2: ShardTensor, *args: Any, **kwargs: Any) -> Any:
    batch, (first, second) = ops.broadcast([x1.shape[:-2], x2.shape[:-2]], (x1.spec, x2.spec))
    operands = (x1, [*first, "m", None]), (x2, [*second, "n", None])
    return map_blocks(lambda *local: func(*local, *args, **kwargs), [*range(-len(batch), 0), "m", "n"], *operands)


@rule("linalg.cross")
def cross(func: Func, x: ShardTensor, other: ShardTensor, *, dim: int = -1) -> Any:
    x, other = untyped_torch.broadcast_tensors(x, other)
    labels = labels_without(x, [check_dim(dim, x.shape)])
    return map_blocks(lambda *local: func(*local, dim=dim), labels, (x, labels), (other, labels))


@rule("torch.einsum", traces=True)
def einsum(func: Func, equation: Any, *operands: Any) -> Any:
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], (list, tuple)) else operands
    if not isinstance(equation, str):
        unsupported("einsum with lists of numbers for its subscripts")
    terms, result = _subscripts(equation, [t.ndim for t in operands])
    extents: dict[Hashable, int] = {}
    for t, term in zip(operands, terms):
        extents.update({label: n for label, n in zip(term, t.shape) if extents.get(label, 1) == 1})
    # A diagonal stays whole, and so does a dim of size 1 that is broadcast.
    repeated = {label for term in terms for label, count in Counter(term).items() if count > 1}
    labels = [
        [None if label in repeated or n == 1 != extents[label] else label for label, n in zip(term, t.shape)]
        for t, term in zip(operands, terms)
    ]

    def compute(*blocks: ops.Block) -> ops.Block:
        given = zip((ShardTensor(*block) for block in blocks), labels)
        return map_blocks(lambda *local: func(equation, *local), result, *given)._block  # type: ignore[no-any-return]

    blocks = [t._block for t in operands]
    block = compute(*blocks)
    if block.local.dtype is torch.float16:
        block = ops.unless_overflowing(block, compute, *blocks)
    if len(operands) == 1 and set(result) == set(terms[0]):
        return operands[0]._view(fresh(*block), func(equation, operands[0]._stand_in()).stride())
    return fresh(*block)


def _subscripts(equation: str, ranks: list[int]) -> tuple[list[list[Hashable]], list[Hashable]]:
    """The labels of each operand, and of the result. Those of an ellipsis count from its end: -2, -1."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")

    def labels(term: str, hidden: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *(range(-hidden, 0) if dots else ()), *after]

    written = inputs.split(",")
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(written, ranks)]
    terms = [labels(term, count) for term, count in zip(written, hidden)]
    if len(written) != len(ranks) or list(map(len, terms)) != ranks:
        raise ShardValueError(f"the equation {equation!r} does not fit operands with {ranks} dims")
    once = sorted(letter for letter in set(inputs) & set(string.ascii_letters) if inputs.count(letter) == 1)
    return terms, labels(output if arrow else "..." + "".join(once), max(hidden))
