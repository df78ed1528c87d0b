"""Steps on replicas that are running: threads, CPU processes or GPUs."""

from __future__ import annotations

import math
import warnings
from contextlib import contextmanager, nullcontext
from typing import Any, ContextManager, Iterator

import torch
from torch import Tensor

from ..collectives.compat import BatchNorm
from ..collectives.crossings import nodes_behind
from ..collectives.cuts import WIDER, dtype_name
from ..collectives.errors import ReplicaMismatchError, ShardValueError
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE
from ..collectives.runtime import note_failed_step
from ..context.axis import Context
from ..layout.mesh import Mesh
from ..layout.placements import even_sizes
from ..nn.streams import leave, private_random
from ..parameters.agreement import Shared, without_comparison
from ..parameters.patches import add_to_note, note_of
from ..parameters.record import device_of
from ..parameters.units import keep_in_step
from ..plans.meta import UntilFilled
from ..plans.start import attach_streams, broadcast_weights, other_axes
from ..plans.transformers import pretrained
from ..plans.transformers.unmade_logits import skipping_logits
from .averaging import Average, rescale
from .batches import Batch
from .gradients import clip_grad_norm_, reduces_in_backward
from .guards import Guard
from .inputs import Inputs
from .outputs import join
from .settings import Setting, Update
from .weighting import Scale, Total, Weight, loss_of


class _Step:
    """What training and inference share: an equal start, the guard, and this replica's parts of a batch."""

    def __init__(self, setting: Setting, steps: int = 1, optimizer: Any = None) -> None:
        self._model, self._mesh, self._data, self._local, self._loss_weight, _, self._context_line = setting
        model, data, context = self._model, self._data, self._context_line
        self._context = None if context is None else Context(model, context, data)
        is_new = note_of(model).mesh != self._mesh  # else `parallelize` has arranged most of this
        for line in filter(None, (data, context)):  # along a tensor axis, a layer may hold undeclared shards
            if is_new or line in other_axes(self._mesh, note_of(model).axis):
                broadcast_weights(model, line)
        if is_new:
            attach_streams(model)
            add_to_note(model, mesh=self._mesh)
        self._steps, self._is_whole = steps, data is None and steps == 1
        self._guard, self._total = Guard(model, data, self._local, optimizer, context), Total()
        self._check_values = UntilFilled()
        keep_in_step(model, data, context)

    def _check(self, batch: Batch) -> None:
        self._check_values(self._model)
        self._guard(batch)
        if self._context is not None:
            self._context.prepare(batch)

    def _splitting(self) -> ContextManager[None]:
        return nullcontext() if self._context is None else self._context.splitting()

    def _parts(self, batch: Batch) -> list[tuple[Batch, int]]:
        """This replica's micro-batches, each with its number of rows. The first ones are the larger."""
        data, steps = self._data, self._steps
        if self._is_whole:
            return [(batch, 1)]
        if data is not None and self._local:
            with _noting_failure(self._mesh):  # other data replicas may have no such error
                pretrained.refuse_whole_count(batch.named())
                if steps == 1:
                    return [(batch, batch.count_rows("weighted against the other data replicas'"))]
                return list(batch.parts(even_sizes(batch.rows_to_split(f"{steps} accumulation steps"), steps)))
        size, position = (data.size(), data.rank) if data else (1, 0)
        rows = batch.rows_to_split(f"{size} data replica(s) x {steps} accumulation step(s)")
        if not rows:
            raise ShardValueError("the batch has no rows; skip it")
        shares = even_sizes(rows, size)
        return list(batch.parts(even_sizes(shares[position], steps), sum(shares[:position])))


class Training(_Step):
    """Trains the model on one batch, and returns that batch's loss.

    Attributes:
        grad_norm: of the last step, before clipping. None without `max_grad_norm`.
    """

    def __init__(self, setting: Setting, update: Update) -> None:
        super().__init__(setting, update.accumulation_steps, update.optimizer)
        self._update, self._has_pretrained = update, pretrained.has_pretrained(self._model)
        # A wrapper that communicates in backward needs every data replica to run as often as the others.
        self._is_wrapped = reduces_in_backward(self._model)
        self._in_lockstep = self._data is not None and self._is_wrapped
        self._has_communicated = False  # whether the last forward pass has, with another data replica
        self._norms = (
            [] if self._is_whole else [each for each in self._model.named_modules() if isinstance(each[1], BatchNorm)]
        )
        self.grad_norm: Tensor | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        model, data, batch = self._model, self._data, Batch(args, kwargs)
        self._check(batch)
        self._warn_of_batch_norm()
        inputs = Inputs(batch, is_split=not self._is_whole or self._context is not None)
        with torch.enable_grad() if inputs.leaves else nullcontext():
            parts = self._parts(inputs.batch)
        with _noting_failure(self._mesh), torch.enable_grad():
            model.zero_grad(set_to_none=True)
            # Different examples get different masks, while the stream that makes batches stays shared.
            with private_random(data.rank, device_of(model)) if data else nullcontext(), self._splitting():
                loss, total = self._accumulate(inputs, parts)
            if self._context_line is not None:
                Average(model, self._context_line).finish(1 / self._context_line.size())
            Shared.of(model).compare_gradients()  # the other axes have just been summed
            if self._update.max_grad_norm is not None:
                self.grad_norm = clip_grad_norm_(model, self._update.max_grad_norm)
            with without_comparison():
                self._update.optimizer.step()
        return loss if total else loss + math.nan  # a mean over nothing

    def _accumulate(self, inputs: Inputs, parts: list[tuple[Batch, int]]) -> tuple[Tensor, float]:
        """Leave the whole batch's gradients. Returns its loss, and the count that this is a mean over.

        Backward runs from each part's `loss * count / unit`, where the unit is a first guess at all counts. The last
        pass waits until those are known, so that the sum over the data axis can begin inside it.

        If gradients pass between data replicas in backward, those are *tied*: all use one unit, and all run backward.
        """
        model, group = self._model, self._data and resolve(self._data)
        losses: list[Tensor] = []
        weights, unit, last, is_quiet = [], 0.0, None, not self._is_wrapped
        is_agreed = False  # whether all members have this unit
        for part, rows in parts:
            if not rows and not self._in_lockstep and not self._has_communicated:
                continue
            self._backward(last)
            calls = group and group.count_calls()
            # The model's own collectives would take a stand-in for a sample.
            last, weight = self._forward(part if rows or self._has_communicated else inputs.batch.stand_in(), rows)
            has_communicated = calls != (group and group.count_calls())
            self._has_communicated = has_communicated
            is_quiet &= not has_communicated  # else the model's own calls could cross ours
            is_tied = has_communicated or self._in_lockstep
            weights += [weight] if rows else []
            unit = unit or weight.amount * self._steps
            if group and is_tied and not is_agreed:
                own, unit = unit, max(group.exchange(unit))
                is_agreed = bool(unit)
                if own and own != unit and losses:  # earlier parts were not tied
                    rescale([*model.parameters(), *inputs.leaves.values()], own / unit)
                    losses = [each * (own / unit) for each in losses]
            if weight.amount or is_tied:  # a mean over nothing is NaN
                last = last.to(WIDER.get(last.dtype, last.dtype)) * (weight.amount / (unit or 1))
                losses.append(last.detach() if weight.amount else torch.zeros_like(last))
                if not weight.amount:
                    _drop_nans_in_backward(last)
            else:
                last = None
        if not is_quiet and last is not None:  # before our exchange, and before `fully_shard`'s parameters are listed
            self._backward(last)
            last = None

        average = self._data and Average(model, self._data)
        mine = [weights, dtype_name(losses[0].dtype) if losses else None, is_quiet, average and average.digest]
        all_weights, dtypes, quiet, digests = zip(*(_exchange(group, mine, bool(weights)) if group else [mine]))
        total = self._total([weight for theirs in all_weights for weight in theirs], "the loss", depth=4)
        share = unit / total if total else 0.0  # turns count / unit into count / total
        if average:
            average.check(digests)
        with average.during_backward(share) if average and all(quiet) else nullcontext():
            self._backward(last)
        wide = getattr(torch, next(filter(None, dtypes), "float32"))
        loss = torch.stack(losses).sum() if losses else torch.zeros((), dtype=wide, device=device_of(model))
        if not average or not group:
            rescale(model.parameters(), share)
            inputs.pass_on(share, None, self._context_line)
            return loss * share, total
        if self._local and inputs.leaves:  # they may come from the model's weights, whose terms must join the sum
            rescale(model.parameters(), share)
            inputs.pass_on(share, None, self._context_line)
            average.finish(1.0 if share else 0.0)
        else:
            average.finish(share)
            inputs.pass_on(share, self._data, self._context_line)
        return apply(ALL_REDUCE, loss * share, group), total

    def _backward(self, loss: Tensor | None) -> None:
        if loss is not None:
            with nullcontext() if self._context is None else self._context.repeating():
                loss.backward()

    def _forward(self, part: Batch, rows: int) -> tuple[Tensor, Weight]:
        part, loss_fn = part.to(device_of(self._model)), self._update.loss_fn
        scale = Scale(part, rows, self._loss_weight, self._is_whole)
        context = self._context
        only_loss = loss_fn is None and context is not None and context.can_hide_logits()
        with scale.watching, skipping_logits(self._model) if loss_fn is None else nullcontext():
            output = self._model(*part.args, **part.kwargs) if context is None else context.call(part, only_loss)
            loss = loss_of(output, loss_fn, self._has_pretrained)
        return loss, scale.weigh(loss, output, is_users_choice=loss_fn is not None)

    def _warn_of_batch_norm(self) -> None:
        for path in [path for path, module in self._norms if module.training][:1]:
            self._norms = []
            warnings.warn(
                f"{path} takes its statistics from one part of the batch at a time, so the step differs from one on "
                "the whole batch. To be exact, put it in eval mode, or use a norm that works row by row",
                stacklevel=3,
            )


class Inference(_Step):
    """Calls the model on this replica's part of a batch, and joins the outputs."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch = Batch(args, kwargs)
        self._check(batch)
        ((part, rows),) = self._parts(batch)
        part = (part if rows else batch.stand_in()).to(device_of(self._model))
        if self._data is None and self._context is None:
            return self._call(part)
        with _noting_failure(self._mesh), self._splitting():
            scale = Scale(part, rows, self._loss_weight, is_whole_batch=self._data is None)
            with scale.watching:
                output = self._call(part)
        if self._data is None:
            return output

        def again(count: int) -> Any:
            first = next(batch.parts([count]))[0].to(device_of(self._model))
            with _noting_failure(self._mesh), self._splitting():
                return self._call(first)

        return join(output, rows, self._data, scale, self._total, None if self._local else again)

    def _call(self, part: Batch) -> Any:
        return self._model(*part.args, **part.kwargs) if self._context is None else self._context.infer(part)


def _exchange(group: ActiveGroup, mine: list[Any], has_rows: bool) -> list[Any]:
    """A member that has not run the model may meet the model's own collective here."""
    if has_rows:
        return group.exchange(mine)
    problem = (
        f"replica {group.ranks[group.rank]} has no rows, and so has not run the model, but the others are in another "
        "call. If the model calls collectives between data replicas, give each replica a row at the step's first call"
    )
    try:
        told = group.exchange(mine)
    except ReplicaMismatchError as error:
        raise ReplicaMismatchError(f"{problem}. {error}") from error
    if not all(isinstance(each, list) and len(each) == len(mine) for each in told):
        raise ReplicaMismatchError(problem)
    return told


def _drop_nans_in_backward(loss: Tensor) -> None:
    """For a loss that counts nothing: its gradient of 0 may be divided by that count, and then reach other replicas."""

    def cleaned(grads: Any, _: object) -> tuple[Any, ...]:
        return tuple(x.masked_fill(x.isnan(), 0) if x is not None and x.layout is torch.strided else x for x in grads)

    for node in nodes_behind(loss.grad_fn):
        if node.next_functions:  # a parameter's node may outlive the pass
            node.register_hook(cleaned)


@contextmanager
def _noting_failure(mesh: Mesh) -> Iterator[None]:
    """A replica that catches a step's error and goes on would otherwise add the wrong tensors, silently."""
    try:
        yield
    except ReplicaMismatchError:
        raise  # all members of the group have seen it
    except BaseException:
        note_failed_step(mesh.ranks)
        raise
    finally:
        leave()  # an error between a column and a row layer leaves a private stream on
