"""A table of how a model's parameters are laid out."""

from __future__ import annotations

from torch import nn

from ..collectives.runtime import current
from ..nn.record import record_of


class Table(str):
    """Text that has been printed already, so a prompt or notebook does not echo it."""

    def _ipython_display_(self) -> None:
        pass


def describe(model: nn.Module, *, quiet: bool = False) -> str:
    """A table of each parameter's dense shape, placement and bytes on this replica. Never communicates.

    The first replica also prints it, unless `quiet`.

    >>> _ = ps.describe(torch.nn.Linear(3, 2))
    parameter  dense shape  placement  local bytes
    weight     (2, 3)       Replicate           24
    bias       (2,)         Replicate            8
    total                                       32
    """
    specs, total = record_of(model).specs, 0
    rows = [("parameter", "dense shape", "placement", "local bytes")]
    for name, parameter in model.named_parameters():
        spec = specs.get(parameter)
        size = parameter.numel() * parameter.element_size() // (len(parameter) if spec and spec.stacked else 1)
        rows.append((name, str(tuple((spec or parameter).shape)), str(spec or "Replicate"), f"{size:,}"))
        total += size
    rows.append(("total", "", "", f"{total:,}"))
    *widths, last = (max(map(len, column)) for column in zip(*rows))
    table = "\n".join("  ".join([*map(str.ljust, row, widths), row[-1].rjust(last)]) for row in rows)
    if not quiet and (not specs or current().rank == 0):
        print(table)
    return Table(table)
