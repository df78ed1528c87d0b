"""gloo beside a process group that has only NCCL, so that the host's traffic neither fills a GPU nor waits for it.

torch's `new_group` would need the replicas outside the group too, and would change the names of the user's later
groups. So this is gloo's own object, which torch.distributed does not know of.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .departures import Departures
from .distributed import DistributedChannel
from .meeting import Meeting, prefixed

_TRIAL_SECONDS = 30.0
_DIST: Any = dist  # its stubs lack the back ends' own classes


def _connect(store: Any, rank: int, size: int, timeout: float) -> Any:
    return _DIST.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))


def try_gloo(meeting: Meeting) -> tuple[int, str] | None:
    """The first member that gloo fails on, and why. A cluster that is set up for NCCL may give it a wrong address.

    Each tries alone first, since an old gloo would wait for minutes for a member that has no address to give.
    """
    seconds = min(_TRIAL_SECONDS, meeting.timeout / 3)
    for place in [(_DIST.HashStore(), 0, 1), (prefixed("trial", meeting.store), meeting.rank, meeting.size)]:
        trial = problem = None
        try:
            trial = _connect(*place, seconds)
            trial.barrier().wait()
        except (RuntimeError, AttributeError) as error:  # the latter if torch was built without gloo
            problem = f"{error!s:.200}"
        for member, why in enumerate(meeting.gather(problem)):  # `trial` lasts until no peer needs it
            if why is not None:
                return member, why
    return None


class CompanionChannel(DistributedChannel):
    """Carries CPU tensors between the members of `process_group`, who are those of `meeting`."""

    def __init__(
        self,
        process_group: dist.ProcessGroup,
        ranks: tuple[int, ...],
        timeout: float,
        departures: Departures | None,
        meeting: Meeting,
    ) -> None:
        super().__init__(process_group, ranks, timeout, departures)
        store = prefixed("gloo", meeting.store)
        self._gloo = _connect(store, meeting.rank, meeting.size, timeout + 30)  # our own waits end sooner

    def _send_parts(self, received: Tensor, sent: Tensor, received_lengths: list[int], sent_lengths: list[int]) -> Any:
        return self._gloo.alltoall_base(received, sent, received_lengths, sent_lengths)

    def _reduce_in_place(self, total: Tensor, op: Any, overlaps: bool) -> Any:
        options = _DIST.AllreduceOptions()
        options.reduceOp = op
        return self._gloo.allreduce([total], options)

    def _broadcast_in_place(self, data: Tensor, src: int, overlaps: bool) -> Any:
        options = _DIST.BroadcastOptions()
        options.rootRank = self._order.index(src)
        return self._gloo.broadcast([data], options)
