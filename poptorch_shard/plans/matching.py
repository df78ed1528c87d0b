"""Between a plan's globs and the modules and tensors that they name, inside any wrappers."""

from __future__ import annotations

import inspect
import re
from typing import Dict, Mapping, TypeVar

from torch import Tensor, nn

from ..collectives.errors import ShardTypeError, ShardValueError
from ..compat.torch import own_parameters
from ..nn.heads import Heads
from ..nn.styles import Column, Row, Split, Style, Vocab, sum_gradients
from ..parameters.adapters import is_peft
from ..parameters.record import full_name
from . import adapted
from .paths import Paths, ancestors, named_values
from .wrappers import bare, inside, places_of

T = TypeVar("T")
_LAYER_STYLES = (Column, Row, Vocab)
_INPUTS = "Pass the arguments of a call as example_inputs="


def in_places(model: nn.Module, by_bare_name: Mapping[str, T]) -> dict[str, T]:
    """By the real paths, inside wrappers."""
    places = places_of(model)
    styles: dict[str, T] = {}
    for name, style in by_bare_name.items():
        owner, _, member = name.rpartition(".")
        if name in places:
            styles.update(dict.fromkeys(places[name], style))
        elif owner in places and isinstance(getattr(model.get_submodule(places[owner][0]), member, None), Tensor):
            styles.update({full_name(path, member): style for path in places[owner]})
        else:  # it lies inside a base layer
            layer = places[next(filter(places.__contains__, reversed(ancestors(name))))][0]
            adapted.layers_to_follow(model, {layer: sum_gradients}, [layer])
    return styles


def match_globs(model: nn.Module, plan: Mapping[str, Style]) -> dict[str, Style]:
    """The style of each module or tensor that the plan's globs match, by its real path."""
    if not isinstance(plan, Mapping):
        raise ShardTypeError(f"a plan is a dict of module-name globs to styles, got {plan!r:.60}. {_INPUTS}")
    modules = dict(model.named_modules(remove_duplicate=False))
    places = places_of(model)
    index, bare_index = Paths(modules), Paths(places)
    styles: dict[str, Style] = {}
    for pattern, style in plan.items():
        if isinstance(style, Tensor):
            raise ShardTypeError(f"the plan's {pattern!r} is a tensor, and no style. {_INPUTS}")
        if not callable(style) or isinstance(style, type):
            raise ShardTypeError(
                f"the plan's {pattern!r} is {style!r}; use ps.nn.Column(), Row(), Vocab() or f(module, mesh)"
            )
        paths = [path for path in index.matching(pattern) if path or not pattern]
        covered = dict.fromkeys(each for path in paths for each in inside(modules[path], path))
        more = [path for name in bare_index.matching(pattern) if name or not pattern for path in places[name]]
        paths = [
            *(covered if isinstance(style, (*_LAYER_STYLES, Heads)) else paths),
            *(p for p in more if p not in covered),
        ]
        if isinstance(style, Split) or (style is sum_gradients and not paths):
            values = [*Paths(named_values(model)).matching(pattern)]
            paths = values or [*in_places(model, dict.fromkeys(Paths(named_values(bare(model))).matching(pattern)))]
        if not paths and isinstance(style, Split):
            raise ShardValueError(f"the plan's pattern {pattern!r} matches no parameter or buffer, as Split needs")
        if not paths:
            leaves = [path for path, module in modules.items() if path and own_parameters(module)]
            raise ShardValueError(
                f"the plan's pattern {pattern!r} matches no module; it must match whole names, such as "
                f"{', '.join(map(repr, leaves[:6]))}"
            )
        for path in paths:
            if styles.setdefault(path, style) != style:
                raise ShardValueError(f"the plan gives {path} both {styles[path]} and {style}; narrow {pattern!r}")
    _drop_inner_styles(modules, styles)
    # An output layer that is tied to a split embedding must split as that does.
    embeddings = {id(getattr(modules[p], "weight", None)) for p, s in styles.items() if isinstance(s, Vocab)}
    for path, style in styles.items():
        tied = id(getattr(modules.get(path), "weight", modules)) in embeddings
        if tied and isinstance(style, Column) and (style.unit, style.sections) == (1, None):
            styles[path] = Vocab(style.gather_output, style.sequence_dim)
    return styles


def _drop_inner_styles(modules: Mapping[str, nn.Module], styles: dict[str, Style]) -> None:
    """A glob such as "*proj*" matches the parts of a LoRA layer too, which the layer's own style covers."""
    layers = {p for p, style in styles.items() if isinstance(style, _LAYER_STYLES) and is_peft(modules[p], "layer")}
    for path in list(styles):
        layer = min(layers.intersection(ancestors(path)), default=None)
        if layer is not None and styles.pop(path) != styles[layer]:
            raise ShardValueError(f"the plan gives styles to both {layer} and {path}; the first covers its parts")


def is_known_style(style: Style) -> bool:
    """Whether the style is one of ours, and no function of the user's."""
    kind = style if inspect.isfunction(style) else type(style)
    return kind.__module__.startswith(f"{__package__.partition('.')[0]}.")


class PrintedPlan(Dict[str, Style]):
    """A plan that prints with one entry on each line."""

    def __repr__(self) -> str:
        lines = (f"    {key!r}: {getattr(style, '__name__', None) or repr(style)},\n" for key, style in self.items())
        return f"{{\n{''.join(lines)}}}"


def as_globs(model: nn.Module, styles: dict[str, Style]) -> PrintedPlan:
    """With `*` for the numbers in a path, wherever all that this matches have one style. In the model's order."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    index, values, plan = Paths(names), Paths(named_values(model)), PrintedPlan()
    matches: dict[str, bool] = {}
    order = {name: place for place, name in enumerate(names)}
    for path in sorted(styles, key=lambda path: order.get(path, order.get(path.rpartition(".")[0], 0) + 0.5)):
        ways = [re.sub(r"(?<![^.])\d+(?=\.)", "*", path, count=count) for count in (0, 1)]
        for glob in ways:
            if glob not in matches:
                found = (index if path in order else values).matching(glob)
                matches[glob] = len(found) > 1 and all(styles.get(each) == styles[path] for each in found)
        plan[next(filter(matches.get, ways), path)] = styles[path]
    return plan
