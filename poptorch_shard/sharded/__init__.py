"""The 27 matmuls `{in1}{in2}{out}_sharded_matmul`, and their planner.

Each of X, Y and the output is `rep` (replicated), `row` (dim -2 split) or `col` (dim -1 split).
"""

from .matmul import named as _named
from .matmul import sharded_matmul as sharded_matmul
from .planner import plan_matmul as plan_matmul

repreprep_sharded_matmul, repreprow_sharded_matmul, reprepcol_sharded_matmul = _named("reprep")
reprowrep_sharded_matmul, reprowrow_sharded_matmul, reprowcol_sharded_matmul = _named("reprow")
repcolrep_sharded_matmul, repcolrow_sharded_matmul, repcolcol_sharded_matmul = _named("repcol")
rowreprep_sharded_matmul, rowreprow_sharded_matmul, rowrepcol_sharded_matmul = _named("rowrep")
rowrowrep_sharded_matmul, rowrowrow_sharded_matmul, rowrowcol_sharded_matmul = _named("rowrow")
rowcolrep_sharded_matmul, rowcolrow_sharded_matmul, rowcolcol_sharded_matmul = _named("rowcol")
colreprep_sharded_matmul, colreprow_sharded_matmul, colrepcol_sharded_matmul = _named("colrep")
colrowrep_sharded_matmul, colrowrow_sharded_matmul, colrowcol_sharded_matmul = _named("colrow")
colcolrep_sharded_matmul, colcolrow_sharded_matmul, colcolcol_sharded_matmul = _named("colcol")

__all__ = sorted(name for name in dir() if name.endswith("_matmul"))
