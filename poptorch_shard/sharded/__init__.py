"""The 27 matmuls `{in1}{in2}{out}_sharded_matmul`, and their planner.

Each of X, Y and the output is `rep` (replicated), `row` (dim -2 split) or `col` (dim -1 split).
"""

from .matmul import named as _named
from .matmul import sharded_matmul
from .planner import plan_matmul

repreprep_sharded_matmul = _named("repreprep")
repreprow_sharded_matmul = _named("repreprow")
reprepcol_sharded_matmul = _named("reprepcol")
reprowrep_sharded_matmul = _named("reprowrep")
reprowrow_sharded_matmul = _named("reprowrow")
reprowcol_sharded_matmul = _named("reprowcol")
repcolrep_sharded_matmul = _named("repcolrep")
repcolrow_sharded_matmul = _named("repcolrow")
repcolcol_sharded_matmul = _named("repcolcol")
rowreprep_sharded_matmul = _named("rowreprep")
rowreprow_sharded_matmul = _named("rowreprow")
rowrepcol_sharded_matmul = _named("rowrepcol")
rowrowrep_sharded_matmul = _named("rowrowrep")
rowrowrow_sharded_matmul = _named("rowrowrow")
rowrowcol_sharded_matmul = _named("rowrowcol")
rowcolrep_sharded_matmul = _named("rowcolrep")
rowcolrow_sharded_matmul = _named("rowcolrow")
rowcolcol_sharded_matmul = _named("rowcolcol")
colreprep_sharded_matmul = _named("colreprep")
colreprow_sharded_matmul = _named("colreprow")
colrepcol_sharded_matmul = _named("colrepcol")
colrowrep_sharded_matmul = _named("colrowrep")
colrowrow_sharded_matmul = _named("colrowrow")
colrowcol_sharded_matmul = _named("colrowcol")
colcolrep_sharded_matmul = _named("colcolrep")
colcolrow_sharded_matmul = _named("colcolrow")
colcolcol_sharded_matmul = _named("colcolcol")

__all__ = [
    "colcolcol_sharded_matmul",
    "colcolrep_sharded_matmul",
    "colcolrow_sharded_matmul",
    "colrepcol_sharded_matmul",
    "colreprep_sharded_matmul",
    "colreprow_sharded_matmul",
    "colrowcol_sharded_matmul",
    "colrowrep_sharded_matmul",
    "colrowrow_sharded_matmul",
    "plan_matmul",
    "repcolcol_sharded_matmul",
    "repcolrep_sharded_matmul",
    "repcolrow_sharded_matmul",
    "reprepcol_sharded_matmul",
    "repreprep_sharded_matmul",
    "repreprow_sharded_matmul",
    "reprowcol_sharded_matmul",
    "reprowrep_sharded_matmul",
    "reprowrow_sharded_matmul",
    "rowcolcol_sharded_matmul",
    "rowcolrep_sharded_matmul",
    "rowcolrow_sharded_matmul",
    "rowrepcol_sharded_matmul",
    "rowreprep_sharded_matmul",
    "rowreprow_sharded_matmul",
    "rowrowcol_sharded_matmul",
    "rowrowrep_sharded_matmul",
    "rowrowrow_sharded_matmul",
    "sharded_matmul",
]
