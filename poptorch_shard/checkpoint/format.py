"""The checkpoint file: one safetensors file, whose metadata says what its tensors are.

docs/checkpoints.md specifies it. Every released version must stay readable.
"""

from __future__ import annotations

import contextlib
import json
import os
import platform
import re
import shutil
import tempfile
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor

from ..collectives.cuts import dtype_name
from ..collectives.errors import ShardTypeError, ShardValueError

VERSION = 1
_KEY = "poptorch_shard"


class Contents(NamedTuple):
    """The metadata, apart from the version."""

    aliases: dict[str, str]  # a tied weight's other names -> the one it is stored under
    optimizer: dict[str, Any] | None
    extra: Any


def state_key(parameter: str, name: str) -> str:
    """The tensor that holds the optimizer's `name` for `parameter`."""
    return f"optimizer/{parameter}/{name}"


def check_json(value: Any, path: str = "extra") -> None:
    """Raise unless JSON gives `value` back, if with lists for tuples. It would turn an int key into a string."""
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise ShardTypeError(
                    f"extra must hold JSON values, but {path} has the key {key!r}; store a list of pairs"
                )
            check_json(item, f"{path}[{key!r}]")
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            check_json(item, f"{path}[{index}]")
    elif value is not None and not isinstance(value, (bool, int, float, str)):
        raise ShardTypeError(f"extra must hold JSON values, but {path} is a {type(value).__name__}; try its tolist()")


def encode(value: Any, what: str) -> Any:
    """An optimizer's setting as JSON, in a form that keeps tuples and small tensors apart from lists."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return {"tensor": value.tolist(), "dtype": dtype_name(value.dtype)}
    if isinstance(value, (tuple, list)):
        items = [encode(item, what) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if hasattr(value, "item") and getattr(value, "shape", None) == ():  # a NumPy scalar, as schedulers leave
        return value.item()
    raise ShardTypeError(f"cannot save {what}, a {type(value).__name__}; only tensors and JSON values can be")


def decode(value: Any) -> Any:
    """The reverse of `encode`."""
    if isinstance(value, dict):
        if "tuple" in value:
            return tuple(map(decode, value["tuple"]))
        return torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"]))
    return list(map(decode, value)) if isinstance(value, list) else value


def write(path: str, tensors: dict[str, Tensor], contents: Contents) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the previous file whole."""
    from safetensors.torch import save_file

    path = os.path.realpath(path)
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    metadata = {"format": "pt", _KEY: json.dumps({"version": VERSION, **contents._asdict()})}
    # A folder, since safetensors may make temporary files of its own beside the one it is given.
    prefix = f".{os.path.basename(path)[:60]}.saving-on-{platform.node()}-"
    _remove_abandoned(folder, prefix)
    with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=folder) as scratch:
        temporary = os.path.join(scratch, "checkpoint")
        with open(temporary, "x"):
            mode = os.stat(path if os.path.isfile(path) else temporary).st_mode  # else the umask's
        save_file(tensors, temporary, metadata)
        os.chmod(temporary, mode & 0o777)
        _sync(temporary)
        os.replace(temporary, path)
    with contextlib.suppress(OSError):  # not every system can sync a folder
        _sync(folder)


def _remove_abandoned(folder: str, prefix: str) -> None:
    """Remove what killed processes of this host left while saving. Their ids follow `prefix`."""
    for name in os.listdir(folder) if os.name == "posix" else ():
        match = re.fullmatch(re.escape(prefix) + r"(\d{1,9})-\w+", name)
        try:
            if match:
                os.kill(int(match[1]), 0)
        except ProcessLookupError:
            shutil.rmtree(os.path.join(folder, name), ignore_errors=True)
        except PermissionError:
            pass  # alive, and another user's


def _sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextlib.contextmanager
def read(path: str) -> Iterator[tuple[Any, Contents]]:
    """The open safetensors file and its contents. A file of plain weights counts as a model alone."""
    from safetensors import SafetensorError, safe_open

    if not os.path.isfile(path):
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    try:
        file = safe_open(path, "pt")
    except (SafetensorError, ValueError) as error:
        raise ShardValueError(
            f"{path} is truncated, damaged or no safetensors file ({error}); use an earlier checkpoint"
        ) from error
    with file:
        try:
            stored = json.loads((file.metadata() or {}).get(_KEY, "null"))
            newer = stored is not None and stored["version"] > VERSION
            plain = stored is None or newer
            contents = Contents({}, None, None) if plain else Contents(*(stored[f] for f in Contents._fields))
        except (ValueError, KeyError, TypeError) as error:
            raise ShardValueError(f"{path} has damaged metadata ({error!r}); use an earlier checkpoint") from error
        if newer:
            raise ShardValueError(
                f"{path} has checkpoint format version {stored['version']}, newer than this release's "
                f"{VERSION}; upgrade poptorch_shard"
            )
        yield file, contents
