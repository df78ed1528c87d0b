"""Chooses how to split a matmul's work, from shapes alone, so that all replicas agree."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Iterator, NamedTuple, Tuple

import torch

from ..collectives.cuts import by_sizes, itemsize
from ..collectives.errors import ShardTypeError, ShardValueError, check_count
from ..collectives.pairs import HOST_COSTS, PAIRS, Collective, Costs
from ..layout.placements import Partial, Placement, Replicate, Shard, move
from .chunks import AXES, OUT, X, Y, count_chunks

REP, ROW, COL = Replicate(), Shard(-2), Shard(-1)
WORDS: dict[Placement, str] = {REP: "rep", ROW: "row", COL: "col"}
Layout = Tuple[Placement, ...]  # of X, Y and the output
LAYOUTS = {"".join(map(WORDS.__getitem__, triple)): triple for triple in itertools.product(WORDS, repeat=3)}

# The layouts in which each strategy uses X and Y and makes the output. Every replica works on all of one of
# them: it makes a term of the output, or uses a whole operand and so makes a term of that one's gradient.
STRATEGIES: dict[str, Layout] = {
    "row @ rep": (ROW, Partial(), ROW),
    "rep @ col": (Partial(), COL, COL),
    "col @ row": (COL, ROW, Partial()),
}
_SPLIT_DIM = {"row @ rep": "m", "rep @ col": "n", "col @ row": "k"}
_TENSORS = (("X", "mk"), ("Y", "kn"), ("out", "mn"))


class Step(NamedTuple):
    """One collective of a plan: its op as `record()` names it, on which tensor, and the bytes received."""

    op: str
    tensor: str
    bytes: int


@dataclass(frozen=True)
class MatmulPlan:
    """What `plan_matmul` chose. Bytes are per replica; backward ones are for both gradients."""

    name: str
    strategy: str
    forward: tuple[Step, ...]
    backward: tuple[Step, ...]
    largest_temporary_bytes: int
    _problem: str

    @property
    def forward_bytes(self) -> int:
        """The bytes that a replica receives in the forward pass."""
        return sum(step.bytes for step in self.forward)

    @property
    def backward_bytes(self) -> int:
        """The bytes that a replica receives in the backward pass."""
        return sum(step.bytes for step in self.backward)

    def __str__(self) -> str:
        lines = [f"{self.name}, {self._problem}: {self.strategy}"]
        for title, steps in (("forward", self.forward), ("backward", self.backward)):
            lines.append(f"  {title}: {_readable(sum(step.bytes for step in steps))} per replica")
            lines += [f"    {f'{step.op} {step.tensor}':<22}{_readable(step.bytes):>10}" for step in steps]
        return "\n".join([*lines, f"  largest temporary: {_readable(self.largest_temporary_bytes)}"])


def _readable(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"


def parse_layout(name: object) -> Layout:
    """The three layouts of a name such as "rowcolrow"."""
    if not isinstance(name, str) or name not in LAYOUTS:
        raise ShardValueError(
            f"unknown layout {name!r}; join three of 'rep', 'row' and 'col', for X, Y and the output, as in 'rowcolrow'"
        )
    return LAYOUTS[name]


def conversions(layout: Layout, strategy: str) -> Iterator[tuple[int, Collective, bool]]:
    """Each tensor that the strategy needs in another layout, its collective, and whether it needs all of it."""
    for role, (held, used) in enumerate(zip(layout, STRATEGIES.get(strategy, layout))):
        if held != used:
            yield role, move(used, held) if role == OUT else move(used, held).partner(), used.is_partial()


class Problem(NamedTuple):
    """A matmul's whole sizes, and what it runs on."""

    m: int
    k: int
    n: int
    replicas: int
    batch: int = 1
    itemsize: int = 1
    num_chunks: int = 1
    costs: Costs = HOST_COSTS

    def elements(self, role: int) -> int:
        """The size of X, Y or the output, unsplit."""
        return (self.batch * self.m * self.k, self.k * self.n, self.batch * self.m * self.n)[role]

    def pieces(self, role: int, held: Placement) -> list[tuple[int, int]]:
        """The sizes of the chunks in which that tensor is transferred, and how many have each."""
        if self.num_chunks == 1:  # which is all that choosing needs, and asks nothing of a compiled graph's symbols
            return [(self.elements(role), 1)]
        extent = self.m if role == OUT else self.k
        extent //= self.replicas if held.is_shard(AXES[role][role]) else 1  # each replica's part is cut
        count = count_chunks(extent, self.num_chunks)
        (length, longer), step = divmod(extent, count), self.elements(role) // max(extent, 1)
        return [(length * step, count - longer), *([((length + 1) * step, longer)] if longer and step else [])]


def cost(layout: Layout, strategy: str, problem: Problem) -> tuple[list[Step], list[Step], int]:
    """A strategy's forward steps, backward steps and largest temporary."""
    forward: list[Step] = []
    backward: list[Step] = []
    largest = 0
    for role, collective, transferred in conversions(layout, strategy):
        name, tensor, costs = collective.name, _TENSORS[role][0], problem.costs
        pieces = problem.pieces(role, layout[role]) if transferred else [(problem.elements(role), 1)]
        there, back = (
            problem.itemsize * sum(times * traffic(name, size, problem.replicas) for size, times in pieces)
            for traffic in (costs.forward, costs.backward)
        )
        forward += _steps(name, tensor, there)
        again = _steps(name, f"{tensor} again", there) if name in costs.repeated else []
        backward = again + _steps(PAIRS[name].partner, f"d{tensor}", back) + backward
        largest = max(largest, costs.temporary(name, pieces[-1][0], problem.replicas))
    return forward, backward, largest * problem.itemsize


def _steps(name: str, tensor: str, received: int) -> list[Step]:
    return [Step(PAIRS[name].op, tensor, received)] if PAIRS[name].op else []


def fitting_strategy(x: Placement, y: Placement) -> str | None:
    """The strategy whose operands are laid out like this already, if there is one."""
    name = f"{WORDS[x]} @ {WORDS[y]}"
    return name if name in STRATEGIES else None


def total_cost(layout: Layout, strategy: str, problem: Problem) -> tuple[int, int]:
    """What the planner minimises: bytes, and then the number of collectives."""
    forward, backward, _ = cost(layout, strategy, problem._replace(num_chunks=1))
    return sum(step.bytes for step in forward + backward), len(forward + backward)


@by_sizes
def choose(name: str, problem: Problem) -> str:
    """The strategy for the layout `name`."""
    layout, replicas = parse_layout(name), problem.replicas
    for (tensor, dims), held in zip(_TENSORS, layout):
        size = getattr(problem, dim := dims[held == COL])
        if held != REP and size % replicas:
            raise ShardValueError(
                f"{tensor} is '{WORDS[held]}', but {dim}={size} cannot be split equally over {replicas} replicas; "
                f"pad {dim} to {size + -size % replicas}, or use ShardTensor, which takes uneven shards"
            )
    if name == "repreprep":
        return "local"
    if name == "rowcolrow" and (problem.num_chunks > 1 or problem.costs.gathers_y):
        return "row @ rep"  # as Graphcore's add-on does, whose users chunk Y to bound memory
    possible = [s for s, dim in _SPLIT_DIM.items() if getattr(problem, dim) % replicas == 0]
    return fitting_strategy(layout[X], layout[Y]) or min(possible, key=lambda s: total_cost(layout, s, problem))


def plan_matmul(
    name: str,
    m: int,
    k: int,
    n: int,
    replicas: int,
    *,
    batch: int = 1,
    dtype: torch.dtype = torch.float32,
    num_chunks: int = 1,
    ipu: bool = False,
) -> MatmulPlan:
    """How `(batch, m, k) @ (k, n)`, in whole sizes, would run in the layout `name`. Needs no replicas.

    With `ipu`, the costs are those of the IPU's recipes.

    >>> print(ps.sharded.plan_matmul("repcolcol", 512, 1024, 4096, 8))
    repcolcol, (512, 1024) @ (1024, 4096) on 8 replicas: rep @ col
      forward: 0 B per replica
      backward: 3.5 MiB per replica
        all_reduce dX            3.5 MiB
      largest temporary: 2.0 MiB
    """
    parse_layout(name)
    if not isinstance(dtype, torch.dtype):
        raise ShardTypeError(f"dtype must be a torch dtype such as torch.float32, got {dtype!r}")
    m, k, n = check_count("m", m, 0), check_count("k", k, 0), check_count("n", n, 0)
    counts = check_count("replicas", replicas), check_count("batch", batch, 0)
    costs = HOST_COSTS
    if ipu:
        from ..collectives.ipu import COSTS as costs
    problem = Problem(m, k, n, *counts, itemsize(dtype), check_count("num_chunks", num_chunks), costs)
    strategy = choose(name, problem)
    forward, backward, largest = cost(LAYOUTS[name], strategy, problem)
    m, k, n, replicas, batch = problem[:5]
    text = f"{(m, k) if batch == 1 else (batch, m, k)} @ {(k, n)} on {replicas} replicas"
    return MatmulPlan(name, strategy, tuple(forward), tuple(backward), largest, text)
