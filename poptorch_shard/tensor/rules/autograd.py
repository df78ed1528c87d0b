"""Hooks and `torch.autograd`, with gradients as ShardTensors."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ...collectives.errors import ShardValueError
from ..dims import local_of
from ..dispatch import Func, rule
from ..shard_tensor import ShardTensor


@rule("Tensor.register_hook")
def register_hook(func: Func, x: ShardTensor, hook: Callable[[ShardTensor], Any]) -> Any:
    layout = ShardTensor(local_of(x).new_empty(0), x.spec)  # `x` itself would keep its own graph alive

    def on_block(grad: Tensor) -> Tensor | None:
        changed = hook(layout._from_gradient(grad))
        return None if changed is None else layout._as_gradient(changed)

    return func(local_of(x), on_block)


@rule("Tensor.retain_grad")
def retain_grad(func: Func, x: ShardTensor) -> None:
    func(local_of(x))


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, (Tensor, ShardTensor)) else list(value)


def _blocks(tensors: list[Any]) -> list[Any]:
    return [local_of(t) if isinstance(t, ShardTensor) else t for t in tensors]


def _upstream(outputs: list[Any], gradients: Any) -> list[Any]:
    def of(output: Any, gradient: Any) -> Any:
        if not isinstance(output, ShardTensor):
            return gradient.full_tensor() if isinstance(gradient, ShardTensor) else gradient
        if gradient is None and output.numel() != 1:
            raise ShardValueError(
                f"an output of shape {tuple(output.shape)} needs a gradient; pass one, or sum() first"
            )
        return torch.ones_like(local_of(output)) if gradient is None else output._as_gradient(gradient)

    listed = [None] * len(outputs) if gradients is None else _listed(gradients)
    if len(listed) != len(outputs):
        raise ShardValueError(f"{len(outputs)} outputs need as many gradients, got {len(listed)}")
    return list(map(of, outputs, listed))


@rule("autograd.grad", wraps_plain=False)
def grad(func: Func, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    if options.get("is_grads_batched"):
        raise ShardValueError("a ShardTensor has no batched gradients; loop over them")
    outputs, inputs = _listed(outputs), _listed(inputs)
    found = func(_blocks(outputs), _blocks(inputs), _upstream(outputs, grad_outputs), **options)
    return tuple(
        t._from_gradient(each) if isinstance(t, ShardTensor) and each is not None else each
        for t, each in zip(inputs, found)
    )


@rule("autograd.backward", wraps_plain=False)
def backward(func: Func, tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
    outputs, inputs = _listed(tensors), options.pop("inputs", None)
    func(_blocks(outputs), _upstream(outputs, grad_tensors), inputs=inputs and _blocks(_listed(inputs)), **options)
