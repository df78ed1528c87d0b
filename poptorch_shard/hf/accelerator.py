"""The `Accelerator` of `ps.hf.Trainer`. It sees no other process, and so adds no DDP; it communicates over the mesh."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..collectives.cuts import Cut
from ..collectives.errors import ShardError
from ..collectives.functions import apply
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE, Collective
from ..compat import transformers as compat
from ..compat.accelerate import forget_preparation, isolate
from ..layout.mesh import Mesh, exchange_over
from ..parameters.record import device_of
from ..training.gradients import clip_grad_norm_
from .loaders import Batches, Place, dealt


class MeshAccelerator(compat.base_class("accelerate", "Accelerator")):  # type: ignore[misc]
    """What Trainer asks of accelerate. It sums and gathers over the data axis: a tensor group's values are equal.

    Attributes:
        rows: of the batch that this replica is working on, if its loader has said; 0 for a stand-in.
        full_rows: of an evaluation batch that is not the last.
        weigh: gives this replica's share of the batch, from its loss.
        is_averaged: whether this step's gradients have been averaged over the data axis.
    """

    rows: int | None = None
    weigh: Callable[[Tensor], float] | None = None
    full_rows, is_averaged = 0, False

    @classmethod
    def adopt(cls, accelerator: Any, model: nn.Module, mesh: Mesh, data: Mesh | None, seed: int) -> None:
        """Turn the accelerator that Trainer has made, with all its settings, into one of this class."""
        isolate(accelerator, device_of(model))
        accelerator.__class__ = cls
        vars(accelerator).update(_model=model, _mesh=mesh, _data=data, _seed=seed, _prepared={})
        accelerator.rng_types, accelerator.device_placement = [], False

    @property
    def place(self) -> Place:
        """This replica's on the data axis."""
        return Place(0, 1) if self._data is None else Place(self._data.rank, self._data.size())

    @property
    def is_main_process(self) -> bool:
        """Whether this is the mesh's first replica."""
        return not any(self._mesh.get_coordinate())

    is_local_main_process = is_main_process

    def wait_for_everyone(self) -> None:
        """Wait for all replicas of the mesh."""
        exchange_over(self._mesh, None)

    def exchange(self, value: Any) -> list[Any]:
        """Every data replica's small JSON `value`."""
        return [value] if self._data is None else resolve(self._data).exchange(value)

    def total(self, x: Tensor) -> Tensor:
        """The sum over the data replicas."""
        return x if self._data is None else apply(ALL_REDUCE, x, self._data)

    def prepare_model(self, model: nn.Module, *_: object, **__: object) -> Any:
        """Add mixed precision and compilation, once."""
        if model not in self._prepared:
            self._prepared[model] = super().prepare_model(model, device_placement=False)
            forget_preparation(model)
        return self._prepared[model]

    def prepare_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Have it step when this replica's accumulation ends."""
        optimizer = super().prepare_optimizer(*args, **kwargs)
        optimizer.gradient_state = self.gradient_state
        return optimizer

    def prepare_data_loader(self, data_loader: Any, *_: object, **__: object) -> Any:
        """A loader of this replica's batches."""
        loader = super().prepare_data_loader(dealt(data_loader, self.place, self._seed), device_placement=False)
        loader.gradient_state = self.gradient_state
        return Batches(loader, self._note_rows)

    def _note_rows(self, rows: int | None) -> None:
        self.rows = rows

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Run backward from the loss times its weight, which is 1 if all data replicas have equal shares."""
        weight = 1.0 if self.weigh is None else self.weigh(loss) * self.place.size
        if weight:  # a mean over nothing is NaN
            super().backward(loss * weight, **kwargs)

    def clip_grad_norm_(self, parameters: object, max_norm: float) -> Tensor:
        """Clip by the norm of the whole model. Trainer calls this before every step, if only for the norm."""
        if self._data is not None and not self.is_averaged:
            raise ShardError("training_step was overridden; call super().training_step, which averages the gradients")
        self.rows = None  # the step's batches are done
        return clip_grad_norm_(self._model, max_norm)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0) -> Any:
        """Pad the end of `dim` to the longest among the data replicas."""

        def pad(x: Tensor) -> Tensor:
            missing = max(self.exchange(x.shape[dim])) - x.shape[dim] if -x.ndim <= dim < x.ndim else 0
            return F.pad(x, (0, 0) * (x.ndim - 1 - dim % x.ndim) + (0, missing), value=pad_index) if missing else x

        return _on_tensors(pad, tensor)

    def gather(self, tensor: Any) -> Any:
        """The data replicas' tensors, joined along dim 0, without those of stand-ins."""
        return _on_tensors(lambda x: self._join(torch.atleast_1d(x)[: 0 if self.rows == 0 else None]), tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """As `gather`. Trainer repeats a batch's loss for each row that it could have, so a short one's is cut."""
        rows = self.rows if self.rows is not None and self.rows < max(self.full_rows, 1) else None
        return _on_tensors(lambda x: self._join(torch.atleast_1d(x)[:rows]), input_data)

    def _join(self, x: Tensor) -> Tensor:
        if self._data is None:
            return x
        sizes: Sequence[int] = self.exchange(len(x))
        return apply(Collective("unshard", join=Cut(0, tuple(sizes))), x.detach(), self._data)


def _on_tensors(function: Any, nested: Any) -> Any:
    from accelerate.utils import recursively_apply  # type: ignore[import-untyped, unused-ignore]

    return recursively_apply(function, nested)
