"""The one hook that runs before any optimizer's step, in our steps and in a user's loop.

It refuses an optimizer that holds parameters which the model no longer uses, and compares the replicas.
"""

from __future__ import annotations

import weakref
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterable, Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

from ..collectives.compat import eager
from ..collectives.errors import ShardValueError
from ..collectives.membership import resolve
from ..collectives.runtime import current
from ..compat.torch_patches import before_steps
from ..layout.mesh import Mesh, is_running
from . import agreement
from .agreement import Shared
from .fsdp import fully_sharded_modules
from .holding import holding_of
from .notes import REPLACED
from .record import known_models, record_of
from .state_dicts import fit_unpickled

_IS_OFF = "without comparison"  # a key of the replica's state


def watch_steps() -> None:
    """Install the hook."""
    before_steps(_before_step)


@eager
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    parameters = _parameters_of(optimizer)
    _refuse_replaced(parameters)
    if optimizer not in _comparisons:
        fit_unpickled(optimizer)
        _comparisons[optimizer] = _Comparison()
    comparison = _comparisons[optimizer]
    if not comparison.is_needed_for(parameters) or current().state.get(_IS_OFF):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return comparison.run()
    closure = partial(_closure, closure, comparison)  # which makes the gradients only once the step calls it
    return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": closure})


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


# Parameters that the model no longer uses


def mark_replaced(parameter: nn.Parameter, name: str, how: str = "sharded", by: str = "ps.parallelize") -> None:
    """Make any optimizer that still holds `parameter` raise, rather than update a weight that nothing uses."""
    vars(parameter).setdefault(REPLACED, (name, how, by))
    watch_steps()


def is_replaced(parameter: Tensor) -> bool:
    """Whether another parameter has taken the place of this one."""
    return hasattr(parameter, REPLACED)


def _refuse_replaced(parameters: list[Tensor]) -> None:
    for parameter in filter(is_replaced, parameters):
        name, how, by = getattr(parameter, REPLACED)
        raise ShardValueError(
            f"the optimizer holds {name} as it was before it was {how}, and would not train it; "
            f"build the optimizer after {by}"
        )


def check_optimizer(model: nn.Module, optimizer: Optimizer) -> None:
    """Raise unless `optimizer` updates parameters of `model` alone."""
    if not hasattr(optimizer, "param_groups"):
        raise ShardValueError(f"expected a torch optimizer, got {optimizer!r}")
    parameters, own = _parameters_of(optimizer), set(model.parameters())
    _refuse_replaced(parameters)
    for parameter in (each for each in parameters if each not in own):
        problem = f"the optimizer holds a parameter of shape {tuple(parameter.shape)} that is not the model's"
        if fully_sharded_modules(model):
            raise ShardValueError(
                f"{problem} as fully_shard has split it. Build the optimizer right after fully_shard; after a forward "
                "pass with no backward, first call reshard() on the model, whose parameters are then still gathered"
            )
        raise ShardValueError(
            f"{problem}; build it from model.parameters(), after ps.parallelize. "
            "Put a loss's own parameters in the model"
        )


# Comparing the replicas


class _Comparison:
    """That of one optimizer's parameters."""

    def __init__(self) -> None:
        self._shared, self._steps = Shared({}, ()), 0
        self._key: object = None  # which changes with the parameters and the known models

    def is_needed_for(self, parameters: list[Tensor]) -> bool:
        """Take these as the parameters from now on. Returns whether other replicas share any."""
        if (key := (known_models.changes, *map(id, parameters))) != self._key:
            self._shared, self._key = _find_shared(parameters), key
        return bool(self._shared.lines)

    def run(self) -> None:
        """Compare the gradients, and now and then the weights."""
        for line in filter(is_running, self._shared.lines):
            resolve(line).meet("an optimizer's step, which all replicas of a sharded model must take together")
        if not self._steps % agreement.THEN_EVERY:
            self._shared.compare_weights((), is_exact=not self._steps)
        self._shared.compare_gradients()
        self._steps += 1


_comparisons: weakref.WeakKeyDictionary[Optimizer, _Comparison] = weakref.WeakKeyDictionary()


def _find_shared(parameters: list[Tensor]) -> Shared:
    """An optimizer knows neither names nor meshes. They come from its shards, and from the models that hold them."""
    names: dict[Tensor, str] = dict.fromkeys(parameters, "")
    tensor_lines = [holding.spec.mesh for holding in map(holding_of, parameters) if holding is not None]
    data_lines: list[Mesh] = []
    for model in known_models:
        if own := [(name, p) for name, p in model.named_parameters() if p in names]:
            names.update({p: name for name, p in own if len(name) > len(names[p])})  # the outermost model's
            record = record_of(model)
            tensor_lines += record.axes
            data_lines += [record.mesh["data"]] if record.mesh and "data" in (record.mesh.names or ()) else []
    named: dict[str, Tensor] = {}
    for index, (p, name) in enumerate(names.items()):
        named[name if name and name not in named else f"parameter {index} of the optimizer"] = p
    taken = [set(line.ranks) for line in tensor_lines]
    return Shared(
        named, _distinct(tensor_lines), _distinct(line for line in data_lines if set(line.ranks) not in taken)
    )


def _distinct(lines: Iterable[Mesh]) -> list[Mesh]:
    """One for each set of replicas, in an order that all agree on."""
    by_ranks = {tuple(sorted(line.ranks)): line for line in lines}
    return [by_ranks[ranks] for ranks in sorted(by_ranks)]


def _closure(closure: Callable[[], Any], comparison: _Comparison) -> Any:
    loss = closure()
    comparison.run()
    return loss


@contextmanager
def without_comparison() -> Iterator[None]:
    """Around an optimizer's step whose caller makes the comparison."""
    state = current().state
    old, state[_IS_OFF] = state.get(_IS_OFF), True
    try:
        yield
    finally:
        state[_IS_OFF] = old
