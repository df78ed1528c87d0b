"""`parallelize`: shards a model in place, or leaves it as it was."""

from __future__ import annotations

import zlib
from typing import Any, Mapping, TypeVar

from torch import nn

from ..collectives.errors import mismatch
from ..layout.mesh import Axis, Mesh, as_mesh, exchange_over, is_running, torch_device
from ..layout.parameter_spec import holds_every_shard
from ..nn.streams import DataStreams
from ..nn.styles import Style, sum_gradients
from ..parameters.adapters import is_peft
from ..parameters.data_parallel import refuse_early_wrappers
from ..parameters.edits import mark_replaced, undone_on_error
from ..parameters.empty import refuse_emptied_buffers
from ..parameters.notes import add_to_note
from ..parameters.record import full_name, holders, record_of
from ..parameters.shards import name_shards
from ..parameters.state_dicts import check_before_loading
from . import adapted
from .changes import Changes
from .check import PlanCheck, can_check, check_sequence_dims, is_known_style
from .coverage import warn_if_mostly_whole
from .cut import apply_styles, retie
from .find import Found, Plan, check_dense, find
from .first_calls import watch_replicas
from .matching import in_places, match
from .meta import has_meta, is_for_sizing, refuse_use_while_meta
from .plain_torch import leave_fused_path
from .siblings import link_siblings
from .start import attach_streams, broadcast_weights, other_axes
from .traced.search import Limits
from .traced.stand_ins import Call
from .transformers.models import adapt_methods
from .transformers.pretrained import is_pretrained
from .transformers.styles import LatentKey
from .wrappers import bare, core_of

M = TypeVar("M", bound=nn.Module)


def parallelize(
    model: M, mesh: Mesh, plan: Mapping[str, Style] | None = None, *, axis: Axis = "tensor", example_inputs: Any = None
) -> M:
    """Shard `model` in place over one axis of `mesh`, starting from the first replica's weights.

    A model on the meta device stays there, for `ps.load` or `ps.materialize`.
    Build the optimizer afterwards. Ties are kept, and random numbers are arranged so that replicated
    weights stay equal. On an error the model is left as it was.

    A model inside peft, torch.compile or a module of your own is sharded as if it were bare, and LoRA adapters
    follow their layers.

    Args:
        plan: globs of module names to `ps.nn.Column`, `Row`, `Vocab` or any `f(module, mesh) -> module`,
            which gets the 1-D mesh. It is checked at the model's first call in each mode. By default, the plan that
            `ps.find_plan` gives, with a warning if that misses most of the weights.
        example_inputs: a tuple of arguments or a dict of keyword arguments, on which the model's code is run to find
            a plan, or to check the given one at once. Most transformers models need none.
        axis: the mesh axis to shard over. A 1-D mesh uses its one axis.

    >>> def shard(group):
    ...     mlp = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.GELU(), torch.nn.Linear(6, 4))
    ...     ps.parallelize(mlp, ps.Mesh([0, 1]), example_inputs=torch.ones(2, 4))
    ...     return mlp[0].weight.shape, ps.to_local(mlp[0].weight).shape
    >>> ps.run_replicas(shard, 2)[0]
    (torch.Size([6, 4]), torch.Size([3, 4]))
    """
    check_dense(model, "parallelize")
    refuse_emptied_buffers(model)
    mesh = as_mesh(mesh)
    line = mesh if mesh.ndim == 1 else mesh[axis]
    found = _find(model, mesh, line, plan, example_inputs)
    check = PlanCheck(model, line, found.styles, found.is_proven, plan is None) if can_check(model, line) else None
    layers = _adapters_to_follow(model, found.styles, is_users=plan is not None)
    before, changes = list(holders(model)), Changes(model)
    with undone_on_error(model) as old_values:
        for copies in _copies_of(mesh, line):
            broadcast_weights(model, copies, old_values)
        _cut(model, mesh, line, found.styles, layers)
        retie(model, before)
        hooks = changes.note(model, has_functions=not all(map(is_known_style, found.styles.values())))
        refuse_early_wrappers(model)
        if check is not None:
            check.plans_hooks = hooks
        if plan is None and line.size() > 1:
            warn_if_mostly_whole(bare(model))
        elif line.size() > 1:
            _check_hand_plan(model, found.styles, check, example_inputs)
        if torch_device(mesh) is not None and not has_meta(model):
            model.to(torch_device(mesh))
    kept = set(model.parameters())
    for path, _, name, parameter in before:
        if parameter not in kept:
            mark_replaced(parameter, full_name(path, name))
    with adapted.set_aside(model, layers):
        _adapt_modules(model, line)
    _record(model, mesh, line, found.reasons)
    _watch_calls(model, mesh, line, check)
    return model


def _copies_of(mesh: Mesh, line: Mesh) -> list[Mesh]:
    """The whole mesh, or those of its axes along which the replicas hold one model."""
    others = other_axes(mesh, line)
    if not others or holds_every_shard(mesh):
        return [mesh]
    return [mesh[axis] for axis in range(mesh.ndim) if mesh[axis] not in others]


def _find(model: nn.Module, mesh: Mesh, line: Mesh, plan: Any, example_inputs: Any) -> Found:
    """The given plan or a found one, by real paths."""
    if plan is not None:
        return Found(match(model, plan), {}, is_proven=False)
    found = find(model, example_inputs, Limits(replicas=line.size(), splits_buffers=not holds_every_shard(mesh)))
    if example_inputs is not None and is_running(mesh):
        digest = zlib.crc32(repr(Plan(found.styles)).encode())
        summaries = exchange_over(
            line, f"example_inputs whose plan of {len(found.styles)} styles hashes to {digest:08x}"
        )
        if len(set(summaries)) > 1:
            raise mismatch(line.ranks, summaries)
    return found._replace(styles=in_places(model, found.styles), reasons=in_places(model, found.reasons))


def _adapters_to_follow(model: nn.Module, styles: Mapping[str, Style], is_users: bool) -> dict[str, Any]:
    """A function in a user's plan is given peft's layer itself, and decides what becomes of the adapters."""
    modules = dict(model.named_modules(remove_duplicate=False))
    own = [
        path
        for path, style in styles.items()
        if is_known_style(style) and style is not sum_gradients and path in modules
    ]
    layers = adapted.layers_to_follow(model, styles, own if is_users else None)
    # That style changes a whole layer's output, which must hold the adapters' update by then.
    return {path: layer for path, layer in layers.items() if not isinstance(styles.get(path), LatentKey)}


def _cut(model: nn.Module, mesh: Mesh, line: Mesh, styles: Mapping[str, Style], layers: Mapping[str, Any]) -> None:
    """Apply the styles to the base layers of peft's `layers`, whose adapters then follow."""
    with adapted.set_aside(model, layers) as bases:
        apply_styles(model, styles, line)
    adapted.follow(layers, bases, line)
    adapted.finish(model, mesh, line)


def _check_hand_plan(model: nn.Module, styles: Mapping[str, Style], check: PlanCheck | None, inputs: Any) -> None:
    """As far as that can be done before the model's first call."""
    check_sequence_dims(model, styles)
    if check is not None and inputs is not None:
        for training in (False, True):
            check.check(model, Call.of(inputs)._replace(training=training))


def _roots(model: nn.Module) -> list[nn.Module]:
    """The model, and under peft, also what `merge_and_unload` leaves."""
    return [model, core_of(model)] if is_peft(model, "model") else [model]


def _record(model: nn.Module, mesh: Mesh, line: Mesh, reasons: Mapping[str, str]) -> None:
    for root in _roots(model):
        check_before_loading(root)
        add_to_note(root, mesh=mesh, axis=line, is_for_sizing=is_for_sizing(model, mesh))
    for path, reason in reasons.items():
        add_to_note(model.get_submodule(path), why_whole=reason)
    name_shards(model)


def _watch_calls(model: nn.Module, mesh: Mesh, line: Mesh, check: PlanCheck | None) -> None:
    """The hooks run in this order."""
    if has_meta(model):
        refuse_use_while_meta(model)
    attach_streams(core := _roots(model)[-1])
    if "data" in (mesh.names or ()) and mesh["data"] != line and mesh.size("data") > 1 and is_running(mesh):
        DataStreams(mesh["data"]).attach(core)
    for root in _roots(model):
        watch_replicas(root, mesh, line)
    if check is not None:
        check.attach(core)


def _adapt_modules(model: nn.Module, line: Mesh) -> None:
    for module in model.modules():
        link_siblings(module)
        leave_fused_path(module)
        if is_pretrained(module) and record_of(module).specs:
            adapt_methods(module, line)
