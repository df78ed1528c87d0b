"""Tries a model on a few rows, with made-up weights, to learn how the results of a batch's parts make the batch's.

A trial is needed once for each mode, and again for a part whose tape shows that it has taken another branch.
"""

from __future__ import annotations

import math
import pickle
import random
from collections import deque
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Callable, ContextManager, Iterator, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from ..analysis.large_weights import LargeWeights
from ..analysis.mixing import Mixing
from ..collectives.cuts import WIDER
from ..collectives.membership import alone
from ..compat.torch import is_any_autocast_enabled
from ..layout.placements import even_sizes
from ..parameters.record import device_of, record_of
from ..plans.dense_trial import dense_trial
from ..trees import map_tensors, tensors_in
from . import findings
from .assumed import assumed_findings
from .batch_norm import SharedStatistics
from .batches import Batch
from .findings import Findings, Reading, Run, Wanted, formulas_in, match
from .formula import Formula, Mismatch
from .hooks import noting_changes, users_hooks
from .pattern import ROUNDING, Evidence, Mixes, Unclear
from .tape import Tape

_FEW_ROWS, _FEW_POSITIONS, _IDS = 2, 64, 4
_REMEMBERED = 64  # trials in each mode


class Task(NamedTuple):
    """What is tried: `call(part, loss_fn)`, which runs the model and gives the result of that `name`."""

    call: Callable[[Batch, Any], Any]
    loss_fn: Any
    name: str
    wanted: Wanted
    is_cut: bool  # whether the step has cut the parts from dim 0, as opposed to being given them
    is_side_by_side: bool  # whether all parts run at once, so that the model's own collectives can reach all rows


class Outcome(NamedTuple):
    """The findings of one trial."""

    findings: Findings
    reading: Reading  # of the trial's own run
    calls_collectives: bool
    may_be_guarded: bool = False


class _Failed(Exception):
    """The model could not be tried. If it `runs_as_it_is`, the fault lies with the trial and not with the model."""

    def __init__(self, message: str, runs_as_it_is: bool) -> None:
        super().__init__(message)
        self.runs_as_it_is = runs_as_it_is


class Trials:
    """Those of one step."""

    def __init__(self, model: nn.Module, task: Task, norms: SharedStatistics) -> None:
        self._model, self._task, self._norms = model, task, norms
        self._known: dict[Any, deque[tuple[Outcome, Any]]] = {}  # by mode
        self._paths: set[Any] = set()  # all that the tapes of real calls have had
        self.calls_collectives = False  # whether the model itself has, in a trial
        self._changing: set[Any] = set()  # the user's hooks that have replaced a value

    def mode_of(self, part: Batch) -> Any:
        """A value that changes when a call may take another path."""
        kinds = [
            (name, x if isinstance(x, bool) else getattr(x, "ndim", x is None)) for name, x in part.named().items()
        ]
        return self._model.training, self._norms.modes(), *kinds

    def watching_hooks(self, mode: Any) -> ContextManager[None]:
        """Around a real call."""
        return nullcontext() if mode in self._known else noting_changes(self._model, self._changing)

    def read(self, mode: Any, part: Batch, batch: Batch, run: Run, has_communicated: bool) -> Reading:
        """What the result of a real `run` on `part` is to the whole `batch`. Raises `Unclear`."""
        known = self._known.setdefault(mode, deque(maxlen=_REMEMBERED))
        if not run.tape.path <= self._paths:  # as when an augmentation starts after some epochs
            self._paths |= run.tape.path
            known.clear()
        for outcome, sign in known:
            with suppress(Mismatch):
                if sign == _sign_of_guard(reading := _read(match(outcome.findings, run)), run):
                    break
        else:
            outcome = self.learn(part, batch, run, has_communicated) or self.assume(part, run)
            self.calls_collectives |= outcome.calls_collectives
            for path, formula in formulas_in(reading := _read(match(outcome.findings, run))).items():
                if not formula.is_faithful():
                    raise Unclear(f"{path} is changed by code that torch cannot see")
            known.append((outcome._replace(reading={}), _sign_of_guard(reading, run)))  # without its tensors
        if has_communicated and outcome.calls_collectives:
            # Code that sums its loss or its count over the data axis is written for DDP, which takes the parts' mean.
            gaps = {path: each for path, each in formulas_in(reading).items() if each.has_gap}
            reading.update({path: Formula.of_mean(each.root.value, 1).read() for path, each in gaps.items()})
        return reading

    def learn(self, part: Batch, batch: Batch, run: Run | None, has_communicated: bool) -> Outcome | None:
        """Try the model as it ran on `part`. None if it only runs as it is. Raises `Unclear`."""
        search = partial(
            self._search, list(_samples(part, batch if self._task.is_cut else part)), run, has_communicated
        )
        outcome = search(self._changing.__contains__)
        if (isinstance(outcome, _Failed) or _is_stale(outcome)) and any(users_hooks(self._model)):
            outcome = search(lambda _: True)  # the loss may read what they store
        if not isinstance(outcome, _Failed):
            return outcome
        if outcome.runs_as_it_is or has_communicated or not self._task.is_cut:
            return None
        raise Unclear(str(outcome))

    def _search(
        self, samples: list[Batch], run: Run | None, has_communicated: bool, keeps_hook: Any
    ) -> Outcome | _Failed:
        """Try one sample after another, until one does what the real `run` did."""
        last: Outcome | Unclear | None = None
        failures = []
        for sample in samples:
            try:
                outcome = self._try_dims(sample.to(device_of(self._model)), keeps_hook, has_communicated)
                if run is None or _is_typical(outcome, run):
                    return outcome
                last = outcome
            except Mixes:
                raise
            except Unclear as error:
                last = error
            except Mismatch as error:  # as where the real weights lead to another branch
                failures.append(_Failed(str(error), True))
            except _Failed as failure:
                failures.append(failure)
        if isinstance(last, Unclear):
            raise last
        return last or max(failures, key=lambda each: each.runs_as_it_is, default=_Failed("", True))

    def assume(self, part: Batch, run: Run) -> Outcome:
        """For a model that only runs as it is: on the user's own shards or parts, or on one row at a time."""
        if (path := self._norms.left_out()) is not None and not self._task.wanted.is_weighted:
            raise Mixes(f"{run.name} depends on the batch norm {path}, which mixes the rows")
        return Outcome(assumed_findings(run, max(part.lengths().values(), default=1), self._task.wanted), {}, True)

    def runs_on(self, batch: Batch) -> bool:
        """Whether the model's code accepts these arguments."""
        with suppress(_Failed):
            self._rehearse(batch, self._changing.__contains__)
            return True
        return False

    def _try_dims(self, sample: Batch, keeps_hook: Any, has_communicated: bool) -> Outcome:
        try:
            return self._try(sample, 0, keeps_hook, has_communicated)
        except Mixes:
            if not self._task.is_cut:  # so the rows may lie on dim 1, as torch's sequence models have them
                with suppress(Unclear, _Failed):
                    return self._try(sample, 1, keeps_hook, has_communicated)
            raise

    def _try(self, sample: Batch, dim: int, keeps_hook: Any, has_communicated: bool) -> Outcome:
        doubled = map_tensors(lambda x, _: torch.cat([x, x], min(dim, x.ndim - 1)) if x.ndim else x, sample)
        once, uses, repeats = self._rehearse(sample, keeps_hook)
        try:
            twice, _, _ = self._rehearse(Batch(*doubled), keeps_hook, mixing := Mixing(_IDS), dim)
        except _Failed as failure:
            failure.runs_as_it_is |= set(sample.lengths().values()) == {1}  # it takes one row, so no dense batch exists
            raise
        may_mix = has_communicated and uses and self._task.is_side_by_side
        evidence = Evidence(mixing, may_mix, repeats and not mixing.is_random)
        found = findings.learn(once, twice, evidence, self._task.wanted)
        rows = max(sample.lengths().values())
        if once.tape.has_read_values and evidence.repeats and not may_mix and rows > 1 and not dim:
            with suppress(_Failed, Mismatch):
                halves = [self._rehearse(half, keeps_hook)[0] for half, _ in sample.parts(even_sizes(rows, 2))]
                findings.check_halves(found, once, halves, ROUNDING if _rounds_coarsely(self._model) else 1e-4)
        return Outcome(found, reading := _read(match(found, twice)), uses, bool(_sign_of_guard(reading, twice)))

    def _rehearse(
        self, batch: Batch, keeps_hook: Any, mixing: Mixing | None = None, dim: int = 0
    ) -> tuple[Run, bool, bool]:
        """The run, whether the model has named a group, and whether it has left `random` and NumPy's alone."""
        task, tape, has_grad = self._task, Tape(keeps_all=True), torch.is_grad_enabled()
        is_sharded, state = bool(record_of(self._model).specs), _random_state()  # it may have been sharded by hand
        staged = dense_trial(self._model, (batch, task.loss_fn), device_of(self._model), keeps_hook)
        with staged as (rehearsal, (own, loss_fn)), alone() as uses, self._norms.row_by_row():
            if mixing is not None:
                mixing.follow(rehearsal)
                for x in (x for x in tensors_in(own) if x.ndim and x.layout is torch.strided):
                    along = min(dim, x.ndim - 1)
                    ids = numpy.arange(x.shape[along], dtype=numpy.int32) * _IDS // (x.shape[along] or 1) + 1
                    mixing[x] = ids.reshape(-1, *[1] * (x.ndim - 1 - along))
            # A model may take gradients itself, as for a penalty on them.
            saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
            try:
                with torch.set_grad_enabled(has_grad), saving, rehearsal, LargeWeights(rehearsal.device), tape:
                    run = Run(task.call(own, loss_fn), tape, task.name)
            except Exception as error:
                problem = f"{task.name} cannot be followed, since a trial on made-up weights has raised {error!r:.200}"
                raise _Failed(problem, is_sharded or bool(uses)) from error
            for name, x in self._model.named_buffers() if mixing and has_grad and not uses else ():
                if (cause := mixing.cause(x)) is not None:  # type: ignore[union-attr]
                    raise Mixes(f"the buffer {name} depends on {cause}, which mixes the rows")
            return run, bool(uses), state == _random_state()


def _samples(part: Batch, batch: Batch) -> Iterator[Batch]:
    """A few positions of a few rows, then those rows, then the whole part. One row shows little, so `batch` helps."""
    if len(rows := set(part.lengths().values())) != 1 or not max(rows):
        return
    source = part if max(rows) > 1 else batch
    few = next(source.parts([min(_FEW_ROWS, max(source.lengths().values()))]))[0]
    length = max((x.shape[1] for x in tensors_in(few) if x.ndim == 2 and not x.is_floating_point()), default=0)
    if length >= 2 * _FEW_POSITIONS:

        def shortened(x: Tensor, _: str) -> Tensor:
            steps = (length // _FEW_POSITIONS if dim and size == length else 1 for dim, size in enumerate(x.shape))
            return x[tuple(slice(None, None, step) for step in steps)].contiguous()

        yield Batch(*map_tensors(shortened, few))
    yield few
    if part.lengths() != few.lengths():
        yield part


def _rounds_coarsely(model: nn.Module) -> bool:
    is_narrow = any(p.dtype in WIDER for p in model.parameters()) or is_any_autocast_enabled()
    return is_narrow or device_of(model).type != "cpu"  # where float32 may be TF32


def _read(reading: Reading) -> Reading:
    for formula in formulas_in(reading).values():
        formula.read()
    return reading


def _sign_of_guard(reading: Reading, run: Run) -> Any:
    """None, unless a guard may have put a number in a formula. Parts whose guards act alike have the same sign.

    In `x.sum() / max(n, 1)` the tape sees a sum, `n`, where a part counts something, and the constant 1 where it counts
    nothing. Only a trial of that very part tells the two apart.
    """
    formulas = formulas_in(reading).values()
    numbers = [x if x == 1 or 0 < x < 1e-3 else None for each in formulas for x in each.numbers()]
    is_empty = any(not isinstance(x := each.value, list) and not (x and math.isfinite(x)) for each in formulas)
    return (numbers, run.tape.zeros, is_empty) if any(numbers) and (run.tape.zeros or is_empty) else None


def _random_state() -> Any:
    return random.getstate(), pickle.dumps(numpy.random.get_state())


def _is_typical(tried: Outcome, run: Run) -> bool:
    """Whether a trial on other rows can speak for a real `run`, as no guard has acted in either."""

    def constants(reading: Reading) -> list[Any]:
        leaves = (leaf for each in formulas_in(reading).values() for leaf in each.leaves)
        return [leaf.node.value for leaf in leaves if leaf.pattern.is_number and not leaf.is_sum]

    real = _read(match(tried.findings, run))
    return not tried.may_be_guarded and not _sign_of_guard(real, run) and constants(tried.reading) == constants(real)


def _is_stale(outcome: Outcome) -> bool:
    """Whether the trial has read what a hook has stored in the real call, as its own weights have no gradients."""
    leaves = (leaf for each in formulas_in(outcome.reading).values() for leaf in each.leaves)
    return any(not leaf.is_sum and leaf.tensor is not None for leaf in leaves)
