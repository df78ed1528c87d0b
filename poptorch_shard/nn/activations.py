"""`SplitActivation`: what lies between the blocks of a model with `sequence_parallel`.

It has the dense shape and values, as a split weight has, so a model's code needs no change. Its *rows* are the vectors
along its last dim, one for each position of each sample, and a replica stores an even share of them.

| The function                              | What it does                                                      |
| ----------------------------------------- | ----------------------------------------------------------------- |
| works on each element, or along each row  | runs on this replica's rows, and sums the gradients of weights    |
| is dropout                                | draws the dense tensor's mask, and keeps these rows of it         |
| is a linear layer with a narrower output  | runs on these rows, and gathers the output, as for LoRA's A       |
| detaches it, or copies it without a graph | gives a plain tensor, which the user may keep                     |
| is any other                              | gathers what it reads, as for any `SplitTensor`                   |

So code that mixes positions is right too. It only saves less memory.
"""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..collectives.compat import eager, note_change, version_of
from ..collectives.cuts import Cut
from ..collectives.errors import ShardError
from ..collectives.functions import apply
from ..collectives.pairs import FAN_OUT, Collective
from ..compat.torch import (
    has_saving_hooks,
    is_in_backward,
    is_ordinary_tensor,
    map_nested,
    operator_name,
    without_torch_function,
    written_arguments,
)
from ..layout.mesh import Mesh
from ..layout.parameter_spec import ParameterSpec
from ..layout.placements import even_sizes
from ..parameters.holding import Holding
from ..parameters.operations import is_elementwise, rule_for
from ..parameters.split import SplitTensor
from ..parameters.wrapper import View
from ..trees import tensors_in

_WITNESSES = "_witnesses"  # an attribute of stored rows: for each detached copy, an empty tensor and its first version


class SplitActivation(SplitTensor):
    """Always a view, of the matrix of all rows. torch's functions come here first, and then its operators."""

    _is_a_view = True

    @property
    def stored_rows(self) -> Tensor:
        """This replica's rows of the matrix, outside autograd's graph."""
        self._check_detached_copies()
        return self._local

    def _check_detached_copies(self) -> None:
        witnesses = vars(self._local).get(_WITNESSES, ())
        if any(version_of(witness) != version for witness, version in witnesses):
            raise ShardError(
                "x.detach() was changed in place, but with sequence_parallel=True it is a gathered copy, so the "
                "activation x missed the change. Change x itself under torch.no_grad(), or x.detach().clone() to "
                "leave x as it is"
            )

    @property
    def __tensor_flatten__(self) -> Any:
        """Missing, so that the compiler leaves what reads such a tensor out of its graphs."""
        raise AttributeError("__tensor_flatten__")

    @classmethod
    @eager
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            rule, kwargs = _RULES.get(func), kwargs or {}
            out = None if rule is None or kwargs.get("inplace") or "out" in kwargs else rule(func, args, kwargs)
            return _as_usual(func, args, kwargs) if out is None else out

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with without_torch_function():
            for x in tensors_in(args):
                if isinstance(x, SplitActivation):
                    x._check_detached_copies()
            out = _on_stored_rows(func, args, kwargs or {})
            return rule_for(func)(args, kwargs or {}) if out is None else out


# Between a replica's rows and the dense tensor


def cut_of_rows(count: int, members: int) -> Cut:
    """How the matrix of all rows is split."""
    return Cut(-2, tuple(even_sizes(count, members)))


def from_rows(own: Tensor, leading: Sequence[int], mesh: Mesh) -> Tensor:
    """The activation of shape `(*leading, width)`, given the matrix of this replica's rows."""
    return _FromRows.apply(own, tuple(leading), mesh)  # type: ignore[no-any-return, no-untyped-call]


def has_rows(x: object, mesh: Mesh) -> bool:
    """Whether `x` is split over `mesh`, with its rows just as they are stored. Other views of them are gathered."""
    if type(x) is not SplitActivation or x.spec.mesh != mesh:
        return False
    with without_torch_function():
        rows, width = x.spec.shape
        return (
            x.shape[-1:] == (width,)
            and x.numel() == rows * width
            and x.is_contiguous()
            and x.dtype == x.stored_rows.dtype
        )


def own_rows(x: Tensor, mesh: Mesh) -> Tensor:
    """The matrix of this replica's rows of any replicated or split tensor, differentiably."""
    if has_rows(x, mesh):
        return _OwnRows.apply(x)  # type: ignore[no-any-return, no-untyped-call]
    rows = gathered(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return apply(Collective("slice", cut_of_rows(len(rows), mesh.size())), rows, mesh)


def gathered(x: Any) -> Any:
    """A plain copy of a split activation, differentiably. Anything else as it is."""
    if type(x) is not SplitActivation:
        return x
    mesh = x.spec.mesh
    return _all_rows(own_rows(x, mesh), x.shape[:-1], mesh) if has_rows(x, mesh) else x.full_tensor()


def _all_rows(own: Tensor, leading: Sequence[int], mesh: Mesh) -> Tensor:
    cut = cut_of_rows(math.prod(leading), mesh.size())
    return apply(Collective("unshard", join=cut), own, mesh).view(*leading, own.shape[-1])


@lru_cache(maxsize=256)
def _holding(rows: int, width: int, mesh: Mesh, position: int) -> Holding:
    spec = ParameterSpec(mesh, (rows, width), 0, [tuple(even_sizes(rows, mesh.size()))])
    return Holding(spec, position, "an activation that sequence_parallel has split")


def _wrap(own: Tensor, leading: Sequence[int], mesh: Mesh) -> Tensor:
    shape = (*leading, own.shape[-1])
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    holding = _holding(math.prod(leading), shape[-1], mesh, mesh.rank)
    return SplitActivation(own.contiguous(), holding, View(shape, strides, 0, own.dtype))


class _FromRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, leading: Sequence[int], mesh: Mesh) -> Tensor:
        ctx.mesh = mesh
        ctx.set_materialize_grads(False)
        return _wrap(own.detach(), leading, mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None if grad is None else own_rows(grad, ctx.mesh), None, None


class _OwnRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: SplitActivation) -> Tensor:
        ctx.leading, ctx.mesh = x.shape[:-1], x.spec.mesh
        ctx.replicated_inputs = (0,)  # see `parameters/summing.py`
        ctx.set_materialize_grads(False)
        return x.stored_rows.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None if grad is None else from_rows(grad, ctx.leading, ctx.mesh)


# torch's functions. A rule returns None where it does not apply.


def _mesh_of_rows(x: object) -> Mesh | None:
    return x.spec.mesh if type(x) is SplitActivation and has_rows(x, x.spec.mesh) else None


def _for_all_rows(x: Any, mesh: Mesh) -> Any:
    """An operand that meets every row, such as a norm's weight."""
    return apply(FAN_OUT, x, mesh) if isinstance(x, Tensor) and x.requires_grad else x


def _elementwise(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    tensors = tensors_in((args, kwargs))
    first = next((x for x in tensors if _mesh_of_rows(x) is not None), None)
    if first is None or (mesh := _mesh_of_rows(first)) is None:
        return None
    leading = first.shape[:-1]
    for x in tensors:
        fits = x.ndim <= first.ndim and all(n in (1, m) for n, m in zip(reversed(x.shape[:-1]), reversed(leading)))
        if not fits or not (is_ordinary_tensor(x) or (type(x) is SplitActivation and x.ndim)):
            return None

    def own(x: Any) -> Any:
        if not isinstance(x, Tensor) or (x.ndim < 2 and is_ordinary_tensor(x)):
            return _for_all_rows(x, mesh)
        return own_rows(x if x.shape[:-1] == leading else x.expand(*leading, *x.shape[-1:] or [1]), mesh)

    return from_rows(func(*map(own, args), **{name: own(x) for name, x in kwargs.items()}), leading, mesh)


def _cast(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """It returns the tensor itself if nothing changes. Another argument gives only its dtype and device."""
    x, *rest = args
    if (mesh := _mesh_of_rows(x)) is None or "memory_format" in kwargs:
        return None
    out = func(own := own_rows(x, mesh), *rest, **kwargs)
    return x if out is own else from_rows(out, x.shape[:-1], mesh)


def _on_own_rows(func: Any, args: Any, kwargs: Any, finish: Callable[..., Tensor] = from_rows) -> Tensor | None:
    """For a function that treats each row of its first argument by itself. Its other tensors are weights."""
    if (
        not args
        or (mesh := _mesh_of_rows(args[0])) is None
        or not all(map(is_ordinary_tensor, tensors_in((args[1:], kwargs))))
    ):
        return None
    own = own_rows(args[0], mesh)[(None,) * (args[0].ndim - 2)]  # so that dims keep their numbers
    rest, kwargs = map_nested(partial(_for_all_rows, mesh=mesh), (args[1:], kwargs))
    return finish(func(own, *rest, **kwargs).flatten(0, -2), args[0].shape[:-1], mesh)


def _argument(args: Any, kwargs: Any, place: int, name: str, default: Any = None) -> Any:
    return args[place] if place < len(args) else kwargs.get(name, default)


def _reduction(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    dim = _argument(args, kwargs, 1, "dim")
    dims = list(dim) if isinstance(dim, (tuple, list)) else [dim]
    is_last = bool(args) and dims in ([-1], [args[0].ndim - 1]) and type(dims[0]) is int
    return _on_own_rows(func, args, kwargs) if is_last and kwargs.get("keepdim") else None


def _norm(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    shape = _argument(args, kwargs, 1, "normalized_shape")
    return _on_own_rows(func, args, kwargs) if isinstance(shape, Sequence) and len(shape) == 1 else None


def _linear(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    weight = _argument(args, kwargs, 1, "weight")
    return _on_own_rows(func, args, kwargs, _all_rows) if weight.ndim == 2 and len(weight) <= weight.shape[1] else None


def _dropout(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    x, p, is_on = args[0], kwargs["p"], kwargs["training"]  # as `F.dropout` passes them on
    if (mesh := _mesh_of_rows(x)) is None or not is_on or not 0 < p < 1:
        return None
    is_kept = func(torch.ones(x.shape, dtype=x.dtype, device=x.device), p) != 0
    return from_rows(own_rows(x, mesh) * own_rows(is_kept, mesh) * (1 / (1 - p)), x.shape[:-1], mesh)


def _copy(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    if not args or (args[0].requires_grad and torch.is_grad_enabled()):
        return None
    return func(gathered(args[0]), *args[1:], **kwargs)  # type: ignore[no-any-return]


def _detach(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The copy cannot share the activation's memory, so a change to it is refused if the activation is read again."""
    x = _argument(args, kwargs, 0, "input")
    if x.requires_grad and is_in_backward() and not torch.is_grad_enabled() and not has_saving_hooks():
        return None  # as a reentrant checkpoint detaches its inputs
    whole: Tensor = gathered(func(x)).detach()
    if not whole.is_inference():
        witness = whole.detach()
        witness.data = whole.new_empty(0)  # it still counts the changes
        vars(x.stored_rows).setdefault(_WITNESSES, []).append((witness, version_of(witness)))
    return whole


def _as_usual(func: Any, args: Any, kwargs: Any) -> Any:
    """If it writes a plain tensor into a split one, that one's gradient must come back plain."""
    tensors = tensors_in((args, kwargs)) if len(args) + len(kwargs) > 1 and torch.is_grad_enabled() else []
    has_plain = any(x.requires_grad and type(x) is not SplitActivation for x in tensors)
    splits = [(x, version_of(x)) for x in tensors if has_plain and type(x) is SplitActivation]
    out = func(*args, **kwargs)
    for x, version in splits:
        if version_of(x) != version and x.requires_grad:
            x.register_hook(gathered)  # type: ignore[no-untyped-call]
    return out


_ELEMENTWISE = (
    "add sub mul div pow neg __radd__ __rsub__ __rmul__ __rtruediv__ __pow__ addcmul masked_fill clamp "
    "abs square sqrt rsqrt exp tanh sigmoid relu gelu silu"
)
_NAMES = {
    _elementwise: _ELEMENTWISE,
    _cast: "to type_as float double half bfloat16",
    _reduction: "mean sum var std amax",
    _norm: "layer_norm rms_norm",
    _linear: "linear",
    _copy: "clone cpu",
    _detach: "detach",
}
_RULES: dict[Any, Callable[..., Tensor | None]] = {
    getattr(home, name): rule
    for rule, names in _NAMES.items()
    for name in names.split()
    for home in (torch, Tensor, F)
    if callable(getattr(home, name, None))
}
_RULES[F.dropout] = _dropout


# torch's operators, which autograd calls directly, as when it adds up gradients


def _on_stored_rows(op: Any, args: Any, kwargs: Any) -> Tensor | None:
    """An elementwise operator of activations that are split alike."""
    first = args[0] if args else None
    if (mesh := _mesh_of_rows(first)) is None or not _is_elementwise(op) or kwargs.get("memory_format") is not None:
        return None
    if not all((has_rows(x, mesh) and x.shape == args[0].shape) or not x.ndim for x in tensors_in((args, kwargs))):
        return None
    own_args, own_kwargs = map_nested(lambda x: x.stored_rows if has_rows(x, mesh) else x, (args, kwargs))
    out = op(*own_args, **own_kwargs)
    if out is not own_args[0]:
        return _wrap(out, args[0].shape[:-1], mesh)
    if not out.is_inference():
        note_change(out)  # autograd may have saved the rows themselves
    return first


@lru_cache(maxsize=None)
def _is_elementwise(op: Any) -> bool:
    """With one result, which is new or the first argument."""
    places = [place for place, _ in written_arguments(op)]
    return is_elementwise(op) and not op.is_view and places in ([], [0]) and operator_name(op)[1] != "frexp"
