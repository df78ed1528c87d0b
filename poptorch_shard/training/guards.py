"""Checks that the replicas of a step have the batches and the weights that it assumes."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..collectives.membership import resolve
from ..layout.mesh import Mesh
from ..parameters import agreement, fsdp
from ..parameters.record import record_of
from ..plans.first_calls import SAME_SAMPLES, compare_batches, describe_inputs, is_due, takes_replicated_input
from .batches import Batch

_ONE_BATCH = (
    "The step takes its own part of one whole batch, and would drop the other samples. If each data replica loads its "
    'own, as with a DistributedSampler, pass batch="local". If the model has changed its rows of this batch in place, '
    "as SpecAugment does, pass a copy at each step"
)
_WHOLE_SEQUENCES = (
    "Along the context axis all pass the same, whole sequences, and the step splits them. Give a sampler "
    'mesh["data"].rank, not the rank in the world'
)


class Guard:
    """Compares the replicas along every axis, on the first calls and then now and then."""

    def __init__(
        self, model: nn.Module, data: Mesh | None, local: bool, optimizer: Any = None, context: Mesh | None = None
    ) -> None:
        self._model, self._copies, self._optimizer, self._calls = model, (data, context), optimizer, 0
        same = SAME_SAMPLES if takes_replicated_input(model) else None  # no advice where the batches may differ
        advice: list[tuple[Mesh | None, str | None]] = [(line, same) for line in record_of(model).axes]
        advice += [(data, None if local else _ONE_BATCH), (context, _WHOLE_SEQUENCES)]
        self._lines = [(line, words) for line, words in advice if line is not None and line.size() > 1]

    def __call__(self, batch: Batch) -> None:
        """Raise on all replicas alike."""
        if self._lines and is_due(self._calls + 1):
            mine = describe_inputs(batch.named())
            problems = [compare_batches(resolve(line), mine, words) for line, words in self._lines if words]
            agreement.raise_on_all(next(filter(None, problems), None), [line for line, _ in self._lines])
            fsdp.reshard(self._model)
            groups = self._optimizer.param_groups if self._optimizer else ()
            trained = {parameter for group in groups for parameter in group["params"]}
            agreement.Shared.of(self._model, *self._copies).compare_weights(trained, is_exact=not self._calls)
        self._calls += 1
