"""A rehearsal of a sharded model as the dense one. It sends nothing, so any replica may run one at any time."""

from __future__ import annotations

from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..analysis.rehearsal import Rehearsal
from ..analysis.values import LARGE, made_up_weight
from ..collectives.membership import alone
from ..compat.torch import convolve, hooks_of, own_tensors
from ..compat.torch_patches import around_global_hooks
from ..nn.convolutions import ParallelConvolution
from ..nn.layers import ParallelLayer, VocabParallelEmbedding
from ..parameters.notes import Note, note_of
from .plain_torch import leave_fused_path
from .transformers.code import without_kernels

T = TypeVar("T")
_PACKAGE = __name__.partition(".")[0]
_IN_REHEARSAL = f"_{_PACKAGE}_in_rehearsal"
_SHARDING = (f"{_PACKAGE}.", "torch.distributed.")
_PART_OF_THE_MODEL = ("torch.nn.", "transformers.", "peft.")  # such as weight norm, or what collects hidden states


def _home_of(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__module__", ""))


def is_users_hook(hook: Any) -> bool:
    """Whether the hook comes neither from sharding nor from the libraries that models are made with."""
    return not _home_of(hook).startswith(_SHARDING + _PART_OF_THE_MODEL)


def unwrapped(hook: Any) -> Any:
    """The user's hook inside one of ours that gives it all features, or else the hook itself."""
    return getattr(hook, "hook", hook) if _home_of(hook).startswith(_PACKAGE) else hook


@contextmanager
def dense_rehearsal(
    model: nn.Module, inputs: T, device: torch.device, keeps_hook: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[Rehearsal, T]]:
    """Stage the rehearsal, and give it with a copy of the `inputs`. Call the model on that, `with rehearsal`.

    Users' hooks run only if `keeps_hook` says so. Every group has one member meanwhile.
    """

    def runs(hook: Any) -> bool:
        hook = unwrapped(hook)
        return keeps_hook(hook) if is_users_hook(hook) else _is_models_own(hook)

    rehearsal, notes = Rehearsal(model, device), {module: note_of(module) for module in model.modules()}
    rehearsal.keeps_hook = runs
    for module, note in notes.items():
        for name, x in [item for table in own_tensors(module) for item in table.items() if item[1] is not None]:
            if name in note.specs or isinstance(module, nn.RNNBase):
                shape = note.specs[name].shape if name in note.specs else x.shape
                rehearsal.copy.give(x, _weight(name, x, shape, device, needs_values=name not in note.specs))
    around_global_hooks(_outside_rehearsals)
    with rehearsal.staged(inputs) as own, alone(), torch.no_grad():
        for module, note in notes.items():
            _make_dense(module, note)
        yield rehearsal, own


def _outside_rehearsals(hook: Callable[..., Any], module: nn.Module, *args: Any) -> Any:
    return None if _IN_REHEARSAL in vars(module) else hook(module, *args)


def _is_models_own(hook: Any) -> bool:
    return _home_of(hook).startswith(_PART_OF_THE_MODEL)


def _weight(name: str, like: Tensor, shape: Any, device: torch.device, needs_values: bool) -> Tensor:
    """torch's recurrent layers take no weights from the meta device."""
    new = torch.empty(shape, dtype=like.dtype, device="meta")
    new = made_up_weight(name, new, device) if needs_values or new.numel() <= LARGE else new
    return nn.Parameter(new, requires_grad=False) if isinstance(like, nn.Parameter) else new


def _make_dense(module: Any, note: Note) -> None:
    """The module's attributes are copies by now, and its weights have the dense shapes."""
    for table in (hooks_of(module, kind) for kind in ("forward_pre", "forward")):
        table.update({key: unwrapped(hook) for key, hook in table.items()})
    own = vars(module)
    own.update(note.dense_attributes, **{_IN_REHEARSAL: True})
    leave_fused_path(module, always=True)
    without_kernels(module)
    if _home_of(own.get("forward")).startswith(_SHARDING):
        del own["forward"]
    if isinstance(module, nn.parallel.DistributedDataParallel):
        own["forward"] = module.module.__call__
    if isinstance(module, ParallelLayer):
        own["on_output"] = None
        if isinstance(module, nn.MultiheadAttention):
            own["forward"] = partial(nn.MultiheadAttention.forward, module)
        else:
            own["_forward"] = partial(_dense_layer, module, "weight" in note.specs and note.specs["weight"].transposed)


def _dense_layer(layer: Any, is_transposed: bool, x: Tensor) -> Tensor:
    if isinstance(layer, VocabParallelEmbedding):
        return F.embedding(x, layer.weight)
    if isinstance(layer, ParallelConvolution):
        return convolve(layer, x, layer.weight, layer.bias)
    return F.linear(x, layer.weight.T if is_transposed else layer.weight, layer.bias)
