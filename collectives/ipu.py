"""The group of a PopTorch trace, where one program serves all replicas and no tensor has a value yet."""

from __future__ import annotations

from typing import Any, NoReturn, Sequence

import torch
from torch import Tensor

from .backends.ipu import Recipes, grouping_of, stages
from .backends.ipu import graft as graft
from .backends.ipu import is_differentiable as is_differentiable
from .backends.ipu import tied_to as tied_to
from .errors import ShardError
from .group import ActiveGroup, Partition
from .pairs import PAIRS, Collective, Costs
from .recording import log


class _RecipeCosts(Costs):
    """The recipes can put only gathers in a backward pass, and make an all-to-all from one."""

    repeated, gathers_y = (), True

    def forward(self, name: str, whole: int, members: int) -> int:
        return super().forward("all_gather" if name == "all_to_all" else name, whole, members)

    def backward(self, name: str, whole: int, members: int) -> int:
        if name not in ("all_gather", "fan_out"):
            return super().backward(name, whole, members)
        size, received = whole // members if name == "all_gather" else whole, 0
        for factor in stages(members):  # each stage gathers what it sums
            size *= factor if name == "all_gather" else 1
            received += (factor - 1) * size
        return received

    def temporary(self, name: str, whole: int, members: int) -> int:
        return whole * max(stages(members), default=1) if name in ("all_gather", "fan_out") else whole


COSTS: Costs = _RecipeCosts()


class TracedGroup(ActiveGroup):
    """All groups of a partition at once. That is empty for the world, whose size a trace cannot know."""

    backend, costs, is_traced = "ipu", COSTS, True

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        if len(set(map(len, partition))) == 1:
            self.size = len(partition[0])

    def __getattr__(self, name: str) -> Any:
        if name == "size":
            raise ShardError(
                "PopTorch does not tell a trace its replication factor, and needs groups of one size; "
                "pass the number of replicas as an int"
            )
        if name in ("rank", "ranks"):
            raise ShardError(
                f"group.{name} has no value on the IPU, where one trace serves all replicas; "
                "use ps.collectives.replica_index(x, group), which is a tensor"
            )
        raise AttributeError(name)

    def run(self, collective: Collective, x: Tensor) -> Tensor:
        def note(name: str, whole: int, members: int, itemsize: int) -> None:
            log(name, PAIRS[name].traffic(whole, members) * itemsize)

        _ = self.size  # raises if it is unknown
        return Recipes(grouping_of(self._partition), note).run(collective, x)  # PopTorch ignores a Function's backward

    def run_into(self, collective: Collective, x: Tensor, out: Tensor) -> NoReturn:
        raise ShardError("out= is not supported on the IPU, where the compiler places every result; leave it out")

    def exchange(self, value: Any) -> list[Any]:
        return [value] * self.size

    def position(self) -> int:
        return 0  # all follow the first one's plan; uneven sizes raise when it runs

    def index(self, anchor: Tensor) -> Tensor:
        return self.run(Collective("index"), anchor.detach().flatten()[:1].to(torch.float32))

    def own_value(self, values: Sequence[int], anchor: Tensor) -> Tensor:
        table = torch.tensor(values, dtype=torch.int32, device=anchor.device)
        mine = torch.arange(len(values), dtype=torch.int32, device=anchor.device) == self.index(anchor)
        return (table * mine.to(torch.int32)).sum()

    def needs_gradient(self, x: Tensor) -> bool:
        return is_differentiable(x)

    def refuse(self, what: str, error: ShardError) -> NoReturn:
        raise type(error)(f"{what}: {error}") from None
