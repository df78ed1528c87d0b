"""Users' hooks on a sharded model. Those on a column or a row layer get all features, and may change them."""

from __future__ import annotations

from itertools import chain
from typing import Any, Callable, Container, Mapping

from torch import Tensor, nn

from ..collectives.compat import eager, version_of
from ..collectives.errors import ShardValueError
from ..collectives.membership import resolve
from ..compat.torch import FORWARD_PRE_HOOKS, HOOK_TABLES, hooks_of, hooks_take_kwargs
from ..nn.heads import blank_head
from ..nn.key_heads import output_shares
from ..nn.layers import ParallelLayer, runs_whole
from ..parameters.holding import meet
from .dense_rehearsal import is_users_hook
from .traced.comparison import Hooked
from .wrappers import places_of


def settle_hooks(model: nn.Module, in_graph: bool, plans_own: Container[int]) -> Hooked:
    """Have the hooks on split layers gather. Returns the modules that have others, which may see a share.

    Those whose keys are `plans_own` are meant to see it.
    """

    def users(table: Mapping[int, Any]) -> list[int]:
        return [key for key, hook in table.items() if key not in plans_own and is_users_hook(hook)]

    found = []
    for name, (path, *_) in places_of(model).items():
        module = model.get_submodule(path)
        layer = getattr(module, "base_layer", module)
        if isinstance(layer, ParallelLayer) and layer.sequence_dim is None and hasattr(layer, "shares"):
            for kind in ("forward_pre", "forward"):
                table = hooks_of(module, kind)
                if in_graph and users(table) and _sees_share(layer, kind == "forward_pre"):
                    raise ShardValueError(
                        f"the hook on {name} has been compiled, and would see only this replica's share. Call the "
                        "model once after you add it and before you compile, so that it gets all features"
                    )
                table.update({key: _OnAllFeatures(table[key], name, kind) for key in users(table)})
        keys = {table: own for table in HOOK_TABLES if (own := users(vars(module)[table]))}
        if keys and name:
            found.append((name, list(keys) != [FORWARD_PRE_HOOKS], hooks_take_kwargs(module, chain(*keys.values()))))
    return tuple(found)


def _sees_share(layer: Any, is_before: bool) -> bool:
    return bool(getattr(layer, "input_is_sharded", False) or (not is_before and layer.output_is_split))


class _OnAllFeatures:
    def __init__(self, hook: Callable[..., Any], path: str, kind: str) -> None:
        self.hook, self._path, self._is_before = hook, path, kind == "forward_pre"

    @eager
    def __call__(self, module: Any, args: tuple[Any, ...], *rest: Any) -> Any:
        """`rest` has the keyword arguments, if the hook asked for them, and after a call, the output."""
        layer = getattr(module, "base_layer", module)
        is_row = getattr(layer, "input_is_sharded", False)
        if runs_whole(layer) or not _sees_share(layer, self._is_before) or (is_row and not args):
            return self.hook(module, args, *rest)
        group, dim, own = resolve(layer.mesh), getattr(layer, "channel_dim", -1), args[0] if is_row else rest[-1]
        meet(group, f"the hook on {self._path} (which gathers all features; register it on all replicas)")
        shares = output_shares(layer)
        size = shares.sizes[group.rank]  # which is 0 where the layer gives a blank head
        whole = shares.gather(own.narrow(dim, 0, size), dim, group).clone()
        version = None if whole.is_inference() else version_of(whole)

        def share(x: Tensor) -> Tensor:
            part: Tensor = shares.slice(x, dim, group)
            return part if size == own.shape[dim] else blank_head(part, own.shape[dim])

        new = self.hook(module, (whole, *args[1:]), *rest) if is_row else self.hook(module, args, *rest[:-1], whole)
        if is_row and not self._is_before:
            return new
        if new is None and version is not None and version == version_of(whole):
            return None
        if not is_row:
            return share(whole if new is None else new)
        new_args, *kwargs = ((whole, *args[1:]), *rest) if new is None else new if rest else (new,)
        first, *others = new_args if isinstance(new_args, tuple) else (new_args,)
        return ((share(first), *others), *kwargs) if kwargs else (share(first), *others)
