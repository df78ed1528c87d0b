"""What goes wrong with users' own plans: shape errors in split work, and `sequence_dim` where it cannot work."""

from __future__ import annotations

import re
from typing import Any, Mapping

from torch import nn

from ..collectives.errors import ShardValueError
from ..nn.forwards import call_inner, wrap_forward
from ..nn.heads import Heads
from ..nn.layers import ColumnParallelLinear, ParallelLayer, VocabParallelEmbedding
from ..nn.styles import Column, Row, Style, Vocab, sum_gradients
from .checks import qualified_name
from .known_blocks import origin
from .paths import ancestors
from .plain_torch import LAYERS

_ABOUT_SHAPES = re.compile(r"shape|size|unpack|\bdim", re.IGNORECASE)
_HINT = "\nHint: "


def check_sequence_dims(model: nn.Module, styles: Mapping[str, Style]) -> None:
    """Raise if code that takes positions and masks from its input would get only a share of the sequence.

    A plan with functions of its own may have seen to that.
    """
    if not all(isinstance(style, (Column, Row, Vocab, Heads)) or style is sum_gradients for style in styles.values()):
        return
    modules = dict(model.named_modules())
    for path, layer in modules.items():
        if isinstance(layer, ParallelLayer) and layer.sequence_dim is not None:
            around = [modules[each] for each in ("", *ancestors(path))]
            in_stack = isinstance(layer, VocabParallelEmbedding) or any(isinstance(m, nn.ModuleList) for m in around)
            if isinstance(around[-1], LAYERS) or (in_stack and origin(around[-1])[0]):
                raise ShardValueError(
                    f"cannot shard {path}: the {qualified_name(type(around[-1]))} around it cannot take sequence_dim, "
                    "since its attention, positions or residual sums need the whole sequence; leave sequence_dim out"
                )


def add_hints(model: nn.Module) -> None:
    """Have shape errors around split work say what may cause them."""
    has_sequence_dim = any(isinstance(m, ParallelLayer) and m.sequence_dim is not None for m in model.modules())
    for path, module in model.named_modules():
        name, hints = f"{path or 'the model'} ({type(module).__name__})", []
        is_split = any(isinstance(m, ColumnParallelLinear) and m.output_is_split for m in module.children())
        if is_split and not isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict, *LAYERS)):
            hints.append(
                f"between its column and row layers, {name} has only this replica's features. If it reshapes them by "
                'stored counts, name those in the plan, as in ps.nn.Heads("n_head", "n_embd"). If it takes the '
                "width from its input's shape, see that style's input_width."
            )
        if has_sequence_dim and (hints or module is model):
            hints.append(
                "With sequence_dim, all code from a row layer to the next column layer has only a share of the "
                f"sequence. If {name} adds whole tensors there, or takes a length from there, it cannot take that."
            )
        if hints:
            wrap_forward(module, _forward, " ".join(hints))


def _forward(module: nn.Module, inner: Any, hint: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return call_inner(module, inner, args, kwargs)
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        message = error.args[0] if len(error.args) == 1 else None
        if isinstance(message, str) and _ABOUT_SHAPES.search(message) and _HINT not in message:
            error.args = (f"{message}{_HINT}{hint}",)
        raise
