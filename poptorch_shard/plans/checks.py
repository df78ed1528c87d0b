"""Whether a block that we recognise can be split. One that cannot stays whole, and a warning gives the reason."""

from __future__ import annotations

import copy
import re

import torch
import torch.nn.functional as F
from torch import nn

from ..collectives.compat import Dropout, has_forward_hooks, has_gradient_hooks, own_modules, own_parameters
from ..collectives.errors import ShardError, ShardTypeError
from ..nn.dense import features
from .transformers import families

# torch's activations that act on each feature by itself. Any other may mix the features of different replicas.
_FUNCTIONS = (F.relu, F.gelu, F.silu, F.mish, F.elu, F.leaky_relu, F.softplus, F.tanh, torch.relu, torch.tanh)
_MODULES = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish),
    *(nn.Softplus, nn.Sigmoid, nn.Tanh, nn.Identity),
)


def qualified_name(kind: type) -> str:
    """With its package, since many classes are called `Linear` or `Attention`."""
    return f"{kind.__module__}.{kind.__qualname__}"


def forward_name(module: nn.Module) -> str:
    """The full name of the class whose `forward` the module has."""
    return qualified_name(next(kind for kind in type(module).__mro__ if "forward" in vars(kind)))


def as_linear(module: nn.Module) -> nn.Module:
    """A plain `nn.Linear` with the members of `module`, if its class only words the same product differently."""
    if forward_name(module) not in families.LINEAR_CLASSES:
        return module
    plain = copy.copy(module)
    plain.__class__ = nn.Linear
    return plain


def check_linear(name: str, module: nn.Module) -> tuple[int, int]:
    """The input and output features of a layer that can be split."""
    try:
        check_parameters(module)
        return features(as_linear(module))[:2]
    except ShardError as error:
        raise ShardTypeError(f"{name}, a {qualified_name(type(module))}, cannot be split ({error})") from None


def check_parameters(module: nn.Module) -> None:
    """Raise if the module's own parameters cannot be replaced with shards."""
    for name, parameter in own_parameters(module).items():
        if has_gradient_hooks(parameter):
            raise ShardTypeError(f"its {name} has hooks on its gradient")


def check_own_code(module: nn.Module, kind: type, *methods: str) -> None:
    """Raise unless `module` has these methods from `kind`, whose code we know."""
    for name in methods:
        if name in vars(module) or getattr(type(module), name) is not getattr(kind, name):
            raise ShardTypeError(f"it replaces the {name} of {kind.__name__}, and so may use the features in any way")


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether the module runs code that transformers has not written."""
    return "forward" in vars(module) or not forward_name(module).startswith("transformers.")


def check_activation(activation: object) -> None:
    """Raise unless this module or function is known to act on each feature by itself."""
    if isinstance(activation, nn.Module):
        is_torchs = type(activation) in _MODULES and "forward" not in vars(activation)
        is_known = (is_torchs or not has_foreign_forward(activation)) and getattr(activation, "num_parameters", 1) == 1
        if is_known and has_forward_hooks(activation):
            raise ShardTypeError(f"its activation {activation!r} has a hook, which may need all features")
    else:
        is_known = activation in _FUNCTIONS or str(getattr(activation, "__module__", "")).startswith("transformers.")
    if not is_known:
        raise ShardTypeError(f"its activation {activation!r} is not known to act on each feature by itself")


def check_activations(module: nn.Module) -> None:
    """The same for the members of one of transformers' MLPs that are named as activations."""
    for name, member in (*vars(module).items(), *own_modules(module).items()):
        if re.fullmatch(families.ACTIVATION, name) and callable(member) and not isinstance(member, Dropout):
            check_activation(member)
