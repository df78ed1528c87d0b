"""`ShardTensor`: a local tensor beside its spec, with the operators of a whole one."""

from __future__ import annotations

import math
import operator
from functools import partial
from numbers import Number
from typing import TYPE_CHECKING, Any, Callable, Iterator, NoReturn, Sequence

import torch
from torch import Tensor

from ..collectives.compat import eager
from ..collectives.cuts import Shape, check_dim
from ..collectives.errors import ShardError, ShardTypeError, ShardValueError
from ..collectives.functions import apply
from ..collectives.pairs import FAN_OUT, Collective
from ..collectives.runtime import is_tracing
from ..compat.einops import allow_in_einops
from ..compat.torch import map_nested
from ..compat.torch_patches import before_autograd_looks
from ..layout.mesh import Mesh, as_mesh, is_outside, refuse_outsider
from ..layout.placements import Placement, Replicate
from ..layout.spec import ShardSpec, with_placements
from . import interop, ops
from .autocast import OPERATORS, promoted
from .dispatch import RULES, WAY_OUT, Func, unsupported
from .from_local import spec_of_local
from .memory import Memory
from .operands import check_replicated
from .ops import Block
from .redistribute import redistribute

_Operator = Callable[["ShardTensor", Any], "ShardTensor"]
_ALIASES = {"axis": "dim", "keepdims": "keepdim"}  # NumPy's names, which torch takes too
_IS_TERM = "_is_term_of_one_leaf"  # an attribute of a local tensor
_OUT_OF_PLACE = "write t = t + x in place of t += x, and likewise for other changes in place"


def _of_item(convert: type) -> Callable[[ShardTensor], Any]:
    return lambda t: convert(t.item())


def _shown(path: str, doc: str) -> Any:
    return property(operator.attrgetter(f"_block.{path}"), doc=doc)


def _method(func: Any) -> Callable[..., Any]:
    return lambda *args: call(func, *args)


def _operators(func: Func) -> tuple[_Operator, _Operator, _Operator]:
    """The methods behind `t + x`, `x + t` and `t += x`, or their like."""
    return _method(func), lambda t, x: call(func, x, t), lambda t, x: t._update(func, x)


def _equality(func: Func) -> Callable[[ShardTensor, object], Any]:
    return lambda t, x: call(func, t, x) if isinstance(x, (ShardTensor, Tensor, Number)) else NotImplemented


class ShardTensor:
    """A tensor that is spread over a mesh. Make one with `ps.shard_tensor` or `from_local`.

    Operators act on the whole tensor and communicate as needed, so all members must make the same calls.

    >>> def mean(_):
    ...     t = ps.shard_tensor([1.0, 2.0, 6.0], ps.Mesh([0, 1]), [ps.Shard(0)])
    ...     return t.to_local().tolist(), t.mean().item()
    >>> ps.run_replicas(mean, 2)
    [([1.0, 2.0], 3.0), ([6.0], 3.0)]
    """

    __slots__ = ("__weakref__", "_block", "_memory", "_strides")
    __array_ufunc__ = None  # NumPy scalars then leave their operators to us

    def __init__(self, local: Tensor, spec: ShardSpec) -> None:
        self._block = Block(local, spec)
        self._memory = Memory(self)
        self._strides: Shape | None = None  # those of the dense tensor, if it would not be contiguous
        if not _is_autograd_guarded:
            _guard_autograd()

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
        self._memory.is_lent = True
        return interop.to_dtensor(self._block)

    def to_local(self, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """This replica's block, differentiably.

        If a block that is not split goes into work that differs along a mesh axis, give that axis
        `Partial()` in `grad_placements`, so that its gradient is summed.
        """
        local, spec = self._block
        if local.requires_grad and spec.sums and hasattr(local, _IS_TERM):
            raise ShardValueError(
                "each term of a Partial leaf has the gradient of the whole, so a step on its to_local() would count "
                "once for each replica. Train a Replicate() or Shard leaf, write t -= lr * t.grad under no_grad(), or "
                "read the term with t.detach().to_local()"
            )
        self._memory.is_lent = True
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
        return self._derive(moved, target)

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
    grad_fn: Any = _shown("local.grad_fn", "The autograd node that made this replica's block.")
    layout: torch.layout = _shown("local.layout", "Always `torch.strided`.")
    is_cuda: bool = _shown("local.is_cuda", "Whether the block is on a GPU.")
    is_cpu: bool = _shown("local.is_cpu", "Whether the block is on the CPU.")
    is_meta: bool = _shown("local.is_meta", "Whether the block has no values.")
    is_nested = is_sparse = is_quantized = False
    data = property(lambda t: t.detach(), doc="As `detach()`.")
    mT = property(lambda t: t.transpose(-2, -1), doc="The last two dims swapped.")
    real = property(_method(torch.real), doc="The real parts.")
    imag = property(_method(torch.imag), doc="The imaginary parts.")

    def size(self, dim: int | None = None) -> Any:
        """The whole tensor's shape, or its size along `dim`."""
        return self.shape if dim is None else self.shape[check_dim(dim, self.shape)]

    @property
    def grad(self) -> ShardTensor | None:
        """The gradient, laid out like the tensor but with Replicate for Partial. Assign None to clear it."""
        grad = self._block.local.grad
        return None if grad is None else self._from_gradient(grad)

    @grad.setter
    def grad(self, value: ShardTensor | None) -> None:
        self._block.local.grad = None if value is None else self._as_gradient(value)

    def requires_grad_(self, requires_grad: bool = True) -> ShardTensor:
        """Start or stop following this leaf with autograd."""
        self._block.local.requires_grad_(requires_grad)
        if self.spec.sums and self.is_leaf and not isinstance(self._block.local, torch.nn.Parameter):
            setattr(self._block.local, _IS_TERM, True)
        return self

    def backward(
        self,
        gradient: ShardTensor | Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """As `Tensor.backward`. `gradient` is a ShardTensor in any layout, or the whole gradient."""
        refuse_outsider(self.mesh)
        local = self._block.local
        if gradient is None and math.prod(self.shape) != 1:
            raise ShardValueError(f"backward of shape {tuple(self.shape)} needs a gradient; pass one, or sum() first")
        upstream = torch.ones_like(local) if gradient is None else self._as_gradient(gradient)
        listed = [inputs] if isinstance(inputs, (Tensor, ShardTensor)) else inputs
        blocks = listed and [each._block.local if isinstance(each, ShardTensor) else each for each in listed]
        local.backward(upstream, retain_graph, create_graph, blocks)

    def item(self) -> Any:
        """The value of a tensor with one element, on every member."""
        if math.prod(self.shape) != 1:
            raise ShardValueError(f"item() needs one element, got shape {tuple(self.shape)}; use full_tensor()")
        refuse_outsider(self.mesh)
        return ShardTensor(self._block.local.detach(), self.spec).full_tensor().item()

    def detach(self) -> ShardTensor:
        """The same values, outside autograd."""
        return self._alias(self._block.local.detach(), self.spec, self._strides)

    def to(self, *args: Any, **kwargs: Any) -> ShardTensor:
        """As `Tensor.to`: another dtype or device."""
        args = tuple(arg._block.local if isinstance(arg, ShardTensor) else arg for arg in args)
        dtype = self._block.local.new_empty(0).to(*args, **{**kwargs, "memory_format": torch.preserve_format}).dtype
        local, spec = ops.cast(self._block, dtype)
        local = local.to(*args, **kwargs)
        return self._derive(local, spec)

    def sum(
        self,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        **aliases: Any,
    ) -> ShardTensor:
        """As `Tensor.sum`. Summing a split dim gives a Partial, without communication."""
        return promoted(self, "sum")._reduce(False, dim, keepdim, dtype, **aliases)

    def mean(
        self,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        **aliases: Any,
    ) -> ShardTensor:
        """As `Tensor.mean`, also for uneven and empty blocks."""
        return self._reduce(True, dim, keepdim, dtype, **aliases)

    def _reduce(
        self, mean: bool, dim: Any, keepdim: bool, dtype: Any, axis: Any = None, keepdims: bool = False
    ) -> ShardTensor:
        return fresh(*ops.reduce(self._block, axis if dim is None else dim, keepdim or keepdims, dtype, mean))

    def transpose(self, dim0: int, dim1: int) -> ShardTensor:
        """Swap two dims, without communication."""
        order, (a, b) = list(range(self.ndim)), (check_dim(dim, self.shape) for dim in (dim0, dim1))
        order[a], order[b] = b, a
        return self._permuted(order)

    @property
    def T(self) -> ShardTensor:
        """The dims reversed."""
        return self._permuted(range(self.ndim)[::-1])

    # Gradients, which for a Partial are replicated

    def _gradient_spec(self) -> ShardSpec:
        return with_placements(self.spec, [Replicate() if p.is_partial() else p for p in self.placements])

    def _as_gradient(self, gradient: ShardTensor | Tensor) -> Tensor:
        """A gradient of the whole, as autograd holds it for this block."""
        local, spec = gradient._block if isinstance(gradient, ShardTensor) else ops.replicated(gradient, self.mesh)
        if (spec.shape, spec.mesh) != (self.shape, self.mesh):
            raise ShardValueError(
                f"a gradient needs the whole shape {tuple(self.shape)} on {self.mesh}, "
                f"got {tuple(spec.shape)} on {spec.mesh}"
            )
        if isinstance(gradient, ShardTensor):
            gradient._memory.is_lent = True  # it may become a `grad`
        local = redistribute(local, spec, with_placements(spec, self._gradient_spec().placements))
        return self._for_terms(FAN_OUT, local)

    def _from_gradient(self, local: Tensor) -> ShardTensor:
        return ShardTensor(self._for_terms(Collective("from_partial", src=0), local), self._gradient_spec())

    def _for_terms(self, alias: Collective, gradient: Tensor) -> Tensor:
        """Every term of a Partial has the gradient of the whole. So that of this gradient is in terms again."""
        for axis in self.spec.sums if gradient.requires_grad else ():
            gradient = apply(alias, gradient, self.mesh.get_group(axis))
        return gradient

    # Operators, and changes in place

    __add__, __radd__, __iadd__ = _operators(operator.add)
    __sub__, __rsub__, __isub__ = _operators(operator.sub)
    __mul__, __rmul__, __imul__ = _operators(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__, __imod__ = _operators(operator.mod)
    __and__, __rand__, __iand__ = _operators(operator.and_)
    __or__, __ror__, __ior__ = _operators(operator.or_)
    __xor__, __rxor__, __ixor__ = _operators(operator.xor)
    __pow__, __rpow__, __ipow__ = _operators(operator.pow)
    __matmul__, __rmatmul__ = _operators(torch.matmul)[:2]
    __lt__, __le__, __gt__, __ge__ = map(_method, (operator.lt, operator.le, operator.gt, operator.ge))
    __abs__, __pos__, __invert__ = map(_method, (torch.abs, operator.pos, operator.invert))
    __getitem__, __setitem__ = map(_method, (Tensor.__getitem__, Tensor.__setitem__))
    __eq__, __ne__ = map(_equality, (operator.eq, operator.ne))
    __hash__ = object.__hash__

    def __neg__(self) -> ShardTensor:
        return self * -1

    def __len__(self) -> int:
        if not self.ndim:
            raise ShardTypeError("a 0-d ShardTensor has no rows; to code that needs a torch.Tensor, pass full_tensor()")
        return self.shape[0]

    def __iter__(self) -> Iterator[ShardTensor]:
        if self.requires_grad and self.is_leaf:  # torch's clipping, for one, would take its rows for parameters
            raise ShardTypeError("a ShardTensor leaf is no torch.Tensor, nor a list of them; for its rows use unbind()")
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __array__(self, *_: object, **__: object) -> NoReturn:
        unsupported("NumPy")

    @eager
    def _update(self, func: Func, *args: Any, **kwargs: Any) -> ShardTensor:
        """Give this tensor the value of `func(self, ...)`, as `self += x` does."""
        given = [self, *args, *kwargs.values()]
        tracked = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in given)
        if tracked and self.requires_grad and self.is_leaf:
            raise ShardValueError("a leaf that requires grad cannot change in place; update it under torch.no_grad()")
        if self._memory.has_twin:
            raise ShardValueError(
                "this tensor and another would share their memory in torch, but the view had to move data between "
                f"replicas, so a change would reach only one; clone() the view, or {_OUT_OF_PLACE}"
            )
        # Backward keeps the operands or the result of `func`. If no alias would notice, the result becomes the block,
        # so that an activation in place costs no more memory than in torch. Otherwise it is copied into the old one.
        takes_result = tracked and self._memory.is_private
        saved = tracked and not takes_result and func not in (operator.add, operator.sub)
        operands = [each.clone() if saved and isinstance(each, ShardTensor) else each for each in (self, *args)]
        value = call(func, *operands, **kwargs)
        if value.shape != self.shape or not torch.can_cast(value.dtype, self.dtype):
            raise ShardValueError(
                f"a result of {value.dtype} {tuple(value.shape)} does not fit in {self.dtype} {tuple(self.shape)}; "
                + _OUT_OF_PLACE
            )
        block = value.to(self.dtype).redistribute(self.placements)._block
        if takes_result:
            if not self.is_leaf and self._block.local.retains_grad:
                block.local.retain_grad()
            self._block = block
            return self
        try:
            self._block.local.copy_(block.local)
        except RuntimeError as error:
            raise ShardValueError(
                f"this tensor shares its memory with one that cannot change in place ({error}); {_OUT_OF_PLACE}"
            ) from error
        return self

    # Which results share memory in dense torch

    def _stand_in(self) -> Tensor:
        """The dense tensor without its values. It tells where torch would give a view, and where a copy."""
        return torch.empty_strided(self.shape, self._strides or self.spec.stride, dtype=self.dtype, device="meta")

    def _strided(self, strides: Sequence[int] | None) -> ShardTensor:
        self._strides = None if strides is None or tuple(strides) == tuple(self.spec.stride) else tuple(strides)
        return self

    def _alias(self, local: Tensor, spec: ShardSpec, strides: Sequence[int] | None) -> ShardTensor:
        alias = ShardTensor(local, spec)._strided(strides)
        alias._memory = self._memory
        self._memory.add_alias(alias)
        return alias

    def _permuted(self, order: Sequence[int]) -> ShardTensor:
        strides = self._strides or self.spec.stride
        return self._alias(*ops.permute(self._block, order), [strides[dim] for dim in order])

    def _derive(self, local: Tensor, spec: ShardSpec) -> ShardTensor:
        """A result that is new, unless there was nothing to do. As in torch, it keeps the order of the dims."""
        if local is self._block.local:
            return self._alias(local, spec, self._strides)
        if self._strides is None or spec.shape != self.shape or is_tracing():
            return fresh(local, spec)
        return fresh(local, spec)._strided(torch.empty_like(self._stand_in()).stride())

    def _shares_memory(self, other: ShardTensor) -> bool:
        return len({t._block.local.untyped_storage().data_ptr() for t in (self, other)}) == 1

    def _view(self, result: ShardTensor, strides: Sequence[int] | None) -> ShardTensor:
        """A result that torch would give as a view of this tensor, with those strides."""
        if self._shares_memory(result):
            return self._alias(*result._block, strides)
        twin = fresh(*result._block)._strided(strides)
        self._memory.add_twin(twin._memory)
        return twin

    # Python's and torch's protocols

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        self._memory.is_lent = True  # `copy.copy` makes an alias
        return None, {"_block": self._block, "_strides": self._strides}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        ShardTensor.__init__(self, *state[1]["_block"])
        self._strides = state[1].get("_strides")

    __bool__, __int__, __float__ = map(_of_item, (bool, int, float))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        return f"ShardTensor({self.spec}, local={self._block.local!r})"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return call(func, *args, **(kwargs or {}))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    else:

        def __getattr__(self, name):
            func = getattr(Tensor, name, None)
            if not name.startswith("_") and callable(func) and func in RULES:
                return partial(call, func, self)
            raise AttributeError(f"ShardTensor has no {name!r}; {WAY_OUT}")


def fresh(local: Tensor, spec: ShardSpec) -> ShardTensor:
    """The ShardTensor of a block that nothing else holds."""
    tensor = ShardTensor(local, spec)
    tensor._memory.is_lent = False
    return tensor


def as_replicated(x: Tensor, mesh: Mesh) -> ShardTensor:
    """A plain tensor, taken as the whole on every member without a check."""
    return ShardTensor(*ops.replicated(x, mesh))


@eager
def call(func: Func, /, *args: Any, **kwargs: Any) -> Any:
    """A torch function of ShardTensors, by its rule."""
    found = RULES.get(func)
    if found is None:
        unsupported(f"torch's {getattr(func, '__name__', func)}")
    if not found.traces and is_tracing():
        raise ShardError(
            f"ShardTensor's {found.name} does not run on the IPU, where all replicas follow one program; {WAY_OUT}"
        )
    if kwargs:
        kwargs = {_ALIASES.get(name, name): value for name, value in kwargs.items()}
        args = (kwargs.pop("input"), *args) if "input" in kwargs else args
        if kwargs.pop("out", None) is not None:
            raise ShardTypeError(f"ShardTensor's {found.name} takes no out=; assign its result")
    if found.changes is not None or kwargs.get("inplace"):
        if not isinstance(args[0], ShardTensor):  # a plain tensor is the whole, and takes the whole
            args, kwargs = map_nested(lambda x: x.full_tensor() if isinstance(x, ShardTensor) else x, (args, kwargs))
            return func(*args, **kwargs)
        kwargs.pop("inplace", None)
        return args[0]._update(found.changes or func, *args[1:], **kwargs)
    if found.wraps_plain:
        values = _as_sharded([*args, *kwargs.values()])
        args, kwargs = tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :]))
    if name := OPERATORS.get(found.name.replace("F.", "")):
        args, kwargs = tuple(promoted(x, name) for x in args), {key: promoted(x, name) for key, x in kwargs.items()}
    return found.serve(func, *args, **kwargs)


def _refuse_unseen(what: str, values: Any) -> None:
    """Raise if an `autograd.Function` or a module's backward hook gets a ShardTensor, which torch would pass over."""
    if ShardTensor not in map(type, values) or not torch.is_grad_enabled():
        return
    unseen = [t for t in values if isinstance(t, ShardTensor) and not any(t._block.local is x for x in values)]
    if unseen and any(getattr(each, "requires_grad", False) for each in values):
        way_out = "apply it to full_tensor(), or if it works on each element and takes no other tensor, to to_local()"
        way_out = "pass use_reentrant=False" if what == "CheckpointFunction" else way_out
        raise ShardTypeError(f"autograd cannot follow {what}, which would lose a ShardTensor's gradient; {way_out}")


_is_autograd_guarded = False  # until the first ShardTensor is made


@eager
def _guard_autograd() -> None:
    global _is_autograd_guarded
    before_autograd_looks(_refuse_unseen)
    _is_autograd_guarded = True


def _as_sharded(values: list[Any]) -> list[Any]:
    """A function's arguments, with all their tensors as ShardTensors on one mesh."""
    flat = [each for value in values for each in (value if type(value) in (list, tuple) else (value,))]
    meshes = [each.mesh for each in flat if isinstance(each, ShardTensor)]
    for mesh in meshes:
        if mesh is not meshes[0] and mesh != meshes[0]:
            raise ShardValueError(
                f"the operands are on different meshes, {meshes[0]} and {mesh}; "
                "ps.shard_tensor(t, mesh, placements) copies one over, as a new leaf"
            )
    if not any(isinstance(each, Tensor) for each in flat):
        return values

    def convert(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(convert, value))
        if not isinstance(value, Tensor):
            return value
        check_replicated(value, meshes[0])
        return as_replicated(value, meshes[0])

    return list(map(convert, values))


allow_in_einops(ShardTensor)
