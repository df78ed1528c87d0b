"""The private names and internal modules of transformers that the package uses. Checked on 5.17 and 5.27."""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib
import sys
from types import SimpleNamespace
from typing import Any, Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..collectives.errors import ShardError
from .torch import uncompiled

# Recognising models


def require_transformers() -> None:
    """Raise unless there is a transformers with the tables that `ps.hf` reads."""
    try:
        import transformers
    except ImportError as error:
        raise ShardError(f"this needs transformers 5.17 or later ({error}); pip install transformers") from error
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 17):
        raise ShardError(f"this needs transformers 5.17 or later, not {transformers.__version__}; upgrade it")


def as_pretrained(model: nn.Module) -> Any:
    """The transformers model that `model` is, or that torch.compile has wrapped in it. Else None."""
    inner = uncompiled(model)
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return inner if isinstance(inner, kind) else None


def is_auto_class(kind: object) -> bool:
    """Whether `kind` is one such as `AutoModel`."""
    return isinstance(kind, type) and getattr(kind, "_model_mapping", None) is not None


# Finding and building a model


def find_on_hub(name: str, file: str, hub: dict[str, Any], is_needed: bool = False) -> str | None:
    """The path of a repository's file in the cache, where it is downloaded first.

    A file that is absent or out of reach gives None. If it `is_needed`, transformers raises and says why.
    """
    from transformers.utils.hub import cached_file

    return cached_file(name, file, _raise_exceptions_for_missing_entries=is_needed, **hub)


def built_in_class(auto_class: Any, config: Any) -> Any:
    """The model class that is registered for `config`, if any."""
    from transformers.models.auto.auto_factory import _get_model_class

    return _get_model_class(config, auto_class._model_mapping) if type(config) in auto_class._model_mapping else None


def remote_class(auto_class: Any, reference: str, name: str, **hub: Any) -> Any:
    """The model class that a repository's own code defines, prepared as `auto_class` would prepare it."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module
    from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

    kind: Any = get_class_from_dynamic_module(reference, name, **hub)
    kind.register_for_auto_class(auto_class)
    return add_generation_mixin_to_remote_model(kind)


def with_loader(kind: Any, read_weights: Callable[[Any, Any], Any]) -> Any:
    """A class whose `from_pretrained` makes a true `kind`, and leaves its weights to `read_weights(model, settings)`.

    That gets the model on the meta device and not yet tied, and returns the loading info.
    """
    members = {
        "__module__": kind.__module__,
        "config_class": kind.config_class,
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),
        "_load_pretrained_model": staticmethod(lambda model, _, __, settings: (read_weights(model, settings), None)),
        "_finalize_model_loading": staticmethod(lambda _, __, info: info),
    }
    return type(kind)(kind.__name__, (kind,), members)


def on_meta(kind: Any, config: Any) -> Any:
    """A tied model without values."""
    from transformers.initialization import meta_device_safe_creation_ops

    with torch.device("meta"), meta_device_safe_creation_ops():
        return kind._from_config(config)


# Loading weights


def planned_dtypes(settings: Any, names: Iterable[str]) -> dict[str, torch.dtype]:
    """For those of the `names` that a load gives a dtype of their own, such as float32 for a router."""
    from transformers.core_model_loading import build_glob_alternation

    globs = [(build_glob_alternation([pattern])[0], dtype) for pattern, dtype in settings.dtype_plan.items()]
    return {name: dtype for name in names for glob, dtype in globs if glob.search(name)}


def loading_info(model: Any, missing: set[str], unexpected: set[str], mismatched: set[Any]) -> Any:
    """transformers' account of a load, without the names that the model says to ignore."""
    from transformers.utils.loading_report import LoadStateDictInfo

    info = LoadStateDictInfo(missing, unexpected, mismatched, [], {}, set())
    model._adjust_missing_and_unexpected_keys(info)
    return info


def loader_logger() -> Any:
    """Where transformers' own loader writes its warnings."""
    from transformers.utils import logging

    return logging.get_logger("transformers.modeling_utils")


def log_report(model: Any, settings: Any, info: Any) -> None:
    """Log the table of missing, unexpected and mismatched weights."""
    from transformers.utils.loading_report import log_state_dict_report

    log_state_dict_report(model, settings.pretrained_model_name_or_path, True, info, loader_logger())


SKIP_INITIALISER = "_is_hf_initialized"  # transformers' initialisers pass over a tensor that has this attribute


def mark_loaded(tensor: Any) -> None:
    """Keep a later `init_weights` away from `tensor`."""
    setattr(tensor, SKIP_INITIALISER, True)


def initialiser_of(model: nn.Module) -> Any:
    """A transformers model's function that initialises one of its modules, if it has one."""
    return getattr(type(model), "_init_weights", None) and model._init_weights


def unmark_quantised(model: Any) -> None:
    """Take away all that says that the model is quantised, and keep what a save needs of its load."""
    conversions = model._weight_conversions
    model.hf_quantizer.remove_quantization_config(model)
    model._weight_conversions = conversions
    vars(model).pop("is_loaded_in_4bit", None)
    for module in model.modules():
        vars(getattr(module, "config", module)).pop("_is_quantized", None)


# Converting between a folder's tensors and a model's


def conversions_of(model: Any) -> list[Any]:
    """The renamings and conversions that lead from a folder's tensors to the model's."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model)


def renamed_keys(
    keys: Iterable[str], conversions: list[Any], prefix: str, wanted: dict[str, Tensor]
) -> Iterator[tuple[str, str, str | None, Any]]:
    """Each stored key in the loader's order, with its name in the model, and any pattern and converter that take it."""
    from transformers import core_model_loading as core

    renamings = [each for each in conversions if isinstance(each, core.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, core.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for key in sorted(keys, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        yield key, name, pattern, by_pattern[pattern] if pattern else None


def set_conversions(model: Any, conversions: list[Any]) -> None:
    """Have a save undo those of the `conversions` that a load has used."""
    model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]


def as_stored(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The model's `tensors` under the keys and in the forms that `save_pretrained` writes."""
    from transformers.core_model_loading import revert_weight_conversion

    stored: dict[str, Any] = revert_weight_conversion(model, dict(tensors))
    return stored


# Saving


def saved_names(model: Any, tensors: dict[str, Tensor]) -> list[str]:
    """Those of a state dict's names to write: all, but only one of those that a load will tie again."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    ignored, ties = model._keys_to_ignore_on_save or (), model.get_expanded_tied_weights_keys(all_submodels=True)

    def identity(name: str) -> tuple[int, str]:
        source = name
        for _ in ties:  # a source may itself be tied
            source = ties.get(source, source)
        return id(tensors[name]), source

    # An empty shard has no address to go by.
    tokens = {identity(name): torch.empty(1, device="cpu") for name in tensors}
    kept = {name: tokens[identity(name)] for name in tensors if name not in ignored}
    return list(remove_tied_weights_from_state_dict(kept, model))


def save_remote_code(kind: type, folder: str, config: Any) -> None:
    """Copy the files that define a repository's own model class into `folder`, and name them in `config`."""
    from transformers.dynamic_module_utils import custom_object_save

    custom_object_save(object.__new__(kind), folder, config=config)


def parse_size(text: str) -> int:
    """The bytes in a size such as "5GB", as `save_pretrained` reads it. Checked on huggingface_hub 2.8."""
    from huggingface_hub.serialization._base import parse_size_to_int

    return parse_size_to_int(text)


# What the plans need

TP_PLAN, LOSS_FUNCTION, IMPLEMENTATION = "_tp_plan", "_loss_function", "_attn_implementation"
STOPPING_CRITERIA = "_get_stopping_criteria"  # the method that makes those of `generate`
CACHE_SHAPE = "_get_static_cache_init_shape"  # by which `generate` sizes a static cache, unless it returns None
# The attributes of a model that takes kernels from the hub, and of a module that has been given one.
USES_KERNELS, KERNEL_SOURCE = "_use_kernels", "_kernel_repo"
# Methods that pick attention weights by the dense model's head numbers, and what a user asks for to get there.
NEED_ALL_HEADS = {"_extract_token_timestamps": "return_token_timestamps"}


# Attention and the loss


def attention_table() -> Any:
    """The attention functions that a config can name."""
    return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS


def as_implementation(name: str) -> dict[str, Any]:
    """The attributes that make one config, and none of its sub-configs, name that attention function."""
    return {"_attn_implementation_internal": name}


def implementation_of(config: object) -> str | None:
    """The name of a config's attention function, such as "sdpa". None for anything but a config."""
    return (config._attn_implementation or "eager") if hasattr(config, "_attn_implementation") else None


def attention_function(module: nn.Module, config: object) -> Callable[..., Any] | None:
    """The function that `module` would call. The eager one lies beside its class."""
    if implementation_of(config) != "eager":
        return attention_table().get(implementation_of(config))  # type: ignore[no-any-return]
    files = (sys.modules.get(kind.__module__) for kind in type(module).__mro__)
    return next(filter(None, (getattr(file, "eager_attention_forward", None) for file in files)), None)


def has_own_loss(model: nn.Module) -> bool:
    """Whether the user has set the model's `loss_function`. Ours has a `head`."""
    return "_loss_function" in vars(model) and not hasattr(model._loss_function, "head")


def as_loss_function(function: Callable[..., Any]) -> dict[str, Any]:
    """The attributes that make `function` a model's `loss_function`."""
    return {"_loss_function": function}


# Trainer. Ours also overrides these private methods: _save_checkpoint, _save_optimizer_and_scheduler,
# _load_from_checkpoint, _load_best_model, _load_optimizer_and_scheduler, _load_rng_state and _has_mixed_mesh_grads.


def base_class(package: str, name: str) -> Any:
    """A class to inherit from. Without its package that is `object`, and `require_trainer` then raises."""
    try:
        return getattr(importlib.import_module(package), name)
    except ImportError:
        return object


def require_trainer() -> None:
    """Raise unless transformers' Trainer can run."""
    require_transformers()
    if base_class("accelerate", "Accelerator") is object:
        raise ShardError("ps.hf.Trainer needs accelerate; pip install accelerate")


@functools.lru_cache(maxsize=None)
def around_skipping(wrapper: Callable[..., Any]) -> None:
    """Have a Trainer that resumes call `wrapper(accelerate's function, loader, count)`. 5.17 has no method for it."""
    home: Any = importlib.import_module("transformers.trainer")
    home.skip_first_batches = functools.partial(wrapper, home.skip_first_batches)


def for_one_process(args: Any, position: int, count: int, device: torch.device) -> Any:
    """A copy of `TrainingArguments` with which Trainer never communicates, and only one replica logs and saves."""
    from accelerate.utils import DistributedType  # type: ignore[import-untyped, unused-ignore]

    args = copy.copy(args)
    place = {"num_processes": count, "process_index": position, "local_process_index": position}
    args.distributed_state = SimpleNamespace(distributed_type=DistributedType.NO, device=device, **place)
    vars(args).update(_setup_devices=device, _n_gpu=int(device.type == "cuda"))
    args.average_tokens_across_devices = False
    args.accelerator_config = dataclasses.replace(args.accelerator_config, dispatch_batches=False)
    return args


def has_own_format(trainer: Any) -> bool:
    """Whether the trainer's class replaces the method that writes a model's folder."""
    return type(trainer)._save is not base_class("transformers", "Trainer")._save


def save_in_own_format(trainer: Any, folder: str) -> None:
    """Have the trainer's own class write the model's folder."""
    trainer._save(folder)


def count_labels(trainer: Any, batch: Any) -> Tensor | None:
    """What Trainer would pass as `num_items_in_batch` for this batch alone."""
    count: Tensor | None = trainer._get_num_items_in_batch([batch], trainer.args.device)
    return count
