"""Runs a transformers model with its sequence split over a context axis, for as long as one step lasts.

The model is called with the whole sequence, so its positions, rotary tables and masks are the dense model's.

    embedding       whole
    layers, norm    own positions; attention trades them for heads (`attention.py`)
    output layer    own positions; the logits are gathered, unless only the built-in loss reads them
    loss            equal on all members

Every member runs backward from that loss, and each collective's backward is its true transpose. So the dense gradient
is the *mean* of the members', whether a weight was used in split work, in whole work or in both.
"""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any, Callable

from torch import Tensor, nn

from ..collectives.membership import resolve
from ..compat.torch import is_in_backward
from ..layout.mesh import Mesh
from ..layout.placements import even_sizes
from ..nn.streams import private_random
from ..trees import tensors_in
from .attention import HeadsAttention, own_function, redirected
from .hooks import HookedStages
from .logits import SplitLogits
from .sequence import SplitSequence
from .stages import Layout, Stage, by_key, is_cache, main_key, refusal, with_collected, with_main, wrap

_TEXT = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")
NO_CACHE = "call the model itself to generate, which does not split the sequence"


class SplitModel:
    """The stand-ins for the methods of one model and its stages."""

    def __init__(self, layout: Layout, line: Mesh, hooked: HookedStages) -> None:
        self._layout, self._hooked, self._name = layout, hooked, type(layout.holders[0]).__name__
        self._sequence = SplitSequence(resolve(line))
        self._attention, self.logits = HeadsAttention(self._sequence.group), SplitLogits(layout, self._sequence)
        self._waiting: list[Stage] | None = None  # those that have yet to run, while the model does
        self._inputs = list(inspect.signature(layout.holders[-1].forward).parameters)
        # Given images, say, a model may run code between its layers that the trial has not seen.
        self._has_more_than_text = False

    def patch_stages(self, stack: ExitStack) -> None:
        """For a whole step, since backward may run them again."""
        stack.callback(self._attention.masks.clear)
        stack.callback(self.logits.deferred.clear)
        stack.enter_context(redirected({m: partial(self._attend, own_function(m)) for m in self._layout.attention}))
        for stage in self._layout.stages:
            wrap(stack, stage.module, partial(self._stage, stage))

    def begin_call(self) -> None:
        """Forget the last call's masks and sizes."""
        self._attention.masks.clear()
        self._sequence.sizes = ()

    def patch_output(self, stack: ExitStack, only_loss: bool = False, defers_logits: bool = False) -> None:
        """For one pass: the transformers models around the stages, and the output layer."""
        *outer, decoder = self._layout.holders
        stay_split = self.logits.can_stay_split(only_loss, defers_logits)
        wrap(stack, decoder, self._decoder)
        for holder in outer:
            wrap(stack, holder, lambda forward, /, *args, **kwargs: self._whole_output(forward(*args, **kwargs)))
        self.logits.patch(stack, stay_split, defers_logits)

    def _decoder(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if any(is_cache(value) and value.get_seq_length() for value in (*args, *kwargs.values())):
            raise refusal(f"{self._name} is given a cache of earlier positions", NO_CACHE)
        asked = kwargs.get("output_attentions")
        if getattr(self._layout.holders[-1].config, "output_attentions", False) if asked is None else asked:
            raise refusal("no replica has all of output_attentions", "turn that off, or call the model itself")
        self._hooked.check(self._layout)
        given = {**dict(zip(self._inputs, args)), **kwargs}
        self._has_more_than_text = any(tensors_in(given.get(name)) for name in self._inputs if name not in _TEXT)
        self._waiting, self._sequence.sizes = list(self._layout.stages), ()
        try:
            output = forward(*args, **kwargs)
            if self._waiting:
                raise self._skipped()
        finally:
            self._waiting = None
        return self._whole_output(output)

    def _stage(self, stage: Stage, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        sequence, group, arguments = self._sequence, self._sequence.group, by_key(args, kwargs)
        hidden = arguments[main_key(args)]
        rows, length = hidden.shape[:2]
        takes_whole = stage.takes_whole or self._has_more_than_text
        for key, x in arguments.items():
            if key not in stage.known and isinstance(x, Tensor) and x.ndim > 2:
                raise refusal(f"{stage.path} gets an argument {key} of shape {tuple(x.shape)}, whose use is unknown")
        if self._waiting is None:
            sequence.sizes = self._sizes_in_backward(stage.path, length)
        elif self._waiting and self._waiting[0] is stage:
            del self._waiting[0]
        else:
            raise self._skipped()
        if takes_whole:
            if length < group.size:
                raise refusal(f"its {length} positions are too few for {group.size} replicas", "pad it")
            sequence.rows, sequence.sizes = rows, tuple(even_sizes(length, group.size))

        def own(x: Tensor, dim: int, is_hidden: bool) -> Tensor:
            if is_hidden and not takes_whole:
                return x
            if x.ndim <= dim or x.shape[dim] != sequence.length:
                raise refusal(f"{stage.path} got a tensor of shape {tuple(x.shape)} for {sequence.length} positions")
            return sequence.own_copy(x, dim) if x.requires_grad or is_hidden else sequence.own_view(x, dim)

        with private_random(group.rank, hidden.device):
            output = stage.call(forward, args, kwargs, own)
        return with_main(output, sequence.gather) if stage.gives_whole or self._has_more_than_text else output

    def _attend(
        self, function: Any, config: object, module: nn.Module, query: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        is_repeat = self._waiting is None
        sizes = self._sizes_in_backward(type(module).__name__, query.shape[2]) if is_repeat else self._sequence.sizes
        return self._attention(sizes, function, config, module, query, *args, **kwargs)

    def _sizes_in_backward(self, what: str, own: int) -> tuple[int, ...]:
        """Checkpointing runs layers again in backward, perhaps for an earlier call, whose sizes must be asked anew."""
        if not is_in_backward():
            raise refusal(f"{what} is called from outside its model", "call the transformers model itself")
        return tuple(self._sequence.group.exchange(own))

    def _skipped(self) -> Exception:
        which = self._waiting[0].path if self._waiting else "a layer"
        return refusal(f"{self._name} has not run {which} once and in its turn", "set any layerdrop to 0")

    def _whole_output(self, output: Any) -> Any:
        """Without its cache, and with all positions of what was collected from the layers, such as router logits."""
        sequence = self._sequence

        def whole(x: Tensor, path: str) -> Tensor:
            rows, own, length = sequence.rows, sequence.own_length, sequence.length
            if x.ndim > 2 and len(x) == rows and x.shape[1] in (own, length):
                return sequence.gather(x) if x.shape[1] == own else x
            if x.ndim == 2 and len(x) in (rows * own, rows * length):
                return x if len(x) == rows * length else sequence.gather(x.unflatten(0, (rows, own))).flatten(0, 1)
            raise refusal(f"the positions of the output's {path} are unknown", "do not ask for that output")

        return with_collected(output, whole) if sequence.sizes else output
