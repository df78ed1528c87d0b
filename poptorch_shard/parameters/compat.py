"""The private names of torch that split parameters need. Checked on torch 2.0 and 2.13."""

from __future__ import annotations

import copyreg
from typing import Any, Callable, Sequence

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.optim import optimizer
from torch.utils import _foreach_utils, _mode_utils

IS_PARAMETER = "_is_param"  # set on a tensor of another class that is to pass for an nn.Parameter
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
# Tensor's own accessors, for a subclass that overrides them.
DATA: Any = Tensor.data
GRAD: Any = Tensor.grad
STATE_DICT_MODULE, GATHER_STATE = "torch.distributed.checkpoint.state_dict", "_gather_state_dict"
on_wrapper_itself = _mode_utils.no_dispatch  # for an operator that changes only sizes and strides
NEW_OBJECT = copyreg.__newobj__  # type: ignore[attr-defined]


def wrapper(kind: type, like: Tensor, shape: Sequence[int]) -> Any:
    """A contiguous tensor of the subclass `kind` that has no memory of its own."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def strided_wrapper(kind: Any, device: torch.device, shape: Any, strides: Any, offset: int, dtype: torch.dtype) -> Any:
    """As `wrapper`, for a view."""
    return Tensor._make_wrapper_subclass(kind, shape, strides, offset, dtype=dtype, device=device)


def allow_foreach(kind: type) -> None:
    """Have torch's optimizers and clipping use their `_foreach` operations on this class, as they do on DTensor."""
    for module in (optimizer, _foreach_utils):
        getattr(module, "_foreach_supported_types", []).append(kind)


def allow_loading(function: Callable[..., Any]) -> None:
    """Let `torch.load(weights_only=True)` call `function`, from torch 2.4."""
    getattr(torch.serialization, "add_safe_globals", lambda _: None)([function])


def tell_parameters_apart() -> None:
    """torch 2.0 takes a flagged tensor for any subclass of nn.Parameter, so DDP would think it uninitialised."""
    setattr(flagged := torch.empty(0, device="cpu"), IS_PARAMETER, True)
    if isinstance(flagged, nn.UninitializedParameter):
        meta: Any = type(nn.Parameter)
        check = meta.__instancecheck__
        meta.__instancecheck__ = lambda kind, x: (check if kind is nn.Parameter else type.__instancecheck__)(kind, x)


def is_fake(x: Tensor) -> bool:
    """Whether `x` is one of the compiler's tensors without values, outside the stage that records ops."""
    return isinstance(x, torch._subclasses.FakeTensor)


# Operators


def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The place and the name of each argument that `op` changes."""
    arguments = op._schema.arguments
    return [(place, each.name) for place, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write]


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given, by name."""
    return {**dict(zip((each.name for each in op._schema.arguments), args)), **kwargs}


def name_of(op: Any) -> tuple[str, str]:
    """Such as ("aten", "add_")."""
    namespace, _, name = op._schema.name.partition("::")
    return namespace, name


def is_composite(op: Any) -> bool:
    """Whether `op` is made of other operators. It reaches a subclass only where autograd is off altogether."""
    kind = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), kind)


def wait_for(work: Any) -> None:
    """Wait for what an operator of torch.distributed has started."""
    kind = torch._C._distributed_c10d.Work
    (kind.unbox(work) if hasattr(kind, "unbox") else work).wait()


# Modules


def convert(module: nn.Module, kind: type, *args: Any, **kwargs: Any) -> Any:
    """What `to`, `half` and `to_empty` do to `module`, by the first class after `kind` among its bases."""
    return super(kind, module)._apply(*args, **kwargs)  # type: ignore[arg-type]


def unsaved_buffers(module: nn.Module) -> list[Tensor | None]:
    """The module's own buffers that its state dict leaves out."""
    return [module._buffers.get(name) for name in module._non_persistent_buffers_set]


# Autograd's nodes


def is_compiled_node(node: Any) -> bool:
    """Whether `node` is the backward pass of a whole compiled graph."""
    return hasattr(getattr(node, "_forward_cls", None), "_aot_id")


def is_reentrant_checkpoint(node: Any) -> bool:
    """Whether `node` makes a graph of its own in backward, by calling its `run_function`."""
    return getattr(node, "_forward_cls", None) is torch.utils.checkpoint.CheckpointFunction


# DTensor


def parts_of(dtensor: Any) -> tuple[Tensor, Any]:
    """Its local block, and its spec."""
    return dtensor._local_tensor, dtensor._spec


def set_parts(dtensor: Any, block: Tensor, spec: Any) -> None:
    """Give a new wrapper those."""
    dtensor._local_tensor, dtensor._spec = block, spec


def dtensor(block: Tensor, spec: Any) -> Any:
    """The DTensor of those parts."""
    from torch.distributed.tensor import DTensor

    return DTensor(block, spec, requires_grad=False)


# fully_shard. `units.py` also replaces two methods of a unit, and reads its members' parameters.


def units_of(module: Any) -> list[Any]:
    """The groups of parameters that `fully_shard` has made for `module` itself."""
    state = module._get_fsdp_state()
    units = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, units))


def has_unsent_gradient(member: Any) -> bool:
    """Whether backward has given a unit's member a gradient that is yet to be averaged."""
    if not hasattr(member, "_unsharded_param"):
        return False
    return member.unsharded_accumulated_grad is not None or member.unsharded_param.grad is not None
