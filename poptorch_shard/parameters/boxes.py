"""Tells torch.distributed.checkpoint which boxes of the dense tensor a replica holds. It asks from torch 2.5."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..collectives.errors import ShardValueError
from .holding import USE_SAVE
from .labels import Label
from .wrapper import ShardWrapper


class Checkpointable(ShardWrapper):
    """That protocol, for a `SplitTensor`."""

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(corner, box.shape) for corner, box in self._boxes().items()]

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties, shape = TensorProperties.create_from_tensor(self._local), self._holding.spec.shape
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        boxes = self._boxes()
        return boxes[index.offset].as_subclass(_OneOfSeveral) if len(boxes) > 1 else boxes[index.offset]

    def _boxes(self) -> dict[torch.Size, Tensor]:
        if self._is_a_view:
            raise ShardValueError(
                f"torch.distributed.checkpoint cannot place a view of {self._holding.name}; pass the tensor itself"
            )
        return Label.of(self._holding).boxes(self._local)


class _OneOfSeveral(Tensor):
    """A box of a fused weight. It can be pickled, but not written to safetensors, where a key's last box would win."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def data_ptr(self) -> NoReturn:
        raise ShardValueError(f"this writer would keep only one of the parts of a fused weight; {USE_SAVE}")
