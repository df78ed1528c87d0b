"""Says when a step tries its model, and on which rows. A trial rehearses it until its real result can be explained.

One is needed for each mode, and again for a part whose tape shows that it has taken another branch.
"""

from __future__ import annotations

import math
from collections import deque
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple

from torch import Tensor, nn

from ...compat.torch import hooks_of
from ...plans.dense_rehearsal import is_users_hook, unwrapped
from ...trees import map_tensors, tensors_in
from ..batch_norm import SharedStatistics
from ..batches import Batch
from ..settings import Setting
from .assumed import assumed_kinds
from .errors import CannotCombine, MixesRows, OtherBranch
from .formula import Formula, Variable
from .rehearsals import RehearsalFailed, Rehearsals
from .results import Kinds, Result

_FEW_ROWS, _FEW_POSITIONS = 2, 64
_REMEMBERED = 64  # trials in each mode


class _Known(NamedTuple):
    """What is kept of a trial. It holds no tensors."""

    kinds: Kinds
    calls_collectives: bool
    fallback: Any  # of the part that it was made for


class Trials:
    """Those of one step. `call(part, loss_fn)` runs the model, and gives the result of that `name`.

    Attributes:
        calls_collectives: whether the model itself has, in any trial.
    """

    def __init__(
        self, setting: Setting, name: str, call: Callable[[Batch, Any], Any], loss_fn: Any, norms: SharedStatistics
    ) -> None:
        self._setting, self._norms, self.calls_collectives = setting, norms, False
        self._known: dict[Any, deque[_Known]] = {}  # by mode
        self._call_pairs: set[Any] = set()  # all that the tapes of real calls have had
        self._changing_hooks: set[Any] = set()  # the user's that have replaced a value
        self.rehearsals = Rehearsals(setting, name, call, loss_fn, norms, self._changing_hooks.__contains__)

    @contextmanager
    def watching_hooks(self, part: Batch) -> Iterator[None]:
        """Around a real call: note the hooks that are part of the computation. Those that only look see no trial."""

        def after(seen: list[Any], hooks: list[Any], *given: Any) -> None:
            if seen and seen.pop() is not given[-1]:
                self._changing_hooks.update(hooks)

        with ExitStack() as stack:
            for module, kind, hooks in () if self._mode_of(part) in self._known else _users_hooks(self._setting.model):
                seen: list[Any] = []
                register = getattr(module, f"register_{kind}_hook")
                stack.enter_context(register(lambda *given, seen=seen: seen.append(given[-1]), prepend=True))
                stack.enter_context(register(partial(after, seen, hooks)))
            yield

    def explain(self, real: Result, part: Batch, batch: Batch) -> Result:
        """The result of a `real` call on `part`, with its kinds and formulas. Raises `CannotCombine`."""
        known = self._known.setdefault(self._mode_of(part), deque(maxlen=_REMEMBERED))
        if not real.tape.call_pairs <= self._call_pairs:  # as when an augmentation starts after some epochs
            self._call_pairs |= real.tape.call_pairs
            known.clear()
        for trial in known:
            with suppress(OtherBranch):
                if trial.fallback == _fallback_in(result := real.explained_by(trial.kinds).read()):
                    break
        else:
            tried = self.run(part, batch, real, real.calls_collectives) or self.assume(real, part)
            self.calls_collectives |= tried.calls_collectives
            result = real.explained_by(tried.kinds).read()
            for path, formula in result.formulas.items():
                if not formula.is_faithful():
                    raise CannotCombine(f"{path} is changed by code that torch cannot see")
            known.append(trial := _Known(tried.kinds, tried.calls_collectives, _fallback_in(result)))
        if real.calls_collectives and trial.calls_collectives:
            # Code that sums its loss or its count over the data axis is written for DDP, which takes the parts' mean.
            unseen = {path: each.root.value for path, each in result.formulas.items() if each.has_unseen_sum}
            means = {path: Formula.of_mean(value, 1).read() for path, value in unseen.items()}
            return result._replace(formulas={**result.formulas, **means})
        return result

    def run(self, part: Batch, batch: Batch, real: Result | None, communicates: bool) -> Result | None:
        """One trial: a rehearsal's explained result. None for a model that only runs as it is."""
        samples = list(_samples(part, batch if self._setting.cuts_batch else part))
        has_hooks = any(_users_hooks(self._setting.model))
        try:
            try:
                tried = _first_typical(self.rehearsals, samples, real, communicates)
                if not (has_hooks and _reads_real_call(tried)):
                    return tried
            except RehearsalFailed:
                if not has_hooks:
                    raise
            with_all_hooks = self.rehearsals._replace(keeps_hook=lambda _: True)  # the loss may read what they store
            return _first_typical(with_all_hooks, samples, real, communicates)
        except RehearsalFailed as failure:
            if failure.runs_as_it_is or communicates or not self._setting.cuts_batch:
                return None
            raise CannotCombine(str(failure)) from None

    def assume(self, real: Result, part: Batch) -> Result:
        """In the place of a trial, for a model that runs only on the user's own shards or parts, or on single rows."""
        if (path := self._norms.left_out()) is not None and self._setting.loss_weight is None:
            raise MixesRows(f"{real.name} depends on the batch norm {path}, which mixes the rows")
        return real._replace(calls_collectives=True).explained_by(assumed_kinds(real, part.rows(), self._setting))

    def _mode_of(self, part: Batch) -> Any:
        """A value that changes when a call may take another path."""
        given = part.named().items()
        forms = [(name, x if isinstance(x, bool) else getattr(x, "ndim", x is None)) for name, x in given]
        return self._setting.model.training, self._norms.modes(), *forms


def _users_hooks(model: nn.Module) -> Iterator[tuple[nn.Module, str, list[Any]]]:
    """Each module that has any, with their kind and those hooks."""
    for module in model.modules():
        for kind in ("forward_pre", "forward"):
            if hooks := list(filter(is_users_hook, map(unwrapped, hooks_of(module, kind).values()))):
                yield module, kind, hooks


def _samples(part: Batch, batch: Batch) -> Iterator[Batch]:
    """A few positions of a few rows, then those rows, then the whole part. One row shows little, so `batch` helps."""
    if len(set(part.lengths().values())) != 1 or not part.rows():
        return
    source = part if part.rows() > 1 else batch
    few, _ = next(source.parts([min(_FEW_ROWS, source.rows())]))
    length = max((x.shape[1] for x in tensors_in(few) if x.ndim == 2 and not x.is_floating_point()), default=0)
    if length >= 2 * _FEW_POSITIONS:

        def shortened(x: Tensor, _: str) -> Tensor:
            steps = (length // _FEW_POSITIONS if dim and size == length else 1 for dim, size in enumerate(x.shape))
            return x[tuple(slice(None, None, step) for step in steps)].contiguous()

        yield Batch(*map_tensors(shortened, few))
    yield few
    if part.lengths() != few.lengths():
        yield part


def _first_typical(rehearsals: Rehearsals, samples: list[Batch], real: Result | None, communicates: bool) -> Result:
    """Rehearse one sample after another, until one does what the `real` call did. Else the last that runs counts."""
    tried, problem, failures = None, None, []
    for sample in samples:
        try:
            result = rehearsals.explain(sample, communicates)
            if real is None or _is_typical(result, real):
                return result
            tried, problem = result, None
        except MixesRows:
            raise
        except CannotCombine as error:
            problem = error
        except OtherBranch as error:  # as where the real weights lead to another
            failures.append(RehearsalFailed(str(error), runs_as_it_is=True))
        except RehearsalFailed as failure:
            failures.append(failure)
    if problem is not None:
        raise problem
    if tried is None:
        raise max(failures, key=lambda each: each.runs_as_it_is, default=RehearsalFailed("", runs_as_it_is=True))
    return tried


def _variables(result: Result) -> list[Variable]:
    return [each for formula in result.formulas.values() for each in formula.variables]


def _fallback_in(result: Result) -> Any:
    """None, unless the model may have put a number in the place of a count of 0. Parts that do so alike give the same.

    In `x.sum() / max(n, 1)` the tape sees a sum, `n`, where a part counts something, and the constant 1 where it counts
    nothing. Only a trial of that very part tells the two apart.
    """
    numbers = [each.node.value for each in _variables(result) if each.pattern.is_number]
    likely = [x if x == 1 or 0 < x < 1e-3 else None for x in numbers]
    values = [each.value for each in result.formulas.values() if not isinstance(each.value, list)]
    is_empty, zeros = any(not (x and math.isfinite(x)) for x in values), result.tape.zeros_read
    return (likely, zeros, is_empty) if any(likely) and (zeros or is_empty) else None


def _is_typical(tried: Result, real: Result) -> bool:
    """Whether a rehearsal of other rows can speak for the `real` call: neither has a fallback, or other constants."""

    def constants(result: Result) -> list[Any]:
        return [each.node.value for each in _variables(result) if each.pattern.is_number and not each.is_sum]

    real = real.explained_by(tried.kinds).read()
    return not _fallback_in(tried) and not _fallback_in(real) and constants(tried) == constants(real)


def _reads_real_call(tried: Result) -> bool:
    """Whether a rehearsal has used what a hook has stored in the real call. Its own weights have no gradients."""
    return any(not each.is_sum and each.tensor is not None for each in _variables(tried))
