"""What a step was asked to do, and which axis of its mesh splits the batch."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from torch import nn

from ..collectives.errors import ShardValueError
from ..layout.mesh import Axis, Mesh, axis_index
from ..parameters import fsdp
from ..parameters.record import record_of


class Setting(NamedTuple):
    """Where a model runs, and how a batch is shared out."""

    model: nn.Module
    mesh: Mesh
    data: Mesh | None  # the line over which the batch is split
    context: Mesh | None  # the line over which the sequence is split
    is_local: bool  # whether each data replica passes only its own samples
    loss_weight: Callable[..., Any] | None
    options: Any  # PopTorch's
    accumulation_steps: int = 1

    @property
    def has_parts(self) -> bool:
        """Whether one call of the model sees less than the whole batch."""
        return self.data is not None or self.accumulation_steps > 1

    @property
    def cuts_batch(self) -> bool:
        """Whether the step cuts the parts from dim 0, as opposed to being given them."""
        return not (self.is_local and self.data is not None and self.accumulation_steps == 1)


def data_mesh(model: nn.Module, mesh: Mesh, data_axis: Axis | None, context_axis: Axis | None = None) -> Mesh | None:
    """The 1-D mesh over which the batch is split, if any. Every other axis must shard the model or the sequence."""
    lines = {axis: mesh[axis] for axis in range(mesh.ndim)}
    context = None if context_axis is None else lines.pop(axis_index(mesh, context_axis))
    named = isinstance(data_axis, int) or data_axis in (mesh.names or ())
    if named and axis_index(mesh, data_axis) not in lines:
        raise ShardValueError(
            f"context_axis={context_axis!r} is also the data axis of {mesh}; name another, or pass data_axis=None"
        )
    data = lines.pop(axis_index(mesh, data_axis)) if named else None
    sharding = [set(line.ranks) for line in record_of(model).axes if line.size() > 1]
    if context is not None and set(context.ranks) in sharding:
        raise ShardValueError(
            f"the model is sharded over the context axis {context_axis!r} of {mesh}; give the sequence an axis of its "
            "own. A model on a mesh that has only that axis needs no ps.parallelize"
        )
    if data is not None and set(data.ranks) in sharding:
        raise ShardValueError(
            f"the model is sharded over the data axis {data_axis!r} of {mesh}; rename the axis, or pass data_axis=None"
        )
    for ranks in sharding:
        if not any(set(line.ranks) == ranks for line in lines.values()):
            raise ShardValueError(f"the model is sharded over ranks {sorted(ranks)}, which are no axis of {mesh}")
    idle = [axis for axis, line in lines.items() if line.size() > 1 and set(line.ranks) not in sharding]
    # One such axis may be for layers that call the matmuls themselves; it is "tensor", or all that there is.
    if data is None and data_axis is not None and idle and (sharding or len(idle) > 1 or data_axis != "data"):
        raise ShardValueError(
            f"{mesh} has no axis {data_axis!r}, and nothing is sharded over its axis {idle[0]}; "
            "pass that axis as data_axis= or context_axis=, or data_axis=None to repeat the batch along it"
        )
    _check_fully_sharded(model, mesh, [line for line in (data, context) if line is not None], data_axis, context_axis)
    return data if data is not None and data.size() > 1 else None


def _check_fully_sharded(
    model: nn.Module, mesh: Mesh, lines: list[Mesh], data_axis: Axis | None, context_axis: Axis | None
) -> None:
    """Raise if `fully_shard` was given other replicas than one of the step's data and context `lines`."""
    fsdp.reshard(model)
    for theirs in {p.device_mesh for p in model.parameters() if fsdp.is_fully_sharded(p)}:  # type: ignore[attr-defined]
        ranks = theirs.mesh.flatten().tolist()
        if len(ranks) > 1 and set(ranks) not in [set(line.ranks) for line in lines]:
            axes, ways = f"the data axis {data_axis!r}", 'axis="data"'
            if context_axis is not None:
                names = [data_axis, context_axis][-len(lines) :]
                axes += f" or the context axis {context_axis!r}"
                ways = "one axis alone: " + " or ".join(f'axis="{name}"' for name in names)
            raise ShardValueError(
                f"fully_shard has split the model over ranks {ranks}, which are not {axes} of {mesh}; "
                f"give ps.fully_shard {ways}"
            )
