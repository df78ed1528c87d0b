"""Makes einops take a class that acts as a torch tensor but is none, through its private table of back ends."""

from __future__ import annotations

from einops._backends import TorchBackend

_kinds: list[type] = []


class _EinopsBackend(TorchBackend):
    """einops finds this among its back end's subclasses."""

    framework_name = __name__

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, tuple(_kinds))


def allow_in_einops(kind: type) -> None:
    """Have einops call torch's functions on objects of that class."""
    _kinds.append(kind)
