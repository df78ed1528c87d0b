"""The private names of Lightning that the package uses. Checked on Lightning 2.6.

`ShardStrategy` also overrides the private method `_configure_launcher`. torchmetrics has no setting for the group of
all metrics, and Fabric no end of its run, so `set_metrics_group` patches both. Checked on torchmetrics 1.9.
"""

from __future__ import annotations

from functools import wraps
from typing import Any

try:
    from lightning.fabric.strategies.parallel import ParallelStrategy
    from lightning.fabric.strategies.strategy import Strategy as _FabricBase
    from lightning.fabric.strategies.strategy import _BackwardSyncControl
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.strategies import Strategy as _TrainerBase
    from torchmetrics import Metric
except ImportError as error:
    raise ImportError(f"ShardStrategy needs Lightning 2.6 or later ({error}); pip install lightning") from error

BackwardSyncControl: Any = _BackwardSyncControl  # the base of what `fabric.no_backward_sync` calls
TrainerStrategy: Any = DDPStrategy
FabricStrategy: Any = ParallelStrategy
_SYNC = Metric.sync
_SETUPS: dict[Any, Any] = {base: base.setup_environment for base in (_FabricBase, _TrainerBase)}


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
    """Have the metrics of this process that name no group gather over this one, until the next strategy starts.

    None gives them back the world.
    """

    @wraps(_SYNC)
    def sync(self: Metric, dist_sync_fn: Any = None, process_group: Any = None, *args: Any, **kwargs: Any) -> None:
        _SYNC(self, dist_sync_fn, process_group or self.process_group or group, *args, **kwargs)

    def setup_environment(strategy: Any) -> None:
        set_metrics_group(None)
        _SETUPS[_TrainerBase if isinstance(strategy, _TrainerBase) else _FabricBase](strategy)

    Metric.sync = _SYNC if group is None else sync  # type: ignore[method-assign]
    for base, own in _SETUPS.items():
        base.setup_environment = own if group is None else setup_environment
