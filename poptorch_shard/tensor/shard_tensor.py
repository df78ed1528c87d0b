"""`ShardTensor`: a local tensor beside its spec, with the operators of a whole one."""

from __future__ import annotations

import math
import operator
import weakref
from numbers import Number
from typing import TYPE_CHECKING, Any, Callable, NoReturn, Sequence

import torch
from torch import Tensor

from ..collectives.compat import eager
from ..collectives.cuts import check_dim
from ..collectives.errors import ShardValueError
from ..collectives.functions import apply
from ..collectives.pairs import FAN_OUT
from ..layout.mesh import Mesh, as_mesh, is_outside, refuse_outsider
from ..layout.placements import Placement, Replicate
from ..layout.spec import ShardSpec, with_placements
from . import dispatch, interop, ops
from .from_local import spec_of_local
from .ops import Block
from .partial_leaves import note_leaf
from .redistribute import redistribute

_Operator = Callable[["ShardTensor", Any], "ShardTensor"]


def _refusing(name: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: dispatch.unsupported(name)


def _of_item(convert: type) -> Callable[[ShardTensor], Any]:
    return lambda t: convert(t.item())


def _shown(path: str, doc: str) -> Any:
    return property(operator.attrgetter(f"_block.{path}"), doc=doc)


def _operators(func: Any, name: str) -> tuple[_Operator, _Operator, _Operator]:
    """The methods behind `t + x`, `x + t` and `t += x`, or their like."""
    return (
        lambda t, x: _call(func, name, t, x),
        lambda t, x: _call(func, name, x, t),
        lambda t, x: t._update(func, name, x),
    )


class ShardTensor:
    """A tensor that is spread over a mesh. Make one with `ps.shard_tensor` or `from_local`.

    Operators act on the whole tensor and communicate as needed, so all members must make the same calls.

    >>> def mean(_):
    ...     t = ps.shard_tensor([1.0, 2.0, 6.0], ps.Mesh([0, 1]), [ps.Shard(0)])
    ...     return t.to_local().tolist(), t.mean().item()
    >>> ps.run_replicas(mean, 2)
    [([1.0, 2.0], 3.0), ([6.0], 3.0)]
    """

    __slots__ = ("__weakref__", "_aliases", "_block")
    __array_ufunc__ = None  # NumPy scalars then leave their operators to us

    def __init__(self, local: Tensor, spec: ShardSpec) -> None:
        self._block = Block(local, spec)
        # The live ShardTensors over this memory, once there are two. None if a plain tensor, which we cannot follow,
        # may share it too.
        self._aliases: weakref.WeakSet[ShardTensor] | tuple[()] | None = None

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
        spec = spec_of_local(local, as_mesh(mesh), placements, sharding_shapes, global_shape)
        return ShardTensor(local.new_empty(0) if is_outside(spec.mesh) else local, spec)

    @staticmethod
    def from_dtensor(dtensor: Any) -> ShardTensor:
        """The same tensor as a torch `DTensor`, without a copy and differentiably."""
        return ShardTensor(*interop.from_dtensor(dtensor))

    def to_dtensor(self) -> Any:
        """A torch `DTensor`, differentiably. Blocks move only if their sizes are not the default."""
        self._lend()
        return interop.to_dtensor(self._block)

    def to_local(self, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """This replica's block, differentiably.

        If a block that is not split goes into work that differs along a mesh axis, give that axis
        `Partial()` in `grad_placements`, so that its gradient is summed.
        """
        local, spec = self._block
        self._lend()
        if local.requires_grad:
            note_leaf(local, spec, certain=False)
        if grad_placements is None or is_outside(spec.mesh):
            return local
        for axis, (held, grad) in enumerate(zip(spec.placements, with_placements(spec, grad_placements).placements)):
            if getattr(held, "dim", None) != getattr(grad, "dim", None):
                raise ShardValueError(
                    f"the gradient of a {held!r} block cannot be {grad!r}, which has another shape; redistribute first"
                )
            if grad.is_partial():
                local = apply(FAN_OUT, local, spec.mesh.get_group(axis)).clone()
        return local

    @eager
    def redistribute(self, placements: Sequence[Placement]) -> ShardTensor:
        """The same tensor under other placements, differentiably."""
        local, spec = self._block
        target = with_placements(spec, placements)
        moved = redistribute(local, spec, target)
        return (self._alias if moved is local else fresh)(moved, target)

    def full_tensor(self) -> Tensor:
        """The whole tensor, replicated and differentiable. Replicas outside the mesh get an empty one."""
        return self.redistribute([Replicate()] * self.mesh.ndim).to_local()

    spec: ShardSpec = _shown("spec", "The layout.")
    mesh: Mesh = _shown("spec.mesh", "The replicas that hold the tensor.")
    device_mesh = mesh
    placements: tuple[Placement, ...] = _shown("spec.placements", "What each mesh axis does to the tensor.")
    shape: torch.Size = _shown("spec.shape", "The whole tensor's shape.")
    ndim: int = _shown("spec.ndim", "The number of dims.")
    dtype: torch.dtype = _shown("local.dtype", "The type of the elements.")
    device: torch.device = _shown("local.device", "Where this replica's block is.")
    requires_grad: bool = _shown("local.requires_grad", "Whether autograd follows this tensor.")
    is_leaf: bool = _shown("local.is_leaf", "Whether `backward` stores a gradient here.")

    def size(self, dim: int | None = None) -> Any:
        """The whole tensor's shape, or its size along `dim`."""
        return self.shape if dim is None else self.shape[check_dim(dim, self.shape)]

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
        note_leaf(*self._block, certain=True)
        return self

    def backward(
        self, gradient: ShardTensor | Tensor | None = None, retain_graph: bool | None = None, create_graph: bool = False
    ) -> None:
        """As `Tensor.backward`. `gradient` is a ShardTensor in any layout, or the whole gradient."""
        refuse_outsider(self.mesh)
        local = self._block.local
        if gradient is None and math.prod(self.shape) != 1:
            raise ShardValueError(f"backward of shape {tuple(self.shape)} needs a gradient; pass one, or sum() first")
        upstream = torch.ones_like(local) if gradient is None else self._as_gradient(gradient)
        local.backward(upstream, retain_graph, create_graph)

    def item(self) -> Any:
        """The value of a tensor with one element, on every member."""
        if math.prod(self.shape) != 1:
            raise ShardValueError(f"item() needs one element, got shape {tuple(self.shape)}; use full_tensor()")
        refuse_outsider(self.mesh)
        return ShardTensor(self._block.local.detach(), self.spec).full_tensor().item()

    def detach(self) -> ShardTensor:
        """The same values, outside autograd."""
        return self._alias(self._block.local.detach(), self.spec)

    def to(self, *args: Any, **kwargs: Any) -> ShardTensor:
        """As `Tensor.to`: another dtype or device."""
        dtype = self._block.local.new_empty(0).to(*args, **kwargs).dtype
        local, spec = ops.cast(self._block, dtype)
        local = local.to(*args, **kwargs)
        return (self._alias if local is self._block.local else fresh)(local, spec)

    def sum(
        self, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> ShardTensor:
        """As `Tensor.sum`. Summing a split dim gives a Partial, without communication."""
        return fresh(*ops.reduce(self._block, dim, keepdim, dtype, mean=False))

    def mean(
        self, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> ShardTensor:
        """As `Tensor.mean`, also for uneven and empty blocks."""
        return fresh(*ops.reduce(self._block, dim, keepdim, dtype, mean=True))

    def transpose(self, dim0: int, dim1: int) -> ShardTensor:
        """Swap two dims, without communication."""
        order, (a, b) = list(range(self.ndim)), (check_dim(dim, self.shape) for dim in (dim0, dim1))
        order[a], order[b] = b, a
        return self._alias(*ops.permute(self._block, order))

    @property
    def T(self) -> ShardTensor:
        """The dims reversed."""
        return self._alias(*ops.permute(self._block, range(self.ndim)[::-1]))

    def _gradient_spec(self) -> ShardSpec:
        return with_placements(self.spec, [Replicate() if p.is_partial() else p for p in self.placements])

    def _as_gradient(self, gradient: ShardTensor | Tensor) -> Tensor:
        local, spec = gradient._block if isinstance(gradient, ShardTensor) else dispatch.replicated(gradient, self.mesh)
        if (spec.shape, spec.mesh) != (self.shape, self.mesh):
            raise ShardValueError(
                f"a gradient needs the whole shape {tuple(self.shape)} on {self.mesh}, "
                f"got {tuple(spec.shape)} on {spec.mesh}"
            )
        if isinstance(gradient, ShardTensor):
            gradient._lend()  # it may become a `grad`
        return redistribute(local, spec, with_placements(spec, self._gradient_spec().placements))

    __add__, __radd__, __iadd__ = _operators(operator.add, "add")
    __sub__, __rsub__, __isub__ = _operators(operator.sub, "sub")
    __mul__, __rmul__, __imul__ = _operators(operator.mul, "mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators(operator.truediv, "div")
    __pow__, __rpow__ = _operators(operator.pow, "pow")[:2]
    __matmul__, __rmatmul__ = _operators(torch.matmul, "matmul")[:2]

    def __neg__(self) -> ShardTensor:
        return self * -1

    def __ipow__(self, x: Any) -> ShardTensor:
        if self.requires_grad and self.is_leaf and torch.is_grad_enabled():
            return _call(operator.pow, "pow", self, x)  # a new tensor, where torch would refuse
        return self._update(operator.pow, "pow", x)

    @eager
    def _update(self, func: Any, name: str, x: Any) -> ShardTensor:
        """`self += x`, or its like."""
        tracked = torch.is_grad_enabled() and (self.requires_grad or getattr(x, "requires_grad", False))
        if tracked and self.requires_grad and self.is_leaf:
            raise ShardValueError("a leaf that requires grad cannot change in place; update it under torch.no_grad()")
        # Backward may need the old values. If no alias would notice, they keep their memory; else they are copied.
        rebind = tracked and self._aliases is not None and len(self._aliases) <= 1
        saved = tracked and not rebind and name not in ("add", "sub")
        value = _call(func, name, *(map(_copy, (self, x)) if saved else (self, x)))
        if value.shape != self.shape or not torch.can_cast(value.dtype, self.dtype):
            if name == "pow":
                return value
            raise ShardValueError(
                f"a result of {value.dtype} {tuple(value.shape)} does not fit in {self.dtype} {tuple(self.shape)}; "
                "write t = t + x in place of t += x"
            )
        block = value.to(self.dtype).redistribute(self.placements)._block
        if rebind:
            self._block = block
            return self
        try:
            self._block.local.copy_(block.local)
        except RuntimeError as error:
            raise ShardValueError(
                f"this tensor shares its memory with one that cannot change in place ({error}); "
                "write t = t + x in place of t += x"
            ) from error
        return self

    def _alias(self, local: Tensor, spec: ShardSpec) -> ShardTensor:
        alias = ShardTensor(local, spec)
        if isinstance(self._aliases, tuple):
            self._aliases = weakref.WeakSet([self])
        if self._aliases is not None:
            self._aliases.add(alias)
        alias._aliases = self._aliases
        return alias

    def _lend(self) -> None:
        """Note that a plain tensor shares the memory from now on."""
        for alias in self._aliases or (self,):
            alias._aliases = None

    def __getstate__(self) -> tuple[None, dict[str, Block]]:
        self._lend()  # `copy.copy` makes an alias
        return None, {"_block": self._block}

    def __setstate__(self, state: tuple[None, dict[str, Block]]) -> None:
        self._block, self._aliases = state[1]["_block"], None
        note_leaf(*self._block, certain=True)

    __bool__, __int__, __float__ = map(_of_item, (bool, int, float))

    def __abs__(self) -> ShardTensor:
        return _call(torch.abs, "abs", self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    __getitem__, __setitem__, __len__, __array__ = map(_refusing, ("indexing", "indexing", "len()", "NumPy"))
    __lt__ = __le__ = __gt__ = __ge__ = _refusing("comparisons")

    def __eq__(self, other: object) -> bool:
        if other is not self and isinstance(other, (ShardTensor, Tensor, Number)):
            dispatch.unsupported("==")
        return other is self

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"ShardTensor({self.spec}, local={self._block.local!r})"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, options = getattr(func, "__name__", str(func)), dict(kwargs or {})
        args += tuple(options.pop(key) for key in ("input", "other", "mat2", "exponent") if key in options)
        if "axis" in options:
            options["dim"] = options.pop("axis")
        if name in ("sum", "mean", "transpose", "detach") and isinstance(args[0], ShardTensor):
            return getattr(args[0], name)(*args[1:], **options)
        return _linear(*args, **options) if name == "linear" else _call(func, name, *args, **options)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in dispatch.NAMES and hasattr(Tensor, name):
                return lambda *args, **kwargs: self.__torch_function__(getattr(Tensor, name), (), (self, *args), kwargs)
            raise AttributeError(f"ShardTensor has no {name!r}; {dispatch.WAYS_OUT}")


def fresh(local: Tensor, spec: ShardSpec) -> ShardTensor:
    """The ShardTensor of a block that nothing else holds."""
    tensor = ShardTensor(local, spec)
    tensor._aliases = ()
    return tensor


@eager
def _call(func: Any, name: str, *args: Any, **kwargs: Any) -> ShardTensor:
    blocks = [value._block if isinstance(value, ShardTensor) else value for value in args]
    return fresh(*dispatch.call(func, name, *blocks, **kwargs))


def _copy(x: Any) -> Any:
    if isinstance(x, ShardTensor):
        return fresh(x._block.local.clone(), x.spec)
    return x.clone() if isinstance(x, Tensor) else x


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    product = _call(torch.matmul, "matmul", x, weight.T)
    return product if bias is None else product + bias
