"""The plan for torch's own attention and transformer layers, and what those need when they are sharded."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..collectives.errors import ShardError, ShardTypeError
from ..nn.heads import Heads
from ..nn.layers import ParallelLayer
from ..nn.multihead import check_attention
from ..nn.styles import Column, Row, Style, sum_gradients
from ..parameters.edits import override
from .paths import under
from .splittable import check_linear, check_parameters
from .transformers.code import check_activation

LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def torch_plan(model: nn.Module) -> tuple[dict[str, Style], dict[str, str]]:
    """By exact path, the styles for torch's blocks, and why others of them stay whole."""
    styles, whole = {}, {}
    for path, module in model.named_modules():
        try:
            styles.update({under(path, name): style for name, style in _block_styles(path, module).items()})
        except ShardError as error:
            whole[path] = str(error)
    return styles, whole


def _block_styles(path: str, module: Any) -> dict[str, Style]:
    if isinstance(module, nn.MultiheadAttention):
        check_attention(module)
        check_parameters(module)
        check_linear("out_proj", module.out_proj)
        if not path:
            raise ShardTypeError("the model itself cannot be replaced in place; make it the child of a module")
        return {"": Heads()}
    kind = next((kind for kind in LAYERS if isinstance(module, kind)), None)
    if kind is None:
        return {}
    for name in ("forward", "_ff_block"):
        if name in vars(module) or getattr(type(module), name) is not getattr(kind, name):
            raise ShardTypeError(f"it replaces the {name} of {kind.__name__}, and so may use the features in any way")
    check_linear("linear1", module.linear1)
    check_linear("linear2", module.linear2)
    check_activation(activation := module.activation)
    learned = {"activation": sum_gradients} if isinstance(activation, nn.PReLU) else {}
    return {"linear1": Column(), "linear2": Row(), **learned}


def refuse_attention_parent(parent: nn.Module) -> None:
    """Raise if a plan may not replace a child of `parent`."""
    if isinstance(parent, nn.MultiheadAttention):
        raise ShardTypeError("nn.MultiheadAttention reads this weight itself; give the whole module ps.nn.Heads()")


def leave_fused_path(module: nn.Module, always: bool = False) -> None:
    """Keep a layer whose children are sharded from reading their weights itself, and from getting nested tensors."""
    is_encoder = isinstance(module, (nn.TransformerEncoderLayer, nn.TransformerEncoder))
    if is_encoder and (always or any(isinstance(part, ParallelLayer) for part in module.modules())):
        if isinstance(module, nn.TransformerEncoderLayer):
            override(module, "activation_relu_or_gelu", 0)
        else:
            override(module, "use_nested_tensor", False)
