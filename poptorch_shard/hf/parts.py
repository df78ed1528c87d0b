"""Weighs the data replicas' batches of one round, as parts of the batch that one process would get."""

from __future__ import annotations

import math
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple, Sequence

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
from ..training.weighting import Tape, Terms, check_weight, terms_of, without_gradient
from . import gathering
from .accelerator import Accelerator

Exchange = Callable[[Any], Sequence[Any]]  # gives every data replica's value


class TrainersAccelerator(Accelerator):
    """The accelerator of `ps.hf.Trainer`. It repeats no sample, and so the data replicas' batches differ in weight.

    Attributes:
        full_rows: of an evaluation batch that is not the last.
        weigh: that of this replica's `WeighedBatch`. `Trainer.training_step` sets it.
    """

    weigh: Callable[[Tensor], Tensor | None] | None = None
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
        if self.weigh is None:
            super().backward(loss, **kwargs)
        elif (due := self.weigh(loss)) is not None:
            super().backward(due * self.num_processes, **kwargs)
        elif fully_sharded_modules(self._model):  # the others wait for this pass
            torch.autograd.backward(without_gradient(loss))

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
    is_alone: bool  # whether there is no other data replica


class WeighedBatch:
    """This replica's batch of one round.

    Attributes:
        rows: 0 for a stand-in, and None if its loader does not say.
        share: the weight of its loss. Until `weigh`, its share of the labels, or None.
        watching: the block in which the loss must be computed.
    """

    def __init__(self, batch: Any, rows: int | None, share: float | None, weighing: Weighing) -> None:
        from transformers.trainer_pt_utils import find_batch_size

        self.rows, self.share, self._exchange = rows, share, weighing.exchange
        self._is_settled, self._size = weighing.is_alone, find_batch_size(batch) or 1
        self._weight = None if weighing.loss_weight is None or rows == 0 else weighing.loss_weight(**batch)
        self.watching: Any = nullcontext() if self._is_settled or weighing.loss_weight else Tape()
        self._computed: Tensor | None = None  # the loss before Trainer divides it among micro-batches
        self._corrections: list[Tensor] = []  # what terms with weights of their own add to the loss times `share`

    @contextmanager
    def noting_loss(self, trainer: Any) -> Iterator[None]:
        """In this block, note what the trainer's `compute_loss` returns."""
        compute_loss, is_its_own = trainer.compute_loss, "compute_loss" in vars(trainer)

        def noting(*args: Any, **kwargs: Any) -> Any:
            self._computed = compute_loss(*args, **kwargs)
            return self._computed

        trainer.compute_loss = noting
        try:
            yield
        finally:
            trainer.compute_loss = compute_loss
            if not is_its_own:
                del trainer.compute_loss

    def weigh(self, loss: Tensor) -> Tensor | None:
        """What this part adds to the round's loss, or None if it counts for nothing. All data replicas call this."""
        if not self._is_settled:
            self._settle(loss)
            self._is_settled, self.watching, self._computed = True, nullcontext(), None
        corrections, self._corrections = self._corrections, [x.detach() for x in self._corrections]
        if self.share:
            return sum(corrections, loss * self.share)
        return sum(corrections, without_gradient(loss)) if corrections else None

    def _settle(self, loss: Tensor) -> None:
        """Each term goes by what it is divided by. All else goes by `loss_weight`, the labels or the rows."""
        terms = Terms()
        if isinstance(tape := self.watching, Tape) and self.rows != 0:
            terms = terms_of(tape.node_of(loss), tape.node_of(loss if self._computed is None else self._computed))
        # A part without labels may have divided by another count than 0.
        divisors = [0 if self.share == 0 and x == 0 else each for x, each in zip(terms.values, terms.divisors)]
        weight = None if self._weight is None else check_weight("loss_weight's result", self._weight)
        counts: list[Any] = [weight, self.share, self.rows or self._size]
        told = self._exchange(None if self.rows == 0 else [terms.add_up, terms.rest, divisors, counts])
        if self.rows == 0:
            self.share = 0.0
            return
        add_up, rests, all_divisors, all_counts = zip(*filter(None, told))
        self.share = next(x / (sum(each) or 1) for x, each in zip(counts, zip(*all_counts)) if None not in each)
        if all(add_up):
            self.share = 1.0
        elif divisors and len(set(map(len, all_divisors))) == 1:
            shares = [x / (sum(each) or 1) for x, each in zip(divisors, zip(*all_divisors))]
            has_equal_rests = len({x for x in rests if not math.isnan(x)}) < 2  # as with a penalty on the weights
            if has_equal_rests and all(math.isclose(x, shares[0], rel_tol=1e-6) for x in shares):
                self.share = shares[0]
            else:
                self.share *= all(terms.divisors)  # else the loss is NaN
                each_term = zip(terms.values, shares, terms.divisors)
                self._corrections = [x * (share - self.share) for x, share, divisor in each_term if divisor]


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
