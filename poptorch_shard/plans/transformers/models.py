"""What a transformers model needs as a whole: inputs to trace it with, its vocabulary, and changes to its methods."""

from __future__ import annotations

import copy
from contextlib import suppress
from functools import partial
from typing import Any, Mapping, NoReturn

import torch
from torch import Tensor, nn

from ...collectives.errors import ShardValueError
from ...compat.torch import own_parameters
from ...compat.transformers import CACHE_SHAPE, NEED_ALL_HEADS, as_pretrained
from ...layout.mesh import Mesh, is_running
from ...nn.dense import can_split, check_methods, is_plain
from ...nn.styles import Style, Vocab
from ...parameters.edits import override
from . import families
from .attention_weights import gather_attention_weights
from .code import family_of
from .pretrained import save_if_dense
from .stopping import stop_together

_WAYS_OUT = {  # for the methods that put dense tensors in the place of weights
    "load_adapter": "pass the folder as adapter= to ps.hf.from_pretrained, or call peft.PeftModel.from_pretrained",
    "resize_token_embeddings": "resize the dense model, and then shard it, or save it for ps.hf.from_pretrained",
}


def dummy_inputs(model: Any) -> dict[str, Any]:
    """The model's own, which are tokens whatever it takes. An image's size is in the config."""
    size, channels = (getattr(model.config, name, None) for name in ("image_size", "num_channels"))
    if getattr(model, "main_input_name", None) == "pixel_values" and isinstance(size, int) and channels:
        return {"pixel_values": torch.zeros(2, channels, size, size, dtype=model.dtype, device="cpu")}
    with torch.device("cpu"):
        inputs = dict(getattr(model, "dummy_inputs", {}))
    if "input_ids" in inputs and getattr(model.config, "is_encoder_decoder", False):
        inputs.setdefault("decoder_input_ids", inputs["input_ids"])
    return inputs


def vocabulary_styles(model: Any, modules: Mapping[str, nn.Module]) -> dict[str, Style | None]:
    """For all holders of the embedding's and the output layer's weight. It is None if one of them cannot be split."""
    styles: dict[str, Style | None] = {}
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            weight = getattr(model, getter)().weight
            tied = {p: _vocabulary_style(m) for p, m in modules.items() if own_parameters(m).get("weight", m) is weight}
            styles.update(tied if all(tied.values()) else dict.fromkeys(tied))
    return styles


def _vocabulary_style(module: nn.Module) -> Style | None:
    if is_plain(module, nn.Linear) or (isinstance(module, nn.Embedding) and can_split(module)):
        return Vocab()
    is_scaled = isinstance(module, nn.Embedding) and hasattr(module, families.EMBEDDING_SCALE)
    does_more = family_of(module) is not None and len(list(module.parameters())) > 1  # it replaces some tokens' rows
    return _scaled_embedding if is_scaled and not does_more else None


def _scaled_embedding(module: nn.Embedding, mesh: Mesh) -> nn.Module:
    check_methods(module)
    plain = copy.copy(module)  # with all its attributes and hooks, but not its forward
    plain.__class__ = nn.Embedding
    layer = Vocab()(plain, mesh)
    if not hasattr(layer, families.EMBEDDING_SCALE):  # it was the class's
        setattr(layer, families.EMBEDDING_SCALE, getattr(module, families.EMBEDDING_SCALE))
    layer.register_forward_hook(_scale, prepend=True)
    return layer


def _scale(layer: nn.Module, _: object, output: Tensor) -> Tensor:
    scale = getattr(layer, families.EMBEDDING_SCALE)
    return torch.mul(output, scale.to(output.dtype) if isinstance(scale, Tensor) else scale)


def adapt_methods(model: nn.Module, line: Mesh) -> None:
    """For a model that holds shards: change the methods that would take them for the whole."""
    override(model, "save_pretrained", partial(save_if_dense, model))
    for method, option in NEED_ALL_HEADS.items():
        if hasattr(model, method) and line.size() > 1:
            override(model, method, partial(_refuse_all_heads, option))
    for method in _WAYS_OUT if as_pretrained(model) is model else ():
        override(model, method, partial(_with_way_out, model, method))
    if hasattr(model, "can_generate") and is_running(line):
        gather_attention_weights(model, line)
        stop_together(model, line)
        if hasattr(model, CACHE_SHAPE):  # the cache then takes its shape from the first keys
            override(model, CACHE_SHAPE, type(None))


def _with_way_out(model: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
    try:
        return getattr(type(model), method)(model, *args, **kwargs)
    except ShardValueError as error:
        raise ShardValueError(f"{method} cannot change this model's split weights; {_WAYS_OUT[method]}") from error


def _refuse_all_heads(option: str, *args: object, **kwargs: object) -> NoReturn:
    raise ShardValueError(
        f"{option} needs the attention weights of all heads, and a replica has only its own; use the dense model"
    )
