"""Making a module's parameter hold a shard, and how such a module differs from others."""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..collectives.errors import ShardTypeError, ShardValueError
from ..collectives.runtime import current
from ..compat import torch as compat
from ..compat.torch import has_gradient_hooks, own_parameters, own_tensors
from ..compat.torch_patches import before_adopting
from ..layout.mesh import Mesh, as_line
from ..layout.parameter_spec import ParameterSpec, holds_every_shard
from ..layout.placements import Placement, Shard
from ..layout.spec import ShardSpec, meta_of, sizes_at
from . import fsdp
from .classes import LENT, Lender, extend
from .data_parallel import check_parent
from .holding import Holding
from .notes import add_to_note, note_of
from .optimizers import is_replaced, mark_replaced, watch_steps
from .quantised import QUANTISE_ON_LOAD, is_quantised
from .record import conflict
from .split import SplitTensor, cut_for_autograd, guard_plain_parameters, shard_for_autograd, users_attributes
from .state_dicts import track_optimizers, track_state_dict


def set_shard(module: nn.Module, name: str, shard: Tensor, spec: ParameterSpec) -> None:
    """Give `module` a parameter or a buffer that holds a shard. A plain attribute becomes an unsaved buffer."""
    _patch_torch()
    if not note_of(module).specs:
        track_state_dict(module)
    extend(module, HoldsShards)
    if isinstance(shard, nn.Parameter):
        module.register_parameter(name, shard)
    elif vars(module).pop(name, None) is not None:
        module.register_buffer(name, shard, persistent=False)
    else:
        own_tensors(module)[1][name] = shard
    add_to_note(module, specs={**note_of(module).specs, name: spec})


def _patch_torch() -> None:
    track_optimizers()
    watch_steps()
    before_adopting(check_parent)


def shard_of(dense: Tensor, name: str, spec: ParameterSpec) -> Any:
    """The parameter or buffer to take the place of `dense`, with its attributes and its share of any gradient."""
    if has_gradient_hooks(dense):
        raise ShardTypeError(f"the {name} has hooks on its gradient, which its shard would lose; register them later")
    if isinstance(dense, SplitTensor):
        raise ShardValueError(f"the {name} is split already, as {dense.spec}; start from a dense one")
    guard_plain_parameters()
    holding = Holding.here(spec, f"a {name} of shape {tuple(spec.shape)}")

    def split(x: Tensor) -> Tensor:  # PopTorch replaces the class of each parameter
        return spec.shard(x) if holds_every_shard(spec.mesh) else SplitTensor(spec.shard(x), holding)

    if not isinstance(dense, nn.Parameter):
        if holds_every_shard(spec.mesh):
            raise ShardTypeError(f"the IPU cannot split the buffer {name}; leave its block out of the plan")
        return split(dense)
    shard = nn.Parameter(split(dense), dense.requires_grad)
    vars(shard).update(users_attributes(dense))
    if dense.grad is not None:
        shard.grad = split(dense.grad.to_dense())
    return shard


def name_shards(model: nn.Module) -> None:
    """Have messages call the model's split parameters by their names in it."""
    for name, parameter in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(parameter, SplitTensor):
            parameter._holding.name = name


def own_shard(module: nn.Module, name: str, gets_new_gradient: bool = False) -> Any:
    """The plain shard of one of the module's parameters, to compute with. See `shard_for_autograd`."""
    x = getattr(module, name)
    if type(x) is SplitTensor and not x._is_a_view:
        return shard_for_autograd(x, gets_new_gradient)
    spec = None if x is None else note_of(module).specs.get(name)
    if spec is None or holds_every_shard(spec.mesh) or LENT + name in vars(module):
        return x
    # `functional_call` or a parametrization has put a dense tensor there.
    return cut_for_autograd(x, Holding.here(spec)) if x.shape == spec.shape else x


class HoldsShards(Lender):
    """A module with split parameters. Its `forward` finds the plain shards under their names."""

    def _for_forward(self, name: str, parameter: Tensor) -> Tensor | None:
        return own_shard(self, name) if name in note_of(self).specs else super()._for_forward(name, parameter)

    def __setattr__(self, name: str, value: Any) -> None:
        if LENT + name in vars(self) and value is vars(self)[name]:  # as after `self.cache += x`
            return
        old = next((own[name] for own in own_tensors(self) if name in own), None) if isinstance(value, Tensor) else None
        if isinstance(old, SplitTensor) and fsdp.is_fully_sharded(value):
            raise ShardTypeError(
                f"torch's fully_shard would undo the split of {old._holding.name} over the tensor axis. Build the "
                "model again, and call ps.fully_shard(module, mesh) in its place"
            )
        if isinstance(old, SplitTensor) and is_quantised(value):
            raise ShardTypeError(f"{old._holding.name} is split, so it is too late to quantise it; {QUANTISE_ON_LOAD}")
        if isinstance(old, SplitTensor) and not (isinstance(value, SplitTensor) and value.spec == old.spec):
            raise ShardValueError(
                f"{old._holding.name} is split, as {old.spec}, and cannot be replaced with a tensor of shape "
                f"{tuple(value.shape)} that is not. Resize or tie it before ps.parallelize; for new values, use copy_"
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _patch_torch()  # this may be another process
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Has torch convert the plain shards. It would swap a `SplitTensor` for a new one, without its hooks."""
        table = own_tensors(self)[0]
        splits = {name: x for name, x in table.items() if isinstance(x, SplitTensor)}
        plain = {name: _as_plain(x) for name, x in splits.items()}
        table.update(plain)
        try:
            return compat.convert_tensors(self, HoldsShards, fn, *args, **kwargs)
        finally:
            for name, split in splits.items():
                table[name] = _converted(split, table[name], in_place=table[name] is plain[name])


def _as_plain(x: SplitTensor) -> nn.Parameter:
    plain = nn.Parameter(x._local, x.requires_grad)
    plain.grad = x.grad._local.detach() if isinstance(x.grad, SplitTensor) else None
    return plain


def _converted(old: SplitTensor, plain: Tensor, in_place: bool) -> Tensor:
    value = SplitTensor(plain.detach(), old._holding)
    if in_place:
        new: Tensor = old
        old.data = value
    else:
        new = nn.Parameter(value, plain.requires_grad)
        vars(new).update(users_attributes(old))
    new.grad = None if plain.grad is None else SplitTensor(plain.grad, old._holding)
    return new


def shard_parameter(module: nn.Module, name: str, mesh: Mesh, placement: Placement) -> None:
    """Split the dense parameter `name` of your own layer over a 1-D mesh.

    Inside the layer's `forward` that attribute is this replica's plain shard, and the layer must do its own
    communication. Everywhere else it is a `SplitTensor`. For the IPU, uneven shards are padded with zeros.

    >>> def shard(group):
    ...     act = torch.nn.PReLU(5)
    ...     ps.nn.shard_parameter(act, "weight", ps.Mesh([0, 1]), ps.Shard(0))
    ...     return len(act.weight), len(ps.to_local(act.weight))
    >>> ps.run_replicas(shard, 2)
    [(5, 3), (5, 2)]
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
