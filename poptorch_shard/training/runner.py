"""What training and inference share: an equal start, this replica's parts of a batch, and the model's calls on them."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Callable, Iterator

import torch

from ..collectives.errors import ReplicaMismatchError, ShardError, ShardValueError
from ..collectives.membership import resolve
from ..collectives.runtime import note_failed_step
from ..context.axis import Context
from ..layout.placements import even_sizes
from ..nn.streams import leave
from ..parameters.notes import add_to_note, note_of
from ..parameters.record import device_of
from ..parameters.units import keep_in_step
from ..plans.meta import UntilFilled
from ..plans.start import attach_streams, broadcast_weights, other_axes
from ..plans.transformers import pretrained, rotary
from .batch_norm import SharedStatistics
from .batches import Batch
from .gradients import reduces_in_backward
from .guards import Guard
from .settings import Setting
from .weighting.errors import Refusal
from .weighting.results import Result
from .weighting.tape import Tape
from .weighting.trials import Trials


class Runner:
    """Runs one step's model. Its result has that `name`, and is `result_of(output, loss_fn)`.

    Attributes:
        has_communicated: whether the model's last call has, with another data replica.
        is_wrapped: whether DDP or `fully_shard` is around the model.
    """

    def __init__(
        self,
        setting: Setting,
        name: str,
        result_of: Callable[[Any, Any], Any] = lambda output, _: output,
        loss_fn: Any = None,
        optimizer: Any = None,
    ) -> None:
        model, data, line = setting.model, setting.data, setting.context
        self._setting, self._model, self._name, self._result_of = setting, model, name, result_of
        self.context = None if line is None else Context(model, line, data)
        start_alike(setting)
        self._guard, self._check_values = Guard(model, data, setting.is_local, optimizer, line), UntilFilled()
        shares_statistics = setting.accumulation_steps == 1 and setting.loss_weight is None
        self._norms = SharedStatistics(model, data if shares_statistics else None)
        self.trials = Trials(setting, name, self._call_in_trial, loss_fn, self._norms)
        self._rotary = rotary.scaled_by_length(model) if setting.has_parts else []
        self.has_communicated, self.is_wrapped = False, reduces_in_backward(model)

    def check(self, batch: Batch) -> None:
        """At the start of a step."""
        self._check_values(self._model)
        self._guard(batch)
        if self.context is not None:
            self.context.prepare(batch)

    def parts_of(self, batch: Batch) -> list[tuple[Batch, int]]:
        """This replica's micro-batches, each with its number of rows. The first ones are the larger."""
        data, steps = self._setting.data, self._setting.accumulation_steps
        if not self._setting.has_parts:
            return [(batch, 1)]
        if data is not None and self._setting.is_local:
            with self.noting_failure():  # other data replicas may have no such error
                pretrained.refuse_whole_count(batch.named())
                if steps == 1:
                    return [(batch, batch.rows())]
                return list(batch.parts(even_sizes(batch.rows_to_split(f"{steps} accumulation steps"), steps)))
        size, position = (data.size(), data.rank) if data else (1, 0)
        rows = batch.rows_to_split(f"{size} data replica(s) x {steps} accumulation step(s)")
        if not rows:
            raise ShardValueError("the batch has no rows; skip it")
        shares = even_sizes(rows, size)
        return list(batch.parts(even_sizes(shares[position], steps), sum(shares[:position])))

    def is_in_lockstep(self) -> bool:
        """Whether the other data replicas wait for this one in each pass, so that it must run even an empty part."""
        is_known = self._setting.data is not None and (self.is_wrapped or self._norms.is_active)
        return is_known or self.has_communicated

    def sees_rows_of_others(self) -> bool:
        """Whether the model's own collectives would take a stand-in row for a sample, and so must get no rows."""
        is_only_cause = not self.is_wrapped and not self._norms.is_active
        return self.has_communicated and (is_only_cause or self.trials.calls_collectives)

    def arguments_for(self, part: Batch, rows: int, batch: Batch) -> Batch:
        """The part on the model's device. For an empty one, that may be a stand-in row."""
        self._norms.has_rows = bool(rows)
        return (part if rows or self.sees_rows_of_others() else batch.stand_in()).to(device_of(self._model))

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """A replica that catches a step's error and goes on would otherwise add the wrong tensors, silently."""
        try:
            yield
        except (ReplicaMismatchError, Refusal):
            raise  # all members of the group have seen it
        except BaseException:
            note_failed_step(self._setting.mesh.ranks)
            raise
        finally:
            leave()  # an error between a column and a row layer leaves a private stream on

    @contextmanager
    def splitting(self, batch: Batch) -> Iterator[None]:
        """Around the model's calls on the parts of `batch`, and their backward passes."""
        with ExitStack() as stack:
            if self.context is not None:
                stack.enter_context(self.context.splitting())
            if self._rotary:
                largest = self._largest_position(batch)
                stack.enter_context(rotary.up_to(largest, self._rotary if largest else []))
            stack.enter_context(self._norms.sharing())
            yield

    def run(self, call: Callable[[Batch], Any], part: Batch, batch: Batch, needs_trial: bool = True) -> Result:
        """The result of `call(part)`, for `trials` to explain."""
        group = self._setting.data and resolve(self._setting.data)
        calls, tape = group and group.count_calls(), Tape()
        watching = self.trials.watching_hooks(part) if needs_trial else nullcontext()
        try:
            with watching, tape if self._setting.loss_weight is None else nullcontext():
                value = call(part)
        except (RuntimeError, ValueError, IndexError) as error:
            if not isinstance(error, ShardError) and self._is_cut_wrongly(part, batch):
                raise ShardValueError(self._why_part_fails(part, batch, error)) from error
            raise
        self.has_communicated = calls != (group and group.count_calls())
        return Result(self._name, value, tape, self.has_communicated)

    def _is_cut_wrongly(self, part: Batch, batch: Batch) -> bool:
        accepts = self.trials.rehearsals.accepts
        return self._setting.cuts_batch and not accepts(part) and accepts(batch.to(device_of(self._model)))

    def _why_part_fails(self, part: Batch, batch: Batch, error: Exception) -> str:
        rehearsals = self.trials.rehearsals
        problem = (
            f"runs on the whole batch, but not on a part of {part.rows()} row(s), cut from dim 0 of {batch.lengths()}: "
            f"{error!r:.300}"
        )
        if rehearsals.loss_fn is not None and rehearsals._replace(loss_fn=lambda _: torch.zeros(())).accepts(part):
            return (
                f"loss_fn {problem}. It gets the output of one part, so pass the targets to the model, and have that "
                "return them or the loss. Or else look for a squeeze() without a dim"
            )
        return (
            f"the model {problem}. Look for a squeeze() without a dim. If an argument has its rows elsewhere, cut the "
            'batch yourself, and pass batch="local"'
        )

    def _largest_position(self, batch: Batch) -> int:
        """In the whole batch's `position_ids`, by which some rotary tables are scaled."""
        positions, data = pretrained.argument(batch.named(), "position_ids"), self._setting.data
        largest = int(positions.max()) if positions is not None and positions.numel() else 0
        return max(resolve(data).exchange(largest)) if data and self._setting.is_local else largest

    def _call_in_trial(self, part: Batch, loss_fn: Any) -> Any:
        if pretrained.argument(part.named(), "position_ids") is not None:
            rotary.hold_still(self._rotary)
        if self.context is not None:
            self.context.drop_caches()
        return self._result_of(self._model(*part.args, **part.kwargs), loss_fn)


def start_alike(setting: Setting) -> None:
    """Give the model's copies equal weights and their random streams, where `parallelize` has not."""
    model, mesh = setting.model, setting.mesh
    is_new = note_of(model).mesh != mesh
    for line in filter(None, (setting.data, setting.context)):  # a tensor axis may hold undeclared shards
        if is_new or line in other_axes(mesh, note_of(model).axis):
            broadcast_weights(model, line)
    if is_new:
        attach_streams(model)
        add_to_note(model, mesh=mesh)
    keep_in_step(model, setting.data, setting.context)
