"""The modules that run on each replica's own positions, and how their arguments and outputs are taken apart."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any, Callable, Collection, Dict, Mapping, NamedTuple, Union

from torch import Tensor, nn

from ..collectives.errors import ShardValueError
from ..parameters.edits import disguised
from ..trees import map_tensors

Key = Union[int, str]  # of an argument
Cuts = Dict[Key, Dict[str, int]]  # for the tensors in each argument that may arrive whole, the dim of their positions


def refusal(what: str, way_out: str = "leave out context_axis") -> ShardValueError:
    """The error for what a context axis cannot serve exactly."""
    return ShardValueError(f"context_axis cannot split the sequence: {what}; {way_out}")


class Stage(NamedTuple):
    """A layer, a norm after the layers, or the output layer."""

    path: str
    module: nn.Module
    cuts: Cuts
    known: set[Key]  # the arguments that were tensors in the trial
    takes_whole: bool = True  # whether its hidden state arrives so
    gives_whole: bool = True  # whether its output is gathered
    shares: bool = False  # whether it passes on more than its hidden state, or gets such a thing from another
    keeps: bool = False  # whether anything that it has computed outlives the model's call

    def call(self, forward: Callable[..., Any], args: Any, kwargs: Any, cut: Callable[[Tensor, int, bool], Any]) -> Any:
        """Call `forward` with `cut(x, dim, is_hidden_state)` for each tensor that has positions."""

        def cut_one(key: Key, x: Tensor, path: str) -> Any:
            return cut(x, self.cuts[key][path], key == main_key(args)) if path in self.cuts[key] else x

        def own(key: Key, value: Any) -> Any:  # others are not copied, since layers may share things through a dict
            return map_tensors(partial(cut_one, key), value) if key in self.cuts else value

        return forward(*(own(*item) for item in enumerate(args)), **{key: own(key, x) for key, x in kwargs.items()})


class Layout(NamedTuple):
    """How one transformers model is split."""

    holders: list[Any]  # the transformers models around the layers, outermost first
    stages: list[Stage]  # the layers in their order, and perhaps a last norm
    attention: list[nn.Module]
    head: Stage | None  # the output layer, if it can be a stage too
    can_split_loss: bool  # whether only the built-in causal loss reads the logits

    @property
    def with_head(self) -> list[Stage]:
        """All stages."""
        return self.stages if self.head is None else [*self.stages, self.head]

    def changed(self, gathered: Collection[str], whole: Collection[str] = ()) -> Layout:
        """With all positions on both sides of the stages at the paths `gathered`, and inside those at `whole`."""
        is_open = [stage.path in gathered or stage.path in whole for stage in self.stages]
        stages = [
            stage._replace(
                takes_whole=stage.takes_whole or own or before, gives_whole=stage.gives_whole or own or after
            )
            for stage, own, before, after in zip(self.stages, is_open, [False, *is_open], [*is_open[1:], False])
            if stage.path not in whole
        ]
        dense = {part for stage in self.stages if stage.path in whole for part in stage.module.modules()}
        head = None if self.head is None or self.head.path in whole else self.head
        can_split_loss = self.can_split_loss and head is not None and head.path not in gathered
        attention = [each for each in self.attention if each not in dense]
        return Layout(self.holders, stages, attention, head, can_split_loss)


def main_key(args: tuple[Any, ...]) -> Key:
    """Which of a stage's arguments is the hidden state."""
    return 0 if args else "hidden_states"


def by_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Key, Any]:
    """A call's arguments, by position or by name."""
    return dict([*enumerate(args), *kwargs.items()])


def with_main(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A stage's output, with its hidden state changed."""
    return type(output)([change(output[0]), *output[1:]]) if type(output) in (tuple, list) else change(output)


def with_collected(output: Any, change: Callable[[Tensor, str], Tensor]) -> Any:
    """A model's output without its cache, and with what it has collected from its layers changed."""

    def field(value: Any, name: str) -> Any:
        return map_tensors(change, value, name) if isinstance(value, (tuple, list)) else value

    if isinstance(output, Mapping):
        return type(output)(**{name: field(value, name) for name, value in output.items() if not is_cache(value)})
    if type(output) is tuple:
        return tuple(field(value, f"item {i}") for i, value in enumerate(output) if not is_cache(value))
    return output


def is_cache(value: object) -> bool:
    """Whether `value` is one of transformers' caches."""
    return hasattr(value, "get_seq_length")


def wrap(stack: ExitStack, module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Until `stack` closes, the module's calls go to `wrapper(its forward, ...)`, inside its hooks."""
    stack.enter_context(disguised(module, type(module), {"forward": partial(wrapper, module.forward)}))
