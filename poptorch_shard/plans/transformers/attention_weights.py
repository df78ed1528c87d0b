"""Gives a transformers model's `output_attentions` all heads. Calls that do not ask for them gather nothing."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...collectives.compat import eager, starts_no_graph
from ...collectives.cuts import Cut
from ...collectives.errors import ShardValueError
from ...collectives.functions import apply
from ...collectives.membership import resolve
from ...collectives.pairs import Collective
from ...compat.torch import map_nested
from ...layout.mesh import Mesh
from ...nn.layers import ColumnParallelLinear, ParallelLayer
from ...parameters.notes import note_of

_OPTION = "output_attentions"


def gather_attention_weights(model: nn.Module, line: Mesh) -> None:
    """From now on, for calls of this transformers model."""
    if line.size() > 1 and any(note_of(module).splits_heads for module in model.modules()):
        gatherer = _Gatherer(line)
        model.register_forward_pre_hook(starts_no_graph(gatherer.before), with_kwargs=True)
        model.register_forward_hook(starts_no_graph(gatherer.after))


class _Gatherer:
    def __init__(self, line: Mesh) -> None:
        self._line = line
        self._handles: list[Any] = []
        self._has_heads: Any = None  # by tensor that attention has returned: whether this replica has any of its heads

    def __reduce__(self) -> tuple[Any, ...]:
        return _Gatherer, (self._line,)

    def before(self, model: Any, _: object, kwargs: dict[str, Any]) -> None:
        is_asked = kwargs.get(_OPTION)
        if self._handles or (getattr(model.config, _OPTION, False) if is_asked is None else is_asked):
            self._watch(model)

    def after(self, model: nn.Module, _: object, output: Any) -> Any:
        return self._gather(output) if self._handles else None

    @eager
    def _watch(self, model: nn.Module) -> None:
        self._stop()  # the last call may have failed
        self._has_heads = WeakIdKeyDictionary()
        for block in (module for module in model.modules() if note_of(module).splits_heads):
            column = next(
                each for each in block.modules() if isinstance(each, ColumnParallelLinear) and each.output_is_split
            )
            note = partial(self._note, bool(column.shares.sections[0][self._line.rank]))
            self._handles += [
                each.register_forward_hook(note) for each in block.modules() if not isinstance(each, ParallelLayer)
            ]

    def _note(self, has_heads: bool, _: nn.Module, __: object, output: Any) -> None:
        for x in output[1:] if isinstance(output, tuple) else ():
            if isinstance(x, Tensor):
                self._has_heads[x] = has_heads

    def _stop(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []

    @eager
    def _gather(self, output: Any) -> Any:
        self._stop()
        if not hasattr(output, "to_tuple"):
            return map_nested(self._all_heads, output)
        for name in [name for name in output if name.endswith("attentions")]:
            output[name] = map_nested(self._all_heads, output[name])
        return output

    def _all_heads(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or x not in self._has_heads:
            return x
        if x.ndim != 4:
            raise ShardValueError(
                f"{_OPTION} gives weights of shape {tuple(x.shape)}, and only (batch, heads, queries, keys) can be "
                "gathered from the replicas; use the dense model"
            )
        own = x if self._has_heads[x] else x[:, :0]  # a replica without heads has run a blank one
        return apply(
            Collective("unshard", join=Cut(1, tuple(resolve(self._line).exchange(own.shape[1])))), own, self._line
        )
