"""`sequence_parallel`: the layers that end in a sum leave its rows split, and the column layers gather them again.

What lies between is a `SplitActivation`, which acts as the dense tensor. So this needs to know nothing of the model.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from ..collectives.compat import is_compiling, starts_no_graph
from ..collectives.errors import ShardValueError
from ..layout.mesh import Mesh
from ..layout.parameter_spec import holds_every_shard
from ..nn.activations import SplitActivation, gathered
from ..nn.heads import whole_input
from ..nn.layers import ColumnParallelLinear, ParallelLayer, RowParallelLinear, VocabParallelEmbedding, leave_rows_split
from ..parameters.edits import around_calls
from ..parameters.notes import note_of
from ..trees import leaves, map_tensors
from .transformers.pretrained import is_pretrained

_SUMMING = (RowParallelLinear, VocabParallelEmbedding)


def split_sequence(model: nn.Module, line: Mesh) -> None:
    """Split the activations between the blocks of a model whose layers are sharded over `line` already."""
    if line.size() == 1:
        return
    _check(model, line)
    for module in model.modules():
        if isinstance(module, _SUMMING) and module.mesh == line:
            leave_rows_split(module)
        if _communicates_by_itself(module):
            module.register_forward_pre_hook(starts_no_graph(_gather_inputs), prepend=True, with_kwargs=True)
        if module is model or is_pretrained(module):  # a wrapper may call one's `forward`, and a user one inside it
            around_calls(module, after=_gather_output)


def _check(model: nn.Module, line: Mesh) -> None:
    if holds_every_shard(line):
        raise ShardValueError("PopTorch cannot trace sequence_parallel=True; on the IPU, give the layers sequence_dim")
    for path, layer in model.named_modules():
        if isinstance(layer, ParallelLayer) and layer.sequence_dim is not None:
            raise ShardValueError(
                f"{path} has sequence_dim={layer.sequence_dim}, and sequence_parallel=True splits the sequence too; "
                "use only one of them"
            )


def _communicates_by_itself(module: nn.Module) -> bool:
    """Such as split experts, a split convolution, or a user's layer with `shard_parameter`."""
    note, has_columns = note_of(module), any(isinstance(each, ColumnParallelLinear) for each in module.modules())
    return bool(note.specs) and not (note.follows_layers or has_columns or isinstance(module, _SUMMING))


def _gather_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _plain(whole_input(module, args, kwargs))


def _gather_output(_: nn.Module, __: object, output: Any) -> Any:
    return _plain(output)


def _plain(value: Any) -> Any:
    """`value` with its split activations gathered, each once. None if it has none, so that a hook changes nothing."""
    if is_compiling():
        return None
    splits = {id(x): x for x in leaves(value).values() if type(x) is SplitActivation}
    wholes = {key: gathered(x) for key, x in splits.items()}
    return map_tensors(lambda x, _: wholes.get(id(x), x), value) if wholes else None
