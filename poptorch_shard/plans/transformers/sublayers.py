"""Finds attention and MLPs: the sublayers that a model's own `tp_plan` declares, and those with known names."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Mapping, NamedTuple

from torch import nn

from ...collectives.errors import ShardTypeError, ShardValueError
from ...compat.torch import own_modules
from ...compat.transformers import TP_PLAN
from ...nn.dense import features
from ...nn.styles import Column, Row, Style, sum_gradients
from ...parameters.record import full_name
from ..paths import Paths, ancestors, naming
from ..splittable import check_linear, qualified_name
from . import families
from .code import family_of
from .styles import LatentKey, experts_style

Modules = Mapping[str, nn.Module]


class Sublayer(NamedTuple):
    """Column layers, and the row layers that take their features. All paths are from the model."""

    path: str  # of the innermost module that holds them all
    columns: dict[str, Any]
    rows: dict[str, Row]
    units: int | None  # for attention, how many are shared out: groups of heads with one key, or else query heads
    is_declared: bool = False  # in the model's own plan
    is_trusted: bool = False  # if the model is not transformers', its author wrote that plan for this very code
    key_heads: int | None = None  # if the units are query heads, so that replicas need copies of these


def declared_styles(model: nn.Module) -> dict[str, str]:
    """The model's own plan, from globs to transformers' names for styles."""
    config = getattr(model, "config", None)
    styles = families.PLANS.get(getattr(config, "model_type", "")) or getattr(model, TP_PLAN, None)
    styles = styles or getattr(model, "tp_plan", None)
    base = getattr(config, "base_model_tp_plan", None) or {}
    return dict(styles or {f"*{pattern}": style for pattern, style in base.items()})


def declared_names(model: nn.Module, prefix: str) -> dict[str, str]:
    """The name that the plan of the model at `prefix` gives each layer. We know better for a few kinds."""
    styles, modules = declared_styles(model), dict(model.named_modules())
    index = Paths(modules)
    names = {path: styles[pattern] for pattern in reversed(styles) for path in index.matching(pattern)}  # first wins
    experts = {path for path, module in modules.items() if experts_style(module)}
    found = {}
    for path in filter(names.__contains__, modules):
        if path.rpartition(".")[2] in families.PER_HEAD_TENSORS or not experts.isdisjoint([path, *ancestors(path)]):
            continue
        if names[path] not in families.STYLES:
            raise ShardValueError(
                f"the tp_plan of {qualified_name(type(model))} gives {path} the style {names[path]!r}, which is not "
                f"supported; pass your own plan. Modules may have: {', '.join(families.STYLES)}"
            )
        parent, _, name = path.rpartition(".")
        better = families.NEEDS_NO_GATHER.get(family_of(modules[parent]) or "", {})
        is_gathered = families.STYLES[names[path]][0].startswith("gathered")
        found[full_name(prefix, path)] = better.get(name, names[path]) if is_gathered else names[path]
    return found


def lone_style(name: str, path: str, modules: Modules) -> Style | None:
    """For a declared module that is no part of a pair."""
    if name == families.LATENT_KEY:
        with naming(path):
            return LatentKey(features(modules[full_name(path.rpartition(".")[0], families.LATENT_READER)])[0])
    styles: dict[str, Style] = {
        "gathered column": Column(gather_output=True),
        "gathered row": Row(input_is_sharded=False),
        "sum gradients": sum_gradients,
    }
    return styles.get(families.STYLES[name][0])


def declared_sublayers(model: nn.Module, names: Mapping[str, str], modules: Modules) -> list[Sublayer]:
    """Each layer goes to the innermost module that has both kinds. In attention, that must be attention too."""
    layers = {path: families.STYLES[name] for path, name in names.items()}
    layers = {path: style for path, style in layers.items() if style[0] in ("column", "row")}
    columns, rows = ({a for path in layers if layers[path][0] == k for a in ancestors(path)} for k in ("column", "row"))
    sublayers: dict[str, Sublayer] = {}
    is_trusted = family_of(model) is None
    for path, (kind, fused) in layers.items():
        owners = [each for each in ancestors(path) if _is_attention(modules[each])]
        around = [each for each in owners or ancestors(path) if each in columns and each in rows]
        root = around[-1] if around else owners[0] if owners else ""
        groups = _declared_groups(path, modules[owners[-1]], model) if owners and around else None
        sublayer = sublayers.setdefault(root, Sublayer(root, {}, {}, groups, is_declared=True, is_trusted=is_trusted))
        with naming(path):
            inputs, outputs, _ = features(modules[path])
            if kind == "column":
                group_size = vars(modules[root]).get(families.GROUP_SIZE, 1)
                sublayer.columns[path] = _column(outputs, groups, (group_size, 1, 1) if fused == 3 else (1,) * fused)
            else:
                sublayer.rows[path] = Row(_unit(inputs, groups))
    return list(sublayers.values())


def _is_attention(module: nn.Module) -> bool:
    names = (kind.__name__ for kind in type(module).__mro__)
    return families.GROUP_SIZE in vars(module) or any(families.ATTENTION_WORD in name for name in names)


def _declared_groups(path: str, attention: Any, model: nn.Module) -> int:
    if families.FUSED_GROUPS in vars(attention):
        return int(vars(attention)[families.FUSED_GROUPS])
    config: Any
    for config in (getattr(attention, "config", None), getattr(model, "config", None)):
        if getattr(config, "is_heterogeneous", False) and getattr(attention, "layer_idx", None) is not None:
            config = config.per_layer_config[attention.layer_idx]
        for field in families.HEAD_COUNTS:
            if isinstance(getattr(config, field, None), int):
                return int(getattr(config, field))
    raise ShardValueError(f"the config does not say how many heads {path} has; pass your own plan, with unit=")


def _unit(width: int, groups: int | None) -> int:
    if groups and width % groups:
        raise ShardValueError(f"{width} features do not make {groups} equal heads; pass your own plan")
    return width // groups if groups else 1


def _column(width: int, groups: int | None, ratios: tuple[int, ...]) -> Column:
    """For a layer whose sections have widths in these ratios."""
    sections = tuple(width * ratio // sum(ratios) for ratio in ratios)
    units = tuple(_unit(section, groups) for section in sections)
    return Column(units if len(set(units)) > 1 else units[0], sections if len(sections) > 1 else None)


def known_names(module: nn.Module) -> families.LayerNames | None:
    """The first entry of the tables whose layers `module` has, if its family is listed."""
    children, family = own_modules(module), family_of(module)
    for known in (*families.ATTENTION, *families.MLPS) if family in families.LISTED else ():
        if known.row.partition(".")[0] in children and known.only in (None, family):
            try:
                layers = attrgetter(*known.columns, known.row)(module)
            except AttributeError:
                continue
            if all(getattr(getattr(layer, "weight", None), "ndim", None) == 2 for layer in layers):
                return known
    return None


def known_sublayer(path: str, module: nn.Module, known: families.LayerNames) -> Sublayer:
    """Raises if the sizes of the layers do not bear out their names."""
    if all(getattr(module, name, 0) > least for name, least in families.READS_OWN_WEIGHTS.items()):
        raise ShardTypeError(f"with {' and '.join(families.READS_OWN_WEIGHTS)} set, it reads its weights itself")
    sizes = {name: check_linear(name, module.get_submodule(name)) for name in (*known.columns, known.row)}
    width, outputs = sizes[known.row][0], [sizes[name][1] for name in known.columns]
    heads = groups = None
    if known in families.ATTENTION:
        if family_of(module) in families.MLP_ONLY:
            raise ShardTypeError("its code needs all heads")
        home = module.get_submodule(known.columns[0].rpartition(".")[0])
        heads = _first_int(home, families.QUERY_HEADS) or width // (_first_int(home, families.HEAD_SIZES) or width + 1)
        groups = heads // (_first_int(home, (families.GROUP_SIZE,)) or 1)
        keys = width * groups // max(heads, 1)
        queries = width * (1 + (family_of(module) in families.GATED_QUERIES))
        shapes = [[queries, keys, keys], [width + 2 * keys]] if known.fused == 1 or keys == width else []
        fits = groups and not width % heads and not heads % groups and outputs in shapes
    else:
        fits = set(outputs) == {known.fused * width}
    if not fits:
        what = "a known pair" if heads is None else f"{heads} known heads"
        raise ShardTypeError(f"the (input, output) features of its layers, {sizes}, do not make {what}")
    columns = [_column(each, groups, (1,) * known.fused) for each in outputs]
    key_heads = None
    if heads and groups == 1 < heads and len(columns) == known.fused == 1:  # [all queries | one key and value]
        groups, key_heads, columns = heads, 1, [Column((width // heads, 1), (width, outputs[0] - width))]
    by_path = {full_name(path, name): style for name, style in zip(known.columns, columns)}
    return Sublayer(path, by_path, {full_name(path, known.row): Row(_unit(width, groups))}, groups, key_heads=key_heads)


def _first_int(module: nn.Module, names: tuple[str, ...]) -> int | None:
    return next((value for value in map(vars(module).get, names) if type(value) is int and value > 0), None)
