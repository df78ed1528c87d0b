"""The private names of torch.distributed: for looking into its process groups, and for writing one in Python.

Each was checked on torch 2.0 and 2.13, unless it says otherwise.
"""

from __future__ import annotations

import contextlib
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist

from .compat import count_dispatch_modes

_DIST: Any = dist


# Looking into process groups


def default_store() -> Any:
    """The key-value store through which the default process group met."""
    return dist.distributed_c10d._get_default_store()


def backend_for(process_group: Any, kind: str) -> Any:
    """The part of a process group that moves "cpu" or "cuda" tensors, if any."""
    try:
        return process_group._get_backend(torch.device(kind))
    except RuntimeError:
        return None


def timeout_of(process_group: Any) -> float | None:
    """The seconds that a process group waits, if it says."""
    for kind in ("cpu", "cuda"):
        backend = backend_for(process_group, kind)
        backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        if timeout := getattr(getattr(backend, "options", None), "_timeout", None):
            return float(timeout.total_seconds())
    return None


def process_group_named(name: str) -> Any:
    """The process group with this `group_name`. Checked on torch 2.13 and 2.14."""
    return _DIST.distributed_c10d._resolve_process_group(name)


def torch_calls() -> dict[str, int]:
    """How many process groups torch has made here, and how many calls gloo and NCCL have begun on each."""
    world = _DIST.distributed_c10d._world
    calls = {"the making of a process group": world.group_count}
    for process_group, name in list(world.pg_names.items()):
        for kind in () if isinstance(process_group, PythonProcessGroup) else ("cpu", "cuda"):
            with contextlib.suppress(RuntimeError):  # it lacks that back end, or that keeps no count
                backend = process_group._get_backend(torch.device(kind))
                calls[f"{kind} of process group {name}"] = backend._get_sequence_number_for_group()
    return calls


# Writing one in Python

# A build of torch without torch.distributed has neither class, and must still import this file.
_Work: Any = getattr(dist, "Work", object)
_ProcessGroup: Any = getattr(dist, "ProcessGroup", object)


def options_with(timeout: float) -> Any:
    """A back end's options, as far as a `DeviceMesh` reads them."""
    return SimpleNamespace(_timeout=timedelta(seconds=timeout))


def finished_work(result: Any) -> Any:
    """torch's `Work` for a call that is over."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return cast(Any, torch._C._distributed_c10d)._create_work_from_future(future)


def reduction_of(op: Any) -> tuple[str, Any]:
    """The name of a `ReduceOp`, such as "SUM", and the factor of a PREMUL_SUM."""
    kind, factor = op.__getstate__() if type(op) is _DIST.ReduceOp else (op, None)
    return str(kind.name), factor


def show_to_dispatch_modes() -> None:
    """Run an operator of torch.distributed that does nothing. Modes see no call of a process group in Python."""
    if count_dispatch_modes() and hasattr(torch.ops._c10d_functional, "wait_tensor"):
        torch.ops._c10d_functional.wait_tensor(torch.empty(0, device="cpu"))


class PythonWork(_Work):  # type: ignore[misc]
    """A `Work` that a subclass implements."""

    def source_rank(self) -> int:
        raise NotImplementedError

    def _source_rank(self) -> int:
        return self.source_rank()


class PythonProcessGroup(_ProcessGroup):  # type: ignore[misc]
    """A process group that is its own back end. A subclass has the collectives, under their names of torch 2.13."""

    supports_coalescing = supports_splitting = False
    options: Any = None  # which hides torch 2.0's read-only property
    _device_types = [torch.device("cpu")]  # noqa: RUF012

    def __init__(self, rank: int, size: int, name: str, timeout: float) -> None:
        super().__init__(rank, size)
        self.options, self._name, self._description = options_with(timeout), name, "undefined"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    def _get_backend(self, device: torch.device) -> PythonProcessGroup:
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        pass

    def _end_coalescing(self, device: torch.device, *_: object) -> Any:
        return finished_work([])

    # Older names

    def _allgather_base(self, *args: Any) -> Any:
        return self.all_gather_single(*args)

    def _reduce_scatter_base(self, *args: Any) -> Any:
        return self.reduce_scatter_single(*args)

    def alltoall_base(self, *args: Any) -> Any:
        return self.all_to_all_single(*args)

    def allgather_into_tensor_coalesced(self, *args: Any) -> Any:
        return self.all_gather_single_coalesced(*args)

    def reduce_scatter_tensor_coalesced(self, *args: Any) -> Any:
        return self.reduce_scatter_single_coalesced(*args)
