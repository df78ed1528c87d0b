"""The calls that are rehearsed, and the tensors in their arguments and outputs."""

from __future__ import annotations

import dataclasses
from collections import deque
from typing import Any, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from ...collectives.errors import ShardTypeError
from ..transformers import families


class ModelCall(NamedTuple):
    """A call of a model. If `decodes`, a second one follows it for one more token, with the first one's cache."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    training: bool | None = None  # None leaves the mode as it is
    decodes: bool = False
    path: str = ""  # of the module that is called, if that is not the model itself

    @classmethod
    def of(cls, inputs: Any) -> ModelCall:
        """From a tensor, a tuple of arguments or a dict of keyword arguments."""
        if not isinstance(inputs, (Tensor, tuple, list, Mapping)):
            raise ShardTypeError(
                f"example_inputs is a tuple of arguments or a dict of keyword arguments, got {inputs!r:.60}"
            )
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        return cls((inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {})

    @property
    def device(self) -> torch.device:
        """Where to rehearse it."""
        return next((x.device for x in activations_in((self.args, self.kwargs)) if not x.is_meta), torch.device("cpu"))

    def __call__(self, model: nn.Module) -> Any:
        """The output, or both."""
        if self.training is not None:
            model.train(self.training)
        out = model.get_submodule(self.path)(*self.args, **self.kwargs)
        if not self.decodes:
            return out
        name = "decoder_input_ids" if "decoder_input_ids" in self.kwargs else "input_ids"
        others = self.kwargs if name != "input_ids" else {}
        cache = next(key for key in out if key in families.CACHE_NAMES)
        token = {name: self.kwargs[name][:, -1:], cache: out[cache]}
        return out, model(**{**others, **token})


def activations_in(value: Any, in_objects: bool = False, depth: int = 6) -> list[Tensor]:
    """Those in nested containers and dataclasses, and perhaps in other objects.

    transformers' caches are meant to hold a replica's own heads, and its attention weights are gathered after a call.
    """
    if isinstance(value, Tensor):
        return [value]
    is_transformers = type(value).__module__.startswith("transformers.")
    if isinstance(value, Mapping):
        value = [x for key, x in value.items() if not (is_transformers and str(key).endswith("attentions"))]
    elif not is_transformers and not callable(value) and (in_objects or dataclasses.is_dataclass(value)):
        value = list(vars(value).values()) if hasattr(value, "__dict__") and not isinstance(value, tuple) else value
    members = value if depth and isinstance(value, (tuple, list, deque)) else ()
    return [x for each in members for x in activations_in(each, in_objects, depth - 1)]
