"""Gives a model that was built on the meta device its memory and, unless a file does, its values."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Callable, Iterable, Iterator, TypeVar

import torch
from torch import Tensor, nn

from ..collectives.errors import ShardTypeError, ShardValueError
from ..compat.torch import has_gradient_hooks
from ..layout.mesh import torch_device
from ..parameters import fsdp
from ..parameters.edits import replace_tensors
from ..parameters.empty import LEAVE_IT_OUT, left_empty, mark_unset, note_empty, was_emptied_early
from ..parameters.optimizers import mark_replaced
from ..parameters.record import named_tensors, record_of
from ..parameters.split import users_attributes
from ..plans.meta import has_meta, refuse_sizing_only
from ..trees import tensors_in
from .initialise import RESET, initialise
from .participants import Participants

__all__ = ["Fresh", "allocated", "initialise", "materialize"]

M = TypeVar("M", bound=nn.Module)


def materialize(model: M, init: Callable[[nn.Module], object] | str | None = None) -> M:
    """Give the parameters and buffers that are on the meta device their first values. Returns `model`.

    All replicas of the model's mesh must call this. Each keeps only its shards, on the mesh's device, and for
    one seed they are those of the same weights at any replica count. Build the optimizer afterwards.
    What `to_empty` has left without values since `parallelize` is filled too.

    Args:
        init: is called with each module in its dense form, children first, and fills its tensors in place. Or
            "reset_parameters", to use that method of each module. Only a transformers model needs none, since it has
            an initialiser of its own. What a constructor did to the weights is lost on the meta device.

    >>> def shard(group):
    ...     with torch.device("meta"):
    ...         model = torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False))
    ...     ps.parallelize(model, ps.Mesh([0, 1]), {"0": ps.nn.Column()})
    ...     ps.materialize(model, lambda module: [torch.nn.init.eye_(p) for p in module.parameters(recurse=False)])
    ...     return ps.to_local(model[0].weight).tolist()
    >>> ps.run_replicas(shard, 2)
    [[[1.0, 0.0], [0.0, 1.0]], [[0.0, 0.0]]]
    """
    if not isinstance(model, nn.Module) or not (init in (None, RESET) or callable(init)):
        raise ShardTypeError(
            f"materialize takes a module, and a function of one module or {RESET!r}; got {model!r:.60} and {init!r:.60}"
        )
    if was_emptied_early(model) and not has_meta(model):
        raise ShardValueError(f"to_empty has taken the model off the meta device, so nothing is filled; {LEAVE_IT_OUT}")
    with allocated(Participants(model, "cannot initialise the model"), model) as fresh:
        initialise(model, fresh, fresh, init)
    return model


class Fresh(dict):  # type: ignore[type-arg]
    """The tensors that have just been given memory, each with the meta tensor whose place it has taken.

    Those that had their memory from `to_empty` stay in their places, and are listed with themselves.
    """

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self._model, self._optimizer = model, optimizer
        self._still_empty: set[Tensor] = set()

    def swap(self, replacements: dict[Tensor, Tensor]) -> None:
        """Put other tensors in the model and its optimizer."""
        replace_tensors(self._model, replacements, self._optimizer)

    def give_back(self, tensors: Iterable[Tensor]) -> None:
        """Put those of `tensors` that are fresh back as they were, since they have got no values."""
        olds = {tensor: self.pop(tensor) for tensor in list(tensors) if tensor in self}
        self.swap({new: old for new, old in olds.items() if new is not old})
        self._still_empty.update(mark_unset(new) for new, old in olds.items() if new is old)
        note_empty(self._model, self._still_empty)


@contextmanager
def allocated(participants: Participants, model: nn.Module, optimizer: Any = None) -> Iterator[Fresh]:
    """Give each meta tensor uninitialised memory, which the block must fill. If it raises, they are meta again."""
    fsdp.reshard(model)
    names, fresh = {x: name for name, x in named_tensors(model).items() if x.is_meta}, Fresh(model, optimizer)
    emptied = _emptied(participants, model)
    if not names and not emptied:
        yield fresh
        return
    refuse_sizing_only(model)
    _refuse_plain_attributes(model)
    if hooked := [name for tensor, name in names.items() if has_gradient_hooks(tensor)]:
        raise ShardValueError(
            f"{hooked[0]} has hooks on its gradient, which it would lose; add them once it has values"
        )
    device = _device(model)
    fresh.update({_with_memory(tensor, device): tensor for tensor in names})
    fresh.swap({old: new for new, old in fresh.items()})
    fresh.update({tensor: tensor for tensor in emptied})
    note_empty(model, ())
    try:
        yield fresh
    except BaseException:
        fresh.give_back(fresh)
        raise
    for old in fresh.values():
        if isinstance(old, nn.Parameter) and old in names:
            mark_replaced(old, names[old], "given values", "ps.materialize or ps.load, or pass it to ps.load")
    if (mesh := record_of(model).mesh) is not None and torch_device(mesh) is not None and not has_meta(model):
        model.to(device)  # what `parallelize` could not move while the rest was on meta


def _emptied(participants: Participants, model: nn.Module) -> list[Tensor]:
    """What `to_empty` has left without values on any replica. One whose shard has no elements cannot tell."""
    own, tensors = left_empty(model), named_tensors(model)
    told = {name for names in participants.tell([name for name, x in tensors.items() if x in own]) for name in names}
    return [x for name, x in tensors.items() if name in told]


def _device(model: nn.Module) -> torch.device:
    """The mesh's, else that of `fully_shard` or of the tensors that have values, else torch's default."""
    mesh, tensors = record_of(model).mesh, named_tensors(model).values()
    choices = [
        mesh and torch_device(mesh),
        *(x.device_mesh.device_type for x in tensors if fsdp.is_fully_sharded(x)),  # type: ignore[attr-defined]
        *(x.device for x in tensors),
        torch.empty(0).device,
    ]
    return next((torch.device(each) for each in choices if each and str(each) != "meta"), torch.device("cpu"))


def _with_memory(old: Tensor, device: torch.device) -> Tensor:
    new = torch.empty_like(old, device=device)
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
    vars(new).update({**users_attributes(old), **vars(new)})
    return new


def _refuse_plain_attributes(model: nn.Module) -> None:
    registered = set(named_tensors(model).values())
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            lone = [value] if isinstance(value, Tensor) else []
            inside = [x for x in tensors_in(value) if x not in registered] if type(value) in (list, tuple, dict) else []
            if any(x.is_meta for x in lone + inside):
                raise ShardValueError(
                    f"{path}{'.' * bool(path)}{name} is on the meta device, but is no parameter or buffer, so nothing "
                    "would fill it; register it as a buffer, or assign its values first"
                )
