"""Collectives inside a PopTorch trace, from stock PopART ops.

PopART differentiates the traced ops itself, so each recipe is a composition that has the wanted gradient.
The pieces, on flat tensors:

    gather   all-gather        backward: own slice
    own      own slice         backward: all-gather
    tile     n local copies    backward: local sum
    graft    one value, with its gradient sent to another tensor

Shapes are static, no tensor is written to, and nothing depends on the replica's rank.
"""

from __future__ import annotations

import os
import sys
import threading
from contextlib import contextmanager
from functools import lru_cache
from typing import Callable, Iterator, NamedTuple

import torch
from einops import rearrange, repeat
from torch import Tensor

from ..compat_poptorch import is_training, shares_inputs, steps_per_call, tracing_executor
from ..cuts import Cut, Shape, dtype_name, join_shape, split_shape
from ..errors import ShardTypeError, ShardValueError
from ..pairs import Collective
from ..windows import rows_read

_ADD, _MAX, _LOCAL = 0, 4, 8  # PopART's CollectiveOperator
# PopTorch narrows the 64-bit types itself.
_DTYPES = ("float32", "float16", "int32", "uint32", "float64", "int64")
_trace = threading.local()


class Grouping(NamedTuple):
    """PopART's replica grouping: of `replicas`, groups of `size` whose members are `stride` apart."""

    replicas: int
    stride: int
    size: int


@lru_cache(maxsize=None)
def grouping_of(partition: tuple[tuple[int, ...], ...]) -> Grouping:
    """The grouping whose groups are `partition`."""
    first, replicas = partition[0], sum(map(len, partition))
    size, stride = len(first), first[1] - first[0] if len(first) > 1 else 1
    if stride > 0 and replicas % (stride * size) == 0:
        starts = [r for r in range(replicas) if r // stride % size == 0]
        if sorted(partition) == [tuple(range(s, s + stride * size, stride)) for s in starts]:
            return Grouping(replicas, stride, size)
    raise ShardValueError(
        f"the groups {[list(g) for g in partition]} are no [N, stride, n] grouping, which the IPU needs: "
        "equal groups that cover all N replicas, with members ascending and one stride apart. "
        "Use an axis of Mesh.from_shape(...)."
    )


def stages(size: int) -> list[int]:
    """The group sizes over which a backward sum is staged: the prime factors, unless that is turned off."""
    if os.environ.get("POPTORCH_SHARD_IPU_STAGING") == "0":
        return [size] if size > 1 else []
    factors, factor = [], 2
    while size > 1:
        if size % factor:
            factor += 1
        else:
            factors.append(factor)
            size //= factor
    return factors


def graft(value: Tensor, proxy: Tensor) -> Tensor:
    """`value`, with its gradient sent to `proxy`. The bracket is exactly zero for finite numbers, so nothing rounds.

    An infinite element of `proxy` is added as it is, which leaves a sum that has it as a term unchanged.
    """
    own = proxy.detach()
    finite = torch.where(torch.isnan(own - own), torch.zeros_like(own), own)
    return value.detach() + (proxy - finite).to(value.dtype)


def is_differentiable(x: Tensor) -> bool:
    """Whether `x` may get a gradient. PopTorch settles that after tracing, whatever torch's flags say."""
    return x.is_floating_point() and is_training()


@contextmanager
def tied_to(live: Tensor | None) -> Iterator[None]:
    """Name an input or a weight, with which to keep PopTorch from folding collectives of constants to zeros."""
    _trace.live = None if live is None else live.detach().flatten()[:1]
    try:
        yield
    finally:
        _trace.live = None


def _tied(flat: Tensor, live: Tensor) -> Tensor:
    """`flat`, as no constant. Unlike adding 0 * live, appending an element and cutting it off lets no NaN through."""
    return torch.cat([flat, live.detach().flatten()[:1].to(flat.dtype)])[: len(flat)]


def _check_options(replicas: int) -> None:
    """Raise if the executor that is tracing would give collectives of this many replicas the wrong tensors."""
    options = getattr(tracing_executor(), "options", None)
    if options is None:
        return
    if replicas > 1 and options.replication_factor != replicas:
        raise ShardValueError(
            f"this collective is for {replicas} replicas, but the options' replicationFactor is "
            f"{options.replication_factor}; pass that number, or a group of ps.collectives.new_group"
        )
    if shares_inputs(options) and (steps := steps_per_call(options)) > 1:
        raise ShardValueError(
            f"with inputReplicaGrouping and {steps} steps in a call (gradientAccumulation x deviceIterations), "
            "PopTorch gives the replicas of a group different rows, so collectives would mix examples. Leave the "
            "grouping out and repeat each step's rows for each replica, as ps.training_model does"
        )


class Recipes:
    """The collectives of one grouping. `log(op, elements, members, itemsize)` hears of what moves forward."""

    def __init__(self, grouping: Grouping, log: Callable[[str, int, int, int], None]) -> None:
        self._grouping, self._n, self._log = grouping, grouping.size, log

    def run(self, collective: Collective, x: Tensor) -> Tensor:
        """Trace the collective's recipe."""
        if dtype_name(x.dtype) not in _DTYPES:
            raise ShardTypeError(
                f"PopART's collectives have no {x.dtype}; cast the tensor to float32, float16 or int32"
            )
        if x.device.type == "cpu":
            raise ShardValueError(
                "PopTorch turns a collective of a CPU tensor into zeros; make the tensor a model input, "
                "a parameter or a float buffer"
            )
        _check_options(self._grouping.replicas)
        out: Tensor = getattr(self, collective.name)(x, collective)
        return out if is_differentiable(x) else out.detach()

    # The stock ops.

    def _op(self, name: str, flat: Tensor, count: int, operator: int | None = None) -> Tensor:
        if self._n == 1 or not len(flat):
            return flat
        if not flat.requires_grad:
            live = getattr(_trace, "live", None)  # or else a random number, which PopTorch never folds either
            flat = _tied(flat, torch.rand(1, device=flat.device) if live is None else live)
        attributes: dict[str, object] = {} if operator is None else {"__collectiveOperator": operator}
        if self._n != self._grouping.replicas:  # left out, it means all replicas
            attributes["__collectiveReplicaGrouping"] = list(self._grouping)
        example = torch.zeros(count, dtype=flat.dtype, device=flat.device)
        outputs = sys.modules["poptorch"].custom_op(
            [flat], name, "ai.graphcore", 1, example_outputs=[example], attributes=attributes
        )
        out: Tensor = outputs[0]
        return out

    def _gather(self, flat: Tensor) -> Tensor:
        self._log("all_gather", self._n * len(flat), self._n, flat.element_size())
        return self._op("ReplicatedAllGather", flat, self._n * len(flat))

    def _own(self, flat: Tensor) -> Tensor:
        return self._op("ReplicatedReduceScatter", flat, len(flat) // self._n, _LOCAL)

    def _reduce(self, x: Tensor, operator: int) -> Tensor:
        self._log("all_reduce", x.numel(), self._n, x.element_size())
        return self._op("ReplicatedAllReduce", x.flatten(), x.numel(), operator).reshape(x.shape)

    def _sum_gradient(self, flat: Tensor) -> Tensor:
        return self._own(repeat(flat, "m -> (n m)", n=self._n)) if len(flat) else flat

    def _stages(self) -> Iterator[Recipes]:
        replicas, stride, size = self._grouping
        for factor in stages(size):
            yield Recipes(Grouping(replicas, stride, factor), self._log)
            stride *= factor

    # Between a tensor and its equal parts, flat and in member order.

    def _split(self, x: Tensor, cut: Cut | None) -> tuple[Tensor, Shape]:
        cut, shapes = split_shape(tuple(x.shape), _equal(cut), self._n)
        if cut.dim:
            x = x.reshape(x.shape[: cut.dim] + (self._n,) + shapes[0][cut.dim :]).movedim(cut.dim, 0)
        return x.flatten(), shapes[0]

    def _join(self, flat: Tensor, part: Shape, cut: Cut | None) -> Tensor:
        cut, _, whole = join_shape(tuple(part), _equal(cut), self._n, 0)
        return (flat.reshape(self._n, *part).movedim(0, cut.dim) if cut.dim else flat).reshape(whole)

    # One recipe for each row of the table of pairs.

    def all_gather(self, x: Tensor, call: Collective) -> Tensor:
        if not is_differentiable(x):
            return self.unshard(x, call)
        flat = x.flatten()
        for stage in self._stages():
            flat = stage._sum_gradient(stage._gather(flat))
        return self._join(flat, x.shape, call.join)

    def reduce_scatter(self, x: Tensor, call: Collective) -> Tensor:
        flat, part = self._split(x, call.split)
        count = len(flat) // self._n
        self._log("reduce_scatter", len(flat), self._n, x.element_size())
        # PopART refuses a gradient at this op's output, so that is always detached.
        total = self._op("ReplicatedReduceScatter", flat, count, _ADD).detach()
        return (graft(total, self._own(flat)) if is_differentiable(x) else total).reshape(part)

    def unshard(self, x: Tensor, call: Collective) -> Tensor:
        return self._join(self._gather(x.flatten()), x.shape, call.join)

    def slice(self, x: Tensor, call: Collective) -> Tensor:
        flat, part = self._split(x, call.split)
        return self._own(flat).reshape(part)

    def all_reduce(self, x: Tensor, _: Collective) -> Tensor:
        total = self._reduce(x, _ADD)
        return graft(total, x) if is_differentiable(x) else total

    def fan_out(self, x: Tensor, _: Collective) -> Tensor:
        if not is_differentiable(x):
            return x
        flat = x.flatten()
        for stage in self._stages():
            flat = stage._sum_gradient(flat)
        return flat.reshape(x.shape)

    def all_to_all(self, x: Tensor, call: Collective) -> Tensor:
        flat, part = self._split(x, call.split)
        if len(flat):
            pattern = "(sender receiver m) -> (receiver sender m)"
            flat = self._own(rearrange(self._gather(flat), pattern, sender=self._n, receiver=self._n))
        return self._join(flat, part, call.join)

    def shift(self, x: Tensor, call: Collective) -> Tensor:
        blocks, windows = _equal(call.join), _equal(call.split)
        if blocks.dim is None:
            return self._windows(x.unsqueeze(0), blocks, windows).squeeze(0)
        return self._windows(_rows_first(x, blocks), blocks, windows).transpose(0, blocks.dim)

    def halo(self, x: Tensor, call: Collective) -> Tensor:
        blocks, windows = _equal(call.join), _equal(call.split)
        assert blocks.dim is not None and windows.sizes is not None
        rows, leads = _rows_first(x, blocks), {own - start for own, start in zip(blocks.starts, windows.starts)}
        before = leads.pop()
        after = windows.sizes[0] - before - len(rows)
        if leads or min(before, after) < 0:  # the windows do not lie around the blocks
            return self._windows(rows, blocks, windows).transpose(0, blocks.dim)

        def side(offset: int, length: int) -> list[Tensor]:
            starts = tuple(own + offset for own in blocks.starts)
            cut = windows._replace(sizes=(length,) * self._n, starts=starts)
            return [self._windows(rows, blocks, cut)] if length else []

        return torch.cat([*side(-before, before), rows, *side(len(rows), after)]).transpose(0, blocks.dim)

    def _windows(self, rows: Tensor, blocks: Cut, windows: Cut) -> Tensor:
        """Gather the rows that any member reads, lay out every member's window from them, and keep one's own."""
        assert windows.sizes is not None
        members, length, rest = range(self._n), windows.sizes[0], rows.shape[1:]
        reads = [(r, h, piece) for r in members for h in members for piece in rows_read(blocks, windows, h, r)]
        if not reads or not rows.numel():
            return torch.zeros(length, *rest, dtype=rows.dtype, device=rows.device)
        low = min(piece.in_block for *_, piece in reads)
        high = max(piece.in_block + piece.length for *_, piece in reads)
        gathered = self._gather(rows[low:high].flatten()).reshape(self._n * (high - low), *rest)
        laid, end = [], 0
        for at, holder, piece in sorted((r * length + piece.in_window, h, piece) for r, h, piece in reads):
            first = holder * (high - low) + piece.in_block - low
            laid += [*_zero_rows(at - end, rows), gathered[first : first + piece.length]]
            end = at + piece.length
        return self._own(torch.cat([*laid, *_zero_rows(self._n * length - end, rows)]).flatten()).reshape(length, *rest)

    def broadcast(self, x: Tensor, call: Collective) -> Tensor:
        # The gather's backward gives each replica its own row of the gradient: zeros, except on `src`.
        return self.unshard(x, Collective("unshard", join=Cut()))[call.src]

    def to_partial(self, x: Tensor, call: Collective) -> Tensor:
        kept = torch.where(self.index(x, call) == (call.src or 0), x, torch.zeros_like(x))
        return graft(kept, x) if is_differentiable(x) else kept

    def pad(self, x: Tensor, call: Collective) -> Tensor:
        return self.to_partial(self.unshard(x, call), Collective("to_partial", src=0))  # padding needs the rank

    def maximum(self, x: Tensor, _: Collective) -> Tensor:
        return self._reduce(x.detach(), _MAX).detach()

    def index(self, x: Tensor, _: Collective) -> Tensor:
        if not x.numel():
            raise ShardValueError("on the IPU, replica_index needs a tensor with an element; pass a weight")
        numbers = torch.arange(self._n, dtype=torch.float32, device=x.device)
        return self._own(_tied(numbers, x)).to(torch.int32).reshape(())


def _rows_first(x: Tensor, blocks: Cut) -> Tensor:
    assert blocks.dim is not None and blocks.sizes is not None
    if x.shape[blocks.dim] != blocks.sizes[0]:
        raise ShardValueError(
            f"sizes={blocks.sizes} do not fit a tensor of shape {tuple(x.shape)} along dim {blocks.dim}; leave them out"
        )
    return x.transpose(0, blocks.dim)


def _zero_rows(count: int, like: Tensor) -> list[Tensor]:
    return [torch.zeros(count, *like.shape[1:], dtype=like.dtype, device=like.device)] if count else []


def _equal(cut: Cut | None) -> Cut:
    assert cut is not None
    if cut.sizes is not None and len(set(cut.sizes)) > 1:
        raise ShardValueError(
            f"sizes={cut.sizes} are uneven, but all IPU replicas run one program with one set of shapes; "
            f"pad every shard to {max(cut.sizes)} and mask the padding, as the ps.nn layers do"
        )
    return cut
