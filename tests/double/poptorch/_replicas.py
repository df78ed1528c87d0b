"""Replicas as threads in lock step, and the groups that they form."""

import threading
import time
from typing import NamedTuple

from ._trace import Error
from .enums import CommGroupType

TIMEOUT = 60  # seconds


class Grouping(NamedTuple):
    """`total` replicas in groups of `size`, whose members are `stride` apart."""

    total: int
    stride: int
    size: int

    @classmethod
    def checked(cls, total, stride, size):
        if min(total, stride, size) < 1 or total % (stride * size):
            raise Error(f"invalid replica grouping {[total, stride, size]}")
        return cls(total, stride, size)

    @classmethod
    def of_type(cls, total, kind, size):
        size = {CommGroupType.All: total, CommGroupType.NoGrouping: 1}.get(kind, size)
        return cls.checked(total, total // size if kind == CommGroupType.Orthogonal and size else 1, size)

    @property
    def count(self):
        return self.total // self.size

    def group(self, replica):
        return replica % self.stride + self.stride * (replica // (self.stride * self.size))

    def members(self, replica):
        return [r for r in range(self.total) if self.group(r) == self.group(replica)]


class Link:
    """Where all replicas meet. They run one program, so every exchange involves all of them."""

    def __init__(self, total):
        self.total = total
        self._barrier = threading.Barrier(total, timeout=TIMEOUT)
        self._slots = [None] * total

    def exchange(self, replica, step, value=None):
        self._slots[replica] = step, value
        self._barrier.wait()
        steps, values = zip(*self._slots)
        self._barrier.wait()  # nobody overwrites a slot that a slower replica has yet to read
        if len(set(steps)) > 1:
            raise Error(f"replicas traced different programs: they reached {steps}")
        return values

    def run(self, function):
        """`function(replica)` for each replica. The first failure is raised as it is."""
        results, errors = [None] * self.total, []

        def work(replica):
            try:
                results[replica] = function(replica)
            except BaseException as error:
                errors.append(error)  # before the abort, so it precedes the errors that the abort causes
                self._barrier.abort()

        threads = [threading.Thread(target=work, args=(r,), daemon=True) for r in range(self.total)]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + 2 * TIMEOUT
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        if errors:
            raise errors[0]
        if any(thread.is_alive() for thread in threads):
            self._barrier.abort()
            raise TimeoutError(f"a replica was still running after {2 * TIMEOUT} s")
        return results
