"""Runs a dense model's initialisers for a sharded one, a module at a time, through a `DenseView`.

Every replica draws all the numbers, so the weights do not depend on how many replicas there are.
"""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from ..collectives.errors import ShardValueError
from ..compat import torch as compat
from ..compat.transformers import initialiser_of
from ..parameters.adapters import adapter_configs, is_peft
from ..parameters.record import named_tensors
from ..plans.transformers.pretrained import is_pretrained
from .dense_view import DenseView
from .participants import Participants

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
        view = DenseView(model, tensors, empty)
        walk = _Walk(model, view, init if callable(init) else None, participants)
        has_parameters = any(isinstance(x, nn.Parameter) for x in tensors)
        with _first_replicas_numbers(participants, keep=has_parameters), view.shown():
            walk.visit(model, None)
        for name, tensor in named_tensors(model).items():
            if tensor in view.unset:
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
    text, *_ = participants.tell(None if participants.position else own.numpy().tobytes().hex())
    first = torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
    torch.set_rng_state(first.clone())
    try:
        yield
    finally:
        if not (keep and torch.equal(own, first)):
            torch.set_rng_state(own)


class _Walk:
    """Visits the modules, children first, and calls the initialisers of those that hold unset tensors."""

    def __init__(self, model: nn.Module, view: DenseView, init: Init | None, participants: Participants) -> None:
        self._view, self._init, self._participants = view, init, participants
        self._wanted, self._adapters = set(view.unset), adapter_configs(model)
        self._own = {m: {*m.parameters(recurse=False), *m.buffers(recurse=False)} for m in model.modules()}
        self._is_needed: dict[nn.Module, bool] = {}
        self._met: set[Tensor] = set()  # those of the modules that have been visited

    def visit(self, module: nn.Module, owner: Any) -> bool:
        """Returns whether `module` or a child has wanted tensors. `owner` is the transformers model around it."""
        if module not in self._is_needed:
            owner = module if _has_own_initialiser(module) else owner
            below = [self.visit(child, owner) for child in compat.own_modules(module).values()]
            own = self._own.get(module, set())
            self._is_needed[module] = any(below) or bool(own & self._wanted)
            if self._is_needed[module]:
                self._fill(module, owner, own)
            self._met |= own
        return self._is_needed[module]

    def _fill(self, module: nn.Module, owner: Any, own: set[Tensor]) -> None:
        unset = self._view.unset
        tied = (own & self._met) - unset  # which keep their first holder's values
        self._call(self._init or (_reset if owner is None else initialiser_of(owner)), module, tied)
        if self._init is None and owner is not None and own & unset:  # the model's initialiser does not know them
            self._call(_reset, module, own - unset)
        if self._init is None and is_peft(module, "lora"):
            self._call(self._start_adapters, module, set())

    def _call(self, init: Init, module: nn.Module, ignored: set[Tensor]) -> None:
        self._view.call(init, module, ignored)
        self._participants.tell()  # so that an error on one replica reaches the others before they gather

    def _start_adapters(self, layer: Any) -> None:
        """To the model's own initialiser a LoRA layer's factors are two more layers, but their product must be 0."""
        for name in (*layer.lora_A, *layer.lora_embedding_A):
            method = getattr(self._adapters.get(name), "init_lora_weights", True)
            if method not in (True, False, "gaussian"):
                raise ShardValueError(f"it cannot run init_lora_weights={method!r}; use the default, or pass init=")
            layer.reset_lora_parameters(name, method)


def _reset(module: nn.Module) -> None:
    if resetter := compat.resetter_of(module):
        resetter()
