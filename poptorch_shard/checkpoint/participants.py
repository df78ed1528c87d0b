"""The replicas that save or load together. All succeed or all raise, and none times out while another works."""

from __future__ import annotations

import os
import sys
import time
import zlib
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterable, Iterator, TypeVar

import torch.distributed as dist
from torch import nn

from ..collectives.errors import ReplicaLostError, ReplicaMismatchError, ShardError, ShardValueError
from ..collectives.membership import resolve, world
from ..collectives.runtime import thread
from ..layout.mesh import Mesh, as_line, exchange_over, is_running, whole_mesh
from ..parameters import fsdp
from ..parameters.holding import meet
from ..parameters.record import record_of
from .format.atomic import on_thread

T = TypeVar("T")

_SLICE_SECONDS = 0.1  # how long a replica works before it tells the others that it still does
_BAR_DELAY_SECONDS = 1.0


class Participants:
    """The members of a mesh, or of the mesh that a model is sharded on, for one `with` block.

    With no replicas running, that is this process alone. In the block they take turns, each a call of `tell`. A member
    that raises takes one more turn on its way out, with its error as the message. That meets the others' next `tell`,
    whichever it is, or the end of their block. `context` begins each error's message.

    Attributes:
        at, position: this member's coordinate in the mesh, and its place among all members.
        grid: the mesh's shape and ranks, as JSON.
    """

    def __init__(self, model: nn.Module | Mesh, context: str) -> None:
        self.mesh, self._context, self._outcome = _mesh_of(model), context, ""
        self.at = () if self.mesh is None else self.mesh.get_coordinate() or ()
        self.position = 0
        for index, size in zip(self.at, self.mesh.shape if self.mesh else ()):
            self.position = self.position * size + index
        self.grid = [list(self.mesh.shape), list(self.mesh.ranks)] if self.mesh else [[1], [_own_rank()]]
        self._heard: ShardError | None = None
        self._bar: Any = None

    def tell(self, value: Any = None) -> list[Any]:
        """Every member's small JSON `value`, by position. Raises if one of them has failed."""
        if self.mesh is None:
            return [value]
        told = exchange_over(self.mesh, [None, value])
        for rank, (problem, _) in zip(self.mesh.ranks, told):
            if problem is not None:
                self._heard = ShardError(f"{problem} (found by replica {rank})")
                raise self._heard
        return [value for _, value in told]

    def agree(self, what: str, value: Any, way_out: str) -> None:
        """Raise unless all members have the same `value`, by its `repr`."""
        if len(set(self.tell(zlib.crc32(repr(value).encode())))) > 1:
            first, *others = self.tell(f"{value!r:.300}")
            other = next((each for each in others if each != first), "one that begins alike")
            raise ShardValueError(f"{what} differs between the replicas, as {first} and {other} do; {way_out}")

    def agree_on_target(self, path: str | os.PathLike[str]) -> None:
        """Raise unless all members mean to save to the same place."""
        self.agree("the path", os.path.normpath(path), "they write one copy together, so give all the same")

    def work(self, steps: Iterable[int]) -> None:
        """Take this member's `steps`, which do not communicate and yield their bytes, and wait for the others'."""
        due = time.monotonic() + _SLICE_SECONDS
        for count in steps:
            self.advance(count)
            if time.monotonic() >= due:
                self.tell(False)
                due = time.monotonic() + _SLICE_SECONDS
        while not all(self.tell(True)):
            pass

    def wait_for(self, action: Callable[[], T]) -> T:
        """As `work`, for one step that may take any time, such as a download. It runs on another thread."""
        result = on_thread(action, lambda: self.tell(False))
        self.work(())
        return result

    @contextmanager
    def about(self, subject: str) -> Iterator[None]:
        """Have this member's errors in the block name `subject`, such as one of several files."""
        try:
            yield
        except ShardError as error:
            if error is not self._heard:
                error.args = (f"{subject}: {error}",)
            raise

    def show_progress(self, label: str, total: int) -> None:
        """On the first member's terminal, show a bar for the next `total` bytes, if they take long."""
        self._close_bar()
        if (self.position if self.mesh else _own_rank()) == 0 and sys.stderr is not None and sys.stderr.isatty():
            from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

            self._bar = tqdm(desc=label, total=total, unit="B", unit_scale=True, leave=False, delay=_BAR_DELAY_SECONDS)

    def advance(self, count: int) -> None:
        """Add `count` bytes to the bar."""
        if self._bar is not None:
            self._bar.update(count)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def changes_begin(self) -> None:
        """Have errors from here on say that the model is not as it was."""
        self._outcome = " (the model is now partly loaded)"

    def __enter__(self) -> Participants:
        for line in [self.mesh[axis] for axis in range(self.mesh.ndim)] if self.mesh else ():
            meet(resolve(line), "ps.save, ps.load, save_state or the like (which all replicas of the model must call)")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close_bar()
        if error is None:
            self.tell()
        elif isinstance(error, Exception) and not isinstance(error, (ReplicaLostError, ReplicaMismatchError)):
            if error is self._heard:
                return
            cause = error if isinstance(error, (ShardError, OSError)) else repr(error)
            problem = f"{self._context}: {cause}{self._outcome}"
            if isinstance(error, ShardError):
                error.args = (problem,)
            if self.mesh is not None:
                with suppress(ReplicaLostError):
                    exchange_over(self.mesh, [problem, None])


def _own_rank() -> int:
    """Unlike `current().rank` this never waits, so one replica can save a dense model by itself."""
    if thread.runtime is not None:
        return thread.runtime.rank
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _mesh_of(model: nn.Module | Mesh) -> Mesh | None:
    """The running mesh that holds all of the model's shards. Hand-built layers may each have a group of their own."""
    if isinstance(model, Mesh):
        return model if is_running(model) else None
    fsdp.reshard(model)
    record = record_of(model)
    if record.mesh is not None and not is_running(record.mesh):
        return None
    meshes = [mesh for mesh in (record.mesh, *map(whole_mesh, record.axes), fsdp.mesh_of(model)) if mesh is not None]
    if not meshes:
        return None
    holders = {rank for mesh in (*record.axes, fsdp.mesh_of(model)) if mesh is not None for rank in mesh.ranks}
    return next((mesh for mesh in meshes if holders <= set(mesh.ranks)), None) or as_line(world())
