"""Replacing a file in one step, so that a crash or a full disk leaves the previous one whole.

The new file grows under a hidden name beside the target. Its writer holds a lock on it, which ends with the
process however that ends. So a later save can tell what was abandoned, even where process ids repeat.
"""

from __future__ import annotations

import os
import platform
import re
import secrets
import stat
import threading
import time
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, Callable, Iterator, TypeVar

from ...collectives.errors import ShardError, ShardValueError

T = TypeVar("T")

_SCRATCH = re.compile(r"\..+\.saving-on-(?P<host>.*)-\d{1,9}-\w+", re.DOTALL)
_IDLE_SECONDS = 3600  # some network file systems do not show one host's locks to another
POLL_SECONDS = 0.05


@contextmanager
def replacing(path: str, while_waiting: Callable[[], object]) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if the block ends well. Calls a function until it is on the disk."""
    try:
        mode = mode_of_target(path)
        folder, name = os.path.split(os.path.realpath(path))
        os.makedirs(folder, exist_ok=True)
        on_thread(lambda: _remove_abandoned(folder), while_waiting)
        with _scratch(folder, name) as file:
            if mode is not None:
                os.chmod(file.name, mode)
            yield file
            file.flush()
            on_thread(lambda: _commit(file, folder, name), while_waiting)
    except OSError as error:
        raise ShardError(f"{error}; the previous file, if any, is unchanged") from error


def file_locks() -> Any:
    """The module `fcntl`, which Windows lacks. It cannot rename an open file either."""
    try:
        import fcntl
    except ImportError:
        raise ShardError(
            "replacing a file safely needs POSIX locks, and this system has no fcntl; save under Linux, macOS or WSL, "
            "or pass ps.full_state_dict(model) to torch.save"
        ) from None
    return fcntl


def mode_of_target(path: str) -> int | None:
    """The permissions to keep. Renaming would replace anything, so this refuses what a plain write would not."""
    if os.path.basename(path) in ("", ".", "..") or os.path.isdir(path):
        example = os.path.join(path, "model.safetensors")
        raise ShardValueError(f"that names a folder, and a checkpoint is one file; pass a path such as {example}")
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        raise ShardValueError("it is a pipe, socket or device, and no regular file; pass another path")
    if not mode & 0o222 or not os.access(path, os.W_OK):
        raise ShardValueError("it is read-only; make it writable, or pass another path")
    return mode & 0o777


@contextmanager
def _scratch(folder: str, name: str) -> Iterator[BinaryIO]:
    fcntl = file_locks()
    while True:
        path = os.path.join(folder, f".{name[:30]}.saving-on-{platform.node()}-{os.getpid()}-{secrets.token_hex(4)}")
        with open(path, "xb") as file:
            try:
                with suppress(OSError):  # where there are no locks, nothing is taken for abandoned either
                    fcntl.flock(file, fcntl.LOCK_EX)
                if os.path.exists(path):  # else another save removed it before it was locked
                    yield file
                    return
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(path)


def _remove_abandoned(folder: str) -> None:
    fcntl = file_locks()
    for match in filter(None, map(_SCRATCH.fullmatch, os.listdir(folder))):
        path, is_local = os.path.join(folder, match[0]), match["host"] == platform.node()
        with suppress(OSError):  # it is locked, gone or another user's
            if os.path.isfile(path) and (is_local or time.time() - os.path.getmtime(path) > _IDLE_SECONDS):
                with open(path, "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.unlink(path)


def _commit(file: BinaryIO, folder: str, name: str) -> None:
    os.fsync(file.fileno())
    os.replace(file.name, os.path.join(folder, name))
    sync(folder)


def sync(path: str, required: bool = False) -> None:
    """Wait until a file or folder is on the disk. Not every system can sync a folder."""
    with suppress(*[] if required else [OSError]):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def on_thread(action: Callable[[], T], while_waiting: Callable[[], object]) -> T:
    """Run `action` on another thread. An executor would refuse to in an `atexit` handler, where people save."""
    results: list[T] = []
    errors: list[BaseException] = []
    done = threading.Event()

    def run() -> None:
        try:
            results.append(action())
        except BaseException as error:
            errors.append(error)
        done.set()

    try:
        threading.Thread(target=run, name="checkpoint-sync").start()
    except RuntimeError:  # there, Python 3.12 starts no threads either
        run()
    while not done.wait(POLL_SECONDS):
        while_waiting()
    if errors:
        raise errors[0]
    return results[0]
