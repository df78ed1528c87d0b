"""Tries a model on a few rows, with made-up weights, to learn how the results of a batch's parts make the batch's.

A trial is needed once for each mode, and again for a part whose tape shows that it has taken another branch.
"""

from __future__ import annotations

import math
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Callable, Iterator, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from ..analysis.large_weights import LargeWeights
from ..analysis.mixing import Mixing
from ..collectives.compat import hooks_of
from ..collectives.membership import alone
from ..parameters.record import device_of, record_of
from ..plans.dense_trial import dense_trial, is_users_hook, unwrapped
from ..trees import map_tensors, tensors_in
from . import findings
from .batch_norm import SharedStatistics
from .batches import Batch
from .findings import Findings, Reading, Run, Wanted, formulas_in, match
from .formula import Formula, Mismatch
from .pattern import Mixes, Unclear
from .tape import Tape

_FEW_ROWS, _FEW_POSITIONS, _IDS = 2, 64, 4


class Task(NamedTuple):
    """What is tried: `call(part, loss_fn)`, which runs the model and gives the result of that `name`."""

    call: Callable[[Batch, Any], Any]
    loss_fn: Any
    name: str
    wanted: Wanted
    is_cut: bool  # whether the step has cut the parts from dim 0, as opposed to being given them


class Learned(NamedTuple):
    """The findings of one trial."""

    findings: Findings
    reading: Reading  # of the trial's own run
    calls_collectives: bool


class _Failed(Exception):
    """The model's code has raised in a trial."""

    def __init__(self, error: Exception, is_excused: bool) -> None:
        super().__init__(f"it failed in a trial on made-up weights, with {error!r:.200}")
        self.is_excused = is_excused


class Trials:
    """Those of one step."""

    def __init__(self, model: nn.Module, task: Task, norms: SharedStatistics) -> None:
        self._model, self._task, self._norms = model, task, norms
        self._known: dict[Any, list[tuple[Learned, Any]]] = {}
        self._changing: set[Any] = set()  # the user's hooks that have replaced a value

    def _mode_of(self, part: Batch) -> Any:
        kinds = (x if isinstance(x, bool) else getattr(x, "ndim", x is None) for x in part.named().values())
        return self._model.training, self._norms.modes(), *zip(part.named(), kinds)

    @contextmanager
    def watching_hooks(self, part: Batch) -> Iterator[None]:
        """Around a real call. A user's hook that only looks must not see a trial, but one that changes a value must."""
        with ExitStack() as stack:
            for module in () if self._mode_of(part) in self._known else self._model.modules():
                for kind in ("forward_pre", "forward"):
                    if hooks := _users_hooks(module, kind):
                        _watch(stack, getattr(module, f"register_{kind}_hook"), hooks, self._changing)
            yield

    def read(self, part: Batch, run: Run, has_communicated: bool) -> Reading:
        """What the result of a real `run` is to the whole batch. Raises `Unclear`."""
        known = self._known.setdefault(self._mode_of(part), [])
        for learned, numbers in known:
            with suppress(Mismatch):
                if numbers == _numbers_if_empty(reading := _read(match(learned.findings, run))):
                    break
        else:
            learned = self.learn(part, run, has_communicated) or self.assume(part, run)
            learned = learned._replace(reading={})  # which holds the trial's tensors
            for path, formula in formulas_in(reading := _read(match(learned.findings, run))).items():
                if not formula.is_faithful():
                    raise Unclear(f"{path} is changed by code that torch cannot see")
            known.append((learned, _numbers_if_empty(reading)))
        if has_communicated and learned.calls_collectives:  # it may have summed over the data axis itself, as for DDP
            gaps = {path: each for path, each in formulas_in(reading).items() if each.has_gap}
            reading.update({path: Formula.of_mean(each.root.value, 1).read() for path, each in gaps.items()})
        return reading

    def learn(self, part: Batch, run: Run | None = None, has_communicated: bool = False) -> Learned | None:
        """Try more and more of `part`, until that does what its real `run` did. None if it cannot be tried."""
        best, problems = None, []
        for keeps_hook in (self._changing.__contains__, lambda _: True)[: 1 + _has_users_hooks(self._model)]:
            for sample in _samples(part):
                try:
                    learned = self._try_dims(sample, keeps_hook, has_communicated)
                    real = learned.reading if run is None else match(learned.findings, run)
                except Mixes:
                    raise
                except (Unclear, Mismatch, _Failed) as error:
                    problems.append(error)
                    continue
                if _is_stale(best := learned):
                    break
                if _is_typical(learned.reading, real):
                    return learned
            if (best is not None and not _is_stale(best)) or any(isinstance(each, Unclear) for each in problems):
                break
        if best is not None:
            return best
        if unclear := [each for each in problems if isinstance(each, Unclear)]:
            raise unclear[0]
        is_by_hand = has_communicated or bool(record_of(self._model).specs) or not self._task.is_cut
        if not is_by_hand and not any(getattr(each, "is_excused", False) for each in problems):
            subject = f"{self._task.name} cannot be followed, since " * isinstance(problems[0], _Failed)
            raise Unclear(f"{subject}{problems[0]}")
        return None

    def assume(self, part: Batch, run: Run) -> Learned:
        """For a model that only runs as it is: on the user's own shards or parts, or on one row at a time."""
        if (path := self._norms.left_out()) is not None and not self._task.wanted.is_weighted:
            raise Mixes(f"{run.name} depends on the batch norm {path}, which mixes the rows")
        return Learned(findings.assume(run, max(part.lengths().values(), default=1), self._task.wanted), {}, True)

    def runs_on(self, batch: Batch) -> bool:
        """Whether the model's code accepts these arguments."""
        with suppress(_Failed):
            self._rehearse(batch, self._changing.__contains__)
            return True
        return False

    def _try_dims(self, sample: Batch, keeps_hook: Any, has_communicated: bool) -> Learned:
        try:
            return self._try(sample, 0, keeps_hook, has_communicated)
        except Mixes:
            if not self._task.is_cut:  # so the rows may lie on dim 1, as torch's sequence models have them
                with suppress(Unclear, _Failed):
                    return self._try(sample, 1, keeps_hook, has_communicated)
            raise

    def _try(self, sample: Batch, dim: int, keeps_hook: Any, has_communicated: bool) -> Learned:
        doubled = map_tensors(lambda x, _: torch.cat([x, x], min(dim, x.ndim - 1)) if x.ndim else x, sample)
        once, uses = self._rehearse(sample, keeps_hook)
        try:
            twice, _ = self._rehearse(Batch(*doubled), keeps_hook, mixing := Mixing(_IDS), dim)
        except _Failed as failure:
            failure.is_excused |= set(sample.lengths().values()) == {1}  # no dense batch exists
            raise
        found = findings.learn(once, twice, mixing, self._task.wanted, may_mix=has_communicated and uses)
        return Learned(found, _read(match(found, twice)), uses)

    def _rehearse(self, batch: Batch, keeps_hook: Any, mixing: Mixing | None = None, dim: int = 0) -> tuple[Run, bool]:
        """The run, and whether the model has named a group in it."""
        task, tape, has_grad = self._task, Tape(keeps_all=True), torch.is_grad_enabled()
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
                raise _Failed(error, is_excused=bool(uses)) from error
            for name, x in self._model.named_buffers() if mixing and has_grad and not uses else ():
                if (cause := mixing.cause(x)) is not None:  # type: ignore[union-attr]
                    raise Mixes(f"the buffer {name} depends on {cause}, which mixes the rows")
            return run, bool(uses)


def _samples(part: Batch) -> Iterator[Batch]:
    """A few positions of a few rows, then those rows, then the whole part."""
    if len(rows := set(part.lengths().values())) != 1 or not max(rows):
        return
    few = next(part.parts([min(_FEW_ROWS, *rows)]))[0]
    length = max((x.shape[1] for x in tensors_in(few) if x.ndim == 2 and not x.is_floating_point()), default=0)
    if length >= 2 * _FEW_POSITIONS:

        def shortened(x: Tensor, _: str) -> Tensor:
            steps = (length // _FEW_POSITIONS if dim and size == length else 1 for dim, size in enumerate(x.shape))
            return x[tuple(slice(None, None, step) for step in steps)].contiguous()

        yield Batch(*map_tensors(shortened, few))
    yield few
    if max(rows) > _FEW_ROWS:
        yield part


def _read(reading: Reading) -> Reading:
    for formula in formulas_in(reading).values():
        formula.read()
    return reading


def _is_empty(formula: Formula) -> bool:
    return not isinstance(formula.value, list) and (not formula.value or not math.isfinite(formula.value))


def _numbers_if_empty(reading: Reading) -> list[Any]:
    """Where a part counts nothing, a guard such as `max(count, 1)` may have put a constant in a sum's place."""
    return [number for each in formulas_in(reading).values() if _is_empty(each) for number in each.numbers()]


def _is_typical(tried: Reading, real: Reading) -> bool:
    """Whether no such guard can have acted in the trial alone."""

    def constants(formula: Formula) -> list[Any]:
        return [leaf.node.value for leaf in formula.leaves if leaf.pattern.is_number and not leaf.is_sum]

    return all(constants(each) == constants(real[path]) for path, each in formulas_in(tried).items())


def _is_stale(learned: Learned) -> bool:
    """Whether the trial has read what a hook has stored in the real call, as its own weights have no gradients."""
    leaves = (leaf for each in formulas_in(learned.reading).values() for leaf in each.leaves)
    return any(not leaf.is_sum and leaf.tensor is not None for leaf in leaves)


def _users_hooks(module: nn.Module, kind: str) -> list[Any]:
    return list(filter(is_users_hook, map(unwrapped, hooks_of(module, kind).values())))


def _has_users_hooks(model: nn.Module) -> bool:
    return any(_users_hooks(module, kind) for module in model.modules() for kind in ("forward_pre", "forward"))


def _watch(stack: ExitStack, register: Callable[..., Any], hooks: list[Any], changing: set[Any]) -> None:
    """Add the `hooks` to `changing` if the value that passes through them comes out as another."""
    seen: list[Any] = []

    def after(*given: Any) -> None:
        if seen and seen.pop() is not given[-1]:
            changing.update(hooks)

    stack.enter_context(register(lambda *given: seen.append(given[-1]), prepend=True))
    stack.enter_context(register(after))
