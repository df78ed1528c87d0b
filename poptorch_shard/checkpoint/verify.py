"""Opening one and the same file on all replicas, and checking it before anything is loaded."""

from __future__ import annotations

import heapq
import io
import zlib
from contextlib import ExitStack, contextmanager
from typing import Iterator

from ..collectives.errors import ShardValueError
from .format.reader import Reader, damaged, open_file, stamp
from .participants import Participants

_ATTEMPTS = 1000


@contextmanager
def open_together(participants: Participants, path: str) -> Iterator[io.FileIO]:
    """The file at `path`, opened again for as long as a save replaces it between two members' attempts.

    Members whose files differ and stay so may each have a copy, which `verify` finds out.
    """
    previous = None
    with ExitStack() as current:
        for _ in range(_ATTEMPTS):
            with current.pop_all():  # the last attempt's file is still open, so that no new one gets its number
                file = current.enter_context(open_file(path))
                stamps = participants.tell(stamp(file))
            if stamps == previous or stamps.count(stamps[0]) == len(stamps):
                yield file
                return
            previous = stamps
    raise ShardValueError(f"it was replaced during each of {_ATTEMPTS} attempts to open it; save less often")


def verify(participants: Participants, file: Reader) -> None:
    """Raise unless all members' files are undamaged and equal. Those that have the very same file share the work."""
    stamps, headers = zip(*participants.tell([file.stamp, file.header_sum]))
    _refuse_different(list(headers))
    sharing = [position for position, other in enumerate(stamps) if other == file.stamp]
    if file.checksums is None and len(sharing) == len(stamps):
        return
    sums = dict.fromkeys(_deal(file, len(sharing))[sharing.index(participants.position)], 0)

    def steps() -> Iterator[int]:
        for name in sums:
            for chunk in file.chunks(name):
                sums[name] = zlib.crc32(chunk, sums[name])
                yield len(chunk)
            if file.checksums is not None and sums[name] != file.checksums[name]:
                file.check_unchanged()
                raise damaged(f"{name} does not match its checksum")

    participants.show_progress("Checking", sum(file.tensors[name].stop - file.tensors[name].start for name in sums))
    participants.work(steps())
    if file.checksums is None:  # so equal headers say nothing of the values
        totals = participants.tell(sum(zlib.crc32(name.encode(), value) for name, value in sums.items()))
        _refuse_different([sum(total for total, other in zip(totals, stamps) if other == own) for own in stamps])


def _deal(file: Reader, count: int) -> list[list[str]]:
    """The tensors' names in `count` lists of about equal bytes, each in the file's order."""
    hands: list[list[str]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for name, stored in sorted(file.tensors.items(), key=lambda item: item[1].start - item[1].stop):
        load, index = loads[0]
        hands[index].append(name)
        heapq.heapreplace(loads, (load + stored.stop - stored.start, index))
    return [sorted(hand, key=lambda name: file.tensors[name].start) for hand in hands]


def _refuse_different(digests: list[int]) -> None:
    if others := [position for position, digest in enumerate(digests) if digest != digests[0]]:
        raise ShardValueError(
            f"the replicas see different files: those at positions {others} of the mesh have other contents than "
            "the first; put the checkpoint on a shared disk, or copy it to every host"
        )
