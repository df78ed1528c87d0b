"""Values for the weights that a rehearsal keeps on the meta device, so that results still follow their inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..compat.torch import DispatchMode, map_nested, operator_name, without_dispatch_modes
from .values import made_up_weight

# The place of the weight among each product's arguments. The input comes just before it, and a bias before that.
_PRODUCTS = {"mm": 1, "bmm": 1, "addmm": 2, "baddbmm": 2, "_grouped_mm": 1, "grouped_mm_fallback": 1}
_RANK = 8


class LargeWeights(DispatchMode):
    """Gives them values, where a rehearsal would guess the result. Matrices and tables get a low rank, to be cheap."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(op)[1]
        if (place := _PRODUCTS.get(name)) and args[place].is_meta and not args[place - 1].is_meta:
            *bias, x, weight = args[: place + 1]
            return sum(bias, x @ self._values(x, _RANK, x.shape[-1]).T @ self._values(x, weight.shape[-1], _RANK).T)
        if name == "embedding" and args[0].is_meta:
            return op(self._values(args[0], _RANK, args[0].shape[1]), args[1] % _RANK)
        if not op.is_view:
            args = map_nested(lambda x: self._values(x, *x.shape) if isinstance(x, Tensor) and x.is_meta else x, args)
        return op(*args, **(kwargs or {}))

    def _values(self, like: Tensor, *shape: int) -> Tensor:
        with without_dispatch_modes():
            values = made_up_weight("", like.new_empty(shape, device="meta"), self._device)
            return nn.Parameter(values, requires_grad=False)
