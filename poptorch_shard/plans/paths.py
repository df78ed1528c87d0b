"""The dotted names of modules and tensors: finding them quickly, and putting them in errors."""

from __future__ import annotations

import re
import sys
from bisect import bisect_left
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Iterable, Iterator

from torch import Tensor, nn

from ..collectives.errors import ShardError
from ..compat.torch import own_tensors
from ..parameters.record import full_name


class Paths:
    """Names, which come back in the order that they were given in."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._order = {path: index for index, path in enumerate(paths)}
        self._sorted = sorted(self._order)

    def starting(self, prefix: str) -> list[str]:
        """Those that start with `prefix`."""
        start, stop = (bisect_left(self._sorted, bound) for bound in (prefix, prefix + chr(sys.maxunicode)))
        return sorted(self._sorted[start:stop], key=self._order.__getitem__)

    def matching(self, pattern: str) -> list[str]:
        """Those that equal the glob or match it."""
        fixed = re.split(r"[*?[]", pattern, maxsplit=1)[0]
        if fixed == pattern:
            return [pattern] if pattern in self._order else []
        return [path for path in self.starting(fixed) if path == pattern or fnmatchcase(path, pattern)]


def ancestors(path: str) -> list[str]:
    """`["a", "a.b"]` for `"a.b.c"`."""
    return list(accumulate(path.split(".")[:-1], "{}.{}".format))


def under(block: str, path: str) -> str:
    """A path from `block`, as one from the model."""
    return full_name(block, path).rstrip(".")


def relative_to(block: str, paths: Iterable[str]) -> dict[str, str]:
    """For those of the paths that lie in `block`, the path from there."""
    prefix = block and f"{block}."
    return {path: path[len(prefix) :] for path in paths if path.startswith(prefix)}


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Say in the block's errors which module they are about."""
    try:
        yield
    except ShardError as error:
        error.args = (f"cannot shard {path or 'the model'}: {error}",)
        raise


def named_values(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, the buffers, and the tensors that are plain attributes."""
    return {
        full_name(path, name): x
        for path, module in model.named_modules()
        for table in (*own_tensors(module), vars(module))
        for name, x in table.items()
        if isinstance(x, Tensor)
    }
