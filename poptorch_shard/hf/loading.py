"""`ps.load`, which hands a checkpoint to `checkpoint/`, and itself loads what transformers has written."""

from __future__ import annotations

import os
import warnings
from contextlib import ExitStack
from typing import Any

from torch import nn

from ..checkpoint import files
from ..checkpoint.format.metadata import is_ours
from ..checkpoint.format.reader import Reader, open_file
from ..checkpoint.optimizers import Optimizer
from ..checkpoint.participants import Participants
from ..checkpoint.restore import list_names
from ..collectives.errors import ShardValueError
from ..compat import transformers as compat
from .adapter_files import is_adapter_folder, list_adapters, load_adapters
from .filling import fill
from .folder import Folder, Listing, in_folder, list_index, list_weights, read_config, refuse_quantised_files
from .keys import DenseModel, convert, state_tensors


def load(
    model: nn.Module, path: str | os.PathLike[str], optimizer: Optimizer | None = None, *, strict: bool = True
) -> Any:
    """Load a checkpoint into `model`, sharded in any way or dense, and return its `extra`.

    All replicas of the model's mesh must call this. Each reads its own slices, in place. A file that is damaged
    or does not fit is refused, and the model and optimizer are left as they were. Unless `strict`, names that
    only one side has are skipped, with a warning. With an `optimizer`, on the mesh that saved, the random state is
    restored too. A model on the meta device gets its memory here; what the file lacks stays on it.

    `path` may also be a Hugging Face folder, its index or its one safetensors file, which hold only weights.
    For a model with peft's adapters, it may be a folder of those.
    """
    files.check_order("ps.load", model, path, optimizer)
    with Participants(model, f"cannot load {path}") as participants, ExitStack() as stack:
        source = _source(model, os.fspath(path))
        seen = repr(list(source)) if isinstance(source, dict) else isinstance(source, Listing)
        if len(set(participants.tell(seen))) > 1:
            raise ShardValueError("the replicas see different files there; use a shared disk, or copy it to every host")
        if optimizer is not None and not isinstance(source, str):
            raise ShardValueError(
                "a Hugging Face model holds only weights; leave out optimizer, or pass a file of ps.save"
            )
        if isinstance(source, Listing):
            notes = _load_folder(participants, model, Folder(participants, source, stack), strict)
        elif isinstance(source, dict):
            notes = load_adapters(participants, model, source, strict)
    if isinstance(source, str):
        return files.load_file(model, source, optimizer, strict=strict)
    for note in notes:
        warnings.warn(f"{path} {note}", stacklevel=2)
    return None


def _source(model: nn.Module, path: str) -> Listing | dict[str, Listing] | str:
    """A Hugging Face model's files, those of each adapter, or the path of a file that needs no translation."""
    if is_adapter_folder(model, path):
        return list_adapters(model, path)
    if os.path.isdir(path):
        refuse_quantised_files(config := read_config(in_folder(path)))
        return list_weights(in_folder(path), config)
    parent, name = os.path.split(path)
    with open_file(path) as opened:
        if name.endswith(".json") and b"\0" not in opened.read(8):  # ps.save takes any name, and begins with a length
            refuse_quantised_files(read_config(in_folder(parent)))
            return list_index(in_folder(parent), name, path)
        if compat.as_pretrained(model) is None:
            return path
        opened.seek(0)
        file = Reader(opened)
    return path if is_ours(file) or file.tensors.keys() <= state_tensors(model).keys() else Listing({name: path})


def _load_folder(participants: Participants, model: nn.Module, folder: Folder, strict: bool) -> list[str]:
    pretrained, tensors = compat.as_pretrained(model), state_tensors(model)
    if pretrained is None:
        return fill(
            participants, model, folder, {key: folder.tensor(key, tensors.get(key)) for key in folder.places}, strict
        )
    compat.require_transformers()
    found, unexpected, misfits = convert(folder, DenseModel(pretrained), compat.conversions_of(pretrained))
    for misfit in misfits.values():
        raise ShardValueError(f"it holds another model's weights: {misfit.description}")
    filled = {id(tensors[name]) for name in found}
    absent = {name for name, x in tensors.items() if id(x) not in filled}
    info = compat.loading_info(pretrained, set(absent), unexpected, set())
    lists = list_names(sorted(info.missing_keys), sorted(info.unexpected_keys))
    if lists and strict:
        raise ShardValueError(f"its names are not the model's: {lists}; to load the rest, pass strict=False")
    fill(participants, model, folder, found, made_anew=absent - info.missing_keys)
    return [f"was loaded in part: {lists}"] if lists else []
