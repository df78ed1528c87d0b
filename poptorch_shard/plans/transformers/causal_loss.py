"""The built-in loss of a transformers language model, computed from each replica's own logits.

The model still returns whole logits, but the softmax and its backward pass are shared out. In a training step
it need not make them at all: see `unmade_logits.py`.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...collectives.compile.graphs import stamp_of
from ...collectives.membership import resolve
from ...compat.transformers import LOSS_FUNCTION
from ...layout.mesh import Mesh, is_running
from ...nn.layers import ColumnParallelLinear
from ...nn.linear_loss import linear_cross_entropy
from ...nn.loss import cross_entropy
from ...parameters.classes import own_class
from ...parameters.edits import around_calls, override
from ...parameters.shards import own_shard
from .families import CAUSAL_LOSS_TYPES
from .unmade_logits import UnmadeLogits


def split_causal_loss(model: Any, mesh: Mesh) -> Any:
    """A plan's entry for the model itself. It leaves any other loss alone."""
    head = model.get_output_embeddings()
    built_in = hasattr(type(model), "loss_function") and LOSS_FUNCTION not in vars(model)
    causal = built_in and getattr(model, "loss_type", None) in CAUSAL_LOSS_TYPES
    if causal and isinstance(head, ColumnParallelLinear) and is_running(mesh):
        override(model, "loss_function", loss := CausalLoss(head))
        head.on_gather = loss.remember
        around_calls(model, after=loss.forget)
    return model


class CausalLoss:
    """The mean cross-entropy of each position's next token, with the arguments that transformers passes."""

    def __init__(self, head: ColumnParallelLinear) -> None:
        self.head = head
        self._last: tuple[Tensor, object, Tensor] | None = None

    def remember(self, whole: Tensor, local: Tensor) -> None:
        """Note which local logits `whole` was gathered from."""
        self._last = (whole, stamp_of(whole), local) if whole.requires_grad else None

    def forget(self, *_: object) -> None:
        """Let go of them."""
        self._last = None

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        logits = logits.made if isinstance(logits, UnmadeLogits) and logits.made is not None else logits
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        target = target.flatten().to(logits.device)
        options: Any = {"ignore_index": ignore_index, "reduction": "mean" if num_items_in_batch is None else "sum"}
        if isinstance(logits, UnmadeLogits) and logits.hidden is not None:
            hidden, head = logits.hidden.flatten(0, -2), logits.head
            options.update(vocab_size=vocab_size, bias=head.bias)
            weight = own_shard(head, "weight", gets_new_gradient=True)
            loss = linear_cross_entropy(hidden, weight, target, head.mesh, **options).float()
        elif self._last is not None and self._last[0] is logits and self._last[1] == stamp_of(logits):
            local = self._last[2]
            if own_class(self.head) is not ColumnParallelLinear:  # `fully_shard` needs the output's gradient
                local = self.head.shares.slice(logits, -1, resolve(self.head.mesh))
            local = local.flatten(0, -2).float()
            loss = cross_entropy(local, target, self.head.mesh, vocab_size=vocab_size, **options)
        else:  # the model has capped or scaled the logits since
            loss = F.cross_entropy(logits.float().reshape(-1, vocab_size), target, **options)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": None}
