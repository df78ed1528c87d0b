"""Runs a dense model's initialisers for a sharded one, with little of it dense at a time.

They get a *twin* of each module: a shallow copy of its dense form, whose tensors come into being when they are
first read. After each call, what was read is cut to the local shards and let go. Every replica draws all the
numbers, so the weights do not depend on how many there are.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from contextlib import contextmanager
from typing import Any, Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from ..collectives import compat
from ..collectives.cuts import slices
from ..collectives.errors import ShardValueError
from ..nn import fsdp
from ..nn.adapters import adapter_configs, is_peft
from ..nn.patches import note_of
from ..nn.record import record_of
from ..plans.meta import named_tensors
from ..plans.pretrained import is_pretrained
from .crew import Crew
from .shares import dense_value, share_of

_UNSET_BYTE = 0xA5  # fills what is not a float, which gets NaN


def initialise(
    model: nn.Module, tensors: Collection[Tensor], init: Callable[[nn.Module], object] | None = None
) -> None:
    """Fill these of the model's tensors, alike on all replicas. Raises for any that the initialisers leave unset."""
    if not tensors:
        return
    with Crew(model, "cannot initialise the model") as crew, torch.no_grad(), torch.device("cpu"):
        with _first_replicas_numbers(crew, keep=any(isinstance(x, nn.Parameter) for x in tensors)):
            twins = _Twins(model, set(tensors), init, crew)
            twins.visit(model, None)
        for name, tensor in named_tensors(model):
            if tensor in twins.unset:
                way_out = (
                    "have init fill it"
                    if init
                    else "give its module a reset_parameters, or use ps.materialize with init="
                )
                raise ShardValueError(f"nothing has given all of {name} a value; {way_out}")


@contextmanager
def _first_replicas_numbers(crew: Crew, keep: bool) -> Iterator[None]:
    """Draw from the first replica's generator. Those that had its state go on from there, if `keep`."""
    own = torch.get_rng_state()
    first = torch.frombuffer(
        bytearray.fromhex(crew.tell(own.numpy().tobytes().hex() * (not crew.position))[0]), dtype=torch.uint8
    )
    torch.set_rng_state(first.clone())
    try:
        yield
    finally:
        if not (keep and torch.equal(own, first)):
            torch.set_rng_state(own)


class _OnDemand(OrderedDict):  # type: ignore[type-arg]
    """A twin's parameters or buffers. Reading one makes it dense; `made` has those, and any that were assigned."""

    def __init__(self, tensors: dict[str, Any], make: Callable[[Tensor], Tensor], touched: list[_OnDemand]) -> None:
        self.made: dict[str, Any] = {}
        self.own, self._make, self._touched = tensors, make, touched
        for name in tensors:
            super().__setitem__(name, None)

    def __getitem__(self, name: str) -> Any:
        if name not in self.made and self.own[name] is not None:
            self[name] = self._make(self.own[name])
        return self.made.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._touched.append(self)
        self.made[name] = value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.own else default

    def items(self) -> Any:
        return [(name, self[name]) for name in self.own]

    def values(self) -> Any:
        return [self[name] for name in self.own]


class _Twins:
    """Visits the modules, children first.

    Attributes:
        unset: the wanted tensors that still lack a value, in whole or in part.
    """

    def __init__(self, model: nn.Module, wanted: set[Tensor], init: Any, crew: Crew) -> None:
        self._specs, self._wanted, self._init, self._crew = record_of(model).specs, wanted, init, crew
        self._names = {tensor: name for name, tensor in named_tensors(model)}
        self._twins: dict[nn.Module, tuple[nn.Module, bool]] = {}
        self._touched: list[_OnDemand] = []
        self._dense: dict[Tensor, Tensor] = {}  # in the current call
        self._ignored: set[Tensor] = set()  # tensors whose changes in the current call are dropped
        self._written: set[Tensor] = set()
        self._adapters = adapter_configs(model)
        self.unset = set(wanted)

    def visit(self, module: nn.Module, owner: Any) -> tuple[nn.Module, bool]:
        """The twin, and whether it or a child has wanted tensors. `owner` is the transformers model around it."""
        if module in self._twins:
            return self._twins[module]
        owner = module if is_pretrained(module) and compat.initialiser_of(module) else owner
        children = {name: self.visit(child, owner) for name, child in compat.own_modules(module).items()}
        own = [x for tensors in compat.own_tensors(module) for x in tensors.values() if x is not None]
        parameters, buffers = (_OnDemand(each, self._make, self._touched) for each in compat.own_tensors(module))
        twins = {name: twin for name, (twin, _) in children.items()}
        twin = compat.shallow_copy(
            module if (dense := note_of(module).dense) is None else dense, parameters, buffers, twins
        )
        is_needed = any(x in self._wanted for x in own) or any(needed for _, needed in children.values())
        if is_needed:
            if self._init is not None or owner is not None:
                self._call(self._init or compat.initialiser_of(owner), twin, own)
            if self._init is None and (owner is None or self.unset.intersection(own)):
                self._call(compat.reset_parameters, twin, own)
            if self._init is None and is_peft(module, "lora"):
                self._call(self._start_adapters, twin, own)
        self._twins[module] = twin, is_needed
        return twin, is_needed

    def _start_adapters(self, layer: Any) -> None:
        """To the model's own initialiser a LoRA layer's factors are two more layers, but their product must be 0."""
        for name in (*layer.lora_A, *layer.lora_embedding_A):
            method = getattr(self._adapters.get(name), "init_lora_weights", True)
            if method not in (True, False, "gaussian"):
                raise ShardValueError(f"it cannot run init_lora_weights={method!r}; use the default, or pass init=")
            layer.reset_lora_parameters(name, method)

    def _make(self, tensor: Tensor) -> Tensor:
        if tensor not in self._dense:
            spec = self._specs.get(tensor)
            if tensor in self._written and tensor not in self._ignored:  # a parent adjusts its child's
                dense = dense_value(tensor, spec)
            elif spec is None and tensor not in self._wanted and not (tensor.is_meta or fsdp.is_fully_sharded(tensor)):
                dense = tensor.detach().to("cpu", copy=True)
            else:
                dense = torch.empty((spec or tensor).shape, dtype=tensor.dtype)
                dense.fill_(math.nan) if _has_nan(dense) else dense.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
            is_parameter = isinstance(tensor, nn.Parameter)
            self._dense[tensor] = nn.Parameter(dense, tensor.requires_grad) if is_parameter else dense
        return self._dense[tensor]

    def _call(self, init: Callable[[nn.Module], object], twin: nn.Module, own: list[Tensor]) -> None:
        self._ignored = {x for x in own if x not in self.unset}  # a tied weight keeps its first holder's values
        init(twin)
        for store in self._touched:
            while store.made:
                name, dense = store.made.popitem()
                if (tensor := store.own.get(name)) in self._wanted and tensor not in self._ignored:
                    self._keep(tensor, dense.detach())
        self._touched.clear()
        self._dense.clear()
        self._crew.tell()  # so that an error on one replica reaches the others before they gather

    def _keep(self, tensor: Tensor, dense: Tensor) -> None:
        share = share_of(self._names[tensor], tensor, self._specs.get(tensor))
        if dense.shape != share.shape:
            raise ShardValueError(f"{self._names[tensor]} was given shape {tuple(dense.shape)}, not its {share.shape}")
        for box, view in share.parts:
            view.copy_(dense[slices(box)])
        for view in share.padding:
            view.zero_()
        self._written.add(tensor)
        (self.unset.add if _is_unset(dense) else self.unset.discard)(tensor)


def _has_nan(x: Tensor) -> bool:
    return (x.is_floating_point() or x.is_complex()) and x.element_size() > 1


def _is_unset(dense: Tensor) -> bool:
    if not dense.numel():
        return False
    if _has_nan(dense):
        return bool(
            (torch.view_as_real(dense) if dense.is_complex() else dense).max().isnan()
        )  # with no large temporary
    return bool((dense.contiguous().view(-1).view(torch.uint8) == _UNSET_BYTE).all())
