"""Gives the arguments of a training step that need gradients those of the whole batch's loss."""

from __future__ import annotations

import torch
from torch import Tensor

from ..collectives.functions import apply
from ..collectives.membership import resolve
from ..collectives.pairs import ALL_REDUCE
from ..layout.mesh import Mesh
from ..trees import map_tensors, tensors_in
from .batches import Batch


class InputGradients:
    """Holds them back, since the parts' weights are known only when all have run.

    Attributes:
        batch: for the model, with a new leaf in the place of each such tensor.
        leaves: those, by the tensors that they stand for.
    """

    def __init__(self, batch: Batch, is_split: bool) -> None:
        tensors = tensors_in(batch) if is_split else []
        self.leaves = {x: x.detach().requires_grad_() for x in tensors if x.requires_grad}
        self.batch = Batch(*map_tensors(lambda x, _: self.leaves.get(x, x), batch)) if self.leaves else batch

    def pass_on(self, share: float, data: Mesh | None, context: Mesh | None) -> None:
        """Run backward from the gradients times `share`, summed over `data` and averaged over `context`."""
        grads = {x: leaf.grad for x, leaf in self.leaves.items()}
        share /= context.size() if context else 1
        grads = {x: None if grad is None else grad * share for x, grad in grads.items()}
        for group in map(resolve, filter(None, (data, context)) if grads else ()):
            exists = map(any, zip(*group.exchange([grad is not None for grad in grads.values()])))
            for x, grad in [each for each, is_held in zip(grads.items(), exists) if is_held]:
                grads[x] = apply(ALL_REDUCE, torch.zeros_like(x) if grad is None else grad.to_dense(), group)
        found: dict[Tensor, Tensor] = {x: grad for x, grad in grads.items() if grad is not None}
        if found:
            torch.autograd.backward(list(found), list(found.values()))
