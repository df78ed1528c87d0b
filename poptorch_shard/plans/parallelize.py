"""`parallelize`, in four stages. Each has its own file, and reads only what those before it have returned.

- `find.py` gives each module its style, from the user's plan, the tables or a rehearsal.
- `cut.py` applies the styles, which replace layers with sharded ones.
- `check.py` compares the result with the dense model.
- `record.py` notes on the model how it is sharded, and adds the hooks that its calls need.

After the check come `parts.py` for a found plan, and `sequence.py` with `sequence_parallel`. The code calls the 1-D
mesh of the chosen axis `line`.
"""

from __future__ import annotations

from typing import Any, Mapping, TypeVar

from torch import nn

from ..collectives.errors import ShardIndexError
from ..layout.mesh import Axis, Mesh, as_mesh, torch_device
from ..layout.parameter_spec import holds_every_shard
from ..nn.styles import Style
from ..parameters.edits import undone_on_error
from .check import check_model
from .cut import cut_model
from .find import find_styles
from .meta import has_meta
from .parts import keep_shares_inside
from .record import record_model
from .sequence import split_sequence

M = TypeVar("M", bound=nn.Module)


def parallelize(
    model: M,
    mesh: Mesh,
    plan: Mapping[str, Style] | None = None,
    *,
    axis: Axis = "tensor",
    example_inputs: Any = None,
    sequence_parallel: bool = False,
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
        sequence_parallel: while the model trains, split the activations between its blocks by position too, so that
            each of n replicas saves about 1/n of what the dense model does for the backward pass.
        axis: the mesh axis to shard over. A 1-D mesh uses its one axis.

    >>> def shard(group):
    ...     mlp = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.GELU(), torch.nn.Linear(6, 4))
    ...     ps.parallelize(mlp, ps.Mesh([0, 1]), example_inputs=torch.ones(2, 4))
    ...     return mlp[0].weight.shape, ps.to_local(mlp[0].weight).shape
    >>> ps.run_replicas(shard, 2)[0]
    (torch.Size([6, 4]), torch.Size([3, 4]))
    """
    mesh = as_mesh(mesh)
    line = _line_of(mesh, axis)
    found = find_styles(model, mesh, line, plan, example_inputs)
    with undone_on_error(model) as old_values:
        changes = cut_model(model, found, old_values)
        plan_check = check_model(model, found, changes)
        if found.pairs and line.size() > 1 and not holds_every_shard(line):
            keep_shares_inside(model, found.pairs)
        if sequence_parallel:
            split_sequence(model, line)
        if torch_device(mesh) is not None and not has_meta(model):
            model.to(torch_device(mesh))
    record_model(model, found, changes, plan_check)
    return model


def _line_of(mesh: Mesh, axis: Axis) -> Mesh:
    """The replicas that are to share one copy of the model with this one."""
    try:
        return mesh if mesh.ndim == 1 else mesh[axis]
    except ShardIndexError as error:
        raise ShardIndexError(f"{error}, and pass it as axis=") from None
