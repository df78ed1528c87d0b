"""Lets a training step skip a causal model's logits, when nothing but its built-in loss reads them.

For the step's forward pass the output layer returns a stand-in, which holds the layer's input. The loss takes
that to `linear_cross_entropy`. Any other use, such as Gemma 2's capping, computes the real logits first.
"""

from __future__ import annotations

import math
from contextlib import contextmanager
from typing import Any, Iterator

import torch
from torch import Tensor, nn
from torch.overrides import resolve_name

from ...collectives.errors import ShardError
from ...compat.torch import hooks_of, is_compiled_in_place, map_nested
from ...compat.transformers import LOSS_FUNCTION
from ...nn.forwards import forward_set_on
from ...nn.layers import ColumnParallelLinear
from ...parameters.classes import own_class
from ...parameters.edits import disguised
from ...sharded.product import autocast

# What the stand-in answers by itself.
_FACTS = ("shape", "ndim", "dtype", "device", "requires_grad", "size", "dim", "is_floating_point")


class UnmadeLogits(Tensor):
    """The result of `head(hidden)`, not computed yet. Its own memory is one NaN."""

    head: ColumnParallelLinear
    hidden: Tensor | None  # None once the forward pass is over
    made: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(resolve_name(func)).replace(".__get__", "").rpartition(".")[2] in _FACTS:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        args, kwargs = map_nested(lambda x: x.make() if isinstance(x, cls) else x, (args, kwargs or {}))
        return func(*args, **kwargs)

    def make(self) -> Tensor:
        """The real logits."""
        if self.made is None:
            if self.hidden is None:
                raise ShardError("this training step did not compute logits; to have them, give it a loss_fn")
            self.made = ColumnParallelLinear.forward(self.head, self.hidden)
        return self.made


def skippable_head(model: Any) -> ColumnParallelLinear | None:
    """The output layer, if only transformers' own code and ours sees its result on the way to the step."""
    head = getattr(vars(model).get(LOSS_FUNCTION), "head", None)  # which a `CausalLoss` has
    is_plain = head is not None and own_class(head) is ColumnParallelLinear
    if head is None or not is_plain or not head.gather_output or head.sequence_dim is not None:
        return None
    return head if "forward" not in vars(head) and hides_logits(model) else None


def hides_logits(model: Any) -> bool:
    """Whether nothing of the user's runs between a transformers model's output layer and its caller."""
    head = model.get_output_embeddings()
    if head is None:
        return False
    own_code = type(model).forward.__module__.startswith("transformers.") and forward_set_on(model) is None
    hooked = any(hooks_of(head, kind) for kind in ("forward", "forward_pre", "backward"))
    return own_code and not is_watched(model) and not hooked and not is_compiled_in_place(model)


def is_watched(model: nn.Module) -> bool:
    """Whether a hook of the user's sees the model's output."""
    watchers = [getattr(hook, "__module__", "") or "" for hook in hooks_of(model, "forward").values()]
    return not all(name.startswith(("poptorch_shard.", "torch.distributed.")) for name in watchers)


@contextmanager
def skipping_logits(model: nn.Module) -> Iterator[None]:
    """Inside this block, `model` makes its logits only if it needs them."""
    head, unmade = skippable_head(model), []
    if head is None:
        yield
        return

    def stand_in(hidden: Tensor) -> Tensor:
        one = torch.full((), math.nan, dtype=autocast(hidden)[0].dtype, device=hidden.device)
        logits = one.expand(*hidden.shape[:-1], head.out_features).as_subclass(UnmadeLogits)
        logits.head, logits.hidden, logits.made = head, hidden, None
        unmade.append(logits)
        return logits

    try:
        with disguised(head, type(head), {"forward": stand_in}):
            yield
    finally:
        for logits in unmade:
            logits.hidden = None
