"""accelerate's helpers that have one replica act for all. Its own go by the rank in the world."""

from __future__ import annotations

from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Callable, Iterator

from ..layout.mesh import Mesh, exchange_over


class MainProcessHelpers:
    """That part of `ps.hf.Accelerator`."""

    _mesh: Mesh
    _position: int  # in the mesh
    process_index: int  # on the data axis
    local_process_index: int  # among the mesh's replicas on this host

    @property
    def is_main_process(self) -> bool:
        """Whether this is the mesh's first replica."""
        return self._position == 0

    @property
    def is_local_main_process(self) -> bool:
        """Whether this is the mesh's first replica on its host."""
        return self.local_process_index == 0

    @property
    def is_last_process(self) -> bool:
        """Whether this is the mesh's last replica."""
        return self._position == self._mesh.size() - 1

    def wait_for_everyone(self) -> None:
        """Wait for all replicas of the mesh."""
        exchange_over(self._mesh, None)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print once on each host."""
        _only_if(self.is_local_main_process, print)(*args, **kwargs)

    def on_main_process(self, function: Callable[..., Any]) -> Any:
        """Decorates a function that only the mesh's first replica runs."""
        return _only_if(self.is_main_process, function)

    def on_local_main_process(self, function: Callable[..., Any]) -> Any:
        """Decorates a function that runs once on each host."""
        return _only_if(self.is_local_main_process, function)

    def on_last_process(self, function: Callable[..., Any]) -> Any:
        """Decorates a function that only the mesh's last replica runs."""
        return _only_if(self.is_last_process, function)

    def on_process(self, function: Any = None, process_index: int | None = None) -> Any:
        """Decorates a function that only the tensor group of one data replica runs."""
        decorate = partial(_only_if, self.process_index == process_index)
        return decorate if function is None else decorate(function)

    def on_local_process(self, function: Any = None, local_process_index: int | None = None) -> Any:
        """Decorates a function that one replica on each host runs."""
        decorate = partial(_only_if, self.local_process_index == local_process_index)
        return decorate if function is None else decorate(function)

    def main_process_first(self) -> Any:
        """A block that the other replicas enter when the mesh's first has left it."""
        return self._going_first(self.is_main_process)

    def local_main_process_first(self) -> Any:
        """The same, for the first replica on each host."""
        return self._going_first(self.is_local_main_process)

    @contextmanager
    def _going_first(self, is_first: bool) -> Iterator[None]:
        if not is_first:
            self.wait_for_everyone()
        yield
        if is_first:
            self.wait_for_everyone()


def _only_if(condition: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    return function if condition else wraps(function)(lambda *args, **kwargs: None)
