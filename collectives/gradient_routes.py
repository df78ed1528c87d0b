"""Notes which parameters' gradients have passed between replicas, in the backward pass of a collective.

`reduce_gradients(weight=)` scales each data replica's gradients after backward. That is wrong for a gradient that
already has terms from the others' losses, as behind `ring_attention`, so it refuses those. Comparing the replicas at
the optimizer's step cannot find this: after the average they are all wrong alike.
"""

from __future__ import annotations

import weakref
from collections import deque
from itertools import islice
from typing import Any, Callable, Iterable, Iterator

from torch import Tensor, nn

from .compat import backward_pass_id
from .runtime import Ranks, Runtime

# Each is called with the autograd node of every new collective. That has its `group`, and its `replicated_inputs`: the
# places of those inputs whose gradient it makes equal on all members. Behind the others, work differs between them.
on_collective: list[Callable[[Any], None]] = []

_NEAREST = 200  # how many nodes are searched for a parameter


class Crossings:
    """The gradients that one replica has exchanged with the other members of one group.

    Attributes:
        promised: how many calls have moved nothing, but will in backward.
        parameters: by their ids, some whose gradients have come through the group.
        is_watched: whether the group joins data replicas. Then `parameters` has them all, at the cost of a walk
            through the graph. Else it has one for each pass, in case the group turns out to do so.
    """

    def __init__(self, is_watched: bool) -> None:
        self.promised, self.is_watched, self._last_pass = 0, is_watched, -1
        self.parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._mark = object()  # on the nodes behind which all parameters are noted

    def note_backward(self, node: Any) -> None:
        """Note the parameters behind `node`, which sends gradients or runs something that does."""
        if self.is_watched:
            waiting = [node]
            while waiting:
                if (node := waiting.pop()) is not None and node.metadata.get(self) is not self._mark:
                    node.metadata[self] = self._mark
                    self._note_parameter(node)
                    waiting += [each for each, _ in node.next_functions]
        elif self._last_pass != backward_pass_id():
            self._last_pass = backward_pass_id()
            any(map(self._note_parameter, islice(nodes_behind(node), _NEAREST)))

    def _note_parameter(self, node: Any) -> bool:
        if (leaf := getattr(node, "variable", None)) is None or not isinstance(leaf, nn.Parameter):
            return False
        self.parameters[id(leaf)] = leaf
        return True

    def forget(self, parameters: Iterable[Tensor]) -> None:
        """Drop `parameters`, whose gradients have been averaged."""
        self._mark = object()
        for parameter in parameters if self.parameters else ():
            self.parameters.pop(id(parameter), None)


def crossings_in(runtime: Runtime, ranks: Ranks) -> Crossings:
    """The crossings of the group `ranks`."""
    table: dict[Ranks, Crossings] = runtime.state.setdefault("crossings", {})
    if ranks not in table:
        table[ranks] = Crossings(any(share_members(ranks, each) for each in runtime.state.get("data groups", ())))
    return table[ranks]


def watch_crossings(runtime: Runtime, ranks: Ranks) -> None:
    """Note that `ranks` are data replicas."""
    runtime.state.setdefault("data groups", set()).add(ranks)
    for each in crossings_among(runtime, ranks):
        each.is_watched = True


def crossings_among(runtime: Runtime, ranks: Ranks) -> list[Crossings]:
    """The crossings of all groups that join this replica to another of `ranks`."""
    return [each for theirs, each in runtime.state.get("crossings", {}).items() if share_members(theirs, ranks)]


def share_members(first: Ranks, second: Ranks) -> bool:
    """Whether two of a replica's groups have another member in common."""
    return len(set(first).intersection(second)) > 1


def nodes_behind(node: Any) -> Iterator[Any]:
    """The autograd nodes that backward reaches from `node`, the nearest first."""
    waiting, seen = deque([node]), {node}
    while waiting:
        if (node := waiting.popleft()) is not None:
            yield node
            for each, _ in node.next_functions:
                if each not in seen:
                    seen.add(each)
                    waiting.append(each)
