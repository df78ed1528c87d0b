"""`ps.load`, which hands a checkpoint to `checkpoint/`, and itself loads what transformers has written."""

from __future__ import annotations

import os
import warnings
from contextlib import ExitStack
from typing import Any, Mapping

from torch import nn

from ..checkpoint import files
from ..checkpoint.crew import Crew
from ..checkpoint.format import Contents, is_ours
from ..checkpoint.meta import allocated, initialise
from ..checkpoint.optimizers import Optimizer
from ..checkpoint.pages import populate
from ..checkpoint.reader import Reader, open_file
from ..checkpoint.restore import ModelLoader, list_names
from ..collectives.errors import ShardValueError
from ..training import ipu
from . import compat
from .deferred import Deferred
from .folder import Folder, Listing, Weights, in_folder, list_index, list_weights, read_config, refuse_quantised
from .keys import DenseModel, match, tensors_of


def load(
    model: nn.Module, path: str | os.PathLike[str], optimizer: Optimizer | None = None, *, strict: bool = True
) -> Any:
    """Load a checkpoint into `model`, sharded in any way or dense, and return its `extra`.

    All replicas of the model's mesh must call this. Each reads its own slices, in place. A file that is damaged
    or does not fit is refused, and the model and optimizer are left as they were. Unless `strict`, names that
    only one side has are skipped, with a warning. With an `optimizer`, on the mesh that saved, the random state is
    restored too. A model on the meta device gets its memory here; what the file lacks stays on it.

    `path` may also be a Hugging Face folder, its index or its one safetensors file, which hold only weights.
    """
    with Crew(model, f"cannot load {path}") as crew, ExitStack() as stack:
        source = _source(model, os.fspath(path))
        if len(set(crew.tell(isinstance(source, Listing)))) > 1:
            raise ShardValueError("the replicas see different files there; use a shared disk, or copy it to every host")
        if isinstance(source, Listing):
            if optimizer is not None:
                raise ShardValueError(
                    "a Hugging Face model holds only weights; leave out optimizer, or pass a file of ps.save"
                )
            notes = _load_folder(crew, model, Folder(crew, source, stack), strict)
    if not isinstance(source, Listing):
        return files.load(model, source, optimizer, strict=strict)
    for note in notes:
        warnings.warn(f"{path} {note}", stacklevel=2)
    return None


def _source(model: nn.Module, path: str) -> Listing | str:
    """A Hugging Face model's files, or the path of a file that needs no translation."""
    if os.path.isdir(path):
        refuse_quantised(config := read_config(in_folder(path)))
        return list_weights(in_folder(path), config)
    parent, name = os.path.split(path)
    with open_file(path) as opened:
        if name.endswith(".json") and b"\0" not in opened.read(8):  # ps.save takes any name, and begins with a length
            refuse_quantised(read_config(in_folder(parent)))
            return list_index(in_folder(parent), name, path)
        if compat.unwrapped(model) is None:
            return path
        opened.seek(0)
        file = Reader(opened)
    return path if is_ours(file) or file.tensors.keys() <= tensors_of(model).keys() else Listing({name: path})


def _load_folder(crew: Crew, model: nn.Module, folder: Folder, strict: bool) -> list[str]:
    pretrained, tensors = compat.unwrapped(model), tensors_of(model)
    if pretrained is None:
        return fill(crew, model, folder, {key: folder.tensor(key, tensors.get(key)) for key in folder.places}, strict)
    compat.require_transformers()
    from transformers.conversion_mapping import get_model_conversion_mapping

    found, unexpected, mismatched = match(folder, DenseModel(pretrained), get_model_conversion_mapping(pretrained))
    for *_, words in mismatched.values():
        raise ShardValueError(f"it holds another model's weights: {words}")
    filled = {id(tensors[name]) for name in found}
    absent = {name for name, x in tensors.items() if id(x) not in filled}
    info = compat.loading_info(pretrained, set(absent), unexpected, set())
    lists = list_names(sorted(info.missing_keys), sorted(info.unexpected_keys))
    if lists and strict:
        raise ShardValueError(f"its names are not the model's: {lists}; to load the rest, pass strict=False")
    fill(crew, model, folder, found, made_anew=absent - info.missing_keys)
    return [f"was loaded in part: {lists}"] if lists else []


def fill(
    crew: Crew,
    model: nn.Module,
    folder: Folder,
    found: Mapping[str, Deferred],
    strict: bool = False,
    made_anew: set[str] | frozenset[str] = frozenset(),
) -> list[str]:
    """Give the model what was `found`. If they are on meta, initialise what no file holds and the names `made_anew`.

    Returns the loader's warnings.
    """
    ipu.fetch_weights(model)  # or a later fetch would overwrite what is loaded
    with allocated(crew, model) as fresh:
        weights = ModelLoader(crew, model, Weights(folder, found), Contents(), strict)
        anew = {x for name, x in tensors_of(model).items() if name in made_anew}
        crew.tell()  # so that nothing changes if any replica refuses
        initialise(model, fresh.keys() - (weights.stored_tensors() - anew), fresh)
        ipu.weights_changed(model)
        crew.show_progress("Loading", weights.nbytes)
        crew.work(populate(fresh))
        weights.load()
        fresh.give_back(weights.skipped_tensors() - anew)
    return list(weights.warnings())
