"""Which torch functions sharded tensors support, and which operation serves each."""

from __future__ import annotations

import math
from numbers import Number
from typing import Any, Callable, NoReturn

from torch import Tensor

from ..collectives.errors import ShardTypeError
from ..layout.mesh import Mesh
from ..layout.placements import Replicate
from ..layout.spec import ShardSpec, meta_of
from . import ops
from .ops import Block

WAYS_OUT = "use to_local() for this replica's block, full_tensor() for the whole tensor, or to_dtensor()"

_BINARY = {"add", "sub", "mul", "div", "true_divide", "pow", "maximum", "minimum"}
_ACTIVATIONS = "relu relu6 leaky_relu gelu silu elu selu mish softplus sigmoid tanh hardtanh hardswish"
_UNARY = {*_ACTIVATIONS.split(), "neg", "abs", "exp", "log", "sqrt", "rsqrt", "square"}
_ALONG_A_DIM = {"softmax", "log_softmax"}
_MATMULS = {"matmul", "mm", "__matmul__"}
NAMES = _BINARY | _UNARY | _ALONG_A_DIM | _MATMULS


def unsupported(name: str) -> NoReturn:
    """Raise the error that names the ways out."""
    raise ShardTypeError(f"ShardTensor does not support {name}; {WAYS_OUT}")


def replicated(tensor: Tensor, mesh: Mesh) -> Block:
    """A plain tensor, taken as the whole on every member."""
    return Block(tensor, ShardSpec(mesh, [Replicate()] * mesh.ndim, meta_of(tensor.shape, tensor.dtype)))


def call(func: Callable[..., Tensor], name: str, *args: Any, **kwargs: Any) -> Block:
    """`func`, which torch calls `name`, with blocks in place of its sharded arguments."""
    if name in _MATMULS and len(args) == 2:
        x, y = _operands(*args)
        if not isinstance(x, Block) or not isinstance(y, Block):
            raise ShardTypeError("matmul needs two ShardTensors; to scale by a number, use *")
        return ops.matmul(x, y)
    if kwargs.get("out") is not None or kwargs.get("inplace"):
        unsupported(f"{name} in place")
    if name in _BINARY and len(args) == 2:
        a, b = _operands(*args)
        return ops.elementwise(lambda x, y: func(x, y, **kwargs), (a, b), not kwargs and _is_linear(name, a, b))
    if args and isinstance(args[0], Block):
        x, *rest = args
        if name in _ALONG_A_DIM:
            dim: Any = rest[0] if rest else kwargs.get("dim")
            return ops.along(lambda local: func(local, *rest, **kwargs), x, dim)
        if name in _UNARY:
            return ops.elementwise(lambda local: func(local, *rest, **kwargs), [x])
    unsupported(f"torch's {name}")


def _operands(a: Any, b: Any) -> list[Any]:
    mesh = (a if isinstance(a, Block) else b).spec.mesh
    for value in (a, b):
        if not isinstance(value, (Block, Number)) and not (isinstance(value, Tensor) and not value.ndim):
            got = f"a plain tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise ShardTypeError(
                f"cannot combine a ShardTensor with {got}, which might be a block or the whole; say which with "
                "ShardTensor.from_local(x, mesh, placements) or ps.shard_tensor(x, mesh, placements)"
            )
    return [replicated(value, mesh) if isinstance(value, Tensor) else value for value in (a, b)]


def _is_linear(name: str, a: Any, b: Any) -> bool:
    if name in ("add", "sub"):
        return isinstance(a, Block) and isinstance(b, Block)
    factor = a if name == "mul" and isinstance(b, Block) else b
    # Not for 0 or infinity, which would turn the terms of a Partial into NaN.
    return name in ("mul", "div") and isinstance(factor, (int, float)) and 0 < abs(factor) < math.inf
