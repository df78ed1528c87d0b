"""How jobs and results cross between processes: as bytes, which outlive their sender."""

from __future__ import annotations

import io
from pickle import loads
from typing import Any

import cloudpickle
import torch

__all__ = ["dumps", "loads"]


def _rebuild(data: bytes, parameter: bool, requires_grad: bool, grad: torch.Tensor | None) -> torch.Tensor:
    tensor: torch.Tensor = torch.load(io.BytesIO(data), weights_only=False)
    tensor = torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)
    tensor.grad = grad
    return tensor


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # Plain pickling drops `.grad`, fails for newer dtypes, and sends all the storage behind a view.
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return super().reducer_override(value)
        data, file = value.detach(), io.BytesIO()
        if data.layout is torch.strided and data.untyped_storage().nbytes() > data.numel() * data.element_size():
            data = data.clone()
        torch.save(data, file)
        grad = value.grad if value.is_leaf else None
        args = (file.getvalue(), type(value) is not torch.Tensor, value.requires_grad, grad)
        return _rebuild, args, value.__dict__ or None, None, None, _set_attributes


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)


def dumps(value: Any) -> bytes:
    """Pickle anything that cloudpickle can, lambdas and closures included."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()
