"""`save_pretrained`: a sharded model as the folder that transformers would write of the dense one."""

from __future__ import annotations

import copy
import json
import math
import os
import re
from functools import partial
from typing import Any, Iterator

from torch import Tensor, nn

from ..checkpoint.collect import collect
from ..checkpoint.format.atomic_folder import replacing_in
from ..checkpoint.format.container import pieces, within
from ..checkpoint.format.writer import Entry, write
from ..checkpoint.participants import Participants
from ..checkpoint.restore import some
from ..checkpoint.state import ModelState
from ..collectives.cuts import Box, dtype_name
from ..collectives.errors import ShardTypeError, ShardValueError, check_count
from ..compat import transformers as compat
from ..parameters.adapters import is_peft
from ..parameters.device_copies import fetch_weights
from ..parameters.fsdp import fully_sharded_modules
from .adapter_files import has_adapters, save_adapters
from .deferred import deferred, values_in
from .folder import CONFIG, GENERATION_CONFIG, INDEX, SAVE_ID, WEIGHTS
from .keys import DenseModel

_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB") -> None:
    """Write the dense model's weights and configs into `folder`, for transformers or `ps.hf.from_pretrained`.

    All replicas of the model's mesh must call this; the first one writes, a piece at a time. The folder's previous
    model stays whole until the new one is, and its other files stay. `max_shard_size` is the most that one file
    holds, in bytes or as in "500MB", unless a single tensor is larger.

    Of a model with LoRA adapters it writes only those, as peft does. For the whole, call `merge_and_unload` first.
    """
    if not isinstance(model, nn.Module):
        raise ShardTypeError(f"save_pretrained takes a transformers model, got {model!r:.80}")
    with Participants(model, f"cannot save {folder}") as participants:
        participants.agree_on_target(folder)
        if has_adapters(model):
            save_adapters(participants, model, os.fspath(folder))
            return
        pretrained = compat.as_pretrained(model)
        if pretrained is None or any(is_peft(module, "layer") for module in pretrained.modules()):
            raise ShardTypeError(
                f"this {type(model).__name__} is no transformers model, or is a part of a model with adapters; pass "
                "the transformers model or peft's, or use ps.save"
            )
        if getattr(pretrained, "is_quantized", False):
            raise ShardValueError(
                "the model is quantised, and this writes only plain weights. For those, call model.dequantize() first. "
                "To get this model back, load its original files with the same quantization_config"
            )
        compat.require_transformers()
        limit = _in_bytes(max_shard_size)
        fetch_weights(model)
        state = ModelState(pretrained)
        if others := [name for name, value in state.entries.items() if not isinstance(value, Tensor)]:
            raise ShardTypeError(f"a Hugging Face folder holds only tensors, and {some(others)} is none; use ps.save")
        shares = {
            name: state.share(name, state.entries[name]) for name in compat.saved_names(pretrained, state.entries)
        }
        participants.tell()  # so that nothing is written if any replica refuses
        collect(participants, shares, partial(_write_folder, participants, pretrained, os.fspath(folder), limit))


def _in_bytes(size: int | str) -> int:
    try:
        count = compat.parse_size(size) if isinstance(size, str) else size
    except (ValueError, OverflowError) as error:
        raise ShardValueError(f'max_shard_size must be a number of bytes or like "5GB", got {size!r}') from error
    return check_count("max_shard_size", count)


def _write_folder(participants: Participants, model: Any, folder: str, limit: int, entries: list[Entry]) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory

    dense = DenseModel(model)
    memo: dict[object, Any] = {}
    tensors = compat.as_stored(dense, {e.name: deferred(e.shape, e.dtype, partial(_fetch, e), memo) for e in entries})
    stored = {key: Entry(key, tuple(x.meta.shape), x.meta.dtype, partial(values_in, x)) for key, x in tensors.items()}
    split = split_state_dict_into_shards_factory(
        stored,
        get_storage_size=lambda entry: entry.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=limit,
    )
    participants.show_progress("Saving", sum(entry.nbytes for entry in entries))
    metadata = {"format": "pt", **({SAVE_ID: os.urandom(8).hex()} if split.is_sharded else {})}
    with replacing_in(folder, _is_models, CONFIG, while_waiting=participants.tell) as new:
        _write_configs(model, new)
        for name, keys in split.filename_to_tensors.items():
            with open(os.path.join(new, name), "xb") as file:
                write(file, [stored[key] for key in keys], metadata)
        if split.is_sharded:
            count = sum(math.prod(dense.shape_of(parameter)) for parameter in model.parameters())
            index = {"metadata": {"total_parameters": count, **split.metadata}, "weight_map": split.tensor_to_filename}
            with open(os.path.join(new, INDEX), "x", encoding="utf-8") as text:
                print(json.dumps(index, indent=2, sort_keys=True), file=text)


def _fetch(entry: Entry, out: Tensor, box: Box) -> Iterator[int]:
    for piece in pieces(box, entry.dtype):
        out[within(piece, box)].copy_(entry.source(piece))
        yield 0


def _is_models(name: str) -> bool:
    return name in (CONFIG, GENERATION_CONFIG, WEIGHTS, INDEX) or bool(_SHARD.fullmatch(name))


def _write_configs(model: Any, folder: str) -> None:
    kind = type(model).__bases__[-1] if model in fully_sharded_modules(model) else type(model)  # FSDP subclasses it
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype_name(model.dtype), [kind.__name__]
    if model.is_remote_code():
        compat.save_remote_code(kind, folder, config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
