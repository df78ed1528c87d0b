"""Makes a sharded model look like the dense one for a while, to code that initialises it.

The modules stay the same objects, so `module is model.head` and `self.scale` mean what they do in a dense model.
Each takes on its dense class and attributes, and tables whose tensors come into being when they are first read.
"""

from __future__ import annotations

from collections import OrderedDict
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

from torch import Tensor, nn

from ..compat import torch as compat
from ..nn.layers import ParallelLayer
from ..parameters.edits import disguised
from ..parameters.notes import note_of


class OnDemand(OrderedDict):  # type: ignore[type-arg]
    """Stands in for a module's table of parameters or of buffers. Reading one makes it dense.

    Attributes:
        own: the module's real table.
        made: what has been read or assigned, by name. None for what has been removed.
    """

    def __init__(self, path: str, own: dict[str, Any], make: Callable[[Tensor], Tensor], used: list[OnDemand]) -> None:
        super().__init__()
        self.made: dict[str, Any] = {}
        self.path, self.own, self._make, self._used = path, own, make, used
        for name in own:
            super().__setitem__(name, None)

    def __getitem__(self, name: str) -> Any:
        if name not in self.made and self.own[name] is not None:
            self[name] = self._make(self.own[name])
        return self.made.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, None)
        self._used.append(self)
        self.made[name] = value

    def __delitem__(self, name: str) -> None:
        self[name] = None

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.own or name in self.made else default

    def items(self) -> Any:
        return [(name, self[name]) for name in list(self)]

    def values(self) -> Any:
        return [self[name] for name in list(self)]


@contextmanager
def dense_view(model: nn.Module, make: Callable[[Tensor], Tensor], used: list[OnDemand]) -> Iterator[None]:
    """In the block, reading a tensor of `model` gives `make(tensor)`, and adds the table that has it to `used`."""
    with ExitStack() as stack:
        for path, module in list(model.named_modules()):
            dense = note_of(module).dense
            attributes = {} if dense is None else compat.plain_attributes(dense)
            if isinstance(module, ParallelLayer):  # whose own attributes mean the same, and may be newer
                attributes = {name: value for name, value in attributes.items() if name not in vars(module)}
            for name, table in zip(compat.TENSOR_TABLES, compat.own_tensors(module)):
                attributes[name] = OnDemand(path, table, make, used)
            stack.enter_context(disguised(module, type(module if dense is None else dense), attributes))
        yield
