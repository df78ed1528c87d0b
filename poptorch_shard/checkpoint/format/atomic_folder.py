"""Replacing several files of a folder in one step, while its other files stay.

A rename replaces only one name. So for a moment each of the names is a link, through one link that is renamed:

    config.json -> .saving/now/config.json          .saving/now -> old, and then -> new

A name that only one side has is a link to nothing on the other, and counts as absent. Then each link gives way to
the file that it shows. Wherever a save is killed, a reader sees all the old files or all the new, and the next save
tidies up.
"""

from __future__ import annotations

import os
import shutil
import time
from contextlib import contextmanager, suppress
from typing import Callable, Iterator

from ...collectives.errors import ShardError, ShardValueError
from .atomic import POLL_SECONDS, file_locks, mode_of_target, on_thread, sync

WORK = ".poptorch_shard-saving"
_LOCK, _OLD, _NEW, _NOW, _LINK = "lock", "old", "new", "now", "link"


@contextmanager
def replacing_in(
    folder: str, is_replaced: Callable[[str], bool], last: str, while_waiting: Callable[[], object]
) -> Iterator[str]:
    """An empty folder. If the block ends well, its files take the place of those in `folder` that `is_replaced`.

    Args:
        last: the file without which the others count for nothing.
        while_waiting: is called until all is on the disk.
    """
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise ShardValueError("it is a file; pass a folder")
    work = os.path.join(folder, WORK)
    try:
        os.makedirs(folder, exist_ok=True)
        with _locked(work, while_waiting):
            try:
                on_thread(lambda: _settle(folder), while_waiting)
                modes = {name: _mode(folder, name) for name in filter(is_replaced, os.listdir(folder))}
                os.mkdir(new := os.path.join(work, _NEW))
                yield new
                on_thread(lambda: _commit(folder, modes, last), while_waiting)
            finally:
                with suppress(OSError):  # what is left is whole, and the next save settles it
                    _settle(folder)
    except OSError as error:
        raise ShardError(f"{error}; the folder's previous model, if any, is unchanged") from error


def _mode(folder: str, name: str) -> int | None:
    try:
        return mode_of_target(os.path.join(folder, name))
    except ShardValueError as error:
        raise ShardValueError(f"its {name} is read-only or no regular file; pass another folder") from error


@contextmanager
def _locked(work: str, while_waiting: Callable[[], object]) -> Iterator[None]:
    """Wait for any other save into the folder. Its lock ends with its process, however that ends."""
    fcntl, path = file_locks(), os.path.join(work, _LOCK)
    while True:
        with suppress(FileExistsError):
            os.mkdir(work)
        if os.path.islink(work):
            raise ShardValueError(f"its {WORK} is a link, which no save has made; remove it")
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except FileNotFoundError:  # the other save has just ended
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                break
        except (BlockingIOError, FileNotFoundError):
            pass
        except OSError:  # this file system has no locks
            break
        os.close(descriptor)
        time.sleep(POLL_SECONDS)
        while_waiting()
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(path)
            os.rmdir(work)
        os.close(descriptor)


def _commit(folder: str, modes: dict[str, int | None], last: str) -> None:
    work = os.path.join(folder, WORK)
    old, new, now = (os.path.join(work, name) for name in (_OLD, _NEW, _NOW))
    names = sorted(os.listdir(new), key=lambda name: name == last)
    for name in names:
        if (mode := modes.get(name)) is not None:
            os.chmod(os.path.join(new, name), mode)
        sync(os.path.join(new, name), required=True)
    if not modes:  # nothing can be mixed up, so this needs no links, which some file systems lack
        for name in names:
            os.replace(os.path.join(new, name), os.path.join(folder, name))
        sync(folder)
        return
    os.mkdir(old)
    names = sorted({*names, *modes})
    for name in names:
        if os.path.islink(path := os.path.join(folder, name)):
            os.symlink(os.path.realpath(path), os.path.join(old, name))
        elif os.path.exists(path):
            os.link(path, os.path.join(old, name))
    _link(work, _OLD, now)
    for each in (old, new, work):
        sync(each)
    for name in names:
        _link(work, os.path.join(WORK, _NOW, name), os.path.join(folder, name))
    sync(folder)
    _link(work, _NEW, now)
    sync(work)
    with suppress(OSError):  # the save is done
        _settle(folder)


def _link(work: str, target: str, path: str) -> None:
    os.symlink(target, os.path.join(work, _LINK))
    os.replace(os.path.join(work, _LINK), path)


def _settle(folder: str) -> None:
    """Put the files that the links show in their place, and remove the rest of a save's work."""
    work = os.path.join(folder, WORK)
    if os.path.dirname(os.path.realpath(os.path.join(work, _NOW))) != os.path.realpath(work):
        raise OSError(f"{work} has a link that leads out of it, which no save has made; remove it")
    for name in os.listdir(folder):
        path, shown = os.path.join(folder, name), os.path.join(work, _NOW, name)
        if os.path.islink(path) and os.readlink(path) == os.path.join(WORK, _NOW, name):
            if os.path.lexists(shown):
                os.replace(shown, path)
            else:
                os.unlink(path)
    sync(folder)
    for name in set(os.listdir(work)) - {_LOCK}:
        if os.path.islink(path := os.path.join(work, name)):
            os.unlink(path)
        else:
            shutil.rmtree(path)
