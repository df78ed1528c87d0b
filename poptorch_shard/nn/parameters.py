"""Making a parameter hold a shard."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..collectives.compat import own_parameters
from ..collectives.errors import ShardTypeError, ShardValueError
from ..collectives.runtime import current
from ..layout.mesh import Mesh, as_line
from ..layout.parameter_spec import ParameterSpec
from ..layout.placements import Placement, Shard
from ..layout.spec import ShardSpec, meta_of, sizes_at
from .empty import follow_to_empty
from .fsdp import fully_sharded_modules
from .patches import add_to_note, is_ours, is_replaced, mark_replaced, note_of, refuse_stale
from .record import conflict
from .state_dicts import track_shard
from .summing import has_users_hooks


def set_shard(module: nn.Module, name: str, parameter: nn.Parameter, spec: ParameterSpec) -> None:
    """Give `module` a parameter that holds a shard."""
    track_shard(module, name, spec)
    follow_to_empty()
    module.register_parameter(name, parameter)
    add_to_note(module, specs={**note_of(module).specs, name: spec})


def shard_of(dense: nn.Parameter, name: str, spec: ParameterSpec) -> nn.Parameter:
    """The parameter to take the place of `dense`, with its attributes and its share of any gradient."""
    if has_users_hooks(dense):
        raise ShardTypeError(
            f"the {name} has hooks on its gradient, which expect all of it and would get a shard; "
            "register them after sharding"
        )
    shard = nn.Parameter(spec.shard(dense), dense.requires_grad)
    vars(shard).update({key: value for key, value in vars(dense).items() if not is_ours(key)})
    if dense.grad is not None:
        shard.grad = spec.shard(dense.grad.to_dense())
    return shard


def shard_parameter(module: nn.Module, name: str, mesh: Mesh, placement: Placement) -> None:
    """Replace the dense parameter `name` of your own layer with this replica's shard of it, over a 1-D mesh.

    Clipping, checkpoints and `describe` then know it as a shard. The layer's `forward` must do its own
    communication. For the IPU, uneven shards are padded with zeros.

    >>> def shard(group):
    ...     norm = torch.nn.LayerNorm(5)
    ...     ps.nn.shard_parameter(norm, "weight", ps.Mesh([0, 1]), ps.Shard(0))
    ...     return len(norm.weight)
    >>> ps.run_replicas(shard, 2)
    [3, 2]
    """
    own, specs, mesh = own_parameters(module), note_of(module).specs, as_line(mesh)
    if name not in own:
        raise ShardValueError(f"{type(module).__name__} has no parameter {name!r}; it has {list(own)}")
    if name in specs:
        raise ShardValueError(f"{type(module).__name__}.{name} is already sharded, as {specs[name]}")
    dense = own[name]
    spec = ShardSpec(mesh, [placement], meta_of(dense.shape, dense.dtype))
    (placement,) = spec.placements
    if placement.is_partial():
        raise ShardValueError(
            "a parameter cannot be Partial; for a replicated one whose gradient needs summing, "
            "use ps.nn.sum_gradients(module, mesh)"
        )
    if isinstance(placement, Shard):
        spec = ParameterSpec(mesh, dense.shape, placement.dim, [sizes_at(spec, 0, (0,))])
        made: Any = current().state.setdefault("shards", WeakIdKeyDictionary())
        if dense not in made or not is_replaced(dense):  # the latter after a `parallelize` that failed
            made[dense] = name, spec, shard_of(dense, name, spec)
        first, known, shard = made[dense]  # a tied weight's other holder gets the same shard
        if known != spec:
            raise conflict(first, known, name, spec)
        set_shard(module, name, shard, spec)
        mark_replaced(dense, name)


def check_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Raise unless `optimizer` updates parameters of `model` alone."""
    if not hasattr(optimizer, "param_groups"):
        raise ShardValueError(f"expected a torch optimizer, got {optimizer!r}")
    refuse_stale(optimizer)
    own = set(model.parameters())
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter not in own and fully_sharded_modules(model):
                raise ShardValueError(
                    f"the optimizer holds a parameter of shape {tuple(parameter.shape)} that is not the model's as "
                    "fully_shard has split it. Build the optimizer right after fully_shard; after a forward pass with "
                    "no backward, first call reshard() on the model, whose parameters are then still gathered"
                )
            if parameter not in own:
                raise ShardValueError(
                    f"the optimizer holds a parameter of shape {tuple(parameter.shape)} that is not the model's; "
                    "build it from model.parameters(), after ps.parallelize"
                )
