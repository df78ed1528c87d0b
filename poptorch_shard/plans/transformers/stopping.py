"""Has the replicas of a tensor group end `generate` at the same token, where that depends on more than the tokens."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn

from ...collectives.membership import resolve
from ...compat.transformers import STOPPING_CRITERIA
from ...layout.mesh import Mesh
from ...parameters.edits import override


def stop_together(model: nn.Module, line: Mesh) -> None:
    """From now on, a row is done once any replica's clock or criteria say so."""
    if hasattr(model, STOPPING_CRITERIA) and line.size() > 1:
        override(model, STOPPING_CRITERIA, partial(_criteria, model, line))


def _criteria(model: nn.Module, line: Mesh, generation_config: Any, stopping_criteria: Any, **options: Any) -> Any:
    own, group = (
        getattr(type(model), STOPPING_CRITERIA)(model, generation_config, stopping_criteria, **options),
        resolve(line),
    )
    if not any(group.exchange(generation_config.max_time is not None or bool(stopping_criteria))):
        return own

    class Agreed(type(own)):  # type: ignore[misc]
        def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
            is_done: Tensor = super().__call__(*args, **kwargs)
            return is_done.new_tensor(group.exchange(is_done.tolist())).any(0)

    return Agreed(own)
