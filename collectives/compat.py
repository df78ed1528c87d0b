"""The private names of torch's tensors and autograd, and of Python, and what differs between their versions.

Those of torch.distributed are in `compat_distributed.py`. Those of the compiler are in `compile/compat.py`, apart from
the few that eager code needs, since that file imports Dynamo, which is slow.

Each was checked on torch 2.0, 2.13 and 2.14, unless it says otherwise.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from operator import attrgetter
from typing import Any, Callable, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

F = TypeVar("F", bound=Callable[..., Any])

BEFORE_2_4 = torch.__version__ < "2.4"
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


def starts_no_graph(fn: F, callees_may: bool = False) -> F:
    """Have Dynamo read `fn` only inside a caller's graph. A hook would else become a graph of its own."""
    code = getattr(fn, "__code__", None) or getattr(type(fn).__call__, "__code__", None)
    if CAN_COMPILE and code is not None:
        frames = torch._C._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, default if callees_may else skip))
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


_guards: Any = None if BEFORE_2_4 else torch._C._dynamo.guards


def allocator(like: Tensor) -> Callable[[], Tensor]:
    """Makes contiguous CPU tensors of that shape and dtype. Inductor's way takes a third of `empty_like`'s time."""
    if BEFORE_2_4:
        return functools.partial(torch.empty_like, like, memory_format=torch.contiguous_format)
    strides = torch.empty(like.shape, device="meta").stride()
    return functools.partial(_guards._empty_strided_cpu, tuple(like.shape), strides, like.dtype)


def recogniser(x: Tensor) -> Callable[[Tensor], bool]:
    """A test that only tensors of the class, kind, dtype, shape and strides of `x` pass, though not all of them do.

    It is Dynamo's guard, without which a gather of 4 KiB on shared memory takes 4.4 µs in place of 2.6. It fails under
    a tracer that was not there for `x`, unless that is a dispatch mode.
    """
    if not CAN_COMPILE:
        return lambda _: False
    guard = _guards.TensorGuards(x, dynamic_dims_sizes=[list(x.shape)], dynamic_dims_strides=[list(x.stride())])
    return cast("Callable[[Tensor], bool]", guard.check)


ONEDNN_LINEAR: Any = None
NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")  # its last arguments. torch 2.0's insists on an activation.
if torch.backends.mkldnn.is_available() and not BEFORE_2_4:
    ONEDNN_LINEAR = torch.ops.mkldnn._linear_pointwise.default


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN's `F.linear`, of ordinary float32 matrices."""
    out: Tensor = ONEDNN_LINEAR(x, weight, bias, *NO_ACTIVATION)
    return out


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


def is_forward_mode() -> bool:
    """Whether any tensor may be a dual one."""
    return forward_ad._current_level >= 0


def has_tangent(x: Tensor) -> bool:
    """Whether `x` is a dual tensor of forward-mode differentiation."""
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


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


def start_no_daemons(thread: Any) -> None:
    """Keep the threads that this running daemon starts from being daemons too. Checked on Python 3.8 and 3.11."""
    thread._daemonic = False  # Python has already decided not to wait for this one


# Those of torch.ops.aten, of its `add`, and of that one's `Tensor`. Checked on torch 2.0 and 2.13.
OPERATOR_TYPES = (torch._ops._OpNamespace, torch._ops.OpOverloadPacket, torch._ops.OpOverload)


current_node = torch._C._current_autograd_node  # the one that this thread's backward pass is in, if any
backward_pass_id = torch._C._current_graph_task_id
