"""Whose code a module runs. The tables vouch only for transformers' own, and for torch's activations."""

from __future__ import annotations

import re

import torch
import torch.nn.functional as F
from torch import nn

from ...collectives.errors import ShardTypeError
from ...compat.torch import AnyDropout, has_forward_hooks, own_modules
from ...compat.transformers import KERNEL_SOURCE, USES_KERNELS
from ..splittable import forward_name
from . import families

_FAMILY = re.compile(r"transformers\.models\.(\w+)\.")
# torch's activations that act on each feature by itself. Any other may mix the features of different replicas.
_FUNCTIONS = (F.relu, F.gelu, F.silu, F.mish, F.elu, F.leaky_relu, F.softplus, F.tanh, torch.relu, torch.tanh)
_MODULES = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish),
    *(nn.Softplus, nn.Sigmoid, nn.Tanh, nn.Identity),
)


def family_of(module: nn.Module) -> str | None:
    """The folder of transformers.models that has the class of `module`, or one of its bases."""
    return next((match[1] for kind in type(module).__mro__ if (match := _FAMILY.match(kind.__module__))), None)


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether the module runs code that transformers has not written."""
    return ("forward" in vars(module) and not _runs_kernel(module)) or not forward_name(module).startswith(
        "transformers."
    )


def without_kernels(module: nn.Module) -> None:
    """For a rehearsal's copy of a module: run torch's operators, and fetch no kernel when the mode changes."""
    vars(module).pop(USES_KERNELS, None)
    if _runs_kernel(module):
        del vars(module)["forward"]


def _runs_kernel(module: nn.Module) -> bool:
    """Whether transformers has given an activation or a norm a kernel from the hub, which computes the same."""
    return vars(module).keys() >= {KERNEL_SOURCE, "forward"} and not own_modules(module)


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
        if re.fullmatch(families.ACTIVATION, name) and callable(member) and not isinstance(member, AnyDropout):
            check_activation(member)
