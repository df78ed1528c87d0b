"""Whether a layer of a block that we recognise can be split."""

from __future__ import annotations

from torch import nn

from ..collectives.errors import ShardError, ShardTypeError
from ..compat.torch import has_gradient_hooks, own_parameters
from ..nn.dense import features


def qualified_name(kind: type) -> str:
    """With its package, since many classes are called `Linear` or `Attention`."""
    return f"{kind.__module__}.{kind.__qualname__}"


def forward_name(module: nn.Module) -> str:
    """The full name of the class whose `forward` the module has."""
    return qualified_name(next(kind for kind in type(module).__mro__ if "forward" in vars(kind)))


def check_linear(name: str, module: nn.Module) -> tuple[int, int]:
    """The input and output features of a layer that can be split."""
    try:
        check_parameters(module)
        return features(module)[:2]
    except ShardError as error:
        raise ShardTypeError(f"{name}, a {qualified_name(type(module))}, cannot be split ({error})") from None


def check_parameters(module: nn.Module) -> None:
    """Raise if the module's own parameters cannot be replaced with shards."""
    for name, parameter in own_parameters(module).items():
        if has_gradient_hooks(parameter):
            raise ShardTypeError(f"its {name} has hooks on its gradient")
