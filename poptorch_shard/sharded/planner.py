"""Chooses how to split a matmul's work, from shapes alone, so that all replicas agree."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import lru_cache
from typing import Iterator, NamedTuple

import torch

from ..collectives.backends.transfer import itemsize
from ..collectives.errors import ShardTypeError, ShardValueError, check_count
from ..collectives.pairs import PAIRS
from .chunks import AXES, OUT, X, Y, count_chunks

DIMS = {"row": -2, "col": -1}
LAYOUTS = {"".join(triple): triple for triple in itertools.product(("rep", "row", "col"), repeat=3)}

# The layouts in which each strategy uses X and Y and makes the output. "all" is the whole tensor: an operand
# that enters work that differs between replicas, or one replica's term of the output.
STRATEGIES = {
    "row @ rep": ("row", "all", "row"),
    "rep @ col": ("all", "col", "col"),
    "col @ row": ("col", "row", "all"),
}
_SPLIT_DIM = {"row @ rep": "m", "rep @ col": "n", "col @ row": "k"}
_TENSORS = (("X", "mk"), ("Y", "kn"), ("out", "mn"))
_WIRE_NAMES = {"unshard": "all_gather"}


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


def parse_layout(name: object) -> tuple[str, ...]:
    """The three layouts of a name such as "rowcolrow"."""
    if not isinstance(name, str) or name not in LAYOUTS:
        raise ShardValueError(
            f"unknown layout {name!r}; join three of 'rep', 'row' and 'col', for X, Y and the output, as in 'rowcolrow'"
        )
    return LAYOUTS[name]


def conversion(role: int, held: str, used: str) -> str | None:
    """The collective between the layout in which the caller has a tensor and that of the strategy."""
    if held == used:
        return None
    if used == "all":
        names = ("fan_out", "all_reduce") if held == "rep" else ("all_gather", "reduce_scatter")
    else:
        names = ("slice", "unshard") if held == "rep" else ("all_to_all", "all_to_all")
    return names[role == OUT]


class Problem(NamedTuple):
    """A matmul's whole sizes, and what it runs on."""

    m: int
    k: int
    n: int
    replicas: int
    batch: int = 1
    itemsize: int = 1
    num_chunks: int = 1
    ipu: bool = False

    def elements(self, role: int) -> int:
        """The size of X, Y or the output, unsplit."""
        return (self.batch * self.m * self.k, self.k * self.n, self.batch * self.m * self.n)[role]

    def pieces(self, role: int, held: str) -> dict[int, int]:
        """The sizes of the chunks in which that tensor is transferred, and how many have each."""
        extent = self.m if role == OUT else self.k
        extent //= self.replicas if DIMS.get(held) == AXES[role][role] else 1  # each replica's part is cut
        count = count_chunks(extent, self.num_chunks)
        (length, longer), step = divmod(extent, count), self.elements(role) // max(extent, 1)
        return {length * step: count - longer, **({(length + 1) * step: longer} if longer and step else {})}

    def traffic(self, name: str, whole: int) -> tuple[int, int]:
        """The elements that a replica receives for a collective, and for its backward."""
        n = self.replicas
        if self.ipu:
            from ..collectives.backends.ipu import traffic

            return traffic(name, whole, n)
        shares = {"all_gather": n, "unshard": n, "reduce_scatter": n, "all_reduce": 2 * n, "all_to_all": 1}
        forward, backward = (shares.get(op, 0) * (n - 1) * whole // n**2 for op in (name, PAIRS[name].partner))
        return forward, backward


def cost(layout: tuple[str, ...], strategy: str, problem: Problem) -> tuple[list[Step], list[Step], int]:
    """A strategy's forward steps, backward steps and largest temporary."""
    forward: list[Step] = []
    backward: list[Step] = []
    largest = 0
    for role, (held, used) in enumerate(zip(layout, STRATEGIES.get(strategy, layout))):
        name, tensor = conversion(role, held, used), _TENSORS[role][0]
        if name is None:
            continue
        pieces = problem.pieces(role, held) if used == "all" else {problem.elements(role): 1}
        there, back = (
            problem.itemsize * sum(times * problem.traffic(name, size)[way] for size, times in pieces.items())
            for way in (0, 1)
        )
        forward += _steps(name, tensor, there)
        steps = _steps(PAIRS[name].partner, f"d{tensor}", back)
        if name == "all_gather" and not problem.ipu:  # only the shard is saved
            steps = _steps(name, f"{tensor} again", there) + steps
        backward = steps + backward
        largest = max(largest, _temporary(name, max(pieces), problem))
    return forward, backward, largest * problem.itemsize


def _steps(name: str, tensor: str, received: int) -> list[Step]:
    return [] if name in ("slice", "fan_out") else [Step(_WIRE_NAMES.get(name, name), tensor, received)]


def _temporary(name: str, whole: int, problem: Problem) -> int:
    if problem.ipu:
        from ..collectives.backends.ipu import stages

        return whole * max(stages(problem.replicas), default=1) if name in ("all_gather", "fan_out") else whole
    return whole // problem.replicas if name in ("slice", "unshard", "all_to_all") else whole


def fitting_strategy(x: str, y: str) -> str | None:
    """The strategy whose operands are laid out like this already, if there is one."""
    name = f"{x} @ {y}"
    return name if name in STRATEGIES else None


def total_cost(layout: tuple[str, ...], strategy: str, problem: Problem) -> tuple[int, int]:
    """What the planner minimises: bytes, and then the number of collectives."""
    forward, backward, _ = cost(layout, strategy, problem._replace(num_chunks=1))
    return sum(step.bytes for step in forward + backward), len(forward + backward)


def _split_dims(layout: tuple[str, ...]) -> Iterator[tuple[str, str, str]]:
    for (tensor, dims), held in zip(_TENSORS, layout):
        if held != "rep":
            yield tensor, held, dims[DIMS[held]]


@lru_cache(maxsize=4096)
def choose(name: str, problem: Problem) -> str:
    """The strategy for the layout `name`."""
    layout, replicas = parse_layout(name), problem.replicas
    for tensor, held, dim in _split_dims(layout):
        size = getattr(problem, dim)
        if size % replicas:
            raise ShardValueError(
                f"{tensor} is '{held}', but {dim}={size} cannot be split equally over {replicas} replicas; "
                f"pad {dim} to {size + -size % replicas}, or use ShardTensor, which takes uneven shards"
            )
    if name == "repreprep":
        return "local"
    if name == "rowcolrow" and (problem.num_chunks > 1 or problem.ipu):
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
    return _plan(name, Problem(m, k, n, *counts, itemsize(dtype), check_count("num_chunks", num_chunks), ipu))


@lru_cache(maxsize=256)
def _plan(name: str, problem: Problem) -> MatmulPlan:
    strategy = choose(name, problem)
    forward, backward, largest = cost(LAYOUTS[name], strategy, problem)
    m, k, n, replicas, batch = problem[:5]
    text = f"{(m, k) if batch == 1 else (batch, m, k)} @ {(k, n)} on {replicas} replicas"
    return MatmulPlan(name, strategy, tuple(forward), tuple(backward), largest, text)
