"""The last stage of `parallelize`: notes on the model how it is sharded, and adds the hooks that its calls need."""

from __future__ import annotations

from torch import nn

from ..layout.mesh import Mesh, is_running
from ..nn.streams import DataStreams
from ..parameters.adapters import is_peft
from ..parameters.notes import add_to_note
from ..parameters.optimizers import mark_replaced
from ..parameters.record import full_name, record_of
from ..parameters.shards import name_shards
from ..parameters.state_dicts import check_before_loading
from . import adapted
from .check import PlanCheck
from .cut import Changes
from .find import Found
from .first_calls import watch_replicas
from .meta import has_meta, is_for_sizing, refuse_use_while_meta
from .plain_torch import leave_fused_path
from .siblings import link_siblings
from .start import attach_streams
from .transformers.models import adapt_methods
from .transformers.pretrained import is_pretrained
from .wrappers import core_of


def record_model(model: nn.Module, found: Found, changes: Changes, plan_check: PlanCheck | None) -> None:
    """Make the cut known to optimizers, state dicts, random streams and the calls of the model."""
    mesh, line = found.mesh, found.line
    kept = set(model.parameters())
    for path, _, name, parameter in changes.old_parameters:
        if parameter not in kept:
            mark_replaced(parameter, full_name(path, name))
    with adapted.set_aside(model, changes.adapted_layers):
        _adapt_modules(model, line)
    # Under peft, `merge_and_unload` leaves the inner model, which needs a record too.
    roots = [model, core_of(model)] if is_peft(model, "model") else [model]
    for root in roots:
        check_before_loading(root)
        add_to_note(root, mesh=mesh, axis=line, is_for_sizing=is_for_sizing(model, mesh))
    for path, reason in found.reasons.items():
        add_to_note(model.get_submodule(path), why_whole=reason)
    name_shards(model)
    _add_hooks(roots, mesh, line, plan_check)


def _adapt_modules(model: nn.Module, line: Mesh) -> None:
    for module in model.modules():
        link_siblings(module)
        leave_fused_path(module)
        if is_pretrained(module) and record_of(module).specs:
            adapt_methods(module, line)


def _add_hooks(roots: list[nn.Module], mesh: Mesh, line: Mesh, plan_check: PlanCheck | None) -> None:
    """They run in this order."""
    model, core = roots[0], roots[-1]
    if has_meta(model):
        refuse_use_while_meta(model)
    attach_streams(core)
    if "data" in (mesh.names or ()) and mesh["data"] != line and mesh.size("data") > 1 and is_running(mesh):
        DataStreams(mesh["data"]).attach(core)
    for root in roots:
        watch_replicas(root, mesh, line)
    if plan_check is not None:
        plan_check.attach(core)
