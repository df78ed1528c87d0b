"""Steps on replicas that are running: threads, CPU processes or GPUs."""

from __future__ import annotations

import math
import warnings
from contextlib import contextmanager, nullcontext
from typing import Any, Iterator

import torch
from torch import Tensor

from ..collectives.compat import BatchNorm
from ..collectives.cuts import WIDER, dtype_name
from ..collectives.errors import ReplicaMismatchError, ShardValueError
from ..collectives.functions import apply
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE
from ..collectives.runtime import note_failed_step
from ..layout.mesh import Mesh
from ..layout.placements import even_sizes
from ..nn import fsdp
from ..nn.patches import add_to_note, note_of
from ..nn.record import device_of
from ..nn.streams import leave, private_random
from ..plans import pretrained
from ..plans.meta import UntilFilled
from ..plans.start import attach_streams, broadcast_weights
from ..plans.unmade_logits import skipping_logits
from .averaging import Average, rescale
from .batches import Batch
from .gradients import clip_grad_norm_, reduces_in_backward
from .guards import Guard
from .outputs import join
from .settings import Setting, Update
from .weighting import Scale, Total, Weight, loss_of


class _Step:
    """What training and inference share: an equal start, the guard, and this replica's parts of a batch."""

    def __init__(self, setting: Setting, steps: int = 1, optimizer: Any = None) -> None:
        self._model, self._mesh, self._data, self._local, self._loss_weight, _ = setting
        model, data = self._model, self._data
        if note_of(model).mesh != self._mesh:  # else `parallelize` has arranged this
            if data is not None:  # not along a tensor axis, where a user's layer may hold undeclared shards
                broadcast_weights(model, data)
            attach_streams(model)
            add_to_note(model, mesh=self._mesh)
        self._steps, self._is_whole = steps, data is None and steps == 1
        self._guard, self._total = Guard(model, data, self._local, optimizer), Total()
        self._check_values = UntilFilled()

    def _check(self, batch: Batch) -> None:
        self._check_values(self._model)
        self._guard(batch)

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
        self._norms = (
            [] if self._is_whole else [each for each in self._model.named_modules() if isinstance(each[1], BatchNorm)]
        )
        self.grad_norm: Tensor | None = None
        fsdp.return_freed_memory(self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        model, data, batch = self._model, self._data, Batch(args, kwargs)
        self._check(batch)
        self._warn_of_batch_norm()
        parts = self._parts(batch)
        with _noting_failure(self._mesh), torch.enable_grad():
            model.zero_grad(set_to_none=True)
            # Different examples get different masks, while the stream that makes batches stays shared.
            with private_random(data.rank, device_of(model)) if data else nullcontext():
                loss, total = self._accumulate(batch, parts)
            if self._update.max_grad_norm is not None:
                self.grad_norm = clip_grad_norm_(model, self._update.max_grad_norm)
            self._update.optimizer.step()
        return loss if total else loss + math.nan  # a mean over nothing

    def _accumulate(self, batch: Batch, parts: list[tuple[Batch, int]]) -> tuple[Tensor, float]:
        """Leave the whole batch's gradients. Returns its loss, and the count that this is a mean over.

        Backward runs from each part's `loss * count / unit`, where the unit is a first guess at all counts. The last
        pass waits until those are known, so that the sum over the data axis can begin inside it.
        """
        model, group = self._model, self._data and resolve(self._data)
        losses, weights, unit, last, is_quiet = [], [], 0.0, None, not self._is_wrapped
        for part, rows in parts:
            if not rows and not self._in_lockstep:
                continue
            if last is not None:
                last.backward()
            calls = group and group.count_calls()
            last, weight = self._forward(part if rows else batch.stand_in(), rows)
            is_quiet &= calls == (group and group.count_calls())  # else the model's own calls could cross ours
            weights += [weight] if rows else []
            if not unit:
                unit = (
                    max(group.exchange(weight.amount) if group and self._in_lockstep else [weight.amount]) * self._steps
                )
            if weight.amount or self._in_lockstep:  # a mean over nothing is NaN
                last = last.to(WIDER.get(last.dtype, last.dtype)) * (weight.amount / (unit or 1))
                losses.append(last.detach() if weight.amount else torch.zeros_like(last))
            else:
                last = None
        if not is_quiet and last is not None:  # before our exchange, and before `fully_shard`'s parameters are listed
            last.backward()
            last = None

        average = self._data and Average(model, self._data)
        mine = [weights, dtype_name(losses[0].dtype) if losses else None, is_quiet, average and average.digest]
        all_weights, dtypes, quiet, digests = zip(*(group.exchange(mine) if group else [mine]))
        total = self._total([weight for theirs in all_weights for weight in theirs], "the loss", depth=4)
        share = unit / total if total else 0.0  # turns count / unit into count / total
        if average:
            average.check(digests)
        with average.during_backward(share) if average and all(quiet) else nullcontext():
            if last is not None:
                last.backward()
        wide = getattr(torch, next(filter(None, dtypes), "float32"))
        loss = torch.stack(losses).sum() if losses else torch.zeros((), dtype=wide, device=device_of(model))
        if not average or not group:
            rescale(model.parameters(), share)
            return loss * share, total
        average.finish(share)
        return apply(ALL_REDUCE, loss * share, group), total

    def _forward(self, part: Batch, rows: int) -> tuple[Tensor, Weight]:
        part, loss_fn = part.to(device_of(self._model)), self._update.loss_fn
        scale = Scale(part, rows, self._loss_weight, self._is_whole)
        with scale.watching, skipping_logits(self._model) if loss_fn is None else nullcontext():
            output = self._model(*part.args, **part.kwargs)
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
        if self._data is None:
            return self._model(*part.args, **part.kwargs)
        with _noting_failure(self._mesh):
            scale = Scale(part, rows, self._loss_weight, is_whole_batch=False)
            with scale.watching:
                output = self._model(*part.args, **part.kwargs)

        def again(count: int) -> Any:
            first = next(batch.parts([count]))[0].to(device_of(self._model))
            with _noting_failure(self._mesh):
                return self._model(*first.args, **first.kwargs)

        return join(output, rows, self._data, scale, self._total, None if self._local else again)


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
