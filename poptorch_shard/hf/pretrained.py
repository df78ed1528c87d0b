"""`from_pretrained`: transformers builds the model as it always does, but we shard it and read its weights."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Mapping

from ..checkpoint.participants import Participants
from ..collectives.errors import ShardError, ShardTypeError, ShardValueError
from ..compat import transformers as compat
from ..layout.mesh import Mesh, as_mesh
from ..nn.styles import Style
from ..plans.parallelize import parallelize
from . import adapter_files
from .adapting import config_of
from .folder import (
    CONFIG,
    GENERATION_CONFIG,
    Find,
    Folder,
    Listing,
    in_folder,
    list_weights,
    read_config,
    refuse_quantised_files,
)
from .quantising import Quantising
from .weights import shard_and_fill

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_REFUSED = {
    ("device_map", "max_memory", "offload_folder", "offload_buffers"): "the mesh's device_type places the weights",
    ("tp_plan", "tp_size", "device_mesh", "distributed_config"): "mesh and plan say how the model is split",
    ("load_in_4bit", "load_in_8bit", "gguf_file"): "quantization_config= says how to quantise plain weights",
    ("state_dict", "from_tf", "from_flax"): "the weights come from safetensors files",
    ("adapter_kwargs", "adapter_name"): "adapter= says which adapter to load",
}


def from_pretrained(
    auto_class: Any,
    name_or_folder: str | os.PathLike[str],
    mesh: Mesh,
    plan: Mapping[str, Style] | None = None,
    *,
    adapter: Any = None,
    sequence_parallel: bool = False,
    quantization_config: Any = None,
    **kwargs: Any,
) -> Any:
    """What `ps.parallelize(auto_class.from_pretrained(name_or_folder, **kwargs), mesh, plan)` gives.

    But each replica reads only its own slices, and none holds the dense model. All replicas of the mesh must
    call this.

    Args:
        auto_class: one such as `AutoModelForCausalLM`, or a model's own class.
        name_or_folder: a model on the hub or the disk, whose weights are safetensors.
        adapter: a `peft.LoraConfig`, or the folder or hub name of a saved LoRA adapter. The result is then peft's
            model, whose adapter trains.
        sequence_parallel: as in `ps.parallelize`.
        quantization_config: transformers' config for bitsandbytes' 4-bit weights or torchao's int8 weights. They get
            the values that they have in the dense quantised model, and are frozen until `model.dequantize()`.
        kwargs: those of transformers' `from_pretrained`, except for devices and parallelism.
    """
    mesh = as_mesh(mesh)
    with Participants(mesh, f"cannot load {name_or_folder}") as participants, ExitStack() as stack:
        _check_arguments(auto_class, name_or_folder, kwargs)
        quantising = None if quantization_config is None else Quantising(quantization_config, mesh)
        name, hub = os.fspath(name_or_folder), {key: kwargs.pop(key) for key in _HUB_ARGUMENTS if key in kwargs}
        access: dict[str, Any] = {key: hub[key] for key in ("cache_dir", "local_files_only", "token") if key in hub}
        _finder(name, hub)  # which raises for a path that cannot be a name on the hub
        hub["revision"] = _commit(name, hub.get("revision"), access)
        find = _finder(name, hub)
        refuse_quantised_files(stored := read_config(find))
        if find(adapter_files.CONFIG):
            raise ShardValueError(f"it has an {adapter_files.CONFIG}; pass the base model, and this as adapter=")
        if isinstance(adapter, (str, os.PathLike)):
            with participants.about(f"the adapter {adapter}"):
                adapter = participants.wait_for(partial(_list_adapter, os.fspath(adapter), access))
        adapter_config = None if adapter is None else config_of(adapter)
        if not find(CONFIG) and kwargs.get("config") is None:
            if not os.path.isdir(name):
                compat.find_on_hub(name, CONFIG, hub, is_needed=True)
            raise ShardValueError(f"it has no {CONFIG}; copy or download it again, or pass config=")
        kind = _class_for(auto_class, name, hub, kwargs) if compat.is_auto_class(auto_class) else auto_class
        config = kwargs["config"].to_dict() if hasattr(kwargs.get("config"), "to_dict") else stored
        refuse_quantised_files(config)
        folder = Folder(
            participants, participants.wait_for(partial(_fetch, find, kind, config, kwargs.get("variant"))), stack
        )

        shard = partial(parallelize, mesh=mesh, plan=plan, sequence_parallel=sequence_parallel)
        loaded: list[Any] = []

        def read_weights(model: Any, settings: Any) -> Any:
            outer, info = shard_and_fill(
                participants, model, shard, folder, settings, stored, adapter_config, quantising
            )
            if quantising is not None:
                quantising.mark(model)
            loaded.append(outer)
            return info

        result = compat.with_loader(kind, read_weights).from_pretrained(
            name, **{**hub, "force_download": False}, **kwargs
        )
        if not loaded:
            raise ShardError(f"{kind.__name__} has read its weights in its own way; use that, then ps.parallelize")
        if adapter is None:
            return result
        if isinstance(adapter, Listing):
            adapter_files.load_adapters(participants, loaded[0], {adapter_files.DEFAULT: adapter}, strict=True)
        return (loaded[0].eval(), *result[1:]) if isinstance(result, tuple) else loaded[0].eval()


def _check_arguments(auto_class: Any, name: object, kwargs: dict[str, Any]) -> None:
    compat.require_transformers()
    from transformers import PreTrainedModel

    if not compat.is_auto_class(auto_class) and PreTrainedModel not in getattr(auto_class, "__mro__", ()):
        raise ShardTypeError(f"auto_class must be a class such as AutoModelForCausalLM, got {auto_class!r:.80}")
    if not isinstance(name, (str, os.PathLike)):
        raise ShardTypeError(f"name_or_folder must be a string or a path, got {name!r:.80}")
    for keys, why in _REFUSED.items():
        for key in keys:
            if (value := kwargs.pop(key, None)) is not None and value is not False:
                raise ShardValueError(f"ps.hf.from_pretrained does not take {key}, since {why}; leave it out")
    if "is_trainable" in kwargs:
        raise ShardValueError(
            "ps.hf.from_pretrained does not take is_trainable, since a saved adapter always trains; leave it out, "
            "and to freeze the adapter call model.requires_grad_(False)"
        )
    kwargs.setdefault("use_kernels", False)  # else a model on a GPU would need the hub to load, and again to train
    # With True, transformers would ask the hub to convert a model that has none.
    if kwargs.pop("use_safetensors", None) is False:
        raise ShardValueError("use_safetensors=False asks for .bin files, and nothing is unpickled; leave it out")


def _finder(name: str, hub: dict[str, Any]) -> Find:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined, unused-ignore]

    if os.path.isdir(name):
        return in_folder(os.path.join(name, hub.get("subfolder") or ""))
    if os.path.exists(name):
        raise ShardValueError("it is a file; pass the model's folder, or build the model and use ps.load")
    try:
        validate_repo_id(name)
    except ValueError:
        raise FileNotFoundError(f"there is no folder at {name}, and that cannot be a name on the hub") from None
    return partial(compat.find_on_hub, name, hub=hub)


def _commit(name: str, revision: str | None, access: dict[str, Any]) -> str | None:
    """The commit that `revision` stands for, so that all files are of one. If that fails, finding a file says why."""
    from huggingface_hub import HfApi, is_offline_mode

    if not os.path.isdir(name):
        is_local = access.get("local_files_only") or is_offline_mode()
        with suppress(Exception):
            return HfApi().resolve_revision(name, revision=revision, **{**access, "local_files_only": is_local})
    return revision


def _list_adapter(name: str, hub: dict[str, Any]) -> Listing:
    find = _finder(name, hub)
    if not os.path.isdir(name):
        compat.find_on_hub(name, adapter_files.CONFIG, hub, is_needed=True)
    return adapter_files.list_adapter(find)


def _fetch(find: Find, kind: Any, config: Mapping[str, Any], variant: str | None) -> Listing:
    """Download all that is still needed."""
    listing = list_weights(find, config, variant)
    if listing.index_name and not isinstance(listing.contents.get("metadata"), dict):
        raise ShardValueError(f'{listing.index_name} lacks "metadata", which transformers needs; add an empty one')
    extra = {name: path for name in getattr(kind.config_class, "extra_files", ()) if (path := find(name))}
    find(GENERATION_CONFIG)
    return listing._replace(paths={**listing.paths, **extra})


def _class_for(auto_class: Any, name: str, hub: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """The model's own class. Moves the config's settings in `kwargs` into a config there, as an auto class does."""
    from transformers import AutoConfig, PreTrainedConfig

    config, code_revision = kwargs.pop("config", None), kwargs.pop("code_revision", None)
    kept: dict[str, Any] = {
        key: kwargs.pop(key) for key in ("dtype", "torch_dtype", "trust_remote_code") if key in kwargs
    }
    trusted = kept.get("trust_remote_code", False)
    if not isinstance(config, PreTrainedConfig):
        options = {"code_revision": code_revision, "trust_remote_code": trusted, **hub, **kwargs}
        config, unused = AutoConfig.from_pretrained(config or name, return_unused_kwargs=True, **options)
        kwargs.clear()
        kwargs.update(unused)
    kind: Any = compat.built_in_class(auto_class, config)
    reference = (getattr(config, "auto_map", None) or {}).get(auto_class.__name__)
    if reference and trusted and (kind is None or kind.__module__.startswith("transformers.")):
        kind = compat.remote_class(auto_class, reference, name, code_revision=code_revision, **hub)
    elif kind is None:
        advice = "pass trust_remote_code=True if you trust its code" if reference else "use another class"
        raise ShardValueError(f"{auto_class.__name__} has no model for a {type(config).__name__}; {advice}")
    elif kind.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    kwargs.update(kept, config=config)
    return kind
