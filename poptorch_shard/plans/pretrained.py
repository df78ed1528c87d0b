"""Recognises transformers models, keeps them from saving shards, and weights their built-in loss."""

from __future__ import annotations

from typing import Any, Mapping

from torch import Tensor, nn

from ..collectives.errors import ShardValueError
from ..nn.record import record_of
from .families import CAUSAL_CLASSES


def is_pretrained(module: nn.Module) -> bool:
    """Whether `module` is a transformers model."""
    return hasattr(type(module), "save_pretrained")


def save_if_dense(module: Any, *args: Any, state_dict: Mapping[str, Tensor] | None = None, **kwargs: Any) -> Any:
    """Stands in for `save_pretrained`, which would write one replica's shards as if they were the model."""
    specs = record_of(module).specs
    dense = {name: specs[p].shape for name, p in module.named_parameters(remove_duplicate=False) if p in specs}
    if state_dict is None or any(state_dict[name].shape != dense[name] for name in dense.keys() & state_dict):
        raise ShardValueError(
            "save_pretrained would write one replica's shards. Call state = ps.full_state_dict(model) on all "
            "replicas, then model.save_pretrained(folder, state_dict=state) on one; or use ps.save"
        )
    return type(module).save_pretrained(module, *args, state_dict=dict(state_dict), **kwargs)


def loss_weights(model: nn.Module | None, kwargs: dict[str, Any], parts: int) -> list[float]:
    """What to multiply each part's loss by, so that their mean is the whole batch's loss.

    A transformers model averages over the labels that it does not ignore, and parts may differ in those.
    """
    labels = kwargs.get("shift_labels", kwargs.get("labels"))
    if model is None or parts == 1 or not isinstance(labels, Tensor) or labels.is_floating_point() or not labels.ndim:
        return [1.0] * parts
    pretrained = next(filter(is_pretrained, model.modules()), None)
    if pretrained is None:
        return [1.0] * parts
    causal = type(pretrained).__name__.endswith(CAUSAL_CLASSES)
    if causal and kwargs.get("num_items_in_batch") is not None:  # it divides by the whole batch's count
        return [float(parts)] * parts
    counted = (labels[..., 1:] if causal and "shift_labels" not in kwargs else labels) != kwargs.get(
        "ignore_index", -100
    )
    counts = counted.reshape(parts, -1).sum(1).tolist() if counted.numel() else [0]
    return [count * parts / sum(counts) for count in counts] if sum(counts) else [1.0] * parts
