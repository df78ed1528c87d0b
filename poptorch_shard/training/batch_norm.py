"""Gives batch norms the statistics of the whole batch, where its parts run side by side on a data axis."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..collectives.compat import eager
from ..collectives.cuts import WIDER, Cut
from ..collectives.errors import ShardValueError
from ..collectives.functions import apply
from ..collectives.pairs import Collective
from ..compat.torch import AnyBatchNorm
from ..layout.mesh import Mesh
from ..parameters.edits import disguised


class SharedStatistics:
    """The batch norms of a model. They share their statistics over `data`, unless that is None.

    Attributes:
        has_rows: whether this replica's part counts, and is no stand-in.
    """

    def __init__(self, model: nn.Module, data: Mesh | None) -> None:
        self._norms = {path: each for path, each in model.named_modules() if isinstance(each, AnyBatchNorm)}
        self._data, self.has_rows = data, True

    def modes(self) -> tuple[bool, ...]:
        """For each, whether it takes its statistics from the batch."""
        return tuple(norm.training or norm.running_mean is None for norm in self._norms.values())

    @property
    def is_active(self) -> bool:
        """Whether the model's next call communicates for them."""
        return self._data is not None and any(self.modes())

    def left_out(self) -> str | None:
        """The path of one that takes its statistics from a single part."""
        return None if self._data else next((path for path, mode in zip(self._norms, self.modes()) if mode), None)

    def sharing(self) -> Any:
        """The block in which they do. It must last through backward, which may run them again."""
        return self._replacing(self._normalise)

    def row_by_row(self) -> Any:
        """For a trial, to which they must not seem to mix rows."""
        return self._replacing(lambda x, *_, **__: x.clone())

    @contextmanager
    def _replacing(self, function: Callable[..., Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for norm in (norm for norm, mode in zip(self._norms.values(), self.modes()) if mode and self._data):
                forward = partial(AnyBatchNorm.forward, norm) if isinstance(norm, nn.SyncBatchNorm) else norm.forward
                stack.enter_context(disguised(norm, type(norm), {"forward": partial(_call, function, forward)}))
            yield

    def _normalise(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        assert self._data is not None
        wide, dims, shape = x.to(WIDER.get(x.dtype, x.dtype)), [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
        count = x.numel() // x.shape[1] if self.has_rows else 0
        moments = torch.var_mean(wide, dims, unbiased=False) if count else [wide[:0].sum(dims)] * 2
        own = torch.stack([*moments, torch.full_like(moments[0], count)])
        variances, means, counts = apply(Collective("all_gather", join=Cut()), own, self._data).unbind(1)
        total = counts.detach().sum(0)
        if total.is_cpu and total[0] < 2:
            raise ShardValueError(f"batch norm needs more than one value for each channel, got {int(total[0])}")
        mean = (means * counts).sum(0) / total
        variance = ((variances + (means - mean).square()) * counts).sum(0) / total
        with torch.no_grad():
            for running, new in ((running_mean, mean), (running_var, variance * total / (total - 1))):
                if running is not None:
                    running.lerp_(new.to(running.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        y = (wide - mean.view(shape)) * scale.view(shape)
        return (y if bias is None else y + bias.view(shape)).to(x.dtype)


@eager
def _call(function: Callable[..., Tensor], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Replacing(function):
        return forward(*args, **kwargs)


class _Replacing(TorchFunctionMode):
    """Puts a function in the place of `F.batch_norm`, so that a subclass's own `forward` still runs."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self._function = function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._function if func is F.batch_norm else func)(*args, **(kwargs or {}))
