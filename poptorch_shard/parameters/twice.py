"""A weight that is split over the tensor axis, and again by `fully_shard`. Only `ps.fully_shard` imports this file.

To torch's FSDP it is the DTensor whose whole is the tensor axis' shard. To all other code it has the dense shape, and
takes elementwise operations, which is what most optimizers need. It refuses the others.
"""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..collectives.cuts import slices
from ..collectives.errors import ShardValueError
from ..collectives.membership import resolve
from ..collectives.runtime import is_replicas_thread
from ..compat import torch as compat
from ..compat.torch import map_nested
from ..compat.torch_patches import allow_foreach, on_setting_data
from ..trees import tensors_in
from . import fsdp
from .holding import USE_SAVE, Holding, meet
from .labels import WAYS_TO_SAVE, meet_to_save, with_label
from .operations import is_elementwise


class SplitTwice(DTensor):
    """Such a parameter, its gradient, its optimizer state or its state-dict value."""

    _holding: Holding

    @staticmethod
    def of(shard: Any, holding: Holding) -> SplitTwice:
        """The one around a DTensor."""
        self: SplitTwice = compat.tensor_without_memory(SplitTwice, shard.device, shard.dtype, holding.spec.shape)
        compat.set_dtensor_parts(self, *compat.dtensor_parts(shard))
        self._holding = holding
        return self

    @staticmethod
    def convert(parameter: Any, holding: Holding) -> None:
        """Make one of the very parameter that FSDP keeps."""
        twice = SplitTwice.of(parameter, holding)
        if not isinstance(twice.detach(), SplitTwice):
            raise ShardValueError(
                f"torch {torch.__version__} runs every DTensor's operations itself, and would take the shard of "
                f"{holding.name} for the whole; use torch 2.13 or later to combine ps.fully_shard with a tensor axis"
            )
        compat.TENSOR_DATA.__set__(parameter, twice)
        parameter.__class__, parameter._holding = SplitTwice, holding

    def shard(self) -> Any:
        """The DTensor."""
        return compat.dtensor_from_parts(*compat.dtensor_parts(self))

    def full_tensor(self, **_: object) -> Tensor:
        """The dense tensor. All replicas must call this. Gradients flow back through it."""
        return _FullTensor.apply(self)  # type: ignore[no-any-return, no-untyped-call]

    @property
    def grad(self) -> Any:
        return compat.TENSOR_GRAD.__get__(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        compat.TENSOR_GRAD.__set__(self, SplitTwice.of(value, self._holding) if type(value) is DTensor else value)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        found = tensors_in(call := (args, kwargs or {}))
        first, name = next(x for x in found if isinstance(x, SplitTwice)), compat.operator_name(func)[1]
        if name == "_has_compatible_shallow_copy_type":
            return True
        is_list = name.startswith(("_foreach_", "_fused_"))
        fits = is_list or all(getattr(x, "_holding", first._holding) == first._holding for x in found)
        has_plain = any(x.ndim and not isinstance(x, DTensor) for x in found)
        if not (is_elementwise(func) or name == "detach") or not fits or has_plain:
            first.refuse(name)
        plain_args, plain_kwargs = map_nested(lambda x: x.shard() if isinstance(x, SplitTwice) else x, call)
        out = func(*plain_args, **plain_kwargs)
        if written := compat.written_arguments(func):
            return None if out is None else call[1].get(written[0][1], args[0])
        if not is_list:
            return map_nested(lambda x: SplitTwice.of(x, first._holding), out)
        rows = zip(*(each for each in args if isinstance(each, (list, tuple))))
        holdings = [next((x._holding for x in row if isinstance(x, SplitTwice)), None) for row in rows]
        return [x if holding is None else SplitTwice.of(x, holding) for x, holding in zip(out, holdings)]

    def refuse(self, what: str) -> NoReturn:
        """Raise for something that would see only a part."""
        raise ShardValueError(
            f"{what} cannot work on {self._holding.name}, which is split over the tensor axis and again by "
            "ps.fully_shard. Such a weight takes only elementwise operations, as in AdamW. Clip with "
            f"ps.clip_grad_norm_, read it with full_tensor(), initialise it with ps.materialize, and {USE_SAVE}"
        )

    def __create_write_items__(self, *_: object) -> NoReturn:
        self.refuse("torch.distributed.checkpoint")

    __create_chunk_list__ = __create_write_items__

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        new = SplitTwice.of(self.shard().clone(), copy.copy(self._holding))
        return nn.Parameter(new, self.requires_grad) if isinstance(self, nn.Parameter) else new

    def __reduce_ex__(self, protocol: Any) -> Any:
        block, spec = compat.dtensor_parts(self)
        meet_to_save(self._holding, block)
        if (line := self._holding.data_line) is not None and is_replicas_thread():
            who = f"all replicas that hold a part of {self._holding.name}"
            meet(resolve(line), f"torch.save (which needs {who}; {WAYS_TO_SAVE})")
        return compat.dtensor_from_parts(with_label(block, self._holding, fsdp.part_of(self)), spec).__reduce_ex__(
            protocol
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SplitTwice({self._holding.name}, shape={tuple(self.shape)}, {self._holding.spec}, {self.shard()!r})"


class _FullTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: SplitTwice) -> Tensor:
        ctx.like = x
        return x._holding.gather(x.shard().full_tensor(), "full_tensor")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return fsdp.split_again(ctx.like._holding.cut(grad), ctx.like, ctx.like._holding.name)


def _set_data(x: Any, value: Tensor) -> None:
    """FSDP keeps a parameter's memory, and would not see other data. So what is assigned to one is copied."""
    if not hasattr(x, fsdp.IN_UNIT):
        return compat.TENSOR_DATA.__set__(x, value)  # type: ignore[no-any-return]
    if (value.shape, value.dtype) != (x.shape, x.dtype):
        raise ShardValueError(
            f"fully_shard keeps the memory of this weight of {x.dtype} {tuple(x.shape)}, which cannot take data of "
            f"{value.dtype} {tuple(value.shape)}; resize or cast it first"
        )
    if not fsdp.is_fully_sharded(value):
        shard = x._holding.cut(value) if isinstance(x, SplitTwice) else value
        value = shard[slices(fsdp.local_box(fsdp.shard_in(x)))]
    fsdp.local_part(x).copy_(fsdp.local_part(value.detach()))


allow_foreach(SplitTwice)
on_setting_data(DTensor, _set_data)
