"""Which dense layers a sharded one can stand in for, and what it takes over from them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..collectives.errors import ShardTypeError
from ..compat.torch import CONVOLVE, MODULE_METHODS, hooks_of, members_of, other_hooks, own_parameters
from ..parameters.adapters import class_name
from ..parameters.edits import is_our_attribute
from ..parameters.fsdp import fully_sharded_modules, is_fully_sharded
from ..parameters.split import SplitTensor

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# What a sharded layer has under the same name and with the same meaning as a dense one.
_REBUILT = (
    *("weight", "bias", "in_features", "out_features", "num_embeddings", "embedding_dim", "padding_idx"),
    *("max_norm", "norm_type", "scale_grad_by_freq", "sparse"),
)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `module` computes just what `kind` does."""
    return isinstance(module, kind) and type(module).forward is kind.forward


def _is_plain_by_name(module: nn.Module, name: str) -> bool:
    """For transformers' linear layers, which only word the product differently."""
    return any(kind.__name__ == name and is_plain(module, kind) for kind in type(module).__mro__)


def dense_class(module: nn.Module) -> type:
    """`nn.Linear`, `nn.Embedding` or Conv1D: the class that gave a plain layer its `forward`."""
    return next(kind for kind in reversed(type(module).__mro__) if vars(kind).get("forward") is type(module).forward)


def features(module: nn.Module) -> tuple[int, int, bool]:
    """A linear layer's input and output features, and whether its weight is `(in, out)`, as a Conv1D's is."""
    transposed = _is_plain_by_name(module, "Conv1D")
    if not transposed and not is_plain(module, nn.Linear) and not _is_plain_by_name(module, "FalconLinear"):
        _refuse_quantised(module, stores_integers=_stores_integers(module))
        _refuse_own_forward(module, (nn.Linear,))
        raise ShardTypeError(
            f"a {class_name(module)} is no nn.Linear or Conv1D; "
            "match the layers inside it, or give it a function of (module, mesh)"
        )
    rows, columns = _weight(module).shape
    return (rows, columns, True) if transposed else (columns, rows, False)


def channels(module: Any) -> tuple[int, int]:
    """A convolution's input and output channels."""
    kind = next((kind for kind in CONVOLUTIONS if is_plain(module, kind)), None)
    if kind is None or getattr(type(module), CONVOLVE) is not getattr(kind, CONVOLVE):
        _refuse_own_forward(module, CONVOLUTIONS)
    if kind is None or module.groups != 1:
        raise ShardTypeError(f"this {class_name(module)} has groups, and cannot be split; leave it out of the plan")
    outputs, inputs = _weight(module).shape[:2]
    return inputs, outputs


def _refuse_own_forward(module: nn.Module, kinds: tuple[type[nn.Module], ...]) -> None:
    if (kind := next((kind for kind in kinds if isinstance(module, kind)), None)) is not None:
        raise ShardTypeError(
            f"this {class_name(module)} has its own forward, which its sharded form would lose; use a plain "
            f"nn.{kind.__name__}. Move the extra code to its caller, or use torch.autocast for casts"
        )


def can_split(embedding: nn.Embedding) -> bool:
    """Whether `VocabParallelEmbedding` computes the same as `embedding`."""
    plain = is_plain(embedding, nn.Embedding)
    return plain and not (embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse)


def check_embedding(module: nn.Embedding, carrying_hooks: bool) -> None:
    """Raise unless `VocabParallelEmbedding` can stand in for `module`."""
    if not can_split(module):
        raise ShardTypeError(
            f"this {type(module).__name__} has its own forward, max_norm, scale_grad_by_freq or sparse "
            "gradients, which a split embedding lacks; leave it out of the plan"
        )
    _weight(module, carrying_hooks)


def _weight(module: nn.Module, carrying_hooks: bool = False) -> nn.Parameter:
    weight = own_parameters(module).get("weight")
    if weight is None:
        raise ShardTypeError(f"this {type(module).__name__} is pruned or parametrized; make that permanent first")
    if isinstance(weight, SplitTensor):
        raise ShardTypeError(f"the weight of this {type(module).__name__} is split already; start from a dense one")
    if is_fully_sharded(weight) or fully_sharded_modules(module):
        raise ShardTypeError(
            f"fully_shard or DTensor has split this {type(module).__name__} already; call ps.parallelize first, then "
            "ps.fully_shard"
        )
    _refuse_quantised(module, stores_integers=False)
    hooks = ["forward hooks"] * bool(hooks_of(module, "forward") and not carrying_hooks) + other_hooks(module)
    if hooks or "forward" in module.__dict__:
        raise ShardTypeError(
            f"this {type(module).__name__} has hooks, which its sharded form would lose "
            f"({', '.join(hooks) or 'a replaced forward'}); add them after ps.parallelize"
        )
    check_methods(module)
    return weight


def _stores_integers(module: nn.Module) -> bool:
    """Whether `module` keeps a matrix in integers or 8-bit floats, as the layers of quantisation libraries do."""
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    is_packed = type(module).__module__.startswith("torch.ao.nn.quantized")
    narrow = (x for x in tensors if x.element_size() == 1 or x.dtype is torch.int32)
    return is_packed or any(x.ndim > 1 and x.dtype is not torch.bool for x in narrow)


def _refuse_quantised(module: nn.Module, stores_integers: bool) -> None:
    weight = own_parameters(module).get("weight")
    # A subclass that stands for several tensors, such as values and their scales.
    is_wrapped = isinstance(weight, Tensor) and (weight.is_quantized or hasattr(weight, "__tensor_flatten__"))
    if stores_integers or is_wrapped:
        raise ShardTypeError(
            f"this {class_name(module)} is quantised, or its weight is no plain tensor, and only plain weights can be "
            "sharded; start from the unquantised model, or leave it out of the plan"
        )


def check_methods(module: nn.Module) -> None:
    """Raise if the class of `module` changes what torch does with it, other than in `forward`."""
    for name in MODULE_METHODS:
        if getattr(type(module), name) is not getattr(nn.Module, name):
            raise ShardTypeError(
                f"this {type(module).__name__} has its own {name}, which its sharded form would lose; "
                "leave it out of the plan, or give it a function of (module, mesh)"
            )


def carry_members(dense: nn.Module, layer: nn.Module) -> None:
    """Give `layer` the mode of `dense`, and its further parameters, buffers, children and attributes, all whole."""
    layer.training = dense.training
    for name, value, give in members_of(dense):
        if is_our_attribute(name) or (name in _REBUILT and hasattr(layer, name)):
            continue
        if hasattr(layer, name):
            raise ShardTypeError(
                f"this {type(dense).__name__} has an attribute {name!r}, and its sharded form needs that name; "
                "rename it, or set it after ps.parallelize"
            )
        give(layer, name, value)
