"""Finds the attention blocks, MLPs and experts that `families.py` describes, wherever they lie in a model."""

from __future__ import annotations

import dataclasses
import re
from operator import attrgetter
from typing import Any, Iterator

from torch import nn

from ...collectives.compat import own_modules
from ...collectives.errors import ShardTypeError
from ...nn.dense import can_split
from ...nn.experts import DOWN_BIAS, Experts
from ...nn.styles import Style, sum_gradients
from ...parameters.record import full_name
from ..checks import check_activations, check_linear, check_own_code, check_parameters, forward_name
from ..paths import ancestors
from . import families
from .by_heads import Attention, HeadTable, Linear, MultiQuery
from .families import Block

_TRANSFORMERS = re.compile(r"transformers\.models\.(\w+)\.")


def origin(module: nn.Module) -> tuple[str, type] | tuple[None, None]:
    """The family and the class of transformers that `module` is, or derives from."""
    found = ((match[1], kind) for kind in type(module).__mro__ if (match := _TRANSFORMERS.match(kind.__module__)))
    return next(found, (None, None))


def experts_style(module: nn.Module) -> Experts | None:
    """The style, if `module` holds stacked experts and says in which form."""
    form = families.EXPERTS_FORMS.get(forward_name(module))
    fields = [field.name for field in dataclasses.fields(Experts)]
    if form is None and vars(module).keys() >= set(fields):
        form = {name: vars(module)[name] for name in fields}
    return None if form is None else Experts(**form)


def experts_block(module: nn.Module) -> dict[str, Style]:
    """The style for `module` (""), if it holds stacked experts. Raises if they cannot be split."""
    style, (_, kind) = experts_style(module), origin(module)
    if style is None:
        return {}
    if kind is None:
        raise ShardTypeError("these experts are not transformers' own, and so may use their features in any way")
    check_own_code(module, kind, "forward")
    check_activations(module)
    check_parameters(module)
    expected = {part.name for part in style.split_parameters()} | ({DOWN_BIAS} if style.has_bias else set())
    found = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if getattr(module, "has_post_expert_norm", False):
        raise ShardTypeError("each expert's output is normalised before the replicas could sum it")
    if found != expected:
        raise ShardTypeError(f"it holds {sorted(found)}, where experts of its form hold {sorted(expected)}")
    return {"": style}


def family_block(module: nn.Module) -> dict[str, Style]:
    """The styles for `module` ("") and its parts, if it is a block of a listed family. Raises if it cannot be split."""
    family, kind = origin(module)
    block = block_form(module) if family in families.LISTED else None
    if block is None or family is None or kind is None:
        return {}
    check_own_code(module, kind, "forward")
    for path in {*ancestors(block.columns[0]), *ancestors(block.row)}:
        check_own_code(part := module.get_submodule(path), origin(part)[1] or nn.Module, "forward")
    if all(getattr(module, name, 0) > least for name, least in families.READS_OWN_WEIGHTS.items()):
        raise ShardTypeError(f"with {' and '.join(families.READS_OWN_WEIGHTS)} set, it reads its weights itself")
    sizes = {path: check_linear(path, module.get_submodule(path)) for path in (*block.columns, block.row)}
    if block in families.ATTENTION and family in families.MLP_ONLY:
        raise ShardTypeError("its code needs all heads")
    if block in families.ATTENTION:
        return _attention(module, block, sizes, family)
    check_activations(module.get_submodule(_home(block)))
    width, outside = sizes[block.row]
    if any(sizes[path][1] != block.fused * width for path in block.columns):
        raise ShardTypeError(f"the (input, output) features of its layers, {sizes}, do not make a known pair")
    plan = _pair(block, None)
    for path, name, parameter in _bystanders(module, block):
        is_split_width = parameter.shape == (width,) and width not in (outside, sizes[block.columns[0]][0])
        if name in families.PER_HEAD_MODULES and parameter.numel() == 1:
            plan[path] = sum_gradients
        elif is_split_width or not re.fullmatch(families.BESIDE_MLP, name):
            raise ShardTypeError(f"{path} may act on split features")
    return plan


def block_form(module: nn.Module) -> Block | None:
    """The first of the known forms whose layers `module` has."""
    children, family = own_modules(module), origin(module)[0]
    for block in (*families.ATTENTION, *families.MLPS):
        if block.row.partition(".")[0] in children and block.only in (None, family):
            try:
                layers = attrgetter(*block.columns, block.row)(module)
            except AttributeError:
                continue
            if all(isinstance(layer, nn.Module) and _has_matrix(layer) for layer in layers):
                return block
    return None


def _has_matrix(layer: Any) -> bool:
    return getattr(getattr(layer, "weight", None), "ndim", None) == 2


def _pair(block: Block, groups: int | None) -> dict[str, Style]:
    columns: dict[str, Style] = dict.fromkeys(block.columns, Linear("column", {"fused": block.fused}, groups))
    return {**columns, block.row: Linear("row", {}, groups)}


def _home(block: Block) -> str:
    """The path of the module that holds the column layers, and so runs the split work."""
    return block.columns[0].rpartition(".")[0]


def _bystanders(module: nn.Module, block: Block) -> Iterator[tuple[str, str, nn.Parameter]]:
    """The other parameters beside the column layers, each with the path and the name of the member that it is in."""
    for name, parameter in module.get_submodule(_home(block)).named_parameters():
        member = name.partition(".")[0]
        if (path := full_name(_home(block), member)) not in (*block.columns, block.row.partition(".")[0]):
            yield path, member, parameter


def _first_int(module: nn.Module, names: tuple[str, ...]) -> int | None:
    return next((value for value in map(vars(module).get, names) if type(value) is int and value > 0), None)


def _attention(module: nn.Module, block: Block, sizes: dict[str, tuple[int, int]], family: str) -> dict[str, Style]:
    home, width = module.get_submodule(_home(block)), sizes[block.row][0]
    heads = _first_int(home, families.QUERY_HEADS) or width // (_first_int(home, families.HEAD_SIZES) or width + 1)
    groups = heads // (_first_int(home, (families.GROUP_SIZE,)) or 1)
    outputs = [sizes[path][1] for path in block.columns]
    keys = width * groups // max(heads, 1)
    forms = [[width, keys, keys], [width + 2 * keys]] if block.fused == 1 or keys == width else []
    if not groups or width % heads or heads % groups or outputs not in forms:
        raise ShardTypeError(f"the (input, output) features of its layers, {sizes}, do not make {heads} known heads")
    size, attributes = width // heads, families.COUNT_ATTRIBUTES
    is_multi_query = groups == 1 < heads and len(block.columns) == block.fused == 1
    if is_multi_query:
        groups, attributes = heads, (*families.QUERY_HEADS, families.GROUP_SIZE)
    plan = _pair(block, groups)
    if is_multi_query:
        plan[block.columns[0]] = MultiQuery(heads, size)
    per_head = []
    for path, name, parameter in _bystanders(module, block):
        member = getattr(home, name)
        if name in families.PER_HEAD_MODULES and parameter.ndim <= 1 and parameter.numel() <= size:
            plan[path] = sum_gradients
        elif name in families.PER_HEAD_TENSORS and parameter.shape[-1] == heads and member is parameter:
            check_parameters(home)
            per_head.append(name)
        elif name in families.PER_HEAD_TENSORS and parameter.shape[-1] == heads and can_split(member):
            check_parameters(member)
            plan[path] = HeadTable(groups)
        elif name not in families.BESIDE_ATTENTION:
            raise ShardTypeError(f"{path} may act on split features")
    attributes += tuple(name for name in families.WIDTH_ATTRIBUTES if vars(home).get(name) == width)
    merged, learned = families.PER_HEAD_ARGUMENTS.get(family), families.LEARNED_ARGUMENTS.get(family)
    return {**plan, _home(block): Attention(groups, attributes, tuple(per_head), heads, merged, learned)}
