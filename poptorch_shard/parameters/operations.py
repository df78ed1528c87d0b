"""What torch's operators do with a `SplitTensor`. Each gets one of a few rules, which is found at its first call.

| The operator                            | Its rule                                                        |
| --------------------------------------- | --------------------------------------------------------------- |
| is elementwise, also over lists         | runs on the shards                                              |
| reduces all elements to one             | reduces each shard, and then their results                      |
| draws random numbers of the same shape  | draws the dense tensor's, and keeps the shard                   |
| makes a view                            | notes where that lies, and moves nothing                        |
| is any other                            | gathers the rows that it reads, and puts back what it changes   |
"""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any, Callable, NoReturn, Sequence

import torch
from torch import Tensor

from ..collectives.compat import note_change
from ..collectives.cuts import WIDER, Cut, itemsize
from ..collectives.errors import ShardTypeError
from ..collectives.pairs import Collective
from ..compat.torch import (
    is_composite,
    is_fake,
    is_in_graph,
    map_nested,
    named_arguments,
    on_wrapper_itself,
    operator_name,
    wait_for_work,
    written_arguments,
)
from ..trees import tensors_in
from .holding import Holding
from .wrapper import ShardWrapper, View, is_split_as, view_of, wrapped_like

Arguments = Sequence[Any]
Keywords = Any

# These only copy or fill, and so are right for the padded stack of an IPU mesh too.
_COPYING = {"_to_copy", "clone", "_pin_memory", "empty_like", "zeros_like"}
# Elementwise, but without torch's tag for that in some or all versions.
_ELEMENTWISE = {*_COPYING, "copy", "fill", "zero", "ones_like", "full_like", "masked_fill", "floor_divide"}
_FUSED = {"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"}
_DRAWS = {
    *("normal_", "uniform_", "bernoulli_", "random_", "exponential_", "cauchy_", "log_normal_", "geometric_"),
    *("rand_like", "randn_like", "randint_like"),
}
_STACK = Collective("all_gather", join=Cut())
_LONGEST_SUM = 1 << 14  # elements. A longer norm in float32 loses digits on the CPU.


def is_elementwise(op: Any) -> bool:
    """Whether each element of the results depends only on that element of the arguments."""
    namespace, name = operator_name(op)
    name = name.replace("_foreach_", "").rstrip("_")
    if namespace != "aten" or name in ("equal", "max", "min") or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    if name in _ELEMENTWISE or name in _FUSED:
        return True
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


@lru_cache(maxsize=None)
def rule_for(op: Any) -> Callable[[Arguments, Keywords], Any]:
    """The function that runs `op` where some of its arguments are split."""
    namespace, name = operator_name(op)
    if namespace == "c10d":
        return partial(_communicate, op)
    if namespace == "aten" and name in _RULES:
        return partial(_RULES[name], op)
    if is_composite(op):
        return lambda args, kwargs: op.decompose(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        return partial(_refuse_reshaping, op)
    if op.is_view:
        return partial(_view, op)
    if is_elementwise(op):
        return partial(_each_elementwise if name.startswith(("_foreach_", "_fused_")) else _elementwise, op)
    return partial(_on_dense, op)


def _targets(op: Any, args: Arguments, kwargs: Keywords) -> list[Any]:
    """The arguments that `op` changes."""
    return [args[place] if place < len(args) else kwargs.get(name) for place, name in written_arguments(op)]


def _note_change(local: Tensor) -> None:
    """Autograd has saved the shard, and not the wrapper whose change it sees by itself."""
    if type(local) is Tensor and not local.is_inference():
        note_change(local)


# Any operator


def _on_dense(op: Any, args: Arguments, kwargs: Keywords, targets: Any = None, run: Any = None) -> Any:
    """Run `op` on dense copies. Views of one tensor share a copy, as they would share memory."""
    splits = {id(x): x for x in tensors_in((args, kwargs)) if isinstance(x, ShardWrapper)}
    changed = {id(x) for x in tensors_in(_targets(op, args, kwargs) if targets is None else targets)}
    families: dict[int, list[ShardWrapper]] = {}
    for x in splits.values():
        families.setdefault(id(x._local), []).append(x)
    dense, writes = {}, []
    for family in families.values():
        holding, local, skipped = _rows_under(family)
        rows = holding.gather(local, operator_name(op)[1].strip("_"))
        dense.update({id(x): _view_in(rows, x, skipped) for x in family})
        if any(id(x) in changed for x in family):
            writes.append((holding, local, rows, family[0]._local))
    plain_args, plain_kwargs = map_nested(lambda x: dense.get(id(x), x), (args, kwargs))
    out = (run or op)(*plain_args, **plain_kwargs)
    for key in changed & splits.keys():
        if dense[key].shape != splits[key].shape:
            _refuse_reshaping(op, [splits[key]], {})
    for holding, local, rows, whole in writes:
        local.copy_(holding.cut(rows))
        _note_change(whole)
    originals = {id(dense[key]): splits[key] for key in changed & splits.keys()}
    return map_nested(lambda x: originals.get(id(x), x), out)


def _rows_under(family: list[ShardWrapper]) -> tuple[Holding, Tensor, int]:
    """The rows that these views of one tensor lie in: their holding, their shard, and the bytes before them."""
    holding, local = family[0]._holding, family[0]._local
    row = math.prod(holding.spec.shape[1:]) * local.element_size()
    if holding.position is None or type(local) is not Tensor or not row or not all(x._is_a_view for x in family):
        return holding, local, 0
    starts, stops = [], []
    for x in family:
        span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride())) if x.numel() else 0
        starts.append(int(x.storage_offset()) * x.element_size() // row)
        stops.append(-(-(int(x.storage_offset()) + span) * x.element_size() // row))
    stop = min(max(stops), holding.spec.shape[0])
    start = min(*starts, stop)
    if any(x.element_size() > local.element_size() for x in family):  # which a row may not be a multiple of
        return holding, local, 0
    return *holding.rows(local, start, stop), start * row


def _view_in(rows: Tensor, x: ShardWrapper, skipped: int) -> Tensor:
    """The plain view of gathered `rows` that `x` stands for. They begin `skipped` bytes into the dense tensor."""
    if not x._is_a_view:
        return rows.view(rows.shape)
    flat = rows.view(-1) if x.dtype == rows.dtype else rows.view(-1).view(x.dtype)
    return flat.as_strided(x.shape, x.stride(), x.storage_offset() - skipped // x.element_size())


def _communicate(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """torch.distributed's collectives fill their first argument, later, and their schemas do not say so."""

    def run(*args: Any, **kwargs: Any) -> Any:
        out = op(*args, **kwargs)
        if (work := out[-1] if isinstance(out, tuple) else out) is not None:
            wait_for_work(work)
        return out

    return _on_dense(op, args, kwargs, args[0], run)


def _full_tensor(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    x = args[0]
    return _on_dense(op, args, kwargs) if x._is_a_view or kwargs else x._holding.gather(x._local, "full_tensor")


def _refuse_reshaping(op: Any, args: Arguments, _: Keywords) -> NoReturn:
    name = next(x for x in tensors_in(args) if isinstance(x, ShardWrapper))._holding.name
    raise ShardTypeError(
        f"{operator_name(op)[1]} would change the shape or the memory of a tensor in place, which cannot be "
        f"done with {name}, a split weight. Do it before ps.parallelize, or to a copy from full_tensor()"
    )


def _resize_or_set(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Allowed where no split tensor changes its layout."""
    x, source = args[0], args[1] if len(args) == 2 else None
    if not isinstance(x, ShardWrapper) and operator_name(op)[1] == "resize_as_":
        return x.resize_(args[1].shape)
    if not isinstance(x, ShardWrapper) or not (is_split_as(x, x._holding) and is_split_as(source, x._holding)):
        _refuse_reshaping(op, args, kwargs)
    op(x._local, args[1]._local)
    return x


# Elementwise operators


def _leader(op: Any, operands: list[Any], targets: list[Any]) -> ShardWrapper | None:
    """The operand in whose layout an elementwise operator can run on shards, if there is one."""
    first = next((x for x in targets or operands if isinstance(x, ShardWrapper) and not x._is_a_view), None)
    if first is None:
        return None
    holding = first._holding
    if holding.position is None and operator_name(op)[1] not in _COPYING:
        return None
    for x in targets or operands:
        is_cut = isinstance(x, Tensor) and x.ndim and not is_split_as(x, holding)
        # A plain tensor that needs a gradient may be an activation, whose results should stay plain.
        if is_cut and (targets or x.requires_grad or not _broadcasts_to(x.shape, first.shape)):
            return None
    return first


def _broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    return len(shape) <= len(whole) and all(size in (1, full) for size, full in zip(shape[::-1], whole[::-1]))


def _shard(x: Any, leader: ShardWrapper) -> Any:
    """An operand as the operator gets it: cut as `leader` is, unless it is a scalar."""
    if is_split_as(x, leader._holding):
        return x._local
    if isinstance(x, ShardWrapper):
        x = _full_tensor(torch.ops.aten.alias_copy.default, [x], {})
    return leader._holding.cut(x) if isinstance(x, Tensor) and x.ndim else x


def _elementwise(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    targets = _targets(op, args, kwargs)
    leader = _leader(op, [*args, *kwargs.values()], targets)
    if leader is None or len(targets) > 1:
        return _on_dense(op, args, kwargs)
    out = op(*[_shard(x, leader) for x in args], **{name: _shard(x, leader) for name, x in kwargs.items()})
    if targets:
        _note_change(targets[0]._local)
        return targets[0]
    return wrapped_like(leader, out) if isinstance(out, Tensor) else tuple(wrapped_like(leader, x) for x in out)


def _each_elementwise(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """The same for an operator over lists, which may hold plain tensors too."""
    count, targets = len(args[0]), [each for each in _targets(op, args, kwargs) if each]
    lists = [each for each in args if isinstance(each, (list, tuple)) and len(each) == count]
    leaders = []
    for index in range(count):
        operands = [each[index] for each in lists]
        leaders.append(_leader(op, operands, [each[index] for each in targets]))
        if leaders[-1] is None and any(isinstance(x, ShardWrapper) for x in operands):
            return _one_by_one(op, args, kwargs) if count > 1 else _on_dense(op, args, kwargs)
    if any(isinstance(x, ShardWrapper) for x in (*args, *kwargs.values())):
        return _on_dense(op, args, kwargs)

    def shards(values: Any) -> Any:
        if not any(values is each for each in lists):
            return values
        return [x if leader is None else _shard(x, leader) for x, leader in zip(values, leaders)]

    out = op(*map(shards, args), **kwargs)
    for x in (x for each in targets for x in each if isinstance(x, ShardWrapper)):
        _note_change(x._local)
    return out and [x if leader is None else wrapped_like(leader, x) for x, leader in zip(out, leaders)]


def _one_by_one(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """So that only one entry of the lists is gathered at a time."""

    def entry(values: Any, index: int) -> Any:
        is_list = isinstance(values, (list, tuple)) or (type(values) is Tensor and values.ndim)
        return values[index : index + 1] if is_list else values

    outs = [op(*(entry(values, index) for values in args), **kwargs) for index in range(len(args[0]))]
    return None if outs[0] is None else [out[0] for out in outs]


def _new(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """`new_zeros` and its like. One of the same shape is split in the same way, as an optimizer's state should be."""
    x, shape, *rest = args
    is_strided = operator_name(op)[1] == "new_empty_strided"
    if x._is_a_view or tuple(shape) != x.shape or (is_strided and tuple(rest[0]) != x.stride()):
        return op(x._local.new_empty((), dtype=x.dtype), shape, *rest, **kwargs)
    return wrapped_like(x, op(x._local, x._local.shape, *([x._local.stride()] if is_strided else rest), **kwargs))


def _draw(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Each replica draws all numbers, so that the generator goes on as it would after the dense tensor."""
    x, *rest = args
    if not isinstance(x, ShardWrapper) or x._is_a_view or tensors_in((rest, kwargs)):
        return _on_dense(op, args, kwargs)
    drawn = x._holding.cut(op(x._local.new_empty(x.shape), *rest, **kwargs))
    if not written_arguments(op):
        return wrapped_like(x, drawn.clone(memory_format=torch.contiguous_format))
    x._local.copy_(drawn)
    _note_change(x._local)
    return x


# Views


def _view(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    x, *rest = args
    # Only the strides matter. In a graph the sizes may be symbols, which need the compiler's own kind of tensor.
    device = "meta" if type(x._local) is Tensor else x.device
    size = math.prod(x.spec.shape) * x._local.element_size() // itemsize(x.dtype)
    memory, whole = x._local.new_empty(size, dtype=x.dtype, device=device), _all_of(x)
    stand_in = memory.as_strided(x.shape, x.stride(), x.storage_offset())

    def split_view(view: Tensor) -> Any:
        return wrapped_like(x, x._local, None if View.of(view) == whole else View.of(view))

    return _as_view_of(x, lambda: map_nested(split_view, op(stand_in, *rest, **kwargs)))


def _all_of(x: ShardWrapper) -> View:
    """The view that is just the dense tensor."""
    return View.of(wrapped_like(x, x._local))


def _as_view_of(x: Tensor, make: Any) -> Any:
    """A view shares its base's count of changes, which a tensor that is made in inference mode cannot."""
    if not torch.is_inference_mode_enabled() or x.is_inference():
        return make()
    with torch.inference_mode(False):
        return make()


def _alias(_: Any, args: Arguments, __: Keywords) -> Any:
    x = args[0]
    return _as_view_of(x, lambda: wrapped_like(x, x._local, view_of(x)))


def _become_view(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Such as `t_`. A parameter must stay the whole tensor."""
    x = args[0]
    if isinstance(x, torch.nn.Parameter) or type(x._local) is not Tensor:
        _refuse_reshaping(op, args, kwargs)
    with on_wrapper_itself():
        op(*args, **kwargs)
    x._is_a_view = View.of(x) != _all_of(x)
    return x


def _lazy_sign(op: Any, args: Arguments, _: Keywords) -> Any:
    """A view that conjugates or negates becomes a copy."""
    return torch.conj_physical(args[0]) if operator_name(op)[1] == "_conj" else torch.neg(args[0])


# Reductions


def _can_reduce(x: Any) -> bool:
    """Whether `x` has a shard with values, and other replicas have the rest."""
    if not isinstance(x, ShardWrapper) or x._is_a_view or x._holding.is_whole or not x.numel():
        return False
    return not x.is_meta and not is_fake(x._local)


def _stacked(x: ShardWrapper, own: Tensor, doing: str) -> Tensor:
    """Every replica's `own`, along a new first dim."""
    return x._holding.meet(doing, x._local).move(_STACK, own)


def _of_filled(x: ShardWrapper, stacked: Tensor) -> Tensor:
    """Without the entries of replicas whose shard of `x` is empty."""
    sizes = x.spec.split.sizes
    return stacked if all(sizes) else torch.stack([stacked[i] for i, size in enumerate(sizes) if size])


def _reduce(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    named, name, x = named_arguments(op, args, kwargs), operator_name(op)[1], args[0]
    dims = named.get("dim")
    dims = range(x.ndim) if dims is None or (dims == [] and name not in ("any", "all")) else dims
    if not _can_reduce(x) or isinstance(dims, int) or len(tensors_in((args, kwargs))) > 1:
        return _on_dense(op, args, kwargs)
    if sorted(dim if dim >= 0 else dim + x.ndim for dim in dims) != list(range(x.ndim)):
        return _on_dense(op, args, kwargs)
    if name == "linalg_vector_norm":
        (out,) = _norms([x], named.get("ord", 2), named.get("dtype"))
    else:
        dtype = op(x._local.new_ones((1,) * x.ndim), *args[1:], **kwargs).dtype  # which also checks the arguments
        adds = name in ("sum", "mean", "nansum")
        options = {"dtype": WIDER.get(dtype, dtype)} if adds else {}
        local = x._local if x._local.numel() else x._local.new_zeros(1)
        own = getattr(torch, "sum" if name == "mean" else name)(local, **options)
        out = getattr(torch, "sum" if adds else name)(_of_filled(x, _stacked(x, own, name)), **options)
        out = (out / x.numel() if name == "mean" else out).to(dtype)
    return out.view((1,) * x.ndim) if named.get("keepdim") else out


def _norms(tensors: Sequence[Any], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    """The norm of each. Those of one axis and kind share one collective."""
    outs: list[Any] = [None if _can_reduce(x) else torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]
    batches: dict[Any, list[int]] = {}
    for index, x in enumerate(tensors):
        if outs[index] is None:
            batches.setdefault((x.spec.mesh, x.dtype, x.device), []).append(index)
    for indices in batches.values():
        first, own = tensors[indices[0]], [local_norm(tensors[index]._local, order, dtype) for index in indices]
        narrow = dtype or first.dtype
        for index, parts in zip(indices, _stacked(first, torch.stack(own), "a norm").unbind(1)):
            total = _combine_norms(_of_filled(tensors[index], parts), order)
            outs[index] = total.to(narrow if narrow in WIDER else parts.dtype)
    return outs


def local_norm(local: Tensor, order: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    """The norm of a plain tensor, in float32 at least. That of an empty one is 0."""
    by_rows = local.is_cpu and local.numel() > _LONGEST_SUM and not is_in_graph(local)
    local, wide = local if local.numel() else local.new_zeros(1), WIDER.get(dtype or local.dtype, dtype)
    norm: Tensor = torch.linalg.vector_norm(local, order, dim=-1 if by_rows else None, dtype=wide)
    return _combine_norms(norm.flatten(), order) if by_rows else norm


def _combine_norms(norms: Tensor, order: float) -> Tensor:
    total: Tensor = norms.sum(0) if order == 0 else torch.linalg.vector_norm(norms, order, dim=0)
    return total


def _each_norm(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    named = named_arguments(op, args, kwargs)
    if "out" in named:
        return _on_dense(op, args, kwargs)
    return _norms(args[0], named.get("ord", 2), named.get("dtype"))


def _unscale(op: Any, args: Arguments, kwargs: Keywords) -> None:
    """`GradScaler`'s check. An overflow on one replica counts for all."""
    grads, found, *rest = args
    splits = [x for x in grads if isinstance(x, ShardWrapper)]
    if any(x._is_a_view for x in splits):
        return _on_dense(op, args, kwargs)  # type: ignore[no-any-return]
    op([x._local if isinstance(x, ShardWrapper) else x for x in grads], found, *rest, **kwargs)
    for x in {x.spec.mesh: x for x in splits if _can_reduce(x)}.values():
        found.copy_(_stacked(x, found, "GradScaler").amax(0))


# Questions that need no values


def _of_shard(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    return op(*(x._local if isinstance(x, ShardWrapper) else x for x in args), **kwargs)


_RULES: dict[str, Any] = {
    **dict.fromkeys(("detach", "alias"), _alias),
    **dict.fromkeys(("t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_"), _become_view),
    **dict.fromkeys(("set_", "resize_", "resize_as_"), _resize_or_set),
    **dict.fromkeys(("_conj", "_neg_view"), _lazy_sign),
    **dict.fromkeys(("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"), _new),
    **dict.fromkeys(_DRAWS, _draw),
    **dict.fromkeys(("sum", "nansum", "mean", "max", "min", "amax", "amin", "any", "all"), _reduce),
    **dict.fromkeys(("is_pinned", "record_stream", "_has_compatible_shallow_copy_type"), _of_shard),
    "linalg_vector_norm": _reduce,
    "_foreach_norm": _each_norm,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "alias_copy": _full_tensor,
    "detach_": lambda _, args, __: args[0],
    "is_same_size": lambda _, args, __: args[0].shape == args[1].shape,
}
