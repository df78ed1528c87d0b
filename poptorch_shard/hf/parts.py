"""Weighs the data replicas' batches of one round, as parts of the batch that one process would get."""

from __future__ import annotations

import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ..collectives.errors import ShardError, ShardValueError
from ..compat.accelerate import forget_preparation
from ..compat.torch import uncompiled
from ..layout.mesh import Axis, Mesh
from ..parameters.fsdp import fully_sharded_modules
from ..parameters.record import device_of
from ..plans.parallelize import parallelize
from ..training.other_loops import shard_if_dense
from ..training.weighting import Tape, backward_for_nothing, check_weight, divisor_of
from . import gathering
from .accelerator import Accelerator

Exchange = Callable[[Any], Sequence[Any]]  # gives every data replica's value


class TrainersAccelerator(Accelerator):
    """The accelerator of `ps.hf.Trainer`. It repeats no sample, and so the data replicas' batches differ in weight.

    Attributes:
        full_rows: of an evaluation batch that is not the last.
        weigh: gives this replica's share of the batch, from its loss. `Trainer.training_step` sets it.
    """

    weigh: Callable[[Tensor], float] | None = None
    full_rows = 0

    @classmethod
    def adopt(cls, accelerator: Any, model: nn.Module, mesh: Mesh, context_axis: Axis | None, seed: int) -> None:
        """Turn the accelerator that Trainer has made, with all its settings, into one of this class."""
        accelerator.__class__ = cls
        accelerator._join(mesh, device_of(model), context_axis)
        accelerator._seed, accelerator._wrapped, accelerator.device_placement = seed, {}, False
        accelerator._model = uncompiled(model)

    def exchange(self, value: Any) -> list[Any]:
        """Every data replica's small JSON `value`."""
        return gathering.exchange(value, self._data)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """Prepare it once. A dense model beside the trained one, such as DPO's reference, is sharded too."""
        if model not in self._wrapped:
            try:
                shard_if_dense(model, self._mesh)
            except ShardValueError as error:
                warnings.warn(f"every replica holds all of this {type(model).__name__}: {error}", stacklevel=2)
                parallelize(model, self._mesh, {})
            self._wrapped[model] = super().prepare_model(model, device_of(model).type != self.device.type)
            forget_preparation(model)
        return self._wrapped[model]

    def prepare_data_loader(self, data_loader: Any, *_: object, **__: object) -> Any:
        """A loader of this replica's batches."""
        return self._deal(data_loader, self._seed, to_device=False)

    def _models_to_train(self) -> list[nn.Module]:
        return [self._model]

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Run backward from the loss times its weight, which is 1 if all data replicas have equal shares."""
        weight = 1.0 if self.weigh is None else self.weigh(loss) * self.num_processes
        if weight:
            super().backward(loss * weight, **kwargs)
        elif fully_sharded_modules(self._model):  # the others wait for this pass
            backward_for_nothing(loss)  # which may be NaN, as a mean over nothing

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> Tensor:
        """Trainer calls this before every step, if only for the norm."""
        if self._data is not None and self.weigh is None:
            raise ShardError("training_step was overridden; call super().training_step, which weighs the batches")
        self.rows = None  # the step's batches are done
        return super().clip_grad_norm_(*args, **kwargs)

    def gather(self, tensor: Any) -> Any:
        """The data replicas' tensors, joined along dim 0, without those of stand-ins."""
        return gathering.on_tensors(partial(self._gather_first, 0 if self.rows == 0 else None), tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """As `gather`. Trainer repeats a batch's loss for each row that it could have, so a short one's is cut."""
        if use_gather_object:
            return super().gather_for_metrics(input_data, use_gather_object)
        rows = self.rows if self.rows is not None and self.rows < max(self.full_rows, 1) else None
        return gathering.on_tensors(partial(self._gather_first, rows), input_data)

    def _gather_first(self, rows: int | None, x: Tensor) -> Tensor:
        return gathering.gather_rows(torch.atleast_1d(x)[:rows], self._data)


class Weighing(NamedTuple):
    """How a trainer weighs its parts."""

    exchange: Exchange
    loss_weight: Callable[..., Any] | None
    follows_labels: bool  # whether the loss is known to be a mean over the labels that Trainer counts


class WeighedBatch:
    """This replica's batch of one round.

    Attributes:
        rows: 0 for a stand-in, and None if its loader does not say.
        share: of the count that the round's loss is a mean over. Until `weigh`, that of the labels, or None.
        watching: the block in which the loss must be computed.
    """

    def __init__(self, batch: Any, rows: int | None, share: float | None, weighing: Weighing) -> None:
        from transformers.trainer_pt_utils import find_batch_size

        self.rows, self.share, self._exchange = rows, share, weighing.exchange
        self._is_settled, self._size = share is not None and weighing.follows_labels, find_batch_size(batch) or 1
        self._weight = None if weighing.loss_weight is None or rows == 0 else weighing.loss_weight(**batch)
        self.watching: Any = nullcontext() if self._is_settled or weighing.loss_weight else Tape()

    def weigh(self, loss: Tensor) -> float:
        """The share: by `loss_weight`, the loss's own divisor, the labels or the rows. All data replicas call this."""
        if not self._is_settled:
            if isinstance(self.watching, Tape):
                own = divisor_of(self.watching.node_of(loss))
            else:
                own = None if self._weight is None else check_weight("loss_weight's result", self._weight)
            mine = [0, 0, 0] if self.rows == 0 else [own, self.share, self.rows or self._size]
            amount, amounts = next(each for each in zip(mine, zip(*self._exchange(mine))) if None not in each[1])
            self.share, self._is_settled, self.watching = (amount or 0) / (sum(amounts) or 1), True, nullcontext()
        return self.share or 0.0


def shares_of(counts: list[int | None], exchange: Exchange) -> tuple[list[float | None], int | None]:
    """This replica's share of each round's labels, and the count of all. None where Trainer counts none."""
    told = exchange(counts)
    if len(set(map(len, told))) > 1:
        raise ShardValueError(
            "the data replicas' loaders end at different batches; give all the same dataset, and let a callback stop "
            "all of them alike"
        )
    totals = [None if None in each else sum(each) for each in zip(*told)]
    shares = [count / total if count is not None and total else None for count, total in zip(counts, totals)]
    known = [total for total in totals if total is not None]
    return [1.0] * len(counts) if len(told) == 1 else shares, sum(known) if known and None not in totals else None
