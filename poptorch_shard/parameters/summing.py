"""How `sum_gradients` sums: wherever a whole parameter enters split work, and nowhere else.

The `forward` of its module is split work by declaration, and finds an alias whose backward sums. Any other use is
found in autograd's graph. Split work is what lies behind a collective, back to where replicated tensors enter it:

    x -> fan_out -> up -> * -> down -> all_reduce -> + -> loss
                          ^                          ^
                          w (summed)                 w ** 2 (counts once)
"""

from __future__ import annotations

import weakref
from contextlib import contextmanager
from functools import partial
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from ..collectives.compat import CAN_COMPILE, is_compiling
from ..collectives.compile.graphs import in_graph
from ..collectives.functions import apply
from ..collectives.gradient_routes import on_collective
from ..collectives.group import ActiveGroup
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE, FAN_OUT
from ..compat import torch as compat
from ..compat.torch import own_parameters, own_tensors
from ..layout.mesh import Mesh
from .classes import Lender, extend, lend, take_back
from .notes import add_to_note, note_of

_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def sum_own_gradients(module: nn.Module, mesh: Mesh, name: str | None = None) -> None:
    """Sum the gradients of the whole parameters that lie directly on `module`, or of the one of that name."""
    extend(module, _Summed)
    names = () if note_of(module).summed_over is None else note_of(module).summed_names
    add_to_note(module, summed_over=mesh, summed_names=None if name is None or names is None else (*names, name))
    _watch(module)


def _watch(module: nn.Module) -> None:
    _modules.add(module)
    on_collective[:] = [_follow_inputs]


def _mesh_for(module: nn.Module, name: str) -> Mesh | None:
    note = note_of(module)
    names = own_parameters(module) if note.summed_names is None else note.summed_names
    return note.summed_over if name in names and name not in note.specs else None


class _Summed(Lender):
    def _for_forward(self, name: str, parameter: Tensor) -> Tensor | None:
        mesh = _mesh_for(self, name)
        return super()._for_forward(name, parameter) if mesh is None else apply(FAN_OUT, parameter, mesh)

    def __getattr__(self, name: str) -> Any:
        """Inside a compiled graph, only this mark tells the parameter from the other inputs."""
        value = super().__getattr__(name)
        if is_compiling() and name in own_parameters(self) and (mesh := _mesh_for(self, name)) is not None:
            return in_graph(_marked, value, resolve(mesh))
        return value

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _watch(self)


def _marked(parameter: Tensor, group: ActiveGroup) -> Any:
    return _Mark.apply(parameter, group.ranks)  # type: ignore[no-untyped-call]


class _Mark(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, ranks: tuple[int, ...]) -> Tensor:
        ctx.summed_over, ctx.replicated_inputs = ranks, (0,)
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class _Edge(NamedTuple):
    """The gradient of input number `index` of `user` goes to `node`, as that of its output number `slot`."""

    user: Any
    index: int  # type: ignore[assignment]
    node: Any
    slot: int


def _follow_inputs(node: Any, group: ActiveGroup | None = None) -> None:
    """Sum the gradients that the split work behind `node` gives to whole parameters."""
    group = group or node.group
    if not _modules or group.size == 1:
        return
    key, edges = ("split work", group.ranks), list(_split_inputs(node, group))
    for edge in edges:  # which grows
        if compat.is_reentrant_checkpoint(edge.node):
            edge.node.run_function = partial(_recompute, edge.node.run_function, edge.slot, group)
        if key not in edge.node.metadata:
            edge.node.metadata[key] = None
            edges += _split_inputs(edge.node, group)
    leaves = {edge.node for edge in edges if _is_summed(edge.node, group)}
    known: dict[Any, bool] = {}
    for edge in edges:
        if edge.node in leaves:
            edge.user.register_hook(partial(_sum, edge.index, group))
        elif edge.node.metadata[key] is not None or (leaves and _has_only(edge.node, group, known)):
            terms = edge.node.metadata[key] = edge.node.metadata[key] or _Terms(edge.node, group)
            edge.user.register_hook(partial(terms.note, edge.index, edge.slot))


def _split_inputs(node: Any, group: ActiveGroup) -> Iterator[_Edge]:
    if CAN_COMPILE and compat.is_compiled_node(node):  # it has been followed inside, and may have summed already
        return
    is_crossing = hasattr(node, "replicated_inputs") and set(getattr(node, "group", group).ranks) == set(group.ranks)
    for index, (each, slot) in enumerate(node.next_functions):
        if each is not None and not (is_crossing and index in node.replicated_inputs):
            yield _Edge(node, index, each, slot)


def _is_summed(node: Any, group: ActiveGroup) -> bool:
    """Whether `node` stands for a parameter whose gradient is summed over `group`."""
    leaf = getattr(node, "variable", None)
    if leaf is None:
        return set(getattr(node, "summed_over", ())) == set(group.ranks)
    holders = ((module, name) for module in list(_modules) for name, x in own_tensors(module)[0].items() if x is leaf)
    return any((mesh := _mesh_for(*holder)) and set(mesh.ranks) == set(group.ranks) for holder in holders)


def _has_only(node: Any, group: ActiveGroup, known: dict[Any, bool]) -> bool:
    """Whether such parameters are all that `node` passes gradients to, so that replicated work may use its result."""
    if node not in known:
        inputs = [] if hasattr(node, "replicated_inputs") else [edge.node for edge in _split_inputs(node, group)]
        known[node] = _is_summed(node, group) or (bool(inputs) and all(_has_only(x, group, known) for x in inputs))
    return known[node]


def _sum(index: int, group: ActiveGroup, grads: tuple[Any, ...], _: object) -> Any:
    if (grad := grads[index]) is None:
        return None
    total = group.run(ALL_REDUCE, grad.to_dense())
    return (*grads[:index], total.to_sparse(grad.sparse_dim()) if grad.is_sparse else total, *grads[index + 1 :])


class _Terms:
    """For a value such as `w.exp()`, whose gradient will be summed: divides what replicated work has added to it."""

    def __init__(self, node: Any, group: ActiveGroup) -> None:
        self._group = group
        self._split: dict[int, list[Tensor]] = {}
        node.register_prehook(self._divide_rest)

    def note(self, index: int, slot: int, grads: tuple[Any, ...], _: object) -> None:
        """A hook of the split work that uses the value."""
        if grads[index] is not None:
            self._split.setdefault(slot, []).append(grads[index])

    def _divide_rest(self, grads: tuple[Any, ...]) -> Any:
        split, self._split = self._split, {}
        terms = list(grads)
        for slot, grad in enumerate(grads):
            parts = split.get(slot, [])
            if grad is not None and not (len(parts) == 1 and parts[0] is grad):
                terms[slot] = (own := sum(parts)) + self._group.run(FAN_OUT, grad - own) / self._group.size
        return tuple(terms)


def _recompute(run: Any, slot: int, group: ActiveGroup, *args: Any) -> Any:
    """For a reentrant checkpoint, whose graph exists only in backward, and whose output `slot` goes to split work."""
    out = run(*args)
    outs = [out] if isinstance(out, Tensor) else list(out)
    if outs[slot].requires_grad:
        outs[slot] = outs[slot].view_as(outs[slot])
        _follow_inputs(outs[slot].grad_fn, group)
    return tuple(outs)


@contextmanager
def summed_everywhere(model: nn.Module) -> Iterator[None]:
    """For a PopTorch trace, which has no autograd graph: inside this block, every read of such a parameter sums."""
    lent = {module: lend(module, {}) for module in model.modules() if note_of(module).summed_over is not None}
    for module, names in lent.items():
        for name in names if isinstance(module, (nn.ParameterList, nn.ParameterDict)) else ():
            # A slice or copy of the container then raises. It would wrap the alias in a new, unconnected parameter.
            setattr(vars(module)[name], compat.IS_PARAMETER, True)
    try:
        yield
    finally:
        for module, names in lent.items():
            take_back(module, names)
