"""Draws which replica holds which block."""

from __future__ import annotations

import html

from ..collectives.cuts import Box
from ..collectives.errors import ShardTypeError
from ..layout.mesh import coordinates
from ..layout.spec import ShardSpec, box_at
from .shard_tensor import ShardTensor


class Drawing(str):
    """Text that a notebook shows as HTML."""

    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def visualize(spec_or_tensor: ShardSpec | ShardTensor) -> Drawing:
    """A table of the ranks that hold each block; one table for each block of the dims before the last two.

    >>> mesh, meta = ps.Mesh([[2, 4], [0, 1]]), ps.TensorMeta((5, 3), (3, 1), torch.float32)
    >>> print(ps.visualize(ps.ShardSpec(mesh, [ps.Shard(0), ps.Replicate()], meta)))
    Spec(S(0), R on (5, 3))
        | 0:3
    0:3 | 2, 4
    3:5 | 0, 1
    """
    spec = spec_or_tensor.spec if isinstance(spec_or_tensor, ShardTensor) else spec_or_tensor
    if not isinstance(spec, ShardSpec):
        raise ShardTypeError(f"visualize takes a ShardSpec or a ShardTensor, got {type(spec).__name__}")
    holders: dict[Box, list[int]] = {}
    for rank, at in zip(spec.mesh.ranks, coordinates(spec.mesh)):
        holders.setdefault(((-1, -1),) * (2 - spec.ndim) + box_at(spec, at), []).append(rank)

    def name(span: tuple[int, int]) -> str:
        return "" if span[0] < 0 else f"{span[0]}:{span[1]}"

    title = f"{spec}{f', summed over mesh axes {spec.sums}' if spec.sums else ''}"
    text, markup = [title], [f"<p><code>{html.escape(title)}</code></p>"]
    rows, columns = (sorted({block[dim] for block in holders}) for dim in (-2, -1))
    for front in sorted({block[:-2] for block in holders}):
        table = [[f"[{', '.join(map(name, front))}]" if front else "", *map(name, columns)]]
        table += [[name(r), *(", ".join(map(str, holders[(*front, r, c)])) for c in columns)] for r in rows]
        widths = [max(map(len, column)) for column in zip(*table)]
        text += [" | ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip() for line in table]
        markup += ["<table>", *(_html_row(line, heading=not i) for i, line in enumerate(table)), "</table>"]
    drawing = Drawing("\n".join(text))
    drawing._html = "".join(markup)
    return drawing


def _html_row(cells: list[str], heading: bool) -> str:
    def data(ranks: str) -> str:
        hue = 137 * int(ranks.split(",")[0]) % 360  # neighbouring ranks get distant colours
        return f'<td style="background:hsl({hue},60%,85%);color:black;text-align:center">{ranks}</td>'

    return f"<tr>{''.join(f'<th>{cell}</th>' if heading or not i else data(cell) for i, cell in enumerate(cells))}</tr>"
