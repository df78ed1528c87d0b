"""Functions of each element by itself, casts, tensors that are made like another, and plain attributes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...collectives.errors import ShardValueError
from ...collectives.runtime import is_tracing
from ...compat.torch import python_body
from .. import ops
from ..blockwise import map_blocks
from ..dims import dims_of, from_block, local_of, settled, whole_dim
from ..dispatch import RULES, Func, RuleEntry, rule, unsupported, untyped_torch
from ..shard_tensor import ShardTensor, fresh

_ARITHMETIC = """add sub subtract mul multiply div divide true_divide floor_divide remainder fmod pow neg negative abs
    sign sgn reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p logaddexp xlogy erf erfc erfinv lgamma
    sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh hypot deg2rad rad2deg floor ceil round trunc frac
    maximum minimum fmax fmin clamp clip clamp_min clamp_max lerp addcmul addcdiv nan_to_num angle complex polar"""
_ACTIVATIONS = """relu relu6 leaky_relu gelu silu elu selu celu mish softplus softsign sigmoid logit logsigmoid tanh
    hardtanh hardswish hardsigmoid hardshrink softshrink tanhshrink threshold"""
_LOGIC = """eq ne lt le gt ge isclose isnan isinf isfinite isposinf isneginf logical_and logical_or logical_xor
    logical_not bitwise_and bitwise_or bitwise_xor bitwise_not masked_fill where"""
_OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor invert pos eq ne lt le gt ge"


@rule(" ".join(f"operator.{name}" for name in _OPERATORS.split()), traces=True)
@rule(f"{_ARITHMETIC} {_ACTIVATIONS} {_LOGIC}", traces=True, in_place=True)
def elementwise(func: Func, *args: Any, **kwargs: Any) -> ShardTensor:
    values = [each._block if isinstance(each, ShardTensor) else each for each in (*args, *kwargs.values())]
    if func is torch.where and len(values) == 1:
        unsupported("torch.where of a condition alone")

    def compute(*local: Any) -> Any:
        return func(*local[: len(args)], **dict(zip(kwargs, local[len(args) :])))

    is_linear = not kwargs and len(values) == 2 and _is_linear(getattr(func, "__name__", ""), *values)
    result = ops.elementwise(compute if kwargs else func, values, is_linear)
    return args[0]._derive(*result) if args and isinstance(args[0], ShardTensor) else fresh(*result)


def _is_linear(name: str, a: Any, b: Any) -> bool:
    if name in ("add", "sub"):
        return isinstance(a, ops.Block) and isinstance(b, ops.Block)
    factor = a if name == "mul" and isinstance(b, ops.Block) else b
    # Not for 0 or infinity, which would turn the terms of a Partial into NaN.
    return name in ("mul", "div", "truediv") and isinstance(factor, (int, float)) and 0 < abs(factor) < math.inf


@rule("torch.real torch.imag conj")
def part(func: Func, x: ShardTensor) -> ShardTensor:
    return x._view(from_block(func(local_of(x)), x.mesh, dims_of(x), x.spec.sums), func(x._stand_in()).stride())


@rule("torch.view_as_real")
def as_real(func: Func, x: ShardTensor) -> ShardTensor:
    return x._view(
        from_block(func(local_of(x)), x.mesh, [*dims_of(x), whole_dim(2)], x.spec.sums), func(x._stand_in()).stride()
    )


@rule("torch.view_as_complex")
def as_complex(func: Func, x: ShardTensor) -> ShardTensor:
    if x.shape[-1:] != (2,):
        raise ShardValueError(f"view_as_complex needs a last dim of size 2, got shape {tuple(x.shape)}")
    return x._view(untyped_torch.complex(*x.unbind(-1)), [stride // 2 for stride in x._stand_in().stride()[:-1]])


@rule("prelu")
def prelu(func: Func, x: ShardTensor, weight: ShardTensor) -> Any:
    slopes = weight.view(-1, *[1] * (x.ndim - 2)) if x.ndim else weight.sum()
    return untyped_torch.where(x > 0, x, x * slopes)


@rule("tril triu", in_place=True)
def triangle(func: Func, x: ShardTensor, diagonal: int = 0) -> ShardTensor:
    x = settled(x, keep_sums=True)
    dims = dims_of(x)
    if len(dims) < 2:
        raise ShardValueError(f"{func.__name__} needs two dims, got shape {tuple(x.shape)}")
    row, column = (dim.own(x.mesh)[0] for dim in dims[-2:])
    return fresh(func(local_of(x), diagonal + row - column), x.spec)


@rule("F.one_hot")
def one_hot(func: Func, x: ShardTensor, num_classes: int = -1) -> Any:
    classes = x.max().item() + 1 if num_classes == -1 else num_classes
    return map_blocks(lambda local: func(local, classes), [*range(x.ndim), None], (x, range(x.ndim)))


@rule("Tensor.contiguous", traces=True)
def contiguous(func: Func, x: ShardTensor, memory_format: Any = torch.contiguous_format) -> ShardTensor:
    """A copy wherever the dense tensor would be copied, even if the block is contiguous already."""
    local = func(local_of(x), memory_format=memory_format)
    if is_tracing():
        return x._derive(local, x.spec)
    if (dense := x._stand_in()).is_contiguous(memory_format=memory_format):
        return x._view(fresh(local, x.spec), dense.stride())
    strides = torch.empty_like(dense, memory_format=memory_format).stride()
    return fresh(local.clone() if local is local_of(x) else local, x.spec)._strided(strides)


@rule("clone Tensor.cpu Tensor.cuda", traces=True)
def copy(func: Func, x: ShardTensor, *args: Any, **kwargs: Any) -> ShardTensor:
    return x._derive(func(local_of(x), *args, **kwargs), x.spec)


@rule("Tensor.float Tensor.double Tensor.half Tensor.bfloat16 Tensor.int Tensor.long Tensor.bool", traces=True)
@rule("Tensor.short Tensor.byte", traces=True)
def cast(func: Func, x: ShardTensor) -> ShardTensor:
    return x.to(func(local_of(x).new_empty(0)).dtype)


@rule("Tensor.type_as Tensor.type Tensor.to", wraps_plain=False, traces=True)
def cast_like(func: Func, x: Any, *args: Any, **kwargs: Any) -> Any:
    like = [local_of(each) if isinstance(each, ShardTensor) else each for each in args]
    if not isinstance(x, ShardTensor):
        return func(x, *like, **kwargs)
    sample = func(local_of(x).new_empty(0), *like, **kwargs)
    return sample if isinstance(sample, str) else x.to(sample.device, sample.dtype)


@rule("zeros_like ones_like full_like empty_like", traces=True)
def like(func: Func, x: ShardTensor, *args: Any, **kwargs: Any) -> ShardTensor:
    return fresh(*ops.typed(func(local_of(x), *args, **kwargs), x._gradient_spec()))


@rule("Tensor.new_zeros Tensor.new_ones Tensor.new_full Tensor.new_empty")
def new(func: Func, x: ShardTensor, *args: Any, **kwargs: Any) -> ShardTensor:
    """Split like `x` in the dims whose sizes are `x`'s, if it has as many."""
    shape = func(torch.empty(0, device="meta"), *args, **{**kwargs, "device": "meta"}).shape
    own = dims_of(x) if len(shape) == x.ndim else map(whole_dim, shape)
    dims = [dim if dim.extent == extent else whole_dim(extent) for dim, extent in zip(own, shape)]
    filling = args[1:] if func is Tensor.new_full else ()
    kwargs.pop("size", None)
    return from_block(func(local_of(x), [dim.size(x.mesh) for dim in dims], *filling, **kwargs), x.mesh, dims)


@rule("Tensor.new_tensor")
def new_tensor(func: Func, x: ShardTensor, *args: Any, **kwargs: Any) -> ShardTensor:
    return fresh(*ops.replicated(func(local_of(x), *args, **kwargs), x.mesh))


@rule("Tensor.copy_ Tensor.fill_ Tensor.zero_", wraps_plain=False, traces=True)
def overwrite(func: Func, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, ShardTensor):
        unsupported("copying into a plain tensor")
    value = args[0] if args else kwargs.get("value", kwargs.get("src", 0))
    return x._update(_overwritten, value)


def _overwritten(own: Tensor, value: Any) -> Tensor:
    return own.clone().copy_(value) if isinstance(value, Tensor) else own.clone().fill_(value)


RULES[_overwritten] = RuleEntry(elementwise, "Tensor.copy_", True, traces=True)


@rule("torch.detach torch.transpose torch.sum torch.mean", traces=True)
def method(func: Func, x: ShardTensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(x, func.__name__)(*args, **kwargs)


@rule("Tensor.dim Tensor.ndimension", traces=True)
def count_dims(func: Func, x: ShardTensor) -> int:
    return x.ndim


@rule("numel Tensor.nelement", traces=True)
def count_elements(func: Func, x: ShardTensor) -> int:
    return math.prod(x.shape)


@rule("is_floating_point is_complex Tensor.element_size", traces=True)
def of_dtype(func: Func, x: ShardTensor) -> Any:
    return func(local_of(x))


@rule("Tensor.tolist")
def to_list(func: Func, x: ShardTensor) -> Any:
    return x.detach().full_tensor().tolist()


@rule("F.normalize F.softmin F.lp_pool1d F.lp_pool2d F.lp_pool3d")
def composite(func: Func, *args: Any, **kwargs: Any) -> Any:
    """torch writes these in Python, from functions that have rules."""
    return python_body(func)(*args, **kwargs)
