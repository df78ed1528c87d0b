"""The private names of Lightning that the package uses. Checked on Lightning 2.6.

`ShardStrategy` also overrides the private method `_configure_launcher`. One method of torchmetrics, which has no
setting for the group of all metrics, is patched here. Checked on torchmetrics 1.9.
"""

from __future__ import annotations

from functools import wraps
from typing import Any

try:
    from lightning.fabric.strategies.parallel import ParallelStrategy
    from lightning.fabric.strategies.strategy import _BackwardSyncControl
    from lightning.pytorch.strategies import DDPStrategy
    from torchmetrics import Metric
except ImportError as error:
    raise ImportError(f"ShardStrategy needs Lightning 2.6 or later ({error}); pip install lightning") from error

BackwardSyncControl: Any = _BackwardSyncControl  # the base of what `fabric.no_backward_sync` calls
TrainerStrategy: Any = DDPStrategy
FabricStrategy: Any = ParallelStrategy
_SYNC = Metric.sync


def set_backward_sync_control(strategy: Any, control: Any) -> None:
    """Give a strategy of Fabric's its `BackwardSyncControl`."""
    strategy._backward_sync_control = control


def is_under_fabric(strategy: Any) -> bool:
    """Whether Fabric has taken the strategy. Trainer keeps its precision under another name."""
    return strategy._precision is not None


def state_dicts_in(strategy: Any, state: Any, filters: Any) -> Any:
    """What Fabric would save of `state`, which holds modules and optimizers."""
    return strategy._convert_stateful_objects_in_state(state, filter=filters or {})


def syncs_batch_norm(strategy: Any) -> bool:
    """Whether Trainer was given `sync_batchnorm=True`."""
    return strategy._layer_sync is not None


def has_forward(module: Any) -> bool:
    """Whether a module can be called. A `LightningModule` need not be."""
    from lightning.pytorch import LightningModule
    from torch.nn import Module

    return type(module).forward not in (LightningModule.forward, Module.forward)


def set_metrics_group(group: Any) -> None:
    """Have the metrics of this process that name no group gather over this one. None gives them back the world."""

    @wraps(_SYNC)
    def sync(self: Metric, dist_sync_fn: Any = None, process_group: Any = None, *args: Any, **kwargs: Any) -> None:
        _SYNC(self, dist_sync_fn, process_group or self.process_group or group, *args, **kwargs)

    Metric.sync = _SYNC if group is None else sync  # type: ignore[method-assign]
