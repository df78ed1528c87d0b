"""`fully_shard`: torch's FSDP2, for a model that may be split over a tensor axis too."""

from __future__ import annotations

from functools import wraps
from typing import Any, TypeVar

from torch import Tensor, nn

from ..collectives.compat import starts_no_graph
from ..collectives.errors import ShardTypeError
from ..compat.torch import own_parameters, own_tensors
from ..layout.mesh import Axis, Mesh, as_mesh
from . import fsdp
from .classes import Lender, extend
from .data_parallel import check_copies
from .edits import override
from .notes import add_to_note, note_of
from .optimizers import mark_replaced
from .quantised import is_quantised
from .split import SplitTensor, from_local, users_attributes
from .units import keep_in_step

M = TypeVar("M", bound="nn.Module | list[nn.Module]")
_PLAIN = "_as_given_to_fsdp"


def fully_shard(module: M, mesh: Mesh, *, axis: Axis = "data", **options: Any) -> M:
    """Split the module's parameters, their gradients and their optimizer state over one more axis. Returns `module`.

    It is torch's `fully_shard` over that axis, and `options` are that function's. Call it after `ps.parallelize`, on
    each block and then on the model, and build the optimizer afterwards.
    """
    roots: list[Any] = module if isinstance(module, list) else [module]
    if not all(isinstance(root, nn.Module) for root in roots):
        raise ShardTypeError(f"fully_shard takes a module or a list of them, got {module!r:.60}")
    ignored = options.get("ignored_params") or set()
    for name, parameter in (each for root in roots for each in root.named_parameters()):
        if parameter not in ignored and is_quantised(fsdp.shard_in(parameter)):
            raise ShardTypeError(f"{name} is quantised, and fully_shard would store it as floats; leave that call out")
    mesh = as_mesh(mesh)
    line = mesh if mesh.ndim == 1 else mesh[axis]
    device_mesh = line.to_device_mesh()
    from torch.distributed.fsdp import fully_shard as torchs

    from . import twice  # noqa: F401  # which follows assignments to `data`

    places = [
        (holder, name, parameter)
        for holder in dict.fromkeys(each for root in roots for each in root.modules())
        for name, parameter in own_parameters(holder).items()
        if isinstance(parameter, SplitTensor) and parameter not in ignored
    ]
    for other, name in {split.spec.mesh: split._holding.name for *_, split in reversed(places)}.items():
        check_copies("fully_shard", line.ranks, other, name, 'axis="data"')
    # torch would leave the outermost module gathered, with passing copies or plain shards as its `parameters()`.
    options.setdefault("reshard_after_forward", True)
    for holder, name, split in places:
        extend(holder, _SplitAgain)
        split._holding.data_line = line
        add_to_note(holder, holdings={**note_of(holder).holdings, name: split._holding})
        own_tensors(holder)[0][name] = _plain(split)
    try:
        torchs(roots if isinstance(module, list) else roots[0], mesh=device_mesh, **options)
    finally:
        for holder, name, split in places:
            if fsdp.is_fully_sharded(own_parameters(holder)[name]):
                mark_replaced(split, split._holding.name, "split again", "ps.fully_shard")
            else:
                own_tensors(holder)[0][name] = split
    for root in roots:
        keep_in_step(root, line)
        if callable(generate := getattr(root, "generate", None)) and not isinstance(generate, nn.Module):
            _gather_for_generate(root)
    return module


def _gather_for_generate(root: Any) -> None:
    """That method may call the module's children itself, before, between and after calls of the module."""
    from torch.distributed.fsdp import register_fsdp_forward_method

    generate = root.generate

    @wraps(generate)
    def gathered(*args: Any, **kwargs: Any) -> Any:
        with root.register_forward_hook(starts_no_graph(lambda *_: root.unshard())):
            return generate(*args, **kwargs)

    override(root, "generate", gathered)
    register_fsdp_forward_method(root, "generate")


def _plain(split: SplitTensor) -> Any:
    """The shard as a parameter. All holders of a tied weight get the same one, also in later calls."""
    if _PLAIN not in vars(split):
        plain = nn.Parameter(split._local, split.requires_grad)
        vars(plain).update(users_attributes(split))
        vars(split)[_PLAIN] = plain
    return vars(split)[_PLAIN]


class _SplitAgain(Lender):
    """FSDP gives such a module DTensors between calls, and plain shards inside them. Neither may pass for the whole."""

    def __setattr__(self, name: str, value: Any) -> None:
        from .twice import SplitTwice

        holding = note_of(self).holdings.get(name)
        if holding is not None and fsdp.is_fully_sharded(value) and not isinstance(value, SplitTwice):
            SplitTwice.convert(value, holding)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        value: Tensor = super().__getattr__(name)  # type: ignore[assignment]
        holding = note_of(self).holdings.get(name)
        is_shard = holding is not None and type(value) is nn.Parameter and value.shape == holding.local_shape
        return from_local(value, holding) if is_shard and holding is not None else value
