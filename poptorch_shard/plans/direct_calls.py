"""Checks a plan where a training loop calls parts of the model directly, as Lightning's steps do.

The model's own check is a hook on the model, and so never runs then. The code between two such calls is not rehearsed,
since it logs and may step optimizers. So each part must by itself compute what it does in the dense model.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..collectives.compat import eager, is_compiling
from ..collectives.errors import ShardValueError
from ..parameters.notes import note_of
from .check import checks_of
from .traced.calls import ModelCall
from .wrappers import core_of, places_of


def watch_direct_calls(root: nn.Module) -> list[DirectCalls]:
    """Have the plan of each model in `root` checked at the next call of each part."""
    return [DirectCalls(root, model) for model in root.modules() if checks_of(model)]


class DirectCalls:
    """Hooks on a model and its sharded parts. The outermost that is called is checked, and removes all within it."""

    def __init__(self, root: nn.Module, model: nn.Module) -> None:
        self._model, self._was_called = model, False
        self._hooks: dict[nn.Module, RemovableHandle] = {}
        names = {model.get_submodule(path): name for name, paths in places_of(model).items() for path in paths}
        for module in root.modules():  # a wrapper too, so that the check comes before torch.compile's graph
            if core_of(module) in names and _has_styles(module):
                hook = partial(self._before_call, names[core_of(module)])
                self._hooks[module] = module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)

    def remove(self) -> None:
        """Remove the hooks that are left."""
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _before_call(self, name: str, *rest: Any) -> None:
        if not name:
            self._was_called = True
        if not (is_compiling() and self._was_called):  # the whole model's graph has its own check, and needs no break
            self._check(name, *rest)

    @eager
    def _check(self, name: str, part: nn.Module, args: Any, kwargs: Any) -> None:
        if part not in self._hooks:  # a compiled graph may still call a hook that has been removed
            return
        try:
            for check in checks_of(self._model) if name else ():
                for training in (False, True):
                    check.check(self._model, ModelCall(args, kwargs, training, path=name))
        except ShardValueError as error:
            raise ShardValueError(
                f"{name} is called outside {type(self._model).__name__}.forward, and so must by itself give the dense "
                f"result; call layers that pass shares to each other from one module's forward. Here, {error}"
            ) from None
        for module in filter(self._hooks.__contains__, part.modules()):
            self._hooks.pop(module).remove()


def _has_styles(part: nn.Module) -> bool:
    return any(note.specs or note.summed_over is not None for note in map(note_of, part.modules()))
