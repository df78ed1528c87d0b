"""`ShardTensor`: a local tensor beside its spec, with the operators of a whole one."""

from __future__ import annotations

import math
import operator
from numbers import Number
from typing import TYPE_CHECKING, Any, Callable, NoReturn, Sequence

import torch
from torch import Tensor

from ..collectives import pairs
from ..collectives.backends.transfer import check_dim
from ..collectives.eager import eager
from ..collectives.errors import ShardTypeError, ShardValueError
from . import interop, ops
from .inference import spec_of_local
from .mesh import Mesh, as_mesh
from .ops import Block
from .placements import Placement, Replicate
from .redistribute import redistribute
from .spec import ShardSpec, meta_of

_WAYS_OUT = "use to_local() for this replica's block, full_tensor() for the whole tensor, or to_dtensor()"


def _unsupported(name: str) -> NoReturn:
    raise ShardTypeError(f"ShardTensor does not support {name}; {_WAYS_OUT}")


def _refusing(name: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: _unsupported(name)


class ShardTensor:
    """A tensor that is spread over a mesh. Make one with `ps.shard_tensor` or `from_local`.

    Operators act on the whole tensor and communicate as needed, so all members must make the same calls.

    >>> def mean(_):
    ...     t = ps.shard_tensor([1.0, 2.0, 6.0], ps.Mesh([0, 1]), [ps.Shard(0)])
    ...     return t.to_local().tolist(), t.mean().item()
    >>> ps.run_replicas(mean, 2)
    [([1.0, 2.0], 3.0), ([6.0], 3.0)]
    """

    __slots__ = ("_block",)
    __array_ufunc__ = None  # NumPy scalars then leave their operators to us

    def __init__(self, local: Tensor, spec: ShardSpec) -> None:
        self._block = Block(local, spec)

    @staticmethod
    @eager
    def from_local(
        local: Tensor,
        mesh: Mesh,
        placements: Sequence[Placement],
        sharding_shapes: Any = "infer",
        global_shape: Sequence[int] | None = None,
    ) -> ShardTensor:
        """Wrap each replica's block, without a copy and differentiably.

        `sharding_shapes` is "infer", which exchanges the shapes; "chunk", for the default split of
        `global_shape`; or a dict of mesh axis to its members' shapes. The last two do not communicate.
        """
        if type(local).__name__ == "DTensor":
            raise ShardTypeError("from_local takes a plain tensor; for a DTensor use ShardTensor.from_dtensor")
        pairs.check_tensor(local, "local")
        spec = spec_of_local(local, as_mesh(mesh), placements, sharding_shapes, global_shape)
        return ShardTensor(local.new_empty(0) if spec.mesh._is_outside() else local, spec)

    @staticmethod
    def from_dtensor(dtensor: Any) -> ShardTensor:
        """The same tensor as a torch `DTensor`, without a copy and differentiably."""
        return ShardTensor(*interop.from_dtensor(dtensor))

    def to_dtensor(self) -> Any:
        """A torch `DTensor`, differentiably. Blocks move only if their sizes are not the default."""
        return interop.to_dtensor(self._block)

    def to_local(self, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """This replica's block, differentiably.

        If a block that is not split goes into work that differs along a mesh axis, give that axis
        `Partial()` in `grad_placements`, so that its gradient is summed.
        """
        local, spec = self._block
        if grad_placements is None or spec.mesh._is_outside():
            return local
        for axis, (held, grad) in enumerate(zip(spec.placements, spec._like(grad_placements).placements)):
            if getattr(held, "dim", None) != getattr(grad, "dim", None):
                raise ShardValueError(
                    f"the gradient of a {held!r} block cannot be {grad!r}, which has another shape; redistribute first"
                )
            if grad.is_partial():
                local = pairs.apply("fan_out", local, spec.mesh.get_group(axis)).clone()
        return local

    @eager
    def redistribute(self, placements: Sequence[Placement]) -> ShardTensor:
        """The same tensor under other placements, differentiably."""
        local, spec = self._block
        target = spec._like(placements)
        return ShardTensor(redistribute(local, spec, target), target)

    def full_tensor(self) -> Tensor:
        """The whole tensor, replicated and differentiable. Replicas outside the mesh get an empty one."""
        return self.redistribute([Replicate()] * self.mesh.ndim).to_local()

    @property
    def spec(self) -> ShardSpec:
        """The layout."""
        return self._block.spec

    @property
    def mesh(self) -> Mesh:
        """The replicas that hold the tensor."""
        return self.spec.mesh

    device_mesh = mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        """What each mesh axis does to the tensor."""
        return self.spec.placements

    @property
    def shape(self) -> torch.Size:
        """The whole tensor's shape."""
        return self.spec.shape

    def size(self, dim: int | None = None) -> Any:
        """The whole tensor's shape, or its size along `dim`."""
        return self.shape if dim is None else self.shape[check_dim(dim, self.shape)]

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return self.spec.ndim

    @property
    def dtype(self) -> torch.dtype:
        """The type of the elements."""
        return self._block.local.dtype

    @property
    def device(self) -> torch.device:
        """Where this replica's block is."""
        return self._block.local.device

    @property
    def requires_grad(self) -> bool:
        """Whether autograd follows this tensor."""
        return self._block.local.requires_grad

    @property
    def is_leaf(self) -> bool:
        """Whether `backward` stores a gradient here."""
        return self._block.local.is_leaf

    @property
    def grad(self) -> ShardTensor | None:
        """The gradient, laid out like the tensor but with Replicate for Partial. Assign None to clear it."""
        grad = self._block.local.grad
        return None if grad is None else ShardTensor(grad, self._gradient_spec())

    @grad.setter
    def grad(self, value: ShardTensor | None) -> None:
        self._block.local.grad = None if value is None else self._as_gradient(value)

    def requires_grad_(self, requires_grad: bool = True) -> ShardTensor:
        """Start or stop following this leaf with autograd."""
        self._block.local.requires_grad_(requires_grad)
        return self

    def backward(
        self,
        gradient: ShardTensor | Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
    ) -> None:
        """As `Tensor.backward`. `gradient` is a ShardTensor in any layout, or the whole gradient."""
        self.mesh._refuse_outsider()
        local = self._block.local
        if gradient is None and math.prod(self.shape) != 1:
            raise ShardValueError(f"backward of shape {tuple(self.shape)} needs a gradient; pass one, or sum() first")
        upstream = torch.ones_like(local) if gradient is None else self._as_gradient(gradient)
        local.backward(upstream, retain_graph, create_graph)

    def item(self) -> Any:
        """The value of a tensor with one element, on every member."""
        if math.prod(self.shape) != 1:
            raise ShardValueError(f"item() needs one element, got shape {tuple(self.shape)}; use full_tensor()")
        self.mesh._refuse_outsider()
        return self.detach().full_tensor().item()

    def detach(self) -> ShardTensor:
        """The same values, outside autograd."""
        return ShardTensor(self._block.local.detach(), self.spec)

    def to(self, *args: Any, **kwargs: Any) -> ShardTensor:
        """As `Tensor.to`: another dtype or device."""
        dtype = self._block.local.new_empty(0).to(*args, **kwargs).dtype
        local, spec = ops.cast(self._block, dtype)
        return ShardTensor(local.to(*args, **kwargs), spec)

    def sum(
        self,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> ShardTensor:
        """As `Tensor.sum`. Summing a split dim gives a Partial, without communication."""
        self.mesh._refuse_outsider()
        return ShardTensor(*ops.reduce(self._block, dim, keepdim, dtype, mean=False))

    def mean(
        self,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> ShardTensor:
        """As `Tensor.mean`, also for uneven and empty blocks."""
        self.mesh._refuse_outsider()
        return ShardTensor(*ops.reduce(self._block, dim, keepdim, dtype, mean=True))

    def transpose(self, dim0: int, dim1: int) -> ShardTensor:
        """Swap two dims, without communication."""
        order, (a, b) = list(range(self.ndim)), (check_dim(dim, self.shape) for dim in (dim0, dim1))
        order[a], order[b] = b, a
        return self._permute(order)

    @property
    def T(self) -> ShardTensor:
        """The dims reversed."""
        return self._permute(range(self.ndim)[::-1])

    def _permute(self, order: Sequence[int]) -> ShardTensor:
        self.mesh._refuse_outsider()
        return ShardTensor(*ops.permute(self._block, order))

    def _gradient_spec(self) -> ShardSpec:
        return self.spec._like([Replicate() if p.is_partial() else p for p in self.placements])

    def _as_gradient(self, gradient: ShardTensor | Tensor) -> Tensor:
        local, spec = gradient._block if isinstance(gradient, ShardTensor) else _replicated(gradient, self.mesh)
        if (spec.shape, spec.mesh) != (self.shape, self.mesh):
            raise ShardValueError(
                f"a gradient needs the whole shape {tuple(self.shape)} on {self.mesh}, "
                f"got {tuple(spec.shape)} on {spec.mesh}"
            )
        return redistribute(local, spec, spec._like(self._gradient_spec().placements))

    def __matmul__(self, other: ShardTensor) -> ShardTensor:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> ShardTensor:
        return _matmul(other, self)

    def __add__(self, other: Any) -> ShardTensor:
        return _arithmetic("add", operator.add, self, other)

    def __sub__(self, other: Any) -> ShardTensor:
        return _arithmetic("sub", operator.sub, self, other)

    def __mul__(self, other: Any) -> ShardTensor:
        return _arithmetic("mul", operator.mul, self, other)

    def __truediv__(self, other: Any) -> ShardTensor:
        return _arithmetic("div", operator.truediv, self, other)

    def __pow__(self, other: Any) -> ShardTensor:
        return _arithmetic("pow", operator.pow, self, other)

    def __rsub__(self, other: Any) -> ShardTensor:
        return _arithmetic("sub", operator.sub, other, self)

    def __rtruediv__(self, other: Any) -> ShardTensor:
        return _arithmetic("div", operator.truediv, other, self)

    def __rpow__(self, other: Any) -> ShardTensor:
        return _arithmetic("pow", operator.pow, other, self)

    def __neg__(self) -> ShardTensor:
        return self * -1

    __radd__, __rmul__ = __add__, __mul__

    def __iadd__(self, other: Any) -> ShardTensor:
        return self._assign(self + other)

    def __isub__(self, other: Any) -> ShardTensor:
        return self._assign(self - other)

    def __imul__(self, other: Any) -> ShardTensor:
        return self._assign(self * other)

    def __itruediv__(self, other: Any) -> ShardTensor:
        return self._assign(self / other)

    def _assign(self, value: ShardTensor) -> ShardTensor:
        if value.shape != self.shape or not torch.can_cast(value.dtype, self.dtype):
            raise ShardValueError(
                f"a result of {value.dtype} {tuple(value.shape)} does not fit in {self.dtype} {tuple(self.shape)}; "
                "write t = t + x in place of t += x"
            )
        if value.requires_grad and self.requires_grad and self.is_leaf:
            raise ShardValueError("a leaf that requires grad cannot change in place; update it under torch.no_grad()")
        block = value.to(self.dtype).redistribute(self.placements)._block
        if value.requires_grad:  # backward may need the old values
            self._block = block
        else:
            self._block.local.copy_(block.local)
        return self

    def __abs__(self) -> ShardTensor:
        return ShardTensor(*ops.elementwise(torch.abs, [self._block]))

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    __getitem__, __setitem__, __len__, __array__ = map(_refusing, ("indexing", "indexing", "len()", "NumPy"))
    __lt__ = __le__ = __gt__ = __ge__ = _refusing("comparisons")

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __eq__(self, other: object) -> bool:
        if other is not self and isinstance(other, (ShardTensor, Tensor, Number)):
            _unsupported("==")
        return other is self

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"ShardTensor({self.spec}, local={self._block.local!r})"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _call(func, getattr(func, "__name__", str(func)), *args, **(kwargs or {}))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in _ELEMENTWISE | _ALONG_A_DIM | {"matmul"} and hasattr(Tensor, name):
                return lambda *args, **kwargs: _call(getattr(Tensor, name), name, self, *args, **kwargs)
            raise AttributeError(f"ShardTensor has no {name!r}; {_WAYS_OUT}")


_BINARY = {"add", "sub", "mul", "div", "true_divide", "pow", "maximum", "minimum"}
_ACTIVATIONS = "relu relu6 leaky_relu gelu silu elu selu mish softplus sigmoid tanh hardtanh hardswish"
_ELEMENTWISE = {*_BINARY, *_ACTIVATIONS.split(), "neg", "abs", "exp", "log", "sqrt", "rsqrt", "square"}
_ALONG_A_DIM = {"softmax", "log_softmax"}
_METHODS = {"sum", "mean", "transpose", "detach"}


def _replicated(tensor: Tensor, mesh: Mesh) -> Block:
    return Block(tensor, ShardSpec(mesh, [Replicate()] * mesh.ndim, meta_of(tensor.shape, tensor.dtype)))


def _operand(value: Any, mesh: Mesh) -> Any:
    if isinstance(value, ShardTensor):
        return value._block
    if isinstance(value, Tensor) and not value.ndim:
        return _replicated(value, mesh)
    if isinstance(value, Number):
        return value
    got = f"a plain tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
    raise ShardTypeError(
        f"cannot combine a ShardTensor with {got}, which might be a block or the whole; say which with "
        "ShardTensor.from_local(x, mesh, placements) or ps.shard_tensor(x, mesh, placements)"
    )


@eager
def _matmul(x: Any, y: Any) -> ShardTensor:
    for operand in (x, y):
        if not isinstance(operand, ShardTensor):
            _operand(operand, (y if operand is x else x).mesh)
            raise ShardTypeError(f"matmul needs two ShardTensors, got {operand!r}; to scale, use *")
    return ShardTensor(*ops.matmul(x._block, y._block))


@eager
def _arithmetic(name: str, fn: Callable[[Any, Any], Tensor], a: Any, b: Any) -> ShardTensor:
    mesh = (a if isinstance(a, ShardTensor) else b).mesh
    a, b = _operand(a, mesh), _operand(b, mesh)
    factor = a if name == "mul" and isinstance(b, Block) else b
    # Not for 0 or infinity, which would turn the terms of a Partial into NaN.
    scales = name in ("mul", "div") and isinstance(factor, (int, float)) and 0 < abs(factor) < math.inf
    adds = name in ("add", "sub") and isinstance(a, Block) and isinstance(b, Block)
    return ShardTensor(*ops.elementwise(fn, (a, b), linear=scales or adds))


def _linear(x: ShardTensor, weight: ShardTensor, bias: ShardTensor | None = None) -> ShardTensor:
    return x @ weight.T if bias is None else x @ weight.T + bias


@eager
def _call(func: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """A torch function or Tensor method, called `name`, of ShardTensors."""
    if kwargs.get("out") is not None or kwargs.get("inplace"):
        _unsupported(f"{name} in place")
    for keyword in ("input", "other", "mat2", "exponent"):
        args += (kwargs.pop(keyword),) if keyword in kwargs else ()
    if "axis" in kwargs:
        kwargs["dim"] = kwargs.pop("axis")
    if name == "linear":
        return _linear(*args, **kwargs)
    if name in ("matmul", "mm", "__matmul__"):
        return _matmul(*args)
    if name in _BINARY and len(args) == 2:
        return _arithmetic("" if kwargs else name, lambda a, b: func(a, b, **kwargs), *args)
    x, *rest = args or (None,)
    if isinstance(x, ShardTensor):
        if name in _METHODS:
            return getattr(x, name)(*rest, **kwargs)
        if name in _ALONG_A_DIM:
            dim: Any = rest[0] if rest else kwargs.get("dim")
            return ShardTensor(*ops.along(lambda local: func(local, *rest, **kwargs), x._block, dim))
        if name in _ELEMENTWISE - _BINARY:
            return ShardTensor(*ops.elementwise(lambda local: func(local, *rest, **kwargs), [x._block]))
    _unsupported(f"torch's {name}")
