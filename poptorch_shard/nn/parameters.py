"""Parameters that hold a shard. Their layouts live on the module, since deepcopy drops a parameter's own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..collectives.backends.transfer import Shape, with_extent
from ..collectives.errors import ShardValueError
from ..collectives.group import resolve
from ..collectives.runtime import current
from ..sharded.chunks import Range
from ..tensor.mesh import Mesh, as_line
from ..tensor.placements import Placement, Shard
from ..tensor.spec import ShardSpec, meta_of
from .shares import Shares

_LAYOUTS = "_shard_layouts"  # a module's attribute: its parameters' names to their layouts


@dataclass(frozen=True)
class Layout:
    """A dense parameter of `shape`, split along `dim` over a 1-D mesh. A shard may be stored `transposed`.

    For the IPU, the host holds all shards stacked, as PopTorch wants them.
    """

    mesh: Mesh
    shape: Shape
    dim: int
    shares: Shares
    transposed: bool = False

    @property
    def stacked(self) -> bool:
        """Whether the parameter has a leading dim of replicas."""
        return self.mesh.device_type == "ipu" and self.mesh.size() > 1

    @property
    def local_shape(self) -> Shape:
        """The shape that the parameter has."""
        shape = with_extent(self.shape, self.dim, self.shares.sizes[self._ranks()[0]])
        return (self.mesh.size(),) * self.stacked + (shape[::-1] if self.transposed else shape)

    def read(self, span_of: Callable[[Range], Tensor]) -> Tensor:
        """The parameter's value, given a function that reads a range of `dim` from the dense tensor."""
        shards = [self.shares.assemble(list(map(span_of, self.shares.spans(r))), self.dim) for r in self._ranks()]
        shards = [shard.T if self.transposed else shard for shard in shards]
        return torch.stack(shards) if self.stacked else shards[0].contiguous()

    def shard(self, dense: Tensor) -> nn.Parameter:
        """A new parameter for this replica's share of `dense`."""
        return nn.Parameter(self.read(lambda span: dense.detach().narrow(self.dim, *span)), dense.requires_grad)

    def gather(self, local: Tensor) -> Tensor:
        """The dense form of the parameter, its gradient or its optimizer state. Collective, off the IPU."""
        shards = local.detach().unbind() if self.stacked else [local.detach()]
        joined = [shard.T if self.transposed else shard for shard in shards]
        if self.mesh.device_type == "ipu":
            return self.shares.dense(torch.cat(joined, self.dim), self.dim).contiguous()
        return self.shares.gather(joined[0], self.dim, resolve(self.mesh))

    def __str__(self) -> str:
        sizes = " + ".join(map(str, self.shares.sections))
        return f"Shard({self.dim}) in {sizes}{', padded' * self.shares.padded}"

    def _ranks(self) -> Sequence[int]:
        return range(self.mesh.size()) if self.mesh.device_type == "ipu" else [resolve(self.mesh).rank]


def own_layouts(module: nn.Module) -> dict[str, Layout]:
    """The layouts of the parameters directly on `module`."""
    layouts: dict[str, Layout] = module.__dict__.get(_LAYOUTS, {})
    return layouts


def set_shard(module: nn.Module, name: str, parameter: nn.Parameter, layout: Layout) -> None:
    """Give `module` a parameter that holds a shard."""
    module.register_parameter(name, parameter)
    module.__dict__[_LAYOUTS] = {**own_layouts(module), name: layout}


def holders(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
    """Each parameter under each of its names: (module's path, module, attribute, parameter)."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield path, module, name, parameter


def full_name(path: str, name: str) -> str:
    """A parameter's name in the state dict."""
    return f"{path}.{name}" if path else name


def layouts_of(model: nn.Module) -> dict[Tensor, Layout]:
    """The layout of every sharded parameter of `model`."""
    for path, module in model.named_modules():
        for name in own_layouts(module):
            if module._parameters.get(name) is None:  # under a new name it would pass for a replicated one
                raise ShardValueError(
                    f"the shard {full_name(path, name)} has been pruned, parametrized or removed, so its layout is "
                    "lost; make that permanent first, as prune.remove and remove_parametrizations do"
                )
    found: dict[nn.Parameter, tuple[str, Layout]] = {}
    for path, module, name, parameter in holders(model):
        layout = own_layouts(module).get(name)
        if layout is not None:
            other, known = found.setdefault(parameter, (full_name(path, name), layout))
            if known is not layout and known != layout:
                raise conflict(other, known, full_name(path, name), layout)
    return {parameter: layout for parameter, (_, layout) in found.items()}


def conflict(first: str, its: Layout | None, second: str, other: Layout | None) -> ShardValueError:
    """The error for one parameter with two layouts."""
    return ShardValueError(
        f"{first} and {second} are tied, but one is {its or 'whole'} and the other {other or 'whole'}; "
        "shard both alike (Vocab() suits an embedding and its output layer) or neither"
    )


def mark_replaced(parameter: nn.Parameter, name: str) -> None:
    """Make any optimizer that still holds `parameter` raise, rather than update a weight that nothing uses."""
    global _watching
    parameter.__dict__.setdefault("_replaced_by_shard", name)
    if not _watching:
        _watching = True
        register_optimizer_step_pre_hook(lambda optimizer, *_: refuse_stale(optimizer))


_watching = False


def unmark(parameter: nn.Parameter) -> None:
    """Forget that `parameter` was sharded."""
    parameter.__dict__.pop("_replaced_by_shard", None)
    _shards_made().pop(parameter, None)


def _shards_made() -> Any:
    return current().state.setdefault("shards", WeakIdKeyDictionary())


def refuse_stale(optimizer: torch.optim.Optimizer) -> None:
    """Raise if `optimizer` holds a parameter that has since been sharded."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            name = getattr(parameter, "_replaced_by_shard", None)
            if name is not None:
                raise ShardValueError(
                    f"the optimizer holds {name} as it was before it was sharded, and would not train it; "
                    "build the optimizer after ps.parallelize"
                )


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
    dense, mesh = module._parameters.get(name), as_line(mesh)
    if dense is None:
        raise ShardValueError(f"{type(module).__name__} has no parameter {name!r}; it has {list(module._parameters)}")
    if name in own_layouts(module):
        raise ShardValueError(f"{type(module).__name__}.{name} is already sharded, as {own_layouts(module)[name]}")
    spec = ShardSpec(mesh, [placement], meta_of(dense.shape, dense.dtype))
    (placement,) = spec.placements
    if placement.is_partial():
        raise ShardValueError(
            "a parameter cannot be Partial; for a replicated one whose gradient needs summing, "
            "use ps.nn.sum_gradients(module, mesh)"
        )
    if isinstance(placement, Shard):
        layout = Layout(mesh, tuple(dense.shape), placement.dim, Shares.over(mesh, spec._blocks[0]))
        shards = _shards_made()
        if dense not in shards:
            shards[dense] = name, layout, layout.shard(dense)
        first, known, shard = shards[dense]  # a tied weight's other holder gets the same shard
        if known != layout:
            raise conflict(first, known, name, layout)
        set_shard(module, name, shard, layout)
        mark_replaced(dense, name)
