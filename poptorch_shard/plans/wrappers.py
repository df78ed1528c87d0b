"""Looks through the wrappers around a model and its parts, so that a plan for the bare model fits.

base_model.model.model.layers._orig_mod.0.mlp.up_proj          under peft and torch.compile
                 model.layers.0.mlp.up_proj                    its bare name
"""

from __future__ import annotations

from typing import Iterator

from torch import nn

from ..compat.torch import COMPILED_PREFIX, own_modules, own_tensors, shallow_copy
from ..parameters.adapters import is_peft
from ..parameters.record import full_name
from .transformers.pretrained import has_pretrained, is_pretrained

_COMPILED = COMPILED_PREFIX.rstrip(".")


def is_compiled(module: nn.Module) -> bool:
    """Whether `module` is torch.compile's wrapper."""
    return _COMPILED in own_modules(module)


def _wrapped_paths(module: nn.Module) -> list[str]:
    """If `module` is a wrapper, the paths of the modules in it that run in its place. The original comes first."""
    if is_compiled(module):
        return [_COMPILED]
    if is_peft(module, "copies"):
        return [
            "original_module",
            *(f"modules_to_save.{n}" for n in own_modules(own_modules(module)["modules_to_save"])),
        ]
    return ["base_model"] if is_peft(module, "model") else ["model"] if is_peft(module, "tuner") else []


def inside(module: nn.Module, path: str) -> list[str]:
    """The paths that `module` at `path` comes down to, once its wrappers are taken off."""
    found = [
        each for name in _wrapped_paths(module) for each in inside(module.get_submodule(name), full_name(path, name))
    ]
    return found or [path]


def core_of(model: nn.Module) -> nn.Module:
    """The model without the wrappers of peft and torch.compile around it."""
    return _part(model, inside(model, "")[0])


def _part(module: nn.Module, path: str) -> nn.Module:
    return nn.Module.get_submodule(module, path)  # which TorchScript's modules lack


def places_of(model: nn.Module) -> dict[str, list[str]]:
    """For each bare name, the real paths. There are several where peft keeps copies. Adapters have none."""

    def walk(module: nn.Module, path: str, name: str) -> Iterator[tuple[str, str]]:
        for inner in inside(module, ""):
            real, own = full_name(path, inner).rstrip("."), _part(module, inner)
            yield name, real
            for key, child in () if is_peft(own, "layer") else own_modules(own).items():
                yield from walk(child, full_name(real, key), full_name(name, key))

    places: dict[str, list[str]] = {}
    for name, real in walk(model, "", ""):
        places.setdefault(name, []).append(real)
    return places


def bare(model: nn.Module) -> nn.Module:
    """A view of `model` with no wrappers and no adapters, under the bare names. It shares all tensors."""
    views: dict[nn.Module, nn.Module] = {}

    def view(module: nn.Module) -> nn.Module:
        module = core_of(module)
        if is_peft(module, "layer"):
            return view(own_modules(module)["base_layer"])
        if module not in views:
            children = {name: view(child) for name, child in own_modules(module).items()}
            # A module of the same name that claims nothing: a wrapper's `config` would fit paths that it lacks.
            blank = type(type(module).__name__, (nn.Module,), {})() if _poses_as_its_model(module) else module
            is_same = blank is module and children == own_modules(module)
            views[module] = module if is_same else shallow_copy(blank, *own_tensors(module), children)
        return views[module]

    return view(model)


def _poses_as_its_model(module: nn.Module) -> bool:
    """Whether `module` is a user's wrapper that shows the config or the plan of a transformers model inside it."""
    if is_pretrained(module) or not any(hasattr(module, name) for name in ("config", "tp_plan", "_tp_plan")):
        return False
    has_own_plan = any(name in vars(module) or hasattr(type(module), name) for name in ("tp_plan", "_tp_plan"))
    return not has_own_plan and has_pretrained(module)
