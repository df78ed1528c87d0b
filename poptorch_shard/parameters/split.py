"""`SplitTensor`: a tensor with a weight's dense shape and values, of which this replica stores only its shard.

This file has what torch does with a tensor without an operator, and the way in and out for autograd. `operations.py`
has the operators.
"""

from __future__ import annotations

import copy
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from ..collectives.compat import compilable, is_compiling
from ..collectives.compile.graphs import in_graph
from ..collectives.errors import ShardTypeError, ShardValueError
from ..compat import torch as compat
from ..compat.torch_patches import allow_foreach, on_setting_data, tell_parameters_apart
from .boxes import Checkpointable
from .holding import USE_SAVE, Holding, holding_of
from .labels import from_text, meet_to_save, to_text, with_label
from .notes import REPLACED
from .operations import rule_for
from .wrapper import View, is_split_as, view_of, wrapped_like

_FIELDS = ("_local", "_holding", "_is_a_view")  # the attributes that make up a SplitTensor


class SplitTensor(Checkpointable):
    """A split parameter, or its gradient, optimizer state or state-dict value. It acts as the dense tensor.

    Elementwise operations run on the shard. Others communicate, so all replicas of the tensor axis must run them.

    >>> def inspect(group):
    ...     weight = ps.nn.ColumnParallelLinear(2, 5, replication_factor=group).weight
    ...     torch.nn.init.ones_(weight)
    ...     return tuple(weight.shape), tuple(weight.to_local().shape), weight.sum().item()
    >>> ps.run_replicas(inspect, 2)
    [((5, 2), (3, 2), 10.0), ((5, 2), (2, 2), 10.0)]
    """

    @classmethod
    @compilable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return rule_for(func)(args, kwargs or {})

    def to_local(self) -> Tensor:
        """This replica's shard, as a plain tensor in the same memory. Gradients flow back through it."""
        return to_local(self)

    def full_tensor(self) -> Tensor:
        """The dense tensor, as a plain copy. All replicas must call this. Gradients flow back through it."""
        return torch.alias_copy(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        what = f"a view of {self._holding.name}" if self._is_a_view else self._holding.name
        return f"SplitTensor({what}, shape={tuple(self.shape)}, {self.spec}, local={self._local!r})"

    # What torch does without an operator

    @property
    def grad(self) -> Tensor | None:
        """Split as this tensor is, even if it came from an operation on the dense one."""
        grad: Tensor | None = compat.TENSOR_GRAD.__get__(self)
        if grad is None or (type(grad) is SplitTensor and not grad._is_a_view) or self._is_a_view:
            return grad
        self.grad = grad
        return self.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None and not self._is_a_view:
            self._check_shape("a gradient", value)
            value = _split_like(self, value)
        compat.TENSOR_GRAD.__set__(self, value)

    @property
    def data(self) -> Tensor:
        """As for any tensor. What is assigned must have the dense shape, and this replica keeps its shard of it."""
        return wrapped_like(self, self._local.data, view_of(self))

    @data.setter
    def data(self, value: Tensor) -> None:
        self._check_shape("data", value)
        new = _split_like(self, value.detach())
        compat.TENSOR_DATA.__set__(self, new)
        self._local = new._local

    def _check_shape(self, what: str, value: Tensor) -> None:
        if value.shape != self.shape or self._is_a_view:
            raise ShardValueError(
                f"{self._holding.name} is split, with the dense shape {tuple(self.shape)}, and cannot take {what} of "
                f"shape {tuple(value.shape)}. Resize it before ps.parallelize; to set a shard, copy into ps.to_local(x)"
            )

    def tolist(self) -> Any:
        return dense_of(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy of the dense values, which is read-only since a change would be lost."""
        array = self.full_tensor().numpy(force=force)
        array.flags.writeable = False
        return array

    def share_memory_(self) -> SplitTensor:
        self._local.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self._local.is_shared())

    def storage(self, *_: object, **__: object) -> NoReturn:
        """Refused, since no memory holds the dense tensor. safetensors asks for it."""
        raise ShardTypeError(
            f"{self._holding.name} is split over replicas, so no memory holds it whole. To save it, {USE_SAVE}, or "
            "ps.hf.save_pretrained. Otherwise take its full_tensor() on all replicas, or ps.to_local for this shard"
        )

    __dlpack__ = storage

    # Copying and pickling

    def __copy__(self) -> Tensor:
        return _with_attributes(
            wrapped_like(self, self._local, view_of(self)), self.requires_grad, None, _attributes(self)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError("only tensors that are leaves of the graph can be copied deeply; detach this one first")
        local, holding, view, *rest = self.__reduce_as_it_is__()[1]
        new = memo[id(self)] = SplitTensor(copy.deepcopy(local, memo), copy.copy(holding), view)
        return _with_attributes(new, *copy.deepcopy(rest, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A parameter comes back as it was. Any other is written as a plain shard with a label."""
        if self._is_a_view or (self._holding.is_whole and not isinstance(self, nn.Parameter)):
            return dense_of(self).__reduce_ex__(protocol)
        meet_to_save(self._holding, self._local)
        if isinstance(self, nn.Parameter):
            return _load_parameter, (self._local, to_text(self._holding), self.requires_grad, _attributes(self))
        return with_label(self._local, self._holding).__reduce_ex__(protocol)

    def __reduce_as_it_is__(self) -> tuple[Any, ...]:
        """For passing it to another process, as `run_replicas` does. Unlike saving, that needs no other replica."""
        grad = self.grad if self.is_leaf and not isinstance(self, nn.Parameter) else None
        return _rebuild, (self._local, self._holding, view_of(self), self.requires_grad, grad, _attributes(self))

    # For torch.compile. Simulated replicas share their graphs, so those hold no position.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_local"], (self._holding.spec, view_of(self))

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], notes: Any, *_: object) -> SplitTensor:
        return SplitTensor(inner["_local"], Holding.here(notes[0]), notes[1])

    def __coerce_same_metadata_as_tangent__(self, notes: Any, kind: type | None = None) -> Tensor | None:
        return self.full_tensor() if kind is Tensor else None


# Copies


def _attributes(x: SplitTensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if name not in _FIELDS}


def _with_attributes(x: Tensor, requires_grad: bool, grad: Tensor | None, attributes: dict[str, Any]) -> Tensor:
    x.requires_grad_(requires_grad).grad = grad
    vars(x).update(attributes)
    return x


def _rebuild(local: Tensor, holding: Holding, view: View | None, *rest: Any) -> Tensor:
    guard_plain_parameters()  # this may be another process
    return _with_attributes(SplitTensor(local, holding, view), *rest)


def _load_parameter(local: Tensor, text: str, requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
    """Users' files name this function, so it stays."""
    return _rebuild(local, from_text(text), None, requires_grad, None, attributes)


def users_attributes(x: Tensor) -> dict[str, Any]:
    """The attributes of a tensor that one which takes its place should get."""
    own = (REPLACED,) if type(x) in (Tensor, nn.Parameter) else (REPLACED, *_FIELDS, compat.IS_PARAMETER)
    return {name: value for name, value in vars(x).items() if name not in own}


# Between split and plain tensors


def with_shard(like: Tensor, local: Tensor) -> Tensor:
    """`local` as the shard of a tensor that is split as `like` is, if that is."""
    return SplitTensor(local, like._holding) if isinstance(like, SplitTensor) else local


def dense_of(x: Any) -> Any:
    """The dense copy of a `SplitTensor`, outside autograd's graph. Anything else as it is."""
    return torch.alias_copy(x.detach()) if isinstance(x, SplitTensor) else x


def guard_plain_parameters() -> None:
    """From now on, a plain parameter that is given a split value as its `data` gets a dense copy."""
    on_setting_data(nn.Parameter, _set_dense_data)


def _set_dense_data(parameter: nn.Parameter, value: Any) -> None:
    compat.TENSOR_DATA.__set__(parameter, dense_of(value))


def _split_like(like: SplitTensor, value: Tensor) -> SplitTensor:
    """A tensor of the dense shape in the layout of `like`, whose strides a fused optimizer counts on."""
    if not isinstance(value, SplitTensor) or not is_split_as(value, like._holding):
        value = torch.empty_like(like, dtype=value.dtype, device=value.device).copy_(value.to_dense())
    assert isinstance(value, SplitTensor)
    return value


def to_local(tensor: Tensor) -> Tensor:
    """This replica's shard of a `SplitTensor`, in the same memory and differentiable. Any other tensor as it is.

    A transformers `Conv1D`'s shard is stored as an `nn.Linear`'s is, and so transposed.
    """
    if not isinstance(tensor, SplitTensor):
        is_split_twice = holding_of(tensor) is not None
        return cast(Any, tensor).to_local() if is_split_twice else tensor
    if tensor._is_a_view:
        raise ShardValueError(
            f"this is a view of {tensor._holding.name}, and has no shard of its own; call ps.to_local on the weight, "
            "and take the view of that"
        )
    return shard_for_autograd(tensor, False)


def shard_for_autograd(x: SplitTensor, gets_new_gradient: bool) -> Tensor:
    """`to_local`. The shard's gradient is copied, unless the caller knows that nothing else will share its memory."""
    if is_compiling():
        return in_graph(shard_for_autograd, x, True)
    if x.requires_grad and torch.is_grad_enabled():
        return _ToLocal.apply(x, gets_new_gradient)  # type: ignore[no-any-return, no-untyped-call]
    return x._local.detach()


def from_local(local: Tensor, holding: Holding) -> SplitTensor:
    """The inverse of `to_local`."""
    if local.requires_grad and torch.is_grad_enabled():
        return _FromLocal.apply(local, holding)  # type: ignore[no-any-return, no-untyped-call]
    return SplitTensor(local.detach(), holding)


def cut_for_autograd(x: Tensor, holding: Holding) -> Tensor:
    """The shard of a split or a replicated tensor of the dense shape, differentiably."""
    if not is_split_as(x, holding):
        x = from_local(x.new_empty(holding.local_shape), holding).copy_(x)
    return to_local(x)


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: SplitTensor, gets_new_gradient: bool) -> Tensor:
        ctx._holding, ctx.strides, ctx.is_new = x._holding, x._local.stride(), gets_new_gradient
        ctx.replicated_inputs = (0,)
        ctx.set_materialize_grads(False)
        return x._local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None
        grad = grad if grad.layout is torch.strided else grad.to_dense()
        # Autograd keeps a gradient without copying it if it seems unshared, and cannot see into the wrapper.
        if not ctx.is_new or grad.stride() != ctx.strides:
            grad = grad.new_empty_strided(grad.shape, ctx.strides).copy_(grad)
        return from_local(grad, ctx._holding), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, holding: Holding) -> Tensor:
        ctx._holding = holding
        return SplitTensor(local.detach(), holding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return cut_for_autograd(grad, ctx._holding), None


tell_parameters_apart()
allow_foreach(SplitTensor)
compat.allow_in_torch_load(_load_parameter)
ForkingPickler.register(SplitTensor, SplitTensor.__reduce_as_it_is__)  # for `async_save`
