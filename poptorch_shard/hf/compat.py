"""Every private name of transformers that the package uses. Each was checked on transformers 5.27."""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ..collectives.compat import COMPILED_PREFIX
from ..collectives.errors import ShardError


def unwrapped(model: nn.Module) -> Any:
    """The transformers model that `model` is, or that torch.compile has wrapped in it. Else None."""
    inner = getattr(model, COMPILED_PREFIX.rstrip("."), model)
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return inner if isinstance(inner, kind) else None


def require_transformers() -> None:
    """Raise unless there is a transformers with the tables that `ps.hf` reads."""
    try:
        from transformers.core_model_loading import apply_converters  # noqa: F401
    except ImportError as error:
        raise ShardError(f"this needs transformers 5.27 or later ({error}); pip install -U transformers") from error


def find_on_hub(name: str, file: str, hub: dict[str, Any]) -> str | None:
    """The path of a repository's file in the cache, where it is downloaded first. None if there is no such file."""
    from transformers.utils.hub import cached_file

    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)


def is_auto_class(kind: object) -> bool:
    """Whether `kind` is one such as `AutoModel`."""
    return isinstance(kind, type) and getattr(kind, "_model_mapping", None) is not None


def built_in_class(auto_class: Any, config: Any) -> Any:
    """The model class that is registered for `config`, if any."""
    from transformers.models.auto.auto_factory import _get_model_class

    return _get_model_class(config, auto_class._model_mapping) if type(config) in auto_class._model_mapping else None


def with_loader(kind: Any, load: Callable[[Any, Any], Any]) -> Any:
    """A class whose `from_pretrained` makes a true `kind`, and leaves its weights to `load(model, settings)`.

    That gets the model on the meta device and not yet tied, and returns the loading info.
    """
    members = {
        "__module__": kind.__module__,
        "config_class": kind.config_class,
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),
        "_load_pretrained_model": staticmethod(lambda model, _, __, settings: (load(model, settings), None)),
        "_finalize_model_loading": staticmethod(lambda _, __, info: info),
    }
    return type(kind)(kind.__name__, (kind,), members)


def on_meta(kind: Any, config: Any) -> Any:
    """A tied model without values."""
    from transformers.initialization import meta_device_safe_creation_ops

    with torch.device("meta"), meta_device_safe_creation_ops():
        return kind._from_config(config)


def loading_info(model: Any, missing: set[str], unexpected: set[str], mismatched: set[Any]) -> Any:
    """transformers' account of a load, without the names that the model says to ignore."""
    from transformers.utils.loading_report import LoadStateDictInfo

    info = LoadStateDictInfo(missing, unexpected, mismatched, [], {}, set())
    model._adjust_missing_and_unexpected_keys(info)
    return info


def set_conversions(model: Any, conversions: list[Any]) -> None:
    """Have a save undo those of the `conversions` that a load has used."""
    model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]


def mark_loaded(tensor: Any) -> None:
    """Keep a later `init_weights` away from `tensor`."""
    tensor._is_hf_initialized = True


def saved_names(model: Any, tensors: dict[str, Tensor]) -> list[str]:
    """Those of a state dict's names that `save_pretrained` writes: one of each tied tensor."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    ignored = model._keys_to_ignore_on_save or ()
    tokens = {id(x): torch.empty(1, device="cpu") for x in tensors.values()}  # an empty shard has no address to go by
    return list(
        remove_tied_weights_from_state_dict({n: tokens[id(x)] for n, x in tensors.items() if n not in ignored}, model)
    )


def has_adapter(model: Any) -> bool:
    """Whether peft's layers were put into the model itself."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def parse_size(text: str) -> int:
    """The bytes in a size such as "5GB", as `save_pretrained` reads it. Checked on huggingface_hub 2.8."""
    from huggingface_hub.serialization._base import parse_size_to_int

    return parse_size_to_int(text)
