"""The private names of torch that the package uses above the collectives, and what differs between its versions.

Each was checked on torch 2.0 and 2.13, unless its section says otherwise. Nothing here changes torch: what does is in
`torch_patches.py`.
"""

from __future__ import annotations

import types
from functools import lru_cache, partial
from typing import Any, Callable, Iterable, Iterator, Sequence, cast

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _mode_utils, _python_dispatch
from torch.utils._pytree import tree_map
from torch.utils.hooks import RemovableHandle

from ..collectives.compat import BEFORE_2_4, CAN_COMPILE, is_forward_mode, version_of

# Tensors

unsafe_view = torch.ops.aten._unsafe_view.default  # for a new result: autograd does not count it as a view


def not_a_view(x: Tensor) -> Tensor:
    """A new result, as a Function may return it. torch forbids changing a view that came from one in place."""
    return unsafe_view(x, x.shape) if x._is_view() else x


def base_of(x: Tensor) -> Tensor:
    """The tensor of which `x` is a view, else `x`."""
    return x if x._base is None else x._base


def memory_of(x: Tensor) -> object:
    """A key that views of one tensor share, and that keeps no memory alive."""
    return StorageWeakRef(x.untyped_storage())


def count_changes(x: Tensor) -> int | None:
    """How often `x` was changed in place, other than through `.data`. None if it keeps no count."""
    return None if nn.parameter.is_lazy(x) or x.is_inference() else version_of(x)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail on the tensor's device, later, unless `condition` holds. An old torch takes no message."""
    if not condition.is_meta:
        torch._assert_async(condition, *() if BEFORE_2_4 else (message,))


def norm_of_each(tensors: list[Tensor], dtype: torch.dtype | None) -> list[Tensor]:
    """The 2-norms, computed in `dtype`: in one op, from torch 2.4."""
    if BEFORE_2_4:
        return [torch.linalg.vector_norm(x, dtype=dtype) for x in tensors]
    return list(torch._foreach_norm(tensors, 2, dtype))


def multiply_each(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply in place by a 0-d tensor: in one op, from torch 2.4."""
    if BEFORE_2_4:
        for x in tensors:
            x.mul_(factor)
    else:
        torch._foreach_mul_(tensors, factor)


# Subclasses of Tensor, and modes

IS_PARAMETER = "_is_param"  # set on a tensor of another class that is to pass for an nn.Parameter
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
# Tensor's own accessors, for a subclass that overrides them.
TENSOR_DATA: Any = Tensor.data
TENSOR_GRAD: Any = Tensor.grad

without_torch_function = torch._C.DisableTorchFunctionSubclass
without_dispatch_modes = _python_dispatch._disable_current_modes
on_wrapper_itself = _mode_utils.no_dispatch  # for an operator that changes only sizes and strides


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """One that does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def tensor_without_memory(kind: Any, device: torch.device, dtype: torch.dtype, *geometry: Any) -> Any:
    """A tensor of the wrapper subclass `kind`. `geometry` is its shape, and for a view also its strides and offset."""
    return kind._make_wrapper_subclass(kind, *geometry, dtype=dtype, device=device)


@lru_cache(maxsize=None)
def python_body(func: Any) -> Callable[..., Any]:
    """A function that torch writes in Python, without its first step of handing over to `__torch_function__`."""
    changed: dict[str, Any] = {name: lambda *_: False for name in func.__globals__ if "has_torch_function" in name}
    changed["_none_or_dtype"] = lambda mask: getattr(mask, "dtype", None)  # torch's insists on a Tensor
    return types.FunctionType(func.__code__, {**func.__globals__, **changed}, func.__name__, func.__defaults__)


def allow_in_torch_load(function: Callable[..., Any]) -> None:
    """Let `torch.load(weights_only=True)` call `function`, from torch 2.4."""
    getattr(torch.serialization, "add_safe_globals", lambda _: None)([function])


# Operators, as `__torch_dispatch__` gets them

map_nested = tree_map  # torch's own walk over arguments. Unlike in `trees.py`, a dataclass is a leaf.


def operator_name(op: Any) -> tuple[str, str]:
    """Such as ("aten", "add_")."""
    namespace, _, name = op._schema.name.partition("::")
    return namespace, name


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given, by name."""
    return {**dict(zip((each.name for each in op._schema.arguments), args)), **kwargs}


@lru_cache(maxsize=None)
def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """The place and the name of each argument that `op` changes."""
    arguments = enumerate(op._schema.arguments)
    return tuple((place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write)


def is_composite(op: Any) -> bool:
    """Whether `op` is made of other operators. It reaches a subclass only where autograd is off altogether."""
    return _has_kernel(op.name(), torch._C.DispatchKey.CompositeImplicitAutograd)


def _has_kernel(name: str, key: Any) -> bool:
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def wait_for_work(work: Any) -> None:
    """Wait for what an operator of torch.distributed has started."""
    kind = torch._C._distributed_c10d.Work
    (kind.unbox(work) if hasattr(kind, "unbox") else work).wait()


# Autocast, and the choice of kernels

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_onednn_enabled = torch._C._get_mkldnn_enabled  # `torch.backends.mkldnn.enabled`, without its two Python calls
set_onednn_enabled = torch._C._set_mkldnn_enabled


def autocast_dtype(kind: str) -> torch.dtype | None:
    """The dtype of products on this kind of device, if autocast is on there."""
    if hasattr(torch, "get_autocast_dtype"):  # from torch 2.4
        on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if on else None
    if kind == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if kind == "cuda" and torch.is_autocast_enabled() else None


@lru_cache(maxsize=None)
def has_autocast_rule(name: str, device_type: str) -> bool:
    """Whether autocast on that device changes the dtype in which the operator `name` runs."""
    names = (f"aten::{name}.{overload}" for overload in getattr(torch.ops.aten, name).overloads())
    return any(_has_kernel(each.replace(".default", ""), f"Autocast{device_type.upper()}") for each in names)


# Autograd


def is_inside_autograd_function() -> bool:
    """Whether the `forward` of a custom autograd Function is running."""
    return not torch._C._is_fwd_grad_enabled()


def is_in_backward() -> bool:
    """Whether autograd has called this code."""
    return bool(torch._C._current_graph_task_id() != -1)


def has_saving_hooks() -> bool:
    """Whether hooks get what autograd saves, as in both runs of a checkpoint that is not reentrant."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are active"):
            return False
    except RuntimeError:
        return True


def is_compiled_node(node: Any) -> bool:
    """Whether `node` is the backward pass of a whole compiled graph."""
    return hasattr(getattr(node, "_forward_cls", None), "_aot_id")


def is_reentrant_checkpoint(node: Any) -> bool:
    """Whether `node` makes a graph of its own in backward, by calling its `run_function`."""
    return getattr(node, "_forward_cls", None) is torch.utils.checkpoint.CheckpointFunction


# The compiler, and other tools that follow ops

COMPILED_PREFIX = "_orig_mod."  # what torch.compile's wrapper puts in parameters' names
COMPILED_CALL = "_compiled_call_impl"  # the attribute that `Module.compile` sets, from torch 2.1
_IN_GRAPH = (torch._subclasses.functional_tensor.FunctionalTensor,) if CAN_COMPILE else ()
_ORDINARY = {Tensor, nn.Parameter, *_IN_GRAPH}

is_under_func = torch._C._are_functorch_transforms_active  # such as `torch.func.grad` and `vmap`


def uncompiled(model: nn.Module) -> nn.Module:
    """`model`, or what it holds if it is torch.compile's wrapper."""
    return own_modules(model).get(COMPILED_PREFIX.rstrip("."), model)


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return getattr(module, COMPILED_CALL, None) is not None


def is_in_graph(x: Tensor) -> bool:
    """Whether `x` is a stand-in with which the compiler records ops."""
    return type(x) in _IN_GRAPH


def is_fake(x: Tensor) -> bool:
    """Whether `x` is one of the compiler's tensors without values, outside the stage that records ops."""
    return isinstance(x, torch._subclasses.FakeTensor)


def is_ordinary_tensor(x: Tensor) -> bool:
    """Whether `x` is of no subclass and neither sparse nor nested, or is the compiler's stand-in for such a tensor."""
    return type(x) in _ORDINARY and x.layout is torch.strided and not x.is_nested


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode differentiation or `torch.jit.trace` is following the ops."""
    return is_under_func() or is_forward_mode() or torch._C._get_tracing_state() is not None


# The members of a module

TENSOR_TABLES = ("_parameters", "_buffers")  # the attributes that `own_tensors` reads


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The very dicts that hold the module's parameters and its buffers."""
    return module._parameters, module._buffers


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters directly on `module`, by name. The public way is several times slower."""
    return {name: parameter for name, parameter in module._parameters.items() if parameter is not None}


def own_modules(module: nn.Module) -> dict[str, nn.Module]:
    """The children of `module`, by name. The public way lists a shared one only once."""
    return {name: child for name, child in module._modules.items() if child is not None}


def is_any_training(model: nn.Module) -> bool:
    """Whether any of `model.modules()` is in training mode. That method would spend most of its time on names."""
    modules, seen = [model], {model, None}
    for module in modules:  # which grows
        if module.training:
            return True
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                modules.append(child)  # type: ignore[arg-type]
    return False


def unsaved_buffers(module: nn.Module) -> list[Tensor | None]:
    """The module's own buffers that its state dict leaves out."""
    return [module._buffers.get(name) for name in module._non_persistent_buffers_set]


def members_of(module: nn.Module) -> Iterator[tuple[str, Any, Callable[[nn.Module, str, Any], None]]]:
    """Each parameter, buffer, child and attribute of `module` itself, with the function that gives one to another."""
    yield from ((name, value, nn.Module.register_parameter) for name, value in module._parameters.items())
    for name, value in module._buffers.items():
        persistent = name not in module._non_persistent_buffers_set
        yield name, value, partial(nn.Module.register_buffer, persistent=persistent)
    yield from ((name, value, nn.Module.add_module) for name, value in module._modules.items())
    torchs = {*vars(nn.Module()), COMPILED_CALL}
    yield from ((name, value, object.__setattr__) for name, value in vars(module).items() if name not in torchs)


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """The attributes of `module` that not every module has."""
    return {name: value for name, value, give in members_of(module) if give is object.__setattr__}


def shallow_copy(module: nn.Module, parameters: Any, buffers: Any, children: Any) -> nn.Module:
    """A module of the same class and attributes, with these dicts of members."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=parameters, _buffers=buffers, _modules=children)
    return twin


# The methods of a module

# Those that torch calls by itself, and that bear on the module's results or its state.
MODULE_METHODS = (
    *("__call__", "train", "_apply", "get_extra_state", "set_extra_state"),
    *("state_dict", "_save_to_state_dict", "_load_from_state_dict"),
)


def convert_tensors(module: nn.Module, kind: type, *args: Any, **kwargs: Any) -> Any:
    """What `to`, `half` and `to_empty` do to `module`, by the first class after `kind` among its bases."""
    return super(kind, module)._apply(*args, **kwargs)  # type: ignore[arg-type]


def resetter_of(module: nn.Module) -> Any:
    """The module's own initialiser, if it has one. Attention and `nn.Transformer` keep theirs private."""
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))


# Hooks around calls and gradients

FORWARD_PRE_HOOKS = "_forward_pre_hooks"
HOOK_TABLES = ("_forward_hooks", FORWARD_PRE_HOOKS, "_backward_hooks", "_backward_pre_hooks")
# The tables of all of a module's hooks but those after `forward`, by what a message calls them.
_OTHER_HOOKS = {
    FORWARD_PRE_HOOKS: "forward pre-hooks",
    "_backward_hooks": "backward hooks",
    "_backward_pre_hooks": "backward pre-hooks",
    "_state_dict_pre_hooks": "state-dict pre-hooks",
    "_state_dict_hooks": "state-dict hooks",
    "_load_state_dict_pre_hooks": "load-state-dict pre-hooks",
    "_load_state_dict_post_hooks": "load-state-dict hooks",
}


def hooks_of(module: nn.Module, kind: str) -> dict[int, Any]:
    """The very dict of the module's "forward", "forward_pre" or "backward" hooks, by their keys."""
    return cast("dict[int, Any]", getattr(module, f"_{kind}_hooks"))


def hooks_around(holder: nn.Module | Tensor) -> list[Any]:
    """The hooks that run around a module's `forward` or backward, or on a parameter's gradient."""
    tables = [holder._backward_hooks] if isinstance(holder, Tensor) else map(vars(holder).get, HOOK_TABLES)
    return [hook for table in tables if table for hook in table.values()]


def global_hooks() -> list[dict[int, Any]]:
    """The tables of the hooks that run around the calls of all modules."""
    return [getattr(nn.modules.module, f"_global{table}") for table in HOOK_TABLES]


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether any hook runs before or after the module's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_gradient_hooks(x: Tensor) -> bool:
    """Whether any hook runs before or, from torch 2.1, after the gradient of `x` is accumulated."""
    return bool(x._backward_hooks or getattr(x, "_post_accumulate_grad_hooks", None))


def other_hooks(module: nn.Module) -> list[str]:
    """The kinds of hook that `module` has besides those after `forward`, in words."""
    return [kind for table, kind in _OTHER_HOOKS.items() if getattr(module, table)]


def hooks_take_kwargs(module: nn.Module, keys: Iterable[int]) -> bool:
    """Whether a hook with one of these keys gets the keyword arguments of `forward`."""
    return not {*module._forward_hooks_with_kwargs, *module._forward_pre_hooks_with_kwargs}.isdisjoint(keys)


def count_hooks() -> int:
    """How many hooks have been registered anywhere, which is also the next one's key."""
    return RemovableHandle.next_id


def carry_hooks(dense: nn.Module, layer: nn.Module) -> None:
    """Give `layer`, whose output is that of `dense`, its forward hooks. Gradient checkpointing adds one."""
    for key, hook in dense._forward_hooks.items():
        always = {"always_call": True} if key in getattr(dense, "_forward_hooks_always_called", ()) else {}  # from 2.1
        layer.register_forward_hook(hook, with_kwargs=key in dense._forward_hooks_with_kwargs, **always)


# State dicts, and what `Module.load_state_dict` is made of

CHECKPOINTED_PREFIX = "_checkpoint_wrapped_module."  # what `checkpoint_wrapper` and `offload_wrapper` put in names
EXTRA_STATE = nn.modules.module._EXTRA_STATE_KEY_SUFFIX
IncompatibleKeys = nn.modules.module._IncompatibleKeys


def state_dict_metadata(state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """What a state dict notes of each module, such as its version, by the module's path."""
    return getattr(state, "_metadata", {})


def after_state_dict(module: nn.Module, hook: Callable[..., None]) -> None:
    """Run `hook(module, state, prefix, metadata)` once `module` has added its entries. Public from torch 2.5."""
    module._register_state_dict_hook(hook)


def before_loading(module: nn.Module, hook: Callable[..., None]) -> None:
    """Run `hook(module, state, prefix, metadata, ...)` before `module` loads. Public from torch 2.5."""
    module._register_load_state_dict_pre_hook(hook, with_module=True)


def load_hooks(module: nn.Module, kind: str) -> list[Any]:
    """The functions that were registered as the module's "pre" or "post" hooks of `load_state_dict`."""
    hooks = hooks_of(module, f"load_state_dict_{kind}").values()
    return [hook.hook if isinstance(hook, nn.modules.module._WrappedHook) else hook for hook in hooks]


def load_override(module: nn.Module) -> list[Any]:
    """The module's `_load_from_state_dict`, unless it is the usual one."""
    method = module._load_from_state_dict
    return [] if getattr(method, "__func__", None) is nn.Module._load_from_state_dict else [method]


def load_own_state(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *findings: list[str]
) -> None:
    """Run the module's pre-hooks and load its own state. Adds to the missing keys, unexpected keys and errors."""
    module._load_from_state_dict(state, prefix, metadata, True, *findings)


# torch's layers

Scripted = torch.jit._script.RecursiveScriptModule  # what `torch.jit.script` makes, and a traced module holds
AnyDropout = nn.modules.dropout._DropoutNd
AnyBatchNorm = nn.modules.batchnorm._BatchNorm
CONVOLVE = "_conv_forward"  # the method that a convolution's `forward` calls
can_mask_be_nested = torch._nested_tensor_from_mask_left_aligned  # `nn.TransformerEncoder` asks before its fast path


def convolve(module: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What a convolution's `forward` does, with these in the place of its parameters."""
    return cast(Tensor, getattr(module, CONVOLVE)(x, weight, bias))


# The kernels of attention, which also give the log-sum-exp. Each is None where torch lacks it.
# The CPU's were checked on torch 2.13. CUDA's were written against its source, and have run only on meta tensors.


def _aten_operator(name: str) -> Any:
    return getattr(torch.ops.aten, name).default if hasattr(torch.ops.aten, name) else None


# From torch 2.3. They need one width for keys and values, and die on empty tensors.
cpu_attention = _aten_operator("_scaled_dot_product_flash_attention_for_cpu")
cpu_attention_backward = _aten_operator("_scaled_dot_product_flash_attention_for_cpu_backward")

# Before torch 2.1 they have other arguments, and no scale.
_HAS_SCALE = torch.__version__ >= "2.1"
cuda_attention: Any = _aten_operator("_scaled_dot_product_efficient_attention") if _HAS_SCALE else None
cuda_attention_backward: Any = (
    _aten_operator("_scaled_dot_product_efficient_attention_backward") if _HAS_SCALE else None
)
CUDA_ATTENTION_WIDTH_MULTIPLE = 8
CUDA_ATTENTION_QUERY_MULTIPLE = 1 if torch.version.hip else 32  # to which the log-sum-exp is padded


# DTensor. Checked on torch 2.13.


def dtensor_block(x: Tensor) -> Tensor:
    """The very object in which a DTensor keeps its local block. Any other tensor as it is."""
    return getattr(x, "_local_tensor", x)


def dtensor_parts(dtensor: Any) -> tuple[Tensor, Any]:
    """The local block and the spec."""
    return dtensor._local_tensor, dtensor._spec


def set_dtensor_parts(dtensor: Any, block: Tensor, spec: Any) -> None:
    """Give a new tensor of a subclass of DTensor its local block and its spec."""
    dtensor._local_tensor, dtensor._spec = block, spec


def dtensor_from_parts(block: Tensor, spec: Any) -> Any:
    """The inverse of `dtensor_parts`."""
    from torch.distributed.tensor import DTensor

    return DTensor(block, spec, requires_grad=False)


# `fully_shard`, whose *units* are the parameters that travel together. Checked on torch 2.13.


def fsdp_units(module: Any) -> list[Any]:
    """The units that `fully_shard` has made for `module` itself."""
    state = module._get_fsdp_state()
    units = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, units))


def parameters_of_unit(unit: Any) -> list[Tensor]:
    """The DTensors that its modules hold between calls."""
    return [member.sharded_param for member in unit.fsdp_params]


def has_unsent_gradients(unit: Any) -> list[bool]:
    """For each of the unit's parameters, whether backward has given it a gradient that is yet to be averaged."""
    return [
        hasattr(member, "_unsharded_param")
        and (member.unsharded_accumulated_grad is not None or member.unsharded_param.grad is not None)
        for member in unit.fsdp_params
    ]


def send_gradients_of(unit: Any, wanted: Iterable[bool]) -> None:
    """Have the unit average a gradient for each `wanted` parameter, which is zeros where this replica has none."""
    for member, is_wanted, has_one in zip(unit.fsdp_params, wanted, has_unsent_gradients(unit)):
        if is_wanted and not member.unsharded_param.numel():  # which torch cannot send
            member.unsharded_param.grad = None
            member.sharded_param.grad = torch.zeros_like(member.sharded_param)
        elif is_wanted and not has_one:
            member.unsharded_param.grad = torch.zeros_like(member.unsharded_param)
