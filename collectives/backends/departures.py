"""Notes in a pool's private folder, by which a replica that has left a run frees those waiting for it."""

from __future__ import annotations

import json
import os
from typing import Iterable, Mapping

from .channel import lost


class Departures:
    """One note per replica: how it left, and how many calls it had made on each channel."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.run: int | None = None  # a note written outside any run holds for all of them

    def announce(self, rank: int, how: str, calls: Mapping[str, int]) -> None:
        """Say that `rank` will make no more calls in this run."""
        path = os.path.join(self.folder, f"left-{rank}")
        with open(f"{path}.new", "w") as file:
            json.dump([self.run, how, calls], file)
        os.replace(f"{path}.new", path)

    def read(self, rank: int) -> tuple[str, dict[str, int]] | None:
        """The note of `rank`, if it has left this run."""
        try:
            with open(os.path.join(self.folder, f"left-{rank}")) as file:
                run, how, calls = json.load(file)
        except FileNotFoundError:
            return None
        return (how, calls) if run in (None, self.run) else None

    def check(self, ranks: Iterable[int], key: str, call: int, header: str) -> None:
        """Raise if one of `ranks` left before making call number `call` on the channel `key`."""
        for rank in ranks:
            note = self.read(rank)
            if note is not None and note[1].get(key, 0) < call:
                raise lost(rank, note[0], header)
