"""The training step on replicas that are running."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import partial
from typing import Any, Callable, ContextManager

import torch
from torch import Tensor

from ..collectives.cuts import WIDER, dtype_name
from ..collectives.errors import ReplicaMismatchError
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE
from ..nn.streams import private_random
from ..parameters.agreement import Shared
from ..parameters.optimizers import without_comparison
from ..parameters.record import device_of
from ..plans.transformers.pretrained import has_pretrained
from ..plans.transformers.unmade_logits import skipping_logits
from .averaging import Average, rescale
from .batches import Batch
from .gradients import clip_grad_norm_
from .inputs import InputGradients
from .runner import Runner
from .settings import Setting
from .weighting.accumulation import Accumulation, ForwardPass
from .weighting.errors import CannotCombine
from .weighting.formula import Formula
from .weighting.results import LOSS, loss_of
from .weighting.totals import Sums, weight_of

_OWN_EXCHANGE = "a step's own exchange"


class EagerTraining:
    """Trains the model on one batch, and returns that batch's loss.

    Attributes:
        grad_norm: of the last step, before clipping. None without `max_grad_norm`.
    """

    def __init__(
        self,
        setting: Setting,
        optimizer: torch.optim.Optimizer,
        loss_fn: Callable[[Any], Tensor] | None,
        max_grad_norm: float | None,
    ) -> None:
        self._setting, self._model = setting, setting.model
        self._optimizer, self._loss_fn, self._max_grad_norm = optimizer, loss_fn, max_grad_norm
        self._loss_of = partial(loss_of, has_pretrained=has_pretrained(setting.model))
        self._runner = Runner(setting, LOSS, self._loss_of, loss_fn, optimizer)
        self._weighted: list[tuple[Tensor, float]] = []  # with `loss_weight`: each part's loss and weight
        self.grad_norm: Tensor | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        setting, model, runner, batch = self._setting, self._model, self._runner, Batch(args, kwargs)
        runner.check(batch)
        inputs = InputGradients(batch, is_split=setting.has_parts or setting.context is not None)
        with torch.enable_grad() if inputs.leaves else nullcontext():
            parts = runner.parts_of(inputs.batch)
        with runner.noting_failure(), torch.enable_grad():
            model.zero_grad(set_to_none=True)
            # Different examples get different masks, while the stream that makes batches stays shared.
            own_masks = private_random(setting.data.rank, device_of(model)) if setting.data else nullcontext()
            with own_masks, runner.splitting(batch):
                loss = self._run_in_parts(inputs, parts) if setting.has_parts else self._run_whole(inputs)
            if setting.context is not None:
                Average(model, setting.context).finish(1 / setting.context.size())
            Shared.of(model).compare_gradients()  # the other axes have just been summed
            if self._max_grad_norm is not None:
                self.grad_norm = clip_grad_norm_(model, self._max_grad_norm)
            with without_comparison():
                self._optimizer.step()
        return loss

    def _run_whole(self, inputs: InputGradients) -> Tensor:
        loss = self._loss(inputs.batch.to(device_of(self._model)))
        with self._in_backward():
            loss.backward()
        inputs.pass_on(1.0, None, self._setting.context)
        return _widened(loss)

    def _run_in_parts(self, inputs: InputGradients, parts: list[tuple[Batch, int]]) -> Tensor:
        """Leave the whole batch's gradients, and return its loss."""
        model, data, is_wrapped = self._model, self._setting.data, self._runner.is_wrapped
        group = resolve(data) if data else None
        passes = Accumulation(
            partial(_exchange, group, any(rows for _, rows in parts)),
            group.size if group else 1,
            self._setting.accumulation_steps,
            is_wrapped,
            lambda factor: rescale([*model.parameters(), *inputs.leaves.values()], factor),
        )
        self._weighted.clear()
        has_communicated = self._run_until_last_backward(passes, inputs.batch, parts)

        average = Average(model, data) if data else None
        dtype = passes.waiting and dtype_name(_widened(passes.waiting.loss).dtype)
        own_weight = sum(weight for _, weight in self._weighted)
        loss, share, told = passes.settle([dtype, has_communicated, average and average.digest, own_weight])
        dtypes, communicated, digests, weights = zip(*told)
        if average:
            average.check(digests)

        # The sum over the data axis begins inside the last pass, unless the model's own calls could cross ours.
        may_overlap = not is_wrapped and not any(communicated)
        with average.during_backward(share) if average and may_overlap else nullcontext(), self._in_backward():
            passes.backward()
        if data and is_wrapped:  # `fully_shard` has put its parameters back by now
            average = Average(model, data)
        self._sum_gradients(average, inputs, share)

        total = torch.zeros((), dtype=getattr(torch, next(filter(None, dtypes), "float32")), device=device_of(model))
        if self._setting.loss_weight is None:
            return total.fill_(loss)
        total = sum((x * weight for x, weight in self._weighted), total)
        return (apply(ALL_REDUCE, total, group) if group else total) / sum(weights)

    def _run_until_last_backward(self, passes: Accumulation, batch: Batch, parts: list[tuple[Batch, int]]) -> bool:
        """Returns whether the model has communicated with another data replica."""
        setting, runner, all_rows, has_communicated = self._setting, self._runner, batch.rows(), False
        if setting.data and setting.is_local and setting.accumulation_steps > 1:
            all_rows = sum(resolve(setting.data).exchange(all_rows))
        for part, rows in parts:
            if rows or runner.is_in_lockstep():
                with self._in_backward():
                    passes.backward()
                passes.add(self._forward(part, rows, batch, rows / (all_rows or 1)))
                has_communicated |= runner.has_communicated
        return has_communicated

    def _forward(self, part: Batch, rows: int, batch: Batch, fraction: float) -> ForwardPass:
        runner, part = self._runner, self._runner.arguments_for(part, rows, batch)
        formula: Formula | None
        if self._setting.loss_weight is None:
            result = runner.run(self._loss, part, batch)
            try:
                formula = runner.trials.explain(result, part, batch).formulas[LOSS]
                sums = Sums.of(formula)
            except CannotCombine as error:  # all replicas raise it later, unless this part counts nothing
                formula, sums = None, Sums(None, [], result.value.item() == 0, str(error))
        else:
            weight = weight_of(part, self._setting) if rows else 0.0
            result = runner.run(self._loss, part, batch, needs_trial=False)
            formula = Formula.of_mean(result.value, weight)
            # Its gradients do not depend on its value, so the host need not wait for that.
            sums = Sums.of(formula.read([1.0 if weight else math.nan, *formula.inputs(with_learned=False)[1:]]))
            self._weighted += [(_widened(result.value), weight)] if weight else []
        return ForwardPass(result.value, formula, sums if rows else None, runner.is_in_lockstep(), fraction)

    def _loss(self, part: Batch) -> Tensor:
        context, loss_fn = self._runner.context, self._loss_fn
        only_loss = loss_fn is None and context is not None and context.can_hide_logits()
        with skipping_logits(self._model) if loss_fn is None else nullcontext():
            output = self._model(*part.args, **part.kwargs) if context is None else context.call(part, only_loss)
            return self._loss_of(output, loss_fn)

    def _in_backward(self) -> ContextManager[None]:
        return nullcontext() if self._runner.context is None else self._runner.context.repeating()

    def _sum_gradients(self, average: Average | None, inputs: InputGradients, share: float) -> None:
        """Multiply them by `share`, and sum them over the data axis."""
        setting = self._setting
        if average and not (setting.is_local and inputs.leaves):
            average.finish(share)
            return inputs.pass_on(share, setting.data, setting.context)
        rescale(self._model.parameters(), share)
        inputs.pass_on(share, None, setting.context)  # local ones may come from weights, whose terms join the sum
        if average:
            average.finish(1.0 if share else 0.0)


def _widened(loss: Tensor) -> Tensor:
    return loss.detach().to(WIDER.get(loss.dtype, loss.dtype))


def _exchange(group: ActiveGroup | None, has_rows: bool, mine: Any) -> list[Any]:
    """Every data replica's value. One that has not run the model may meet the model's own collective here."""
    if group is None:
        return [mine]
    problem = (
        f"replica {group.ranks[group.rank]} has no rows, and so has not run the model, but the others are in another "
        "call. If the model calls collectives between data replicas, give each replica a row at the step's first call"
    )
    try:
        told = group.exchange([_OWN_EXCHANGE, mine])
    except ReplicaMismatchError as error:
        raise error if has_rows else ReplicaMismatchError(f"{problem}. {error}") from error
    if not all(isinstance(each, list) and each[:1] == [_OWN_EXCHANGE] for each in told):
        raise ReplicaMismatchError(problem)
    return [theirs for _, theirs in told]
