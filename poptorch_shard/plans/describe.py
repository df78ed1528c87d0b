"""A table of how a model's parameters are laid out, and of the memory that each replica needs for them."""

from __future__ import annotations

import itertools
import math
import re
from typing import Any, Iterator, Sequence

import numpy
from torch import Tensor, nn

from ..collectives.runtime import current
from ..layout.mesh import Mesh
from ..layout.parameter_spec import ParameterSpec
from ..parameters import fsdp
from ..parameters.notes import note_of
from ..parameters.quantised import QuantisedTensor
from ..parameters.record import record_of

_MOST_RANKS_NAMED = 4


class Table(str):
    """Text that has been printed already, so a prompt or notebook does not echo it."""

    def _ipython_display_(self) -> None:
        pass


def describe(model: nn.Module, *, quiet: bool = False) -> str:
    """A table of each parameter's dense shape, placement and bytes on this replica. Never communicates.

    Below it are each replica's bytes for weights, gradients and AdamW's state. The model may be on the meta
    device, and sharded with no replicas running. Last comes why layers stay whole, if a plan was found from example
    inputs. The first replica also prints it, unless `quiet`.

    >>> _ = ps.describe(torch.nn.Linear(3, 2))
    parameter  dense shape  placement  local bytes
    weight     (2, 3)       Replicate           24
    bias       (2,)         Replicate            8
    total                                       32
    replicas  weights  gradients  AdamW state  all three
    all            32         32           64        128
    """
    fsdp.reshard(model)
    record, total = record_of(model), 0
    rows = [("parameter", "dense shape", "placement", "local bytes")]
    for name, parameter in model.named_parameters():
        spec = record.specs.get(parameter)
        size = round(fsdp.local_part(parameter).numel() * _element_size(parameter))
        size //= len(parameter) if spec and spec.stacked else 1
        placement = str(spec or "Replicate") + ", then fully_shard" * fsdp.is_fully_sharded(parameter)
        placement += ", quantised" * isinstance(fsdp.local_part(parameter), QuantisedTensor)
        rows.append((name, str(tuple((spec or parameter).shape)), placement, f"{size:,}"))
        total += size
    rows.append(("total", "", "", f"{total:,}"))
    totals = [("replicas", "weights", "gradients", "AdamW state", "all three"), *_totals(model)]
    table = "\n".join([*_aligned(rows, texts=3), *_aligned(totals, texts=1), *_reasons(model)])
    if not quiet and (record.mesh is None or current().rank == 0):
        print(table)
    return Table(table)


def _element_size(parameter: Tensor) -> float:
    """In bytes. That of a quantised weight includes its share of the scales, as this replica stores them."""
    local = fsdp.local_part(parameter)
    return (
        local.nbytes / local.numel() if isinstance(local, QuantisedTensor) and local.numel() else local.element_size()
    )


def _reasons(model: nn.Module) -> Iterator[str]:
    """Why the layers that a found plan has left out are whole. Those that differ only in numbers share a line."""
    alike: dict[str, list[str]] = {}
    for path, module in model.named_modules():
        if (reason := note_of(module).why_whole) is not None:
            line = f"{path} stays whole: {reason}"
            alike.setdefault(re.sub(r"\d+", "", line), []).append(line)
    for first, *others in alike.values():
        yield first + f" (and {len(others)} more like it)" * bool(others)


def _aligned(rows: Sequence[Sequence[str]], texts: int) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield "  ".join(cell.ljust(n) if i < texts else cell.rjust(n) for i, (cell, n) in enumerate(zip(row, widths)))


def _totals(model: nn.Module) -> Iterator[tuple[str, ...]]:
    """A row for each set of replicas that hold as much, and one for what `fully_shard` would leave."""
    record, parameters = record_of(model), list(model.parameters())
    mesh = record.mesh or fsdp.mesh_of(model)
    shape, ranks = (mesh.shape, mesh.ranks) if mesh else ((1,), (0,))

    def held(data_axis: int | None) -> list[tuple[int, int]]:
        weights, trained = numpy.zeros((2, *shape), dtype=numpy.int64)
        for p in parameters:
            size = numpy.rint(_elements(p, record.specs.get(p), mesh, data_axis) * _element_size(p)).astype(numpy.int64)
            weights, trained = weights + size, trained + size * p.requires_grad
        return list(zip(weights.flatten().tolist(), trained.flatten().tolist()))

    def row(who: str, weights: int, trained: int) -> tuple[str, ...]:
        return (who, *(f"{size:,}" for size in (weights, trained, 2 * trained, weights + 3 * trained)))

    by_size = itertools.groupby(
        sorted(zip(held(None), ranks), key=lambda pair: (-pair[0][0], pair)), lambda pair: pair[0]
    )
    for sizes, members in by_size:
        own = [str(rank) for _, rank in members]
        more = f" and {len(own) - _MOST_RANKS_NAMED} more" * (len(own) > _MOST_RANKS_NAMED)
        yield row("all" if len(own) == len(ranks) else ", ".join(own[:_MOST_RANKS_NAMED]) + more, *sizes)
    if mesh and "data" in (mesh.names or ()) and mesh.size("data") > 1 and not fsdp.fully_sharded_modules(model):
        yield row("the most with fully_shard", *max(held((mesh.names or ()).index("data"))))


def _elements(parameter: Tensor, spec: ParameterSpec | None, mesh: Mesh | None, data_axis: int | None) -> Any:
    """How many each member holds, as an array that broadcasts to the mesh. `data_axis` would split dim 0 further."""

    def positions(ranks: Sequence[int]) -> Any:
        """Each member's position along the axis of which `ranks` are a line."""
        axes = [a for a in range(mesh.ndim) if set(mesh[a].ranks) == set(ranks)] if mesh else []
        return numpy.indices(mesh.shape, sparse=True)[axes[0]] if mesh and axes else 0

    extents: list[Any] = list((spec or parameter).shape)
    if spec is not None:
        extents[spec.split.dim] = numpy.array(spec.split.sizes)[positions(spec.mesh.ranks)]
        extents = extents[::-1] if spec.transposed else extents
    splits = fsdp.splits(parameter) if mesh is None or data_axis is None else [(0, mesh[data_axis].ranks)]
    for dim, ranks in splits if extents else ():
        size = -(-extents[dim] // len(ranks))
        extents[dim] = numpy.clip(extents[dim] - size * positions(ranks), 0, size)
    return math.prod(extents)
