"""Notes what a plan does to a model's modules beside sharding them, so that rehearsals can undo it."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..compat.torch import count_hooks, own_tensors, plain_attributes
from ..nn.forwards import is_wrapped
from ..nn.layers import ParallelLayer
from ..parameters.classes import own_class
from ..parameters.edits import is_ours
from ..parameters.notes import add_to_note, note_of


class Changes:
    """Make it before the plan is applied."""

    def __init__(self, model: nn.Module) -> None:
        self._first_hook = count_hooks()
        self._before = {module: (_code_of(module), plain_attributes(module)) for module in model.modules()}

    def note(self, model: nn.Module, has_functions: bool) -> range:
        """Once it has been applied. Returns the keys of the hooks that it has added."""
        for module in (each for each in model.modules() if not isinstance(each, ParallelLayer)):
            code, attributes = self._before.get(module, (None, {}))
            old = {name: x for name, x in attributes.items() if not is_ours(name) and not isinstance(x, Tensor)}
            if changed := {name: x for name, x in old.items() if vars(module).get(name) is not x}:
                add_to_note(module, dense_attributes={**changed, **note_of(module).dense_attributes})
            if has_functions and code != _code_of(module):
                add_to_note(module, is_written_for_shares=True)
        return range(self._first_hook, count_hooks())


def _code_of(module: nn.Module) -> tuple[Any, ...]:
    """What the module runs, and the shapes of its tensors. Our styles change neither."""
    tables = (*own_tensors(module), vars(module))
    shapes = {name: x.shape for table in tables for name, x in table.items() if isinstance(x, Tensor)}
    return own_class(module), None if is_wrapped(module) else vars(module).get("forward"), shapes
