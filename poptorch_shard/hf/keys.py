"""Between the tensors of a Hugging Face folder and those of the model, by transformers' own tables."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..checkpoint.restore import some
from ..checkpoint.state import plain_name
from ..collectives.errors import ShardValueError
from ..compat import transformers as compat
from ..parameters.record import record_of
from .deferred import Deferred
from .folder import Folder


def state_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The tensors of the model's state dict, by plain name. Tied ones are one object."""
    return {plain_name(name): x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}


class DenseModel:
    """Stands in for a model in transformers' conversions, which ask it for dense shapes.

    Attributes:
        tensors: the dense state dict, on the meta device.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._specs = model, record_of(model).specs
        self.tensors = {
            n: torch.empty(self.shape_of(x), dtype=x.dtype, device="meta") for n, x in state_tensors(model).items()
        }

    def shape_of(self, x: Tensor) -> tuple[int, ...]:
        """The dense shape of one of the model's tensors."""
        return tuple(self._specs[x].shape if x in self._specs else x.shape)

    def get_parameter(self, name: str) -> Tensor:
        return self.tensors[name]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class Misfit(NamedTuple):
    """A stored tensor whose shape is not the model's."""

    stored: torch.Size
    wanted: torch.Size
    description: str


class Converted(NamedTuple):
    """What a folder has for a model, by the model's names."""

    found: dict[str, Deferred]
    unexpected: set[str]
    misfits: dict[str, Misfit]


def convert(folder: Folder, dense: DenseModel, conversions: list[Any]) -> Converted:
    """Rename and convert the folder's tensors, reading none."""
    wanted, result = dense.tensors, Converted({}, set(), {})
    groups: dict[str, list[tuple[str, str | None, Any]]] = {}  # for a name, its keys with their patterns and converter
    for key, name, pattern, converter in compat.renamed_keys(
        folder.places, conversions, dense.base_model_prefix, wanted
    ):
        if name in wanted:
            groups.setdefault(name, []).append((key, pattern, converter))
        else:
            outputs = converter.target_patterns if pattern else [name]
            result.unexpected.update(name.replace(outputs[0], output) for output in outputs)

    for first, sources in groups.items():
        key, pattern, converter = sources[0]
        stored = [folder.tensor(key, wanted[first]) for key, *_ in sources]
        made = {first: stored[0]}
        if pattern is not None:
            converter = copy.deepcopy(converter)
            for (source, its_pattern, _), x in zip(sources, stored):
                converter.add_tensor(first, source, its_pattern, x)
            try:
                made = converter.convert(first, model=dense, config=dense.config)
            except Exception as error:
                why = _odd_part(folder, dense, conversions, first) or f"{folder.describe(key)}: {error}"
                raise ShardValueError(f"its parts do not make {first}: {why}; use another copy") from error
        for name, value in made.items():
            x = value[0] if isinstance(value, list) else value
            if not isinstance(x, Deferred):
                raise ShardValueError(f"the conversion of {folder.describe(key)} cannot be deferred; convert it once")
            if name not in wanted:
                result.unexpected.add(name)
            elif x.meta.shape == wanted[name].shape:
                result.found[name] = x
            else:
                why = (pattern and _odd_part(folder, dense, conversions, name)) or f"see {folder.describe(key)}"
                words = f"{name} has shape {tuple(x.meta.shape)} there and {tuple(wanted[name].shape)} here ({why})"
                result.misfits[name] = Misfit(x.meta.shape, wanted[name].shape, words)
    return result


def _odd_part(folder: Folder, dense: DenseModel, conversions: list[Any], name: str) -> str | None:
    """Which of the stored tensors that should make up `name` is absent or misshapen, such as one expert's."""
    compat.set_conversions(dense, conversions)
    with suppress(Exception):  # not every conversion can be undone for one tensor alone
        parts = compat.as_stored(dense, {name: dense.tensors[name]})
        present = {key: folder.tensor(key).meta.shape for key in parts if key in folder.places}
        for key, shape in present.items():
            if shape != parts[key].shape:
                return f"{folder.describe(key)} has shape {tuple(shape)}, not {tuple(parts[key].shape)}"
        if 0 < len(present) < len(parts):
            return f"it lacks {some([key for key in parts if key not in present])}"
    return None
