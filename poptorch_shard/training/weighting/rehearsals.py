"""Runs the dense model on a sample of rows and on that sample twice, with made-up weights, for `comparison.py`."""

from __future__ import annotations

import pickle
import random
from contextlib import suppress
from typing import Any, Callable, NamedTuple

import numpy
import torch
from torch import nn

from ...analysis.large_weights import LargeWeights
from ...analysis.mixing import Mixing
from ...collectives.cuts import WIDER
from ...collectives.membership import alone
from ...compat.torch import is_any_autocast_enabled
from ...layout.placements import even_sizes
from ...parameters.record import device_of, record_of
from ...plans.dense_rehearsal import dense_rehearsal
from ...trees import map_tensors, tensors_in
from ..batch_norm import SharedStatistics
from ..batches import Batch
from ..settings import Setting
from .comparison import ROUNDING, Evidence, check_halves, find_kinds
from .errors import CannotCombine, MixesRows, OtherBranch
from .results import Result
from .tape import Tape

_IDS = 4  # how many the rows are given


class RehearsalFailed(Exception):
    """The model has raised. If it `runs_as_it_is`, the fault lies with the rehearsal and not with the model."""

    def __init__(self, message: str, runs_as_it_is: bool) -> None:
        super().__init__(message)
        self.runs_as_it_is = runs_as_it_is


class Rehearsals(NamedTuple):
    """How a step's model is rehearsed. `call(part, loss_fn)` runs it, and gives the result of that `name`."""

    setting: Setting
    name: str
    call: Callable[[Batch, Any], Any]
    loss_fn: Any
    norms: SharedStatistics
    keeps_hook: Callable[[Any], bool]  # says which of the user's hooks run

    def explain(self, sample: Batch, communicates: bool) -> Result:
        """The explained result of the sample twice. The real model `communicates` if it does between data replicas."""
        sample = sample.to(device_of(self.setting.model))
        try:
            return self._explain_along(0, sample, communicates)
        except MixesRows:
            if not self.setting.cuts_batch:  # so the rows may lie on dim 1, as torch's sequence models have them
                with suppress(CannotCombine, RehearsalFailed):
                    return self._explain_along(1, sample, communicates)
            raise

    def accepts(self, batch: Batch) -> bool:
        """Whether the model's code runs on these arguments."""
        with suppress(RehearsalFailed):
            self._run(batch)
            return True
        return False

    def _explain_along(self, dim: int, sample: Batch, communicates: bool) -> Result:
        doubled = Batch(*map_tensors(lambda x, _: torch.cat([x, x], min(dim, x.ndim - 1)) if x.ndim else x, sample))
        (once, has_drawn), mixing, rows = self._run(sample), Mixing(_IDS), max(sample.lengths().values())
        try:
            twice, _ = self._run(doubled, mixing, dim)
        except RehearsalFailed as failure:
            failure.runs_as_it_is |= rows == 1  # it takes one row at a time, so no dense batch exists
            raise
        # The model's own collectives reach all rows only if all parts run at once.
        may_mix = communicates and once.calls_collectives and self.setting.accumulation_steps == 1
        evidence = Evidence(mixing, may_mix, repeats=not has_drawn and not mixing.is_random)
        kinds = find_kinds(once, twice, evidence, self.setting)
        if once.tape.has_read_values and evidence.can_compare_values and rows > 1 and not dim:
            with suppress(RehearsalFailed, OtherBranch):
                halves = [self._run(half)[0] for half, _ in sample.parts(even_sizes(rows, 2))]
                check_halves(kinds, once, halves, ROUNDING if _rounds_coarsely(self.setting.model) else 1e-4)
        return twice._replace(calls_collectives=once.calls_collectives).explained_by(kinds).read()

    def _run(self, batch: Batch, mixing: Mixing | None = None, dim: int = 0) -> tuple[Result, bool]:
        """One rehearsal's result, and whether it has drawn from `random` or NumPy. `mixing` gives the rows ids."""
        model, tape, has_grad = self.setting.model, Tape(keeps_all=True), torch.is_grad_enabled()
        is_sharded, state = bool(record_of(model).specs), _random_state()  # it may have been sharded by hand
        staged = dense_rehearsal(model, (batch, self.loss_fn), device_of(model), self.keeps_hook)
        with staged as (rehearsal, (own, loss_fn)), alone() as groups_named, self.norms.row_by_row():
            if mixing is not None:
                mixing.follow(rehearsal)
                _give_ids(mixing, own, dim)
            # A model may take gradients itself, as for a penalty on them.
            saving = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
            try:
                with torch.set_grad_enabled(has_grad), saving, rehearsal, LargeWeights(rehearsal.device), tape:
                    value = self.call(own, loss_fn)
            except Exception as error:
                problem = f"{self.name} cannot be followed, since a trial on made-up weights has raised {error!r:.200}"
                raise RehearsalFailed(problem, is_sharded or bool(groups_named)) from error
            if mixing is not None and has_grad and not groups_named:
                _check_buffers(model, mixing)
            return Result(self.name, value, tape, bool(groups_named)), state != _random_state()


def _give_ids(mixing: Mixing, batch: Batch, dim: int) -> None:
    for x in tensors_in(batch):
        if x.ndim and x.layout is torch.strided:
            along = min(dim, x.ndim - 1)
            ids = numpy.arange(x.shape[along], dtype=numpy.int32) * _IDS // (x.shape[along] or 1) + 1
            mixing[x] = ids.reshape(-1, *[1] * (x.ndim - 1 - along))


def _check_buffers(model: nn.Module, mixing: Mixing) -> None:
    for name, x in model.named_buffers():
        if (cause := mixing.cause(x)) is not None:
            raise MixesRows(f"the buffer {name} depends on {cause}, which mixes the rows")


def _rounds_coarsely(model: nn.Module) -> bool:
    is_narrow = any(p.dtype in WIDER for p in model.parameters()) or is_any_autocast_enabled()
    return is_narrow or device_of(model).type != "cpu"  # where float32 may be TF32


def _random_state() -> Any:
    return random.getstate(), pickle.dumps(numpy.random.get_state())
