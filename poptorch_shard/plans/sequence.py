"""`sequence_parallel`: the layers that end in a sum leave its rows split, and the column layers gather them again.

What lies between is a `SplitActivation`, which acts as the dense tensor. So this needs to know nothing of the model.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..collectives.compat import compiler_of, eager, is_compiling, starts_no_graph
from ..collectives.errors import ShardValueError
from ..compat.torch import has_saving_hooks, is_compiled_in_place, is_in_backward, without_torch_function
from ..layout.mesh import Mesh
from ..layout.parameter_spec import holds_every_shard
from ..nn.activations import SplitActivation, gathered
from ..nn.forwards import forward_set_on
from ..nn.heads import whole_input
from ..nn.layers import (
    ColumnParallelLinear,
    ParallelLayer,
    RowParallelLinear,
    VocabParallelEmbedding,
    leave_rows_split,
    leaves_rows_split,
    warn_of_graph,
)
from ..parameters.classes import own_class
from ..parameters.edits import around_calls
from ..parameters.notes import note_of
from ..trees import map_tensors, tensors_in
from .transformers.pretrained import is_pretrained
from .wrappers import is_compiled

_SUMMING = (RowParallelLinear, VocabParallelEmbedding)


def split_sequence(model: nn.Module, line: Mesh) -> None:
    """Split the activations between the blocks of a model whose layers are sharded over `line` already."""
    if line.size() == 1:
        return
    _check(model, line)
    for module in model.modules():
        if isinstance(module, _SUMMING) and module.mesh == line:
            leave_rows_split(module)
    calls = _OutermostCall()
    for module in model.modules():
        if _communicates_by_itself(module):
            module.register_forward_pre_hook(starts_no_graph(_gather_inputs), prepend=True, with_kwargs=True)
        if module is model or is_pretrained(module):  # a wrapper may call one's `forward`, and a user one inside it
            around_calls(module, after=_gather_output)
        if any(map(leaves_rows_split, module.modules())):
            around_calls(module, before=calls.begin, after=calls.end, after_errors=True)


class _OutermostCall:
    """Follows the call that the user has made, of the model or of any part of it. What that returns is gathered."""

    def __init__(self) -> None:
        self._module: int | None = None  # its id

    def begin(self, module: nn.Module, *_: object) -> None:
        if not is_compiling() and self._module is None and not is_in_backward():
            self._module = id(module)
            if module.training or torch.is_grad_enabled():
                _stop_splitting_if_compiled(module)

    def end(self, module: nn.Module, args: object, output: Any) -> Any:
        if is_compiling() or self._module != id(module):
            return None
        self._module = None
        # A checkpoint must save the same tensors when it repeats the call in backward.
        return None if has_saving_hooks() else _gather_output(module, args, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return _OutermostCall, ()


@eager
def _stop_splitting_if_compiled(model: nn.Module) -> None:
    """A graph cannot take a split activation, and no hook of a compiled module runs early enough to gather it."""
    modules = list(model.modules())
    if any(is_compiled(m) or is_compiled_in_place(m) or _has_compiled_forward(m) for m in modules):
        layers = [m for m in modules if isinstance(m, ParallelLayer) and leaves_rows_split(m)]
        for layer in layers:
            leave_rows_split(layer, False)
        if layers:
            warn_of_graph()


def _has_compiled_forward(module: nn.Module) -> bool:
    return any(compiler_of(each) for each in (forward_set_on(module), getattr(own_class(module), "forward", None)))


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
    if is_compiling():
        return None
    inputs = whole_input(module, args, kwargs)
    return _with_gathered(inputs, _splits_in(inputs))


def _gather_output(_: nn.Module, __: object, output: Any) -> Any:
    """Hidden states, from which other outputs were computed, stay split: a copy would not get those ones' gradients."""
    if is_compiling() or not (splits := _splits_in(output)):
        return None
    with without_torch_function():
        earlier = _nodes_before(tensors_in(output))
        last = [x for x in splits if x.grad_fn not in earlier]
    return _with_gathered(output, last)


def _splits_in(value: Any) -> list[Tensor]:
    return list({id(x): x for x in tensors_in(value) if type(x) is SplitActivation}.values())


def _nodes_before(outputs: list[Tensor]) -> set[Any]:
    """The nodes of autograd's graph that lead to one of the outputs. None are needed for a single output."""
    nodes: list[Any] = list({x.grad_fn for x in outputs} - {None})
    found: set[Any] = set()
    for node in nodes if len(nodes) > 1 else ():  # which grows
        nodes += (new := {each for each, _ in node.next_functions if each is not None} - found)
        found |= new
    return found


def _with_gathered(value: Any, splits: list[Tensor]) -> Any:
    """`value` with these activations gathered. None if there are none, so that a hook changes nothing."""
    wholes = {id(x): gathered(x) for x in splits}
    return map_tensors(lambda x, _: wholes.get(id(x), x), value) if wholes else None
