"""Steps on replicas that are running: threads, CPU processes or GPUs."""

from __future__ import annotations

import math
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch import Tensor

from ..collectives.cuts import WIDER, dtype_name
from ..collectives.errors import ReplicaMismatchError, ShardError, ShardValueError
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
from ..parameters.notes import add_to_note, note_of
from ..parameters.record import device_of
from ..parameters.units import keep_in_step
from ..plans.meta import UntilFilled
from ..plans.start import attach_streams, broadcast_weights, other_axes
from ..plans.transformers import pretrained, rotary
from ..plans.transformers.unmade_logits import skipping_logits
from .accumulation import LOSS, Accumulation, Part
from .averaging import Average, rescale
from .batch_norm import SharedStatistics
from .batches import Batch
from .findings import Run, Wanted, weighted
from .formula import Formula
from .gradients import clip_grad_norm_, reduces_in_backward
from .guards import Guard
from .inputs import Inputs
from .outputs import join
from .pattern import Unclear
from .settings import Setting, Update
from .tape import Tape
from .trials import Task, Trials
from .weighting import Refusal, Told, check_weight, loss_of

_STEP = "a step's own exchange"


class _Step:
    """What training and inference share: an equal start, the guard, and this replica's parts of a batch."""

    def __init__(self, setting: Setting, name: str, loss_fn: Any = None, steps: int = 1, optimizer: Any = None) -> None:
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
        keep_in_step(model, data, context)
        self._guard, self._check_values = Guard(model, data, self._local, optimizer, context), UntilFilled()
        self._is_cut, is_weighted = not (self._local and data and steps == 1), self._loss_weight is not None
        self._norms = SharedStatistics(model, data if steps == 1 and not is_weighted else None)
        wanted = Wanted(joins_rows=not self._local, is_weighted=is_weighted)
        self._trials = Trials(model, Task(self._result, loss_fn, name, wanted, self._is_cut, steps == 1), self._norms)
        self._name, self._has_communicated = name, False  # whether the last call has, with another data replica
        self._is_wrapped = reduces_in_backward(model)
        self._rotary = [] if self._is_whole else rotary.scaled_by_length(model)

    def _result(self, part: Batch, loss_fn: Any) -> Any:
        """For a trial: the model's output."""
        if pretrained.argument(part.named(), "position_ids") is not None:
            rotary.hold_still(self._rotary)
        if self._context is not None:
            self._context.drop_caches()
        return self._model(*part.args, **part.kwargs)

    def _check(self, batch: Batch) -> None:
        self._check_values(self._model)
        self._guard(batch)
        if self._context is not None:
            self._context.prepare(batch)

    @contextmanager
    def _splitting(self, batch: Batch) -> Iterator[None]:
        """Around the model's calls on the parts of `batch`, and their backward passes."""
        with ExitStack() as stack:
            if self._context is not None:
                stack.enter_context(self._context.splitting())
            if self._rotary:
                positions = pretrained.argument(batch.named(), "position_ids")
                largest = int(positions.max()) if positions is not None and positions.numel() else 0
                largest = max(resolve(self._data).exchange(largest)) if self._data and self._local else largest
                stack.enter_context(rotary.up_to(largest, self._rotary if largest else []))
            stack.enter_context(self._norms.sharing())
            yield

    def _run(self, call: Callable[[Batch], Any], part: Batch, batch: Batch, needs_trial: bool) -> tuple[Run, Any]:
        """The result of `call(part)`, and its reading, or else why it has none."""
        group = self._data and resolve(self._data)
        calls, tape = group and group.count_calls(), Tape()
        mode = self._trials.mode_of(part)
        watching = self._trials.watching_hooks(mode) if needs_trial else nullcontext()
        try:
            with watching, tape if self._loss_weight is None else nullcontext():
                run = Run(call(part), tape, self._name)
        except (RuntimeError, ValueError, IndexError) as error:
            may_be_cut = self._is_cut and not isinstance(error, ShardError)
            if may_be_cut and not self._trials.runs_on(part) and self._trials.runs_on(batch.to(device_of(self._model))):
                raise ShardValueError(
                    f"the model runs on the whole batch, but not on a part of {max(part.lengths().values())} row(s), "
                    f"cut from dim 0 of {batch.lengths()}. Look for a squeeze() without a dim. If an argument has its "
                    'rows elsewhere, cut the batch yourself, and pass batch="local"'
                ) from error
            raise
        self._has_communicated = calls != (group and group.count_calls())
        try:
            return run, self._trials.read(mode, part, batch, run, self._has_communicated) if needs_trial else {}
        except Unclear as error:
            return run, str(error)

    def _sees_rows_of_others(self) -> bool:
        """Whether the model's own collectives would take a stand-in row for a sample, and so must get no rows."""
        is_only_cause = not self._is_wrapped and not self._norms.is_active
        return self._has_communicated and (is_only_cause or self._trials.calls_collectives)

    def _weight(self, part: Batch, rows: int) -> float:
        assert self._loss_weight is not None
        return check_weight("loss_weight's result", self._loss_weight(*part.args, **part.kwargs)) if rows else 0.0

    def _parts(self, batch: Batch) -> list[tuple[Batch, int]]:
        """This replica's micro-batches, each with its number of rows. The first ones are the larger."""
        data, steps = self._data, self._steps
        if self._is_whole:
            return [(batch, 1)]
        if data is not None and self._local:
            with _noting_failure(self._mesh):  # other data replicas may have no such error
                pretrained.refuse_whole_count(batch.named())
                if steps == 1:
                    return [(batch, max(batch.lengths().values(), default=1))]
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
        super().__init__(setting, LOSS, update.loss_fn, update.accumulation_steps, update.optimizer)
        self._update, self._has_pretrained = update, pretrained.has_pretrained(self._model)
        self.grad_norm: Tensor | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        model, data, batch = self._model, self._data, Batch(args, kwargs)
        self._check(batch)
        inputs = Inputs(batch, is_split=not self._is_whole or self._context is not None)
        with torch.enable_grad() if inputs.leaves else nullcontext():
            parts = self._parts(inputs.batch)
        with _noting_failure(self._mesh), torch.enable_grad():
            model.zero_grad(set_to_none=True)
            # Different examples get different masks, while the stream that makes batches stays shared.
            with private_random(data.rank, device_of(model)) if data else nullcontext(), self._splitting(batch):
                loss = self._train_whole(inputs) if self._is_whole else self._accumulate(inputs, parts)
            if self._context_line is not None:
                Average(model, self._context_line).finish(1 / self._context_line.size())
            Shared.of(model).compare_gradients()  # the other axes have just been summed
            if self._update.max_grad_norm is not None:
                self.grad_norm = clip_grad_norm_(model, self._update.max_grad_norm)
            with without_comparison():
                self._update.optimizer.step()
        return loss

    def _train_whole(self, inputs: Inputs) -> Tensor:
        loss = self._loss(inputs.batch.to(device_of(self._model)))
        with self._repeating():
            loss.backward()
        inputs.pass_on(1.0, None, self._context_line)
        return loss.detach().to(WIDER.get(loss.dtype, loss.dtype))

    def _accumulate(self, inputs: Inputs, parts: list[tuple[Batch, int]]) -> Tensor:
        """Leave the whole batch's gradients, and return its loss."""
        model, data, group = self._model, self._data, self._data and resolve(self._data)
        passes = Accumulation(
            partial(_exchange, group, any(rows for _, rows in parts)) if group else lambda mine: [mine],
            group.size if group else 1,
            self._steps,
            self._is_wrapped,
            lambda factor: rescale([*model.parameters(), *inputs.leaves.values()], factor),
        )
        self._weighted: list[tuple[Tensor, float]] = []  # with `loss_weight`: each part's loss times it, and it
        is_quiet = self._run_parts(passes, inputs, parts) and not self._is_wrapped
        dtype = passes.last and dtype_name(WIDER.get(passes.last.loss.dtype, passes.last.loss.dtype))
        average, own_weight = Average(model, data) if data else None, sum(weight for _, weight in self._weighted)
        loss, share, extras = passes.settle([dtype, is_quiet, average and average.digest, own_weight])
        dtypes, quiet, digests, weights = zip(*extras)
        if average:
            average.check(digests)
        # The sum over the data axis begins inside the last pass, unless the model's own calls could cross ours.
        with average.during_backward(share) if average and all(quiet) else nullcontext(), self._repeating():
            passes.backward()
        if data and self._is_wrapped:  # `fully_shard` has put its parameters back by now
            average = Average(model, data)
        self._finish(average, inputs, share)
        wide = getattr(torch, next(filter(None, dtypes), "float32"))
        if self._loss_weight is None:
            return torch.full((), loss, dtype=wide, device=device_of(model))
        total = sum((x for x, _ in self._weighted), torch.zeros((), dtype=wide, device=device_of(model)))
        return (apply(ALL_REDUCE, total, group) if group else total) / sum(weights)

    def _run_parts(self, passes: Accumulation, inputs: Inputs, parts: list[tuple[Batch, int]]) -> bool:
        """All passes but the last backward one. Returns whether none has communicated with another data replica.

        An empty part is skipped, unless the others wait for it.
        """
        in_lockstep, is_quiet = self._data is not None and (self._is_wrapped or self._norms.is_active), True
        total = max(inputs.batch.lengths().values(), default=1)
        if self._data and self._local and self._steps > 1:
            total = sum(resolve(self._data).exchange(total))
        for part, rows in parts:
            if rows or in_lockstep or self._has_communicated:
                with self._repeating():
                    passes.backward()
                own = part if rows or self._sees_rows_of_others() else inputs.batch.stand_in()
                loss, formula, told = self._forward(own, rows, inputs.batch)
                passes.add(Part(loss, formula, told, in_lockstep or self._has_communicated, rows / (total or 1)))
                del loss, formula  # which hold the graph
                is_quiet &= not self._has_communicated
        return is_quiet

    def _finish(self, average: Average | None, inputs: Inputs, share: float) -> None:
        """Multiply the gradients by `share`, and sum them over the data axis."""
        if average and not (self._local and inputs.leaves):
            average.finish(share)
            return inputs.pass_on(share, self._data, self._context_line)
        rescale(self._model.parameters(), share)
        inputs.pass_on(share, None, self._context_line)  # local ones may come from weights, whose terms join the sum
        if average:
            average.finish(1.0 if share else 0.0)

    def _repeating(self) -> ContextManager[None]:
        return nullcontext() if self._context is None else self._context.repeating()

    def _forward(self, part: Batch, rows: int, batch: Batch) -> tuple[Tensor, Formula | None, Told | None]:
        part, self._norms.has_rows = part.to(device_of(self._model)), bool(rows)
        is_weighted = self._loss_weight is not None
        weight = self._weight(part, rows) if is_weighted else 0.0
        run, reading = self._run(self._loss, part, batch, needs_trial=not is_weighted)
        if isinstance(reading, str):
            return run.result, None, Told(None, reading, run.result.item() == 0) if rows else None
        formula = Formula.of_mean(run.result, weight) if is_weighted else reading[LOSS]
        if is_weighted:  # its gradients do not depend on its value, so the host need not wait for that
            formula.read([1.0 if weight else math.nan, 1.0, weight, weight, 1])
            wide = run.result.detach().to(WIDER.get(run.result.dtype, run.result.dtype))
            self._weighted += [(wide * weight, weight)] if weight else []
        return run.result, formula, Told.of(formula) if rows else None

    def _loss(self, part: Batch) -> Tensor:
        context, loss_fn = self._context, self._update.loss_fn
        only_loss = loss_fn is None and context is not None and context.can_hide_logits()
        with skipping_logits(self._model) if loss_fn is None else nullcontext():
            output = self._model(*part.args, **part.kwargs) if context is None else context.call(part, only_loss)
            return loss_of(output, loss_fn, self._has_pretrained)

    def _result(self, part: Batch, loss_fn: Any) -> Tensor:
        return loss_of(super()._result(part, loss_fn), loss_fn, self._has_pretrained)


class Inference(_Step):
    """Calls the model on this replica's part of a batch, and joins the outputs."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting, "output")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch = Batch(args, kwargs)
        self._check(batch)
        ((part, rows),) = self._parts(batch)
        is_own = rows or self._sees_rows_of_others()
        part, self._norms.has_rows = (part if is_own else batch.stand_in()).to(device_of(self._model)), bool(rows)
        if self._data is None and self._context is None:
            return self._call(part)
        with _noting_failure(self._mesh), self._splitting(batch):
            if self._data is None:
                return self._call(part)
            weight = None if self._loss_weight is None else self._weight(part, rows)
            run, reading = self._run(self._call, part, batch, needs_trial=True)
        if not is_own and self._sees_rows_of_others():
            reading = "the model calls collectives between data replicas, so each needs a row at the step's first call"
        if weight is not None and not isinstance(reading, str):
            reading.update({path: each.read() for path, each in weighted(run, reading, weight).items()})
        return join(run, reading, bool(rows), resolve(self._data), joins_rows=not self._local)

    def _call(self, part: Batch) -> Any:
        return self._model(*part.args, **part.kwargs) if self._context is None else self._context.infer(part)


def _exchange(group: ActiveGroup, has_rows: bool, mine: Any) -> list[Any]:
    """A member that has not run the model may meet the model's own collective here."""
    problem = (
        f"replica {group.ranks[group.rank]} has no rows, and so has not run the model, but the others are in another "
        "call. If the model calls collectives between data replicas, give each replica a row at the step's first call"
    )
    try:
        told = group.exchange([_STEP, mine])
    except ReplicaMismatchError as error:
        raise error if has_rows else ReplicaMismatchError(f"{problem}. {error}") from error
    if not all(isinstance(each, list) and each[:1] == [_STEP] for each in told):
        raise ReplicaMismatchError(problem)
    return [theirs for _, theirs in told]


@contextmanager
def _noting_failure(mesh: Mesh) -> Iterator[None]:
    """A replica that catches a step's error and goes on would otherwise add the wrong tensors, silently."""
    try:
        yield
    except (ReplicaMismatchError, Refusal):
        raise  # all members of the group have seen it
    except BaseException:
        note_failed_step(mesh.ranks)
        raise
    finally:
        leave()  # an error between a column and a row layer leaves a private stream on
