"""What one call of the model has returned, and what each value in it is to the whole batch."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any, Callable, Mapping, NamedTuple, Union

import numpy
import torch
from torch import Tensor

from ...collectives.errors import ShardTypeError
from ...trees import leaves
from .errors import OtherBranch
from .formula import Formula, Pattern
from .tape import Tape

LOSS, OUTPUT = "the loss", "output"  # the results of training and of inference, as messages call them


class Rows(NamedTuple):
    """A tensor with the rows along `dim`. With None, a list with an item for each."""

    dim: int | None
    ndim: int = 0


class Constant(NamedTuple):
    """What does not depend on the rows: a tensor, whose `value` is None here, or a plain value."""

    value: Any = None


Kinds = Mapping[str, Union[Rows, Constant, Pattern, None]]  # of a result's values, by path. None is left as it is.


class Result(NamedTuple):
    """The loss or the output of one call. It has `kinds` and `formulas` once it is explained."""

    name: str
    value: Any
    tape: Tape
    calls_collectives: bool = False
    kinds: Kinds = MappingProxyType({})
    formulas: Mapping[str, Formula] = MappingProxyType({})  # of its scalars, by path

    def leaves(self, kinds: Kinds | None = None) -> dict[str, Any]:
        """Its values, by path. A list with an item for each row counts as one."""
        known = self.kinds if kinds is None else kinds
        return leaves(self.value, self.name, lambda _, path: isinstance(known.get(path), Rows))

    def explained_by(self, kinds: Kinds) -> Result:
        """With these kinds, and a formula for each pattern. Raises `OtherBranch` unless they hold for this call."""
        values, formulas = self.leaves(kinds), {}
        if values.keys() != kinds.keys():
            raise OtherBranch(f"{min(values.keys() ^ kinds.keys())} is not always there")
        for path, kind in kinds.items():
            if isinstance(kind, Pattern):
                try:
                    formulas[path] = Formula(kind, self.tape.node_of(values[path]))
                except OtherBranch:
                    raise OtherBranch(f"{path} is not computed as it is in a trial") from None
            elif isinstance(kind, Rows) and kind.ndim != getattr(values[path], "ndim", 0):
                raise OtherBranch(f"{path} has other dims for other rows")
            elif isinstance(kind, Constant) and not (kind.value is None or numpy.array_equal(kind.value, values[path])):
                raise OtherBranch(f"{path} is a plain {type(kind.value).__name__} that depends on the rows")
        return self._replace(kinds=kinds, formulas=formulas)

    def weighted(self, weight: float) -> Result:
        """With each float as a mean over `weight`, as the user's `loss_weight` asks."""
        means = {path: Formula.of_mean(x, weight) for path, x in self.leaves().items() if is_scalar(x)}
        return self._replace(formulas={**self.formulas, **means})

    def read(self) -> Result:
        """Take the amounts of its formulas to the host."""
        for formula in self.formulas.values():
            formula.read()
        return self


def is_scalar(x: Any) -> bool:
    """Whether `x` is a float, such as a loss."""
    if isinstance(x, Tensor):
        return not x.ndim and (x.is_floating_point() or x.is_complex())
    return isinstance(x, (float, numpy.floating))


def in_form_of(value: Any, number: Any) -> Any:
    """A formula's number or list, as the kind of tensor or number that the model has returned in `value`."""
    return torch.tensor(number, dtype=torch.float64).to(value) if isinstance(value, Tensor) else type(value)(number)


def loss_of(output: Any, loss_fn: Callable[[Any], Tensor] | None, has_pretrained: bool) -> Tensor:
    """`loss_fn(output)`, else the output itself, its `loss` or its last item. transformers puts it first."""
    loss: Any = output
    if loss_fn is not None:
        loss = loss_fn(output)
    elif isinstance(output, Mapping) or hasattr(output, "loss"):
        loss = output.get("loss") if isinstance(output, Mapping) else output.loss
    elif isinstance(output, (tuple, list)) and output:
        first, last = (getattr(output[end], "ndim", None) == 0 for end in (0, -1))
        loss = output[0 if has_pretrained and first and not last else -1]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.60}"
        raise ShardTypeError(
            f"the loss must be a tensor of one element, got {got} from a {type(output).__name__}; "
            "give the model its labels, or pass loss_fn="
        )
    return torch.reshape(loss, ()) if loss.ndim else loss
