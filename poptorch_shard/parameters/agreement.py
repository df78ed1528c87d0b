"""Compares what replicas must agree on: the parameters that they share, and their gradients.

One small exchange of checksums settles the usual case. Tensors whose bits differ are compared by value. Some of
CUDA's kernels add in any order, so after a difference of rounding all take the first replica's. A larger one raises.
"""

from __future__ import annotations

import zlib
from typing import Any, Callable, Container, Iterable, Iterator, Mapping, NamedTuple, Sequence, TypeVar

import torch
from torch import Tensor, nn

from ..collectives.cuts import WIDER, host_bytes
from ..collectives.errors import ReplicaMismatchError
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..collectives.pairs import MAXIMUM, Collective
from ..layout.mesh import Mesh, is_running
from . import fsdp
from .holding import holding_of
from .record import record_of
from .split import SplitTensor, dense_of

T = TypeVar("T")
FIRST_CALLS, THEN_EVERY = 3, 100  # for the checks that read more than gradients
BUCKET_BYTES = 16 << 20
_SMALL, _SAMPLE = 1 << 16, 1021  # elements: up to which a checksum takes all in order, and else about how many
_INTS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# What counts as rounding: this much of a tensor's norm, plus this much of the largest one's, for a gradient that is
# nothing but rounding, such as a key bias's. A GPU may have worked in 16 bits, whatever the dtype is.
_COARSE, _FINE = (2e-2, 1e-4), (1e-4, 1e-6)

_TENSOR_CAUSES = (
    "Usual causes: it is used between a column and a row layer, and needs ps.nn.sum_gradients; the replicas of a "
    "tensor group got different batches or labels; dropout in a side branch needs ps.nn.shared_random(); the replicas "
    "started from different weights; or it is a shard of your own, which needs ps.nn.shard_parameter"
)
_DATA_CAUSES = (
    "Call ps.reduce_gradients(model) between backward and the optimizer's step; with ps.hf.Accelerator, use "
    "accelerator.backward(loss) in place of loss.backward(). If these replicas are meant to train "
    'apart, give their mesh axis another name than "data"'
)
_WEIGHT_CAUSES = (
    "Give all replicas the same learning rate and other optimizer settings. Initialise or load it before "
    "ps.parallelize, or after the same torch.manual_seed on all. If it is a shard of your own, say so with "
    "ps.nn.shard_parameter"
)
_FROZEN = "Freeze the same parameters on all replicas, and give their optimizers the same ones"


class _Facts(NamedTuple):
    """What a replica tells of a tensor."""

    is_missing: bool
    trains: bool
    numel: int | None  # None unless the replicas share it
    checksum: int | None  # last, since all before it must be equal whatever the rounding


class _Difference(NamedTuple):
    """A tensor that on the replica `rank` is not as on the first one of its line."""

    name: str
    rank: int
    is_in_values: bool  # else in whether it is there, whether it trains, or its size
    example: str = ""


class Shared(NamedTuple):
    """Parameters by name, and the lines of replicas along which they are compared."""

    parameters: Mapping[str, Tensor]
    tensor_lines: Sequence[Mesh]  # which share all but the split parameters
    copy_lines: Sequence[Mesh] = ()  # which share the shards too

    @classmethod
    def of(cls, model: nn.Module, *copy_lines: Mesh | None) -> Shared:
        """Those of a model."""
        return cls(dict(model.named_parameters()), record_of(model).axes, list(filter(None, copy_lines)))

    @property
    def lines(self) -> list[Mesh]:
        """Those of both kinds."""
        return [*self.tensor_lines, *self.copy_lines]

    def compare_gradients(self) -> None:
        """Make equal what differs by rounding. Raise on all replicas for anything more."""

        def explain(name: str, who: str, line: Mesh, is_in_values: bool) -> str:
            if not is_in_values:
                return f"{name} has a gradient on only one of {who}. {_FROZEN}, and run the same code on all"
            causes = _DATA_CAUSES if line in self.copy_lines else _TENSOR_CAUSES
            return f"the gradient of {name} differs between {who}, which share that parameter. {causes}"

        gradients = {name: local_gradient(p) for name, p in self.parameters.items()}
        self._compare(gradients, (), explain, is_exact=False, expects_rounding=self.tensor_lines)

    def compare_weights(self, trained: Container[Tensor], is_exact: bool) -> None:
        """The same for the parameters themselves, and for whether they train."""

        def explain(name: str, who: str, _: Mesh, is_in_values: bool) -> str:
            if not is_in_values:
                return f"{name} trains on only one of {who}, or has another shape. {_FROZEN}"
            return f"{name} is replicated, but differs between {who}. {_WEIGHT_CAUSES}"

        weights = {n: None if nn.parameter.is_lazy(p) else fsdp.local_part(p) for n, p in self.parameters.items()}
        training = {name for name, p in self.parameters.items() if p.requires_grad and p in trained}
        self._compare(weights, training, explain, is_exact)

    @torch.no_grad()
    def _compare(
        self,
        values: dict[str, Any],
        training: Container[str],
        explain: Callable[..., str],
        is_exact: bool,
        expects_rounding: Container[Mesh] = (),
    ) -> None:
        """Along the lines that `expects_rounding`, a GPU's tensors get no checksums, which would mean another wait."""
        lines = [line for line in self.lines if line.size() > 1 and is_running(line)]
        problem = None
        for line in lines:
            shared = {n: x for n, x in values.items() if x is not None and _is_shared(self.parameters[n], line)}
            sums = _checksums({n: x for n, x in shared.items() if x.is_cpu or line not in expects_rounding})
            mine = [
                _Facts(x is None, n in training, x.numel() if n in shared else None, sums.get(n))
                for n, x in values.items()
            ]
            if found := _first_difference(resolve(line), values, mine, is_exact):
                who = f"replicas {line.ranks[0]} and {found.rank}"
                problem = problem or explain(found.name, who, line, found.is_in_values) + found.example
        raise_on_all(problem, lines)


def raise_on_all(problem: str | None, lines: Sequence[Mesh]) -> None:
    """Raise what any line of replicas has found, on those of the other lines too."""
    for line in lines if len(lines) > 1 else ():
        problem = next(filter(None, resolve(line).exchange(problem)), None)
    if problem is not None:
        raise ReplicaMismatchError(problem)


def _is_shared(parameter: Tensor, line: Mesh) -> bool:
    holding = holding_of(parameter)
    is_split = holding is not None and set(holding.spec.mesh.ranks) == set(line.ranks)
    return not is_split and not fsdp.is_spread_over(parameter, line.ranks)


def local_gradient(parameter: Tensor) -> Any:
    """The numbers of the gradient that this replica holds, in their own memory, or None."""
    grad = None if nn.parameter.is_lazy(parameter) else parameter.grad
    if grad is not None and grad.is_sparse:
        parameter.grad = grad = grad.coalesce()
        return grad.values()
    if grad is not None and holding_of(parameter) is None and isinstance(grad, SplitTensor):
        parameter.grad = grad = dense_of(grad)  # it came from an elementwise operation with a split weight
    return None if grad is None else fsdp.local_part(grad)


def _checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    """Of a large tensor's bits, these take the sum, the largest and a sample. A GPU is waited for once.

    The sum, which is the same in any order, notices one changed element. The others notice a factor or another order.
    """
    sums, pending = {}, {}
    for name, x in tensors.items():
        if x.is_meta or x.layout is not torch.strided or not x.numel():
            sums[name] = 0
        elif x.is_cpu and x.numel() <= _SMALL:
            sums[name] = zlib.crc32(host_bytes(x))
        else:
            real = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.detach()
            bits = real.view(_INTS[real.element_size()]).flatten()
            totals = torch.stack([bits.sum(dtype=bits.dtype), bits.amax()])
            pending[name] = torch.cat([totals, bits[:: len(bits) // _SAMPLE | 1]]).long()
    if pending:
        device = next(iter(pending.values())).device
        joined = torch.cat([each.to(device) for each in pending.values()]).cpu()
        sums.update(zip(pending, map(zlib.crc32, map(host_bytes, joined.split(list(map(len, pending.values())))))))
    return sums


def _first_difference(
    group: ActiveGroup, values: dict[str, Any], mine: list[_Facts], is_exact: bool
) -> _Difference | None:
    """Compares one checksum of all facts, then the facts, and last the values of the tensors that are still unsure."""
    names, tensors = list(values), list(values.values())
    unsure = {i: group.ranks[-1] for i, facts in enumerate(mine) if facts.numel and facts.checksum is None}
    if len(set(group.exchange(zlib.crc32(repr(mine).encode())))) > 1:
        (names, first), *others = group.exchange([names, mine])
        for rank, (their_names, theirs) in zip(group.ranks[1:], others):
            for index in range(max(len(first), len(theirs))):
                if index >= min(len(first), len(theirs)) or first[index][:-1] != theirs[index][:-1]:
                    return _Difference((names if index < len(names) else their_names)[index], rank, is_in_values=False)
                if first[index] != theirs[index]:
                    unsure.setdefault(index, rank)
    faults = sorted(unsure)
    if faults and not is_exact:
        faults = _take_first_if_close(group, {i: tensors[i] for i, facts in enumerate(mine) if facts.numel}, faults)
    return _with_example(group, names[faults[0]], tensors[faults[0]], unsure[faults[0]]) if faults else None


def _with_example(group: ActiveGroup, name: str, x: Tensor, suspect: int) -> _Difference:
    """Shows one of the first few values, if any of those differs."""
    told = group.exchange(list(map(repr, x.flatten()[:16].tolist())))
    for rank, theirs in zip(group.ranks, told):
        for first, other in zip(told[0], theirs):
            if first != other:
                return _Difference(name, rank, True, f". One value is {first} and {other}")
    return _Difference(name, suspect, True)


def _take_first_if_close(group: ActiveGroup, tensors: dict[int, Tensor], unsure: list[int]) -> list[int]:
    """Give those of the `unsure` tensors that differ only by rounding the first replica's bits. Returns the others."""
    device = tensors[unsure[0]].device
    largest = torch.stack([_norm(x).to(device) for x in tensors.values()]).nan_to_num(0, 0).max()
    verdicts: dict[int, Tensor] = {}
    for bucket in buckets((index, tensors[index], tensors[index].numel()) for index in unsure):
        own = [tensors[index] for index in bucket]
        sizes = [x.numel() for x in own]
        flat = torch.cat([x.flatten() for x in own], out=own[0].new_empty(sum(sizes)))  # which keeps autocast away
        flat = group.move(Collective("broadcast", src=0), flat)
        firsts = [first.view(x.shape) for first, x in zip(flat.split_with_sizes(sizes), own)]
        gaps, mine, theirs = (
            torch.stack(list(map(_norm, each))) for each in (map(torch.sub, own, firsts), own, firsts)
        )
        of_its_own, of_the_largest = _FINE if flat.is_cpu and flat.dtype not in WIDER else _COARSE
        is_close = gaps <= of_its_own * theirs + of_the_largest * largest.to(flat.device)
        is_close |= ~mine.isfinite() & ~theirs.isfinite()  # an overflow, which is for a scaler to deal with
        are_faults = group.move(MAXIMUM, (~is_close).float()) > 0
        for x, first, is_fault in zip(own, firsts, are_faults):
            x.copy_(torch.where(is_fault, x, first))
        verdicts.update(zip(bucket, are_faults.to(device)))
    faults = torch.stack([*verdicts.values()])
    return [] if (~faults).all() else sorted(index for index, is_fault in zip(verdicts, faults.tolist()) if is_fault)


def _norm(x: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dtype=WIDER.get(x.dtype))
    return norm.float()


def buckets(items: Iterable[tuple[T, Tensor, int]], most_bytes: int | None = None) -> Iterator[list[T]]:
    """Groups keys, each given with its tensor and a count of elements, so that a group can move as one tensor."""
    filling: dict[object, tuple[list[T], int]] = {}
    for key, x, count in items:
        kind, size = (x.dtype, x.device), count * x.element_size()
        bucket, filled = filling.get(kind, ([], 0))
        if bucket and filled + size > min(most_bytes or BUCKET_BYTES, BUCKET_BYTES):
            yield bucket
            bucket, filled = [], 0
        bucket.append(key)
        filling[kind] = bucket, filled + size
    yield from (bucket for bucket, _ in filling.values())
