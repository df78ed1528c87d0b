"""The output layer on a context axis. Its logits are gathered only if something other than the loss reads them."""

from __future__ import annotations

import math
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any, Callable, Mapping

import torch.nn.functional as F
from torch import Tensor

from ..collectives.errors import ShardValueError
from ..collectives.functions import apply
from ..collectives.pairs import ALL_REDUCE, FAN_OUT
from ..compat.torch import assert_on_device
from ..compat.transformers import as_loss_function, has_own_loss
from ..nn.streams import private_random
from ..parameters.edits import disguised
from ..plans.transformers.pretrained import IGNORED_LABEL
from ..plans.transformers.unmade_logits import UnmadeLogits, hides_logits
from .sequence import SplitSequence
from .stages import Layout, refusal, with_main, wrap


class UngatheredLogits(UnmadeLogits):
    """Stands for all positions' logits in inference, and gathers them when they are first read."""

    maker: Callable[[], Tensor]

    @classmethod
    def of(cls, own: Tensor, length: int, gather: Callable[[], Tensor]) -> UngatheredLogits:
        """The stand-in for `gather()`, which joins the members' `own` logits to `length` positions."""
        logits = own.new_full((), math.nan).expand(len(own), length, *own.shape[2:]).as_subclass(cls)
        logits.maker, logits.made = gather, None
        return logits

    def make(self) -> Tensor:
        """The real logits."""
        if self.made is None:
            self.made = self.maker()
        return self.made


class SplitLogits:
    """The stand-ins for one model's output layer and loss."""

    def __init__(self, layout: Layout, sequence: SplitSequence) -> None:
        self._layout, self._sequence = layout, sequence
        self._may_stay_split = False  # in the call of the outermost model that is running
        self._width: int | None = None  # of the logits of that call, if they have stayed split
        self.deferred: list[tuple[weakref.ref[UngatheredLogits], Callable[[], Tensor]]] = []

    def can_stay_split(self, only_loss: bool, defers: bool) -> bool:
        """They can if the step needs `only_loss`, or `defers` them until they are read. Ask before any patch."""
        owner = self._layout.holders[0]
        is_built_in = self._layout.can_split_loss and not has_own_loss(owner)
        return is_built_in and (only_loss or (defers and hides_logits(owner)))

    def patch(self, stack: ExitStack, stay_split: bool, defers: bool) -> None:
        """For one pass."""
        owner = self._layout.holders[0]
        if self._layout.head is not None:
            wrap(stack, self._layout.head.module, self._head)
        if stay_split:
            loss = as_loss_function(partial(self._loss, owner.loss_function))
            stack.enter_context(disguised(owner, type(owner), loss))
            wrap(stack, owner, partial(self._with_split_logits, defers))

    def gather_kept(self) -> int:
        """Gather the deferred logits that any member still holds unread. Returns how many this one holds at all."""
        kept = [reference() for reference, _ in self.deferred]
        told = self._sequence.group.exchange([x is not None and x.made is None for x in kept])
        for logits, (_, gather), is_unread in zip(kept, self.deferred, map(any, zip(*told))):
            whole = gather() if is_unread else None
            if logits is not None and whole is not None:
                logits.made = whole
        self.deferred.clear()
        return sum(x is not None for x in kept)

    def _with_split_logits(self, defers: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._may_stay_split = True
        try:
            output = forward(*args, **kwargs)
            if not defers or self._width is None:
                return output
            if isinstance(output, Mapping):
                return type(output)(**{name: self._defer(value) for name, value in output.items()})
            return tuple(map(self._defer, output))
        finally:
            self._may_stay_split, self._width = False, None

    def _defer(self, x: Any) -> Any:
        sequence = self._sequence
        if getattr(x, "shape", None) != (sequence.rows, sequence.own_length, self._width):
            return x
        logits = UngatheredLogits.of(x, sequence.length, gather := partial(sequence.gather, x, sequence.sizes))
        self.deferred.append((weakref.ref(logits), gather))
        return logits

    def _head(self, forward: Callable[..., Any], hidden: Tensor) -> Any:
        sequence = self._sequence
        if not sequence.sizes or hidden.ndim < 3 or hidden.shape[1] != sequence.length:  # as with logits_to_keep
            return forward(hidden)
        with private_random(sequence.group.rank, hidden.device):
            logits = forward(sequence.own_copy(hidden, 1))
        if not self._may_stay_split:
            return with_main(logits, sequence.gather)
        self._width = logits.shape[-1]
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
        if self._width is None:
            return built_in(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **options)
        rows, length, group = self._sequence.rows, self._sequence.length, self._sequence.group
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        if target.numel() != rows * length:
            raise refusal(
                f"the labels have shape {tuple(target.shape)}, for {rows} rows of {length} positions",
                "give each position one",
            )
        _check_labels(target, vocab_size, ignore_index)
        own = self._sequence.own_view(target.reshape(rows, -1), 1).contiguous()
        term = built_in(logits, own, vocab_size, 1, ignore_index, own, **options)
        total = apply(FAN_OUT, apply(ALL_REDUCE, term, group), group)
        divisor = (target != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        return total / (divisor.to(total.device) if isinstance(divisor, Tensor) else divisor)


def _check_labels(labels: Tensor, words: int, ignored: int) -> None:
    """Every member checks all positions, where the loss would fail on one. A GPU fails later, by itself."""
    is_bad = ((labels < 0) | (labels >= words)) & (labels != ignored)
    advice = f"is outside the vocabulary of {words}; use 0 to {words - 1}, or {ignored} to leave a position out"
    if not labels.is_cpu:
        assert_on_device(~is_bad.any(), f"a label {advice}")
    elif is_bad.any():
        raise ShardValueError(f"the label {int(labels[is_bad][0])} {advice}")
