"""The checkpoint's metadata, which says what the tensors of its safetensors file are.

docs/checkpoints.md specifies it. Every released version must stay readable.
"""

from __future__ import annotations

import json
import sys
import zlib
from contextlib import contextmanager
from typing import Any, Iterator, Mapping, NamedTuple

from ...collectives.errors import ShardError, ShardValueError
from .reader import Reader
from .values import as_extra, decode, encode, is_json

VERSION = 2
OPTIMIZER, VALUES = "optimizer/", "values/"  # how the names begin of tensors that are not the state dict's
_KEY = "poptorch_shard"


class Contents(NamedTuple):
    """The metadata, apart from the version. The defaults describe a file of plain weights."""

    aliases: Mapping[str, str] = {}  # a tied weight's other names -> the one it is stored under
    optimizer: dict[str, Any] | None = None
    extra: Any = None
    values: Mapping[str, Any] = {}  # the state dict's entries that are no tensors, encoded
    modules: dict[str, Any] | None = None  # the state dict's metadata where it is not the default, encoded
    frozen: Mapping[str, float | None] = {}  # the parameters that were left out, each with its last element
    random: dict[str, Any] | None = None


def to_metadata(contents: Contents) -> dict[str, str]:
    """The strings for the file's header."""
    extra = as_extra(contents.extra)
    fields = {"extra": extra} if is_json(extra) else {"extra": None, "encoded_extra": encode(extra, "extra")}
    return {"format": "pt", _KEY: json.dumps({"version": VERSION, **contents._asdict(), **fields})}


def is_ours(file: Reader) -> bool:
    """Whether `ps.save` wrote the file."""
    return _KEY in file.metadata


def contents_of(file: Reader) -> Contents:
    """What the file's metadata says."""
    if not is_ours(file):
        return Contents()
    with reading_metadata():
        stored = json.loads(file.metadata[_KEY])
        if stored["version"] > VERSION:
            raise ShardValueError(
                f"it has checkpoint format version {stored['version']}, newer than this release's {VERSION}; "
                "upgrade poptorch_shard"
            )
        fields = {1: Contents._fields[:3], 2: Contents._fields}[stored["version"]]
        contents = Contents(*(stored[field] for field in fields))
        if not all(key in file.tensors for key in contents.aliases.values()):
            raise KeyError("an alias of no tensor")
        if "encoded_extra" in stored:
            return contents._replace(extra=decode(stored["encoded_extra"], file.read))
        return contents


@contextmanager
def reading_metadata() -> Iterator[None]:
    """Explain a failure to make sense of the metadata, which a file without checksums can cause."""
    try:
        yield
    except ShardError:
        raise
    except RecursionError:
        limit = sys.getrecursionlimit()
        raise ShardValueError(
            f"its metadata is nested beyond Python's recursion limit of {limit}; use another copy"
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, zlib.error) as error:
        raise ShardValueError(f"it has damaged metadata ({error!r}); use an earlier checkpoint") from error
