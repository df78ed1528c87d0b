"""Deals a data loader's batches out to the data replicas, so that a round of them is one process's larger batch.

    batches      0 1 2 3 4
    replica 0    0   2   4
    replica 1      1   3   -          a stand-in, which counts as 0 rows. No sample is repeated to fill the round.

The members of a tensor group have one place on the data axis, and so load the same batches.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import islice
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ..collectives.errors import ShardValueError

# The settings of a DataLoader that do not depend on how its batches are chosen.
_KEPT = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("prefetch_factor", "persistent_workers"),
)


class Place(NamedTuple):
    """On the data axis."""

    rank: int
    size: int


def dealt(loader: DataLoader[Any], place: Place, seed: int, splits_batches: bool = False) -> DataLoader[Any]:
    """A loader of this replica's batches, each as `(rows, batch)`.

    If it `splits_batches`, a stream's `batch_size` is that of a whole round.
    """
    options = {name: getattr(loader, name) for name in _KEPT}
    if isinstance(start := loader.worker_init_fn, partial) and "rank" in start.keywords:  # Trainer's seeds its workers
        options["worker_init_fn"] = partial(start, rank=place.rank)
    options["collate_fn"] = partial(_collate, loader.collate_fn, loader.dataset)
    if not isinstance(loader.dataset, IterableDataset):
        if loader.batch_sampler is None:
            raise ShardValueError(
                "a DataLoader with batch_size=None cannot be dealt out; give it a size or a batch_sampler"
            )
        return DataLoader(loader.dataset, batch_sampler=_OwnIndices(loader.batch_sampler, place, seed), **options)
    rows, rest = divmod(loader.batch_size or 1, place.size if splits_batches else 1)
    if rest:
        raise ShardValueError(
            f"split_batches needs a batch_size that {place.size} data replicas divide, got {loader.batch_size}"
        )
    if loader.batch_size is None:  # the stream's items are batches
        options["collate_fn"] = partial(_collate, partial(_convert_only_item, loader.collate_fn), loader.dataset)
    return DataLoader(_OwnItems(loader.dataset, rows, loader.drop_last, place), rows, **options)


def is_dealt(loader: Any) -> bool:
    """Whether `loader` comes from `dealt`."""
    return getattr(getattr(loader, "collate_fn", None), "func", None) is _collate


class _StandIn(NamedTuple):
    item: Any


def _collate(collate: Callable[[Any], Any], dataset: Any, items: Any) -> tuple[int, Any]:
    if len(items) and not isinstance(items[0], _StandIn):
        return len(items), collate(items)
    return 0, collate([items[0].item if len(items) else dataset[0]])


def _convert_only_item(convert: Callable[[Any], Any], items: list[Any]) -> Any:
    return convert(items[0])


class _OwnIndices(BatchSampler):
    """Every `size`th batch of a batch sampler. accelerate reads and replaces `sampler`, and calls `set_epoch`."""

    def __init__(self, batches: Any, place: Place, seed: int) -> None:
        self.batch_sampler, self._place = batches, place
        self.sampler: Any = getattr(batches, "sampler", None)
        self.batch_size, self.drop_last = getattr(batches, "batch_size", 1), getattr(batches, "drop_last", False)
        self._seed, self._epoch, self._generator = seed, 0, torch.Generator()

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        if self.drop_last:
            return len(self.batch_sampler) // self._place.size
        return math.ceil(len(self.batch_sampler) / self._place.size)

    def __iter__(self) -> Iterator[list[int]]:
        # The default generator may differ between data replicas, and all must shuffle alike.
        sampler: Any = getattr(self.batch_sampler, "sampler", None)
        if getattr(sampler, "generator", False) in (None, self._generator) and not hasattr(sampler, "set_epoch"):
            sampler.generator = self._generator.manual_seed(self._seed + self._epoch)
        (rank, size), batches = self._place, iter(self.batch_sampler)
        while len(turn := list(islice(batches, size))) >= (size if self.drop_last else 1):
            yield turn[rank] if rank < len(turn) else []


class _OwnItems(IterableDataset):  # type: ignore[type-arg]
    """The same for a dataset without indices. Each replica reads all items, and keeps its own."""

    def __init__(self, dataset: Any, rows: int, drop_last: bool, place: Place) -> None:
        self.dataset, self._rows, self._drop_last, self._place = dataset, rows, drop_last, place

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        """The first replica's items, which make as many batches as each one has. A TypeError if that is unknown."""
        turns, rest = divmod(len(self.dataset), self._rows * self._place.size)
        return int(turns * self._rows + (0 if self._drop_last else min(rest, self._rows)))

    def __iter__(self) -> Iterator[Any]:
        (rank, size), rows, items = self._place, self._rows, iter(self.dataset)
        while len(turn := list(islice(items, rows * size))) >= (rows * size if self._drop_last else 1):
            yield from turn[rank * rows : (rank + 1) * rows] or [_StandIn(turn[0])]


class Batches:
    """Stands in for such a loader. It yields the batches alone, and first tells `on_batch` their rows."""

    def __init__(self, loader: Any, on_batch: Callable[[int | None], None]) -> None:
        self.loader, self.on_batch = loader, on_batch

    def __iter__(self) -> Iterator[Any]:
        for rows, batch in self.loader:
            self.on_batch(rows)
            yield batch
        self.on_batch(None)

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def dataset(self) -> Any:
        """The user's own."""
        dataset = self.loader.dataset
        return dataset.dataset if isinstance(dataset, _OwnItems) else dataset

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # while it is being copied
            raise AttributeError(name)
        return getattr(self.loader, name)


def without_first(skip: Callable[[Any, int], Any], loader: Any, count: int) -> Any:
    """The loader without the batches that were trained on already. `skip` does that for a plain one."""
    return Batches(skip(loader.loader, count), loader.on_batch) if isinstance(loader, Batches) else skip(loader, count)
