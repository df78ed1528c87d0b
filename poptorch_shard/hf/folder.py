"""The weights in a Hugging Face folder: one safetensors file, or an index and the files that it names."""

from __future__ import annotations

import json
import os
import re
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Optional

import torch
from torch import Tensor

from ..checkpoint.format import container
from ..checkpoint.format.reader import Reader, Stored
from ..checkpoint.participants import Participants
from ..checkpoint.verify import open_together, verify
from ..collectives.cuts import Box, dtype_name, itemsize
from ..collectives.errors import ShardError, ShardValueError
from .deferred import Deferred, deferred

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SAVE_ID = "poptorch_shard_save"  # in the metadata of each of several files: a random name for their save
_MAX_JSON_BYTES = 100_000_000
_CONVERT = "nothing is unpickled here, so load the model once with transformers, and call its save_pretrained"
_DEQUANTISE = "shards are cut from plain weights, so use the original model's, and pass quantization_config="

Find = Callable[[str], Optional[str]]  # the path of a folder's file, or None if there is no such file


class Listing(NamedTuple):
    """Where a model's weights are."""

    paths: dict[str, str]  # by the file's name
    index_name: str = ""
    contents: Mapping[str, Any] = {}  # the index's, or an adapter's config


@dataclass(frozen=True)
class _OnDisk:
    folder: str

    def __call__(self, name: str) -> str | None:
        return path if os.path.isfile(path := os.path.join(self.folder, name)) else None


def in_folder(folder: str) -> Find:
    """Looks on the disk."""
    return _OnDisk(folder)


def read_config(find: Find) -> dict[str, Any]:
    """The folder's config as it is stored, or an empty one."""
    return read_json(CONFIG, path) if (path := find(CONFIG)) else {}


def refuse_quantised_files(config: Mapping[str, Any]) -> None:
    """Raise if the config, or one inside it, describes quantised weights."""
    if any(isinstance(part, dict) and part.get("quantization_config") for part in (config, *config.values())):
        raise ShardValueError(f"it is quantised: {CONFIG} has a quantization_config; {_DEQUANTISE}")


def list_weights(find: Find, config: Mapping[str, Any], variant: str | None = None) -> Listing:
    """The files that transformers would read, if they are safetensors."""
    names = [f"{stem}.{variant}.{end}" if variant else f"{stem}.{end}" for stem, end in map(_split, (WEIGHTS, INDEX))]
    if (explicit := config.get("transformers_weights")) is not None:
        names = [_checked(CONFIG, explicit, (".safetensors", ".safetensors.index.json"))]
    for name in names:
        if path := find(name):
            return list_index(find, name, path) if name.endswith(".json") else Listing({name: path})
    present = os.listdir(find.folder or ".") if isinstance(find, _OnDisk) else []
    for name in sorted(name for name in present if re.search(r"-\d{5}-of-\d{5}\.safetensors$", name)):
        raise ShardValueError(
            f"it has {name}, but not the {names[-1]} that lists such files; copy or download it again"
        )
    raise ShardValueError(
        f"it has no {' or '.join(names)}; if it has .bin files, such as pytorch_model.bin: {_CONVERT}"
    )


def list_index(find: Find, index_name: str, path: str) -> Listing:
    """The files that an index names."""
    contents = read_json(index_name, path)
    places = contents.get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ShardValueError(f"{index_name} is no index of weights, since it has no weight_map; pass a model's folder")
    paths = {}
    for name in sorted({_checked(index_name, name, (".safetensors",)) for name in places.values()}):
        if (found := find(name)) is None:
            raise ShardValueError(f"{name} is missing, though {index_name} names it; copy or download it again")
        paths[name] = found
    return Listing(paths, index_name, contents)


def _split(name: str) -> list[str]:
    return name.rsplit(".", 1)


def _checked(source: str, name: object, endings: tuple[str, ...]) -> str:
    # Links may lead anywhere: the hub's cache is made of them.
    if not isinstance(name, str) or "\0" in name or PurePath(name).anchor or ".." in PurePath(name).parts:
        raise ShardValueError(f"{source} names {name!r}, which is no file inside its folder; use another copy")
    if not name.endswith(endings):
        raise ShardValueError(f"{source} names {name}, which is no safetensors file; {_CONVERT}")
    return name


def read_json(name: str, path: str) -> dict[str, Any]:
    """The object in the file `name`, which is at `path`."""
    with open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > _MAX_JSON_BYTES:
            raise ShardValueError(f"{name} has {size} bytes, above the limit of {_MAX_JSON_BYTES}; use another copy")
        try:
            contents = json.load(file)
        except (ValueError, RecursionError) as error:
            raise ShardValueError(f"{name} is truncated or no JSON ({error}); use another copy") from error
    if not isinstance(contents, dict):
        raise ShardValueError(f"{name} holds no JSON object; use another copy")
    return contents


class Folder:
    """The open files, checked against the index and found to be the same on all members. `stack` closes them.

    Attributes:
        readers: by the file's name.
        places: the name of each tensor's file.
    """

    def __init__(self, participants: Participants, listing: Listing, stack: ExitStack) -> None:
        self._participants = participants
        self._memo: dict[object, Any] = {}
        self.readers: dict[str, Reader] = {}
        self.places: dict[str, str] = {}
        if len(set(counts := participants.tell(len(listing.paths)))) > 1:
            raise ShardValueError(f"the replicas see different folders, with {counts} files of weights; copy it again")
        memory = memoryview(bytearray(min(container.PIECE_BYTES, max(map(os.path.getsize, listing.paths.values())))))
        for name, path in listing.paths.items():
            with participants.about(name):
                self.readers[name] = Reader(stack.enter_context(open_together(participants, path)), memory)
            for key in self.readers[name].tensors:
                if self.places.setdefault(key, name) != name:
                    raise ShardValueError(f"{key} is in both {self.places[key]} and {name}; use files of one save")
        for name, path in listing.paths.items() if len(listing.paths) > 1 else ():
            if os.stat(path).st_ino != self.readers[name].stamp[0]:  # so the files may be of two saves
                raise ShardError(f"{name} was replaced while the files were opened; load them again")
        self._refuse_two_saves()
        self._compare(listing)
        for name, reader in self.readers.items():
            with participants.about(name):
                verify(participants, reader)

    def tensor(self, key: str, target: Tensor | None = None) -> Deferred:
        """A stored tensor, in the dtype of the model's `target` for it."""
        shape, dtype, _, _ = self.readers[self.places[key]].tensors[key]
        if target is not None and _is_plain_float(target.dtype) and not _is_plain_float(dtype) and dtype != torch.bool:
            raise ShardValueError(f"it is quantised: {self.describe(key)} is {dtype_name(dtype)}; {_DEQUANTISE}")
        return deferred(shape, dtype if target is None else target.dtype, partial(self._fetch, key), self._memo)

    def describe(self, key: str) -> str:
        """A tensor's name and file, for an error."""
        return f"{key} in {self.places[key]}"

    def check_unchanged(self) -> None:
        """Raise if a file has been written to since it was opened."""
        for name, reader in self.readers.items():
            with self._participants.about(name):
                reader.check_unchanged()

    def _fetch(self, key: str, out: Tensor, box: Box) -> Iterator[int]:
        with self._participants.about(self.places[key]):
            yield from self.readers[self.places[key]].read_into(out, key, box)

    def _refuse_two_saves(self) -> None:
        saves = {file.metadata[SAVE_ID]: name for name, file in self.readers.items() if SAVE_ID in file.metadata}
        if len(saves) > 1:
            raise ShardValueError(f"{' and '.join(list(saves.values())[:2])} are from two saves; use files of one save")

    def _compare(self, listing: Listing) -> None:
        listed = listing.contents.get("weight_map", {})
        files = set(listed.values())  # a model's class may name more
        for key in {**listed, **{key: name for key, name in self.places.items() if name in files}}:
            if listed.get(key) != self.places.get(key):
                raise ShardValueError(
                    f"{listing.index_name} disagrees with its files: it puts {key} in {listed.get(key, 'none of them')}"
                    f", but that is in {self.places.get(key, 'none of them')}; use an index and files of one save"
                )


def _is_plain_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and itemsize(dtype) > 1


class Weights(Reader):
    """Tensors from a folder under the model's names, which are read as one file of plain weights is."""

    def __init__(self, folder: Folder, tensors: Mapping[str, Deferred]) -> None:
        self._folder, self._deferred, self.metadata = folder, tensors, {}
        self.tensors = {name: Stored(tuple(x.meta.shape), x.meta.dtype, 0, 0) for name, x in tensors.items()}

    def read_into(self, out: Tensor, name: str, box: Box) -> Iterator[int]:
        done = 0
        for count in self._deferred[name].fetch(out, box):
            done += count
            yield count
        yield max(0, out.numel() * itemsize(self.tensors[name].dtype) - done)  # the bar counts in the model's dtype

    def check_unchanged(self) -> None:
        self._folder.check_unchanged()
