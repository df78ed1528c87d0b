"""Recognises transformers models, keeps them from saving shards, and knows the arguments of their loss."""

from __future__ import annotations

from typing import Any, Mapping

from torch import Tensor, nn

from ...collectives.errors import ShardValueError
from ...parameters.holding import holding_of
from ...parameters.quantised import QUANTISE_ON_LOAD
from ...parameters.record import record_of

IGNORED_LABEL = -100


def is_pretrained(module: nn.Module) -> bool:
    """Whether `module` is a transformers model."""
    return hasattr(type(module), "save_pretrained")


def has_pretrained(model: nn.Module) -> bool:
    """Whether `model` is one, or wraps one."""
    return any(map(is_pretrained, model.modules()))


def refuse_quantised(model: nn.Module) -> None:
    """Raise if transformers has quantised a part of `model`."""
    for module in model.modules():
        if vars(module).get("is_quantized") is True:
            method = vars(module).get("quantization_method")
            raise ShardValueError(
                f"this {type(module).__name__} is quantised, by {getattr(method, 'value', method)}, and only plain "
                f"weights can be cut into shards; {QUANTISE_ON_LOAD}"
            )


def save_if_dense(module: Any, *args: Any, state_dict: Mapping[str, Tensor] | None = None, **kwargs: Any) -> Any:
    """Stands in for `save_pretrained`, which would write one replica's shards as if they were the model."""
    specs = record_of(module).specs
    dense = {name: specs[p].shape for name, p in module.named_parameters(remove_duplicate=False) if p in specs}
    if state_dict is None or any(
        state_dict[name].shape != dense[name] or holding_of(state_dict[name]) for name in dense.keys() & state_dict
    ):
        raise ShardValueError(
            "save_pretrained would write one replica's shards. Call ps.hf.save_pretrained(model, folder) on all "
            "replicas, or use ps.save"
        )
    return type(module).save_pretrained(module, *args, state_dict=dict(state_dict), **kwargs)


def argument(named: Mapping[str, Any], name: str) -> Any:
    """A step's argument, also from inside a dict that holds the batch."""
    return next((value for path, value in named.items() if path == name or path.endswith(f"[{name!r}]")), None)


def refuse_whole_count(named: Mapping[str, Any]) -> None:
    """Raise if a data replica's own arguments tell the model to divide by a count of the whole batch."""
    if argument(named, "num_items_in_batch") is not None:
        raise ShardValueError(
            'with batch="local", num_items_in_batch could be this replica\'s count or that of all; '
            "leave it out, since the step counts the labels itself"
        )
