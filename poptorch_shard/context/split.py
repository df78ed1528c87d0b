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
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any, Callable, Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from ..collectives.compat import backward_pass_id
from ..collectives.cuts import Cut
from ..collectives.errors import ShardValueError
from ..collectives.functions import apply
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE, FAN_OUT, Collective
from ..compat.torch import assert_on_device
from ..compat.transformers import as_loss_function, has_own_loss
from ..layout.mesh import Mesh
from ..layout.placements import even_sizes
from ..nn.streams import private_random
from ..parameters.edits import disguised
from ..plans.transformers.pretrained import IGNORED_LABEL
from ..plans.transformers.unmade_logits import hides_logits
from ..trees import tensors_in
from . import redirect
from .attention import HeadsAttention, own_function, refusal
from .hooks import Hooked
from .parts import UngatheredLogits, own_part
from .stages import Layout, Stage, by_key, is_cache, main_key, with_collected, with_main, wrap

_TEXT = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")
NO_CACHE = "call the model itself to generate, which does not split the sequence"


class Split:
    """The stand-ins for one model's methods."""

    def __init__(self, layout: Layout, line: Mesh, hooked: Hooked) -> None:
        self._layout, self._group, self._name = layout, resolve(line), type(layout.holders[0]).__name__
        self._attention, self._hooked = HeadsAttention(self._group), hooked
        self._waiting: list[Stage] | None = None  # those that have yet to run, while the model does
        self._rows = 0
        self._sizes: tuple[int, ...] = ()  # each member's number of positions
        self._keeps_logits_split = False  # in the call of the outermost model that is running
        self._has_part_of_logits = False
        self._width = 0  # of the logits
        self._deferred: list[tuple[weakref.ref[UngatheredLogits], Callable[[], Tensor]]] = []
        # Given images, say, a model may run code between its layers that the trial has not seen.
        self._has_more_inputs = False
        self._inputs = list(inspect.signature(layout.holders[-1].forward).parameters)

    def patch(self, stack: ExitStack) -> None:
        stack.callback(self._attention.masks.clear)
        stack.callback(self._deferred.clear)
        stack.enter_context(
            redirect.redirected({m: partial(self._attend, own_function(m)) for m in self._layout.attention})
        )
        for stage in self._layout.stages:
            wrap(stack, stage.module, partial(self._stage, stage))

    def begin_call(self) -> None:
        self._attention.masks.clear()
        self._sizes = ()

    def patch_output(self, stack: ExitStack, only_loss: bool = False, defers_logits: bool = False) -> None:
        *outer, decoder = self._layout.holders
        can_split = self._layout.loss_takes_parts and not has_own_loss(outer[0])
        stays_split = can_split and (only_loss or (defers_logits and hides_logits(outer[0])))
        wrap(stack, decoder, self._decoder)
        for holder in outer:
            wrap(stack, holder, lambda forward, /, *args, **kwargs: self._whole_output(forward(*args, **kwargs)))
        if self._layout.head is not None:
            wrap(stack, self._layout.head.module, self._head)
        if stays_split:
            loss = as_loss_function(partial(self._loss, outer[0].loss_function))
            stack.enter_context(disguised(outer[0], type(outer[0]), loss))
            wrap(stack, outer[0], partial(self._with_split_logits, defers_logits))

    def _with_split_logits(self, defers: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def deferred(x: Any) -> Any:
            if getattr(x, "shape", None) != (self._rows, self._sizes[self._group.rank], self._width):
                return x
            gather = partial(apply, Collective("all_gather", join=Cut(1, self._sizes)), x, self._group)
            logits = UngatheredLogits.of(x, sum(self._sizes), gather)
            self._deferred.append((weakref.ref(logits), gather))
            return logits

        self._keeps_logits_split = True
        try:
            output = forward(*args, **kwargs)
            if not defers or not self._has_part_of_logits:
                return output
        finally:
            self._keeps_logits_split = self._has_part_of_logits = False
        if isinstance(output, Mapping):
            return type(output)(**{name: deferred(value) for name, value in output.items()})
        return tuple(map(deferred, output))

    def gather_kept_logits(self) -> int:
        """Gather the logits that any member still holds unread. Returns how many this one holds, read or not."""
        kept = [reference() for reference, _ in self._deferred]
        told = self._group.exchange([x is not None and x.made is None for x in kept])
        for logits, (_, gather), is_unread in zip(kept, self._deferred, map(any, zip(*told))):
            whole = gather() if is_unread else None
            if logits is not None and whole is not None:
                logits.made = whole
        self._deferred.clear()
        return sum(x is not None for x in kept)

    def _attend(
        self, function: Any, config: object, module: nn.Module, query: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._waiting is None:
            self._check_is_repeat(type(module).__name__)
        sizes = tuple(self._group.exchange(query.shape[2])) if self._waiting is None else self._sizes
        return self._attention(sizes, function, config, module, query, *args, **kwargs)

    def _check_is_repeat(self, what: str) -> None:
        """Checkpointing runs layers again in backward, perhaps for an earlier call, whose sizes must be asked anew."""
        if backward_pass_id() == -1:
            raise refusal(f"{what} is called from outside its model", "call the transformers model itself")

    def _decoder(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if any(is_cache(value) and value.get_seq_length() for value in (*args, *kwargs.values())):
            raise refusal(f"{self._name} is given a cache of earlier positions", NO_CACHE)
        asked = kwargs.get("output_attentions")
        if getattr(self._layout.holders[-1].config, "output_attentions", False) if asked is None else asked:
            raise refusal("no replica has all of output_attentions", "turn that off, or call the model itself")
        self._hooked.check(self._layout)
        given = {**dict(zip(self._inputs, args)), **kwargs}
        self._has_more_inputs = any(tensors_in(given.get(name)) for name in self._inputs if name not in _TEXT)
        self._waiting, self._sizes = list(self._layout.stages), ()
        try:
            output = forward(*args, **kwargs)
            if self._waiting:
                raise self._skipped()
        finally:
            self._waiting = None
        return self._whole_output(output)

    def _skipped(self) -> Exception:
        which = self._waiting[0].path if self._waiting else "a layer"
        return refusal(f"{self._name} has not run {which} once and in its turn", "set any layerdrop to 0")

    def _stage(self, stage: Stage, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        group, arguments = self._group, by_key(args, kwargs)
        hidden = arguments[main_key(args)]
        rows, length = hidden.shape[:2]
        takes_whole = stage.takes_whole or self._has_more_inputs
        for key, x in arguments.items():
            if key not in stage.known and isinstance(x, Tensor) and x.ndim > 2:
                raise refusal(f"{stage.path} gets an argument {key} of shape {tuple(x.shape)}, whose use is unknown")
        if self._waiting is not None:
            if not self._waiting or self._waiting[0] is not stage:
                raise self._skipped()
            del self._waiting[0]
        else:
            self._check_is_repeat(stage.path)
            self._sizes = tuple(group.exchange(length))
        if takes_whole:
            if length < group.size:
                raise refusal(f"its {length} positions are too few for {group.size} replicas", "pad it")
            self._rows, self._sizes = rows, tuple(even_sizes(length, group.size))

        def own(x: Tensor, dim: int, is_hidden: bool) -> Tensor:
            if is_hidden and not takes_whole:
                return x
            if x.ndim <= dim or x.shape[dim] != sum(self._sizes):
                raise refusal(f"{stage.path} got a tensor of shape {tuple(x.shape)} for {sum(self._sizes)} positions")
            return own_part(x, dim, self._sizes, group) if x.requires_grad or is_hidden else self._own(x, dim)

        with private_random(group.rank, hidden.device):
            output = stage.call(forward, args, kwargs, own)
        return with_main(output, self._whole) if stage.gives_whole or self._has_more_inputs else output

    def _head(self, forward: Callable[..., Any], hidden: Tensor) -> Any:
        if not self._sizes or hidden.ndim < 3 or hidden.shape[1] != sum(self._sizes):  # as with logits_to_keep
            return forward(hidden)
        with private_random(self._group.rank, hidden.device):
            logits = forward(own_part(hidden, 1, self._sizes, self._group))
        if not self._keeps_logits_split:
            return with_main(logits, self._whole)
        self._has_part_of_logits, self._width = True, logits.shape[-1]
        return logits

    def _loss(
        self,
        built_in: Callable[..., Tensor],
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = IGNORED_LABEL,
        shift_labels: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """The built-in loss from this member's logits. The labels are shifted while they are whole."""
        if not self._has_part_of_logits:
            return built_in(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **options)
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        if target.numel() != self._rows * sum(self._sizes):
            raise refusal(
                f"the labels have shape {tuple(target.shape)}, for {self._rows} rows of {sum(self._sizes)} positions",
                "give each position one",
            )
        _check_labels(target, vocab_size, ignore_index)
        own = self._own(target.reshape(self._rows, -1), 1).contiguous()
        term = built_in(logits, own, vocab_size, 1, ignore_index, own, **options)
        total = apply(FAN_OUT, apply(ALL_REDUCE, term, self._group), self._group)
        divisor = (target != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        return total / (divisor.to(total.device) if isinstance(divisor, Tensor) else divisor)

    def _own(self, x: Tensor, dim: int) -> Tensor:
        return x.narrow(dim, sum(self._sizes[: self._group.rank]), self._sizes[self._group.rank])

    def _whole(self, x: Tensor) -> Tensor:
        return apply(Collective("all_gather", join=Cut(1, self._sizes)), x, self._group)

    def _whole_output(self, output: Any) -> Any:
        """Without its cache, and with all positions of what was collected from the layers, such as router logits."""

        def whole(x: Tensor, path: str) -> Tensor:
            rows, own, length = self._rows, self._sizes[self._group.rank], sum(self._sizes)
            if x.ndim > 2 and len(x) == rows and x.shape[1] in (own, length):
                return self._whole(x) if x.shape[1] == own else x
            if x.ndim == 2 and len(x) in (rows * own, rows * length):
                return x if len(x) == rows * length else self._whole(x.unflatten(0, (rows, own))).flatten(0, 1)
            raise refusal(f"the positions of the output's {path} are unknown", "do not ask for that output")

        return with_collected(output, whole) if self._sizes else output


def _check_labels(labels: Tensor, words: int, ignored: int) -> None:
    """Every member checks all positions, where the loss would fail on one. A GPU fails later, by itself."""
    is_bad = ((labels < 0) | (labels >= words)) & (labels != ignored)
    advice = f"is outside the vocabulary of {words}; use 0 to {words - 1}, or {ignored} to leave a position out"
    if not labels.is_cpu:
        assert_on_device(~is_bad.any(), f"a label {advice}")
    elif is_bad.any():
        raise ShardValueError(f"the label {int(labels[is_bad][0])} {advice}")
