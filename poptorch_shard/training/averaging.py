"""Adds up the gradients along a data or context axis, each times its share, in buckets."""

from __future__ import annotations

import math
import zlib
from collections import deque
from contextlib import ExitStack, contextmanager
from typing import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from ..collectives.cuts import WIDER, Cut
from ..collectives.errors import ReplicaMismatchError, name_replicas
from ..collectives.functions import apply
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE, Collective
from ..layout.mesh import Mesh
from ..parameters import fsdp
from ..parameters.agreement import buckets, local_gradient
from ..parameters.holding import holding_of
from ..parameters.split import with_shard

# The first bucket waits for its gradients, and the last for the end of backward. With many, both are a small part.
BUCKETS_IN_BACKWARD, LEAST_BUCKET_BYTES = 16, 256 << 10
BUCKETS_IN_FLIGHT = 6


@torch.no_grad()
def rescale(parameters: Iterable[Tensor], factor: float) -> None:
    """Multiply the gradients."""
    for parameter in () if math.isclose(factor, 1, rel_tol=1e-15) else parameters:
        if parameter.grad is not None:
            fsdp.local_part(parameter.grad).mul_(factor)


def average(model: nn.Module, data: Mesh, share: float) -> None:
    """Add up each member's gradients times its `share`. One that only others have counts as 0."""
    Average(model, data).finish(share)


class Average:
    """One step's sum over the data axis, which may begin while the last backward pass runs.

    All members then start the same buckets in the same order, each as soon as its gradients are there, and the rest
    when the pass ends. A bucket takes its gradients away from their parameters. So whatever a parameter has
    afterwards came late or is sparse, and `finish` sums that as it would without an early start.
    """

    def __init__(self, model: nn.Module, data: Mesh) -> None:
        self._model, self._group = model, resolve(data)
        self._named: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.digest = zlib.crc32(" ".join(self._named).encode())
        self._in_flight: deque[Callable[[], None]] = deque()
        self._sums: dict[Tensor, Tensor] = {}
        self._taken: set[Tensor] = set()  # the parameters whose own gradient has gone into a sum

    def check(self, digests: Iterable[int]) -> None:
        """Raise unless all members, whose `digests` these are, train the same parameters."""
        if len(set(digests)) > 1:
            trained = list(map(set, self._group.exchange(list(self._named))))
            odd = min(set.union(*trained) - set.intersection(*trained), default="the same parameters in another order")
            raise ReplicaMismatchError(
                f"{odd} trains on only some of {name_replicas(self._group.ranks)}; "
                "freeze the same parameters on all data replicas"
            )

    @contextmanager
    def during_backward(self, share: float) -> Iterator[None]:
        """Around the last backward pass, or around nothing on a member that has none. All must have passed `check`."""
        tables = (module for module in self._model.modules() if isinstance(module, (nn.Embedding, nn.EmbeddingBag)))
        sparse = {table.weight for table in tables if table.sparse}
        parameters = [p for p in reversed(self._named.values()) if p not in sparse]
        overlaps = any(self._group.can_overlap(parameter) for parameter in parameters[:1])
        waiting, ready = deque(_buckets(parameters, BUCKETS_IN_BACKWARD if overlaps else 1)), set()

        def arrived(parameter: Tensor) -> None:
            ready.add(parameter)
            while waiting and waiting[0][-1] in ready and ready.issuperset(waiting[0]):
                self._start(waiting.popleft(), share)

        with ExitStack() as hooks:
            for parameter in parameters if hasattr(Tensor, "register_post_accumulate_grad_hook") else ():  # from 2.1
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(arrived))
            yield
        while waiting:
            self._start(waiting.popleft(), share)

    def finish(self, share: float) -> None:
        """Sum all that is left, and give the parameters their gradients."""
        self._wait()
        group, parameters = self._group, list(self._named.values())
        early, self._sums = self._sums, {}
        untaken = [i for i, p in enumerate(parameters) if p in early and p not in self._taken]
        # Those that have a gradient, or those that lack one: whichever are expected to be few.
        listed = [i for i, p in enumerate(parameters) if (p.grad is None) != bool(early)]
        sparse = [i for i, p in enumerate(parameters) if p.grad is not None and p.grad.is_sparse]
        told = group.exchange([self.digest, untaken, listed, sparse])
        self.check(digest for digest, *_ in told)
        held = [set(few) if early else set(range(len(parameters))) - set(few) for _, _, few, _ in told]
        dense = set.union(*(own - set(theirs[3]) for own, theirs in zip(held, told)))
        for index in sorted(set.union(*held)):
            parameter = parameters[index]
            if fsdp.is_spread_over(parameter, group.ranks):  # it holds its part of the plain mean
                rescale([parameter], share * group.size)
                dense.discard(index)
            elif fsdp.is_fully_sharded(parameter):  # over another axis
                _sum_local_parts(parameter, share, group)
                dense.discard(index)
            elif index not in dense:
                own = parameter.grad * share if share and parameter.grad is not None else None
                parameter.grad = _sum_sparse(parameter, own, group)
            elif parameter.grad is not None:
                parameter.grad = parameter.grad.to_dense()
        for bucket in _buckets([parameters[index] for index in sorted(dense)]):
            self._start(bucket, share)
        self._wait()
        for index in set.intersection(*(set(untaken) for _, untaken, _, _ in told)):
            del early[parameters[index]]  # a sum of zeros, where one device would have no gradient
        for sums in (self._sums, early):
            for parameter, total in sums.items():
                parameter.grad = total if parameter.grad is None else total.add_(parameter.grad)

    @torch.no_grad()
    def _start(self, bucket: list[Tensor], share: float) -> None:
        """Move the bucket's gradients into one tensor, and begin its sum in place. The results are views of it."""
        shards = [fsdp.local_part(parameter) for parameter in bucket]
        dtype, sizes = bucket[0].dtype, [shard.numel() for shard in shards]
        # Narrow floats round at each step, so equal shares cost them one division. float16's sum could overflow.
        divisor = self._group.size if dtype in WIDER else 1
        flat = shards[0].new_empty(sum(sizes), dtype=torch.float32 if dtype == torch.float16 else dtype)
        places = [place.view(shard.shape) for shard, place in zip(shards, flat.split(sizes))]
        for parameter, place in zip(bucket, places):
            grad = None if parameter.grad is None or parameter.grad.is_sparse else local_gradient(parameter)
            if grad is not None:
                self._taken.add(parameter)
                parameter.grad = None
            if grad is None or not share:  # it may be NaN, if this replica's loss counted nothing
                place.zero_()
            else:
                torch.mul(grad.to(flat.dtype), share * divisor, out=place)
        sums = [self._group.start(ALL_REDUCE, piece, is_spare=True) for piece in self._group.pieces_to_sum(flat)]

        def finish() -> None:
            while sums:
                sums.pop(0)()
            if divisor > 1:
                flat.div_(divisor)
            for parameter, shard, place in zip(bucket, shards, places):
                own = place if shard.is_contiguous() and flat.dtype == dtype else torch.empty_like(shard).copy_(place)
                self._sums[parameter] = with_shard(parameter, own)

        self._in_flight.append(finish)
        # Backward may run ahead of the link. With no overlap, finish this bucket while it is in the cache.
        self._wait(leaving=BUCKETS_IN_FLIGHT if self._group.can_overlap(flat) else 0)

    @torch.no_grad()
    def _wait(self, leaving: int = 0) -> None:
        while len(self._in_flight) > leaving:
            self._in_flight.popleft()()


@torch.no_grad()
def _sum_local_parts(parameter: Tensor, share: float, group: ActiveGroup) -> None:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    own = fsdp.local_part(parameter.grad)
    term = own.to(WIDER.get(own.dtype, own.dtype))
    own.copy_(apply(ALL_REDUCE, term * share if share else torch.zeros_like(term), group))


def _sum_sparse(parameter: Tensor, grad: Tensor | None, group: ActiveGroup) -> Tensor:
    """The sum of sparse gradients, which is all their entries together."""
    own = None if grad is None else grad.detach().coalesce()
    told = group.exchange([0, 0] if own is None else [own.indices().shape[1], own.sparse_dim()])
    counts, dims = tuple(count for count, _ in told), max(1, *(dims for _, dims in told))
    indices = parameter.new_empty(0, dims, dtype=torch.long) if own is None else own.indices().T
    values = parameter.new_empty(0, *parameter.shape[dims:]) if own is None else own.values()
    indices, values = (apply(Collective("unshard", join=Cut(0, counts)), x, group) for x in (indices, values))
    return torch.sparse_coo_tensor(indices.T, values, parameter.shape, check_invariants=False).coalesce()


def _buckets(parameters: Sequence[Tensor], wanted: int = 1) -> Iterator[list[Tensor]]:
    """About as many as `wanted`, or more for a large model.

    They go by the size of an even share, so that they end at the same parameters all along a tensor axis.
    """
    specs = [holding.spec if holding else None for holding in map(holding_of, parameters)]
    counts = [math.prod(spec.shape) // spec.mesh.size() if spec else p.numel() for p, spec in zip(parameters, specs)]
    total = sum(count * parameter.element_size() for parameter, count in zip(parameters, counts))
    return buckets(zip(parameters, parameters, counts), max(total // wanted, LEAST_BUCKET_BYTES))
