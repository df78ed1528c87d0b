"""Gives each replica process its own cores, within one NUMA node, so that its weights stay in the memory beside them.

Two nodes of four cores, for three replicas:

    node 0   replica 0: cores 0 1    replica 1: cores 2 3
    node 1   replica 2: cores 4 5 6 7

Only one pool at a time ties its replicas down like that. Those of any other keep to their nodes, where the system
moves them to whichever cores are idle.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from pathlib import Path
from typing import Iterator, List, NamedTuple, Sequence, TypeVar

from ..backends.cores import usable_cores
from ..errors import ShardValueError

T = TypeVar("T")
Cpus = List[int]  # by Linux's numbers, which count each hardware thread of a core
Node = List[Cpus]  # those of each core

SYSTEM = Path("/sys/devices/system")


class Share(NamedTuple):
    """A replica's `own` CPUs, and all those of its `node`."""

    own: Cpus
    node: Cpus


def read_nodes(allowed: Cpus) -> list[Node]:
    """The `allowed` CPUs by node and core. Where Linux describes none, each is a core of one node."""
    listed = {cpu: int(node.name[4:]) for node in SYSTEM.glob("node/node[0-9]*") for cpu in _read(node / "cpulist")}
    nodes: dict[int, dict[int, Cpus]] = {}
    for cpu in allowed:
        core = min(_read(SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list"), default=cpu)
        nodes.setdefault(listed.get(cpu, -1), {}).setdefault(core, []).append(cpu)
    return [list(nodes[number].values()) for number in sorted(nodes)]


def _read(path: Path) -> Cpus:
    """The numbers in a file that says, for example, "0-3,8"."""
    try:
        spans = [span.split("-") for span in path.read_text().replace(",", " ").split()]
    except OSError:
        return []
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


def share_out(nodes: list[Node], replicas: int) -> list[Share]:
    """By rank. Neighbours get the same node, as the members of a mesh's last axis should.

    Where there are several nodes for each replica, it gets that many, or most of the machine would be idle.
    """
    if len(nodes) >= 2 * replicas:
        nodes = [[core for node in part for core in node] for part in _split(nodes, replicas)]
    cpus, counts = [_flat(node) for node in nodes], [0] * len(nodes)
    for _ in range(replicas):  # each goes where it gets the most
        counts[max(range(len(nodes)), key=lambda i: len(cpus[i]) / (counts[i] + 1))] += 1
    shares = []
    for cores, all_cpus, count in zip(nodes, cpus, counts):
        if count > len(all_cpus):
            shares += [Share(all_cpus, all_cpus)] * count
        else:
            units = cores if count <= len(cores) else [[cpu] for core in cores for cpu in core]
            shares += [Share(_flat(part), all_cpus) for part in _split(units, count)]
    return shares


def _split(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    return [items[len(items) * part // parts : len(items) * (part + 1) // parts] for part in range(parts)]


def _flat(cores: Sequence[Cpus]) -> Cpus:
    return sorted(cpu for core in cores for cpu in core)


class Affinity:
    """Where the replicas of one pool run, among the CPUs that their caller may use.

    Attributes:
        threads: how many torch gets on each replica, unless OMP_NUM_THREADS says.
    """

    def __init__(self, replicas: int, uses_gpus: bool) -> None:
        self.allowed, wish = usable_cores(), os.environ.get("POPTORCH_SHARD_OWN_CORES", "")
        if wish not in ("", "0", "1"):
            raise ShardValueError(f"POPTORCH_SHARD_OWN_CORES={wish} is unknown; set it to 0 or 1, or unset it")
        self.threads = max(1, len(self.allowed) // replicas)
        self._shares = [Share(self.allowed, self.allowed)] * replicas
        if wish == "0" or uses_gpus or not hasattr(os, "sched_setaffinity"):  # which node is near a GPU is unknown
            return
        shares = share_out(read_nodes(self.allowed), replicas)
        self.threads = min(self.threads, *(len(share.own) for share in shares))
        asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        needed = int(asked) if asked.isdecimal() else self.threads

        def with_room(*choices: Cpus) -> Cpus:
            return next((cpus for cpus in choices if len(cpus) >= needed), self.allowed)

        self._shares = [Share(with_room(own, node), with_room(node)) for own, node in shares]

    @contextlib.contextmanager
    def for_job(self) -> Iterator[list[Cpus]]:
        """Each replica's CPUs during this block: its own ones, unless another pool's job has those."""
        is_needed = any(own != node for own, node in self._shares)
        with _claim(self.allowed[0]) if is_needed else contextlib.nullcontext(False) as is_ours:
            yield [share.own if is_ours else share.node for share in self._shares]


@contextlib.contextmanager
def _claim(cpu: int) -> Iterator[bool]:
    """Whether we got the lock on the CPU's folder. Other programs see that, it leaves no file, and it ends with us."""
    with contextlib.ExitStack() as stack:
        is_ours = False
        with contextlib.suppress(OSError):
            folder = os.open(SYSTEM / f"cpu/cpu{cpu}", os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # a fork of ours may still have it open
            is_ours = True
        yield is_ours


def move_threads(old: Cpus, new: Cpus) -> None:
    """Move this process from the `old` CPUs to the `new` ones. A thread whose affinity someone else has set stays."""
    for thread in Path("/proc/self/task").glob("*") if old != new else ():
        with contextlib.suppress(OSError):  # it has ended, or the CPUs have been taken from us
            if os.sched_getaffinity(int(thread.name)) == set(old):
                os.sched_setaffinity(int(thread.name), new)
