"""Cheap checks that the replicas of a step have the batches and the weights that it assumes."""

from __future__ import annotations

import warnings
import zlib
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn

from ..collectives.cuts import host_bytes
from ..collectives.errors import ReplicaMismatchError
from ..collectives.membership import resolve
from ..layout.mesh import Mesh
from ..nn import fsdp
from ..nn.layers import ColumnParallelLinear, RowParallelLinear
from ..nn.patches import note_of
from ..nn.record import holders, record_of
from .batches import Batch

FIRST_CALLS, THEN_EVERY = 3, 100
_INTS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_Finding = Sequence[Any]  # whether it is an error, its kind, and its message


class Guard:
    """Compares the replicas along every axis, on the first calls and then now and then."""

    def __init__(
        self, model: nn.Module, data: Mesh | None, local: bool, optimizer: Any = None, context: Mesh | None = None
    ) -> None:
        self._model, self._data, self._local, self._optimizer, self._context = model, data, local, optimizer, context
        lines = (*record_of(model).axes, data, context)
        self._lines = [line for line in lines if line is not None and line.size() > 1]
        self._calls = 0
        self._warned: set[str] = set()

    def __call__(self, batch: Batch) -> None:
        """Raise or warn on all replicas alike."""
        if not self._lines or (self._calls >= FIRST_CALLS and (self._calls + 1) % THEN_EVERY):
            self._calls += 1
            return
        mine = {name: _describe(x) for name, x in batch.named().items() if isinstance(x, Tensor)}, self._weights()
        findings: list[_Finding] = []
        for line in self._lines:
            batches, weights = zip(*resolve(line).exchange(mine))
            findings += [*self._compare_batches(line, batches), *self._compare_weights(line, weights)]
        for line in self._lines:  # tell the other lines
            findings = list({tuple(f[:2]): f for told in resolve(line).exchange(findings) for f in told}.values())
        for is_error, _, message in findings:
            if is_error:
                raise ReplicaMismatchError(message)
        self._calls += 1
        for _, kind, message in findings:
            if kind not in self._warned:
                self._warned.add(kind)
                warnings.warn(message, stacklevel=3)

    def _weights(self) -> dict[str, list[Any]]:
        """For each parameter: whether it trains, a sum of its bits, and its first values."""
        fsdp.reshard(self._model)
        groups = self._optimizer.param_groups if self._optimizer else ()
        updated = {parameter for group in groups for parameter in group["params"]}
        return {
            name: [
                p.requires_grad and p in updated,
                *_fingerprint(fsdp.local_part(p).detach(), with_values=not self._calls),
            ]
            for name, p in self._model.named_parameters()
            if not nn.parameter.is_lazy(p)
        }

    def _compare_batches(self, line: Mesh, batches: Sequence[dict[str, str]]) -> Iterator[_Finding]:
        for rank, theirs in zip(line.ranks, batches):
            name = next((n for n in {**batches[0], **theirs} if theirs.get(n) != batches[0].get(n)), None)
            if name is None or (line is self._data and self._local):
                continue
            sides = f"{batches[0].get(name, 'missing')} and {theirs.get(name, 'missing')}"
            problem = f"replicas {line.ranks[0]} and {rank} passed different batches: {name} is {sides}. "
            if line is self._data:
                advice = (
                    "The step takes its own part of one whole batch, and would drop the other samples. If each "
                    'data replica loads its own, as with a DistributedSampler, pass batch="local"'
                )
            elif line is self._context:
                advice = (
                    "Along the context axis all pass the same, whole sequences, and the step splits them. Give a "
                    'sampler mesh["data"].rank, not the rank in the world'
                )
            else:
                advice = (
                    "They share one copy of the model, and so need the same samples. Give a sampler "
                    'mesh["data"].rank, not the rank in the world, and seed random augmentations alike'
                )
            yield (
                line is self._data or line is self._context or not _takes_split_input(self._model),
                f"batch {line is self._data}",
                problem + advice,
            )
            return

    def _compare_weights(self, line: Mesh, told: Sequence[dict[str, list[Any]]]) -> Iterator[_Finding]:
        specs, known = record_of(self._model).specs, known_replicated(self._model)
        found: dict[str, _Finding] = {}
        holds_copies = line is self._data or line is self._context
        for name, parameter in self._model.named_parameters():
            is_split = parameter in specs and specs[parameter].mesh == line
            first = told[0].get(name)
            for rank, theirs in zip(line.ranks[1:], (each.get(name) for each in told[1:])):
                if first is None or theirs is None:
                    continue
                who = f"replicas {line.ranks[0]} and {rank}"
                if first[0] != theirs[0]:
                    kind, is_error = "frozen", holds_copies or is_split or parameter in known
                elif is_split and first[2] == theirs[2] and len(set(first[2])) > 1:
                    kind, is_error = "equal", False
                elif holds_copies and fsdp.is_spread_over(parameter, line.ranks):
                    continue
                elif not is_split and first[1] != theirs[1]:
                    sure = holds_copies or parameter in known
                    # Later on it only warns: a GPU's rounding may differ between replicas, and must not end a run.
                    kind = "undeclared" if not sure else "drifted" if self._calls else "different"
                    is_error = kind == "different"
                else:
                    continue
                message = _MESSAGES[kind].format(name=name, who=who) + _example(first[2], theirs[2]) * is_error
                found.setdefault(f"{kind} {is_error}", (is_error, kind, message))
        yield from found.values()


_MESSAGES = {
    "frozen": "{name} trains on only one of {who}. Freeze the same parameters on all replicas, and give their "
    "optimizers the same ones",
    "equal": "the shards of {name} start with the same values on {who}, so the layer is in effect narrower than it "
    "should be. Initialise weights before ps.parallelize, not after",
    "different": "{name} is replicated, but differs between {who}. Initialise or load the weights before "
    "ps.parallelize, or use ps.load. Build sharded layers by hand after the same torch.manual_seed on all replicas",
    "drifted": "{name} is replicated, but has come to differ between {who}. Usual causes: a module between a column "
    "and a row layer that needs ps.nn.sum_gradients, or dropout in a side branch that needs ps.nn.shared_random",
    "undeclared": "{name} differs between {who}. If it is a shard, say so with ps.nn.shard_parameter, or clipping and "
    "checkpoints will be wrong. If not, build the model after the same torch.manual_seed on all replicas",
}


def _example(first: list[float], theirs: list[float]) -> str:
    """Two values that differ, if the first ones show any. They tell rounding from a fault."""
    return next((f". One value is {a!r} and {b!r}" for a, b in zip(first, theirs) if a != b), "")


def _describe(x: Tensor) -> str:
    dense = x.detach() if x.layout is torch.strided else x.detach().to_dense()
    checksum = 0 if x.is_meta else zlib.crc32(host_bytes(dense))
    return f"{tuple(x.shape)} with checksum {checksum:08x}"


def _fingerprint(x: Tensor, with_values: bool) -> tuple[int, list[float]]:
    """A sum of integers is the same in any order, and so on any device and with any number of threads."""
    if x.is_meta or x.layout is not torch.strided:
        return 0, []
    real = torch.view_as_real(x) if x.is_complex() else x
    ints = _INTS[real.element_size()]
    return int(real.view(ints).sum(dtype=ints)), real.flatten()[:16].tolist() if with_values else []


def known_replicated(model: nn.Module) -> set[Tensor]:
    """The parameters that cannot be a user's own shards: those that `parallelize` left whole, and row biases."""
    return {
        parameter
        for _, module, name, parameter in holders(model)
        if note_of(module).replicated.get(name) == parameter.shape
        or (isinstance(module, RowParallelLinear) and name == "bias")
    }


def _takes_split_input(model: nn.Module) -> bool:
    """Whether the first sharded layer wants each replica's own share of its input, which the batch may then be."""
    first = next((module for module in model.modules() if note_of(module).specs), None)
    if isinstance(first, ColumnParallelLinear):
        return first.sequence_dim is not None
    return first.input_is_sharded if isinstance(first, RowParallelLinear) else not hasattr(first, "num_embeddings")
