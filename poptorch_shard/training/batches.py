"""Splitting a step's arguments, and reading its loss."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, Callable, Mapping, MutableMapping

import torch
from torch import Tensor

from ..collectives.errors import ShardTypeError, ShardValueError


def map_tensors(fn: Callable[..., Any], value: Any, path: str = "") -> Any:
    """`value` with each tensor in its tuples, lists, mappings and dataclasses replaced by `fn(tensor, path)`."""
    if isinstance(value, Tensor):
        return fn(value, path)
    if isinstance(value, (tuple, list)):
        items = [map_tensors(fn, item, f"{path}[{i}]") for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_tensors(fn, item, f"{path}[{key!r}]" if path else str(key))
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            item = map_tensors(fn, getattr(value, field.name), f"{path}.{field.name}")
            object.__setattr__(changed, field.name, item)
        return changed
    return value


def batch_size(args: tuple[Any, ...], kwargs: dict[str, Any], parts: int, why: str) -> int:
    """The size of dim 0 in all tensor arguments, which must be a multiple of `parts`."""
    sizes: dict[str, int] = {}
    map_tensors(lambda x, path: x.ndim and sizes.setdefault(path, len(x)), {"args": args, **kwargs})
    if len(set(sizes.values())) != 1:
        raise ShardValueError(
            f"to be split over {why}, the tensor arguments need one batch size on dim 0, got {sizes}; "
            "expand those that lack it"
        )
    size = next(iter(sizes.values()))
    for name, value in {**{f"args[{i}]": value for i, value in enumerate(args)}, **kwargs}.items():
        if isinstance(value, list) and len(value) == size and not any(path.startswith(f"{name}[") for path in sizes):
            raise ShardValueError(
                f"{name} is a list as long as the batch, but only tensors are split over {why}; make it a tensor, "
                "or a tuple if every part should get all of it"
            )
    if size % parts or not size:
        raise ShardValueError(
            f"a batch of {size} cannot be split equally over {why}; use a multiple of {parts}, "
            "for instance with drop_last=True"
        )
    return size


def part_of(batch: Any, index: int, parts: int) -> Any:
    """Part `index` of each tensor's dim 0."""
    return batch if parts == 1 else map_tensors(lambda x, _: x.chunk(parts)[index] if x.ndim else x, batch)


def loss_of(output: Any, loss_fn: Callable[[Any], Tensor] | None) -> Tensor:
    """`loss_fn(output)`, else the output itself, its `loss` or its last item."""
    loss: Any
    if loss_fn is not None:
        loss = loss_fn(output)
    elif isinstance(output, Mapping) or hasattr(output, "loss"):
        loss = output.get("loss") if isinstance(output, Mapping) else output.loss
    else:
        loss = output[-1] if isinstance(output, (tuple, list)) and output else output
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.60}"
        raise ShardTypeError(
            f"the loss must be a tensor of one element, got {got} from a {type(output).__name__}; "
            "give the model its labels, or pass loss_fn="
        )
    return torch.reshape(loss, ())
