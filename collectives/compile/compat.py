"""The private names of torch's compiler that the package uses. Checked on torch 2.13 and 2.14.

This file imports Dynamo and inductor, so only code that runs under `torch.compile` imports it.
"""

from __future__ import annotations

import itertools
from typing import Any, cast

import torch
from torch import Tensor
from torch._dynamo import exc
from torch._dynamo.comptime import comptime
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext, active_fake_mode
from torch._inductor import lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..compat import NO_ACTIVATION, ONEDNN_LINEAR, F, starts_no_graph

graph_break = torch._dynamo.graph_break
_ORDERED = cast(Any, torch.library).EffectType.ORDERED
OP_TAGS = torch.Tag.pt2_compliant_tag, cast(Any, torch.Tag).needs_exact_strides

_numbers = itertools.count()


def constant(fn: F) -> F:
    """Dynamo calls such a function, and does not read it."""
    return cast(F, cast(Any, torch.compiler).assume_constant_result(fn))


def unread(fn: F) -> F:
    """Dynamo notes a call of such a function in its graph, and reads neither it nor what it calls."""
    compiler: Any = torch.compiler
    hidden = compiler.disable(fn)

    def call(*args: Any) -> Any:
        return hidden(*args)

    return cast(F, compiler.allow_in_graph(starts_no_graph(call)))


def keep_order(op: Any) -> None:
    """Keep compilers from dropping, merging or reordering the calls of a custom op.

    Inductor notes the order of ops with effects under their buffers' names, but looks it up by their own. So its
    scheduler would move a call whose input is ready early, such as a constant. This notes it under the other name too.
    """
    torch.library._register_effectful_op(op, _ORDERED)
    fallback = lowering.fallback_handler(op, add_to_fallback_set=False)

    def lower(*args: Any, **kwargs: Any) -> Any:
        first, previous = len(V.graph.operations), V.graph.effectful_ops.get(_ORDERED)
        result = fallback(*args, **kwargs)
        if previous is not None:
            for operation in V.graph.operations[first:]:
                V.graph.additional_star_deps[operation.get_operation_name()].add(previous.get_name())
        return result

    lowering.register_lowering(op, type_promotion_kind=None)(lower)


def lower_linear(op: Any) -> None:
    """Have inductor's code call oneDNN itself for `op`. Its own rule for that kernel would copy a transposed weight.

    For one row, and a weight that lies row by row, inductor writes the loop, which takes a quarter less time.
    """
    if ONEDNN_LINEAR is None:
        return
    fallback = lowering.fallback_handler(ONEDNN_LINEAR, add_to_fallback_set=False)

    def lower(x: Any, weight: Any, bias: Any) -> Any:
        if x.get_size()[0] != 1 or (weight.maybe_get_stride() or [0])[-1] != 1:
            return fallback(x, weight, bias, *NO_ACTIVATION)
        x.realize()  # or what makes it would be computed again for each row of the weight
        out = lowering.unsqueeze(lowering.sum_(lowering.mul(x, weight), [1]), 0)  # [1, in] * [out, in] -> [1, out]
        return out if bias is None else lowering.add(out, bias)

    lowering.register_lowering(op, type_promotion_kind=None)(lower)


def _notes() -> dict[str, Any]:
    """What we know of the graph that is being compiled. It lasts when Dynamo starts that graph again."""
    return cast("dict[str, Any]", vars(CompileContext.get()).setdefault("poptorch_shard", {"number": next(_numbers)}))


def is_fullgraph() -> bool:
    """Whether a graph break would be an error."""
    reader = InstructionTranslator.current_tx()
    return bool(reader.one_graph or reader.error_on_graph_break)


def must_break(name: str | None, filename: str | None) -> bool:
    """Whether the graph draws random numbers, or needlessly starts at the function of this name and file."""
    code = InstructionTranslator.current_tx().f_code
    return "draws" in _notes() or ((code.co_name, code.co_filename) == (name, filename) and not is_fullgraph())


@constant
def takes_effects() -> bool:
    """Whether Dynamo is outside activation checkpointing, which would run an op again in backward."""
    tracer = InstructionTranslator.current_tx().output.current_tracer
    return not any("checkpoint" in str(name) for name, _ in tracer.source_fn_stack)


def stamp_of(x: Tensor) -> tuple[int, int]:
    """The graph's number, and the version that `x` has in it."""
    comptime(_note_version)
    return _noted_version()


def _note_version(reader: Any) -> None:
    _notes()["version"] = reader.get_local("x").as_fake()._version


@constant
def _noted_version() -> tuple[int, int]:
    return _notes()["number"], _notes()["version"]


def _draws(target: Any, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return False
    given = {**dict(zip((argument.name for argument in target._schema.arguments), args)), **kwargs}
    if any(argument.name == "dropout_p" for argument in target._schema.arguments):  # attention
        return bool(given.get("dropout_p", 0) != 0)
    return given.get("train", given.get("training")) is not False


def start_again_if_graph_draws() -> None:
    """In the second stage: if any op of the graph is random, have Dynamo read it again with `must_break` true."""
    mode: Any = get_proxy_mode()
    if mode is None or CompileContext.try_get() is None or "create_node" in vars(mode.tracer):
        return

    def check(target: Any, args: Any, kwargs: Any) -> None:
        if _draws(target, args, kwargs):
            _notes()["draws"] = True
            InstructionTranslator.current_tx().speculation_log.clear()  # it will take another path
            raise exc.TensorifyScalarRestartAnalysis  # the one kind of restart that this stage may ask for

    def create_node(kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> Any:
        check(target, args, kwargs)
        return create(kind, target, args, kwargs, *more, **options)

    for node in mode.tracer.graph.nodes:
        check(node.target, node.args, node.kwargs)
    create, mode.tracer.create_node = mode.tracer.create_node, create_node


def has_values() -> bool:
    """Whether the caller runs on real tensors, and not on the compiler's."""
    return active_fake_mode() is None


def break_graph_if_reading(why: str) -> None:
    """If Dynamo is trying a call on tensors without values, have it leave that call to eager code."""
    if CompileContext.try_get() is not None and get_proxy_mode() is None:
        raise NotImplementedError(why)
