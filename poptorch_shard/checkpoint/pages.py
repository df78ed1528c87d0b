"""Makes new memory resident in bulk. Faulting it in a page at a time costs a quarter of a load."""

from __future__ import annotations

import ctypes
import mmap
import sys
from typing import Iterable, Iterator

from torch import Tensor

from ..parameters.fsdp import local_part

_POPULATE_WRITE = 23  # from Linux 5.14; only advice, which older ones refuse


def populate(tensors: Iterable[Tensor]) -> Iterator[int]:
    """The steps, for `Participants.work`, that do so for tensors which are about to be filled."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    for tensor in map(local_part, tensors):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.numel() * tensor.element_size() - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        if tensor.device.type == "cpu" and length > 0:
            libc.madvise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(length), _POPULATE_WRITE)
            yield 0
