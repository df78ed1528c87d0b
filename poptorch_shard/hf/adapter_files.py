"""The files that peft writes for a model's adapters: "default" in the folder itself, and each other in a subfolder."""

from __future__ import annotations

import copy
import json
import os
from contextlib import ExitStack
from functools import partial
from typing import Any, Mapping

import torch
from torch import Tensor, nn

from ..checkpoint.collect import collect
from ..checkpoint.format.atomic_folder import replacing_in
from ..checkpoint.format.writer import Entry, write
from ..checkpoint.participants import Participants
from ..checkpoint.restore import list_names, some
from ..checkpoint.state import ModelState, plain_name
from ..collectives.errors import ShardValueError
from ..compat import torch as compat
from ..parameters.adapters import adapter_configs, is_peft
from ..parameters.device_copies import fetch_weights
from ..plans.adapted import check_method
from ..plans.wrappers import core_of
from .filling import fill
from .folder import Find, Folder, Listing, in_folder, read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
DEFAULT = "default"
_PREFIX = "base_model.model."  # of all keys, also if the adapters were put into the model itself
_EMBEDDINGS = ("embed_tokens", "lm_head")
# Settings that do not change what an adapter computes, or that its tensors' names and shapes show. Others must match.
_FREE_SETTINGS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("r", "rank_pattern", "bias", "modules_to_save"),
}
_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "nora", "eva")  # other initialisers change its weights too


def has_adapters(model: nn.Module) -> bool:
    """Whether `model` is peft's, or has been given adapters by transformers or peft."""
    model = compat.uncompiled(model)
    return is_peft(model, "model") or bool(vars(model).get("peft_config"))


def _folder_of(folder: str, adapter: str) -> str:
    return folder if adapter == DEFAULT else os.path.join(folder, adapter)


def _names(model: Any, state: ModelState, adapter: str, embeddings: Any) -> dict[str, str]:
    """For each key of the adapter's file, the name in the model. `embeddings` is peft's `save_embedding_layers`."""
    from peft import get_peft_model_state_dict

    # peft would gather the weights of `fully_shard`, and one replica alone may be here.
    blanks = {id(x): torch.empty(x.shape, device="meta") for x in state.entries.values() if isinstance(x, Tensor)}
    entries = {name: blanks.get(id(x), x) for name, x in state.entries.items()}
    tensors = {state.own_names[name]: x for name, x in entries.items()}
    stored = get_peft_model_state_dict(model, tensors, adapter, save_embedding_layers=embeddings)
    for path, module in model.named_modules() if embeddings else ():
        # peft stores the base of an adapted embedding too, but does not know it once it is sharded.
        if is_peft(module, "lora") and path.rpartition(".")[2] in _EMBEDDINGS and adapter in module.r:
            stored.update({key: x for key, x in tensors.items() if key.startswith(f"{path}.base_layer.")})
    names = {id(x): name for name, x in entries.items()}
    prefix = "" if is_peft(model, "model") else _PREFIX
    return {prefix + plain_name(key): names[id(x)] for key, x in stored.items()}


def save_adapters(participants: Participants, model: nn.Module, folder: str) -> None:
    """Write all adapters. Each is replaced in one step."""
    fetch_weights(model)
    model = compat.uncompiled(model)
    state, configs = ModelState(model), adapter_configs(model)
    for name, config in configs.items():
        check_method(name, config)
    shares = {name: state.share(name, x) for name, x in state.entries.items() if isinstance(x, Tensor)}
    participants.tell()  # so that nothing is written if any replica refuses
    collect(participants, shares, partial(_write_adapters, participants, model, state, folder))


def _write_adapters(
    participants: Participants, model: Any, state: ModelState, folder: str, entries: list[Entry]
) -> None:
    by_name = {entry.name: entry for entry in entries}
    files = {adapter: _names(model, state, adapter, embeddings="auto") for adapter in adapter_configs(model)}
    saved = {state.first_names[name] for names in files.values() for name in names.values()}
    trained = (name for name in dict.fromkeys(state.first_names.values()) if state.entries[name].requires_grad)
    if lost := [name for name in trained if name not in saved]:
        raise ShardValueError(
            f"an adapter's file has no place for {some(lost)}, which this model trains; name their modules in "
            "modules_to_save, freeze them if they have not changed, or use ps.save"
        )
    for adapter, config in adapter_configs(model).items():
        with replacing_in(
            _folder_of(folder, adapter), (CONFIG, WEIGHTS).__contains__, CONFIG, participants.tell
        ) as new:
            _write_config(model, config, new)
            with open(os.path.join(new, WEIGHTS), "xb") as file:
                write(
                    file, [by_name[name]._replace(name=key) for key, name in files[adapter].items()], {"format": "pt"}
                )


def _write_config(model: nn.Module, config: Any, folder: str) -> None:
    config, core = copy.deepcopy(config), core_of(model)
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or vars(core).get("name_or_path") or None
    origin = {"base_model_class": type(core).__name__, "parent_library": type(core).__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else origin)


def list_adapter(find: Find) -> Listing:
    """The files of one adapter."""
    paths = {name: find(name) for name in (CONFIG, WEIGHTS)}
    for name in (name for name, path in paths.items() if path is None):
        raise ShardValueError(
            f"it has no {name}, so it is no adapter. If it has adapter_model.bin: nothing is unpickled here, so load "
            "it once with peft, and call its save_pretrained"
        )
    return Listing({WEIGHTS: str(paths[WEIGHTS])}, contents=read_json(CONFIG, str(paths[CONFIG])))


def is_adapter_folder(model: nn.Module, folder: str) -> bool:
    """Whether `folder` has the files of one of the model's adapters."""
    names = adapter_configs(model) if has_adapters(model) else ()
    return any(in_folder(_folder_of(folder, name))(CONFIG) for name in names)


def list_adapters(model: nn.Module, folder: str) -> dict[str, Listing]:
    """The files in `folder` for those of the model's adapters that it has."""
    finders = {name: in_folder(_folder_of(folder, name)) for name in adapter_configs(model)}
    return {name: list_adapter(find) for name, find in finders.items() if find(CONFIG)}


def load_adapters(
    participants: Participants, model: nn.Module, listings: Mapping[str, Listing], strict: bool
) -> list[str]:
    """Fill the model's adapters from their files. Returns the warnings."""
    fetch_weights(model)
    inner = compat.uncompiled(model)
    state, configs = ModelState(inner), adapter_configs(inner)
    missing, unexpected = [f"the adapter {name!r}" for name in configs if name not in listings], []
    sources = []
    with ExitStack() as stack:
        for adapter, listing in listings.items():
            _check_settings(adapter, configs[adapter], listing.contents)
            folder, needed = Folder(participants, listing, stack), _names(inner, state, adapter, embeddings=False)
            optional = {_PREFIX * (not is_peft(inner, "model")) + name: name for name in state.first_names}
            names = {**optional, **_names(inner, state, adapter, embeddings=True), **needed}
            missing += [key for key in needed if key not in folder.places]
            unexpected += [key for key in folder.places if key not in names]
            found = {names[key]: folder.tensor(key, state.entries[names[key]]) for key in folder.places if key in names}
            for name, x in found.items():
                if (shape := tuple(x.meta.shape)) != (own := state.share(name, state.entries[name]).shape):
                    raise ShardValueError(
                        f"it is another model's adapter: {name} has shape {shape} there and {own} here"
                    )
            sources.append((folder, found))
        lists = list_names(missing, unexpected)
        if lists and strict:
            raise ShardValueError(f"it is another model's adapter: {lists}")
        for folder, found in sources:
            fill(participants, model, folder, found)
    return [f"was loaded in part: {lists}"] if lists else []


def _check_settings(adapter: str, config: Any, stored: Mapping[str, Any]) -> None:
    """Raise if the weights would fit, but compute something else than they were trained to."""
    for field, own in config.to_dict().items():
        if field in stored and field not in _FREE_SETTINGS:
            is_free = field == "init_lora_weights" and own in _KEEP_THE_BASE and stored[field] in _KEEP_THE_BASE
            if not is_free and (stored[field] or None) != (json.loads(json.dumps(own, default=list)) or None):
                raise ShardValueError(
                    f"its adapter {adapter!r} has {field}={stored[field]!r}, and the model's {own!r}; give the dense "
                    "model an adapter with the saved config, and then shard it"
                )
