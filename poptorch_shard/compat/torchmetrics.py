"""The one patch of torchmetrics, which has no setting for the group of all metrics. Checked on torchmetrics 1.9."""

from __future__ import annotations

from functools import wraps
from typing import Any

from torchmetrics import Metric

_SYNC = Metric.sync


def set_default_group(group: Any) -> None:
    """Have the metrics of this process that name no group gather over this one. None gives them back the world."""

    @wraps(_SYNC)
    def sync(self: Metric, dist_sync_fn: Any = None, process_group: Any = None, *args: Any, **kwargs: Any) -> None:
        _SYNC(self, dist_sync_fn, process_group or self.process_group or group, *args, **kwargs)

    Metric.sync = _SYNC if group is None else sync  # type: ignore[method-assign]
