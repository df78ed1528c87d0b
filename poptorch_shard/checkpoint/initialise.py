"""Runs a dense model's initialisers for a sharded one, with little of it dense at a time.

They see the model through a `dense_view`, in which a tensor comes into being when it is first read. After each
call, what was read is cut to the local shards and let go. Every replica draws all the numbers, so the weights do
not depend on how many there are.
"""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Callable, Collection, Iterator

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..collectives.cuts import slices
from ..collectives.errors import ShardValueError
from ..compat import torch as compat
from ..compat.transformers import SKIP_INITIALISER, initialiser_of
from ..parameters import fsdp
from ..parameters.adapters import adapter_configs, is_peft
from ..parameters.empty import is_unset, mark_unset
from ..parameters.record import full_name, record_of
from ..parameters.split import users_attributes
from ..plans.meta import named_tensors
from ..plans.transformers.pretrained import is_pretrained
from .dense_view import OnDemand, dense_view
from .participants import Participants
from .shares import dense_value, share_of

Init = Callable[[nn.Module], object]
RESET = "reset_parameters"  # as `init`: the user's word that the modules' own defaults are meant


def initialise(
    model: nn.Module,
    tensors: Collection[Tensor],
    empty: Collection[Tensor],
    init: Init | str | None = None,
    way_out: str = "give its module a reset_parameters, or use ps.materialize with init=",
) -> None:
    """Fill these of the model's tensors, alike on all replicas. Raises for any that the initialisers leave unset.

    `empty` are all that have no values yet. `way_out` is for that error, if there is no function `init`.
    """
    if not tensors:
        return
    if init is None:
        _refuse_unknown_values(model, tensors)
    if callable(init):
        way_out = "have init fill it, since it replaces the default initialisers"
    with Participants(model, "cannot initialise the model") as participants, torch.no_grad(), torch.device("cpu"):
        walk = _Walk(model, set(tensors), empty, init if callable(init) else None, participants)
        has_parameters = any(isinstance(x, nn.Parameter) for x in tensors)
        with _first_replicas_numbers(participants, keep=has_parameters), dense_view(model, walk.make, walk.used):
            walk.visit(model, None)
        for name, tensor in named_tensors(model):
            if tensor in walk.unset:
                raise ShardValueError(f"nothing has given all of {name} a value; {way_out}")


def _has_own_initialiser(module: nn.Module) -> bool:
    return is_pretrained(module) and bool(initialiser_of(module))


def _refuse_unknown_values(model: nn.Module, tensors: Collection[Tensor]) -> None:
    """Only a transformers model keeps its first values apart from its constructor, which does not run again."""
    known = {x for each in model.modules() if _has_own_initialiser(each) for x in each.parameters()}
    for name, parameter in model.named_parameters():
        if parameter in tensors and parameter not in known:
            raise ShardValueError(
                f"the first values of {name} are unknown, since a constructor's work on a weight is lost on the meta "
                f"device. Pass init= a function that fills one module, or {RESET!r} for the layers' own defaults"
            )


@contextmanager
def _first_replicas_numbers(participants: Participants, keep: bool) -> Iterator[None]:
    """Draw from the first replica's generator. Those that had its state go on from there, if `keep`."""
    own = torch.get_rng_state()
    first = torch.frombuffer(
        bytearray.fromhex(participants.tell(own.numpy().tobytes().hex() * (not participants.position))[0]),
        dtype=torch.uint8,
    )
    torch.set_rng_state(first.clone())
    try:
        yield
    finally:
        if not (keep and torch.equal(own, first)):
            torch.set_rng_state(own)


class _NoLostWrites(TorchFunctionMode):
    """Refuses to fill a meta tensor. That is one that the model held earlier, and torch would silently do nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, target = getattr(func, "__name__", ""), args[0] if args else (kwargs or {}).get("tensor")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and isinstance(target, Tensor) and target.is_meta:
            raise ShardValueError(
                f"an initialiser calls {name} on a meta tensor of shape {tuple(target.shape)}, which is no longer the "
                "model's; look the tensor up in the model during the call, not before it"
            )
        return func(*args, **(kwargs or {}))


class _Walk:
    """Visits the modules, children first.

    Attributes:
        unset: the wanted tensors that still lack a value, in whole or in part.
        used: the tables that the current call has read or assigned to.
    """

    def __init__(
        self, model: nn.Module, wanted: set[Tensor], empty: Collection[Tensor], init: Any, participants: Participants
    ) -> None:
        self._specs, self._wanted, self._empty = record_of(model).specs, wanted, empty
        self._init, self._participants = init, participants
        self._names = {tensor: name for name, tensor in named_tensors(model)}
        self._own = {
            module: [x for table in compat.own_tensors(module) for x in table.values() if x is not None]
            for module in model.modules()
        }
        self._is_needed: dict[nn.Module, bool] = {}
        self._met: set[Tensor] = set()  # those of the modules that have been visited
        self._dense: dict[Tensor, Tensor] = {}  # in the current call
        self._ignored: set[Tensor] = set()  # tensors whose changes in the current call are dropped
        self._written: set[Tensor] = set()
        self._adapters = adapter_configs(model)
        self.unset = set(wanted)
        self.used: list[OnDemand] = []

    def visit(self, module: nn.Module, owner: Any) -> bool:
        """Returns whether `module` or a child has wanted tensors. `owner` is the transformers model around it."""
        if module in self._is_needed:
            return self._is_needed[module]
        owner = module if _has_own_initialiser(module) else owner
        below = [self.visit(child, owner) for child in compat.own_modules(module).values()]
        own = set(self._own.get(module, ()))
        self._is_needed[module] = any(below) or bool(own & self._wanted)
        if self._is_needed[module]:
            tied = own & self._met  # which keep their first holder's values
            if self._init is not None or owner is not None:
                self._call(self._init or initialiser_of(owner), module, tied - self.unset)
            if self._init is None and owner is None:
                self._call(_reset, module, tied - self.unset)
            elif self._init is None and own & self.unset:
                self._call(_reset, module, own - self.unset)
            if self._init is None and is_peft(module, "lora"):
                self._call(self._start_adapters, module, set())
        self._met |= own
        return self._is_needed[module]

    def _start_adapters(self, layer: Any) -> None:
        """To the model's own initialiser a LoRA layer's factors are two more layers, but their product must be 0."""
        for name in (*layer.lora_A, *layer.lora_embedding_A):
            method = getattr(self._adapters.get(name), "init_lora_weights", True)
            if method not in (True, False, "gaussian"):
                raise ShardValueError(f"it cannot run init_lora_weights={method!r}; use the default, or pass init=")
            layer.reset_lora_parameters(name, method)

    def make(self, tensor: Tensor) -> Tensor:
        """The dense form of one of the model's tensors, for the current call."""
        if tensor not in self._dense:
            spec = self._specs.get(tensor)
            if tensor in self._written and tensor not in self._ignored:  # a parent adjusts its child's
                dense = dense_value(tensor, spec)
            elif spec is None and tensor not in self._empty and not (tensor.is_meta or fsdp.is_fully_sharded(tensor)):
                dense = tensor.detach().to("cpu", copy=True)
            else:
                dense = mark_unset(torch.empty((spec or tensor).shape, dtype=tensor.dtype))
            if isinstance(tensor, nn.Parameter):
                dense = nn.Parameter(dense, tensor.requires_grad)
            vars(dense).update(users_attributes(tensor))
            vars(dense).pop(SKIP_INITIALISER, None)
            self._dense[tensor] = dense
        return self._dense[tensor]

    def _call(self, init: Init, module: nn.Module, ignored: set[Tensor]) -> None:
        self._ignored = ignored
        with _NoLostWrites():
            init(module)
        sources = {id(dense): tensor for tensor, dense in self._dense.items()}
        results: dict[Tensor, Tensor] = {}
        for table in self.used:
            while table.made:
                name, dense = table.made.popitem()
                tensor = table.own.get(name)
                _check_structure(full_name(table.path, name), tensor, dense, sources.get(id(dense), tensor))
                if tensor is None:
                    table.own[name] = dense
                elif tensor in self._wanted and (tensor not in results or dense is not self._dense.get(tensor)):
                    results[tensor] = dense  # of a tied one's holders, that which was assigned to
        for tensor, dense in results.items():
            if tensor not in ignored:
                self._keep(tensor, dense)
        self.used.clear()
        self._dense.clear()
        self._participants.tell()  # so that an error on one replica reaches the others before they gather

    def _keep(self, tensor: Tensor, dense: Tensor) -> None:
        share = share_of(self._names[tensor], tensor, self._specs.get(tensor))
        if dense.shape != share.shape:
            raise ShardValueError(f"{self._names[tensor]} was given shape {tuple(dense.shape)}, not its {share.shape}")
        for box, view in share.parts:
            view.copy_(dense.detach()[slices(box)])
        for view in share.padding:
            view.zero_()
        vars(tensor).update(vars(dense))
        if isinstance(tensor, nn.Parameter) and (dense is self._dense.get(tensor) or not dense.requires_grad):
            tensor.requires_grad_(dense.requires_grad)  # a new parameter's default does not thaw a frozen one
        self._written.add(tensor)
        (self.unset.add if is_unset(dense) else self.unset.discard)(tensor)


def _reset(module: nn.Module) -> None:
    if resetter := compat.resetter_of(module):
        resetter()


def _check_structure(name: str, old: Tensor | None, new: Tensor | None, source: Tensor | None) -> None:
    """Raise unless putting `new` in the place of `old` only gives values. `source` is what `new` was made for."""
    if old is not None and new is None:
        change = "removes"
    elif old is None and isinstance(new, nn.Parameter):
        change = "adds"
    elif source is not old and isinstance(new, nn.Parameter):
        change = "ties"
    else:
        return
    raise ShardValueError(f"an initialiser {change} {name}, but can only give values; do that before ps.parallelize")
