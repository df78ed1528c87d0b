"""Makes einops take ShardTensors, through its private table of back ends."""

from __future__ import annotations

from einops._backends import TorchBackend


class _EinopsBackend(TorchBackend):
    """einops finds this among its back end's subclasses, and then takes ShardTensors."""

    framework_name = __name__

    def is_appropriate_type(self, tensor: object) -> bool:
        return hasattr(type(tensor), "_block") and type(tensor).__module__.startswith("poptorch_shard.")
