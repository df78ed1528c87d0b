"""Models with peft's adapters. A plan runs on their base layers, and the adapters then follow those."""

from __future__ import annotations

from contextlib import contextmanager
from functools import partial
from typing import Any, Iterable, Iterator, Mapping, NoReturn

from torch import nn

from ..collectives.errors import ShardTypeError, ShardValueError
from ..compat.torch import hooks_of
from ..compat.torch_patches import before_adopting
from ..layout.mesh import Mesh
from ..layout.parameter_spec import holds_every_shard
from ..nn import lora
from ..nn.layers import ColumnParallelLinear, RowParallelLinear
from ..nn.styles import Style, sum_gradients
from ..parameters.adapters import adapter_configs, is_peft
from ..parameters.edits import override, undone_on_error
from ..parameters.notes import note_of
from ..parameters.record import record_of
from ..parameters.shards import name_shards
from .paths import ancestors, naming
from .start import broadcast_weights

# The values of `init_lora_weights` that do not read the base layer's weight.
_BLIND_INITIALISERS = (True, False, "gaussian", "orthogonal", "nora")


def check_method(adapter: str, config: Any) -> None:
    """Raise unless `config` is one of LoRA."""
    method = getattr(config.peft_type, "value", config.peft_type)
    if method != "LORA":
        raise ShardTypeError(f"the adapter {adapter!r} uses peft's {method}, and only LoRA can be sharded; use that")
    if getattr(config, "trainable_token_indices", None) is not None:
        raise ShardValueError(
            f"the adapter {adapter!r} has trainable_token_indices, which cannot be sharded; use modules_to_save"
        )


def check_initialiser(config: Any) -> None:
    """Raise if an adapter with this config can be made only from dense weights."""
    if config.init_lora_weights not in _BLIND_INITIALISERS:
        raise ShardValueError(
            f"init_lora_weights={config.init_lora_weights!r} needs the dense weights; apply peft to the dense model, "
            "then call ps.parallelize"
        )


def refuse_other_peft_methods(model: nn.Module) -> None:
    """Raise unless a plan that knows nothing of them suits all adapters."""
    for name, config in adapter_configs(model).items():
        check_method(name, config)


def layers_to_follow(model: nn.Module, styles: Mapping[str, Style], paths: Iterable[str] | None) -> dict[str, Any]:
    """Peft's layers at `paths`, or all. Raises for one that has a style and cannot follow it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {path: modules[path] for path in (modules if paths is None else paths) if is_peft(modules[path], "layer")}
    layers = {path: layer for path, layer in layers.items() if layers.keys().isdisjoint(ancestors(path))}
    for path in layers:
        parent = path.rpartition(".")[0]
        if parent in styles and isinstance(modules[parent], nn.MultiheadAttention):
            raise ShardValueError(
                f"cannot shard {parent}: nn.MultiheadAttention reads the weight of {path} itself, so the adapter there "
                'does nothing in the dense model. Name the target_modules, in place of "all-linear", and leave it out'
            )
    for path in layers.keys() & styles.keys():
        with naming(path):
            lora.check_layer(layers[path])
    return layers


def _put(model: nn.Module, path: str, module: nn.Module) -> None:
    parent, _, name = path.rpartition(".")
    model.get_submodule(parent).register_module(name, module)


@contextmanager
def set_aside(model: nn.Module, layers: Mapping[str, Any]) -> Iterator[dict[str, nn.Module]]:
    """Inside this block, each layer's base is in its place. The dict then gets what the block has left there."""
    left: dict[str, nn.Module] = {}
    for path, layer in layers.items():
        _put(model, path, layer.base_layer)
    yield left
    for path, layer in layers.items():
        left[path] = model.get_submodule(path)
        _put(model, path, layer)


def follow(layers: Mapping[str, Any], bases: Mapping[str, nn.Module], line: Mesh) -> None:
    """Do to each layer's adapters what a plan has done to its base."""
    for layer, path in {layer: path for path, layer in layers.items()}.items():
        base = bases[path]
        with naming(path):
            if base is not layer.base_layer or _is_sharded(base):
                lora.check_layer(layer)
                lora.follow_base(layer, base)
            elif _is_summed(base):
                lora.check_layer(layer)
                sum_gradients(layer, line)


def _is_sharded(module: nn.Module) -> bool:
    return any(note_of(each).specs for each in module.modules())


def _is_summed(module: nn.Module) -> bool:
    return any(note_of(each).summed_over is not None for each in module.modules())


def finish(model: nn.Module, mesh: Mesh, line: Mesh) -> None:
    """Prepare all LoRA layers, also whole ones and those that a plan has sharded piece by piece."""
    layers: list[Any] = [module for module in model.modules() if is_peft(module, "lora")]
    for name, config in adapter_configs(model).items():
        if getattr(config, "target_modules_to_tie", None):  # no copy between replicas or devices would keep that
            raise ShardValueError(
                f"ensure_weight_tying has made parts of the adapter {name!r} views of each other, which cannot be "
                "sharded; turn it off, or put the embedding in modules_to_save"
            )
    for layer in layers:
        _share_masks(layer)
        if note_of(layer).follows_base or not _is_sharded(layer):
            override(layer, "update_layer", partial(_add_adapter, layer, mesh, line))
        if holds_every_shard(mesh):
            override(layer, "merge", _refuse_merge_on_ipu)
    for tuner in (module for module in model.modules() if is_peft(module, "tuner")):
        override(tuner, "inject_adapter", partial(_inject_adapter, tuner))
    before_adopting(_watch_new_tuner)


def _watch_new_tuner(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Runs as any module takes a child. peft's tuner takes the model before it changes any layer."""
    if name == "model" and child is not None and is_peft(parent, "tuner") and _is_sharded(child):
        override(parent, "inject_adapter", partial(_inject_adapter, parent))


def _inject_adapter(tuner: Any, /, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """Stands in for the method by which peft wraps layers, which here are sharded already. Their adapters follow."""
    record, config = record_of(model), tuner.peft_config[adapter_name]
    modules, trains = set(model.modules()), {parameter: parameter.requires_grad for parameter in model.parameters()}
    assert record.mesh is not None
    check_method(adapter_name, config)
    check_initialiser(config)
    try:
        with undone_on_error(model):
            type(tuner).inject_adapter(tuner, model, adapter_name, *args, **kwargs)
            layers = {path: each for path, each in layers_to_follow(model, {}, None).items() if each not in modules}
            for path, layer in layers.items():
                _check_late_layer(path, layer.base_layer, record.mesh)
            added = (p for layer in layers.values() for p in layer.parameters() if p not in trains)
            broadcast_weights(nn.ParameterList(added), record.mesh)
            follow(layers, {path: layer.base_layer for path, layer in layers.items()}, record.axes[0])
            finish(model, record.mesh, record.axes[0])
    except BaseException:
        for parameter, did_train in trains.items():
            parameter.requires_grad_(did_train)
        raise
    name_shards(model)


def _check_late_layer(path: str, base: nn.Module, mesh: Mesh) -> None:
    """A style may change a whole layer's output with a hook, which would miss the adapter's update."""
    homes = [getattr(hook, "func", hook).__module__ for hook in hooks_of(base, "forward").values()]
    is_hooked = not _is_summed(base) and any(home.startswith(f"{__package__}.") for home in homes)
    if holds_every_shard(mesh) if _is_sharded(base) else is_hooked:
        raise ShardValueError(
            f"peft cannot wrap {path} as it is sharded on {mesh}. Give it its first adapter before ps.parallelize, or "
            "with ps.hf.from_pretrained(..., adapter=)"
        )


def _share_masks(layer: Any) -> None:
    base = layer.get_base_layer()
    if isinstance(base, ColumnParallelLinear):
        input_is_replicated = base.sequence_dim is None
    elif isinstance(base, RowParallelLinear):
        input_is_replicated = not base.input_is_sharded
    else:
        input_is_replicated = not _is_sharded(layer) and not _is_summed(layer)
    for dropout in layer.lora_dropout.values() if input_is_replicated else ():
        lora.share_masks(dropout)


def _add_adapter(layer: Any, mesh: Mesh, line: Mesh, /, adapter: str, *args: Any, config: Any, **kwargs: Any) -> None:
    """Stands in for `update_layer`, by which `add_adapter` and `load_adapter` give the layer a dense adapter."""
    if note_of(layer).follows_base:
        check_initialiser(config)
        lora.check_variant(adapter, layer.resolve_lora_variant(config=config))
    old = set(layer.parameters())
    type(layer).update_layer(layer, adapter, *args, config=config, **kwargs)
    broadcast_weights(nn.ParameterList(p for p in layer.parameters() if p not in old), mesh)
    if note_of(layer).follows_base and adapter in layer.lora_A:
        lora.split_adapter(layer, adapter)
    elif _is_summed(layer):
        sum_gradients(layer, line)
    _share_masks(layer)


def _refuse_merge_on_ipu(*_: object, **__: object) -> NoReturn:
    raise ShardValueError(
        "adapters cannot be merged on an IPU mesh, where the host holds all replicas' shards in one stack; write "
        "the adapter with ps.hf.save_pretrained, and merge it into the dense model"
    )
