"""Every private name of torch and Python that the package uses, and what differs between their versions.

Each was checked on torch 2.0, 2.13 and 2.14, unless it says otherwise.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import traceback
import types
from operator import attrgetter
from typing import Any, Callable, Iterator, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map

F = TypeVar("F", bound=Callable[..., Any])

_BEFORE_2_4 = torch.__version__ < "2.4"
COMPILED_PREFIX = "_orig_mod."  # what torch.compile's wrapper puts in parameters' names
CHECKPOINTED_PREFIX = "_checkpoint_wrapped_module."  # likewise `checkpoint_wrapper` and `offload_wrapper`
CONVOLVE = "_conv_forward"  # the method that a convolution's `forward` calls
Dropout = nn.modules.dropout._DropoutNd
BatchNorm = nn.modules.batchnorm._BatchNorm
map_nested = tree_map  # over the leaves of tuples, lists and dicts
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
version_of = attrgetter("_version")  # of a tensor: it grows at each change in place


is_profiling = torch._C._autograd._profiler_enabled

# Whether collectives can be in a compiled graph. That takes ops with ordered effects, and a Dynamo that can read our
# code, which 2.10's cannot. Checked on 2.13 and 2.14.
CAN_COMPILE = torch.__version__ >= "2.13.0.dev"
_RECOMPILE_LIMIT = 8  # torch's default
# Whether Dynamo is reading the caller's code, for a graph that may hold collectives.
is_compiling: Callable[[], bool] = torch.compiler.is_dynamo_compiling if CAN_COMPILE else lambda: False
# Whether Dynamo would read the next function that is called. Older versions do not say.
_dynamo_is_on = torch._C._dynamo.eval_frame.get_eval_frame_callback if CAN_COMPILE else lambda: True


def eager(fn: F) -> F:
    """Run `fn` between compiled graphs, where Dynamo sees nothing of it.

    Importing Dynamo nearly doubles the time of `import torch`, so this waits until something else has.
    """
    hidden: F | None = None

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal hidden
        if not is_compiling() and not _dynamo_is_on():
            return fn(*args, **kwargs)
        if hidden is None:
            disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
            if disable is None:
                return fn(*args, **kwargs)
            hidden = disable(fn)
        return hidden(*args, **kwargs)

    return cast(F, wrapper)


def compilable(fn: F) -> F:
    """Marks a function that calls collectives and that Dynamo can read. On an older torch, it is `eager`."""
    return fn if CAN_COMPILE else eager(fn)


def starts_no_graph(fn: F) -> F:
    """Have Dynamo read `fn` only inside a caller's graph. A hook would else become a graph of its own."""
    code = getattr(fn, "__code__", None) or getattr(type(fn).__call__, "__code__", None)
    if CAN_COMPILE and code is not None:
        frames = torch._C._dynamo.eval_frame
        frames.set_code_exec_strategy(
            code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        )
    return fn


def compiler_of(value: object) -> tuple[Any, tuple[Any]] | None:
    """If `value` is what `torch.compile` makes of a function: a decorator and a function that make it again."""
    if type(value) is not types.FunctionType or not CAN_COMPILE or not hasattr(value, "get_compiler_config"):
        return None
    held = {name: cell.cell_contents for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ())}
    return (
        (held["self"], (held["fn"],))
        if isinstance(held.get("self"), torch._dynamo.eval_frame.OptimizeContext)
        else None
    )


def share_compile_cache(users: int) -> None:
    """On this thread, allow a function as many compiled forms as that many processes would have together."""
    config = getattr(sys.modules.get("torch._dynamo"), "config", None)
    if CAN_COMPILE and config is not None and config.recompile_limit == _RECOMPILE_LIMIT:
        config.recompile_limit *= users


def with_own_identity(reduced: tuple[Any, ...], suffix: Callable[[], str]) -> tuple[Any, ...]:
    """How cloudpickle copies a class, but making another class for each `suffix()` of the code that loads it.

    It would else hand out the original, to all who load it in the process that has that. Checked on cloudpickle 3.1.
    """
    return (_make_class, (suffix, *reduced[:2]), *reduced[2:])


def _make_class(suffix: Callable[[], str], make: Callable[..., type], args: tuple[Any, ...]) -> type:
    *first, identity, extra = args
    return make(*first, identity + suffix(), extra)


def _change_nothing(x: Tensor) -> None:
    x.as_strided((0,), (1,)).zero_()


# Tells autograd that a tensor has changed in place, through its address. Public from torch 2.1.
note_change: Callable[[Tensor], None] = getattr(torch.autograd.graph, "increment_version", _change_nothing)


_guards: Any = None if _BEFORE_2_4 else torch._C._dynamo.guards


def allocator(like: Tensor) -> Callable[[], Tensor]:
    """Makes contiguous CPU tensors of that shape and dtype. Inductor's way takes a third of `empty_like`'s time."""
    if _BEFORE_2_4:
        return functools.partial(torch.empty_like, like, memory_format=torch.contiguous_format)
    strides = torch.empty(like.shape, device="meta").stride()
    return functools.partial(_guards._empty_strided_cpu, tuple(like.shape), strides, like.dtype)


def recogniser(x: Tensor) -> Callable[[Tensor], bool]:
    """A test that only tensors of the class, kind, dtype, shape and strides of `x` pass, though not all of them do.

    It is Dynamo's guard, which costs as much as reading two attributes. It fails under a tracer that was not there
    for `x`, unless that is a dispatch mode.
    """
    if not CAN_COMPILE:
        return lambda _: False
    guard = _guards.TensorGuards(x, dynamic_dims_sizes=[list(x.shape)], dynamic_dims_strides=[list(x.stride())])
    return cast("Callable[[Tensor], bool]", guard.check)


ONEDNN_LINEAR: Any = None
is_onednn_enabled = torch._C._get_mkldnn_enabled  # `torch.backends.mkldnn.enabled`, without its two Python calls
NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")  # its last arguments. torch 2.0's insists on an activation.
if torch.backends.mkldnn.is_available() and not _BEFORE_2_4:
    ONEDNN_LINEAR = torch.ops.mkldnn._linear_pointwise.default


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN's `F.linear`, of ordinary float32 matrices."""
    out: Tensor = ONEDNN_LINEAR(x, weight, bias, *NO_ACTIVATION)
    return out


view_of_new = torch.ops.aten._unsafe_view.default  # autograd does not count it as a view
_IN_GRAPH = (torch._subclasses.functional_tensor.FunctionalTensor,) if CAN_COMPILE else ()
_PLAIN = {Tensor, nn.Parameter, *_IN_GRAPH}


def not_a_view(x: Tensor) -> Tensor:
    """A new result, as a Function may return it. torch forbids changing a view that came from one in place."""
    return view_of_new(x, x.shape) if x._is_view() else x


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether any hook runs before or after the module's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def keep_step_hooks() -> None:
    """An old torch's first `torch.compile` strips all optimizers of their hooks. Do that now, and put them back."""
    if _BEFORE_2_4:
        from torch._dynamo.eval_frame import TorchPatcher

        TorchPatcher.patch()
        hook: Any = torch.optim.Optimizer.profile_hook_step
        for kind in vars(torch.optim).values():
            if hasattr(getattr(kind, "step", None), "hooked") and kind.step.__code__ is not hook(print).__code__:
                kind.step = hook(kind.step)


def is_in_graph(x: Tensor) -> bool:
    """Whether `x` is a stand-in with which the compiler records ops."""
    return type(x) in _IN_GRAPH


def is_plain(x: Tensor) -> bool:
    """Whether `x` is an ordinary dense tensor, or the compiler's stand-in for one."""
    return type(x) in _PLAIN and x.layout is torch.strided and not x.is_nested


is_under_func = torch._C._are_functorch_transforms_active  # such as `torch.func.grad` and `vmap`


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode differentiation or `torch.jit.trace` is following the ops."""
    return is_under_func() or is_forward_mode() or torch._C._get_tracing_state() is not None


count_dispatch_modes = torch._C._len_torch_dispatch_stack


def has_memory(x: Tensor) -> bool:
    """Whether the values of `x` lie at its address. Those of a subclass that wraps another tensor do not."""
    return type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and not (x._is_zerotensor() or x.is_meta)


def lacks_values(x: Tensor) -> bool:
    """Whether `x` is on the meta device or fake, or a result would be fake."""
    if x.is_meta or isinstance(x, torch._subclasses.FakeTensor):
        return True
    modes = map(torch._C._get_dispatch_stack_at, range(count_dispatch_modes()))
    return any(isinstance(mode, torch._subclasses.FakeTensorMode) for mode in modes)


def tracer_of(x: Tensor) -> str | None:
    """The tool, if any, that is recording or transforming the ops on `x`, and would miss what else is done with it."""
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        return "torch.func"
    if torch._C._get_tracing_state() is not None:
        return "torch.jit.trace"
    fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return "make_fx or torch.export" if fx is not None and fx.get_innermost_proxy_mode() is not None else None


def autocast_dtype(kind: str) -> torch.dtype | None:
    """The dtype of products on this kind of device, if autocast is on there."""
    if hasattr(torch, "get_autocast_dtype"):  # from torch 2.4
        on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if on else None
    if kind == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if kind == "cuda" and torch.is_autocast_enabled() else None


def is_forward_mode() -> bool:
    """Whether any tensor may be a dual one."""
    return forward_ad._current_level >= 0


def has_tangent(x: Tensor) -> bool:
    """Whether `x` is a dual tensor of forward-mode differentiation."""
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail on the tensor's device, later, unless `condition` holds. An old torch takes no message."""
    if not condition.is_meta:
        torch._assert_async(condition, *() if _BEFORE_2_4 else (message,))


def norm_of_each(tensors: list[Tensor], dtype: torch.dtype | None) -> list[Tensor]:
    """The 2-norms, computed in `dtype`: in one op, from torch 2.4."""
    if _BEFORE_2_4:
        return [torch.linalg.vector_norm(x, dtype=dtype) for x in tensors]
    return list(torch._foreach_norm(tensors, 2, dtype))


def multiply_each(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply in place by a 0-d tensor: in one op, from torch 2.4."""
    if _BEFORE_2_4:
        for x in tensors:
            x.mul_(factor)
    else:
        torch._foreach_mul_(tensors, factor)


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters directly on `module`, by name. The public way is several times slower."""
    return {name: parameter for name, parameter in module._parameters.items() if parameter is not None}


def convolve(module: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What a convolution's `forward` does, with these in the place of its parameters."""
    return cast(Tensor, getattr(module, CONVOLVE)(x, weight, bias))


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called, which torch has from 2.1."""
    return getattr(module, "_compiled_call_impl", None) is not None


def hooks_of(module: nn.Module, kind: str) -> dict[int, Any]:
    """The module's "forward", "forward_pre" or "backward" hooks, by their id."""
    return cast("dict[int, Any]", getattr(module, f"_{kind}_hooks"))


def carry_hooks(dense: nn.Module, layer: nn.Module) -> None:
    """Give `layer`, whose output is that of `dense`, its forward hooks. Gradient checkpointing adds one."""
    for key, hook in dense._forward_hooks.items():
        always = {"always_call": True} if key in getattr(dense, "_forward_hooks_always_called", ()) else {}  # from 2.1
        layer.register_forward_hook(hook, with_kwargs=key in dense._forward_hooks_with_kwargs, **always)


def backend_for(process_group: Any, kind: str) -> Any:
    """The part of a process group that moves "cpu" or "cuda" tensors, if any."""
    try:
        return process_group._get_backend(torch.device(kind))
    except RuntimeError:
        return None


def timeout_of(process_group: Any) -> float | None:
    """The seconds that a process group waits, if it says."""
    for kind in ("cpu", "cuda"):
        backend = backend_for(process_group, kind)
        backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        if timeout := getattr(getattr(backend, "options", None), "_timeout", None):
            return float(timeout.total_seconds())
    return None


def gpu_identity(index: int) -> str:
    """A name of a visible GPU that is the same in all processes of the host. Read in torch's source, and never run."""
    if (uuid := getattr(torch.cuda.get_device_properties(index), "uuid", None)) is not None:
        return str(uuid)
    entry = torch.cuda._parse_visible_devices()[index]  # a number, or a UUID
    with contextlib.suppress(OSError, TypeError, IndexError):  # Slurm may show each task another GPU as number 0
        return str(cast(Any, torch.cuda._raw_device_uuid_nvml())[entry])
    return str(entry)


_switches = threading.local()


def run_backward_on_this_thread() -> None:
    """Keep autograd from handing this thread's backward passes to a device's. On torch 2.0 the switch must live on."""
    _switches.last = None
    _switches.last = torch.autograd.set_multithreading_enabled(False)


def default_store() -> Any:
    """The key-value store through which the default process group met."""
    return dist.distributed_c10d._get_default_store()


def join_threads() -> None:
    """Wait for non-daemon threads and executors, as Python does at exit. Checked on Python 3.8 and 3.11."""
    cast(Any, sys.modules["threading"])._shutdown()


def run_exit_handlers() -> None:
    """Call the `atexit` handlers. Checked on Python 3.8 and 3.11."""
    import atexit

    atexit._run_exitfuncs()


def start_no_daemons(thread: Any) -> None:
    """Keep the threads that this running daemon starts from being daemons too. Checked on Python 3.8 and 3.11."""
    thread._daemonic = False  # Python has already decided not to wait for this one


# Those of torch.ops.aten, of its `add`, and of that one's `Tensor`. Checked on torch 2.0 and 2.13.
OPERATOR_TYPES = (torch._ops._OpNamespace, torch._ops.OpOverloadPacket, torch._ops.OpOverload)


# What `Module.load_state_dict` is made of. Checked on torch 2.0 and 2.13.
EXTRA_STATE = nn.modules.module._EXTRA_STATE_KEY_SUFFIX
IncompatibleKeys = nn.modules.module._IncompatibleKeys


def own_modules(module: nn.Module) -> dict[str, nn.Module]:
    """The children of `module`, by name. The public way lists a shared one only once."""
    return {name: child for name, child in module._modules.items() if child is not None}


def metadata_of(state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """What a state dict notes of each module, such as its version, by the module's path."""
    return getattr(state, "_metadata", {})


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


# What initialising a meta model needs. Checked on torch 2.0 and 2.13, and transformers 5.27.
TENSOR_TABLES = ("_parameters", "_buffers")  # the attributes that `own_tensors` reads
SKIP_INITIALISER = "_is_hf_initialized"  # transformers' initialisers pass over a tensor that has this attribute


def count_writes(x: Tensor) -> int:
    """How often `x` was changed in place, other than through `.data`. Inference mode does not count."""
    return 0 if nn.parameter.is_lazy(x) or x.is_inference() else x._version


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """The attributes of `module` that not every module has."""
    return {name: value for name, value, give in members_of(module) if give is object.__setattr__}


def initialiser_of(model: nn.Module) -> Any:
    """A transformers model's function that initialises one of its modules, if it has one."""
    return getattr(type(model), "_init_weights", None) and model._init_weights


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold the module's parameters and its buffers."""
    return module._parameters, module._buffers


def shallow_copy(module: nn.Module, parameters: Any, buffers: Any, children: Any) -> nn.Module:
    """A module of the same class and attributes, with these dicts of members."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=parameters, _buffers=buffers, _modules=children)
    return twin


def resetter_of(module: nn.Module) -> Any:
    """The module's own initialiser, if it has one. Attention and `nn.Transformer` keep theirs private."""
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))


# Modules' and parameters' own tables. Checked on torch 2.0 and 2.13.

without_torch_function = torch._C.DisableTorchFunctionSubclass
current_node = torch._C._current_autograd_node  # the one that this thread's backward pass is in, if any
backward_pass_id = torch._C._current_graph_task_id

# The tables of a module's hooks other than those after `forward`, by what a message calls them.
_MODULE_HOOKS = {
    "_forward_pre_hooks": "forward pre-hooks",
    "_backward_hooks": "backward hooks",
    "_backward_pre_hooks": "backward pre-hooks",
    "_state_dict_pre_hooks": "state-dict pre-hooks",
    "_state_dict_hooks": "state-dict hooks",
    "_load_state_dict_pre_hooks": "load-state-dict pre-hooks",
    "_load_state_dict_post_hooks": "load-state-dict hooks",
}
# The methods of a module that torch calls by itself, and that bear on its results or its state.
MODULE_METHODS = (
    *("__call__", "train", "_apply", "get_extra_state", "set_extra_state"),
    *("state_dict", "_save_to_state_dict", "_load_from_state_dict"),
)


def other_hooks(module: nn.Module) -> list[str]:
    """The kinds of hook that `module` has, besides forward hooks."""
    return [kind for table, kind in _MODULE_HOOKS.items() if getattr(module, table)]


def has_gradient_hooks(x: Tensor) -> bool:
    """Whether any hook runs before or, from torch 2.1, after the gradient of `x` is accumulated."""
    return bool(x._backward_hooks or getattr(x, "_post_accumulate_grad_hooks", None))


def members_of(module: nn.Module) -> Iterator[tuple[str, Any, Callable[[nn.Module, str, Any], None]]]:
    """Each parameter, buffer, child and attribute of `module` itself, with the function that gives one to another."""
    yield from ((name, value, nn.Module.register_parameter) for name, value in module._parameters.items())
    for name, value in module._buffers.items():
        persistent = name not in module._non_persistent_buffers_set
        yield name, value, functools.partial(nn.Module.register_buffer, persistent=persistent)
    yield from ((name, value, nn.Module.add_module) for name, value in module._modules.items())
    torchs = {*vars(nn.Module()), "_compiled_call_impl"}
    yield from ((name, value, object.__setattr__) for name, value in vars(module).items() if name not in torchs)


def after_state_dict(module: nn.Module, hook: Callable[..., None]) -> None:
    """Run `hook(module, state, prefix, metadata)` once `module` has added its entries. Public from torch 2.5."""
    module._register_state_dict_hook(hook)


def before_loading(module: nn.Module, hook: Callable[..., None]) -> None:
    """Run `hook(module, state, prefix, metadata, ...)` before `module` loads. Public from torch 2.5."""
    module._register_load_state_dict_pre_hook(hook, with_module=True)


def block_of(x: Tensor) -> Tensor:
    """The very object in which a DTensor keeps its local block, or `x` itself. Checked on torch 2.13."""
    return getattr(x, "_local_tensor", x)


def running_nodes() -> list[Any]:
    """The nodes of the autograd Functions whose `backward` this thread is in."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    owners = (frame.f_locals.get("self") for frame in frames if frame.f_globals is vars(torch.autograd.function))
    return [owner for owner in owners if isinstance(owner, torch.autograd.function.BackwardCFunction)]
