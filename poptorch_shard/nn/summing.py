"""How `sum_gradients` sums: in the graph where a module's `forward` reads a parameter, and else by a hook.

The first is exact, has second derivatives and can be traced. The hook gets whatever came by another way, all added
up: from a parent that reads the weight in split work, or from a penalty on the weight, which is replicated.
"""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Iterable, Iterator, cast

import torch
from torch import Tensor, nn

from ..collectives import compat
from ..collectives.errors import ShardError
from ..collectives.functions import apply
from ..collectives.pairs import ALL_REDUCE, FAN_OUT, MAXIMUM
from ..layout.mesh import Mesh, is_running
from .patches import hook_gradient, note_of, override, watch, watcher_of


class _Rest:
    """A parameter's hook, which sums the part of its gradient that the graph has not."""

    def __init__(self, watcher: _Summed) -> None:
        self._watcher, self._mesh, self._in_graph = watcher, watcher.mesh, False
        self._summed: dict[int, list[Tensor]] = {}  # by backward pass, since checkpointing nests them

    def leave_out(self, node: Any) -> None:
        """Note that what comes from this node of the graph is summed already."""
        self._in_graph = True
        node.register_hook(self._note)

    def _note(self, gradients: tuple[Tensor | None, ...], _: object) -> None:
        self._summed.setdefault(compat.backward_pass_id(), []).extend(g for g in gradients if g is not None)

    @compat.eager
    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        parts = self._summed.pop(compat.backward_pass_id(), [])
        if gradient is None or (len(parts) == 1 and parts[0] is gradient) or not is_running(self._mesh):
            return None
        is_compiled = self._watcher.is_compiled
        if (self._in_graph or is_compiled) and self._is_replicated(gradient.detach().to_dense()):
            return None
        if is_compiled:
            raise ShardError(
                f"a parameter of shape {tuple(gradient.shape)} under sum_gradients is used both by its compiled module "
                "and by other split work, whose gradients cannot be told apart; use it in one way, or do not compile"
            )
        summed = sum(parts)
        total = summed + apply(ALL_REDUCE, gradient.to_dense() - summed, self._mesh)
        return total.to_sparse(gradient.sparse_dim()) if gradient.is_sparse else total

    def _is_replicated(self, x: Tensor) -> bool:
        x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
        most, least = apply(MAXIMUM, torch.stack([x, -x]), self._mesh)
        return torch.equal(most, -least)


def _hook_of(parameter: Tensor) -> _Rest | None:
    return next((hook for hook in compat.gradient_hooks(parameter).values() if isinstance(hook, _Rest)), None)


def has_users_hooks(parameter: Tensor) -> bool:
    """Whether `parameter` has gradient hooks other than this file's."""
    return compat.count_gradient_hooks(parameter) > (_hook_of(parameter) is not None)


@dataclass
class _Summed:
    """Watches a module's whole parameters, and gives each its hook."""

    mesh: Mesh
    is_compiled: bool = False  # whether a compiled graph has summed gradients, which the hooks do not see it do

    def __call__(self, parameter: Tensor) -> None:
        trainable = (parameter.is_floating_point() or parameter.is_complex()) and not parameter.is_inference()
        if type(parameter) is nn.Parameter and trainable and _hook_of(parameter) is None:
            hook_gradient(parameter, _Rest(self))


@compat.compilable
def _show_aliases(module: nn.Module, mesh: Mesh) -> list[str]:
    """Hide each whole parameter behind an attribute that marks it as entering split work. Returns their names."""
    parameters = compat.own_parameters(module)
    names = [name for name in parameters if name not in note_of(module).specs and name not in vars(module)]
    aliases = {name: apply(FAN_OUT, parameters[name], mesh) for name in names}
    for name, alias in aliases.items():
        module.__dict__[name] = alias
        if compat.is_compiling():
            cast(_Summed, watcher_of(module, None)).is_compiled |= alias.requires_grad
        elif alias.grad_fn is not None and (hook := _hook_of(parameters[name])) is not None:
            hook.leave_out(alias.grad_fn)
    return names


@compat.compilable
def _drop_aliases(module: nn.Module, names: Iterable[str]) -> None:
    for name in names:
        module.__dict__.pop(name, None)


def _summing_forward(module: nn.Module, mesh: Mesh, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
    names = _show_aliases(module, mesh)
    try:
        return inner(*args, **kwargs) if inner else type(module).forward(module, *args, **kwargs)
    finally:
        _drop_aliases(module, names)


def sum_own_gradients(module: nn.Module, mesh: Mesh) -> None:
    """Sum the gradients of the whole parameters that lie directly on `module`."""
    if not isinstance(watcher_of(module, None), _Summed):
        watch(module, None, _Summed(mesh))
        override(module, "forward", partial(_summing_forward, module, mesh, vars(module).get("forward")))
        override(module, compat.COMPILE_FROM_SOURCE, True)


@contextmanager
def summed_in_graph(model: nn.Module) -> Iterator[None]:
    """Inside this block, reading such a parameter from its module needs no hook, which a trace would not hold."""
    watchers = {module: watcher_of(module, None) for module in model.modules()}
    shown = {module: _show_aliases(module, w.mesh) for module, w in watchers.items() if isinstance(w, _Summed)}
    for module, names in shown.items():
        for name in names if isinstance(module, (nn.ParameterList, nn.ParameterDict)) else ():
            # A slice or copy of the container then raises. It would wrap the alias in a new, unconnected parameter.
            setattr(vars(module)[name], compat.BECOMES_PARAMETER, True)
    try:
        yield
    finally:
        for module, names in shown.items():
            _drop_aliases(module, names)
